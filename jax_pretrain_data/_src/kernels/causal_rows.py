"""Packing and `next_token` in one pass over memory, which is what limits the common case."""

import numpy as np

from jax_pretrain_data._src.kernels.compile import kernel
from jax_pretrain_data._src.kernels.targets import as_target

FIELDS = ("input_ids", "segment_ids", "positions", "targets", "loss_weights")
BLANK = -1  # in place of the start of an excluded record's piece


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
    """Writes the `FIELDS` of the rows that `kernels/pack.py` describes, and returns the largest id or target.

    A negative id counts as unsigned, and so as 2**31 or more.

    Args:
        segments: Where each one starts in `ids` and `labels`, its length, and the bounds of the pieces.
        continues: Whether a piece's token beyond its segment is that segment's last target.
    """
    starts, lengths, read = segments
    input_ids, segment_ids, positions, targets, weights = out
    largest, one = np.uint32(0), np.uint64(1)  # Unsigned indices let the loops become vector code.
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
            for i in range(length if goes_on else length - one):
                token, label = np.int32(piece[i + one]), np.int32(piece_labels[i + one])
                input_ids[slot, at + i], segment_ids[slot, at + i] = piece[i], number
                target, weights[slot, at + i] = as_target(token, label)
                positions[slot, at + i], targets[slot, at + i] = i, target
                largest = max(largest, max(np.uint32(token), np.uint32(target)))
            at += length
            if not goes_on:
                last = slot, at - one
                input_ids[last], segment_ids[last] = piece[length - one], number
                positions[last], targets[last], weights[last] = length - one, 0, 0
        for i in range(at, np.uint64(input_ids.shape[1])):
            input_ids[slot, i], segment_ids[slot, i], positions[slot, i] = pad_id, 0, 0
            targets[slot, i], weights[slot, i] = 0, 0
    return int(largest)
