"""Memory by its address, so that one kernel can reach into any number of buffers.

Whoever passes an address keeps what it points into alive until the kernel returns.
"""

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from jax_pretrain_data._src.kernels.compile import brief_kernel, kernel

_CACHE_LINE = 64


@intrinsic
def _pointer(typing_context: Any, address: Any, like: Any) -> Any:
    pointer = numba.types.CPointer(like.dtype)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(pointer))

    return pointer(address, like), generate


@intrinsic
def _prefetch(typing_context: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer, number = builder.inttoptr(arguments[0], cgutils.voidptr_t), cgutils.int32_t
        form = ir.FunctionType(ir.VoidType(), [pointer.type, number, number, number])
        function = builder.module.declare_intrinsic("llvm.prefetch", [pointer.type], form)
        to_read, into_every_cache, is_data = number(0), number(3), number(1)
        builder.call(function, [pointer, to_read, into_every_cache, is_data])

    return numba.types.void(address), generate


@kernel
def prefetch(address: int, size: int) -> None:
    """For kernels only. Asks the processor for bytes that will soon be read. Any address is harmless."""
    for line in range(address, address + size, _CACHE_LINE):
        _prefetch(line)


@kernel
def array_at(address: int | np.integer, count: int, like: Any) -> np.ndarray:
    """For kernels only. `like` is a type such as `np.int32`, or an array of that type."""
    return numba.carray(_pointer(np.int64(address), like), count)


@brief_kernel
def addresses_in(array: np.ndarray, places: np.ndarray) -> np.ndarray:
    return np.int64(array.ctypes.data) + places * array.itemsize


@kernel
def join_at(addresses: np.ndarray, sizes: np.ndarray, out: np.ndarray) -> None:
    """Joins `sizes[i]` bytes from each address in `out`."""
    at = 0
    for i in range(len(addresses)):
        source, target = array_at(addresses[i], sizes[i], np.uint8), out[at : at + sizes[i]]
        for byte in range(len(target)):
            target[byte] = source[byte]
        at += sizes[i]
