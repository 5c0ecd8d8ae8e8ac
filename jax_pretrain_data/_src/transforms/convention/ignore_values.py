"""Labels for consumers that mark untrained positions with a value, not with a weight."""

import numpy as np

from jax_pretrain_data._src.core.compiling import kernel


@kernel
def where_trained(values: np.ndarray, weights: np.ndarray, ignore: int, out: np.ndarray) -> bool:
    """Writes `values` where the weight is not 0, and `ignore` elsewhere. False unless weights are 0 or 1."""
    fill, other_weights = np.int32(ignore), 0
    for i in range(len(out)):  # No branches, so that the loop becomes vector code.
        value, weight = values[i], weights[i]
        out[i] = value if weight != 0 else fill
        other_weights += (weight != 0) & (weight != 1)
    return other_weights == 0
