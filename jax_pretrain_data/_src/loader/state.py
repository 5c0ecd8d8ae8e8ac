"""The saved state: a step, and a fingerprint of all that decided the rows before it.

The fingerprint has the run's settings, each source that has been drawn from, and the *history*: the batch
sizes, lengths, weights and skips of the steps so far. A config resumes a state if it has the same past,
whatever its future. Otherwise the refusal says what differs, and `loader/advice.py` writes the lines to use.

Under `regroup` the past reaches to the *boundary*, where the last window that has begun ends.

A state has the keys `version`, `step` (of the next batch to be delivered, whatever has been prefetched),
`rows` (taken by the earlier steps, skipped ones included) and `fingerprint`.
"""

import bisect
import functools
import json
import math
import numbers
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from jax_pretrain_data._src.core.errors import ConfigError, quoted
from jax_pretrain_data._src.core.limits import LIMITS
from jax_pretrain_data._src.loader.advice import Advice, Change
from jax_pretrain_data._src.loader.fingerprint import as_json
from jax_pretrain_data._src.loader.run import Run
from jax_pretrain_data._src.order.mixture import Chained
from jax_pretrain_data._src.order.schedule import Schedule, size_with
from jax_pretrain_data._src.storage.file import digest

VERSION = 1

_SHAPE = {
    "version": numbers.Integral,
    "step": numbers.Integral,
    "rows": numbers.Integral,
    "fingerprint": {"settings": Mapping, "history": list, "sources": Mapping},
}
_CHANGE = {
    "step": numbers.Integral,
    "batch_size": numbers.Integral,
    "skip": numbers.Integral,
    "weights": Mapping | list,
}
_COUNTS_OF_A_CHANGE = ("step", "batch_size", "length", "skip", "regroup")
_EARLIER_CHANGES = {"changes": numbers.Integral, "hash": str}
_REGROUP = {"balance": str, "boundary": numbers.Integral}
_SOURCE = {"options": Mapping, "data": str, "counts": Mapping | None}
_ORIGINAL_DATA = (
    "Point it at the original files. If the data has grown, add the new files as a new source in a stage."
)
_SELECTION_KEY = re.compile(r"sources\..*\.(where|sample|lengths|records|fraction)(\.|$)")
_PACKING_DEFAULTS = {"pad_id": 0, "overlong": "error", "shuffle_documents": False}
_LONGEST_ADVICE = 10_000  # characters
_LARGEST_WEIGHT = 10**9  # Nobody would know a larger one for a weight that they wrote.
_KEYS = ("batch_size", "length", "weights", "regroup")


