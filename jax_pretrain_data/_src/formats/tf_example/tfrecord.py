"""TFRecord files. Each record is framed by its length, with a checksum after each of the two."""

import contextlib
import io
import struct
from collections.abc import Iterator
from typing import BinaryIO

from jax_pretrain_data._src.formats import ext

HEADER = struct.Struct("<QI")
_CHECKSUM_BYTES = 4


def _checksum(data: bytes) -> int:
    """CRC-32C, rotated and offset as the format asks."""
    import google_crc32c

    crc = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def is_header(header: bytes) -> bool:
    return len(header) == HEADER.size and _checksum(header[:8]) == HEADER.unpack(header)[1]


@contextlib.contextmanager
def open_plain(file: ext.File, head: bytes) -> Iterator[BinaryIO]:
    """The file's content, decompressed if need be. `head` has its first bytes."""
    if is_header(head):  # The length of a record can look like a codec's signature.
        with file.open() as stream:
            yield stream
    elif len(head) > 1 and head[0] & 0x8F == 8 and int.from_bytes(head[:2]) % 31 == 0:  # TensorFlow's ZLIB
        import pyarrow

        with file.open() as stored:
            try:
                yield io.BufferedReader(pyarrow.CompressedInputStream(stored, "gzip"))  # It takes zlib too.
            except OSError as error:
                # Arrow reports bad data with the type of a failed read, but without an error number.
                if error.errno or type(error) is not OSError:
                    raise
                raise ext.DataError(
                    f"{file.path}: the file is cut off or damaged ({error}). Copy or prepare it again."
                ) from None
    else:
        with ext.open_decompressed(file) as stream:
            yield stream


def verified(body: bytes) -> bytes | ext.BadContent:
    """The data of a record's body, which ends in its checksum."""
    data, stored = body[:-_CHECKSUM_BYTES], int.from_bytes(body[-_CHECKSUM_BYTES:], "little")
    if _checksum(data) != stored:
        return ext.BadContent(
            "it does not match its checksum, so it is damaged. Copy or prepare the file again."
        )
    return data


def scan(file: ext.File, stream: BinaryIO) -> Iterator[bytes | ext.BadContent]:
    """Each record's data. `stream` may be the file decompressed."""
    return (verified(body) for _, _, body in _bodies(file, stream, read=True))


def ranges(file: ext.File) -> Iterator[tuple[int, int]]:
    """The offset and size of each record's body."""
    with file.open() as stream:
        # In a bucket, a request for each length would be far slower than a stream.
        yield from ((start, size) for start, size, _ in _bodies(file, stream, read="://" in file.path))


def _bodies(file: ext.File, stream: BinaryIO, *, read: bool) -> Iterator[tuple[int, int, bytes]]:
    """The offset and size of each record's body and, if `read`, its bytes."""

    def broken(reason: str) -> ext.DataError:
        # Never masked: without a record's length, nobody can tell where the next one starts.
        return ext.DataError(f"{file.path} record {number}: {reason}. Copy or prepare the file again.")

    end = number = 0
    while header := stream.read(HEADER.size):
        if len(header) < HEADER.size:
            raise broken("the file is cut off")
        if not is_header(header):
            raise broken("its length fails its checksum, so the file is damaged, or not plain TFRecord")
        if (length := HEADER.unpack(header)[0]) > ext.MAX_RECORD_BYTES:
            raise broken(f"the record is larger than the limit of {ext.MAX_RECORD_BYTES >> 20} MiB")
        start, size = end + HEADER.size, length + _CHECKSUM_BYTES
        end, body = start + size, stream.read(size) if read else b""
        is_whole = len(body) == size if read else stream.seek(end) <= file.size
        if not is_whole:
            raise broken("the file is cut off")
        yield start, size, body
        number += 1
