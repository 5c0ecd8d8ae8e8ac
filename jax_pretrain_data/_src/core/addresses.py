"""Memory by its address, so that one kernel can reach into any number of arrays.

An address never outlives its owner: a table of addresses is an array that holds what they point into.
"""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numba
import numpy as np
from numba.extending import intrinsic


def holding(table: np.ndarray, owners: Any) -> np.ndarray:
    """A view of `table` that keeps `owners` alive. So do slices of the view, but not copies."""
    return np.asarray(SimpleNamespace(__array_interface__=table.__array_interface__, held=(table, owners)))


def addresses_of(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """The address of each array, in an array that keeps them alive."""
    return holding(np.array([array.ctypes.data for array in arrays], np.int64), arrays)


@intrinsic
def array_at(typing_context: Any, address: Any, count: Any, like: Any) -> Any:
    """In a kernel, `array_at(address, count, like)` is an array of `count` values that owns no memory.

    `like` is a type such as `np.int32`, or an array of that type. `numba.carray` compiles far more slowly.
    """
    kind = numba.types.Array(like.dtype, 1, "C")

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        array = context.make_array(kind)(context, builder)
        size = context.get_constant(numba.intp, context.get_abi_sizeof(context.get_data_type(like.dtype)))
        data = builder.inttoptr(arguments[0], array.data.type)
        context.populate_array(
            array, data=data, shape=[arguments[1]], strides=[size], itemsize=size, meminfo=None
        )
        return array._getvalue()

    return kind(numba.int64, numba.intp, like), generate
