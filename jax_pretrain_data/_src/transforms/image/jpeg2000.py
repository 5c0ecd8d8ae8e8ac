"""Corrects how Pillow brings JPEG 2000 samples of other depths to 8 bits."""

import struct
from collections.abc import Callable
from typing import Any

import numpy as np

_CODESTREAM = b"\xff\x4f\xff\x51"
_COMPONENT_COUNT_AT = 40  # from its start. Three bytes for each component follow: first its sign and depth.
_SIGNED = 0x80


def _components(data: bytes) -> list[int]:
    """Where each component's sign and depth are stored."""
    start = 0 if data.startswith(_CODESTREAM) else data.find(b"jp2c" + _CODESTREAM) + 4
    if not data.startswith(_CODESTREAM, start):  # The box has a 64-bit length.
        start = data.index(_CODESTREAM)
    (count,) = struct.unpack_from(">H", data, start + _COMPONENT_COUNT_AT)
    return [start + _COMPONENT_COUNT_AT + 2 + 3 * component for component in range(count)]


def is_deep(data: bytes) -> bool:
    """Whether it has signed samples, or any of more than 8 bits."""
    return any(data[place] >= 8 for place in _components(data))


def last_depth(data: bytes) -> int:
    """The bits of its last component, which is any alpha."""
    return (data[_components(data)[-1]] & ~_SIGNED) + 1


def corrected(image: Any, data: bytes, open_image: Callable[[bytes], Any]) -> Any:
    """`image`, which was decoded from `data`, with its brightest samples at 255."""
    count = len(places := _components(data))
    depths = [(data[place] & ~_SIGNED) + 1 for place in places]
    if set(depths) == {8} or image.mode.startswith(("I", "P")) or count != len(image.getbands()):
        return image

    pixels = np.array(image).reshape(image.height, image.width, count)
    deep = np.array(depths) > 8
    if (may_have_wrapped := (pixels == 0) & deep).any():
        # Pillow rounds the brightest samples up to 256, and stores that as 0. Told that they have 8 bits,
        # the decoder clips them instead, which shows which zeros are really white.
        shallow = bytearray(data)
        for place, depth in zip(places, depths, strict=True):
            shallow[place] -= max(0, depth - 8)
        clipped = np.asarray(open_image(bytes(shallow))).reshape(pixels.shape)
        pixels[may_have_wrapped & (clipped > 127)] = 255
    for component, depth in enumerate(depths):
        if depth < 8:  # Pillow only shifts these, so that white is grey.
            stored = pixels[..., component].astype(np.uint16) >> (8 - depth)
            pixels[..., component] = stored * 255 // (2**depth - 1)
    image.frombytes(pixels.tobytes())
    return image
