"""Random numbers for transforms that make their few choices a row in Python."""

import numpy as np

from jax_pretrain_data._src.core.compiling import kernel
from jax_pretrain_data._src.core.random import fold, uniform


@kernel
def draws(keys: np.ndarray, salt: np.uint64, count: int) -> np.ndarray:
    """For each key, its first `count` numbers in [0, 1). Asking for more changes none of them."""
    out = np.empty((len(keys), count))
    for row in range(len(keys)):
        key = fold(keys[row], salt)
        for i in range(count):
            out[row, i] = uniform(key, i)
    return out
