"""The operations of `augment_image`: Pillow's, on uint8 `[H, W, 3]`, in place and without the GIL."""

import functools
import math
from collections.abc import Callable

import numpy as np

from jax_pretrain_data._src.core.compiling import kernel
from jax_pretrain_data._src.image.resample import BILINEAR, NEAREST, blur

_PHASES = 256  # places between two pixels


def prepared(
    image: np.ndarray, name: str, amount: float, interpolation: int, fill: tuple[int, int, int]
) -> Callable[[], object]:
    """A call that applies one operation in place. `fill` colours what a rotation, shear or shift uncovers.

    Making all of a batch's calls first is quicker, since each empties the processor's cache.
    """
    if name in _IN_PLACE:
        return functools.partial(_IN_PLACE[name], image, float(amount))
    matrix = np.array(_matrix(name, amount, *image.shape[:2]), np.float64)
    return functools.partial(_warp, image, matrix, _WEIGHTS[interpolation], fill)


def _matrix(name: str, amount: float, height: int, width: int) -> tuple[float, ...]:
    """The affine transform of an operation that moves pixels."""
    if name == "rotate":  # anticlockwise, about the centre
        cos, sin = math.cos(math.radians(amount)), math.sin(math.radians(amount))
        x, y = width / 2, height / 2
        return cos, -sin, x - cos * x + sin * y, sin, cos, y - sin * x - cos * y
    return {
        "shear_x": (1, amount, 0, 0, 1, 0),
        "shear_y": (1, 0, 0, amount, 1, 0),
        "shift_x": (1, 0, amount, 0, 1, 0),
        "shift_y": (1, 0, 0, 0, 1, amount),
        "slide_x": (1, 0, amount * width, 0, 1, 0),
        "slide_y": (1, 0, 0, 0, 1, amount * height),
    }[name]


@kernel
def _look_up(image: np.ndarray, tables: np.ndarray) -> None:
    """Replaces each level by its entry in uint8 `[3, 256]`."""
    flat, (red, green, blue) = image.reshape(-1, 3), tables
    for i in range(len(flat)):
        flat[i, 0], flat[i, 1], flat[i, 2] = red[flat[i, 0]], green[flat[i, 1]], blue[flat[i, 2]]


@kernel
def _solarize(image: np.ndarray, limit: float) -> None:
    flat, first = image.reshape(-1), math.ceil(limit)
    for i in range(len(flat)):
        flat[i] = flat[i] if flat[i] < first else 255 - flat[i]


@kernel
def _solarize_add(image: np.ndarray, added: float) -> None:
    flat = image.reshape(-1)
    for i in range(len(flat)):
        flat[i] = min(flat[i] + int(added), 255) if flat[i] < 128 else flat[i]


@kernel
def _histograms(image: np.ndarray) -> np.ndarray:
    counts = np.zeros((3, 256), np.int64)
    flat = image.reshape(-1, 3)
    for i in range(len(flat)):
        for channel in range(3):
            counts[channel, flat[i, channel]] += 1
    return counts


@kernel
def _extremes(counts: np.ndarray) -> tuple[int, int]:
    """The lowest and highest level that a histogram counts."""
    low, high = 0, 255
    while not counts[low]:
        low += 1
    while not counts[high]:
        high -= 1
    return low, high


@kernel
def _autocontrast(image: np.ndarray, _: float) -> None:
    tables = np.empty((3, 256), np.uint8)
    for channel, counts in enumerate(_histograms(image)):
        low, high = _extremes(counts)
        scale = 255 / max(high - low, 1)
        for level in range(256):
            tables[channel, level] = (
                min(max(int(level * scale - low * scale), 0), 255) if high > low else level
            )
    _look_up(image, tables)


