"""Opens whatever a record calls an image as a `Picture`.

Ordinary JPEGs go to `jpeg.py`, which is the fast path. Pillow reads the other files. The rest of this module
corrects Pillow where it refuses a good file or gives wrong pixels, one format after another.
"""

import functools
import io
import math
import re
import struct
import threading
import zlib
from typing import Any

import numpy as np

from jax_pretrain_data._src.core.errors import BadContent, import_extra, quoted
from jax_pretrain_data._src.image import jpeg
from jax_pretrain_data._src.image.boxes import exif_orientation, transposes
from jax_pretrain_data._src.image.pictures import (
    Decoded,
    Picture,
    Samples,
    ScaledPicture,
    StoredValues,
    ValueRange,
    as_bad_content,
    colours_of,
    on_white,
    opacity_of,
    tiff_samples,
)
from jax_pretrain_data._src.image.resample import padded
from jax_pretrain_data._src.storage.file_kinds import pointer_problem

# A source may hand one lazy Pillow image to several threads, and loading it is not thread-safe.
_LOADING = [threading.Lock() for _ in range(61)]
_DARK = 64  # of 255. Scanners and cameras store up to 14 bits in 16, which stay below it.

# Pillow knows more formats, but for some of them it would start another program on the data.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "JPEG2000", "AVIF")
_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0")
_BIG_ENDIAN_BIGTIFF = b"MM\0+"
# The entry that declares an AVIF's EXIF data. The orientation is stored apart from that.
_AVIF_EXIF_ENTRY = re.compile(rb"(infe\x02\0\0..{2}\0\0)Exif", re.DOTALL)


_PNG_START = b"\x89PNG\r\n\x1a\n"

_CHUNK_HEADER = struct.Struct(">I4s")
_CHECKSUM_BYTES = 4
# A lower-case first letter marks what a picture can do without, unless damage has put it there.
_IS_METADATA = re.compile(rb"[a-z](?!HDR|LTE|DAT)[A-Za-z]{3}").fullmatch
_PNG_DEPTH_AT, _COLOUR_TYPE_AT = 24, 25
# For grey, RGB and palette images, the sizes that a chunk of transparent colours can have.
_TRANSPARENCY_SIZES = {b"\0": [2], b"\2": [6], b"\3": range(1, 257)}
_MOST_TEXT_BYTES = 64 << 20
# The texts that may give the orientation.
_XMP, _EXIF_IN_HEX, _EXIF = b"XML:com.adobe.xmp", b"Raw profile type exif", b"exif"

_CODESTREAM = b"\xff\x4f\xff\x51"  # of JPEG 2000
_COMPONENT_COUNT_AT = 40  # from its start. Three bytes for each component follow: first its sign and depth.
_SIGNED = 0x80


def open_picture(value: Any, value_range: ValueRange | None = None) -> Picture:
    """The picture in a file's bytes, a Pillow image or an array."""
    if isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype == np.uint8:
        value = value.tobytes()
    picture: Picture
    if isinstance(value, bytes | bytearray | memoryview):
        data = bytes(value) if isinstance(value, bytearray) else value
        if value_range:
            with as_bad_content():
                if deep := _open_deep(bytes(data)):
                    return ScaledPicture(deep, value_range)
        header = jpeg.read_header(data) if data[:3] == jpeg.START else None
        picture = _Jpeg(data, header) if header else _Pillow(_open_with_pillow(data), data)
    elif hasattr(value, "getexif"):
        picture = _Pillow(value)
    else:
        return ScaledPicture(_open_array(value), value_range)
    return ScaledPicture(picture, value_range) if value_range else picture


def upright_size(value: Any) -> tuple[int, int]:
    """The height and width that an image has when upright. Of a file's bytes, no pixel is decoded."""
    try:
        picture = open_picture(value)
    except BadContent:
        picture = open_picture(value, "auto")  # Some deep files open only with a range.
    orientation = picture.stated_orientation() if isinstance(picture, _Pillow) else picture.orientation()
    if not picture.height or not picture.width:
        raise BadContent("the image has no pixels. Write it again.")
    return (picture.width, picture.height) if transposes(orientation) else (picture.height, picture.width)


