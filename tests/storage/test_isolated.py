"""Runs `isolated/` in namespaces of its own, for mounts, processes, and a network with only loopback."""

import shutil
import subprocess
import sys

import pytest

from tests.support import ROOT

UNSHARE = ["unshare", "--map-root-user", "--net", "--mount", "--pid", "--kill-child", "--mount-proc"]


@pytest.mark.parametrize("names", ["default_credentials small_disk", "ray_cluster", "ray_memory"])
def test_in_namespaces(tmp_path, names):
    if not shutil.which("unshare") or subprocess.run([*UNSHARE, "true"], capture_output=True).returncode:
        pytest.skip("this machine does not let a test make namespaces")
    files = [f"tests/storage/isolated/{name}.py" for name in names.split()]
    command = [*UNSHARE, sys.executable, "-m", "pytest", "-q", f"--basetemp={tmp_path}", *files]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=380)
    assert done.returncode == 0, done.stdout + done.stderr
