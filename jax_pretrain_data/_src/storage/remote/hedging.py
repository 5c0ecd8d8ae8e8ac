"""Hedged requests: a read that is unusually slow for its store is sent again, and the first answer wins.

A pod makes thousands of requests a step, so one of them always meets a slow server. Requests run on one event
loop, where a copy needs no thread and the loser can be cancelled.
"""

import asyncio
import bisect
import collections
import functools
import queue
import threading
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

from jax_pretrain_data._src.core.limits import LIMITS
from jax_pretrain_data._src.storage.file import Traffic

Result = TypeVar("Result")

_USUAL_SHARE = 0.98  # of requests, which are answered before a copy is due
_COPIES_PER_REQUEST, _MOST_CREDIT = 0.04, 16  # Each request earns credit, and each copy spends 1.
_MOST_COPIES = 2  # of one request
_SIZE_CLASSES = (128 << 10, 1 << 20)  # bytes. A request is compared with others of its class.
_SAMPLES, _SAMPLES_PER_UPDATE = 1024, 64
_FIRST_PATIENCE = 1.0  # seconds, until there are samples

_starting = threading.Lock()


class Hedger:
    """Runs one store's reads. Threads share it without a lock, since a lost update does no harm."""

    def __init__(self, traffic: Traffic, is_throttled: Callable[[], bool]) -> None:
        self._traffic, self._is_throttled = traffic, is_throttled
        self._latencies = [_Latencies() for _ in range(len(_SIZE_CLASSES) + 1)]
        self._credit = float(_MOST_CREDIT)

    def run(self, request: Callable[[], Coroutine[Any, Any, Result]], size: int) -> Result:
        """The first result of `request()` or of a copy. Only the original's failure is raised."""
        latencies, started = self._latencies[bisect.bisect_left(_SIZE_CLASSES, size)], time.monotonic()
        patience = max(latencies.patience, LIMITS.least_seconds_to_resend)
        self._credit = min(self._credit + _COPIES_PER_REQUEST, _MOST_CREDIT)
        finished: queue.SimpleQueue[Future[Result]] = queue.SimpleQueue()
        sent = [_send(request, finished)]
        try:
            while True:
                try:
                    answer = finished.get(timeout=patience)
                except queue.Empty:
                    patience *= 2
                    if len(sent) <= _MOST_COPIES and self._credit >= 1 and not self._is_throttled():
                        self._credit -= 1
                        self._traffic.requests_resent += 1
                        sent.append(_send(request, finished))
                    continue
                if answer is sent[0] or not answer.exception():
                    result = answer.result()
                    latencies.add(time.monotonic() - started)
                    return result
                self._credit = 0  # A store that refuses a copy is in no state to take more.
        finally:
            for future in sent:
                future.cancel()


class _Latencies:
    """The latest times that requests took, and from them how long to wait before sending a copy."""

    def __init__(self) -> None:
        self.patience = _FIRST_PATIENCE
        self._latest, self._count = collections.deque[float](maxlen=_SAMPLES), 0

    def add(self, seconds: float) -> None:
        self._latest.append(seconds)
        self._count += 1
        if self._count % _SAMPLES_PER_UPDATE == 0:
            ordered = sorted(self._latest)
            # Where all requests take about as long, a copy would not overtake even the slowest.
            self.patience = max(ordered[int(_USUAL_SHARE * len(ordered))], 2 * ordered[len(ordered) // 2])


def _send(
    request: Callable[[], Coroutine[Any, Any, Result]], finished: queue.SimpleQueue[Future[Result]]
) -> Future[Result]:
    with _starting:
        loop = _event_loop()
    future = asyncio.run_coroutine_threadsafe(request(), loop)
    future.add_done_callback(finished.put)
    return future


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="jpd-requests", daemon=True).start()
    return loop
