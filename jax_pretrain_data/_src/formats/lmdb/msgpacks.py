"""Unpacks msgpack within the limits on a record."""

from typing import Any

import numpy as np

from jax_pretrain_data._src.core.compiling import kernel
from jax_pretrain_data._src.core.errors import BadContent, import_extra
from jax_pretrain_data._src.text import limits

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


def is_msgpack(data: bytes) -> bool:
    """Whether `data` starts as a map or an array does."""
    return bool(data) and (0x80 <= data[0] <= 0x9F or 0xDC <= data[0] <= 0xDF)


def unpack(data: bytes) -> Any:
    if len(data) > limits.MAX_OBJECTS:
        values, objects = _count(np.frombuffer(data, np.uint8), _SIZE_WIDTHS, _FIXED_BYTES, _IS_OBJECT)
        if limits.is_too_many(values=values, objects=objects):
            raise BadContent(f"{limits.TOO_MANY}. Split it.")
    return import_extra("msgpack", "lmdb").unpackb(data)
