"""Labels that only say which tokens are trained, kept in the sign bit of the token."""

import numpy as np

from jax_pretrain_data._src.core.compiling import kernel


@kernel
def fold_labels(ids: np.ndarray, labels: np.ndarray, out: np.ndarray) -> bool:
    """Writes `~id` for each token with a negative label. False if another label is not its token."""
    fits = True
    for i in range(len(out)):
        fits &= (labels[i] < 0) | (labels[i] == ids[i])
        out[i] = ~ids[i] if labels[i] < 0 else ids[i]
    return fits


@kernel
def _unfolded(token: np.int32, ignore: int) -> tuple[np.int32, np.int32]:
    return np.int32(~token if token < 0 else token), np.int32(ignore if token < 0 else token)


@kernel
def unfold_labels(tokens: np.ndarray, ignore: int, labels: np.ndarray) -> None:
    """The inverse, which leaves the ids in `tokens`."""
    for i in range(len(tokens)):
        tokens[i], labels[i] = _unfolded(tokens[i], ignore)


@kernel
def unfold_column(table: np.ndarray, ignore: int, ids: np.ndarray, labels: np.ndarray) -> None:
    """The same for tokens that are the first column of a table."""
    values, width = table.reshape(-1), np.uint64(table.shape[1])
    if width == 2:  # With a constant step, the loop becomes vector code.
        for i in range(np.uint64(len(ids))):
            ids[i], labels[i] = _unfolded(values[np.uint64(2) * i], ignore)
    else:
        for i in range(np.uint64(len(ids))):
            ids[i], labels[i] = _unfolded(values[width * i], ignore)
