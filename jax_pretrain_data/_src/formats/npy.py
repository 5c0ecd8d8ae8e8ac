"""Reads NumPy's `.npy` files without trusting them: NumPy parses the header, and the rest is checked here."""

import io
import math
import tokenize
from typing import NamedTuple

import numpy as np

from jax_pretrain_data._src.formats import ext

MAGIC = b"\x93NUMPY"
LONGEST_HEADER = 10_012  # NumPy's own limit


class Header(NamedTuple):
    dtype: np.dtype
    shape: tuple[int, ...]
    is_by_column: bool
    size: int  # in bytes


def read_header(head: bytes, file_size: int) -> Header:
    """Raises `BadContent` unless the header is sound, calls for that size, and needs no unpickling."""
    stream, npy = io.BytesIO(head[:LONGEST_HEADER]), np.lib.format
    try:
        read = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
        shape, is_by_column, dtype = read(stream)
    except (ValueError, TypeError, LookupError, SyntaxError, RecursionError, tokenize.TokenError):
        raise ext.BadContent("its NumPy header is cut off or damaged. Copy or write it again.") from None
    if dtype.hasobject:
        raise ext.BadContent(
            "it is an array of Python objects, and loading those could run code. Save an array of numbers."
        )
    if min(shape, default=0) < 0 or stream.tell() + math.prod(shape) * dtype.itemsize != file_size:
        raise ext.BadContent(
            f"it has {file_size:,} bytes, but its header calls for {dtype} of shape {ext.quoted(shape)}, so "
            "it is cut off or damaged. Copy or write it again."
        )
    return Header(dtype, shape, is_by_column, stream.tell())


def load(data: bytes) -> np.ndarray:
    header = read_header(data, len(data))
    values = np.frombuffer(data, header.dtype, offset=header.size).copy()
    return values.reshape(header.shape, order="F" if header.is_by_column else "C")
