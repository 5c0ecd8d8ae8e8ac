"""Runs what the test suite's own venv cannot: python scripts/check_attention.py

That is the guide's Tokamax example, and the tests of `jax_pretrain_data.attention` on the newest JAX. Each
has a venv of its own, on Python 3.12. The suite itself runs on the oldest JAX that the package allows.
"""

import os
import re
import subprocess

from benchmarks import venvs
from releases import ROOT


def run(venv: str, *arguments: str) -> None:
    variables = {"JAX_PLATFORMS": "cpu", "PYTHONPATH": str(ROOT)}
    subprocess.run([*venvs.command(venv), *arguments], check=True, cwd=ROOT, env=os.environ | variables)


if __name__ == "__main__":
    guide = (ROOT / "docs/guides/attention.md").read_text()
    shared, example = (re.findall(rf"(?s)```{kind}\n(.*?)```", guide)[0] for kind in ("python", "py"))
    run("maxtext", "-c", shared + example)  # MaxText brings Tokamax.
    print("Tokamax equals dense attention.", flush=True)
    run(
        "newest",
        "-m",
        "pytest",
        "-q",
        *(f"tests/integrations/test_{name}.py" for name in ("attention", "splash")),
    )
