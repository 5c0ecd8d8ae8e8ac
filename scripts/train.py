"""Trains a small transformer on any config: python scripts/train.py --config=configs/gpt.yaml --steps=100

docs/guides/trainers.md explains the flags, checkpoints, and how to launch on several hosts.
"""

import collections
import contextlib
import dataclasses
import signal
import sys
import time

import jax
import numpy as np
import optax
from absl import app, flags, logging
from jax.experimental.multihost_utils import reached_preemption_sync_point
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

import jax_pretrain_data as jpd
from training.checkpoints import Checkpoints
from training.exits import exit_on_error
from training.losses import Tally
from training.model import Model, Size
from training.report import Report, say
from training.steps import eval_step, initialize, train_step
from training.task import OBJECTIVES, Task, UnfitRun, infer_task

FLAGS = flags.FLAGS

flags.DEFINE_string("config", None, "The loader's YAML file.")
flags.DEFINE_multi_string("set", [], "Overrides a key of --config: dotted.key=value. Repeat it for more.")
flags.DEFINE_integer("steps", None, "Short for --set=steps=N.", lower_bound=1)
flags.DEFINE_string("eval_config", None, "A finite loader to evaluate on, in place of the `holdout`.")
flags.DEFINE_multi_string("eval_set", [], "Overrides a key of the evaluation's loader.")
flags.DEFINE_integer("eval_every", None, "Steps between further evaluations.", lower_bound=1)

flags.DEFINE_enum("objective", None, OBJECTIVES, "By default, the one that the first batches fit.")
flags.DEFINE_integer("vocab_size", None, "By default, a power of two above their ids.", lower_bound=1)
flags.DEFINE_integer("width", 64, "The model's features a token.", lower_bound=2)
flags.DEFINE_integer("layers", 2, "Transformer blocks.", lower_bound=1)
flags.DEFINE_integer("heads", 2, "Attention heads.", lower_bound=1)
flags.DEFINE_enum("attention", "dense", ["dense", "splash"], "A dense mask, or the kernel that skips tiles.")
flags.DEFINE_integer("model_seed", 0, "Seeds the initial weights. The config seeds the data.")
flags.DEFINE_float("learning_rate", 3e-3, "AdamW's rate after the warm-up.", lower_bound=0)
flags.DEFINE_integer("warmup_steps", 10, "Steps over which the rate rises.", lower_bound=0)

flags.DEFINE_integer("mesh_data", None, "Ways to split rows. By default, the devices left.", lower_bound=1)
flags.DEFINE_integer("mesh_sequence", 1, "Ways to split each row's tokens.", lower_bound=1)
flags.DEFINE_integer("mesh_model", 1, "Ways to split the weights.", lower_bound=1)
flags.DEFINE_string("coordinator_address", None, "Process 0's host:port, or auto on a TPU pod or Slurm.")
flags.DEFINE_integer("num_processes", None, "With a host:port, how many processes run.", lower_bound=1)
flags.DEFINE_integer("process_id", None, "With a host:port, this one's number.", lower_bound=0)

flags.DEFINE_string("checkpoint_dir", None, "Where to save. A run resumes from the latest checkpoint there.")
flags.DEFINE_integer("checkpoint_every", 100, "Steps between checkpoints.", lower_bound=1)
flags.DEFINE_integer("log_every", 10, "Steps between printed lines.", lower_bound=1)
flags.DEFINE_string("metrics_file", None, "A file that gets a JSON line for each step and evaluation.")


def connect() -> None:
    manual = (FLAGS.coordinator_address, FLAGS.num_processes, FLAGS.process_id)
    if FLAGS.coordinator_address == "auto":
        jax.distributed.initialize()
    elif None not in manual:
        jax.distributed.initialize(*manual, cluster_detection_method="deactivate")
    elif manual != (None, None, None):
        raise UnfitRun("--coordinator_address, --num_processes and --process_id go together. Give all three.")


