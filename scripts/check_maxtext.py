"""Checks `python -m jax_pretrain_data.maxtext` against MaxText: python scripts/check_maxtext.py [CASE ...]

In each case, 4 steps and a resume on other processes or devices must give the losses of 8 steps straight,
and each evaluation must count every target once. The plain case also shows that a wrong position would be
noticed. MaxText has a venv of its own, with a wheel of this checkout, and runs where there is only loopback.
"""

import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
from absl import app

from benchmarks import venvs
from releases import ROOT

DEVICES, STEPS, STOP = 2, 8, 4
TOLERANCE = 1e-4  # Losses are about 6, and float32 sums depend on who adds what.
EVAL_LENGTHS = range(2, 23)  # All differ, so no record can stand in for another. The last batch is padded.

TINY_AND_OFFLINE = """
    base_emb_dim=32 base_mlp_dim=64 base_num_decoder_layers=1 base_num_query_heads=2 base_num_kv_heads=2
    head_dim=16 vocab_size=512 max_target_length=32 attention=dot_product sharding_tolerance=1.0 dtype=float32
    learning_rate=0.01 learning_rate_schedule_steps=8 prng_impl=threefry2x32 hardware=cpu
    eval_per_device_batch_size=4 eval_interval=2 eval_start_step=1 checkpoint_period=3
    skip_jax_distributed_system=true enable_goodput_recording=false monitor_goodput=false
    monitor_step_time_deviation=false enable_gcp_goodput_metrics=false enable_rolling_window_goodput=false
    managed_mldiagnostics_on_demand_profiling=false enable_tensorboard=false
""".split()  # noqa: SIM905


class Case(NamedTuple):
    settings: list[str]  # Each gives 8 rows a step.
    before: int  # the processes that save
    after: int  # those that resume
    resumed: tuple[str, ...] = ()  # further settings of the resume
    devices_after: int = DEVICES


CASES = {
    "plain": Case(["per_device_batch_size=4"], 1, 2),
    "accumulation": Case(["per_device_batch_size=2", "gradient_accumulation_steps=2"], 2, 1),
    "context": Case(["per_device_batch_size=4", "ici_context_parallelism=2"], 1, 2),
    "colocated": Case(
        ["per_device_batch_size=4", "enable_single_controller=true", "colocated_python_data_input=true"],
        1,
        1,
        resumed=("per_device_batch_size=8",),
        devices_after=1,
    ),
}


class Results(NamedTuple):
    """By step."""

    losses: dict[int, float]
    eval_losses: dict[int, float]
    eval_targets: dict[int, float]


class RunError(RuntimeError):
    """The message ends with what the run printed."""


def write_configs(folder: Path) -> None:
    rng = np.random.default_rng(0)
    common = {"batch_size": 1, "transforms": [{"kind": "next_token"}], "cache_dir": str(folder / "cache")}
    for name, lengths, keys in (
        ("train", rng.integers(2, 60, 200), {"packing": {"method": "concat", "length": 8}, "prefetch": 4}),
        ("eval", EVAL_LENGTHS, {"packing": {"method": "none", "length": 8}, "epochs": 1}),
    ):
        records = [{"input_ids": np.minimum(rng.zipf(1.5, length), 511).tolist()} for length in lengths]
        (folder / f"{name}.jsonl").write_text("".join(f"{json.dumps(record)}\n" for record in records))
        sources = {name: {"format": "json", "path": str(folder / f"{name}.jsonl")}}
        (folder / f"{name}.yaml").write_text(json.dumps({"sources": sources, **common, **keys}))


