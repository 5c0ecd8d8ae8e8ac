"""Reaches a batch's ranges in any number of local files, without Python or the GIL.

It only succeeds or fails. After a failure Python reads the same ranges, and retries or names the cause.
"""

import ctypes
import sys

import numba
import numpy as np

from jax_pretrain_data._src.kernels.addresses import array_at
from jax_pretrain_data._src.kernels.compile import brief_kernel, kernel

# Of the calls that give a file's size and time, only `statx` has one layout on every processor.
IS_AVAILABLE = sys.platform == "linux" and hasattr(ctypes.CDLL(None), "statx")

# The columns of a file. Of PATH and MEMORY, one is an address and the other 0. Its `Stamp` follows.
STATE, PATH, MEMORY, SIZE, _MODIFIED, _TOUCHED, _INODE = range(7)
FILE_COLUMNS = 7
# A span joins neighbouring ranges. It has its file's columns, then these. _PLACE is in the buffer.
_FILE, _OFFSET, _BYTES, _PLACE = range(FILE_COLUMNS, FILE_COLUMNS + 4)
UNOPENED, NATIVE, FOREIGN = range(3)  # values of STATE. Only Python can read a FOREIGN file.
FAILED = -1

_int, _long = numba.int32, numba.int64
_open = numba.types.ExternalFunction("open", _int(_long, _int))
_close = numba.types.ExternalFunction("close", _int(_int))
_pread = numba.types.ExternalFunction("pread", _long(_int, _long, _long, _long))
_statx = numba.types.ExternalFunction("statx", _int(_int, _long, _int, _int, _long))
_clock_gettime = numba.types.ExternalFunction("clock_gettime", _int(_int, _long))

_READ_ONLY_AND_CLOSE_ON_EXEC, _CLOCK_MONOTONIC = 0o2000000, 1
_AT_EMPTY_PATH, _STATX_STAMP = 0x1000, 0x3C0
_STATX_WORDS, _INODE_WORD, _SIZE_WORD, _CTIME_WORD, _MTIME_WORD = 32, 4, 5, 12, 14

# Reads that take longer than this are waiting for a device, and had better overlap. In nanoseconds.
_PATIENCE, _PATIENCE_PER_SPAN = 2_000_000, 50_000


@brief_kernel
def plan_spans(
    table: np.ndarray, order: np.ndarray, files: np.ndarray, offsets: np.ndarray, sizes: np.ndarray
) -> tuple[int, np.ndarray, np.ndarray, int, int]:
    """NATIVE if all the files are; the spans; each range's span; the bytes to buffer, and those wanted."""
    spans, span_of = np.empty((len(files), _PLACE + 1), np.int64), np.empty(len(files), np.int64)
    state, count, last_file, wanted = NATIVE, 0, -1, 0
    for i in order:
        file, offset, size, span_of[i] = files[i], offsets[i], sizes[i], -1
        if not size:
            continue
        if table[file, STATE] == UNOPENED:
            return UNOPENED, spans, span_of, 0, 0
        if table[file, STATE] == FOREIGN or offset < 0 or not 0 < size <= table[file, SIZE] - offset:
            state = FOREIGN
        last = spans[count - 1]
        if file == last_file and 0 <= offset - last[_OFFSET] <= last[_BYTES]:
            last[_BYTES] = max(last[_BYTES], offset + size - last[_OFFSET])
        else:
            for column in range(FILE_COLUMNS):  # A copy, since another thread may open the file again.
                spans[count, column] = table[file, column]
            spans[count, _FILE], spans[count, _OFFSET], spans[count, _BYTES] = file, offset, size
            count += 1
        span_of[i], last_file, wanted = count - 1, file, wanted + size
    buffered = 0
    for span in range(count):
        spans[span, _PLACE] = buffered
        if not spans[span, MEMORY]:
            buffered += (spans[span, _BYTES] + 7) // 8 * 8
    return state, spans[:count], span_of, buffered, wanted


@brief_kernel
def addresses_of(
    spans: np.ndarray, span_of: np.ndarray, offsets: np.ndarray, buffer: np.ndarray
) -> np.ndarray:
    addresses = np.zeros(len(offsets), np.int64)
    for i in range(len(offsets)):
        if span_of[i] >= 0:
            span = spans[span_of[i]]
            in_buffer = np.int64(buffer.ctypes.data) + span[_PLACE] - span[_OFFSET]
            addresses[i] = offsets[i] + (span[MEMORY] if span[MEMORY] else in_buffer)
    return addresses


def first_file(spans: np.ndarray) -> int:
    return int(spans[0, _FILE])


@kernel
def _nanoseconds(scratch: np.ndarray) -> int:
    _clock_gettime(_CLOCK_MONOTONIC, np.int64(scratch.ctypes.data))
    return scratch[0] * 10**9 + scratch[1]


@kernel
def _is_unchanged(span: np.ndarray, descriptor: int, scratch: np.ndarray) -> bool:
    status = np.int64(scratch.ctypes.data)
    scratch[_STATX_WORDS] = 0
    empty_path = status + 8 * _STATX_WORDS
    if _statx(descriptor, empty_path, _AT_EMPTY_PATH, _STATX_STAMP, status):
        return False
    halves = array_at(status, 2 * _STATX_WORDS, np.uint32)  # A time is a word of seconds, then half a word.
    return (
        scratch[_SIZE_WORD] == span[SIZE]
        and scratch[_MTIME_WORD] * 10**9 + halves[2 * _MTIME_WORD + 2] == span[_MODIFIED]
        and scratch[_CTIME_WORD] * 10**9 + halves[2 * _CTIME_WORD + 2] == span[_TOUCHED]
        and scratch[_INODE_WORD] == span[_INODE]
    )


@kernel
def read_spans(spans: np.ndarray, buffer: np.ndarray, gives_up_if_slow: bool) -> int:
    """Reads the spans that are on disk, and checks their files. Returns how many are done, or FAILED."""
    scratch = np.zeros(_STATX_WORDS + 1, np.int64)
    deadline, descriptor = _nanoseconds(scratch) + _PATIENCE, -1
    for i in range(len(spans)):
        span, path = spans[i], spans[i, PATH]
        if not path:
            continue
        if descriptor < 0:
            descriptor = _open(path, _READ_ONLY_AND_CLOSE_ON_EXEC)
        if descriptor < 0:
            return FAILED
        target = np.int64(buffer.ctypes.data) + span[_PLACE]
        is_read = _pread(descriptor, target, span[_BYTES], span[_OFFSET]) == span[_BYTES]
        deadline += _PATIENCE_PER_SPAN + span[_BYTES]
        gives_up = gives_up_if_slow and _nanoseconds(scratch) > deadline
        if is_read and not gives_up and i + 1 < len(spans) and spans[i + 1, PATH] == path:
            continue
        is_sound = is_read and _is_unchanged(span, descriptor, scratch)
        _close(descriptor)
        descriptor = -1
        if not is_sound:
            return FAILED
        if gives_up:
            return i + 1
    return len(spans)
