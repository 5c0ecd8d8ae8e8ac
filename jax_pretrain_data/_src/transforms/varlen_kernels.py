"""Indices for kernels that skip padding. Each array has one row for each micro-batch."""

import numpy as np

from jax_pretrain_data._src.core.compiling import kernel


@kernel
def index_nonzero(values: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Writes where each row of `values` is not zero, then zeros. Returns the counts, even those too large."""
    counts = np.empty(len(values), np.int32)
    for group in range(len(values)):
        row, out, count = values[group], indices[group], 0
        for at in range(len(row)):
            if count < len(out):  # Writing first and counting after spares a branch that masks make random.
                out[count] = at
            count += row[at] != 0
        out[count:] = 0
        counts[group] = count
    return counts


@kernel
def take_indexed(
    values: np.ndarray, indices: np.ndarray, counts: np.ndarray, fill: int, out: np.ndarray
) -> None:
    """Writes each row's `values` at its first `counts` indices, then `fill`."""
    for group in range(len(values)):
        for i in range(counts[group]):
            out[group, i] = values[group, indices[group, i]]
        out[group, counts[group] :] = fill


@kernel
def index_segments(segment_ids: np.ndarray, length: int, cu_seqlens: np.ndarray) -> np.ndarray:
    """Writes the running lengths of the segments, then the total. Returns the counts, even those too large.

    Each row of `segment_ids` is a micro-batch's rows of `length` tokens, joined.
    """
    counts = np.empty(len(segment_ids), np.int32)
    for group in range(len(segment_ids)):
        count = tokens = 0
        for first in range(0, segment_ids.shape[1], length):
            previous = 0
            for segment in segment_ids[group, first : first + length]:
                if segment:
                    if segment != previous:
                        if count < cu_seqlens.shape[1]:
                            cu_seqlens[group, count] = tokens
                        count, previous = count + 1, segment
                    tokens += 1
        cu_seqlens[group, count:] = tokens
        counts[group] = count
    return counts
