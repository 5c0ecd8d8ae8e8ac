"""Reads Parquet files, Arrow files and Arrow streams as blocks of rows: row groups, or record batches.

Each reader scans all its batches, or decodes one block. It holds no descriptor between calls, and turns
Arrow's errors into a `DataError` that names the file. A stream can also give a few rows without their block.
"""

import abc
import collections
import contextlib
import functools
import re
import struct
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import pyarrow
import pyarrow.ipc
import pyarrow.parquet
from pyarrow import types

from jax_pretrain_data._src.core.errors import DataError, printable
from jax_pretrain_data._src.core.limits import LIMITS
from jax_pretrain_data._src.core.ranges import place_ranges
from jax_pretrain_data._src.corpus.shards import Select
from jax_pretrain_data._src.storage import buffers
from jax_pretrain_data._src.storage.file import File
from jax_pretrain_data._src.storage.file_kinds import refuse_other_kind

Batches = Iterator[tuple[pyarrow.RecordBatch, int]]  # each with the bytes of the file read so far
_IsUsed = Callable[[pyarrow.Field], bool]

# Arrow's codecs and its parser of footers report a failed allocation as they do bad data.
_OUT_OF_MEMORY = re.compile(r"bad_alloc|out of memory|not enough memory|allocation.?failed", re.IGNORECASE)


def open_table(file: File, ends: Any = ()) -> "TableFile":
    """The reader for `file`, by its first bytes. To read blocks, a stream needs the `ends` in its layout."""
    head = file.read(0, min(512, file.size))
    if head.startswith(b"PAR1"):
        return Parquet(file)
    if head.startswith(b"ARROW1"):
        return _ArrowFile(file)
    if not head.startswith(_CONTINUATION):
        refuse_other_kind(file, "arrow", head=head)
    return _ArrowStream(file, ends)


class _Source:
    """A file object for Arrow. The arrays of a batch that is not compressed are views of its last read."""

    closed = False

    def __init__(self, stream: BinaryIO, size: int) -> None:
        self._stream, self._size, self.seek, self.tell = stream, size, stream.seek, stream.tell
        self._last, self._last_offset = np.zeros(0, np.uint8), 0

    def read(self, size: int) -> np.ndarray:
        """Allocates no more than the file has, whatever size a damaged one asks for."""
        self._last_offset = self.tell()
        self._last = buffers.empty((max(0, min(size, self._size - self._last_offset)),), np.uint8)
        self._stream.readinto(self._last)  # type: ignore[attr-defined]
        return self._last

    def offset_of(self, address: int) -> int | None:
        at = address - self._last.ctypes.data
        return self._last_offset + at if 0 <= at < len(self._last) else None


class TableFile(abc.ABC):
    must_decode = True  # whether reading a block is costly even from a local disk

    def __init__(self, file: File) -> None:
        self.file = file
        self._source: _Source | None = None  # of the scan that is under way

    def offset_of(self, values: pyarrow.Array) -> int | None:
        """Where the file has these integers of the batch that was scanned last, unless they were decoded."""
        if not self._source or not types.is_integer(values.type) or not len(values):
            return None
        return self._source.offset_of(values.buffers()[1].address + values.offset * values.type.byte_width)

    @abc.abstractmethod
    def batches(self, select: Select) -> Batches:
        """All rows in order, with the selected columns."""

    @abc.abstractmethod
    def block(self, number: int, is_used: _IsUsed) -> pyarrow.Table:
        """One block, with nulls in the columns that are not used."""

    def rows(self, number: int, rows: np.ndarray, is_used: _IsUsed) -> pyarrow.Table | None:
        """Some rows of a block, or None unless that is cheaper than reading and keeping the block."""
        return None

    def layout(self) -> np.ndarray:
        """For each block: its count of rows, its decoded bytes and, in a stream, where it ends."""
        blocks = [(batch.num_rows, batch.nbytes, end) for batch, end in self.batches(list)]
        return np.array(blocks, np.int64).reshape(-1, 3)

    @contextlib.contextmanager
    def _checked(self) -> Iterator[None]:
        try:
            yield
        except MemoryError:  # Arrow's own is an `ArrowException` too.
            raise
        except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
            # Arrow reports bad data with the type of a failed read, but without an error number.
            if isinstance(error, OSError) and (error.errno or type(error) is not OSError):
                raise
            if _OUT_OF_MEMORY.search(str(error)):
                raise MemoryError(printable(f"{self.file.path}: {error}")) from error
            raise self._damaged(" ".join(str(error).split())[:200]) from error

    def _damaged(self, reason: str) -> DataError:
        return DataError(
            f"{self.file.path}: it is cut off or damaged, or is neither Parquet nor Arrow ({reason!r}). "
            "Copy or write it again, or change `format`."
        )

    def _column_names(self, schema: pyarrow.Schema) -> list[str]:
        if repeated := [name for name, count in collections.Counter(schema.names).items() if count > 1]:
            raise DataError(f"{self.file.path}: it has two columns named {repeated[0]!r}. Rename one.")
        return schema.names


