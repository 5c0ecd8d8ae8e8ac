"""`value_range`: from stored values of any type to 8 bits."""

from typing import Literal

import numpy as np

from jax_pretrain_data._src.core.errors import BadContent

ValueRange = tuple[float, float] | Literal["auto"]

_STRIP_VALUES = 1 << 15  # As float64 they stay in the processor's cache.


def to_8_bits(values: np.ndarray, value_range: ValueRange, rows: int) -> np.ndarray:
    """The first `rows` rows as uint8. What is not a number becomes 0, as does an image of one value.

    >>> to_8_bits(np.array([[-2000, -1000, 0, 1000, np.nan]]), (-1000, 1000), rows=1).tolist()
    [[0, 0, 128, 255, 0]]
    """
    low, high = _extremes(values) if value_range == "auto" else value_range
    values = values[:rows]
    levels = np.empty(values.shape, np.uint8)
    step = max(1, _STRIP_VALUES // values[0].size)
    for top in range(0, len(values), step):
        strip = np.fmin(np.fmax(values[top : top + step], low, dtype=np.float64), high)
        levels[top : top + step] = np.rint((strip - low) * 255 / (high - low or 1))
    return levels


def _extremes(values: np.ndarray) -> tuple[float, float]:
    finite = values[np.isfinite(values)] if values.dtype.kind == "f" else values
    if not finite.size or float(finite.max()) - float(finite.min()) > 1e300:
        raise BadContent(
            "the image's values have no finite range. Write it again, or give value_range a pair."
        )
    return float(finite.min()), float(finite.max())
