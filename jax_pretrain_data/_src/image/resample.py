"""Antialiased resizing with Pillow's filters, in integers, so that every kind of CPU gives the same pixels.

Filtering down the columns vectorises well, and filtering along a row of pixels does not. So a band of rows
is filtered down its columns, transposed, filtered likewise and transposed back, all within the processor's
cache. Pixels are padded to four bytes, which makes each a single word to transpose.

The inner steps work on vectors that stay in registers, which Numba's loops cannot express. They are
intrinsics in LLVM's portable instructions, so they suit every CPU. They check no bounds.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from jax_pretrain_data._src.core.compiling import kernel

NEAREST, BILINEAR, BICUBIC, GAUSSIAN = range(4)
_FILTERS = {"nearest": NEAREST, "bilinear": BILINEAR, "bicubic": BICUBIC}
_LINES_AHEAD = 3

_BITS = 7  # in a weight's fraction. Sums then fit 16 bits, which is three times as fast as 32.
_ONE = 1 << _BITS
_TILE = 8  # pixels in a vector
_RUN = 32  # pixels that are weighed at once

_PIXELS = ir.VectorType(ir.IntType(32), _TILE)
_PAIRS = ir.VectorType(ir.IntType(16), 2 * _TILE)  # of bytes


class Taps(NamedTuple):
    """What makes each output line: a weighted sum of consecutive source lines."""

    firsts: np.ndarray
    counts: np.ndarray
    weights: np.ndarray  # int16 [lines, at least counts]


def chosen_filters(interpolation: str, draws: np.ndarray) -> np.ndarray:
    """A filter for each draw. Only `random` looks at the draws."""
    if interpolation in _FILTERS:
        return np.full(len(draws), _FILTERS[interpolation])
    return np.where(draws < 0.5, BILINEAR, BICUBIC)


def resize(pixels: np.ndarray, box: Sequence[float], interpolation: int, out: np.ndarray) -> None:
    """Scales a `Box` of uint8 `[H, W, 4]` pixels to fill contiguous uint8 `[h, w, 3]`."""
    top, left, bottom, right = map(float, box)
    resample(np.ascontiguousarray(pixels), top, left, bottom, right, interpolation, 1.0, out)


def blur(image: np.ndarray, deviation: float) -> None:
    """A Gaussian blur of uint8 `[H, W, 3]`, in place."""
    height, width = image.shape[:2]
    resample(padded(image), 0.0, 0.0, float(height), float(width), GAUSSIAN, deviation, image)


def padded(image: np.ndarray) -> np.ndarray:
    """A copy of uint8 `[H, W, 1 or 3]` with four bytes a pixel."""
    pixels = np.zeros((*image.shape[:2], 4), np.uint8)
    for channel in range(3):
        pixels[..., channel] = image[..., channel % image.shape[2]]
    return pixels


@kernel
def _words(pixels: np.ndarray) -> np.ndarray:
    """One uint32 a pixel, in lines that are long enough for `_weigh`."""
    height, width, _ = pixels.shape
    words = pixels.reshape(-1).view(np.uint32).reshape(height, width)
    if width >= _RUN:
        return words
    longer = np.zeros((height, width + _RUN), np.uint32)
    for y in range(height):
        for x in range(width):
            longer[y, x] = words[y, x]
    return longer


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
    for top in range(0, source.shape[0], _TILE):
        for left in range(0, source.shape[1], _TILE):
            _transpose_tile((source, top, left), (target, left, top))


@kernel
def _pack(words: np.ndarray, packed: np.ndarray) -> None:
    """Drops each pixel's fourth byte."""
    for i in range(len(packed) // 3):
        word = words[i]
        packed[3 * i], packed[3 * i + 1], packed[3 * i + 2] = word, word >> 8, word >> 16


@kernel
def resample(
    image: np.ndarray,
    top: float,
    left: float,
    bottom: float,
    right: float,
    shape: int,
    least_width: float,
    out: np.ndarray,
) -> None:
    """`resize` for kernels, of a contiguous `image`. No filter is narrower than `least_width`."""
    assert min(top, bottom) >= 0 and max(top, bottom) <= image.shape[0] and top != bottom
    assert min(left, right) >= 0 and max(left, right) <= image.shape[1] and left != right
    pixels = _words(image)
    (height, width, _), last_run = out.shape, pixels.shape[1] - _RUN
    first, stop = math.floor(min(left, right)), math.ceil(max(left, right))
    down = _taps(top, bottom, height, shape, least_width)
    across = _taps(left - first, right - first, width, shape, least_width)
    origin = min(first, last_run)  # No run passes the right edge, so the last one may start early.
    wide, narrow = -(-(stop - origin) // _RUN) * _RUN, -(-width // _TILE) * _TILE
    band, columns = np.empty((_RUN, wide), np.uint32), np.empty((wide, _RUN), np.uint32)
    kept_columns, result = np.empty((narrow, _RUN), np.uint32), np.empty((_RUN, narrow), np.uint32)
    for band_top in range(0, height, _RUN):
        rows = range(band_top, min(band_top + _RUN, height))
        for y in rows:
            # The lines that the next row adds. The processor does not foresee so many streams at once.
            ends = down.firsts[y] + down.counts[y]
            coming = ends if top < bottom else down.firsts[y] - _LINES_AHEAD
            for run in range(origin, stop, _RUN):
                x = min(run, last_run)
                for line in range(coming, coming + _LINES_AHEAD):
                    _prefetch((pixels, line, x))
                    _prefetch((pixels, line, x + _RUN // 2))
                source, target = (pixels, down.firsts[y], x), (band, y - band_top, x - origin)
                _weigh(source, (down.weights, y, 0), down.counts[y], target)
        _transpose(band, columns)
        for x in range(width):
            source, target = (columns, across.firsts[x] + first - origin, 0), (kept_columns, x, 0)
            _weigh(source, (across.weights, x, 0), across.counts[x], target)
        _transpose(kept_columns, result)
        for y in rows:
            _pack(result[y - band_top], out[y].reshape(-1))


class _Place:
    """An intrinsic's argument `(array, line, column)`, in a contiguous array of two dimensions."""

    def __init__(self, context: Any, builder: Any, kind: Any, place: Any) -> None:
        array, line, column = cgutils.unpack_tuple(builder, place)
        stored, self._builder = context.make_array(kind[0])(context, builder, array), builder
        self._start, self._line_length = stored.data, builder.extract_value(stored.shape, 1)
        self._start = self.pointer(line, column)

    def pointer(self, down: Any, across: Any) -> Any:
        down, across = (cgutils.intp_t(n) if isinstance(n, int) else n for n in (down, across))
        offset = self._builder.add(self._builder.mul(down, self._line_length), across)
        return self._builder.gep(self._start, [offset])

    def load(self, down: Any, across: int, kind: Any) -> Any:
        pointer = self._builder.bitcast(self.pointer(down, across), kind.as_pointer())
        return self._builder.load(pointer, align=1)

    def store(self, down: int, across: int, vector: Any) -> None:
        pointer = self._builder.bitcast(self.pointer(down, across), vector.type.as_pointer())
        self._builder.store(vector, pointer, align=1)


def _all(value: int) -> Any:
    return _PAIRS([value] * _PAIRS.count)


def _shuffled(builder: Any, first: Any, second: Any, places: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(ir.IntType(32), len(places))(places))


def _as_byte(builder: Any, sums: Any) -> Any:
    """Rounds and clips. Centred on zero, sums have room to overshoot both ways."""
    value = builder.ashr(builder.add(sums, _all((1 << _BITS - 1) - (128 << _BITS))), _all(_BITS))
    for comparison, limit in (("<", _all(-128)), (">", _all(127))):
        value = builder.select(builder.icmp_signed(comparison, value, limit), limit, value)
    return builder.add(value, _all(128))


@intrinsic
def _weigh(typing: Any, source: Any, weights: Any, count: Any, target: Any) -> Any:
    """Writes `_RUN` uint32 pixels: the sum of `count` lines of them, each times its int16 weight."""

    def generate(context: Any, builder: Any, signature: Any, given: Any) -> None:
        lines, factors, out = (_Place(context, builder, signature.args[i], given[i]) for i in (0, 1, 3))
        # Widening bytes is slow. So whole pairs are summed, and their high bytes, which leaves the low ones.
        sums = {
            across: [cgutils.alloca_once_value(builder, _all(0)) for _ in ("pairs", "high bytes")]
            for across in range(0, _RUN, _TILE)
        }
        with cgutils.for_range(builder, given[2]) as loop:
            factor = builder.load(factors.pointer(0, loop.index))
            weight = builder.insert_element(_all(0), factor, cgutils.int32_t(0))
            weight = _shuffled(builder, weight, weight, [0] * _PAIRS.count)
            for across, totals in sums.items():
                pairs = lines.load(loop.index, across, _PAIRS)
                for total, values in zip(totals, (pairs, builder.lshr(pairs, _all(8))), strict=True):
                    builder.store(builder.add(builder.load(total), builder.mul(values, weight)), total)
        for across, totals in sums.items():
            pairs, high = map(builder.load, totals)
            low = _as_byte(builder, builder.sub(pairs, builder.shl(high, _all(8))))
            out.store(0, across, builder.or_(low, builder.shl(_as_byte(builder, high), _all(8))))

    return types.void(source, weights, types.intp, target), generate


@intrinsic
def _transpose_tile(typing: Any, source: Any, target: Any) -> Any:
    """Copies a square of `_TILE` uint32 pixels a side, with its lines as columns."""

    def generate(context: Any, builder: Any, signature: Any, given: Any) -> None:
        lines, out = (_Place(context, builder, *pair) for pair in zip(signature.args, given, strict=True))
        tile = [lines.load(down, 0, _PIXELS) for down in range(_TILE)]
        for bit in (1, 2, 4):  # Each round swaps one bit of a pixel's line with that bit of its column.
            upper = [_TILE + i - bit if i & bit else i for i in range(_TILE)]
            lower = [_TILE + i if i & bit else i + bit for i in range(_TILE)]
            tile = [
                _shuffled(builder, tile[down & ~bit], tile[down | bit], lower if down & bit else upper)
                for down in range(_TILE)
            ]
        for down, vector in enumerate(tile):
            out.store(down, 0, vector)

    return types.void(source, target), generate


@intrinsic
def _prefetch(typing: Any, place: Any) -> Any:
    """Starts to bring a place into the processor's cache. It may lie outside its array."""

    def generate(context: Any, builder: Any, signature: Any, given: Any) -> None:
        pointer = _Place(context, builder, signature.args[0], given[0]).pointer(0, 0)
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, *[cgutils.int32_t] * 3])
        function = builder.module.declare_intrinsic("llvm.prefetch", [cgutils.voidptr_t], kind)
        to_read_data_soon = map(cgutils.int32_t, (0, 3, 1))
        builder.call(function, [builder.bitcast(pointer, cgutils.voidptr_t), *to_read_data_soon])

    return types.void(place), generate
