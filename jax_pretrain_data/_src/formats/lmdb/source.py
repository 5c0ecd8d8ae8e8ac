"""`format: lmdb`."""

import contextlib
import dataclasses
import os
import pickle
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from jax_pretrain_data._src.core.errors import (
    BadContent,
    ConfigError,
    DataError,
    already_exists,
    import_extra,
    quoted,
)
from jax_pretrain_data._src.corpus.shards import Shard
from jax_pretrain_data._src.formats.base import Format
from jax_pretrain_data._src.formats.lmdb.shard import LmdbShard
from jax_pretrain_data._src.formats.lmdb.values import decode
from jax_pretrain_data._src.storage.filesystem import FileSystem
from jax_pretrain_data._src.storage.paths import find_files, has_suffix
from jax_pretrain_data._src.storage.writing import publish

_TRANSACTION_BYTES = 32 << 20


@dataclasses.dataclass(frozen=True, kw_only=True)
class Lmdb(Format):
    """LMDB files or folders with numbers as keys, and JSON, msgpack or pickle values, compressed or not."""

    def shards(self, files: FileSystem) -> Sequence[Shard]:
        return [LmdbShard(file) for file in find_files(files, self.path, has_suffix(".lmdb", ".mdb"))]

    @staticmethod
    def write(
        path: str | os.PathLike[str], records: Iterable[Mapping[str, Any]], *, overwrite: bool = False
    ) -> None:
        """Writes one local file, with keys "0", "1", ... and pickled dicts. It appears whole or not at all.

        Raises:
            FileExistsError: If `path` exists, unless `overwrite` is set.
            DataError: If a record holds more than built-in containers and NumPy arrays.
        """
        path = os.path.expanduser(path)
        if "://" in path:
            raise ConfigError(f"path: {path} is not local, but LMDB needs a disk. Write it, then upload it.")
        if os.path.lexists(path) and not overwrite:
            raise already_exists(path)
        folder, name = os.path.split(os.path.abspath(path))
        os.makedirs(folder, exist_ok=True)
        temporary = os.path.join(folder, f".{name}.{uuid.uuid4().hex}.partial")
        try:
            _fill(temporary, _batches(path, records))
            if not publish(temporary, path, overwrite):
                raise already_exists(path)
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(temporary)


def _batches(path: str, records: Iterable[Mapping[str, Any]]) -> Iterator[list[tuple[bytes, bytes]]]:
    batch, size = [], 0
    for number, record in enumerate(records):
        if not isinstance(record, Mapping):
            raise DataError(
                f"{path} record {number}: it is {quoted(record)}, but must be a mapping of columns."
            )
        value = pickle.dumps(dict(record), protocol=5)
        if isinstance(problem := decode(value), BadContent):
            raise DataError(f"{path} record {number} could not be read back: {problem}")
        batch.append((b"%d" % number, value))
        if (size := size + len(value)) >= _TRANSACTION_BYTES:
            yield batch
            batch, size = [], 0
    yield batch


def _fill(path: str, batches: Iterable[list[tuple[bytes, bytes]]]) -> None:
    lmdb = import_extra("lmdb", "lmdb")
    with lmdb.open(path, subdir=False, lock=False, sync=False, mode=0o666) as environment:
        for batch in batches:
            while True:
                try:
                    with environment.begin(write=True) as transaction:
                        transaction.cursor().putmulti(batch)
                    break
                except lmdb.MapFullError:
                    environment.set_mapsize(2 * environment.info()["map_size"])
        environment.sync(True)
