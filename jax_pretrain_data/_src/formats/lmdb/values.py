"""Makes a record of a value in LMDB: JSON, msgpack or a pickle, compressed or not, as its first bytes tell.

A few stored bytes can ask for gigabytes, so a kernel counts what msgpack or a pickle holds before it is
parsed. A pickle may name only built-in containers and NumPy arrays, so it cannot run code.
"""

import collections
import functools
import io
import pickle
import pickletools
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from jax_pretrain_data._src.core.compiling import kernel
from jax_pretrain_data._src.core.errors import BadContent, import_extra, quoted
from jax_pretrain_data._src.storage.decoding import CannotDecompress, decompressed
from jax_pretrain_data._src.text import limits
from jax_pretrain_data._src.text.columns import Record, as_record
from jax_pretrain_data._src.text.limits import (
    MAX_RECORD_BYTES,
    TOO_DEEP,
    TOO_LARGE,
    check_nesting,
    parse_json,
)

# Most values are not compressed, and would take several times as long through `decompressed`.
_COMPRESSED_STARTS = (b"\x1f\x8b", b"\x28\xb5", b"\xfd7", b"BZ", b"\x04\x22")


def decode(value: bytes) -> tuple[Record | BadContent, int]:
    """The record, and how many bytes it was parsed from."""
    try:
        if value.startswith(_COMPRESSED_STARTS):
            value = _decompress(value)
        if len(value) > MAX_RECORD_BYTES:
            raise BadContent(f"{TOO_LARGE}. Split it.")
        parsed = _parse(value)
        check_nesting(parsed, most_items=16 * len(value) + 100_000)
    except BadContent as problem:
        return problem.with_traceback(None), 0
    if isinstance(parsed, dict) and not all(isinstance(name, str) for name in parsed):
        return BadContent(f"its columns are {quoted(list(parsed))}, but their names must be strings."), 0
    return as_record(parsed), len(value)


def _decompress(value: bytes) -> bytes:
    """The value's content, cut off just past the limit on a record."""
    stream, plain = decompressed(io.BytesIO(value)), io.BytesIO()
    try:
        while plain.tell() <= MAX_RECORD_BYTES and (data := stream.read(1 << 16)):
            plain.write(data)
    except CannotDecompress as error:
        raise BadContent(f"its compressed data is cut off or damaged ({error}). Write it again.") from None
    return plain.getvalue()


def _parse(value: bytes) -> Any:
    if value.startswith((b"\x80", b"(", b"}")) and len(value) > 1:  # Alone, 0x80 is an empty msgpack map.
        return _unpickle(value)
    is_msgpack = value and (0x80 <= value[0] <= 0x9F or 0xDC <= value[0] <= 0xDF)  # a map or an array
    try:
        return _unpack(value) if is_msgpack else parse_json(value)
    except RecursionError:
        raise BadContent(f"{TOO_DEEP}. Flatten it.") from None
    except ValueError:
        raise BadContent(
            f"its value, {quoted(value[:40])}, is not valid JSON, msgpack or pickle. Write the record again."
        ) from None


def _check_counts(values: int, objects: int) -> None:
    if limits.is_too_many(values=values, objects=objects):
        raise BadContent(f"{limits.TOO_MANY}. Split it.")


# msgpack

# By a value's first byte: the width of the size that follows it, the other bytes that do, and its kind.
_SIZE_WIDTHS, _FIXED_BYTES = np.zeros((2, 256), np.int64)
_SIZE_WIDTHS[0xC4:0xCA] = 1, 2, 4, 1, 2, 4  # bytes and extensions
_SIZE_WIDTHS[0xD9:0xDC] = 1, 2, 4  # strings
_FIXED_BYTES[0xA0:0xC0] = range(32)  # short strings
_FIXED_BYTES[0xC7:0xCA] = 1  # an extension's type
_FIXED_BYTES[0xCA:0xD4] = 4, 8, 1, 2, 4, 8, 1, 2, 4, 8  # numbers
_FIXED_BYTES[0xD4:0xD9] = 2, 3, 5, 9, 17  # short extensions
_FIXED_BYTES[0xDC:0xE0] = 2, 4, 2, 4  # the lengths of arrays and maps
_IS_OBJECT = np.zeros(256, bool)
_IS_OBJECT[0x80:0xC0] = _IS_OBJECT[0xC4:0xCA] = _IS_OBJECT[0xD4:0xE0] = True


@kernel
def _count(
    data: np.ndarray, size_widths: np.ndarray, fixed_bytes: np.ndarray, is_object: np.ndarray
) -> tuple[int, int]:
    """The number of values, and of those that are not numbers."""
    at = values = objects = 0
    while at < len(data):
        first = data[at]
        size = 0
        for byte in data[at + 1 : at + 1 + size_widths[first]]:
            size = size * 256 + byte
        at += 1 + size_widths[first] + fixed_bytes[first] + size
        values += 1
        if is_object[first]:
            objects += 1
    return values, objects


def _unpack(data: bytes) -> Any:
    if len(data) > limits.MAX_OBJECTS:
        _check_counts(*_count(np.frombuffer(data, np.uint8), _SIZE_WIDTHS, _FIXED_BYTES, _IS_OBJECT))
    return import_extra("msgpack", "lmdb").unpackb(data)


# Pickles

