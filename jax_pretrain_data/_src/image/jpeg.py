"""Reads a JPEG's header, and decodes no more of the picture than a crop needs."""

import struct
from typing import NamedTuple

import numpy as np

from jax_pretrain_data._src.core.compiling import brief_kernel
from jax_pretrain_data._src.core.errors import BadContent, import_extra
from jax_pretrain_data._src.image.boxes import ORIENTATION_TAG
from jax_pretrain_data._src.image.pictures import Decoded
from jax_pretrain_data._src.storage import buffers

START = b"\xff\xd8\xff"

_BASELINE, _EXTENDED, _PROGRESSIVE, _SCAN, _RESTARTS, _EXIF = 0xC0, 0xC1, 0xC2, 0xDA, 0xDD, 0xE1
_PADDING = 0xFF
_FIRST_WITHOUT_SIZE = 0xD0  # Markers from this one to the scan's have no place in a header.
_NO_FRAMES = (0xC4, 0xC8, 0xCC)  # Other markers below that start a frame, of which Pillow knows more kinds.
# Colour profiles, Photoshop's resources and the like. Segments 0xE0 and 0xEE say what the channels are.
_UNUSED_METADATA = frozenset(range(0xE2, 0xF0)) - {0xEE}
_SAMPLINGS = (0x11, 0x21, 0x12, 0x22, 0x41)  # how many samples of a channel lie across and down a block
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
    height_at: int  # where the height is stored if decoding can stop early, and else 0
    bits: int
    is_ordinary: int  # whether it is grey or colour, sampled in one of the ways that simplejpeg takes


def read_header(data: bytes | memoryview) -> Header | None:
    """The header, or None for a rare kind of JPEG or a damaged one, which is left to Pillow."""
    header = Header(*header_fields(bytes(data)))
    if header.bits > 8:
        raise BadContent(f"the JPEG has {header.bits}-bit samples, but only 8 are read. Convert it to PNG.")
    return header if header.bits else None


@brief_kernel
def header_fields(data: bytes) -> tuple[int, int, int, int, int, int, int]:
    """The fields of a `Header`. Where `read_header` gives none, `bits` is not 8 and the others are 0."""
    frame, orientation, in_one_run, end = 0, 0, True, 2
    for _ in range(_MAX_SEGMENTS if _number(data, 0, 3) == 0xFFD8FF else 0):
        at = end
        marker, end = _segment(data, at)
        first = _number(data, at + 4, 1)
        if not marker:
            break
        if marker < _FIRST_WITHOUT_SIZE and marker not in _NO_FRAMES and 8 < first <= 16:
            return 0, 0, 0, 0, 0, first, 0
        if marker in (_BASELINE, _EXTENDED, _PROGRESSIVE):
            frame, in_one_run = at + 4, in_one_run and marker != _PROGRESSIVE
        elif marker == _RESTARTS:
            in_one_run = False
        elif marker == _EXIF and not orientation and _number(data, at + 4, 6) == 0x457869660000:  # Exif\0\0
            orientation = _orientation(data, at + 10, min(end, len(data)))
        elif marker == _SCAN:
            height, width = _number(data, frame + 1, 2), _number(data, frame + 3, 2)
            channels = _number(data, frame + 5, 1)
            if (
                frame
                and _number(data, frame, 1) == 8
                and min(height, width) > 0
                and min(channels, first) >= 0
            ):
                height_at = frame + 1 if in_one_run and first == channels else 0
                luma, blue, red = [_number(data, frame + 7 + 3 * channel, 1) for channel in range(3)]
                is_colour = channels == 3 and luma in _SAMPLINGS and blue == red == _SAMPLINGS[0]
                is_ordinary = is_colour or (channels == 1 and luma == _SAMPLINGS[0])
                return height, width, max(orientation, 1), channels, height_at, 8, int(is_ordinary)
            break
    return 0, 0, 0, 0, 0, 0, 0


