"""Tokenizers in Hugging Face's format, on either major version of `tokenizers`."""

import functools
import hashlib
import importlib.metadata
import os
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np

from jax_pretrain_data._src.errors import logger, run_error
from jax_pretrain_data._src.storage.filesystem import FileSystem
from jax_pretrain_data._src.text.controls import Controls, alias
from jax_pretrain_data._src.text.tokenizers.encoder import ROLES, Encoder
from jax_pretrain_data._src.text.tokenizers.tokenizer import Tokenizer
from jax_pretrain_data._src.text.tokenizers.tokenizer_files import TEMPLATES, TokenizerFiles

_LARGE_WORK = 100 << 20  # bytes


class HubEncoder(Encoder):
    """It is compiled only if there is text to encode."""

    _has_warned_of_speed = False

    def __init__(self, options: Tokenizer, files: FileSystem) -> None:
        super().__init__(options, files)
        self._stored = TokenizerFiles(os.path.expanduser(options.path), options.revision, files)

    @functools.cached_property
    def _definition(self) -> dict[str, Any]:
        definition = self._stored.parse("tokenizer.json")
        if not isinstance(definition.get("model"), dict):
            raise run_error(f"tokenizer.path: {self.options.path} has no 'model'. Name a tokenizer.json.")
        # Preset padding, truncation or dropout would change documents without a word.
        definition.update(padding=None, truncation=None)
        # A character of the alphabet, such as "!" made the pad token, must stay text.
        vocabulary = definition["model"].get("vocab") or ()
        alphabet = vocabulary if isinstance(vocabulary, dict) else {piece for piece, _ in vocabulary}
        definition["added_tokens"] = [
            token
            for token in definition.get("added_tokens") or ()
            if not (token.get("special") and len(token["content"]) == 1 and token["content"] in alphabet)
        ]
        if "dropout" in definition["model"]:
            definition["model"]["dropout"] = None
        return definition

    def _compile(self, definition: dict[str, Any]) -> Any:
        import tokenizers

        try:
            tokenizer = tokenizers.Tokenizer.from_str(msgspec.json.encode(definition).decode())
            return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
        except Exception as error:  # The library raises nothing narrower.
            raise run_error(f"tokenizer.path: {self.options.path} is not a tokenizer: {error}") from None

    @functools.cached_property
    def _original(self) -> Any:
        return self._compile(self._definition)

    @functools.cached_property
    def _aliased(self) -> Any:
        return self._compile(_with_aliases(self._definition, self.controls))

    def _encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        return [ids.astype(np.int32, copy=False) for ids in self.encode_as_any_integers(texts)]

    def encode_as_any_integers(self, marked: Sequence[str]) -> list[np.ndarray]:
        tokenizer = self._aliased
        encode = getattr(tokenizer, "encode_batch_fast", tokenizer.encode_batch)  # 0.x: without offsets
        return _ids(encode(list(marked), add_special_tokens=False))

    def expect(self, size: int) -> None:
        version = importlib.metadata.version("tokenizers") if size >= _LARGE_WORK else ""
        if version.startswith("0.") and not self._has_warned_of_speed:
            self._has_warned_of_speed = True
            logger.warning(
                "tokenizers %s is about 14 times slower than 1.0. transformers may be holding it back. "
                "Run `jax-pretrain-data prepare` in an environment of its own: the cache serves both.",
                version,
            )

    def saved_files(self) -> dict[str, bytes]:
        return self._stored.all()

    def decode(self, ids: Sequence[int]) -> str:
        text = self._original.decode(list(ids), skip_special_tokens=False)
        suffix = self._definition["model"].get("end_of_word_suffix")  # CLIP's own decoder leaves it in.
        return text.replace(suffix, " ") if suffix else text

    @property
    def _contents(self) -> list[Any]:
        named = {role: token for role in self._roles if (token := self._named(role)) is not None}
        return [hashlib.blake2b(self._stored.definition).hexdigest(), named]

    @functools.cached_property
    def _roles(self) -> list[str]:
        keys = [*self._stored.parse("tokenizer_config.json"), *self._stored.parse("special_tokens_map.json")]
        named = {key.removesuffix("_token") for key in keys if key.endswith("_token")}
        return sorted({*ROLES, *(role for role in named if not role.startswith("add_"))})

    @functools.cached_property
    def vocab_size(self) -> int:
        return max(self._aliased.get_vocab().values()) + 1

    @functools.cached_property
    def controls(self) -> Controls:
        added = self._definition["added_tokens"]
        return Controls({token["content"]: token["id"] for token in added if token.get("special")})

    def _named(self, role: str) -> str | int | None:
        """The token for `role`, by text or id, from the first of the tokenizer's files that names it."""
        token = self._stored.parse("tokenizer_config.json").get(f"{role}_token")
        for name, key in (("special_tokens_map.json", f"{role}_token"), ("config.json", f"{role}_token_id")):
            if token is None:
                token = self._stored.parse(name).get(key)
        token = token.get("content") if isinstance(token, dict) else token
        return token if isinstance(token, str) or (isinstance(token, int) and token >= 0) else None

    def special_id(self, role: str) -> int | None:
        token, ids = self._named(role), self.controls.ids
        if token is None and role == "mask":
            return ids.get("[MASK]", ids.get("<mask>"))
        if isinstance(token, str):
            return self._aliased.token_to_id(alias(ids[token]) if token in ids else token)
        return token

    @functools.cached_property
    def added(self) -> tuple[list[int], list[int]]:
        text, whole = self._encode(["a"])[0].tolist(), _ids(self._aliased.encode_batch(["a"]))[0].tolist()
        start = next(i for i in range(len(whole) + 1) if whole[i : i + len(text)] == text)
        return whole[:start], whole[start + len(text) :]

    def _own_templates(self) -> dict[str, str]:
        saved = {name: self._stored.read(file) for name, file in TEMPLATES.items()}
        if any(saved.values()):
            return {name: text.decode("utf-8-sig", errors="replace") for name, text in saved.items() if text}
        templates = self._stored.parse("tokenizer_config.json").get("chat_template") or {}
        if isinstance(templates, list) and all(isinstance(one, dict) for one in templates):
            templates = {str(one.get("name")): one.get("template") for one in templates}
        templates = templates if isinstance(templates, dict) else {"default": templates}
        if not all(isinstance(template, str) for template in templates.values()):
            raise run_error(
                f"tokenizer.chat_template: that of {self.options.path} is neither a template nor a list of "
                "names with templates. Set this key, or save the tokenizer again with `save_pretrained`."
            )
        return templates


