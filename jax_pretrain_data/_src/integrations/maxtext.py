"""Trains unmodified MaxText on a config:

    python -m jax_pretrain_data.maxtext --config=train.yaml [model.yml] run_name=first steps=100 ...

Arguments without dashes are MaxText's own. docs/guides/trainers.md explains the rest.
"""

# This module uses only the package's public names, so it can be copied and adapted to a fork of MaxText.
# In it, `config` is always MaxText's.

import contextlib
import dataclasses
import functools
import importlib
import inspect
import json
import os
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple, Self

import jax
from absl import app, flags
from jax.sharding import Mesh, NamedSharding

import jax_pretrain_data as jpd

VERSION = "0.2.7"

# MaxText's modules, with the parameters of each function that we call or replace.
HOOKS = {
    "maxtext.trainers.pre_train.train": {
        "main": "argv",
        "training_loop_iteration": "jax_device_state python_vars immutable_data elastic_retry_cache",
    },
    "maxtext.input_pipeline.input_pipeline_interface": {"create_data_iterator": "config mesh"},
    "maxtext.common.grain_utility": {
        "for_save": "data_iterator expansion_factor_real_data",
        "for_restore": "checkpoint_manager step data_iterator expansion_factor_real_data",
    },
    "maxtext.utils.sharding": {"get_input_data_sharding": "config mesh rules"},
}

_NO_POSITION = "MaxText would not save and restore the loader's position"
_OTHER_FIELDS = "it needs fields that the maxtext convention does not make"

# MaxText's keys that must keep their default, with that default and the reason.
FIXED: dict[str, tuple[Any, str]] = {
    "enable_rampup_batch_size": (False, "MaxText would hold rows back that no checkpoint records"),
    "reuse_example_batch": (0, "every step would train on the first batch"),
    "expansion_factor_real_data": (-1, "each host builds its own rows, and resumes on any number of hosts"),
    "num_data_replicas_per_process": (1, "one loader feeds all of a host's devices"),
    "enable_diloco": (False, "its batches have another axis"),
    "enable_emergency_checkpoint": (False, _NO_POSITION),
    "enable_multi_tier_checkpointing": (False, _NO_POSITION),
    # Without it, MaxText itself refuses snapshots of the position, and a global batch that it would pad.
    "grain_use_elastic_iterator": (False, "the position is ours; use elastic_backup_kind=checkpoint"),
    "elastic_min_slice_count": (-1, "on fewer slices the batch would shrink, so a run must wait for all"),
    "training_objective": ("causal_lm", _OTHER_FIELDS),
    "use_dpo": (False, _OTHER_FIELDS),
    "use_multimodal": (False, _OTHER_FIELDS),
    "use_audio": (False, _OTHER_FIELDS),
    "use_sft": (False, "a source of conversations says what is trained"),
    "data_shuffle_seed": (0, "the order comes from `seed` in --config"),
    "enable_data_shuffling": (True, "the order comes from `shuffle` in --config"),
    "num_epoch": (1, "the data ends by `epochs` in --config"),
    "grain_train_mixture_config_path": ("", "the mixture comes from `weights` in --config"),
    "grain_packing_type": ("first_fit", "rows are packed by `packing.method` in --config"),
    "use_truncation": (True, "long records are cut by `packing` in --config"),
}


class Data(NamedTuple):
    """The flags that name the loaders."""

    path: str
    overrides: Sequence[str] = ()
    eval_path: str | None = None
    eval_overrides: Sequence[str] = ()


def run() -> None:
    path = flags.DEFINE_string("config", None, "The loader's YAML file.", required=True)
    overrides = flags.DEFINE_multi_string("set", [], "Overrides a key of --config: dotted.key=value.")
    eval_path = flags.DEFINE_string("eval_config", None, "A finite loader to evaluate on, not `holdout`.")
    eval_overrides = flags.DEFINE_multi_string("eval_set", [], "Overrides a key of the evaluation's loader.")

    def main(argv: list[str]) -> None:
        try:
            train(Data(path.value, overrides.value, eval_path.value, eval_overrides.value), argv)
        except (jpd.ConfigError, jpd.DataError) as error:
            print(f"{type(error).__name__}: {error}", file=sys.stderr, flush=True)
        except Exception:
            traceback.print_exc()
        else:
            return
        # An orderly exit would wait for the other hosts, which are waiting for this one in a collective.
        (os._exit if jax.distributed.is_initialized() else sys.exit)(1)

    app.run(main)


def train(data: Data, argv: Sequence[str]) -> None:
    # MaxText saves a position only for the type grain, which it refuses without files. It never opens these.
    ours = {"dataset_type": "grain", "grain_train_files": "unused", "grain_eval_files": "unused"}
    for argument in argv[1:]:
        if (key := argument.partition("=")[0]) in ours:
            raise jpd.ConfigError(f"{key}: the data comes from --config and --eval_config. Remove it.")
    maxtext = find_maxtext()
    attach(maxtext, functools.partial(open_feeds, data, maxtext.sharding.get_input_data_sharding))
    maxtext.train.main([*argv, *(f"{key}={value}" for key, value in ours.items())])


