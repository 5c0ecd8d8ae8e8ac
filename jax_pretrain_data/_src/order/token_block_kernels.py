"""The arithmetic of the order under `max_length` (`order/token_blocks.py`). What a key gives is permanent."""

import numpy as np

from jax_pretrain_data._src.core.compiling import brief_kernel, kernel
from jax_pretrain_data._src.core.random import fold, permute, unpermute


@brief_kernel
def rows_in_blocks(
    draws: np.ndarray, members: np.ndarray, geometry: np.ndarray, keys: np.ndarray, block_keys: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The epoch and row of each draw.

    Args:
        geometry: For each member, the rows of an epoch, a window and a block, and its number of whole blocks.
            With one window and no whole block, the order is that of `shuffled_rows`.
    """
    epochs, rows = np.empty(len(draws), np.int64), np.empty(len(draws), np.int64)
    for i in range(len(draws)):
        member = members[i]
        size, window, block_rows, whole_blocks = geometry[member]
        epoch, place = divmod(draws[i], size)
        start = place - place % window
        key = fold(keys[member] ^ np.uint64(start), epoch)
        block, within = divmod(start + permute(place - start, min(window, size - start), key), block_rows)
        if block < whole_blocks:
            block = permute(block, whole_blocks, fold(block_keys[member], epoch))
        epochs[i], rows[i] = epoch, block * block_rows + within
    return epochs, rows


@kernel
def draws_in_blocks(
    epochs: np.ndarray, rows: np.ndarray, geometry: np.ndarray, key: np.uint64, block_key: np.uint64
) -> np.ndarray:
    """The inverse of `rows_in_blocks` for one source, and so of `shuffled_rows`."""
    (size, window, block_rows, whole_blocks), draws = geometry, np.empty(len(rows), np.int64)
    for i in range(len(rows)):
        block, within = divmod(rows[i], block_rows)
        if block < whole_blocks:
            block = unpermute(block, whole_blocks, fold(block_key, epochs[i]))
        place = block * block_rows + within
        start = place - place % window
        rank = unpermute(place - start, min(window, size - start), fold(key ^ np.uint64(start), epochs[i]))
        draws[i] = epochs[i] * size + start + rank
    return draws
