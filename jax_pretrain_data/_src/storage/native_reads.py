"""Reads spans of any number of local files, without Python or the GIL.

`NativeReader.read` is where a batch's local ranges are read. Its kernel calls `open`, `pread` and `statx`,
and can only succeed or fail. After a failure Python reads the same spans, and retries or names the cause.
"""

import ctypes
import sys

import numba
import numpy as np

from jax_pretrain_data._src.core.addresses import array_at
from jax_pretrain_data._src.core.compiling import brief_kernel, kernel
from jax_pretrain_data._src.core.limits import LIMITS
from jax_pretrain_data._src.core.ranges import copy
from jax_pretrain_data._src.storage.file import File
from jax_pretrain_data._src.storage.filesystem import FileSystem
from jax_pretrain_data._src.storage.overlap import call_helpers, map_overlapping
from jax_pretrain_data._src.storage.retry import watched
from jax_pretrain_data._src.storage.spans import Spans

# Of the calls that give a file's size and time, only `statx` has one layout on every processor.
IS_AVAILABLE = sys.platform == "linux" and hasattr(ctypes.CDLL(None), "statx")

# The columns of a file: the address of its path or of its content in memory, and its `Stamp`. Both addresses
# are 0 if only Python can read it.
_PATH, _CONTENT, _SIZE, _MODIFIED, _TOUCHED, _INODE = range(6)
_FILE_COLUMNS = 6
# A read has the columns of its file, and then its span's offset, size and start in the buffer.
_OFFSET, _BYTES, _START = range(_FILE_COLUMNS, _FILE_COLUMNS + 3)
_FAILED = -1

_int, _long = numba.int32, numba.int64
_open = numba.types.ExternalFunction("open", _int(_long, _int))
_close = numba.types.ExternalFunction("close", _int(_int))
_pread = numba.types.ExternalFunction("pread", _long(_int, _long, _long, _long))
_statx = numba.types.ExternalFunction("statx", _int(_int, _long, _int, _int, _long))
_clock_gettime = numba.types.ExternalFunction("clock_gettime", _int(_int, _long))

_READ_ONLY_AND_CLOSE_ON_EXEC, _CLOCK_MONOTONIC = 0o2000000, 1
_AT_EMPTY_PATH, _STATX_STAMP = 0x1000, 0x3C0
_STATX_WORDS, _INODE_WORD, _SIZE_WORD, _CTIME_WORD, _MTIME_WORD = 32, 4, 5, 12, 14

# Reads that take longer than this, and a nanosecond a byte, are waiting for a device and had better overlap.
_WARM_NANOSECONDS, _WARM_NANOSECONDS_PER_SPAN = 2_000_000, 50_000


class NativeReader:
    """An array with a row for each of `count` files, and the paths and contents that it points to."""

    def __init__(self, count: int, file_system: FileSystem) -> None:
        self._file_system = file_system
        self._files = np.zeros((count, _FILE_COLUMNS), np.int64)
        self._paths: dict[int, str] = {}
        self._owners: dict[bytes | int, np.ndarray] = {}  # never shrinks, since a thread may be reading

    def register(self, number: int, file: File) -> None:
        native = file._native() if IS_AVAILABLE else None
        if native is None:
            self._files[number] = 0
            return
        self._paths[number] = file.path
        if isinstance(native.source, bytes):
            path = self._owners.setdefault(native.source, np.frombuffer(native.source + b"\0", np.uint8))
            self._files[number] = path.ctypes.data, 0, *native.stamp
        else:
            content = self._owners.setdefault(id(native.source), native.source)
            self._files[number] = 0, content.ctypes.data, *native.stamp

    def read(self, spans: Spans, buffer: np.ndarray) -> bool:
        """Fills `buffer`, or returns False. This thread reads alone for as long as the data is warm."""
        if not len(reads := _list_reads(self._files, *spans)):
            return False
        with watched(self._paths[spans.files.item(0)], self._file_system.options.timeout / 2):
            done = _read(reads, buffer, True)
            if done == _FAILED or (done < len(reads) and not _read_in_threads(reads[done:], buffer)):
                return False
        self._file_system.traffic.add(len(buffer))
        return True


