"""From a record back to the rows that hold it, for each plan."""

import bisect
from collections.abc import Callable

import numpy as np

from jax_pretrain_data._src.core.counting import divide_up, running_total
from jax_pretrain_data._src.corpus.records import Collection
from jax_pretrain_data._src.packing.best_fit import BestFit
from jax_pretrain_data._src.packing.best_fit_kernels import bins_of_ranks
from jax_pretrain_data._src.packing.concat import Concat
from jax_pretrain_data._src.packing.packed import PackedRows
from jax_pretrain_data._src.packing.piece_table import BuiltStretch
from jax_pretrain_data._src.packing.piece_tables import PIECE_VALUES
from jax_pretrain_data._src.packing.plain import PlainRows
from jax_pretrain_data._src.packing.rows import Picks, Rows
from jax_pretrain_data._src.packing.window_plans import moves_in

# From some epochs to the epoch and number of each row that holds a record in them. One may come twice.
Holders = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]


def records_of(rows: Rows) -> tuple[Collection, range] | None:
    """What the rows are made of, and which of those they use. None where another system cuts the rows."""
    if isinstance(rows, PackedRows):
        return rows.documents, rows.plan.selection.records
    return (rows.records, rows.selection.records) if isinstance(rows, PlainRows) else None


def holders(rows: Rows, record: int) -> Holders:
    """`record` is one of those that the rows use."""
    if isinstance(rows, PackedRows) and isinstance(rows.plan, Concat):
        return _in_concat(rows.plan, record)
    if isinstance(rows, PackedRows) and isinstance(rows.plan, BestFit):
        return _in_best_fit(rows.plan, record)

    def record_in(row: int) -> int:
        if isinstance(rows, PackedRows):
            return rows.plan.records_in_blocks(Picks.of(np.array([row])))[0]
        return rows.stable_ids(np.array([row]))[0]

    same_in_every_epoch = _equal_range(range(len(rows)), record, record_in)
    return lambda epochs: _each_with_each(epochs, same_in_every_epoch)


def _equal_range(places: range, value: object, key: Callable[[int], object]) -> np.ndarray:
    """Those of `places` whose `key`, which ascends, is `value`."""
    start = bisect.bisect_left(places, value, key=key)  # type: ignore[call-overload]
    return np.array(places[start : bisect.bisect_right(places, value, start, key=key)], np.int64)  # type: ignore[call-overload]


def _each_with_each(epochs: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return epochs.repeat(len(values)), np.tile(values, len(epochs))


def _in_concat(plan: Concat, record: int) -> Holders:
    (first,), (length,) = plan.documents.lengths.find(np.array([record]))
    tokens = plan.tokens

    def find(epochs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        starts = (first - plan.first_tokens(epochs)) % len(tokens)
        # The record that an epoch starts in has its beginning at the epoch's end.
        stops = np.append(np.minimum(starts + length, len(tokens)), starts + length - len(tokens))
        starts = np.append(starts, np.zeros_like(epochs))
        counts = np.where(starts < stops, divide_up(stops, plan.length) - starts // plan.length, 0)  # type: ignore[arg-type]
        rows = (starts // plan.length - running_total(counts)[:-1]).repeat(counts) + np.arange(counts.sum())
        return np.tile(epochs, 2).repeat(counts), rows

    return find


def _in_best_fit(plan: BestFit, record: int) -> Holders:
    window = next(number for number, blocks in enumerate(plan.windows) if _place_in(blocks, record))
    ranks = _ranks(plan, list(plan.parts.stretches(window)), record)
    moves = moves_in(plan.window_plan(window))

    def find(epochs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        epochs, each = _each_with_each(epochs, ranks)
        return epochs, bins_of_ranks(moves, each, epochs, plan.context.key("partners"), plan.context.shuffle)

    return find


def _place_in(blocks: np.ndarray, record: int) -> tuple[int, int] | None:
    """A key that sorts records in the order of `blocks`, or None if they lack this one."""
    holding = np.flatnonzero((blocks[:, 0] <= record) & (record < blocks[:, 1]))
    return (int(holding[0]), record) if len(holding) else None


def _ranks(plan: BestFit, stretches: list[BuiltStretch], record: int) -> np.ndarray:
    """The places of a record's pieces among all those of its window."""
    number, own = next((n, one) for n, one in enumerate(stretches) if _place_in(one.blocks, record))
    own_counts = np.zeros(len(own.counts), np.int64)
    _, lengths = plan.documents.lengths.find(np.array([record]))
    place = plan.overlong.placer(lengths, record, 0, plan.overlong.rule(drops_empty=True))
    place(own_counts, np.empty((0, PIECE_VALUES), np.int64))

    def place_of_piece(piece: int) -> object:
        return _place_in(own.blocks, plan.table.record_of(own.part, piece))

    counts = np.array([one.counts for one in stretches], np.int64)
    ranks = [np.zeros(0, np.int64)]
    for short in np.flatnonzero(own_counts).tolist():
        start = own.first + int(own.counts[:short].sum())
        as_long = range(start, start + int(own.counts[short]))
        found = _equal_range(as_long, _place_in(own.blocks, record), place_of_piece)
        ranks.append(counts[:, :short].sum() + counts[:number, short].sum() + found - start)
    return np.concatenate(ranks)