def _open_array(value: Any) -> StoredValues:
    try:
        array = np.asarray(value)
    except ValueError:  # ragged
        array = np.array(None)
    if array.dtype.kind not in "biuf" or not array.ndim:
        raise BadContent(
            f"'image' is {quoted(value)}, but must be the bytes of an image file, its path, a mapping "
            "with `bytes` or `path`, a Pillow image or an array."
        )
    if not array.size or array.ndim < 2 or array.shape[2:] not in ((), (1,), (3,), (4,)):
        raise BadContent(
            f"'image' is {array.dtype}{list(array.shape)}, but an array must have the shape [height, width] "
            "or [height, width, 1, 3 or 4]."
        )
    return StoredValues(array.shape[0], array.shape[1], lambda: 1, lambda: array)


class _Jpeg(Picture):
    """An ordinary JPEG, of which libjpeg-turbo decodes only what a crop needs."""

    def __init__(self, data: bytes | memoryview, header: jpeg.Header) -> None:
        self._data, self._header = data, header
        self.height, self.width = header.height, header.width

    def orientation(self) -> int:
        return self._header.orientation

    def pixels(self, shrink: float, rows: int) -> Decoded:
        decoded = jpeg.decode(self._data, self._header, shrink, rows)
        if decoded and self._header.channels != 4:  # Only Pillow knows both kinds of CMYK.
            return decoded
        other = _Pillow(_open_with_pillow(self._data))
        if (other.height, other.width) != (self.height, self.width):
            raise BadContent("the JPEG's header gives two sizes, so it is damaged. Write it again.")
        return other.pixels(shrink, rows)


class _Pillow(Picture):
    """A Pillow image, with the `data` that it was opened from if that is known."""

    def __init__(self, image: Any, data: bytes | memoryview | None = None) -> None:
        self._image, self._data, self._lock = image, data, _LOADING[id(image) % len(_LOADING)]
        self.width, self.height = image.size
        with as_bad_content():
            stored = _samples_of(image)
            self._is_deep = stored.are_deep or (data is not None and _is_deep(image, data))
        self.white_is_zero = stored.white_is_zero and stored.bits > 8  # Pillow inverts the others.

    def orientation(self) -> int:
        with self._lock, as_bad_content():
            self._image.load()  # This turns a TIFF upright, and finds EXIF data at the end of a PNG.
            self.width, self.height = self._image.size
            return exif_orientation(self._image.getexif)

    def stated_orientation(self) -> int:
        """`orientation`, without decoding if the file's bytes are known. Its metadata is then in `info`."""
        if self._data is None:
            return self.orientation()
        if self._image.format == "TIFF":  # Pillow gives its upright size from the start.
            return 1
        return exif_orientation(functools.partial(_pillow()[0].Image.getexif, self._image))

    def pixels(self, shrink: float, rows: int) -> Decoded:
        image = self._image
        with as_bad_content():
            if image.format == "JPEG2000" and self._data is not None:
                image = _corrected_jpeg2000(image, bytes(self._data))
            pixels = _as_8_bits(image)
            opacity = self._opacity(pixels) if image.has_transparency_data else None
        if self._is_deep:
            extent = 255 - pixels.min() if self.white_is_zero else colours_of(pixels).max()
            self.is_dark = bool(extent < _DARK)
        pixels = pixels[:rows] if pixels.ndim == 3 else padded(pixels[:rows, :, None])
        return Decoded(pixels if opacity is None else on_white(pixels, opacity[:rows]))

    def _opacity(self, pixels: np.ndarray) -> np.ndarray:
        image = self._image
        if image.format == "PNG" and image.mode in ("L", "RGB") and self._data is not None:
            # Pillow misses the transparent colour unless it has 8 bits.
            return _png_values(self._data)[..., -1] > 0
        if pixels.ndim == 2:
            return np.asarray(image) != image.info["transparency"]
        return opacity_of(pixels[..., 3], 8)

    def values(self) -> np.ndarray:
        return _as_stored(self._image) if self._is_deep else super().values()


