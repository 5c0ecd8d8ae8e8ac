"""The file format of one cache entry.

    stream        bytes in pages, which are read by range
    arrays        each aligned to 64 bytes, and read and verified whole
    paged arrays  arrays that grow with the data, in pages like the stream's
    footer        JSON: the key, the origin, the builder's notes, what checks found, and each array's type,
                  shape, place and CRC-32
    trailer       the footer's size and CRC-32, and a magic number

A page is 504 bytes of payload, *sealed* with an 8-byte checksum. So a read verifies just the bytes around it,
and opening a large entry reads only the footer. An entry is one file, so one rename or upload publishes it.
"""

import contextlib
import functools
import hashlib
import json
import struct
import tempfile
from collections.abc import Collection, Iterable
from typing import IO, Any, BinaryIO, Self

import deflate
import numpy as np

from jax_pretrain_data._src.core.addresses import array_at
from jax_pretrain_data._src.core.checks import Findings
from jax_pretrain_data._src.core.compiling import brief_kernel, inline_kernel, kernel
from jax_pretrain_data._src.core.counting import running_total
from jax_pretrain_data._src.core.errors import DataError
from jax_pretrain_data._src.core.random import fold, make_key
from jax_pretrain_data._src.core.ranges import copy, total_within
from jax_pretrain_data._src.storage import buffers
from jax_pretrain_data._src.storage.file import File, digest

PAGE = 512
PAYLOAD = PAGE - 8
_MAGIC = b"JPDCACHE"
_TRAILER = struct.Struct("<QI8s")
_CHUNK = 4096 * PAYLOAD  # 2 MiB when sealed. Writes of half or of four times that were slower.


