"""Rates, times and memory, in any venv."""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

CORES = len(os.sched_getaffinity(0))


def batches_per_second(batches: Iterator[Any], seconds: float, builders: int = CORES) -> float:
    """The steady rate of an endless iterator.

    Threads or processes that build batches side by side deliver them in bursts. So the clock starts and
    stops only after a multiple of `builders` batches, and leaves out the two bursts of their start.
    """
    burst = max(1, builders)
    for _ in range(2 * burst):
        next(batches)

    def one_burst() -> int:
        for _ in range(burst):
            next(batches)
        return burst

    return repeated(one_burst, seconds, time.perf_counter)


def repeated(
    work: Callable[[], float], seconds: float, clock: Callable[[], float] = time.perf_counter
) -> float:
    """The amount that `work` returns for each second of `clock`, over as many calls as fill `seconds`."""
    started = clock()
    amount = work()
    while (elapsed := clock() - started) < seconds:
        amount += work()
    return amount / elapsed


def read_into_page_cache(folder: Path) -> None:
    """Reads all files but sparse ones. Some kernels drop pages that lie idle, however much memory is free."""
    files = {path.stat().st_ino: path for path in folder.rglob("*") if path.is_file()}
    buffer = bytearray(1 << 22)
    for path in files.values():
        if path.stat().st_blocks * 512 >= path.stat().st_size:
            with path.open("rb", buffering=0) as file:
                while file.readinto(buffer):
                    pass


def cpu_seconds() -> float:
    """The processor time of all threads, and of child processes that have ended."""
    times = os.times()
    return time.process_time() + times.children_user + times.children_system


def measure(action: Callable[[], object]) -> dict[str, float]:
    """Seconds, the process's peak resident megabytes, and how many of those the call added."""
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    before, started = _megabytes("VmHWM"), time.perf_counter()
    action()
    seconds, peak = time.perf_counter() - started, _megabytes("VmHWM")
    return {"seconds": seconds, "peak": peak, "added": peak - before}


def measure_python(arguments: list[str]) -> dict[str, float]:
    """A command's seconds, and the peak resident megabytes of all its processes together.

    The kernel's figure starts from this process's own peak, so call it from a small one.
    """
    started, command = (
        time.perf_counter(),
        os.posix_spawn(sys.executable, [sys.executable, *arguments], os.environ),
    )
    with most_of(lambda: _family_megabytes(command), every=0.2) as together:
        _, status, usage = os.wait4(command, 0)
    if status:
        raise RuntimeError(f"python {' '.join(arguments)} failed.")
    return {"seconds": time.perf_counter() - started, "peak": max(usage.ru_maxrss / 1000, together())}


def _family_megabytes(process: int) -> float:
    total = 0.0
    with contextlib.suppress(OSError, IndexError):  # It has ended.
        total += _megabytes("VmRSS", process)
        children = " ".join(path.read_text() for path in Path(f"/proc/{process}/task").glob("*/children"))
        total += sum(_family_megabytes(int(child)) for child in children.split())
    return total


def lowest(costs: list[dict[str, float]]) -> dict[str, float]:
    """The best of several results of `measure`."""
    return {name: min(cost[name] for cost in costs) for name in costs[0]}


def private_megabytes() -> float:
    """This process's memory without mapped files, which the kernel shares and can drop."""
    return _megabytes("RssAnon")


@contextlib.contextmanager
def most_of(look: Callable[[], float], every: float = 0.01) -> Iterator[Callable[[], float]]:
    """A peak that the kernel does not keep. A thread looks at intervals while the block runs."""
    seen, done = [], threading.Event()

    def watch() -> None:
        while not done.wait(every):
            seen.append(look())

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield lambda: max(seen)
    finally:
        done.set()
        seen.append(look())


def _megabytes(name: str, process: int | str = "self") -> float:
    return int(Path(f"/proc/{process}/status").read_text().partition(f"{name}:")[2].split()[0]) / 1000
