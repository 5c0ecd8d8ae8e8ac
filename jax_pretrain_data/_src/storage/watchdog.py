"""Warns of reads that stall. A blocked thread cannot speak for itself, so one other thread watches all."""

import contextlib
import contextvars
import dataclasses
import os
import threading
import time
import weakref
from typing import Any

from jax_pretrain_data._src.core.errors import logger

_INTERVAL = 0.25

# The step that the current thread is building.
current_step: contextvars.ContextVar[int | None] = contextvars.ContextVar("current_step", default=None)


@dataclasses.dataclass(slots=True)
class _Read:
    path: str
    patience: float
    step: int | None
    started: float


_reads: dict[weakref.ref[Any], _Read] = {}  # by the lock that is held while the read lasts
_started = threading.Lock()


def watched(path: str, patience: float) -> contextlib.AbstractContextManager[Any]:
    """A block that is reported after `patience` seconds, and again each time its age has doubled."""
    if not _started.locked() and _started.acquire(blocking=False):
        threading.Thread(target=_watch_forever, name="jpd-watchdog", daemon=True).start()
    # Ctrl-C can cut short an `__exit__` written in Python, and the read would seem to stall for ever.
    lock = threading.Lock()
    _reads[weakref.ref(lock, _reads.pop)] = _Read(path, patience, current_step.get(), time.monotonic())
    return lock


def _watch_forever() -> None:
    while True:
        time.sleep(_INTERVAL)
        now = time.monotonic()
        reads = [read for key, read in _reads.copy().items() if (lock := key()) and lock.locked()]
        if not any(now - read.started > read.patience for read in reads):
            continue
        # An outage stalls every read, and one line says it all.
        for read in reads:
            read.patience = max(read.patience, 2 * (now - read.started))
        oldest = min(reads, key=lambda read: read.started)
        logger.warning(
            "%s: storage has stalled for %.1f s%s. Reads in progress: %d.",
            oldest.path,
            now - oldest.started,
            "" if oldest.step is None else f" at step {oldest.step}",
            len(reads),
        )


def _forget_parent() -> None:
    global _started
    _reads.clear()
    _started = threading.Lock()


os.register_at_fork(after_in_child=_forget_parent)
