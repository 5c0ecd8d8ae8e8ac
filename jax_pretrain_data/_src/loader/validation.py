"""The run of the records that `holdout` keeps from training."""

import dataclasses
from typing import Any

from jax_pretrain_data._src.data.context import Context
from jax_pretrain_data._src.errors import ConfigError
from jax_pretrain_data._src.loader.run import Run, run_context
from jax_pretrain_data._src.loader.settings import Settings
from jax_pretrain_data._src.packing.source import Source


def holds_out(run: Run) -> bool:
    return any(rows.context.holdout for rows in run.sources)


def validation_settings(settings: Settings) -> Settings:
    """A training run's settings for one pass in stored order, without its weights, budgets or stages."""
    return dataclasses.replace(
        settings,
        sources={name: _once(source) for name, source in settings.sources.items()},
        shuffle=False,
        epochs=1,
        steps=None,
        tokens=None,
        remainder="pad",
        weights=None,
        stages=(),
    )


def _once(source: Any) -> Any:
    if isinstance(source, Source) and (source.repeat or source.max_epochs):
        return dataclasses.replace(source, repeat=None, max_epochs=None)
    return source


def validation_run(settings: Settings, context: Context | None = None) -> Run:
    """`settings` come from `validation_settings`. Its states resume no training run, nor the reverse."""
    if not settings.holdout and not any(map(_has_holdout, settings.sources.values())):
        raise ConfigError("holdout: validation needs held-out records. Set it, as in holdout: 0.001")
    return Run(settings, dataclasses.replace(context or run_context(settings), is_validation=True))


def _has_holdout(source: Any) -> bool:
    """`Packing.rows` wraps a source."""
    return isinstance(source, Source) and bool(
        getattr(source, "holdout", None) or _has_holdout(getattr(source, "source", None))
    )
