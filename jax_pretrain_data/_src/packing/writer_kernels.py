"""The loops that write segments into rows, for `packing/writer.py` and for `next_token`.

The segments of a batch are listed row after row: row `r` holds segments `bounds[r]` to `bounds[r + 1]`.
"""

import numpy as np

from jax_pretrain_data._src.core.addresses import array_at
from jax_pretrain_data._src.core.compiling import brief_kernel, inline_kernel, kernel
from jax_pretrain_data._src.core.ranges import copy
from jax_pretrain_data._src.core.spec import IGNORE, SAME_AS_INPUT

CAUSAL_FIELDS = ("input_ids", "segment_ids", "positions", "targets", "loss_weights")
BLANK = -1  # in place of the start of an excluded record's piece


@brief_kernel
def segment_lengths(token_bounds: np.ndarray, planned: np.ndarray) -> np.ndarray:
    """A segment's piece may be longer than planned, or shorter if the record is masked."""
    lengths = np.empty(len(planned), np.int64)
    for i in range(len(planned)):
        lengths[i] = min(token_bounds[i + 1] - token_bounds[i], planned[i])
    return lengths


@brief_kernel
def count_built(lengths: np.ndarray, bounds: np.ndarray, members: np.ndarray, built: np.ndarray) -> None:
    """Adds to each member's counts of rows and tokens."""
    for row in range(len(members)):
        built[members[row], 0] += 1
        for segment in range(bounds[row], bounds[row + 1]):
            built[members[row], 1] += lengths[segment]


@kernel
def _copy_column(values: np.ndarray, target: np.ndarray) -> None:
    """A kept column mostly lies between the ids. With that step known, the loop becomes vector code."""
    if values.strides[0] != 2 * values.itemsize:
        copy(values, target)
        return
    between = array_at(np.int64(values.ctypes.data), 2 * len(target), values)
    for i in range(np.uint64(len(target))):
        target[i] = between[np.uint64(2) * i]


@kernel
def write_tokens(
    values: np.ndarray,
    firsts: np.ndarray,
    lengths: np.ndarray,
    bounds: np.ndarray,
    slots: np.ndarray,
    fill: float,
    out: np.ndarray,
) -> None:
    """Row `slots[r]` of `out` gets its segments' values, `lengths[s]` from `firsts[s]`, then `fill`."""
    for row in range(len(slots)):
        target, at = out[slots[row]], 0
        for segment in range(bounds[row], bounds[row + 1]):
            _copy_column(values[firsts[segment] :], target[at : at + lengths[segment]])
            at += lengths[segment]
        target[at:] = fill


@kernel
def write_layout(
    lengths: np.ndarray, bounds: np.ndarray, slots: np.ndarray, segment_ids: np.ndarray, positions: np.ndarray
) -> None:
    """Numbers each row's segments from 1 and their tokens from 0. Empty segments get no number."""
    for row in range(len(slots)):
        row_ids, row_positions = segment_ids[slots[row]], positions[slots[row]]
        at = number = 0
        for segment in range(bounds[row], bounds[row + 1]):
            length = lengths[segment]
            if length:
                number += 1
                row_ids[at : at + length] = number
                counting = row_positions[at : at + length]
                for i in range(len(counting)):
                    counting[i] = i
                at += length
        row_ids[at:] = 0
        row_positions[at:] = 0


@brief_kernel
def write_following(
    labels: np.ndarray,
    token_bounds: np.ndarray,
    lengths: np.ndarray,
    bounds: np.ndarray,
    slots: np.ndarray,
    out: np.ndarray,
) -> None:
    """The label after each row's last token, where more of that record was read than the row holds."""
    for row in range(len(slots)):
        last = bounds[row + 1] - 1
        out[slots[row]] = IGNORE
        if last >= bounds[row] and token_bounds[last] + lengths[last] < token_bounds[last + 1]:
            out[slots[row]] = labels[token_bounds[last] + lengths[last]]


@inline_kernel
def _as_target(token: np.int32, label: np.int32) -> tuple[np.int32, np.float32]:
    """The target and weight of the position before this token. Without a branch, loops stay vector code."""
    label = token if label == SAME_AS_INPUT else label
    return (label if label >= 0 else np.int32(0)), np.float32(label >= 0)


@kernel
def shift_rows(
    input_ids: np.ndarray,
    labels: np.ndarray,
    segment_ids: np.ndarray,
    following: np.ndarray,
    targets: np.ndarray,
    weights: np.ndarray,
) -> None:
    """Each position's target is the next label of its segment; a row's last token's is `following`."""
    last = input_ids.shape[1] - 1
    for row in range(len(input_ids)):
        for i in range(last):
            goes_on = (segment_ids[row, i] == segment_ids[row, i + 1]) & (segment_ids[row, i] != 0)
            label = labels[row, i + 1] if goes_on else np.int32(IGNORE)
            targets[row, i], weights[row, i] = _as_target(input_ids[row, i + 1], label)
        targets[row, last], weights[row, last] = 0, 0
        if following[row] >= 0:
            end = last
            while end > 0 and segment_ids[row, end] == 0:
                end -= 1
            targets[row, end], weights[row, end] = following[row], 1


