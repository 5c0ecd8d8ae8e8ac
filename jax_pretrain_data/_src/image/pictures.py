"""What every decoder gives, a `Picture`, and how stored values of any type become 8-bit RGB.

A *deep* image is one whose samples are not unsigned 8-bit integers.
"""

import abc
import contextlib
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

import numpy as np

from jax_pretrain_data._src.core.errors import BadContent
from jax_pretrain_data._src.image.resample import padded

ValueRange = tuple[float, float] | Literal["auto"]

_STRIP_VALUES = 1 << 15  # As float64 they stay in the processor's cache.


_BITS, PHOTOMETRY, _SAMPLE_FORMAT = 258, 262, 339  # TIFF's tags
_TIFF_KINDS = {1: "unsigned", 2: "signed", 3: "floating-point"}


class Decoded(NamedTuple):
    pixels: np.ndarray  # contiguous uint8 [H, W, 4]
    reduction: int = 1  # how many times smaller than stored it is


class Picture(abc.ABC):
    """An image whose size is known before its pixels are decoded."""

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
        """The EXIF orientation, from 1 (upright) to 8. Call it before `pixels`: it may change the size."""

    @abc.abstractmethod
    def pixels(self, shrink: float, rows: int) -> Decoded:
        """At least the first `rows` stored rows, with enough detail to be made `shrink` times smaller."""

    def values(self) -> np.ndarray:
        """All the stored values: `[H, W]`, or `[H, W, C]` with grey or RGB before any alpha."""
        return self.pixels(1, self.height).pixels[..., :3]


class StoredValues(NamedTuple):
    """An array, or a deep file that Pillow would cut or rescale. The members are those of `Picture`."""

    height: int
    width: int
    orientation: Callable[[], int]
    values: Callable[[], np.ndarray]
    white_is_zero: bool = False
    alpha_bits: int | None = None
    is_premultiplied: bool = False


class ScaledPicture(Picture):
    """Stored values, brought to 8 bits by a `value_range`. Without one they must be bytes already."""

    def __init__(self, stored: Picture | StoredValues, value_range: ValueRange | None) -> None:
        self._stored, self._range = stored, value_range
        self.height, self.width = stored.height, stored.width

    def orientation(self) -> int:
        orientation = self._stored.orientation()
        self.height, self.width = self._stored.height, self._stored.width
        return orientation

    def pixels(self, shrink: float, rows: int) -> Decoded:
        stored = self._stored
        with as_bad_content():
            values = stored.values()
        if values.shape[:2] != (self.height, self.width):
            raise BadContent("the image's header gives two sizes, so it is damaged. Write it again.")
        if self._range:
            levels = _scaled(colours_of(values), self._range, rows)
        elif values.dtype.kind in "iu" and values.min() >= 0 and values.max() <= 255:
            levels = colours_of(values[:rows]).astype(np.uint8)
        else:
            raise BadContent(
                f"'image' is {values.dtype}{list(values.shape)}, but an array must hold integers from 0 to "
                "255. For other values, set decode_image's value_range."
            )
        levels = 255 - levels if stored.white_is_zero else levels
        if values.shape[2:] in ((2,), (4,)):
            opacity = opacity_of(values[..., -1], stored.alpha_bits)[:rows]
            levels = on_white(levels, opacity, is_premultiplied=stored.is_premultiplied)
        return Decoded(padded(levels))


def colours_of(values: np.ndarray) -> np.ndarray:
    """Grey or RGB, with or without alpha, as `[H, W, 1 or 3]`."""
    return values[..., None] if values.ndim == 2 else values[..., : 3 if values.shape[2] >= 3 else 1]


def _scaled(values: np.ndarray, value_range: ValueRange, rows: int) -> np.ndarray:
    """The first `rows` rows as uint8. What is not a number becomes 0, as does an image of one value.

    >>> _scaled(np.array([[-2000, -1000, 0, 1000, np.nan]]), (-1000, 1000), rows=1).tolist()
    [[0, 0, 128, 255, 0]]
    """
    low, high = _extremes(values) if value_range == "auto" else value_range
    values = values[:rows]
    levels = np.empty(values.shape, np.uint8)
    step = max(1, _STRIP_VALUES // values[0].size)
    for top in range(0, len(values), step):
        strip = np.fmin(np.fmax(values[top : top + step], low, dtype=np.float64), high)
        levels[top : top + step] = np.rint((strip - low) * 255 / (high - low or 1))
    return levels


def _extremes(values: np.ndarray) -> tuple[float, float]:
    finite = values[np.isfinite(values)] if values.dtype.kind == "f" else values
    if not finite.size or float(finite.max()) - float(finite.min()) > 1e300:
        raise BadContent(
            "the image's values have no finite range. Write it again, or give value_range a pair."
        )
    return float(finite.min()), float(finite.max())


def on_white(colours: np.ndarray, opacity: np.ndarray, *, is_premultiplied: bool = False) -> np.ndarray:
    """uint8 `[H, W, C]` as it looks on white, given each pixel's opacity from 0 to 1.

    The colour under a transparent pixel is arbitrary, and often black.

    >>> on_white(np.zeros((1, 3, 1), np.uint8), np.array([[0, 0.6, 1]]))[0, :, 0].tolist()
    [255, 102, 0]
    """
    if opacity.min() >= 1:
        return colours
    opacity = np.fmax(np.fmin(opacity, 1), 0).astype(np.float32)[..., None]
    shown = (colours if is_premultiplied else colours * opacity) + 255 * (1 - opacity)
    return np.rint(np.minimum(shown, 255)).astype(np.uint8)


def opacity_of(alpha: np.ndarray, bits: int | None = None) -> np.ndarray:
    """Alpha from 0 to 1. Integers of unknown depth are taken to have the fewest `bits` that fit, from 8.

    >>> opacity_of(np.array([0, 4095])).tolist()
    [0.0, 1.0]
    """
    if alpha.dtype.kind not in "iu":
        return alpha
    bits = bits or max(8, int(alpha.max()).bit_length())
    return np.divide(alpha, 2**bits - 1, dtype=np.float32)


class Samples(NamedTuple):
    """The type of a file's samples, going by its header. Pillow's mode alone does not say."""

    bits: int
    kind: str = "unsigned"
    white_is_zero: bool = False

    def __str__(self) -> str:
        return f"{self.kind} {self.bits}-bit"

    @property
    def are_deep(self) -> bool:
        return self.bits > 8 or self.kind != "unsigned"


def tiff_samples(tags: Any) -> Samples:
    bits, kind = tags.get(_BITS, (1,))[0], tags.get(_SAMPLE_FORMAT, (1,))[0]
    return Samples(int(bits), _TIFF_KINDS.get(kind, "complex or untyped"), tags.get(PHOTOMETRY) == 0)


@contextlib.contextmanager
def as_bad_content() -> Iterator[None]:
    """Turns the many types of error that decoders raise for a damaged file into `BadContent`."""
    try:
        yield
    except (BadContent, MemoryError, ModuleNotFoundError):
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno:  # a failed read, which says nothing of the image
            raise
        if "out of memory" in str(error).lower():
            raise MemoryError(str(error)) from error
        raise BadContent(f"the image cannot be decoded ({error}). Write it again.") from None
