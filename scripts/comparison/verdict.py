"""Whether what the working tree gave for a case is what the release gave."""

from collections.abc import Iterator
from typing import Any

from comparison.upgrades import ADDED_FIELDS

Keys = dict[str, Any]


def differences(released: Keys, current: Keys) -> list[str]:
    if "refusal" in released or "refusal" in current:
        if "refusal" in released and "refusal" in current:
            return []
        before, now = (one.get("refusal", "batches") for one in (released, current))
        return [f"the release gave {before}, and the working tree gives {now}"]
    found = list(_unequal("", released["view"], current["view"]))
    found += _unequal(
        "iterating", dict(enumerate(released["first steps"])), dict(enumerate(current["first steps"]))
    )
    found += _unequal("the release's state", released["after state"], current["resumed"])
    found += _missing("the state", released["state"], current["state"])
    if not asks_for_prepare(current):
        found += _unequal("the release's cache", released["view"], current["old cache"])
    found += _unequal("the release's cache after prepare", released["view"], current["migrated cache"])
    return found


def export_differences(released: Keys, opened: Keys) -> list[str]:
    expected = {"view": released["view"], "after state": released["after state"], "is unchanged": True}
    return list(_unequal("the release's export", expected, opened))


def asks_for_prepare(current: Keys) -> bool:
    """Whether the release's cache was refused, with the command that migrates it."""
    return "jax-pretrain-data prepare" in current["old cache"].get("refusal", "")


def _unequal(where: str, released: Any, current: Any) -> Iterator[str]:
    if isinstance(current, dict) and "refusal" in current:
        yield f"{where}: {current['refusal']}"
    elif isinstance(released, dict) and isinstance(current, dict):
        for key in released | current:
            if key in released or key not in ADDED_FIELDS:
                yield from _unequal(f"{where} {key}".strip(), released.get(key), current.get(key))
    elif released != current:
        yield f"{where}: was {released!s:.100}, and is {current!s:.100}"


def _missing(where: str, released: Any, current: Any) -> Iterator[str]:
    """A state may gain keys, but keeps those that it had."""
    if isinstance(released, dict) and isinstance(current, dict):
        for key, value in released.items():
            yield from _missing(f"{where} {key}", value, current.get(key))
    else:
        yield from _unequal(where, released, current)
