"""`Encoder`: a loaded tokenizer of any kind.

A subclass gives the vocabulary. This class adds what the `tokenizer` key decides for all kinds: the tokens
around a document, the chat template, and the identity that cache keys and saved states hold.
"""

import abc
import contextlib
import functools
import json
import os
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import numpy.typing as npt

from jax_pretrain_data._src.core.errors import quoted, run_error
from jax_pretrain_data._src.storage.decoding import is_valid, open_text
from jax_pretrain_data._src.storage.file import digest
from jax_pretrain_data._src.storage.filesystem import FileSystem
from jax_pretrain_data._src.text.controls import Controls
from jax_pretrain_data._src.text.options import Tokenizer

if TYPE_CHECKING:
    from jax_pretrain_data._src.text.chat.rendering import ChatTemplate

ROLES = ("bos", "eos", "pad", "unk")  # of the tokens that a template can name, as in `eos_token`
_BYTE_PIECE = re.compile("<0x([0-9A-F]{2})>")
_TEMPLATE_IN_JSON = re.compile(r'"chat_template"\s*:')


class Encoder(abc.ABC):
    """A loaded tokenizer."""

    def __init__(self, options: Tokenizer, files: FileSystem) -> None:
        self.options = options
        self.given_template = options.chat_template and _read_template(options.chat_template, files)
        self._chat_templates: dict[str, ChatTemplate] = {}

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        """The int32 ids of each text from the data, without start and end tokens."""
        encoded = self.encode_aliased([self.aliased(text) for text in texts]) if texts else []
        return [ids.astype(np.int32, copy=False) for ids in encoded]

    def aliased(self, text: str) -> str:
        """A text from the data, with aliases for the control tokens that it is allowed to spell."""
        return self.controls.aliased(text) if self.options.parse_special_tokens else text

    @abc.abstractmethod
    def encode_aliased(self, texts: list[str]) -> list[np.ndarray]:
        """The ids of each text, of any integer type, on all cores. Only an alias gives a control token."""

    def expect(self, size: int) -> None:  # noqa: B027
        """Tells the encoder that files of `size` bytes are about to be tokenised."""

    @staticmethod
    def templated_problem(name: str) -> str:
        """The finding for a text that starts or ends in the control token `name`."""
        return (
            f"its text starts or ends in {quoted(name)}, as if a chat template had written it. Say whether "
            "that is the control token or only text: under `tokenizer`, set `parse_special_tokens: true` or "
            "`parse_special_tokens: false`."
        )

    def saved_files(self) -> dict[str, bytes]:
        """The tokenizer's files by name. In a folder of their own, the first loads the same tokenizer."""
        return {}

    @abc.abstractmethod
    def decode(self, ids: Sequence[int]) -> str:
        """The text of `ids`, special tokens included."""

    @abc.abstractmethod
    def spellings(self) -> list[bytes]:
        """For each id, the UTF-8 that its token stands for. A special token stands for none."""

    @functools.cached_property
    def identity(self) -> str:
        """A hash of all that decides the ids, wherever the files are stored."""
        return digest(self._contents, self._templates, self.options._fingerprint())

    @property
    def former_identity(self) -> str:
        """The `identity` in release 2, which read fewer of the files beside a tokenizer."""
        return self.identity

    def gives_tokens_of(self, identity: str) -> bool:
        """Whether a state that holds this identity was saved with the same tokens."""
        return identity == self.identity

    @property
    @abc.abstractmethod
    def _contents(self) -> list[Any]:
        """JSON values that identify the tokenizer itself, without its templates and options."""

    @property
    @abc.abstractmethod
    def vocab_size(self) -> int:
        """One more than the largest id, of added and control tokens too."""

    @property
    @abc.abstractmethod
    def controls(self) -> Controls: ...

    @property
    def special_ids(self) -> frozenset[int]:
        return frozenset(self.controls.names)

    @abc.abstractmethod
    def special_id(self, role: str) -> int | None:
        """The tokenizer's own token for a role such as "bos", "eos" or "mask", if it names one."""

    @property
    @abc.abstractmethod
    def added(self) -> tuple[list[int], list[int]]:
        """The tokens that the tokenizer itself puts before and after a text."""

    @property
    def bos_id(self) -> int | None:
        """The token that starts every document, if one does."""
        return next(iter(self.added[0]), None) if self.options.bos_id is None else self.options.bos_id

    @property
    def eos_id(self) -> int | None:
        """The token that ends a document, if one is known."""
        if self.options.eos_id is not None:
            return self.options.eos_id
        return self.added[1][-1] if self.added[1] else self.special_id("eos")

    @functools.cached_property
    def document_ends(self) -> tuple[list[int], list[int]]:
        """The tokens before and after every document."""
        before, after = self.added
        before = [] if self.bos_id is None else [self.bos_id, *before[1:]]
        if not self.options.append_eos:
            return before, after[:-1]
        if self.eos_id is None:
            raise run_error(
                f"tokenizer.eos_id: {self.options.path} does not say which token ends a document. "
                "Set it to that token's id."
            )
        return before, [*after[:-1], self.eos_id]

    @functools.cached_property
    def end_tokens(self) -> tuple[int, int] | None:
        """The pair, such as BERT's [CLS] and [SEP], that a masked model expects around every segment."""
        before, after = self.document_ends
        is_pair = len(before) == len(after) == 1 and all(self.added)
        return (before[0], after[0]) if is_pair and self.special_id("mask") is not None else None

    @property
    def _roles(self) -> Sequence[str]:
        return ROLES

    def _own_templates(self) -> dict[str, str]:
        return {}

    @functools.cached_property
    def _templates(self) -> dict[str, str]:
        return {"default": self.given_template} if self.given_template else self._own_templates()

    def chat_template(self, *, with_tools: bool) -> "ChatTemplate":
        name = "tool_use" if with_tools and "tool_use" in self._templates else "default"
        if name not in self._chat_templates:
            self._chat_templates[name] = self._load_template(name)
        return self._chat_templates[name]

    def _load_template(self, name: str) -> "ChatTemplate":
        from jax_pretrain_data._src.text.chat.rendering import ChatTemplate

        if name not in self._templates:
            raise run_error(
                f"tokenizer.chat_template: the data holds conversations or instructions, but "
                f"{self.options.path} has no chat template. Set it to a template, or to a file with one."
            )
        given = dict.fromkeys(self._roles) | {"bos": self.options.bos_id, "eos": self.options.eos_id}
        ids = {role: self.special_id(role) if token is None else token for role, token in given.items()}
        tokens = {
            f"{role}_token": self.controls.names.get(token) or self.decode([token])
            for role, token in ids.items()
            if token is not None
        }
        hide = not self.options.parse_special_tokens
        variables = self.options.chat_template_kwargs or {}
        # A variable may be meant for another of the tokenizer's templates.
        others = " ".join(source for other, source in self._templates.items() if other != name)
        must_read = [key for key in variables if not re.search(rf"\b{re.escape(key)}\b", others)]
        return ChatTemplate(
            self._templates[name], tokens | variables, self.controls, hide=hide, must_read=must_read
        )


