"""Installs the last commit as users do, and runs a GPT recipe: python scripts/check_install.py

For each Python it makes three clean venvs outside the checkout, with no extras: one from a wheel, one from a
git URL, and one in which the last release has run and is then upgraded. Each must run the config that
`init` writes, and give the working tree's batches, traces and state. The upgraded one must also resume the
release's state, and run on its cache after `prepare`.
"""

import functools
import importlib.metadata
import json
import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path
from typing import Any

os.environ["JAX_PLATFORMS"] = "cpu"

from absl import app, flags, logging

from comparison import verdict
from jax_pretrain_data import read_config
from releases import LAST_RELEASE, ROOT
from samples import text

_PYTHONS = flags.DEFINE_list("pythons", "python3.11,python3.12", "The interpreters to install for.")

NAME = "jax-pretrain-data"
RECIPE = ROOT / "configs/gpt.yaml"
CASE = {"keys": read_config(RECIPE), "mesh": [2, 2], "export": False}
HEAVY = {"torch", "tensorflow", "ray", "pillow", "simplejpeg", "imagecodecs"}

Observed = dict[str, Any]


def run(*command: str | Path, folder: Path, path: str = "") -> str:
    """What a command prints. Only `path` can lead it to the checkout."""
    variables = {"PYTHONPATH": path, "JAX_NUM_CPU_DEVICES": "4", "JPD_CACHE_DIR": str(folder / "cache")}
    done = subprocess.run(command, cwd=folder, env=os.environ | variables, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def new_folder(folder: Path) -> Path:
    """One with the recipe's data, and no cache."""
    data = folder / CASE["keys"]["sources"]["web"]["path"]
    data.mkdir(parents=True)
    text.write(data)
    (folder / "cases.json").write_text(json.dumps([CASE]))
    return folder


def observe(python: str | Path, folder: Path, role: str = "release", package: Path | None = None) -> Observed:
    """What the recipe gives, with the package that is installed or else the one in the folder `package`."""
    path = os.pathsep.join(str(one) for one in (ROOT / "scripts", package) if one)
    run(python, "-m", "comparison.observe", role, "cases.json", ".", folder=folder, path=path)
    seen = json.loads((folder / f"{role}.json").read_text())
    if not Path(seen["package"]).is_relative_to(package or folder):
        sys.exit(f"{python} imported {seen['package']}, which is not the package to be checked.")
    if "refusal" in seen["cases"][0]:
        sys.exit(f"{python} refused the recipe: {seen['cases'][0]['refusal']}")
    return seen["cases"][0]


class Venv:
    """A clean venv, in a folder of its own to work in."""

    def __init__(self, python: str, folder: Path) -> None:
        self.folder, self.python = new_folder(folder), folder / "venv/bin/python"
        run(python, "-m", "venv", "venv", folder=folder)

    def install(self, requirement: str | Path) -> None:
        # Most of what is installed is never imported, so compiling it would double the time.
        run(self.python, "-m", "pip", "install", "--no-compile", "--upgrade", requirement, folder=self.folder)

    def versions(self) -> dict[str, str]:
        paths = [str(path) for path in self.folder.glob("venv/lib/*/site-packages")]
        return {one.name.lower(): one.version for one in importlib.metadata.distributions(path=paths)}

    def problems(self, seen: Observed, expected: Observed) -> list[str]:
        command = functools.partial(run, self.python.with_name(NAME), folder=self.folder)
        config = command("init", CASE["keys"]["sources"]["web"]["path"])
        (self.folder / "init.yaml").write_text(config)
        command("show", "init.yaml", "--html=page.html")
        versions, project = self.versions(), tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
        found = [f"its {key} is not the working tree's" for key in expected if seen[key] != expected[key]]
        found += [f"it installed {name}" for name in sorted(HEAVY & versions.keys())]
        if versions[NAME] != project["version"]:
            found.append(f"its version is not {project['version']}")
        return found


def check_fresh(venv: Venv, requirement: str | Path, expected: Observed) -> list[str]:
    venv.install(requirement)
    return venv.problems(observe(venv.python, venv.folder), expected)


def check_upgrade(venv: Venv, requirement: str | Path, expected: Observed) -> list[str]:
    venv.install(git_url(LAST_RELEASE))
    released = observe(venv.python, venv.folder)
    venv.install(requirement)
    seen = observe(venv.python, venv.folder, "upgrade")
    found = [f"it needs the step {step}" for step in seen["steps"]]
    return found + venv.problems(seen, expected) + verdict.differences(released, seen)


def git_url(commit: str) -> str:
    return f"git+{ROOT.as_uri()}@{run('git', 'rev-parse', commit, folder=ROOT).strip()}"


def main(argv: list[str]) -> int:
    logging.set_verbosity(logging.WARNING)
    if argv[1:]:
        raise app.UsageError("It takes only flags.")
    failed = False
    with tempfile.TemporaryDirectory() as temporary:
        folder, url = Path(temporary).resolve(), git_url("HEAD")
        versions = {python: run(python, "--version", folder=folder).strip() for python in _PYTHONS.value}
        expected = observe(sys.executable, new_folder(folder / "tree"), package=ROOT)
        run(sys.executable, "-m", "pip", "wheel", "--no-deps", url, folder=folder)
        (wheel,) = folder.glob("*.whl")
        for python, version in versions.items():
            for way, check, requirement in (
                ("a wheel", check_fresh, wheel),
                ("a git URL", check_fresh, url),
                ("an upgrade of the last release", check_upgrade, wheel),
            ):
                venv = Venv(python, folder / "install")
                problems, installed = check(venv, requirement, expected), venv.versions()
                listed = ", ".join(
                    f"{name} {installed[name]}" for name in (NAME, "jax", "numba", "tokenizers")
                )
                print(f"{version}, {way} ({listed}): {'; '.join(problems) or 'as expected'}", flush=True)
                failed |= bool(problems)
                shutil.rmtree(venv.folder)
    return int(failed)


if __name__ == "__main__":
    app.run(main)