class Checkpoints:
    """Makes a run's states, and checks that a saved one is of the same run."""

    def __init__(self, run: Run) -> None:
        self._run, self._schedule, self._history = run, run.schedule, _History(run.schedule)
        # Later states hold a retired source as it was read, so that it cannot come back with other data.
        self._as_read: dict[str, Mapping[str, Any]] = {}

    def state(self, step: int) -> dict[str, Any]:
        regroup = self._regroup(step)
        given = self._schedule.cursors_after(regroup["boundary"] if regroup else step).given
        drawn_from = [self._run.names[number] for number in np.flatnonzero(given)]
        fingerprint = {
            "settings": self._run.fingerprint.settings,
            **self._history.saved(step),
            **({"regroup": regroup} if regroup else {}),
            "sources": {name: self._as_read.get(name) or self._source(name) for name in drawn_from},
        }
        rows = self._schedule.position_after(step)
        return as_json({"version": VERSION, "step": step, "rows": rows, "fingerprint": fingerprint})

    def restore(self, state: Mapping[str, Any]) -> int:
        """The step to carry on from. A `ConfigError` if the steps before it would now give other rows."""
        _check_is_a_state(state)
        step, saved = int(state["step"]), json.loads(json.dumps(state["fingerprint"], default=_as_plain))
        encoder = self._run.context.encoder
        if encoder and encoder.gives_tokens_of(saved["settings"].get("tokenizer")):
            saved["settings"]["tokenizer"] = encoder.identity
        _check_same_options("", saved["settings"], self._run.fingerprint.settings, ({}, {}))
        regroup = saved.get("regroup") or {"balance": self._run.settings.balance, "boundary": step}
        _check_same("micro_batch.", {"balance": regroup["balance"]}, {"balance": self._run.settings.balance})
        faults, boundary = self._faults(saved), regroup["boundary"]
        in_use = self._schedule.sources_from(step)
        for name, fault in faults.items():
            self._check_can_retire(name, saved["sources"][name], fault, is_in_use=name in in_use)
            if name in in_use and boundary > step:
                raise ConfigError(
                    f"{fault} Step {step:,} is within a window of `regroup`, which needs the source until "
                    f"step {boundary:,}. To retire it, resume a state that was saved between two windows."
                )
        changed = list(faults | dict.fromkeys(sorted(self._run.unopened.errors.keys() - in_use)))
        advice = Advice(self._run, boundary, changed, self._saved_sizes(saved["sources"]))
        cause = None
        if needed := [name for name in faults if name in in_use]:
            cause = (
                f"{faults[needed[0]]} To go on with the source as it is, retire {quoted(needed)} and start "
                "afresh under a new name. Add to `sources` as follows, and replace the other keys:"
            )
        elif self._run.unopened.unknown_from < step:
            cause = (
                f"weights: the sizes of {quoted(list(self._run.unopened.errors))}, which did not open, "
                "decided shares in the saved run. To go on without them, replace these keys:"
            )
        self._history.check(saved, step, boundary, advice, cause)
        self._check_boundary(step, boundary)
        if (lost := self._schedule.position_after(step) - state["rows"]) > 0:
            self._run.context.checks.report(
                "skipped_rows",
                f"epochs: the saved run ended in a padded batch and this one is longer, so the {lost:,} rows "
                "that take the place of that padding would be passed over. Resume from a state before step "
                f"{step:,}. A run with `remainder: drop` can be made longer at any step.",
            )
        self._as_read = {name: saved["sources"][name] for name in faults}
        return step

    def _regroup(self, step: int) -> dict[str, Any] | None:
        """What a state holds besides its history, once any window of `regroup` has begun."""
        if step <= self._history.first_regrouped:
            return None
        boundary = self._schedule.regrouped_with(step - 1).stop
        return {"balance": self._run.settings.balance, "boundary": boundary}

    def _check_boundary(self, step: int, saved: int) -> None:
        """The history is the same, so only a later stage or the run's end can move the boundary."""
        if (regroup := self._regroup(step)) and (now := regroup["boundary"]) != saved:
            fix = "Start no stage, and do not end the run, before it."
            if now > saved:
                fix = (
                    f"To end the window there, add the stage {{step: {self._run.settings.unshrunk(saved)}}}."
                )
            raise ConfigError(
                f"stages: this config would deal a window of `regroup` that has begun up to step {now:,}, so "
                f"rows would be repeated or lost. In the saved run the next boundary is step {saved:,}. {fix}"
            )

    def _source(self, name: str) -> dict[str, Any]:
        self._run.unopened.check_source(name)
        return self._run.fingerprint.source(name)

    def _saved_sizes(self, sources: Mapping[str, Any]) -> dict[str, int]:
        rows = {name: (source.get("counts") or {}).get("rows") for name, source in sources.items()}
        repeats = self._run.settings.repeats
        return {name: size_with(repeats[name], count) for name, count in rows.items() if count}

    def _faults(self, saved: Mapping[str, Any]) -> dict[str, str]:
        """How each source that has been drawn from differs from what was read, if it does."""
        faults = {}
        for name, source in saved["sources"].items():
            if name not in self._run.names:
                raise ConfigError(
                    f"sources.{name}: the saved run drew from this source, but the config lacks it. Put it "
                    "back, even if its files are gone. To stop using it, give it a weight of 0 in a stage."
                )
            try:
                self._check_source(name, source, saved["settings"])
            except ConfigError as fault:
                faults[name] = str(fault)
        return faults

    def _check_can_retire(self, name: str, saved: Mapping[str, Any], fault: str, *, is_in_use: bool) -> None:
        """Weights can restate neither a source's own order nor sources that come one after another."""
        if self._schedule.end and not self._run.settings.epochs:  # Only a source's own order ends by itself.
            raise ConfigError(fault)
        if isinstance(self._schedule.periods[0].mixture.rule, Chained):
            now = self._source(name)
            if is_in_use or any(saved.get(key) != now[key] for key in ("options", "counts")):
                raise ConfigError(
                    f"{fault} Under shuffle: false without weights, its size placed the other sources' rows, "
                    "so a stage can retire it only if its options and counts are the same."
                )
        if is_in_use:
            self._run.unopened.check_source(name)

    def _check_source(self, name: str, saved: Mapping[str, Any], saved_settings: Mapping[str, Any]) -> None:
        if name in self._run.unopened.errors:
            raise ConfigError(f"sources.{name}: it did not open.")
        now = self._run.fingerprint.source(name)
        runs = (saved_settings, self._run.fingerprint.settings)
        _check_same_options(f"sources.{name}.", saved["options"], now["options"], runs)
        contents = set(filter(None, (saved.get("content"), now.get("content"))))  # Old states have none.
        coverages = {str(content).rpartition(":")[0] for content in contents}  # how many files each hashed
        if saved["data"] != now["data"] or len(contents) > len(coverages):
            raise ConfigError(f"sources.{name}: its data is not what the saved run read. {_ORIGINAL_DATA}")
        for unit, count in (saved.get("counts") or {}).items():
            if count != now["counts"].get(unit, count):
                raise ConfigError(
                    f"sources.{name}: its data had {quoted(count)} {unit} in the saved run, and now has "
                    f"{now['counts'][unit]}, so rows would be repeated or lost. It was edited, or is read or "
                    f"tokenised in another way. {_ORIGINAL_DATA}"
                )


