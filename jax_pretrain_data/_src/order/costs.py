"""Each row's cost, for `balance`, which has every host weigh all the rows of a batch.

Costs are fetched by draw, a chunk of consecutive draws at a time. Where they follow from what is in memory, a
chunk is computed. Where each row would take a read, `prepare` stores a table of them in the order of drawing,
so a chunk takes one request. A source's table depends on no weight or batch size. It has parts that double in
size, so it reaches at most twice as far as a run needs. Past its end, each row is read.
"""

import functools
from collections.abc import Iterator, Sequence

import numpy as np

from jax_pretrain_data._src.core.counting import groups
from jax_pretrain_data._src.core.errors import logger
from jax_pretrain_data._src.core.limits import LIMITS
from jax_pretrain_data._src.derived import Entry, EntryWriter
from jax_pretrain_data._src.order.shuffle import Order
from jax_pretrain_data._src.packing.rows import Picks, Rows
from jax_pretrain_data._src.storage.block_cache import BlockCache
from jax_pretrain_data._src.storage.overlap import map_overlapping

COST_BYTES = 8
_SPARE_CHUNKS = 64  # for prefetch threads, which are at different steps


def parts_holding(draws: range) -> Iterator[range]:
    """The parts of a table that hold these draws.

    >>> list(parts_holding(range(20_000, 40_000)))
    [range(16384, 32768), range(32768, 65536)]
    """
    draw, (smallest, largest) = draws.start, LIMITS.cost_part_draws
    while draw < draws.stop:
        size = min(max(smallest, (1 << draw.bit_length()) // 2), largest)
        draw += size - draw % size
        yield range(draw - size, draw)


class SourceCosts:
    """The costs of one source's draws: the sum of each row's segment lengths to some `power`."""

    def __init__(self, rows: Rows, order: Order, power: int) -> None:
        self.rows, self._order, self._power = rows, order, power
        self._key = rows.work_key and [rows.work_key, order.cache_key, power]
        self.has_table = bool(self._key)
        self._entries: dict[range, Entry | None] = {}  # of the parts looked for; None if one is not stored

    def of(self, draws: np.ndarray) -> np.ndarray:
        """The costs of these draws, without the table."""
        return self.rows.work(self._picks(draws), self._power)

    def chunk(self, number: int) -> np.ndarray:
        """The costs of a chunk of draws. It is empty if that would take a read for each row."""
        first, count = number * LIMITS.cost_chunk_draws, LIMITS.cost_chunk_draws
        if not self.has_table:
            return self.of(np.arange(first, first + count))
        (part,) = parts_holding(range(first, first + count))
        if part not in self._entries:
            # Building a part here would stall a step, on every host.
            self._entries[part] = found if (found := self.part_entry(part)).find() else None
        if not (entry := self._entries[part]):
            return np.zeros(0, np.int64)
        offsets, sizes = COST_BYTES * np.array([[first - part.start], [count]])
        return entry.read_ranges(offsets, sizes).view(np.int64)

    def part_entry(self, part: range) -> Entry:
        context, key = self.rows.context, [self._key, part.start, part.stop]
        build = functools.partial(self._write, part)
        return context.cache.entry("row-costs", key, build, of=f"source {context.name!r}")

    def _write(self, part: range, writer: EntryWriter) -> None:
        count = len(part) // LIMITS.cost_chunk_draws
        picks = [self._picks(draws) for draws in np.split(np.arange(part.start, part.stop), count)]
        _, epochs, rows, _ = map(np.concatenate, zip(*picks, strict=True))
        costs = np.empty(len(part), np.int64)
        for some in np.split(np.lexsort((rows, epochs)), count):  # In stored order, rows share their reads.
            costs[some] = self.rows.work(Picks.of(rows[some], epochs[some]), self._power)
        writer.write(costs)

    def _picks(self, draws: np.ndarray) -> Picks:
        return self._order.pick(np.arange(len(draws)), draws, np.zeros_like(draws))


class Costs:
    """The costs of the draws of a run's sources, at one length of row. Any thread may ask."""

    def __init__(self, sources: Sequence[Rows], orders: Sequence[Order], power: int) -> None:
        costs = [SourceCosts(rows, order, power) for rows, order in zip(sources, orders, strict=True)]
        self.by_source = costs
        self._chunks = BlockCache[tuple[int, int], np.ndarray](
            lambda key: costs[key[0]].chunk(key[1]), lambda key: 1, 2 * len(costs) + _SPARE_CHUNKS
        )
        self._without_table: str | None = None  # a source whose rows have had to be read
        self._has_warned = False

    def of(self, sources: np.ndarray, draws: np.ndarray) -> np.ndarray:
        """The cost of each draw of these sources. Filler, whose source is negative, costs nothing."""
        chunks, places = np.divmod(draws, LIMITS.cost_chunk_draws)
        costs, count = np.zeros(len(draws), np.int64), len(self.by_source)

        def look_up(group: tuple[int, np.ndarray]) -> None:
            (number, source), own = divmod(group[0], count), group[1]
            if len(chunk := self._chunks.get([(source, number)])[0]):
                costs[own] = chunk[places[own]]
            else:
                costs[own] = self.by_source[source].of(draws[own])
                self._without_table = self.by_source[source].rows.context.name

        by_chunk = groups(np.where(sources < 0, -1, chunks * count + sources))
        map_overlapping(look_up, [group for group in by_chunk if group[0] >= 0])
        return costs

    def warn_if_unprepared(self) -> None:
        """For a host that builds only some rows of a batch."""
        if self._without_table and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "The cache lacks the row costs of source %r this far into the run, so for `balance` every "
                "host reads the lengths of the whole batch. Set `steps` or `tokens`, and run `prepare`.",
                self._without_table,
            )
