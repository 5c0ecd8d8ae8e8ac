"""`File` and `Volume`: the interfaces through which all bytes are read, wherever they are stored.

A `File` is one version of a file or object. Each kind implements `_fetch`, and every other read rests on
that. A `Volume` is the local file system, a bucket or a repository of the Hub, and turns paths into files.
"""

import abc
import contextlib
import errno
import hashlib
import io
import json
import time
from collections.abc import Callable
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from jax_pretrain_data._src.core.errors import DataError
from jax_pretrain_data._src.core.ranges import copy_ranges, total_within
from jax_pretrain_data._src.storage import buffers

_SAMPLES = 4
_SAMPLE_BYTES = 4096
_HASHED_WHOLE = 1 << 16
_STREAM_BUFFER = 1 << 16
_TICK = 0.011  # seconds. Linux's clock for files moves at least a hundred times a second.

Fill = Callable[[int, memoryview], None]  # reads exactly enough at an offset to fill the buffer


def digest(*parts: Any) -> str:
    """A stable hash of JSON values."""
    return hashlib.blake2b(json.dumps(parts, sort_keys=True).encode(), digest_size=16).hexdigest()


def wait_for_tick_after(nanoseconds: int) -> None:
    """Returns once a write would give a file a later time than this one."""
    if 0 <= (age := time.time() - nanoseconds / 1e9) < _TICK:
        time.sleep(_TICK - age)


class Traffic:
    """How much the files of one loader have read."""

    bytes_read = 0
    requests = 0  # for ranges of bytes, to buckets and the Hub, without retries and copies
    requests_resent = 0  # copies of slow requests

    def add(self, count: int) -> None:
        self.bytes_read += count


class FileChanged(DataError):
    """A file is no longer the version that was opened."""


class Stamp(NamedTuple):
    """What tells one version of a local file from the next. Times are in nanoseconds."""

    size: int
    modified: int = 0
    touched: int = 0  # `st_ctime`, which shows a write whose modification time was set back
    inode: int = 0


class Native(NamedTuple):
    """What compiled code needs to read a file (`native_reads.py`)."""

    source: bytes | np.ndarray  # the path, or the content in memory
    stamp: Stamp
    is_on_network: bool = False


