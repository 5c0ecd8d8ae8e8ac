"""Whatever a record calls an image, as something whose size is known before its pixels are decoded."""

import abc
import threading
from typing import Any

import numpy as np

from jax_pretrain_data._src.core.errors import BadContent, import_extra, quoted
from jax_pretrain_data._src.transforms.image import deep, jpeg, jpeg2000, png, samples
from jax_pretrain_data._src.transforms.image.alpha import on_white, opacity_of
from jax_pretrain_data._src.transforms.image.exif import exif_orientation
from jax_pretrain_data._src.transforms.image.identify import as_bad_content, identify
from jax_pretrain_data._src.transforms.image.jpeg import Decoded
from jax_pretrain_data._src.transforms.image.resample import padded
from jax_pretrain_data._src.transforms.image.value_range import ValueRange, to_8_bits

# A source may hand one lazy Pillow image to several threads, and loading it is not thread-safe.
_LOADING = [threading.Lock() for _ in range(61)]
_DARK = 64  # of 255. Scanners and cameras store up to 14 bits in 16, which stay below it.


class Picture(abc.ABC):
    height: int  # as stored
    width: int
    # What `values` mean:
    white_is_zero = False
    alpha_bits: int | None = None
    is_premultiplied = False
    # Whether `pixels` found that a deep image uses little of its range. None for other images.
    is_dark: bool | None = None

    @abc.abstractmethod
    def orientation(self) -> int:
        """EXIF's, from 1 (upright) to 8. Call it before `pixels`: it may decode, and correct the size."""

    @abc.abstractmethod
    def pixels(self, shrink: float, rows: int) -> Decoded:
        """At least the first `rows` stored rows, with enough detail to be made `shrink` times smaller."""

    def values(self) -> np.ndarray:
        """All the stored values: `[H, W]`, or `[H, W, C]` with grey or RGB before any alpha."""
        return self.pixels(1, self.height).pixels[..., :3]


def open_picture(value: Any, value_range: ValueRange | None = None) -> Picture:
    """Encoded bytes, a Pillow image or an array."""
    if isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype == np.uint8:
        value = value.tobytes()
    picture: Picture
    if isinstance(value, bytes | bytearray | memoryview):
        data = bytes(value) if isinstance(value, bytearray) else value
        if value_range and (file := deep.open_file(bytes(data))):
            return _Ranged(file, value_range)
        header = jpeg.read_header(data) if data[:3] == jpeg.START else None
        picture = _Jpeg(data, header) if header else _Pillow(identify(data), data)
    else:
        picture = _Pillow(value) if hasattr(value, "getexif") else _Array(value)
    return _Ranged(picture, value_range) if value_range else picture


class _Jpeg(Picture):
    def __init__(self, data: bytes | memoryview, header: jpeg.Header) -> None:
        self._data, self._header = data, header
        self.height, self.width = header.height, header.width

    def orientation(self) -> int:
        return self._header.orientation

    def pixels(self, shrink: float, rows: int) -> Decoded:
        decoded = jpeg.decode(self._data, self._header, shrink, rows)
        if decoded and self._header.channels != 4:  # Only Pillow knows both kinds of CMYK.
            return decoded
        other = _Pillow(identify(self._data))
        if (other.height, other.width) != (self.height, self.width):
            raise BadContent("the JPEG's header gives two sizes, so it is damaged. Write it again.")
        return other.pixels(shrink, rows)


