"""How many cores this process may keep busy, and how the work of one batch is shared among them."""

import concurrent.futures
import contextlib
import functools
import math
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import TypeVar

Item = TypeVar("Item")

_SMALLEST_SHARE = 16  # items. Handing a share to a thread holds the GIL for as long as several images do.

_MEMBERSHIP, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_QUOTA_FILES = (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"])  # of cgroups v2 and v1
_RANK_VARIABLES = ("RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "TPU_WORKER_ID")

_is_worker = False


def usable_cores() -> int:
    """The cores that this process may run on, or its CPU quota if that is less, as in a Kubernetes pod."""
    if _is_worker:
        return 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([allowed, *_quotas()])


def launcher_rank() -> int:
    """This process's number in its job, as torchrun, Slurm, MPI or a TPU pod gives it, or else 0."""
    ranks = (os.environ.get(variable, "") for variable in _RANK_VARIABLES)
    return next((int(rank) for rank in ranks if rank.isdecimal()), 0)


def share_cores_with_other_workers() -> None:
    """Makes `usable_cores` 1, in a process that is one of as many as there are cores."""
    global _is_worker
    _is_worker = True


def in_shares(work: Callable[[Sequence[Item]], None], items: Sequence[Item], threads: int | None) -> None:
    """Calls `work` with even shares of `items`, in a pool of `threads`, or of one for each usable core.

    All callers use the same pool, which serves them in turn. So a few batches keep many cores busy, and the
    oldest is finished first. `work` must let go of the GIL, and may not call this function.
    """
    threads = usable_cores() if threads is None else threads
    count = min(threads, len(items) // _SMALLEST_SHARE)
    if count < 2:
        work(items)
        return
    for share in [_pool(threads).submit(work, items[first::count]) for first in range(count)]:
        share.result()


@functools.cache
def _pool(threads: int) -> concurrent.futures.ThreadPoolExecutor:
    return concurrent.futures.ThreadPoolExecutor(threads, "jpd-cores")


# A child has none of the pool's threads, though the pool would count them.
os.register_at_fork(after_in_child=_pool.cache_clear)


@functools.cache
def _quotas() -> list[int]:
    """The CPU quotas of this process's cgroups, in cores."""
    quotas = []
    for folder in _cgroup_folders():
        for names in _QUOTA_FILES:
            with contextlib.suppress(OSError, ValueError):  # No quota is "max" in v2, and -1 in v1.
                quota, period = map(int, " ".join((folder / name).read_text() for name in names).split())
                if quota > 0:
                    quotas.append(math.ceil(quota / period))
    return quotas


def _cgroup_folders() -> Iterator[Path]:
    """This process's cgroup and those above it. A container sees its own at the root, whatever its name."""
    with contextlib.suppress(OSError, ValueError):
        for line in _MEMBERSHIP.read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):  # v2 names none.
                root, own = _CGROUPS / ("cpu" if controllers else ""), PurePosixPath(name.lstrip("/"))
                yield from (root / group for group in (own, *own.parents))
