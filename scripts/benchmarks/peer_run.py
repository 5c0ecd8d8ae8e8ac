"""Measures a section against its peers, with results as JSON values."""

import concurrent.futures
import contextlib
import dataclasses
import inspect
import os
import platform
import re
import statistics
import tomllib
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from benchmarks import tables, venvs
from benchmarks.harness import Worker
from benchmarks.tasks import Rate, Size, Task
from benchmarks.timing import CORES, read_into_page_cache
from releases import ROOT

# By default glibc may hand each batch's arrays back to the kernel, and faulting them in again can take
# several times as long as filling them. We pool our buffers, and this does as much for the peers.
_KEEP_FREED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(1 << 30)}


def measure(section: ModuleType, data: Path, size: Size) -> dict[str, Any]:
    """All that the benchmark page says of a section. It is printed as it comes."""
    tasks = section.tasks(data, size)
    os.sync()  # Data that was just generated would be written back in the middle of a round.
    result = {
        "method": inspect.getdoc(section),
        "release": tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"],
        "machine": _machine(),
        "versions": _versions(tasks),
        "tasks": [],
        "figures": [],
    }
    print(tables.set_up(result), flush=True)
    for task in tasks:
        read_into_page_cache(data)
        result["tasks"].append(race(task, size))
        print(f"\n{tables.task_table(result['tasks'][-1], with_targets=True)}", flush=True)
    print()
    for figure in section.figures(data, size):
        result["figures"].append(dataclasses.asdict(figure) | {"value": _rounded(figure.value)})
        print(tables.figure_row(result["figures"][-1], with_targets=True), flush=True)
    return result


def race(task: Task, size: Size) -> dict[str, Any]:
    """Each rate of a task, at its best setting, as the median of rounds in which all take turns."""
    if task.check:
        task.check()
    with contextlib.ExitStack() as stack:

        def start(rate: Rate, **variables: str) -> _Runner:
            worker = stack.enter_context(Worker(rate.venv, rate.package or ROOT, **variables))
            return _Runner(rate, worker, size.seconds, task.tokenises)

        ours = start(task.ours)
        peers = [start(rate, **_KEEP_FREED_MEMORY) for rate in task.peers]
        references = [start(rate) for rate in task.references]
        runners = [ours, *peers, *references]
        with concurrent.futures.ThreadPoolExecutor(CORES) as pool:
            list(pool.map(_Runner.warm_up, runners))
        for runner in runners:
            runner.choose_setting()
        for _ in range(size.rounds):
            for runner in runners:
                runner.take_turn()
    return {
        "name": task.name,
        "unit": task.unit,
        "headline": task.headline,
        "ours": ours.result(),
        "peers": [peer.result() for peer in peers],
        "references": [reference.result() for reference in references],
    }


class _Runner:
    def __init__(self, rate: Rate, worker: Worker, seconds: float, tokenises: bool) -> None:
        self._rate, self._worker, self._seconds = rate, worker, seconds
        self._tokenizers = worker.call("harness.version_of", name="tokenizers") if tokenises else None
        self._setting = rate.settings[0]
        self._rounds: list[float] = []

    def warm_up(self) -> None:
        """Imports, compiles and fills caches, none of which may count against the first setting."""
        self._measure(self._setting)

    def choose_setting(self) -> None:
        if len(self._rate.settings) > 1:
            self._setting = max(self._rate.settings, key=self._measure)

    def _measure(self, setting: Mapping[str, Any]) -> float:
        return self._worker.call(
            self._rate.function, seconds=self._seconds, **self._rate.arguments, **setting
        )

    def take_turn(self) -> None:
        self._rounds.append(_rounded(self._measure(self._setting)))

    def result(self) -> dict[str, Any]:
        return {
            "name": self._rate.name,
            "gives": self._rate.gives,
            "tokenizers": self._tokenizers,
            "setting": dict(self._setting),
            "target": self._rate.target,
            "rate": statistics.median(self._rounds),
            "rounds": self._rounds,
        }


def _rounded(value: float) -> float:
    return float(f"{value:.5g}")


def _machine() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30
    return f"{CORES} cores ({model[1] if model else platform.machine()}) and {memory:.0f} GiB"


def _versions(tasks: list[Task]) -> dict[str, dict[str, str]]:
    """For our venv and for each peer's, the packages that decide its speed."""
    versions = {"ours": {"Python": platform.python_version()} | venvs.our_versions()}
    for task in tasks:
        for rate in task.peers:
            if rate.venv:
                venvs.python(rate.venv)
                versions[rate.venv] = venvs.versions(rate.venv)
    return versions
