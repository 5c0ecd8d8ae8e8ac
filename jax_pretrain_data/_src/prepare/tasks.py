"""Tasks: how the parts of a run's artifacts are handed to workers, and what a worker does with them.

A task is some parts of one artifact. A worker lists the source's artifacts itself, from the same config, so a
task holds only names and numbers.
"""

import abc
import concurrent.futures
import contextlib
import contextvars
import dataclasses
import functools
import os
import pickle
import queue
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax

from jax_pretrain_data._src.core.cores import share_cores_with_other_workers
from jax_pretrain_data._src.core.errors import ConfigError, DataError, logger, run_error
from jax_pretrain_data._src.core.progress import progress
from jax_pretrain_data._src.corpus.context import Context
from jax_pretrain_data._src.derived import Artifact, Cache, Part, other_data
from jax_pretrain_data._src.loader.run import Run, run_context, source_artifacts
from jax_pretrain_data._src.loader.settings import Settings
from jax_pretrain_data._src.prepare.row_costs import ROW_COSTS, row_costs
from jax_pretrain_data._src.storage.filesystem import FileSystem
from jax_pretrain_data._src.storage.writing import explaining_write_failures

_ATTEMPTS = 4  # at a task whose workers die
_TASK_BYTES, _PARTS_A_TASK, _TASKS_A_WORKER = 64 << 20, 256, 4
_SOURCES_AT_ONCE = 64


class Briefing(NamedTuple):
    """What all the tasks of one `prepare` share."""

    settings: bytes  # pickled, so that a worker can tell that it has seen them
    folder: str  # the working directory
    markers: tuple[str, ...]  # a file in each folder that is written to, which a worker that shares it finds


class Task(NamedTuple):
    briefing: Briefing
    source: str
    artifact: str  # its name
    parts: Sequence[Part]


def run_task(task: Task) -> int | Exception:
    """Returns the tokens that it made. An error for the user is returned too, to arrive unchanged."""
    try:
        if task.artifact == ROW_COSTS:
            return row_costs(_run(task.briefing), task.source).build(task.parts)
        artifacts = _artifacts_by_name(task.briefing, task.source)
        if task.artifact not in artifacts:
            raise other_data(f"source {task.source!r}")
        return artifacts[task.artifact].build(task.parts)
    except (ConfigError, DataError, OSError, ModuleNotFoundError) as error:
        return error.with_traceback(None)


def use_one_core() -> None:
    """Keeps a worker to one thread, since each core has a worker, and off the accelerators."""
    share_cores_with_other_workers()
    jax.config.update("jax_platforms", "cpu")  # JAX read its variable when this package was imported.
    os.environ |= {"RAYON_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false", "JAX_PLATFORMS": "cpu"}
    os.environ["JPD_PROGRESS"] = "0"  # The process that hands out the tasks shows it.
    import tokenizers

    if hasattr(tokenizers, "set_max_threads"):
        tokenizers.set_max_threads(1)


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
    return settings, run_context(settings)


@functools.lru_cache(maxsize=1)
def _run(briefing: Briefing) -> Run:
    return Run(*_set_up(briefing))


@functools.lru_cache(maxsize=8)
def _artifacts_by_name(briefing: Briefing, source: str) -> dict[str, Artifact]:
    return {artifact.name: artifact for artifact in source_artifacts(*_set_up(briefing), source)}


class Runner(abc.ABC):
    workers: int
    least_worth_sharing: int  # bytes
    deaths: tuple[type[Exception], ...] = ()  # what a task's future raises if its worker has died

    @abc.abstractmethod
    def submit(self, task: Task) -> concurrent.futures.Future[int | Exception]: ...

    @abc.abstractmethod
    def close(self) -> None:
        """Ends the tasks that are left."""


