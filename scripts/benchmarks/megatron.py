"""A blend of three uint16 corpora of 100M tokens each, in documents of about 700, weighted 0.5, 0.3 and 0.2,
for 10^7 samples of 2048. Both loaders give the same rows in batches of 256: ours all five token fields as
`jax.Array`s on one CPU device, megatron-core its four as torch tensors, with no attention mask. Rates leave
out the indices on both sides. A start runs from the settings to the first sample, in a fresh process, and is
the better of two. It is cold if it has to build the indices, which ours also syncs to disk. Memory is the
peak resident size, with the files that Megatron maps, and what the start added to it.
"""

import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax_pretrain_data as jpd
from benchmarks.corpora import END, random_corpus
from benchmarks.harness import call
from benchmarks.loaders import BATCH, FIVE_FIELDS, LENGTH, MILLIONS
from benchmarks.tasks import WORKER_COUNTS, Figure, Rate, Size, Task
from benchmarks.timing import lowest, measure

TOKENS, WEIGHTS, SAMPLES = 100_000_000, ("0.5", "0.3", "0.2"), 10**7


def tasks(data: Path, size: Size) -> list[Task]:
    blend = _blend(data, size)
    arguments = blend | {"batch_size": BATCH}
    peer = Rate(
        "megatron_peer.token_rate",
        arguments,
        "megatron-core",
        "megatron",
        WORKER_COUNTS,
        15,
        "four token fields",
    )
    resets = {"eod": END, "eod_mask_loss": True, "reset_position_ids": True}
    return [
        Task("Megatron's exact order", "M tokens/s", _ours(blend), [peer], headline=True),
        Task(
            "Megatron's exact order, with eod_mask_loss and reset_position_ids",
            "M tokens/s",
            _ours(blend | resets),
        ),
    ]


def figures(data: Path, size: Size) -> Iterator[Figure]:
    blend, cold, warm, theirs = _blend(data, size), [], [], []
    for _ in range(2):
        with tempfile.TemporaryDirectory() as cache:
            cold.append(call("megatron.start", cache=cache, **blend))
            warm.append(call("megatron.start", cache=cache, **blend))
        theirs.append(call("megatron_order_peer.cold_start", venv="megatron", **blend))
    for measured, name, unit in (
        ("seconds", "Cold start", "s"),
        ("added", "Memory added by a cold start", "MB"),
        ("peak", "Peak memory of the process", "MB"),
    ):
        our_cost, their_cost = lowest(cold)[measured], lowest(theirs)[measured]
        yield Figure(name, our_cost, unit)
        yield Figure(f"{name}, megatron-core", their_cost, unit)
        yield Figure(f"{name}, over megatron-core's", our_cost / their_cost, "x", at_most=1)
    yield Figure("Warm start", lowest(warm)["seconds"], "s")


def _blend(data: Path, size: Size) -> dict[str, Any]:
    data_path = []
    for number, weight in enumerate(WEIGHTS):
        data_path += [weight, random_corpus(data / f"corpus{number}", size.of(TOKENS), seed=number)]
    return {"data_path": data_path, "samples": size.of(SAMPLES), "length": LENGTH, "split": "100,0,0"}


def _ours(blend: dict[str, Any]) -> Rate:
    config = {"sources": {"blend": {"format": "megatron_blend", **blend}}, "batch_size": BATCH}
    return Rate(
        "loaders.steady_rate", {"config": config, "per_batch": MILLIONS, "on_device": True}, gives=FIVE_FIELDS
    )


def start(cache: str, **blend: Any) -> dict[str, float]:
    os.environ["JPD_CACHE_DIR"] = cache
    return measure(lambda: jpd.sources.MegatronBlend(**blend)[0])
