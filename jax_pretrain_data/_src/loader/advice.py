"""Writes the YAML that ends a refusal to resume: a config with the saved run's past and this config's future.

The past comes from the state's history, as stages. A state holds weights as whole numbers in lowest terms, so
most of the work is to find weights that a person could read and that give exactly those shares.
"""

import collections
import contextlib
import dataclasses
import itertools
import os
from collections.abc import Iterator, Mapping
from fractions import Fraction
from typing import Any

from jax_pretrain_data._src import formats, transforms
from jax_pretrain_data._src.core.errors import ConfigError
from jax_pretrain_data._src.core.named_classes import classes
from jax_pretrain_data._src.core.options import Options
from jax_pretrain_data._src.corpus.preprocess import RecordTransform
from jax_pretrain_data._src.loader.run import Run
from jax_pretrain_data._src.order.mixture import lowest_terms
from jax_pretrain_data._src.order.weights import Weights, members, one_line, shared_out, with_zeros
from jax_pretrain_data._src.sources.source import Source

# The `step` from which a `batch_size` and `weights` hold, and its `skip`. The weights are a list of names
# where sources are read one after another. There is a `length` only once a stage has changed it, and a
# `regroup` only above 1.
Change = dict[str, Any]

_LARGEST_DENOMINATOR = 10**6  # of the shares that people write


