"""Shards that give ranges of tokens: a format's own files of ids, or entries of the token cache.

One file has a shard's tokens, record after record, and one has the records' int32 lengths. A `ShardSummary`
says where in those files they lie, and in which `TokenLayout`, so reading a piece takes no other look-up.
"""

import abc
import itertools
import json
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jax_pretrain_data._src.core.counting import divide_up, running_total
from jax_pretrain_data._src.core.spec import STANDARD, fill_of
from jax_pretrain_data._src.corpus.cells import Scan, no_columns
from jax_pretrain_data._src.corpus.shards import Location, Shard, files_key
from jax_pretrain_data._src.derived import BuildId, Entry, EntryWriter
from jax_pretrain_data._src.storage.file import File

_LENGTHS_AT_ONCE = 1 << 20
_PROBLEMS_A_GROUP = 4096  # They are much alike, so in groups they compress to a few bytes each.


class TokenLayout(NamedTuple):
    """How tokens are stored, and what comes with them. The shards of a source have only a few."""

    dtype: str
    # Only the token cache has more than ids.
    columns: tuple[str, ...] = ("input_ids",)  # the values that it stores for each token, one after another
    has_labels: bool = False  # Unless they are a column, the sign of an id says that it is not trained.
    has_own_targets: bool = False
    record_fields: tuple[str, ...] = ()
    holds_documents: bool = False  # whether all are text between the tokenizer's `document_ends`
    has_dropped_records: bool = False
    # The further fields that are not int32.
    float_fields: tuple[str, ...] = ()
    bool_fields: tuple[str, ...] = ()
    # The name, type and k of each field with k values a token. They follow the columns, padded to 4 bytes.
    array_fields: tuple[tuple[str, str, int], ...] = ()
    # The name and type of each column that is read from the data's own file, widest first. If there are any,
    # the entry's stream holds no tokens, but for each record the int64 offset of each column.
    in_file: tuple[tuple[str, str], ...] = ()
    # Only a format's own files have these.
    has_gaps: bool = False  # whether its records lie apart, where its `ranges_entry` says
    has_mask: bool = False  # whether its `mask_file` says which tokens are trained

    @property
    def token_fields(self) -> tuple[str, ...]:
        return (*(name for name in self.columns[1:] if name != "labels"), *self.array_types)

    @property
    def array_types(self) -> dict[str, np.dtype]:
        return {name: np.dtype((dtype, (count,))) for name, dtype, count in self.array_fields}

    def type_of(self, field: str) -> np.dtype:
        if field in self.array_types:
            return self.array_types[field]
        if field in self.float_fields:
            return np.dtype(np.float32)
        return np.dtype(bool if field in self.bool_fields else np.int32)

    @property
    def width(self) -> int:
        """Bytes a token."""
        arrays = sum(map(padded_size, self.array_types.values()))
        return len(self.columns) * np.dtype(self.dtype).itemsize + arrays


def padded_size(dtype: np.dtype) -> int:
    """The bytes that a token's values of an array field take."""
    return 4 * divide_up(dtype.itemsize, 4)


class ShardSummary(NamedTuple):
    """What the manifest stores of a shard, so that a start need not open it."""

    layout: TokenLayout
    record_count: int
    lengths_at: int  # the offset in `lengths_file`
    bad_count: int = 0
    tokens_at: int = 0  # the offset in `tokens_file`
    mask_at: int = 0  # the offset in `mask_file`
    largest_id: int = 0  # among its ids and labels, where they have all been seen
    build: BuildId | None = None  # of the cache entry that these offsets point into


