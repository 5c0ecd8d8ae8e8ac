"""Joins the schedule, the shuffles and balancing: which row of which source fills each slot of a batch.

A *slot* is a row's place in this host's arrays, and a *pick* is a slot with the epoch and row that fill it.
`Stream.draw` gives each slot's source and draw, and a `Picker` turns those into picks.

Under `regroup`, the rows of a window of steps are sorted by cost and cut into batches, which come in random
order. `balance` then orders each batch. So `micro_batch.size` never decides which step a row is in.
"""

import functools
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from jax_pretrain_data._src.core.counting import groups
from jax_pretrain_data._src.core.random import permutation
from jax_pretrain_data._src.core.spec import FILLER
from jax_pretrain_data._src.order.balance import balance
from jax_pretrain_data._src.order.costs import Costs
from jax_pretrain_data._src.order.schedule import Period, Schedule
from jax_pretrain_data._src.order.shuffle import Order, order_of
from jax_pretrain_data._src.packing.rows import Picks, Rows
from jax_pretrain_data._src.storage.block_cache import BlockCache

_STEPS_HELD = 32  # A window counts as at most so many, and the cache of windows holds three times that.


class Drawn(NamedTuple):
    """For some rows of a batch, each one's index in `sources` (or `FILLER`) and its draw."""

    sources: np.ndarray
    draws: np.ndarray


class Balance(NamedTuple):
    micro_batch_size: int
    of: Literal["tokens", "attention"]
    key: np.uint64  # orders the steps of a window


class Picker:
    """Turns draws into picks for readers, each of which builds the rows of one or more sources.

    Args:
        readers: The numbers of each reader's sources. A source with a `shuffle_window` is read alone.
        orders: Each reader's order.
    """

    def __init__(self, readers: Sequence[Sequence[int]], orders: Sequence[Order]) -> None:
        self.orders = orders
        # One more than there are sources, so that `FILLER`, which is -1, finds itself.
        self._readers, self._members = np.full((2, 1 + sum(map(len, readers))), FILLER)
        for reader, members in enumerate(readers):
            self._readers[members], self._members[members] = reader, range(len(members))

    def picks(self, drawn: Drawn) -> list[tuple[int, Picks]]:
        members = self._members[drawn.sources]
        return [
            (reader, self.orders[reader].pick(slots, drawn.draws[slots], members[slots]))
            for reader, slots in groups(self._readers[drawn.sources])
            if reader != FILLER
        ]


class Stream:
    """The batches of the steps that have one length. `epochs` has each source's count, if any."""

    def __init__(
        self,
        sources: Sequence[Rows],
        schedule: Schedule,
        epochs: Sequence[int | None],
        balance: Balance | None,
    ) -> None:
        self._sources, self._schedule, self._balance = sources, schedule, balance
        self.orders = list(map(order_of, sources, epochs))
        self._by_source = Picker([[number] for number in range(len(sources))], self.orders)
        self._lanes = np.array([order.lanes for order in self.orders])
        self._has_lanes = bool(self._lanes.max() > 1)
        self.is_rearranged = balance is not None or self._has_lanes  # Only that needs other hosts' rows.
        self.costs: Costs | None = None
        if balance:
            self.costs = Costs(sources, self.orders, power=1 if balance.of == "tokens" else 2)
            regroup = functools.partial(_regroup, schedule, self.costs, balance.key)
            self._windows = BlockCache(regroup, lambda steps: min(len(steps), _STEPS_HELD), 3 * _STEPS_HELD)

    def draw(self, step: int, rows: np.ndarray | None = None) -> Drawn:
        """What fills `rows` of a step's batch, by default all of them."""
        period = self._schedule.period(step)
        needed = np.arange(period.shape.rows) if rows is None or self.is_rearranged else rows
        positions, costs = period.position_of(step) + needed, None
        if self.costs and len(window := self._schedule.regrouped_with(step)) > 1:
            positions, costs = (batches[step - window.start] for batches in self._windows.get([window])[0])
        sources, draws = period.mixture.deal(positions)
        order = self._by_lane(sources, draws) if self._has_lanes else None
        if self._schedule.end is not None:
            sources = np.where(positions < self._schedule.end, sources, FILLER)
        if self._balance and self.costs:
            costs = self.costs.of(sources, draws) if costs is None else costs
            order = balance(costs, self._balance.micro_batch_size)
        if order is None:
            return Drawn(sources, draws)
        own = order if rows is None else order[rows]
        return Drawn(sources[own], draws[own])

    def steps_of(self, period: Period, positions: np.ndarray) -> np.ndarray:
        """The step whose batch holds each of these positions of a period."""
        steps = period.step + (positions - period.position) // period.shape.rows
        for step, own in groups(steps) if period.stage.regroup > 1 else ():
            if len(window := self._schedule.regrouped_with(step)) > 1:
                dealt, _ = self._windows.get([window])[0]
                steps[own] = [window[np.argwhere(dealt == position)[0, 0]] for position in positions[own]]
        return steps

    def _by_lane(self, sources: np.ndarray, draws: np.ndarray) -> np.ndarray:
        """The order that gives each lane its own slice of the batch. Other rows stay about where they are."""
        lanes, rows = self._lanes[sources], len(sources)
        # Both are doubled, so that the middle of a row or of a slice is a whole number.
        middle_of_slice = (2 * (draws % lanes) + 1) * rows // lanes
        middle_of_row = 2 * np.arange(rows) + 1
        return np.where(lanes > 1, middle_of_slice, middle_of_row).argsort(kind="stable")

    def picks(self, drawn: Drawn) -> list[tuple[int, Picks]]:
        """The rows that each source has to build."""
        return self._by_source.picks(drawn)

    def picker(self, readers: Sequence[Sequence[int]]) -> Picker:
        """A `Picker` for readers of these sources."""
        orders = [
            Order(*(self._sources[source] for source in members)) if members[1:] else self.orders[members[0]]
            for members in readers
        ]
        return Picker(readers, orders)


def _regroup(schedule: Schedule, costs: Costs, key: np.uint64, steps: range) -> tuple[np.ndarray, np.ndarray]:
    """For each step of a window, the positions of its rows and their costs. What a key gives is permanent."""
    period = schedule.period(steps.start)
    positions = np.arange(period.position_of(steps.start), period.position_of(steps.stop))
    work = costs.of(*period.mixture.deal(positions))
    batches = work.argsort(kind="stable").reshape(len(steps), -1)[permutation(len(steps), key, steps.start)]
    return positions[batches], work[batches]
