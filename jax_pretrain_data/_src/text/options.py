"""The config keys that decide how records become tokens: `tokenizer`, `image_tokens`, and a source's own."""

import dataclasses
import os
from typing import Any, Literal, NamedTuple

import pydantic

from jax_pretrain_data._src.core.errors import ConfigError
from jax_pretrain_data._src.core.options import LOCATION, Options, Size, TokenId

TrainOn = Literal["assistant", "last"]
# Arguments of transformers' `apply_chat_template` that are not a template's own variables.
RESERVED_VARIABLES = ("messages", "tools", "add_generation_prompt", "continue_final_message", "chat_template")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tokenizer(Options):
    """How text becomes token ids.

    Attributes:
        path: A Hugging Face Hub name, a folder, a `tokenizer.json`, a SentencePiece model, or `bytes` (ids 0
            to 255, then the end, start and mask tokens).
        revision: The Hub branch, tag or commit. Pin it: a changed tokenizer is refused on resume.
        chat_template: A Jinja template, or a file with one, in place of the tokenizer's.
        chat_template_kwargs: Variables for the template. A record's column of this name overrides them.
        bos_id: A token to start every document; by default what the tokenizer adds.
        eos_id: The token that ends every document. Required if the tokenizer names none.
        append_eos: Whether documents get that token. A chat template writes its own either way.
        parse_special_tokens: Whether text such as `<|im_end|>` becomes that control token. Unset is like
            false, but refuses text that starts or ends with one.
    """

    path: str | os.PathLike[str] = dataclasses.field(metadata=LOCATION)
    revision: str | None = dataclasses.field(default=None, metadata=LOCATION)
    # The template's text is part of `Encoder.identity`.
    chat_template: str | None = dataclasses.field(default=None, metadata=LOCATION)
    bos_id: TokenId | None = None
    eos_id: TokenId | None = None
    parse_special_tokens: bool | None = None
    chat_template_kwargs: dict[str, pydantic.JsonValue] | None = None
    append_eos: bool = True

    def _validate(self) -> None:
        for name in RESERVED_VARIABLES:
            if name in (self.chat_template_kwargs or ()):
                raise ConfigError(f"chat_template_kwargs.{name}: this cannot be set. Remove it.")
        if not self.chat_template_kwargs:  # An empty mapping changes no token, and so no identity.
            object.__setattr__(self, "chat_template_kwargs", None)

    def _fingerprint(self) -> dict[str, Any]:
        keys = super()._fingerprint()
        if not self.parse_special_tokens:  # False gives the tokens that no value gives.
            keys.pop("parse_special_tokens", None)
        return keys


@dataclasses.dataclass(frozen=True, kw_only=True)
class ImageTokens(Options):
    """Each image of a conversation becomes `before`, `count` times `token`, and `after`.

    Attributes:
        token: The placeholder for the image's features. It must be one token.
        count: Placeholders per image, such as 576 for LLaVA 1.5.
        before: Text before them, which may spell control tokens.
        after: Such text after them.
        marker: What the chat template writes for an image; by default `token`.
        native: With `gemma4`, an image's size decides its placeholders, up to `count`.
    """

    token: str
    count: Size
    before: str = ""
    after: str = ""
    marker: str | None = None
    native: Literal["gemma4"] | None = None

    def _validate(self) -> None:
        for key in ("token", "marker"):
            if getattr(self, key) == "":
                raise ConfigError(f"{key}: it is empty. Give a token, such as <image>.")
        for key in ("before", "after"):
            if self.token in getattr(self, key):
                raise ConfigError(f"{key}: it holds the placeholder, which `count` repeats. Remove that.")
        if self.marker == self.token:  # Writing out the default changes no token, and so no cache key.
            object.__setattr__(self, "marker", None)


class ContentOptions(NamedTuple):
    """The keys that decide what is made of a source's records, besides `columns` and the tokenizer."""

    train_on: TrainOn = "assistant"
    keep_columns: tuple[str, ...] = ()
    pairs: bool = False
    image_tokens: ImageTokens | None = None

    @property
    def needs_image_sizes(self) -> bool:
        return bool(self.image_tokens and self.image_tokens.native)

    @property
    def keys_set(self) -> dict[str, Any]:
        """The keys that are set, as JSON values. A key that is left unset must not change a cache key."""
        return {
            key: value._fingerprint() if isinstance(value, Options) else value
            for key, value in self._asdict().items()
            if value != self._field_defaults[key]
        }


AS_USUAL = ContentOptions()
