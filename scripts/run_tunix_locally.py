"""For check_tunix.py: fine-tunes a tiny Qwen3 in Tunix's venv. It writes into the working directory."""

import functools
import json
import re
import sys
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from tunix.models.qwen3 import model as qwen3
from tunix.sft.peft_trainer import PeftTrainer, TrainingConfig

import jax_pretrain_data as jpd
from jax_pretrain_data.tunix import train
from releases import ROOT
from training import steps

STEPS, STOP, LENGTH = 8, 4, 128
TOLERANCE = 1e-4  # Losses are about 5, and float32 sums depend on who adds what.
OPTIMIZER = optax.adam(0.01)
MESH = Mesh(np.reshape(jax.devices(), (-1, 1)), ("fsdp", "tp"))
SHARDING = NamedSharding(MESH, PartitionSpec("fsdp"))
CONVENTION = "transforms.1={kind: convention, name: tunix}"


def write_config() -> None:
    """Records with a prompt that is not trained. A row holds about four."""
    rng, lines = np.random.default_rng(0), []
    for length in rng.integers(4, 60, 400):
        ids, prompt = np.minimum(rng.zipf(1.5, length), 127).tolist(), int(rng.integers(1, length))
        lines.append(json.dumps({"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]}))
    Path("sft.jsonl").write_text("\n".join(lines))
    keys = {"sources": {"sft": {"format": "json", "path": "sft.jsonl"}}, "batch_size": 4, "holdout": 0.1}
    keys |= {"packing": {"method": "best_fit", "length": LENGTH}, "transforms": [{"kind": "next_token"}]}
    Path("sft.yaml").write_text(json.dumps(keys | {"cache_dir": "cache"}))


def tiny_model(**keys: Any) -> nnx.Module:
    sizes = {"num_layers": 1, "vocab_size": 128, "embed_dim": 32, "hidden_dim": 64, "head_dim": 128}
    config = qwen3.ModelConfig(**sizes, num_heads=2, num_kv_heads=2, rope_theta=10_000, norm_eps=1e-6, **keys)
    model = qwen3.Qwen3(config, rngs=nnx.Rngs(0))
    nnx.update(model, jax.device_put(nnx.state(model), NamedSharding(MESH, PartitionSpec())))
    return model


class ForOurTrainer(nnx.Module):
    def __init__(self, model: nnx.Module) -> None:
        self.model = model

    def __call__(self, batch: dict[str, jax.Array]) -> dict[str, jax.Array]:
        mask = jpd.attention_mask(batch)[:, 0]
        return {"token": self.model(batch["input_ids"], batch["positions"], None, mask)[0]}


def our_losses() -> list[float]:
    mesh, losses = Mesh(MESH.devices, ("data", "model")), []
    with MESH:
        model = ForOurTrainer(tiny_model())
        state = steps.State(model, nnx.Optimizer(model, OPTIMIZER, wrt=nnx.Param))
    for batch in jpd.Loader.from_config("sft.yaml", [f"steps={STEPS}"]):
        state, tallies = steps.train_step(state, batch, mesh)
        losses.append(float(tallies["token"].loss / tallies["token"].weight))
    return losses


def loss_of_records_alone() -> float:
    """The first batch's loss, with each of its records in a row of its own."""
    with MESH:
        model = ForOurTrainer(tiny_model())
    batch = jpd.Loader.from_config("sft.yaml").batch(0)
    records = [
        (row, ids == n) for row, ids in enumerate(batch["segment_ids"]) for n in range(1, ids.max() + 1)
    ]
    alone = {
        name: np.stack([np.pad(batch[name][row, own], (0, LENGTH - own.sum())) for row, own in records])
        for name in ("input_ids", "segment_ids", "positions", "targets", "loss_weights")
    }
    tally = jax.jit(steps.tally)(model, alone)["token"]
    return float(tally.loss / tally.weight)


def tunix_losses(
    max_steps: int, folder: str | None = None, *overrides: str, accumulation: int | None = None, **model: Any
) -> tuple[list[float], list[float]]:
    """The training and evaluation losses of a run that starts, or resumes from `folder`."""
    loader = jpd.Loader.from_config("sft.yaml", [CONVENTION, *overrides], SHARDING)
    config = TrainingConfig(
        max_steps=max_steps,
        eval_every_n_steps=STOP,
        gradient_accumulation_steps=accumulation,
        checkpoint_root_directory=folder and str(Path(folder).resolve()),
    )
    with MESH:
        trainer = PeftTrainer(tiny_model(**model), OPTIMIZER, config)
        train(trainer, loader, loader.validation())
    training, evaluation = (
        trainer.metrics_logger.get_metric_history("", "loss", m) for m in ("train", "eval")
    )
    return training.tolist(), evaluation.tolist()


def agree(claim: str, ours: list[float], expected: list[float]) -> bool:
    gap = np.abs(np.subtract(ours, expected)).max() if len(ours) == len(expected) else np.inf
    return holds(f"{claim}, within {gap:.1e}", gap < TOLERANCE)


def holds(claim: str, is_true: bool) -> bool:
    print(f"{'ok' if is_true else 'FAILED'}: {claim}", flush=True)
    return is_true


def refusal(*arguments: Any, **keys: Any) -> str:
    try:
        tunix_losses(*arguments, **keys)
    except jpd.ConfigError as error:
        return str(error)
    return ""


def resumes(accumulation: int | None) -> list[bool]:
    folder, name = f"stopped-{accumulation}", f"with accumulation {accumulation or 1}"
    straight, evaluated = tunix_losses(STEPS, accumulation=accumulation)
    first, _ = tunix_losses(STOP, folder, accumulation=accumulation)
    rest, evaluated_again = tunix_losses(STEPS, folder, accumulation=accumulation)
    print(f"Tunix's losses {name}:", *(f"{loss:.6f}" for loss in straight))
    outcomes = [
        agree(f"{name}, {STOP} steps and a resume equal {STEPS} straight", first + rest, straight),
        agree("so do the evaluations", evaluated_again, evaluated[1:]),
    ]
    if not accumulation:
        outcomes.append(agree("Tunix's losses are our trainer's", straight, our_losses()))
        outcomes.append(
            agree("the first is that of its records alone", straight[:1], [loss_of_records_alone()])
        )
        interpreted = functools.partial(qwen3.splash.make_splash_mha, interpret=True)
        with mock.patch.object(qwen3.splash, "make_splash_mha", interpreted):
            flash, _ = tunix_losses(1, use_flash_attention=True, flash_attention_block_size=LENGTH)
        outcomes.append(agree("and that of flash attention, interpreted", flash, straight[:1]))
    return outcomes


def runs_the_manuals_example() -> bool:
    (example,) = re.findall(r"^```py\n(.*?)^```", (ROOT / "docs/guides/trainers.md").read_text(), re.M | re.S)
    with MESH:
        names = {"jpd": jpd, "optax": optax, "mesh": MESH, "sharding": SHARDING, "model": tiny_model()}
    exec(example, names := names | {"checkpoints": str(Path("example").resolve())})
    return holds("the manual's example trains", names["trainer"].train_steps == STEPS)


def main() -> int:
    write_config()
    print("Testing", jpd.__file__)
    outcomes = [*resumes(None), *resumes(2), runs_the_manuals_example()]
    outcomes.append(holds("another seed is refused", "seed" in refusal(2 * STEPS, "stopped-None", "seed=1")))
    return 0 if all(outcomes) else 1


if __name__ == "__main__":
    sys.exit(main())