def train(run: Path, processes: int, steps: int, arguments: list[str], devices: int = DEVICES) -> Results:
    """Starts or resumes the run whose checkpoints are in `run`. Gives the steps that this start took."""
    folder, metrics = run.parent, run.parent / "metrics.jsonl"
    metrics.unlink(missing_ok=True)
    command = [*venvs.command("maxtext"), ROOT / "scripts/run_maxtext_locally.py", str(processes)]
    command += [f"--config={folder}/train.yaml", f"--eval_config={folder}/eval.yaml", *TINY_AND_OFFLINE]
    command += [f"base_output_directory={folder}", f"run_name={run.name}", f"metrics_file={metrics}"]
    command += [f"jax_cache_dir={folder}/compiled", f"steps={steps}", *arguments]
    environment = os.environ | {
        "PYTHONPATH": "",
        "JAX_PLATFORMS": "cpu",
        "JAX_NUM_CPU_DEVICES": str(devices // processes),
        "DECOUPLE_GCLOUD": "TRUE",
    }
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise RunError(f"{run.name} failed:\n{done.stderr[-6000:]}")
    lines = [json.loads(line) for line in metrics.read_text().splitlines()]
    names = ("learning/loss", "eval/avg_loss", "eval/total_weights")
    kept = [line for line in lines if "eval/step_time_seconds" not in line]  # Those are running totals.
    return Results(*({int(line["step"]): line[name] for line in kept if name in line} for name in names))


def difference(ours: dict[int, float], straight: dict[int, float], steps: range) -> float:
    """The largest, or infinity if a run did not take exactly these steps."""
    if list(ours) != list(steps):
        return np.inf
    return float(np.max([abs(ours[step] - straight[step]) for step in steps]))


def holds(claim: str, is_true: bool) -> bool:
    print(f"  {'ok' if is_true else 'FAILED'}: {claim}", flush=True)
    return is_true


def check(name: str, folder: Path) -> bool:
    case, stopped = CASES[name], folder / f"{name}-stopped"
    print(f"{name}: {' '.join(case.settings)}; {case.before} then {case.after} processes", flush=True)
    straight = train(folder / f"{name}-straight", 1, STEPS, case.settings)
    first = train(stopped, case.before, STOP, case.settings)
    copy = shutil.copytree(stopped, folder / f"{name}-resumed")
    settings = {setting.partition("=")[0]: setting for setting in (*case.settings, *case.resumed)}
    rest = train(copy, case.after, STEPS, list(settings.values()), case.devices_after)
    resumed = Results(*(before | after for before, after in zip(first, rest, strict=True)))
    for label, results in (("straight", straight), ("resumed ", resumed)):
        print(f"  {label} {' '.join(f'{loss:.6f}' for loss in results.losses.values())}")
    gap = max(
        difference(first.losses, straight.losses, range(STOP)),
        difference(rest.losses, straight.losses, range(STOP, STEPS)),
    )
    eval_gap = difference(resumed.eval_losses, straight.eval_losses, range(1, STEPS, 2))
    counts = {*straight.eval_targets.values(), *resumed.eval_targets.values()}
    targets = sum(length - 1 for length in EVAL_LENGTHS)
    outcomes = [
        holds(f"losses differ by at most {gap:.1e}", gap < TOLERANCE),
        holds(f"evaluation losses differ by at most {eval_gap:.1e}", eval_gap < TOLERANCE),
        holds(f"evaluations count {sorted(counts)} of {targets} targets", counts == {targets}),
    ]
    if name == "plain":
        outcomes += [wrong_batches_show(stopped, case, straight), lost_position_is_refused(stopped, case)]
    return all(outcomes)


def wrong_batches_show(stopped: Path, case: Case, straight: Results) -> bool:
    run = shutil.copytree(stopped, stopped.with_name("skipped"))
    skipped = train(run, 1, STEPS, [*case.settings, f"--set=stages=[{{step: {STOP}, skip: 1}}]"])
    gap = difference(skipped.losses, straight.losses, range(STOP, STEPS))
    return holds(f"a resume that is one batch off differs by {gap:.1e}", 100 * TOLERANCE < gap < np.inf)


def lost_position_is_refused(stopped: Path, case: Case) -> bool:
    run, message = shutil.copytree(stopped, stopped.with_name("lost")), ""
    shutil.rmtree(run / "checkpoints" / str(STOP - 1) / "iter")
    try:
        train(run, 1, STEPS, case.settings)
    except RunError as error:
        message = str(error)
    expected = f"MaxText is at step {STOP}, but the loader at step 0"
    return holds("a checkpoint without the position is refused", expected in message)


def main(argv: list[str]) -> int:
    names = argv[1:] or list(CASES)
    if set(names) - set(CASES):
        raise app.UsageError(f"Name cases from {', '.join(CASES)}, or none to check all.")
    venvs.install_our_wheel("maxtext")
    with tempfile.TemporaryDirectory() as folder:
        write_configs(Path(folder))
        outcomes = [check(name, Path(folder)) for name in names]
    return 0 if all(outcomes) else 1


if __name__ == "__main__":
    app.run(main)
