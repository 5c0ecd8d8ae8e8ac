"""`inspect`: what a run will read, before any chip is booked.

`recipe.py` works out the figures. This module lays them out as tables and notes, for a terminal or a page.
"""

import argparse
import collections
import math
from collections.abc import Iterator, Sequence
from typing import Any

from rich.console import Console

from jax_pretrain_data._src.cli import costs, recipe
from jax_pretrain_data._src.cli.estimate import SampledRun
from jax_pretrain_data._src.cli.output import (
    Table,
    byte_size,
    cell,
    counted,
    duration,
    percent,
    print_table,
    provenance,
    render_page,
    rounded,
)
from jax_pretrain_data._src.cli.recipe import Figures
from jax_pretrain_data._src.core.errors import printable
from jax_pretrain_data._src.loader.graph import Graph
from jax_pretrain_data._src.loader.placement import Placement
from jax_pretrain_data._src.loader.settings import Settings

_LONGEST_BAR = 30
_MOST_NAMED = 8
_INDENT = "  "  # before a source within its group
_GOLDEN_ANGLE = 137.5  # degrees. It keeps neighbouring hues apart, however many there are.


def run(settings: Settings, arguments: argparse.Namespace) -> dict[str, Any]:
    hosts = arguments.hosts
    Placement(hosts, shards_are="--hosts").check_batch_sizes(settings)
    opened = SampledRun(settings)
    graph = Graph(opened, Placement())
    spec = {
        name: {"shape": field.shape, "dtype": field.dtype.name} for name, field in graph.batch_spec(0).items()
    }
    return {
        **provenance(arguments),
        "steps": opened.schedule.steps,
        "hosts": hosts,
        **recipe.describe(graph, opened.scales, hosts),
        "bad_records": opened.context.bad_records.count,
        "spec": spec,
    }


def show(result: Figures, console: Console) -> None:
    console.print(_summary_line(result), end="\n\n")
    for table in (_sources_table, _stages_table, _lengths_table, _fields_table, _costs_table):
        if (filled := table(result)).rows:
            print_table(console, filled)
    for note in _notes(result):
        console.print(printable(note))


def render(result: Figures) -> str:
    """A page with the tables, a chart of the mixture over the run, and each source's lengths."""
    hues = {label: (250 + number * _GOLDEN_ANGLE) % 360 for number, label in enumerate(result["groups"])}
    bins, stages = _length_bins(result), result["stages"]
    sizes = [(stage["steps"] or 0) * stage["batch_size"] * (stage["length"] or 1) for stage in stages]
    sizes[-1] = sizes[-1] or max(1, *sizes)
    values = {
        "summary_line": _summary_line(result),
        "stages": [
            stage | {"width": 1000 * size / sum(sizes), "mixture": _mixture(result, stage)}
            for stage, size in zip(stages, sizes, strict=True)
        ],
        "sources_table": _sources_table(result),
        "stages_table": _stages_table(result),
        "fields_table": _fields_table(result),
        "costs_table": _costs_table(result),
        "notes": list(_notes(result)),
        "histograms": [
            (name, hues[label], _records_in(bins, [result["sources"][name]]))
            for label, group in result["groups"].items()
            for name in group["sources"]
            if "lengths" in result["sources"][name]
        ],
    }
    return render_page("inspect.html", result | values | {"hues": hues, "bins": bins, "indent": _INDENT})


def _sources_table(result: Figures) -> Table:
    unit, last_stage = result["unit"], result["stages"][-1]["sources"]

    def line(label: str, figures: Figures) -> dict[str, Any]:
        is_endless, fill = result["steps"] is None, figures.get("fill")
        return {
            "source": label,
            "records": rounded(figures.get("records")),
            "size of text": byte_size(figures.get("text_bytes")),
            f"{unit} stored": rounded(figures["available"]),
            f"{unit} per epoch": rounded(figures["kept"]),
            f"{unit} in the run": rounded(figures["drawn"]),
            "epochs": figures["epochs"],
            "steps per epoch": last_stage.get(label.strip(), {}).get("steps_per_epoch")
            if is_endless
            else None,
            f"share of {'last stage' if is_endless and len(result['stages']) > 1 else 'the run'}": percent(
                figures["share"]
            ),
            "tokens with a loss": percent(figures.get("trained")),
            "padding": percent(None if fill is None else max(0, 1 - fill)),
        }

    lines = []
    for key, group in result["groups"].items():
        if group["sources"] == [key]:
            lines.append(line(key, result["sources"][key]))
        else:
            lines.append(line(key, group))
            lines += [line(_INDENT + name, result["sources"][name]) for name in group["sources"]]
    if len(result["groups"]) > 1:
        lines.append(line("all sources", result["total"]))
    return _table("Sources (estimates)" if result["estimated"] else "Sources", lines)


def _table(title: str, lines: list[dict[str, Any]], left: Sequence[int] = (0,)) -> Table:
    """`lines` have each value under its header. A column without any value is left out."""
    table = Table(title, list(lines[0]), [list(line.values()) for line in lines], left)
    return table.columns(
        [n for n, key in enumerate(lines[0]) if any(cell(line[key]) != "-" for line in lines)]
    )


def _mixture(result: Figures, stage: Figures) -> dict[str, dict[str, float]]:
    """For each group that a stage draws from, the shares of its sources."""
    drawn, key = stage["sources"], recipe.share_key(result["unit"])
    groups = {
        label: {name: drawn[name][key] for name in group["sources"] if name in drawn}
        for label, group in result["groups"].items()
    }
    return {label: shares for label, shares in groups.items() if shares}


