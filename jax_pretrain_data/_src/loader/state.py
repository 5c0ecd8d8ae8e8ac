"""The saved state: a step, and a fingerprint of all that decided the rows before it."""

import numbers
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from jax_pretrain_data._src.checks import Checks
from jax_pretrain_data._src.errors import ConfigError, quoted
from jax_pretrain_data._src.loader.fingerprint import Fingerprint, as_json
from jax_pretrain_data._src.loader.history import History
from jax_pretrain_data._src.order.schedule import Schedule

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
_EARLIER_CHANGES = {"changes": numbers.Integral, "hash": str}
_SOURCE = {"options": Mapping, "data": str, "counts": Mapping | None}
_ORIGINAL_DATA = (
    "Point it at the original files. If the data has grown, add the new files as a new source in a stage."
)
_SELECTION_KEY = re.compile(r"sources\..*\.(where|sample|lengths|records|fraction)(\.|$)")
_PACKING_DEFAULTS = {"pad_id": 0, "overlong": "error"}


class Checkpoints:
    """Makes a run's states, and checks that a saved one is of the same run."""

    def __init__(
        self, fingerprint: Fingerprint, schedule: Schedule, names: list[str], checks: Checks
    ) -> None:
        self._checks = checks
        self._fingerprint, self._schedule, self._names = fingerprint, schedule, names
        self._history = History(schedule)

    def state(self, step: int) -> dict[str, Any]:
        given = self._schedule.cursors_after(step).given
        drawn_from = [self._names[number] for number in np.flatnonzero(given)]
        fingerprint = {
            "settings": self._fingerprint.settings,
            **self._history.saved(step),
            "sources": {name: self._fingerprint.source(name) for name in drawn_from},
        }
        rows = self._schedule.position_after(step)
        return as_json({"version": VERSION, "step": step, "rows": rows, "fingerprint": fingerprint})

    def restore(self, state: Mapping[str, Any]) -> int:
        """The step to carry on from. A `ConfigError` if the steps before it would now give other rows."""
        _check_is_a_state(state)
        step, saved = int(state["step"]), state["fingerprint"]
        _check_same_options("", saved["settings"], self._fingerprint.settings, ({}, {}))
        for name, source in saved["sources"].items():
            self._check_source(name, source, saved["settings"])
        self._history.check(saved, step)
        if (lost := self._schedule.position_after(step) - state["rows"]) > 0:
            self._checks.report(
                "skipped_rows",
                f"epochs: the saved run ended in a padded batch and this one is longer, so the {lost:,} rows "
                "that take the place of that padding would be passed over. Resume from a state before step "
                f"{step:,}. A run with `remainder: drop` can be made longer at any step.",
            )
        return step

    def _check_source(self, name: str, saved: Mapping[str, Any], saved_settings: Mapping[str, Any]) -> None:
        if name not in self._names:
            raise ConfigError(
                f"sources.{name}: the saved run drew from this source, but the config lacks it. Put it "
                "back; to stop using it, add a stage whose weights leave it out."
            )
        now = self._fingerprint.source(name)
        runs = (saved_settings, self._fingerprint.settings)
        _check_same_options(f"sources.{name}.", saved["options"], now["options"], runs)
        contents = {one["content"] for one in (saved, now) if one.get("content")}  # Old states have none.
        if saved["data"] != now["data"] or len(contents) > 1:
            raise ConfigError(f"sources.{name}: its data is not what the saved run read. {_ORIGINAL_DATA}")
        for unit, count in (saved.get("counts") or {}).items():
            if count != now["counts"].get(unit, count):
                raise ConfigError(
                    f"sources.{name}: its data had {quoted(count)} {unit} in the saved run, and now has "
                    f"{now['counts'][unit]}, so rows would be repeated or lost. It was edited, or is read or "
                    f"tokenised in another way. {_ORIGINAL_DATA}"
                )


def _check_is_a_state(state: Any) -> None:
    version = state.get("version") if isinstance(state, Mapping) else None
    if isinstance(version, int) and version != VERSION:
        raise ConfigError(f"state: it has format {version}, but this release reads {VERSION}. Upgrade.")
    _check_shape(state, _SHAPE, "state")
    step, fingerprint = state["step"], state["fingerprint"]
    if not 0 <= step < 2**53 or bool(step) != bool(fingerprint["history"]):
        raise ConfigError(f"state.step: {step} does not fit the rest. Pass what get_state() returned.")
    for number, change in enumerate(fingerprint["history"]):
        _check_shape(change, _CHANGE, f"state.fingerprint.history.{number}")
    if "earlier" in fingerprint:
        _check_shape(fingerprint["earlier"], _EARLIER_CHANGES, "state.fingerprint.earlier")
    for name, source in fingerprint["sources"].items():
        _check_shape(source, _SOURCE, f"state.fingerprint.sources.{name}")


def _check_shape(value: Any, shape: Any, key: str) -> None:
    if not isinstance(value, Mapping if isinstance(shape, dict) else shape):
        raise ConfigError(
            f"{key}: {quoted(value)} is not part of a loader's state. Pass what get_state() returned."
        )
    if isinstance(shape, dict):
        for name, inner in shape.items():
            _check_shape(value.get(name), inner, f"{key}.{name}")


def _check_same_options(
    prefix: str,
    saved: Mapping[str, Any],
    now: Mapping[str, Any],
    parents: tuple[Mapping[str, Any], Mapping[str, Any]],
) -> None:
    """`parents` are the saved and the present options that a `packing` is completed from."""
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
