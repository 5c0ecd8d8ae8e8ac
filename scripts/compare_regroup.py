"""Trains a tiny model with and without `regroup`, for three seeds, and prints each run's held-out loss.

    python scripts/sample_data.py corpus && python scripts/compare_regroup.py

The data is that of configs/long_context.yaml in rows of 128 bytes. Its sources differ in length, so `regroup`
sorts them into steps of their own. A seed fixes the weights and the order, so the runs of a pair start alike
and see the same rows in each window.
"""

import jax
import numpy as np
import optax
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jax_pretrain_data as jpd
from train import evaluate
from training.model import Size
from training.steps import initialize, train_step
from training.task import infer_task

SEEDS, STEPS, REGROUP = 3, 320, 16
SIZE = Size(width=64, layers=2, heads=2)
RATE = optax.warmup_cosine_decay_schedule(0, 1e-2, warmup_steps=20, decay_steps=STEPS)
OPTIMIZER = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(RATE, b2=0.95))


def held_out_loss(seed: int, regroup: int) -> float:
    mesh = jax.make_mesh((jax.device_count(), 1, 1), ("data", "sequence", "model"), (AxisType.Auto,) * 3)
    overrides = [f"seed={seed}", f"steps={STEPS}", f"micro_batch.regroup={regroup}", "packing.length=128"]
    sharding = NamedSharding(mesh, PartitionSpec("data"))
    loader = jpd.Loader.from_config("configs/long_context.yaml", overrides, sharding)
    task = infer_task(loader, "causal", vocab_size=259)
    state = initialize(jax.random.key(seed), task, SIZE, OPTIMIZER, mesh)
    for batch in loader:
        state, _ = train_step(state, batch, mesh)
    by_source = evaluate(state.model, loader.validation(), task).values()
    tallies = [tally for heads in by_source for tally in heads.values()]
    return float(sum(tally.loss for tally in tallies) / sum(tally.weight for tally in tallies))


def main() -> None:
    print(f"seed  without  regroup: {REGROUP}")
    differences = []
    for seed in range(SEEDS):
        without, regrouped = (held_out_loss(seed, regroup) for regroup in (1, REGROUP))
        print(f"{seed:4}  {without:7.4f}  {regrouped:7.4f}", flush=True)
        differences.append(regrouped - without)
    error = np.std(differences, ddof=1) / np.sqrt(SEEDS)
    print(f"regroup changes the loss by {np.mean(differences):+.4f}, with a standard error of {error:.4f}.")


if __name__ == "__main__":
    main()
