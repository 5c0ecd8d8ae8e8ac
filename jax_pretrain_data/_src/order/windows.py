"""A shuffle for storage that is slow to read at random."""

import collections
import functools

import numpy as np

from jax_pretrain_data._src.core.counting import divide_up, groups, running_total
from jax_pretrain_data._src.core.random import permutation
from jax_pretrain_data._src.corpus.selection import Locality
from jax_pretrain_data._src.order.shuffle import Order
from jax_pretrain_data._src.order.token_block_kernels import draws_in_blocks
from jax_pretrain_data._src.order.token_blocks import geometry_of, order_without_locality
from jax_pretrain_data._src.order.window_kernels import draws_in_windows, first_draws, pick_rows, window_of
from jax_pretrain_data._src.packing.rows import Picks, Rows


class WindowedOrder(Order):
    """An order that touches few blocks at a time, and knows which come next.

    Each epoch puts the blocks in a random order, and gives each lane an equal stretch of that. Consecutive
    draws go to consecutive lanes. A lane goes along its stretch a window at a time, and permutes the rows
    within each window. Without shuffling there is one lane, and nothing is permuted.
    """

    def __init__(self, rows: Rows, locality: Locality, epochs: int | None) -> None:
        super().__init__(rows)
        self._epochs, self._size, self._blocks = epochs, len(rows), locality.blocks
        self.lanes = min(locality.lanes, self._size) if self._shuffles else 1
        # Windows are made even: a short last one would mix little, and leave no time to load the next.
        rows_a_lane = divide_up(self._size, self.lanes)
        windows_a_lane = divide_up(rows_a_lane, locality.window)
        self._geometry = self._size, self.lanes, divide_up(rows_a_lane, windows_a_lane)
        block_key = rows.context.key("blocks") if self._shuffles else None
        self._block_order = functools.lru_cache(maxsize=4)(
            functools.partial(_block_order, locality.blocks, block_key)
        )
        # Each lane's latest windows. Threads near a boundary ask about both of its sides in any order.
        self._entered = collections.defaultdict[int, collections.deque[int]](
            functools.partial(collections.deque, maxlen=2)
        )

    def pick(self, slots: np.ndarray, draws: np.ndarray, members: np.ndarray) -> Picks:
        if not self._shuffles:
            return super().pick(slots, draws, members)
        epochs, rows = draws // self._size, np.full(len(draws), -1)
        epoch = int(epochs[0]) if len(draws) else -1
        while epoch >= 0:
            epoch = pick_rows(draws, self._geometry, self._keys[0], epoch, self._block_order(epoch), rows)
        return Picks(slots, epochs, rows, members)

    def draws_of(self, epochs: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """The inverse of `pick` when shuffling."""
        block_starts = self._blocks[self._blocks.searchsorted(rows, side="right") - 1]
        places = rows - block_starts  # within their blocks, and then among all the blocks once joined
        for epoch, own in groups(epochs):
            first_rows, bounds = self._block_order(epoch)
            by_row = first_rows.argsort()
            places[own] += bounds[by_row[first_rows.searchsorted(block_starts[own], sorter=by_row)]]
        return draws_in_windows(epochs, places, self._geometry, self._keys[0])

    def upcoming(self, draws: np.ndarray) -> Picks | None:
        current = sorted(set(first_draws(draws, *self._geometry).tolist()))
        if len(current) > 2 * self.lanes:  # A batch spans whole windows, so there is nothing to get ahead of.
            return None
        entered = [first for first in current if first not in tuple(self._entered[first % self.lanes])]
        for first in entered:
            self._entered[first % self.lanes].append(first)
        epochs, rows = [], []
        for first in (*entered, *map(self._next_window, entered)):
            if (epoch := first // self._size) == self._epochs:
                continue
            start, stop, _ = window_of(first, *self._geometry)
            first_rows, bounds = self._block_order(epoch)
            blocks = np.arange(bounds.searchsorted(start, side="right") - 1, bounds.searchsorted(stop))
            rows.append(first_rows[blocks])
            epochs.append(np.full(len(blocks), epoch))
        if not rows:
            return None
        return Picks.of(np.concatenate(rows), np.concatenate(epochs))

    def _next_window(self, first: int) -> int:
        """The first draw of the window that next feeds the same slice of the batch."""
        size, lanes, window = self._geometry
        next_epoch = first - first % size + size
        return min(first + window * lanes, next_epoch + (first - next_epoch) % lanes)


def _block_order(blocks: np.ndarray, key: np.uint64 | None, epoch: int) -> tuple[np.ndarray, np.ndarray]:
    """The blocks in one epoch's order: their first rows, and their bounds once they are joined."""
    if key is None:
        return blocks, blocks
    order = permutation(len(blocks) - 1, key, epoch)
    return blocks[order], running_total(np.diff(blocks)[order])


def order_of(rows: Rows, epochs: int | None = None) -> Order:
    """A source's order. Nothing is read ahead beyond the run's `epochs`."""
    if locality := rows.locality:
        return WindowedOrder(rows, locality, epochs)
    return order_without_locality(rows)


def draws_of(source: Rows, epochs: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """The draw at which `order_of(source)` picks each row in its epoch."""
    context = source.context
    if not context.shuffle:
        return epochs * len(source) + rows
    if source.locality:
        return WindowedOrder(source, source.locality, None).draws_of(epochs, rows)
    geometry = np.array(geometry_of(source))
    return draws_in_blocks(epochs, rows, geometry, context.key("order"), context.key("blocks"))
