"""Where the time goes: how long each stage of a batch takes, and how much of that it waits for storage."""

import contextlib
import contextvars
import threading
import time
from collections.abc import Iterator

Seconds = dict[str, float]  # totals by the name of a stage, or of what it waited for

NETWORK, DISK = "network", "disk"


class _Stopwatch:
    """The waits of one stage of one batch. Reads that overlap count once, as the kind of the first."""

    def __init__(self) -> None:
        self.waited = {NETWORK: 0.0, DISK: 0.0}
        self._lock, self._reads, self._kind, self._since = threading.Lock(), 0, DISK, 0.0

    def begin_read(self, kind: str) -> None:
        with self._lock:
            self._reads += 1
            if self._reads == 1:
                self._kind, self._since = kind, time.perf_counter()

    def end_read(self) -> None:
        with self._lock:
            self._reads -= 1
            if not self._reads:
                self.waited[self._kind] += time.perf_counter() - self._since


_stopwatch: contextvars.ContextVar[_Stopwatch | None] = contextvars.ContextVar("stopwatch", default=None)


@contextlib.contextmanager
def stage(name: str, totals: Seconds) -> Iterator[None]:
    """Adds a block's waits for storage to `totals`, and the rest of its time under `name`."""
    watch, started = _Stopwatch(), time.perf_counter()
    outer = _stopwatch.set(watch)
    try:
        yield
    finally:
        _stopwatch.reset(outer)
        own = time.perf_counter() - started - sum(watch.waited.values())
        for key, seconds in (*watch.waited.items(), (name, own)):
            totals[key] += seconds


@contextlib.contextmanager
def reading(path: str) -> Iterator[None]:
    """Counts a block as a wait of the current stage, also in a thread that helps that stage."""
    if (watch := _stopwatch.get()) is None:
        yield
        return
    watch.begin_read(NETWORK if "://" in path else DISK)
    try:
        yield
    finally:
        watch.end_read()
