"""Finds where each value lies in an LMDB file, by walking its B+ tree.

The `lmdb` library trusts the file, so a damaged page kills the process. It also needs a local copy,
and opens a file only once in a process. Byte ranges have none of those limits.
"""

import struct
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jax_pretrain_data._src.core.errors import DataError, quoted
from jax_pretrain_data._src.corpus.shards import split_bytes
from jax_pretrain_data._src.storage.file import File
from jax_pretrain_data._src.storage.file_kinds import refuse_other_kind

_MAGIC = 0xBEEFC0DE
# After a page's header: magic, version, the page size, the main tree's entries and root, and the
# transaction. These are the layouts of 64-bit, little-endian machines.
_META = struct.Struct("<II16xI44x32xQQ8xQ")
_PAGE_NUMBER = struct.Struct("<Q")
_PAGE_STATE = struct.Struct("<HH2x")  # the end of a page's header: its kind, and where its node offsets end
# The value's size, flags and the key's size. In a branch, the first two hold 48 bits of page number.
_NODE = struct.Struct("<IHH")
_BRANCH, _LEAF = 1, 2
_ON_OWN_PAGES = 1  # a node's flag
_NO_PAGE = 2**64 - 1
_PAGES_AT_ONCE = 512


class _Format(NamedTuple):
    header: int  # bytes before a page's content
    base: int  # what offsets within a page count from
    key_alignment: int


_FORMATS = {1: _Format(16, 0, 1), 3: _Format(24, 24, 2)}  # by data version: LMDB 0.9 and 1.0


class Entry(NamedTuple):
    key: bytes
    offset: int
    size: int


class Tree:
    def __init__(self, file: File) -> None:
        self._file = file
        head = file.read(0, min(file.size, 512))
        for version, layout in _FORMATS.items():
            if head[layout.header :].startswith(struct.pack("<II", _MAGIC, version)):
                self._format = layout
                break
        else:
            refuse_other_kind(file, "lmdb")
            raise self._damaged("it does not start as a 64-bit file of LMDB 0.9 or 1.0 does")
        self._page_size = self._meta(0)[0]
        if self._page_size not in (1 << bits for bits in range(9, 17)):
            raise self._damaged(f"its page size is {self._page_size}")
        # Commits alternate between two meta pages.
        _, self._count, self._root, _ = max(map(self._meta, (0, self._page_size)), key=lambda meta: meta[-1])
        self._pages = file.size // self._page_size

    def _meta(self, page_offset: int) -> tuple[int, ...]:
        if page_offset + self._format.header + _META.size > self._file.size:
            raise self._damaged("it ends inside its header")
        magic, _, *fields = _META.unpack(self._file.read(page_offset + self._format.header, _META.size))
        if magic != _MAGIC:
            raise self._damaged("its second header is missing")
        return tuple(fields)

    def entries(self) -> Iterator[Entry]:
        """Every entry, in the order of the pages in the file."""
        level, seen, count = [] if self._root == _NO_PAGE else [self._root], set[int](), 0
        while level:
            below: list[int] = []
            for number, page in self._read(sorted(level)):
                try:
                    if number in seen or _PAGE_NUMBER.unpack_from(page)[0] != number:
                        raise struct.error
                    seen.add(number)
                    entries = self._parse(number, page, below)
                except struct.error:
                    raise self._damaged(f"page {number} is not valid") from None
                count += len(entries)
                yield from entries
            level = below
        if count != self._count:
            raise self._damaged(f"it lists {self._count:,} entries and holds {count:,}")

    def _read(self, numbers: list[int]) -> Iterator[tuple[int, bytes]]:
        if numbers[-1] >= self._pages:
            raise self._damaged(f"page {numbers[-1]} lies beyond its end")
        for start in range(0, len(numbers), _PAGES_AT_ONCE):
            some = np.array(numbers[start : start + _PAGES_AT_ONCE], np.int64)
            sizes = np.full_like(some, self._page_size)
            pages = split_bytes(self._file.read_ranges(some * self._page_size, sizes), sizes)
            yield from zip(some.tolist(), pages, strict=True)

    def _parse(self, number: int, page: bytes, children: list[int]) -> list[Entry]:
        """A leaf's entries. A branch has none, and extends `children`. Any fault is a `struct.error`."""
        header, base, alignment = self._format
        kind, end = _PAGE_STATE.unpack_from(page, header - _PAGE_STATE.size)
        entries = []
        for at in struct.unpack_from(f"<{(base + end - header) // 2}H", page, header):
            size, flags, key_size = _NODE.unpack_from(page, base + at)
            if kind & (_BRANCH | _LEAF) == _BRANCH:
                children.append(size | flags << 32)
                continue
            start = base + at + _NODE.size
            key, start = page[start : start + key_size], start + key_size + -key_size % alignment
            if kind & (_BRANCH | _LEAF) != _LEAF or flags > 7 or (not flags and start + size > len(page)):
                raise struct.error
            if flags & ~_ON_OWN_PAGES:
                raise DataError(
                    f"{self._file.path}: the key {quoted(key)} is a named database or has several values, "
                    "which is not supported. Write the records again with `Lmdb.write`."
                )
            offset = number * self._page_size + start
            if flags:
                offset = _PAGE_NUMBER.unpack_from(page, start)[0] * self._page_size + header
            if offset + size > self._file.size:
                raise self._damaged(f"the value of the key {quoted(key)} lies beyond its end")
            entries.append(Entry(key, offset, size))
        return entries

    def _damaged(self, reason: str) -> DataError:
        return DataError(
            f"{self._file.path}: it is cut off or damaged, or is not LMDB ({reason}). Copy or write it again."
        )
