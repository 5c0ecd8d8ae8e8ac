"""A pool of array memory. Fresh buffers cost more in page faults than filling them does.

JAX aliases host memory or copies it in the background, so a buffer may be reused only once the last
array that views it has died. A fixed ring of buffers would corrupt batches.
"""

import collections
import math
import weakref

import numpy as np
import numpy.typing as npt

from jax_pretrain_data._src.core.counting import divide_up
from jax_pretrain_data._src.core.limits import LIMITS

_ALIGNMENT = 64  # what JAX's CPU backend needs to use the memory without a copy
_SMALLEST = 1 << 16  # the allocator recycles anything smaller by itself
_HUGE_PAGE = 2 << 20

# There is no lock: finalizers run at any point in any thread, and each operation here is atomic.
_idle: dict[int, list[memoryview]] = collections.defaultdict(list)
_idle_bytes = 0


def empty(shape: tuple[int, ...], dtype: npt.DTypeLike) -> np.ndarray:
    """Like `np.empty`, but the memory may hold an earlier batch."""
    dtype = np.dtype(dtype)
    count = math.prod(shape)
    size = count * dtype.itemsize
    if not _SMALLEST <= size <= LIMITS.idle_buffer_bytes or dtype.hasobject:
        return np.empty(shape, dtype)
    memory = _take(size)
    # NumPy bases every view on `owner`, since the base of `owner` itself is not an array.
    owner = np.frombuffer(memory, dtype, count)
    weakref.finalize(owner, _release, memory).atexit = False
    return owner.reshape(shape)


def _take(size: int) -> memoryview:
    global _idle_bytes
    # Huge pages spare the TLB. NumPy asks the kernel for them from 4 MiB on, which aligning then reaches.
    alignment = _HUGE_PAGE if size >= _HUGE_PAGE // 2 else _ALIGNMENT
    step = max(1 << (size.bit_length() - 3), alignment)  # Four sizes an octave let requests share buffers.
    size = divide_up(size, step) * step
    try:
        memory = _idle[size].pop()
    except IndexError:
        raw = np.empty(size + alignment, np.uint8)
        return raw[-raw.ctypes.data % alignment :][:size].data
    _idle_bytes -= size
    return memory


def _release(memory: memoryview) -> None:
    global _idle_bytes
    size = len(memory)
    if _idle_bytes + size > LIMITS.idle_buffer_bytes:
        _idle_bytes = 0
        _idle.clear()  # Sizes still in use come back at once; those of an earlier stage do not.
    _idle_bytes += size
    _idle[size].append(memory)
