"""Runs the benchmarks' functions in another process: in a peer's venv, or on any version of the package."""

import contextlib
import importlib
import importlib.metadata
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, Self

from benchmarks import venvs
from releases import ROOT


class WorkerError(RuntimeError):
    """A function failed in its process. The message ends with what the process printed."""


class Worker:
    """A process that runs one function after another, with an empty cache and temporary folder of its own.

    Args:
        venv: The peer in whose venv it runs. By default it runs in ours.
        package: The folder that it imports jax_pretrain_data from.
        variables: Additions to its environment.
    """

    def __init__(self, venv: str | None = None, package: Path = ROOT, **variables: str) -> None:
        python = venvs.command(venv) if venv else [sys.executable]
        self._scratch = tempfile.TemporaryDirectory()
        self._log = Path(self._scratch.name, "log")
        environment = os.environ | {
            "PYTHONPATH": "" if venv else str(package),
            "TMPDIR": self._scratch.name,
            "JPD_CACHE_DIR": str(Path(self._scratch.name, "cache")),
            "JAX_PLATFORMS": "cpu",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            **variables,
        }
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                [*python, "-m", "benchmarks.harness"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                cwd=ROOT / "scripts",
                env=environment,
            )

    def call(self, function: str, **arguments: Any) -> Any:
        """Runs `benchmarks.<module>.<name>(**arguments)`. Both ways go through JSON."""
        with contextlib.suppress(BrokenPipeError):  # If it has died, its log says why.
            print(json.dumps([function, arguments], default=str), file=self._process.stdin, flush=True)
        answer = self._process.stdout.readline()
        if not answer:
            raise WorkerError(f"{function} failed:\n{self._log.read_text(errors='replace').strip()}")
        return json.loads(answer)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.communicate()  # It ends with its input.
        self._scratch.cleanup()


def call(function: str, *, venv: str | None = None, **arguments: Any) -> Any:
    """Runs one function in a fresh process."""
    with Worker(venv) as worker:
        return worker.call(function, **arguments)


def version_of(name: str) -> str | None:
    """The version of a package in the venv that runs this, if it has one."""
    return next((found.version for found in importlib.metadata.distributions(name=name)), None)


def _serve() -> None:
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # What the functions print goes to the log.
    for line in sys.stdin:
        function, arguments = json.loads(line)
        module, _, name = function.rpartition(".")
        run = getattr(importlib.import_module(f"benchmarks.{module}"), name)
        ours = sys.modules.get("jax_pretrain_data")
        for public in getattr(ours, "__all__", ()):  # Their first use imports them, which is not measured.
            getattr(ours, public)
        result = run(**arguments)
        print(json.dumps(result), file=answers, flush=True)


if __name__ == "__main__":
    _serve()
