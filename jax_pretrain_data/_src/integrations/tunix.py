"""Runs Tunix's `PeftTrainer` on a loader, with the loader's state in Tunix's checkpoints."""

import functools
import importlib
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jax_pretrain_data._src.core.errors import ConfigError
from jax_pretrain_data._src.integrations.attention import attention_mask
from jax_pretrain_data._src.loader.dataset import Loader
from jax_pretrain_data._src.loader.iterator import LoaderIterator
from jax_pretrain_data._src.packing.packed import PackedRows
from jax_pretrain_data._src.transforms.convention import NO_LAST_TARGET

VERSION = "0.1.7"

_STATE = "jax_pretrain_data"  # its key in a checkpoint's custom metadata
_TRAINER_HOOKS = ("data_hooks", "gen_model_input_fn", "iter_steps", "_restored_custom_metadata")
_DEFAULT_LOSS_PARAMETERS = ["model", "input_tokens", "input_mask", "positions", "attention_mask", "images"]
# Gemma 4 also takes `segment_ids`, but discards them.
_MODELS_THAT_USE_SEGMENT_IDS = ("tunix.models.qwen2.model", "tunix.models.qwen3.model")


def train(trainer: Any, loader: Loader, evaluation: Loader | None = None, **options: Any) -> None:
    """In place of `trainer.train(loader, evaluation)`. It keeps packed records apart, and resumes at once.

    The trainer's loss gets, by the names of its parameters, fields of the batch and `attention_mask`.

    Args:
        trainer: A `tunix.sft.peft_trainer.PeftTrainer`.
        loader: Its last transform is the `tunix` convention. Each batch is one of Tunix's micro-batches.
        evaluation: A finite loader of the same fields, such as `loader.validation()`.
        **options: Further keywords of `trainer.train`.
    """
    default_loss = _checked_default_loss(trainer)
    loaders = [loader, evaluation] if evaluation else [loader]
    for given in loaders:
        _check_loader(given)
    _check_steps(trainer.config, loader, evaluation)
    if getattr(getattr(trainer.model, "config", None), "use_flash_attention", False):
        _pass_segment_ids(trainer, loaders, default_loss)
    names = _loss_inputs(trainer.loss_fn, loaders)
    trainer.with_gen_model_input_fn(functools.partial(_model_inputs, names))

    batches = iter(loader)
    if state := (trainer._restored_custom_metadata or {}).get(_STATE):
        batches.set_state(state)
    if (step := batches.metrics()["step"]) != trainer.iter_steps:
        raise ConfigError(
            f"Tunix has taken {trainer.iter_steps} batches, but the loader is at step {step}, so batches "
            "would be repeated or lost. Make a new trainer from a checkpoint that this function wrote, with "
            "the same gradient_accumulation_steps, or with a new checkpoint_root_directory."
        )
    # Not through `custom_checkpoint_metadata`, which Tunix leaves out of a run's last checkpoint.
    save = trainer.checkpoint_manager.save

    def save_with_state(*given: Any, custom_metadata: dict[str, Any] | None = None, **named: Any) -> Any:
        return save(*given, custom_metadata={**(custom_metadata or {}), _STATE: batches.get_state()}, **named)

    trainer.checkpoint_manager.save = save_with_state
    trainer.data_hooks = _DataHooks(batches, evaluation)
    try:
        trainer.train((), evaluation, **options)
    finally:
        batches.close()


class _DataHooks:
    """With these, Tunix does not read the batches before its step. None ends a run or an evaluation."""

    def __init__(self, batches: LoaderIterator, evaluation: Loader | None) -> None:
        self._batches, self._evaluation = batches, evaluation
        self._evaluated: Any = None  # the iterator of an evaluation that is under way

    def load_next_train_batch(self, trainer: Any) -> Any:
        # Tunix would take one batch too many, and the last checkpoint's state would count it.
        is_done = trainer.config.max_steps is not None and trainer.train_steps >= trainer.config.max_steps
        return None if is_done else next(self._batches, None)

    def load_next_eval_batch(self, trainer: Any) -> Any:
        if self._evaluated is None:
            self._evaluated = iter(self._evaluation or ())
        if (batch := next(self._evaluated, None)) is None:
            self._evaluated = None
        return batch


def _model_inputs(names: Sequence[str], batch: dict[str, Any]) -> dict[str, Any]:
    """Tunix calls this within its compiled step, so the `[B, L, L]` mask never exists on a host."""
    return {name: attention_mask(batch)[:, 0] if name == "attention_mask" else batch[name] for name in names}


