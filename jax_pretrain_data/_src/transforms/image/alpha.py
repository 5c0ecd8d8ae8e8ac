"""Lays transparent images on white. The colour under a transparent pixel is arbitrary, and often black."""

import numpy as np


def on_white(colours: np.ndarray, opacity: np.ndarray, *, is_premultiplied: bool = False) -> np.ndarray:
    """uint8 `[H, W, C]` as it looks on white, given each pixel's opacity from 0 to 1.

    >>> on_white(np.zeros((1, 3, 1), np.uint8), np.array([[0, 0.6, 1]]))[0, :, 0].tolist()
    [255, 102, 0]
    """
    if opacity.min() >= 1:
        return colours
    opacity = np.fmax(np.fmin(opacity, 1), 0).astype(np.float32)[..., None]
    shown = (colours if is_premultiplied else colours * opacity) + 255 * (1 - opacity)
    return np.rint(np.minimum(shown, 255)).astype(np.uint8)


def opacity_of(alpha: np.ndarray, bits: int | None = None) -> np.ndarray:
    """From 0 to 1. Integers of unknown depth are taken to have the fewest `bits` that fit, from 8.

    >>> opacity_of(np.array([0, 4095])).tolist()
    [0.0, 1.0]
    """
    if alpha.dtype.kind not in "iu":
        return alpha
    bits = bits or max(8, int(alpha.max()).bit_length())
    return np.divide(alpha, 2**bits - 1, dtype=np.float32)
