"""Limits on one record, and a JSON parser that applies them before the record's values take any memory.

Each limit is far above real data, and refuses a broken file before memory runs out.
"""

import json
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
_COUNTED_AT_ONCE = 1 << 20  # characters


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


class Tally:
    """Counts the values in JSON text that comes in chunks, without parsing it.

    >>> tally = Tally()
    >>> tally.add('{"a": "[[,')
    >>> tally.add(',", "b": [1, 2]}')
    >>> tally.values, tally.objects
    (4, 5)
    """

    def __init__(self) -> None:
        self.values = 0
        self._brackets = self._quotes = 0
        self._open_escape = ""

    @property
    def objects(self) -> int:
        """How many of the values are lists, objects and strings."""
        return self._brackets + self._quotes // 2

    @property
    def is_too_many(self) -> bool:
        return is_too_many(values=self.values, objects=self.objects)

    def add(self, text: str) -> None:
        """Counts the next chunk of the text, unless there are too many values already."""
        for start in range(0, len(text), _COUNTED_AT_ONCE):
            if self.is_too_many:
                return
            chunk = self._open_escape + text[start : start + _COUNTED_AT_ONCE]
            unescaped = chunk.replace("\\\\", "").replace('\\"', "")
            self._open_escape = "\\" if unescaped.endswith("\\") else ""
            between_quotes = unescaped.split('"')
            outside = "".join(between_quotes[self._quotes % 2 :: 2])
            brackets = outside.count("[") + outside.count("{")
            self._quotes += len(between_quotes) - 1
            self._brackets += brackets
            self.values += brackets + outside.count(",")  # One of these comes before every value.


def parse_json(text: str | bytes) -> Any:
    """`json.loads`, or a `BadContent` for so many values that they would take many times the text's size."""
    if len(text) > MAX_OBJECTS:
        tally = Tally()
        tally.add(text if isinstance(text, str) else text.decode(json.detect_encoding(text), "replace"))
        if tally.is_too_many:
            raise BadContent(f"{TOO_MANY}. Split it.")
    return json.loads(text)


def load_json(text: str | bytes) -> Any:
    """The value of JSON text, or a `BadContent` if it is invalid or past a limit on records."""
    try:
        value = parse_json(text)
    except (ValueError, RecursionError) as error:
        raise BadContent(f"it is not valid JSON ({error}). Write it again.") from None
    opening: Any = "[{" if isinstance(text, str) else b"[{"
    if sum(map(text.count, opening)) > MAX_DEPTH:
        check_nesting(value)
    return value