def _parameters(function: Any) -> list[str]:
    return list(inspect.signature(function).parameters) if callable(function) else []


def _checked_default_loss(trainer: Any) -> Callable[..., Any]:
    """Tunix's own loss, once it is clear that Tunix has all that we rely on."""
    loss = getattr(importlib.import_module("tunix.sft.peft_trainer"), "_default_loss_fn", None)
    lacking = [f"PeftTrainer.{name}" for name in _TRAINER_HOOKS if not hasattr(trainer, name)]
    if "custom_metadata" not in _parameters(getattr(getattr(trainer, "checkpoint_manager", 0), "save", 0)):
        lacking.append("checkpoint_manager.save(custom_metadata=...)")
    if _parameters(loss) != _DEFAULT_LOSS_PARAMETERS:
        lacking.append(f"_default_loss_fn({', '.join(_DEFAULT_LOSS_PARAMETERS)})")
    if lacking or not loss:
        raise ConfigError(
            f"trainer: this Tunix has no {lacking[0]}, which the adapter relies on. Pass a PeftTrainer of "
            f"google-tunix=={VERSION}."
        )
    return loss


def _check_loader(loader: Loader) -> None:
    if not isinstance(loader, Loader) or "input_tokens" not in loader.spec():
        raise ConfigError(
            "transforms: Tunix needs a Loader with its own fields. End the list with "
            "{kind: convention, name: tunix}."
        )
    graph = loader._graph
    if any(period.shape.accumulation_steps for period in graph.run.schedule.periods):
        raise ConfigError(
            "accumulation_steps: Tunix accumulates whole batches. Remove it, and set Tunix's "
            "gradient_accumulation_steps."
        )
    if any(isinstance(rows, PackedRows) and rows.plan.continues for rows in graph.run.sources):
        # The convention would find it too, but only when such a row comes.
        graph.run.context.checks.report("dropped_labels", f"packing: Tunix {NO_LAST_TARGET}")
    if graph.placement.sharding is None and jax.process_count() > 1:
        raise ConfigError("sharding: on several processes, Tunix needs global arrays. Give the loader one.")


def _check_steps(config: Any, loader: Loader, evaluation: Loader | None) -> None:
    if evaluation and not evaluation._graph.run.schedule.steps:
        raise ConfigError("evaluation: this loader never ends. Give it `epochs: 1`.")
    batches, size = loader._graph.run.schedule.steps, config.gradient_accumulation_steps or 1
    if batches and batches % size and (config.max_steps is None or config.max_steps * size > batches):
        raise ConfigError(
            f"max_steps: the loader's {batches} batches end within an accumulation of {size}, whose "
            f"gradients Tunix would never apply. Set Tunix's max_steps to {batches // size}."
        )


def _pass_segment_ids(trainer: Any, loaders: Sequence[Loader], default_loss: Callable[..., Any]) -> None:
    """Flash attention ignores `attention_mask`, and Tunix's loss gives a model nothing else."""
    if all(loader._graph.at(0).spec.max_segments == 1 for loader in loaders):
        return

    def loss(model: Any, input_tokens: Any, input_mask: Any, positions: Any, segment_ids: Any) -> Any:
        with_segments = functools.partial(model, segment_ids=segment_ids)
        return default_loss(with_segments, input_tokens, input_mask, positions, None)

    if trainer.loss_fn is default_loss and type(trainer.model).__module__ in _MODELS_THAT_USE_SEGMENT_IDS:
        trainer.with_loss_fn(loss)
    if "segment_ids" not in _parameters(trainer.loss_fn):
        raise ConfigError(
            "use_flash_attention: it ignores attention_mask, so packed records would see each other. Turn it "
            "off, set packing.method to none, or use a loss that gives `segment_ids` to the attention."
        )


def _loss_inputs(loss: Callable[..., Any], loaders: Sequence[Loader]) -> list[str]:
    """The parameters of a loss that all the loaders' batches can fill."""
    fields = set.intersection(*({"attention_mask", *loader.spec()} for loader in loaders))
    _, *parameters = inspect.signature(loss).parameters.values()
    for parameter in parameters:
        if parameter.name not in fields and parameter.default is parameter.empty:
            raise ConfigError(
                f"trainer: its loss takes `{parameter}`, which batches lack. Name each parameter after one "
                f"of: {', '.join(sorted(fields))}."
            )
    return [parameter.name for parameter in parameters if parameter.name in fields]