class EntryWriter:
    """Writes an entry in bounded memory."""

    def __init__(self, out: BinaryIO, key: str, scratch: str | None, cleanup: contextlib.ExitStack) -> None:
        self._out, self._key, self._scratch, self._cleanup = out, key, scratch, cleanup
        self._pending, self._stream_hash = bytearray(), hashlib.sha256()
        self._pages = self.stream_size = self._end = 0
        self._arrays: dict[str, np.ndarray] = {}
        self._spools: dict[str, tuple[np.dtype, IO[bytes]]] = {}
        self._paged_names: set[str] = set()

    def write(self, data: bytes | np.ndarray) -> None:
        """Extends the stream."""
        added = data if isinstance(data, bytes) else _bytes_of(data).data
        for start in range(0, len(added), _CHUNK):
            self._pending += added[start : start + _CHUNK]
            if len(self._pending) >= _CHUNK:
                self._seal(_CHUNK)
        self.stream_size += len(added)
        self._stream_hash.update(added)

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

    def append_paged(self, name: str, chunk: np.ndarray) -> None:
        """`append` to a paged array, whose values are read a few at a time with `Entry.take`."""
        self._paged_names.add(name)
        self.append(name, chunk)

    def finish(self, notes: dict[str, Any], origin: str, findings: Findings) -> None:
        self._seal(len(self._pending))
        self._end = self._pages * PAGE
        arrays = {
            name: self._write_array([_bytes_of(array).data], array.dtype, array.shape)
            for name, array in self._arrays.items()
        }
        for name, (dtype, spool) in self._spools.items():
            shape = (spool.tell() // dtype.itemsize,)
            spool.seek(0)
            chunks = iter(functools.partial(spool.read, _CHUNK), b"")
            page_key = make_key(self._key, name) if name in self._paged_names else None
            arrays[name] = self._write_array(chunks, dtype, shape, page_key)
        contents = {
            "key": self._key,
            "origin": origin,
            "notes": notes,
            "findings": dict(sorted(findings.items())),
            "stream": self.stream_size,
            "stream_hash": self._stream_hash.hexdigest()[:32],
            "arrays": arrays,
        }
        footer = json.dumps(contents).encode()
        self._out.write(footer + _TRAILER.pack(len(footer), deflate.crc32(footer), _MAGIC))

    def _seal(self, size: int) -> None:
        payload = np.frombuffer(self._pending[:size], np.uint8)
        pages = _seal_pages(payload, make_key(self._key), self._pages)
        self._out.write(pages.data)
        self._pages += len(pages) // PAGE
        del self._pending[:size]

    def _write_array(
        self,
        chunks: Iterable[Any],
        dtype: np.dtype,
        shape: tuple[int, ...],
        page_key: np.uint64 | None = None,
    ) -> dict[str, Any]:
        self._end += self._out.write(bytes(-self._end % 64))
        offset, size, crc = self._end, 0, 0
        for chunk in chunks:
            crc, stored = deflate.crc32(chunk, crc), chunk
            if page_key is not None:
                payload = np.frombuffer(bytearray(chunk), np.uint8)
                stored = _seal_pages(payload, page_key, size // PAYLOAD).data
            self._end += self._out.write(stored)
            size += len(chunk)
        place = {"dtype": dtype.str, "shape": shape, "offset": offset, "size": size, "crc": crc}
        return place | ({} if page_key is None else {"is_table": True})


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
        stream = () if "stream" in without else (self.stream_size, self._stream_hash)
        return int(digest(*stream, arrays)[:15], 16)

    def count(self, name: str) -> int:
        place = self._arrays[name]
        return place["size"] // np.dtype(place["dtype"]).itemsize

    def paged_bytes(self, name: str) -> int | None:
        """The size of a paged array, or None for another."""
        return self._arrays[name]["size"] if self._arrays[name].get("is_table") else None

    def take(self, name: str, firsts: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """Runs of a paged array's values, joined."""
        place = self._arrays[name]
        width, key = np.dtype(place["dtype"]).itemsize, make_key(self._key, name)
        stored = self._unseal(place["offset"], place["size"], key, firsts * width, counts * width)
        return stored.view(place["dtype"])

    def array(self, name: str) -> np.ndarray:
        place = self._arrays[name]
        if place.get("is_table"):
            return self.take(name, np.zeros(1, np.int64), np.array([self.count(name)]))
        data = np.empty(place["size"], np.uint8)  # Not from the pool, since it may live long.
        if place["size"]:
            self.file._fetch(np.array([place["offset"]]), np.array([place["size"]]), data)
        data.flags.writeable = False
        if deflate.crc32(data.data) != place["crc"]:
            raise self._damaged()
        return data.view(place["dtype"]).reshape(place["shape"])

    def verified(self) -> Self:
        """This reader, once it has read the whole entry."""
        for start in range(0, self.stream_size, 8 * _CHUNK):
            self.read_ranges(np.array([start]), np.array([min(8 * _CHUNK, self.stream_size - start)]))
        for name in self._arrays:
            self.array(name)
        return self

    def read_ranges(self, offsets: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        return self._unseal(0, self.stream_size, make_key(self._key), offsets, sizes)

    def _unseal(
        self, start: int, size: int, key: np.uint64, offsets: np.ndarray, sizes: np.ndarray
    ) -> np.ndarray:
        total = total_within(offsets, sizes, size)
        if total < 0:
            raise self._damaged()
        page_offsets, page_sizes = covering_pages(offsets, sizes)
        pages = self.file.read_ranges(start + page_offsets, page_sizes)
        starts, keys = running_total(page_sizes), np.full(len(offsets), key)
        out = buffers.empty((total,), np.uint8)
        if not unseal_pages(pages, starts, keys, offsets, sizes, out):
            raise self._damaged()
        return out

    def _damaged(self) -> DataError:
        return DataError(f"{self.file.path}: this cache file is damaged. Delete it, and it is built again.")


def sealed_size(payload: int) -> int:
    """The size of the pages that hold so many bytes."""
    return (payload + PAYLOAD - 1) // PAYLOAD * PAGE


@inline_kernel
def _words_and_sums(pages: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Views of the pages' bytes as uint32 and as uint64."""
    address = np.int64(pages.ctypes.data)
    return array_at(address, len(pages) // 4, np.uint32), array_at(address, len(pages) // 8, np.uint64)


@kernel
def _checksum(words: np.ndarray, key: np.uint64, page: int) -> np.uint64:
    """A sum with distinct odd weights: it sees any changed word and any swap of two."""
    total = fold(key, page)
    for i in range(PAYLOAD // 4):
        total += np.uint64(words[i]) * np.uint64(np.uint32((2 * i + 1) * 0x9E3779B1))
    return total


def _seal_pages(payload: np.ndarray, key: np.uint64, first_page: int) -> np.ndarray:
    """Cuts `payload` into pages, each ending in a checksum of its bytes, its number and `key`."""
    pages = np.zeros(sealed_size(len(payload)), np.uint8)
    _fill_pages(payload, key, first_page, pages)
    return pages


@kernel
def _fill_pages(payload: np.ndarray, key: np.uint64, first_page: int, pages: np.ndarray) -> None:
    words, sums = _words_and_sums(pages)
    for page in range(len(pages) // PAGE):
        piece = payload[page * PAYLOAD : (page + 1) * PAYLOAD]
        copy(piece, pages[page * PAGE : page * PAGE + len(piece)])
        sums[(page + 1) * (PAGE // 8) - 1] = _checksum(words[page * (PAGE // 4) :], key, first_page + page)


@brief_kernel
def covering_pages(offsets: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The stored byte ranges of the pages that hold each range of the payload."""
    stored_offsets, stored_sizes = np.zeros(len(offsets), np.int64), np.zeros(len(offsets), np.int64)
    for i in range(len(offsets)):
        if sizes[i]:
            stored_offsets[i] = offsets[i] // PAYLOAD * PAGE
            stored_sizes[i] = ((offsets[i] + sizes[i] - 1) // PAYLOAD + 1) * PAGE - stored_offsets[i]
    return stored_offsets, stored_sizes


@kernel
def unseal_pages(
    pages: np.ndarray,
    starts: np.ndarray,
    keys: np.ndarray,
    offsets: np.ndarray,
    sizes: np.ndarray,
    out: np.ndarray,
) -> bool:
    """Joins ranges of the payload in `out`. False if a page is damaged.

    Args:
        pages: Whole pages, among which each range's `covering_pages` begin at its byte of `starts`.
    """
    (words, sums), at = _words_and_sums(pages), 0
    for i in range(len(offsets)):
        start, page, skip, left = starts[i], offsets[i] // PAYLOAD, offsets[i] % PAYLOAD, sizes[i]
        while left:
            if sums[(start + PAYLOAD) // 8] != _checksum(words[start // 4 :], keys[i], page):
                return False
            count = min(left, PAYLOAD - skip)
            copy(pages[start + skip :], out[at : at + count])
            start, page, skip, left, at = start + PAGE, page + 1, 0, left - count, at + count
    return True
