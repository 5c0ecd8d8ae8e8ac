"""The runners of tasks: processes on this machine, and a Ray cluster."""

import concurrent.futures
import contextlib
import logging
import multiprocessing
import os
import pickle
import queue
import re
import signal
import socket
import threading
import urllib.parse
from collections.abc import Callable
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from types import ModuleType

from jax_pretrain_data._src.core.errors import import_extra, logger, quoted, run_error
from jax_pretrain_data._src.prepare.tasks import Runner, Task, run_task, use_one_core
from jax_pretrain_data._src.prepare.version import version

_SECONDS_TO_CONNECT = 5
_ATTEMPTS_TO_JOIN = 4
_WHERE = "Run the command on one of the cluster's nodes, or connect from outside with --ray=ray://HEAD:10001."


class Processes(Runner):
    """Each process has its own executor, since a death would break all the tasks of a shared executor."""

    least_worth_sharing = 32 << 20  # A process takes seconds to start.
    deaths = (BrokenProcessPool,)

    def __init__(self, workers: int) -> None:
        self.workers = workers
        self._waiters = concurrent.futures.ThreadPoolExecutor(workers, "jpd-prepare")
        self._idle = queue.SimpleQueue[_Worker]()
        self._all: list[_Worker] = []
        self._lock, self._is_closed = threading.Lock(), False

    def submit(self, task: Task) -> concurrent.futures.Future[int | Exception]:
        return self._waiters.submit(self._run, task)

    def _run(self, task: Task) -> int | Exception:
        worker = self._take_worker()
        result = worker.submit(run_task, task).result()
        self._idle.put(worker)
        return result

    def _take_worker(self) -> "_Worker":
        with self._lock:
            if self._is_closed:
                raise concurrent.futures.CancelledError
            if not self._idle.empty():
                return self._idle.get()
            self._all.append(_Worker())
            return self._all[-1]

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
        self._waiters.shutdown(wait=False, cancel_futures=True)
        for worker in self._all:
            worker.end()


class _Worker(concurrent.futures.ProcessPoolExecutor):
    def __init__(self) -> None:
        super().__init__(1, multiprocessing.get_context("spawn"), _start)

    def end(self) -> None:
        """Kills the process. What it was building is never published."""
        for process in list((self._processes or {}).values()):
            process.kill()
        self.shutdown(cancel_futures=True)


def _start() -> None:
    def end_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent to handle.
    threading.Thread(target=end_with_parent, daemon=True).start()
    use_one_core()


class RayCluster(Runner):
    least_worth_sharing = 0

    def __init__(self, address: str) -> None:
        self._ray = ray = import_extra("ray", "ray")
        if address == "auto":
            address = os.environ.get("RAY_ADDRESS") or address
        if address != "auto":
            _check_reachable(address)
        if address.startswith("ray://"):
            import_extra("grpc", "ray")
        _join(ray, address)
        self.workers = max(1, int(ray.cluster_resources().get("CPU", 1)))
        errors = ray.exceptions
        self.deaths = errors.WorkerCrashedError, errors.NodeDiedError, errors.OutOfMemoryError
        # With any retries of its own, Ray would repeat a task that runs out of memory for ever.
        self._remote = ray.remote(num_cpus=1, max_retries=0)(_remote_function(version()))

    def submit(self, task: Task) -> concurrent.futures.Future[int | Exception]:
        return self._remote.remote(pickle.dumps(task)).future()

    def close(self) -> None:
        self._ray.shutdown()  # It only leaves the cluster, which then cancels what is left of our tasks.


def _join(ray: ModuleType, address: str) -> None:
    """Connects to a cluster. A few in 100 of the servers that its head forks for clients die (Ray #63202)."""
    for attempts_left in reversed(range(_ATTEMPTS_TO_JOIN)):
        try:
            ray.init(address, logging_level=logging.ERROR)
            return
        except ConnectionAbortedError as error:
            if not attempts_left:
                raise run_error(
                    f"--ray: {quoted(address)} failed {_ATTEMPTS_TO_JOIN} times to start a server for this "
                    f"client ({error}). Start its head with GRPC_ENABLE_FORK_SUPPORT=0, or run the command "
                    "on one of its nodes with --ray=auto."
                ) from None
            logger.warning("Ray failed to start a server for this client. Connecting again.")
        except (ConnectionError, ray.exceptions.RayError) as error:
            raise run_error(f"--ray: cannot join {quoted(address)} ({error}). {_WHERE}") from None


def _check_reachable(address: str) -> None:
    """Ray would try for minutes, or with `local` start a cluster of its own."""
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
    if parts.scheme != "ray" and not _has_local_node():
        raise run_error(
            f"--ray: {quoted(address)} is for a machine that runs a Ray node, unlike this one. {_WHERE}"
        )


def _has_local_node() -> bool:
    """Whether a Ray node runs here. A driver talks to it through a local socket, and crashes without one."""
    for command in Path("/proc").glob("[0-9]*/cmdline"):
        with contextlib.suppress(OSError):  # The process may have ended.
            found = re.search(rb"\0--raylet_socket_name=([^\0]+)", command.read_bytes())
            if found and os.path.exists(found[1]):
                return True
    return False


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
            return ModuleNotFoundError(
                f"--ray: the worker on {socket.gethostname()} has another version of jax_pretrain_data "
                f"({theirs}) than this process ({ours}). Install the same one on every node."
            )
        from jax_pretrain_data._src.prepare.tasks import run_task, use_one_core

        use_one_core()
        return run_task(pickle.loads(task))

    return prepare
