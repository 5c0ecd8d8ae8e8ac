"""Shards: what a format turns its files into.

A shard is the records of one file. All that it must do is `scan` them in order. It may also `divide` itself
among workers, scan some columns alone, or read records `by_number`; whatever it does not define is made from
its scan. Shards that give ranges of tokens are in `tokens/shards.py`.
"""

import abc
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jax_pretrain_data._src.core.counting import running_total
from jax_pretrain_data._src.core.errors import BadContent
from jax_pretrain_data._src.core.limits import LIMITS
from jax_pretrain_data._src.corpus.cells import (
    CachedColumns,
    Scan,
    cells_of_batches,
    cells_of_records,
    filled,
    split_name,
)
from jax_pretrain_data._src.corpus.content_hash import ContentRule
from jax_pretrain_data._src.derived import Cache, Entry, EntryWriter
from jax_pretrain_data._src.storage.file import File, digest
from jax_pretrain_data._src.text.columns import Columns, Record, holds_only_ids, renamed, worth_reading
from jax_pretrain_data._src.text.encoded import Encoded
from jax_pretrain_data._src.text.keep_columns import arrays_in, with_kept_of_table, without_kept
from jax_pretrain_data._src.text.options import ContentOptions
from jax_pretrain_data._src.text.stored_ids import ids_of_table

if TYPE_CHECKING:
    import pyarrow


Select = Callable[[list[str]], list[str]]  # from the names of a file's columns to those that are wanted
Batches = Iterable[tuple["pyarrow.RecordBatch", int]]  # each with the bytes of the file read so far


class Location(NamedTuple):
    """Where a record is stored. A Python source's `file` is its name."""

    file: str
    record: int  # from 0 within the file
    line: int | None = None  # from 1, in formats that have lines

    def __str__(self) -> str:
        return f"{self.file} record {self.record}" if self.line is None else f"{self.file} line {self.line}"


class Scanned(NamedTuple):
    """A record, with what its format can tell of it. `scan` may yield this in place of the record.

    Attributes:
        size: Roughly its bytes in memory.
        progress: The bytes of the stored file that have been read.
        line: Its line from 1, or 0 in formats without lines.
    """

    record: Record | BadContent
    size: int
    progress: int = 0
    line: int = 0


class Chunk(NamedTuple):
    """Consecutive records, or their tokens if the format can give those in bulk."""

    records: Sequence[Any] | Encoded  # each a record, a `BadContent`, or None if `preprocess` dropped it
    progress: int
    lines: Sequence[int] | None = None


