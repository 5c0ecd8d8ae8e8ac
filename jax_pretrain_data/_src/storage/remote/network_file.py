"""Files that are read over HTTP, and local copies of them for libraries that need a path.

A `NetworkFile` turns ranges into concurrent requests; buckets and the Hub each say how one is made.
"""

import abc
import contextlib
import errno
import fcntl
import math
import os
import shutil
import time
from pathlib import Path
from typing import BinaryIO

import deflate
import numpy as np

from jax_pretrain_data._src.core.errors import logger, run_error
from jax_pretrain_data._src.core.limits import LIMITS
from jax_pretrain_data._src.core.progress import progress
from jax_pretrain_data._src.core.ranges import copy_ranges
from jax_pretrain_data._src.storage import buffers
from jax_pretrain_data._src.storage.file import File, Traffic, digest
from jax_pretrain_data._src.storage.overlap import map_overlapping
from jax_pretrain_data._src.storage.spans import spans_to_request
from jax_pretrain_data._src.storage.writing import explaining_write_failures, sweep, write_atomically

_LARGEST_REQUEST = 2 << 20  # One connection is slow, so a long range is split among many.

_DOWNLOAD_CHUNK = 32 << 20
# Copies leave a tenth of the disk free, or this many bytes, for checkpoints and logs.
_LARGEST_RESERVE = 10e9


class NetworkFile(File):
    """A file that is read by range, in many requests at once."""

    _read_ahead = 16 << 20

    def __init__(self, path: str, size: int, version: str, traffic: Traffic, downloads: "Downloads") -> None:
        super().__init__(path, size, version, traffic)
        self._downloads = downloads

    def _fetch(self, offsets: np.ndarray, sizes: np.ndarray, out: np.ndarray) -> None:
        if len(offsets) == 1:
            self._read_spans(offsets, sizes, out.data)
            return
        spans, starts = spans_to_request(offsets, sizes)
        buffer = buffers.empty((int(spans.bounds[-1]),), np.uint8)
        self._read_spans(spans.offsets, spans.sizes, buffer.data)
        copy_ranges(buffer, starts, sizes, out)

    def _read_spans(self, offsets: np.ndarray, sizes: np.ndarray, out: memoryview) -> None:
        requests = []
        for offset, size in zip(offsets.tolist(), sizes.tolist(), strict=True):
            for skip in range(0, size, _LARGEST_REQUEST):
                requests.append((offset + skip, out[skip : min(skip + _LARGEST_REQUEST, size)]))
            out = out[size:]
        map_overlapping(lambda request: self._request(*request), requests)

    def _request(self, offset: int, out: memoryview) -> None:
        """Fills `out` with one request. Every read of bytes from a bucket or the Hub comes through here."""
        try:
            out[:] = self._get(offset, len(out))
        except FileNotFoundError:
            raise self._gone() from None
        self.traffic.requests += 1
        self.traffic.add(len(out))

    @abc.abstractmethod
    def _get(self, offset: int, size: int) -> bytes | memoryview:
        """The body of a request for exactly these bytes, which is retried if it fails."""

    def local_path(self) -> str:
        return self._downloads.path_of(self)


