"""Reads spans of any number of local files, without Python or the GIL.

`NativeReader.read` is where a batch's local ranges are read. One thread reads them for as long as they are in
the page cache. The rest are all put in flight at once: from a disk by `posix_fadvise`, and from a network
mount, where opening a file waits too, by threads.

The kernels can only succeed or fail. After a failure Python reads the same spans, and retries or names the
cause.
"""

import contextlib
import ctypes
import fcntl
import os
import resource
import sys
import weakref

import numba
import numpy as np

from jax_pretrain_data._src.core import timing
from jax_pretrain_data._src.core.addresses import array_at, holding
from jax_pretrain_data._src.core.compiling import brief_kernel, inline_kernel, kernel
from jax_pretrain_data._src.core.limits import LIMITS
from jax_pretrain_data._src.core.ranges import copy
from jax_pretrain_data._src.storage.file import File
from jax_pretrain_data._src.storage.filesystem import FileSystem
from jax_pretrain_data._src.storage.overlap import call_helpers, map_overlapping
from jax_pretrain_data._src.storage.retry import watched
from jax_pretrain_data._src.storage.spans import Spans

# Of the calls that give a file's size and time, only `statx` has one layout on every processor.
IS_AVAILABLE = sys.platform == "linux" and all(
    hasattr(ctypes.CDLL(None), name) for name in ("statx", "preadv2")
)

# The columns of a file: the address of its path or of its content in memory, the descriptor that is held for
# it or -1, whether it is on a network mount, and its `Stamp`. All are 0 if only Python can read it.
_PATH, _CONTENT, _HELD, _ON_NETWORK, _SIZE, _MODIFIED, _TOUCHED, _INODE = range(8)
_FILE_COLUMNS = 8
# A read has the columns of its file, and then its span's offset, size and start in the buffer.
_OFFSET, _BYTES, _START = range(_FILE_COLUMNS, _FILE_COLUMNS + 3)
_FAILED = -1

_int, _long = numba.int32, numba.int64
_open = numba.types.ExternalFunction("open", _int(_long, _int))
_close = numba.types.ExternalFunction("close", _int(_int))
_preadv2 = numba.types.ExternalFunction("preadv2", _long(_int, _long, _int, _long, _int))
_fadvise = numba.types.ExternalFunction("posix_fadvise", _int(_int, _long, _long, _int))
_statx = numba.types.ExternalFunction("statx", _int(_int, _long, _int, _int, _long))
_clock_gettime = numba.types.ExternalFunction("clock_gettime", _int(_int, _long))

_READ_ONLY_AND_CLOSE_ON_EXEC, _CLOCK_MONOTONIC, _RWF_NOWAIT, _FADV_WILLNEED = 0o2000000, 1, 8, 3
_AT_EMPTY_PATH, _STATX_STAMP = 0x1000, 0x3C0
_STATX_WORDS, _INODE_WORD, _SIZE_WORD, _CTIME_WORD, _MTIME_WORD = 32, 4, 5, 12, 14

# Reads that take longer than this, and a nanosecond a byte, are waiting for a network and had better overlap.
_WARM_NANOSECONDS, _WARM_NANOSECONDS_PER_SPAN = 2_000_000, 50_000
_MOST_ADVISED = 128 << 10  # Linux cuts one piece of advice to the device's read-ahead, which is usually this.
_SELECT_LIMIT = 1024  # Other code may need the descriptors below it, since `select` takes no others.
_MOST_HELD = 1 << 16  # descriptors, however high the process's limit is


class NativeReader:
    """An array with a row for each of `count` files, and the paths, contents and descriptors in it."""

    def __init__(self, count: int, file_system: FileSystem) -> None:
        self._file_system = file_system
        self._files = np.zeros((count, _FILE_COLUMNS), np.int64)
        self._paths: dict[int, str] = {}
        self._owners: dict[bytes | int, np.ndarray] = {}  # never shrinks, since a thread may be reading
        self._held: dict[tuple[bytes, int], int] = {}  # by path and inode; never shrinks either

    def register(self, number: int, file: File) -> None:
        native = file._native() if IS_AVAILABLE else None
        if native is None:
            self._files[number] = 0
            return
        self._paths[number] = file.path
        if isinstance(native.source, bytes):
            path = self._owners.setdefault(native.source, np.frombuffer(native.source + b"\0", np.uint8))
            # A network mount shows that a file has changed only when it is opened again.
            held = -1 if native.is_on_network else self._hold(native.source, native.stamp.inode)
            self._files[number] = path.ctypes.data, 0, held, native.is_on_network, *native.stamp
        else:
            content = self._owners.setdefault(id(native.source), native.source)
            self._files[number] = 0, content.ctypes.data, -1, False, *native.stamp

    def _hold(self, path: bytes, inode: int) -> int:
        """Opening costs several warm reads. Deleting or replacing a held file changes its stamp."""
        if (path, inode) not in self._held:
            if (descriptor := _spare_descriptor(path)) >= 0:
                weakref.finalize(self, os.close, descriptor).atexit = False
            self._held.setdefault((path, inode), descriptor)  # Another thread may have been quicker.
        return self._held[path, inode]

    def read(self, spans: Spans, buffer: np.ndarray) -> bool:
        """Fills `buffer`, or returns False."""
        if not len(reads := _list_reads(self._files, *spans)):
            return False
        path = self._paths[spans.files.item(0)]
        with watched(path, self._file_system.options.timeout / 2), timing.reading(path):
            if (done := _read(reads, buffer, True)) == _FAILED:
                return False
            if done < len(reads):
                read_rest = _read_in_threads if reads[done:, _ON_NETWORK].any() else _read_cold
                # After Ctrl-C, threads may go on reading when all else has let go of this reader.
                if not read_rest(holding(reads[done:], self), buffer):
                    return False
        self._file_system.traffic.add(len(buffer))
        return True


