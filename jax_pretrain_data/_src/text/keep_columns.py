"""The `keep_columns` key: columns of numbers that reach the batch, one for each record or for each token.

A kept column becomes a field of bool, int32 or float32, whichever is the narrowest that holds all its cells.
A column with k numbers for each token is an *array*, such as a teacher's top k logits. Arrays are large, so
their 16-bit reals stay 16 bits wide. The *type* of one token's values is then a NumPy subarray type, such as
`(float16, (k,))`.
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
    """The type that holds values of all these types, which have one shape."""
    first, *others = dict.fromkeys(types)
    if not others:
        return first
    bases = (dtype.base if dtype.base in _TYPES else _TYPES[-1] for dtype in (first, *others))
    return np.dtype((max(bases, key=_TYPES.index), first.shape))


def type_of(values: np.ndarray) -> np.dtype:
    """The type of what each token or record has of a field."""
    return np.dtype((values.dtype, values.shape[1:]))


def other_shape(name: str, own: np.dtype, usual: np.dtype) -> str:
    """What is wrong with a kept column whose type has not the shape of the `usual` one."""
    ours, theirs = (
        f"lists of {dtype.shape[0]:,} numbers" if dtype.shape else "one number" for dtype in (own, usual)
    )
    return f"its {quoted(name)} has {ours} for each token, but other records have {theirs}. Make them alike."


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
        if values.ndim == 1 and 0 < len(real) < len(values) and len(values) % len(real) == 0:
            values = kept_values(
                name, np.reshape(record[name], (len(real), -1))
            )  # A tf.train.Example is flat.
        if len(values) != len(real):
            raise BadContent(
                f"it has {len(real):,} tokens but {len(values):,} {quoted(name)}. A kept list needs one "
                "value for each token, or one list of k values, unshifted."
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
        try:
            values = kept_values(
                name, _joined_lists(column) if is_list else column.to_numpy(zero_copy_only=False)
            )
        except BadContent:
            return None
        (per_token if is_list else per_record)[name] = values
    return encoded._replace(per_token=per_token, per_record=per_record)


def arrays_in(column: "pyarrow.Array") -> list[np.ndarray] | None:
    """Each record's array, if an Arrow column holds lists of equal lists of numbers.

    As Python's lists they would be slow to make, and would not say how wide their reals are.
    """
    is_nested = hasattr(column, "value_lengths") and not column.null_count
    if not is_nested or (values := _joined_lists(column)) is None or values.ndim < 2:
        return None
    return np.split(values, column.value_lengths().to_numpy().cumsum()[:-1])


def _joined_lists(column: "pyarrow.Array") -> np.ndarray | None:
    """The items of an Arrow column's lists. None if any is null, or if they are lists of unequal lengths."""
    items, shape = column.flatten(), []
    if hasattr(items, "value_lengths") and not items.null_count:
        if len(shape := np.unique(items.value_lengths().to_numpy()).tolist()) != 1 or not shape[0]:
            return None
        items = items.flatten()
    return None if items.null_count else items.to_numpy(zero_copy_only=False).reshape(-1, *shape)


def kept_values(name: str, cell: Any) -> np.ndarray:
    """A cell of a kept column, in the narrowest type that holds it."""
    try:
        stored = np.asarray(cell)
    except ValueError:  # ragged
        stored = np.array(None)
    if stored.ndim == 2 and stored.dtype.name in ("float16", "bfloat16") and stored.size:
        return stored
    if stored.dtype.kind not in "biuf" or stored.ndim > 2 or 0 in stored.shape[1:]:
        raise BadContent(
            f"its {quoted(name)} is {quoted(cell)}, but a kept column holds a number or a boolean, a list of "
            "them, or a list of such lists of one length. Convert it, as `preprocess` can."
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
