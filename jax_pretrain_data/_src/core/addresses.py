"""Memory by its address, so that one kernel can reach into any number of arrays.

An address never outlives its owner: a table of addresses is an array that holds what they point into.
"""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numba
import numpy as np
from numba.extending import intrinsic

from jax_pretrain_data._src.core.compiling import kernel


def holding(table: np.ndarray, owners: Any) -> np.ndarray:
    """A view of `table` that keeps `owners` alive. So do slices of the view, but not copies."""
    return np.asarray(SimpleNamespace(__array_interface__=table.__array_interface__, held=(table, owners)))


def addresses_of(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """The address of each array, in an array that keeps them alive."""
    return holding(np.array([array.ctypes.data for array in arrays], np.int64), arrays)


@intrinsic
def _pointer(typing_context: Any, address: Any, like: Any) -> Any:
    pointer = numba.types.CPointer(like.dtype)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(pointer))

    return pointer(address, like), generate


@kernel
def array_at(address: int | np.integer, count: int, like: Any) -> np.ndarray:
    """For kernels only. `like` is a type such as `np.int32`, or an array of that type."""
    return numba.carray(_pointer(np.int64(address), like), count)
