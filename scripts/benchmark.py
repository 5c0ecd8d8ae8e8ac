"""Measures the loader against its peers: python scripts/benchmark.py gpt [sft ...] or all.

Run it on an otherwise idle machine. A peer that scripts/install_peers.py has not installed is installed on
first use. With --beside, it compares the working tree with a commit instead, and needs no peers.
"""

import dataclasses
import importlib
import json
import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

os.environ["JAX_PLATFORMS"] = "cpu"

from absl import app, flags, logging

import releases
from benchmarks import SECTIONS, beside, page, peer_run, timing, venvs
from benchmarks.tasks import BESIDE, FULL, Size

_PUBLISH = flags.DEFINE_bool(
    "publish", False, "Save each section as it ends, and rewrite the benchmark page and the README's figures."
)
_BESIDE = flags.DEFINE_string("beside", None, "A commit, with whose rates to compare the working tree's.")
_SMOKE = flags.DEFINE_bool("smoke", False, "Only show that everything runs, on little data.")
_ROUNDS = flags.DEFINE_integer("rounds", None, "How often each rate is measured.", lower_bound=1)
_DATA = flags.DEFINE_string("data", None, "A folder to keep generated data in, for the next run.")
_JSON = flags.DEFINE_string("json", None, "A file to write the results to as JSON.")


def main(argv: list[str]) -> None:
    names = list(SECTIONS) if argv[1:] == ["all"] else argv[1:]
    if not names or set(names) - set(SECTIONS):
        raise app.UsageError(f"Name sections from {', '.join(SECTIONS)}, or all.")
    if _PUBLISH.value and (_SMOKE.value or _BESIDE.value or _ROUNDS.value):
        raise app.UsageError("Only a full run is published. Leave out --smoke, --beside and --rounds.")
    logging.set_verbosity(logging.WARNING)
    size, results = _size(), {}
    earlier = releases.unpack(_BESIDE.value, venvs.folder() / "commits") if _BESIDE.value else None
    for name, section, data in _sections(names):
        print(f"\n== {name}", flush=True)
        started = time.perf_counter()
        if earlier:
            results[name] = []
            for task in section.tasks(data, size):
                if not task.ours.package:
                    timing.read_into_page_cache(data)
                    results[name].append(beside.compare(task, earlier, size))
        else:
            results[name] = peer_run.measure(section, data, size)
        print(f"\n{name} took {time.perf_counter() - started:.0f} s.", flush=True)
        if _JSON.value:
            Path(_JSON.value).write_text(json.dumps(results, indent=1) + "\n")
        if _PUBLISH.value:
            page.publish(releases.ROOT, {name: results[name]})


def _size() -> Size:
    size = BESIDE if _BESIDE.value else FULL
    if _SMOKE.value:
        size = Size(share=0.02, seconds=0.1, rounds=1)
    return dataclasses.replace(size, rounds=_ROUNDS.value or size.rounds)


def _sections(names: list[str]) -> Iterator[tuple[str, ModuleType, Path]]:
    """Each section with a folder for its data, which without --data lasts only until the next."""
    for name in names:
        with tempfile.TemporaryDirectory() as scratch:
            data = Path(_DATA.value or scratch).resolve() / ("smoke" if _SMOKE.value else "full") / name
            data.mkdir(parents=True, exist_ok=True)
            os.environ["JPD_CACHE_DIR"] = str(Path(scratch) / "cache")
            yield name, importlib.import_module(f"benchmarks.{name}"), data


if __name__ == "__main__":
    app.run(main)
