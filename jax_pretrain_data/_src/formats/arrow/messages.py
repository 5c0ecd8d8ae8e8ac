"""Reads one record batch of an Arrow stream, or only some of its rows.

A stream is a row of messages: the schema, then dictionaries and batches. Each has a header, which is a
FlatBuffer, and a body. To parse a batch that is not compressed, Arrow needs only the header. So the body is
left unread, and then just the bytes of the wanted rows are put in their places.
"""

import functools
import struct
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow
import pyarrow.ipc
from pyarrow import types

from jax_pretrain_data._src.core.ranges import place_ranges
from jax_pretrain_data._src.storage import buffers
from jax_pretrain_data._src.storage.file import File

_Ranges = list[tuple[int, int]]  # starts and stops in the file

_CONTINUATION = b"\xff\xff\xff\xff"
# Numbers of fields in Arrow's Message.fbs: of a message, of a batch, and of a dictionary.
_KIND, _CONTENT, _BODY_SIZE, _CUSTOM_METADATA = 1, 2, 3, 4
_COMPRESSION = 3
_ID, _IS_DELTA = 0, 2
_DICTIONARY = 2  # a value of _KIND
_WITH_OFFSETS = pyarrow.StringArray | pyarrow.BinaryArray | pyarrow.ListArray  # A map is a list.
_WITH_LARGE_OFFSETS = pyarrow.LargeStringArray | pyarrow.LargeBinaryArray | pyarrow.LargeListArray


class _Table:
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

    def table(self, field: int) -> "_Table":
        return _Table(self._data, self._at + self._offsets[field])


class _Message(NamedTuple):
    start: int
    body: int
    end: int
    header: _Table

    @property
    def is_dictionary(self) -> bool:
        return self.header.number(_KIND, "B") == _DICTIONARY

    @property
    def is_compressed(self) -> bool:
        # Arrow 0.17 named its codec among the custom metadata.
        return self.header.table(_CONTENT).has(_COMPRESSION) or self.header.has(_CUSTOM_METADATA)


class Batches:
    """The batches of a stream that Arrow has read through and found valid. They end at `ends`."""

    def __init__(self, file: File, ends: np.ndarray) -> None:
        self._file, self._ends = file, ends
        self._schema = self._message(0)
        self._has_dictionaries = self._message(self._schema.end).is_dictionary

    def whole(self, number: int) -> pyarrow.RecordBatch:
        preamble, start = self._locate(number)
        stream = self._read([*preamble, (start, int(self._ends[number]))])
        return pyarrow.ipc.open_stream(pyarrow.py_buffer(stream)).read_next_batch()

    def rows(
        self, number: int, rows: np.ndarray, is_used: Callable[[pyarrow.Field], bool]
    ) -> pyarrow.Table | None:
        """Those rows of a batch, or None if it is compressed. Columns that are not used hold nulls."""
        preamble, start = self._locate(number)
        if (message := self._message(start)).is_compressed:
            return None
        head = self._read([*preamble, (start, message.body)])
        stream = buffers.empty((len(head) + message.end - message.body,), np.uint8)
        stream[: len(head)] = head
        batch = pyarrow.ipc.open_stream(pyarrow.py_buffer(stream)).read_next_batch()
        body = stream[len(head) :]
        columns = {}
        for field, column in zip(batch.schema, batch.columns, strict=True):
            if not is_used(field):
                columns[field.name] = pyarrow.nulls(len(rows))
                continue
            for buffer, starts, stops in _byte_ranges(column, rows, rows + 1):
                if not buffer.size:
                    continue
                if not 0 <= (at := buffer.address - body.ctypes.data) < len(body):
                    return None  # Arrow has made a copy, as it does to swap the order of bytes.
                stored = self._file.read_ranges(message.body + at + starts, stops - starts)
                place_ranges(stored, at + starts, stops - starts, body)
            # A copy, so that nothing later can touch the bytes that were not read.
            columns[field.name] = pyarrow.concat_arrays([column.slice(row, 1) for row in rows.tolist()])
        return pyarrow.table(columns)

    def _locate(self, number: int) -> tuple[_Ranges, int]:
        """The ranges of the messages that a batch needs before it, and where it starts."""
        if self._has_dictionaries:
            return self._with_dictionaries[number]
        return [(0, self._schema.end)], int(self._ends[number - 1]) if number else self._schema.end

    @functools.cached_property
    def _with_dictionaries(self) -> list[tuple[_Ranges, int]]:
        message = self._schema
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
            located.append(([(0, self._schema.end), *firsts, *deltas], message.start))
        return located

    def _message(self, start: int) -> _Message:
        prefix = self._file.read(start, 8)
        skip = 4 * prefix.startswith(_CONTINUATION)  # Before Arrow 0.15 there was none.
        (size,) = struct.unpack_from("<i", prefix, skip)
        header = _Table(self._file.read(start + skip + 4, size), 0)
        body = start + skip + 4 + size
        return _Message(start, body, body + header.number(_BODY_SIZE, "<q"), header)

    def _read(self, ranges: _Ranges) -> np.ndarray:
        starts, stops = np.array(ranges).T.copy()
        return self._file.read_ranges(starts, stops - starts)


def _byte_ranges(
    array: pyarrow.Array, starts: np.ndarray, stops: np.ndarray
) -> Iterator[tuple[pyarrow.Buffer, np.ndarray, np.ndarray]]:
    """What these runs of values take of each buffer. Read each before the next, which may depend on it."""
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
