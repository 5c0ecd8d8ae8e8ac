"""Pillow's TIFF reader, corrected where it misreads a layout or trips over metadata."""

from typing import Any

from PIL import Image, TiffImagePlugin

from jax_pretrain_data._src.core.errors import BadContent, quoted
from jax_pretrain_data._src.transforms.image import samples
from jax_pretrain_data._src.transforms.image.exif import ORIENTATION_TAG, exif_orientation

_SAMPLES_PER_PIXEL, _PLANES = 277, 284  # tags
_RESOLUTION = (282, 283, 296)
_PHOTOMETRIES = {
    0: "white-is-zero grey",
    1: "grey",
    2: "RGB",
    3: "palette",
    5: "CMYK",
    6: "YCbCr",
    8: "CIELAB",
}


class Tiff(TiffImagePlugin.TiffImageFile):
    _is_upright = False

    def _setup(self) -> None:
        """Pillow calls this between reading the tags and choosing how to decode."""
        tags, stored = self.tag_v2, samples.of_tiff(self.tag_v2)
        for tag in _RESOLUTION:
            tags.pop(tag, None)
        if tags.get(_SAMPLES_PER_PIXEL, 1) == 1:
            tags[_PLANES] = 1  # It makes no difference to the file, but does to Pillow.
        has_planes = tags.get(_PLANES) == 2
        unreadable = self._unreadable(stored, has_planes)
        # Pillow opens only some deep white-is-zero files, and inverts none. `samples.as_8_bits` does that.
        is_inverted_later = stored.white_is_zero and stored.bits > 8
        if is_inverted_later:
            tags[samples.PHOTOMETRY] = 1
        try:
            super()._setup()
        except (SyntaxError, IndexError):
            raise unreadable from None
        if is_inverted_later:
            tags[samples.PHOTOMETRY] = 0
        if has_planes and self.mode == "La":
            raise unreadable
        if has_planes and stored.bits == 16:
            self.tile = [self._deep_plane(tile) if tile.codec_name == "raw" else tile for tile in self.tile]

    def _unreadable(self, stored: samples.Samples, has_planes: bool) -> BadContent:
        count = self.tag_v2.get(_SAMPLES_PER_PIXEL, 1)
        photometry = _PHOTOMETRIES.get(self.tag_v2.get(samples.PHOTOMETRY, 0), "a rare photometry")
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
        if not self._is_upright and (orientation := exif_orientation(super().getexif)) != 1:
            exif[ORIENTATION_TAG] = orientation
        return exif

    def load_end(self) -> None:
        super().load_end()  # This turns the picture upright.
        self._is_upright = True
