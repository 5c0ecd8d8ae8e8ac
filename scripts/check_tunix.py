"""Checks `jax_pretrain_data.tunix` against Tunix itself: python scripts/check_tunix.py

Tunix's trainer must give our trainer's losses on packed rows, and 4 steps and a resume must equal 8 straight.
Tunix has a venv of its own, with a wheel of this checkout, and runs where there is only loopback.
"""

import os
import subprocess
import sys
import tempfile

from benchmarks import venvs
from releases import ROOT


def main() -> int:
    venvs.install_our_wheel("tunix")
    environment = os.environ | {"PYTHONPATH": "", "JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    with tempfile.TemporaryDirectory() as folder:
        command = [*venvs.command("tunix"), ROOT / "scripts/run_tunix_locally.py"]
        return subprocess.run(command, cwd=folder, env=environment).returncode


if __name__ == "__main__":
    sys.exit(main())
