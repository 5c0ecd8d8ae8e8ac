"""Reads one entry of the cache, which other processes may replace, damage or delete meanwhile."""

import contextlib
import errno
import threading
from collections.abc import Callable, Collection
from typing import Any, NamedTuple, TypeVar

import numpy as np

from jax_pretrain_data._src.core.errors import DataError, logger
from jax_pretrain_data._src.core.random import make_key
from jax_pretrain_data._src.core.ranges import sealed_size
from jax_pretrain_data._src.derived.builder import Build, Builder
from jax_pretrain_data._src.derived.entry_file import EntryReader
from jax_pretrain_data._src.derived.folder import CacheFolder
from jax_pretrain_data._src.storage.cache_errors import CacheError
from jax_pretrain_data._src.storage.file import File, FileChanged, MemoryFile

Result = TypeVar("Result")
_MAX_REPLACEMENTS, _MAX_BUILDS = 1000, 3


class BuildId(NamedTuple):
    """Names one build of an entry, for whatever holds offsets into it."""

    content_hash: int
    # While its file has these, it needs no look at its footer, which would cost a request.
    size: int = 0
    version: str = ""


class OtherBuild(DataError):
    """An entry is sound, but is not the build that a run relies on."""


class Entry:
    """A stream of bytes, named arrays and notes. If its file is damaged or vanishes, it is built again."""

    def __init__(
        self,
        cache: CacheFolder,
        kind: str,
        key: str,
        build: Build,
        of: str,
        is_dispensable: bool = False,
        expected: BuildId | None = None,
    ) -> None:
        self.key, self._cache, self._is_dispensable = key, cache, is_dispensable
        self._builder = Builder(cache, kind, key, build, of)
        self.subject, self._path, self._expected = self._builder.subject, self._builder.path, expected
        self._reader: EntryReader | None = None
        self._kept: dict[str, np.ndarray] = {}
        self._lock = threading.Lock()

    def find(self) -> bool:
        """Opens the entry if it is stored, without building it."""
        if self._reader is None and self._cache.mode != "rebuild":
            with contextlib.suppress(DataError, FileNotFoundError):
                self._open()
        return self.is_open

    @property
    def is_open(self) -> bool:
        return self._reader is not None

    def ensure(self, build: Build | None = None) -> None:
        """Builds it unless it is stored. `build` is another way to the same bytes."""
        usual = self._builder.build
        self._builder.build = build or usual
        try:
            self._use(lambda reader: None)
        finally:
            self._builder.build = usual

    def delete(self) -> None:
        self._cache.files._delete(self._path)

    def is_in_seed(self) -> bool:
        """Whether building it would only copy it from another cache."""
        return self._builder.seed_file() is not None

    @property
    def notes(self) -> dict[str, Any]:
        return self._use(lambda reader: reader.notes)

    def array(self, name: str) -> np.ndarray:
        """A read-only array. Each call verifies it, so keep the result."""
        return self._use(lambda reader: reader.array(name))

    def count(self, name: str) -> int:
        return self._use(lambda reader: reader.count(name))

    def checksum(self, name: str) -> int:
        """The CRC-32 of an array."""
        return self._use(lambda reader: reader.checksum(name))

    def content_hash(self, without: Collection[str] = ()) -> int:
        return self._use(lambda reader: reader.content_hash(without))

    @property
    def build_id(self) -> BuildId:
        return self._use(lambda reader: BuildId(reader.content_hash(), reader.file.size, reader.file.version))

    def take(self, name: str, indices: np.ndarray) -> np.ndarray:
        """Some values of a table. Only small tables are read whole and kept."""
        if name not in self._kept:
            size = self._use(lambda reader: reader.paged_bytes(name))
            if size is not None and not self._cache.may_keep(size):
                is_run = len(indices) > 1 and (np.diff(indices) == 1).all()  # Its pages are read just once.
                runs = (indices[:1], np.array([len(indices)])) if is_run else (indices, np.ones_like(indices))
                return self._use(lambda reader: reader.take(name, *runs))
            self._kept[name] = self.array(name).reshape(-1)
        return self._kept[name][indices]

    def read_run(self, name: str, run: range) -> np.ndarray:
        """Consecutive values of a table, for a pass over it. Nothing is kept."""
        return self._use(lambda reader: reader.take(name, np.array([run.start]), np.array([len(run)])))

    def take_pairs(self, name: str, indices: np.ndarray) -> np.ndarray:
        """The same for a table with two values for each index."""
        return self.take(name, (2 * indices[:, None] + np.arange(2)).reshape(-1)).reshape(-1, 2)

    @property
    def stream_size(self) -> int:
        return self._use(lambda reader: reader.stream_size)

    def read_ranges(self, offsets: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        return self._use(lambda reader: reader.read_ranges(offsets, sizes))

    @property
    def page_key(self) -> np.uint64:
        return make_key(self.key)

    def presumed_file(self, size: int) -> File:
        """Its file, without a request, for a reader that verifies what it gets of the first `size` bytes.

        It may be out of date. Any other read of the entry finds the latest.
        """
        if self._reader:
            return self._reader.file
        file, expected = None, self._expected
        if not expected:
            file = self._cache.files._file_of_size(self._path, size)
        elif expected.version and (found := self._cache.files._file_of_size(self._path, expected.size)):
            found.version = found.version or expected.version  # A bucket's answers are checked against it.
            file = found if (found.size, found.version) == expected[1:] else None
        return file or self._use(lambda reader: reader.file)

    def stream_file(self, stream_size: int) -> File:
        """The same for its stream. A small file is copied to memory."""
        file = self.presumed_file(sealed_size(stream_size))
        return MemoryFile.copy_of(file) if self._cache.may_keep(file.size) else file

    def load(self) -> EntryReader | None:
        """All of a small entry in memory, if it is stored. A caller that uses it reports its findings."""
        for _ in range(_MAX_REPLACEMENTS):
            try:
                file = self._cache.files.file(self._path)
                return self._loaded(file) if file else None
            except (FileChanged, FileNotFoundError):
                continue
            except DataError:
                self._report_damage(self._path)
                if self._cache.mode == "require":
                    raise self._builder.lacking(damaged=self._path) from None
                break
        return None

    def _loaded(self, file: File) -> EntryReader:
        reader = EntryReader(MemoryFile.copy_of(file), self.key)
        reader.verify()
        return reader

    def replace(self) -> EntryReader:
        """Builds it in memory, and stores it if the cache allows."""
        reader = self._builder.in_memory()
        if self._cache.mode != "require":
            self._cache.check_writable()
            try:
                with self._cache.files._write(self._path) as out:
                    out.write(reader.file.read(0, reader.file.size))
            except OSError as error:
                logger.warning("Cannot store %s (%s), so every start builds it.", self.subject, error)
        return reader

    def _use(self, action: Callable[[EntryReader], Result]) -> Result:
        """Acts on the file that is open, or else on the one that is stored, or else on a new build."""
        if reader := self._reader:
            with contextlib.suppress(DataError, FileNotFoundError):
                return action(reader)
        with self._lock:
            for builds in range(_MAX_BUILDS + 1):  # A new build may be deleted or damaged in its turn.
                damaged = None
                if builds or self._reader or self._cache.mode != "rebuild":
                    try:
                        return self._on_latest(action)
                    except FileNotFoundError:
                        pass
                    except OtherBuild:
                        raise
                    except DataError:
                        self._report_damage(damaged := self._path)
                if builds < _MAX_BUILDS and not self._publish(damaged):
                    self._reader = self._builder.in_memory()
                    return action(self._reader)
        raise DataError(f"{self._path}: something keeps deleting or damaging this cache file. Stop that.")

    def _publish(self, damaged: str | None) -> bool:
        """Builds and stores it. False if it cannot be stored, and may be built in memory instead."""
        try:
            self._builder.publish(damaged)
        except CacheError as failure:
            if damaged or not self._is_dispensable:
                raise
            logger.info("%s It is built in memory instead.", failure)
            return False
        return True

    def _report_damage(self, path: str) -> None:
        logger.warning("%s: the cached copy of %s is damaged.", path, self.subject)

    def _on_latest(self, action: Callable[[EntryReader], Result]) -> Result:
        """Acts on the file that is there now, even while other hosts replace it with their builds."""
        for _ in range(_MAX_REPLACEMENTS):
            with contextlib.suppress(FileChanged):
                return action(self._open())
        return action(self._open())

    def _open(self) -> EntryReader:
        if not (file := self._cache.files.file(self._path)):
            raise FileNotFoundError(errno.ENOENT, "The cache file is missing", self._path)
        reader = EntryReader(file, self.key)
        wanted = self._reader.content_hash() if self._reader else self._expected and self._expected[0]
        if wanted and wanted != reader.content_hash():
            raise OtherBuild(
                f"{self._path}: {self.subject} came out differently when built again, so this run "
                "cannot go on with it. Give all hosts the same code and packages, run `jax-pretrain-data "
                "prepare`, and start again."
            )
        self._cache.checks.report_each(reader.findings)
        self._reader = reader
        return reader
