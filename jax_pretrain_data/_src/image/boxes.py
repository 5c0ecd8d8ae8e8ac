"""The geometry of crops: which box of an image is kept, and where that lies under an EXIF orientation.

These are pure functions, and what they give for a seed is permanent.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from jax_pretrain_data._src.core.compiling import brief_kernel

_TRIES = 10
RANDOM_BOX_DRAWS = 2 + 2 * _TRIES

ORIENTATION_TAG = 0x0112


class Box(NamedTuple):
    """Edges in pixels, which may be fractions. With two opposite edges swapped, the content is mirrored."""

    top: float
    left: float
    bottom: float
    right: float


@brief_kernel
def random_box(
    height: int, width: int, scale: tuple[float, float], ratio: tuple[float, float], draws: np.ndarray
) -> Box:
    """Inception's crop, given `RANDOM_BOX_DRAWS` numbers in [0, 1).

    Its share of the area is uniform in `scale`, and its width over its height is log-uniform in `ratio`.
    If ten tries do not fit, it is the largest central box with a ratio in range.

    >>> random_box(100, 200, (0.32, 0.32), (1.0, 1.0), np.array([0.0] + [0.5] * 21))
    Box(top=0.0, left=60.0, bottom=80.0, right=140.0)
    """
    for i in range(2, RANDOM_BOX_DRAWS, 2):
        area = height * width * (scale[0] + (scale[1] - scale[0]) * draws[i])
        aspect = ratio[0] * (ratio[1] / ratio[0]) ** draws[i + 1]
        rows, columns = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
        if 0 < rows <= height and 0 < columns <= width:
            top, left = int(draws[0] * (height - rows + 1)), int(draws[1] * (width - columns + 1))
            break
    else:
        rows, columns = round(min(height, width / ratio[0])), round(min(width, height * ratio[1]))
        rows, columns = max(1, rows), max(1, columns)
        top, left = (height - rows) // 2, (width - columns) // 2
    return Box(float(top), float(left), float(top + rows), float(left + columns))


@brief_kernel
def center_box(height: int, width: int, size: tuple[int, int], fraction: float) -> Box:
    """What is left by scaling the image until it covers `size / fraction`, then keeping the middle `size`.

    It rounds where torchvision's `Resize` and `CenterCrop` do, so that the pixels line up with theirs.

    >>> center_box(512, 1024, (224, 224), 0.875)
    Box(top=32.0, left=288.0, bottom=480.0, right=736.0)
    """
    rows, columns = int(size[0] / fraction), int(size[1] / fraction)
    rows, columns = max(rows, columns * height // width), max(columns, rows * width // height)
    top, left = round((rows - size[0]) / 2), round((columns - size[1]) / 2)
    bottom, right = top + size[0], left + size[1]
    return Box(top * height / rows, left * width / columns, bottom * height / rows, right * width / columns)


def fitted(height: int, width: int, size: tuple[int, int]) -> tuple[slice, slice]:
    """The largest middle part of `size` with the shape of an image of `height` by `width`.

    >>> fitted(100, 400, (64, 64))
    (slice(24, 40, None), slice(0, 64, None))
    """
    scale = min(size[0] / height, size[1] / width)
    rows, columns = (max(1, round(side * scale)) for side in (height, width))
    top, left = (size[0] - rows) // 2, (size[1] - columns) // 2
    return slice(top, top + rows), slice(left, left + columns)


@brief_kernel
def transposes(orientation: Any) -> Any:
    """Whether an EXIF orientation, or each in an array, shows the stored rows as columns."""
    return orientation >= 5


@brief_kernel
def reverses(orientation: int, axis: int) -> bool:
    """Whether an EXIF orientation shows the stored rows (axis 0) or columns (axis 1) from last to first."""
    return orientation in ((3, 4, 6, 7), (2, 3, 7, 8))[axis]


@brief_kernel
def as_stored(box: np.ndarray, orientation: int, height: int, width: int) -> Box:
    """A box of the upright image, in an image that is stored `height` by `width` with an EXIF orientation."""
    top, left, bottom, right = box
    if transposes(orientation):
        top, left, bottom, right = left, top, right, bottom
    if reverses(orientation, 0):
        top, bottom = height - top, height - bottom
    if reverses(orientation, 1):
        left, right = width - left, width - right
    return Box(top, left, bottom, right)


def exif_orientation(getexif: Callable[[], Mapping[int, Any]]) -> int:
    """The orientation, 1 to 8, from a Pillow image's method. As in viewers, damaged data means upright."""
    try:
        orientation = getexif().get(ORIENTATION_TAG, 1)
    except MemoryError:
        raise
    except Exception:  # Pillow raises errors of many types.
        return 1
    return int(orientation) if orientation in range(1, 9) else 1
