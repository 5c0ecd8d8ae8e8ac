"""Lists and reads local files."""

import contextlib
import errno
import os
import stat
from collections.abc import Callable, Iterable
from typing import Any, BinaryIO, NoReturn

import numpy as np

from jax_pretrain_data._src import checks
from jax_pretrain_data._src.errors import DataError, quoted
from jax_pretrain_data._src.kernels.ranges import copy_ranges
from jax_pretrain_data._src.storage.disk.atomic import write_atomically
from jax_pretrain_data._src.storage.disk.maps import MAPPED_FROM, Map
from jax_pretrain_data._src.storage.disk.mounts import is_on_network
from jax_pretrain_data._src.storage.file import File, Listing, Native, Traffic, Volume
from jax_pretrain_data._src.storage.overlap import call_helpers, map_overlapping
from jax_pretrain_data._src.storage.retry import retrying
from jax_pretrain_data._src.storage.seekable import open_ranges
from jax_pretrain_data._src.storage.settings import Storage

_ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP)
_FEW_RANGES = 4


class Disk(Volume):
    """Only a path that is not there counts as absent. `os.path` and `glob` would hide every failure."""

    def __init__(self, options: Storage, traffic: Traffic) -> None:
        self._options, self._traffic = options, traffic

    def file(self, path: str) -> File | None:
        status = self._status(path)
        if status is None:
            return self._broken_link(path)
        return LocalFile(path, status, self._options, self._traffic) if stat.S_ISREG(status.st_mode) else None

    def children(self, folder: str, wanted: Callable[[str], bool]) -> Listing:
        listing = Listing([], [])
        names = list(filter(wanted, self._if_present(os.listdir, folder or ".") or ()))
        paths = [os.path.join(folder, name) for name in names]
        for name, path, status in zip(names, paths, map_overlapping(self._status, paths), strict=True):
            if status is None:
                if link := self._broken_link(path):  # Otherwise it has just been deleted.
                    listing.files.append(link)
            elif stat.S_ISREG(status.st_mode):
                listing.files.append(LocalFile(path, status, self._options, self._traffic))
            elif stat.S_ISDIR(status.st_mode) and name != "lost+found" and not _leads_back(path):
                listing.folders.append(path)
        return listing

    def names(self, folder: str) -> tuple[list[str], list[str]]:
        """It asks about no plain file, since the listing itself tells those from the rest."""
        if (status := self._if_present(os.stat, folder)) and is_on_network(status.st_dev):
            call_helpers()
        entries = self._if_present(lambda path: list(os.scandir(path)), folder) or ()
        plain = [entry.name for entry in entries if entry.is_file()]
        if len(plain) == len(entries):
            return plain, []
        others = {entry.name for entry in entries if not entry.name.startswith(".")}.difference(plain)
        listing = self.children(folder, others.__contains__)
        for file in listing.files:
            # A name cannot show that it is broken, and the link may stand for a whole folder.
            if isinstance(file, BrokenLink):
                checks.report("unread_files", file.problem)
        return plain, list(map(os.path.basename, listing.folders))

    def write(self, path: str, *, overwrite: bool) -> contextlib.AbstractContextManager[BinaryIO]:
        return write_atomically(path, overwrite=overwrite)

    def _broken_link(self, path: str) -> File | None:
        """What lies at a path that has no status."""
        status = self._if_present(os.lstat, path)
        return BrokenLink(path, os.readlink(path)) if status and stat.S_ISLNK(status.st_mode) else None

    def _status(self, path: str) -> os.stat_result | None:
        status = self._if_present(os.stat, path)
        if status and is_on_network(status.st_dev):  # Then so are the paths that follow, most likely.
            call_helpers()
        return status

    def delete(self, path: str) -> None:
        self._if_present(os.unlink, path)

    def _if_present(self, action: Callable[[str], Any], path: str) -> Any:
        try:
            return retrying(lambda: action(path), path, self._options)
        except ValueError:  # No file can have this name.
            return None
        except OSError as error:
            if error.errno in _ABSENT:
                return None
            raise


def _leads_back(folder: str) -> bool:
    """Whether `folder` is a link to a folder that it is in."""
    if not os.path.islink(folder):
        return False
    target, parts = os.path.realpath(folder), os.path.abspath(folder).split("/")
    return any(os.path.realpath("/".join(parts[:end]) or "/") == target for end in range(1, len(parts)))


