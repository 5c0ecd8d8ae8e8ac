"""Reads TIFF files: through Pillow, or through imagecodecs where a deep file's own values are needed.

This module imports Pillow, so it is imported only when a TIFF is met.
"""

import io
from typing import Any

import numpy as np
from PIL import Image, TiffImagePlugin

from jax_pretrain_data._src.core.errors import BadContent, import_extra, quoted
from jax_pretrain_data._src.image import boxes
from jax_pretrain_data._src.image.pictures import PHOTOMETRY, Samples, StoredValues, tiff_samples

_WIDTH, _HEIGHT, _BANDS, _PLANES, _TILE_WIDTH, _TILE_HEIGHT = 256, 257, 277, 284, 322, 323  # tags
_EXTRA_BANDS, _NO_ALPHA, _PREMULTIPLIED = 338, (0,), (1,)  # a tag, and two of its values
_NUMPY_KINDS = {"unsigned": "u", "signed": "i", "floating-point": "f"}
_WHITE_IS_ZERO, _GREY, _RGB = range(3)  # TIFF's photometries
_LARGEST_TILE = 4096 * 4096  # in pixels, unless the image is larger
_RESOLUTION = (282, 283, 296)
_PHOTOMETRIES = dict(enumerate(["white-is-zero grey", "grey", "RGB", "palette"]))
_PHOTOMETRIES |= {5: "CMYK", 6: "YCbCr", 8: "CIELAB"}


class Tiff(TiffImagePlugin.TiffImageFile):
    """Pillow's TIFF reader, corrected where it misreads a layout or trips over metadata."""

    _is_upright = False

    def _setup(self) -> None:
        """Pillow calls this between reading the tags and choosing how to decode."""
        tags, stored = self.tag_v2, tiff_samples(self.tag_v2)
        for tag in _RESOLUTION:
            tags.pop(tag, None)
        if tags.get(_BANDS, 1) == 1:
            tags[_PLANES] = 1  # It makes no difference to the file, but does to Pillow.
        has_planes = tags.get(_PLANES) == 2
        unreadable = self._unreadable(stored, has_planes)
        # Pillow opens only some deep white-is-zero files, and inverts none. `decoding.py` does that.
        is_inverted_later = stored.white_is_zero and stored.bits > 8
        if is_inverted_later:
            tags[PHOTOMETRY] = 1
        try:
            super()._setup()
        except (SyntaxError, IndexError):
            raise unreadable from None
        if is_inverted_later:
            tags[PHOTOMETRY] = 0
        if has_planes and self.mode == "La":
            raise unreadable
        if has_planes and stored.bits == 16:
            self.tile = [self._deep_plane(tile) if tile.codec_name == "raw" else tile for tile in self.tile]

    def _unreadable(self, stored: Samples, has_planes: bool) -> BadContent:
        count = self.tag_v2.get(_BANDS, 1)
        photometry = _PHOTOMETRIES.get(self.tag_v2.get(PHOTOMETRY, 0), "a rare photometry")
        planes = ", in separate planes" if has_planes else ""
        return BadContent(
            f"the TIFF has {stored} samples, {quoted(count)} a pixel, of {photometry}{planes}. Pillow does "
            "not read that, or the file is damaged. Set decode_image's value_range, which reads deep grey "
            "and RGB of any kind, or convert it."
        )

    def _deep_plane(self, tile: Any) -> Any:
        """Pillow would take an uncompressed plane's samples for single bytes."""
        band, *others = tile.args
        order = "L" if self.tag_v2.prefix == TiffImagePlugin.II else "B"
        return tile._replace(args=(f"{band};16{order}", *others))

    def getexif(self) -> Image.Exif:
        """Only the orientation. Loading would follow every directory here, and fail on a damaged one."""
        exif = Image.Exif()
        if not self._is_upright and (orientation := boxes.exif_orientation(super().getexif)) != 1:
            exif[boxes.ORIENTATION_TAG] = orientation
        return exif

    def load_end(self) -> None:
        super().load_end()  # This turns the picture upright.
        self._is_upright = True


def stored_values(data: bytes) -> StoredValues | None:
    """A deep TIFF's first page, turned upright as Pillow turns any TIFF. None if it is not deep."""
    tags = TiffImagePlugin.ImageFileDirectory_v2(data[: 16 if data[2] == 43 else 8])
    (stream := io.BytesIO(data)).seek(tags.next)
    tags.load(stream)
    stored, photometry, bands = tiff_samples(tags), tags.get(PHOTOMETRY, _GREY), tags.get(_BANDS, 1)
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
    orientation, extra = boxes.exif_orientation(lambda: tags), tags.get(_EXTRA_BANDS)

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
    bits = stored.bits - (stored.kind == "signed")
    return StoredValues(*upright, lambda: 1, decode, stored.white_is_zero, bits, extra == _PREMULTIPLIED)
