"""The schedule, which finds any step's rows by arithmetic on the stages.

A run is one stream of rows, and a row's *position* is its place in that stream. Each stage starts a *period*:
steps with one batch size, length and mixture. A period knows its first position and how far each source had
got by then, so no step depends on replaying an earlier one.
"""

import bisect
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Annotated, NamedTuple, Self

import numpy as np
import pydantic

from jax_pretrain_data._src.core.counting import divide_up
from jax_pretrain_data._src.core.errors import ConfigError
from jax_pretrain_data._src.core.options import WRITTEN_COUNT, Count, Options, Size
from jax_pretrain_data._src.order.mixture import Chained, Interleaved, lowest_terms
from jax_pretrain_data._src.order.shuffle import Geometry
from jax_pretrain_data._src.order.weights import Weights, shared_out

MAX_POSITION = 2**53
Regroup = Annotated[int, pydantic.Field(gt=0, le=1024)]  # steps, whose rows' costs every host holds at once


@dataclasses.dataclass(frozen=True, kw_only=True)
class Stage(Options):
    """A change from one step on. What it leaves out stays as it was.

    Attributes:
        step: The first step that it affects.
        tokens: In place of `step`: it starts after this many tokens. Skipped batches do not count.
        batch_size: The new rows per batch.
        length: The new tokens per row. Not with `epochs`.
        accumulation_steps: The new leading axis.
        weights: The new shares, for every source that had one. Each source continues where it was.
        skip: How many batches, of the new size, to jump over once.
        regroup: The new `micro_batch.regroup`; 1 turns it off.
    """

    step: Count | None = None
    tokens: Annotated[Count, WRITTEN_COUNT] | None = None
    batch_size: Size | None = None
    length: Size | None = None
    accumulation_steps: Size | None = None
    weights: Weights | None = None
    skip: Count = 0
    regroup: Regroup | None = None

    def _validate(self) -> None:
        if self.step is None and self.tokens is None:
            raise ConfigError("step: this key is required, or `tokens` in its place. Add one.")
        if self.step is not None and self.tokens is not None:
            raise ConfigError("tokens: it says when the stage starts, as `step` does. Keep one of the two.")


class BatchShape(NamedTuple):
    rows: int
    accumulation_steps: int | None


class ResolvedStage(NamedTuple):
    """What holds from a stage on, with all that it inherits from the stages before it and from the run."""

    number: int | None  # in `stages`, or None for the run's own keys
    written: Stage
    shape: BatchShape
    length: int | None  # None until a stage sets one
    weights: Weights | None
    weights_stage: int | None  # the `number` of the stage that gave `weights`
    regroup: int = 1

    def followed_by(self, number: int, stage: Stage) -> "ResolvedStage":
        rows, steps = self.shape
        shape = BatchShape(stage.batch_size or rows, stage.accumulation_steps or steps)
        weights = (stage.weights, number) if stage.weights else (self.weights, self.weights_stage)
        length, regroup = stage.length or self.length, stage.regroup or self.regroup
        return ResolvedStage(number, stage, shape, length, *weights, regroup)


class Cursors(NamedTuple):
    """How far each source has got, in rows of the length at which it was last in the mixture."""

    lengths: np.ndarray  # that length, or -1 if it has not been in any
    sizes: np.ndarray  # of an epoch
    windows: np.ndarray  # as in `Geometry`
    draws: np.ndarray
    given: np.ndarray  # rows of any length, not counting those that a change of length skipped

    @classmethod
    def at_start(cls, sources: int) -> Self:
        return cls(*(np.full(sources, value, np.int64) for value in (-1, 1, 1, 0, 0)))

    @property
    def epochs(self) -> np.ndarray:
        return self.draws / self.sizes

    def advanced(self, sources: np.ndarray, counts: np.ndarray) -> Self:
        more = np.zeros_like(self.draws)
        more[sources] = counts
        return self._replace(draws=self.draws + more, given=self.given + more)

    def at_length(self, length: int, sources: np.ndarray, geometries: Sequence[Geometry]) -> Self:
        """The cursors once `sources` have this length. A source that changes skips the rest of its window.

        >>> first = np.array([0])
        >>> short = Cursors.at_start(1).at_length(4, first, [Geometry(size=800, window=8)])
        >>> short.advanced(first, np.array([11])).at_length(8, first, [Geometry(400, 4)]).draws.tolist()
        [8]
        """
        lengths, sizes, windows = self.lengths.copy(), self.sizes.copy(), self.windows.copy()
        lengths[sources] = length
        sizes[sources], windows[sources] = np.array(geometries)[:, :2].T
        epochs, places = np.divmod(self.draws, self.sizes)
        windows_begun = (places + self.windows - 1) // self.windows
        moved = epochs * sizes + np.minimum(windows_begun * windows, sizes)
        draws = np.where(lengths == self.lengths, self.draws, moved)
        return self._replace(lengths=lengths, sizes=sizes, windows=windows, draws=draws)


