"""The base of files that are fetched over HTTP, and which requests to make for their ranges."""

import abc

import numpy as np

from jax_pretrain_data._src.core.ranges import copy_ranges
from jax_pretrain_data._src.storage import buffers
from jax_pretrain_data._src.storage.file import File, Traffic
from jax_pretrain_data._src.storage.overlap import map_overlapping
from jax_pretrain_data._src.storage.remote.downloads import Downloads
from jax_pretrain_data._src.storage.spans import Spans, merge_ranges

_LARGEST_REQUEST = 2 << 20  # One connection is slow, so a long range is split among many.
_FREE_GAP = 1024  # The headers of another request would take more.
_LARGEST_GAP = 1 << 20  # Another request would arrive sooner.
_MOST_WASTE = 0.25  # of the bytes wanted


class NetworkFile(File):
    """A file that is read by range, in many requests at once."""

    _read_ahead = 16 << 20

    def __init__(self, path: str, size: int, version: str, traffic: Traffic, downloads: Downloads) -> None:
        super().__init__(path, size, version, traffic)
        self._downloads = downloads

    def _fetch(self, offsets: np.ndarray, sizes: np.ndarray, out: np.ndarray) -> None:
        if len(offsets) == 1:
            self._request(offsets, sizes, out.data)
            return
        spans, starts = spans_to_request(offsets, sizes)
        buffer = buffers.empty((int(spans.bounds[-1]),), np.uint8)
        self._request(spans.offsets, spans.sizes, buffer.data)
        copy_ranges(buffer, starts, sizes, out)

    def _request(self, offsets: np.ndarray, sizes: np.ndarray, out: memoryview) -> None:
        requests = []
        for offset, size in zip(offsets.tolist(), sizes.tolist(), strict=True):
            for skip in range(0, size, _LARGEST_REQUEST):
                requests.append((offset + skip, out[skip : min(skip + _LARGEST_REQUEST, size)]))
            out = out[size:]
        map_overlapping(lambda request: self._get(*request), requests)

    @abc.abstractmethod
    def _get(self, offset: int, out: memoryview) -> None:
        """Fills `out` with one request."""

    def local_path(self) -> str:
        return self._downloads.path_of(self)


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
