"""`inspect`: what a run will read, before any chip is booked.

`recipe.py` works out the figures. This module lays them out as tables and notes, for a terminal or a page.
"""

import argparse
import collections
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from rich.console import Console

from jax_pretrain_data._src.cli import costs, recipe
from jax_pretrain_data._src.cli.estimate import SampledRun
from jax_pretrain_data._src.cli.output import percent, print_table, render_page, rounded
from jax_pretrain_data._src.cli.recipe import Figures
from jax_pretrain_data._src.core.errors import printable
from jax_pretrain_data._src.loader.graph import Graph
from jax_pretrain_data._src.loader.placement import Placement
from jax_pretrain_data._src.loader.settings import Settings

_LONGEST_BAR = 30
_MOST_NAMED = 8
_INDENT = "  "  # before a source within its group
_GOLDEN_ANGLE = 137.5  # degrees. It keeps neighbouring hues apart, however many there are.


class _Table(NamedTuple):
    title: str
    headers: list[str]
    rows: list[list[Any]]


def run(settings: Settings, arguments: argparse.Namespace) -> dict[str, Any]:
    hosts = arguments.hosts
    Placement(hosts, shards_are="--hosts").check_batch_sizes(settings)
    opened = SampledRun(settings)
    graph = Graph(opened, Placement())
    spec = {
        name: {"shape": field.shape, "dtype": field.dtype.name} for name, field in graph.batch_spec(0).items()
    }
    return {
        "steps": opened.schedule.steps,
        "hosts": hosts,
        **recipe.describe(graph, opened.scales, hosts),
        "bad_records": opened.context.bad_records.count,
        "spec": spec,
    }


def show(result: Figures, console: Console) -> None:
    print_table(console, *_sources_table(result))
    print_table(console, *_stages_table(result))
    if bins := _length_bins(result):
        counts = _records_in(bins, list(result["sources"].values()))
        bars = [
            [f"{least:,} to {most:,}", count, "█" * math.ceil(_LONGEST_BAR * count / max(counts))]
            for (least, most), count in zip(bins, counts, strict=True)
        ]
        print_table(console, "Record lengths", ["tokens", "records", ""], bars)
    fields = [[name, field["dtype"], list(field["shape"])] for name, field in result["spec"].items()]
    print_table(console, "The first batch", ["field", "type", "shape"], fields)
    estimates = [[label, result["costs"][key]] for key, label in costs.LABELS.items()]
    print_table(console, "Estimated costs per host, for tokens that are read by range", ["", ""], estimates)
    for line in (*_notes(result), _summary_line(result)):
        console.print(printable(line))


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
        "tables": [_stages_table(result), _sources_table(result)],
        "notes": list(_notes(result)),
        "histograms": [
            (name, hues[label], _records_in(bins, [result["sources"][name]]))
            for label, group in result["groups"].items()
            for name in group["sources"]
            if "lengths" in result["sources"][name]
        ],
    }
    return render_page("inspect.html", result | values | {"hues": hues, "bins": bins, "indent": _INDENT})


def _sources_table(result: Figures) -> _Table:
    is_endless = result["steps"] is None
    last_stage = result["stages"][-1]["sources"]

    def line(label: str, figures: Figures, name: str | None = None) -> list[Any]:
        use = (
            [last_stage.get(name, {}).get("steps_per_epoch")]
            if is_endless
            else [rounded(figures["drawn"]), figures["epochs"]]
        )
        counts = [rounded(figures.get(key)) for key in ("records", "available", "kept")]
        counts.insert(1, rounded(figures.get("text_bytes"), "KMGTP"))
        return [label, *counts, *use, *(percent(figures.get(key)) for key in ("share", "trained", "fill"))]

    lines = []
    for key, group in result["groups"].items():
        if group["sources"] == [key]:
            lines.append(line(key, result["sources"][key], key))
        else:
            lines.append(line(key, group))
            lines += [line(_INDENT + name, result["sources"][name], name) for name in group["sources"]]
    if len(result["groups"]) > 1:
        lines.append(line("all sources", result["total"]))
    use = ["steps per epoch"] if is_endless else ["drawn", "epochs"]
    headers = ["source", "records", "text bytes", "available", "kept", *use, "share", "trained", "fill"]
    estimated = " (estimates)" if result["estimated"] else ""
    return _Table(f"Sources, in {result['unit']}{estimated}", headers, lines)


