"""Hands a run's jobs to workers, for all of its sources at once, under one progress bar."""

import abc
import concurrent.futures
import contextlib
import contextvars
import dataclasses
import os
import pickle
import queue
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from jax_pretrain_data._src.data.work import Call, Opened, Work
from jax_pretrain_data._src.errors import logger
from jax_pretrain_data._src.loader.settings import Settings
from jax_pretrain_data._src.prepare.tasks import Briefing, Task
from jax_pretrain_data._src.progress import progress
from jax_pretrain_data._src.storage.cache import Cache
from jax_pretrain_data._src.storage.cache_errors import explaining_write_failures
from jax_pretrain_data._src.storage.filesystem import FileSystem

_ATTEMPTS = 4  # at a task whose workers die
_TASK_BYTES, _CALLS_A_TASK, _TASKS_A_WORKER = 64 << 20, 256, 4
_SOURCES_AT_ONCE = 64


class Runner(abc.ABC):
    workers: int
    least_worth_sharing: int  # bytes
    deaths: tuple[type[Exception], ...] = ()  # what a task's future raises if its worker has died

    @abc.abstractmethod
    def submit(self, task: Task) -> concurrent.futures.Future[int | Exception]: ...

    @abc.abstractmethod
    def close(self) -> None:
        """Ends the tasks that are left."""


class SharedWork(Work):
    def __init__(self, runner: Runner, briefing: Briefing, report: Callable[..., None]) -> None:
        self.workers, self._runner, self._briefing, self._report = runner.workers, runner, briefing, report
        self._lock, self._started = threading.Lock(), time.monotonic()
        self._done = self._total = self._tokens = 0
        self._stopped = concurrent.futures.Future[Any]()

    def open_each(self, open_source: Callable[[str], Opened], names: Sequence[str]) -> list[Opened]:
        """A thread for each source, which mostly waits. One alone may have too few files for a cluster."""
        threads = concurrent.futures.ThreadPoolExecutor(_SOURCES_AT_ONCE, "jpd-source")
        try:
            futures = [threads.submit(contextvars.copy_context().run, open_source, name) for name in names]
            for future in concurrent.futures.as_completed(futures):
                future.result()
            return [future.result() for future in futures]
        finally:
            threads.shutdown(wait=False, cancel_futures=True)

    def share(self, source: str, name: str, calls: Sequence[Call]) -> None:
        size = sum(call.size for call in calls)
        self._advance(0, 0, more=size)
        if self._total < self._runner.least_worth_sharing:
            self._advance(size, 0)
            return
        finished = queue.SimpleQueue[concurrent.futures.Future[Any]]()
        self._stopped.add_done_callback(finished.put)
        waiting = {}

        def submit(some: list[Call], attempt: int) -> None:
            future = self._runner.submit(Task(self._briefing, source, name, [call.argument for call in some]))
            waiting[future] = some, attempt
            future.add_done_callback(finished.put)

        for some in _in_tasks(calls, self.workers):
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
                self._advance(sum(call.size for call in some), result)

    def stop(self) -> None:
        self._stopped.set_result(None)

    def _advance(self, done: int, tokens: int, more: int = 0) -> None:
        with self._lock:
            self._done += done
            self._total += more
            self._tokens += tokens
            rate = self._tokens / (time.monotonic() - self._started)
            self._report(self._done, total=self._total, description=f"Preparing, {rate:,.0f} tokens/s")


def _report_death(source: str, attempt: int) -> None:
    if attempt == _ATTEMPTS:
        raise OSError(
            f"{_ATTEMPTS} workers died in one task of source {source!r}, perhaps for lack of memory. "
            "Give each worker more, and run again: what is finished is kept."
        )
    logger.warning("A worker died in a task of source %r, which starts again.", source)


def _in_tasks(calls: Sequence[Call], workers: int) -> Iterator[list[Call]]:
    """Small calls are grouped. Large ones go first and tasks shrink, so that workers end together."""
    some: list[Call] = []
    filled, left = 0, sum(call.size for call in calls)
    for call in sorted(calls, key=lambda call: -call.size):
        some.append(call)
        filled += call.size
        if filled >= min(_TASK_BYTES, left // (_TASKS_A_WORKER * workers)) or len(some) == _CALLS_A_TASK:
            yield some
            left -= filled
            some, filled = [], 0
    if some:
        yield some


@contextlib.contextmanager
def sharing(runner: Runner, settings: Settings, cache: Cache, export: str | None) -> Iterator[Work]:
    """Workers of an export write only to that, unless some source stays behind."""
    exports_all = export and all(source.cache_dir for source in settings.sources.values())
    folders = [export] if exports_all else [cache.folder, export]
    with contextlib.ExitStack() as stack:
        markers = tuple(stack.enter_context(_marker(folder, cache.files)) for folder in folders if folder)
        pickled = pickle.dumps(dataclasses.replace(settings, cache_dir=cache.folder))
        briefing = Briefing(pickled, os.getcwd(), markers, is_exporting=bool(export))
        work = SharedWork(runner, briefing, stack.enter_context(progress("Preparing", 0)))
        stack.callback(work.stop)
        yield work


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
