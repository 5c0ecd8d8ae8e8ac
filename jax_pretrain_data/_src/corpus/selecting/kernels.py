"""Lookups for the keys that select records."""

import numpy as np

from jax_pretrain_data._src.core.compiling import brief_kernel, kernel
from jax_pretrain_data._src.core.random import uniform


@kernel
def sampled(key: np.uint64, first: int, count: int, start: float, stop: float) -> np.ndarray:
    """Whether each of `count` records from number `first` draws a number from `start` and below `stop`."""
    keeps = np.empty(count, np.bool_)
    for i in range(count):
        keeps[i] = start <= uniform(key, first + i) < stop
    return keeps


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