def _stages_table(result: Figures) -> Table:
    def line(stage: Figures) -> dict[str, Any]:
        shares = [f"{label} {sum(own.values()):.1%}" for label, own in _mixture(result, stage).items()]
        return {
            "first step": stage["first_step"],
            "first token": rounded(stage["first_token"]),
            "steps": stage["steps"] or "endless",
            "rows per batch": stage["batch_size"],
            "tokens per row": stage["length"],
            "most segments per row": stage["most_segments"],
            "data per host per step": byte_size(stage["bytes_per_host_per_step"]),
            f"share of {result['unit']}": _first_few(shares),
        }

    lines = list(map(line, result["stages"]))
    return _table("Stages", lines, left=[len(lines[0]) - 1])


def _lengths_table(result: Figures) -> Table:
    bins = _length_bins(result)
    counts = _records_in(bins, list(result["sources"].values()))
    rows = [
        [
            f"{least:,} to {most:,}",
            count,
            f"{count / sum(counts):>4.0%} {'█' * math.ceil(_LONGEST_BAR * count / max(counts))}",
        ]
        for (least, most), count in zip(bins, counts, strict=True)
    ]
    return Table("Record lengths", ["length in tokens", "records", "share of records"], rows, left=(0, 2))


def _fields_table(result: Figures) -> Table:
    rows = [[name, field["dtype"], list(field["shape"])] for name, field in result["spec"].items()]
    return Table("The first batch", ["field", "type", "shape"], rows, left=(0, 1, 2))


def _costs_table(result: Figures) -> Table:
    """A cost of 0 is one that the formulas do not cover, as for images."""
    rows = [
        [costs.LABELS[key], byte_size(cost) if key.endswith("bytes") else cost]
        for key, cost in result["costs"].items()
        if cost
    ]
    hosts = "one host" if result["hosts"] == 1 else f"each of {result['hosts']:,} hosts"
    return Table(f"Costs for {hosts}", ["cost", "estimate"], rows)


def _notes(result: Figures) -> Iterator[str]:
    """What is lost or left unused. Sources with the same unused columns share a line."""
    if sampled := [result["sources"][name] for name in result["estimated"]]:
        records, seconds = (
            sum(own.get(key, 0) for own in sampled) for key in ("sampled_records", "tokenise_cpu_seconds")
        )
        disk = byte_size(result["costs"]["cache_bytes"])
        yield (
            f"The figures of {_first_few(result['estimated'])} are estimates, from a sample of {records:,} "
            f"records. `prepare` makes them exact. It will tokenise for about {duration(seconds)} of "
            f"CPU time, and the cache will hold about {disk}."
        )
    for stage in result["stages"]:
        at = f"At step {stage['first_step']:,}"
        if stage["skip"]:
            yield f"{at}, the run skips {counted(stage['skip'], 'batch', 'batches')}."
        if stage["restarted"]:
            yield (
                f"{at}, the new row length starts the next epoch of {_first_few(stage['restarted'])}, so "
                "tokens may repeat early. To avoid that, use concat with packing.max_length, and no "
                "shuffle_window."
            )
        passed = [
            epochs for name, epochs in stage["epochs_passed_over"].items() if name not in stage["restarted"]
        ]
        if passed:
            yield f"{at}, the new row length skips up to {max(passed):.2%} of an epoch of each source."
    unused = collections.defaultdict(list)
    for name, source in result["sources"].items():
        for fate in ("dropped", "truncated"):
            if lost := source.get(f"tokens_{fate}"):
                records = counted(source["overlong_records"], "record")
                yield f"{name}: {records} {fate} for being longer than a row. Tokens lost: {lost:,}."
        if excluded := source.get("records_excluded"):
            tokens = f", with {source['tokens_excluded']:,} tokens" if "tokens_excluded" in source else ""
            yield f"{name}: {counted(excluded, 'record')} excluded{tokens}, and left out of these counts."
        if untrained := source.get("records_left_untrained"):
            yield f"{name}: truncating leaves {counted(untrained, 'record')} with no token that has a loss."
        if columns := source.get("unused_columns"):
            unused[", ".join(map(str, columns))].append(name)
    for columns, names in unused.items():
        yield f"Columns of {_first_few(names)} that are not used: {columns}."
    if result["bad_records"]:
        yield f"Masked {counted(result['bad_records'], 'bad record')} so far. `verify` lists them all."


def _summary_line(result: Figures) -> str:
    tokens = f" ({rounded(result['tokens'])} tokens, with padding)" if result["tokens"] else ""
    run = f"A run of {counted(result['steps'], 'step')}{tokens}" if result["steps"] else "An endless run"
    return f"{run} on {counted(result['hosts'], 'host')}, from {counted(len(result['sources']), 'source')}."


def _length_bins(result: Figures) -> list[tuple[int, int]]:
    """The least and greatest length of each bin, from the first that any source uses to the last."""
    used = {bar["max"] for source in result["sources"].values() for bar in source.get("lengths", ())}
    tops = [top for top in (0, *(2**power for power in range(32))) if used and min(used) <= top <= max(used)]
    return [(top // 2 + 1 if top else 0, top) for top in tops]


def _records_in(bins: list[tuple[int, int]], sources: Sequence[Figures]) -> list[int]:
    counts = collections.Counter[int]()
    for source in sources:
        counts.update({bar["max"]: bar["records"] for bar in source.get("lengths", ())})
    return [counts[top] for _, top in bins]


def _first_few(items: list[str]) -> str:
    more = f" and {len(items) - _MOST_NAMED} more" if len(items) > _MOST_NAMED else ""
    return ", ".join(items[:_MOST_NAMED]) + more