def _samples_of(image: Any) -> Samples:
    if hasattr(image, "tag_v2"):
        return tiff_samples(image.tag_v2)
    # Pillow scales a PGM with any maximum above 255 to 16 bits, and keeps those in 32.
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format == "PPM"):
        return Samples(16)
    return {"I": Samples(32, "signed"), "F": Samples(32, "floating-point")}.get(image.mode, Samples(8))


def _as_8_bits(image: Any) -> np.ndarray:
    """uint8 grey `[H, W]`, or `[H, W, 4]` with red, green and blue first."""
    stored = _samples_of(image)
    if stored.kind != "unsigned" or stored.bits > 16:
        raise BadContent(
            f"the image has {stored} samples, whose range is unknown. Set decode_image's value_range."
        )
    if image.mode.startswith("I"):  # Pillow would clip these at 255, and so turn them white.
        grey = (np.asarray(image) >> (stored.bits - 8)).astype(np.uint8)
        return 255 - grey if stored.white_is_zero else grey
    if image.mode == "La":  # multiplied by its alpha
        image = image.convert("LA")
    return np.array(image.convert("RGBA"))


def _as_stored(image: Any) -> np.ndarray:
    """The values of a deep Pillow image, unless Pillow has changed them."""
    if hasattr(image, "tag_v2"):
        is_changed = not image.mode.startswith("I;16") and (image.mode != "F" or image.tag_v2.prefix != b"II")
    else:
        is_changed = image.format in ("JPEG2000", "PPM") and image.mode != "F"
    if is_changed:
        raise BadContent(
            f"Pillow does not keep the values of every {_samples_of(image)} {image.format} file, and "
            "value_range needs them. Give the file's bytes or path, not a Pillow image."
        )
    return np.asarray(image)


def _tiff() -> Any:
    _pillow()  # If Pillow is missing, this says how to install it.
    from jax_pretrain_data._src.image import tiff

    return tiff


@functools.cache
def _pillow() -> tuple[Any, list[str]]:
    module = import_extra("PIL.Image", "image")
    module.init()
    return module, [name for name in _FORMATS if name in module.OPEN]


def _open_with_pillow(data: bytes | memoryview) -> Any:
    """A Pillow image that is not yet decoded. Metadata, however large or damaged, does not stop it."""
    module, formats = _pillow()
    head = bytes(data[:16])
    info: dict[str, str | bytes] = {}
    with as_bad_content():
        if head.startswith(_TIFF_STARTS):
            return _tiff().Tiff(io.BytesIO(data))
        if head.startswith(_BIG_ENDIAN_BIGTIFF):
            raise BadContent("the image is a big-endian BigTIFF, which Pillow does not read. Convert it.")
        if head.startswith(_PNG_START):
            data, info = _split_png(data)
        elif head.startswith(jpeg.START):
            data = jpeg.without_metadata(data)
        elif head.startswith(b"ftypavi", 4):
            data = _AVIF_EXIF_ENTRY.sub(rb"\1skip", data, count=1)
        try:
            image = module.open(io.BytesIO(data), formats=formats)
        except module.UnidentifiedImageError:
            raise BadContent(
                pointer_problem(bytes(data[:1024]))
                or f"the image starts with {quoted(head)} and is damaged, or of no known format."
            ) from None
    image.info.update(info)
    return image


def _open_deep(data: bytes) -> StoredValues | None:
    """A deep file, of which only the header is read so far. None if Pillow's pixels are the file's values."""
    if data.startswith(_TIFF_STARTS):
        return _tiff().stored_values(data)
    if data.startswith(jpeg.START) or not _is_deep(image := _open_with_pillow(data), data):
        return None
    if image.format == "PPM":
        decode = functools.partial(_netpbm_values, image, data)
    elif image.mode in ("CMYK", "P", "PA"):
        raise BadContent(f"the image is deep {image.mode}, but value_range needs grey or RGB. Convert it.")
    elif image.format == "PNG":
        decode = functools.partial(_png_values, data)
    else:
        decode = functools.partial(import_extra("imagecodecs", "image").jpeg2k_decode, data, planar=False)
    getexif = functools.partial(_pillow()[0].Image.getexif, image)  # A PNG's own would decode the pixels.
    bits = _jpeg2000_depths(data)[-1] if image.format == "JPEG2000" else 16  # Any alpha comes last.
    return StoredValues(image.height, image.width, lambda: exif_orientation(getexif), decode, alpha_bits=bits)