def find_maxtext() -> SimpleNamespace:
    """The modules of `HOOKS`, each under the last part of its name."""
    modules = {}
    for path, functions in HOOKS.items():
        try:
            module = modules[path.rpartition(".")[2]] = importlib.import_module(path)
        except ImportError as error:
            raise _other_version(f"{path} cannot be imported ({error})") from error
        for name, parameters in functions.items():
            function = getattr(module, name, None)
            if not callable(function) or list(inspect.signature(function).parameters) != parameters.split():
                raise _other_version(f"{path} has no {name}({', '.join(parameters.split())})")
    return SimpleNamespace(**modules)


def attach(maxtext: SimpleNamespace, create_data_iterator: Callable[[Any, Mesh], Any]) -> None:
    """Replaces three of MaxText's functions, so that it reads, checks and restores our feeds."""
    run_step = maxtext.train.training_loop_iteration

    def checked_step(device_state: Any, loop: dict[str, Any], *others: Any, **named: Any) -> Any:
        if not isinstance(feed := loop.get("data_iterator"), TrainingFeed):
            raise _other_version("MaxText's loop does not read from create_data_iterator")
        with feed.one_step(loop["step"]):
            return run_step(device_state, loop, *others, **named)

    def position(checkpoint_manager: Any, step: int, data_iterator: Any, *_: Any, **__: Any) -> Any:
        return data_iterator.local_iterator  # Orbax restores it in place, on any number of processes.

    maxtext.input_pipeline_interface.create_data_iterator = create_data_iterator
    maxtext.grain_utility.for_restore = position  # MaxText's own insists on a file for each process.
    maxtext.train.training_loop_iteration = checked_step


def _other_version(what: str) -> jpd.ConfigError:
    return jpd.ConfigError(f"{what}. The adapter relies on MaxText's internals. Install maxtext=={VERSION}.")


class TrainingFeed:
    """MaxText saves `local_iterator`, whose state counts the batches delivered and not those built ahead."""

    def __init__(self, loader: jpd.Loader) -> None:
        self.local_iterator = iter(loader)
        self._step: int | None = None  # the next to deliver, once MaxText has restored the iterator
        self._error: Exception | None = None

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> dict[str, Any]:
        try:
            batch = next(self.local_iterator)
        except Exception as error:
            self._error = error
            raise
        self._step = None if self._step is None else self._step + 1
        return batch

    @contextlib.contextmanager
    def one_step(self, step: int) -> Iterator[None]:
        """Goes round each of MaxText's steps, so that its step s trains on batch s or not at all."""
        if self._step is None:
            self._step = self.local_iterator.metrics()["step"]
        if self._step != step:
            raise jpd.ConfigError(
                f"MaxText is at step {step}, but the loader at step {self._step}, so batches would be "
                "repeated or lost. Resume from a checkpoint that this command wrote. To start from other "
                "weights, set load_parameters_path and a new run_name."
            )
        try:
            yield
        except Exception:
            if self._error:  # MaxText takes any error of its data for the end of it, and exits with status 0.
                raise self._error from None
            raise


class EvaluationFeed:
    """MaxText calls `reset` before each evaluation, and reads to the end."""

    def __init__(self, loader: jpd.Loader) -> None:
        self._loader, self._batches = loader, iter(loader)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> dict[str, Any]:
        return next(self._batches)

    def reset(self) -> None:
        self._batches.close()
        self._batches = iter(self._loader)


def open_feeds(
    data: Data, input_sharding: Callable[..., NamedSharding], config: Any, mesh: Mesh
) -> tuple[TrainingFeed, EvaluationFeed | None]:
    _check_settings(config, data)
    rows, sharding = config.global_batch_size_to_load, input_sharding(config, mesh)
    training = _open(data.path, data.overrides, config, rows, sharding)
    if (steps := _steps(training)) < config.steps:
        raise jpd.ConfigError(
            f"steps: MaxText's is {config.steps}, but {data.path} ends after {steps}, and MaxText would stop "
            "without a last checkpoint. Lower it, or make the data last."
        )
    feed = TrainingFeed(training)
    if config.eval_interval <= 0:
        return feed, None

    eval_sharding = input_sharding(config, mesh, rules=config.logical_axis_rules_for_eval)
    eval_rows, overrides = config.global_batch_size_to_load_eval, [*data.eval_overrides, "remainder=pad"]
    if data.eval_path:
        evaluation = _open(data.eval_path, overrides, config, eval_rows, eval_sharding)
    else:
        if eval_sharding != sharding:  # A validation has its loader's sharding.
            training = _open(data.path, data.overrides, config, rows, eval_sharding)
        evaluation = training.validation([*overrides, f"batch_size={eval_rows}"])
    if (steps := _steps(evaluation)) == sys.maxsize:
        raise jpd.ConfigError(f"--eval_config: {data.eval_path} never ends. Add --eval_set=epochs=1.")
    if 0 < config.eval_steps < steps:
        raise jpd.ConfigError(
            f"eval_steps: MaxText would evaluate {config.eval_steps} of the {steps} batches of "
            f"{data.eval_path or data.path}. Leave it at -1, and choose the records in that config."
        )
    return feed, EvaluationFeed(evaluation)


