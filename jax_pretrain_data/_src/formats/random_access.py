"""Shards whose records are read in place, in any order."""

import abc
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from jax_pretrain_data._src.core.errors import BadContent, DataError
from jax_pretrain_data._src.corpus.context import Context
from jax_pretrain_data._src.corpus.shards import (
    CHUNK_BYTES,
    CHUNK_RECORDS,
    NumberedRecords,
    Scanned,
    Shard,
    split_bytes,
)
from jax_pretrain_data._src.derived import Entry, EntryWriter
from jax_pretrain_data._src.storage.file import File
from jax_pretrain_data._src.text.columns import Record
from jax_pretrain_data._src.text.limits import MAX_RECORD_BYTES, TOO_LARGE

_SCANNED_AT_ONCE = 64


class NumberedShard(Shard):
    """For files that have an index of their own."""

    @abc.abstractmethod
    def count(self) -> int:
        """How many records it has."""

    @abc.abstractmethod
    def read(self, numbers: np.ndarray) -> Sequence[Record | BadContent]:
        """The records with these numbers, from 0. Several threads call it at once."""

    def scan(self) -> Iterable[Record | BadContent | Scanned]:
        count = self.count()
        for start in range(0, count, _SCANNED_AT_ONCE):
            yield from self.read(np.arange(start, min(start + _SCANNED_AT_ONCE, count)))

    def by_number(self, context: Context) -> NumberedRecords | None:
        return _OwnIndex(self)


class _OwnIndex(NumberedRecords):
    def __init__(self, shard: NumberedShard) -> None:
        self._shard = shard

    def __len__(self) -> int:
        return self._shard.count()

    def read(self, records: np.ndarray) -> Sequence[Record | BadContent]:
        return self._shard.read(records)


class RangeShard(Shard):
    """For files in which each record is one range of bytes. The ranges are found once, and cached."""

    is_read_whole = True  # unless `ranges` reads only an index

    @abc.abstractmethod
    def ranges(self) -> Iterable[tuple[int, int]]:
        """Each record's offset and size, in order."""

    @abc.abstractmethod
    def parse(self, data: bytes) -> Record | BadContent:
        """The record that a range holds. Several threads call it at once."""

    def scan(self) -> Iterable[Record | BadContent | Scanned]:
        for ranges in self._checked_ranges():
            chunks = np.cumsum(ranges[:, 1]) // CHUNK_BYTES
            for chunk in np.split(ranges, np.flatnonzero(np.diff(chunks)) + 1):
                for data, (offset, size) in zip(read_each(self.file, chunk), chunk.tolist(), strict=True):
                    yield Scanned(self.parse(data), size, offset + size)

    def by_number(self, context: Context) -> NumberedRecords | None:
        def build(writer: EntryWriter) -> None:
            writer.append_to_table("ranges", np.empty(0, np.int64))
            for ranges in self._checked_ranges():
                writer.append_to_table("ranges", ranges.reshape(-1))

        entry = context.cache.entry("ranges", [self.cache_key, self.settings], build, of=self.file.path)
        return CachedRanges(self.file, entry, self.parse)

    def _checked_ranges(self) -> Iterator[np.ndarray]:
        ranges, done = iter(self.ranges()), 0
        while some := list(itertools.islice(ranges, CHUNK_RECORDS)):
            for number, (offset, size) in enumerate(some, done):
                if not 0 <= offset <= offset + size <= self.file.size:
                    raise DataError(
                        f"{self.locate(number)}: it lies outside the file's {self.file.size:,} bytes, so "
                        "the file is cut off or damaged. Copy or write it again."
                    )
                if size > MAX_RECORD_BYTES:
                    raise DataError(f"{self.locate(number)}: {TOO_LARGE}. Split it.")
            done += len(some)
            yield np.array(some, np.int64)


def read_each(file: File, ranges: np.ndarray) -> list[bytes]:
    """The bytes for each row of `ranges`, which is an offset and a size."""
    offsets, sizes = ranges.T.copy()
    return split_bytes(file.read_ranges(offsets, sizes), sizes)


class CachedRanges(NumberedRecords):
    """Records that lie where the table `ranges` of a cache entry says."""

    def __init__(self, file: File, entry: Entry, parse: Callable[[bytes], Record | BadContent]) -> None:
        self._file, self._entry, self._parse = file, entry, parse

    def __len__(self) -> int:
        return self._entry.count("ranges") // 2

    def read(self, records: np.ndarray) -> Sequence[Record | BadContent]:
        return list(map(self._parse, read_each(self._file, self._entry.take_pairs("ranges", records))))
