"""Verifies a shard against a hash that its index lists, in the pass that reads it anyway."""

import contextlib
import hashlib
import io
from collections.abc import Iterator
from typing import Any, BinaryIO

from jax_pretrain_data._src.formats import ext
from jax_pretrain_data._src.formats.mds.index import INDEX, Listed

_CHUNK = 1 << 20


@contextlib.contextmanager
def open_verified(shard: Listed) -> Iterator[BinaryIO]:
    """The stored bytes, in order. Leaving it reads the rest, and raises a `DataError` if the hash differs."""
    with shard.file.open() as stored:
        if not shard.hashes:
            yield stored
            return
        name = min(shard.hashes, key=lambda name: name not in hashlib.algorithms_guaranteed)
        hashing = _Hashing(stored, _new_hash(name, shard.file))
        yield io.BufferedReader(hashing, _CHUNK)
        while hashing.read(_CHUNK):
            pass
    if hashing.hash.hexdigest() != shard.hashes[name]:
        raise ext.DataError(
            f"{shard.file.path}: its {name} hash is not the one that {INDEX} lists, so it is damaged or from "
            "another version. Copy or write it again."
        )


def _new_hash(name: str, file: ext.File) -> Any:
    if name in hashlib.algorithms_guaranteed and not name.startswith("shake"):
        return hashlib.new(name, usedforsecurity=False)
    import xxhash

    if name not in xxhash.algorithms_available:
        raise ext.DataError(
            f"{file.path}: {INDEX} lists its hash by the unknown algorithm {ext.quoted(name)}. Copy or write "
            "the index again."
        )
    return getattr(xxhash, name)()


class _Hashing(io.RawIOBase):
    def __init__(self, stream: BinaryIO, hash: Any) -> None:
        self._stream, self.hash = stream, hash

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count: int = self._stream.readinto(buffer)  # type: ignore[attr-defined]
        self.hash.update(memoryview(buffer)[:count])
        return count
