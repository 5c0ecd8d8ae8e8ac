"""Builds all that a run will read: lists each source's artifacts, and builds the parts that are missing."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from jax_pretrain_data._src.core.errors import ConfigError, DataError, logger
from jax_pretrain_data._src.corpus.context import Context
from jax_pretrain_data._src.corpus.listing import ForEachShard
from jax_pretrain_data._src.corpus.selecting.filters import NoneHeldOut
from jax_pretrain_data._src.derived import Artifact, NotBuilt, only_reading
from jax_pretrain_data._src.loader.graph import Graph
from jax_pretrain_data._src.loader.placement import Placement
from jax_pretrain_data._src.loader.run import Run, run_context, source_artifacts
from jax_pretrain_data._src.loader.settings import Settings
from jax_pretrain_data._src.loader.validation import holds_out, validation_settings
from jax_pretrain_data._src.prepare.row_costs import row_costs
from jax_pretrain_data._src.prepare.tasks import Runner, Workers, in_tasks, sharing
from jax_pretrain_data._src.storage.writing import CacheError

_ERRORS_OF_A_SOURCE = (ConfigError, DataError, OSError)


def prepare(
    settings: Settings, runner: Runner | None, export: str | None = None, asked: set[str] | None = None
) -> Run:
    """Builds the cache, and returns the run that it then opens as a host would.

    Args:
        runner: Shares out the work. Without one, this process does it all.
        export: The folder of an export that is being written.
        asked: Collects the key of every entry that this process asks for, stored or not.
    """
    context = run_context(settings, asked)
    with sharing(runner, settings, context.cache, export) if runner else contextlib.nullcontext() as workers:
        run = _build_and_open(settings, context, workers)
    Graph(run, Placement())  # A transform that does not fit should fail here, and not on the pod.
    if holds_out(run):
        _prepare_validation(settings, asked)
    return run


def prepare_share(settings: Settings, context: Context, number: int, count: int) -> None:
    """Builds the parts that belong to one of `count` shares of the shards. What spans shards is left."""
    # Each source starts at another shard, or sources of one file would all fall to the first share.
    for offset, name in enumerate(settings.sources):
        with _surviving_if_retired(settings, name):
            for artifact in source_artifacts(settings, context, name):
                if isinstance(artifact, ForEachShard):
                    artifact.build(artifact.missing(artifact.every_part[(number + offset) % count :: count]))


class Pending(NamedTuple):
    """What `prepare` has yet to build of one artifact."""

    source: str
    artifact: str
    parts: int | None  # None if they depend on something that is not built, and `bytes` is an estimate
    tasks: int | None
    bytes: int


def list_pending(settings: Settings, context: Context, workers: int) -> list[Pending]:
    """What `prepare` would build with so many workers. This builds nothing."""
    pending = []
    for name in settings.sources:
        with _surviving_if_retired(settings, name):
            for artifact in source_artifacts(settings, context, name):
                with only_reading():
                    pending.append(_pending(name, artifact, workers))
    if settings.balance != "none":
        with contextlib.suppress(NotBuilt), only_reading():  # Their number follows from all the rest.
            run = Run(settings, context)
            pending += [_pending(name, row_costs(run, name), workers) for name in run.names]
    return [work for work in pending if work.parts or work.bytes]


def _pending(source: str, artifact: Artifact, workers: int) -> Pending:
    try:
        missing = artifact.missing()
    except NotBuilt:
        return Pending(source, artifact.name, None, None, artifact.estimate)
    rounds = artifact.rounds(missing, workers) if workers > 1 else [missing]
    tasks = sum(len(list(in_tasks(parts, workers))) for parts in rounds)
    return Pending(source, artifact.name, len(missing), tasks, sum(part.size for part in missing))


def _build_and_open(settings: Settings, context: Context, workers: Workers | None) -> Run:
    def build(artifacts_of: Callable[[str], Iterable[Artifact]]) -> None:
        def build_source(name: str) -> None:
            with _surviving_if_retired(settings, name):
                for artifact in artifacts_of(name):
                    if workers:
                        workers.build(name, artifact, artifact.missing())
                    else:
                        artifact.build(artifact.missing())

        if workers:
            workers.for_each_source(build_source, settings.sources)
        else:
            for name in settings.sources:
                build_source(name)

    if workers or settings.cache != "rebuild":  # Otherwise opening the run builds everything anew.
        build(lambda name: source_artifacts(settings, context, name))
    run = Run(settings, context)  # It adds the few small entries that no list has, as for `exclude`.
    for rows in run.sources:
        rows.measure()
    if settings.balance != "none":
        build(lambda name: [row_costs(run, name)])
    return run


@contextlib.contextmanager
def _surviving_if_retired(settings: Settings, name: str) -> Iterator[None]:
    """Opening the run then says why a retired source fails. Nor does validation need every source."""
    with contextlib.suppress(NoneHeldOut, *(_ERRORS_OF_A_SOURCE if name in settings.retired else ())):
        yield


def _prepare_validation(settings: Settings, asked: set[str] | None) -> None:
    """The held-out records are few and already tokenised, so no worker is needed."""
    held_out = validation_settings(settings)
    if settings.cache == "rebuild":  # Nothing is rebuilt twice.
        held_out = dataclasses.replace(held_out, cache="auto")
    context = run_context(held_out, asked)
    try:
        Graph(_build_and_open(held_out, context, workers=None), Placement())  # A shape may need an entry.
    except ConfigError as error:  # Training does not need it, and an override may mend it.
        if isinstance(error, CacheError) and settings.cache != "require":  # A full disk is no such case.
            raise
        logger.warning("The validation set is not prepared, and will be refused without overrides: %s", error)
