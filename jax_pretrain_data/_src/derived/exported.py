"""Entries that lie in an export. They are read where they lie, and nothing is ever written there."""

from collections.abc import Callable

from jax_pretrain_data._src.core.errors import DataError, logger
from jax_pretrain_data._src.derived.builder import Build
from jax_pretrain_data._src.derived.entry import Entry, Result
from jax_pretrain_data._src.derived.entry_file import EntryReader, EntryWriter
from jax_pretrain_data._src.derived.folder import CacheFolder
from jax_pretrain_data._src.storage.file import File, MemoryFile


class ExportedEntry(Entry):
    """The entry in `file`, whose name is its key.

    With a `build` it is an index or a plan, and the run's cache takes over if it is damaged. Without one it
    may be the only copy of its data, so damage is an error.
    """

    def __init__(
        self, cache: CacheFolder, file: File, kind: str, of: str, build: Build | None = None
    ) -> None:
        super().__init__(cache, kind, file.name, build or self._refuse, of, is_dispensable=True)
        self._file, self._can_be_built, self._is_damaged = file, build is not None, False

    def find(self) -> bool:
        self.ensure()
        return True

    def presumed_file(self, size: int) -> File:
        return super().presumed_file(size) if self._is_damaged else self._file

    def load(self) -> EntryReader | None:
        try:
            reader = EntryReader(MemoryFile.copy_of(self._file), self.key)
            reader.verify()
            return reader
        except (DataError, FileNotFoundError):
            self._give_up_file()
        return super().load()

    def _use(self, action: Callable[[EntryReader], Result]) -> Result:
        if not self._is_damaged:
            try:
                self._reader = reader = self._reader or EntryReader(self._file, self.key)
                return action(reader)
            except (DataError, FileNotFoundError):
                self._give_up_file()
        return super()._use(action)

    def _give_up_file(self) -> None:
        if not self._can_be_built:
            self._refuse()
        logger.warning("%s is damaged, so %s is built again.", self._file.path, self.subject)
        self._is_damaged = True

    def _refuse(self, writer: EntryWriter | None = None) -> None:
        raise DataError(
            f"{self._file.path}: this file of an export, with {self.subject}, is damaged or has "
            "changed. Copy the export again."
        ) from None
