"""The cache of derived data: a folder of entries, on a disk or in a bucket.

An entry is one file (`entry_file.py`), named by a hash of all that it depends on and built when it is first
used. There are no locks: builds are deterministic and published atomically, so hosts that race write the same
bytes. Any process may replace, damage or delete a file at any moment, so every read of an `Entry` is ready to
open the file again, or to build it again.
"""

import contextlib
import contextvars
import copy
import errno
import functools
import io
import os
import shutil
import threading
from collections.abc import Callable, Collection, Iterator
from typing import Any, BinaryIO, Literal, NamedTuple, Self, TypeVar

import numpy as np

from jax_pretrain_data._src.core.checks import Checks, collecting
from jax_pretrain_data._src.core.errors import ConfigError, DataError, logger
from jax_pretrain_data._src.core.limits import LIMITS
from jax_pretrain_data._src.core.progress import progress
from jax_pretrain_data._src.derived.entry_file import EntryReader, EntryWriter, sealed_size
from jax_pretrain_data._src.storage.file import File, FileChanged, Memo, MemoryFile, digest
from jax_pretrain_data._src.storage.filesystem import FileSystem
from jax_pretrain_data._src.storage.remote.bucket import bucket_of
from jax_pretrain_data._src.storage.settings import default_cache_dir, user_cache_dir
from jax_pretrain_data._src.storage.writing import CacheError, explaining_write_failures

Build = Callable[[EntryWriter], dict[str, Any] | None]  # writes an entry, and returns notes for its footer
CacheMode = Literal["auto", "require", "rebuild"]
Result = TypeVar("Result")

FORMAT = "v3"  # the folder of the entries. Raise it when any kind comes to hold something else.
# These kinds pin a Hub branch to a commit. Built again they might differ, so their folder never changes.
PINS, PINS_FORMAT = ("hub-commit", "tokenizer"), "v2"
_MOST_BYTES_IN_MEMORY = 128 << 20
_MAX_REPLACEMENTS, _MAX_BUILDS = 1000, 3

_may_build = contextvars.ContextVar("may_build", default=True)


class StartAgain(Exception):
    """A `Build` raises this to have its entry written again from the start."""


class NotBuilt(Exception):
    """Something would have to be built within `only_reading`."""


class OtherBuild(DataError):
    """An entry is sound, but is not the build that a run relies on."""


class BuildId(NamedTuple):
    """Names one build of an entry, for whatever holds offsets into it."""

    content_hash: int
    # While the file has this size and version, its footer need not be read, which would cost a request.
    size: int = 0
    version: str = ""


@contextlib.contextmanager
def only_reading() -> Iterator[None]:
    """Within the block, an entry that is not stored raises `NotBuilt`."""
    reset = _may_build.set(False)
    try:
        yield
    finally:
        _may_build.reset(reset)


def open_cache(
    files: FileSystem, folder: str | None = None, mode: CacheMode = "auto", asked: set[str] | None = None
) -> "Cache":
    """A cache, in which `files` also remembers its listings from now on."""
    files.memo = cache = Cache(files, folder, mode)
    cache.asked = asked
    return cache


