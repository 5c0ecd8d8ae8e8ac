"""Images at native resolution: the grid of patches that a model's rule gives an image of any size.

Both rules do their arithmetic in the order of transformers' processors, so that they round alike.
"""

import functools
import math

import numpy as np

SIDE = 16  # pixels along a patch
VALUES = 3 * SIDE * SIDE  # in a patch: by row, then column, then channel
POOLED = 3  # Gemma 4 makes one token of a square of this many patches a side.
PATCHES_A_TOKEN = POOLED**2


def gemma4_grid(height: int, width: int, max_patches: int) -> tuple[int, int]:
    """The rows and columns of patches: as many whole tokens as fit, at about the image's own shape.

    >>> gemma4_grid(480, 640, 9 * 280), gemma4_grid(10, 5000, 9 * 280)
    ((42, 57), (3, 840))
    """
    scale = math.sqrt(max_patches * SIDE**2 / (height * width))
    rows, columns = (math.floor(scale * side / (POOLED * SIDE)) for side in (height, width))
    if not rows or not columns:
        along = min(max(height, width) // min(height, width), max_patches // PATCHES_A_TOKEN)
        rows, columns = (along, 1) if height > width else (1, along)
    return POOLED * rows, POOLED * columns


@functools.lru_cache(maxsize=1 << 12)
def naflex_grid(height: int, width: int, max_patches: int) -> tuple[int, int]:
    """The rows and columns of patches, at the largest scale that fits. SigLIP 2 finds it by bisection.

    >>> naflex_grid(480, 640, 256)
    (14, 18)
    """
    low, high, grid = 1e-5 / 10, 100.0, (1, 1)
    while high - low >= 1e-5:
        scale = (low + high) / 2
        rows, columns = math.ceil(height * scale / SIDE), math.ceil(width * scale / SIDE)
        if rows * columns <= max_patches:
            low, grid = scale, (rows, columns)
        else:
            high = scale
    return grid


def size_code(height: int, width: int) -> int:
    """An int32 that the token cache keeps of an image's size, to notice when that changes."""
    return ((height << 16) + width) % (2**31 - 1)


def reassembled(patches: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """The image `[height, width, 3]` that one slot's `patches` and `patch_positions` hold."""
    columns, rows = np.maximum(positions.max(axis=0) + 1, 1)
    grid = patches[: rows * columns].reshape(rows, columns, SIDE, SIDE, 3)
    return grid.swapaxes(1, 2).reshape(rows * SIDE, columns * SIDE, 3)