def _ids(encodings: Sequence[Any]) -> list[np.ndarray]:
    if encodings and hasattr(encodings[0], "ids_dlpack"):  # 1.x: without a Python integer for each token
        return [np.from_dlpack(encoding.ids_dlpack) for encoding in encodings]
    return [np.array(encoding.ids, np.int32) for encoding in encodings]


def _with_aliases(definition: dict[str, Any], controls: Controls) -> dict[str, Any]:
    """The tokenizer with its control tokens renamed.

    The library's `encode_special_tokens` is not enough: it holds for a whole text, and a model that
    has `</s>` in its vocabulary, such as T5's, still finds it there.
    """
    names = {name: alias(token) for name, token in controls.ids.items()}
    model = dict(definition["model"])
    if isinstance(vocabulary := model.get("vocab"), dict):
        model["vocab"] = renamed = dict(vocabulary)
        renamed |= {names[name]: renamed.pop(name) for name in names if name in vocabulary}
    elif vocabulary:
        model["vocab"] = [[names.get(piece, piece), score] for piece, score in vocabulary]
    if model.get("unk_token") in names:
        model["unk_token"] = names[model["unk_token"]]
    if controls.spelt_in(_results_of(model.get("merges") or [""])):
        pairs = ((merge, merge.split(" ") if isinstance(merge, str) else merge) for merge in model["merges"])
        model["merges"] = [merge for merge, pair in pairs if names.keys().isdisjoint([*pair, "".join(pair)])]
    exact = {"normalized": False, "single_word": False}  # An alias that failed to match would become text.
    added = [
        token | exact | {"content": names[token["content"]]} if token["content"] in names else token
        for token in definition["added_tokens"]
    ]
    return definition | {"model": model, "added_tokens": added}


def _results_of(merges: list[Any]) -> str:
    """All that the merges make, as one text. Searching that is far quicker than going through them."""
    if isinstance(merges[0], str):
        return "\0".join(merges).replace(" ", "")
    return "\0".join(map("".join, merges))
