"""How kernels are compiled."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

from jax_pretrain_data._src.core.machine_code import keep_machine_code

Function = TypeVar("Function", bound=Callable[..., Any])


def kernel(function: Function) -> Function:
    """Compiles without the GIL, so that threads replace worker processes, and keeps the machine code."""
    return _compile(function, nogil=True)


def brief_kernel(function: Function) -> Function:
    """For work of microseconds a batch, which keeps the GIL: winning it back would take longer.

    NumPy lets go of it for arrays of over 500 values, so on a hot path even one line can be worth a kernel.
    """
    return _compile(function, nogil=False)


def _compile(function: Function, *, nogil: bool) -> Function:
    dispatcher = numba.njit(nogil=nogil)(function)
    keep_machine_code(dispatcher, function)
    return cast(Function, dispatcher)
