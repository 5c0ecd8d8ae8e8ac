"""Turns values that come without a spec into fields: records' columns, and the output of a plain Grain `Map`.

The spec is inferred from one row, and later rows must fit it. No other module guesses from names or shapes.
"""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from jax_pretrain_data._src.core.errors import BadContent, quoted
from jax_pretrain_data._src.core.spec import RAW, STANDARD, Field, Spec, is_private


def infer_spec(row: Mapping[str, Any], raw: Collection[str] = (), before: Spec | None = None) -> Spec:
    """The spec of rows like this one.

    Args:
        raw: The columns to leave as they are, even if they are numbers.
        before: The spec of the row that it was made from. Fields that kept their form keep their meaning.

    >>> spec = infer_spec({"input_ids": np.zeros((5, 77), int), "embeddings": np.zeros((77, 4)), "id": "a"})
    >>> [field.axes for field in spec.fields.values()]
    [(5, 'token'), ('token', 4), ()]
    """
    arrays = {name: None if name in raw else as_numbers(name, value) for name, value in row.items()}
    tokens = arrays.get("segment_ids", arrays.get("input_ids"))
    before = before or Spec({})
    length = tokens.shape[-1] if tokens is not None and tokens.ndim else before.length
    fields, inferred = {}, set[str]()
    for name, array in arrays.items():
        if array is None:
            fields[name] = RAW
        elif length == before.length and _has_form(before, name, array):
            fields[name] = before.fields[name]
            inferred |= before.inferred & {name}
        else:
            fields[name] = _infer_field(name, array, length)
            inferred |= {name} - STANDARD.keys()
    objective = before.objective
    if objective is None and "targets" in row and {"dataset_ids", "token_type_ids"} & row.keys():
        objective = "causal" if "dataset_ids" in row else "masked"  # as a blend's rows are, or BERT's
    return dataclasses.replace(
        before, fields=fields, length=length, objective=objective, inferred=frozenset(inferred)
    )


def _has_form(spec: Spec, name: str, array: np.ndarray) -> bool:
    return name in spec and spec.shape(name) == array.shape and spec.fields[name].dtype == array.dtype


def _infer_field(name: str, array: np.ndarray, length: int | None) -> Field:
    axes: list[Any] = list(array.shape)
    known = STANDARD.get(name)
    if axes and not is_private(name) and (known is None or "token" in known.axes):
        place = -1 if name in ("input_ids", "segment_ids") else 0
        if axes[place] == length:
            axes[place] = "token"
    if known and known.cleared:
        return Field(array.dtype, tuple(axes), known.fill, optional=name == "class_ids", cleared=True)
    return Field(array.dtype, tuple(axes))


def as_numbers(name: str, value: Any) -> np.ndarray | None:
    """`value` in the 32-bit type that JAX would give it, or None if it is not an array of numbers."""
    if value is None or isinstance(value, str | bytes | dict):
        return None
    try:
        array = np.asarray(value)
    except ValueError:  # ragged
        return None
    if array.dtype.kind not in "biufc" and "float" not in array.dtype.name:  # bfloat16 has kind V
        return None
    narrow = _NARROWER.get((array.dtype.kind, array.itemsize))  # `dtype.name` is slow.
    if narrow is None:
        return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))
    narrowed: np.ndarray = array.astype(narrow)
    if array.dtype.kind in "iu" and (wrapped := narrowed != array).any():
        raise BadContent(
            f"{quoted(name)} holds {array[wrapped].flat[0]}, which JAX would wrap to 32 bits. "
            "Drop the field or split it in two."
        )
    return narrowed


_NARROWER = {("i", 8): np.int32, ("u", 8): np.uint32, ("f", 8): np.float32, ("c", 16): np.complex64}


def store(column: np.ndarray, slot: int, name: str, value: Any) -> None:
    """Writes one row's `value` into a batched field, unless that would change the value."""
    if column.dtype == object:
        column[slot] = value
        return
    if value is None:
        raise BadContent(
            f"{quoted(name)} is null, but other rows have a value. Fill it in, or leave such records out "
            "with `where`."
        )
    numbers = as_numbers(name, value)
    if numbers is None or numbers.shape != column.shape[1:]:
        got = f"is {quoted(value)}" if numbers is None else f"has shape {numbers.shape}"
        raise BadContent(
            f"{quoted(name)} {got}, but other rows have shape {column.shape[1:]}. "
            "Rows need one shape: set `packing` for tokens, or pad the field."
        )
    column[slot] = numbers
    if numbers.dtype != column.dtype and not np.array_equal(column[slot], numbers):
        raise BadContent(
            f"{quoted(name)} is {numbers.dtype}, and does not fit the {column.dtype} of other rows. "
            "Give it one type throughout."
        )
