"""Antialiased resizing with Pillow's filters, in integers, so that every kind of CPU gives the same pixels.

Filtering down the columns vectorises well, and filtering along a row of pixels does not. So a band of rows
is filtered down its columns, transposed, filtered likewise and transposed back, all within the processor's
cache. Pixels are padded to four bytes, which makes each a single word to transpose.
"""

import math
from typing import NamedTuple

import numpy as np

from jax_pretrain_data._src.core.compiling import kernel
from jax_pretrain_data._src.transforms.image.boxes import Box
from jax_pretrain_data._src.transforms.image.vectors import BITS, RUN, TILE, prefetch, transpose_tile, weigh

NEAREST, BILINEAR, BICUBIC, GAUSSIAN = range(4)
_FILTERS = {"nearest": NEAREST, "bilinear": BILINEAR, "bicubic": BICUBIC}
_ONE = 1 << BITS
_LINES_AHEAD = 3


class Taps(NamedTuple):
    """What makes each output line: a weighted sum of consecutive source lines."""

    firsts: np.ndarray
    counts: np.ndarray
    weights: np.ndarray  # int16 [lines, at least counts]


def chosen_filter(interpolation: str, draw: float) -> int:
    return _FILTERS.get(interpolation, BILINEAR if draw < 0.5 else BICUBIC)


def resize(pixels: np.ndarray, box: Box, interpolation: int, out: np.ndarray) -> None:
    """Scales `box` of uint8 `[H, W, 4]` pixels to fill `out`, `[h, w, 3]`. A reversed side is mirrored."""
    height, width = pixels.shape[:2]
    top, left, bottom, right = box
    inside = min(box) >= 0 and max(top, bottom) <= height and max(left, right) <= width
    assert inside and top != bottom and left != right and out.flags.c_contiguous, "the kernel checks nothing"
    _resample(_words(pixels), float(top), float(left), float(bottom), float(right), interpolation, 1.0, out)


def blur(image: np.ndarray, deviation: float) -> None:
    """A Gaussian blur of uint8 `[H, W, 3]`, in place."""
    height, width = image.shape[:2]
    _resample(_words(padded(image)), 0.0, 0.0, float(height), float(width), GAUSSIAN, deviation, image)


def padded(image: np.ndarray) -> np.ndarray:
    """A copy of uint8 `[H, W, 1 or 3]` with four bytes a pixel."""
    pixels = np.zeros((*image.shape[:2], 4), np.uint8)
    for channel in range(3):
        pixels[..., channel] = image[..., channel % image.shape[2]]
    return pixels


def _words(pixels: np.ndarray) -> np.ndarray:
    """One uint32 a pixel, in lines that are long enough for `weigh`."""
    words = pixels.view(np.uint32)[..., 0]
    return np.ascontiguousarray(words if words.shape[1] >= RUN else np.pad(words, ((0, 0), (0, RUN))))


@kernel
def _response(shape: int, distance: float) -> float:
    """A filter's weight for a pixel at this distance."""
    x = abs(distance)
    if shape == BICUBIC:
        return (1.5 * x - 2.5) * x * x + 1 if x < 1 else ((2.5 - 0.5 * x) * x - 4) * x + 2 if x < 2 else 0.0
    return math.exp(-0.5 * x * x) if shape == GAUSSIAN else max(0.0, 1 - x)


@kernel
def _taps(start: float, stop: float, count: int, shape: int, least_width: float) -> Taps:
    """`count` even samples from `start` to `stop`. No line outside that span is used."""
    low, high, step = math.floor(min(start, stop)), math.ceil(max(start, stop)), (stop - start) / count
    width = max(least_width, abs(step)) if shape != GAUSSIAN else least_width
    reach = max(0.5, shape * width)  # A filter's number is also its radius.
    firsts, counts = np.empty(count, np.int64), np.empty(count, np.int64)
    weights = np.zeros((count, int(2 * reach) + 2), np.int16)
    totals = np.empty(weights.shape[1])
    for i in range(count):
        centre = start + (i + 0.5) * step
        if shape == NEAREST:
            firsts[i], counts[i], weights[i, 0] = min(int(centre), high - 1), 1, _ONE
            continue
        first = max(int(centre - reach + 0.5), low)
        firsts[i], counts[i] = first, min(int(centre + reach + 0.5), high) - first
        total = 0.0
        for k in range(counts[i]):
            total += _response(shape, (first + k + 0.5 - centre) / width)
            totals[k] = total
        given = 0  # Rounding the running total makes the weights add up to exactly one.
        skipped = 0  # Weights at either end that round to zero are left out.
        for k in range(counts[i]):
            weight = math.floor(totals[k] * (_ONE / total) + 0.5) - given
            if weight:
                weights[i, k - skipped], counts[i] = weight, k - skipped + 1
                given += weight
            elif skipped == k:
                skipped += 1
        firsts[i] += skipped
    return Taps(firsts, counts, weights)


@kernel
def _transpose(source: np.ndarray, target: np.ndarray) -> None:
    for top in range(0, source.shape[0], TILE):
        for left in range(0, source.shape[1], TILE):
            transpose_tile((source, top, left), (target, left, top))


@kernel
def _pack(words: np.ndarray, packed: np.ndarray) -> None:
    """Drops each pixel's fourth byte."""
    for i in range(len(packed) // 3):
        word = words[i]
        packed[3 * i], packed[3 * i + 1], packed[3 * i + 2] = word, word >> 8, word >> 16


@kernel
def _resample(
    pixels: np.ndarray,
    top: float,
    left: float,
    bottom: float,
    right: float,
    shape: int,
    least_width: float,
    out: np.ndarray,
) -> None:
    """`pixels` is uint32 `[H, W]`, with a `W` of at least `RUN`."""
    (height, width, _), last_run = out.shape, pixels.shape[1] - RUN
    first, stop = math.floor(min(left, right)), math.ceil(max(left, right))
    down = _taps(top, bottom, height, shape, least_width)
    across = _taps(left - first, right - first, width, shape, least_width)
    origin = min(first, last_run)  # No run passes the right edge, so the last one may start early.
    wide, narrow = -(-(stop - origin) // RUN) * RUN, -(-width // TILE) * TILE
    band, columns = np.empty((RUN, wide), np.uint32), np.empty((wide, RUN), np.uint32)
    kept_columns, result = np.empty((narrow, RUN), np.uint32), np.empty((RUN, narrow), np.uint32)
    for band_top in range(0, height, RUN):
        rows = range(band_top, min(band_top + RUN, height))
        for y in rows:
            # The lines that the next row adds. The processor does not foresee so many streams at once.
            ends = down.firsts[y] + down.counts[y]
            coming = ends if top < bottom else down.firsts[y] - _LINES_AHEAD
            for run in range(origin, stop, RUN):
                x = min(run, last_run)
                for line in range(coming, coming + _LINES_AHEAD):
                    prefetch((pixels, line, x))
                    prefetch((pixels, line, x + RUN // 2))
                source, target = (pixels, down.firsts[y], x), (band, y - band_top, x - origin)
                weigh(source, (down.weights, y, 0), down.counts[y], target)
        _transpose(band, columns)
        for x in range(width):
            source, target = (columns, across.firsts[x] + first - origin, 0), (kept_columns, x, 0)
            weigh(source, (across.weights, x, 0), across.counts[x], target)
        _transpose(kept_columns, result)
        for y in rows:
            _pack(result[y - band_top], out[y].reshape(-1))
