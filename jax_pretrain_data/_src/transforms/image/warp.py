"""Pillow's affine transform of uint8 `[H, W, 3]`, in place and without the GIL."""

import math

import numpy as np

from jax_pretrain_data._src.core.compiling import kernel
from jax_pretrain_data._src.transforms.image.resample import BILINEAR, NEAREST

# (a, b, c, d, e, f): the result at (x, y) is the source at (a x + b y + c, d x + e y + f).
Matrix = tuple[float, float, float, float, float, float]

_PHASES = 256  # places between two pixels


def rotation(degrees: float, height: int, width: int) -> Matrix:
    """Anticlockwise, about the centre."""
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    x, y = width / 2, height / 2
    return cos, -sin, x - cos * x + sin * y, sin, cos, y - sin * x - cos * y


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


def warp(image: np.ndarray, matrix: Matrix, interpolation: int, fill: tuple[int, int, int]) -> None:
    """`fill` colours what comes from outside the image."""
    _warp(image, np.array(matrix, np.float64), _WEIGHTS[interpolation], np.array(fill, np.uint8))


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
def _warp(image: np.ndarray, matrix: np.ndarray, weights: np.ndarray, fill: np.ndarray) -> None:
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
