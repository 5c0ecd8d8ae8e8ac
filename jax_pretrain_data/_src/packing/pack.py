"""Cuts token streams into rows, and writes segments into them.

The segments of a batch are listed row after row: row `r` holds segments `bounds[r]` to `bounds[r + 1]`.
"""

import numpy as np

from jax_pretrain_data._src.core.addresses import array_at
from jax_pretrain_data._src.core.compiling import brief_kernel, kernel
from jax_pretrain_data._src.core.random import fold
from jax_pretrain_data._src.core.ranges import copy
from jax_pretrain_data._src.core.spec import IGNORE


@brief_kernel
def concat_runs(
    sources: np.ndarray, length: int, rotates: bool, members: np.ndarray, epochs: np.ndarray, rows: np.ndarray
) -> np.ndarray:
    """Each row's first token and its number of tokens, with its source's start and stop.

    Args:
        sources: For each member, its first token, the one after its last, and its key.
        rotates: Whether each epoch starts at another token.

    >>> zeros = np.zeros(2, np.int64)
    >>> concat_runs(np.array([[10, 15, 0]]), 4, False, zeros, zeros, np.array([0, 1])).tolist()
    [[10, 4, 10, 15], [14, 1, 10, 15]]
    """
    runs = np.empty((len(rows), 4), np.int64)
    for i in range(len(rows)):
        start, stop, key = sources[members[i], 0], sources[members[i], 1], np.uint64(sources[members[i], 2])
        rotation = np.int64(fold(key, epochs[i]) % np.uint64(stop - start)) if rotates else 0
        runs[i, 0] = start + (rows[i] * length + rotation) % (stop - start)
        runs[i, 1], runs[i, 2], runs[i, 3] = min(length, stop - start - rows[i] * length), start, stop
    return runs


@brief_kernel
def segment_lengths(token_bounds: np.ndarray, planned: np.ndarray) -> np.ndarray:
    """A segment's piece may be longer than planned, or shorter if the record is masked."""
    return np.minimum(token_bounds[1:] - token_bounds[:-1], planned)


@brief_kernel
def count_built(lengths: np.ndarray, bounds: np.ndarray, members: np.ndarray, built: np.ndarray) -> None:
    """Adds to each member's counts of rows and tokens."""
    for row in range(len(members)):
        built[members[row], 0] += 1
        for segment in range(bounds[row], bounds[row + 1]):
            built[members[row], 1] += lengths[segment]


@kernel
def _copy_column(values: np.ndarray, target: np.ndarray) -> None:
    """A kept column mostly lies between the ids. With that step known, the loop becomes vector code."""
    if values.strides[0] != 2 * values.itemsize:
        copy(values, target)
        return
    between = array_at(np.int64(values.ctypes.data), 2 * len(target), values)
    for i in range(np.uint64(len(target))):
        target[i] = between[np.uint64(2) * i]


@kernel
def write_tokens(
    values: np.ndarray,
    firsts: np.ndarray,
    lengths: np.ndarray,
    bounds: np.ndarray,
    slots: np.ndarray,
    fill: float,
    out: np.ndarray,
) -> None:
    """Row `slots[r]` of `out` gets its segments' values, `lengths[s]` from `firsts[s]`, then `fill`."""
    for row in range(len(slots)):
        target, at = out[slots[row]], 0
        for segment in range(bounds[row], bounds[row + 1]):
            _copy_column(values[firsts[segment] :], target[at : at + lengths[segment]])
            at += lengths[segment]
        target[at:] = fill


@kernel
def write_layout(
    lengths: np.ndarray, bounds: np.ndarray, slots: np.ndarray, segment_ids: np.ndarray, positions: np.ndarray
) -> None:
    """Numbers each row's segments from 1 and their tokens from 0. Empty segments get no number."""
    for row in range(len(slots)):
        row_ids, row_positions = segment_ids[slots[row]], positions[slots[row]]
        at = number = 0
        for segment in range(bounds[row], bounds[row + 1]):
            length = lengths[segment]
            if length:
                number += 1
                row_ids[at : at + length] = number
                counting = row_positions[at : at + length]
                for i in range(len(counting)):
                    counting[i] = i
                at += length
        row_ids[at:] = 0
        row_positions[at:] = 0


@brief_kernel
def write_following(
    labels: np.ndarray,
    token_bounds: np.ndarray,
    lengths: np.ndarray,
    bounds: np.ndarray,
    slots: np.ndarray,
    out: np.ndarray,
) -> None:
    """The label after each row's last token, where more of that record was read than the row holds."""
    for row in range(len(slots)):
        last = bounds[row + 1] - 1
        out[slots[row]] = IGNORE
        if last >= bounds[row] and token_bounds[last] + lengths[last] < token_bounds[last + 1]:
            out[slots[row]] = labels[token_bounds[last] + lengths[last]]
