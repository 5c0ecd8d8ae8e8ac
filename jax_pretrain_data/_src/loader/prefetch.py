"""Builds batches before they are asked for.

The queue is deep, so that training goes on while storage stalls. It waits in host memory, and only its
first batches are placed on the devices.
"""

from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Protocol

from jax_pretrain_data._src.core.cores import usable_cores
from jax_pretrain_data._src.core.limits import LIMITS
from jax_pretrain_data._src.loader.graph import Graph
from jax_pretrain_data._src.loader.nodes import Element

_MOST_THREADS = 8  # by default
_SPARE = 2  # batches that wait for a thread, so that none is idle
_ON_DEVICES = 2  # besides the batch in use


class Prefetcher(Protocol):
    """What an iterator takes its batches from. It may be asked for any step, also after `close`."""

    def take(self, step: int) -> Element:
        """A step's placed batch, which still needs `finish_on_devices`."""

    def start(self, step: int) -> None:
        """Starts on this step and those after it."""

    def close(self) -> None: ...

    def metrics(self, step: int) -> dict[str, Any]:
        """The iterator's metrics that describe building and reading, if `step` is its next."""


def threads_and_depth(graph: Graph) -> tuple[int, int]:
    """How many batches are built at once, and how many ahead: `threads` and `prefetch` or their defaults."""
    threads, depth = graph.run.settings.threads, graph.run.settings.prefetch
    if depth is None:
        affordable = min(LIMITS.prefetch_bytes // max(1, graph.largest_batch_bytes), LIMITS.prefetch_batches)
        depth = max(affordable, (threads or 0) + _SPARE)
    if threads is None:  # A thread that waits for a network needs no core.
        threads = _MOST_THREADS if graph.run.context.files._is_remote else min(usable_cores(), _MOST_THREADS)
    return min(threads, depth), depth if threads else 0


class ThreadPrefetcher:
    """Builds batches in a pool of threads, and places those that have had to wait in one more.

    Each step starts at most a few more batches than there are threads. So the queue fills over some steps,
    a pod that restarts does not flood its store, and a process that ends has little to wait for.
    """

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._threads, self._depth = threads_and_depth(graph)
        self._pools: tuple[ThreadPoolExecutor, ThreadPoolExecutor] | None = None  # to build, and to place
        self._built: dict[int, Future[Element]] = {}  # for consecutive steps
        self._placed: dict[int, Future[Element]] = {}  # for the first of those
        self._unfinished: list[Future[Element]] = []

    def take(self, step: int) -> Element:
        if self._pools is None:
            # The first batch is built alone, so that it does not share the network with later ones.
            element = self._graph.element(step)
            self.start(step + 1)
            return element
        self.start(step)
        built = self._built.pop(step)  # If it fails, the next try finds it missing and starts afresh.
        future = self._placed.pop(step, built)
        self._extend(step + 1, *self._pools)
        return future.result()

    def start(self, step: int) -> None:
        if not self._threads:
            return
        if self._pools is None:
            self._pools = ThreadPoolExecutor(self._threads, "jpd-build"), ThreadPoolExecutor(1, "jpd-place")
        if next(iter(self._built), None) != step:
            self._discard()
        self._extend(step, *self._pools)

    def _extend(self, first: int, builders: ThreadPoolExecutor, placer: ThreadPoolExecutor) -> None:
        graph = self._graph
        build = graph.build if graph.placement.sharding else graph.element
        self._unfinished = [future for future in self._unfinished if not future.done()]
        steps = range(first + len(self._built), min(first + self._depth, len(graph.source)))
        for step in steps[: self._threads + _SPARE - len(self._unfinished)]:
            self._built[step] = builders.submit(build, step)
            self._unfinished.append(self._built[step])
        for step in range(first, first + _ON_DEVICES) if graph.placement.sharding else ():
            if step in self._built and step not in self._placed:
                self._placed[step] = _place_when_built(graph, self._built[step], placer)

    def _discard(self) -> None:
        futures = [*self._placed.values(), *self._built.values()]
        self._built, self._placed, self._unfinished = {}, {}, []
        for future in futures:
            future.cancel()

    def close(self) -> None:
        # A dropped pool ends its threads. `shutdown` would deadlock in a signal handler during `submit`.
        self._pools = None
        self._discard()

    def metrics(self, step: int) -> dict[str, Any]:
        built, traffic = self._built.copy(), self._graph.run.context.files.traffic
        # Another thread may be waiting for `step`, which has then left the queue.
        waiting = built.values() if next(iter(built), None) in (step, step + 1) else ()
        return {
            "queue_depth": sum(map(_is_ready, waiting)),
            "bytes_read": traffic.bytes_read,
            "requests": traffic.requests,
            "requests_resent": traffic.requests_resent,
            "seconds": dict(self._graph.seconds),
        }


def _is_ready(future: Future[Element]) -> bool:
    return future.done() and not future.cancelled() and not future.exception()


def _place_when_built(graph: Graph, built: Future[Element], placer: ThreadPoolExecutor) -> Future[Element]:
    """An unfinished batch is placed by its builder, since another thread would compete for the GIL."""
    if built.done():
        return placer.submit(lambda: graph.place(built.result()))
    placed = Future[Element]()

    def place(finished: Future[Element]) -> None:
        if finished.cancelled():
            placed.cancel()
        if placed.set_running_or_notify_cancel():
            try:
                placed.set_result(graph.place(finished.result()))
            except BaseException as error:
                placed.set_exception(error)

    built.add_done_callback(place)
    return placed
