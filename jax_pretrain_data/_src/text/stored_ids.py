"""Records that are already tokenised: `input_ids`, perhaps with labels, masks and other columns beside them.

Each column is joined over many records into one array, and checked there. Masks become labels, and stored
padding is removed. A column that would change what is trained in any other way is refused.
"""

import contextlib
import struct
from collections.abc import Callable, Mapping, Sequence, Sized
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jax_pretrain_data._src.core.checks import Checks
from jax_pretrain_data._src.core.errors import BadContent, quoted
from jax_pretrain_data._src.core.spec import IGNORE
from jax_pretrain_data._src.storage import buffers
from jax_pretrain_data._src.text.encoded import Encoded
from jax_pretrain_data._src.text.values import is_list_of_numbers

if TYPE_CHECKING:
    import pyarrow

# A token is trained only if each of these that the record has is 1 there.
_TRAINED_MASKS = ("completion_mask", "assistant_masks", "assistant_mask", "loss_mask", "label_mask")
OF_IDS_AND_LABELS = ("input_ids", "labels", *_TRAINED_MASKS)  # all that decides them, in unpadded records
_MASKS = ("attention_mask", *_TRAINED_MASKS)
# These show whether a record is several packed sequences. Within a sequence, each grows by this per token.
_STEPS = {"position_ids": 1, "positions": 1, "segment_ids": 0, "document_ids": 0, "sequence_ids": 0}
PER_TOKEN = ("input_ids", "labels", "token_type_ids", *_MASKS, *_STEPS)
# These columns show a packed record by having more items than this.
_SEQUENCE_LISTS = {"seq_lengths": 1, "seq_lens": 1, "doc_lens": 1, "cu_seqlens": 2}
_NEXT_SENTENCE = ("next_sentence_label", "next_sentence_labels")
_OTHER_TARGETS = (
    "Store what is trained as `labels`, one for each token and unshifted, or do without it with "
    "`columns: {unused: its_name}`"
)
_NOT_TOKENS = "Only tokens can be packed, so remove the column or the record"
_REFUSED = {
    **dict.fromkeys(("shift_labels", "targets", "target_ids", "decoder_input_ids"), _OTHER_TARGETS),
    **dict.fromkeys(("label_ids", "rejected_input_ids", "prompt_len", "prompt_length"), _OTHER_TARGETS),
    **dict.fromkeys(("masked_lm_labels", "masked_lm_positions", "masked_lm_ids"), _OTHER_TARGETS),
    **dict.fromkeys(
        ("mask", "input_mask", "loss_masks", "response_mask", "action_mask", "target_mask", "train_mask"),
        "Say what it means with `columns`, as in {loss_mask: its_name} or {attention_mask: its_name}",
    ),
    **dict.fromkeys(
        ("loss_weights", "loss_weight", "weights", "weight"),
        "Weights cannot be stored, but keep_columns can carry them to a transform of yours. If it holds a 0 "
        "or 1 for each token, set `columns: {loss_mask: its_name}`",
    ),
    **dict.fromkeys(
        ("images", "videos", "audios", "pixel_values", "pixel_values_videos", "input_features"), _NOT_TOKENS
    ),
}
# What the check `missing_columns` says of stored ids, after their place.
UNLABELLED = (
    "it holds ids without `labels` or a mask, so all would be trained, but others of the source have one. "
    "Add it, or give such records a source of their own."
)
READ_ID_COLUMNS = (*PER_TOKEN, *_SEQUENCE_LISTS, *_NEXT_SENTENCE)
ID_COLUMNS = (*READ_ID_COLUMNS, *_REFUSED)

TOKEN_FIELDS = ("token_type_ids",)  # the columns that become fields of the same name


class _Lists(NamedTuple):
    """One column: a list of numbers for each record, joined."""

    values: np.ndarray
    lengths: np.ndarray


def ids_of_records(records: Sequence[Mapping[str, Any]]) -> Encoded:
    """The tokens of records of ids. Raises `BadContent` if any is bad, or has other columns than the rest."""
    columns, present = {}, set().union(*records)
    for name in filter(present.__contains__, ID_COLUMNS):
        cells: list[Any] = [record.get(name) for record in records]
        if name in _REFUSED:
            _refuse_unless_empty(name, cells)
        elif any(cell is not None for cell in cells):
            columns[name] = _joined(
                name, list(map(np.atleast_1d, cells)) if name in _NEXT_SENTENCE else cells
            )
    return _checked(columns)