class BrokenLink(File):
    """A link whose target is missing. It is listed, since it may stand for data."""

    is_broken_link = True

    def __init__(self, path: str, target: str) -> None:
        super().__init__(path, 0, "", Traffic())
        fix = "Run `git annex get`." if "annex/objects/" in target else "Restore that, or remove the link."
        self.problem = f"{path} is a broken link to {quoted(target)}. {fix}"

    def _refuse(self, *arguments: Any) -> NoReturn:
        raise DataError(self.problem)

    read = read_ranges = _fetch = open = local_path = _refuse


class LocalFile(File):
    """Holds no descriptor, and only the latest files keep their maps, so a source can have any number."""

    def __init__(self, path: str, status: os.stat_result, options: Storage, traffic: Traffic) -> None:
        super().__init__(path, status.st_size, str(status.st_mtime_ns), traffic)
        self._absolute = path if os.path.isabs(path) else os.path.join(os.getcwd(), path)
        self._modified, self._options = status.st_mtime_ns, options
        self.written = status.st_mtime
        self.touched, self._is_on_network = status.st_ctime_ns, is_on_network(status.st_dev)
        # Page faults cannot overlap, and one that the network fails kills the process.
        is_mapped = options.mmap and self.size >= MAPPED_FROM and not self._is_on_network
        self._map = Map(self.size) if is_mapped else None

    def _check(self, status: os.stat_result) -> None:
        if status.st_size != self.size or status.st_mtime_ns != self._modified:
            raise self._changed()

    def _fetch(self, offsets: np.ndarray, sizes: np.ndarray, out: np.ndarray) -> None:
        if self._is_on_network:
            targets = np.split(out, sizes.cumsum()[:-1])
            parts = zip(offsets.tolist(), (target.data for target in targets), strict=True)
            map_overlapping(lambda part: self._fill(*part), parts)
            return

        def attempt() -> None:
            # A pass over a file, or the samples of thousands, would leave gigabytes resident in maps.
            if len(offsets) > _FEW_RANGES and (whole := self._mapped()) is not None:
                copy_ranges(whole, offsets, sizes, out)
            else:
                self._read(zip(offsets.tolist(), sizes.tolist(), strict=True), out.data)

        retrying(attempt, self.path, self._options)
        self.traffic.add(len(out))

    def _native(self) -> Native:
        return Native(os.fsencode(self._absolute), self._modified, self._map_to_keep())

    def _map_to_keep(self) -> np.ndarray | None:
        if self._map is None or not self._map.can_lend():
            return None
        whole = retrying(self._mapped, self.path, self._options)
        return None if whole is None else self._map.lend(whole)

    def _fill(self, offset: int, out: memoryview) -> None:
        if self._is_on_network:
            call_helpers()
        retrying(lambda: self._read([(offset, len(out))], out), self.path, self._options)
        self.traffic.add(len(out))

    def _read(self, ranges: Iterable[tuple[int, int]], out: memoryview) -> None:
        descriptor = os.open(self._absolute, os.O_RDONLY)
        try:
            for offset, size in ranges:
                while size:
                    if not (count := os.preadv(descriptor, [out[:size]], offset)):
                        self._check(os.fstat(descriptor))
                        raise OSError(errno.EIO, "The file system returned too few bytes")
                    out, offset, size = out[count:], offset + count, size - count
            self._check(os.fstat(descriptor))
        finally:
            os.close(descriptor)

    def _mapped(self) -> np.ndarray | None:
        """The whole file, unless it is not to be mapped or its file system refuses."""
        if self._map is None or not self._map.is_possible:
            return None
        if (whole := self._map.whole) is not None:
            # Touching a map beyond the end of a file that has shrunk would kill the process.
            self._check(os.stat(self._absolute))
            return whole
        with open(self._absolute, "rb", buffering=0) as stream:
            self._check(os.fstat(stream.fileno()))
            return self._map.open(stream.fileno())

    def _view(self, offset: int, size: int) -> np.ndarray:
        if 0 <= offset <= offset + size <= self.size and (kept := self._map_to_keep()) is not None:
            return kept[offset : offset + size]
        return super()._view(offset, size)

    def open(self) -> BinaryIO:
        return open_ranges(self.path, self.size, self._fill)

    def local_path(self) -> str:
        self._check(retrying(lambda: os.stat(self._absolute), self.path, self._options))
        return self._absolute
