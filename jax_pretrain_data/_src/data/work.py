"""How building an entry of the cache is handed to another process.

Code that may have to build many first offers a job: a function of one small argument, under a name. A worker
gets that function by opening the same source as far as that offer, so only names and arguments travel.
"""

import contextlib
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from jax_pretrain_data._src.errors import run_error
from jax_pretrain_data._src.storage.cache import Entry, NotBuilt, only_reading
from jax_pretrain_data._src.storage.overlap import map_overlapping

Opened = TypeVar("Opened")
Job = Callable[[Any], int | None]  # It is safe to repeat, and returns how many tokens it made.


class Call(NamedTuple):
    """Of a job."""

    argument: Any
    size: int  # about how many bytes it goes through


class Work:
    """The loader's own way: it hands nothing over, and so builds each entry when it first needs it."""

    workers = 0

    def offer(self, name: str, job: Job) -> None:
        """A worker stops here if this is the job that it is looking for."""

    def share(self, source: str, name: str, calls: Sequence[Call]) -> None:
        """Has workers make calls of a job, unless that is not worth it. Whatever they leave is built here."""

    def open_each(self, open_source: Callable[[str], Opened], names: Sequence[str]) -> list[Opened]:
        """Sources in buckets open at once. A build takes every core, so only this thread does one."""
        caller = threading.current_thread()

        def open_if_built(name: str) -> Opened | None:
            if threading.current_thread() is caller:
                return open_source(name)
            with contextlib.suppress(NotBuilt), only_reading():
                return open_source(name)
            return None

        opened = map_overlapping(open_if_built, names)
        return [open_source(name) if one is None else one for name, one in zip(names, opened, strict=True)]


def check_same_entry(entry: Entry | None, key: str, subject: str) -> None:
    if entry is None or entry.key != key:
        raise run_error(
            f"sources: a worker finds {subject} to be other than this process does. Every machine needs the "
            "same files at the same paths, with the same times, and the same tokenizer."
        )


class EntryJob:
    """A job whose calls each build one of some numbered entries."""

    def __init__(self, work: Work, source: str, name: str, entry_of: Callable[[Any], Entry]) -> None:
        self._work, self._source, self._name, self._entry_of = work, source, name, entry_of
        work.offer(name, self._build)

    def _build(self, argument: tuple[Any, str]) -> None:
        entry = self._entry_of(argument[0])
        check_same_entry(entry, argument[1], f"source {self._source!r}")
        entry.ensure()

    def share(self, calls: Sequence[tuple[Call, Entry]]) -> None:
        if self._work.workers:
            are_built = map_overlapping(lambda one: one[1].find(), calls)
            missing = [one for one, is_built in zip(calls, are_built, strict=True) if not is_built]
            keyed = [Call((call.argument, entry.key), call.size) for call, entry in missing]
            self._work.share(self._source, self._name, keyed)
