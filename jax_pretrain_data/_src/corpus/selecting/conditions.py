"""The `where` key: parses what it asks of one column, and tests cells (`corpus/cells.py`) against that."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jax_pretrain_data._src.core.errors import ConfigError, quoted, suggest
from jax_pretrain_data._src.corpus.cells import PASSES, Cells
from jax_pretrain_data._src.corpus.records import Collection, Records
from jax_pretrain_data._src.corpus.shards import Location

_KINDS = {bool: "a boolean", int: "a number", float: "a number", str: "text"}
ABSENCE = "absence"  # the kind of `{absent: true}`
_WORDS = ("min", "max", "not", "absent")
_DEEPEST = 100  # as in a config file
_QUOTES = "YAML reads no, yes, on and off as booleans, so put quotes around text."


class Condition(NamedTuple):
    """A test of one column: its value is one of `choices`, or if there are none, between the bounds."""

    key: str  # in the config
    kind: str
    choices: tuple[Any, ...] = ()
    least: Any = None
    most: Any = None
    is_negated: bool = False

    def holds(self, cells: Cells, source: Collection, records: Sequence[int]) -> np.ndarray:
        """Whether the condition holds for each of `cells`, which are those of the source's `records`."""
        codes, values = cells
        passes: Any
        if self.kind == ABSENCE:
            is_alike, passes = np.ones(len(values), bool), np.zeros(len(values), bool)
        elif isinstance(values, list):
            is_alike = np.array([_KINDS.get(type(value)) == self.kind for value in values], bool)
            choices = frozenset(self.choices)
            passes = [
                alike and self._admits(value, choices) for alike, value in zip(is_alike, values, strict=True)
            ]
        else:
            kind = _KINDS[bool if values.dtype == bool else float]
            is_alike = np.full(len(values), kind == self.kind)
            passes = self._admits_each(values) if kind == self.kind else is_alike
        # Nothing else has read a bad record that is a row. It is kept, so that `bad_records` decides.
        keeps_bad = isinstance(source, Records)
        # The codes FAILS, PASSES, BAD and ABSENT are -4 to -1, so they index the values that are appended.
        if not is_alike.all() and not (compared := np.append(is_alike, [True] * 4)[codes]).all():
            place = int(compared.argmin())
            raise self._mismatch(values[codes[place]], source.locate(records[place]))
        keeps_absent = self.kind == ABSENCE and not self.is_negated
        return np.append(np.not_equal(passes, self.is_negated), [False, True, keeps_bad, keeps_absent])[codes]

    def _admits(self, value: Any, choices: frozenset[Any]) -> bool:
        if choices:
            return value in choices
        return (self.least is None or self.least <= value) and (self.most is None or value <= self.most)

    def _admits_each(self, values: np.ndarray) -> np.ndarray:
        """Floats are compared in their own type, since a float32 0.7 is below 0.7, and integers exactly."""
        choices, least, most = self.choices, self.least, self.most
        if values.dtype.kind in "iu":
            limits = np.iinfo(values.dtype)
            choices = tuple(int(n) for n in choices if n == int(n) and limits.min <= n <= limits.max)
            least = limits.min if least is None else math.ceil(least)
            most = limits.max if most is None else math.floor(most)
        with np.errstate(over="ignore"):
            if self.choices:
                return np.isin(values, np.array(choices, values.dtype))
            if values.dtype.kind == "f":
                bounds = -math.inf if least is None else least, math.inf if most is None else most
                least, most = np.array(bounds, values.dtype)
            return (least <= values) & (values <= most)

    def _mismatch(self, value: Any, location: Location) -> ConfigError:
        value = value.item() if isinstance(value, np.generic) else value
        if isinstance(value, list | tuple):
            return ConfigError(
                f"{self.key}: {location} holds a value of type {value[0]} there, but only numbers, text and "
                "booleans can be compared. Name such a column, with dots if it is nested."
            )
        fix = f"Give {_KINDS[type(value)]}."
        if isinstance(value, str):
            fix = _QUOTES if self.kind == _KINDS[bool] else "Put quotes around it to compare it as text."
        return ConfigError(
            f"{self.key}: it gives {self.kind}, but {location} holds {_KINDS[type(value)]} there, "
            f"{quoted(value)}. {fix}"
        )


def is_present(cells: Cells) -> bool:
    return bool(((cells.codes >= 0) | (cells.codes <= PASSES)).any())


def plain(given: Any, depth: int = 0) -> Any:
    """A condition as JSON values, for states and cache keys."""
    if depth > _DEEPEST:
        raise ConfigError(
            f"where: it nests more than {_DEEPEST} levels deep. One `not` is all that is needed."
        )
    if isinstance(given, Mapping):
        return {key: plain(value, depth + 1) for key, value in given.items()}
    if isinstance(given, list | tuple | np.ndarray):
        return [plain(value, depth + 1) for value in given]
    return given.item() if isinstance(given, np.generic) else given


def parse(key: str, given: Any) -> Condition:
    """The condition that a value of `where` states. `key` names it in errors.

    >>> parse("where.score", {"not": {"min": 3}})[1:]
    ('a number', (), 3, None, True)
    """
    if not isinstance(given, dict):
        choices = tuple(given) if isinstance(given, list) else (given,)
        return Condition(key, _kind(key, choices), choices)
    for word in given:
        if word not in _WORDS:
            raise ConfigError(
                f"{key}: {quoted(word)} is not a condition. {suggest(word, _WORDS)} A nested "
                "column is written with dots."
            )
    if "absent" in given:
        if len(given) > 1 or not isinstance(given["absent"], bool):
            raise ConfigError(f"{key}: `absent` stands alone. Write {{absent: true}} or {{absent: false}}.")
        return Condition(key, ABSENCE, is_negated=not given["absent"])
    if "not" in given:
        if len(given) > 1:
            raise ConfigError(f"{key}: `not` cannot stand beside a bound. Keep one of the two.")
        inner = parse(key, given["not"])
        return inner._replace(is_negated=not inner.is_negated)
    condition = Condition(key, _kind(key, tuple(given.values())), (), given.get("min"), given.get("max"))
    if condition.kind == _KINDS[bool]:
        raise ConfigError(f"{key}: a bound is a number or text, not a boolean. {_QUOTES}")
    if len(given) == 2 and condition.least > condition.most:
        raise ConfigError(f"{key}: min is above max, so it keeps nothing. Swap them.")
    return condition


def _kind(key: str, values: tuple[Any, ...]) -> str:
    if not values:
        raise ConfigError(
            f"{key}: it is empty. Give a value, a list of values, {{min, max}} or {{not: ...}}."
        )
    for value in values:
        if type(value) not in _KINDS or not (isinstance(value, str) or abs(value) < 1e300):
            raise ConfigError(
                f"{key}: got {quoted(value)}, but only finite numbers, text and booleans can be compared. "
                "For a null, write {absent: true}. If it is text, put quotes around it."
            )
    first, *others = kinds = sorted({_KINDS[type(value)] for value in values})
    if others:
        fix = _QUOTES if _KINDS[bool] in kinds else "Give one kind."
        raise ConfigError(f"{key}: {quoted(list(values))} mixes {first} with {others[-1]}. {fix}")
    return first
