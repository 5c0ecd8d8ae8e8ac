"""The share of a process's CPU time in which it holds the GIL, by sampling.

Linux's profiling timer interrupts whichever thread is running, and a handler in machine code asks CPython
whether that thread holds the GIL. So C code that keeps the GIL counts too, and waiting for it does not.
"""

import ctypes
import hashlib
import signal
import time
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba.core import cgutils
from numba.extending import intrinsic

_INTERVAL = 0.001  # seconds of CPU time, which the kernel rounds up to its tick

_samples = np.zeros(2, np.int64)  # without the GIL, and with it
_holds_gil = numba.types.ExternalFunction("PyGILState_Check", numba.int32())


@intrinsic
def _add_sample(typing: Any, kind: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, given: Any) -> None:
        samples = cgutils.intp_t(_samples.ctypes.data).inttoptr(cgutils.intp_t.as_pointer())
        builder.atomic_rmw("add", builder.gep(samples, given), cgutils.intp_t(1), "monotonic")

    return numba.void(kind), generate


@numba.cfunc(numba.void(numba.int32))
def _count(number: int) -> None:
    _add_sample(_holds_gil())


def share_held(work: Callable[[], object], cpu_seconds: float) -> float:
    """The share, from 0 to 1, over as many calls of `work` as fill `cpu_seconds`."""
    install = ctypes.CDLL(None).signal
    install(signal.SIGPROF, ctypes.c_void_p(_count.address))
    _samples[:], end = 0, time.process_time() + cpu_seconds
    signal.setitimer(signal.ITIMER_PROF, _INTERVAL, _INTERVAL)
    try:
        while time.process_time() < end:
            work()
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
    return float(_samples[1] / _samples.sum())


def check() -> None:
    """Raises unless work with a known share measures right: `sum` keeps the GIL, and hashing lets it go."""
    data = bytes(1 << 22)
    held, free = (share_held(work, 0.3) for work in (lambda: sum(data), lambda: hashlib.sha256(data)))
    if held < 0.95 or free > 0.05:
        raise RuntimeError(f"The GIL's share measures {held:.0%} where it is 100%, and {free:.0%} for 0%.")
