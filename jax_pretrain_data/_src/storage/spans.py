"""Merges byte ranges that touch, overlap or lie close into *spans*, so that there are fewer reads."""

from typing import NamedTuple

import numpy as np

from jax_pretrain_data._src.core.compiling import brief_kernel

_FREE_GAP = 1024  # The headers of another request would take more.
_LARGEST_GAP = 1 << 20  # Another request would arrive sooner.
_MOST_WASTE = 0.25  # of the bytes wanted


class Spans(NamedTuple):
    """Merged ranges, which are read end to end into one buffer."""

    files: np.ndarray
    offsets: np.ndarray
    sizes: np.ndarray
    bounds: np.ndarray  # span i is `buffer[bounds[i] : bounds[i + 1]]`


def merge_ranges(
    order: np.ndarray, files: np.ndarray, offsets: np.ndarray, sizes: np.ndarray
) -> tuple[Spans, np.ndarray]:
    """The spans that cover these ranges, and where each range starts in their buffer.

    Taken in `order`, a range joins the span before it if it starts within that span or at its end.

    >>> offsets = np.array([900, 0, 5])
    >>> spans, starts = merge_ranges(offsets.argsort(), np.full(3, 0), offsets, np.full(3, 10))
    >>> spans.offsets.tolist(), spans.sizes.tolist(), starts.tolist()
    ([0, 900], [15, 10], [15, 0, 5])
    """
    *spans, starts = _merge(order, files, offsets, sizes)
    return Spans(*spans), starts


def spans_to_request(offsets: np.ndarray, sizes: np.ndarray) -> tuple[Spans, np.ndarray]:
    """`merge_ranges` for one file, which also reads the smallest gaps for as long as little is wasted.

    >>> spans, starts = spans_to_request(np.array([90_000, 0, 15]), np.array([10, 10, 10]))
    >>> spans.offsets.tolist(), spans.sizes.tolist(), starts.tolist()
    ([0, 90000], [25, 10], [25, 0, 15])
    """
    spans, starts = _merged(offsets, sizes)
    ends = (spans.offsets + spans.sizes)[:-1]
    gaps = spans.offsets[1:] - ends
    budget = _MOST_WASTE * int(sizes.sum())
    if not len(gaps) or gaps.min() > max(_FREE_GAP, budget):
        return spans, starts
    by_size = gaps.argsort(kind="stable")
    is_affordable = (gaps[by_size].cumsum() <= budget) & (gaps[by_size] <= _LARGEST_GAP)
    filled = by_size[is_affordable | (gaps[by_size] <= _FREE_GAP)]
    spans, starts = _merged(np.append(offsets, ends[filled]), np.append(sizes, gaps[filled]))
    return spans, starts[: len(offsets)]


def _merged(offsets: np.ndarray, sizes: np.ndarray) -> tuple[Spans, np.ndarray]:
    return merge_ranges(offsets.argsort(), np.zeros_like(offsets), offsets, sizes)


@brief_kernel
def _merge(
    order: np.ndarray, files: np.ndarray, offsets: np.ndarray, sizes: np.ndarray
) -> tuple[np.ndarray, ...]:
    span_files, span_offsets, span_sizes = np.empty_like(order), np.empty_like(order), np.empty_like(order)
    bounds, starts = np.zeros(len(order) + 1, np.int64), np.zeros(len(order), np.int64)
    span, file, start, stop = -1, -1, 0, 0
    for i in order:
        if not sizes[i]:
            continue
        if files[i] != file or not start <= offsets[i] <= stop:
            span, file, start, stop = span + 1, files[i], offsets[i], offsets[i]
        stop = max(stop, offsets[i] + sizes[i])
        span_files[span], span_offsets[span], span_sizes[span] = file, start, stop - start
        starts[i], bounds[span + 1] = bounds[span] + offsets[i] - start, bounds[span] + stop - start
    count = span + 1
    return span_files[:count], span_offsets[:count], span_sizes[:count], bounds[: count + 1], starts
