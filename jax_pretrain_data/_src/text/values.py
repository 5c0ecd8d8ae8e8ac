"""A record's cells as plain JSON values, however a format stores them."""

import datetime
import decimal
import pathlib
import uuid
from collections.abc import Mapping, Sized
from typing import Any

import numpy as np

from jax_pretrain_data._src.core.errors import BadContent, quoted
from jax_pretrain_data._src.storage.contents.decoding import is_valid
from jax_pretrain_data._src.text.json_values import parse_json
from jax_pretrain_data._src.text.limits import check_nesting

# JSON has no type for these, and their `str` is how people write them. That of any other object is a `repr`.
_WRITTEN_AS_TEXT = (
    datetime.date,
    datetime.time,
    datetime.timedelta,
    decimal.Decimal,
    uuid.UUID,
    pathlib.PurePath,
)


def is_empty(value: Any) -> bool:
    """Whether a cell holds nothing: a null, or a text or list without items."""
    if isinstance(value, np.ndarray):
        return value.size == 0
    return value is None or (isinstance(value, Sized) and len(value) == 0)


def is_text(value: Any) -> bool:
    return isinstance(value, str | bytes)


def as_text(name: str, value: Any) -> str:
    if isinstance(value, bytes):
        value = value.decode(errors="surrogateescape")
    if not isinstance(value, str):
        raise BadContent(f"{name!r} is {'null' if value is None else quoted(value)}, but must be a string.")
    if not is_valid(value):
        raise BadContent(f"{name!r} is not valid Unicode. Save the file as UTF-8.")
    return value


def as_structure(name: str, value: Any) -> Any:
    """A cell that is stored either as lists and objects, or as their JSON text."""
    if value is None:
        return None
    if isinstance(value, str | bytes):
        return parsed(name, as_text(name, value)) if value.strip() else None
    check_nesting(value)
    return _plain(name, value)


def as_list(name: str, value: Any) -> list[Any]:
    """A column of objects, however it is stored: as a list, as JSON text, or as an object of lists."""
    value = as_structure(name, value)
    if isinstance(value, dict) and value:
        if not all(isinstance(column, list) for column in value.values()):
            return [value]
        if len(set(map(len, value.values()))) == 1:
            return [dict(zip(value, row, strict=True)) for row in zip(*value.values(), strict=True)]
    if value is not None and not isinstance(value, list):
        raise BadContent(f"{name!r} is {quoted(value)}, but must be a list.")
    return [parsed(name, item) if _is_object_text(item) else item for item in value or ()]


def parsed(name: str, text: str) -> Any:
    try:
        value = parse_json(text)
    except (ValueError, RecursionError):
        raise BadContent(f"{name!r} is the text {quoted(text)}, which is not valid JSON.") from None
    check_nesting(value)
    return _plain(name, value)


def _is_object_text(item: Any) -> bool:
    return isinstance(item, str) and item.lstrip().startswith("{")


def _plain(name: str, value: Any) -> Any:
    """`value` as JSON values, so that every format gives a template the same thing."""
    if isinstance(value, str | bytes):
        return as_text(name, value)
    if isinstance(value, dict | Mapping):
        return {str(_plain(name, key)): _plain(str(key), item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(name, item) for item in value]
    if isinstance(value, np.ndarray | np.generic):
        return _plain(name, value.tolist())
    if value is None or isinstance(value, int | float):
        return value
    if isinstance(value, _WRITTEN_AS_TEXT):
        return str(value)
    raise BadContent(f"{quoted(name)} holds {quoted(value)}, which is not a JSON value. Convert it to one.")
