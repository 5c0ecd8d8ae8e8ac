"""The iterator, which delivers batches in order and saves and restores its place.

A `Prefetcher` builds batches ahead. The iterator itself holds only the next step.
"""

import asyncio
import json
import os
import sys
import threading
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

import grain
import jax

from jax_pretrain_data._src.loader.graph import Graph
from jax_pretrain_data._src.loader.prefetch import Prefetcher, ThreadPrefetcher

AfterBatch = Callable[[Any, int], Any]  # a user's function of a finished batch and its step

_STATE_FILE = "state.json"
_CLOSED = "The iterator is closed. Call iter(loader) for a new one."


class LoaderIterator(grain.DatasetIterator[Any]):
    """What `iter(loader)` returns. After any error, the next `next()` tries the same step again.

    Threads may share it, and each step then goes to one of them.
    """

    def __init__(
        self,
        graph: Graph,
        after: Sequence[AfterBatch] = (),
        step: int = 0,
        prefetcher: Prefetcher | None = None,
    ) -> None:
        super().__init__()
        self._graph, self._after, self._prefetcher = graph, after, prefetcher or ThreadPrefetcher(graph)
        self._step = step  # the next to deliver
        self._started_in: int | None = None  # the process that has the prefetcher's threads
        self._lock, self._waited, self._is_closed = threading.RLock(), 0.0, False

    def __next__(self) -> Any:
        self._refuse_after_fork()
        step, started = None, time.perf_counter()
        try:
            with self._lock:
                step = self._step
                batch = self._take(step)
                self._waited += time.perf_counter() - started
                self._step = step + 1
        except BaseException as error:
            # Ctrl-C can arrive at any line above, even the last.
            if step is not None and self._step == step + 1 and not isinstance(error, Exception):
                self._step = step
            if interrupt := _interrupt_behind(error):
                raise interrupt from None
            raise
        return batch

    def _take(self, step: int) -> Any:
        if self._is_closed:
            raise ValueError(_CLOSED)
        self._graph.hosts.check_once(step)  # Even at the end, since other hosts may have more steps.
        if step >= len(self._graph.source):
            self._prefetcher.close()
            raise StopIteration
        batch = self._graph.finish_on_devices(self._prefetching(self._prefetcher.take, step))
        for function in self._after:
            batch = function(batch, step)
        return batch

    def _prefetching(self, action: Callable[[int], Any], step: int) -> Any:
        """`action(step)`, during which another thread or a signal handler may call `close`."""
        self._started_in = os.getpid()
        try:
            return action(step)
        except Exception:
            if self._is_closed:
                raise ValueError(_CLOSED) from None
            raise
        finally:
            if self._is_closed:
                self._prefetcher.close()

    def _refuse_after_fork(self) -> None:
        if self._started_in not in (None, os.getpid()):
            raise RuntimeError(
                "This iterator was started before the process forked, and its threads stayed in the parent. "
                "Call iter(loader) in the child, or start it with 'spawn'."
            )

    def start_prefetch(self) -> None:
        """Starts building batches now, for example while the model is restored."""
        self._refuse_after_fork()
        with self._lock:
            if not self._is_closed and self._step < len(self._graph.source):
                self._prefetching(self._prefetcher.start, self._step)

    def close(self) -> None:
        """Frees the threads. An iterator that is dropped closes itself."""
        self._is_closed = True
        if self._started_in in (None, os.getpid()):
            self._prefetcher.close()

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        # At exit the threads have ended, and this module's globals may already be gone.
        if not is_finalizing():
            self.close()

    def get_state(self) -> dict[str, Any]:
        """JSON values that are the same on every host: the next step, and a fingerprint of the run."""
        return self._graph.checkpoints.state(self._step)

    def set_state(self, state: dict[str, Any]) -> None:
        """Moves to a saved step at once, on any mesh. A `ConfigError` if the run is not the same."""
        while isinstance(state, Mapping) and "index_for_rng" in state and "parent" in state:
            state = state["parent"]  # In release 1, Grain's own `random_map` wrapped it.
        step = self._graph.checkpoints.restore(state)
        self._refuse_after_fork()
        with self._lock:
            self._step = step

    def metrics(self) -> dict[str, Any]:
        """This host's waits, reads and progress, as plain numbers."""
        run, step = self._graph.run, self._step
        return {
            "step": step,
            "wait_seconds": self._waited,
            "bad_records": run.context.bad_records.count,
            "sources": run.source_metrics(step),
            **self._prefetcher.metrics(step),
        }

    # Orbax's interface. Grain's own writes a file for each process, which ties it to the process count.

    async def save(self, directory: Any) -> Awaitable[None]:
        text = json.dumps(self.get_state())  # Now, since training goes on while Orbax writes.

        async def write() -> None:
            folder = await directory.await_creation()
            if jax.process_index() == 0:
                await asyncio.to_thread((folder / _STATE_FILE).write_text, text)

        return write()

    async def load(self, directory: Any) -> Awaitable[None]:
        def saved_text() -> str:
            if (directory / _STATE_FILE).exists():
                return (directory / _STATE_FILE).read_text()
            # Release 1's mapped iterators were saved by Grain, with the same state in every process's file.
            return min(directory.glob("process_0-of-*.json"), default=directory / _STATE_FILE).read_text()

        # Not in the awaitable: Orbax would report a refusal from there as an "incompatible handler".
        self.set_state(json.loads(await asyncio.to_thread(saved_text)))
        return asyncio.sleep(0)


def _interrupt_behind(error: BaseException | None) -> KeyboardInterrupt | None:
    """Compiled code that is interrupted reports a `SystemError`, with the interrupt as its cause."""
    while isinstance(error, SystemError):
        error = error.__cause__
    return error if isinstance(error, KeyboardInterrupt) else None
