"""Reads the streams of many cache entries, a batch at a time.

A `StreamGather` reads any ranges of them. A `Table` on top of it holds rows of one width that are too many
for memory. A table is built in parts, each the stream of an entry, so any machine can build any part in
bounded memory. A start holds only how many rows each part has, and opens a part when it is first read.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from jax_pretrain_data._src.core.compiling import brief_kernel
from jax_pretrain_data._src.core.counting import groups, last_at_most, running_total
from jax_pretrain_data._src.core.errors import DataError
from jax_pretrain_data._src.core.random import make_key
from jax_pretrain_data._src.core.ranges import place_ranges
from jax_pretrain_data._src.derived.cache import Entry
from jax_pretrain_data._src.derived.entry_file import covering_pages, unseal_pages
from jax_pretrain_data._src.storage import buffers
from jax_pretrain_data._src.storage.file import File
from jax_pretrain_data._src.storage.filesystem import FileSystem
from jax_pretrain_data._src.storage.gather import Gather, Upcoming


class StreamGather:
    """A gather from the streams of `count` numbered entries, which verifies every page that it reads."""

    def __init__(
        self, count: int, entry: Callable[[int], Entry], open_file: Callable[[int], File], files: FileSystem
    ) -> None:
        keys = self._keys = np.zeros(count, np.uint64)

        def open_with_key(number: int) -> File:
            keys[number] = make_key(entry(number).key)
            return open_file(number)

        self._entry, self._pages = entry, Gather(count, open_with_key, files)

    def read_joined(self, streams: np.ndarray, offsets: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        joined = buffers.empty((int(sizes.sum()),), np.uint8)
        with contextlib.suppress(DataError, FileNotFoundError):
            pages, starts = self._pages.read(streams, *covering_pages(offsets, sizes))
            if unseal_pages(pages, starts, self._keys[streams], offsets, sizes, joined):
                return joined
        # A file is lost or damaged. When an entry reads on its own, it finds or builds its file again.
        bounds = running_total(sizes)
        for number, own in groups(streams):
            repaired = self._entry(number).read_ranges(offsets[own], sizes[own])
            place_ranges(repaired, bounds[own], sizes[own], joined)
        self._pages.forget(streams)
        return joined

    def will_read(self, upcoming: Upcoming, bytes_per_record: float) -> None:
        self._pages.will_read(upcoming, bytes_per_record)


class TablePart(NamedTuple):
    entry: Callable[[], Entry]  # gives the same object each time
    rows: int


def table_parts(entry: Callable[[int], Entry], counts: Sequence[int]) -> list[TablePart]:
    """A table's parts, from a function that gives part n's entry, and each part's count of rows."""
    return [TablePart(functools.partial(entry, number), rows) for number, rows in enumerate(counts)]


class Table:
    """Rows of int64 values, numbered from 0 across the parts. The parts may come from several sources."""

    def __init__(self, parts: Sequence[TablePart], row_bytes: int, files: FileSystem) -> None:
        self.parts, self._row_bytes = parts, row_bytes
        self._bounds = running_total([part.rows for part in parts])
        self._gather = StreamGather(
            len(parts),
            lambda number: parts[number].entry(),
            lambda number: parts[number].entry().stream_file(row_bytes * parts[number].rows),
            files,
        )

    def __len__(self) -> int:
        return int(self._bounds[-1])

    def locate(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The part that holds each row, and the row's offset there in bytes."""
        return _locate(self._bounds, rows, self._row_bytes)

    def read(self, parts: np.ndarray, offsets: np.ndarray, counts: np.ndarray | int = 1) -> np.ndarray:
        """The values of `counts` rows from each of these places, one row after another."""
        sizes = np.full(len(parts), counts * self._row_bytes)
        return self._gather.read_joined(parts, offsets, sizes).view(np.int64)

    def will_read(self, upcoming: Upcoming, rows_per_record: float = 1) -> None:
        self._gather.will_read(upcoming, self._row_bytes * rows_per_record)


@brief_kernel
def _locate(bounds: np.ndarray, rows: np.ndarray, row_bytes: int) -> tuple[np.ndarray, np.ndarray]:
    """The part and byte offset of each row of a table whose part n starts at row `bounds[n]`."""
    parts, offsets = np.empty(len(rows), np.int64), np.empty(len(rows), np.int64)
    for i in range(len(rows)):
        if not 0 <= rows[i] < bounds[-1]:
            raise IndexError("There is no such record.")
        parts[i] = last_at_most(bounds, rows[i])
        offsets[i] = (rows[i] - bounds[parts[i]]) * row_bytes
    return parts, offsets