class Parquet(TableFile):
    """A Parquet file, of which `batches` scans the row groups `groups`, or else all."""

    def __init__(self, file: File, groups: range | None = None) -> None:
        super().__init__(file)
        self._groups, self._footer = groups, None  # The footer is kept once blocks are read.

    def batches(self, select: Select) -> Batches:
        with self._open() as parquet:
            names, (counts, sizes, _) = select(parquet.schema_arrow.names), self._layout(parquet).T
            total, done = int(counts.sum()), 0
            count = np.clip(LIMITS.chunk_bytes * total // max(1, int(sizes.sum())), 1, LIMITS.chunk_records)
            groups = self._groups or range(len(counts))
            for group in groups:
                for batch in parquet.iter_batches(int(count), [group], names, use_threads=False):
                    done += batch.num_rows
                    yield batch, self.file.size * done // max(1, total)
            if done != (listed := counts[groups.start : groups.stop].sum()):
                raise self._damaged(f"it lists {listed} rows and holds {done}")

    def block(self, number: int, is_used: _IsUsed) -> pyarrow.Table:
        with self._open() as parquet:
            self._footer, schema = parquet.metadata, parquet.schema_arrow
            names = [field.name for field in schema if is_used(field)]
            table = parquet.read_row_group(number, names, use_threads=False)
            if table.num_rows != parquet.metadata.row_group(number).num_rows:
                raise self._damaged(f"row group {number} lacks rows")
        return _only_used(table, schema, is_used)

    def layout(self) -> np.ndarray:
        with self._open() as parquet:
            return self._layout(parquet)

    def _layout(self, parquet: pyarrow.parquet.ParquetFile) -> np.ndarray:
        self._column_names(parquet.schema_arrow)
        groups = map(parquet.metadata.row_group, range(parquet.num_row_groups))
        blocks = [(group.num_rows, group.total_byte_size, 0) for group in groups]
        layout = np.array(blocks, np.int64).reshape(-1, 3)
        if (layout[:, 0] < 0).any() or layout[:, 0].sum() != parquet.metadata.num_rows:
            raise self._damaged("its row counts disagree")
        return layout

    @contextlib.contextmanager
    def _open(self) -> Iterator[pyarrow.parquet.ParquetFile]:
        with self._checked(), self.file.open() as stream:
            yield pyarrow.parquet.ParquetFile(
                stream,
                metadata=self._footer,
                buffer_size=1 << 20,  # to read a page at a time, however large a row group is
                pre_buffer=False,
                page_checksum_verification=True,
            )


class _ArrowFile(TableFile):
    """The format with a footer, also known as Feather, which is compressed by default."""

    def batches(self, select: Select) -> Batches:
        with self._checked(), self.file.open() as stream:
            self._source = _Source(stream, self.file.size)
            reader = pyarrow.ipc.open_file(self._source)
            names, count = select(self._column_names(reader.schema)), reader.num_record_batches
            for number in range(count):
                yield _valid(reader.get_batch(number)).select(names), self.file.size * (number + 1) // count

    def block(self, number: int, is_used: _IsUsed) -> pyarrow.Table:
        with self._checked(), self.file.open() as stream:
            batch = _valid(pyarrow.ipc.open_file(stream).get_batch(number))
        return _only_used(batch, batch.schema, is_used)


def _only_used(block: Any, schema: pyarrow.Schema, is_used: _IsUsed) -> pyarrow.Table:
    blank = pyarrow.nulls(block.num_rows)
    return pyarrow.table({field.name: block[field.name] if is_used(field) else blank for field in schema})


def _valid(batch: pyarrow.RecordBatch) -> pyarrow.RecordBatch:
    """Arrow trusts the offsets in a file, and a wrong one would read other memory."""
    batch.validate()
    for column in batch.columns:
        # A wrong date or character is one record's fault at most, and no fault in a column that is not used.
        if types.is_string(column.type):
            column.view(pyarrow.binary()).validate(full=True)
        elif types.is_large_string(column.type):
            column.view(pyarrow.large_binary()).validate(full=True)
        elif not types.is_temporal(column.type):
            column.validate(full=True)
    return batch


# Streams

_Ranges = list[tuple[int, int]]  # starts and stops in the file

_CONTINUATION = b"\xff\xff\xff\xff"  # what a message starts with, since Arrow 0.15
# Numbers of fields in Arrow's Message.fbs: of a message, of a batch, and of a dictionary.
_KIND, _CONTENT, _BODY_SIZE, _CUSTOM_METADATA = 1, 2, 3, 4
_COMPRESSION = 3
_ID, _IS_DELTA = 0, 2
_DICTIONARY = 2  # a value of _KIND
_WITH_OFFSETS = pyarrow.StringArray | pyarrow.BinaryArray | pyarrow.ListArray  # A map is a list.
_WITH_LARGE_OFFSETS = pyarrow.LargeStringArray | pyarrow.LargeBinaryArray | pyarrow.LargeListArray


class _FlatTable:
    """A table of a FlatBuffer, which the offset at `pointer` leads to."""

    def __init__(self, data: bytes, pointer: int) -> None:
        self._data, self._at = data, pointer + struct.unpack_from("<I", data, pointer)[0]
        layout = self._at - struct.unpack_from("<i", data, self._at)[0]
        count = struct.unpack_from("<H", data, layout)[0] // 2 - 2
        self._offsets = struct.unpack_from(f"<{count}H", data, layout + 4)

    def has(self, field: int) -> bool:
        return field < len(self._offsets) and self._offsets[field] > 0

    def number(self, field: int, code: str) -> int:
        return (
            struct.unpack_from(code, self._data, self._at + self._offsets[field])[0] if self.has(field) else 0
        )

    def table(self, field: int) -> "_FlatTable":
        return _FlatTable(self._data, self._at + self._offsets[field])


class _Message(NamedTuple):
    start: int
    body: int
    end: int
    header: _FlatTable

    @property
    def is_dictionary(self) -> bool:
        return self.header.number(_KIND, "B") == _DICTIONARY

    @property
    def is_compressed(self) -> bool:
        # Arrow 0.17 named its codec among the custom metadata.
        return self.header.table(_CONTENT).has(_COMPRESSION) or self.header.has(_CUSTOM_METADATA)


class _ArrowStream(TableFile):
    """What Hugging Face's `save_to_disk` writes: a schema, then dictionaries and batches, each a message.

    A message has a header, which is a FlatBuffer, and a body. To parse a batch that is not compressed, Arrow
    needs only the header. So `rows` leaves the body unread, and then puts just those rows' bytes in place.
    Blocks are not validated again, since making the layout did that.
    """

    must_decode = False

    def __init__(self, file: File, ends: np.ndarray) -> None:
        super().__init__(file)
        self._ends = ends
        self._first: _Message | None = None  # after the schema; read with the first block

    def batches(self, select: Select) -> Batches:
        with self._checked(), self.file.open() as stream:
            self._source = _Source(stream, self.file.size)
            reader = pyarrow.ipc.open_stream(self._source)
            names, end = select(self._column_names(reader.schema)), stream.tell()
            for batch in reader:
                end = stream.tell()
                yield _valid(batch).select(names), end
            # Arrow itself takes a file that is cut between two batches for a whole one.
            if stream.tell() == end or stream.tell() != self.file.size:
                raise self._damaged("the end-of-stream marker is not at its end")

    def block(self, number: int, is_used: _IsUsed) -> pyarrow.Table:
        preamble, start = self._locate(number)
        batch = self._parse(self._read([*preamble, (start, int(self._ends[number]))]))
        return _only_used(batch, batch.schema, is_used)

    def rows(self, number: int, rows: np.ndarray, is_used: _IsUsed) -> pyarrow.Table | None:
        if "://" in self.file.path:  # It would take several requests, one after another.
            return None
        preamble, start = self._locate(number)
        if (message := self._message(start)).is_compressed:
            return None
        head = self._read([*preamble, (start, message.body)])
        stream = buffers.empty((len(head) + message.end - message.body,), np.uint8)
        stream[: len(head)] = head
        batch, body, columns = self._parse(stream), stream[len(head) :], {}
        for field, column in zip(batch.schema, batch.columns, strict=True):
            if not is_used(field):
                columns[field.name] = pyarrow.nulls(len(rows))
                continue
            for buffer, starts, stops in _byte_ranges(column, rows, rows + 1):
                if not buffer.size:
                    continue
                if not 0 <= (at := buffer.address - body.ctypes.data) < len(body):
                    return None  # Arrow has made a copy, as it does to swap the order of bytes.
                stored = self.file.read_ranges(message.body + at + starts, stops - starts)
                place_ranges(stored, at + starts, stops - starts, body)
            # A copy, so that nothing later can touch the bytes that were not read.
            columns[field.name] = pyarrow.concat_arrays([column.slice(row, 1) for row in rows.tolist()])
        return pyarrow.table(columns)

    def _locate(self, number: int) -> tuple[_Ranges, int]:
        """The ranges of the messages that a batch needs before it, and where it starts."""
        first = self._first = self._first or self._message(self._message(0).end)
        if first.is_dictionary:
            return self._with_dictionaries[number]
        return [(0, first.start)], int(self._ends[number - 1]) if number else first.start

    @functools.cached_property
    def _with_dictionaries(self) -> list[tuple[_Ranges, int]]:
        """What `_locate` gives for each batch, if the stream has dictionaries."""
        message = schema = self._message(0)
        located: list[tuple[_Ranges, int]] = []
        by_id: dict[int, _Ranges] = {}
        while len(located) < len(self._ends):
            message = self._message(message.end)
            if message.is_dictionary:
                content = message.header.table(_CONTENT)
                key = content.number(_ID, "<q")
                earlier = by_id[key] if content.number(_IS_DELTA, "B") else []
                by_id[key] = [*earlier, (message.start, message.end)]
                continue
            # Arrow wants each dictionary once before any is extended.
            firsts = [ranges[0] for ranges in by_id.values()]
            deltas = [delta for ranges in by_id.values() for delta in ranges[1:]]
            located.append(([(0, schema.end), *firsts, *deltas], message.start))
        return located

    def _message(self, start: int) -> _Message:
        prefix = self.file.read(start, 8)
        skip = 4 * prefix.startswith(_CONTINUATION)
        (size,) = struct.unpack_from("<i", prefix, skip)
        header = _FlatTable(self.file.read(start + skip + 4, size), 0)
        body = start + skip + 4 + size
        return _Message(start, body, body + header.number(_BODY_SIZE, "<q"), header)

    def _read(self, ranges: _Ranges) -> np.ndarray:
        starts, stops = np.array(ranges).T.copy()
        return self.file.read_ranges(starts, stops - starts)

    def _parse(self, stream: np.ndarray) -> pyarrow.RecordBatch:
        with self._checked():
            return pyarrow.ipc.open_stream(pyarrow.py_buffer(stream)).read_next_batch()


def _byte_ranges(
    array: pyarrow.Array, starts: np.ndarray, stops: np.ndarray
) -> Iterator[tuple[pyarrow.Buffer, np.ndarray, np.ndarray]]:
    """The bytes of these runs of values in each buffer. Read each before the next, which needs it."""
    if isinstance(array, pyarrow.ExtensionArray):
        array = array.storage
    if isinstance(array, pyarrow.DictionaryArray):
        array = array.indices
    kind, (validity, *others) = array.type, array.buffers()

    def bits(buffer: pyarrow.Buffer, width: int) -> tuple[pyarrow.Buffer, np.ndarray, np.ndarray]:
        return buffer, starts * width // 8, (stops * width + 7) // 8

    if not len(array):
        return
    if validity is not None:
        yield bits(validity, 1)
    if types.is_struct(kind):
        for field in range(kind.num_fields):
            yield from _byte_ranges(array.field(field), starts, stops)
    elif types.is_fixed_size_list(kind):
        yield from _byte_ranges(array.values, starts * kind.list_size, stops * kind.list_size)
    elif isinstance(array, _WITH_OFFSETS | _WITH_LARGE_OFFSETS):
        width = 4 if isinstance(array, _WITH_OFFSETS) else 8
        yield others[0], width * starts, width * (stops + 1)
        offsets = np.frombuffer(others[0], f"<i{width}", len(array) + 1)
        starts, stops = offsets[starts].astype(np.int64), offsets[stops].astype(np.int64)
        if types.is_nested(kind):
            yield from _byte_ranges(array.values, starts, stops)
        else:
            yield others[1], starts, stops
    elif types.is_primitive(kind) or types.is_fixed_size_binary(kind):
        yield bits(others[0], kind.bit_width)
    else:  # Unions, views and other rare types are read whole.
        for buffer in others:
            if buffer is not None:
                yield buffer, np.array([0]), np.array([buffer.size])
