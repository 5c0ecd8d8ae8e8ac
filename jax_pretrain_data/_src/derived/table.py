"""`Table`: rows of one width that are too many to hold, read from the cache a batch at a time.

A table is built in parts, each the stream of a cache entry, so that any machine can build any part in bounded
memory. A start holds only how many rows each part has, and opens a part when a row of it is first read.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from jax_pretrain_data._src.core.counting import running_total
from jax_pretrain_data._src.core.ranges import locate_in_parts
from jax_pretrain_data._src.derived.entry import Entry
from jax_pretrain_data._src.storage.filesystem import FileSystem
from jax_pretrain_data._src.storage.gather import StreamGather, Upcoming


class TablePart(NamedTuple):
    entry: Callable[[], Entry]  # gives the same object each time
    rows: int


def table_parts(entry: Callable[[int], Entry], counts: Sequence[int]) -> list[TablePart]:
    """From a function that gives each part's entry by its number, and each part's count of rows."""
    return [TablePart(functools.partial(entry, number), rows) for number, rows in enumerate(counts)]


class Table:
    """Rows of int64 values, numbered from 0 across the parts. Those may come from several sources."""

    def __init__(self, parts: Sequence[TablePart], row_bytes: int, files: FileSystem) -> None:
        self.parts, self._row_bytes, self._files = parts, row_bytes, files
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
        return locate_in_parts(self._bounds, rows, self._row_bytes)

    def read(self, parts: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        """The values of the rows at these places, one row after another."""
        return self._gather.read_joined(parts, offsets, np.full(len(parts), self._row_bytes)).view(np.int64)

    def will_read(self, upcoming: Upcoming, rows_per_record: float = 1) -> None:
        self._gather.will_read(upcoming, self._row_bytes * rows_per_record)
