"""What a format turns its files into."""

import abc
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from jax_pretrain_data._src.core.counting import running_total
from jax_pretrain_data._src.core.errors import BadContent
from jax_pretrain_data._src.corpus.cached_columns import CachedColumns
from jax_pretrain_data._src.corpus.cells import Scan, cells_of_records, filled
from jax_pretrain_data._src.corpus.content_hash import ContentRule
from jax_pretrain_data._src.corpus.context import Context
from jax_pretrain_data._src.corpus.records import Location
from jax_pretrain_data._src.derived import Entry, EntryWriter
from jax_pretrain_data._src.storage.file import File, digest
from jax_pretrain_data._src.text.columns import Columns, Record
from jax_pretrain_data._src.text.encoded import Encoded
from jax_pretrain_data._src.text.reading import Reading

# Enough at a time to keep every core tokenising.
CHUNK_BYTES = 2 << 20
CHUNK_RECORDS = 8192


class Scanned(NamedTuple):
    """A record, with what its format can tell of it."""

    record: Record | BadContent
    size: int  # roughly its bytes in memory
    progress: int = 0  # bytes of the stored file that have been read
    line: int = 0  # from 1; 0 in formats without lines


class Chunk(NamedTuple):
    """Consecutive records, or their tokens if the format can give those in bulk."""

    records: Sequence[Any] | Encoded  # each a record, a `BadContent`, or None if a filter dropped it
    progress: int
    lines: Sequence[int] | None = None


class NumberedRecords(abc.ABC):
    """One shard's records, in any order."""

    # Record numbers from 0 that bound the runs which are read as a whole, if there are such runs.
    blocks: np.ndarray | None = None
    decoded_bytes = 0  # the size of all blocks in memory
    must_decode = False  # whether reading a block is costly even from a local disk

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def read(self, records: np.ndarray) -> Sequence[Record | BadContent]: ...

    def will_read(self, records: np.ndarray) -> None:  # noqa: B027
        """A hint that the blocks with these records come next."""

    def stored_at(self, record: int) -> tuple[int, int | None]:
        """Its number in the shard, and its line if it has one."""
        return record, None

    @property
    def listed(self) -> np.ndarray | None:
        """Those numbers for all records, if they are not the records' own."""
        return None


