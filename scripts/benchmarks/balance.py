"""What `micro_batch.balance` and `regroup` cost one host, and what `regroup` gains. The corpus has 600,000
log-normal documents (median 600, sigma 1.1), too many for a host to hold their lengths. It and the prepared
cache lie on a minimal S3 server, which counts requests and bytes from a run's first step on. Ratios are to
the same run without `micro_batch`. CPU time is that of the host's whole process, and is measured with the
corpus on a local disk too, since requests take CPU of their own.

`balance` has 100 sources, which read that corpus in orders of their own, and a batch of 2,048 rows of 8,192
tokens on 512 hosts. It gives some hosts rows of more documents than others, so the busiest is measured.
`regroup` has one row of 32,768 tokens on each of 64 hosts. Live tiles have a side of 512, and are a share of
the causal ones. The bound on the speed-up is a model, not a measurement: a token of Llama 3 8B costs 15
GFLOP, and 8.6 more if every tile is live, and the slowest device sets the pace.
"""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import jax_pretrain_data as jpd
from benchmarks.corpora import hollow_corpus
from benchmarks.slow_store import Store, slow_store
from benchmarks.tasks import Figure, Size, Task

DOCUMENTS, SOURCES, STEPS, WINDOWS, TILE = 600_000, 100, 200, 10, 512
GFLOP_FIXED, GFLOP_ATTENTION = 15, 8.6
PACKINGS = {"concat": {"method": "concat"}, "best_fit": {"method": "best_fit", "overlong": "split"}}

Config = dict[str, Any]


def tasks(data: Path, size: Size) -> list[Task]:
    return []


def figures(data: Path, size: Size) -> Iterator[Figure]:
    lengths = np.random.default_rng(0).lognormal(np.log(600), 1.1, size.of(DOCUMENTS)).astype(int) + 2
    prefix = hollow_corpus(data / "lognormal/tokens", lengths)
    with tempfile.TemporaryDirectory(dir=data, prefix="cache") as cache, slow_store(data, 0) as store:
        for name, packing in PACKINGS.items():
            source = {"format": "megatron", "path": "s3://lognormal/tokens"}
            config = {
                "sources": {f"source{number}": source for number in range(size.of(SOURCES))},
                "packing": packing | {"length": 8192},
                "transforms": [{"kind": "next_token"}],
                "batch_size": 2048,
                "steps": size.of(STEPS),
                "micro_batch": {"size": 4, "balance": "attention"},
                "storage": store.storage,
                "cache_dir": f"s3://{Path(cache).name}",
            }
            host = _busiest_host(_on_disk(config, prefix), 512)
            plain, balanced = _costs_of_a_host(config, host, store)
            yield Figure(f"balance, {name}: requests", balanced[0] / plain[0], "x", at_most=2)
            yield Figure(f"balance, {name}: bytes", balanced[1] / plain[1], "x", at_most=2)
            yield Figure(f"balance, {name}: a step's CPU from the bucket, without it", plain[2], "ms")
            yield Figure(f"balance, {name}: a step's CPU from the bucket", balanced[2], "ms")
            _, balanced = _costs_of_a_host(_on_disk(config, prefix), host, store)
            yield Figure(f"balance, {name}: a step's CPU from disk", balanced[2], "ms", at_most=10)

            config |= {
                "sources": {"web": source},
                "packing": packing | {"length": 32768},
                "batch_size": 64,
                "steps": 16 * size.of(WINDOWS),
                "micro_batch": {"size": 1, "balance": "attention", "regroup": 16},
            }
            plain, regrouped = _costs_of_a_host(config, (0, 64), store)
            yield Figure(f"regroup: 16, {name}: requests", regrouped[0] / plain[0], "x", at_most=2)
            yield from _tile_figures(name, _on_disk(config, prefix) | {"transforms": []})


def _on_disk(config: Config, prefix: str) -> Config:
    sources = {name: source | {"path": prefix} for name, source in config["sources"].items()}
    return config | {"sources": sources, "cache_dir": None}


def _busiest_host(config: Config, hosts: int) -> tuple[int, int]:
    """The host with the most segments in the first steps. One source stands for all, which are alike."""
    one = {"sources": {"web": config["sources"]["source0"]}, "transforms": [], "steps": 16}
    segments = sum(batch["segment_ids"].max(axis=1) for batch in jpd.Loader(**config | one))
    return int(np.reshape(segments, (hosts, -1)).sum(axis=1).argmax()), hosts


def _costs_of_a_host(config: Config, host: tuple[int, int], store: Store) -> list[np.ndarray]:
    """A step's requests, bytes and CPU milliseconds, without `micro_batch` and with it."""
    with tempfile.NamedTemporaryFile("w", suffix=".yaml") as file:
        file.write(json.dumps(config))
        file.flush()
        command = ["-m", "jax_pretrain_data", "prepare", f"--config={file.name}", "--workers=1"]
        done = subprocess.run([sys.executable, *command], capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(done.stderr)

    def so_far() -> np.ndarray:
        return np.array([store.counts.requests, store.counts.bytes, 1000 * time.process_time()])

    def costs(keys: Config) -> np.ndarray:
        loader = jpd.Loader(**config | keys, cache="require", host=host)
        before = so_far()
        steps = sum(1 for _ in loader)
        return (so_far() - before) / steps

    costs({"steps": 2})  # This loads the kernels.
    return [costs({"micro_batch": None}), costs({})]


def _tile_figures(name: str, config: Config) -> Iterator[Figure]:
    before, after = (
        np.array([live_tiles(batch) for batch in jpd.Loader(**config | keys)])
        for keys in ({"micro_batch": None}, {})
    )
    slowest = before.max(axis=1).mean(), after.max(axis=1).mean()
    yield Figure(f"Live tiles, {name}: the mean device", 100 * before.mean(), "%")
    yield Figure(f"Live tiles, {name}: a step's slowest device", 100 * slowest[0], "%")
    yield Figure(f"Live tiles, {name}: the slowest with regroup: 16", 100 * slowest[1], "%", at_most=25)
    gflop = GFLOP_FIXED + GFLOP_ATTENTION * np.array(slowest)
    yield Figure(f"Modelled bound on the speed-up of an 8B model's step, {name}", gflop[0] / gflop[1], "x")


def live_tiles(batch: dict[str, np.ndarray]) -> np.ndarray:
    """Each row's live share of its causal tiles. Padding is one more segment."""
    segments, columns = batch["segment_ids"], np.arange(0, batch["positions"].shape[1], TILE)
    padding = np.count_nonzero(segments, axis=1)[:, None]
    starts = np.where(segments[:, ::TILE], columns - batch["positions"][:, ::TILE], padding)
    return (columns // TILE - starts // TILE + 1).sum(axis=1) / (columns // TILE + 1).sum()