class Downloads:
    """A folder of local copies, in which the least recently used make way for new ones.

    Beside each copy lies a *note* with its CRC-32. The note is also the lock under which one process
    downloads for all, and its modification time says when the copy was last asked for.
    """

    def __init__(self, folder: str, gigabytes: float) -> None:
        self._folder, self._limit = Path(folder), gigabytes * 1e9
        self._verified: dict[Path, tuple[int, ...]] = {}
        self._has_warned = False

    def path_of(self, file: File) -> str:
        """The path of a sound copy. Open it at once, and ask again rather than keep it."""
        if file.size > self._limit:
            raise run_error(
                f"storage.download_gigabytes: {file.path} must be copied to be read, but its "
                f"{file.size / 1e9:.3g} GB exceed the limit of {self._limit / 1e9:g}. Raise it."
            )
        copy = self._folder / f"{digest(file.path, file.size, file.version)}-{file.name[-40:]}"
        with contextlib.suppress(OSError):
            os.utime(_note(copy))
            if self._verified.get(copy) == _version(copy):
                return str(copy)
        with explaining_write_failures(f"a copy of {file.path}", str(self._folder)):
            self._folder.mkdir(parents=True, exist_ok=True)
            with _note(copy).open("a+b") as note:
                with contextlib.suppress(OSError):  # Without locks, processes merely repeat the work.
                    fcntl.flock(note, fcntl.LOCK_EX)
                note.seek(0)
                if not self._is_sound(copy, file.size, note.read()):
                    if copy in self._verified and not self._has_warned:
                        self._has_warned = True
                        logger.warning(
                            "%s is being downloaded again. If that keeps happening, raise "
                            "storage.download_gigabytes, or set the source's shuffle_window.",
                            file.path,
                        )
                    copy.unlink(missing_ok=True)
                    self._download(file, copy, note)
                self._verified[copy] = _version(copy)
                os.utime(note.fileno())
        return str(copy)

    def _is_sound(self, copy: Path, size: int, noted: bytes) -> bool:
        with contextlib.suppress(FileNotFoundError), copy.open("rb") as stream:
            if self._verified.get(copy) == _version(copy):  # by the thread that this one waited for
                return True
            crc = 0
            while chunk := stream.read(1 << 20):
                crc = deflate.crc32(chunk, crc)
            return stream.tell() == size and noted == b"%08x" % crc
        return False

    def _download(self, file: File, copy: Path, note: BinaryIO) -> None:
        crc = 0
        with write_atomically(str(copy)) as out, progress(f"Downloading {file.path}", file.size) as report:
            out.truncate(file.size)  # Other downloads count the whole of it from now on.
            self._make_room()
            for offset in range(0, file.size, _DOWNLOAD_CHUNK):
                chunk = file._read_range(offset, min(_DOWNLOAD_CHUNK, file.size - offset)).data
                out.write(chunk)
                crc = deflate.crc32(chunk, crc)
                report(offset + len(chunk))
            note.truncate(0)
            note.write(b"%08x" % crc)
            note.flush()

    def _make_room(self) -> None:
        """Makes room for the downloads in progress, within the limit and within the disk."""
        sweep(str(self._folder))
        if not self._evict():
            time.sleep(LIMITS.seconds_to_open_download)  # Only copies that are being opened are in the way.
            self._evict()
        if self._free_space() < 0:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def _evict(self) -> bool:
        """Deletes old copies. False if a copy was spared though the disk is too small for the downloads."""
        total, copies = 0, []
        for path in self._folder.iterdir():
            with contextlib.suppress(FileNotFoundError):
                total += (size := path.stat().st_size)
                if not path.name.startswith("."):
                    copies.append((_note(path).stat().st_mtime if _note(path).exists() else 0, size, path))
        reserve = min(shutil.disk_usage(self._folder).total / 10, _LARGEST_RESERVE)
        for last_use, size, path in sorted(copies):
            free = self._free_space()
            if total <= self._limit and free >= reserve:
                break
            if time.time() - last_use < LIMITS.seconds_to_open_download:
                return free >= 0
            path.unlink(missing_ok=True)
            _note(path).unlink(missing_ok=True)
            total -= size
        return True

    def _free_space(self) -> float:
        """What will be left of the disk when the downloads in progress are complete."""
        disk, to_come = shutil.disk_usage(self._folder), 0
        for partial in self._folder.glob(".*.partial"):
            with contextlib.suppress(FileNotFoundError):
                status = partial.stat()
                to_come += max(status.st_size - 512 * status.st_blocks, 0)
        return disk.free - to_come if disk.total else math.inf  # Some mounts state no size.


def _note(copy: Path) -> Path:
    return copy.with_name(f".{copy.name}.crc")


def _version(copy: Path) -> tuple[int, ...]:
    status = copy.stat()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns
