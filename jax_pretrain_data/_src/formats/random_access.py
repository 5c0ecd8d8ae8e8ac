"""The bases of shards whose records are read in place, in any order.

Each gives a format `scan` and `by_number` for what is natural to its files: an index of their own, a range of
bytes for each record, or a file for each record.
"""

import abc
import collections
import hashlib
import itertools
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from jax_pretrain_data._src.core.errors import BadContent, DataError
from jax_pretrain_data._src.core.limits import LIMITS
from jax_pretrain_data._src.corpus.content_hash import ContentRule, hash_of_texts
from jax_pretrain_data._src.corpus.shards import Location, NumberedRecords, Scanned, Shard, split_bytes
from jax_pretrain_data._src.derived import Entry, EntryWriter
from jax_pretrain_data._src.storage.file import File, MemoryFile, digest, wait_for_tick_after
from jax_pretrain_data._src.storage.file_kinds import refuse_pointer
from jax_pretrain_data._src.storage.filesystem import FileSystem
from jax_pretrain_data._src.text.columns import Record
from jax_pretrain_data._src.text.limits import MAX_RECORD_BYTES, TOO_LARGE

_SCANNED_AT_ONCE = 64
_BETWEEN_NAMES = "\0"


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

    def by_number(self, context: Any) -> NumberedRecords | None:
        return _OwnIndex(self)


class _OwnIndex(NumberedRecords):
    def __init__(self, shard: NumberedShard) -> None:
        self._shard = shard

    def __len__(self) -> int:
        return self._shard.count()

    def read(self, records: np.ndarray) -> Sequence[Record | BadContent]:
        return self._shard.read(records)


class RangeShard(Shard):
    """For files in which each record is one range of bytes. The ranges are found once, and cached.

    The file is hashed whole. Set `is_read_whole = False` if `ranges` reads only an index.
    """

    is_read_whole = True

    @abc.abstractmethod
    def ranges(self) -> Iterable[tuple[int, int]]:
        """Each record's offset and size, in order."""

    @abc.abstractmethod
    def parse(self, data: bytes) -> Record | BadContent:
        """The record that a range holds. Several threads call it at once."""

    def scan(self) -> Iterable[Record | BadContent | Scanned]:
        for ranges in self._checked_ranges():
            chunks = np.cumsum(ranges[:, 1]) // LIMITS.chunk_bytes
            for chunk in np.split(ranges, np.flatnonzero(np.diff(chunks)) + 1):
                for data, (offset, size) in zip(read_each(self.file, chunk), chunk.tolist(), strict=True):
                    yield Scanned(self.parse(data), size, offset + size)

    def by_number(self, context: Any) -> NumberedRecords | None:
        def build(writer: EntryWriter) -> None:
            writer.append_paged("ranges", np.empty(0, np.int64))
            for ranges in self._checked_ranges():
                writer.append_paged("ranges", ranges.reshape(-1))

        entry = context.cache.entry("ranges", [self.cache_key, self.settings], build, of=self.file.path)
        return CachedRanges(self.file, entry, self.parse)

    def _checked_ranges(self) -> Iterator[np.ndarray]:
        ranges, done = iter(self.ranges()), 0
        while some := list(itertools.islice(ranges, LIMITS.chunk_records)):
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


class FolderShard(NumberedShard):
    """For records that are files of their own. In states, the names and the first file stand for its data.

    Args:
        records: For each of at least one record, the paths of its files from `folder`. The first of them is
            where the record is said to be.
    """

    has_a_file_a_record = True
    name_in_source = ""  # the path of its folder

    def __init__(self, files: FileSystem, folder: str, records: Sequence[Sequence[str]]) -> None:
        names = [os.fsencode(_BETWEEN_NAMES.join(record)) for record in records]
        self._names, self._bounds = b"".join(names), np.cumsum([0, *map(len, names)])
        super().__init__(MemoryFile(folder, np.frombuffer(self._names, np.uint8)))
        self.file.version = hashlib.blake2b(b"\0\0".join(names), digest_size=16).hexdigest()
        self._system, self._listed_at = files, time.time_ns()
        self._sample = self._open(self._paths(0)[0])
        self._stamp: File | None = None  # Its version is a hash of every file's size and times.

    @abc.abstractmethod
    def parse(self, files: Sequence[File]) -> Record | BadContent:
        """The record that these files hold. A `DataError` makes it a bad one. Several threads call it."""

    @property
    def files(self) -> Sequence[File]:
        # Every start asks for these, once all shards are listed. Any change after it must seem to be later.
        wait_for_tick_after(self._listed_at)
        return self.file, self._sample, *filter(None, [self._stamp])

    @property
    def identity(self) -> Any:
        return [self.file.version, self._sample.identity]

    @property
    def cache_key(self) -> str:
        return digest(self.identity, self._sample.version, self._stamp and self._stamp.version)

    def watch_every_file(self) -> None:
        if self._stamp:
            return
        by_folder = collections.defaultdict(set)
        for record in range(self.count()):
            for folder, name in map(os.path.split, self._paths(record)):
                by_folder[folder].add(name)

        def stamp(folder: str) -> str:
            found = self._system.as_listed().children(folder, by_folder[folder].__contains__).files
            return digest(sorted((file.name, file.size, file.version, file.touched) for file in found))

        self._stamp = MemoryFile(os.path.join(self.file.path, "*"), np.empty(0, np.uint8))
        self._stamp.version = digest(self._system.map(stamp, by_folder))
        # So that it does not share a manifest with a source that has no stamp.
        self.settings = [self.settings, "every file"]

    def scan_hashes(self, rule: ContentRule) -> Iterator[int]:
        """A record counts by its path within the source, so that `holdout` opens no file."""
        paths = (
            os.path.join(self.name_in_source, self._names_of(record)[0]) for record in range(self.count())
        )
        return (hash_of_texts([path]) for path in paths)

    def count(self) -> int:
        return len(self._bounds) - 1

    def read(self, numbers: np.ndarray) -> Sequence[Record | BadContent]:
        def record(number: int) -> Record | BadContent:
            files = [self._open(path) for path in self._paths(number)]
            if sum(file.size for file in files) > MAX_RECORD_BYTES:
                return BadContent(f"{TOO_LARGE}. Shrink it.")
            copies = self._system.map(MemoryFile.copy_of, files)
            for copy in copies:
                refuse_pointer(copy)
            try:
                return self.parse(copies)
            except DataError as error:  # All has been read by now, so it is the same on every host.
                return BadContent(str(error))

        return self._system.map(record, numbers.tolist())

    def locate(self, record: int, line: int | None = None) -> Location:
        return Location(self._paths(record)[0], 0)

    def _paths(self, record: int) -> list[str]:
        return [os.path.join(self.file.path, name) for name in self._names_of(record)]

    def _names_of(self, record: int) -> list[str]:
        return os.fsdecode(self._names[self._bounds[record] : self._bounds[record + 1]]).split(_BETWEEN_NAMES)

    def _open(self, path: str) -> File:
        if not (file := self._system.file(path)):
            raise DataError(f"{path}: the file has gone since its folder was listed. Put it back.")
        file._refuse_if_changed_since(self._listed_at)
        return file