def without_metadata(data: bytes | memoryview) -> bytes:
    """The file without the segments that decide neither pixels nor orientation, which can stop Pillow."""
    data, kept, kept_from, marker, end = bytes(data), [], 0, _PADDING, 2
    while marker not in (0, _SCAN):
        start, (marker, end) = end, _segment(data, end)
        if marker in _UNUSED_METADATA:
            kept.append(data[kept_from:start])
            kept_from = end
    return b"".join([*kept, data[kept_from:]])


@brief_kernel
def _number(data: bytes, at: int, size: int, is_little_endian: bool = False) -> int:
    """The unsigned integer in `size` bytes, or -1 if the data ends before them."""
    if at + size > len(data):
        return -1
    number = 0
    for i in range(size):
        number = 256 * number + data[at + size - 1 - i if is_little_endian else at + i]
    return number


@brief_kernel
def _segment(data: bytes, at: int) -> tuple[int, int]:
    """The marker and the end of the header's segment that starts at `at`. The marker is 0 at any damage."""
    lead, marker, size = _number(data, at, 1), _number(data, at + 1, 1), _number(data, at + 2, 2)
    if lead != 0xFF or marker < _BASELINE or _FIRST_WITHOUT_SIZE <= marker < _SCAN or size < 2:
        return 0, at
    return marker, at + (1 if marker == _PADDING else 2 + size)


@brief_kernel
def _orientation(data: bytes, start: int, end: int) -> int:
    """The orientation, 1 to 8, in the EXIF data between two places. As in viewers, damage means upright."""
    if start + 8 > end:
        return 1
    is_little_endian = _number(data, start, 2) == 0x4949  # II
    directory = start + _number(data, start + 4, 4, is_little_endian)
    count = _number(data, directory, 2, is_little_endian)
    for at in range(directory + 2, min(directory + 2 + 12 * count, end), 12):
        if _number(data, at, 2, is_little_endian) == ORIENTATION_TAG:
            size = 2 if _number(data, at + 2, 2, is_little_endian) == 3 else 4
            value = _number(data, at + 8, size, is_little_endian)
            return value if at + 8 + size <= end and 1 <= value <= 8 else 1
    return 1


@brief_kernel
def detail(height: int, width: int, height_at: int, shrink: float, rows: int) -> tuple[int, int, bool]:
    """How much to decode of a picture whose first `rows` rows are to be made `shrink` times smaller.

    That is how many stored rows, how many times smaller, and whether colour is repeated, not interpolated.
    """
    # The decoder is told its scale by the size of the result, which for a tiny one would be ambiguous.
    shortest_side = min(width, height, rows + _SPARE_ROWS if height_at else height)
    spare = min(shrink / _OVERSAMPLING, shortest_side / 8)
    reduction = 8 if spare >= 8 else 4 if spare >= 4 else 2 if spare >= 2 else 1  # Other scales are slow.
    needed = min(max(rows + _MARGIN, 8 * reduction), height) if height_at else height
    return needed, reduction, shrink >= 2  # Colour is stored at half the size, so that is detail enough.


def decode(data: bytes | memoryview, header: Header, shrink: float, rows: int) -> Decoded | None:
    """The picture down to at least stored row `rows`, with enough detail to be made `shrink` times smaller.

    None if the decoder objects to something that does not prove the picture damaged.
    """
    height, reduction, is_rough = detail(header.height, header.width, header.height_at, float(shrink), rows)
    if height < header.height:
        # Told that the picture ends here, the decoder merely skims the rest for the end marker.
        data = memoryview(bytearray(data))
        struct.pack_into(">H", data, header.height_at, height)
    pixels = buffers.empty((-(-height // reduction), -(-header.width // reduction), 4), np.uint8)
    options = {"min_height": pixels.shape[0], "min_width": pixels.shape[1]} if reduction > 1 else {}
    options["fastupsample"] = is_rough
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
