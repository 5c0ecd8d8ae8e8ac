"""Reads a bucket in large ranges and keeps them, for an order that comes back to the same places."""

import numpy as np

from jax_pretrain_data._src.storage import buffers
from jax_pretrain_data._src.storage.block_cache import BlockCache
from jax_pretrain_data._src.storage.file import File
from jax_pretrain_data._src.storage.overlap import map_overlapping

_SMALLEST, _LARGEST = 256 << 10, 2 << 20
_CHUNKS_A_BLOCK = 4  # A block ends anywhere, so about one chunk more is fetched than it needs.
_WINDOWS_KEPT = 2  # the one in use, and the last, for a thread that lags


class Chunks:
    """For windows of `blocks` runs of about `block_bytes` each."""

    def __init__(self, block_bytes: int, blocks: int) -> None:
        size = self._size = min(max(block_bytes // _CHUNKS_A_BLOCK, _SMALLEST), _LARGEST)

        def size_of(chunk: tuple[File, int]) -> int:
            file, number = chunk
            return min(size, file.size - number * size)

        def fetch(chunk: tuple[File, int]) -> np.ndarray:
            file, number = chunk
            return file._read_range(number * size, size_of(chunk))

        self._cache = BlockCache(fetch, size_of, capacity=_WINDOWS_KEPT * blocks * (block_bytes + 2 * size))

    def read_ranges(self, file: File, offsets: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        if offsets.min() < 0 or (offsets + sizes).max() > file.size:
            return file.read_ranges(offsets, sizes)  # which says what is wrong
        parts = []  # each one's chunk, and its start and stop in that
        for offset, stop in zip(offsets.tolist(), (offsets + sizes).tolist(), strict=True):
            while offset < stop:
                number, start = divmod(offset, self._size)
                count = min(stop - offset, self._size - start)
                parts.append((number, start, start + count))
                offset += count
        numbers = sorted({number for number, _, _ in parts})
        fetched = map_overlapping(lambda number: self._cache.get([(file, number)])[0], numbers)
        chunks = dict(zip(numbers, fetched, strict=True))
        out = buffers.empty((int(sizes.sum()),), np.uint8)
        return np.concatenate([chunks[number][start:stop] for number, start, stop in parts], out=out)
