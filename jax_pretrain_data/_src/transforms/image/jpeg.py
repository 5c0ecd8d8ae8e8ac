"""Reads a JPEG's header, and decodes no more of the picture than a crop needs."""

import contextlib
import itertools
import struct
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jax_pretrain_data._src.core.errors import BadContent, import_extra
from jax_pretrain_data._src.storage import buffers
from jax_pretrain_data._src.transforms.image.boxes import ORIENTATION_TAG
from jax_pretrain_data._src.transforms.image.pictures import Decoded

START = b"\xff\xd8\xff"

_BASELINE, _EXTENDED, _PROGRESSIVE, _SCAN, _RESTARTS, _EXIF = 0xC0, 0xC1, 0xC2, 0xDA, 0xDD, 0xE1
_PADDING = 0xFF
_WITHOUT_SIZE = range(0xD0, 0xDA)  # markers that have no place in a header
_FRAMES = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}  # of all kinds, those that we leave to Pillow too
# Colour profiles, Photoshop's resources and the like. Segments 0xE0 and 0xEE say what the channels are.
_UNUSED_METADATA = frozenset(range(0xE2, 0xF0)) - {0xEE}
_MAX_SEGMENTS = 1024
_MARGIN = 2  # rows under a crop, since colour is interpolated between pairs of rows
_SPARE_ROWS = 16  # that count under a crop in choosing the scale, and so decide the pixels
_OVERSAMPLING = 1.4  # A reduced scale is aliased. Shrinking it this much more filters that out.
# libjpeg's words for pixels that it had to make up. Its other warnings are about harmless oddities.
_LOST_PIXELS = ("premature end", "bad huffman code", "bad arithmetic code", "instead of rst")


class Header(NamedTuple):
    height: int
    width: int
    orientation: int
    channels: int
    height_at: int | None  # where the height is stored, if decoding can stop early


def read_header(data: bytes | memoryview) -> Header | None:
    """The header, or None for a rare kind of JPEG or a damaged one, which is left to Pillow."""
    frame, orientation, in_one_run = None, None, True
    with contextlib.suppress(struct.error, IndexError):
        for marker, at, end in itertools.islice(_segments(data), _MAX_SEGMENTS):
            if marker in _FRAMES and data[at + 4] in range(9, 17):
                raise BadContent(
                    f"the JPEG has {data[at + 4]}-bit samples, but only 8 are read. Convert it to PNG."
                )
            if marker in (_BASELINE, _EXTENDED, _PROGRESSIVE):
                frame, in_one_run = at + 4, in_one_run and marker != _PROGRESSIVE
            elif marker == _RESTARTS:
                in_one_run = False
            elif marker == _EXIF and orientation is None and data[at + 4 : at + 10] == b"Exif\0\0":
                orientation = _orientation(data[at + 10 : end])
            elif marker == _SCAN and frame is not None:
                bits, height, width, channels = struct.unpack_from(">BHHB", data, frame)
                height_at = frame + 1 if in_one_run and data[at + 4] == channels else None
                header = Header(height, width, orientation or 1, channels, height_at)
                return header if bits == 8 and height and width else None
    return None


def without_metadata(data: bytes | memoryview) -> bytes:
    """The file without the segments that decide neither pixels nor orientation, which can stop Pillow."""
    view, kept, kept_from = memoryview(data), [], 0
    for marker, start, end in _segments(view):
        if marker in _UNUSED_METADATA:
            kept.append(view[kept_from:start])
            kept_from = end
    return b"".join([*kept, view[kept_from:]])


def _segments(data: bytes | memoryview) -> Iterator[tuple[int, int, int]]:
    """The marker, start and end of each segment of the header, up to the scan or any damage."""
    at, marker = 2, 0
    while marker != _SCAN and at + 4 <= len(data):
        lead, marker, size = struct.unpack_from(">BBH", data, at)
        if lead != 0xFF or marker < _BASELINE or marker in _WITHOUT_SIZE or size < 2:
            return
        start, at = at, at + (1 if marker == _PADDING else 2 + size)
        yield marker, start, at


def _orientation(tiff: bytes | memoryview) -> int:
    """The orientation in EXIF data, from 1 to 8. As in image viewers, damaged data means upright."""
    order = "<" if tiff[:2] == b"II" else ">"
    with contextlib.suppress(struct.error):
        (directory,) = struct.unpack_from(f"{order}I", tiff, 4)
        (count,) = struct.unpack_from(f"{order}H", tiff, directory)
        for at in range(directory + 2, directory + 2 + 12 * count, 12):
            tag, kind = struct.unpack_from(f"{order}HH", tiff, at)
            if tag == ORIENTATION_TAG:
                (value,) = struct.unpack_from(order + ("H" if kind == 3 else "I"), tiff, at + 8)
                return value if 1 <= value <= 8 else 1
    return 1


def decode(data: bytes | memoryview, header: Header, shrink: float, rows: int) -> Decoded | None:
    """The picture down to at least stored row `rows`, with enough detail to be made `shrink` times smaller.

    None if the decoder objects to something that does not prove the picture damaged.
    """
    height, width = header.height, header.width
    # The decoder is told its scale by the size of the result, which for a tiny one would be ambiguous.
    shortest_side = min(width, height, rows + _SPARE_ROWS if header.height_at else height)
    spare = min(shrink / _OVERSAMPLING, shortest_side / 8)
    reduction = 8 if spare >= 8 else 4 if spare >= 4 else 2 if spare >= 2 else 1  # Other scales are slow.
    if header.height_at and (needed := max(rows + _MARGIN, 8 * reduction)) < height:
        # Told that the picture ends here, the decoder merely skims the rest for the end marker.
        height, shortened = needed, bytearray(data)
        struct.pack_into(">H", shortened, header.height_at, height)
        data = memoryview(shortened)
    pixels = buffers.empty((-(-height // reduction), -(-width // reduction), 4), np.uint8)
    options = {"min_height": pixels.shape[0], "min_width": pixels.shape[1]} if reduction > 1 else {}
    options["fastupsample"] = shrink >= 2  # Colour is stored at half the size, so that is detail enough.
    try:
        shape = import_extra("simplejpeg", "image").decode_jpeg(data, "RGBX", buffer=pixels, **options).shape
    except ValueError as error:
        complaint = str(error)
        if any(words in complaint.lower() for words in _LOST_PIXELS):
            raise BadContent(f"the JPEG is cut off or damaged ({complaint}). Write it again.") from None
        # Bytes to spare before the end marker are noticed only once every row has been written.
        is_complete = header.height_at and complaint.endswith("bytes before marker 0xd9")
        shape = pixels.shape if is_complete else None
    return Decoded(pixels, reduction) if shape == pixels.shape else None