@kernel
def _equalize(image: np.ndarray, _: float) -> None:
    tables = np.empty((3, 256), np.uint8)
    for channel, counts in enumerate(_histograms(image)):
        step, below = (image.size // 3 - counts[_extremes(counts)[1]]) // 255, 0
        for level in range(256):
            tables[channel, level] = min((below + step // 2) // step, 255) if step else level
            below += counts[level]
    _look_up(image, tables)


@kernel
def _mix(neutral: int | np.int32, level: int, factor: np.float32) -> np.int32:
    """`neutral` at factor 0 and `level` at 1, and beyond it further."""
    mixed = np.float32(neutral) + factor * (np.float32(level) - np.float32(neutral))
    return np.int32(min(max(mixed, np.float32(0)), np.float32(255)))


@kernel
def _grey(flat: np.ndarray, at: int) -> np.int32:
    return np.int32(np.int32(flat[at] * 19595 + flat[at + 1] * 38470 + flat[at + 2] * 7471 + 0x8000) >> 16)


@kernel
def _brightness(image: np.ndarray, factor: float) -> None:
    flat = image.reshape(-1)
    for i in range(len(flat)):
        flat[i] = _mix(0, flat[i], np.float32(factor))


@kernel
def _contrast(image: np.ndarray, factor: float) -> None:
    flat, total = image.reshape(-1), 0
    for i in range(len(flat) // 3):
        total += int(_grey(flat, 3 * i))
    mean = int(3 * total / len(flat) + 0.5)
    for i in range(len(flat)):
        flat[i] = _mix(mean, flat[i], np.float32(factor))


@kernel
def _saturation(image: np.ndarray, factor: float) -> None:
    flat = image.reshape(-1)
    for i in range(len(flat) // 3):
        grey = _grey(flat, 3 * i)
        for channel in range(3):
            flat[3 * i + channel] = _mix(grey, flat[3 * i + channel], np.float32(factor))


@kernel
def _sharpness(image: np.ndarray, factor: float) -> None:
    """Moves away from a smoothed copy, in which the border stays as it is."""
    lines = image.reshape(len(image), -1)
    before = lines.copy()
    for y in range(1, len(lines) - 1):
        above, line, below, out = before[y - 1], before[y], before[y + 1], lines[y, 3:]
        for x in range(len(line) - 6):
            around = np.uint16(4 * line[x + 3])
            for step in (0, 3, 6):
                around = np.uint16(around + above[x + step] + line[x + step] + below[x + step])
            smooth = np.int32(np.float32(around) * np.float32(1 / 13) + np.float32(0.5))
            out[x] = _mix(smooth, line[x + 3], np.float32(factor))


@kernel
def _hue(image: np.ndarray, turns: float) -> None:
    """Rotates every colour around the colour wheel, keeping its lightest and darkest channel's levels."""
    flat = image.reshape(-1, 3)
    for i in range(len(flat)):
        red, green, blue = float(flat[i, 0]), float(flat[i, 1]), float(flat[i, 2])
        high = max(red, green, blue)
        spread = high - min(red, green, blue)
        # The angle in sixths of a turn, times `spread`, which spares a division.
        angle = blue - red + 2 * spread if high == green else red - green + 4 * spread
        angle = green - blue if high == red else angle
        angle += 6 * (turns - math.floor(turns)) * spread
        for channel in range(3):
            place = angle + (5 - 2 * channel) * spread
            place -= 6 * spread * ((place >= 6 * spread) + (place >= 12 * spread))
            flat[i, channel] = int(high - max(0.0, min(place, 4 * spread - place, spread)) + 0.5)


def _weights(shape: int) -> np.ndarray:
    """For each phase, the weights of the two pixels before it and the two after."""
    t = np.arange(_PHASES, dtype=np.float32) / _PHASES
    if shape == NEAREST:
        return np.stack([0 * t, t < 0.5, t >= 0.5, 0 * t], axis=1)
    if shape == BILINEAR:
        return np.stack([0 * t, 1 - t, t, 0 * t], axis=1)
    s = 1 - t  # Pillow warps with a sharper cubic than it resizes with.
    return np.stack([-t * s * s, s * (1 + t * s), t * (1 + t * s), -t * t * s], axis=1)


_WEIGHTS = [_weights(shape) for shape in range(3)]


@kernel
def _with_border(image: np.ndarray) -> np.ndarray:
    """Flat float32, with the edge pixels repeated twice on every side."""
    height, width = image.shape[:2]
    out = np.empty((height + 4, 3 * (width + 4)), np.float32)
    for y in range(height + 4):
        line, inner = image[min(max(y - 2, 0), height - 1)].reshape(-1), out[y, 6:]
        for x in range(3 * width):
            inner[x] = line[x]
        for x in range(6):
            out[y, x], inner[3 * width + x] = line[x % 3], line[3 * width - 3 + x % 3]
    return out.reshape(-1)


@kernel
def _along(source: np.ndarray, at: np.uint64, step: np.uint64, weights: tuple[float, ...]) -> float:
    near = source[at] * weights[0] + source[at + step] * weights[1]
    return near + (source[at + step + step] * weights[2] + source[at + step + step + step] * weights[3])


@kernel
def _warp(image: np.ndarray, matrix: np.ndarray, weights: np.ndarray, fill: tuple[int, int, int]) -> None:
    """With `matrix` (a, b, c, d, e, f), pixel (x, y) becomes the one at (ax + by + c, dx + ey + f)."""
    height, width = image.shape[:2]
    source, (a, b, c, d, e, f) = _with_border(image), matrix
    pixel, line = np.uint64(3), np.uint64(3 * (width + 4))  # Unsigned indices need no check for wrapping.
    for y in range(height):
        for x in range(width):
            u, v = a * (x + 0.5) + b * (y + 0.5) + c, d * (x + 0.5) + e * (y + 0.5) + f
            if not (0 <= u < width and 0 <= v < height):
                image[y, x, 0], image[y, x, 1], image[y, x, 2] = fill[0], fill[1], fill[2]
                continue
            column, p = divmod(np.uint64(int((u + 0.5) * _PHASES)), np.uint64(_PHASES))
            row, q = divmod(np.uint64(int((v + 0.5) * _PHASES)), np.uint64(_PHASES))
            across = weights[p, 0], weights[p, 1], weights[p, 2], weights[p, 3]
            down = weights[q, 0], weights[q, 1], weights[q, 2], weights[q, 3]
            for channel in range(3):
                at = row * line + column * pixel + np.uint64(channel)
                if q == 0:  # A shear or a shift stays on the pixel grid along one axis.
                    value = _along(source, at + line, pixel, across)
                elif p == 0:
                    value = _along(source, at + pixel, line, down)
                else:
                    value = _along(source, at, line, down) * across[0]
                    for k in (1, 2, 3):
                        at += pixel
                        value += _along(source, at, line, down) * across[k]
                image[y, x, channel] = min(max(int(value), 0), 255)


_IN_PLACE: dict[str, Callable[[np.ndarray, float], object]] = {
    "identity": lambda image, _: None,
    "invert": lambda image, _: np.invert(image, out=image),
    "posterize": lambda image, bits: np.bitwise_and(image, 0xFF00 >> min(max(int(bits), 0), 8) & 0xFF, image),
    "solarize": _solarize,
    "solarize_add": _solarize_add,
    "autocontrast": _autocontrast,
    "equalize": _equalize,
    "brightness": _brightness,
    "contrast": _contrast,
    "saturation": _saturation,
    "desaturate": lambda image, amount: _saturation(image, 1 - amount),
    "sharpness": _sharpness,
    "hue": _hue,
    "blur": blur,
}
