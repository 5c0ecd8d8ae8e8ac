"""Lookups for the keys that select records."""

import numpy as np

from jax_pretrain_data._src.kernels.compile import brief_kernel, kernel
from jax_pretrain_data._src.kernels.random import uniform
from jax_pretrain_data._src.kernels.search import last_at_most


@kernel
def sampled(key: np.uint64, first: int, count: int, start: float, stop: float) -> np.ndarray:
    """Whether each of `count` records from number `first` draws a number from `start` and below `stop`."""
    keeps = np.empty(count, np.bool_)
    for i in range(count):
        keeps[i] = start <= uniform(key, first + i) < stop
    return keeps


@brief_kernel
def locate_kept(bounds: np.ndarray, records: np.ndarray, size: int) -> tuple[np.ndarray, ...]:
    """The part, byte offset and size of each kept record's line in the table."""
    parts, offsets = np.empty(len(records), np.int64), np.empty(len(records), np.int64)
    for i in range(len(records)):
        if not 0 <= records[i] < bounds[-1]:
            raise IndexError("There is no such record.")
        parts[i] = last_at_most(bounds, records[i])
        offsets[i] = (records[i] - bounds[parts[i]]) * size
    return parts, offsets, np.full(len(records), size)


@brief_kernel
def stored_pieces(
    lines: np.ndarray, parts: np.ndarray, bases: np.ndarray, starts: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each piece's stored record and first token. `bases` has what each part's lines count from."""
    records, firsts = np.empty(len(parts), np.int64), np.empty(len(parts), np.int64)
    for i in range(len(parts)):
        records[i] = bases[parts[i], 0] + lines[2 * i]
        firsts[i] = bases[parts[i], 1] + lines[2 * i + 1] + starts[i]
    return records, firsts
