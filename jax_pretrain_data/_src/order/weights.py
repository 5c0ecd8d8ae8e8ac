"""The `weights` key. A name in it may be a pattern, whose sources share its weight by their sizes."""

import fnmatch
import functools
import math
from collections.abc import Collection, Mapping, Sequence
from fractions import Fraction
from typing import Annotated, Any

import pydantic
import yaml

from jax_pretrain_data._src.core.errors import ConfigError, quoted, suggest

# Integers stay integers: a state's error messages give exact weights, which floats could not hold.
Weights = dict[str, Annotated[int, pydantic.Field(ge=0)] | Annotated[float, pydantic.Field(ge=0)]]


def members(weights: Weights, names: Collection[str]) -> dict[str, list[str]]:
    """The sources that share each weight.

    >>> members({"web/*": 3, "web/wiki": 1}, ["web/edu", "web/wiki", "web/news", "code"])
    {'web/*': ['web/edu', 'web/news'], 'web/wiki': ['web/wiki']}
    """
    return _members(tuple(weights), tuple(names))


@functools.lru_cache(maxsize=16)
def _members(keys: tuple[str, ...], names: tuple[str, ...]) -> dict[str, list[str]]:
    """Cached, like `_matching`, since hundreds of stages may have the same keys or share some patterns."""
    groups: dict[str, list[str]] = {}
    patterns: dict[str, str] = {}
    known, named = set(names), set(keys)
    for key in keys:
        if key in known:
            groups[key] = [key]
            continue
        if not set(key) & set("*?["):
            raise ConfigError(f"weights: there is no source {quoted(key)}. {suggest(key, names)}")
        if not (matched := _matching(key, names)):
            raise ConfigError(f"weights: the pattern {quoted(key)} matches no source. {suggest(key, names)}")
        groups[key] = [name for name in matched if name not in named]
        if not groups[key]:
            raise ConfigError(
                f"weights: every source that the pattern {quoted(key)} matches has a weight of its own. "
                "Remove the pattern."
            )
        for name in groups[key]:
            if patterns.setdefault(name, key) != key:
                raise ConfigError(
                    f"weights: source {name!r} matches both {quoted(patterns[name])} and {quoted(key)}. "
                    "Narrow one of them, or give the source a weight of its own."
                )
    return groups


@functools.lru_cache(maxsize=4096)
def _matching(pattern: str, names: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(name for name in names if fnmatch.fnmatchcase(name, pattern))


def groups_in_use(weights: Weights | None, names: Collection[str]) -> list[list[str]]:
    """The sources that are drawn from, in the groups within which shares follow from sizes."""
    if weights is None:
        return [list(names)]
    return [group for key, group in members(weights, names).items() if weights[key]]


def left_out(mixtures: Sequence[Weights | None], names: Collection[str]) -> list[list[str]]:
    """For a run's `weights` and then each stage's, the sources that it drops without naming them.

    >>> left_out([{"web": 4, "code": 1}, None, {"code": 1}], ["web", "code", "books"])
    [['books'], [], ['web']]
    """
    unnamed: list[list[str]] = [[] for _ in mixtures]
    in_use = list(names) if mixtures[0] is None else []
    ever_named = set(in_use)
    for number, weights in enumerate(mixtures):
        if weights is not None:
            groups = members(weights, names)
            named = {name for group in groups.values() for name in group}
            unnamed[number] = [name for name in in_use if name not in named]
            in_use = [name for key, group in groups.items() if weights[key] for name in group]
            ever_named |= named
    unnamed[0] = [name for name in names if name not in ever_named]
    return unnamed


def with_zeros(parts: Sequence[Mapping[str, Any]], names: Collection[str]) -> list[dict[str, Any]]:
    """A config's top-level keys and its stages, with a weight of 0 for each source that they leave out."""
    unnamed = left_out([part.get("weights") for part in parts], names)
    return [
        {**part, "weights": part["weights"] | dict.fromkeys(zeros, 0)} if part.get("weights") else dict(part)
        for part, zeros in zip(parts, unnamed, strict=True)
    ]


def shared_out(weights: Weights, names: Collection[str], sizes: Mapping[str, int]) -> dict[str, int]:
    """Whole numbers in proportion to the sources' shares. Only sources that share a weight need a size.

    >>> shared_out({"web/*": 0.5, "code": 0.5}, ["web/a", "web/b", "code"], {"web/a": 30, "web/b": 10})
    {'web/a': 30, 'web/b': 10, 'code': 40}
    """
    parts = {
        key: {name: sizes[name] if len(group) > 1 else 1 for name in group}
        for key, group in members(weights, names).items()
        if weights[key]
    }
    per_row = {key: Fraction(str(weights[key])) / sum(rows.values()) for key, rows in parts.items()}
    scale = math.lcm(*(weight.denominator for weight in per_row.values()))
    whole = {key: int(weight * scale) for key, weight in per_row.items()}
    return {name: whole[key] * size for key, rows in parts.items() for name, size in rows.items()}


def one_line(keys: Mapping[str, Any]) -> str:
    """Keys as YAML, for a message.

    >>> print(one_line({"web/*": 0.5, "no": 0}))
    {web/*: 0.5, 'no': 0}
    """
    text = yaml.safe_dump(keys, default_flow_style=True, sort_keys=False, allow_unicode=True, width=math.inf)
    return text.strip()
