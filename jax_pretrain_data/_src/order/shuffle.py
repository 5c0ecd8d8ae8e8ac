"""From a source's draws to its rows: each epoch gives every row once, in an order of its own."""

import numpy as np

from jax_pretrain_data._src.core.random import shuffled_rows
from jax_pretrain_data._src.packing.rows import Picks, Rows


class Order:
    """Stored order, or a permutation of all rows, for each of some sources that are read together."""

    lanes = 1

    def __init__(self, *members: Rows) -> None:
        self._sizes = np.array([len(rows) for rows in members])
        self._keys = np.array([rows.context.key("order") for rows in members])
        self._shuffles = members[0].context.shuffle and not members[0].own_order

    def pick(self, slots: np.ndarray, draws: np.ndarray, members: np.ndarray) -> Picks:
        epochs, rows = shuffled_rows(draws, members, self._sizes, self._keys, self._shuffles)
        return Picks(slots, epochs, rows, members)

    def upcoming(self, draws: np.ndarray) -> Picks | None:
        """Rows that stand for the blocks to load in the background while `draws` are read."""
        return None
