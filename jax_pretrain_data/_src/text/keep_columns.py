"""The `keep_columns` key: columns of numbers that reach the batch, one for each record or for each token.

A kept column becomes a field of bool, int32 or float32, whichever is the narrowest that holds all its cells.
"""

import collections
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jax_pretrain_data._src.core.errors import BadContent, ConfigError, quoted
from jax_pretrain_data._src.core.spec import STANDARD, is_private
from jax_pretrain_data._src.text.encoded import Encoded
from jax_pretrain_data._src.text.stored_ids import READ_ID_COLUMNS

if TYPE_CHECKING:
    import pyarrow

_TYPES = (np.dtype(bool), np.dtype(np.int32), np.dtype(np.float32))  # Each can stand for those before it.

Fields = dict[str, np.ndarray]


def check_kept_names(names: Sequence[str]) -> None:
    for name, count in collections.Counter(names).items():
        if name in (*STANDARD, "labels", "image") or is_private(name) or not name:
            raise ConfigError(
                f"keep_columns: {quoted(name)} is reserved, as are all standard fields and names that start "
                f"with an underscore. Rename it with `columns: {{my_name: {name}}}`, and keep my_name."
            )
        if count > 1:
            raise ConfigError(f"keep_columns: it lists {quoted(name)} twice. Remove one.")


def widest(types: Iterable[np.dtype]) -> np.dtype:
    """The type that holds values of all these types."""
    return max(types, key=_TYPES.index)


def without_kept(record: Mapping[str, Any], names: Sequence[str]) -> Mapping[str, Any]:
    """The record without its kept columns, so that no check takes a kept weight or label for an ignored one.

    Columns of stored ids stay, since a kept mask still decides what is trained.
    """
    hidden = set(names).difference(READ_ID_COLUMNS) if names else None
    return {name: value for name, value in record.items() if name not in hidden} if hidden else record


def kept_of_record(record: Mapping[str, Any], names: Sequence[str], tokens: int) -> tuple[Fields, Fields]:
    """The per-token and the per-record fields that a record of so many `tokens` keeps."""
    per_token, per_record = {}, {}
    for name in names:
        if record.get(name) is None:
            raise BadContent(f"it has no {quoted(name)}, which keep_columns names. Fill it in.")
        values = kept_values(name, record[name])
        if not values.ndim:
            per_record[name] = values[None]
            continue
        is_padded = record.get("input_ids") is not None and record.get("attention_mask") is not None
        real = np.asarray(record["attention_mask"], bool) if is_padded else np.ones(tokens, bool)
        if len(values) != len(real):
            raise BadContent(
                f"it has {len(real):,} tokens but {len(values):,} {quoted(name)}. A kept list needs one "
                "value for each token, unshifted."
            )
        per_token[name] = values if len(real) == tokens else values[real]
    return per_token, per_record


def with_kept_of_table(
    encoded: Encoded, columns: Mapping[str, "pyarrow.Array"], names: Sequence[str]
) -> Encoded | None:
    """Adds the kept columns of an Arrow table. Gives None if its records must be checked one by one."""
    per_token, per_record = dict(encoded.per_token), dict(encoded.per_record)
    for name in names:
        if (column := columns.get(name)) is None or column.null_count:
            return None
        if is_list := hasattr(column, "value_lengths"):
            counts = (lists.value_lengths().to_numpy() for lists in (column, columns["input_ids"]))
            if any((lengths != encoded.lengths).any() for lengths in counts):
                return None
            column = column.flatten()
            if column.null_count:
                return None
        try:
            values = kept_values(name, column.to_numpy(zero_copy_only=False))
        except BadContent:
            return None
        (per_token if is_list else per_record)[name] = values
    return encoded._replace(per_token=per_token, per_record=per_record)


def kept_values(name: str, cell: Any) -> np.ndarray:
    """A cell of a kept column, in the narrowest type that holds it."""
    try:
        stored = np.asarray(cell)
    except ValueError:  # ragged
        stored = np.array(None)
    if stored.dtype.kind not in "biuf" or stored.ndim > 1:
        raise BadContent(
            f"its {quoted(name)} is {quoted(cell)}, but a kept column holds a number or a boolean, or a list "
            "of them. Convert it, as `preprocess` can."
        )
    if stored.dtype.kind == "b" or not stored.size:  # An empty list must not decide the column's type.
        return stored.astype(bool)
    with np.errstate(over="ignore"):
        values = stored.astype(np.float32 if stored.dtype.kind == "f" else np.int32, copy=False)
    if values is not stored:
        is_lost = np.isinf(values) & np.isfinite(stored) if stored.dtype.kind == "f" else values != stored
        if is_lost.any():
            raise BadContent(
                f"its {quoted(name)} holds {stored[is_lost].flat[0]}, which does not fit {values.dtype}. "
                "Scale it, or split it in two."
            )
    return values
