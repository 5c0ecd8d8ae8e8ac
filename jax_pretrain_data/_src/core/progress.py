"""Progress of long work, on stderr: a bar on a terminal or in a notebook, and otherwise occasional lines.

Work only records how far it is. One thread shows it, once the process has been at work for a few seconds. So
short work is silent, many short jobs count as one long one, and a job that never reports is still named.
`JPD_PROGRESS=0` turns it off.
"""

import contextlib
import dataclasses
import datetime
import logging
import os
import shutil
import sys
import threading
import time
from collections.abc import Callable, Iterator

from numba.core import event

from jax_pretrain_data._src.core.cores import launcher_rank
from jax_pretrain_data._src.core.errors import logger, printable

_QUIET_SECONDS = 2.0
_QUIET_SECONDS_OF_OTHER_RANKS = 60.0  # Hosts start alike, and their logs are often merged.
_FIRST_GAP, _LONGEST_GAP = 10.0, 300.0  # seconds between lines, which double
_TICK, _IDLE_TICKS = 0.1, 10  # seconds between looks, and the looks without work after which the thread ends
_BAR_WIDTH = 20


@contextlib.contextmanager
def progress(description: str, total: int = 0) -> Iterator[Callable[..., None]]:
    """Yields a function to call with the work done so far, and optionally a new `total` and `description`.

    The outermost job that is part done is shown, or else the innermost. A job within another of the same
    description counts towards that one.
    """
    job, display = _Job(description, total, time.monotonic()), _display
    display.add(job)
    try:
        yield job.report
    finally:
        display.remove(job)


@dataclasses.dataclass(eq=False)
class _Job:
    description: str
    total: int
    started: float
    done: int = 0

    def report(self, done: int, total: int | None = None, description: str | None = None) -> None:
        self.done, self.total, self.description = done, total or self.total, description or self.description


class _Display:
    def __init__(self) -> None:
        self._jobs: list[_Job] = []
        self._lock = threading.RLock()
        self._is_watching = False
        self._drawn = 0  # the characters of the bar that is on the screen
        self._next_line, self._gap = 0.0, _FIRST_GAP  # These outlast the thread, since a run may last weeks.

    def add(self, job: _Job) -> None:
        with self._lock:
            self._jobs.append(job)
            if not self._is_watching and os.environ.get("JPD_PROGRESS") != "0":
                with contextlib.suppress(RuntimeError):  # No thread starts while Python exits.
                    threading.Thread(target=self._watch, name="jpd-progress", daemon=True).start()
                    self._is_watching = True

    def remove(self, job: _Job) -> None:
        with self._lock:
            self._jobs.remove(job)
            if not self._jobs:
                self.erase()

    def erase(self) -> None:
        with self._lock:
            if self._drawn:
                _write(f"\r{' ' * self._drawn}\r")
                self._drawn = 0

    def _watch(self) -> None:
        quiet = _QUIET_SECONDS_OF_OTHER_RANKS if launcher_rank() else _QUIET_SECONDS
        worked, idle_ticks = 0.0, 0
        while True:
            before = time.monotonic()
            time.sleep(_TICK)
            with self._lock:
                idle_ticks = 0 if self._jobs else idle_ticks + 1
                if idle_ticks == _IDLE_TICKS:
                    self._is_watching = False
                    return
                if self._jobs and (worked := worked + time.monotonic() - before) >= quiet:
                    self._show(worked)

    def _show(self, worked: float) -> None:
        now = time.monotonic()
        bar, status = "", f"{_clock(worked)} so far"
        for job in self._jobs:
            done = sum(min(own.done, own.total) for own in self._jobs if own.description == job.description)
            if 0 < done < job.total:
                share = done / job.total
                bar = f"[{'#' * int(share * _BAR_WIDTH):-<{_BAR_WIDTH}}] "
                status = f"{int(100 * share)}%, {_clock((now - job.started) * (1 - share) / share)} left"
                break
        description = printable(job.description)
        if _is_interactive():
            room = shutil.get_terminal_size().columns - len(f": {bar}{status}") - 1
            line = f"{description[: max(0, room)]}: {bar}{status}"
            _write(f"\r{line:<{self._drawn}}")
            self._drawn = max(self._drawn, len(line))
        elif now >= self._next_line:
            _write(f"jax_pretrain_data: {description}: {status}\n")
            self._next_line, self._gap = now + self._gap, min(2 * self._gap, _LONGEST_GAP)


class _Compiling(event.Listener):
    """Makes a job of each of our kernels that Numba compiles. It does one at a time, under its own lock."""

    def __init__(self) -> None:
        self._open: list[contextlib.ExitStack] = []  # A kernel's callees are compiled in the middle of it.

    def on_start(self, started: event.Event) -> None:
        self._open.append(contextlib.ExitStack())
        if (started.data["dispatcher"].py_func.__module__ or "").startswith("jax_pretrain_data."):
            self._open[-1].enter_context(progress("Compiling kernels, which later runs reuse"))

    def on_end(self, ended: event.Event) -> None:
        if self._open:
            self._open.pop().close()


def _clock(seconds: float) -> str:
    """A duration.

    >>> _clock(75.2), _clock(3600)
    ('01:15', '1:00:00')
    """
    return str(datetime.timedelta(seconds=round(seconds))).removeprefix("0:")


def _is_interactive() -> bool:
    with contextlib.suppress(AttributeError, ValueError):
        return type(sys.stderr).__module__.startswith("ipykernel") or sys.stderr.isatty()
    return False


def _write(text: str) -> None:
    with contextlib.suppress(AttributeError, OSError, ValueError):  # stderr may be None, broken or closed.
        sys.stderr.write(text)
        sys.stderr.flush()


def _erase_before_logging(record: logging.LogRecord) -> bool:
    _display.erase()
    return True


def _reset() -> None:
    global _display
    _display = _Display()


_display = _Display()
event.register("numba:compile", _Compiling())
logger.addFilter(_erase_before_logging)
os.register_at_fork(after_in_child=_reset)  # A child has no display thread, and the lock may be held.
