"""Files as people save them: compressed or not, in any Unicode encoding, with any line ends.

The codec and the encoding are told by the first bytes, since a download often keeps a name that no longer
fits. Whatever way a codec has of failing becomes a `DataError` that names the file.
"""

import bz2
import codecs
import contextlib
import io
import lzma
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, NamedTuple, TextIO

from jax_pretrain_data._src.core.errors import DataError
from jax_pretrain_data._src.storage.file import File
from jax_pretrain_data._src.storage.file_kinds import (
    TEXT_FORMATS,
    format_by_name,
    pointer_problem,
    refuse_other_kind,
)

CODEC_SUFFIXES = (".gz", ".zst", ".zstd", ".xz", ".bz2", ".lz4", ".gzip")  # the quickest to read come first

# Where xopen would go wrong by itself.
_LZ4 = b"\x04\x22\x4d\x18"
_PARALLEL_ZSTANDARD = b"\x50\x2a\x4d\x18"
_TEXT_THAT_STARTS_LIKE_BZIP2 = re.compile(rb"BZh(?![1-9](1AY&SY|\x17rE8P\x90))")

_BYTE_ORDER_MARKS = (  # UTF-32's begins with UTF-16's, so it goes first.
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_CODECS_WITHOUT_SIGNATURE = (".br", ".deflate", ".snappy", ".lzo", ".lz4")  # the last four as Hadoop has them
_PROBE_STEP = 4096  # stored bytes. It decides what `shrink_to` keeps, so it can never change.


class CannotDecompress(Exception):
    """The data is cut off or damaged."""


def decompressed(stored: BinaryIO) -> io.BufferedReader:
    """The content of `stored`, compressed or not.

    >>> decompressed(io.BytesIO(bz2.compress(b"text"))).read()
    b'text'
    """
    return io.BufferedReader(_Decompressed(_Stored(stored)), 1 << 16)


@contextlib.contextmanager
def open_decompressed(file: File) -> Iterator[io.BufferedReader]:
    """A context manager for the content of `file`, compressed or not, as a stream that cannot seek."""
    with file.open() as stored:
        try:
            yield decompressed(stored)
        except CannotDecompress as error:
            raise _damaged(file, error) from None


def decompressed_size(file: File, probe: int) -> int:
    """The size of a compressed file's content, judged from at least its first `probe` bytes.

    The result decides what `shrink_to` keeps, so it must not depend on how a library buffers. Hence the codec
    is fed by hand, in fixed steps. The first half of the probe is left out of the rate, since a codec starts
    with nothing to refer back to.
    """
    with file.open() as stored:
        make = _decompressor_for(stored.read(8))
        stored.seek(0)
        codec, size, half = make and make(), 0, (0, 0)
        # The scan reports whatever a codec cannot read.
        with contextlib.suppress(CannotDecompress):
            while make and (data := stored.read(_PROBE_STEP)):
                half = (stored.tell() - len(data), size) if not half[1] and 2 * size >= probe else half
                while data:
                    codec = make() if codec.eof else codec  # A file may join several streams.
                    try:
                        size += len(codec.decompress(data))
                    except Exception as error:
                        raise CannotDecompress(error) from None
                    data = codec.unused_data if codec.eof else b""
                if size >= probe:
                    return size + (file.size - stored.tell()) * (size - half[1]) // (stored.tell() - half[0])
            if make:
                return size
    with open_decompressed(file) as plain:
        return sum(map(len, iter(lambda: plain.read(1 << 20), b"")))


def _decompressor_for(head: bytes) -> Any:
    """What makes an incremental decompressor for a file that starts so, or None."""
    if head.startswith((b"\x28\xb5\x2f\xfd", _PARALLEL_ZSTANDARD)):
        if sys.version_info >= (3, 14):
            from compression import zstd
        else:
            from backports import zstd

        return zstd.ZstdDecompressor
    if head.startswith(b"\x1f\x8b"):
        return lambda: zlib.decompressobj(wbits=31)
    return {b"BZh": bz2.BZ2Decompressor, b"\xfd7z": lzma.LZMADecompressor}.get(head[:3])


def _damaged(file: File, error: Exception) -> DataError:
    return DataError(f"{file.path}: the file is cut off or damaged ({error}). Copy or write it again.")


class _Stored(io.RawIOBase):
    """Hides the stream's name from xopen, and notes whether it has been read to its end."""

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


class _Decompressed(io.RawIOBase):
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


class Text(NamedTuple):
    stream: TextIO  # Bytes that are not UTF-8 come through as lone surrogates, for `is_valid` to find.
    stored_bytes_read: Callable[[], int]


def is_valid(text: str) -> bool:
    """Whether `text` is Unicode throughout."""
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeEncodeError:
        return False


@contextlib.contextmanager
def open_text(file: File) -> Iterator[Text]:
    """A context manager for the text of `file`, in any encoding and compression, with universal line ends.

    Its value has the `stream`, and `stored_bytes_read()` for progress. Bytes that are not UTF-8 come as lone
    surrogates.
    """
    with file.open() as stored:
        try:
            plain = decompressed(stored)
            head = plain.peek(4096)[:4096]
            encoding = next((name for mark, name in _BYTE_ORDER_MARKS if head.startswith(mark)), None)
            if encoding:
                yield Text(io.TextIOWrapper(plain, encoding), stored.tell)
            else:
                _refuse_unless_text(file, head)
                yield Text(io.TextIOWrapper(plain, "utf-8-sig", "surrogateescape"), stored.tell)
        except (CannotDecompress, UnicodeDecodeError) as error:
            raise _damaged(file, error) from None


def _refuse_unless_text(file: File, head: bytes) -> None:
    if problem := pointer_problem(head):
        raise DataError(f"{file.path}: {problem}")
    whole_characters, _ = codecs.utf_8_decode(head, "surrogateescape")
    if b"\0" not in head and is_valid(whole_characters):
        return
    # Without a NUL it may be text in another encoding, whatever its name.
    by_name = [] if b"\0" in head else [format_by_name(file.name) or ""]
    refuse_other_kind(file, *TEXT_FORMATS, *by_name, head=head)
    if file.name.lower().endswith(_CODECS_WITHOUT_SIGNATURE) and head.startswith(file.read(0, 1)):
        raise DataError(
            f"{file.path}: this kind of compression is not read. "
            "Unpack it, or use gzip, Zstandard, xz, bzip2 or the `lz4` command."
        )
    if head.count(0) > len(head) // 8:
        raise DataError(
            f"{file.path}: this is binary data, or UTF-16 without a byte-order mark. Save it as UTF-8."
        )
