"""Reads a JPEG's header, and decodes no more of the picture than a crop needs."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jax_pretrain_data._src.core.compiling import brief_kernel, kernel
from jax_pretrain_data._src.core.errors import BadContent, import_extra
from jax_pretrain_data._src.core.ranges import copy
from jax_pretrain_data._src.storage import buffers
from jax_pretrain_data._src.transforms.image.boxes import ORIENTATION_TAG
from jax_pretrain_data._src.transforms.image.pictures import Decoded

START = b"\xff\xd8\xff"

_BASELINE, _EXTENDED, _PROGRESSIVE, _SCAN, _RESTARTS, _EXIF = 0xC0, 0xC1, 0xC2, 0xDA, 0xDD, 0xE1
_PADDING = 0xFF
_FIRST_WITHOUT_SIZE = 0xD0  # Markers from this one to the scan's have no place in a header.
_NO_FRAMES = (0xC4, 0xC8, 0xCC)  # Other markers below that start a frame, of which Pillow knows more kinds.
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
    height_at: int  # where the height is stored if decoding can stop early, and else 0
    bits: int


class Request(NamedTuple):
    """What to ask of the decoder."""

    height: int  # of the result
    width: int
    reduction: int  # how many times smaller than stored the result is
    is_rough: int  # whether colour is repeated between its samples, not interpolated
    height_at: int  # as in the header
    stop: int  # the stored row at which to stop early, or 0


def read_header(data: bytes | memoryview) -> Header | None:
    """The header, or None for a rare kind of JPEG or a damaged one, which is left to Pillow."""
    header = Header(*header_fields(bytes(data)))
    if header.bits > 8:
        raise BadContent(f"the JPEG has {header.bits}-bit samples, but only 8 are read. Convert it to PNG.")
    return header if header.bits else None


@brief_kernel
def header_fields(data: bytes) -> tuple[int, int, int, int, int, int]:
    """The fields of a `Header`. Unless this is an ordinary JPEG, `bits` is not 8 and the others are 0."""
    frame, orientation, in_one_run, end = 0, 0, True, 2
    for _ in range(_MAX_SEGMENTS if _number(data, 0, 3) == 0xFFD8FF else 0):
        at = end
        marker, end = _segment(data, at)
        first = _number(data, at + 4, 1)
        if not marker:
            break
        if marker < _FIRST_WITHOUT_SIZE and marker not in _NO_FRAMES and 8 < first <= 16:
            return 0, 0, 0, 0, 0, first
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
                return height, width, max(orientation, 1), channels, height_at, 8
            break
    return 0, 0, 0, 0, 0, 0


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
def request_fields(header: np.ndarray, shrink: float, rows: int) -> tuple[int, int, int, int, int, int]:
    """The fields of the `Request` for `rows` stored rows or more, to be made `shrink` times smaller."""
    height, width, _, _, height_at, _ = header
    # The decoder is told its scale by the size of the result, which for a tiny one would be ambiguous.
    shortest_side = min(width, height, rows + _SPARE_ROWS if height_at else height)
    spare = min(shrink / _OVERSAMPLING, shortest_side / 8)
    reduction = 8 if spare >= 8 else 4 if spare >= 4 else 2 if spare >= 2 else 1  # Other scales are slow.
    kept = min(max(rows + _MARGIN, 8 * reduction), height) if height_at else height
    is_rough = int(shrink >= 2)  # Colour is stored at half the size, so that is detail enough.
    stop = kept if kept < height else 0
    return -(-kept // reduction), -(-width // reduction), reduction, is_rough, height_at, stop


def decode(data: bytes | memoryview, header: Header, shrink: float, rows: int) -> Decoded | None:
    """The picture down to at least stored row `rows`, with enough detail to be made `shrink` times smaller.

    None if the decoder objects to something that does not prove the picture damaged.
    """
    request = Request(*request_fields(np.array(header), float(shrink), rows))
    pixels = buffers.empty((request.height, request.width, 4), np.uint8)
    spare = buffers.empty((len(data),), np.uint8)
    return Decoded(pixels, request.reduction) if decode_into(pixels, bytes(data), request, spare) else None


def decode_into(pixels: np.ndarray, data: Any, request: Sequence[int], spare: np.ndarray) -> bool:
    """`decode`, given the fields of a request, `pixels` of that size, and as many `spare` bytes as `data`."""
    height, width, reduction, is_rough, height_at, stop = request
    if stop:
        _copy_with_height(data, height_at, stop, spare)
        data = spare[: len(data)]
    least = (height, width) if reduction > 1 else (0, 0)
    try:
        return _decode_jpeg()(data, "RGBX", False, is_rough, *least, 1, pixels).shape == pixels.shape
    except ValueError as error:
        complaint = str(error)
    # Bytes to spare before the end marker are noticed only once every row has been written.
    if complaint.endswith("bytes before marker 0xd9"):
        return bool(height_at)
    if any(words in complaint.lower() for words in _LOST_PIXELS):
        raise BadContent(f"the JPEG is cut off or damaged ({complaint}). Write it again.")
    return False


@functools.cache
def _decode_jpeg() -> Any:
    return import_extra("simplejpeg", "image").decode_jpeg


@kernel
def _copy_with_height(data: bytes, height_at: int, height: int, out: np.ndarray) -> None:
    """Told that the picture ends at this height, the decoder merely skims the rest for the end marker."""
    copy(np.frombuffer(data, np.uint8), out[: len(data)])
    out[height_at], out[height_at + 1] = height >> 8, height & 0xFF