class Shard(abc.ABC):
    """The records of one file. Making one must read nothing, since every start makes them all."""

    first = 0  # the number in the file of the shard's first record
    # JSON values for all that decides the records, besides the file. By default, its format's keys and code.
    settings: list[Any] | None = None
    is_read_whole = False  # whether opening it reads all of its files, which are then hashed whole
    _has_a_file_a_record = False  # which `locate` then names
    _partition: Mapping[str, Any] = MappingProxyType({})  # the columns that folders `key=value` give `where`
    _line_count = 0  # so far, blank ones included, in a part that `_divided` gave

    def __init__(self, file: File) -> None:
        self.file = file

    @abc.abstractmethod
    def scan(self) -> Iterable[Record | BadContent | Scanned]:
        """Every record in order, in bounded memory. A `BadContent` stands for one that is unusable."""

    def by_number(self, context: Context) -> NumberedRecords | None:
        """For runs without `packing`. With None, the records are copied to the cache and read from there."""
        return None

    def _chunks_to_tokenise(self, columns: Columns, reading: Reading) -> Iterator[Chunk]:
        """A format may leave out the columns that do not decide the tokens."""
        return in_chunks(self)

    def _watch_every_file(self) -> None:  # noqa: B027
        """Called before anything is derived from the records, for a shard whose `files` are only a sample."""

    def _divided(self, size: int) -> Sequence["Shard"]:
        """Parts of about `size` bytes that give its records between them, if a scan can start midway."""
        return []

    @property
    def files(self) -> Sequence[File]:
        """All the files that decide the records. A start notices when one of them has changed."""
        return (self.file,)

    @property
    def identity(self) -> Any:
        """JSON values that are the same for every copy of the data. Saved states hold a hash of them."""
        return _one_or_all([file.identity for file in self.files])

    @property
    def cache_key(self) -> str:
        """With `settings`, what derived data is stored under."""
        return _one_or_all([file.cache_key for file in self.files])

    def locate(self, record: int, line: int | None = None) -> Location:
        return Location(self.file.path, self.first + record, line or None)

    def _cached_columns(self, names: Sequence[str], context: Context) -> CachedColumns:
        """All that `where` needs of a shard."""
        partition = {name: self._partition[name] for name in names if name in self._partition}

        def scan(listed: Sequence[str]) -> Scan:
            for chunk in self._scan_cells(listed):
                yield [filled(cells, partition.get(name)) for name, cells in zip(listed, chunk, strict=True)]

        key = [self.cache_key, self.settings, *([partition] if partition else [])]
        return CachedColumns.of(scan, names, key, self.file.path, context)

    def _content_hashes(self, rule: ContentRule, context: Context) -> Entry:
        """All that `holdout` needs of a shard: the entry whose table "hashes" has each record's hash."""

        def build(writer: EntryWriter) -> None:
            hashes = self._scan_hashes(rule)
            writer.append_to_table("hashes", np.zeros(0, np.uint64))
            while len(chunk := np.fromiter(itertools.islice(hashes, CHUNK_RECORDS), np.uint64)):
                writer.append_to_table("hashes", chunk)

        key = [self.cache_key, [file.cache_key for file in self.files], self.settings, rule]
        return context.cache.entry("content-hashes", key, build, of=self.file.path)

    def _scan_hashes(self, rule: ContentRule) -> Iterator[int]:
        return map(rule.hash, self._records())

    def _scan_cells(self, names: Sequence[str]) -> Scan:
        return cells_of_records(self._records(), names)

    def _records(self) -> Iterator[Record | BadContent]:
        return (item.record if isinstance(item, Scanned) else item for item in self.scan())


class DerivedShard(Shard):
    """What is made of another shard's records. It is the same data, in the same files."""

    def __init__(self, shard: Shard) -> None:
        super().__init__(shard.file)
        self._shard, self._has_a_file_a_record = shard, shard._has_a_file_a_record

    @property
    def files(self) -> Sequence[File]:
        return self._shard.files

    @property
    def identity(self) -> Any:
        return self._shard.identity


def _one_or_all(hashes: list[str]) -> str:
    return hashes[0] if len(hashes) == 1 else digest(hashes)


def distinct_settings(shards: Sequence[Shard]) -> list[str]:
    by_object = {id(shard.settings): shard.settings for shard in shards}
    return sorted({digest(settings) for settings in by_object.values()})


def in_chunks(shard: Shard) -> Iterator[Chunk]:
    records: list[Record | BadContent] = []
    lines: list[int] = []
    size = 0
    for item in shard.scan():
        scanned = item if isinstance(item, Scanned) else Scanned(item, _rough_size(item))
        records.append(scanned.record)
        lines.append(scanned.line)
        size += scanned.size
        if size >= CHUNK_BYTES or len(records) == CHUNK_RECORDS:
            yield Chunk(records, scanned.progress, lines)
            records, lines, size = [], [], 0
    if records:
        yield Chunk(records, shard.file.size, lines)


def _rough_size(record: Record | BadContent) -> int:
    values = () if isinstance(record, BadContent) else record.values()
    return sum(
        len(value) for value in values if isinstance(value, Sized) and getattr(value, "shape", 1) != ()
    )


def split_bytes(joined: np.ndarray, sizes: np.ndarray) -> list[bytes]:
    """The pieces that `read_ranges` joined."""
    bounds = running_total(sizes).tolist()
    return [joined[bounds[i] : bounds[i + 1]].tobytes() for i in range(len(sizes))]
