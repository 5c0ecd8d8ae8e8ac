"""Runs tasks in processes on this machine."""

import concurrent.futures
import multiprocessing
import os
import queue
import signal
import threading
from concurrent.futures.process import BrokenProcessPool

from jax_pretrain_data._src.prepare.tasks import Runner, Task, run_task, use_one_core


class Processes(Runner):
    """Each has an executor to itself, since the death of one would break all the tasks of a shared one."""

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
        """What it was building is never published, so nothing is lost but that."""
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
