"""What Hugging Face and SentencePiece tokenizers share: the settings that transformers saves beside them.

Those files name the special tokens, add tokens to the vocabulary, and hold the chat templates. Release 2 read
fewer of them, so its saved states hold a `former_identity`, which is accepted where the tokens are the same.
"""

import abc
import contextlib
import functools
import os
from typing import Any, NamedTuple

from jax_pretrain_data._src.core.errors import quoted, run_error
from jax_pretrain_data._src.storage.file import digest
from jax_pretrain_data._src.storage.filesystem import FileSystem
from jax_pretrain_data._src.text.options import Tokenizer
from jax_pretrain_data._src.text.tokenizers.encoder import ROLES, Encoder
from jax_pretrain_data._src.text.tokenizers.files import (
    ADDED_TOKENS,
    PROCESSOR_TEMPLATE,
    SETTINGS,
    SPECIAL_TOKENS,
    TEMPLATES,
    TokenizerFiles,
)


class AddedToken(NamedTuple):
    id: int
    content: str
    special: bool
    lstrip: bool = False  # whether it swallows the white space before it
    rstrip: bool = False


class SavedEncoder(Encoder):
    def __init__(self, options: Tokenizer, files: FileSystem, *, for_images: bool) -> None:
        super().__init__(options, files)
        self._stored = TokenizerFiles(os.path.expanduser(options.path), options.revision, files)
        self._for_images = for_images

    @functools.cached_property
    def _settings(self) -> dict[str, Any]:
        settings, special = self._stored.parse(SETTINGS), self._stored.parse(SPECIAL_TOKENS)
        return settings | {key: value for key, value in special.items() if settings.get(key) is None}

    @functools.cached_property
    def _roles(self) -> list[str]:
        named = {key.removesuffix("_token") for key in self._settings if key.endswith("_token")}
        return sorted({*ROLES, *(role for role in named if not role.startswith("add_"))})

    def _named(self, role: str) -> Any:
        """What the settings say of the token for `role`, which is usually its text."""
        return _content(self._settings.get(f"{role}_token"))

    @functools.cached_property
    def _listed_tokens(self) -> list[AddedToken]:
        """The tokens to which the settings give an id, in order of their ids."""
        decoder = self._settings.get("added_tokens_decoder")
        listed = decoder or self._stored.parse(ADDED_TOKENS)
        with contextlib.suppress(AttributeError, KeyError, TypeError, ValueError):
            if decoder:
                flags = ("special", "lstrip", "rstrip")
                tokens = [
                    AddedToken(int(id_), token["content"], *(bool(token.get(flag)) for flag in flags))
                    for id_, token in listed.items()
                ]
            else:  # the layout before transformers 4.34
                further = self._settings.get("additional_special_tokens") or ()
                special = [*map(self._named, self._roles), *map(_content, further)]
                tokens = [AddedToken(int(id_), name, name in special) for name, id_ in listed.items()]
            if all(token.id >= 0 and token.content and isinstance(token.content, str) for token in tokens):
                return sorted(tokens)
        raise run_error(
            f"tokenizer.path: the added tokens beside {self.options.path} are {quoted(listed)}, but each "
            "needs an id and a text. Save the tokenizer again with `save_pretrained`."
        )

    def _own_templates(self) -> dict[str, str]:
        own = self._tokenizers_templates()
        if own and not self._for_images:
            return own
        if self._for_images:
            self._stored.refuse_to_guess(PROCESSOR_TEMPLATE)
        return self._templates_in(self._stored.parse(PROCESSOR_TEMPLATE)) or own

    def _tokenizers_templates(self) -> dict[str, str]:
        saved = {name: self._stored.read(file) for name, file in TEMPLATES.items()}
        if any(saved.values()):
            return {name: text.decode("utf-8-sig", errors="replace") for name, text in saved.items() if text}
        return self._templates_in(self._settings)

    def _templates_in(self, settings: dict[str, Any]) -> dict[str, str]:
        templates = settings.get("chat_template") or {}
        if isinstance(templates, list) and all(isinstance(item, dict) for item in templates):
            templates = {str(item.get("name")): item.get("template") for item in templates}
        templates = templates if isinstance(templates, dict) else {"default": templates}
        if not all(isinstance(template, str) for template in templates.values()):
            raise run_error(
                f"tokenizer.chat_template: that of {self.options.path} is neither a template nor a list of "
                "names with templates. Set this key, or save the tokenizer again with `save_pretrained`."
            )
        return templates

    @property
    def _contents(self) -> list[Any]:
        return [*self._model, self._additions] if self._additions else self._model

    @property
    @abc.abstractmethod
    def _model(self) -> list[Any]:
        """JSON values for the tokenizer's main file."""

    @property
    @abc.abstractmethod
    def _additions(self) -> dict[str, Any]:
        """JSON values for what the settings change in `_model`."""

    @property
    @abc.abstractmethod
    def _changes_documents(self) -> bool:
        """Whether `_additions` can change the tokens of plain text."""

    @property
    def _former_templates(self) -> dict[str, str]:
        return {"default": self.given_template} if self.given_template else {}

    @property
    def former_identity(self) -> str:
        return digest(self._model, self._former_templates, self.options._fingerprint())

    def gives_tokens_of(self, identity: str) -> bool:
        if identity == self.identity:
            return True
        was_plain_text = not (self._former_templates or self.options.parse_special_tokens)
        return identity == self.former_identity and was_plain_text and not self._changes_documents


def _content(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token