class Slices(NamedTuple):
    """What `shrink_to` takes of one file (`share.py`)."""

    ranges: list[tuple[int, int]]  # of stored bytes, ascending
    rounding: float  # from 0 to 1. A record is taken if more than this much of it is wanted.
    probe: int  # how many decompressed bytes to judge the file's size from

    @property
    def size(self) -> int:
        return sum(stop - start for start, stop in self.ranges)

    def first_records(self, blocks: Sequence[tuple["Shard", int]]) -> list["Stretch"]:
        """For a file of blocks that are read from their start, each given with its count of records.

        A block gives as large a share of its records as the slices cover of its bytes.
        """
        firsts, size = running_total([count for _, count in blocks]).tolist(), blocks[0][0].file.size
        bounds = np.array([size * first // max(1, firsts[-1]) for first in firsts])
        covered = np.diff(sum(bounds.clip(start, stop) for start, stop in self.ranges))
        stretches = []
        for number in np.flatnonzero(covered).tolist():
            (shard, count), width = blocks[number], int(bounds[number + 1] - bounds[number])
            wanted = count * int(covered[number]) / width
            # The blocks do not all round the same way.
            if taken := math.ceil(wanted - (self.rounding + number * 0.618) % 1):
                place = functools.partial(tuple, (firsts[number], taken, 0))
                stretches.append(Stretch(shard, taken, width * taken / count, place))  # type: ignore[arg-type]
        return stretches


class Stretch(NamedTuple):
    """Consecutive records of a file: the first `count` of `shard`, or with None all of them."""

    shard: "Shard"
    count: int | None  # type: ignore[assignment]
    size: float  # about how many of the stored bytes they take
    # Gives how many records come before them, how many they are, and how many lines come before them.
    place: Callable[[], tuple[int, int, int]]


class NumberedRecords(abc.ABC):
    """An open shard, whose records can be read in any order."""

    blocks: np.ndarray | None = None  # the bounds of the runs of records that are decoded together, if any
    decoded_bytes = 0  # the size of all blocks in memory
    must_decode = False  # whether reading a block is costly even from a local disk

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def read(self, records: np.ndarray) -> Sequence[Record | BadContent]: ...

    def will_read(self, records: np.ndarray) -> None:  # noqa: B027
        """A hint that the blocks with these records come next."""

    def line_of(self, record: int) -> int | None:
        return None


class Shard(abc.ABC):
    """The records of one file. Making one must read nothing, since every start makes them all.

    Attributes:
        settings: JSON values for all that decides the records, besides the `files`. By default, its format's
            keys and code.
        is_read_whole: Whether opening it reads all of its files, which are then hashed whole.
    """

    first = 0  # the number in the file of the shard's first record
    settings: list[Any] | None = None
    is_read_whole = False
    is_partial = False  # whether it is a share of its file, which is then not read or hashed whole
    has_a_file_a_record = False  # whether each record is a file of its own, which `locate` names
    partition_values: Mapping[str, Any] = MappingProxyType({})  # what folders `key=value` give `where`
    attributes: Any = None  # its `ShardAttributes`, if the source has that key
    line_count = 0  # See `divide`.

    def __init__(self, file: File) -> None:
        self.file = file

    # What a format defines

    @abc.abstractmethod
    def scan(self) -> Iterable[Record | BadContent | Scanned]:
        """Every record in order, in bounded memory. A `BadContent` stands for one that is unusable.

        Records that are copied to the cache must be made of JSON values, bytes and arrays.
        """

    def divide(self, size: int) -> Sequence["Shard"]:
        """Parts of about `size` bytes that give its records between them, if a scan can start midway.

        A part counts lines from its own start, and sets `line_count` to how many it passed, blank ones too.
        """
        return []

    def scan_batches(self, select: Select) -> Batches | None:
        """The same records as Arrow batches of the selected columns, if the file stores columns apart.

        Each batch comes with the bytes of the file read so far. `select` takes the list of the file's
        columns, and returns those to read. Tokenising and `where` then read no others.
        """
        return None

    def records_in(self, batch: "pyarrow.RecordBatch") -> Sequence[Record | BadContent]:
        """The records of a batch from `scan_batches`."""
        return batch.to_pylist()

    def by_number(self, context: Any) -> NumberedRecords | None:
        """Opens the shard for a run without `packing`. With None, its records are copied to the cache.

        If only the content shows whether a file can be read in place, return the `by_number(context)` of a
        `RangeShard` or `NumberedShard` for it, or None.
        """
        return None

    # Which data it is, and where

    @property
    def files(self) -> Sequence[File]:
        """All the files that decide the records. A start notices when one of them has changed."""
        return (self.file,)

    def watch_every_file(self) -> None:  # noqa: B027
        """Makes `files` complete before data is derived. For a folder of images it is a sample at first."""

    @property
    def identity(self) -> Any:
        """JSON values that are the same for every copy of the data. Saved states hold a hash of them."""
        return _combined([file.identity for file in self.files])

    @property
    def cache_key(self) -> str:
        """With `settings`, what derived data is stored under."""
        return _combined([file.cache_key for file in self.files])

    @property
    def bytes_to_read(self) -> int:
        return self.file.size

    def locate(self, record: int, line: int | None = None) -> Location:
        """A record's place, which formats as the start of a message."""
        return Location(self.file.path, self.first + record, line or None)

    @property
    def numbers_in_file(self) -> np.ndarray | None:
        """Each record's number in its file, or None if those count up from `first`."""
        return None

    # What is made from the scans. These are not public, but our formats replace some with a quicker way.

    def scan_records(self) -> Iterator[Record | BadContent]:
        return (item.record if isinstance(item, Scanned) else item for item in self.scan())

    def count_records(self, most: int | None = None) -> int:
        """How many records it has. The count may stop at `most`."""
        return sum(1 for _ in itertools.islice(self.scan(), most))

    def stretches(self, slices: Slices) -> Sequence[Stretch]:
        """The records that `shrink_to` keeps. A format that cuts its files otherwise keeps other records."""
        return slices.first_records([(self, self.count_records())])

    def bytes_covered(self, slices: Slices) -> int:
        """How many stored bytes those `stretches` take, if that is quickly known, or else the slices' own."""
        return slices.size

    def scan_chunks(self) -> Iterator[Chunk]:
        records: list[Record | BadContent] = []
        lines: list[int] = []
        size = 0
        for item in self.scan():
            scanned = item if isinstance(item, Scanned) else Scanned(item, _rough_size(item))
            records.append(scanned.record)
            lines.append(scanned.line)
            size += scanned.size
            if size >= LIMITS.chunk_bytes or len(records) == LIMITS.chunk_records:
                yield Chunk(records, scanned.progress, lines)
                records, lines, size = [], [], 0
        if records:
            yield Chunk(records, self.file.size, lines)

    def chunks_to_tokenise(self, columns: Columns, reading: ContentOptions) -> Iterator[Chunk]:
        """Chunks that may lack the columns which do not decide the tokens."""
        batches = self.scan_batches(lambda stored: worth_reading(stored, columns, reading))
        if batches is None:
            return self.scan_chunks()
        return (
            Chunk(
                ids_in_bulk(batch, columns, reading) or self._with_arrays(batch, columns, reading), progress
            )
            for batch, progress in batches
            if batch.num_rows
        )

    def _with_arrays(
        self, batch: "pyarrow.RecordBatch", columns: Columns, reading: ContentOptions
    ) -> Sequence[Any]:
        """The records of a batch, in which kept lists of lists are NumPy arrays."""
        stored = {(columns or {}).get(name, name) for name in reading.keep_columns} & {*batch.column_names}
        arrays = {name: found for name in stored if (found := arrays_in(batch[name]))}
        if not arrays:
            return self.records_in(batch)
        return [
            record
            if isinstance(record, BadContent)
            else {**record, **{name: own[n] for name, own in arrays.items()}}
            for n, record in enumerate(self.records_in(batch.drop_columns(list(arrays))))
        ]

    def scan_cells(self, names: Sequence[str]) -> Scan:
        """The values of the columns that `where` compares. A dotted name looks into a column."""

        def select(stored: list[str]) -> list[str]:
            used = {found[0] for name in names if (found := split_name(name, stored.__contains__))}
            return [name for name in stored if name in used]

        if (batches := self.scan_batches(select)) is None:
            return cells_of_records(self.scan_records(), names)
        return cells_of_batches((batch for batch, _ in batches), names)

    def scan_hashes(self, rule: ContentRule) -> Iterator[int]:
        """The hash of each record's content, by which `holdout` decides."""
        return map(rule.hash, self.scan_records())

    def columns_key(self, names: Sequence[str]) -> Any:
        """JSON values for what decides `cached_columns`, besides `cache_key` and `settings`."""
        return {name: value for name, value in self.partition_values.items() if name in names} or None

    def hashes_key(self, rule: ContentRule) -> Any:
        """JSON values for what decides `content_hashes`, besides the files and `settings`."""
        return None

    def cached_columns(self, names: Sequence[str], cache: Cache) -> CachedColumns:
        """The columns that `where` compares: the shard's own, and those of any attribute files."""
        return self.attributes.columns(names) if self.attributes else self.own_columns(names, cache)

    def own_columns(self, names: Sequence[str], cache: Cache) -> CachedColumns:
        def scan(listed: Sequence[str]) -> Scan:
            defaults = [self.partition_values.get(name) for name in listed]
            return (list(map(filled, chunk, defaults)) for chunk in self.scan_cells(listed))

        key = [self.cache_key, self.settings, self.columns_key(names)]
        return CachedColumns.of(scan, names, key, self.file.path, cache)

    def content_hashes(self, rule: ContentRule, cache: Cache) -> Entry:
        """The entry whose paged array "hashes" holds the result of `scan_hashes`."""

        def build(writer: EntryWriter) -> None:
            hashes = self.scan_hashes(rule)
            writer.append_paged("hashes", np.zeros(0, np.uint64))
            while len(chunk := np.fromiter(itertools.islice(hashes, LIMITS.chunk_records), np.uint64)):
                writer.append_paged("hashes", chunk)

        files = [file.cache_key for file in self.files]
        key = [self.cache_key, files, self.settings, rule, self.hashes_key(rule)]
        return cache.entry("content-hashes", key, build, of=self.file.path)


class DerivedShard(Shard):
    """A shard that is made from the records of an `original`. It is the same data, in the same files."""

    def __init__(self, original: Shard, settings: list[Any] | None) -> None:
        super().__init__(original.file)
        self.original, self.settings, self.first = original, settings, original.first
        self.is_read_whole, self.has_a_file_a_record = original.is_read_whole, original.has_a_file_a_record
        self.is_partial = original.is_partial

    @property
    def files(self) -> Sequence[File]:
        return self.original.files

    def watch_every_file(self) -> None:
        self.original.watch_every_file()

    @property
    def identity(self) -> Any:
        return self.original.identity

    @property
    def cache_key(self) -> str:
        return self.original.cache_key

    @property
    def bytes_to_read(self) -> int:
        return self.original.bytes_to_read

    def locate(self, record: int, line: int | None = None) -> Location:
        return self.original.locate(record, line)


def files_key(shard: Shard) -> list[Any]:
    """JSON values that an exact copy of a shard's files shares, for `duplicate_files`."""
    return [shard.first, [file._content_hash or file.identity for file in shard.files]]


def _combined(hashes: list[str]) -> str:
    return hashes[0] if len(hashes) == 1 else digest(hashes)


def _rough_size(record: Record | BadContent) -> int:
    values = () if isinstance(record, BadContent) else record.values()
    return sum(
        len(value) for value in values if isinstance(value, Sized) and getattr(value, "shape", 1) != ()
    )


def ids_in_bulk(batch: "pyarrow.RecordBatch", columns: Columns, reading: ContentOptions) -> Encoded | None:
    """The tokens of a batch that holds nothing but token ids, with no Python for each record."""
    import pyarrow

    ours = renamed(dict(zip(batch.column_names, batch.columns, strict=True)), columns)
    if reading.pairs or isinstance(ours, BadContent) or "input_ids" not in ours:
        return None
    if not holds_only_ids(ours, columns, reading):
        return None
    encoded = ids_of_table(pyarrow.record_batch(without_kept(ours, reading.keep_columns)))
    return with_kept_of_table(encoded, ours, reading.keep_columns) if encoded else None


def split_bytes(joined: np.ndarray, sizes: np.ndarray) -> list[bytes]:
    """The byte ranges that `File.read_ranges` joined, one by one."""
    bounds = running_total(sizes).tolist()
    return [joined[start:stop].tobytes() for start, stop in itertools.pairwise(bounds)]