def _is_deep(image: Any, data: bytes | memoryview) -> bool:
    """Whether a file is deep, in the formats whose Pillow image hides that. `image` must not be loaded."""
    if image.format == "PNG":
        return data[_PNG_DEPTH_AT] == 16
    if image.format == "JPEG2000":
        return any(data[place] >= 8 for place in _jpeg2000_components(bytes(data)))  # signed, or over 8 bits
    return image.format == "PPM" and _netpbm_maximum(image) > 255


def _netpbm_maximum(image: Any) -> int:
    codec, _, _, arguments = image.tile[0]
    if codec == "raw" or image.mode == "1":
        return 65535 if image.mode == "I" else 255
    return arguments[-1]


def _netpbm_values(image: Any, data: bytes) -> np.ndarray:
    codec, _, offset, _ = image.tile[0]
    count = math.prod(shape := (image.height, image.width, len(image.getbands())))
    if codec == "ppm_plain":
        return np.array(data[offset:].split(maxsplit=count)[:count]).astype(np.uint16).reshape(shape)
    return np.frombuffer(data, ">u2", count, offset).reshape(shape)


def _split_png(data: bytes | memoryview) -> tuple[bytes, dict[str, str | bytes]]:
    """A PNG without its metadata, and the entries of Pillow's `info` that `getexif` reads.

    Pillow refuses a file whose metadata is large, odd or damaged.
    """
    view, at = memoryview(data), len(_PNG_START)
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
        content = _png_text(kind, bytes(body))
        info[key.decode()] = content if key == _EXIF else content.decode("latin-1")
    return b"".join([*kept, view[kept_from:]]), info


def _png_text(kind: bytes, body: bytes) -> bytes:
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


def _png_values(data: bytes | memoryview) -> np.ndarray:
    return import_extra("imagecodecs", "image").png_decode(_split_png(data)[0])


def _jpeg2000_components(data: bytes) -> list[int]:
    """Where each component's sign and depth are stored."""
    start = 0 if data.startswith(_CODESTREAM) else data.find(b"jp2c" + _CODESTREAM) + 4
    if not data.startswith(_CODESTREAM, start):  # The box has a 64-bit length.
        start = data.index(_CODESTREAM)
    (count,) = struct.unpack_from(">H", data, start + _COMPONENT_COUNT_AT)
    return [start + _COMPONENT_COUNT_AT + 2 + 3 * component for component in range(count)]


def _jpeg2000_depths(data: bytes) -> list[int]:
    return [(data[place] & ~_SIGNED) + 1 for place in _jpeg2000_components(data)]


def _corrected_jpeg2000(image: Any, data: bytes) -> Any:
    """`image`, which was decoded from `data`, with its brightest samples at 255."""
    count = len(places := _jpeg2000_components(data))
    depths = _jpeg2000_depths(data)
    if set(depths) == {8} or image.mode.startswith(("I", "P")) or count != len(image.getbands()):
        return image

    pixels = np.array(image).reshape(image.height, image.width, count)
    deep = np.array(depths) > 8
    if (may_have_wrapped := (pixels == 0) & deep).any():
        # Pillow rounds the brightest samples up to 256, and stores that as 0. Told that they have 8 bits,
        # the decoder clips them instead, which shows which zeros are really white.
        shallow = bytearray(data)
        for place, depth in zip(places, depths, strict=True):
            shallow[place] -= max(0, depth - 8)
        clipped = np.asarray(_open_with_pillow(bytes(shallow))).reshape(pixels.shape)
        pixels[may_have_wrapped & (clipped > 127)] = 255
    for component, depth in enumerate(depths):
        if depth < 8:  # Pillow only shifts these, so that white is grey.
            stored = pixels[..., component].astype(np.uint16) >> (8 - depth)
            pixels[..., component] = stored * 255 // (2**depth - 1)
    image.frombytes(pixels.tobytes())
    return image
