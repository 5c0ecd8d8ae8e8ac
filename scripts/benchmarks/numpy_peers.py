"""The loaders that people write for themselves. They need only NumPy, and so run in our venv."""

import concurrent.futures
import functools
import os
from collections.abc import Iterator

import numpy as np

from benchmarks.timing import batches_per_second

Batches = Iterator[tuple[np.ndarray, np.ndarray]]  # ids and targets


def nanogpt(path: str, dtype: str, batch_size: int, length: int, is_packed: bool = False) -> Batches:
    """nanoGPT's `get_batch`, without what slows it down: torch, and a new map for each batch."""
    data = np.asarray(np.memmap(path, dtype, "r"))
    for starts in _starts(len(data), batch_size, length, is_packed):
        ids = np.stack([data[at : at + length].astype(np.int64) for at in starts.tolist()])
        yield ids, np.stack([data[at + 1 : at + 1 + length].astype(np.int64) for at in starts.tolist()])


def gather(path: str, dtype: str, batch_size: int, length: int, is_packed: bool = False) -> Batches:
    """One NumPy call for the batch. Ids and targets are two views of its result."""
    data = np.memmap(path, dtype, "r")
    windows = np.lib.stride_tricks.sliding_window_view(data, length + 1)
    for starts in _starts(len(data), batch_size, length, is_packed):
        rows = windows[starts].astype(np.int32)
        yield rows[:, :-1], rows[:, 1:]


def preads(path: str, dtype: str, batch_size: int, length: int, threads: int) -> Batches:
    """A `pread` for each row, from a pool of threads."""
    width = np.dtype(dtype).itemsize
    with open(path, "rb") as file, concurrent.futures.ThreadPoolExecutor(threads) as pool:
        read = functools.partial(os.pread, file.fileno(), (length + 1) * width)
        for starts in _starts(os.path.getsize(path) // width, batch_size, length, is_packed=False):
            rows = np.frombuffer(b"".join(pool.map(read, (starts * width).tolist())), dtype)
            rows = rows.reshape(batch_size, -1).astype(np.int32, copy=False)
            yield rows[:, :-1], rows[:, 1:]


def _starts(tokens: int, batch_size: int, length: int, is_packed: bool) -> Iterator[np.ndarray]:
    """Rows start at any token, unless they were packed beforehand."""
    random, step = np.random.default_rng(), length if is_packed else 1
    while True:
        yield step * random.integers((tokens - length - 1) // step + 1, size=batch_size)


LOOPS = {"nanogpt": nanogpt, "gather": gather, "preads": preads}


def token_rate(seconds: float, loop: str, batch_size: int, length: int, **keys: object) -> float:
    """Millions of tokens a second."""
    batches = _begun(loop, batch_size=batch_size, length=length, **keys)
    return batches_per_second(batches, seconds) * batch_size * length / 1e6


@functools.cache
def _begun(loop: str, **keys: object) -> Batches:
    """The same iterator in each round, so that only the first pays for its map's page faults."""
    return LOOPS[loop](**keys)