class _Pillow(Picture):
    def __init__(self, image: Any, data: bytes | memoryview | None = None) -> None:
        self._image, self._data, self._lock = image, data, _LOADING[id(image) % len(_LOADING)]
        self.width, self.height = image.size
        with as_bad_content():
            stored = samples.of_image(image)
            self._is_deep = stored.are_deep or (data is not None and deep.is_deep(image, data))
        self.white_is_zero = stored.white_is_zero and stored.bits > 8  # Pillow inverts the others.

    def orientation(self) -> int:
        with self._lock, as_bad_content():
            self._image.load()  # This turns a TIFF upright, and finds EXIF data at the end of a PNG.
            self.width, self.height = self._image.size
            return exif_orientation(self._image.getexif)

    def pixels(self, shrink: float, rows: int) -> Decoded:
        image = self._image
        with as_bad_content():
            if image.format == "JPEG2000" and self._data is not None:
                image = jpeg2000.corrected(image, bytes(self._data), identify)
            pixels = samples.as_8_bits(image)
            opacity = self._opacity(pixels) if image.has_transparency_data else None
        if self._is_deep:
            extent = 255 - pixels.min() if self.white_is_zero else _colours(pixels).max()
            self.is_dark = bool(extent < _DARK)
        pixels = pixels[:rows] if pixels.ndim == 3 else padded(pixels[:rows, :, None])
        return Decoded(pixels if opacity is None else on_white(pixels, opacity[:rows]))

    def _opacity(self, pixels: np.ndarray) -> np.ndarray:
        image = self._image
        if image.format == "PNG" and image.mode in ("L", "RGB") and self._data is not None:
            # Pillow misses the transparent colour unless it has 8 bits.
            return import_extra("imagecodecs", "image").png_decode(png.split(self._data)[0])[..., -1] > 0
        if pixels.ndim == 2:
            return np.asarray(image) != image.info["transparency"]
        return opacity_of(pixels[..., 3], 8)

    def values(self) -> np.ndarray:
        return samples.as_stored(self._image) if self._is_deep else super().values()


class _Array(Picture):
    def __init__(self, value: Any) -> None:
        try:
            array = np.asarray(value)
        except ValueError:  # ragged
            array = np.array(None)
        if array.dtype.kind not in "biuf" or not array.ndim:
            raise BadContent(
                f"'image' is {quoted(value)}, but must be the bytes of an image file, its path, a mapping "
                "with `bytes` or `path`, a Pillow image or an array."
            )
        self._array, self._form = array, f"{array.dtype}{list(array.shape)}"
        if not array.size or array.ndim < 2 or array.shape[2:] not in ((), (1,), (3,), (4,)):
            raise BadContent(
                f"'image' is {self._form}, but an array must have the shape [height, width] or "
                "[height, width, 1, 3 or 4]."
            )
        self.height, self.width = array.shape[:2]

    def orientation(self) -> int:
        return 1

    def pixels(self, shrink: float, rows: int) -> Decoded:
        if self._array.dtype.kind not in "iu" or self._array.min() < 0 or self._array.max() > 255:
            raise BadContent(
                f"'image' is {self._form}, but an array must hold integers from 0 to 255. For other "
                "values, set decode_image's value_range."
            )
        return Decoded(
            padded(_with_alpha_applied(_colours(self._array[:rows]).astype(np.uint8), self._array, self))
        )

    def values(self) -> np.ndarray:
        return self._array


class _Ranged(Picture):
    """Stored values, brought to 8 bits by a `value_range`."""

    def __init__(self, stored: Picture | deep.DeepFile, value_range: ValueRange) -> None:
        self._stored, self._range = stored, value_range
        self.height, self.width = stored.height, stored.width

    def orientation(self) -> int:
        orientation = self._stored.orientation()
        self.height, self.width = self._stored.height, self._stored.width
        return orientation

    def pixels(self, shrink: float, rows: int) -> Decoded:
        with as_bad_content():
            values = self._stored.values()
        if values.shape[:2] != (self.height, self.width):
            raise BadContent("the image's header gives two sizes, so it is damaged. Write it again.")
        levels = to_8_bits(_colours(values), self._range, rows)
        levels = 255 - levels if self._stored.white_is_zero else levels
        return Decoded(padded(_with_alpha_applied(levels, values, self._stored)))


def _with_alpha_applied(
    levels: np.ndarray, values: np.ndarray, stored: Picture | deep.DeepFile
) -> np.ndarray:
    """`levels`, which are made of the first rows of `values`, on white if those have alpha."""
    if values.shape[2:] not in ((2,), (4,)):
        return levels
    opacity = opacity_of(values[..., -1], stored.alpha_bits)[: len(levels)]
    return on_white(levels, opacity, is_premultiplied=stored.is_premultiplied)


def _colours(values: np.ndarray) -> np.ndarray:
    """Grey or RGB, with or without alpha, as `[H, W, 1 or 3]`."""
    return values[..., None] if values.ndim == 2 else values[..., : 3 if values.shape[2] >= 3 else 1]
