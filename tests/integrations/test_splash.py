import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import jax_pretrain_data as jpd
from tests.integrations import attention_support
from tests.integrations.attention_support import assert_equals_dense, comparison, random_rows, sharding_of
from tests.multihost.launcher import launch

splash = functools.partial(jpd.attention.splash, tile=128, interpret=True)


def example(layout=None, sharding=None):
    """1,024 tokens: segments of 400, 300 and 212, then padding. Tile rows begin at tiles 0 0 0 0 3 3 5 5."""
    return jpd.Loader(
        sources={"data": [[1] * 400, [2] * 300, [3] * 212]},
        packing={"method": "best_fit", "length": 1024},
        transforms=[{"kind": "sequence_layout", "layout": layout, "shards": 2}] if layout else [],
        batch_size=1,
        shuffle=False,
        sharding=sharding,
    ).batch(0)


def test_outputs_and_gradients_equal_dense_attention_on_one_device():
    assert_equals_dense(comparison(), None, range(4))


def test_they_do_with_rows_tokens_and_heads_split():
    by_head = sharding_of((2, 2, 2), ("data", "sequence", "model"))
    assert_equals_dense(comparison(by_head), sharding_of((2, 2, 2)), range(4, 6))


def test_they_do_on_two_processes(tmp_path):
    launch(attention_support.__file__, [], tmp_path, processes=2)


def test_it_runs_on_explicit_axes_and_in_bfloat16():
    sharding = sharding_of((2, 2), axis_type=AxisType.Explicit)
    batch = random_rows(0, "document_zigzag", 256, sharding)
    x = np.random.default_rng(0).normal(size=(2, 256, 2, 16)).astype(jnp.bfloat16)
    found = jax.jit(functools.partial(splash, sharding=sharding))(*[jax.device_put(x, sharding)] * 3, batch)
    batch = jax.device_get(batch)
    expected = jax.nn.dot_product_attention(*[x.astype(np.float32)] * 3, mask=jpd.attention_mask(batch))
    real = batch["segment_ids"] > 0
    assert found.dtype == jnp.bfloat16
    np.testing.assert_allclose(np.asarray(found, np.float32)[real], expected[real], atol=0.05)


@pytest.mark.parametrize("layout", [None, "zigzag"])
def test_dead_tiles_are_not_visited(layout):
    """A visited tile spreads a NaN to all its queries, masked or not. The stock kernel spoils all eight."""
    sharding = sharding_of((1, 2)) if layout else None
    batch, ones = example(layout, sharding), jnp.ones((1, 1024, 1, 8))
    columns = np.asarray(jpd.attention.natural_order(batch))[0]

    def spoilt_tiles(array):
        return sorted({*(columns[np.isnan(array[0]).any((1, 2))] // 128).tolist()})

    def nan_at(column):
        return ones.at[0, columns.tolist().index(column)].set(jnp.nan)

    @jax.jit
    def attend(value, cotangent):
        output, backward = jax.vjp(
            lambda *inputs: splash(*inputs, batch, sharding=sharding), ones, ones, value
        )
        return output, *backward(cotangent)

    output, to_query, *_ = attend(nan_at(0), ones)
    assert spoilt_tiles(output) == spoilt_tiles(to_query) == [0, 1, 2, 3]
    *_, to_key, to_value = attend(ones, nan_at(900))
    assert spoilt_tiles(to_key) == spoilt_tiles(to_value) == [5, 6, 7]


@pytest.mark.parametrize("shape", [None, (2, 2)])
def test_it_lowers_for_tpu_with_its_gradients(shape):
    sharding = shape and sharding_of(shape)

    def loss(query, key, value, batch):
        return jpd.attention.splash(query, key, value, batch, sharding=sharding).sum()

    query, key = (jax.ShapeDtypeStruct((2, 32768, heads, 128), jnp.bfloat16) for heads in (32, 8))
    batch = dict.fromkeys(["segment_ids", "positions"], jax.ShapeDtypeStruct((2, 32768), jnp.int32))
    traced = jax.jit(jax.grad(loss, (0, 1, 2))).trace(query, key, key, batch)
    assert traced.lower(lowering_platforms=("tpu",)).as_text().count("tpu_custom_call") == 3


@pytest.mark.parametrize(
    ("length", "shards", "tile", "message"),
    [
        (768, 1, 512, "512 does not divide the 768 tokens .* Pass tile=256, or set packing.length .* of 512"),
        (
            512,
            2,
            512,
            "512 does not divide the 256 tokens .* Pass tile=256, or set packing.length .* of 1024",
        ),
        (384, 2, 128, r"does not divide the 192 tokens .*\. Set packing.length to a multiple of 256"),
        (512, 1, 64, "tile: got 64, but it must be a multiple of 128"),
    ],
)
def test_a_tile_that_does_not_fit_is_refused_with_the_fix(length, shards, tile, message):
    sharding, x = sharding_of((1, shards)), jnp.ones((2, length, 1, 8))
    with pytest.raises(jpd.ConfigError, match=message):
        splash(x, x, x, random_rows(0, None, length, sharding), sharding=sharding, tile=tile)


@pytest.mark.parametrize("given", [None, (1, 4)])
def test_a_sharding_other_than_the_layouts_is_refused(given):
    batch, x = example("document_zigzag", sharding_of((1, 2))), jnp.ones((1, 1024, 1, 8))
    with pytest.raises(jpd.ConfigError, match="laid out for 2. Pass the sharding that the loader was given"):
        splash(x, x, x, batch, sharding=given and sharding_of(given))


def test_heads_before_tokens_are_refused():
    x = jnp.ones((1, 2, 1024, 8))
    with pytest.raises(jpd.ConfigError, match=r"must be \[B, L, heads, features\]"):
        splash(x, x, x, example())
