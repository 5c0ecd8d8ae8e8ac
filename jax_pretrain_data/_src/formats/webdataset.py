"""`format: webdataset`: tar files in which neighbouring members with one name make a record.

A member's name is split at its first dot, into the record's *key* and a column: `17.jpg` and `17.txt` are one
record. So in a plain tar file a record is one range of bytes, which is read in place. A compressed file is
read only in order. Nothing is unpacked to disk, and no link is followed.
"""

import collections
import dataclasses
import functools
import gzip
import io
import itertools
import os
import re
import sys
import tarfile
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, BinaryIO

from jax_pretrain_data._src.formats import ext, npy

_TAR = re.compile(r"(?i)\.tar$")
_COMPRESSED_TAR = re.compile(r"(?i)\.(tgz|tbz2|txz|tzst|tar\.(gz|gzip|zst|zstd|xz|bz2|lz4))$")
_SIDE_FILE = re.compile(r"\.tar\.idx$|^[0-9]+(\.parquet|_stats\.json)$")  # Energon's and img2dataset's
_NUMBER_RANGE = re.compile(r"\{([0-9]{1,7})\.\.([0-9]{1,7})\}")
_LONG_RANGE = 10_000
_MOST_MEMBERS = 100_000  # of one record

_Members = list[tuple[str, bytes]]  # each one's name and content


@dataclasses.dataclass(frozen=True, kw_only=True)
class Webdataset(ext.Format):
    """WebDataset's tar shards. `path` may hold a range, as in `train-{0000..0127}.tar`."""

    def shards(self, files: ext.FileSystem) -> Sequence[ext.Shard]:
        given = self.path if isinstance(self.path, tuple) else [self.path]
        paths = tuple(path for pattern in given for path in _expand(files, os.fspath(pattern)))
        found = ext.find_files(files, paths, _is_tar)
        tars = [file for file in found if not _SIDE_FILE.search(file.name)] or found  # A glob may match both.
        unused = sorted(theirs for ours, theirs in (self.columns or {}).items() if ours.startswith("unused"))
        return [(_Tar if _COMPRESSED_TAR.search(file.name) else _PlainTar)(file, unused) for file in tars]


def _is_tar(file: ext.File) -> bool:
    return bool(_TAR.search(file.name) or _COMPRESSED_TAR.search(file.name))


