"""How many cores this process may keep busy."""

import contextlib
import functools
import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_MEMBERSHIP, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_QUOTA_FILES = (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"])  # of cgroups v2 and v1

_is_worker = False


def usable_cores() -> int:
    """The cores that this process may run on, or its CPU quota if that is less, as in a Kubernetes pod."""
    if _is_worker:
        return 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([allowed, *_quotas()])


def share_cores_with_other_workers() -> None:
    """Makes `usable_cores` 1, in a process that is one of as many as there are cores."""
    global _is_worker
    _is_worker = True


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
