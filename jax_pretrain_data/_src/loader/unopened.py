"""Sources that failed to open, which a run survives as long as no step needs them."""

import math
from collections.abc import Mapping

from jax_pretrain_data._src.core.spec import Batch
from jax_pretrain_data._src.corpus.context import Context
from jax_pretrain_data._src.order.schedule import Period, Schedule
from jax_pretrain_data._src.order.weights import groups_in_use
from jax_pretrain_data._src.packing.rows import IdleRows, Picks, Rows


class UnopenedRows(IdleRows):
    """Stands in for a source that failed to open, with the fields of one that opened."""

    def __init__(self, like: Rows, length: int | None, context: Context, error: Exception) -> None:
        super().__init__(like, length, context)
        self._error = error

    def __len__(self) -> int:
        return 2**40  # With so many rows, no source passes its `max_epochs` on account of this guess.

    @property
    def token_blocks(self) -> tuple[int, int]:
        return 1, len(self)  # Nor is this one refused for restarting its epoch.

    def read(self, picks: Picks, out: Batch) -> None:
        raise self._error.with_traceback(None)


class Unopened:
    """Which steps need the sources that failed to open, and so raise their `errors`.

    Every step of a period that gives one weight does, so that all hosts stop at the same step. If its size
    decides shares, all later steps do too, since nobody knows how far the other sources have got.
    """

    def __init__(self, errors: Mapping[str, Exception], schedule: Schedule, names: list[str]) -> None:
        self.errors, self._schedule = errors, schedule
        self.unknown_from: float = math.inf  # the first step whose shares an unknown size decides
        self._needed: dict[int, str] = {}  # a source, by the first step of a period
        sizing = None
        for period in schedule.periods if errors else ():
            groups = groups_in_use(schedule.weights(period), names)
            shared = (name for group in groups if len(group) > 1 for name in group)
            drawn = errors.keys() & period.mixture.rule.shares  # A validation set draws from none.
            if sizing := sizing or next((name for name in shared if name in drawn), None):
                self.unknown_from = min(self.unknown_from, period.step)
            if name := sizing or self.drawn_in(period):
                self._needed[period.step] = name

    def drawn_in(self, period: Period) -> str | None:
        """One of these sources that has weight in a period."""
        return next((name for name in self.errors if name in period.mixture.rule.shares), None)

    def check_source(self, name: str) -> None:
        if name in self.errors:
            raise self.errors[name].with_traceback(None)

    def check_step(self, step: int) -> None:
        if self._needed and (name := self._needed.get(self._schedule.period(step).step)):
            self.check_source(name)

    def check_all(self) -> None:
        """For whoever describes the whole run."""
        for name in self.errors:
            self.check_source(name)
