"""The kernels that write and read a plan's table of pieces (`packing/pieces.py`).

A piece is three int64 values: its record, its first token in the source, and its start and count together.
"""

from typing import NamedTuple

import numpy as np

from jax_pretrain_data._src.core.compiling import brief_kernel, kernel

PIECE_VALUES = 3
PIECE_BYTES = 8 * PIECE_VALUES
_COUNT_BITS = 25  # A row has at most 2**24 tokens, and a piece one more.


class Rule(NamedTuple):
    """How records become pieces."""

    length: int
    stride: int  # from the start of one piece of a split record to the next; 0 if none is split
    most: int  # tokens in a piece
    drops_overlong: bool
    drops_empty: bool


@kernel
def place_pieces(
    lengths: np.ndarray, record: int, token: int, rule: Rule, places: np.ndarray, table: np.ndarray
) -> None:
    """Puts the pieces of consecutive records in `table`, or if that is empty, only counts them in `places`.

    `places[n]` is where the next piece goes that is n short of a row. If it has one value, order is kept.
    """
    for length in lengths:
        is_dropped = (rule.drops_empty and not length) or (rule.drops_overlong and length > rule.length)
        start = 0
        while not is_dropped:
            count = min(length - start, rule.most)
            group = max(0, rule.length - count) if len(places) > 1 else 0
            if len(table):
                at = places[group]
                table[at, 0], table[at, 1], table[at, 2] = record, token + start, start << _COUNT_BITS | count
            places[group] += 1
            if not rule.stride or length - start <= rule.length:
                break
            start += rule.stride
        record, token = record + 1, token + length


@kernel
def place_listed_pieces(
    listed: np.ndarray, length: int, kinds: int, places: np.ndarray, table: np.ndarray
) -> None:
    """The same for pieces that are listed by record, first token, start, count and number of slots.

    Each length has `kinds` places, of which the first is for the pieces with the most slots.
    """
    for i in range(len(listed)):
        start, count, slots = listed[i, 2], listed[i, 3], listed[i, 4]
        group = max(0, length - count) * kinds + kinds - 1 - slots if len(places) > 1 else 0
        if len(table):
            at = places[group]
            table[at, 0] = listed[i, 0]
            table[at, 1] = listed[i, 1]
            table[at, 2] = start << _COUNT_BITS | count
        places[group] += 1


@brief_kernel
def unpack_pieces(
    table: np.ndarray, bounds: np.ndarray, members: np.ndarray, bases: np.ndarray, length: int
) -> tuple[np.ndarray, ...]:
    """The fields of `Pieces`, then segment lengths. `bases` has each member's first record and token."""
    fields = np.empty((5, len(table)), np.int64)
    for row in range(len(members)):
        for i in range(bounds[row], bounds[row + 1]):
            count = table[i, 2] & (1 << _COUNT_BITS) - 1
            fields[0, i], fields[1, i] = bases[members[row], 0] + table[i, 0], table[i, 2] >> _COUNT_BITS
            fields[2, i], fields[3, i] = count, bases[members[row], 1] + table[i, 1]
            fields[4, i] = min(count, length)
    return fields[0], fields[1], fields[2], fields[3], fields[4]
