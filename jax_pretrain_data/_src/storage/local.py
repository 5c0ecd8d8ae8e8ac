"""Lists and reads files on a disk or a mounted file system.

Every call is retried, and every read checks that its file is unchanged. On a network mount, calls overlap as
a bucket's requests do. A batch's reads usually bypass this module (`native_reads.py`).
"""

import contextlib
import errno
import functools
import os
import stat
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, BinaryIO, NoReturn

import numpy as np

from jax_pretrain_data._src.core import checks
from jax_pretrain_data._src.core.counting import running_total
from jax_pretrain_data._src.core.errors import DataError, quoted
from jax_pretrain_data._src.storage.file import (
    Children,
    File,
    FileChanged,
    Native,
    Stamp,
    Traffic,
    Volume,
    wait_for_tick_after,
)
from jax_pretrain_data._src.storage.overlap import call_helpers, map_overlapping
from jax_pretrain_data._src.storage.retry import retrying
from jax_pretrain_data._src.storage.settings import Storage
from jax_pretrain_data._src.storage.writing import write_atomically

_ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP)

_NETWORK_TYPES = (
    *("fuse", "nfs", "cifs", "smb", "9p", "virtiofs", "afs", "dvs"),
    *("lustre", "gpfs", "ceph", "beegfs", "wekafs", "panfs", "glusterfs"),
)


class Disk(Volume):
    """Only a path that is not there counts as absent. `os.path` and `glob` would hide every failure."""

    def __init__(self, options: Storage, traffic: Traffic) -> None:
        self._options, self._traffic = options, traffic

    def file(self, path: str) -> File | None:
        status = self._status(path)
        if status is None:
            return self._broken_link(path)
        return LocalFile(path, status, self._options, self._traffic) if stat.S_ISREG(status.st_mode) else None

    def children(self, folder: str, wanted: Callable[[str], bool]) -> Children:
        listing = Children([], [])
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
        """Makes no `stat` call for a plain file, since the listing itself tells those from the rest."""
        if (status := self._if_present(os.stat, folder)) and is_on_network(status.st_dev):
            call_helpers()
        entries = self._if_present(lambda path: list(os.scandir(path)), folder) or ()
        plain = [entry.name for entry in entries if _is_file(entry)]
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


def _is_file(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_file()
    except OSError:  # A link cannot be followed. `children` finds out why.
        return False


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

    def _refuse(self, *arguments: Any, **keys: Any) -> NoReturn:
        raise DataError(self.problem)

    read = read_ranges = _fetch = open = local_path = _refuse


class LocalFile(File):
    """Each read opens the path, reads, and then checks that the file is unchanged.

    It holds no descriptor, so a source can have any number of files. No file is memory-mapped, since
    touching the map of a file that has been cut kills the process.
    """

    def __init__(self, path: str, status: os.stat_result, options: Storage, traffic: Traffic) -> None:
        super().__init__(path, status.st_size, str(status.st_mtime_ns), traffic)
        self._absolute = path if os.path.isabs(path) else os.path.join(os.getcwd(), path)
        self._options, self._is_on_network = options, is_on_network(status.st_dev)
        self.written, self.touched = status.st_mtime, status.st_ctime_ns
        self._known = _stamp(status), _access(status)
        self.inode = 0 if self._is_on_network else self._known[0].inode

    def _fetch(self, offsets: np.ndarray, sizes: np.ndarray, out: np.ndarray) -> None:
        ranges = list(zip(offsets.tolist(), sizes.tolist(), strict=True))
        if not self._is_on_network:
            retrying(lambda: self._read(ranges, out.data), self.path, self._options)
        else:
            bounds = running_total(sizes).tolist()

            def read_one(i: int) -> None:
                call_helpers()
                retrying(lambda: self._read([ranges[i]], out.data[bounds[i] :]), self.path, self._options)

            map_overlapping(read_one, range(len(ranges)))
        self.traffic.add(len(out))

    def _read(self, ranges: Iterable[tuple[int, int]], out: memoryview) -> None:
        try:
            descriptor = os.open(self._absolute, os.O_RDONLY)
        except OSError as error:
            raise (self._gone() if error.errno in _ABSENT else error) from None
        try:
            for offset, size in ranges:
                while size:
                    if not (count := os.preadv(descriptor, [out[:size]], offset)):
                        raise OSError(errno.EIO, "The file system returned too few bytes")
                    out, offset, size = out[count:], offset + count, size - count
        finally:
            try:
                # After the read, since a write moves the file's times before it changes a byte.
                self._check(descriptor)
            finally:
                os.close(descriptor)

    def _check(self, descriptor: int) -> None:
        status, (known, access) = os.fstat(descriptor), self._known
        if (stamp := _stamp(status)) == known:
            return
        if (stamp.size, stamp.modified) != (known.size, known.modified):
            raise self._changed()
        # `chmod`, `chown` and `ln` move the change time too. So may a network file system when it fetches a
        # file from a colder tier, and its inode numbers need not last. Then a sample of its bytes decides.
        if not (self._is_on_network or (stamp.inode == known.inode and _access(status) != access)):
            raise FileChanged(
                f"{self.path}: the file changed while it was being read, though it has the same size and "
                "modification time. Start again if only its attributes were set, or else restore it."
            )
        if self._identity is not None:
            samples = b"".join(os.pread(descriptor, size, offset) for offset, size in self._sampled_ranges())
            if self._identity_of(samples) != self._identity:
                raise self._changed()
        self._known = stamp, _access(status)

    def _samples(self) -> bytes:
        wait_for_tick_after(self.touched)  # A write within the same tick would leave the stamp as it is.
        return super()._samples()

    def _native(self) -> Native:
        return Native(os.fsencode(self._absolute), self._known[0], self._is_on_network)

    def local_path(self) -> str:
        self._read_into(0, memoryview(b""))  # This checks the file.
        return self._absolute


def _stamp(status: os.stat_result) -> Stamp:
    # The kernels compare int64, which an inode number or a time may exceed.
    numbers = status.st_mtime_ns, status.st_ctime_ns, status.st_ino
    return Stamp(status.st_size, *((number + 2**63) % 2**64 - 2**63 for number in numbers))


def _access(status: os.stat_result) -> tuple[int, ...]:
    return status.st_mode, status.st_uid, status.st_gid, status.st_nlink


@functools.cache
def is_on_network(device: int) -> bool:
    """Whether the file system with this `st_dev` waits for a network."""
    name = f"{os.major(device)}:{os.minor(device)}"
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/mountinfo").read_text(errors="replace").splitlines():
            if line.split()[2] == name:
                return line.partition(" - ")[2].startswith(_NETWORK_TYPES)
    return False
