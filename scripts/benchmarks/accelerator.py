"""What the loader costs on one host's devices. It runs on the platform that `JPD_PLATFORM` names, by default
the CPU. Rows are packed from log-normal documents (median 600, sigma 1.1), one row for each device.

The wait is the share of a training loop that is spent in `next()`, with the trainer's own step and donated
state. Attention is timed forward and backward, with 8 heads of 128 features in bfloat16. Its packed form is
splash on a TPU and cuDNN's on a GPU. A CPU only interprets splash, on short rows, so its figure is no guide
to a chip's.
"""

import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jax_pretrain_data as jpd
from benchmarks.harness import Worker
from benchmarks.tasks import Figure, Size, Task
from benchmarks.timing import repeated

_VOCABULARY, _MAX_SEGMENTS = 512, 128

Attend = Callable[[jax.Array, jax.Array, jax.Array, Any], jax.Array]


def tasks(data: Path, size: Size) -> list[Task]:
    return []


def figures(data: Path, size: Size) -> Iterator[Figure]:
    with Worker(JAX_PLATFORMS=os.environ.get("JPD_PLATFORM", "cpu")) as worker:
        for name, value, unit in worker.call("accelerator.measure", seconds=2 * size.seconds):
            yield Figure(name, value, unit)


def measure(seconds: float) -> list[tuple[str, float, str]]:
    length = 1024 if jax.default_backend() == "cpu" else 8192
    on = f"rows of {length:,} on {jax.device_count()} x {jax.devices()[0].device_kind}"
    loader = packed_rows(length, rows_per_device=1)
    with_dense, with_packed = (_attention_rate(attend, loader, seconds) for attend in (dense, packed))
    return [
        (f"Building and placing a batch, {on}", 1000 / _placement_rate(loader, seconds), "ms"),
        (f"A training step's wait for data, {on}", 100 * _waiting_share(loader, seconds), "%"),
        (f"Packed attention's speed-up over the dense mask, {on}", with_packed / with_dense, "x"),
    ]


def by_row() -> NamedSharding:
    mesh = jax.make_mesh((jax.device_count(), 1, 1), ("data", "sequence", "model"), (AxisType.Auto,) * 3)
    return NamedSharding(mesh, PartitionSpec("data"))


def packed_rows(length: int, rows_per_device: int, **keys: Any) -> jpd.Loader:
    random = np.random.default_rng(0)
    lengths = random.lognormal(np.log(600), 1.1, 2000).astype(int) + 2
    return jpd.Loader(
        sources={"random": [random.integers(_VOCABULARY, size=count) for count in lengths]},
        packing={"method": "concat", "length": length},
        transforms=[{"kind": "next_token"}],
        batch_size=rows_per_device * jax.device_count(),
        **{"sharding": by_row()} | keys,
    )


def dense(query: jax.Array, key: jax.Array, value: jax.Array, batch: Any) -> jax.Array:
    return jax.nn.dot_product_attention(query, key, value, mask=jpd.attention_mask(batch))


def packed(query: jax.Array, key: jax.Array, value: jax.Array, batch: Any) -> jax.Array:
    if jax.default_backend() != "gpu":
        interpret = jax.default_backend() != "tpu"
        return jpd.attention.splash(query, key, value, batch, sharding=by_row(), interpret=interpret)
    from jax._src.cudnn import fused_attention_stablehlo as cudnn  # JAX's public call has no packed form.

    lengths, offsets = jpd.attention.lengths_and_offsets(batch, _MAX_SEGMENTS)
    segments = {"q_seqlen": lengths, "kv_seqlen": lengths, "q_offsets": offsets, "kv_offsets": offsets}
    scale, mask_type = query.shape[-1] ** -0.5, cudnn.MaskType.PADDING_CAUSAL
    return cudnn.dot_product_attention(query, key, value, **segments, scale=scale, mask_type=mask_type)


def _rate(work: Callable[[], Any], seconds: float) -> float:
    def once() -> int:
        jax.block_until_ready(work())
        return 1

    once()  # compiles
    return repeated(once, seconds)


def _placement_rate(loader: jpd.Loader, seconds: float) -> float:
    batches = iter(loader)
    return _rate(lambda: next(batches), seconds)


def _attention_rate(attend: Attend, loader: jpd.Loader, seconds: float) -> float:
    batch = loader.batch(0)
    shape = (*batch["input_ids"].shape, 8, 128)
    x = jax.device_put(jax.random.normal(jax.random.key(0), shape, jnp.bfloat16), by_row())
    gradients = jax.jit(jax.grad(lambda *inputs: attend(*inputs).sum(dtype=jnp.float32), (0, 1, 2)))
    return _rate(lambda: gradients(x, x, x, batch), seconds)


def _waiting_share(loader: jpd.Loader, seconds: float) -> float:
    import optax

    from training import model, steps, task

    mesh, batches = by_row().mesh, iter(loader)
    size = model.Size(width=64 if jax.default_backend() == "cpu" else 512, layers=2, heads=2)
    state = steps.initialize(
        jax.random.key(0), task.Task("causal", _VOCABULARY), size, optax.adamw(1e-3), mesh
    )

    def step() -> int:
        nonlocal state
        state, _ = jax.block_until_ready(steps.train_step(state, next(batches), mesh))
        return 1

    step()  # compiles
    started, waited = time.perf_counter(), batches.metrics()["wait_seconds"]
    repeated(step, seconds)
    return (batches.metrics()["wait_seconds"] - waited) / (time.perf_counter() - started)
