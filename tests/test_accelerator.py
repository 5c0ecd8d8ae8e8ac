"""What could differ on a chip. To run it on yours: JPD_PLATFORM=tpu pytest tests/test_accelerator.py"""

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import accelerator
from tests.support import assert_same_batch

STEPS = 60  # Many more than are built ahead, so every host buffer is used again.


def test_batches_that_are_held_stay_right_while_their_buffers_are_used_again():
    batches, on_host = iter(accelerator.packed_rows(2048, 4)), accelerator.packed_rows(2048, 4, sharding=None)
    held = [next(batches) for _ in range(STEPS)]
    for step, batch in enumerate(held):
        assert_same_batch(batch, on_host.batch(step))


def test_a_step_may_overwrite_a_donated_batch():
    loader, on_host = accelerator.packed_rows(2048, 4), accelerator.packed_rows(2048, 4, sharding=None)
    invert = jax.jit(lambda batch: jax.tree.map(lambda field: field[..., ::-1], batch), donate_argnums=0)
    batches = iter(loader)
    inverted = [invert(next(batches)) for _ in range(STEPS)]  # Nothing waits for the devices here.
    for step, batch in enumerate(inverted):
        assert_same_batch(
            jax.tree.map(lambda field: np.asarray(field)[..., ::-1], batch), on_host.batch(step)
        )
    assert_same_batch(loader.batch(0), on_host.batch(0))


def test_the_platforms_packed_attention_equals_the_dense_mask():
    batch = accelerator.packed_rows(1024, 1).batch(0)
    assert batch["segment_ids"].max() > 1 and batch["segment_ids"].min() > 0
    inputs = np.random.default_rng(0).normal(size=(3, *batch["input_ids"].shape, 1, 128)).astype(jnp.bfloat16)
    inputs = [jax.device_put(array, accelerator.by_row()) for array in inputs]
    dense, packed = (jax.jit(attend)(*inputs, batch) for attend in (accelerator.dense, accelerator.packed))
    np.testing.assert_allclose(np.asarray(packed, np.float32), np.asarray(dense, np.float32), atol=0.06)
