"""Checks that the working tree gives what a release gave: python scripts/compare_release.py --cases=300

Seeded random configurations go through both. Their lengths, specs, batches and traces must be equal, given
the upgrade steps of CHANGELOG.md. The working tree must also resume the release's states, run on its cache
after `prepare`, and open its exports without the raw data.

It prints how often each step was needed. Most of the data is ordinary, so a step that many cases need points
to a check that refuses too much.
"""

import collections
import hashlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from absl import app, flags, logging

import releases

sys.path.append(str(releases.ROOT))  # The tests know how to write TFDS folders and TFRecord files.
os.environ["JAX_PLATFORMS"] = "cpu"

_RELEASE = flags.DEFINE_string("release", releases.LAST_RELEASE, "The release's commit.")
_CASES = flags.DEFINE_integer("cases", 300, "How many configurations.", lower_bound=1)
_SEED = flags.DEFINE_integer("seed", 0, "The first one's seed. The others count on from it.")
_FOLDER = flags.DEFINE_string(
    "folder", None, "Keeps the data and what the release gave, so that later runs end sooner."
)

Keys = dict[str, Any]


def observe(package: Path, role: str, work: Path, data: Path) -> list[Keys]:
    """What the package in that folder gives for each case, when it is started in the folder `data`."""
    path = os.pathsep.join([str(package), str(releases.ROOT / "scripts")])
    variables = {"PYTHONPATH": path, "JAX_NUM_CPU_DEVICES": "4", "JPD_CACHE_DIR": str(work / "cache")}
    subprocess.run(
        [sys.executable, "-m", "comparison.observe", role, work / "cases.json", work],
        cwd=data,
        env=os.environ | variables,
        check=True,
    )
    observed = json.loads((work / f"{role}.json").read_text())
    if not Path(observed["package"]).is_relative_to(package):
        sys.exit(f"Python imported {observed['package']} instead of the package in {package}.")
    return observed["cases"]


def observe_all(cases: list[Keys], folder: Path) -> Iterator[tuple[Keys, Keys, Keys]]:
    """For each case: what the release gives, what the working tree gives, and what the export gives in it."""
    release, data, written = releases.unpack(_RELEASE.value, folder), folder / "data", json.dumps(cases)
    work = folder / f"{release.name[:7]}-{hashlib.sha256(written.encode()).hexdigest()[:12]}"
    if (work / "release.json").exists():
        released = json.loads((work / "release.json").read_text())["cases"]
    else:
        shutil.rmtree(work, ignore_errors=True)
        work.mkdir()
        (work / "cases.json").write_text(written)
        released = observe(release, "release", work, data)
    current = observe(releases.ROOT, "upgrade", work, data)
    hidden = data.rename(folder / "hidden_data")
    try:
        exports = observe(releases.ROOT, "exports", work, work)
    finally:
        hidden.rename(data)
    return zip(released, current, exports, strict=True)


def compare(folder: Path) -> bool:
    from comparison import data, verdict
    from comparison.cases import make_case

    if not (folder / "data").exists():
        os.environ["JPD_CACHE_DIR"] = str(folder / "writing_cache")
        data.write(folder / "data")
    cases = [make_case(seed) for seed in range(_SEED.value, _SEED.value + _CASES.value)]
    counts: collections.Counter[str] = collections.Counter()
    refusals: dict[str, list[str]] = collections.defaultdict(list)
    for case, (released, current, export) in zip(cases, observe_all(cases, folder), strict=True):
        found = verdict.differences(released, current)
        if found := found + (verdict.export_differences(released, export) if export else []):
            counts["different"] += 1
            print(f"Case {json.dumps(case)}", *found[:5], sep="\n  ")
        elif "refusal" in released:
            counts["refused"] += 1
        else:
            counts["upgraded" if current["steps"] else "identical"] += 1
            counts.update(exports=int(bool(export)), caches=int(verdict.asks_for_prepare(current)))
            for step, refusal in current["steps"].items():
                refusals[step].append(refusal)
    for step, given in sorted(refusals.items(), key=lambda item: -len(item[1])):
        print(f"{len(given):4} needed {step:32} {given[0].splitlines()[0]:.120}")
    print(
        f"{len(cases)} configurations: {counts['identical']} identical as written, {counts['upgraded']} "
        f"after upgrade steps, {counts['refused']} refused by both, {counts['different']} different. "
        f"{counts['exports']} exports opened, and {counts['caches']} caches needed `prepare`."
    )
    return not counts["different"]


def main(argv: list[str]) -> None:
    logging.set_verbosity(logging.WARNING)
    with tempfile.TemporaryDirectory() as temporary:
        agrees = compare(Path(_FOLDER.value or temporary).resolve())
    sys.exit(0 if agrees else 1)


if __name__ == "__main__":
    app.run(main)
