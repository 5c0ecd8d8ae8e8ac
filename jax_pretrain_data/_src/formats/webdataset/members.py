"""The files in a tar archive. Nothing is unpacked to disk, and no link is followed."""

import io
import tarfile
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, NamedTuple

from jax_pretrain_data._src.formats import ext

_BLOCK = tarfile.BLOCKSIZE
_LONGEST_HEADER = 1 << 15  # Only a long name, or a file's attributes, make one longer than a block.
_PIECE = 1 << 20
_WORTH_A_REQUEST = 16 << 20  # Streaming past fewer bytes of a remote file is quicker than asking anew.


class Member(NamedTuple):
    name: str
    start: int  # of its first header
    size: int
    end: int  # of its data
    read: Callable[[], bytes]  # It works until the next member is asked for.


class _Forward:
    """A stream for `tarfile`, which would trust any size that a header gives."""

    def __init__(self, stream: BinaryIO, shortest_seek: int = 0) -> None:
        self._stream, self._shortest_seek, self._position, self.last_read = stream, shortest_seek, 0, b""

    def tell(self) -> int:
        return self._position

    def seek(self, position: int) -> None:
        if position < self._position:
            raise ValueError("a size is negative")
        if self._stream.seekable() and position - self._position >= self._shortest_seek:
            self._position = self._stream.seek(min(position, 1 << 62))
        while self._position < position and self.take(min(_PIECE, position - self._position)):
            pass

    def read(self, size: int) -> bytes:
        if not 0 <= size <= _LONGEST_HEADER:
            raise ValueError(f"a header claims {size:,} bytes")
        self.last_read = self.take(size)
        return self.last_read

    def take(self, size: int) -> bytes:
        data = self._stream.read(size)
        self._position += len(data)
        return data


def is_header(block: bytes) -> bool:
    try:
        return bool(tarfile.TarInfo.frombuf(block, "utf-8", "surrogateescape"))
    except tarfile.HeaderError:
        return False


def members_of_file(file: ext.File, stream: BinaryIO) -> Iterator[Member]:
    """Every regular file. It is a `DataError` unless the archive is whole."""
    source, member = _Forward(stream, _WORTH_A_REQUEST if "://" in file.path else 0), None
    try:
        for member in _members(source):
            yield member
        # `tarfile` takes a missing or damaged header for the end.
        if source.last_read != bytes(_BLOCK):
            raise ValueError("a header is damaged" if len(source.last_read) == _BLOCK else "it has no end")
        while rest := source.take(_PIECE):
            if rest.count(0) < len(rest):
                raise ValueError("more follows its end, as when archives are joined with `cat`")
    except ext.DataError:
        raise
    except (tarfile.TarError, ValueError, LookupError, RecursionError) as error:
        if member is None:
            ext.refuse_other_kind(file, "webdataset")
        place = f"from its member {ext.quoted(member.name)} on" if member else "at its start"
        raise ext.DataError(
            f"{file.path}: the tar file is cut off or damaged {place} ({error}). Copy or write it again."
        ) from None


def _members(source: Any) -> Iterator[Member]:
    archive = tarfile.TarFile(fileobj=source, encoding="utf-8")
    while info := archive.next():
        archive.members.clear()  # type: ignore[attr-defined]
        if archive.pax_headers.keys() & {"path", "size"}:
            raise ValueError("a header gives all members one name or size")
        if info.issparse() or info.size < 0:
            raise ValueError(f"{ext.quoted(info.name)} is a sparse file, or has a negative size")
        if info.isreg():
            end = info.offset_data + info.size
            yield Member(info.name, info.offset, info.size, end, lambda size=info.size: source.take(size))  # type: ignore[misc]


def members_of_range(data: bytes) -> list[tuple[str, bytes]]:
    """The names and contents in a range of whole members that `members_of_file` has passed."""
    return _plain_members(data) or [(one.name, one.read()) for one in _members(_padded(data))]


def _padded(data: bytes) -> _Forward:
    return _Forward(io.BytesIO(data + bytes(_BLOCK)))


def _plain_members(data: bytes) -> list[tuple[str, bytes]] | None:
    """The same many times faster, or None unless each name and size is in the member's own header."""
    found, at = [], 0
    while at < len(data):
        header, at = data[at : at + _BLOCK], at + _BLOCK
        kind, digits, has_prefix = header[156:157], header[124:136].strip(b"\0 "), header[345]
        if kind not in (tarfile.REGTYPE, tarfile.XHDTYPE) or not digits.isdigit() or has_prefix:
            return None
        content = data[at : at + int(digits, 8)]
        if kind == tarfile.REGTYPE:
            found.append((header[:100].partition(b"\0")[0].decode(errors="surrogateescape"), content))
        elif b"path=" in content or b"size=" in content:
            return None
        at += len(content) + -len(content) % _BLOCK
    return found
