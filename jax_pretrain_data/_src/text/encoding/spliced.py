"""Text with token ids set into it. A record transform makes it, so no data can forge those ids."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from jax_pretrain_data._src.core.errors import BadContent
from jax_pretrain_data._src.text.encoding.long_texts import encode_if_long
from jax_pretrain_data._src.text.tokenizers.encoder import Encoder
from jax_pretrain_data._src.text.values import as_text

_LEAD = "☺"  # Hardly any token goes on from it.


@dataclasses.dataclass(frozen=True)
class Spliced:
    """A record's `text` as texts, each of which is tokenised by itself, and token ids.

    Attributes:
        parts: In order. The document's start and end tokens are added around them.
        opening: The place of the part that starts the text. Only it gets the space that some tokenizers,
            such as SentencePiece's, put before a text.
    """

    parts: Sequence[str | int]
    opening: int = 0


class Vocabulary:
    """What a transform of records may ask of the run's tokenizer."""

    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder

    @property
    def document_ends(self) -> tuple[list[int], list[int]]:
        """The ids before and after every document."""
        return self._encoder.document_ends

    def id_of(self, name: str) -> int | None:
        """That of a control token, or of a text that is a single token."""
        if name in self._encoder.controls.ids:
            return self._encoder.controls.ids[name]
        ids = self._ids(name)
        return ids[0] if len(ids) == 1 and self._encoder.decode(ids) == name else None

    def spelling(self, token: int) -> str | None:
        """The text that becomes this token wherever the data holds it, if there is one."""
        encoder = self._encoder
        name = encoder.controls.names.get(token) or (token < encoder.vocab_size and encoder.decode([token]))
        return name if name and token in self._ids(name) else None

    def _ids(self, text: str) -> list[int]:
        parts = Parts(Spliced([text], opening=-1), self._encoder)
        return np.concatenate(encode_parts([parts], self._encoder)[0]).tolist()


class Parts:
    """A `Spliced` that is ready for the tokenizer. It raises `BadContent` for what is not text."""

    def __init__(self, spliced: Spliced, encoder: Encoder) -> None:
        self.opening = spliced.opening
        self.items: list[str | np.ndarray] = []
        for place, part in enumerate(spliced.parts or [""]):
            if isinstance(part, int | np.integer):
                if not 0 <= part < 2**31:
                    raise BadContent(f"its text holds the id {part}, but token ids lie in [0, 2**31).")
                self.items.append(np.array([part], np.int32))
                continue
            text = encoder.marked(as_text("text", part))
            if pieces := encode_if_long(text, encoder):
                ids = np.concatenate([piece.ids for piece in pieces], dtype=np.int32)
                self.items.append(ids if place == self.opening else _reopened(text, ids, encoder))
            else:
                self.items.append(text)


def encode_parts(several: Sequence[Parts], encoder: Encoder) -> list[list[np.ndarray]]:
    """The ids of each part, from one parallel call."""
    lead = _lead(encoder) if several else []
    texts = [
        (item, bool(lead) and place != parts.opening)
        for parts in several
        for place, item in enumerate(parts.items)
        if isinstance(item, str)
    ]
    encoded = encoder.encode([_LEAD + text if is_led else text for text, is_led in texts], marked=True)
    own = (
        _without_lead(text, ids, lead, encoder) if is_led else ids
        for (text, is_led), ids in zip(texts, encoded, strict=True)
    )
    return [[next(own) if isinstance(item, str) else item for item in parts.items] for parts in several]


def _lead(encoder: Encoder) -> list[int]:
    """The ids of `_LEAD`, if the tokenizer treats the start of a text apart, so that it needs one."""
    lead, alone, both = (ids.tolist() for ids in encoder.encode([_LEAD, "a", _LEAD + "a"], marked=True))
    return lead if both != lead + alone and both[: len(lead)] == lead else []


def _without_lead(text: str, ids: np.ndarray, lead: list[int], encoder: Encoder) -> np.ndarray:
    return ids[len(lead) :] if ids[: len(lead)].tolist() == lead else encoder.encode([text], marked=True)[0]


def _reopened(text: str, ids: np.ndarray, encoder: Encoder) -> np.ndarray:
    """The ids of a long text that does not open its document."""
    if not (lead := _lead(encoder)):
        return ids
    led = np.concatenate([piece.ids for piece in encode_if_long(_LEAD + text, encoder)], dtype=np.int32)
    return led[len(lead) :] if led[: len(lead)].tolist() == lead else ids
