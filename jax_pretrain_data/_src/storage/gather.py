"""Reads the byte ranges that a batch needs in one call, whichever files they are in.

Ranges that touch are merged into spans, and the spans are read into one buffer. Compiled code reads them if
all their files are local (`native_reads.py`). Otherwise, or if that fails, each file reads its own spans,
concurrently if they wait for a network, and retries or names the cause.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jax_pretrain_data._src.core import ranges, timing
from jax_pretrain_data._src.core.compiling import brief_kernel
from jax_pretrain_data._src.core.counting import groups
from jax_pretrain_data._src.storage import buffers
from jax_pretrain_data._src.storage.block_cache import BlockCache
from jax_pretrain_data._src.storage.file import File
from jax_pretrain_data._src.storage.filesystem import FileSystem
from jax_pretrain_data._src.storage.native_reads import NativeReader
from jax_pretrain_data._src.storage.overlap import map_overlapping
from jax_pretrain_data._src.storage.spans import Spans, merge_ranges

_UNOPENED = -1  # in place of a file's size
_SMALLEST_CHUNK, _LARGEST_CHUNK = 256 << 10, 2 << 20
_CHUNKS_PER_BLOCK = 4  # A block ends anywhere, so about one chunk more is fetched than it needs.
_WINDOWS_CACHED = 2  # the one in use, and the one before it for a thread that lags


class Upcoming(NamedTuple):
    """What a shuffle window says about the reads to come. It is a hint, and never changes what they return.

    A window shuffles a few blocks, which are runs of consecutive records, and then moves on to others.
    """

    records: np.ndarray  # one from each block that comes next; none unless the format has blocks of its own
    block_records: float = 0  # the usual number of records in a block
    blocks_in_use: int = 0  # how many blocks reads keep coming back to; 0 if caching them would not pay


class Gather:
    """Reads ranges of `count` numbered files, and opens each file when it is first needed.

    Range i is `sizes[i]` bytes from `offsets[i]` of file `files[i]`, all int64. Ranges may overlap or be
    empty. Any thread may read.
    """

    def __init__(self, count: int, open_file: Callable[[int], File], file_system: FileSystem) -> None:
        self._open_file = open_file
        self._files: dict[int, File] = {}
        self._file_sizes = np.full(count, _UNOPENED)
        self._native = NativeReader(count, file_system)
        self._chunks: _ChunkCache | None = None

    def read(
        self, files: np.ndarray, offsets: np.ndarray, sizes: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """A buffer of bytes, and where each range starts in it."""
        self._open_and_check(files, offsets, sizes)
        # Each file is opened and checked once. Sorting by offset too would cost more than it merges.
        spans, starts = merge_ranges(files.argsort(kind="stable"), files, offsets, sizes)
        buffer = buffers.empty((spans.bounds.item(-1),), np.uint8)
        if len(buffer) and not self._native.read(spans, buffer):
            map_overlapping(lambda group: self._read_file(*group, spans, buffer), groups(spans.files))
        return buffer, starts

    def read_joined(self, files: np.ndarray, offsets: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """The ranges' bytes end to end, which costs a copy unless they were read that way."""
        buffer, starts = self.read(files, offsets, sizes)
        if ((starts == sizes.cumsum() - sizes) | (sizes == 0)).all():
            return buffer
        joined = buffers.empty((int(sizes.sum()),), np.uint8)
        ranges.copy_ranges(buffer, starts, sizes, joined)
        return joined

    def will_read(self, upcoming: Upcoming, bytes_per_record: float) -> None:
        """From now on, objects in buckets are fetched in large chunks, which are cached for the window."""
        window = int(upcoming.block_records * bytes_per_record), upcoming.blocks_in_use
        if upcoming.blocks_in_use and not (self._chunks and self._chunks.window == window):
            self._chunks = _ChunkCache(*window)

    def forget(self, files: np.ndarray) -> None:
        """Has the next read open these files again. That is left to a read, since opening can fail too."""
        self._file_sizes[files] = _UNOPENED

    def _open_and_check(self, files: np.ndarray, offsets: np.ndarray, sizes: np.ndarray) -> None:
        while True:
            number, file_size = _first_file_exceeded(self._file_sizes, files, offsets, sizes)
            if number < 0:
                return
            if file_size != _UNOPENED:
                raise self._files[number]._outside()
            needed = np.unique(files[sizes != 0])
            map_overlapping(self._open, needed[self._file_sizes[needed] == _UNOPENED].tolist())

    def _open(self, number: int) -> None:
        file = self._files[number] = self._open_file(number)
        self._native.register(number, file)
        self._file_sizes[number] = file.size

    def _read_file(self, number: int, own: np.ndarray, spans: Spans, buffer: np.ndarray) -> None:
        """Reads the consecutive spans `own`, which are those of one file."""
        file, out = self._files[number], buffer[spans.bounds[own[0]] : spans.bounds[own[-1] + 1]]
        if self._chunks and not file._native():
            with timing.reading(file.path):  # It may wait for a chunk that another batch has asked for.
                self._chunks.fetch(file, spans.offsets[own], spans.sizes[own], out)
        else:
            file._fetch(spans.offsets[own], spans.sizes[own], out)
            self._native.register(number, file)  # The file may have accepted a new stamp, as after a `chmod`.


@brief_kernel
def _first_file_exceeded(
    file_sizes: np.ndarray, files: np.ndarray, offsets: np.ndarray, sizes: np.ndarray
) -> tuple[int, int]:
    """The number and size of the first file that does not hold its range, or -1 and 0."""
    for i in range(len(files)):
        if sizes[i] and (offsets[i] < 0 or not 0 < sizes[i] <= file_sizes[files[i]] - offsets[i]):
            return files[i], file_sizes[files[i]]
    return -1, 0


def chunk_bytes(block_bytes: int) -> int:
    """The size of the chunks in which a shuffle window's blocks are fetched."""
    return min(max(block_bytes // _CHUNKS_PER_BLOCK, _SMALLEST_CHUNK), _LARGEST_CHUNK)


class _ChunkCache:
    """Fetches files in aligned chunks, and holds enough of them for `blocks` runs of `block_bytes` each."""

    def __init__(self, block_bytes: int, blocks: int) -> None:
        self.window = block_bytes, blocks
        size = self._chunk_bytes = chunk_bytes(block_bytes)

        def size_of(chunk: tuple[File, int]) -> int:
            file, number = chunk
            return min(size, file.size - number * size)

        def load(chunk: tuple[File, int]) -> np.ndarray:
            file, number = chunk
            return file._read_range(number * size, size_of(chunk))

        self._cache = BlockCache(load, size_of, capacity=_WINDOWS_CACHED * blocks * (block_bytes + 2 * size))

    def fetch(self, file: File, offsets: np.ndarray, sizes: np.ndarray, out: np.ndarray) -> None:
        slices = []  # the number of a chunk, and a start and stop within it
        for offset, stop in zip(offsets.tolist(), (offsets + sizes).tolist(), strict=True):
            while offset < stop:
                number, start = divmod(offset, self._chunk_bytes)
                count = min(stop - offset, self._chunk_bytes - start)
                slices.append((number, start, start + count))
                offset += count
        numbers = sorted({number for number, _, _ in slices})
        loaded = map_overlapping(lambda number: self._cache.get([(file, number)])[0], numbers)
        chunks = dict(zip(numbers, loaded, strict=True))
        np.concatenate([chunks[number][start:stop] for number, start, stop in slices], out=out)
