"""`format: lmdb`: databases whose keys are the numbers of their records.

We walk the file's B+ tree ourselves, once, to find where each value lies, and then read ranges of bytes. The
`lmdb` library trusts the file, so a damaged page kills the process. It also needs a local copy, and opens a
file only once in a process. So it only writes here.
"""

import array
import contextlib
import dataclasses
import os
import pickle
import struct
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jax_pretrain_data._src.core.errors import (
    already_exists,
    import_extra,
)
from jax_pretrain_data._src.core.limits import LIMITS
from jax_pretrain_data._src.formats import ext
from jax_pretrain_data._src.formats.lmdb.values import decode
from jax_pretrain_data._src.formats.random_access import read_each
from jax_pretrain_data._src.storage.writing import publish

# What writers store beside the records.
_METADATA_KEYS = frozenset(b"__len__ __keys__ len length keys num-samples num_samples meta metadata".split())
_TRANSACTION_BYTES = 32 << 20


@dataclasses.dataclass(frozen=True, kw_only=True)
class Lmdb(ext.Format):
    """LMDB files or folders with numbers as keys, and JSON, msgpack or pickle values, compressed or not."""

    def shards(self, files: ext.FileSystem) -> Sequence[ext.Shard]:
        found = ext.find_files(files, self.path, lambda file: file.name.lower().endswith((".lmdb", ".mdb")))
        return [_Database(file) for file in found]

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
            raise ext.ConfigError(f"path: {path} is not local, but LMDB needs a disk. Write, then upload it.")
        if os.path.lexists(path) and not overwrite:
            raise already_exists(path)
        lmdb = import_extra("lmdb", "lmdb")
        folder, name = os.path.split(os.path.abspath(path))
        os.makedirs(folder, exist_ok=True)
        temporary = os.path.join(folder, f".{name}.{uuid.uuid4().hex}.partial")
        try:
            with lmdb.open(temporary, subdir=False, lock=False, sync=False, mode=0o666) as database:
                for items in _transactions(path, records):
                    while True:
                        with contextlib.suppress(lmdb.MapFullError):
                            with database.begin(write=True) as transaction:
                                transaction.cursor().putmulti(items)
                            break
                        database.set_mapsize(2 * database.info()["map_size"])
                database.sync(True)
            if not publish(temporary, path, overwrite):
                raise already_exists(path)
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(temporary)


def _transactions(path: str, records: Iterable[Mapping[str, Any]]) -> Iterator[list[tuple[bytes, bytes]]]:
    """The keys and values to write, a transaction at a time."""
    items, size = [], 0
    for number, record in enumerate(records):
        if not isinstance(record, Mapping):
            raise ext.DataError(
                f"{path} record {number}: it is {ext.quoted(record)}, but must be a mapping of columns."
            )
        value = pickle.dumps(dict(record), protocol=5)
        if isinstance(problem := decode(value)[0], ext.BadContent):
            raise ext.DataError(f"{path} record {number} could not be read back: {problem}")
        items.append((b"%d" % number, value))
        if (size := size + len(value)) >= _TRANSACTION_BYTES:
            yield items
            items, size = [], 0
    yield items