class LoadedTokenizer:
    """`loader.tokenizer`: the run's tokenizer, for prompts and samples.

    Attributes:
        vocab_size: One more than its largest id.
        bos_id: The token that starts every document, or None if they get none.
        eos_id: The token that ends a document, also with `append_eos: false`. None if it is not known.
    """

    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder
        self.vocab_size, self.bos_id, self.eos_id = encoder.vocab_size, encoder.bos_id, encoder.eos_id

    def encode(self, text: str) -> list[int]:
        """The ids that `text` gets in the data, without start and end tokens."""
        if not isinstance(text, str) or not is_valid(text):
            raise ValueError(f"encode takes one string of valid Unicode, but got {quoted(text)}.")
        return self._encoder.encode([text])[0].tolist()

    def decode(self, ids: npt.ArrayLike) -> str:
        """The text of one row of ids, with its control tokens spelt out."""
        row = np.atleast_1d(ids)
        if row.ndim > 1 or (row.size and (row.dtype.kind not in "iu" or row.min() < 0)):
            raise ValueError(
                f"decode takes one row of ids, none of them negative, but got {quoted(ids)}. Pick a row, and "
                "leave out labels such as -100."
            )
        return self._encoder.decode(row.tolist())


def piece_bytes(piece: str, *, byte_fallback: bool) -> bytes:
    r"""The UTF-8 of a vocabulary's entry in SentencePiece's notation.

    >>> piece_bytes("▁so", byte_fallback=True), piece_bytes("<0x0A>", byte_fallback=True)
    (b' so', b'\n')
    """
    if byte_fallback and (found := _BYTE_PIECE.fullmatch(piece)):
        return bytes.fromhex(found[1])
    return piece.replace("▁", " ").encode()


def _read_template(value: str, files: FileSystem) -> str:
    """The template that the key `chat_template` holds or names."""
    where = "it"
    if not _is_jinja(value):
        if not (file := files.file(os.path.expanduser(value))):
            raise run_error(
                f"tokenizer.chat_template: {quoted(value)} is neither a Jinja template nor a file. "
                "Correct it."
            )
        with open_text(file) as text:
            where, value = file.path, text.stream.read()
    template: Any = value
    with contextlib.suppress(ValueError, RecursionError):  # Jinja is not JSON.
        stored = json.loads(value, strict=False)
        template = stored.get("chat_template") if isinstance(stored, dict) else stored
    if not (isinstance(template, str) and is_valid(template) and _is_jinja(template)):
        raise run_error(
            f"tokenizer.chat_template: {where} must hold one Jinja template, as UTF-8 text or as the "
            "'chat_template' of a JSON object."
        )
    if _TEMPLATE_IN_JSON.search(template):
        raise run_error(f"tokenizer.chat_template: {where} is not valid JSON. Correct it.")
    return template


def _is_jinja(text: str) -> bool:
    return "{{" in text or "{%" in text