class Advice:
    """Restates a config so that a state resumes.

    Args:
        step: The first step that may differ from the saved run's.
        changed: The sources that are not as the saved run read them. Their sizes must decide no past share.
            Each hands any weight that it has from `step` on to a successor, a new source with its keys.
        saved_sizes: The sizes that sources had in the saved run, where the state shows them.
    """

    def __init__(self, run: Run, step: int, changed: list[str], saved_sizes: Mapping[str, int]) -> None:
        self._settings, self._schedule, self._step = run.settings, run.schedule, step
        self.changed, self._saved_sizes = set(changed), saved_sizes
        self._names = dict.fromkeys(run.names)
        # The shares of a run without `weights`.
        self._by_size: Weights = dict.fromkeys(["*"] if len(self._names) > 1 else self._names, 1)
        self.successors: dict[str, str] = {}
        in_use = run.schedule.sources_from(step)
        for name in (name for name in changed if name in in_use):
            numbered = (f"{name}_{number}" for number in itertools.count(2))
            self.successors[name] = next(new for new in numbered if new not in self._names)
            self._names[self.successors[name]] = None

    def with_saved_sizes(self, change: Change) -> Change:
        """One of this config's changes, with the shares that the saved sizes gave."""
        written, sizes = self._written(change["step"])
        shares = shared_out(written, self._settings.sources, {**sizes, **self._saved_sizes})
        return change | {"weights": lowest_terms(shares)}

    def keys(self, past: list[Change]) -> dict[str, Any]:
        """The top-level keys to replace."""
        settings, schedule = self._settings, self._schedule
        periods = [(change["step"], change) for change in past] + [(self._step, None)]
        top = {"batch_size": past[0]["batch_size"], "weights": self._past_weights(past[0])}
        before: dict[str, Any] = top | {"length": schedule.packing_length, "regroup": settings.regroup}
        before["accumulation_steps"] = settings.accumulation_steps
        stages: list[dict[str, Any]] = []
        for step, change in periods:
            values, skip = self._values(step, change)
            new = {key: value for key, value in values.items() if value != before[key]}
            cuts_a_window = (step - (stages[-1]["step"] if stages else 0)) % before["regroup"]
            if new or skip or cuts_a_window:
                stages.append({"step": step} | new | ({"skip": skip} if skip else {}))
            before = values
        for made in stages:
            made |= {key: settings.unshrunk(made[key]) for key in ("step", "skip") if key in made}
        for period in schedule.periods:
            if period.step > self._step and period.stage.number is not None:
                stage = settings.stages[period.stage.number]
                weights = {"weights": self._future_weights(period.step)} if stage.weights else {}
                stages.append(stage._fingerprint() | weights)
        top, *stages = with_zeros([top, *stages], self._names)
        first, shares = schedule.periods[0], past[0]["weights"]
        is_same = isinstance(shares, list) or shares == first.mixture.rule.shares
        if top["weights"] == (self._by_size if is_same and not first.stage.weights else settings.weights):
            del top["weights"]
        if settings.epochs and any(
            "weights" in part for part in (top, *stages)
        ):  # The two exclude each other.
            top |= {"epochs": None, "steps": schedule.steps and settings.unshrunk(schedule.steps)}
        return top | {"stages": stages}

    def lines(self, keys: Mapping[str, Any]) -> list[str]:
        """The successors to add, and then what `keys` returned, as YAML."""
        lines = ["sources:"] if self.successors else []
        for old, new in self.successors.items():
            try:
                lines.append(f"  {one_line({new: _as_written(self._settings.sources[old])})[1:-1]}")
            except _NotText:
                lines.append(f"  {one_line({new: None})[1:-1]}  # the same as {old!r}")
        lines += [one_line({key: value})[1:-1] for key, value in keys.items() if key != "stages" or not value]
        listed = [f"  - {one_line(stage)}" for stage in keys["stages"]]
        return [*lines, "stages:", *listed] if listed else lines

    def _values(self, step: int, change: Change | None) -> tuple[dict[str, Any], int]:
        """The stage keys in force and the skip, from a saved change or else from the config."""
        period = self._schedule.period(step)
        values = {
            "batch_size": change["batch_size"] if change else period.shape.rows,
            "length": change.get("length", self._schedule.packing_length) if change else period.length,
            "accumulation_steps": period.shape.accumulation_steps,
            "regroup": (change.get("regroup") or 1) if change else period.stage.regroup,
            "weights": self._past_weights(change) if change else self._future_weights(step),
        }
        return values, change["skip"] if change else period.skip * (period.step == step)

    def _written(self, step: int) -> tuple[Weights, Mapping[str, int]]:
        """The config's weights at a step, and the sizes that go with them."""
        period = self._schedule.period(step)
        return period.stage.weights or self._by_size, self._schedule.sizes[period.length]

    def _past_weights(self, change: Change) -> Weights:
        """The most readable weights that give exactly the saved shares, which may be numbers of 17 digits."""
        shares = change["weights"]
        if isinstance(shares, list):
            return self._by_size
        written, sizes = self._written(change["step"])
        sizes = self._schedule.sizes.get(change.get("length", self._schedule.packing_length), sizes)
        groups = members(written, self._settings.sources)
        patterns = {
            name: key
            for key, group in groups.items()
            for name in group
            if len(group) > 1 and self.changed.isdisjoint(group)
        }

        def totals(parts: Mapping[str, int]) -> dict[str, int]:
            summed = collections.Counter[str]()
            for name, part in parts.items():
                summed[patterns.get(name, name)] += part
            return lowest_terms(summed)

        def candidates() -> Iterator[Weights]:
            if all(
                len(group) == 1 or group[0] in patterns or not written[key] for key, group in groups.items()
            ):
                yield written
            by_key = totals(shares)
            whole = sum(by_key.values())
            short = {
                key: Fraction(part, whole).limit_denominator(_LARGEST_DENOMINATOR)
                for key, part in by_key.items()
            }
            yield dict(lowest_terms(short))
            yield dict(totals(shared_out(written, self._settings.sources, {**sizes, **self._saved_sizes})))

        with contextlib.suppress(KeyError, ZeroDivisionError):  # Sizes of another length may be lacking.
            for weights in candidates():
                if exact := self._if_it_gives(weights, shares, sizes):
                    return exact
        return shares

    def _future_weights(self, step: int) -> Weights:
        """The config's weights at a step, with each successor in its source's place."""
        written, sizes = self._written(step)
        shares = shared_out(written, self._settings.sources, sizes)
        if not self.successors:
            return written
        shares = {self.successors.get(name, name): share for name, share in shares.items()}
        weights = {self.successors.get(key, key): weight for key, weight in written.items()}
        sizes = {self.successors.get(name, name): size for name, size in sizes.items()}
        total = sum(shares.values())
        return self._if_it_gives(weights, lowest_terms(shares), sizes) or {
            name: float(f"{share / total:.3g}") for name, share in shares.items()
        }

    def _if_it_gives(
        self, weights: Weights, shares: Mapping[str, int], sizes: Mapping[str, int]
    ) -> Weights | None:
        """`weights` with a 0 for each source that has no share, if they then give exactly `shares`."""
        with contextlib.suppress(ConfigError, KeyError):  # They may name a source that the config lacks.
            matched = (
                name for key, group in members(weights, self._names).items() if weights[key] for name in group
            )
            weights = weights | {name: 0 for name in matched if name not in shares}
            if lowest_terms(shared_out(weights, self._names, sizes)) == shares:
                return weights
        return None


class _NotText(Exception):
    """A value is a Python object, or one that messages must not quote."""


def _as_written(value: Any) -> Any:
    """The value that stands for a source, or for one of its keys, in a YAML config."""
    if isinstance(value, str | int | float | os.PathLike | None):
        return os.fspath(value) if isinstance(value, os.PathLike) else value
    if isinstance(value, tuple):
        return [_as_written(item) for item in value]
    if isinstance(value, Mapping):
        return {key: _as_written(item) for key, item in value.items()}
    if not isinstance(value, Options):
        raise _NotText
    given = [field for field in dataclasses.fields(value) if getattr(value, field.name) != field.default]
    if any(field.name in ("source", "storage") for field in given):
        raise _NotText
    return _class_key(value) | {field.name: _as_written(getattr(value, field.name)) for field in given}


def _class_key(value: Options) -> dict[str, str]:
    kind = type(value)
    ours = {cls: name for package in (formats, transforms) for name, cls in classes(package).items()}
    name = ours.get(kind, f"{kind.__module__}.{kind.__name__}")
    if isinstance(value, Source):
        return {"format": name}
    return {"kind": name} if isinstance(value, RecordTransform) else {}
