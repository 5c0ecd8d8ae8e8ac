"""The fields of Megatron's GPT samples. Their boundaries come from token values, not from an index."""

import numpy as np

from jax_pretrain_data._src.core.compiling import kernel

FIELDS = ("input_ids", "targets", "segment_ids", "positions", "loss_weights")
NO_TOKEN = -1


@kernel
def split_after(tokens: np.ndarray, eod: int, lengths: np.ndarray) -> int:
    """Writes the lengths of the segments that `eod` ends, and returns how many there are.

    >>> lengths = np.empty(5, np.int64)
    >>> lengths[: split_after(np.array([5, 0, 0, 7, 0]), 0, lengths)].tolist()
    [2, 1, 2]
    """
    count = start = 0
    for first in range(0, len(tokens) - 1, 64):
        block, found = tokens[:-1][first : first + 64], False
        for i in range(len(block)):  # This becomes vector code, unlike the search.
            found |= block[i] == np.int32(eod)
        for i in range(len(block) if found else 0):
            if block[i] == eod:
                lengths[count] = first + i + 1 - start
                count, start = count + 1, first + i + 1
    lengths[count] = len(tokens) - start
    return count + 1


@kernel
def write_rows(
    texts: np.ndarray,
    slots: np.ndarray,
    untrained_after: int,
    segment_after: int,
    reset_positions: bool,
    pad: int,
    out: tuple[np.ndarray, ...],
) -> None:
    """Writes the `FIELDS` of samples that have one token more than a row. Each token may be `NO_TOKEN`."""
    input_ids, targets, segment_ids, positions, weights = out
    length = texts.shape[1] - 1
    lengths = np.full(length, length)
    # As int32, so that the comparisons become vector code.
    skipped, padding = np.int32(untrained_after), np.int32(pad)
    for row in range(len(slots)):
        slot, at = np.uint64(slots[row]), np.uint64(0)
        count = 1 if segment_after == NO_TOKEN else split_after(texts[row, :-1], segment_after, lengths)
        for number in range(count):
            first_position = 0 if reset_positions else np.int64(at)
            for i in range(np.uint64(lengths[number])):
                token, target = np.int32(texts[row, at + i]), np.int32(texts[row, at + i + np.uint64(1)])
                input_ids[slot, at + i] = token if token != padding else np.int32(0)
                targets[slot, at + i] = target if target != padding else np.int32(0)
                segment_ids[slot, at + i], positions[slot, at + i] = number + 1, first_position + np.int64(i)
                weights[slot, at + i] = (token != skipped) & (target != padding)
            at += np.uint64(lengths[number])
