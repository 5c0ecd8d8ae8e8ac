"""Pillow's operations on uint8 `[H, W, 3]`, in place and without the GIL.

Each takes the image and one amount, so that a policy can treat them alike.
"""

import math

import numpy as np

from jax_pretrain_data._src.core.compiling import kernel

_LEVELS = np.arange(256)
_LEVELS.flags.writeable = False


@kernel
def _look_up(image: np.ndarray, red: np.ndarray, green: np.ndarray, blue: np.ndarray) -> None:
    flat = image.reshape(-1, 3)
    for i in range(len(flat)):
        flat[i, 0], flat[i, 1], flat[i, 2] = red[flat[i, 0]], green[flat[i, 1]], blue[flat[i, 2]]


def _map_levels(image: np.ndarray, levels: np.ndarray) -> None:
    """Replaces each level by its entry in `[256]` or, for each channel, `[3, 256]`."""
    tables = np.clip(levels, 0, 255).astype(np.uint8)
    _look_up(image, *(tables if tables.ndim == 2 else [tables] * 3))


@kernel
def _histograms(image: np.ndarray) -> np.ndarray:
    counts = np.zeros((3, 256), np.int64)
    flat = image.reshape(-1, 3)
    for i in range(len(flat)):
        for channel in range(3):
            counts[channel, flat[i, channel]] += 1
    return counts


def identity(image: np.ndarray, amount: float) -> None:
    pass


def invert(image: np.ndarray, amount: float) -> None:
    np.invert(image, out=image)


def posterize(image: np.ndarray, bits: float) -> None:
    image &= 0xFF00 >> min(max(int(bits), 0), 8) & 0xFF


def solarize(image: np.ndarray, threshold: float) -> None:
    _map_levels(image, np.where(threshold > _LEVELS, _LEVELS, 255 - _LEVELS))


def solarize_add(image: np.ndarray, added: float) -> None:
    _map_levels(image, np.where(_LEVELS < 128, _LEVELS + int(added), _LEVELS))


def autocontrast(image: np.ndarray, amount: float) -> None:
    tables = []
    for counts in _histograms(image):
        low, high = np.flatnonzero(counts)[[0, -1]].tolist()
        scale = 255 / max(high - low, 1)
        tables.append(_LEVELS * scale - low * scale if high > low else _LEVELS)
    _map_levels(image, np.array(tables))


def equalize(image: np.ndarray, amount: float) -> None:
    tables = []
    for counts in _histograms(image):
        below = counts.cumsum() - counts
        step = below[np.flatnonzero(counts)[-1]] // 255
        tables.append((below + step // 2) // step if step else _LEVELS)
    _map_levels(image, np.array(tables))


@kernel
def _mix(neutral: int | np.int32, level: int, factor: np.float32) -> np.int32:
    """`neutral` at factor 0 and `level` at 1, and beyond it further."""
    mixed = np.float32(neutral) + factor * (np.float32(level) - np.float32(neutral))
    return np.int32(min(max(mixed, np.float32(0)), np.float32(255)))


@kernel
def _grey(flat: np.ndarray, at: int) -> np.int32:
    return np.int32(np.int32(flat[at] * 19595 + flat[at + 1] * 38470 + flat[at + 2] * 7471 + 0x8000) >> 16)


@kernel
def brightness(image: np.ndarray, factor: float) -> None:
    flat = image.reshape(-1)
    for i in range(len(flat)):
        flat[i] = _mix(0, flat[i], np.float32(factor))


@kernel
def contrast(image: np.ndarray, factor: float) -> None:
    flat, total = image.reshape(-1), 0
    for i in range(len(flat) // 3):
        total += int(_grey(flat, 3 * i))
    mean = int(3 * total / len(flat) + 0.5)
    for i in range(len(flat)):
        flat[i] = _mix(mean, flat[i], np.float32(factor))


@kernel
def saturation(image: np.ndarray, factor: float) -> None:
    flat = image.reshape(-1)
    for i in range(len(flat) // 3):
        grey = _grey(flat, 3 * i)
        for channel in range(3):
            flat[3 * i + channel] = _mix(grey, flat[3 * i + channel], np.float32(factor))


@kernel
def sharpness(image: np.ndarray, factor: float) -> None:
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
def hue(image: np.ndarray, turns: float) -> None:
    """Rotates every colour around the colour wheel, keeping its lightest and darkest channel's levels."""
    flat = image.reshape(-1, 3)
    for i in range(len(flat)):
        red, green, blue = float(flat[i, 0]), float(flat[i, 1]), float(flat[i, 2])
        high = max(red, green, blue)
        spread = high - min(red, green, blue)
        # The angle in sixths of a turn, times `spread`, which spares a division.
        angle = (
            green - blue
            if high == red
            else blue - red + 2 * spread
            if high == green
            else red - green + 4 * spread
        )
        angle += 6 * (turns - math.floor(turns)) * spread
        for channel in range(3):
            place = angle + (5 - 2 * channel) * spread
            place -= 6 * spread * ((place >= 6 * spread) + (place >= 12 * spread))
            flat[i, channel] = int(high - max(0.0, min(place, 4 * spread - place, spread)) + 0.5)