def _as_plain(value: Any) -> Any:
    """Checkpointers may give back NumPy's numbers, and mappings of their own."""
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    return dict(value) if isinstance(value, Mapping) else repr(value)


def _check_is_a_state(state: Any) -> None:
    version = state.get("version") if isinstance(state, Mapping) else None
    if isinstance(version, int) and version != VERSION:
        raise ConfigError(f"state: it has format {version}, but this release reads {VERSION}. Upgrade.")
    _check_shape(state, _SHAPE, "state")
    step, fingerprint = state["step"], state["fingerprint"]
    if not 0 <= step < 2**53 or bool(step) != bool(fingerprint["history"]):
        raise ConfigError(f"state.step: {step} does not fit the rest. Pass what get_state() returned.")
    for number, change in enumerate(fingerprint["history"]):
        key = f"state.fingerprint.history.{number}"
        _check_shape(change, _CHANGE, key)
        _check_counts(change["weights"] if isinstance(change["weights"], Mapping) else {}, f"{key}.weights")
        _check_counts({name: change.get(name, 0) for name in _COUNTS_OF_A_CHANGE}, key)
        if not change["weights"]:
            raise _not_of_a_state(change["weights"], f"{key}.weights")
    if "regroup" in fingerprint:
        _check_shape(fingerprint["regroup"], _REGROUP, "state.fingerprint.regroup")
    if "earlier" in fingerprint:
        _check_shape(fingerprint["earlier"], _EARLIER_CHANGES, "state.fingerprint.earlier")
    for name, source in fingerprint["sources"].items():
        _check_shape(source, _SOURCE, f"state.fingerprint.sources.{name}")
        _check_counts(source.get("counts") or {}, f"state.fingerprint.sources.{name}.counts")


def _not_of_a_state(value: Any, key: str) -> ConfigError:
    return ConfigError(
        f"{key}: {quoted(value)} is not part of a loader's state. Pass what get_state() returned."
    )


def _check_counts(counts: Mapping[str, Any], key: str) -> None:
    for name, count in counts.items():
        if not isinstance(count, numbers.Integral) or not 0 <= int(count) < 2**63:
            raise _not_of_a_state(count, f"{key}.{name}")


