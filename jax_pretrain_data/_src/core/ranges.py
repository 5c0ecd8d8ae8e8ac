"""Copies of byte ranges, and the checksummed pages that cached streams are stored in."""

import numpy as np

from jax_pretrain_data._src.core.compiling import brief_kernel, kernel
from jax_pretrain_data._src.core.counting import last_at_most
from jax_pretrain_data._src.core.random import fold

# Small pages let a read verify just the bytes around it, so opening a large cache reads nothing.
PAGE = 512
PAYLOAD = PAGE - 8
_WORDS = PAGE // 4 - 2


@kernel
def copy(source: np.ndarray, target: np.ndarray) -> None:
    """`target[:] = source`, which Numba would compile with a temporary and a division per element."""
    for i in range(len(target)):
        target[i] = source[i]


@brief_kernel
def locate_in_parts(bounds: np.ndarray, rows: np.ndarray, row_bytes: int) -> tuple[np.ndarray, np.ndarray]:
    """The part and byte offset of each row of a table whose part n starts at row `bounds[n]`."""
    parts, offsets = np.empty(len(rows), np.int64), np.empty(len(rows), np.int64)
    for i in range(len(rows)):
        if not 0 <= rows[i] < bounds[-1]:
            raise IndexError("There is no such record.")
        parts[i] = last_at_most(bounds, rows[i])
        offsets[i] = (rows[i] - bounds[parts[i]]) * row_bytes
    return parts, offsets


@brief_kernel
def total_within(offsets: np.ndarray, sizes: np.ndarray, limit: int) -> int:
    """The sum of `sizes`, or -1 if a range reaches outside [0, limit)."""
    total = 0
    for i in range(len(offsets)):
        if offsets[i] < 0 or sizes[i] < 0 or sizes[i] > limit - offsets[i]:
            return -1
        total += sizes[i]
    return total


@kernel
def copy_ranges(source: np.ndarray, offsets: np.ndarray, sizes: np.ndarray, out: np.ndarray) -> None:
    """Joins the ranges of `source` in `out`."""
    at = 0
    for i in range(len(offsets)):
        copy(source[offsets[i] : offsets[i] + sizes[i]], out[at : at + sizes[i]])
        at += sizes[i]


@kernel
def place_ranges(joined: np.ndarray, offsets: np.ndarray, sizes: np.ndarray, out: np.ndarray) -> None:
    """The inverse of `copy_ranges`: spreads consecutive pieces of `joined` over ranges of `out`."""
    at = 0
    for i in range(len(offsets)):
        copy(joined[at : at + sizes[i]], out[offsets[i] : offsets[i] + sizes[i]])
        at += sizes[i]


@kernel
def _checksum(words: np.ndarray, key: np.uint64, page: int) -> np.uint64:
    """A sum with distinct odd weights: it sees any changed word and any swap of two."""
    total = fold(key, page)
    for i in range(_WORDS):
        total += np.uint64(words[i]) * np.uint64(np.uint32((2 * i + 1) * 0x9E3779B1))
    return total


@kernel
def seal_pages(payload: np.ndarray, key: np.uint64, first_page: int) -> np.ndarray:
    """Cuts `payload` into pages, each ending in a checksum of its bytes, its number and `key`."""
    count = (len(payload) + PAYLOAD - 1) // PAYLOAD
    pages = np.zeros(count * PAGE, np.uint8)
    words, sums = pages.view(np.uint32), pages.view(np.uint64)
    for page in range(count):
        piece = payload[page * PAYLOAD : (page + 1) * PAYLOAD]
        copy(piece, pages[page * PAGE : page * PAGE + len(piece)])
        sums[(page + 1) * (PAGE // 8) - 1] = _checksum(words[page * (PAGE // 4) :], key, first_page + page)
    return pages


@brief_kernel
def covering_pages(offsets: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The stored byte ranges of the pages that hold each range of the payload."""
    stored_offsets, stored_sizes = np.zeros(len(offsets), np.int64), np.zeros(len(offsets), np.int64)
    for i in range(len(offsets)):
        if sizes[i]:
            stored_offsets[i] = offsets[i] // PAYLOAD * PAGE
            stored_sizes[i] = ((offsets[i] + sizes[i] - 1) // PAYLOAD + 1) * PAGE - stored_offsets[i]
    return stored_offsets, stored_sizes


@kernel
def unseal_pages(
    pages: np.ndarray,
    starts: np.ndarray,
    keys: np.ndarray,
    offsets: np.ndarray,
    sizes: np.ndarray,
    out: np.ndarray,
) -> bool:
    """Joins ranges of the payload in `out`. False if a page is damaged.

    Args:
        pages: Whole pages, among which each range's `covering_pages` begin at its byte of `starts`.
    """
    words, sums, at = pages.view(np.uint32), pages.view(np.uint64), 0
    for i in range(len(offsets)):
        start, page, skip, left = starts[i], offsets[i] // PAYLOAD, offsets[i] % PAYLOAD, sizes[i]
        while left:
            if sums[(start + PAYLOAD) // 8] != _checksum(words[start // 4 :], keys[i], page):
                return False
            count = min(left, PAYLOAD - skip)
            copy(pages[start + skip :], out[at : at + count])
            start, page, skip, left, at = start + PAGE, page + 1, 0, left - count, at + count
    return True


def sealed_size(payload: int) -> int:
    return (payload + PAYLOAD - 1) // PAYLOAD * PAGE