def make_mesh() -> Mesh:
    devices, others = jax.device_count(), FLAGS.mesh_sequence * FLAGS.mesh_model
    shape = (FLAGS.mesh_data or max(1, devices // others), FLAGS.mesh_sequence, FLAGS.mesh_model)
    if shape[0] * others != devices:
        raise UnfitRun(
            f"--mesh_data x --mesh_sequence x --mesh_model is {' x '.join(map(str, shape))}, but the device "
            f"count is {devices}. Make them equal. On a CPU, JAX_NUM_CPU_DEVICES sets each process's count."
        )
    # Auto axes leave the activations' shardings to the compiler, so the model need not name any.
    return jax.make_mesh(shape, ("data", "sequence", "model"), (AxisType.Auto,) * 3)


def open_loaders(mesh: Mesh) -> tuple[jpd.Loader, jpd.Loader | None]:
    sharding = NamedSharding(mesh, PartitionSpec("data", "sequence"))
    overrides = [*FLAGS.set, f"steps={FLAGS.steps}"] if FLAGS.steps else FLAGS.set
    loader = jpd.Loader.from_config(FLAGS.config, overrides, sharding)
    if FLAGS.eval_config:
        eval_loader = jpd.Loader.from_config(FLAGS.eval_config, FLAGS.eval_set, sharding)
    elif (eval_loader := held_out(loader)) is None:
        return loader, None
    eval_loader.check_hosts()  # now, and not at the first evaluation
    try:
        len(eval_loader)
    except TypeError:
        raise UnfitRun(f"--eval_config: {FLAGS.eval_config} never ends. Add --eval_set=epochs=1.") from None
    return loader, eval_loader


def held_out(loader: jpd.Loader) -> jpd.Loader | None:
    try:
        return loader.validation(FLAGS.eval_set)
    except jpd.ConfigError as error:
        if FLAGS.eval_set or FLAGS.eval_every or not str(error).startswith("holdout: validation needs"):
            raise
        return None


def make_optimizer() -> optax.GradientTransformation:
    # The rate does not depend on --steps, so a finished run can be extended.
    def rate(step: jax.Array) -> jax.Array:
        return FLAGS.learning_rate * jax.numpy.minimum(1, (step + 1) / (FLAGS.warmup_steps + 1))

    return optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(rate, b2=0.95))


def evaluate(model: Model, loader: jpd.Loader, task: Task) -> dict[str, dict[str, Tally]]:
    """Each source's sums, over every example exactly once: rows that fill the last batch have no weight."""
    with contextlib.closing(iter(loader)) as batches:
        names = list(batches.metrics()["sources"])
        shape = (len(Tally._fields), len(names))
        totals: dict[str, np.ndarray] = collections.defaultdict(lambda: np.zeros(shape, np.float64))
        for batch in batches:
            task.check(batch)
            for head, sums in eval_step(model, batch, len(names)).items():
                totals[head] += sums
    return {name: {head: Tally(*sums[:, i]) for head, sums in totals.items()} for i, name in enumerate(names)}


def train() -> None:
    if FLAGS.width % (2 * FLAGS.heads):
        raise UnfitRun(f"--width: it is {FLAGS.width}, but it must be a multiple of twice --heads.")
    mesh, dimensions = make_mesh(), {name: FLAGS[name].value for name in ("width", "layers", "heads")}
    size = Size(**dimensions, splash_mesh=mesh if FLAGS.attention == "splash" else None)
    loader, eval_loader = open_loaders(mesh)
    task = infer_task(loader, FLAGS.objective, FLAGS.vocab_size)
    if size.splash_mesh and task.objective in ("masked", "contrastive"):
        raise UnfitRun(f"--attention: splash is causal, but this is a {task.objective} model. Use dense.")
    state = initialize(jax.random.key(FLAGS.model_seed), task, size, make_optimizer(), mesh)
    say(
        f"A {task.objective} model with {optax.tree.size(state.model):,} parameters and a vocabulary of "
        f"{task.vocab_size:,}, on the mesh {dict(mesh.shape)}."
    )
    with contextlib.ExitStack() as stack:
        batches = stack.enter_context(contextlib.closing(iter(loader)))
        step, checkpoints = 0, None
        if FLAGS.checkpoint_dir:
            checkpoints = Checkpoints(FLAGS.checkpoint_dir, dataclasses.asdict(task) | dimensions)
            stack.callback(checkpoints.close)
            if step := checkpoints.restore(state, batches):
                say(f"Resumed after step {step}.")
        report, saved, evaluated = Report(FLAGS.log_every, FLAGS.metrics_file), step, None

        asked = time.perf_counter()
        for batch in batches:
            received = time.perf_counter()
            task.check(batch)
            state, tallies = train_step(state, batch, mesh)
            tallies = jax.device_get(tallies)  # Waits, so that time in the loader is time that devices idle.
            step += 1
            report.train(
                step, batch["input_ids"].shape, tallies, received - asked, time.perf_counter() - received
            )
            preempted = reached_preemption_sync_point(step)  # One host's SIGTERM stops all at one step.
            if checkpoints and (preempted or step % FLAGS.checkpoint_every == 0):
                checkpoints.save(saved := step, state, batches)
            if preempted:
                say(f"Stopped by SIGTERM after step {step}.")
                sys.exit(128 + signal.SIGTERM)
            if eval_loader and FLAGS.eval_every and step % FLAGS.eval_every == 0:
                report.evaluation(evaluated := step, evaluate(state.model, eval_loader, task))
            asked = time.perf_counter()

        if checkpoints and step != saved:
            checkpoints.save(step, state, batches)
        if eval_loader and step != evaluated:
            report.evaluation(step, evaluate(state.model, eval_loader, task))
        report.finish()


def main(argv: list[str]) -> None:
    if argv[1:] or not FLAGS.config:
        raise app.UsageError("Name a config with --config, and give each override its own --set.")
    if not FLAGS["verbosity"].present:
        logging.set_verbosity(logging.WARNING)  # Orbax logs pages at the INFO level.
    with exit_on_error(UnfitRun):
        connect()
        train()


if __name__ == "__main__":
    app.run(main)
