"""A loop that turns concurrent at the moment one of its items waits for the network.

Threads only slow down local reads, and nobody knows beforehand where an item's bytes are: the data,
the cache and the tokenizer may each be local or not. So a loop starts in the caller's thread, and
whatever is about to wait calls `call_helpers`, which has a pool of threads take over the remaining items.
"""

import concurrent.futures
import contextvars
import functools
import os
import resource
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from jax_pretrain_data._src.core.limits import LIMITS

Item = TypeVar("Item")
Result = TypeVar("Result")

_DESCRIPTORS_OF_A_THREAD = 4  # A thread may hold connections to several buckets, and a local file.

_innermost: contextvars.ContextVar["_Loop | None"] = contextvars.ContextVar("loop", default=None)


def map_overlapping(function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """`[function(item) for item in items]`, with the same result or the same first error.

    Loops nest without deadlock: the caller works through the items itself, and waits only for helpers
    that have started.
    """
    items = list(items)
    if len(items) < 2:
        return [function(item) for item in items]
    return _Loop(function, items).run()


def call_helpers() -> None:
    """Shares out the remaining items of the loops that this thread is in. Call it before a slow wait."""
    loop = _innermost.get()
    while loop is not None and loop.helpers is None:
        loop.helpers = []
        for _ in range(min(len(loop.items) - len(loop.results) - 1, LIMITS.requests_in_flight)):
            loop.helpers.append(_pool().submit(loop.context.copy().run, loop.work))
        loop = loop.outer


@functools.cache
def _pool() -> concurrent.futures.ThreadPoolExecutor:
    """The helper threads of the whole process, which start on demand."""
    threads, descriptors = LIMITS.requests_in_flight, resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    if descriptors != resource.RLIM_INFINITY:
        threads = max(1, min(threads, descriptors // _DESCRIPTORS_OF_A_THREAD))
    return concurrent.futures.ThreadPoolExecutor(threads, "jpd-storage")


# A child has none of the pool's threads, though the pool would count them.
os.register_at_fork(after_in_child=_pool.cache_clear)


class _Loop:
    def __init__(self, function: Callable[[Any], Any], items: list[Any]) -> None:
        self.items, self.outer = items, _innermost.get()
        self.context = contextvars.copy_context()  # Helpers are called from deep within some other item.
        self.helpers: list[concurrent.futures.Future[None]] | None = None
        self.results: dict[int, Any] = {}
        self._errors: dict[int, Exception] = {}
        self._function = function
        self._untaken = iter(range(len(items)))
        self._stopped = False

    def run(self) -> list[Any]:
        try:
            self.work()
            for helper in [helper for helper in self.helpers or () if not helper.cancel()]:
                helper.result()
            if self._errors:
                raise self._errors[min(self._errors)]
            return [self.results[index] for index in range(len(self.items))]
        finally:
            # Cancelled helpers stay in the pool's queue for a while, and must not keep buffers alive.
            self._stopped = True
            self._function = lambda item: None
            self.items, self.results, self._errors, self.helpers = [], {}, {}, []

    def work(self) -> None:
        reset = _innermost.set(self)
        try:
            while not self._stopped and (index := next(self._untaken, None)) is not None:
                try:
                    self.results[index] = self._function(self.items[index])
                except Exception as error:
                    self._errors[index], self._stopped = error, True
        finally:
            _innermost.reset(reset)


def one_ahead(items: Iterator[Item]) -> Iterator[Item]:
    """Yields `items`, making each on another thread while the one before it is in use. No item is None."""
    with concurrent.futures.ThreadPoolExecutor(1, "jpd-reading") as thread:
        take = functools.partial(contextvars.copy_context().run, next, items, None)
        coming = thread.submit(take)
        while (item := coming.result()) is not None:
            coming = thread.submit(take)
            yield item