def _read_in_threads(reads: np.ndarray, buffer: np.ndarray) -> bool:
    def read_share(share: np.ndarray) -> bool:
        call_helpers()
        return _read(share, buffer, False) != _FAILED

    call_helpers()
    shares = np.array_split(reads, min(LIMITS.requests_in_flight, len(reads)))
    return all(map_overlapping(read_share, shares))


@brief_kernel
def _list_reads(
    known: np.ndarray, files: np.ndarray, offsets: np.ndarray, sizes: np.ndarray, bounds: np.ndarray
) -> np.ndarray:
    """A row for each span, or no rows unless all can be read here.

    The files' rows are copied under the GIL, since another thread may register a file again.
    """
    reads = np.empty((len(files), _START + 1), np.int64)
    for i in range(len(files)):
        for column in range(_FILE_COLUMNS):
            reads[i, column] = known[files[i], column]
        reads[i, _OFFSET], reads[i, _BYTES], reads[i, _START] = offsets[i], sizes[i], bounds[i]
        if offsets[i] + sizes[i] > reads[i, _SIZE]:  # The size is 0 if only Python can read the file.
            return reads[:0]
    return reads


@kernel
def _nanoseconds(scratch: np.ndarray) -> int:
    _clock_gettime(_CLOCK_MONOTONIC, np.int64(scratch.ctypes.data))
    return scratch[0] * 10**9 + scratch[1]


@kernel
def _is_unchanged(read: np.ndarray, descriptor: int, scratch: np.ndarray) -> bool:
    status = np.int64(scratch.ctypes.data)
    scratch[_STATX_WORDS] = 0
    empty_path = status + 8 * _STATX_WORDS
    if _statx(descriptor, empty_path, _AT_EMPTY_PATH, _STATX_STAMP, status):
        return False
    halves = array_at(status, 2 * _STATX_WORDS, np.uint32)  # A time is a word of seconds, then half a word.
    return (
        scratch[_SIZE_WORD] == read[_SIZE]
        and scratch[_MTIME_WORD] * 10**9 + halves[2 * _MTIME_WORD + 2] == read[_MODIFIED]
        and scratch[_CTIME_WORD] * 10**9 + halves[2 * _CTIME_WORD + 2] == read[_TOUCHED]
        and scratch[_INODE_WORD] == read[_INODE]
    )


@kernel
def _read(reads: np.ndarray, buffer: np.ndarray, stops_if_slow: bool) -> int:
    """Makes the reads, and checks each file after its last. Returns how many are done, or `_FAILED`."""
    scratch = np.zeros(_STATX_WORDS + 1, np.int64)
    deadline, descriptor = _nanoseconds(scratch) + _WARM_NANOSECONDS, -1
    for i in range(len(reads)):
        read, path, size = reads[i], reads[i, _PATH], reads[i, _BYTES]
        target = np.int64(buffer.ctypes.data) + read[_START]
        if not path:
            copy(array_at(read[_CONTENT] + read[_OFFSET], size, np.uint8), array_at(target, size, np.uint8))
            continue
        if descriptor < 0:
            descriptor = _open(path, _READ_ONLY_AND_CLOSE_ON_EXEC)
        if descriptor < 0:
            return _FAILED
        is_read = _pread(descriptor, target, size, read[_OFFSET]) == size
        deadline += _WARM_NANOSECONDS_PER_SPAN + size
        stops = stops_if_slow and _nanoseconds(scratch) > deadline
        if is_read and not stops and i + 1 < len(reads) and reads[i + 1, _PATH] == path:
            continue
        is_sound = is_read and _is_unchanged(read, descriptor, scratch)
        _close(descriptor)
        descriptor = -1
        if not is_sound:
            return _FAILED
        if stops:
            return i + 1
    return len(reads)
