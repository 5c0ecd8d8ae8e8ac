"""From one of our configs and MaxText's to a loader that fits both. `config` is always MaxText's."""

import json
import sys
from collections.abc import Sequence
from typing import Any

from jax.sharding import NamedSharding

import jax_pretrain_data as jpd
from for_maxtext.limits import Limits
from jax_pretrain_data._src.core.errors import prefixed
from jax_pretrain_data._src.loader.config import make_settings, read_keys

_NO_POSITION = "MaxText would not save and restore the loader's position"
_OTHER_FIELDS = "it needs fields that the maxtext convention does not make"

# MaxText's keys that must keep their default, with that default and the reason.
FIXED: dict[str, tuple[Any, str]] = {
    "enable_rampup_batch_size": (False, "MaxText would hold rows back that no checkpoint records"),
    "reuse_example_batch": (0, "every step would train on the first batch"),
    "expansion_factor_real_data": (-1, "each host builds its own rows, and resumes on any number of hosts"),
    "num_data_replicas_per_process": (1, "one loader feeds all of a host's devices"),
    "colocated_python_data_input": (False, "the loader runs in this process"),
    "enable_diloco": (False, "its batches have another axis"),
    "elastic_enabled": (False, _NO_POSITION),
    "enable_emergency_checkpoint": (False, _NO_POSITION),
    "enable_multi_tier_checkpointing": (False, _NO_POSITION),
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


def check_settings(config: Any, *, evaluates: bool) -> None:
    for key, (default, reason) in FIXED.items():
        if getattr(config, key) != default:
            raise jpd.ConfigError(f"{key}: {reason}. Leave MaxText's at {json.dumps(default)}.")
    if evaluates and config.eval_interval <= 0:
        raise jpd.ConfigError("eval_interval: without it, MaxText would never use --eval_config. Set it.")
    sizes = {
        "per_device_batch_size": (config.global_batch_size_to_load, config.global_batch_size_to_train_on)
    }
    if evaluates:
        sizes["eval_per_device_batch_size"] = (
            config.global_batch_size_to_load_eval,
            config.global_batch_size_to_eval_on,
        )
    for key, (loaded, used) in sizes.items():
        if loaded != used:
            raise jpd.ConfigError(
                f"{key}: MaxText would load {loaded} rows a step and throw {loaded - used} away. "
                "Make it at least 1."
            )


def for_training(
    path: str, overrides: Sequence[str], config: Any, sharding: NamedSharding | None
) -> jpd.Loader:
    loader = _open(path, overrides, config, config.global_batch_size_to_load, sharding)
    if (steps := _steps(loader)) < config.steps:
        raise jpd.ConfigError(
            f"steps: MaxText's is {config.steps}, but {path} ends after {steps}, and MaxText would stop "
            "without a last checkpoint. Lower it, or make the data last."
        )
    return loader


def for_evaluation(
    path: str, overrides: Sequence[str], config: Any, sharding: NamedSharding | None
) -> jpd.Loader:
    rows = config.global_batch_size_to_load_eval
    loader = _open(path, [*overrides, "remainder=pad"], config, rows, sharding)
    if _steps(loader) == sys.maxsize:
        raise jpd.ConfigError(f"--eval_config: {path} never ends. Add --eval_set=epochs=1.")
    return _evaluated_in_full(loader, path, config)


def for_validation(
    path: str,
    overrides: Sequence[str],
    eval_overrides: Sequence[str],
    config: Any,
    sharding: NamedSharding | None,
) -> jpd.Loader:
    """The records that the training config holds out. MaxText may shard an evaluation in another way."""
    training = _open(path, overrides, config, config.global_batch_size_to_load, sharding)
    rows = f"batch_size={config.global_batch_size_to_load_eval}"
    return _evaluated_in_full(training.validation([*eval_overrides, rows, "remainder=pad"]), path, config)


def _evaluated_in_full(loader: jpd.Loader, path: str, config: Any) -> jpd.Loader:
    if 0 < config.eval_steps < (steps := _steps(loader)):
        raise jpd.ConfigError(
            f"eval_steps: MaxText would evaluate {config.eval_steps} of the {steps} batches of {path}. "
            "Leave it at -1, and choose the records in that config."
        )
    return loader


def _open(
    path: str, overrides: Sequence[str], config: Any, rows: int, sharding: NamedSharding | None
) -> jpd.Loader:
    with prefixed(f"{path}: "):
        keys = read_keys(path, overrides)
    fitted = [*overrides, f"batch_size={rows}", "accumulation_steps=null"]  # MaxText splits a batch itself.
    if keys.get("packing"):
        fitted.append(f"packing.length={config.max_target_length}")
    with prefixed(f"{path}: "):
        settings = make_settings(read_keys(path, fitted))
        _check_stages(settings.stages)
    fitted += _last_transforms(settings.transforms, config)
    loader = jpd.Loader.from_config(path, fitted, sharding)
    if (length := loader.spec()["inputs"].shape[1]) != config.max_target_length:
        raise jpd.ConfigError(
            f"max_target_length: MaxText's is {config.max_target_length}, but the sources of {path} give "
            f"rows of {length} tokens. Make them equal."
        )
    loader.check_hosts()
    return loader


def _check_stages(stages: Sequence[jpd.Stage]) -> None:
    for number, stage in enumerate(stages):
        for key in ("batch_size", "length", "accumulation_steps"):
            if getattr(stage, key):
                raise jpd.ConfigError(
                    f"stages.{number}.{key}: MaxText has one shape of batch for a whole run. Remove it."
                )


def _last_transforms(transforms: Sequence[Any], config: Any) -> list[str]:
    """Overrides that end the list with the limits and the convention, whether or not it had the latter."""
    has_convention = any(
        isinstance(last, jpd.transforms.Convention) and last.name == "maxtext" for last in transforms[-1:]
    )
    limits = {
        "kind": f"{Limits.__module__}.{Limits.__name__}",
        "vocab_size": config.vocab_size,
        "packing": config.packing,
        "max_segments_per_seq": config.max_segments_per_seq,
    }
    added = [limits, {"kind": "convention", "name": "maxtext", "strict": True}]
    first = len(transforms) - has_convention
    return [f"transforms.{number}={json.dumps(one)}" for number, one in enumerate(added, first)]


def _steps(loader: jpd.Loader) -> int:
    return len(loader.as_map_dataset())
