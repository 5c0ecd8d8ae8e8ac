"""The shuffles, which turn a source's draws into its rows. Each epoch gives every row once.

A draw is the number of rows that a source gave before this one, so it names an epoch and a place in it.
`Order` permutes an epoch's rows, and `WindowedOrder` mixes only a few blocks at a time, for storage that is
slow to read at random. Both work out any draw without the ones before it, and both can be inverted.
"""

import collections
import functools
import math
import zlib
from typing import Any, NamedTuple

import numpy as np

from jax_pretrain_data._src.core.counting import divide_up, groups, running_total
from jax_pretrain_data._src.core.random import ORDER_VERSION, permutation
from jax_pretrain_data._src.corpus.selection import Locality
from jax_pretrain_data._src.order import shuffle_kernels as kernels
from jax_pretrain_data._src.packing.rows import Picks, Rows

_WINDOWS_PER_EPOCH = 100  # It decides the order, so it can never change.


class Geometry(NamedTuple):
    """How an epoch of a source is divided, at one length of row."""

    size: int  # in rows, like the next two
    window: int  # Another length can only take over between windows.
    block_rows: int = 1
    whole_blocks: int = 0


def geometry_of(rows: Rows, scale: float = 1) -> Geometry:
    """Under `packing.max_length`, a block is that many tokens. Otherwise the epoch is a single window.

    With `scale`, the rows are a sample of a source that is so many times as large.
    """
    size = math.ceil(scale * len(rows))
    if rows.token_blocks is None:
        return Geometry(size, size)
    block_rows, whole_blocks = rows.token_blocks[0], int(scale * rows.token_blocks[1])
    blocks_per_window = max(1, whole_blocks // _WINDOWS_PER_EPOCH) if rows.context.shuffle else 1
    return Geometry(size, blocks_per_window * block_rows, block_rows, whole_blocks)


class Order:
    """The order of each of `members`, which are sources that are read together.

    A shuffled epoch permutes the whole blocks, if there are any, and then the rows within each window. The
    partial block comes last, so that a window holds the same tokens at every length of row.
    """

    lanes = 1

    def __init__(self, *members: Rows) -> None:
        self._geometries = np.array([geometry_of(rows) for rows in members])
        self._keys = np.array([[rows.context.key("order"), rows.context.key("blocks")] for rows in members])
        self._shuffles = members[0].context.shuffle and not members[0].own_order

    @property
    def cache_key(self) -> list[Any]:
        """All that decides the order. Its random keys stand for the seed and the source's name."""
        return [ORDER_VERSION, self._geometries.tolist(), self._keys.tolist(), self._shuffles]

    def pick(self, slots: np.ndarray, draws: np.ndarray, members: np.ndarray) -> Picks:
        """The epoch and row of each draw. `members` says whose draw it is."""
        epochs, rows = kernels.rows_in_blocks(draws, members, self._geometries, self._keys, self._shuffles)
        return Picks(slots, epochs, rows, members)

    def draws_of(self, epochs: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """The inverse of `pick`, for the first member."""
        if not self._shuffles:
            return epochs * self._geometries[0, 0] + rows
        return kernels.draws_in_blocks(epochs, rows, self._geometries[0], self._keys[0])

    def upcoming(self, draws: np.ndarray) -> Picks | None:
        """A row from each block that should load in the background while `draws` are read."""
        return None


class WindowedOrder(Order):
    """An order that touches few blocks at a time, and knows which come next.

    Each epoch puts the blocks in a random order, and cuts that into equal *lanes*, each of which feeds its
    own slice of the batch. Consecutive draws go to consecutive lanes. A lane is read a window at a time, and
    the rows within a window are permuted. Without shuffling there is one lane, and nothing is permuted.
    """

    def __init__(self, rows: Rows, locality: Locality, epochs: int | None) -> None:
        super().__init__(rows)
        self._epochs, self._size, self._blocks = epochs, len(rows), locality.blocks
        self.lanes = min(locality.lanes, self._size) if self._shuffles else 1
        # Windows are made even: a short last one would mix little, and leave no time to load the next.
        rows_per_lane = divide_up(self._size, self.lanes)
        windows_per_lane = divide_up(rows_per_lane, locality.window)
        self._sizes = self._size, self.lanes, divide_up(rows_per_lane, windows_per_lane)
        self._key, block_key = self._keys[0]
        self._block_order = functools.lru_cache(maxsize=4)(
            functools.partial(_block_order, locality.blocks, block_key if self._shuffles else None)
        )
        # Each lane's latest windows. Threads near a boundary ask about both of its sides in any order.
        self._entered = [collections.deque[int](maxlen=2) for _ in range(self.lanes)]

    @property
    def cache_key(self) -> list[Any]:
        return [*super().cache_key, self._sizes, zlib.crc32(self._blocks.data)]

    def pick(self, slots: np.ndarray, draws: np.ndarray, members: np.ndarray) -> Picks:
        if not self._shuffles:
            return super().pick(slots, draws, members)
        epochs, rows = draws // self._size, np.full(len(draws), -1)
        epoch = int(epochs[0]) if len(draws) else -1
        while epoch >= 0:
            epoch = kernels.rows_in_lanes(
                draws, self._sizes, self._key, epoch, self._block_order(epoch), rows
            )
        return Picks(slots, epochs, rows, members)

    def draws_of(self, epochs: np.ndarray, rows: np.ndarray) -> np.ndarray:
        if not self._shuffles:
            return super().draws_of(epochs, rows)
        block_starts = self._blocks[self._blocks.searchsorted(rows, side="right") - 1]
        places = rows - block_starts  # within their blocks, and then among all the blocks once joined
        for epoch, own in groups(epochs):
            first_rows, bounds = self._block_order(epoch)
            by_row = first_rows.argsort()
            places[own] += bounds[by_row[first_rows.searchsorted(block_starts[own], sorter=by_row)]]
        return kernels.draws_in_lanes(epochs, places, self._sizes, self._key)

    def upcoming(self, draws: np.ndarray) -> Picks | None:
        current = sorted(set(kernels.first_draws(draws, *self._sizes).tolist()))
        if len(current) > 2 * self.lanes:  # A batch spans whole windows, so there is nothing to get ahead of.
            return None
        entered = [first for first in current if first not in tuple(self._entered[first % self.lanes])]
        for first in entered:
            self._entered[first % self.lanes].append(first)
        epochs, rows = [], []
        for first in (*entered, *map(self._next_window, entered)):
            if (epoch := first // self._size) == self._epochs:
                continue
            start, stop, _ = kernels.window_of(first, *self._sizes)
            first_rows, bounds = self._block_order(epoch)
            blocks = np.arange(bounds.searchsorted(start, side="right") - 1, bounds.searchsorted(stop))
            rows.append(first_rows[blocks])
            epochs.append(np.full(len(blocks), epoch))
        return Picks.of(np.concatenate(rows), np.concatenate(epochs)) if rows else None

    def _next_window(self, first: int) -> int:
        """The first draw of the window that next feeds the same slice of the batch."""
        size, lanes, window = self._sizes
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
    locality = rows.locality
    return WindowedOrder(rows, locality, epochs) if locality else Order(rows)