# Each opcode's argument: its size, or one of pickletools' negative codes for a variable size.
_ARGUMENTS = np.zeros(256, np.int64)
_OBJECT_TYPES = {"list", "tuple", "dict", "set", "frozenset", "str", "bytes", "bytes_or_str", "bytearray"}
_MAKES_OBJECT = np.zeros(256, bool)
for _opcode in pickletools.opcodes:
    _ARGUMENTS[ord(_opcode.code)] = _opcode.arg.n if _opcode.arg else 0
    _made = {kind.name for kind in _opcode.stack_after} - {kind.name for kind in _opcode.stack_before}
    _MAKES_OBJECT[ord(_opcode.code)] = bool(_made & _OBJECT_TYPES)
_LINE, _ONE_BYTE_SIZE = pickletools.UP_TO_NEWLINE, pickletools.TAKEN_FROM_ARGUMENT1
_EIGHT_BYTE_SIZE = pickletools.TAKEN_FROM_ARGUMENT8U
_STOP, _PUT, _LONG_BINPUT, _GLOBAL, _INST = b".prci"


@kernel
def _is_bounded(data: np.ndarray, arguments: np.ndarray, counts: np.ndarray) -> bool:
    """Whether no size or memo index exceeds the data. Unpickling would allocate that much at once.

    Args:
        counts: Zeros, to which it adds how often each opcode comes.
    """
    at = 0
    while at < len(data):
        opcode, width = data[at], arguments[data[at]]
        at += 1
        counts[opcode] += 1
        if opcode == _STOP:
            return at == len(data)
        if width == _LINE:
            start = at
            for _ in range(2 if opcode in (_GLOBAL, _INST) else 1):
                while at < len(data) and data[at] != 10:
                    at += 1
                at += 1
            if opcode == _PUT and at - start > 8:
                return False
        elif width < 0 or opcode == _LONG_BINPUT:
            count = 1 if width == _ONE_BYTE_SIZE else 8 if width == _EIGHT_BYTE_SIZE else 4
            value = 0
            for byte in data[at : at + count][::-1]:
                value = value * 256 + byte
                if value > len(data):
                    return False
            at += count + (value if width < 0 else 0)
        else:
            at += width
    return False


class _Dtype:
    """Stands in for NumPy's own, since with an object type its constructors take bytes for pointers."""

    def __init__(self, code: str, *_: Any) -> None:
        if not re.fullmatch(r"[biufcSU][0-9]{1,9}", code):
            raise BadContent(f"it holds a NumPy array of type {quoted(code)}. Store numbers or strings.")
        self.dtype = np.dtype(code)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _Array(np.ndarray):
    """An empty array, which pickles of protocols before 5 then fill in."""

    def __setstate__(self, state: Any) -> None:
        _, shape, dtype, is_fortran, data = state
        _from_buffer(data, dtype, shape, "C")  # checks that the shape fits the data
        super().__setstate__((1, shape, np.dtype(dtype.dtype.str), is_fortran, data))


def _from_buffer(data: bytes, dtype: _Dtype, shape: Any, order: Any, axes: Any = None) -> np.ndarray:
    array = np.frombuffer(bytes(memoryview(data)), dtype.dtype.str)
    return array.reshape(shape, order=order) if axes is None else array.reshape(shape).transpose(axes)


_NUMPY: dict[str, Callable[..., Any]] = {
    "multiarray._reconstruct": lambda *_: _Array(0, np.uint8),
    "multiarray.scalar": lambda dtype, data: _from_buffer(data, dtype, (), "C")[()],
    "numeric._frombuffer": _from_buffer,
}
_BUILT_IN: dict[str, Callable[..., Any]] = {
    "set": set,
    "frozenset": frozenset,
    "complex": complex,
    "bytes": lambda: b"",
    "bytearray": lambda data=b"": bytes(memoryview(data)),
}
_ALLOWED: dict[str, Callable[..., Any]] = {
    "collections.OrderedDict": collections.OrderedDict,
    "_codecs.encode": lambda text, _: text.encode("latin-1"),  # how protocol 2 stores bytes
    "numpy.dtype": _Dtype,
    "numpy.ndarray": lambda: None,  # only ever an argument of `_reconstruct`
    **{f"numpy.{core}.{name}": value for core in ("core", "_core") for name, value in _NUMPY.items()},
    **{
        f"{module}.{name}": value
        for module in ("builtins", "__builtin__")
        for name, value in _BUILT_IN.items()
    },
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (allowed := _ALLOWED.get(f"{module}.{name}")) is None:
            raise BadContent(
                f"its pickle refers to {quoted(f'{module}.{name}')}, and loading that could run code. "
                "Write the records again with only built-in containers and NumPy arrays."
            )
        return functools.partial(allowed)  # a copy, since a pickle can set attributes on what it names


def _unpickle(data: bytes) -> Any:
    counts = np.zeros(256, np.int64)
    if not _is_bounded(np.frombuffer(data, np.uint8), _ARGUMENTS, counts):
        raise BadContent("its pickle is cut off or damaged. Write the record again.")
    if len(data) > limits.MAX_OBJECTS:
        _check_counts(int(counts.sum()), int(counts[_MAKES_OBJECT].sum()))
    try:
        value = _Unpickler(io.BytesIO(data)).load()
    except (BadContent, MemoryError):
        raise
    except Exception as error:  # Unpickling damaged data can raise anything.
        raise BadContent(f"its pickle is damaged ({type(error).__name__}). Write the record again.") from None
    if isinstance(value, dict):
        return {name: np.asarray(item) if isinstance(item, _Array) else item for name, item in value.items()}
    return value
