"""`bench`: how fast this host makes a config's batches, and which stage is the slowest."""

import argparse
import contextlib
import itertools
import math
import time
from collections.abc import Generator
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from rich.console import Console

from jax_pretrain_data._src.cli.output import Table, cell, percent, print_lines, print_table
from jax_pretrain_data._src.core import timing
from jax_pretrain_data._src.core.errors import logger
from jax_pretrain_data._src.core.progress import progress
from jax_pretrain_data._src.loader.graph import Graph
from jax_pretrain_data._src.loader.iterator import LoaderIterator
from jax_pretrain_data._src.loader.placement import MeshPlacement, Placement
from jax_pretrain_data._src.loader.prefetch import threads_and_depth
from jax_pretrain_data._src.loader.run import Run
from jax_pretrain_data._src.loader.settings import Settings
from jax_pretrain_data._src.transforms import SequenceLayout

_LABELS = {
    timing.NETWORK: "waiting for the network",
    timing.DISK: "waiting for the disk",
    "scheduling": "choosing the rows",
    "placement": "placing on the devices",
}


def run(settings: Settings, arguments: argparse.Namespace) -> dict[str, Any]:
    seconds, placement = arguments.seconds, _local_placement(settings)
    placement.check_batch_sizes(settings)
    graph = Graph(Run(settings), placement)
    started = time.perf_counter()
    jax.block_until_ready(graph.batch(0))  # It compiles the kernels, which the rate must not include.
    first_batch = time.perf_counter() - started

    rows = tokens = steps = 0
    with progress("Measuring", 100) as report, contextlib.closing(_repeat_run(graph)) as batches:
        started = time.perf_counter()
        while (elapsed := time.perf_counter() - started) < seconds or not steps:
            jax.block_until_ready(next(batches))
            step = steps % len(graph.source)
            count = graph.run.shape(step).rows
            rows += count
            tokens += count * (graph.at(step).spec.length or 0)
            steps += 1
            report(int(100 * elapsed / seconds))
    stages = _time_stages(graph, steps + threads_and_depth(graph)[1], seconds / 4)
    return {
        "first_batch_seconds": first_batch,
        "steps_per_second": steps / elapsed,
        "rows_per_second": rows / elapsed,
        "tokens_per_second": tokens / elapsed if tokens else None,
        "stage_seconds": stages,
        "limited_by": max(stages, key=stages.__getitem__),
    }


def _local_placement(settings: Settings) -> Placement:
    """As many of this host's devices as divide every batch, or none if they are too few for the layout."""
    shards = next((kind.shards for kind in settings.transforms if isinstance(kind, SequenceLayout)), 1)
    if "tpu" in (jax.config.values["jax_platforms"] or ""):  # JAX sets that itself on a TPU host.
        logger.warning(
            "Starting the TPU. On one host of a pod, that waits for all the others: run `bench` on every "
            "host at once, or set JAX_PLATFORMS=cpu to measure this one without its chips."
        )
    if jax.local_device_count() < shards:
        logger.warning(
            "This host has fewer than %d devices, so batches are measured as NumPy arrays.", shards
        )
        return Placement()
    units = (shape.rows // (shape.accumulation_steps or 1) for _, shape in settings.batch_shapes())
    rows = math.gcd(
        jax.local_device_count() // shards, *(unit // settings.micro_batch_size for unit in units)
    )
    devices = np.array(jax.local_devices()[: rows * shards]).reshape(rows, shards)
    return MeshPlacement(
        NamedSharding(Mesh(devices, ("data", "sequence")), PartitionSpec("data", "sequence"))
    )


def _repeat_run(graph: Graph) -> Generator[dict[str, Any], None, None]:
    while True:
        with contextlib.closing(LoaderIterator(graph)) as batches:
            yield from batches


def _time_stages(graph: Graph, first_step: int, seconds: float) -> dict[str, float]:
    """The mean seconds that one thread spends on each stage of a batch, and waiting for storage."""
    graph = Graph(graph.run, graph.placement)  # Prefetch threads may still be adding to the other's times.
    jax.block_until_ready(graph.batch(0))
    before, started = dict(graph.seconds), time.perf_counter()
    for count in itertools.count(1):
        # Steps that have not been read yet, or the page cache would hide the cost of storage.
        element = graph.element((first_step + count) % len(graph.source))
        with timing.stage("placement", graph.seconds):
            jax.block_until_ready(graph.finish_on_devices(element))
        if time.perf_counter() - started > seconds:
            break
    return {stage: (total - before[stage]) / count for stage, total in graph.seconds.items()}


def show(result: dict[str, Any], console: Console) -> None:
    stages, total = result["stage_seconds"], sum(result["stage_seconds"].values())
    rows = [
        [_LABELS.get(stage, stage), f"{1000 * seconds:,.3f}", percent(seconds / total)]
        for stage, seconds in stages.items()
    ]
    print_table(console, Table("One batch on one thread", ["stage", "time in ms", "share of time"], rows))
    rates = [
        f"{cell(rate)} {unit}/s"
        for unit in ("steps", "rows", "tokens")
        if (rate := result[f"{unit}_per_second"])
    ]
    slowest = _LABELS.get(result["limited_by"], result["limited_by"])
    print_lines(console, [f"Speed on this host: {', '.join(rates)}.", f"The slowest stage is {slowest}."])
    console.print(f"The first batch took {result['first_batch_seconds']:.2f} s.")