def _check_shape(value: Any, shape: Any, key: str) -> None:
    if not isinstance(value, Mapping if isinstance(shape, dict) else shape):
        raise _not_of_a_state(value, key)
    if isinstance(shape, dict):
        for name, inner in shape.items():
            _check_shape(value.get(name), inner, f"{key}.{name}")


def _check_same_options(
    prefix: str,
    saved: Mapping[str, Any],
    now: Mapping[str, Any],
    parents: tuple[Mapping[str, Any], Mapping[str, Any]],
) -> None:
    """Refuses options that differ. A `packing` inherits what it omits from its saved or present parent."""
    saved_packing = _packing_in_effect(saved, parents[0])
    packing = _packing_in_effect(now, parents[1])
    # A run that refused overlong records has consumed none, so it may go on to truncate them.
    if (saved_packing["overlong"], packing["overlong"]) == ("error", "truncate"):
        saved_packing["overlong"] = "truncate"
    _check_same(prefix, {**saved, "packing": saved_packing}, {**now, "packing": packing})


def _packing_in_effect(options: Mapping[str, Any], parent: Mapping[str, Any]) -> dict[str, Any]:
    """Writing out a value that held anyway changes no row."""
    packing: dict[str, Any] = dict(_PACKING_DEFAULTS)
    for given in (parent.get("packing"), options.get("packing")):
        if isinstance(given, Mapping):
            packing.update(given)
    return packing