@kernel
def write_causal_rows(
    ids: np.ndarray,
    labels: np.ndarray,
    segments: tuple[np.ndarray, np.ndarray, np.ndarray],
    bounds: np.ndarray,
    slots: np.ndarray,
    pad_id: int,
    continues: bool,
    out: tuple[np.ndarray, ...],
) -> int:
    """Writes `CAUSAL_FIELDS` in one pass. Returns the largest id or target.

    A negative id counts as unsigned, and so as 2**31 or more.

    Args:
        segments: Where each one starts in `ids` and `labels`, its length, and the bounds of the pieces.
        continues: Whether a piece's token beyond its segment is that segment's last target.
    """
    starts, lengths, read = segments
    input_ids, segment_ids, positions, targets, weights = out
    largest, step = np.uint32(0), np.uint64(1)  # Unsigned indices let the loops become vector code.
    for row in range(len(slots)):
        slot, at, number = np.uint64(slots[row]), np.uint64(0), 0
        for segment in range(bounds[row], bounds[row + 1]):
            length = np.uint64(lengths[segment])
            if not length:
                continue
            if starts[segment] == BLANK:
                number += 1
                for i in range(length):
                    input_ids[slot, at + i] = pad_id
                    segment_ids[slot, at + i] = number
                    positions[slot, at + i] = i
                    targets[slot, at + i], weights[slot, at + i] = 0, 0
                at += length
                continue
            piece, piece_labels = ids[starts[segment] :], labels[starts[segment] :]
            number, largest = number + 1, max(largest, np.uint32(piece[0]))
            goes_on = continues and lengths[segment] < read[segment + 1] - read[segment]
            for i in range(length if goes_on else length - step):
                token, label = np.int32(piece[i + step]), np.int32(piece_labels[i + step])
                input_ids[slot, at + i], segment_ids[slot, at + i] = piece[i], number
                target, weights[slot, at + i] = _as_target(token, label)
                positions[slot, at + i], targets[slot, at + i] = i, target
                largest = max(largest, max(np.uint32(token), np.uint32(target)))
            at += length
            if not goes_on:
                last = slot, at - step
                input_ids[last], segment_ids[last] = piece[length - step], number
                positions[last], targets[last], weights[last] = length - step, 0, 0
        for i in range(at, np.uint64(input_ids.shape[1])):
            input_ids[slot, i], segment_ids[slot, i], positions[slot, i] = pad_id, 0, 0
            targets[slot, i], weights[slot, i] = 0, 0
    return int(largest)


@brief_kernel
def spans_in_rows(
    pieces: np.ndarray, lengths: np.ndarray, bounds: np.ndarray, slots: np.ndarray
) -> np.ndarray:
    """The slot, start and stop of these ascending segments, and whether each is its row's last."""
    spans, row = np.empty((len(pieces), 4), np.int64), 0
    for i in range(len(pieces)):
        while bounds[row + 1] <= pieces[i]:
            row += 1
        start = lengths[bounds[row] : pieces[i]].sum()
        spans[i, 0], spans[i, 1], spans[i, 2] = slots[row], start, start + lengths[pieces[i]]
        spans[i, 3] = pieces[i] == bounds[row + 1] - 1
    return spans


@kernel
def write_arrays(
    values: np.ndarray,
    firsts: np.ndarray,
    lengths: np.ndarray,
    bounds: np.ndarray,
    slots: np.ndarray,
    out: np.ndarray,
) -> None:
    """`write_tokens` for bytes `[tokens, width]`, whose rows may lie apart. The rest of a row gets zeros."""
    width = values.shape[1]
    for row in range(len(slots)):
        target, at = out[slots[row]], 0
        for segment in range(bounds[row], bounds[row + 1]):
            for token in range(firsts[segment], firsts[segment] + lengths[segment]):
                # Numba makes vector code only for an array that it knows to be contiguous.
                own = array_at(np.int64(values.ctypes.data) + token * values.strides[0], width, np.uint8)
                copy(own, target[at : at + width])
                at += width
        target[at:] = 0


@brief_kernel
def fill_spans(spans: np.ndarray, value: int, out: np.ndarray) -> None:
    for i in range(len(spans)):
        row = out[spans[i, 0]][spans[i, 1] : spans[i, 2]]
        for column in range(len(row)):
            row[column] = value
