"""Packing and `next_token` in one pass over memory, which is what limits the common case."""

import numpy as np

from jax_pretrain_data._src.kernels.addresses import array_at, prefetch
from jax_pretrain_data._src.kernels.compile import kernel
from jax_pretrain_data._src.kernels.targets import as_target

FIELDS = ("input_ids", "segment_ids", "positions", "targets", "loss_weights")
BLANK = 0  # in place of the address of an excluded record's ids
# Shuffled rows lie far apart, so without asking ahead each would start by waiting for memory.
_SEGMENTS_AHEAD, _BYTES_AHEAD = 4, 512


@kernel
def write_causal_rows(
    types: tuple[np.ndarray, np.ndarray],
    segments: tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray],
    bounds: np.ndarray,
    slots: np.ndarray,
    pad_id: int,
    continues: bool,
    out: tuple[np.ndarray, ...],
) -> int:
    """Writes the `FIELDS` of the rows that `kernels/pack.py` describes, and returns the largest id or target.

    A negative id counts as unsigned, and so as 2**31 or more.

    Args:
        types: Arrays of the types of the ids and of their labels.
        segments: The addresses of each one's ids and labels, its length, and the bounds of the pieces.
        continues: Whether a piece's token beyond its segment is that segment's last target.
    """
    id_addresses, label_addresses, lengths, read = segments
    input_ids, segment_ids, positions, targets, weights = out
    largest, one = np.uint32(0), np.uint64(1)  # Unsigned indices let the loops become vector code.
    for row in range(len(slots)):
        slot, at, number = np.uint64(slots[row]), np.uint64(0), 0
        for segment in range(bounds[row], bounds[row + 1]):
            ahead = min(segment + _SEGMENTS_AHEAD, len(lengths) - 1)
            prefetch(id_addresses[ahead], min((lengths[ahead] + 1) * types[0].itemsize, _BYTES_AHEAD))
            length = np.uint64(lengths[segment])
            if not length:
                continue
            if id_addresses[segment] == BLANK:
                number += 1
                for i in range(length):
                    input_ids[slot, at + i] = pad_id
                    segment_ids[slot, at + i] = number
                    positions[slot, at + i] = i
                    targets[slot, at + i], weights[slot, at + i] = 0, 0
                at += length
                continue
            ids = array_at(id_addresses[segment], lengths[segment] + 1, types[0])
            labels = array_at(label_addresses[segment], lengths[segment] + 1, types[1])
            number, largest = number + 1, max(largest, np.uint32(ids[0]))
            goes_on = continues and lengths[segment] < read[segment + 1] - read[segment]
            for i in range(length if goes_on else length - one):
                token, label = np.int32(ids[i + one]), np.int32(labels[i + one])
                input_ids[slot, at + i], segment_ids[slot, at + i] = ids[i], number
                target, weights[slot, at + i] = as_target(token, label)
                positions[slot, at + i], targets[slot, at + i] = i, target
                largest = max(largest, max(np.uint32(token), np.uint32(target)))
            at += length
            if not goes_on:
                last = slot, at - one
                input_ids[last], segment_ids[last] = ids[length - one], number
                positions[last], targets[last], weights[last] = length - one, 0, 0
        for i in range(at, np.uint64(input_ids.shape[1])):
            input_ids[slot, i], segment_ids[slot, i], positions[slot, i] = pad_id, 0, 0
            targets[slot, i], weights[slot, i] = 0, 0
    return int(largest)
