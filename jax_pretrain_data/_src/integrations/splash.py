"""JAX's splash attention kernel for TPUs, made to skip the tiles between documents.

The kernel computes attention in square tiles of queries and keys. It takes segment ids, but only masks with
them: which tiles it visits is fixed by tables that it derives from a static mask. Here those tables are
computed on the device for each row. The kernel is an experimental part of JAX, so all use of it stays in this
module.
"""

import functools
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from jax_pretrain_data._src.core.errors import ConfigError, quoted
from jax_pretrain_data._src.integrations.attention import is_positive, sort_rows, token_fields

_LANES = 128  # The width of a TPU's vector registers, which a tile must fill.


def splash(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    batch: Mapping[str, Any],
    *,
    sharding: NamedSharding | None = None,
    tile: int = 512,
    interpret: bool = False,
) -> jax.Array:
    """Causal attention within segments, under any `sequence_layout`. It has gradients.

    Shapes and the scale are those of `jax.nn.dot_product_attention`. The output in padding means nothing.

    Args:
        query: `[B, L, heads, features]`.
        key: `[B, L, key heads, features]`. The key heads may be fewer, if they divide the heads.
        value: Shaped as `key`.
        batch: The loader's batch, for its `segment_ids` and `positions`.
        sharding: The loader's sharding, which is needed on several devices. Keys and values are gathered
            along its sequence axis. A third entry in its spec names the mesh axis that splits the heads.
        tile: The side of a tile: a multiple of 128 that divides the tokens that a device has of a row.
        interpret: Runs the kernel slowly on any device, for tests.
    """
    segment_ids, positions = token_fields(batch)
    rows, tokens, heads = (*sharding.spec, None, None, None)[:3] if sharding else (None, None, None)
    if any(array.ndim != 4 or array.shape[:2] != segment_ids.shape for array in (query, key, value)):
        raise ConfigError(
            f"query, key and value must be [B, L, heads, features] where segment_ids is [B, L], but their "
            f"shapes are {query.shape}, {key.shape}, {value.shape} and {segment_ids.shape}."
        )
    _check_tiles(segment_ids, sharding, tile)
    attend = functools.partial(_attend_rows, sequence_axis=tokens, tile=tile, interpret=interpret)
    if sharding:
        by_head, by_token = PartitionSpec(rows, tokens, heads), PartitionSpec(rows, tokens)
        specs = (by_head, by_head, by_head, by_token, by_token)
        attend = jax.shard_map(attend, mesh=sharding.mesh, in_specs=specs, out_specs=by_head, check_vma=False)
    return attend(query, key, value, segment_ids, positions)


def _check_tiles(segment_ids: jax.Array, sharding: NamedSharding | None, tile: int) -> None:
    length, shards = segment_ids.shape[1], _sequence_shards(sharding)
    # Under `jit` on automatic axes, the batch's own sharding is unknown. The result is right for any.
    own = jax.typeof(segment_ids) if isinstance(segment_ids, jax.core.Tracer) else segment_ids
    if (laid_out := _sequence_shards(own.sharding)) not in (1, shards):
        raise ConfigError(
            f"sharding: it splits tokens {shards} ways, but the batch is laid out for {laid_out}. "
            "Pass the sharding that the loader was given."
        )
    if not is_positive(tile) or tile % _LANES:
        raise ConfigError(f"tile: got {quoted(tile)}, but it must be a multiple of {_LANES}.")
    if length % (unit := tile * shards):
        fitting = math.gcd(length, unit) // shards
        fix = f"Pass tile={fitting}, or set" if length % (_LANES * shards) == 0 else "Set"
        raise ConfigError(
            f"tile: {tile} does not divide the {length / shards:g} tokens that a device has of a row. "
            f"{fix} packing.length to a multiple of {unit}."
        )


def _sequence_shards(sharding: Any) -> int:
    axes = (*sharding.spec, None, None)[1] if isinstance(sharding, NamedSharding) else None
    return math.prod(sharding.mesh.shape[axis] for axis in jax.tree.leaves(axes))


