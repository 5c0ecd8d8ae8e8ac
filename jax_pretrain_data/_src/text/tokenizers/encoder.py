"""What every loaded tokenizer offers."""

import abc
import functools
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jax_pretrain_data._src.errors import logger, quoted, run_error
from jax_pretrain_data._src.storage.contents.decoding import is_valid, open_text
from jax_pretrain_data._src.storage.file import digest
from jax_pretrain_data._src.storage.filesystem import FileSystem
from jax_pretrain_data._src.text.controls import Controls
from jax_pretrain_data._src.text.tokenizers.tokenizer import Tokenizer

if TYPE_CHECKING:
    from jax_pretrain_data._src.text.chat.rendering import ChatTemplate

ROLES = ("bos", "eos", "pad", "unk")  # of the tokens that a template can name, as in `eos_token`


class Encoder(abc.ABC):
    """A loaded tokenizer."""

    def __init__(self, options: Tokenizer, files: FileSystem) -> None:
        self.options = options
        self.given_template = options.chat_template and _read_template(options.chat_template, files)
        self._chat_templates: dict[str, ChatTemplate] = {}
        self._watches_for_spelt_tokens = not options.parse_special_tokens

    def encode(self, texts: Sequence[str], *, marked: bool = False) -> list[np.ndarray]:
        """Each text's int32 tokens, with nothing added, on all cores.

        Args:
            marked: Whether the texts already have aliases for their control tokens.
        """
        return self._encode(texts if marked else [self.marked(text) for text in texts]) if texts else []

    def encode_as_any_integers(self, marked: Sequence[str]) -> list[np.ndarray]:
        """`encode` for a caller that copies the tokens anyway."""
        return self._encode(marked)

    def expect(self, size: int) -> None:  # noqa: B027
        """A hint that files of so many bytes are about to be tokenised."""

    def marked(self, text: str) -> str:
        """A text from the data, with aliases for the control tokens that it is allowed to spell."""
        return self.controls.mark(text) if self.options.parse_special_tokens else text

    def warn_of_spelt_tokens(self, *marked: str) -> None:
        """Warns once, since a text that was already put through a template loses its control tokens."""
        if self._watches_for_spelt_tokens and (name := self.controls.spelt_in(*marked)):
            self._watches_for_spelt_tokens = False
            logger.warning(
                "The data spells the control token %s, which is encoded as ordinary text. If it stands for "
                "that token, as in text that a chat template wrote, set tokenizer.parse_special_tokens.",
                quoted(name),
            )

    @abc.abstractmethod
    def _encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        """Only an alias gives a control token."""

    def saved_files(self) -> dict[str, bytes]:
        """By name. In a folder of their own, the path of the first loads the same tokenizer."""
        return {}

    @abc.abstractmethod
    def decode(self, ids: Sequence[int]) -> str:
        """The text of `ids`, special tokens included."""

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
        """JSON values for the tokenizer itself."""

    @property
    @abc.abstractmethod
    def vocab_size(self) -> int: ...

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

    @functools.cached_property
    def document_ends(self) -> tuple[list[int], list[int]]:
        """The tokens before and after every document."""
        before, after = self.added
        bos_id, eos_id = self.options.bos_id, self.options.eos_id
        for key, token in (("bos_id", bos_id), ("eos_id", eos_id)):
            # It is no error, since a model may have more ids than its tokenizer.
            if token is not None and token not in self.controls.names and token >= self.vocab_size:
                logger.warning(
                    "tokenizer.%s: %d is beyond the tokenizer's %d ids.", key, token, self.vocab_size
                )
        if eos_id is None:
            eos_id = after[-1] if after else self.special_id("eos")
        if eos_id is None:
            raise run_error(
                f"tokenizer.eos_id: {self.options.path} does not say which token ends a document. "
                "Set it to that token's id."
            )
        return (before if bos_id is None else [bos_id, *before[1:]]), [*after[:-1], eos_id]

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
        template = ChatTemplate(self._templates[name], {**tokens, **variables}, self.controls, hide=hide)
        template.warn_of_unused(variables)
        return template


def _read_template(value: str, files: FileSystem) -> str:
    if "{{" in value or "{%" in value:
        return value
    if not (file := files.file(os.path.expanduser(value))):
        raise run_error(
            f"tokenizer.chat_template: {quoted(value)} is neither a Jinja template nor a file. Correct it."
        )
    with open_text(file) as text:
        template = text.stream.read()
    if not is_valid(template) or not ("{{" in template or "{%" in template):
        raise run_error(f"tokenizer.chat_template: {file.path} must hold a Jinja template, saved as UTF-8.")
    return template
