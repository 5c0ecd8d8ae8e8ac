"""Unpickles built-in containers and NumPy arrays, and nothing else.

NumPy's own constructors are never handed out, since with an object type they take bytes for pointers.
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
from jax_pretrain_data._src.core.errors import BadContent, quoted
from jax_pretrain_data._src.text import limits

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
    def __init__(self, code: str, *_: Any) -> None:
        if not re.fullmatch(r"[biufcSU][0-9]{1,9}", code):
            raise BadContent(f"it holds a NumPy array of type {quoted(code)}. Store numbers or strings.")
        self.dtype = np.dtype(code)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _Array(np.ndarray):
    """What an array is until protocols before 5 fill it in."""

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


def unpickle(data: bytes) -> Any:
    counts = np.zeros(256, np.int64)
    if not _is_bounded(np.frombuffer(data, np.uint8), _ARGUMENTS, counts):
        raise BadContent("its pickle is cut off or damaged. Write the record again.")
    if len(data) > limits.MAX_OBJECTS and limits.is_too_many(
        values=int(counts.sum()), objects=int(counts[_MAKES_OBJECT].sum())
    ):
        raise BadContent(f"{limits.TOO_MANY}. Split it.")
    try:
        value = _Unpickler(io.BytesIO(data)).load()
    except (BadContent, MemoryError):
        raise
    except Exception as error:  # Unpickling damaged data can raise anything.
        raise BadContent(f"its pickle is damaged ({type(error).__name__}). Write the record again.") from None
    if isinstance(value, dict):
        return {name: np.asarray(item) if isinstance(item, _Array) else item for name, item in value.items()}
    return value