class Workers:
    """A runner's workers, as one `prepare` uses them."""

    def __init__(self, runner: Runner, briefing: Briefing, report: Callable[..., None]) -> None:
        self._runner, self._briefing, self._report = runner, briefing, report
        self._lock, self._started = threading.Lock(), time.monotonic()
        self._done = self._total = self._tokens = 0
        self._stopped = concurrent.futures.Future[Any]()

    def for_each_source(self, build_source: Callable[[str], None], names: Iterable[str]) -> None:
        """A thread for each source, which mostly waits. One alone may have too few files for a cluster."""
        threads = concurrent.futures.ThreadPoolExecutor(_SOURCES_AT_ONCE, "jpd-source")
        try:
            futures = [threads.submit(contextvars.copy_context().run, build_source, name) for name in names]
            for future in concurrent.futures.as_completed(futures):
                future.result()
        finally:
            threads.shutdown(wait=False, cancel_futures=True)

    def build(self, source: str, artifact: Artifact, parts: Sequence[Part]) -> None:
        """This process builds the parts itself while the run has too little work to start workers for."""
        size = sum(part.size for part in parts)
        with self._lock:
            is_worth_sharing = self._total + size >= self._runner.least_worth_sharing
        if not (artifact.is_for_workers and is_worth_sharing):
            self._advance(0, 0, more=size)
            self._advance(size, artifact.build(parts))
            return
        for some in artifact.rounds(parts, self._runner.workers):
            self._advance(0, 0, more=sum(part.size for part in some))
            self._run(source, artifact.name, some)

    def _run(self, source: str, artifact: str, parts: Sequence[Part]) -> None:
        finished = queue.SimpleQueue[concurrent.futures.Future[Any]]()
        self._stopped.add_done_callback(finished.put)
        waiting = {}

        def submit(some: list[Part], attempt: int) -> None:
            future = self._runner.submit(Task(self._briefing, source, artifact, some))
            waiting[future] = some, attempt
            future.add_done_callback(finished.put)

        for some in in_tasks(parts, self._runner.workers):
            submit(some, 1)
        while waiting:
            future = finished.get()
            if self._stopped.done():
                raise concurrent.futures.CancelledError
            some, attempt = waiting.pop(future)
            if isinstance(future.exception(), self._runner.deaths):
                _report_death(source, attempt)
                submit(some, attempt + 1)
            elif isinstance(result := future.result(), Exception):
                raise result
            else:
                self._advance(sum(part.size for part in some), result)

    def stop(self) -> None:
        self._stopped.set_result(None)

    def _advance(self, done: int, tokens: int, more: int = 0) -> None:
        with self._lock:
            self._done += done
            self._total += more
            self._tokens += tokens
            rate = self._tokens / (time.monotonic() - self._started)
            self._report(self._done, self._total, f"Preparing at {rate:,.0f} tokens/s" if rate else None)


def _report_death(source: str, attempt: int) -> None:
    if attempt == _ATTEMPTS:
        raise OSError(
            f"{_ATTEMPTS} workers died in one task of source {source!r}, perhaps for lack of memory. "
            "Give each worker more, and run again: what is finished is kept."
        )
    logger.warning("A worker died in a task of source %r, which starts again.", source)


def in_tasks(parts: Sequence[Part], workers: int) -> Iterator[list[Part]]:
    """Small parts are grouped. Large ones go first and tasks shrink, so that workers end together."""
    some: list[Part] = []
    filled, left = 0, sum(part.size for part in parts)
    for part in sorted(parts, key=lambda part: -part.size):
        some.append(part)
        filled += part.size
        if filled >= min(_TASK_BYTES, left // (_TASKS_A_WORKER * workers)) or len(some) == _PARTS_A_TASK:
            yield some
            left -= filled
            some, filled = [], 0
    if some:
        yield some


@contextlib.contextmanager
def sharing(runner: Runner, settings: Settings, cache: Cache, export: str | None) -> Iterator[Workers]:
    """Workers of an export write only to that, unless some source stays behind."""
    exports_all = export and all(source.cache_dir for source in settings.sources.values())
    folders = [export] if exports_all else [cache.folder, export]
    with contextlib.ExitStack() as stack:
        markers = tuple(stack.enter_context(_marker(folder, cache.files)) for folder in folders if folder)
        pickled = pickle.dumps(dataclasses.replace(settings, cache_dir=cache.folder))
        briefing = Briefing(pickled, os.getcwd(), markers)
        workers = Workers(runner, briefing, stack.enter_context(progress("Preparing")))
        stack.callback(workers.stop)
        yield workers


@contextlib.contextmanager
def _marker(folder: str, files: FileSystem) -> Iterator[str]:
    path = os.path.join(folder, f".prepare-{uuid.uuid4().hex}")
    with explaining_write_failures("a file", folder), files._write(path) as out:
        out.write(b"Workers look for this file while `prepare` runs. It may be deleted afterwards.\n")
    try:
        yield path
    finally:
        with contextlib.suppress(OSError):  # A role may only create.
            files._delete(path)
