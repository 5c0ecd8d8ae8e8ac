"""Which mounted file systems wait for a network."""

import contextlib
import functools
import os
from pathlib import Path

_NETWORK_TYPES = (
    *("fuse", "nfs", "cifs", "smb", "9p", "virtiofs", "afs", "dvs"),
    *("lustre", "gpfs", "ceph", "beegfs", "wekafs", "panfs", "glusterfs"),
)


@functools.cache
def is_on_network(device: int) -> bool:
    """`device` is a file's `st_dev`."""
    name = f"{os.major(device)}:{os.minor(device)}"
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/mountinfo").read_text(errors="replace").splitlines():
            if line.split()[2] == name:
                return line.partition(" - ")[2].startswith(_NETWORK_TYPES)
    return False
