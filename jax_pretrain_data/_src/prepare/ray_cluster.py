"""Runs tasks on a Ray cluster, with Ray's own scheduling and retries."""

import concurrent.futures
import logging
import pickle
import socket
import urllib.parse
from collections.abc import Callable

from jax_pretrain_data._src.errors import import_extra, quoted, run_error
from jax_pretrain_data._src.prepare.shared import ATTEMPTS, Runner, gave_up
from jax_pretrain_data._src.prepare.tasks import Task
from jax_pretrain_data._src.prepare.version import version

_SECONDS_TO_CONNECT = 5


class RayCluster(Runner):
    least_worth_sharing = 0

    def __init__(self, address: str) -> None:
        self._ray = ray = import_extra("ray", "ray")
        _check_reachable(address)
        try:
            ray.init(address, logging_level=logging.ERROR)
        except (ConnectionError, ray.exceptions.RayError) as error:
            raise run_error(f"--ray: cannot join a cluster at {quoted(address)} ({error}).") from None
        self.workers = max(1, int(ray.cluster_resources().get("CPU", 1)))
        self._remote = ray.remote(num_cpus=1, max_retries=ATTEMPTS - 1)(_remote_function(version()))

    def submit(self, task: Task) -> concurrent.futures.Future[int | Exception]:
        return self._remote.remote(pickle.dumps(task)).future()

    def result(self, future: concurrent.futures.Future[int | Exception], task: Task) -> int | Exception:
        errors = self._ray.exceptions
        try:
            result = future.result()
        except (errors.WorkerCrashedError, errors.NodeDiedError, errors.OutOfMemoryError):
            return gave_up(task)
        return run_error(result) if isinstance(result, str) else result

    def close(self) -> None:
        self._ray.shutdown()  # It only leaves the cluster, which then cancels what is left of our tasks.


def _check_reachable(address: str) -> None:
    """Ray would try for minutes, or with `local` start a cluster of its own."""
    if address == "auto":
        return
    try:
        parts = urllib.parse.urlsplit(address if "://" in address else f"//{address}")
        if not parts.hostname or not parts.port:
            raise ValueError("it is not HOST:PORT, ray://HOST:PORT or auto")
        socket.create_connection((parts.hostname, parts.port), _SECONDS_TO_CONNECT).close()
    except (OSError, ValueError) as error:
        raise run_error(
            f"--ray: cannot reach a cluster at {quoted(address)} ({error}). Start one with `ray start`, and "
            "give the address that it prints."
        ) from None


def _remote_function(ours: str) -> Callable[[bytes], object]:
    """A closure travels whole, so it runs even where this library is missing or another."""

    def prepare(task: bytes) -> object:
        import pickle
        import socket

        try:
            from jax_pretrain_data._src.prepare.version import version

            theirs = version()
        except ImportError:
            theirs = "none, or an old one"
        if theirs != ours:
            return (
                f"--ray: the worker on {socket.gethostname()} has another version of jax_pretrain_data "
                f"({theirs}) than this process ({ours}). Install the same one on every node."
            )
        from jax_pretrain_data._src.prepare.tasks import run_task, use_one_core

        use_one_core()
        return run_task(pickle.loads(task))

    return prepare
