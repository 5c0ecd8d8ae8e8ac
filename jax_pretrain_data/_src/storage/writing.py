"""Writes local files that appear whole or not at all, and explains why a write has failed.

Content goes to a hidden *partial* file, which a link or rename then publishes. Its writer holds a lock on it,
so later writers can tell the partial files of killed processes, and `sweep` them away.
"""

import contextlib
import errno
import fcntl
import functools
import hashlib
import os
import socket
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from jax_pretrain_data._src.core.errors import ConfigError

_ABANDONED_AFTER = 24 * 3600  # seconds without a write

_swept: set[str] = set()

CLAIM, CONFIG = "export.json", "config.yaml"  # the first file of an export, and the last
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)
_NO_ACCESS = (errno.EACCES, errno.EPERM, errno.ENOTDIR, errno.EEXIST)
_UNSUPPORTED = (errno.ENOSYS, errno.ENOTSUP)


@contextlib.contextmanager
def write_atomically(path: str, *, overwrite: bool = True) -> Iterator[BinaryIO]:
    """A stream whose content appears at `path` whole when the block ends, or not at all."""
    folder, name = os.path.split(os.path.abspath(path))
    os.makedirs(folder, exist_ok=True)
    if folder not in _swept:
        _swept.add(folder)
        sweep(folder)
    with contextlib.ExitStack() as until_published:
        partial, stream = _start(folder, name, until_published)
        yield stream
        stream.flush()
        os.fsync(stream.fileno())
        stream.close()  # Some mounts upload only now.
        publish(partial, path, overwrite)


def _start(folder: str, name: str, cleanup: contextlib.ExitStack) -> tuple[str, BinaryIO]:
    """A new partial file, under a lock that tells `sweep` that its writer lives."""
    while True:
        partial = os.path.join(folder, f".{name[:40]}.{uuid.uuid4().hex}.{_machine()}.partial")
        cleanup.callback(_remove, partial)
        stream = cleanup.enter_context(open(partial, "wb"))  # noqa: SIM115
        try:
            fcntl.flock(stream, fcntl.LOCK_EX)
        except OSError:  # Not every file system has locks.
            return partial, stream
        cleanup.callback(os.close, os.dup(stream.fileno()))
        if os.path.exists(partial):  # Otherwise a sweep came before the lock.
            return partial, stream


def _remove(partial: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(partial)


def publish(partial: str, path: str, overwrite: bool) -> bool:
    """Whether `partial` is now at `path`. The caller removes what is left of it."""
    if not overwrite:
        with contextlib.suppress(OSError):  # The file exists, or the file system has no links.
            os.link(partial, path)  # Unlike a rename, it fails if another writer got there first.
            return True
        if os.path.lexists(path):
            return False
    try:
        os.replace(partial, path)
    except OSError as error:
        if error.errno not in (*_UNSUPPORTED, errno.EPERM, errno.EXDEV, errno.EINVAL):
            raise
        reason = f"Its file system refuses to rename a file ({error.strerror}), as mounts of buckets do"
        raise OSError(errno.ENOTSUP, reason, path) from None
    return True


def sweep(folder: str) -> None:
    """Deletes what killed writers left in `folder`."""
    for partial in Path(folder).glob(f".*.{'?' * 32}.*.partial"):
        with contextlib.suppress(OSError):
            if time.time() - partial.stat().st_mtime > _ABANDONED_AFTER:
                partial.unlink()
            elif partial.name.endswith(f".{_machine()}.partial"):  # Another machine's lock may be invisible.
                with partial.open("rb") as stream:
                    fcntl.flock(stream, fcntl.LOCK_SH | fcntl.LOCK_NB)
                    partial.unlink()


@functools.cache
def _machine() -> str:
    boot = Path("/proc/sys/kernel/random/boot_id")
    name = boot.read_bytes() if boot.exists() else socket.gethostname().encode()
    return hashlib.blake2b(name, digest_size=6).hexdigest()


class CacheError(ConfigError):
    """An entry may not or cannot be stored."""

    _is_complete = True


@contextlib.contextmanager
def explaining_write_failures(subject: str, *folders: str, is_export: bool = False) -> Iterator[None]:
    """Turns a failure to write `subject` to `folders` into a `CacheError` that gives the fix."""
    try:
        yield
    except OSError as error:
        # The block also reads data, to which access can be denied as well.
        path = str(error.filename)
        is_ours = any(path.startswith(folder) or folder.startswith(path) for folder in folders)
        is_export = is_export or _is_in_unfinished_export(folders[0])
        if error.errno in _UNSUPPORTED and (is_ours or error.filename is None):
            example = "--export=s3://bucket/data" if is_export else "cache_dir: s3://bucket/cache"
            fix = f"If it is a mounted bucket, name the bucket itself, as in {example}."
        elif error.errno in _NO_ROOM or (error.errno in _NO_ACCESS and is_ours):
            other = (
                "name another folder" if is_export else "set cache_dir or JPD_CACHE_DIR to a writable folder"
            )
            fix = f"Make room, or {other}."
        else:
            raise
        key = "--export" if is_export else "cache_dir"
        raise CacheError(f"{key}: cannot write {subject} to {folders[0]} ({error}). {fix}") from error


def _is_in_unfinished_export(folder: str) -> bool:
    """A source's folder serves as its cache while an export is written."""
    return any(
        os.path.exists(os.path.join(top, CLAIM)) and not os.path.exists(os.path.join(top, CONFIG))
        for top in (folder, os.path.dirname(folder))
    )
