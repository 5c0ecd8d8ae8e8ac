"""What happens when storage fails or stalls, on disks and in object stores alike.

`retrying` repeats an action whose failure may pass, after pauses that grow. A blocked thread cannot speak for
itself, so every read is `watched` by one watchdog thread, which warns of those that stall.
"""

import contextlib
import contextvars
import dataclasses
import errno
import os
import random
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from jax_pretrain_data._src.core import timing
from jax_pretrain_data._src.core.errors import logger
from jax_pretrain_data._src.core.limits import LIMITS
from jax_pretrain_data._src.storage.settings import Storage

Result = TypeVar("Result")

_TRANSIENT = {
    *(errno.EIO, errno.EAGAIN, errno.EBUSY, errno.ESTALE, errno.ETIMEDOUT),
    *(errno.ENOTCONN, errno.ECONNABORTED, errno.ECONNRESET, errno.EHOSTDOWN, errno.EHOSTUNREACH),
}
_LONGEST_PAUSE, _LONGEST_THROTTLED_PAUSE = 15.0, 30.0
_THROTTLED_TRIES, _THROTTLED_SECONDS = 5, 60  # for each of `retries`. A store takes minutes to scale up.
_jitter = random.SystemRandom()  # Hosts seed the global generator alike, and would retry in unison.

# The step that the current thread is building.
current_step: contextvars.ContextVar[int | None] = contextvars.ContextVar("current_step", default=None)


class Throttled(OSError):
    """The store is sound, but has too many requests."""


def retrying(action: Callable[[], Result], path: str, options: Storage, grace: float = 0) -> Result:
    """`action()`, repeated while it fails in a way that may pass. Any `OSError` names `path`.

    Args:
        grace: How many seconds longer than a read it may take before it counts as stalled.
    """
    with watched(path, options.timeout / 2 + grace), timing.reading(path):
        failures, refusals, started = 0, 0, time.monotonic()
        while True:
            try:
                return action()
            except OSError as error:
                code = error.errno
                reason = error.strerror or str(error)
                is_throttled = isinstance(error, Throttled)
            if code not in _TRANSIENT:
                raise OSError(code, reason, path)
            if is_throttled:
                is_patient = time.monotonic() - started < _THROTTLED_SECONDS * options.retries
                is_patient &= refusals < _THROTTLED_TRIES * options.retries
                # Any pause from none up spreads the hosts most evenly.
                pause = _pause(refusals, _LONGEST_THROTTLED_PAUSE) * _jitter.random()
                refusals += 1
            else:
                is_patient = failures < options.retries
                pause = _pause(failures, _LONGEST_PAUSE) * _jitter.uniform(0.5, 1)
                failures += 1
            retries = failures + refusals - 1
            if not is_patient:
                raise OSError(code, f"{reason}, after {retries} retries (storage.retries)", path)
            logger.info("%s: %s. Trying again (retry %d).", path, reason, retries + 1)
            time.sleep(pause)


def _pause(earlier: int, longest: float) -> float:
    return min(LIMITS.first_retry_pause * 2 ** min(earlier, 30), longest)


@dataclasses.dataclass(slots=True)
class _Read:
    path: str
    patience: float
    step: int | None
    started: float


_reads: dict[weakref.ref[Any], _Read] = {}  # by the lock that is held while the read lasts
_started = threading.Lock()


def watched(path: str, patience: float) -> contextlib.AbstractContextManager[Any]:
    """A `with` block that is reported after `patience` seconds, and again each time its age has doubled."""
    if not _started.locked() and _started.acquire(blocking=False):
        threading.Thread(target=_watch_forever, name="jpd-watchdog", daemon=True).start()
    # Ctrl-C can cut short an `__exit__` written in Python, and the read would seem to stall for ever.
    lock = threading.Lock()
    _reads[weakref.ref(lock, _reads.pop)] = _Read(path, patience, current_step.get(), time.monotonic())
    return lock


def _watch_forever() -> None:
    while True:
        time.sleep(LIMITS.watchdog_interval)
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