@dataclasses.dataclass(frozen=True)
class Mixture:
    """A mixture that starts at `position`, with the sources at `cursors`."""

    rule: Interleaved | Chained
    position: int
    cursors: Cursors

    def deal(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        members, draws = self.rule.deal(positions - self.position)
        sources = self.rule.sources[members]
        return sources, self.cursors.draws[sources] + draws

    def positions_of(self, source: int, draws: np.ndarray, stop: int) -> np.ndarray:
        """The positions of these draws of a source, which must all lie before position `stop`."""
        index = self.rule.sources.tolist().index(source)
        own_draws = draws - self.cursors.draws[source]
        return self.position + self.rule.positions_of(index, own_draws, stop - self.position)

    def before(self, position: int) -> Cursors:
        return self.cursors.advanced(self.rule.sources, self.rule.counts(position - self.position))


@dataclasses.dataclass(frozen=True)
class Period:
    """The steps from one stage to the next."""

    step: int
    position: int  # of its first row, after the skip
    tokens: int  # in the batches before it, counting padding
    length: int  # 0 if rows are not of tokens
    stage: ResolvedStage
    mixture: Mixture

    @property
    def shape(self) -> BatchShape:
        return self.stage.shape

    @property
    def skip(self) -> int:
        return self.stage.written.skip

    def position_of(self, step: int) -> int:
        return self.position + (step - self.step) * self.shape.rows

    def tokens_before(self, step: int) -> int:
        return self.tokens + (step - self.step) * self.shape.rows * self.length

    def step_after(self, tokens: int) -> int:
        """The first step with so many tokens before it, if this period were to last."""
        return self.step + divide_up(tokens - self.tokens, self.shape.rows * self.length)


class Schedule:
    """A run's periods, one for each of `stages`, and where it ends. Other keywords are the config's.

    Args:
        repeats: The `repeat` of every source, in the order written.
        geometries: For each length, the geometry of each source that is drawn from at that length.
    """

    def __init__(
        self,
        repeats: Mapping[str, float],
        geometries: Mapping[int, Mapping[str, Geometry]],
        stages: Sequence[ResolvedStage],
        *,
        length: int,
        shuffle: bool,
        epochs: int | None,
        steps: int | None,
        tokens: int | None,
        remainder: str,
    ) -> None:
        self.packing_length, self._geometries, self._shuffle = length, geometries, shuffle
        self._names = list(repeats)
        self._numbers = {name: number for number, name in enumerate(repeats)}
        self.sizes = {  # the rows of an epoch with their repeats, at each length
            length: {name: size_with(repeats[name], geometry.size) for name, geometry in drawn.items()}
            for length, drawn in geometries.items()
        }
        self.periods: list[Period] = []
        for stage in stages:
            self.periods.append(self._next_period(stage))
        self._first_steps = [period.step for period in self.periods]
        # The position after the last row.
        self.end = epochs * sum(self.sizes[length].values()) if epochs else None
        ends = [
            steps,
            tokens and self._steps_with(tokens),
            self.end and self._steps_until(self.end, remainder),
        ]
        self.steps = min(filter(None, ends), default=None)

    def _next_period(self, stage: ResolvedStage) -> Period:
        before = self.periods[-1] if self.periods else None
        step = _first_step(stage.written, stage.number, before) if before else 0
        position, tokens = (before.position_of(step), before.tokens_before(step)) if before else (0, 0)
        if (first_position := position + stage.written.skip * stage.shape.rows) >= MAX_POSITION:
            raise ConfigError(f"stages: the one at step {step} lies beyond 2**53 rows. Lower it.")
        length = stage.length or self.packing_length
        mixture = self._mixture(before, position, length, stage.weights)
        return Period(step, first_position, tokens, length, stage, mixture)

    def _mixture(self, before: Period | None, position: int, length: int, weights: Weights | None) -> Mixture:
        if before and before.length == length and before.stage.weights is weights:
            return before.mixture
        sizes = self.sizes[length]
        rule: Interleaved | Chained
        if weights is None and not self._shuffle and len(sizes) > 1:
            rule = Chained(sizes, self._numbers)
        else:
            shares = lowest_terms(shared_out(weights, self._numbers, sizes) if weights else sizes)
            # Restating the weights changes nothing, so the mixture does not start afresh.
            if before and (before.length, before.mixture.rule.shares) == (length, shares):
                return before.mixture
            rule = Interleaved(shares, self._numbers)
        cursors = before.mixture.before(position) if before else Cursors.at_start(len(self._names))
        geometries = [self._geometries[length][self._names[source]] for source in rule.sources]
        return Mixture(rule, position, cursors.at_length(length, rule.sources, geometries))

    def _steps_with(self, tokens: int) -> int:
        after = bisect.bisect_left(self.periods, tokens, key=lambda period: period.tokens)
        return self.periods[after - 1].step_after(tokens)

    def _steps_until(self, end: int, remainder: str) -> int:
        for period, next_step in zip(self.periods, [*self._first_steps[1:], None], strict=True):
            whole, left = divmod(max(0, end - period.position), period.shape.rows)
            steps = period.step + whole
            if left and remainder == "pad":
                steps += 1
            if next_step is None or period.position_of(next_step) >= end:
                break
        if not steps and period.skip:
            raise ConfigError(f"stages: skipping {period.skip} batches passes all {end:,} rows. Skip fewer.")
        if not steps:
            raise ConfigError(
                f"remainder: 'drop' leaves no batch, since the data has {end:,} rows and batch_size is "
                f"{period.shape.rows}. Use 'pad', or a smaller batch_size."
            )
        return steps

    def period(self, step: int) -> Period:
        """The period that `step` falls in, whether or not the run lasts that long."""
        return self.periods[bisect.bisect_right(self._first_steps, step) - 1]

    def regrouped_with(self, step: int) -> range:
        """The window of steps whose rows `regroup` deals together with those of `step`.

        A stage or the run's end cuts a window short. A padded batch is alone, so that it stays the last.
        """
        after = bisect.bisect_right(self._first_steps, step)
        period = self.periods[after - 1]
        start = step - (step - period.step) % period.stage.regroup
        stops = [start + period.stage.regroup, *self._first_steps[after : after + 1], self.steps]
        if self.end:
            stops.append(period.step + (self.end - period.position) // period.shape.rows)
        stop = min(stop for stop in stops if stop is not None)
        return range(start, stop) if step < stop else range(step, step + 1)

    def sources_from(self, step: int) -> set[str]:
        """The sources that have weight at `step` or later, whether or not the run lasts that long."""
        periods = self.periods[bisect.bisect_right(self._first_steps, step) - 1 :]
        return {name for period in periods for name in period.mixture.rule.shares}

    def length(self) -> int:
        if self.steps is None:
            raise TypeError("This loader is endless, so it has no length. Set `epochs`, `steps` or `tokens`.")
        return self.steps

    def check(self, step: int) -> None:
        if step < 0 or (self.steps is not None and step >= self.steps):
            raise IndexError(f"There is no step {step}: the run has {self.steps or 'endless'} steps, from 0.")
        if self.period(step).position_of(step + 1) >= MAX_POSITION:
            raise IndexError(f"Step {step} lies beyond 2**53 rows.")

    def position_after(self, steps: int) -> int:
        """How many rows the first `steps` steps take, skipped ones included and filler left out."""
        position = self.period(steps - 1).position_of(steps) if steps else 0
        return min(position, self.end or MAX_POSITION)

    def cursors_after(self, steps: int) -> Cursors:
        """How far each source has got after the first `steps` steps."""
        mixture = self.period(max(0, steps - 1)).mixture
        return mixture.before(max(mixture.position, self.position_after(steps)))

    def periods_in_run(self) -> list[Period]:
        return [period for period in self.periods if self.steps is None or period.step < self.steps]

    def passed_over(self, period: Period) -> np.ndarray:
        """The share of an epoch that each source loses to a change of length, as this period starts."""
        if not period.step or period.mixture is self.period(period.step - 1).mixture:
            return np.zeros(len(self._names))
        return period.mixture.cursors.epochs - self.cursors_after(period.step).epochs

    def restarted(self, period: Period) -> list[int]:
        """The sources that lose the rest of their epoch at a change of length, as without `max_length`."""
        is_restarted = self.passed_over(period) > 0
        if self.steps is not None and is_restarted.any():  # One that is never drawn again repeats nothing.
            is_restarted &= self.cursors_after(self.steps).given > period.mixture.cursors.given
        geometries, sources = self._geometries[period.length], np.flatnonzero(is_restarted).tolist()
        restarted = {source for source in sources if not geometries[self._names[source]].whole_blocks}
        if self.restarts_chain(period):
            restarted.add(int(period.mixture.rule.sources[0]))
        return sorted(restarted)

    def restarts_chain(self, period: Period) -> bool:
        """Whether sources that come one after another go back to the first, before the last has ended."""
        before = self.period(max(0, period.step - 1))
        if period.mixture is before.mixture or not isinstance(period.mixture.rule, Chained):
            return False
        rows = period.mixture.position - before.mixture.position
        return rows % sum(self.sizes[before.length].values()) > 0


def size_with(repeat: float, rows: int) -> int:
    """The rows that a source counts as, wherever sizes decide shares."""
    return max(1, round(rows * repeat))


def _first_step(stage: Stage, number: int | None, before: Period) -> int:
    step = stage.step or (before.step_after(stage.tokens) if stage.tokens else 0)
    if step <= before.step:
        given = f"step: {step}" if stage.tokens is None else f"tokens: {stage.tokens:,}"
        tokens = "" if stage.tokens is None else f", which has {before.tokens:,} tokens before it"
        raise ConfigError(
            f"stages.{number}.{given} does not come after step {before.step}{tokens}. "
            "List stages in order, one for each step."
        )
    return step
