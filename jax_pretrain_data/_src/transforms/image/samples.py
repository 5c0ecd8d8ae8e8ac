"""What the samples of a Pillow image mean, going by its file's header. Its mode alone does not say."""

from typing import Any, NamedTuple

import numpy as np

from jax_pretrain_data._src.core.errors import BadContent

_BITS, PHOTOMETRY, _SAMPLE_FORMAT = 258, 262, 339  # TIFF's tags
_TIFF_KINDS = {1: "unsigned", 2: "signed", 3: "floating-point"}


class Samples(NamedTuple):
    bits: int
    kind: str = "unsigned"
    white_is_zero: bool = False

    def __str__(self) -> str:
        return f"{self.kind} {self.bits}-bit"

    @property
    def are_deep(self) -> bool:
        return self.bits > 8 or self.kind != "unsigned"


def of_tiff(tags: Any) -> Samples:
    bits, kind = tags.get(_BITS, (1,))[0], tags.get(_SAMPLE_FORMAT, (1,))[0]
    return Samples(int(bits), _TIFF_KINDS.get(kind, "complex or untyped"), tags.get(PHOTOMETRY) == 0)


def of_image(image: Any) -> Samples:
    if hasattr(image, "tag_v2"):
        return of_tiff(image.tag_v2)
    # Pillow scales a PGM with any maximum above 255 to 16 bits, and keeps those in 32.
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format == "PPM"):
        return Samples(16)
    return {"I": Samples(32, "signed"), "F": Samples(32, "floating-point")}.get(image.mode, Samples(8))


def as_8_bits(image: Any) -> np.ndarray:
    """uint8 grey `[H, W]`, or `[H, W, 4]` with red, green and blue first."""
    stored = of_image(image)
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


def as_stored(image: Any) -> np.ndarray:
    """The values of a deep Pillow image, unless Pillow has changed them."""
    if hasattr(image, "tag_v2"):
        is_changed = not image.mode.startswith("I;16") and (image.mode != "F" or image.tag_v2.prefix != b"II")
    else:
        is_changed = image.format in ("JPEG2000", "PPM") and image.mode != "F"
    if is_changed:
        raise BadContent(
            f"Pillow does not keep the values of every {of_image(image)} {image.format} file, and "
            "value_range needs them. Give the file's bytes or path, not a Pillow image."
        )
    return np.asarray(image)
