"""Writes the benchmark page, its chart and the README's figures, all from one file of results."""

import json
import re
from pathlib import Path

from benchmarks import SECTIONS, tables
from benchmarks.chart import chart

RESULTS = "docs/benchmarks.json"

Results = dict[str, tables.Result]  # by section

_INTRODUCTION = """\
# Benchmarks

![Our rate over that of the strongest peer, for each task](benchmarks.svg)

## Running them

```sh
python scripts/install_peers.py                  # each peer at its pinned version, in a venv of its own
python scripts/benchmark.py all --publish        # writes this page, its chart and the README's figures
python scripts/benchmark.py gpt sft              # only prints those sections
python scripts/benchmark.py all --beside=HEAD~1  # our rates over those of a commit; needs no peers
```

Run them in the `.venv` that `scripts/test.sh` makes, on an idle machine. `sft`, `prepare`, `chat`, `bert`,
`image` and `formats` need [real files](../CONTRIBUTING.md#real-files), and `scale` needs `fuse3`. Data takes
up to 11 GB of disk. The peers are pinned in `scripts/benchmarks/venvs.py`. They go in `.venv-peers`, or where
`JPD_PEERS` says, and take about 16 GB.
Levanter needs `python3.12` on the `PATH`. It and LitData need `unshare`, since they run with no network.

`--publish` replaces the sections that it ran in [benchmarks.json](benchmarks.json), from which every figure
is written. `--smoke` only shows that everything runs. `--data` keeps the generated data for another run.

`--beside` lets the working tree and the commit take seven short turns at each task, and gives the median of
their ratios. Equal code can differ by a tenth, so run a doubtful section again with more `--rounds`.

## Method

Each loader has a process of its own and all the cores, and reads from a warm page cache unless its task says
otherwise. The peers' allocator is told to keep freed memory, which spares them page faults. After a warm-up,
each of a peer's settings is tried, and the table names the fastest. Then all take turns for three rounds, and
the median counts, with their range in brackets. The speed-up over the strongest peer is in bold. A one-off
cost, such as an index, a plan or a packed copy, is counted on both sides or on neither. Imports and compiling
kernels count only where a section says so.

No TPU, GPU or real cloud took part. The machine is a shared virtual one, on which rates can move by a third
or more from one minute to the next. So trust ratios over rates.
"""

_SPEED = """\
## Speed

Measured with {machines}.
Each ratio is to the strongest peer that we tried, at its best setting; under 1x, the peer is faster. One-off
costs count on both sides or on neither. [Benchmarks](docs/benchmarks.md) has the other peers and the methods.

{tables}

The five token fields are ids, targets, loss weights, segment ids and positions. Starts are on prepared data
unless they say otherwise, and [sizing](docs/running/preparing.md#sizing) says how they grow.

"""

_SLOW_STORAGE = ("disk", "pod")  # the sections that lead the README
_SLOW = (
    "**Cold and slow storage,** as a large run meets it. The slow store is a local server that models one."
)
_WARM = "**From the page cache,** or from a local server that adds 30 ms to each request."


def publish(root: Path, sections: Results) -> None:
    """Saves `sections` in place of their earlier results, and rewrites all that shows results."""
    path = root / RESULTS
    merged = (json.loads(path.read_text()) if path.exists() else {}) | sections
    results = {name: merged[name] for name in SECTIONS if name in merged}
    path.write_text(json.dumps(results, indent=1) + "\n")
    for name, text in documents(results, (root / "README.md").read_text()).items():
        (root / name).write_text(text)


def documents(results: Results, readme: str) -> dict[str, str]:
    """The text of each file that shows results."""
    speed = re.search(r"^## Speed\n.*?(?=^## )", readme, re.MULTILINE | re.DOTALL)
    if not speed:
        raise ValueError("README.md needs a section '## Speed', with another section after it.")
    compared = [task for section in results.values() for task in section["tasks"] if task["peers"]]
    sections = [_section(*item) for item in results.items()]
    return {
        "README.md": readme[: speed.start()] + _speed(results) + readme[speed.end() :],
        "docs/benchmarks.md": "\n".join([_INTRODUCTION, *sections, _set_up(results)]),
        "docs/benchmarks.svg": chart(compared),
    }


def _section(name: str, section: tables.Result) -> str:
    blocks = [f"## {name}", section["method"], *map(tables.task_table, section["tasks"])]
    if section["figures"]:
        blocks.append("\n".join([tables.FIGURE_HEADER, *map(tables.figure_row, section["figures"])]))
    return "\n\n".join(blocks) + "\n"


def _set_up(results: Results) -> str:
    """Each machine and release that has results, with the venvs of all its sections."""
    groups: dict[tuple[str, str, str], list[str]] = {}
    for name, section in results.items():
        ours = json.dumps(section["versions"].get("ours"))
        groups.setdefault((section["release"], section["machine"], ours), []).append(name)
    blocks = ["## Versions"]
    for names in groups.values():
        versions = {venv: held for name in names for venv, held in results[name]["versions"].items()}
        scope = f"For {', '.join(names)}: " if len(groups) > 1 else ""
        blocks.append(scope + tables.set_up(results[names[0]] | {"versions": versions}))
    return "\n\n".join(blocks) + "\n"


def _speed(results: Results) -> str:
    slow = [section for name, section in results.items() if name in _SLOW_STORAGE]
    warm = [section for name, section in results.items() if name not in _SLOW_STORAGE]
    blocks = []
    for heading, sections in ((_SLOW, slow), (_WARM, warm)):
        if shown := _headline_tables(sections):
            blocks += [heading, *shown]
    machines = dict.fromkeys(
        f"version {section['release']} on {section['machine']}"
        for section in results.values()
        if _headline_tables([section])
    )
    return _SPEED.format(machines=", or ".join(machines), tables="\n\n".join(blocks))


def _headline_tables(sections: list[tables.Result]) -> list[str]:
    rates = [_headline(task) for section in sections for task in section["tasks"] if task["headline"]]
    figures = [
        f"| {figure['name']} | {tables.quantity(figure['value'], figure['unit'])} |"
        for section in sections
        for figure in section["figures"]
        if figure["headline"]
    ]
    headed = (
        (
            "| Task | Rate | Ours gives | Strongest peer | It gives | Speed-up |\n|---|--:|---|---|---|--:|",
            rates,
        ),
        ("| Measure | Result |\n|---|--:|", figures),
    )
    return ["\n".join([header, *rows]) for header, rows in headed if rows]


def _headline(task: tables.Result) -> str:
    ours, peer = task["ours"], tables.strongest_peer(task)
    rate, speed_up = tables.quantity(ours["rate"], task["unit"]), tables.times(tables.ratio(task, peer))
    cells = task["name"], rate, tables.gives(ours), peer["name"], tables.gives(peer), speed_up
    return f"| {' | '.join(cells)} |"
