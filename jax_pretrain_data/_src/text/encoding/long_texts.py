"""Encodes a long text in pieces, since a tokenizer takes many times a text's size in memory.

A text is cut only at the end of a word where its tokenizer is seen to start a new token. Each piece is
encoded after the text that leads up to it, so the ids are those of the whole.
"""

import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jax_pretrain_data._src.core.errors import BadContent
from jax_pretrain_data._src.text.limits import MAX_RECORD_BYTES
from jax_pretrain_data._src.text.tokenizers.encoder import Encoder

MAX_TOKENS = MAX_RECORD_BYTES // 4  # As int32, they are within the limit on a stored record.
MAX_UNBROKEN = 1 << 24  # characters without a place to cut

_LONG = 1 << 21  # characters from which a text is cut
_PIECE = 1 << 17
_PIECES_AT_ONCE = 16
_CONTEXT = 1024
_TRIES = 8  # for each piece
_WORD_END = re.compile(r"\S(?=\s)|\w(?=\W)")


class Piece(NamedTuple):
    start: int  # in the text
    ids: np.ndarray  # of any integer type


class _Cut(NamedTuple):
    at: int
    lead: np.ndarray  # the tokens of the context before it


def is_long(text: str) -> bool:
    return len(text) >= _LONG


def encode_if_long(text: str, encoder: Encoder) -> list[Piece]:
    """There are no pieces for a short text, which is better encoded together with others."""
    if not is_long(text):
        return []
    cuts = [_Cut(0, np.zeros(0, np.int32)), *_cuts(text, encoder)]
    ranges = list(zip(cuts, [*(cut.at for cut in cuts[1:]), len(text)], strict=True))
    pieces, count = [], 0
    for first in range(0, len(ranges), _PIECES_AT_ONCE):
        some = ranges[first : first + _PIECES_AT_ONCE]
        encoded = encoder.encode([text[max(0, cut.at - _CONTEXT) : stop] for cut, stop in some], marked=True)
        for (cut, _), ids in zip(some, encoded, strict=True):
            if not _starts_with(ids, cut.lead):  # The tokenizer looks further ahead than the context.
                return [Piece(0, encoder.encode([text], marked=True)[0])]
            narrowest = np.min_scalar_type(ids.max(initial=0))
            pieces.append(Piece(cut.at, ids[len(cut.lead) :].astype(narrowest)))
            count += len(pieces[-1].ids)
        if count > MAX_TOKENS:
            raise BadContent(f"its text comes to more than the limit of {MAX_TOKENS:,} tokens. Split it.")
    return pieces


def _cuts(text: str, encoder: Encoder) -> Iterator[_Cut]:
    last = 0
    for start in range(_PIECE, len(text), _PIECE):
        if start - last > MAX_UNBROKEN:
            raise BadContent(
                f"its text has no break between words within the limit of {MAX_UNBROKEN:,} characters. "
                "Split it."
            )
        for found in itertools.islice(_WORD_END.finditer(text, start, start + _PIECE), _TRIES):
            at = found.end()
            contexts = [text[at - _CONTEXT : at], text[at - _CONTEXT : at + _CONTEXT]]
            lead, around = encoder.encode(contexts, marked=True)
            if _starts_with(around, lead):
                yield _Cut(at, lead)
                last = at
                break


def _starts_with(ids: np.ndarray, lead: np.ndarray) -> bool:
    return np.array_equal(ids[: len(lead)], lead)
