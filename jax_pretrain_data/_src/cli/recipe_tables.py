"""The tables and notes of `inspect`, which the terminal and the page share."""

import collections
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from jax_pretrain_data._src.cli.recipe import Figures, share_key
from jax_pretrain_data._src.cli.terminal import percent, rounded

_MOST_NAMED = 8
INDENT = "  "  # before a source within its pattern


class Table(NamedTuple):
    title: str
    headers: list[str]
    rows: list[list[Any]]


def sources_table(result: Figures) -> Table:
    is_endless = result["steps"] is None
    last_stage = result["stages"][-1]["sources"]

    def line(label: str, one: Figures, name: str | None = None) -> list[Any]:
        use = (
            [last_stage.get(name, {}).get("steps_per_epoch")]
            if is_endless
            else [rounded(one["drawn"]), one["epochs"]]
        )
        counts = [rounded(one.get(key)) for key in ("records", "available", "kept")]
        return [label, *counts, *use, *(percent(one.get(key)) for key in ("share", "trained", "fill"))]

    lines = []
    for key, group in result["groups"].items():
        if group["sources"] == [key]:
            lines.append(line(key, result["sources"][key], key))
        else:
            lines.append(line(key, group))
            lines += [line(INDENT + name, result["sources"][name], name) for name in group["sources"]]
    if len(result["groups"]) > 1:
        lines.append(line("all sources", result["total"]))
    use = ["steps an epoch"] if is_endless else ["drawn", "epochs"]
    headers = ["source", "records", "available", "kept", *use, "share", "trained", "fill"]
    return Table(f"Sources, in {result['unit']}", headers, lines)


def mixture(result: Figures, stage: Figures) -> dict[str, dict[str, float]]:
    """For each group that a stage draws from, the shares of its sources."""
    drawn, key = stage["sources"], share_key(result["unit"])
    groups = {
        label: {name: drawn[name][key] for name in group["sources"] if name in drawn}
        for label, group in result["groups"].items()
    }
    return {label: shares for label, shares in groups.items() if shares}


def stages_table(result: Figures) -> Table:
    lines = [
        [
            stage["first_step"],
            rounded(stage["first_token"]),
            stage["steps"] or "endless",
            stage["batch_size"],
            stage["length"],
            rounded(stage["bytes_per_host_per_step"], "KMGT"),
            _first_few(
                [f"{label} {sum(shares.values()):.1%}" for label, shares in mixture(result, stage).items()]
            ),
        ]
        for stage in result["stages"]
    ]
    return Table("Stages", ["from step", "from token", "steps", "rows", "length", "bytes a host", ""], lines)


def batch_table(result: Figures) -> Table:
    lines = [[name, one["dtype"], list(one["shape"])] for name, one in result["spec"].items()]
    return Table("The first batch", ["field", "type", "shape"], lines)


def notes(result: Figures) -> Iterator[str]:
    """What is lost or left unused. Sources of which the same is true share a line."""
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


def in_short(result: Figures) -> str:
    steps = f"{result['steps']:,}" if result["steps"] else "endless"
    tokens = f" Tokens: {rounded(result['tokens'])}." if result["tokens"] else ""
    bad = f"Bad records masked so far: {result['bad_records']:,}."
    return f"Steps: {steps}.{tokens} Hosts: {result['hosts']:,}. {bad}"


def length_bins(result: Figures) -> list[tuple[int, int]]:
    """The least and greatest length of each bin, from the first that any source uses to the last."""
    used = {one["max"] for source in result["sources"].values() for one in source.get("lengths", ())}
    tops = [top for top in (0, *(2**power for power in range(32))) if used and min(used) <= top <= max(used)]
    return [(top // 2 + 1 if top else 0, top) for top in tops]


def records_in(bins: list[tuple[int, int]], sources: Sequence[Figures]) -> list[int]:
    counts = collections.Counter[int]()
    for source in sources:
        counts.update({one["max"]: one["records"] for one in source.get("lengths", ())})
    return [counts[top] for _, top in bins]


def _first_few(items: list[str]) -> str:
    more = f" and {len(items) - _MOST_NAMED} more" if len(items) > _MOST_NAMED else ""
    return ", ".join(items[:_MOST_NAMED]) + more
