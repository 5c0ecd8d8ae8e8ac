"""Progress bars for long work. Without a terminal they become log lines."""

import contextlib
import datetime
import sys
import threading
import time
from collections.abc import Callable, Iterator

from jax_pretrain_data._src.core.errors import logger, printable

_SECONDS_BETWEEN_LINES = 60
_terminal = threading.Lock()


@contextlib.contextmanager
def progress(description: str, total: int) -> Iterator[Callable[..., None]]:
    """Yields a function to call with the work done so far, and optionally a new `total` and `description`."""
    # One bar at a time: nested and concurrent work is part of the bar that already shows.
    if not (sys.stderr and sys.stderr.isatty() and _terminal.acquire(blocking=False)):
        logger.info("%s", description)
        yield _log_now_and_then(total)
        return
    try:
        from rich import console
        from rich import progress as bars

        label = bars.TextColumn("{task.description}", markup=False)
        columns = (label, bars.BarColumn(), bars.TaskProgressColumn(), bars.TimeRemainingColumn())
        stderr = console.Console(stderr=True)
        with bars.Progress(*columns, console=stderr, transient=True, redirect_stdout=False) as bar:
            task = bar.add_task(printable(description), total=total)
            yield lambda done, **changes: bar.update(task, completed=done, **changes)
    finally:
        _terminal.release()


def _log_now_and_then(first_total: int) -> Callable[..., None]:
    started = last = time.monotonic()

    def report(done: int, total: int = first_total, description: str = "") -> None:
        nonlocal last
        if description and done and time.monotonic() - last > _SECONDS_BETWEEN_LINES:
            last = time.monotonic()
            left = datetime.timedelta(seconds=round((last - started) * (total - done) / done))
            logger.info("%s: %.0f%% done, %s left.", description, 100 * done / total, left)

    return report
