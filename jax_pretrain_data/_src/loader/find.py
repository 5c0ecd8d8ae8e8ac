"""Finds the steps and rows that hold a record or a source, without reading any step.

It inverts each stage in turn: the plan gives the record's rows in each epoch, the shuffle gives their draws,
and the mixture gives the draws' positions in the run.
"""

import bisect
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jax_pretrain_data._src.core.counting import divide_up, groups
from jax_pretrain_data._src.core.errors import ConfigError, quoted, suggest
from jax_pretrain_data._src.corpus.exclude import NO_HASH, no_file, no_record, record_hashes, two_files
from jax_pretrain_data._src.corpus.shard_list import tidy
from jax_pretrain_data._src.loader.run import Run
from jax_pretrain_data._src.order.schedule import MAX_POSITION, Period
from jax_pretrain_data._src.packing.packed import holders, records_of
from jax_pretrain_data._src.packing.rows import Rows

_MOST_EPOCHS = 10**7


class Found(NamedTuple):
    file: str  # as traces give it
    stored: int | None  # the record's number in its source, unless the run does not read it
    is_selected: bool
    stop: int
    places: list[tuple[int, int]]  # each one's step and row


def find(run: Run, source: str, file: str, record: int, stop: int | None) -> Found:
    number = _source_number(run, source)
    path, stored, records = _records(run.sources[number], file, record)
    stop = _stop(run, number, stop)
    if run.unopened.unknown_from < stop:
        run.unopened.check_all()
    places: set[tuple[int, int]] = set()
    periods = [period for period in run.schedule.periods if period.step < stop]
    for planned in records:  # There are several only where a list of files or lines names a record twice.
        holders_at = {}  # by length of row
        for period, end in zip(periods, [*(period.step for period in periods[1:]), stop], strict=False):
            dealt = run.schedule.regrouped_with(end - 1).stop  # A row may come before its own step.
            last = min(period.position_of(dealt), run.schedule.end or MAX_POSITION)
            first_draw = int(period.mixture.before(period.position).draws[number])
            stop_draw = int(period.mixture.before(max(period.position, last)).draws[number])
            if first_draw < stop_draw:
                rows = run.sources_at[period.length][number]
                if period.length not in holders_at:
                    holders_at[period.length] = holders(rows, planned)
                epochs = np.arange(first_draw // len(rows), divide_up(stop_draw, len(rows)))
                draws = run.streams[period.length].orders[number].draws_of(*holders_at[period.length](epochs))
                in_period = draws[(first_draw <= draws) & (draws < stop_draw)]
                places.update(_places(run, period, number, in_period, last))
    return Found(path, stored, bool(records), stop, sorted(place for place in places if place[0] < stop))


def next_rows_of(run: Run, source: str, first_step: int) -> tuple[int, list[int]]:
    """The first step from `first_step` on that has rows of a source, and their numbers in its batch."""
    number, schedule, step = _source_number(run, source), run.schedule, first_step
    last = schedule.periods[-1]
    end = schedule.steps or last.step + (MAX_POSITION - 1 - last.position) // last.shape.rows

    def rows_before(stop: int) -> int:
        return schedule.cursors_after(stop).given[number]

    while step < end:
        drawn = run.streams[schedule.period(step).length].draw(step)
        if rows := np.flatnonzero(drawn.sources == number).tolist():
            return step, rows
        step += 1
        if step < end and step == schedule.regrouped_with(step).start:
            # Skip to the source's next draw. `regroup` may deal that to any step of its window.
            following = bisect.bisect(
                range(end), rows_before(step), step, key=lambda own: rows_before(own + 1)
            )
            step = schedule.regrouped_with(following).start if following < end else end
    raise ConfigError(f"source: {source!r} has no row at step {first_step:,} or later. Try an earlier step.")


def _source_number(run: Run, source: str) -> int:
    if source not in run.names:
        raise ConfigError(f"source: there is no source {quoted(source)}. {suggest(source, run.names)}")
    run.unopened.check_source(source)
    return run.names.index(source)


def record_hash(rows: Rows, stored: int | None) -> int:
    """What an `exclude` entry needs to tell a record from another that takes its number."""
    made_of = records_of(rows)
    assert made_of
    collection = made_of[0].stored
    if stored is None or collection.shard_list.has_a_file_a_record:
        return NO_HASH
    shard, _ = collection.shard_list.parts.find(stored)
    return int(record_hashes(collection, shard, np.array([stored]))[0])


def _records(rows: Rows, file: str, record: int) -> tuple[str, int | None, list[int]]:
    """The file's whole path, the record's number in the source, and its numbers in the plan, if any."""
    if order := rows.own_order:
        raise ConfigError(
            f"source: {rows.context.name!r} has {order.name}, which `find` cannot invert. Look through "
            f"`trace`, or {order.alternative}."
        )
    if not (made_of := records_of(rows)):
        raise ConfigError(f"source: {rows.context.name!r} gives no rows here, so `find` has none to search.")
    (collection, used), name = made_of, tidy(file)
    shard_list = collection.shard_list
    if not (files := shard_list.named({name}).get(name)):
        raise ConfigError(f"file: {no_file(name, {rows.context.name: shard_list})}")
    if len(paths := sorted({shard_list.paths[index] for index in files})) > 1:
        raise ConfigError(f"file: {two_files(name, paths)}")
    _, stored = shard_list.records_at(files, np.array([min(max(record, -1), MAX_POSITION)]))
    if not len(stored):
        if record >= 0 and not shard_list.has_every_record(files):
            return paths[0], None, []
        raise ConfigError(f"record: {no_record(paths[0], record)}")
    planned = [number for number in collection.numbers_of(stored).tolist() if number in used]
    return paths[0], int(stored[0]), planned


def _stop(run: Run, source: int, given: int | None) -> int:
    ends = [end for end in (given, run.schedule.steps) if end is not None]
    if not ends:
        raise ConfigError("stop: this run is endless, so it is required. Give the step before which to look.")
    if (stop := min(ends)) < 0 or run.schedule.period(stop).position_of(stop) >= MAX_POSITION:
        raise ConfigError(f"stop: got {stop}, but it must be a step from 0, within 2**53 rows.")
    if (epochs := run.schedule.cursors_after(stop).epochs[source]) > _MOST_EPOCHS:
        raise ConfigError(
            f"stop: the source has {epochs:,.0f} epochs before step {stop:,}, but at most {_MOST_EPOCHS:,} "
            "can be listed. Lower it."
        )
    return stop


def _places(run: Run, period: Period, source: int, draws: np.ndarray, last: int) -> Iterator[tuple[int, int]]:
    positions = period.mixture.positions_of(source, draws, last)
    stream = run.streams[period.length]
    steps, rows = stream.steps_of(period, positions), (positions - period.position) % period.shape.rows
    for step, own in groups(steps) if stream.is_rearranged else ():
        drawn = stream.draw(step)
        slots = np.flatnonzero(drawn.sources == source)
        rows[own] = slots[(drawn.draws[slots] == draws[own, None]).argmax(axis=1)]
    return zip(steps.tolist(), rows.tolist(), strict=True)
