"""The figures of `inspect`, as JSON values.

They say what each source holds, how much of it each stage and the whole run draw, and what that will cost.
Amounts are in the run's *unit*: tokens if every source is packed, and otherwise rows. A *group* is the
sources that get their weight from one pattern.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jax_pretrain_data._src.cli import costs
from jax_pretrain_data._src.cli.estimate import Scale, scaled, text_figures
from jax_pretrain_data._src.core.counting import divide_up
from jax_pretrain_data._src.loader.graph import Graph
from jax_pretrain_data._src.loader.run import Run
from jax_pretrain_data._src.loader.settings import Settings
from jax_pretrain_data._src.order.schedule import Period
from jax_pretrain_data._src.order.stream import Drawn
from jax_pretrain_data._src.order.weights import members
from jax_pretrain_data._src.packing.packed import PackedRows, records_of
from jax_pretrain_data._src.packing.rows import Rows
from jax_pretrain_data._src.sources.source import RecordSource

Figures = dict[str, Any]

_SAMPLED_ROWS, _SAMPLED_TOKENS = 256, 1 << 20  # at most, for a source's trained share
_SUMMED = ("records", "text_bytes", "available", "kept", "drawn", "share")


def describe(graph: Graph, scales: Mapping[str, Scale], hosts: int) -> Figures:
    run = graph.run
    summaries = {
        rows: _summary(rows) for at_length in run.sources_at.values() for rows in at_length if len(rows)
    }
    summaries |= {rows: _summary(rows) for rows in run.sources if rows not in summaries}
    unit = "tokens" if all("tokens_in_rows" in own for own in summaries.values() if own["rows"]) else "rows"
    for rows in filter(len, run.sources):
        summaries[rows] |= text_figures(rows, is_timed=bool(scales[rows.context.name].sampled_records))
    summaries = {
        rows: scaled(own, scales[rows.context.name]) if len(rows) else own for rows, own in summaries.items()
    }
    periods = run.schedule.periods_in_run()
    ends = [*(period.step for period in periods[1:]), run.schedule.steps]
    stages = [_stage(graph, period, end, summaries, hosts) for period, end in zip(periods, ends, strict=True)]
    sources = {}
    for number, (name, rows) in enumerate(zip(run.names, run.sources, strict=True)):
        own = summaries[rows]
        sources[name] = own | _budget(name, own, stages, unit)
        if "unused_columns" in own:
            tested = _tested_columns(run.settings.sources[name])
            sources[name]["unused_columns"] = [
                column for column in own["unused_columns"] if column not in tested
            ]
        sources[name]["trained"] = _trained_share(graph, number)
    all_drawn = sum(source["drawn"] or 0 for source in sources.values())
    for source in sources.values() if ends[-1] else ():
        source["share"] = source["drawn"] / max(1, all_drawn)
    return {
        "unit": unit,
        "estimated": [name for name, scale in scales.items() if scale.sampled_records],
        "tokens": periods[-1].tokens_before(ends[-1]) if ends[-1] and periods[-1].length else None,
        "sources": sources,
        "groups": {
            key: {"sources": names} | _total([sources[name] for name in names])
            for key, names in _groups(run.settings).items()
        },
        "total": _total(list(sources.values())),
        "stages": stages,
        "costs": costs.estimate(
            run, {name: own["row_share"] for name, own in stages[0]["sources"].items()}, scales, hosts
        ),
    }


def _summary(rows: Rows) -> Figures:
    summary = {"rows": len(rows)} | rows.summary()
    summary |= _excluded(rows)
    if rows.spec.length and "tokens_in_rows" in summary:
        summary["tokens_in_rows"] -= summary.get("tokens_excluded", 0)
        summary["fill"] = summary["tokens_in_rows"] / (len(rows) * rows.spec.length)
    if "records" in summary:
        summary["records"] -= summary.get("records_excluded", 0)
    return summary


def _excluded(rows: Rows) -> Figures:
    """The selected records that `exclude` blanks. They keep their room in the rows, but are not trained."""
    if not (made_of := records_of(rows)) or not len(stored := made_of[0].excluded):
        return {}
    collection, used = made_of
    records = collection.numbers_of(stored)
    records = records[(used.start <= records) & (records < used.stop)]
    if not isinstance(rows, PackedRows):
        return {"records_excluded": len(records)}
    lengths, room = rows.documents.lengths.find(records)[1], rows.plan.length
    if rows.keys.overlong in ("drop", "truncate") and rows.keys.method != "concat":
        lengths = np.where(lengths <= room, lengths, room if rows.keys.overlong == "truncate" else 0)
    return {"records_excluded": len(records), "tokens_excluded": int(lengths.sum())}


def _tested_columns(source: Any) -> set[str]:
    """The columns that `where` uses, although they have no part in the tokens."""
    names = (source.where or ()) if isinstance(source, RecordSource) else ()
    return {column for name in names for column in (name, name.partition(".")[0])}


def _stage(
    graph: Graph, period: Period, end: int | None, summaries: dict[Rows, Figures], hosts: int
) -> Figures:
    run, fields = graph.run, graph.batch_spec(period.step).values()
    restarted = [run.names[source] for source in run.schedule.restarted(period)]
    passed_over = zip(run.names, run.schedule.passed_over(period).tolist(), strict=True)
    sources = [run.sources_at[period.length][source] for source in period.mixture.rule.sources]
    bounds = [summaries[rows].get("most_segments") or rows.most_segments() for rows in sources]
    return {
        "first_step": period.step,
        "first_token": period.tokens if period.length else None,
        "steps": end and end - period.step,
        "batch_size": period.shape.rows,
        "length": period.length or None,
        "most_segments": max(bounds) if period.length else None,
        "skip": period.skip,
        "bytes_per_host_per_step": sum(math.prod(field.shape) * field.dtype.itemsize for field in fields)
        // hosts,
        "restarted": restarted,
        "epochs_passed_over": {name: epochs for name, epochs in passed_over if epochs > 0},
        "sources": _shares(run, period, end, summaries),
    }


def _shares(run: Run, period: Period, end: int | None, summaries: dict[Rows, Figures]) -> Figures:
    """Each source's part in a stage: counted if the stage ends, and otherwise its long-run share."""
    sources, mixture = run.sources_at[period.length], period.mixture
    if end is None:
        shares = mixture.rule.shares
        weights = run.schedule.sizes[period.length] if isinstance(shares, list) else shares
        rows = np.array([weights.get(name, 0) for name in run.names])
    else:
        stop = max(period.position, run.schedule.position_after(end))
        rows = mixture.before(stop).given - mixture.before(period.position).given
    tokens = rows * np.array(
        [summaries.get(source, {}).get("fill", 0.0) * period.length for source in sources]
    )
    row_shares, all_tokens = rows / max(1, rows.sum()), tokens.sum()
    return {
        run.names[i]: {
            "rows": None if end is None else int(rows[i]),
            "tokens": None if end is None or not all_tokens else round(tokens[i]),
            "row_share": float(row_shares[i]),
            "token_share": float(tokens[i] / all_tokens) if all_tokens else None,
            "epochs": None if end is None else float(rows[i] / summaries[sources[i]]["rows"]),
            "steps_per_epoch": float(summaries[sources[i]]["rows"] / row_shares[i] / period.shape.rows),
        }
        for i in np.flatnonzero(rows)
    }