def _check_settings(config: Any, data: Data) -> None:
    for key, (default, reason) in FIXED.items():
        if getattr(config, key) != default:
            raise jpd.ConfigError(f"{key}: {reason}. Leave MaxText's at {json.dumps(default)}.")
    if config.eval_interval <= 0 and (data.eval_path or data.eval_overrides):
        raise jpd.ConfigError("eval_interval: without it, MaxText would never evaluate. Set it.")
    sizes = {"": (config.global_batch_size_to_load, config.global_batch_size_to_train_on)}
    if config.eval_interval > 0:
        sizes["eval_"] = (config.global_batch_size_to_load_eval, config.global_batch_size_to_eval_on)
    for prefix, (loaded, used) in sizes.items():
        if loaded != used:
            raise jpd.ConfigError(
                f"{prefix}per_device_batch_size: MaxText would load {loaded} rows a step and throw "
                f"{loaded - used} away. Make it at least 1."
            )


def _open(path: str, overrides: Sequence[str], config: Any, rows: int, sharding: NamedSharding) -> jpd.Loader:
    """A config's loader in MaxText's shape, with its fields and within its limits."""
    keys = jpd.read_config(path, overrides)
    for number, stage in enumerate(_listed(keys, "stages")):
        for key in ("batch_size", "length", "accumulation_steps"):
            if stage.get(key):
                raise jpd.ConfigError(
                    f"{path}: stages.{number}.{key}: MaxText has one shape of batch for a whole run. "
                    "Remove it."
                )
    edits: dict[str, Any] = {"batch_size": rows, "accumulation_steps": None}  # MaxText splits a batch itself.
    if keys.get("packing"):
        edits["packing.length"] = config.max_target_length
    if not (own := keys.get("vocab_size")) or (isinstance(own, int) and own > config.vocab_size):
        edits["vocab_size"] = config.vocab_size
    transforms = _listed(keys, "transforms")
    last = len(transforms) - any(item.get("name") == "maxtext" for item in transforms[-1:])
    edits[f"transforms.{last}"] = {
        "kind": f"{__name__}.{SegmentLimit.__name__}",
        "packing": config.packing,
        "max_segments_per_seq": config.max_segments_per_seq,
    }
    edits[f"transforms.{last + 1}"] = {"kind": "convention", "name": "maxtext", "strict": True}
    overrides = [*overrides, *(f"{key}={json.dumps(value)}" for key, value in edits.items())]
    loader = jpd.Loader.from_config(path, overrides, sharding, colocated=config.colocated_python_data_input)
    if (length := loader.spec()["inputs"].shape[1]) != config.max_target_length:
        raise jpd.ConfigError(
            f"max_target_length: MaxText's is {config.max_target_length}, but the sources of {path} give "
            f"rows of {length} tokens. Make them equal."
        )
    return loader


def _listed(keys: Mapping[str, Any], key: str) -> list[Mapping[str, Any]]:
    """The keys of each item of a list. Whatever has another form is left for the loader to judge."""
    items = keys[key] if isinstance(keys.get(key), list) else []
    return [item if isinstance(item, Mapping) else {} for item in items]


def _steps(loader: jpd.Loader) -> int:
    return len(loader.as_map_dataset())


@dataclasses.dataclass(frozen=True, kw_only=True)
class SegmentLimit(jpd.ext.BatchTransform):
    """Refuses, at the start, rows with more segments than MaxText can keep apart. The keys are MaxText's."""

    packing: bool
    max_segments_per_seq: int

    def bind(self, spec: jpd.ext.Spec, context: jpd.ext.TransformContext) -> jpd.ext.Bound:
        spec.require("input_ids", "targets", "segment_ids", fix="Set `packing`, and add next_token.")
        assert context.most_segments  # It is in a loader.
        if not self.packing and context.most_segments() > 1:
            raise jpd.ConfigError(
                "packing: MaxText's is false, so some of its layers would mix the segments of a row. Set it "
                "to true, or the config's packing.method to none."
            )
        limit = self.max_segments_per_seq
        if limit > 0 and (most := context.most_segments()) > limit:
            raise jpd.ConfigError(
                f"max_segments_per_seq: MaxText's is {limit}, but a row can have {most} segments, which "
                f"TransformerEngine may corrupt. Raise it, or pack with best_fit and max_segments: {limit}."
            )
        return jpd.ext.Bound(spec, lambda batch: {})