def _mixture(result: Figures, stage: Figures) -> dict[str, dict[str, float]]:
    """For each group that a stage draws from, the shares of its sources."""
    drawn, key = stage["sources"], recipe.share_key(result["unit"])
    groups = {
        label: {name: drawn[name][key] for name in group["sources"] if name in drawn}
        for label, group in result["groups"].items()
    }
    return {label: shares for label, shares in groups.items() if shares}


def _stages_table(result: Figures) -> _Table:
    lines = [
        [
            stage["first_step"],
            rounded(stage["first_token"]),
            stage["steps"] or "endless",
            stage["batch_size"],
            stage["length"],
            stage["most_segments"],
            rounded(stage["bytes_per_host_per_step"], "KMGT"),
            _first_few(
                [f"{label} {sum(shares.values()):.1%}" for label, shares in _mixture(result, stage).items()]
            ),
        ]
        for stage in result["stages"]
    ]
    headers = ["from step", "from token", "steps", "rows", "length", "most segments", "bytes per host", ""]
    return _Table("Stages", headers, lines)


def _notes(result: Figures) -> Iterator[str]:
    """What is lost or left unused. Sources with the same unused columns share a line."""
    if sampled := [result["sources"][name] for name in result["estimated"]]:
        records, seconds = (
            sum(own.get(key, 0) for own in sampled) for key in ("sampled_records", "tokenise_cpu_seconds")
        )
        disk = rounded(result["costs"]["cache_bytes"], "KMGTP")
        yield (
            f"The figures of {_first_few(result['estimated'])} are estimates, from a sample of {records:,} "
            f"records. `prepare` makes them exact. It will tokenise for about {seconds / 60:,.1f} "
            f"CPU-minutes, and the cache will hold about {disk} bytes."
        )
    for stage in result["stages"]:
        at = f"At step {stage['first_step']:,}"
        if stage["skip"]:
            yield f"{at}, {stage['skip']:,} batches are skipped."
        if stage["restarted"]:
            yield (
                f"{at}, the new length starts the next epoch of {_first_few(stage['restarted'])}, so "
                "tokens may repeat early. Only concat under max_length, without a shuffle_window, carries on."
            )
        passed = [
            epochs for name, epochs in stage["epochs_passed_over"].items() if name not in stage["restarted"]
        ]
        if passed:
            yield f"{at}, sources carry on at the new length. Each loses up to {max(passed):.2%} of an epoch."
    unused = collections.defaultdict(list)
    for name, source in result["sources"].items():
        for fate in ("dropped", "truncated"):
            if lost := source.get(f"tokens_{fate}"):
                records = source["overlong_records"]
                yield f"{records:,} overlong records of {name} are {fate}, which loses {lost:,} tokens."
        if excluded := source.get("records_excluded"):
            tokens = f", with {source['tokens_excluded']:,} tokens" if "tokens_excluded" in source else ""
            yield f"{excluded:,} records of {name} are excluded{tokens}. They are not counted above."
        if untrained := source.get("records_left_untrained"):
            yield f"Truncating leaves {untrained:,} records of {name} no trained token."
        if columns := source.get("unused_columns"):
            unused[", ".join(map(str, columns))].append(name)
    for columns, names in unused.items():
        yield f"Columns of {_first_few(names)} that are not used: {columns}."


def _summary_line(result: Figures) -> str:
    steps = f"{result['steps']:,}" if result["steps"] else "endless"
    tokens = f" Tokens: {rounded(result['tokens'])}." if result["tokens"] else ""
    bad = f"Bad records masked so far: {result['bad_records']:,}."
    return f"Steps: {steps}.{tokens} Hosts: {result['hosts']:,}. {bad}"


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
