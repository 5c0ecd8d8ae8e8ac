"""The order under `packing.max_length`, whose windows hold the same tokens at every length of row."""

from typing import NamedTuple

import numpy as np

from jax_pretrain_data._src.order.shuffle import Order
from jax_pretrain_data._src.order.token_block_kernels import rows_in_blocks
from jax_pretrain_data._src.packing.rows import Picks, Rows

_WINDOWS = 100  # It decides the order, so it can never change.


class Geometry(NamedTuple):
    """How an epoch of a source is divided, at one length."""

    size: int  # in rows, like the next two
    window: int  # Another length can only take over between windows.
    block_rows: int = 1
    whole_blocks: int = 0


def geometry_of(rows: Rows) -> Geometry:
    if rows.token_blocks is None:
        return Geometry(len(rows), len(rows))
    block_rows, whole_blocks = rows.token_blocks
    blocks_a_window = max(1, whole_blocks // _WINDOWS) if rows.context.shuffle else 1
    return Geometry(len(rows), blocks_a_window * block_rows, block_rows, whole_blocks)


class TokenBlockOrder(Order):
    """Each epoch permutes the whole blocks, and then the rows within each window of 1% of them.

    The block that is not whole comes last, so that every window starts at a multiple of `max_length`.
    """

    def __init__(self, *members: Rows) -> None:
        super().__init__(*members)
        self._geometry = np.array([geometry_of(rows) for rows in members])
        self._block_keys = np.array([rows.context.key("blocks") for rows in members])

    def pick(self, slots: np.ndarray, draws: np.ndarray, members: np.ndarray) -> Picks:
        epochs, rows = rows_in_blocks(draws, members, self._geometry, self._keys, self._block_keys)
        return Picks(slots, epochs, rows, members)


def order_without_locality(*members: Rows) -> Order:
    has_blocks = members[0].context.shuffle and any(rows.token_blocks for rows in members)
    return TokenBlockOrder(*members) if has_blocks else Order(*members)