def _spare_descriptor(path: bytes) -> int:
    """Opens a file under a number from a quarter of the process's limit, or gives -1 if all are taken."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    first, count = min(_SELECT_LIMIT, limit * 3 // 4), min(_MOST_HELD, limit // 4)
    with contextlib.suppress(OSError), open(path, "rb", buffering=0) as file:
        if (descriptor := fcntl.fcntl(file, fcntl.F_DUPFD_CLOEXEC, first)) < first + count:
            return descriptor
        os.close(descriptor)
    return -1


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


@inline_kernel
def _nanoseconds(scratch: np.ndarray) -> int:
    _clock_gettime(_CLOCK_MONOTONIC, np.int64(scratch.ctypes.data))
    return scratch[0] * 10**9 + scratch[1]


@inline_kernel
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


@inline_kernel
def _descriptor(read: np.ndarray) -> int:
    return read[_HELD] if read[_HELD] >= 0 else _open(read[_PATH], _READ_ONLY_AND_CLOSE_ON_EXEC)


@inline_kernel
def _release(read: np.ndarray, descriptor: int) -> None:
    if descriptor != read[_HELD]:
        _close(descriptor)


@inline_kernel
def _is_last_of_file(reads: np.ndarray, i: int) -> bool:
    """Pieces of one path may have been opened at different times, and then differ in descriptor or stamp."""
    if i + 1 == len(reads):
        return True
    differences = 0
    for column in range(_FILE_COLUMNS):
        differences |= reads[i + 1, column] ^ reads[i, column]
    return differences != 0


@kernel
def _read(reads: np.ndarray, buffer: np.ndarray, only_warm: bool) -> int:
    """Makes the reads, and checks each file after its last. Returns how many are done, or `_FAILED`.

    With `only_warm` it stops before a read that would wait for a disk. A network mount cannot tell that
    beforehand, so there it stops once the reads have been slow.
    """
    scratch, target = np.empty(_STATX_WORDS + 1, np.int64), np.empty(2, np.int64)  # `target` is an `iovec`.
    deadline, descriptor = _nanoseconds(scratch) + _WARM_NANOSECONDS, -1
    for i in range(len(reads)):
        read, size = reads[i], reads[i, _BYTES]
        target[0], target[1] = np.int64(buffer.ctypes.data) + read[_START], size
        if not read[_PATH]:
            copy(
                array_at(read[_CONTENT] + read[_OFFSET], size, np.uint8), array_at(target[0], size, np.uint8)
            )
            continue
        if descriptor < 0:
            descriptor = _descriptor(read)
        if descriptor < 0:
            return _FAILED
        flags = _RWF_NOWAIT if only_warm and not read[_ON_NETWORK] else 0
        is_read = _preadv2(descriptor, np.int64(target.ctypes.data), 1, read[_OFFSET], flags) == size
        deadline += _WARM_NANOSECONDS_PER_SPAN + size
        stops = not is_read or (only_warm and read[_ON_NETWORK] and _nanoseconds(scratch) > deadline)
        if not stops and not _is_last_of_file(reads, i):
            continue
        is_sound = (is_read or flags != 0) and _is_unchanged(read, descriptor, scratch)
        _release(read, descriptor)
        descriptor = -1
        if not is_sound:
            return _FAILED
        if stops:
            return i + is_read
    return len(reads)


@kernel
def _read_cold(reads: np.ndarray, buffer: np.ndarray) -> bool:
    """Has Linux fetch exactly the pages of all the reads at once, and then waits for each."""
    descriptor = -1
    for i in range(len(reads)):
        read = reads[i]
        if not read[_PATH]:
            continue
        if descriptor < 0:
            descriptor = _descriptor(read)
        if descriptor < 0:
            return False
        for at in range(0, read[_BYTES], _MOST_ADVISED):
            _fadvise(descriptor, read[_OFFSET] + at, min(_MOST_ADVISED, read[_BYTES] - at), _FADV_WILLNEED)
        if _is_last_of_file(reads, i):
            _release(read, descriptor)
            descriptor = -1
    return _read(reads, buffer, False) != _FAILED
