"""The stored values of files with more than unsigned 8-bit samples, which Pillow would cut or rescale."""

import functools
import io
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jax_pretrain_data._src.core.errors import BadContent, import_extra, quoted
from jax_pretrain_data._src.transforms.image import boxes, jpeg, jpeg2000, png, samples
from jax_pretrain_data._src.transforms.image.exif import exif_orientation
from jax_pretrain_data._src.transforms.image.identify import as_bad_content, identify, is_tiff

_PNG_DEPTH_AT = 24
_WIDTH, _HEIGHT, _BANDS, _PLANES, _TILE_WIDTH, _TILE_HEIGHT = 256, 257, 277, 284, 322, 323  # TIFF's tags
_EXTRA_BANDS, _NO_ALPHA, _PREMULTIPLIED = 338, (0,), (1,)  # a tag, and two of its values
_NUMPY_KINDS = {"unsigned": "u", "signed": "i", "floating-point": "f"}
_WHITE_IS_ZERO, _GREY, _RGB = range(3)  # TIFF's photometries
_LARGEST_TILE = 4096 * 4096  # in pixels, unless the image is larger


class DeepFile(NamedTuple):
    """These mean what they do in a `Picture`."""

    height: int
    width: int
    orientation: Callable[[], int]
    values: Callable[[], np.ndarray]
    white_is_zero: bool = False
    alpha_bits: int | None = None
    is_premultiplied: bool = False


def open_file(data: bytes) -> DeepFile | None:
    """It reads only the header. None if Pillow's pixels are the file's values."""
    if data.startswith(jpeg.START):
        return None
    with as_bad_content():
        if is_tiff(data):
            return _of_tiff(data)
        return _of_other(image, data) if is_deep(image := identify(data), data) else None


def is_deep(image: Any, data: bytes | memoryview) -> bool:
    """For the formats whose Pillow image, which must not be loaded yet, does not show it."""
    if image.format == "PNG":
        return data[_PNG_DEPTH_AT] == 16
    if image.format == "JPEG2000":
        return jpeg2000.is_deep(bytes(data))
    return image.format == "PPM" and _netpbm_maximum(image) > 255


def _of_other(image: Any, data: bytes) -> DeepFile:
    if image.format == "PPM":
        decode = functools.partial(_netpbm_values, image, data)
    elif image.mode in ("CMYK", "P", "PA"):
        raise BadContent(f"the image is deep {image.mode}, but value_range needs grey or RGB. Convert it.")
    elif image.format == "PNG":
        decode = functools.partial(import_extra("imagecodecs", "image").png_decode, png.split(data)[0])
    else:
        decode = functools.partial(import_extra("imagecodecs", "image").jpeg2k_decode, data, planar=False)
    getexif = import_extra("PIL.Image", "image").Image.getexif  # A PNG's own would decode the pixels.
    orientation = functools.partial(exif_orientation, lambda: getexif(image))
    bits = jpeg2000.last_depth(data) if image.format == "JPEG2000" else 16
    return DeepFile(image.height, image.width, orientation, decode, alpha_bits=bits)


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


def _of_tiff(data: bytes) -> DeepFile | None:
    """Its first page, turned upright as Pillow turns any TIFF."""
    tags = import_extra("PIL.TiffImagePlugin", "image").ImageFileDirectory_v2(
        data[: 16 if data[2] == 43 else 8]
    )
    (stream := io.BytesIO(data)).seek(tags.next)
    tags.load(stream)
    stored, photometry, bands = (
        samples.of_tiff(tags),
        tags.get(samples.PHOTOMETRY, _GREY),
        tags.get(_BANDS, 1),
    )
    if not stored.are_deep:
        return None
    colours = 3 if photometry == _RGB else 1
    if photometry not in (_WHITE_IS_ZERO, _GREY, _RGB) or stored.kind not in _NUMPY_KINDS:
        raise BadContent("the TIFF is deep, but neither grey nor RGB in real numbers. Convert it.")
    if bands not in (colours, colours + 1):
        raise BadContent(
            f"the TIFF has {quoted(bands)} bands, but must be grey or RGB, with or without alpha. "
            "Save the bands to train on."
        )
    height, width, has_planes = int(tags[_HEIGHT]), int(tags[_WIDTH]), tags.get(_PLANES) == 2
    orientation, extra = exif_orientation(lambda: tags), tags.get(_EXTRA_BANDS)

    def decode() -> np.ndarray:
        tile_height, tile_width = tags.get(_TILE_HEIGHT) or height, tags.get(_TILE_WIDTH) or width
        if tile_height * tile_width > max(_LARGEST_TILE, 2 * height * width):
            raise BadContent("the TIFF's tiles are far larger than its picture. Write it again.")
        size = next(size for size in (1, 2, 4, 8) if stored.bits <= 8 * size)
        shape = (bands, height, width) if has_planes else (height, width, bands)
        # Given the array, the decoder refuses a file whose header it reads differently.
        values = np.zeros(shape, f"{_NUMPY_KINDS[stored.kind]}{size}")
        import_extra("imagecodecs", "image").tiff_decode(data, 0, out=values)
        values = np.moveaxis(values, 0, 2) if has_planes else values
        values = values[..., :colours] if extra == _NO_ALPHA else values
        values = np.flip(values, tuple(axis for axis in (0, 1) if boxes.reverses(orientation, axis)))
        return values.swapaxes(0, 1) if boxes.transposes(orientation) else values

    upright = (width, height) if boxes.transposes(orientation) else (height, width)
    alpha_bits = stored.bits - (stored.kind == "signed")
    return DeepFile(*upright, lambda: 1, decode, stored.white_is_zero, alpha_bits, extra == _PREMULTIPLIED)