def _refuse_unless_empty(name: str, cells: list[Any]) -> None:
    for cell in cells:
        is_empty = cell is None or (
            isinstance(cell, Sized) and getattr(cell, "ndim", 1) != 0 and not len(cell)
        )
        changes_nothing = "weight" in name and isinstance(cell, int | float) and cell == 1
        if not is_empty and not changes_nothing:
            raise BadContent(f"it has {name!r}, which would change what is trained. {_REFUSED[name]}.")


def lengths_of_records(records: Sequence[Mapping[str, Any]]) -> np.ndarray:
    """`ids_of_records(records).lengths`, but most ids are left to be checked when they are read."""
    if not any("attention_mask" in record for record in records):
        with contextlib.suppress(TypeError):
            lengths = [len(record["input_ids"]) for record in records]
            if lengths == [len(record.get("labels", record["input_ids"])) for record in records]:
                return np.array(lengths, np.int64)
    return ids_of_records(records).lengths


def ids_of_table(table: "pyarrow.Table | pyarrow.RecordBatch") -> Encoded | None:
    """The tokens of an Arrow table, or None unless every record is sound and has `input_ids`."""
    import pyarrow
    from pyarrow import types

    columns = {}
    for name in set(ID_COLUMNS).intersection(table.column_names):
        column = table[name]
        if column.null_count == len(column):
            continue
        if isinstance(column, pyarrow.ChunkedArray):
            column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
        if name in _NEXT_SENTENCE and types.is_integer(column.type) and not column.null_count:
            columns[name] = _Lists(column.to_numpy(), np.ones(len(column), np.int64))
            continue
        if name in _REFUSED or not is_list_of_numbers(column.type):
            return None
        if types.is_floating(column.type.value_type) and name not in _MASKS:
            return None
        if column.null_count or (values := column.flatten()).null_count:
            return None
        columns[name] = _Lists(values.to_numpy(), column.value_lengths().to_numpy().astype(np.int64))
    try:
        return _checked(columns) if "input_ids" in columns else None
    except BadContent:
        return None