class TokenShard(Shard):
    """Only a shard with an `entry` has more than ids: lines, further fields and bad records."""

    summary: ShardSummary  # once its source is open

    @property
    def entry(self) -> Entry | None:
        """The shard's entry in the token cache, unless it is a file of bare ids."""
        return None

    def look_ahead(self) -> None:
        """Makes the small reads that `describe` needs. It runs for many shards at once."""

    @abc.abstractmethod
    def describe(self) -> ShardSummary: ...

    @abc.abstractmethod
    def lengths(self) -> Iterable[np.ndarray]:
        """The records' lengths in chunks. A `DataError` unless they add up to what is stored."""

    @abc.abstractmethod
    def lengths_file(self) -> File: ...

    def repair_lengths(self) -> None:
        """Builds the lengths again if they are derived data, and have been lost or damaged."""

    def tokens_file(self) -> File:
        return self.file

    @property
    def content_key(self) -> Any:
        """JSON values that a copy of its data shares, or None if `duplicate_files` does not count it."""
        return files_key(self) if self.files else None

    def scan(self) -> Iterable[dict[str, np.ndarray]]:
        dtype = np.dtype(self.describe().layout.dtype)
        with self.file.open() as stream:
            for lengths in self.lengths():
                for length in lengths.tolist():
                    yield {"input_ids": np.frombuffer(stream.read(length * dtype.itemsize), dtype)}

    def scan_cells(self, names: Sequence[str]) -> Scan:
        raise no_columns()

    def unused_columns(self) -> list[str]:
        return []

    def line_of(self, record: int) -> int | None:
        if self.entry and self.entry.count("lines"):
            return int(self.entry.take("lines", np.array([record]))[0])
        return None

    def record_field(self, name: str, records: np.ndarray) -> np.ndarray:
        """The values of a per-record field for these records."""
        if self.entry and name in self.summary.layout.record_fields:
            return self.entry.take(table_of(name), records)
        return np.full(len(records), fill_of(name), np.int32)

    def is_bad(self, records: np.ndarray) -> np.ndarray:
        if self.entry and self.summary.bad_count:
            return BadList(self.entry).holds(records)
        return np.zeros(len(records), bool)

    def bad_records(self) -> Iterator[tuple[Location, str]]:
        """Each bad record with its problem, in order."""
        for record, problem in BadList(self.entry) if self.entry and self.summary.bad_count else ():
            yield self.locate(record, self.line_of(record)), problem


class EntryTokens(TokenShard):
    """Tokens in an entry of the token cache: they are its stream, and the lengths its first array."""

    @property
    @abc.abstractmethod
    def entry(self) -> Entry: ...

    def lengths(self) -> Iterator[np.ndarray]:
        return lengths_in(self.entry)

    def tokens_file(self) -> File:
        return self.entry.presumed_file(self.summary.lengths_at + 4 * self.summary.record_count)

    def lengths_file(self) -> File:
        return self.tokens_file()

    def repair_lengths(self) -> None:
        self.entry.array("lengths")


def lengths_in(entry: Entry) -> Iterator[np.ndarray]:
    """`TokenShard.lengths`, where they are derived data."""
    lengths = entry.array("lengths")
    return (lengths[at : at + _LENGTHS_AT_ONCE] for at in range(0, len(lengths), _LENGTHS_AT_ONCE))


def table_of(field: str) -> str:
    """The name in an entry of a field with a value for each record. A kept column can have any name."""
    return field if field in STANDARD else f"field {field}"


class BadListWriter:
    """Adds a file's bad records to its token cache: their numbers, and their problems in groups."""

    def __init__(self, writer: EntryWriter) -> None:
        self._writer = writer
        self._waiting: dict[int, str] = {}
        self.count = 0

    def add(self, record: int, problem: str) -> None:
        self._waiting[record] = problem
        self.count += 1
        if len(self._waiting) == _PROBLEMS_A_GROUP:
            self.flush()

    def flush(self) -> None:
        if self._waiting:
            group = zlib.compress(json.dumps(list(self._waiting.values())).encode())
            self._writer.append_paged("bad_records", np.array(list(self._waiting), np.int64))
            self._writer.append_paged("problems", np.frombuffer(group, np.uint8))
            self._writer.append("problem_sizes", np.array([len(group)], np.int64))
            self._waiting = {}


class BadList:
    """What a `BadListWriter` wrote. It is read only as far as it is used."""

    def __init__(self, entry: Entry) -> None:
        self._entry = entry
        self.count: int = entry.notes["bad"]

    def holds(self, records: np.ndarray) -> np.ndarray:
        """Whether each of these records is bad. It bisects, since the list may be long."""
        low, span = np.zeros_like(records), self.count
        while span > 1:
            half = span // 2
            low += half * (self._entry.take("bad_records", low + half) <= records)
            span -= half
        return self._entry.take("bad_records", low) == records

    def __iter__(self) -> Iterator[tuple[int, str]]:
        """Each record with its problem."""
        bounds = running_total(self._entry.array("problem_sizes")).tolist()
        for group, (start, stop) in enumerate(itertools.pairwise(bounds)):
            problems = json.loads(zlib.decompress(self._entry.take("problems", np.arange(start, stop)).data))
            records = self._entry.take("bad_records", group * _PROBLEMS_A_GROUP + np.arange(len(problems)))
            yield from zip(records.tolist(), problems, strict=True)
