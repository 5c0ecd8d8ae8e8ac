"""The one rule for failures that may pass, on disks and in object stores."""

import errno
import random
import time
from collections.abc import Callable
from typing import TypeVar

from jax_pretrain_data._src.core.errors import logger
from jax_pretrain_data._src.storage.settings import Storage
from jax_pretrain_data._src.storage.watchdog import watched

Result = TypeVar("Result")

_TRANSIENT = {
    errno.EIO,
    errno.EAGAIN,
    errno.EBUSY,
    errno.ESTALE,
    errno.ETIMEDOUT,
    errno.ENOTCONN,
    errno.ECONNABORTED,
    errno.ECONNRESET,
    errno.EHOSTDOWN,
    errno.EHOSTUNREACH,
}
_FIRST_PAUSE, _LONGEST_PAUSE, _LONGEST_THROTTLED_PAUSE = 0.1, 15.0, 30.0
_THROTTLED_TRIES, _THROTTLED_SECONDS = 5, 60  # for each of `retries`. A store takes minutes to scale up.
_jitter = random.SystemRandom()  # Hosts seed the global generator alike, and would retry in unison.


class Throttled(OSError):
    """The store is sound, but has too many requests."""


def retrying(action: Callable[[], Result], path: str, options: Storage, grace: float = 0) -> Result:
    """`action()`, repeated while it fails in a way that may pass. Any `OSError` names `path`.

    Args:
        grace: How many seconds longer than a read it may take before it counts as stalled.
    """
    with watched(path, options.timeout / 2 + grace):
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
    return min(_FIRST_PAUSE * 2 ** min(earlier, 30), longest)
