"""Merges byte ranges that touch or overlap, so that each run of bytes is read once."""

from typing import NamedTuple

import numpy as np

from jax_pretrain_data._src.core.compiling import brief_kernel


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
