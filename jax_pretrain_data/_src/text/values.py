"""Reads a record's cells as plain JSON values, so that every file format gives a template the same.

A list of messages may be stored as a list, a NumPy array, JSON text or an object of lists, and a text as a
string or as bytes. The `name` that these functions take is the column's, for error messages.
"""

import datetime
import decimal
import functools
import pathlib
import uuid
from collections.abc import Mapping, Sized
from typing import TYPE_CHECKING, Any

import numpy as np

from jax_pretrain_data._src.core.errors import BadContent, quoted
from jax_pretrain_data._src.storage.decoding import is_valid
from jax_pretrain_data._src.text import limits

if TYPE_CHECKING:
    import pyarrow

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
    """The value of a cell that is stored either as lists and objects, or as their JSON text."""
    if value is None:
        return None
    if isinstance(value, str | bytes):
        return parsed(name, as_text(name, value)) if value.strip() else None
    limits.check_nesting(value)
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
    return [
        parsed(name, item) if isinstance(item, str) and item.lstrip().startswith("{") else item
        for item in value or ()
    ]


def parsed(name: str, text: str) -> Any:
    try:
        value = limits.parse_json(text)
    except (ValueError, RecursionError):
        raise BadContent(f"{name!r} is the text {quoted(text)}, which is not valid JSON.") from None
    limits.check_nesting(value)
    return _plain(name, value)


def _plain(name: str, value: Any) -> Any:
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


def is_list_of_numbers(kind: "pyarrow.DataType") -> bool:
    from pyarrow import types

    is_list = types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind)
    return is_list and (types.is_integer(kind.value_type) or types.is_floating(kind.value_type))


def as_written(value: Any, kind: "pyarrow.DataType", *, parse_json: bool = True) -> Any:
    """An Arrow cell as it was before it was stored: maps as dicts, JSON parsed, and structs without nulls.

    Arrow gives every struct the keys of all the others, as nulls. A chat template would write those out.
    """
    from pyarrow import types

    inner = functools.partial(as_written, parse_json=parse_json)
    if isinstance(value, str):
        is_json = getattr(kind, "extension_name", "") == "arrow.json"
        return limits.parse_json(value) if parse_json and is_json else value
    if isinstance(value, dict) and types.is_struct(kind):
        present = [field for field in kind if value.get(field.name) is not None]
        return {field.name: inner(value[field.name], field.type) for field in present}
    if isinstance(value, list) and types.is_map(kind):
        return {key: inner(item, kind.item_type) for key, item in value}
    if isinstance(value, list) and (item_kind := getattr(kind, "value_type", None)) is not None:
        return value if types.is_primitive(item_kind) else [inner(item, item_kind) for item in value]
    return value
