"""The file format of one cache entry.

    stream     checksummed pages (`core/ranges.py`), read by range and verified as they are read
    arrays     each aligned to 64 bytes, read and verified whole
    tables     arrays that grow with the data, in checksummed pages like the stream's
    footer     JSON: the key, the origin, the builder's notes, what checks found, and each array's type,
               shape, place and CRC-32
    trailer    the footer's size and CRC-32, and a magic number

An entry is one file so that a single rename or upload publishes it.
"""

import contextlib
import functools
import hashlib
import json
import struct
import tempfile
from collections.abc import Collection, Iterable
from typing import IO, Any, BinaryIO

import deflate
import numpy as np

from jax_pretrain_data._src.core import ranges
from jax_pretrain_data._src.core.checks import Findings
from jax_pretrain_data._src.core.counting import running_total
from jax_pretrain_data._src.core.errors import DataError
from jax_pretrain_data._src.core.random import make_key
from jax_pretrain_data._src.storage import buffers
from jax_pretrain_data._src.storage.file import File, digest

_MAGIC = b"JPDCACHE"
_TRAILER = struct.Struct("<QI8s")
_CHUNK = 4096 * ranges.PAYLOAD  # 2 MiB when sealed. Writes of half or of four times that were slower.


class EntryWriter:
    """Writes an entry in bounded memory."""

    def __init__(self, out: BinaryIO, key: str, scratch: str | None, cleanup: contextlib.ExitStack) -> None:
        self._out, self._key, self._scratch, self._cleanup = out, key, scratch, cleanup
        self._pending, self._stream_hash = bytearray(), hashlib.sha256()
        self._pages = self._stream_size = self._end = 0
        self._arrays: dict[str, np.ndarray] = {}
        self._spools: dict[str, tuple[np.dtype, IO[bytes]]] = {}
        self._table_names: set[str] = set()

    def write(self, data: bytes | np.ndarray) -> None:
        """Extends the stream."""
        added = data if isinstance(data, bytes) else _bytes_of(data).data
        for start in range(0, len(added), _CHUNK):
            self._pending += added[start : start + _CHUNK]
            if len(self._pending) >= _CHUNK:
                self._seal(_CHUNK)
        self._stream_size += len(added)
        self._stream_hash.update(added)

    @property
    def stream_size(self) -> int:
        return self._stream_size

    def add(self, name: str, array: np.ndarray) -> None:
        """Stores an array that is already in memory. It must not change afterwards."""
        self._arrays[name] = array

    def append(self, name: str, chunk: np.ndarray) -> None:
        """Extends a one-dimensional array, which waits on disk until the stream is complete."""
        if name not in self._spools:
            # A spool has no name, so a killed build leaves none behind.
            spool: IO[bytes] = self._cleanup.enter_context(tempfile.TemporaryFile(dir=self._scratch))  # noqa: SIM115
            self._spools[name] = chunk.dtype, spool
        dtype, spool = self._spools[name]
        spool.write(_bytes_of(chunk.astype(dtype, casting="safe", copy=False)).data)

    def append_to_table(self, name: str, chunk: np.ndarray) -> None:
        """The same for values that are read a few at a time, with `Entry.take`."""
        self._table_names.add(name)
        self.append(name, chunk)

    def finish(self, notes: dict[str, Any], origin: str, findings: Findings) -> None:
        self._seal(len(self._pending))
        self._end = self._pages * ranges.PAGE
        arrays = {
            name: self._write_array([_bytes_of(array).data], array.dtype, array.shape)
            for name, array in self._arrays.items()
        }
        for name, (dtype, spool) in self._spools.items():
            shape = (spool.tell() // dtype.itemsize,)
            spool.seek(0)
            chunks = iter(functools.partial(spool.read, _CHUNK), b"")
            table = name if name in self._table_names else None
            arrays[name] = self._write_array(chunks, dtype, shape, table)
        contents = {
            "key": self._key,
            "origin": origin,
            "notes": notes,
            "findings": dict(sorted(findings.items())),
            "stream": self._stream_size,
            "stream_hash": self._stream_hash.hexdigest()[:32],
            "arrays": arrays,
        }
        footer = json.dumps(contents).encode()
        self._out.write(footer + _TRAILER.pack(len(footer), deflate.crc32(footer), _MAGIC))

    def _seal(self, size: int) -> None:
        payload = np.frombuffer(self._pending[:size], np.uint8)
        pages = ranges.seal_pages(payload, make_key(self._key), self._pages)
        self._out.write(pages.data)
        self._pages += len(pages) // ranges.PAGE
        del self._pending[:size]

    def _write_array(
        self, chunks: Iterable[Any], dtype: np.dtype, shape: tuple[int, ...], table: str | None = None
    ) -> dict[str, Any]:
        self._end += self._out.write(bytes(-self._end % 64))
        offset, size, crc = self._end, 0, 0
        for chunk in chunks:
            crc, stored = deflate.crc32(chunk, crc), chunk
            if table:
                payload = np.frombuffer(bytearray(chunk), np.uint8)
                stored = ranges.seal_pages(payload, make_key(self._key, table), size // ranges.PAYLOAD).data
            self._end += self._out.write(stored)
            size += len(chunk)
        place = {"dtype": dtype.str, "shape": shape, "offset": offset, "size": size, "crc": crc}
        return place | ({"is_table": True} if table else {})


def _bytes_of(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


class EntryReader:
    """Reads an entry. Any damage is a `DataError`."""

    def __init__(self, file: File, key: str) -> None:
        self.file, self._key = file, key
        tail = file.read(max(0, file.size - 4096), min(file.size, 4096))
        if len(tail) < _TRAILER.size:
            raise self._damaged()
        size, crc, magic = _TRAILER.unpack(tail[-_TRAILER.size :])
        if magic != _MAGIC or size > file.size - _TRAILER.size:
            raise self._damaged()
        if size > len(tail) - _TRAILER.size:
            tail = file.read(file.size - _TRAILER.size - size, size + _TRAILER.size)
        footer = tail[-_TRAILER.size - size : -_TRAILER.size]
        if not footer or deflate.crc32(footer) != crc or (contents := json.loads(footer))["key"] != key:
            raise self._damaged()
        self.origin: str = contents["origin"]
        self.notes: dict[str, Any] = contents["notes"]
        self.findings: Findings = contents.get("findings", {})
        self.stream_size, self._arrays = contents["stream"], contents["arrays"]
        self._stream_hash = contents.get("stream_hash")

    def content_hash(self, without: Collection[str] = ()) -> int:
        """A 60-bit hash of the stream and the arrays, which tells one build of an entry from another."""
        arrays = {name: place["crc"] for name, place in self._arrays.items() if name not in without}
        return int(digest(self.stream_size, self._stream_hash, arrays)[:15], 16)

    def count(self, name: str) -> int:
        place = self._arrays[name]
        return place["size"] // np.dtype(place["dtype"]).itemsize

    def checksum(self, name: str) -> int:
        return self._arrays[name]["crc"]

    def paged_bytes(self, name: str) -> int | None:
        """A table's size, or None for an array."""
        return self._arrays[name]["size"] if self._arrays[name].get("is_table") else None

    def take(self, name: str, firsts: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """Runs of a table's values, joined."""
        place = self._arrays[name]
        width, key = np.dtype(place["dtype"]).itemsize, make_key(self._key, name)
        stored = self._unseal(place["offset"], place["size"], key, firsts * width, counts * width)
        return stored.view(place["dtype"])

    def array(self, name: str) -> np.ndarray:
        place = self._arrays[name]
        if place.get("is_table"):
            return self.take(name, np.zeros(1, np.int64), np.array([self.count(name)]))
        data = np.empty(place["size"], np.uint8)  # It may be kept for long, so it is not from the pool.
        if place["size"]:
            self.file._fetch(np.array([place["offset"]]), np.array([place["size"]]), data)
        data.flags.writeable = False
        if deflate.crc32(data.data) != place["crc"]:
            raise self._damaged()
        return data.view(place["dtype"]).reshape(place["shape"])

    def verify(self) -> None:
        for start in range(0, self.stream_size, 8 * _CHUNK):
            self.read_ranges(np.array([start]), np.array([min(8 * _CHUNK, self.stream_size - start)]))
        for name in self._arrays:
            self.array(name)

    def read_ranges(self, offsets: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        return self._unseal(0, self.stream_size, make_key(self._key), offsets, sizes)

    def _unseal(
        self, start: int, size: int, key: np.uint64, offsets: np.ndarray, sizes: np.ndarray
    ) -> np.ndarray:
        total = ranges.total_within(offsets, sizes, size)
        if total < 0:
            raise self._damaged()
        page_offsets, page_sizes = ranges.covering_pages(offsets, sizes)
        pages = self.file.read_ranges(start + page_offsets, page_sizes)
        starts, keys = running_total(page_sizes), np.full(len(offsets), key)
        out = buffers.empty((total,), np.uint8)
        if not ranges.unseal_pages(pages, starts, keys, offsets, sizes, out):
            raise self._damaged()
        return out

    def _damaged(self) -> DataError:
        return DataError(f"{self.file.path}: this cache file is damaged. Delete it, and it is built again.")
