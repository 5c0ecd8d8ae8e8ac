"""A shard of many small files, of which it holds only the names."""

import abc
import collections
import hashlib
import os
import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jax_pretrain_data._src.core.errors import BadContent, DataError
from jax_pretrain_data._src.corpus.content_hash import ContentRule, hash_of_texts
from jax_pretrain_data._src.corpus.records import Location
from jax_pretrain_data._src.formats.random_access import NumberedShard
from jax_pretrain_data._src.storage.contents.signatures import refuse_pointer
from jax_pretrain_data._src.storage.file import File, MemoryFile, digest
from jax_pretrain_data._src.storage.filesystem import FileSystem
from jax_pretrain_data._src.text.columns import Record
from jax_pretrain_data._src.text.limits import MAX_RECORD_BYTES, TOO_LARGE

_BETWEEN_NAMES = "\0"


class FolderShard(NumberedShard):
    """For records that are files of their own. In states, the names and the first file stand for its data.

    Args:
        records: For each of at least one record, the paths of its files from `folder`. The first of them is
            where the record is said to be.
    """

    _has_a_file_a_record = True
    _name = ""  # the path of its folder within the source

    def __init__(self, files: FileSystem, folder: str, records: Sequence[Sequence[str]]) -> None:
        names = [os.fsencode(_BETWEEN_NAMES.join(record)) for record in records]
        self._names, self._bounds = b"".join(names), np.cumsum([0, *map(len, names)])
        super().__init__(MemoryFile(folder, np.frombuffer(self._names, np.uint8)))
        self.file.version = hashlib.blake2b(b"\0\0".join(names), digest_size=16).hexdigest()
        self._system, self._listed_at = files, time.time_ns()
        self._sample = self._open(self._paths(0)[0])
        self._stamp: File | None = None  # Its version is a hash of every file's size and times.

    @abc.abstractmethod
    def parse(self, files: Sequence[File]) -> Record | BadContent:
        """The record that these files hold. A `DataError` makes it a bad one. Several threads call it."""

    @property
    def files(self) -> Sequence[File]:
        return self.file, self._sample, *filter(None, [self._stamp])

    @property
    def identity(self) -> Any:
        return [self.file.version, self._sample.identity]

    @property
    def cache_key(self) -> str:
        return digest(self.identity, self._sample.version, self._stamp and self._stamp.version)

    def _watch_every_file(self) -> None:
        if self._stamp:
            return
        by_folder = collections.defaultdict(set)
        for record in range(self.count()):
            for folder, name in map(os.path.split, self._paths(record)):
                by_folder[folder].add(name)

        def stamp(folder: str) -> str:
            found = self._system.as_listed().children(folder, by_folder[folder].__contains__).files
            return digest(sorted((file.name, file.size, file.version, file.touched) for file in found))

        self._stamp = MemoryFile(os.path.join(self.file.path, "*"), np.empty(0, np.uint8))
        self._stamp.version = digest(self._system.map(stamp, by_folder))
        # So that it does not share a manifest with a source that has no stamp.
        self.settings = [self.settings, "every file"]

    def _scan_hashes(self, rule: ContentRule) -> Iterator[int]:
        """A record counts by its path within the source, so that `holdout` opens no file."""
        paths = (os.path.join(self._name, self._names_of(record)[0]) for record in range(self.count()))
        return (hash_of_texts([path]) for path in paths)

    def count(self) -> int:
        return len(self._bounds) - 1

    def read(self, numbers: np.ndarray) -> Sequence[Record | BadContent]:
        def record(number: int) -> Record | BadContent:
            files = [self._open(path) for path in self._paths(number)]
            if sum(file.size for file in files) > MAX_RECORD_BYTES:
                return BadContent(f"{TOO_LARGE}. Shrink it.")
            copies = self._system.map(MemoryFile.copy_of, files)
            for copy in copies:
                refuse_pointer(copy)
            try:
                return self.parse(copies)
            except DataError as error:  # All has been read by now, so it is the same on every host.
                return BadContent(str(error))

        return self._system.map(record, numbers.tolist())

    def locate(self, record: int, line: int | None = None) -> Location:
        return Location(self._paths(record)[0], 0)

    def _paths(self, record: int) -> list[str]:
        return [os.path.join(self.file.path, name) for name in self._names_of(record)]

    def _names_of(self, record: int) -> list[str]:
        return os.fsdecode(self._names[self._bounds[record] : self._bounds[record + 1]]).split(_BETWEEN_NAMES)

    def _open(self, path: str) -> File:
        if not (file := self._system.file(path)):
            raise DataError(f"{path}: the file has gone since its folder was listed. Put it back.")
        file._refuse_if_changed_since(self._listed_at)
        return file
