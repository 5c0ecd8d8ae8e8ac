"""Builds all that a run will read."""

import contextlib
import dataclasses

from jax_pretrain_data._src.data.context import Context
from jax_pretrain_data._src.errors import ConfigError, logger
from jax_pretrain_data._src.loader.graph import Graph
from jax_pretrain_data._src.loader.placement import Placement
from jax_pretrain_data._src.loader.run import Run, run_context
from jax_pretrain_data._src.loader.settings import Settings
from jax_pretrain_data._src.loader.validation import holds_out, validation_settings
from jax_pretrain_data._src.prepare.shared import Runner, sharing
from jax_pretrain_data._src.storage.cache_errors import CacheError


def prepare(settings: Settings, runner: Runner | None, export: str | None = None) -> Run:
    """Without a runner, this process does it all. `export` is the folder of one that is being written."""
    context = dataclasses.replace(run_context(settings), is_preparing=True, is_exporting=bool(export))
    with contextlib.ExitStack() as stack:
        if runner:
            work = stack.enter_context(sharing(runner, settings, context.cache, export))
            context = dataclasses.replace(context, work=work)
        run = Run(settings, context)
        Graph(run, Placement())  # A transform that does not fit should fail here, and not on the pod.
        for rows in run.sources:
            rows.measure()
    if holds_out(run):
        _prepare_validation(settings, context)
    return run


def _prepare_validation(settings: Settings, context: Context) -> None:
    """Its records are few and already tokenised, so no worker is needed, and nothing is rebuilt twice."""
    held_out = validation_settings(settings)
    if settings.cache == "rebuild":
        held_out = dataclasses.replace(held_out, cache="auto")
    own = dataclasses.replace(run_context(held_out), is_preparing=True, is_exporting=context.is_exporting)
    try:
        for rows in Run(held_out, own).sources:
            rows.measure()
    except ConfigError as error:  # Training does not need it, and an override may mend it.
        if isinstance(error, CacheError) and settings.cache != "require":  # A full disk is no such case.
            raise
        logger.warning("The validation set is not prepared, and will be refused without overrides: %s", error)
