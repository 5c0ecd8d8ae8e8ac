"""A task, and what a worker does with one."""

import dataclasses
import functools
import os
import pickle
import socket
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from jax_pretrain_data._src.cores import share_cores_with_other_workers
from jax_pretrain_data._src.data.context import Context
from jax_pretrain_data._src.data.work import Job, Work
from jax_pretrain_data._src.errors import ConfigError, DataError, run_error
from jax_pretrain_data._src.loader.run import open_source, run_context
from jax_pretrain_data._src.loader.settings import Settings
from jax_pretrain_data._src.storage.filesystem import FileSystem


class Briefing(NamedTuple):
    """What all the tasks of one `prepare` share."""

    settings: bytes  # pickled, so that a worker can tell that it has seen them
    folder: str  # the working directory
    markers: tuple[str, ...]  # a file in each folder that is written to, which a worker that shares it finds
    is_exporting: bool


class Task(NamedTuple):
    briefing: Briefing
    source: str
    job: str
    arguments: Sequence[Any]


def run_task(task: Task) -> int | Exception:
    """Returns the tokens that it made. An error for the user is returned too, to arrive unchanged."""
    try:
        job = _find_job(task.briefing, task.source, task.job)
        return sum(job(argument) or 0 for argument in task.arguments)
    except (ConfigError, DataError, OSError, ModuleNotFoundError) as error:
        return error.with_traceback(None)


def use_one_core() -> None:
    """Keeps a worker to one thread, since each core has a worker, and off the accelerators."""
    share_cores_with_other_workers()
    jax.config.update("jax_platforms", "cpu")  # JAX read its variable when this package was imported.
    os.environ |= {"RAYON_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false", "JAX_PLATFORMS": "cpu"}
    import tokenizers

    if hasattr(tokenizers, "set_max_threads"):
        tokenizers.set_max_threads(1)


class _Found(BaseException):
    """Carries a job out of the code that opens its source. No `except Exception` may catch it."""


class _Seeker(Work):
    def __init__(self, wanted: str) -> None:
        self._wanted: str | None = wanted

    def offer(self, name: str, job: Job) -> None:
        if name == self._wanted:
            self._wanted = None
            raise _Found(job)


@functools.lru_cache(maxsize=1)
def _set_up(briefing: Briefing) -> tuple[Settings, Context]:
    if os.path.isdir(briefing.folder):
        os.chdir(briefing.folder)
    settings: Settings = pickle.loads(briefing.settings)
    for marker in briefing.markers:
        if not FileSystem(settings.storage).file(marker):
            raise run_error(
                f"cache_dir: a process on {socket.gethostname()} does not see the files that this one writes "
                f"to {os.path.dirname(marker)}. Name a bucket, or a folder that every machine mounts."
            )
    return settings, dataclasses.replace(run_context(settings), is_exporting=briefing.is_exporting)


@functools.lru_cache(maxsize=8)
def _find_job(briefing: Briefing, source: str, name: str) -> Job:
    settings, context = _set_up(briefing)
    try:
        open_source(settings, dataclasses.replace(context, work=_Seeker(name)), source)
    except _Found as found:
        return found.args[0]
    raise run_error(
        f"sources.{source}: the worker on {socket.gethostname()} finds other data there than this process "
        "does. Every machine needs the same files at the same paths."
    )
