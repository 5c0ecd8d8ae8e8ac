"""A real FUSE mount of a folder, read-only, that delays each read and lets none come from the page cache."""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_THREADS = 256  # more than a loader has reads in flight
_SECONDS_TO_MOUNT = 30
_CRASHED, _REFUSED = 1, 2  # the server's exit status after an exception, and if libfuse could not mount
_STATUS = ("st_mode", "st_size", "st_nlink", "st_uid", "st_gid")


class CannotMount(RuntimeError):
    """This machine has no FUSE, or does not let this user mount."""


@contextlib.contextmanager
def slow_mount(folder: Path, delay: float) -> Iterator[Path]:
    """Where `folder` can be seen, until the block ends."""
    if not shutil.which("fusermount3"):
        raise CannotMount("fusermount3 is missing. Install fuse3.")
    point = Path(tempfile.mkdtemp(prefix="slow_mount"))
    command = [sys.executable, __file__, str(folder.resolve()), str(point), str(delay)]
    with tempfile.TemporaryFile("w+") as log, subprocess.Popen(command, stderr=log) as server:
        try:
            deadline = time.monotonic() + _SECONDS_TO_MOUNT
            while not point.is_mount():
                if server.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    error = RuntimeError if server.returncode == _CRASHED else CannotMount
                    raise error(f"FUSE did not mount: {log.read().strip()[-500:]}")
                time.sleep(0.02)
            yield point
        finally:
            subprocess.run(["fusermount3", "-uzq", point], capture_output=True)
            server.kill()
            point.rmdir()


def _serve(folder: str, point: str, delay: float) -> None:
    import mfusepy

    class Delayed(mfusepy.Operations):
        use_ns = True

        def getattr(self, path: str, fh: int | None = None) -> dict[str, Any]:
            status = os.stat(folder + path)
            times = {"st_mtime": status.st_mtime_ns, "st_ctime": status.st_ctime_ns}
            return {name: getattr(status, name) for name in _STATUS} | times

        def readdir(self, path: str, fh: int) -> list[str]:
            return [".", "..", *os.listdir(folder + path)]

        def open(self, path: str, flags: int) -> int:
            return os.open(folder + path, os.O_RDONLY)

        def read(self, path: str, size: int, offset: int, fh: int) -> bytes:
            time.sleep(delay)
            return os.pread(fh, size, offset)

        def release(self, path: str, fh: int) -> int:
            os.close(fh)
            return 0

        def init_with_config(self, conn_info: Any, config_3: Any) -> None:
            config_3.direct_io = 1

    threads = {"max_threads": _THREADS, "max_idle_threads": _THREADS}
    try:
        mfusepy.FUSE(Delayed(), point, foreground=True, ro=True, attr_timeout=60, entry_timeout=60, **threads)
    except RuntimeError:  # libfuse has printed why.
        sys.exit(_REFUSED)


if __name__ == "__main__":
    os.environ["FUSE_LIBRARY_NAME"] = "fuse3"
    _serve(sys.argv[1], sys.argv[2], float(sys.argv[3]))
