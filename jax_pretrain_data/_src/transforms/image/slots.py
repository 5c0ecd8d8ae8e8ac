"""The `images` field. A row has one image, or if it is packed, an axis of *slots* for them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jax_pretrain_data._src.core.errors import ConfigError
from jax_pretrain_data._src.core.spec import Spec


def has_slots(spec: Spec) -> bool:
    return spec.fields["images"].axes[0] == "image"


def in_use(batch: Mapping[str, Any]) -> Any:
    """Which slots hold an image: `[rows, slots]`, on the host or on the devices."""
    return batch["image_mask"] & batch["row_mask"][..., None]


def require_images(spec: Spec) -> None:
    """Raises a `ConfigError` unless `images` is what `decode_image` gives."""
    spec.require("images", fix="Put decode_image before it.")
    dtype, shape = np.dtype(spec.fields["images"].dtype), spec.shape("images")
    sides = [axis for axis in spec.fields["images"].axes if axis != "image"]
    if dtype != np.uint8 or len(sides) != 3 or shape[-1] != 3 or 0 in shape:
        raise ConfigError(
            f"kind: it needs images as uint8[height, width, 3], but they are {dtype}{list(shape)}. "
            "Put decode_image before it."
        )
