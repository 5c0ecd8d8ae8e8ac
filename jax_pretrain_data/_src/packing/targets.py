"""Causal targets."""

import numpy as np

from jax_pretrain_data._src.core.compiling import kernel
from jax_pretrain_data._src.core.spec import IGNORE, SAME_AS_INPUT


@kernel
def as_target(token: np.int32, label: np.int32) -> tuple[np.int32, np.float32]:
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
            targets[row, i], weights[row, i] = as_target(input_ids[row, i + 1], label)
        targets[row, last], weights[row, last] = 0, 0
        if following[row] >= 0:
            end = last
            while end > 0 and segment_ids[row, end] == 0:
                end -= 1
            targets[row, end], weights[row, end] = following[row], 1
