"""Random packed rows, and splash beside dense attention. As a script, it does so on two processes."""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jax_pretrain_data as jpd
from tests.support import numbered_documents

LAYOUTS = (None, "zigzag", "striped", "document_zigzag")


def sharding_of(shape, spec=("data", "sequence"), axis_type=AxisType.Auto):
    devices = jax.devices()[: np.prod(shape)]
    names = ("data", "sequence", "model")[: len(shape)]
    mesh = jax.make_mesh(shape, names, (axis_type,) * len(shape), devices=devices)
    return NamedSharding(mesh, PartitionSpec(*spec))


def random_rows(seed, layout, length, sharding=None, method="best_fit", rows=2):
    """No id occurs twice, and padding has 0."""
    random = np.random.default_rng(seed)
    lengths = random.lognormal(np.log(length / 5), 1, 6 * rows).astype(int).clip(1, length - 1)
    return jpd.Loader(
        sources={"data": numbered_documents(lengths)},
        packing={"method": method, "length": length},
        transforms=[{"kind": "sequence_layout", "layout": layout, "shards": 2}] if layout else [],
        batch_size=rows,
        seed=seed,
        sharding=sharding,
    ).batch(0)


def comparison(sharding=None, heads=4, key_heads=2):
    """A function of a batch: how far the output and three gradients are from dense attention."""

    def splash(query, key, value, batch):
        return jpd.attention.splash(query, key, value, batch, sharding=sharding, tile=128, interpret=True)

    def dense(query, key, value, batch):
        return jax.nn.dot_product_attention(query, key, value, mask=jpd.attention_mask(batch))

    @jax.jit
    def differences(batch):
        real = (batch["segment_ids"] > 0)[..., None, None]
        *inputs, cotangent = (
            jnp.asarray(np.random.default_rng(seed).normal(size=(*real.shape[:2], count, 16)), jnp.float32)
            for seed, count in enumerate([heads, key_heads, key_heads, heads])
        )
        results = []
        for attend in (splash, dense):
            output, backward = jax.vjp(lambda *arrays, f=attend: f(*arrays, batch) * real, *inputs)
            results.append([output, *backward(cotangent)])
        return jnp.stack([jnp.abs(ours - theirs).max() for ours, theirs in zip(*results, strict=True)])

    return differences


def assert_equals_dense(differences, sharding, seeds):
    for seed in seeds:
        for layout in LAYOUTS:
            method = ("best_fit", "concat")[seed % 2]
            found = np.asarray(differences(random_rows(seed, layout, 512, sharding, method)))
            assert (found < 2e-5).all(), (seed, layout, found)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    for flag, kind in {"coordinator_address": str, "num_processes": int, "process_id": int}.items():
        parser.add_argument(f"--{flag}", type=kind)
    jax.distributed.initialize(**vars(parser.parse_args()), cluster_detection_method="deactivate")
    across_processes = sharding_of((1, 2))
    assert_equals_dense(comparison(across_processes), across_processes, range(2))
