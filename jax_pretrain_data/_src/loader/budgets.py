"""Refuses, before its first step, a run that would repeat data.

That is a run that passes a source's `max_epochs`, or whose change of length restarts a source's epoch. Both
follow from the schedule alone.
"""

import bisect
import decimal
import math
from collections.abc import Callable, Sequence

from jax_pretrain_data._src.core.checks import Checks
from jax_pretrain_data._src.core.errors import ConfigError, logger, quoted
from jax_pretrain_data._src.loader.settings import Settings
from jax_pretrain_data._src.order.schedule import MAX_POSITION, Period, Schedule
from jax_pretrain_data._src.order.weights import members
from jax_pretrain_data._src.packing.packed import PackedRows
from jax_pretrain_data._src.packing.rows import Rows

_ROUND_DOWN = decimal.Context(prec=3, rounding=decimal.ROUND_DOWN)
_HALVINGS = 30


def check_max_epochs(settings: Settings, schedule: Schedule, make: Callable[[Settings], Schedule]) -> None:
    """Refuses a run that reads a source too often. `make` schedules other settings, to find a fix."""
    limits = {name: source.max_epochs for name, source in settings.own_sources.items() if source.max_epochs}
    if not limits:
        return
    names, end = list(settings.sources), _last_step(schedule)
    at_the_end = dict(zip(names, schedule.cursors_after(end).epochs.tolist(), strict=True))
    name = next((name for name, limit in limits.items() if at_the_end[name] > limit), None)
    if name is None:
        return
    limit, number = limits[name], names.index(name)

    def exceeds(schedule: Schedule, steps: int) -> bool:
        return bool(schedule.cursors_after(steps).epochs[number] > limit)

    step = bisect.bisect_left(range(end), True, key=lambda step: exceeds(schedule, step + 1))
    if schedule.steps is None and number in schedule.periods[-1].mixture.rule.sources:
        total, fix = "and never ends", "End it with `tokens` or `steps`, drop the source in a stage"
    else:
        total = f"and reaches {at_the_end[name]:,.3f}"
        stage = schedule.period(step).stage.weights_stage
        fix = _lower_weight(settings, name, stage, lambda other: not exceeds(make(other), end))
    if any(number in schedule.restarted(period) for period in schedule.periods_in_run()):
        total += ", counting the epoch that a change of length cuts short as a whole one"
    raise ConfigError(
        f"sources.{name}.max_epochs: it is {limit:g}, but the run passes that at step {step:,} {total}. "
        f"{fix}, or raise max_epochs."
    )


def _last_step(schedule: Schedule) -> int:
    last = schedule.periods[-1]
    return schedule.steps or last.step + (MAX_POSITION - 1 - last.position) // last.shape.rows


def _lower_weight(settings: Settings, name: str, stage: int | None, fits: Callable[[Settings], bool]) -> str:
    """Advice with the highest weight, in this stage or at the top, with which the whole run fits."""
    weights = settings.weights if stage is None else settings.stages[stage].weights
    if weights is None or sum(map(bool, weights.values())) == 1:
        return "Shorten the run" if settings.epochs else "Shorten the run, give other sources more weight"
    (key,) = (key for key, group in members(weights, settings.sources).items() if name in group)
    low, high = 0.0, float(weights[key])
    for _ in range(_HALVINGS):
        middle = (low + high) / 2
        rounded = float(_ROUND_DOWN.create_decimal(middle))
        if fits(settings.with_weights(stage, weights | {key: rounded})):
            low = middle
        else:
            high = middle
    where = "weights" if stage is None else f"stages.{stage}.weights"
    if not low:
        return f"No weight of {quoted(key)} in {where} fits. Lower it in the other stages too"
    return f"Lower {quoted(key)} in {where} to {float(_ROUND_DOWN.create_decimal(low)):g} or less"


def warn_if_max_length_is_idle(rows: Rows) -> None:
    """Warns at the start, since the order cannot be changed by the time that a stage needs it."""
    wants_blocks = isinstance(rows, PackedRows) and rows.keys.max_length and rows.keys.method == "concat"
    if wants_blocks and not rows.token_blocks:
        logger.warning(
            "Source %r has a shuffle_window, which decides its order in place of packing.max_length. "
            "A later change of length would restart its epoch, and be refused.",
            rows.context.name,
        )


def check_restarts(schedule: Schedule, sources: Sequence[Rows], checks: Checks) -> None:
    """Refuses a change of length at which a source would give up the rest of its epoch."""
    for period in schedule.periods_in_run():
        restarted = [sources[number] for number in schedule.restarted(period)]
        if refused := [rows for rows in restarted if not rows.context.checks.allows("restart_epoch")]:
            names = quoted([rows.context.name for rows in refused])
            fix = _how_to_carry_on(refused[0], schedule, period)
            checks.report(
                "restart_epoch",
                f"stages: with rows of {period.length} tokens at step {period.step:,}, {names} would start "
                "the next epoch, so some tokens would come twice before others have come. "
                f"{fix}, or give such sources a weight of 0 from there.",
            )


def _how_to_carry_on(rows: Rows, schedule: Schedule, period: Period) -> str:
    name = rows.context.name
    if schedule.restarts_chain(period):
        return "Sources that come one after another begin again with the first. Set `weights` or `shuffle`"
    if not isinstance(rows, PackedRows) or rows.keys.method != "concat":
        return f"Only concat carries on, under packing.max_length, and {name!r} is not. Keep one length"
    if rows.locality:
        return f"A shuffle_window, its own or its format's, decides the order of {name!r}. Keep one length"
    if rows.keys.max_length:
        return f"{name!r} has fewer tokens than packing.max_length. Keep one length"
    longest = math.lcm(*(other.length for other in schedule.periods))
    return f"To carry on, set packing.max_length to {longest} before the run's first step"