def _expand(files: ext.FileSystem, path: str) -> tuple[str, ...]:
    """The paths that a range of numbers, such as `{08..10}`, stands for."""
    if not (found := _NUMBER_RANGE.search(path)) or int(found[1]) > int(found[2]):
        return (path,)
    before, after, width = path[: found.start()], path[found.end() :], len(found[1])
    numbers = range(int(found[1]), int(found[2]) + 1)

    def paths(some: range) -> tuple[str, ...]:
        return tuple(f"{before}{number:0{width}}{after}" for number in some)

    if len(numbers) > _LONG_RANGE:  # A mistyped bound is refused before millions of paths are made.
        ext.find_files(files, paths(numbers[:: -(len(numbers) // 2 + 1)]), _is_tar)
    return paths(numbers)


class _Tar(ext.Shard):
    """A tar file that is read in order. The columns in `unused` are not decoded."""

    def __init__(self, file: ext.File, unused: list[str]) -> None:
        super().__init__(file)
        self._unused, self.settings = unused, ["webdataset", unused]

    def scan(self) -> Iterator[dict[str, Any] | ext.BadContent]:
        is_checked = False
        for _, _, members in self._group(read=True):
            record = _record(members, self._unused)
            # A lone image may mean that the members lie apart. Say so, before its lack of text is the error.
            if not is_checked and isinstance(record, dict) and len(record) == 2 and "text" not in record:
                collections.deque(self._group(read=False), maxlen=0)
                is_checked = True
            yield record

    def _group(
        self, open_file: Callable[[ext.File], Any] = ext.open_decompressed, *, read: bool
    ) -> Iterator[tuple[int, int, _Members]]:
        """Each record's offset and size in the archive, and its members, which are empty unless `read`."""
        first_columns: dict[str, str] = {}  # by key, joined by slashes to save memory
        with open_file(self.file) as stream:
            archive = _Archive(stream, is_remote="://" in self.file.path)
            named = ((*parts, info) for info in archive.checked(self.file) if (parts := _split(info.name)))
            for key, group in itertools.groupby(named, lambda member: member[0]):
                members: _Members = []
                columns, offsets, size = [], [], 0
                for _, column, info in group:
                    size += info.size
                    if size > ext.MAX_RECORD_BYTES or len(members) == _MOST_MEMBERS:
                        raise ext.DataError(
                            f"{self.file.path}: the record {ext.quoted(key)} is over the limit of "
                            f"{ext.MAX_RECORD_BYTES >> 20} MiB or {_MOST_MEMBERS:,} members. Split it."
                        )
                    members.append((info.name, archive.take(info.size) if read else b""))
                    columns.append(column)
                    offsets.append(info.offset)
                # A key may come again for another record, but that has some of the same columns.
                earlier = first_columns.setdefault(key, sys.intern("/".join(columns)))
                if set(columns).isdisjoint(earlier.split("/")):
                    raise ext.DataError(
                        f"{self.file.path}: the members of the record {ext.quoted(key)} are not neighbours, "
                        "so each would be a record. Write the archive sorted by name, as `tar --sort=name` "
                        "does."
                    )
                yield offsets[0], info.offset_data + info.size - offsets[0], members


class _PlainTar(_Tar, ext.RangeShard):
    def ranges(self) -> Iterator[tuple[int, int]]:
        try:
            tarfile.TarInfo.frombuf(self.file.read(0, min(self.file.size, _BLOCK)), "utf-8", "replace")
        except tarfile.HeaderError:
            return
        for offset, size, _ in self._group(lambda file: file.open(), read=False):
            yield offset, size

    def by_number(self, context: Any) -> Any:
        """A file without ranges may be compressed despite its name, so it is scanned into the cache."""
        return super().by_number(context) or None

    def parse(self, data: bytes) -> dict[str, Any] | ext.BadContent:
        if not (members := _simple_members(data)):
            archive = _Archive(io.BytesIO(data + bytes(_BLOCK)))
            members = [(info.name, archive.take(info.size)) for info in archive.files()]
        return _record(members, self._unused)


# Reading a tar archive

_BLOCK = tarfile.BLOCKSIZE
_LONGEST_HEADER = 1 << 15  # Only a long name, or a file's attributes, make one longer than a block.
_READ_BYTES = 1 << 20
_WORTH_A_REQUEST = 16 << 20  # Streaming past fewer bytes of a remote file is quicker than asking anew.


class _Archive:
    """A tar stream. `tarfile` would trust any size in a header, so it reads through `read` and `seek`."""

    def __init__(self, stream: BinaryIO, *, is_remote: bool = False) -> None:
        self._stream, self._shortest_seek = stream, _WORTH_A_REQUEST if is_remote else 0
        self._position, self._last_header = 0, b""

    def files(self) -> Iterator[tarfile.TarInfo]:
        """The regular files. `take` gives one's content, until the next is asked for."""
        archive: Any = tarfile.TarFile(fileobj=self, encoding="utf-8")  # type: ignore[arg-type]
        while info := archive.next():
            archive.members.clear()
            if archive.pax_headers.keys() & {"path", "size"}:
                raise ValueError("a header gives all members one name or size")
            if info.issparse() or info.size < 0:
                raise ValueError(f"{ext.quoted(info.name)} is a sparse file, or has a negative size")
            if info.isreg():
                yield info

    def checked(self, file: ext.File) -> Iterator[tarfile.TarInfo]:
        """Like `files`, but raises a `DataError` about `file` unless the archive is whole."""
        info = None
        try:
            for info in self.files():
                yield info
            # `tarfile` takes a missing or damaged header for the end.
            if self._last_header != bytes(_BLOCK):
                raise ValueError(
                    "it has no end" if len(self._last_header) != _BLOCK else "a header is damaged"
                )
            while rest := self.take(_READ_BYTES):
                if rest.count(0) < len(rest):
                    raise ValueError("more follows its end, as when archives are joined with `cat`")
        except ext.DataError:
            raise
        except (tarfile.TarError, ValueError, LookupError, RecursionError) as error:
            if info is None:
                ext.refuse_other_kind(file, "webdataset")
            place = f"from its member {ext.quoted(info.name)} on" if info else "at its start"
            raise ext.DataError(
                f"{file.path}: the tar file is cut off or damaged {place} ({error}). Copy or write it again."
            ) from None

    def take(self, size: int) -> bytes:
        data = self._stream.read(size)
        self._position += len(data)
        return data

    def read(self, size: int) -> bytes:
        if not 0 <= size <= _LONGEST_HEADER:
            raise ValueError(f"a header claims {size:,} bytes")
        self._last_header = self.take(size)
        return self._last_header

    def tell(self) -> int:
        return self._position

    def seek(self, position: int) -> None:
        if position < self._position:
            raise ValueError("a size is negative")
        if self._stream.seekable() and position - self._position >= self._shortest_seek:
            self._position = self._stream.seek(min(position, 1 << 62))
        while self._position < position and self.take(min(_READ_BYTES, position - self._position)):
            pass


def _simple_members(data: bytes) -> _Members | None:
    """The members in a checked range, or None unless each name and size is in the member's own header.

    This is many times faster than `tarfile`.
    """
    members, at = [], 0
    while at < len(data):
        header, at = data[at : at + _BLOCK], at + _BLOCK
        kind, digits, has_prefix = header[156:157], header[124:136].strip(b"\0 "), header[345]
        if kind not in (tarfile.REGTYPE, tarfile.XHDTYPE) or not digits.isdigit() or has_prefix:
            return None
        content = data[at : at + int(digits, 8)]
        if kind == tarfile.REGTYPE:
            members.append((header[:100].partition(b"\0")[0].decode(errors="surrogateescape"), content))
        elif b"path=" in content or b"size=" in content:
            return None
        at += len(content) + -len(content) % _BLOCK
    return members


# From members to columns

_KEY_AND_COLUMN = re.compile(r"(?!__[^/]*__(?:/|\Z))((?:.*/)?[^./]+)\.([^/]*)", re.DOTALL)
_IMAGES = (
    *("jpg", "jpeg", "png", "webp", "gif", "bmp", "tif", "tiff"),
    *("ppm", "pgm", "pbm", "jp2", "avif", "img"),
)
_OUR_NAMES = {**dict.fromkeys(_IMAGES, "image"), "txt": "text", "cls": "label"}
_PICKLES = ("pkl", "pickle", "pyd", "pth")
_DECODERS: dict[str, Callable[[bytes], Any]] = {
    **dict.fromkeys(("txt", "text", "transcript"), lambda data: data.decode().removeprefix("\ufeff")),
    **dict.fromkeys(("cls", "cls2", "index", "inx", "id"), int),
    **dict.fromkeys(("json", "jsn"), ext.load_json),
    "npy": npy.load,
}


def _split(name: str) -> tuple[str, str] | None:
    """A member's key and column, or None if it belongs to no record.

    >>> _split("d.v1/a.left.PNG"), _split("README"), _split("d/._a.jpg")
    (('d.v1/a', 'left.png'), None, None)
    """
    found = _KEY_AND_COLUMN.fullmatch(name)
    return found and (found[1], found[2].lower())


def _record(members: _Members, unused: Collection[str]) -> dict[str, Any] | ext.BadContent:
    """The record of these members. Columns that are `unused`, or of unknown kinds, stay bytes."""
    key, values, room = "", {}, ext.MAX_RECORD_BYTES
    for name, data in members:
        if not (parts := _split(name)):
            continue
        key, ending = parts
        column = ending.removesuffix(".gz")  # the only codec that WebDataset writes for a member
        if column in values:
            return ext.BadContent(f"it has two members named {ext.quoted(name)}. Remove one.")
        if ending in unused or column in unused or _OUR_NAMES.get(column) in unused:
            values[column] = data
            continue
        try:
            plain = data if column == ending else _gunzip(data, room)
            values[column], room = _decode(column, plain), room - len(plain)
        except ext.BadContent as problem:
            return ext.BadContent(f"its member {ext.quoted(name)}: {problem}")
    return {"key": key} | dict(zip(_our_names(tuple(values)), values.values(), strict=True))


def _gunzip(data: bytes, limit: int) -> bytes:
    try:
        plain = gzip.GzipFile(fileobj=io.BytesIO(data)).read(max(limit, 0) + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise ext.BadContent(f"it is not whole gzip data ({error}). Write it again.") from None
    if len(plain) > limit:
        raise ext.BadContent(f"unpacked, the record is over {ext.MAX_RECORD_BYTES >> 20} MiB. Split it.")
    return plain


def _decode(column: str, data: bytes) -> Any:
    kind = column.rpartition(".")[2]
    if kind in _PICKLES:
        raise ext.BadContent(
            "it is a pickle, and loading that could run code. Store it as .json or .npy, or set it aside "
            f"with `columns: {{unused: {column}}}`."
        )
    try:
        return _DECODERS[kind](data) if kind in _DECODERS else data
    except ValueError as error:
        raise ext.BadContent(f"it is not a valid .{kind} file ({error!s:.200}). Write it again.") from None


@functools.lru_cache(maxsize=256)
def _our_names(columns: tuple[str, ...]) -> list[str]:
    """Our name for each column. Two that would share a name, as a photo and its mask would, keep their own.

    >>> _our_names(("jpg", "txt")), _our_names(("jpg", "png", "cls"))
    (['image', 'text'], ['jpg', 'png', 'label'])
    """
    ours = [_OUR_NAMES.get(column, column) for column in columns]
    counts = collections.Counter(ours)
    return [name if counts[name] == 1 else column for name, column in zip(ours, columns, strict=True)]
