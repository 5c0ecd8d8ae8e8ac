"""The arithmetic of `order/shuffle.py`. What a key gives is permanent.

The kernels lie apart from their classes, so that a change to a source's code does not compile them again.
"""

import numpy as np

from jax_pretrain_data._src.core.compiling import brief_kernel, kernel
from jax_pretrain_data._src.core.random import fold, permute, unpermute


@brief_kernel
def rows_in_blocks(
    draws: np.ndarray, members: np.ndarray, geometries: np.ndarray, keys: np.ndarray, shuffles: bool
) -> tuple[np.ndarray, np.ndarray]:
    """The epoch and row of each draw, given each member's `Geometry` and its keys for rows and blocks."""
    epochs, rows = np.empty(len(draws), np.int64), np.empty(len(draws), np.int64)
    for i in range(len(draws)):
        member = members[i]
        size, window, block_rows, whole_blocks = geometries[member]
        epoch, row = divmod(draws[i], size)
        if shuffles:
            start = row - row % window
            key = fold(keys[member, 0] ^ np.uint64(start), epoch)
            row = start + permute(row - start, min(window, size - start), key)
            if row < whole_blocks * block_rows:
                block, within = divmod(row, block_rows)
                row = permute(block, whole_blocks, fold(keys[member, 1], epoch)) * block_rows + within
        epochs[i], rows[i] = epoch, row
    return epochs, rows


@kernel
def draws_in_blocks(
    epochs: np.ndarray, rows: np.ndarray, geometry: np.ndarray, keys: np.ndarray
) -> np.ndarray:
    """The inverse of `rows_in_blocks` for one shuffled source."""
    (size, window, block_rows, whole_blocks), (key, block_key) = geometry, keys
    draws = np.empty(len(rows), np.int64)
    for i in range(len(rows)):
        block, within = divmod(rows[i], block_rows)
        if block < whole_blocks:
            block = unpermute(block, whole_blocks, fold(block_key, epochs[i]))
        place = block * block_rows + within
        start = place - place % window
        rank = unpermute(place - start, min(window, size - start), fold(key ^ np.uint64(start), epochs[i]))
        draws[i] = epochs[i] * size + start + rank
    return draws


@brief_kernel
def window_of(draw: int, size: int, lanes: int, window: int) -> tuple[int, int, int]:
    """The start and stop, among its epoch's `size` rows, of a draw's window, and the draw's rank in it.

    >>> [window_of(draw, 7, 2, 2) for draw in range(7)]
    [(0, 2, 0), (4, 6, 0), (0, 2, 1), (4, 6, 1), (2, 4, 0), (6, 7, 0), (2, 4, 1)]
    """
    rank, lane = divmod(draw % size, lanes)
    each, longer = divmod(size, lanes)
    lane_start = lane * each + min(lane, longer)
    start = lane_start + rank - rank % window
    return start, min(start + window, lane_start + each + (lane < longer)), rank % window


@brief_kernel
def rows_in_lanes(
    draws: np.ndarray,
    sizes: tuple[int, int, int],
    key: np.uint64,
    epoch: int,
    block_order: tuple[np.ndarray, np.ndarray],
    rows: np.ndarray,
) -> int:
    """Sets the `rows` of one epoch's draws. Returns the epoch of a row that is still -1, or else -1.

    Args:
        sizes: The rows of an epoch, the lanes, and the rows of a window.
        block_order: The first row of each block in this epoch's order, and their bounds once joined.
    """
    (size, lanes, window), (first_rows, bounds), other = sizes, block_order, -1
    for i in range(len(draws)):
        if 0 <= draws[i] - epoch * size < size:
            start, stop, rank = window_of(draws[i], size, lanes, window)
            place = start + permute(rank, stop - start, fold(key ^ np.uint64(start), epoch))
            block = np.searchsorted(bounds, place, side="right") - 1
            rows[i] = first_rows[block] + place - bounds[block]
        elif rows[i] < 0:
            other = draws[i] // size
    return other


@brief_kernel
def first_draws(draws: np.ndarray, size: int, lanes: int, window: int) -> np.ndarray:
    """The first draw of each window that `draws` are in. Neighbours in one window give it once."""
    firsts, count = np.empty(len(draws), np.int64), 0
    for draw in draws:
        first = draw - window_of(draw, size, lanes, window)[2] * lanes
        if not count or firsts[count - 1] != first:
            firsts[count] = first
            count += 1
    return firsts[:count]


@kernel
def draws_in_lanes(
    epochs: np.ndarray, places: np.ndarray, sizes: tuple[int, int, int], key: np.uint64
) -> np.ndarray:
    """The inverse of `rows_in_lanes`, given each row's place once its epoch's blocks are joined."""
    (size, lanes, window), draws = sizes, np.empty(len(places), np.int64)
    each, longer = divmod(size, lanes)
    for i in range(len(places)):
        lane = max(places[i] // (each + 1), (places[i] - longer) // each)
        lane_start = lane * each + min(lane, longer)
        start = places[i] - (places[i] - lane_start) % window
        stop = min(start + window, lane_start + each + (lane < longer))
        rank = unpermute(places[i] - start, stop - start, fold(key ^ np.uint64(start), epochs[i]))
        draws[i] = epochs[i] * size + (start - lane_start + rank) * lanes + lane
    return draws
