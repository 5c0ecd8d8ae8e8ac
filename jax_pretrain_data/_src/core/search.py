"""Searches of arrays that are too short to be worth a call of NumPy."""

import numpy as np

from jax_pretrain_data._src.core.compiling import brief_kernel, kernel


@kernel
def last_at_most(values: np.ndarray, value: int) -> int:
    """The place of the last of the ascending `values` that is at most `value`."""
    low, span = 0, len(values)
    while span > 1:
        half = span // 2
        low += half * (values[low + half] <= value)
        span -= half
    return low


@brief_kernel
def is_uniform(keys: np.ndarray) -> bool:
    return keys.min() == keys.max()