class Cache(Memo):
    """A folder of entries.

    Attributes:
        seed: Another cache, from which an entry is copied rather than built.
        asked: If given, collects the keys of all the entries that are asked for, stored or not.
        checks: The `allow` keys that judge what was found while an entry was built.
    """

    seed: "Cache | None" = None
    asked: set[str] | None = None
    checks = Checks()
    _rebuilt_kind: str | None = None

    def __init__(self, files: FileSystem, folder: str | None = None, mode: CacheMode = "auto") -> None:
        self.files, self.mode = files, mode
        folder = os.path.expanduser(folder or default_cache_dir())
        if "://" in folder:
            bucket_of(folder, "cache_dir")
        self.folder = folder.rstrip("/") if "://" in folder else os.path.abspath(folder)
        self.is_personal = self.folder == os.path.abspath(user_cache_dir())
        self._free_memory = [_MOST_BYTES_IN_MEMORY]  # in a list, so that copies share it

    def entry(
        self,
        kind: str,
        key: Any,
        build: Build,
        *,
        of: str,
        is_dispensable: bool = False,
        expected: BuildId | None = None,
    ) -> "Entry":
        """The entry for `key`, which is built on first use unless it is stored.

        Args:
            kind: What it holds, such as "tokens". Change the name when the builder's output changes.
            key: JSON values that cover everything the content depends on.
            of: What it is derived from, for messages.
            is_dispensable: Whether it is built in memory if it may not or cannot be stored.
            expected: The build that the caller relies on. Any other is a `DataError`.
        """
        name = digest(kind, key)
        if self.asked is not None:
            self.asked.add(name)
        return Entry(self, kind, name, build, of, is_dispensable, expected)

    def remember(self, kind: str, key: Any, make: Callable[[], bytes | None], *, of: str) -> bytes | None:
        """Such an entry only spares requests, so a cache that lacks or refuses it still serves."""
        made = functools.cache(make)

        def build(writer: EntryWriter) -> None:
            if (content := made()) is None:
                raise DataError(f"{self.folder}: the {kind} of {of} is damaged. Run with cache: rebuild.")
            writer.add("content", np.frombuffer(content, np.uint8))

        entry = self.entry(kind, key, build, of=of)
        if entry.find():
            return entry.array("content").tobytes()
        if made() is not None and self.mode != "require":
            try:
                return entry.array("content").tobytes()  # This is another host's, if that came first.
            except ConfigError as refusal:
                logger.info("%s Every start does without it.", refusal)
        return made()

    def with_checks(self, checks: Checks) -> Self:
        """The same cache, for a source with an `allow` key of its own."""
        same = copy.copy(self)
        same.checks = checks
        return same

    def rebuilding(self, kind: str) -> Self:
        """The same cache, in which entries of one kind count as out of date."""
        same = copy.copy(self)
        same._rebuilt_kind = kind
        return same

    def rebuilds(self, kind: str) -> bool:
        return self.mode == "rebuild" or kind == self._rebuilt_kind

    def path_of(self, kind: str, key: str) -> str:
        return os.path.join(self.folder, PINS_FORMAT if kind in PINS else FORMAT, kind, key)

    def _check_writable(self) -> None:
        """An exported source's folder has the layout of a cache, but may be the only copy of its data."""
        if self._is_exported_source:
            raise CacheError(
                f"cache_dir: {self.folder} is part of an export, which never changes. Name another folder."
            )

    @functools.cached_property
    def _is_exported_source(self) -> bool:
        return not self.seed and bool(self.files.file(os.path.join(self.folder, "source.json")))

    def _reserve_memory(self, size: int) -> bool:
        """Whether so many bytes of an entry may stay in memory. If so, they count from now on."""
        if fits := size <= min(LIMITS.entry_bytes_in_memory, self._free_memory[0]):
            self._free_memory[0] -= size
        return fits