def _check_same(prefix: str, saved: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    for key in {**saved, **now}:
        was, is_now = saved.get(key), now.get(key)
        if isinstance(was, Mapping) and isinstance(is_now, Mapping):
            _check_same(f"{prefix}{key}.", was, is_now)
        elif was != is_now:
            before, after = ("unset" if value is None else quoted(value) for value in (was, is_now))
            change = (
                "differs from the saved run's" if key == "tokenizer" else f"was {before}, and is now {after}"
            )
            raise ConfigError(
                f"{prefix}{key}: it {change}. It decided the rows that the saved run consumed, so change it "
                f"back{_advice_on_stages(prefix + key)}, or start a new run without this state."
            )


def _advice_on_stages(key: str) -> str:
    if _SELECTION_KEY.match(key):
        return " and add the new selection as a new source in a stage"
    return " and set the new `length` in a stage" if key == "packing.length" else ""


class _History:
    """The changes of batch size, length, weights and `regroup` that a schedule makes, and its skips."""

    def __init__(self, schedule: Schedule) -> None:
        self._schedule, self._sizes = schedule, schedule.sizes[schedule.periods[0].length]
        new_lengths = (period.step for period in schedule.periods if period.length != schedule.packing_length)
        self._first_new_length = next(new_lengths, math.inf)
        regrouped = (period.step for period in schedule.periods if period.stage.regroup > 1)
        self.first_regrouped = next(regrouped, math.inf)
        self._changes: list[Change] = []
        for period in schedule.periods:
            change = {"step": period.step, "skip": period.skip} | self._in_force(period.step)
            before = self._changes[-1] if self._changes else {}
            cuts_a_window = (period.step - before.get("step", 0)) % before.get("regroup", 1)
            if period.skip or cuts_a_window or any(change.get(key) != before.get(key) for key in _KEYS):
                self._changes.append(change)
        self._hash_of_first = functools.cache(functools.partial(_hash_of_first, self._changes))

    def _in_force(self, step: int) -> dict[str, Any]:
        period = self._schedule.period(step)
        length = {"length": period.length} if step >= self._first_new_length else {}
        regroup = {"regroup": period.stage.regroup} if period.stage.regroup > 1 else {}
        return {"batch_size": period.shape.rows, "weights": period.mixture.rule.shares} | length | regroup

    def _before(self, step: int) -> list[Change]:
        return self._changes[: bisect.bisect_left(self._changes, step, key=lambda change: change["step"])]

    def saved(self, step: int) -> dict[str, Any]:
        """The keys of a state's fingerprint that describe the steps before `step`."""
        changes = self._before(step)
        hashed, numbers = len(changes), 0
        while hashed and numbers < LIMITS.history_numbers:
            hashed -= 1
            numbers += 3 + len(changes[hashed]["weights"])
        earlier = {"earlier": {"changes": hashed, "hash": self._hash_of_first(hashed)}} if hashed else {}
        return {"history": changes[hashed:]} | earlier

    def check(
        self, fingerprint: Mapping[str, Any], step: int, boundary: int, advice: Advice, cause: str | None
    ) -> None:
        """A `ConfigError` unless this config takes the same steps before `step`.

        Args:
            cause: A reason to refuse even then. The message starts with it.
        """
        latest, earlier = fingerprint["history"], fingerprint.get("earlier")
        hashed = earlier["changes"] if earlier else 0
        now = self._before(step)
        if latest and self._has_only_gained_sources(latest[0]["weights"], boundary):
            names, saved_names = list(self._sizes), latest[0]["weights"]
            now = [
                change | {"weights": saved_names} if change["weights"] == names else change for change in now
            ]
        saved = now[:hashed] + latest
        if earlier and _hash_of_first(saved, hashed) != earlier["hash"]:
            saved[:hashed] = map(advice.with_saved_sizes, now[:hashed])
            if _hash_of_first(saved, hashed) != earlier["hash"]:
                raise _departs(f"before step {latest[0]['step']}")
        if cause or now != saved:
            raise _difference(saved, now, step, advice, cause)

    def _has_only_gained_sources(self, saved_weights: Any, step: int) -> bool:
        """Whether sources that are read one after another have gained more, which no step has reached."""
        if not isinstance(saved_weights, list) or list(self._sizes)[: len(saved_weights)] != saved_weights:
            return False
        if 0 < self._first_new_length < step:  # The sources then start again from the first.
            return False
        first, *later = self._schedule.periods
        ends = [period.mixture.position for period in later if period.mixture is not first.mixture]
        rows_read = min([*ends, self._schedule.position_after(step)])
        return rows_read <= sum(self._sizes[name] for name in saved_weights)


def _difference(
    saved: list[Change], now: list[Change], step: int, advice: Advice, cause: str | None
) -> ConfigError:
    if isinstance(names := saved[0]["weights"], list) and now[0]["weights"] != names:
        return ConfigError(
            f"sources: the saved run read {quoted(names)} one after another, as shuffle: false without "
            "weights does. Keep them so. A new source can follow only until they have all been read once."
        )
    keys = advice.keys(saved)
    lines = advice.lines(keys)
    if cause:
        return ConfigError(cause, *lines)
    # The saved run's own config says the same more plainly than long lines, or long numbers, do.
    weights = [weight for part in (keys, *keys["stages"]) for weight in part.get("weights", {}).values()]
    if not advice.changed and (
        sum(map(len, lines)) > _LONGEST_ADVICE or max(weights, default=0) > _LARGEST_WEIGHT
    ):
        steps = [change["step"] for change in saved + now if change not in saved or change not in now]
        return _departs(f"at step {min(steps, default=0)}")
    differing = [key for key in _KEYS if _values(saved, key) != _values(now, key)]
    return ConfigError(
        f"{' and '.join(differing) or 'stages'}: the config differs from the saved one before step {step}, "
        "so rows would be repeated or lost. Keep the run's history, and make any change in a stage:",
        *lines,
    )


def _hash_of_first(changes: list[Change], count: int) -> str:
    return digest(changes[:count])


def _departs(where: str) -> ConfigError:
    return ConfigError(
        f"stages: the batch sizes, lengths, weights or skips differ from the saved run's {where}, so rows "
        "would be repeated or lost. Take them from that run's config, and make any change in a new stage."
    )


def _values(changes: list[Change], key: str) -> list[tuple[int, Any]]:
    """Each value that `key` takes, with its first step."""
    values: list[tuple[int, Any]] = []
    for change in changes:
        if not values or change.get(key) != values[-1][1]:
            values.append((change["step"], change.get(key)))
    return values
