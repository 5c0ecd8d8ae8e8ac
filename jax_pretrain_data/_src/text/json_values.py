"""Parses JSON within the limits on a record, which are checked before its values take any memory."""

import json
from typing import Any

from jax_pretrain_data._src.core.errors import BadContent
from jax_pretrain_data._src.text import limits

_PIECE = 1 << 20


class Tally:
    """Counts the values in JSON text that comes in pieces, without parsing it.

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
        """Lists, objects and strings."""
        return self._brackets + self._quotes // 2

    @property
    def is_too_many(self) -> bool:
        return limits.is_too_many(values=self.values, objects=self.objects)

    def add(self, text: str) -> None:
        """It stops counting once there are too many."""
        for start in range(0, len(text), _PIECE):
            if not self.is_too_many:
                self._add_piece(text[start : start + _PIECE])

    def _add_piece(self, piece: str) -> None:
        unescaped = (self._open_escape + piece).replace("\\\\", "").replace('\\"', "")
        self._open_escape = "\\" if unescaped.endswith("\\") else ""
        between_quotes = unescaped.split('"')
        first_outside = self._quotes % 2
        outside = "".join(between_quotes[first_outside::2])
        brackets = outside.count("[") + outside.count("{")
        self._quotes += len(between_quotes) - 1
        self._brackets += brackets
        self.values += brackets + outside.count(",")  # One of these comes before every value.


def parse_json(text: str | bytes) -> Any:
    """`json.loads`, or a `BadContent` for so many values that they would take many times the text's size."""
    if len(text) > limits.MAX_OBJECTS:
        tally = Tally()
        tally.add(text if isinstance(text, str) else text.decode(json.detect_encoding(text), "replace"))
        if tally.is_too_many:
            raise BadContent(f"{limits.TOO_MANY}. Split it.")
    return json.loads(text)


def load_json(text: str | bytes) -> Any:
    """The value of JSON text, or a `BadContent` if it is invalid or past a limit on records."""
    try:
        value = parse_json(text)
    except (ValueError, RecursionError) as error:
        raise BadContent(f"it is not valid JSON ({error}). Write it again.") from None
    opening: Any = "[{" if isinstance(text, str) else b"[{"
    if sum(map(text.count, opening)) > limits.MAX_DEPTH:
        limits.check_nesting(value)
    return value
