"""Sends requests to one bucket: throttled, retried, watched, and with errors that cannot hold a secret.

A store's error may quote the request, signature and all. So obstore's exceptions never leave this module,
not even as the context of another.
"""

import errno
import math
import os
import threading
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from jax_pretrain_data._src.core.errors import ConfigError, import_extra, printable, run_error
from jax_pretrain_data._src.core.limits import LIMITS
from jax_pretrain_data._src.storage.file import Traffic
from jax_pretrain_data._src.storage.overlap import call_helpers
from jax_pretrain_data._src.storage.remote import credentials, failures
from jax_pretrain_data._src.storage.remote.hedging import Hedger
from jax_pretrain_data._src.storage.retry import Throttled, retrying
from jax_pretrain_data._src.storage.settings import Storage

Result = TypeVar("Result")

_RETRIES_OF_A_PART = 3
_SLOWEST_CONNECTION = 16 << 10  # bytes a second

_first_process: int | None = None  # the one in which obstore started its threads


class Client:
    """The connection to one bucket.

    obstore fixes timeouts and retries when a store is made, so there is a store for each `Patience`.
    """

    def __init__(self, scheme: str, bucket: str, options: Storage, traffic: Traffic) -> None:
        self._scheme, self._bucket, self._options, self._traffic = scheme, bucket, options, traffic
        self._token_file = credentials.sas_token_file(options) if scheme == "az" else None
        self._token = self._token_file and credentials.read_sas_token(self._token_file)
        self._stores: dict[credentials.Patience, Any] = {}
        self._lock, self._throttle = threading.Lock(), _Throttle(options.timeout)
        self._hedger = Hedger(traffic, self._throttle.is_on)

    def __reduce__(self) -> tuple[Any, ...]:
        return Client, (self._scheme, self._bucket, self._options, self._traffic)

    def read(self, request: Callable[[Any], Coroutine[Any, Any, Result]], path: str, size: int = 0) -> Result:
        """`send` for an asynchronous request of `size` bytes, which is sent again if it is slow."""
        return self.send(lambda store: self._hedger.run(lambda: request(store), size), path)

    def send(
        self,
        request: Callable[[Any], Result],
        path: str,
        *,
        in_parts: bool = False,
        body: int = 0,
        grace: float = 0,
    ) -> Result:
        """Runs `request(store)`. A failure is an `OSError`; a range beyond the object's end has `ERANGE`.

        Args:
            in_parts: Whether obstore makes many requests of it. It then retries each of them too, or a
                long upload or listing would never get through a flaky network.
            body: The most bytes that one of its requests uploads.
            grace: As for `retrying`.
        """
        _refuse_after_fork(path)
        call_helpers()

        def once() -> Result:
            retries = self._options.retries if in_parts else 0
            # While many are refused, a long listing gets through only if each of its pages persists.
            retries = retries if self._throttle.is_on() else min(retries, _RETRIES_OF_A_PART)
            return self._once(request, credentials.Patience(retries, self._seconds_to_send(body)))

        def attempt() -> Result:
            token = self._token
            try:
                return self._throttle.run(once)
            except PermissionError:
                if not self._has_newer_token(token):
                    raise
            return self._throttle.run(once)

        return retrying(attempt, path, self._options, grace)

    def _seconds_to_send(self, body: int) -> float:
        """obstore counts the time that it spends sending as silence, so an upload gets that much more."""
        seconds = body / _SLOWEST_CONNECTION
        # Each value needs a store, with its own connections and tokens, so there are few.
        return 0 if seconds < self._options.timeout / 2 else 8 ** math.ceil(math.log2(seconds) / 3)

    def _once(self, request: Callable[[Any], Result], patience: credentials.Patience) -> Result:
        store = self._stores.get(patience) or self._new_store(patience)
        try:
            return request(store)
        except (_library_error(), FileNotFoundError) as error:
            failure = failures.translated(error, self._scheme)
        raise failure

    def _new_store(self, patience: credentials.Patience) -> Any:
        with self._lock:
            try:
                if patience not in self._stores:
                    self._stores[patience] = credentials.make_store(
                        self._scheme, self._bucket, self._options, self._token, patience
                    )
                return self._stores[patience]
            except _library_error() as error:
                reason = failures.summary(str(error))
        raise run_error(
            f"storage: cannot set up access to {self._scheme}://{self._bucket} ({reason}). "
            "Check this key and the credentials in the environment."
        )

    def _has_newer_token(self, refused: str | None) -> bool:
        with self._lock:
            if self._token_file and self._token == refused:
                try:
                    token = credentials.read_sas_token(self._token_file)
                except ConfigError as error:  # It may be in the middle of its rotation.
                    raise OSError(errno.EAGAIN, f"Access was refused, and {error}") from None
                if token != refused:
                    self._stores, self._token = {}, token
            return self._token != refused


def _library_error() -> type[Exception]:
    return import_extra("obstore.exceptions", "remote").BaseError


def _refuse_after_fork(path: str) -> None:
    """A child inherits obstore's runtime without its threads, and any request would hang for ever."""
    global _first_process
    _first_process = _first_process or os.getpid()
    if _first_process != os.getpid():
        raise RuntimeError(
            f"{printable(path)}: object stores cannot be read in a process that was forked after its parent "
            "used one. Start workers with 'spawn' (in torch, multiprocessing_context='spawn'), or use none."
        )


class _Throttle:
    """Allows fewer requests at once when a store asks for less, as when all hosts of a pod restart together.

    As in TCP, a round of requests halves the limit if one of them is refused, and else adds one.
    """

    def __init__(self, longest_wait: float) -> None:
        self._limit, self._in_flight, self._round = float(LIMITS.requests_in_flight), 0, 0
        self._longest_wait, self._has_room = longest_wait, threading.Condition()

    def is_on(self) -> bool:
        return self._limit < LIMITS.requests_in_flight

    def run(self, request: Callable[[], Result]) -> Result:
        is_counted = self.is_on()  # Otherwise a request takes no lock.
        if is_counted:
            with self._has_room:
                # A request that hangs must not hold up the others for ever.
                self._has_room.wait_for(lambda: self._in_flight + 1 <= self._limit, self._longest_wait)
                self._in_flight += 1
        sent_in, growth = self._round, 1
        try:
            return request()
        except Throttled:
            growth = 0
            with self._has_room:
                if sent_in == self._round:
                    self._limit, self._round = (
                        max(1, min(self._limit, LIMITS.requests_in_flight) / 2),
                        sent_in + 1,
                    )
            raise
        finally:
            if is_counted:
                with self._has_room:
                    self._limit += growth / self._limit
                    self._in_flight -= 1
                    self._has_room.notify(2 if self.is_on() else LIMITS.requests_in_flight)
