"""Builds an entry, into the cache or into memory."""

import contextlib
import contextvars
import io
import os
import shutil
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

import numpy as np

from jax_pretrain_data._src.core.checks import collecting
from jax_pretrain_data._src.core.errors import DataError
from jax_pretrain_data._src.derived.entry_file import EntryReader, EntryWriter
from jax_pretrain_data._src.derived.folder import CacheFolder
from jax_pretrain_data._src.storage.cache_errors import CacheError, explaining_write_failures
from jax_pretrain_data._src.storage.file import File, MemoryFile

Build = Callable[[EntryWriter], dict[str, Any] | None]  # returns notes for the footer
_may_build = contextvars.ContextVar("may_build", default=True)


class StartAgain(Exception):
    """A `Build` raises it to have its entry written again from the start."""


class NotBuilt(Exception):
    """Something has to be built within `only_reading`."""


@contextlib.contextmanager
def only_reading() -> Iterator[None]:
    reset = _may_build.set(False)
    try:
        yield
    finally:
        _may_build.reset(reset)


class Builder:
    """`origin` is what the entry is derived from, for messages."""

    def __init__(self, cache: CacheFolder, kind: str, key: str, build: Build, origin: str) -> None:
        self._cache, self._kind, self._key, self._origin = cache, kind, key, origin
        self.build = build
        self.path = cache.path_of(kind, key)
        self.subject = f"the {kind} of {origin}"

    def in_memory(self) -> EntryReader:
        if not _may_build.get():
            raise NotBuilt
        out = io.BytesIO()
        self._write(out, scratch=None)
        return EntryReader(MemoryFile(self.path, np.frombuffer(out.getbuffer(), np.uint8)), self._key)

    def publish(self, damaged: str | None) -> None:
        """A `CacheError` if it may not or cannot be stored. `damaged` is the path of an unsound copy."""
        cache = self._cache
        if cache.mode == "require":
            raise self.lacking(damaged)
        if not _may_build.get():
            raise NotBuilt
        cache.check_writable()
        # The first of the hosts that race wins. On NFS, a file that is replaced kills its readers.
        overwrite = bool(damaged) or cache.mode == "rebuild"
        replaced = self._stored_version() if overwrite else None
        # Not the system's temporary folder, which is often memory.
        scratch = cache.files.local_cache if "://" in self.path else os.path.dirname(self.path)
        with explaining_write_failures(self.subject, cache.folder, scratch):
            try:
                with cache.files._write(self.path, overwrite=overwrite) as out:
                    if not self._copy_seed(out):
                        self._write(out, scratch)
            except OSError:
                # A store may refuse the loser of a race, whose entry is there all the same.
                if self._stored_version() in (None, replaced):
                    raise

    def lacking(self, damaged: str | None) -> CacheError:
        deletion = f"Delete {damaged}. " if damaged else ""
        return CacheError(
            f"cache: it is 'require', but {self._cache.folder} lacks a sound copy of {self.subject}. "
            f"{deletion}Run `jax-pretrain-data prepare` with this config first."
        )

    def seed_file(self) -> File | None:
        seed = self._cache.seed
        return seed.files.file(seed.path_of(self._kind, self._key)) if seed else None

    def _copy_seed(self, out: BinaryIO) -> bool:
        """Only a copy that is sound throughout is taken, since the data may be deleted afterwards."""
        if not (file := self.seed_file()):
            return False
        try:
            EntryReader(file, self._key).verify()
        except DataError:
            return False
        with file.open() as stream:
            shutil.copyfileobj(stream, out, 1 << 20)
        return True

    def _write(self, out: BinaryIO, scratch: str | None) -> None:
        while True:
            with contextlib.suppress(StartAgain), contextlib.ExitStack() as cleanup:
                writer = EntryWriter(out, self._key, scratch, cleanup)
                with self._cache.checks.active(), collecting() as findings:
                    notes = self.build(writer) or {}
                writer.finish(notes, self._origin, findings)
                return
            out.seek(0)
            out.truncate()

    def _stored_version(self) -> str | None:
        with contextlib.suppress(OSError):
            if file := self._cache.files.file(self.path):
                return file.version
        return None
