"""What attention kernels need to know of packed rows, computed from `segment_ids` and `positions`.

A `sequence_layout` reorders a row's tokens. Their *natural order* is the one before that: by segment, then by
position, with padding last. Nothing here looks at where a token lies in the array, so it holds under every
layout.
"""

from collections.abc import Mapping
from numbers import Integral
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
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
    if count is not None and not is_positive(count):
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


def natural_order(batch: Mapping[str, Any]) -> jax.Array:
    """int32 `[B, L]`: the column that each token had before `sequence_layout`.

    Padding tokens are all alike, and take the last columns in the order in which they lie.

    >>> batch = {"segment_ids": [[1, 0, 1, 2]], "positions": [[0, 0, 1, 0]]}
    >>> natural_order(batch).tolist()
    [[0, 3, 1, 2]]
    """
    return _sharded_like(_sorted_batch(batch).as_laid_out()[0], batch["segment_ids"])


def segment_starts(batch: Mapping[str, Any]) -> jax.Array:
    """int32 `[B, L]`: the natural column at which each token's segment begins. Padding is one more segment.

    A query sees the keys from this column up to its own.

    >>> segment_starts({"segment_ids": [[1, 1, 2, 2, 0]], "positions": [[0, 1, 0, 1, 0]]}).tolist()
    [[0, 0, 2, 2, 4]]
    """
    return _sharded_like(_sorted_batch(batch).as_laid_out()[1], batch["segment_ids"])


def lengths_and_offsets(batch: Mapping[str, Any], max_segments: int) -> tuple[jax.Array, jax.Array]:
    """The segments' lengths `[B, M]` and natural start columns `[B, M + 1]`, for cuDNN and TransformerEngine.

    Unused places hold -1. A row with more than `max_segments` segments is an error, also under `jit`, where
    JAX raises it when the step runs: those kernels would pass over the further segments without a word.

    >>> batch = {"segment_ids": [[1, 1, 1, 2, 2, 0]], "positions": [[0, 1, 2, 0, 1, 0]]}
    >>> [array.tolist() for array in lengths_and_offsets(batch, max_segments=3)]
    [[[3, 2, -1]], [[0, 3, -1, -1]]]
    """
    if not is_positive(max_segments):
        raise ConfigError(f"max_segments: got {quoted(max_segments)}, but it must be a positive Python int.")
    rows = _sorted_batch(batch)
    columns = _columns(rows.starts)
    is_first = (rows.starts == columns) & rows.is_real
    _check_segment_count(is_first.sum(-1).max(), max_segments)
    # Every other column stands for the end of the real tokens, so sorting gives the segments' bounds.
    end = rows.is_real.sum(-1, keepdims=True, dtype=jnp.int32)
    bounds = jnp.sort(jnp.where(is_first, columns, end))[..., : max_segments + 1]
    bounds = jnp.concatenate([bounds, jnp.repeat(end, max_segments + 1 - bounds.shape[-1], axis=-1)], -1)
    lengths = jnp.diff(bounds)
    return jnp.where(lengths > 0, lengths, -1), jnp.where(bounds < end, bounds, -1)


def _check_segment_count(most: jax.Array, max_segments: int) -> None:
    def check(count: Any) -> None:
        if count > max_segments:
            raise ConfigError(
                f"max_segments: it is {max_segments}, but a row has {count} segments. Pass the most segments "
                "in a row, which `jax-pretrain-data inspect` prints."
            )

    if isinstance(most, jax.core.Tracer):  # Only a step that is at fault calls back to the host.
        jax.lax.cond(most > max_segments, lambda: jax.debug.callback(check, most), lambda: None)
    else:
        check(most)


class SortedRows(NamedTuple):
    """Rows in natural order. Each array has a value for each natural column."""

    places: jax.Array  # where the token lies in the batch
    starts: jax.Array  # the natural column at which its segment begins
    is_real: jax.Array  # false in padding

    def as_laid_out(self) -> tuple[jax.Array, jax.Array]:
        """Each token's natural column and its segment's start, in the order of the batch."""
        _, columns, starts = jax.lax.sort((self.places, _columns(self.places), self.starts))
        return columns, starts


def sort_rows(segment_ids: jax.Array, positions: jax.Array) -> SortedRows:
    """Puts whole rows in natural order. It only sorts and scans, which every sharding of rows allows."""
    padding, columns = jnp.iinfo(jnp.int32).max, _columns(segment_ids)
    keys = jnp.where(segment_ids == 0, padding, segment_ids)
    ids, _, places = jax.lax.sort((keys, positions, columns), num_keys=3)
    starts = jax.lax.cummax(jnp.where(ids != jnp.roll(ids, 1, -1), columns, 0), ids.ndim - 1)
    return SortedRows(places, starts, ids != padding)


def token_fields(batch: Mapping[str, Any]) -> tuple[jax.Array, jax.Array]:
    """The batch's `segment_ids` and `positions`."""
    if missing := [name for name in ("segment_ids", "positions") if name not in batch]:
        raise ConfigError(
            f"batch: it lacks {' and '.join(missing)}. Set `packing`; if a convention renames these fields, "
            "pass a dict of the two under these names."
        )
    return jnp.asarray(batch["segment_ids"], jnp.int32), jnp.asarray(batch["positions"], jnp.int32)


def is_positive(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) > 0


def _sorted_batch(batch: Mapping[str, Any]) -> SortedRows:
    return sort_rows(*map(_whole_rows, token_fields(batch)))


def _columns(like: jax.Array) -> jax.Array:
    return jnp.zeros_like(like) + jnp.arange(like.shape[-1], dtype=jnp.int32)


def _whole_rows(field: Any) -> Any:
    """Gathers the token axis. JAX does that itself, except along a mesh's explicit axes."""
    if (sharding := _explicit_token_sharding(field)) is None:
        return field
    return jax.sharding.reshard(field, sharding.update(spec=PartitionSpec(*sharding.spec[:-1], None)))


def _sharded_like(array: jax.Array, field: Any) -> jax.Array:
    """Undoes `_whole_rows`."""
    sharding = _explicit_token_sharding(field)
    return array if sharding is None else jax.sharding.reshard(array, sharding)


def _explicit_token_sharding(field: Any) -> Any:
    """The sharding of `field`, if an explicit mesh axis splits its tokens."""
    if not isinstance(field, jax.Array) or jax.typeof(field).sharding.spec[-1] is None:
        return None
    return jax.typeof(field).sharding if isinstance(field, jax.core.Tracer) else field.sharding