class File(abc.ABC):
    """One version of a file or object. Once it changes, reading it is a `DataError`.

    It has a `path`, a `size` in bytes, and a `version`: its modification time or ETag.
    """

    written = 0.0  # when it was last modified, in seconds since 1970, if that is known
    touched = 0  # when it last changed in any way, where that is known and cannot be set back
    inode = 0  # where it is known, and the same on every host
    is_broken_link = False  # Such a file has size 0, and reading it is a `DataError`.
    _read_ahead = 0  # the most bytes that `open` fetches before they are asked for

    def __init__(self, path: str, size: int, version: str, traffic: Traffic) -> None:
        self.path = path
        self.size = size
        self.version = version
        self.traffic = traffic
        self._identity: str | None = None
        self._content_hash: str | None = None  # of all its bytes, for a file that is read whole

    @property
    def name(self) -> str:
        """The last part of its path."""
        return self.path.rpartition("/")[2]

    def read_ranges(self, offsets: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """The bytes of the int64 ranges, joined in order. Ranges may overlap or be empty."""
        total = total_within(offsets, sizes, self.size)
        if total < 0:
            raise self._outside()
        out = buffers.empty((total,), np.uint8)
        if total:
            self._fetch(offsets, sizes, out)
        return out

    def read(self, offset: int, size: int) -> bytes:
        """Exactly these bytes. A range outside the file is a `DataError`."""
        return self._read_range(offset, size).tobytes()

    def _read_range(self, offset: int, size: int) -> np.ndarray:
        if not (0 <= offset <= self.size and 0 <= size <= self.size):  # They may not even fit int64.
            raise self._outside()
        return self.read_ranges(np.array([offset], np.int64), np.array([size], np.int64))

    def _read_into(self, offset: int, out: memoryview) -> None:
        self._fetch(np.array([offset]), np.array([len(out)]), np.frombuffer(out, np.uint8))

    @abc.abstractmethod
    def _fetch(self, offsets: np.ndarray, sizes: np.ndarray, out: np.ndarray) -> None:
        """Joins ranges in `out` that are known to lie within the file."""

    def open(self) -> BinaryIO:
        """A seekable, buffered stream, for reading in order and for libraries that take a file object."""
        return open_ranges(self.path, self.size, self._read_into, read_ahead=self._read_ahead)

    @abc.abstractmethod
    def local_path(self) -> str:
        """A path on this machine, for libraries that need one. Ask for it each time it is opened."""

    def _native(self) -> Native | None:
        return None

    @property
    def identity(self) -> str:
        """A cheap hash that is the same for every copy: of the size and a few fixed samples."""
        if self._identity is None:  # Python 3.11's `cached_property` would let one file read at a time.
            self._identity = self._identity_of(self._samples())
        return self._identity

    def _identity_of(self, samples: bytes) -> str:
        return digest(self.size, hashlib.blake2b(samples).hexdigest())

    def _samples(self) -> bytes:
        return self.read_ranges(*np.array(self._sampled_ranges()).T.copy()).tobytes()

    def _sampled_ranges(self) -> list[tuple[int, int]]:
        if self.size <= _HASHED_WHOLE:
            return [(0, self.size)]
        return [(n * (self.size - _SAMPLE_BYTES) // (_SAMPLES - 1), _SAMPLE_BYTES) for n in range(_SAMPLES)]

    @property
    def cache_key(self) -> str:
        """What data derived from this file is stored under. An edit between the samples changes it too."""
        if self._content_hash is not None:
            return digest(self._content_hash, self.name)
        return digest(self.identity, self.version, self.name)

    def _refuse_if_changed_since(self, nanoseconds: int) -> None:
        """Checks a file against the run's start, for sources with too many files to hold their versions."""
        # Without an inode, the change time alone is no proof: see `LocalFile._check`.
        if self.touched > nanoseconds and (self.inode or self.written * 1e9 > nanoseconds):
            raise self._changed()

    def _changed(self) -> DataError:
        return FileChanged(
            f"{self.path}: the file changed while it was being read. Put the original back and start "
            "again, or add the new data as a new source in a stage."
        )

    def _gone(self) -> DataError:
        return FileChanged(f"{self.path}: the file was deleted or moved while it was in use. Put it back.")

    def _outside(self) -> DataError:
        return DataError(
            f"{self.path}: its index points outside its {self.size:,} bytes, so it is cut off "
            "or damaged. Copy or write it again."
        )


class MemoryFile(File):
    def __init__(self, path: str, content: np.ndarray) -> None:
        super().__init__(path, len(content), "", Traffic())
        self._content = content
        content.flags.writeable = False

    @classmethod
    def copy_of(cls, file: File) -> "MemoryFile":
        content = np.empty(file.size, np.uint8)
        if file.size or file.is_broken_link:
            file._read_into(0, content.data)
        return cls(file.path, content)

    def _fetch(self, offsets: np.ndarray, sizes: np.ndarray, out: np.ndarray) -> None:
        copy_ranges(self._content, offsets, sizes, out)

    def _native(self) -> Native:
        return Native(self._content, Stamp(self.size))

    def open(self) -> BinaryIO:
        return io.BytesIO(self._content.data)

    def local_path(self) -> str:
        raise FileNotFoundError(errno.ENOENT, "It is only in memory", self.path)


class Children(NamedTuple):
    """What lies directly in a folder."""

    files: list[File]
    folders: list[str]


class Volume(abc.ABC):
    @abc.abstractmethod
    def file(self, path: str) -> File | None: ...

    def file_of_size(self, path: str, size: int) -> File | None:
        """A file with at least `size` bytes that check themselves, so that asking first can be spared."""
        return self.file(path)

    def delete(self, path: str) -> None:
        """Deletes the file, if there is one."""
        raise OSError(errno.EROFS, "Nothing can be deleted there", path)

    @abc.abstractmethod
    def children(self, folder: str, wanted: Callable[[str], bool]) -> Children:
        """What lies directly in `folder` and has a wanted name. Nothing if there is no such folder."""

    def names(self, folder: str) -> tuple[list[str], list[str]]:
        """The names of the files, and of the folders, among all the `children`."""
        files, folders = self.children(folder, bool)
        return [file.name for file in files], [inner.rpartition("/")[2] for inner in folders]

    @abc.abstractmethod
    def write(self, path: str, *, overwrite: bool) -> contextlib.AbstractContextManager[BinaryIO]: ...


class Memo:
    """Where answers that take many requests are remembered. This base, for files without a cache, forgets."""

    is_personal = True  # whether it is in the home folder, which each host may have for itself

    def remember(self, kind: str, key: Any, make: Callable[[], bytes | None], *, of: str) -> bytes | None:
        """What was first made for `key`, or else what `make` gives now. None is never remembered."""
        return make()


def open_ranges(path: str, size: int, fill: Fill, *, read_ahead: int = 0) -> BinaryIO:
    """A file object over `fill`. While it is read in order, it fetches ever more, up to `read_ahead`."""
    return io.BufferedReader(_RangeStream(path, size, fill, read_ahead), _STREAM_BUFFER)


class _RangeStream(io.RawIOBase):
    def __init__(self, path: str, size: int, fill: Fill, read_ahead: int) -> None:
        self.name, self._size, self._fill, self._read_ahead = path, size, fill, read_ahead
        self._position = self._fetched_at = 0
        self._fetched = memoryview(b"")

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError(errno.EINVAL, "Cannot seek before the start", self.name)
        self._position = position
        return position

    def readall(self) -> bytes:
        rest = bytearray(max(self._size - self._position, 0))
        self.readinto(rest)
        return bytes(rest)

    def readinto(self, buffer: Any) -> int:
        left = memoryview(buffer).cast("B")[: max(self._size - self._position, 0)]
        total = len(left)
        while left:
            count = self._read_some(left)
            left, self._position = left[count:], self._position + count
        return total

    def _read_some(self, out: memoryview) -> int:
        if not 0 <= self._position - self._fetched_at < len(self._fetched):
            if len(out) >= self._read_ahead:
                self._fill(self._position, out)
                return len(out)
            in_order = self._position == self._fetched_at + len(self._fetched)
            wanted = max(len(out), min(4 * len(self._fetched), self._read_ahead) if in_order else 0)
            fetched = memoryview(bytearray(min(wanted, self._size - self._position)))
            self._fill(self._position, fetched)
            self._fetched_at, self._fetched = self._position, fetched
        part = self._fetched[self._position - self._fetched_at :][: len(out)]
        out[: len(part)] = part
        return len(part)