class _Database(ext.RangeShard):
    """One file's records, in the order of the numbers that its keys stand for."""

    settings = ["lmdb"]  # noqa: RUF012
    is_read_whole = False

    def ranges(self) -> Iterator[tuple[int, int]]:
        return struct.iter_unpack("qq", self._sorted_ranges().data)

    def parse(self, data: bytes) -> Mapping[str, Any] | ext.BadContent:
        return decode(data)[0]

    def scan(self) -> Iterator[ext.Scanned]:
        """Unlike the base's scan, it counts a compressed value at its full size."""
        ranges, done = self._sorted_ranges(), 0
        while done < len(ranges):
            totals = ranges[done : done + LIMITS.chunk_records, 1].cumsum()
            count = max(1, int(totals.searchsorted(LIMITS.chunk_bytes)))
            for value in read_each(self.file, ranges[done : done + count]):
                done += 1
                yield ext.Scanned(*decode(value), self.file.size * done // len(ranges))

    def _sorted_ranges(self) -> np.ndarray:
        ranges, decimal, binary, widths = array.array("q"), array.array("Q"), array.array("Q"), set()
        odd = None  # the first key that is not a decimal number
        for key, offset, size in Tree(self.file).items():
            if key in _METADATA_KEYS:
                continue
            if size > ext.MAX_RECORD_BYTES:
                raise ext.DataError(
                    f"{self.file.path} key {ext.quoted(key)}: the record is larger than the limit of "
                    f"{ext.MAX_RECORD_BYTES >> 20} MiB. Split it."
                )
            ranges.extend((offset, size))
            widths.add(len(key))
            binary.append(int.from_bytes(key[:8], "big"))
            if key.isdigit() and len(key.lstrip(b"0")) < 20:
                decimal.append(int(key[-19:]))
            elif odd is None:
                odd = key
        numbers = np.array(decimal if odd is None else binary, np.uint64)
        if odd is not None:
            if widths != {len(odd)} or not 1 <= len(odd) <= 8:
                raise ext.DataError(
                    f"{self.file.path}: it has the key {ext.quoted(odd)}, but keys must all be decimal "
                    "numbers, or all be binary numbers of one width. Write it again with `Lmdb.write`."
                )
            # The right byte order is the one that gives the smaller numbers.
            numbers = min(numbers, numbers.byteswap() >> np.uint64(64 - 8 * len(odd)), key=np.max)
        return np.array(ranges, np.int64).reshape(-1, 2)[numbers.argsort(kind="stable")]


# The layout of a file, as 64-bit, little-endian machines write it

_MAGIC = 0xBEEFC0DE
# By data version, for LMDB 0.9 and 1.0: the size of a page's header, what offsets within a page count from,
# and the alignment of keys.
_VERSIONS = {1: (16, 0, 1), 3: (24, 24, 2)}
# After a meta page's header: magic, version, the page size, the tree's count and root, and the transaction.
_META = struct.Struct("<II16xI44x32xQQ8xQ")
_PAGE_NUMBER = struct.Struct("<Q")
_PAGE_STATE = struct.Struct("<HH2x")  # the end of a page's header: its kind, and where its node offsets end
# The value's size, flags and the key's size. In a branch, the first two hold 48 bits of page number.
_NODE = struct.Struct("<IHH")
_BRANCH, _LEAF = 1, 2
_ON_OWN_PAGES = 1  # a node's flag
_NO_PAGE = 2**64 - 1
_PAGES_AT_ONCE = 512

_Item = tuple[bytes, int, int]  # a key, and its value's offset and size


class Tree:
    """The main B+ tree of a file. Every number in it is checked before it is used."""

    def __init__(self, file: ext.File) -> None:
        self._file = file
        head = file.read(0, min(file.size, 512))
        for version, (header, base, alignment) in _VERSIONS.items():
            if head[header:].startswith(struct.pack("<II", _MAGIC, version)):
                self._header, self._base, self._alignment = header, base, alignment
                break
        else:
            ext.refuse_other_kind(file, "lmdb")
            raise self._damaged("it does not start as a 64-bit file of LMDB 0.9 or 1.0 does")
        self._page_size = self._meta(0)[0]
        if self._page_size not in (1 << bits for bits in range(9, 17)):
            raise self._damaged(f"its page size is {self._page_size}")
        # Commits alternate between two meta pages.
        _, self._count, self._root, _ = max(map(self._meta, (0, self._page_size)), key=lambda meta: meta[-1])

    def items(self) -> Iterator[_Item]:
        """Every item, in the order of the pages in the file. The tree is read a level at a time."""
        level, seen, count = [] if self._root == _NO_PAGE else [self._root], set[int](), 0
        while level:
            children: list[int] = []
            for number, page in self._read_pages(sorted(level)):
                try:
                    if number in seen or _PAGE_NUMBER.unpack_from(page)[0] != number:
                        raise struct.error
                    items = self._parse(number, page, children)
                except struct.error:
                    raise self._damaged(f"page {number} is not valid") from None
                seen.add(number)
                count += len(items)
                yield from items
            level = children
        if count != self._count:
            raise self._damaged(f"it lists {self._count:,} entries and holds {count:,}")

    def _meta(self, page_offset: int) -> list[int]:
        if page_offset + self._header + _META.size > self._file.size:
            raise self._damaged("it ends inside its header")
        magic, _, *fields = _META.unpack(self._file.read(page_offset + self._header, _META.size))
        if magic != _MAGIC:
            raise self._damaged("its second header is missing")
        return fields

    def _read_pages(self, numbers: list[int]) -> Iterator[tuple[int, bytes]]:
        if numbers[-1] >= self._file.size // self._page_size:
            raise self._damaged(f"page {numbers[-1]} lies beyond its end")
        for start in range(0, len(numbers), _PAGES_AT_ONCE):
            some = numbers[start : start + _PAGES_AT_ONCE]
            ranges = np.array([(number, 1) for number in some]) * self._page_size
            yield from zip(some, read_each(self._file, ranges), strict=True)

    def _parse(self, number: int, page: bytes, children: list[int]) -> list[_Item]:
        """A leaf's items. A branch has none, and extends `children`. Any fault is a `struct.error`."""
        header, base = self._header, self._base
        kind, end = _PAGE_STATE.unpack_from(page, header - _PAGE_STATE.size)
        kind, items = kind & (_BRANCH | _LEAF), []
        for at in struct.unpack_from(f"<{(base + end - header) // 2}H", page, header):
            size, flags, key_size = _NODE.unpack_from(page, base + at)
            if kind == _BRANCH:
                children.append(size | flags << 32)
                continue
            start = base + at + _NODE.size
            key, start = page[start : start + key_size], start + key_size + -key_size % self._alignment
            if kind != _LEAF or flags > 7 or (not flags and start + size > len(page)):
                raise struct.error
            if flags & ~_ON_OWN_PAGES:
                raise ext.DataError(
                    f"{self._file.path}: the key {ext.quoted(key)} is a named database or has several "
                    "values, which is not supported. Write the records again with `Lmdb.write`."
                )
            offset = number * self._page_size + start
            if flags:
                offset = _PAGE_NUMBER.unpack_from(page, start)[0] * self._page_size + header
            if offset + size > self._file.size:
                raise self._damaged(f"the value of the key {ext.quoted(key)} lies beyond its end")
            items.append((key, offset, size))
        return items

    def _damaged(self, reason: str) -> ext.DataError:
        return ext.DataError(
            f"{self._file.path}: it is cut off or damaged, or is not LMDB ({reason}). Copy or write it again."
        )
