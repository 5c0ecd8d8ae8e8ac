"""The batch sizes, lengths, weights and skips of a saved run's steps, and how a config departs from them."""

import bisect
import functools
import math
from collections.abc import Mapping
from typing import Any

from jax_pretrain_data._src.core.errors import ConfigError, quoted
from jax_pretrain_data._src.loader.advice import Advice, Change
from jax_pretrain_data._src.order.schedule import Schedule
from jax_pretrain_data._src.storage.file import digest

# A state spells out its latest changes, up to this many numbers, and holds a hash of the earlier ones.
_SPELT_OUT = 2000
_LONGEST_ADVICE = 10_000  # characters
_LARGEST_WEIGHT = 10**9  # Nobody would know a larger one for a weight that they wrote.
_KEYS = ("batch_size", "length", "weights")


class History:
    def __init__(self, schedule: Schedule) -> None:
        self._schedule, self._sizes = schedule, schedule.sizes[schedule.periods[0].length]
        recut = (period.step for period in schedule.periods if period.length != schedule.packing_length)
        self._first_new_length = next(recut, math.inf)
        self._changes: list[Change] = []
        for period in schedule.periods:
            change = {"step": period.step, "skip": period.skip} | self._in_force(period.step)
            before = self._changes[-1] if self._changes else {}
            if period.skip or any(change.get(key) != before.get(key) for key in _KEYS):
                self._changes.append(change)
        self._hash_of_first = functools.cache(functools.partial(_hash_of_first, self._changes))

    def _in_force(self, step: int) -> dict[str, Any]:
        period = self._schedule.period(step)
        length = {"length": period.length} if step >= self._first_new_length else {}
        return {"batch_size": period.shape.rows, "weights": period.mixture.rule.shares} | length

    def _before(self, step: int) -> list[Change]:
        return self._changes[: bisect.bisect_left(self._changes, step, key=lambda change: change["step"])]

    def saved(self, step: int) -> dict[str, Any]:
        """The keys of a state's fingerprint that describe the steps before `step`."""
        changes = self._before(step)
        hashed, numbers = len(changes), 0
        while hashed and numbers < _SPELT_OUT:
            hashed -= 1
            numbers += 3 + len(changes[hashed]["weights"])
        earlier = {"earlier": {"changes": hashed, "hash": self._hash_of_first(hashed)}} if hashed else {}
        return {"history": changes[hashed:]} | earlier

    def check(self, fingerprint: Mapping[str, Any], step: int, advice: Advice, cause: str | None) -> None:
        """A `ConfigError` unless this config takes the same steps before `step`.

        Args:
            cause: A reason to refuse even then. The message starts with it.
        """
        latest, earlier = fingerprint["history"], fingerprint.get("earlier")
        hashed = earlier["changes"] if earlier else 0
        now = self._before(step)
        if latest and self._has_only_gained_sources(latest[0]["weights"], step):
            names, saved_names = list(self._sizes), latest[0]["weights"]
            now = [one | {"weights": saved_names} if one["weights"] == names else one for one in now]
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
        unshared = [one for one in saved if one not in now] + [one for one in now if one not in saved]
        return _departs(f"at step {min((one['step'] for one in unshared), default=0)}")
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
