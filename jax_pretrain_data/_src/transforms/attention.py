"""The attention mask of packed rows."""

from collections.abc import Mapping
from numbers import Integral
from typing import Any

import jax
from jax.sharding import PartitionSpec

from jax_pretrain_data._src.core.errors import ConfigError, quoted


def attention_mask(
    batch: Mapping[str, Any], causal: bool = True, bidirectional_images: int | None = None
) -> Any:
    """Boolean `[B, 1, L, L]` for `jax.nn.dot_product_attention`: true where a query may see a key.

    A token sees its own segment, and if `causal` only up to its own position. Positions decide, not
    array order, so the mask holds under every `sequence_layout`. Padding attends to padding, which
    keeps each softmax finite. It works on NumPy arrays and on JAX arrays, traced or not.

    Args:
        bidirectional_images: `image_tokens.count`, to let the placeholders of one image all see each other.

    >>> import numpy as np
    >>> batch = {"segment_ids": np.array([[1, 1, 2]]), "positions": np.array([[0, 1, 0]])}
    >>> attention_mask(batch)[0, 0].astype(int).tolist()
    [[1, 0, 0], [1, 1, 0], [0, 0, 1]]
    """
    count = bidirectional_images
    if count is not None and (isinstance(count, bool) or not isinstance(count, Integral) or count < 1):
        raise ConfigError(
            f"bidirectional_images: got {quoted(count)}, but it must be the number of placeholders an image, "
            "as in image_tokens.count."
        )
    segments = batch["segment_ids"]
    mask = segments[..., None, :, None] == _whole_rows(segments)[..., None, None, :]
    if causal:
        positions = batch["positions"]
        mask = mask & (positions[..., None, :, None] >= _whole_rows(positions)[..., None, None, :])
    if count:
        images = batch["image_indices"] // count  # -1 in text
        queries = images[..., None, :, None]
        mask = mask | ((queries == _whole_rows(images)[..., None, None, :]) & (queries >= 0))
    return mask


def _whole_rows(field: Any) -> Any:
    """Each shard of queries needs all keys. On a mesh's explicit axes, JAX must be told to gather them."""
    if not isinstance(field, jax.Array):
        return field
    *leading, token_axis = jax.typeof(field).sharding.spec
    if token_axis is None:
        return field
    sharding: Any = jax.typeof(field).sharding if isinstance(field, jax.core.Tracer) else field.sharding
    return jax.sharding.reshard(field, sharding.update(spec=PartitionSpec(*leading, None)))