class Entry:
    """A stream of bytes, named arrays and notes. If its file is damaged or vanishes, it is built again."""

    def __init__(
        self,
        cache: Cache,
        kind: str,
        key: str,
        build: Build,
        of: str,
        is_dispensable: bool = False,
        expected: BuildId | None = None,
    ) -> None:
        self.key, self.subject = key, f"the {kind} of {of}"
        self._cache, self._kind, self._origin, self._path = cache, kind, of, cache.path_of(kind, key)
        self._build, self._is_dispensable, self._expected = build, is_dispensable, expected
        self._reader: EntryReader | None = None
        self._whole_arrays: dict[str, np.ndarray] = {}
        self._lock = threading.Lock()

    # Reading

    @property
    def notes(self) -> dict[str, Any]:
        return self._use(lambda reader: reader.notes)

    @property
    def stream_size(self) -> int:
        return self._use(lambda reader: reader.stream_size)

    @property
    def build_id(self) -> BuildId:
        return self._use(lambda reader: BuildId(reader.content_hash(), reader.file.size, reader.file.version))

    def content_hash(self, without: Collection[str] = ()) -> int:
        return self._use(lambda reader: reader.content_hash(without))

    def read_ranges(self, offsets: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        return self._use(lambda reader: reader.read_ranges(offsets, sizes))

    def count(self, name: str) -> int:
        return self._use(lambda reader: reader.count(name))

    def array(self, name: str) -> np.ndarray:
        """A read-only array. Each call reads and verifies it, so hold on to the result."""
        return self._use(lambda reader: reader.array(name))

    def take(self, name: str, indices: np.ndarray) -> np.ndarray:
        """Some values of a paged array. Only a small one is read whole and stays in memory."""
        if name not in self._whole_arrays:
            size = self._use(lambda reader: reader.paged_bytes(name))
            if size is not None and not self._cache._reserve_memory(size):
                is_run = len(indices) > 1 and (np.diff(indices) == 1).all()  # Its pages are read just once.
                runs = (indices[:1], np.array([len(indices)])) if is_run else (indices, np.ones_like(indices))
                return self._use(lambda reader: reader.take(name, *runs))
            self._whole_arrays[name] = self.array(name).reshape(-1)
        return self._whole_arrays[name][indices]

    def take_pairs(self, name: str, indices: np.ndarray) -> np.ndarray:
        """`take` for an array with two values for each index."""
        return self.take(name, (2 * indices[:, None] + np.arange(2)).reshape(-1)).reshape(-1, 2)

    def read_run(self, name: str, run: range) -> np.ndarray:
        """Consecutive values of a paged array, for a pass over it. Nothing stays in memory."""
        return self._use(lambda reader: reader.take(name, np.array([run.start]), np.array([len(run)])))

    def presumed_file(self, size: int) -> File:
        """The entry's file, without a request, for a reader that verifies its first `size` bytes itself.

        The file may be out of date. Any other read of the entry finds the latest.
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
        """The `presumed_file` for reading the stream, which is copied to memory if it is small."""
        file = self.presumed_file(sealed_size(stream_size))
        return MemoryFile.copy_of(file) if self._cache._reserve_memory(file.size) else file

    def load(self) -> EntryReader | None:
        """All of a small entry in memory, if it is stored. A caller that uses it reports its findings."""
        try:
            return self._on_stored_file(self._load_file)
        except FileNotFoundError:
            return None
        except DataError:
            self._warn_of_damage()
            if self._cache.mode == "require":
                raise self._lacking(is_damaged=True) from None
            return None

    def _load_file(self, file: File) -> EntryReader:
        return EntryReader(MemoryFile.copy_of(file), self.key).verified()

    # Finding the file

    @property
    def is_open(self) -> bool:
        return self._reader is not None

    def find(self) -> bool:
        """Opens the entry if it is stored, without building it."""
        if self._reader is None and self._cache.mode != "rebuild":
            with contextlib.suppress(DataError, FileNotFoundError):
                self._on_stored_file(self._open)
        return self.is_open

    def _use(self, action: Callable[[EntryReader], Result]) -> Result:
        """Acts on the file that is open, or else on the one that is stored, or else on a new build."""
        if reader := self._reader:
            with contextlib.suppress(DataError, FileNotFoundError):
                return action(reader)
        with self._lock:
            for builds in range(_MAX_BUILDS + 1):  # A new build may be deleted or damaged in its turn.
                is_damaged = False
                if builds or self._reader or self._cache.mode != "rebuild":
                    try:
                        return self._on_stored_file(lambda file: action(self._open(file)))
                    except FileNotFoundError:
                        pass
                    except OtherBuild:
                        raise
                    except DataError:
                        is_damaged = True
                        self._warn_of_damage()
                if builds == _MAX_BUILDS:
                    break
                try:
                    self._publish(is_damaged)
                except CacheError as failure:
                    if is_damaged or not self._is_dispensable:
                        raise
                    logger.info("%s It is built in memory instead.", failure)
                    self._reader = self._build_in_memory()
                    return action(self._reader)
        raise DataError(f"{self._path}: something keeps deleting or damaging this cache file. Stop that.")

    def _on_stored_file(self, action: Callable[[File], Result]) -> Result:
        """Acts on the file that is there now, even while other hosts replace it with their builds."""
        for _ in range(_MAX_REPLACEMENTS):
            if not (file := self._cache.files.file(self._path)):
                raise FileNotFoundError(errno.ENOENT, "The cache file is missing", self._path)
            with contextlib.suppress(FileChanged):
                return action(file)
        raise FileChanged(self._path)

    def _open(self, file: File) -> EntryReader:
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

    def _warn_of_damage(self) -> None:
        logger.warning("%s: the cached copy of %s is damaged.", self._path, self.subject)

    def _lacking(self, is_damaged: bool) -> CacheError:
        deletion = f"Delete {self._path}. " if is_damaged else ""
        return CacheError(
            f"cache: it is 'require', but {self._cache.folder} lacks a sound copy of {self.subject}. "
            f"{deletion}Run `jax-pretrain-data prepare` with this config first."
        )

    # Building

    def ensure(self, build: Build | None = None) -> None:
        """Builds the entry unless it is stored. `build` is another way to the same bytes."""
        usual, self._build = self._build, build or self._build
        try:
            self._use(lambda reader: None)
        finally:
            self._build = usual

    def replace(self) -> EntryReader:
        """Builds the entry in memory, and stores it if the cache allows."""
        reader = self._build_in_memory()
        if self._cache.mode != "require":
            self._cache._check_writable()
            try:
                with self._cache.files._write(self._path) as out:
                    out.write(reader.file.read(0, reader.file.size))
            except OSError as error:
                logger.warning("Cannot store %s (%s), so every start builds it.", self.subject, error)
        return reader

    def delete(self) -> None:
        self._cache.files._delete(self._path)

    def _build_in_memory(self) -> EntryReader:
        if not _may_build.get():
            raise NotBuilt
        self._write(out := io.BytesIO(), scratch=None)
        return EntryReader(MemoryFile(self._path, np.frombuffer(out.getbuffer(), np.uint8)), self.key)

    def _publish(self, is_damaged: bool) -> None:
        """Builds the entry into the cache. A `CacheError` if it may not or cannot be stored."""
        cache = self._cache
        if cache.mode == "require":
            raise self._lacking(is_damaged)
        if not _may_build.get():
            raise NotBuilt
        cache._check_writable()
        # The first of the hosts that race wins. On NFS, a file that is replaced kills its readers.
        overwrite = is_damaged or cache.mode == "rebuild"
        replaced = self._stored_version() if overwrite else None
        # Not the system's temporary folder, which is often memory.
        scratch = cache.files.local_cache if "://" in self._path else os.path.dirname(self._path)
        with explaining_write_failures(self.subject, cache.folder, scratch):
            try:
                with cache.files._write(self._path, overwrite=overwrite) as out:
                    if not self._copy_seed(out):
                        self._write(out, scratch)
            except OSError:
                # A store may refuse the loser of a race, whose entry is there all the same.
                if self._stored_version() in (None, replaced):
                    raise

    def _stored_version(self) -> str | None:
        with contextlib.suppress(OSError):
            return self._on_stored_file(lambda file: file.version)
        return None

    def _write(self, out: BinaryIO, scratch: str | None) -> None:
        while True:
            with contextlib.suppress(StartAgain), contextlib.ExitStack() as cleanup:
                writer = EntryWriter(out, self.key, scratch, cleanup)
                with (
                    progress(f"Building {self.subject}"),
                    self._cache.checks.active(),
                    collecting() as findings,
                ):
                    notes = self._build(writer) or {}
                writer.finish(notes, self._origin, findings)
                return
            out.seek(0)
            out.truncate()

    def is_in_seed(self) -> bool:
        """Whether building the entry would only copy it from another cache."""
        return self._seed_file() is not None

    def _seed_file(self) -> File | None:
        seed = self._cache.seed
        return seed.files.file(seed.path_of(self._kind, self.key)) if seed else None

    def _copy_seed(self, out: BinaryIO) -> bool:
        """Only a copy that is sound throughout is taken, since the data may be deleted afterwards."""
        if not (file := self._seed_file()):
            return False
        try:
            if EntryReader(file, self.key).verified().notes.get("in_file"):  # It only points into the data.
                return False
        except DataError:
            return False
        with file.open() as stream:
            shutil.copyfileobj(stream, out, 1 << 20)
        return True


class ExportedEntry(Entry):
    """An entry that lies in an export, in a `file` whose name is its key. Nothing is ever written there.

    With a `build` it is an index or a plan, and the run's cache takes over if it is damaged. Without one it
    may be the only copy of its data, so damage is an error.
    """

    def __init__(self, cache: Cache, file: File, kind: str, of: str, build: Build | None = None) -> None:
        super().__init__(cache, kind, file.name, build or self._refuse, of, is_dispensable=True)
        self._file, self._can_be_built, self._is_damaged = file, build is not None, False

    def find(self) -> bool:
        self.ensure()
        return True

    def presumed_file(self, size: int) -> File:
        return super().presumed_file(size) if self._is_damaged else self._file

    def load(self) -> EntryReader | None:
        with self._giving_up_if_damaged():
            return self._load_file(self._file)
        return super().load()

    def _use(self, action: Callable[[EntryReader], Result]) -> Result:
        if not self._is_damaged:
            with self._giving_up_if_damaged():
                self._reader = reader = self._reader or EntryReader(self._file, self.key)
                return action(reader)
        return super()._use(action)

    @contextlib.contextmanager
    def _giving_up_if_damaged(self) -> Iterator[None]:
        try:
            yield
        except (DataError, FileNotFoundError):
            if not self._can_be_built:
                self._refuse()
            logger.warning("%s is damaged, so %s is built again.", self._file.path, self.subject)
            self._is_damaged = True

    def _refuse(self, writer: EntryWriter | None = None) -> None:
        raise DataError(
            f"{self._file.path}: this file of an export, with {self.subject}, is damaged or has "
            "changed. Copy the export again."
        ) from None
