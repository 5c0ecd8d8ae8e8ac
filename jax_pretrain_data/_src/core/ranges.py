"""Kernels that check and copy ranges of arrays."""

from typing import Any

import numba
import numpy as np

from jax_pretrain_data._src.core.compiling import brief_kernel, inline_kernel, kernel

_memchr = numba.types.ExternalFunction("memchr", numba.int64(numba.int64, numba.int32, numba.int64))


@kernel
def find(data: np.ndarray, byte: int, start: int) -> int:
    """`bytes.find` for contiguous uint8, without the GIL.

    >>> [find(np.array([9, 0, 9], np.uint8), 9, start) for start in (0, 1, 3)]
    [0, 2, -1]
    """
    first: Any = np.int64(data.ctypes.data)
    found = _memchr(first + start, byte, len(data) - start) if 0 <= start < len(data) else 0
    return found - first if found else -1


@inline_kernel
def copy(source: np.ndarray, target: np.ndarray) -> None:
    """`target[:] = source`, which Numba would compile with a temporary and a division per element."""
    for i in range(len(target)):
        target[i] = source[i]


@brief_kernel
def total_within(offsets: np.ndarray, sizes: np.ndarray, limit: int) -> int:
    """The sum of `sizes`, or -1 if a range reaches outside [0, limit)."""
    total = 0
    for i in range(len(offsets)):
        if offsets[i] < 0 or sizes[i] < 0 or sizes[i] > limit - offsets[i]:
            return -1
        total += sizes[i]
    return total


@kernel
def copy_ranges(source: np.ndarray, offsets: np.ndarray, sizes: np.ndarray, out: np.ndarray) -> None:
    """Joins the ranges of `source` in `out`."""
    at = 0
    for i in range(len(offsets)):
        copy(source[offsets[i] : offsets[i] + sizes[i]], out[at : at + sizes[i]])
        at += sizes[i]


@kernel
def place_ranges(joined: np.ndarray, offsets: np.ndarray, sizes: np.ndarray, out: np.ndarray) -> None:
    """The inverse of `copy_ranges`: spreads consecutive pieces of `joined` over ranges of `out`."""
    at = 0
    for i in range(len(offsets)):
        copy(joined[at : at + sizes[i]], out[offsets[i] : offsets[i] + sizes[i]])
        at += sizes[i]