def _budget(name: str, summary: Figures, stages: list[Figures], unit: str) -> Figures:
    """A source over the whole run. In an endless one, its share is that of the last stage."""
    if unit == "tokens":
        held = {"available": summary.get("tokens_stored", 0), "kept": summary.get("tokens_in_rows", 0)}
    else:
        held = {"available": summary.get("records_stored", summary["rows"]), "kept": _real_rows(summary)}
    if stages[-1]["steps"] is None:
        share = stages[-1]["sources"].get(name, {}).get(share_key(unit), 0.0)
        return held | {"drawn": None, "share": share, "epochs": None}
    parts = [stage["sources"][name] for stage in stages if name in stage["sources"]]
    drawn = sum(part[unit] for part in parts)
    if unit == "rows" and summary["rows"]:
        drawn = round(drawn * _real_rows(summary) / summary["rows"])
    return held | {"drawn": drawn, "epochs": sum(part["epochs"] for part in parts)}


def _real_rows(summary: Figures) -> int:
    """Without packing, an excluded record is an empty row."""
    return summary["rows"] - (0 if "tokens" in summary else summary.get("records_excluded", 0))


def share_key(unit: str) -> str:
    return "token_share" if unit == "tokens" else "row_share"


def _trained_share(graph: Graph, source: int) -> float | None:
    """How many of a source's tokens have a loss, going by a sample of its rows after the transforms."""
    run = graph.run
    period = next((period for period in run.schedule.periods if source in period.mixture.rule.sources), None)
    if period is None or not period.length or not len(run.sources[source]):
        return None
    rows, pipeline = run.sources_at[period.length][source], graph.at(period.step)
    if not {"loss_weights", "segment_ids"} <= pipeline.finished_spec.fields.keys():
        return None
    count = min(len(rows), _SAMPLED_ROWS, divide_up(_SAMPLED_TOKENS, period.length))
    # Draws that are far apart would each load a window.
    draws = np.arange(count) if rows.locality else np.arange(count) * len(rows) // count
    draws = np.resize(draws, divide_up(count, run.settings.micro_batch_size) * run.settings.micro_batch_size)
    batch = pipeline.finished_rows(period.step, Drawn(np.full_like(draws, source), draws))
    trained, real = (int(np.count_nonzero(batch[name][:count])) for name in ("loss_weights", "segment_ids"))
    return trained / max(1, real)


def _groups(settings: Settings) -> dict[str, list[str]]:
    """Each source under the first pattern that gives it its weight, or else under its own name."""
    patterns: dict[str, str] = {}
    for weights in (settings.weights, *(stage.weights for stage in settings.stages)):
        for key, names in members(weights or {}, settings.sources).items():
            if key not in settings.sources:
                patterns = dict.fromkeys(names, key) | patterns
    groups: dict[str, list[str]] = {}
    for name in settings.sources:
        groups.setdefault(patterns.get(name, name), []).append(name)
    return groups


def _total(sources: Sequence[Figures]) -> Figures:
    total = {key: _sum([source.get(key) for source in sources]) for key in _SUMMED}
    epochs = [source["epochs"] for source in sources]
    sizes = [source["kept"] for source in sources]
    total["epochs"] = None if None in epochs or not any(sizes) else float(np.average(epochs, weights=sizes))
    for key in ("trained", "fill"):
        known = [(source[key], source["share"]) for source in sources if source.get(key) is not None]
        weight = sum(share for _, share in known)
        total[key] = sum(value * share for value, share in known) / weight if weight else None
    return total


def _sum(values: list[Any]) -> Any:
    return None if None in values else sum(values)
