"""Takes a PNG's metadata out, since Pillow refuses a file in which that is large, odd or damaged."""

import re
import struct
import zlib

START = b"\x89PNG\r\n\x1a\n"

_CHUNK_HEADER = struct.Struct(">I4s")
_CHECKSUM_BYTES = 4
# A lower-case first letter marks what a picture can do without, unless damage has put it there.
_IS_METADATA = re.compile(rb"[a-z](?!HDR|LTE|DAT)[A-Za-z]{3}").fullmatch
_COLOUR_TYPE_AT = 25
# For grey, RGB and palette images, the sizes that a chunk of transparent colours can have.
_TRANSPARENCY_SIZES = {b"\0": [2], b"\2": [6], b"\3": range(1, 257)}
_MOST_TEXT_BYTES = 64 << 20
# The texts that may give the orientation.
_XMP, _EXIF_IN_HEX, _EXIF = b"XML:com.adobe.xmp", b"Raw profile type exif", b"exif"


def split(data: bytes | memoryview) -> tuple[bytes, dict[str, str | bytes]]:
    """The file without metadata, and the entries of Pillow's `info` that `getexif` reads."""
    view, at = memoryview(data), len(START)
    kept, kept_from = [], 0
    transparency_sizes = _TRANSPARENCY_SIZES.get(bytes(view[_COLOUR_TYPE_AT : _COLOUR_TYPE_AT + 1]), ())
    wanted: dict[bytes, tuple[bytes, memoryview]] = {}
    while at + _CHUNK_HEADER.size <= len(view):
        size, kind = _CHUNK_HEADER.unpack_from(view, at)
        if kind == b"IEND":
            break
        start = at + _CHUNK_HEADER.size
        end = start + size + _CHECKSUM_BYTES
        if _IS_METADATA(kind) and not (kind == b"tRNS" and size in transparency_sizes):
            kept.append(view[kept_from:at])
            kept_from = end
            body = view[start : start + size]
            if kind == b"eXIf":
                wanted[_EXIF] = kind, body
            elif kind in (b"tEXt", b"zTXt", b"iTXt"):
                key = bytes(body[:80]).partition(b"\0")[0]
                if key in (_XMP, _EXIF_IN_HEX, _EXIF):
                    wanted[key] = kind, body[len(key) + 1 :]
        at = end
    info: dict[str, str | bytes] = {}
    for key, (kind, body) in wanted.items():
        content = _content(kind, bytes(body))
        info[key.decode()] = content if key == _EXIF else content.decode("latin-1")
    return b"".join([*kept, view[kept_from:]]), info


def _content(kind: bytes, body: bytes) -> bytes:
    """What follows a text's key, without its further header, and decompressed. Nothing if it is damaged."""
    is_compressed = kind == b"zTXt" or (kind == b"iTXt" and not body.startswith(b"\0"))
    if kind == b"zTXt":
        body = body[1:]  # the method
    elif kind == b"iTXt":
        body = body[2:].split(b"\0", 2)[-1]  # the flag and method, then the language and the key in it
    try:
        return zlib.decompressobj().decompress(body, _MOST_TEXT_BYTES) if is_compressed else body
    except zlib.error:
        return b""