def _attend_rows(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    segment_ids: jax.Array,
    positions: jax.Array,
    *,
    sequence_axis: Any,
    tile: int,
    interpret: bool,
) -> jax.Array:
    """One device's share. Its queries stay as they lie, and all keys and values are put in natural order."""
    from jax.experimental.pallas.ops.tpu.splash_attention import SegmentIds

    first: Any = 0
    count = query.shape[1]
    if sequence_axis is not None:
        first = jax.lax.axis_index(sequence_axis) * count
        key, value, segment_ids, positions = jax.lax.all_gather(
            (key, value, segment_ids, positions), sequence_axis, axis=1, tiled=True
        )

    def attend_row(q: jax.Array, k: jax.Array, v: jax.Array, ids: jax.Array, places: jax.Array) -> jax.Array:
        row = sort_rows(ids, places)
        columns, starts = (jax.lax.dynamic_slice_in_dim(array, first, count) for array in row.as_laid_out())
        kernel = _kernel(_live_tiles(columns, starts, tile, len(k)), columns, tile, interpret)
        k, v = (array.at[row.places].get(unique_indices=True, mode="promise_in_bounds") for array in (k, v))
        q, k, v = (array.swapaxes(0, 1) for array in (q * q.shape[-1] ** -0.5, k, v))
        return kernel(q, k, v, SegmentIds(starts, row.starts)).swapaxes(0, 1)  # A start names its segment.

    return jax.vmap(attend_row)(query, key, value, segment_ids, positions)


def _live_tiles(columns: jax.Array, starts: jax.Array, tile: int, length: int) -> jax.Array:
    """bool `[query tiles, key tiles]`: whether any of the tile's queries sees any of its keys."""
    key_tiles = jnp.arange(length // tile)
    sees = (starts[:, None] // tile <= key_tiles) & (key_tiles <= columns[:, None] // tile)
    return sees.reshape(-1, tile, len(key_tiles)).any(axis=1)


def _kernel(live: jax.Array, columns: jax.Array, tile: int, interpret: bool) -> Any:
    """JAX's causal kernel, with tables that visit only `live` tiles, for queries at these natural columns."""
    from jax.experimental.pallas.ops.tpu import splash_attention as library

    # The fused backward pass would keep a copy of the queries' gradient for each tile of keys.
    names = ("block_q", "block_kv", "block_q_dq", "block_kv_dq", "block_q_dkv", "block_kv_dkv")
    sizes: dict[str, Any] = dict.fromkeys(names, tile)
    causal = library.make_splash_mha_single_device(
        library.MultiHeadMask([library.CausalMask((tile, tile))]),
        block_sizes=library.BlockSizes(**sizes),
        interpret=interpret,
    )
    dtype = jnp.int8 if max(live.shape) <= 128 else jnp.int16  # The tables lie in scarce scalar memory.

    def tables(mask_info: Any, to_load: jax.Array) -> Any:
        block_mask, data_next = live[None].astype(jnp.int8), to_load[None].astype(dtype)
        return mask_info._replace(block_mask=block_mask, data_next=data_next, q_sequence=columns)

    return type(causal)(
        tables(causal.fwd_mask_info, _next_live(live)),
        tables(causal.dq_mask_info, _next_live(live)),
        tables(causal.dkv_mask_info, _next_live(live.T).T),  # This pass goes down the columns.
        **causal.kwargs,
    )


def _next_live(live: jax.Array) -> jax.Array:
    """For each tile, the column of the first live one from there on, whose data the kernel loads meanwhile.

    >>> _next_live(jnp.array([[False, True, False], [False, False, True], [True, False, False]])).tolist()
    [[1, 1, 2], [2, 2, 2], [0, 1, 1]]
    """
    flat = live.reshape(-1)
    following = jax.lax.cummin(
        jnp.where(flat, jnp.arange(live.size), live.size + flat.argmax()), reverse=True
    )
    return (following % live.shape[1]).reshape(live.shape)
