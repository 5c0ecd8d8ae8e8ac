"""Limits on one record. Each is far above real data, and refuses a broken file before memory runs out."""

from typing import Any

from jax_pretrain_data._src.core.errors import BadContent

MAX_RECORD_BYTES = 256 << 20
# A value that is stored in two or three bytes takes 8 to 40 once parsed, and a list, mapping or string more.
MAX_VALUES = 32_000_000
MAX_OBJECTS = 4_000_000
MAX_DEPTH = 100
MAX_MESSAGES = 2000

TOO_LARGE = f"the record is larger than the limit of {MAX_RECORD_BYTES >> 20} MiB"
TOO_MANY = (
    f"the record holds more than the limit of {MAX_VALUES:,} values, "
    f"of which {MAX_OBJECTS:,} may be lists, objects and strings"
)
TOO_DEEP = f"it is nested deeper than the limit of {MAX_DEPTH} levels"

_CONTAINERS = (dict, list, tuple, set, frozenset)


def is_too_many(*, values: int, objects: int) -> bool:
    return values > MAX_VALUES or objects > MAX_OBJECTS


def check_nesting(value: Any, most_items: int = MAX_RECORD_BYTES) -> None:
    """Refuses deep values alike on every host, which a `RecursionError` would not.

    Args:
        most_items: Bounds the walk where a few stored bytes can refer to one list many times.
    """
    level = [value] if isinstance(value, _CONTAINERS) else []
    for _ in range(MAX_DEPTH):
        if (most_items := most_items - sum(map(len, level))) < 0:
            raise BadContent("it repeats the same lists so often that it would not fit in memory.")
        if not (level := [inner for outer in level for inner in _inner_containers(outer)]):
            return
    raise BadContent(f"{TOO_DEEP}. Flatten it.")


def _inner_containers(outer: Any) -> list[Any]:
    items = outer.values() if isinstance(outer, dict) else outer
    if set(map(type, items)) <= {int, float}:  # token ids, without a Python step for each
        return []
    return [item for item in items if isinstance(item, _CONTAINERS)]
