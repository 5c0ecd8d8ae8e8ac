"""`inspect`: what a run will read, before any chip is booked."""

import math
from typing import Any

from rich.console import Console

from jax_pretrain_data._src.cli import costs, recipe, recipe_tables
from jax_pretrain_data._src.cli.terminal import print_table
from jax_pretrain_data._src.core.errors import printable
from jax_pretrain_data._src.loader.graph import Graph
from jax_pretrain_data._src.loader.placement import Placement
from jax_pretrain_data._src.loader.run import Run
from jax_pretrain_data._src.loader.settings import Settings

_LONGEST_BAR = 30


def run(settings: Settings, hosts: int) -> dict[str, Any]:
    Placement(hosts, shards_are="--hosts").check_batch_sizes(settings)
    opened = Run(settings)
    opened.unopened.check_all()
    graph = Graph(opened, Placement())
    spec = {
        name: {"shape": field.shape, "dtype": field.dtype.name} for name, field in graph.batch_spec(0).items()
    }
    described = recipe.describe(graph, hosts)
    row_shares = {name: part["row_share"] for name, part in described["stages"][0]["sources"].items()}
    return {
        "steps": opened.schedule.steps,
        "hosts": hosts,
        **described,
        "costs": costs.estimate(opened, row_shares, hosts),
        "bad_records": opened.context.bad_records.count,
        "spec": spec,
    }


def show(result: dict[str, Any], console: Console) -> None:
    print_table(console, *recipe_tables.sources_table(result))
    print_table(console, *recipe_tables.stages_table(result))
    if bins := recipe_tables.length_bins(result):
        counts = recipe_tables.records_in(bins, list(result["sources"].values()))
        bars = [
            [f"{least:,} to {most:,}", count, "█" * math.ceil(_LONGEST_BAR * count / max(counts))]
            for (least, most), count in zip(bins, counts, strict=True)
        ]
        print_table(console, "Record lengths", ["tokens", "records", ""], bars)
    print_table(console, *recipe_tables.batch_table(result))
    print_table(console, *costs.table(result))
    for line in (*recipe_tables.notes(result), recipe_tables.in_short(result)):
        console.print(printable(line))
