"""Reads a tokenizer's main file and the settings beside it, from a folder or the Hugging Face Hub.

All the files are read when the tokenizer loads, so one that was used once serves offline. With a shared
cache, a Hub tokenizer's files are stored there as one archive, so that all hosts and later starts get the
same commit.
"""

import contextlib
import io
import json
import os
import zipfile
from pathlib import Path
from typing import Any

from jax_pretrain_data._src.core.errors import ConfigError, logger, run_error
from jax_pretrain_data._src.storage.filesystem import FileSystem

DEFINITION, SETTINGS = "tokenizer.json", "tokenizer_config.json"
SPECIAL_TOKENS, ADDED_TOKENS = "special_tokens_map.json", "added_tokens.json"
PROCESSOR_TEMPLATE = "chat_template.json"
TEMPLATES = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}
_OPTIONAL = (SETTINGS, SPECIAL_TOKENS, ADDED_TOKENS, "config.json", *TEMPLATES.values(), PROCESSOR_TEMPLATE)


class TokenizerFiles:
    """The files at `path`, which is a main file, a folder or a Hub name."""

    def __init__(self, path: str, revision: str | None, files: FileSystem) -> None:
        self._path, self._revision, self._files = path, revision, files
        self._contents: dict[str, bytes | None] = {}
        self._guessed: set[str] = set()  # files that were taken not to exist, without asking
        self._named = named = files.file(path)
        self._folder = os.path.dirname(path) if named else path
        self._is_hub = not named and "://" not in path and not os.path.isdir(path)
        # Only a shared cache keeps a Hub branch. Caches in home folders would come to hold different commits.
        if not self._is_hub or files.memo.is_personal:
            self._load()
        elif archive := files.memo.remember("tokenizer", [path, revision], self._archive, of=path):
            with zipfile.ZipFile(io.BytesIO(archive)) as zipped:
                stored = {name: zipped.read(name) for name in zipped.namelist()}
            self._contents = dict.fromkeys(_OPTIONAL) | stored

    @property
    def definition(self) -> bytes:
        return self.read(DEFINITION) or b""

    def read(self, name: str) -> bytes | None:
        if name not in self._contents:
            self._contents[name] = self._read(name)
        return self._contents[name]

    def refuse_to_guess(self, name: str) -> None:
        """Raises if only the Hub could say whether there is such a file, and it cannot be asked."""
        if self.read(name) is None and name in self._guessed:
            raise run_error(
                f"tokenizer.path: HF_HUB_OFFLINE is set, and its cache does not say whether {self._path!r} "
                f"has a {name}. Load it once online, or set tokenizer.chat_template."
            )

    def beside(self) -> dict[str, bytes]:
        """The contents of all files but the main one, by name."""
        return {name: content for name in _OPTIONAL if (content := self.read(name)) is not None}

    def _archive(self) -> bytes | None:
        """A zip archive of all the files, or None while it is open whether the Hub has one of them."""
        self._load()
        if self._guessed or not self._contents.keys() >= set(_OPTIONAL):
            return None
        with zipfile.ZipFile(stream := io.BytesIO(), "w") as archive:
            for name, content in self._contents.items():
                if content is not None:
                    archive.writestr(zipfile.ZipInfo(name), content)  # without the time, so hosts agree
        return stream.getvalue()

    def _load(self) -> None:
        path = self._path
        if self._is_hub and (downloaded := self._download(DEFINITION)):
            self._folder = os.path.dirname(downloaded)
        elif self._revision is not None and not self._is_hub:
            raise run_error(f"tokenizer.revision: it is for a Hub name, but {path} is not one. Remove it.")
        if not (file := self._named or self._files.file(os.path.join(self._folder, DEFINITION))):
            raise run_error(
                f"tokenizer.path: found no {DEFINITION} at {path!r}. Give a Hub name, a folder "
                "with that file, the file itself, a SentencePiece model's file, or 'bytes'."
            )
        self._contents[DEFINITION] = file.read(0, file.size)
        # All of them now, so that a tokenizer that was used once serves any purpose offline.
        with contextlib.suppress(ConfigError):
            for name in _OPTIONAL:
                self.read(name)

    def parse(self, name: str) -> dict[str, Any]:
        """The object in a JSON file, which is empty if there is no such file."""
        stored = self.read(name)
        try:
            parsed = {} if stored is None else json.loads(stored)
        except (ValueError, RecursionError):
            parsed = None
        if not isinstance(parsed, dict):
            is_named = name == DEFINITION and self._folder != self._path and not self._is_hub
            raise run_error(
                f"tokenizer.path: {self._path if is_named else f'{name} of {self._path}'} is not a JSON "
                "object. Save the tokenizer again with `save_pretrained`."
            )
        return parsed

    def _read(self, name: str) -> bytes | None:
        path = self._hub_path(name) if self._is_hub else os.path.join(self._folder, name)
        file = path and self._files.file(path)
        return file.read(0, file.size) if file else None

    def _hub_path(self, name: str) -> str | None:
        """The local copy of a Hub file, if it has one. The Hub is asked only once for each commit."""
        import huggingface_hub
        from huggingface_hub import constants

        commit = os.path.basename(self._folder)
        if cached := huggingface_hub.try_to_load_from_cache(self._path, name, revision=commit):
            return cached if isinstance(cached, str) else None  # The other answer says that there is none.
        # The Hub's client keeps no such note when it is a mirror that lacks the file.
        absent = Path(self._files.local_cache, "absent_from_hub", commit, name)
        if os.path.exists(absent):
            return None
        # transformers fetches only the files that its version knows of, but always the settings.
        if constants.HF_HUB_OFFLINE and name != SETTINGS:
            logger.info("%s: the Hub's cache has no %s. Offline, it is taken not to exist.", self._path, name)
            self._guessed.add(name)
            return None
        if not (path := self._download(name)):
            with contextlib.suppress(OSError):
                absent.parent.mkdir(parents=True, exist_ok=True)
                absent.touch()
        return path

    def _download(self, name: str) -> str | None:
        import huggingface_hub
        from huggingface_hub import errors

        try:
            return huggingface_hub.hf_hub_download(self._path, name, revision=self._revision)
        except errors.LocalEntryNotFoundError as error:
            # Mirrors answer with a bare 404. Any other failure leaves open whether the file exists.
            if _status(error) == 404:
                return None
            raise self._unavailable(name, error) from error
        except errors.EntryNotFoundError:
            return None
        except (OSError, ValueError) as error:
            raise self._unavailable(name, error) from error

    def _unavailable(self, name: str, error: Exception) -> ConfigError:
        from huggingface_hub import constants, errors

        log_in = "set HF_TOKEN to a token that may read it, or run `hf auth login`"
        if isinstance(error, errors.GatedRepoError):
            fix = f"It is gated: accept its terms on the Hub, then {log_in}."
        elif isinstance(error, errors.RepositoryNotFoundError) or _status(error) in (401, 403):
            fix = f"Check the name. If it is private or gated, {log_in}."
        elif constants.HF_HUB_OFFLINE:
            fix = (
                "HF_HUB_OFFLINE is set and its cache lacks that file. Load it once online, or name a folder."
            )
        else:
            fix = (
                "Check the name and the network, or download it and name the folder. "
                "To use only what the Hub's cache has, set HF_HUB_OFFLINE=1."
            )
        return run_error(
            f"tokenizer.path: {self._path!r} is not a file or folder, and the Hub did not give its {name} "
            f"({_status(error) or type(error).__name__}). {fix}"
        )


def _status(error: Exception) -> int | None:
    """The HTTP status behind an error of the Hub's client, which wraps some in another."""
    for cause in (error, error.__cause__):
        if (response := getattr(cause, "response", None)) is not None:
            return response.status_code
    return None
