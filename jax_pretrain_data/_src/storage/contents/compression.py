"""Reads data that may be compressed."""

import contextlib
import io
import re
from collections.abc import Iterator
from typing import Any, BinaryIO

from jax_pretrain_data._src.core.errors import DataError
from jax_pretrain_data._src.storage.file import File

SUFFIXES = (".gz", ".zst", ".zstd", ".xz", ".bz2", ".lz4", ".gzip")  # the quickest to read come first

# Where xopen would go wrong by itself.
_LZ4 = b"\x04\x22\x4d\x18"
_PARALLEL_ZSTANDARD = b"\x50\x2a\x4d\x18"
_TEXT_THAT_STARTS_LIKE_BZIP2 = re.compile(rb"BZh(?![1-9](1AY&SY|\x17rE8P\x90))")


class CannotDecompress(Exception):
    """The data is cut off or damaged."""


def decompressed(stored: BinaryIO) -> io.BufferedReader:
    """The content of `stored`, going by its first bytes: a download often keeps a name that no longer fits.

    >>> import bz2
    >>> decompressed(io.BytesIO(bz2.compress(b"text"))).read()
    b'text'
    """
    return io.BufferedReader(_Checked(_Stored(stored)), 1 << 16)


@contextlib.contextmanager
def open_decompressed(file: File) -> Iterator[io.BufferedReader]:
    """The content of `file`, compressed or not, as a stream that cannot seek."""
    with file.open() as stored:
        try:
            yield decompressed(stored)
        except CannotDecompress as error:
            raise cut_off_or_damaged(file, error) from None


def cut_off_or_damaged(file: File, error: Exception) -> DataError:
    return DataError(f"{file.path}: the file is cut off or damaged ({error}). Copy or write it again.")


class _Stored(io.RawIOBase):
    """Hides the stream's name, and notes whether it has been read to its end."""

    is_exhausted = False

    def __init__(self, stream: BinaryIO) -> None:
        self._stream, self._head = stream, stream.read(16)
        stream.seek(0)

    def readable(self) -> bool:
        return True

    def peek(self, size: int = 0) -> bytes:
        return self._head

    def readinto(self, buffer: Any) -> int:
        count = self._stream.readinto(buffer)  # type: ignore[attr-defined]
        self.is_exhausted = count == 0
        return count


def _open(stored: Any) -> Any:
    import xopen

    head = stored.peek()
    if _TEXT_THAT_STARTS_LIKE_BZIP2.match(head):
        return stored
    if head.startswith(_LZ4):
        import pyarrow

        return pyarrow.CompressedInputStream(stored, "lz4")
    return xopen.xopen(
        stored, "rb", threads=0, format="zst" if head.startswith(_PARALLEL_ZSTANDARD) else None
    )


class _Checked(io.RawIOBase):
    """Gives the faults that the codecs report, each in its own way, one type."""

    def __init__(self, stored: _Stored) -> None:
        self._stored, self._plain = stored, _open(stored)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            count = self._plain.readinto(buffer)
        except (DataError, MemoryError):
            raise
        except Exception as error:
            if isinstance(error, OSError) and error.errno:  # a failed read, which says nothing of the data
                raise
            raise CannotDecompress(error) from None
        # Python's bzip2 and xz readers take a damaged part of a file for its end.
        if not count and not self._stored.is_exhausted:
            raise CannotDecompress("what follows its last whole part cannot be decompressed")
        return count