def ids_and_labels(stored: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """`input_ids` and any `labels`, from columns `OF_IDS_AND_LABELS` that have been checked before."""
    columns = {
        name: stored[name].astype(np.int32, copy=False) for name in stored.keys() & {"input_ids", "labels"}
    }
    for name in filter(stored.__contains__, _TRAINED_MASKS):
        columns["labels"] = np.where(stored[name], columns.get("labels", columns["input_ids"]), IGNORE)
    return columns


def check_labels(
    ids: np.ndarray,
    labels: np.ndarray | None,
    ends: np.ndarray,
    locate: Callable[[int], object],
    checks: Checks,
) -> None:
    """For a causal run, refuses a trained label that is another token than its id.

    Args:
        ends: Where each record ends among the joined `ids`.
        locate: Where a record is stored, given its place in `ends`.
    """
    if labels is None or checks.allows("shifted_labels"):
        return
    if (differs := (labels >= 0) & (labels != ids)).any():
        at = int(differs.argmax())
        checks.report(
            "shifted_labels",
            f"{locate(int(ends.searchsorted(at, side='right')))}: the id {ids[at]} has the label "
            f"{labels[at]}, but next_token shifts `labels` itself, so each must be its own id or {IGNORE}. "
            "Store them unshifted, or train every token with `columns: {unused: labels}`. If they are a "
            "masked model's, remove next_token.",
        )


def _joined(name: str, cells: list[Any]) -> _Lists:
    arrays = [_integers(name, cell) for cell in cells]
    lengths = np.fromiter(map(len, arrays), np.int64, len(arrays))
    dtype = np.result_type(*{array.dtype for array in arrays})
    # NumPy's common type for signed and unsigned 64-bit integers is a float.
    if dtype.kind == "f" and name not in _MASKS:
        raise _not_integers(name, cells[0])
    return _Lists(np.concatenate(arrays, out=buffers.empty((int(lengths.sum()),), dtype)), lengths)


def _integers(name: str, cell: Any) -> np.ndarray:
    if type(cell) is np.ndarray and cell.ndim == 1 and cell.dtype.kind in "iu":
        return cell
    try:
        if isinstance(cell, list | tuple) and not (name in _MASKS and float in map(type, cell)):
            # Several times as fast as NumPy's conversion, and it refuses floats.
            return np.frombuffer(struct.Struct(f"{len(cell)}i").pack(*cell), np.int32)
        array = np.asarray(cell)
    except (struct.error, TypeError, ValueError):
        for value in cell if isinstance(cell, list | tuple) else ():
            if isinstance(value, int) and not -(2**31) <= value < 2**31:
                raise _not_a_token(name, value) from None
        raise _not_integers(name, cell) from None
    if array.ndim == 1 and array.dtype.kind in ("iubf" if name in _MASKS else "iu"):
        return array
    if array.shape == (0,):
        return np.zeros(0, np.int32)
    raise _not_integers(name, cell)


def _not_integers(name: str, cell: Any) -> BadContent:
    return BadContent(f"{name!r} is {quoted(cell)}, but must be a list of integers, one a token.")


def _not_a_token(name: str, value: int) -> BadContent:
    shown = value if abs(value) < 2**64 else "a huge number"
    ignored = f", and {IGNORE} marks a token that is not trained" if name == "labels" else ""
    return BadContent(f"{name!r} holds {shown}, but token ids lie in [0, 2**31){ignored}.")


def _checked(columns: Mapping[str, _Lists]) -> Encoded:
    """Checks the joined columns, and applies their masks."""
    lengths, per_token = columns["input_ids"].lengths, {}
    for name in filter(columns.__contains__, PER_TOKEN):
        per_token[name], counts = columns[name]
        if (differs := counts != lengths).any():
            raise BadContent(
                f"it has {lengths[differs][0]} input_ids but {counts[differs][0]} {name}. "
                "Give one for each token, unshifted."
            )
    for name in filter(per_token.__contains__, ("input_ids", "labels", *TOKEN_FIELDS)):
        per_token[name] = _token_ids(name, per_token[name])
    masks = {name: _mask(name, per_token.pop(name)) for name in _TRAINED_MASKS if name in per_token}
    per_token |= ids_and_labels(per_token | masks)
    if "attention_mask" in per_token:
        real = _mask("attention_mask", per_token.pop("attention_mask"))
        if not real.all():  # Stored padding would be packed and trained as text.
            lengths = np.diff(real.nonzero()[0].searchsorted(np.cumsum(lengths)), prepend=0)
            per_token = {name: values[real] for name, values in per_token.items()}
    _refuse_packed(columns, per_token, lengths)
    return Encoded(
        lengths,
        per_token["input_ids"],
        per_token.get("labels"),
        per_token={name: per_token[name] for name in TOKEN_FIELDS if name in per_token},
        per_record=_next_sentence_labels(columns),
        first_bare=int((lengths > 0).argmax()) if "labels" not in per_token and lengths.any() else None,
    )


def _refuse_packed(
    columns: Mapping[str, _Lists], per_token: Mapping[str, np.ndarray], lengths: np.ndarray
) -> None:
    """Refuses a record of several sequences, which as one segment would see and predict each other."""
    signs = [
        name
        for name, most in _SEQUENCE_LISTS.items()
        if name in columns and columns[name].lengths.max() > most
    ]
    for name in filter(per_token.__contains__, _STEPS):
        breaks = 1 + np.flatnonzero(np.diff(per_token[name].astype(np.int64)) != _STEPS[name])
        if not np.isin(breaks, np.cumsum(lengths)).all():
            signs.append(name)
    if signs:
        types = " If it holds BERT's sentence types, set `columns: {token_type_ids: segment_ids}`."
        raise BadContent(
            f"its {signs[0]!r} shows several sequences, so it is already packed. Store each as a record, and "
            f"they are packed here.{types if signs[0] == 'segment_ids' else ''}"
        )


def _next_sentence_labels(columns: Mapping[str, _Lists]) -> dict[str, np.ndarray]:
    for name in filter(columns.__contains__, _NEXT_SENTENCE):
        values, counts = columns[name]
        if (counts != 1).any() or values.max() >= 2**31:
            raise BadContent(f"{name!r} must be one small number. Store each sequence as a record.")
        return {"next_sentence_labels": np.where(values < 0, -1, values.astype(np.int32))}
    return {}


def _token_ids(name: str, values: np.ndarray) -> np.ndarray:
    if not np.can_cast(values.dtype, np.int32) and (largest := int(values.max(initial=0))) >= 2**31:
        raise _not_a_token(name, largest)
    if (smallest := int(values.min(initial=0))) < 0:
        if name != "labels":
            raise _not_a_token(name, smallest)
        if np.count_nonzero(values < 0) != np.count_nonzero(values == IGNORE):
            raise _not_a_token(name, int(values[(values < 0) & (values != IGNORE)][0]))
    return values.astype(np.int32, copy=False)


def _mask(name: str, values: np.ndarray) -> np.ndarray:
    mask = values.astype(bool, copy=False)
    if (neither := values != mask).any():
        advice = (
            " If the record is already packed, store its parts as records." if "attention" in name else ""
        )
        raise BadContent(f"{name!r} holds {values[neither][0]}, but must be 0 or 1.{advice}")
    return mask
