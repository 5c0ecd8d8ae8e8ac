"""LitData's `TokensLoader`. This module runs in the `litdata` venv."""

import functools
import itertools
import tempfile

import litdata
import numpy as np
import torch
from litdata.streaming import Cache

from benchmarks.timing import batches_per_second

_CHUNK_ROWS = 16384  # 64 MB, as its guide advises


def token_rate(seconds: float, paths: list[str], batch_size: int, length: int, workers: int) -> float:
    """Millions of tokens a second in shuffled rows of these uint16 files."""
    dataset = litdata.StreamingDataset(
        _copy(tuple(paths), length), item_loader=litdata.TokensLoader(length), shuffle=True, drop_last=True
    )
    loader = litdata.StreamingDataLoader(
        dataset, batch_size=batch_size, num_workers=workers, collate_fn=_stacked
    )
    endless = itertools.chain.from_iterable(itertools.repeat(loader))
    return batches_per_second(endless, seconds, workers) * batch_size * length / 1e6


def _stacked(rows: list[np.ndarray]) -> torch.Tensor:
    return torch.from_numpy(np.stack(rows))


@functools.cache
def _copy(paths: tuple[str, ...], length: int) -> str:
    """The folder of a copy in its own format."""
    folder, size = tempfile.mkdtemp(), _CHUNK_ROWS * length
    cache = Cache(folder, chunk_size=size, item_loader=litdata.TokensLoader())
    tokens = np.concatenate([np.fromfile(path, np.uint16) for path in paths])
    for number, start in enumerate(range(0, len(tokens), size)):
        cache[number] = tokens[start : start + size]
    cache.done()
    cache.merge()
    return folder
