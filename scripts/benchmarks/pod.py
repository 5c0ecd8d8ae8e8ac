"""Hosts of a pod of 512, under default settings, read shuffled GPT rows of 8,192 tokens from a minimal S3
server on the same machine. Its latency is log-normal, with a median of 45 ms and a 99th percentile of 500 ms,
and every 5,000th request hangs for 10 s. Each host is a process with a `Loader(host=(i, 512))`, and sleeps
0.4 s for each of 350 steps. Eight hosts of 4 rows run at once, so that several of their requests hang, and
then two hosts of 64 rows. Lost time is that of the worst host, from its first batch to the end of its last
step. The server counts the requests, which are compared with the ranges that the batches need.

The pod in lockstep is a model. At each step it waits for the longest of 512 draws from all the waits in
`next()` that were measured. The first 10 steps, in which all hosts fill their queues at the same time, count
once, each with its longest wait. No real cloud or pod is involved.
"""

import concurrent.futures
import contextlib
import functools
import json
import math
import random
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import jax_pretrain_data as jpd
from benchmarks.corpora import document_lengths, hollow_corpus
from benchmarks.harness import Worker
from benchmarks.loaders import causal_config
from benchmarks.slow_store import slow_store
from benchmarks.tasks import Figure, Size, Task

POD, LENGTH, DOCUMENTS = 512, 8192, 4_000_000
STEPS, FIRST_STEPS, STEP_SECONDS = 350, 10, 0.4
HOSTS_BY_ROWS = {4: 8, 64: 2}
MEDIAN, PERCENTILE_99, HANG_SECONDS, HANGS_EVERY = 0.045, 0.5, 10, 5000


def tasks(data: Path, size: Size) -> list[Task]:
    return []


def figures(data: Path, size: Size) -> Iterator[Figure]:
    hollow_corpus(data / "corpus/tokens", document_lengths(size.of(DOCUMENTS)))
    steps = max(size.of(STEPS), FIRST_STEPS + 2)
    for rows, hosts in HOSTS_BY_ROWS.items():
        runs, requests, hangs = _run_hosts(data, size.of(hosts), rows, steps)
        lost = max(run["seconds"] for run in runs) / (steps * STEP_SECONDS) - 1
        extra = requests / sum(run["ranges"] for run in runs) - 1
        in_lockstep = lockstep_wait(np.array([run["waits"] for run in runs]), POD) / (steps * STEP_SECONDS)
        store = f"a store with slow and hanging requests, {rows} rows a host"
        yield Figure(f"Time that a host loses to {store}", 100 * lost, "%", at_most=2, headline=rows == 64)
        yield Figure("Extra requests", 100 * extra, "%", at_most=5)
        yield Figure("Requests that hung", hangs, "", at_least=3)
        name = f"Time that {POD} hosts in lockstep lose to {store} (modelled)"
        yield Figure(name, 100 * in_lockstep, "%", at_most=5, headline=rows == 64)


def lockstep_wait(waits: np.ndarray, pod: int) -> float:
    """The expected total wait of `pod` hosts, given a row of waits for each host that was measured.

    >>> lockstep_wait(np.array([[1] * FIRST_STEPS + [0, 4]]), pod=2)  # 10, and twice 3/4 of 4
    16.0
    """
    first, later = waits[:, :FIRST_STEPS], waits[:, FIRST_STEPS:]
    chance_to_be_longest = np.diff(np.linspace(0, 1, later.size + 1) ** pod)
    return float(first.max(axis=0).sum() + later.shape[1] * chance_to_be_longest @ np.sort(later, axis=None))


def heavy_tail(request: int) -> float:
    """The latency of the server's n-th request."""
    if request % HANGS_EVERY == HANGS_EVERY // 2:
        return HANG_SECONDS
    sigma = math.log(PERCENTILE_99 / MEDIAN) / statistics.NormalDist().inv_cdf(0.99)
    return random.Random(request).lognormvariate(math.log(MEDIAN), sigma)


def _run_hosts(data: Path, hosts: int, rows: int, steps: int) -> tuple[list[dict[str, Any]], int, int]:
    """Each host's result, how many requests they made for their batches, and how many of those hung."""
    with contextlib.ExitStack() as stack:
        store = stack.enter_context(slow_store(data, heavy_tail))
        workers = [stack.enter_context(Worker()) for _ in range(hosts)]
        pool = stack.enter_context(concurrent.futures.ThreadPoolExecutor(hosts))
        config = causal_config(["s3://corpus/tokens"], batch_size=POD * rows, steps=steps + 1)
        config |= {"packing": {"method": "concat", "length": LENGTH}, "storage": store.storage}

        def on_each_host(function: str) -> list[Any]:
            def call(number: int) -> Any:
                return workers[number].call(function, config=config, host=number * POD // hosts)

            return list(pool.map(call, range(hosts)))

        on_each_host("pod.start")
        before = store.counts.requests
        runs = on_each_host("pod.train")
        numbers = range(before + 1, store.counts.requests + 1)
    return runs, len(numbers), sum(heavy_tail(number) >= HANG_SECONDS for number in numbers)


@functools.cache
def _loader(config: str, host: int) -> jpd.Loader:
    return jpd.Loader(**json.loads(config), host=(host, POD))


def start(config: dict[str, Any], host: int) -> None:
    """Opens the sources and compiles the kernels, which hosts that share two cores cannot do in step."""
    _loader(json.dumps(config), host).batch(config["steps"] - 1)


def train(config: dict[str, Any], host: int) -> dict[str, Any]:
    batches = iter(_loader(json.dumps(config), host))
    before, waits = batches.metrics()["requests"], []
    next(batches)
    started = time.perf_counter()
    for _ in range(config["steps"] - 1):
        time.sleep(STEP_SECONDS)
        asked = time.perf_counter()
        next(batches)
        waits.append(time.perf_counter() - asked)
    seconds = time.perf_counter() - started
    return {"seconds": seconds, "waits": waits, "ranges": batches.metrics()["requests"] - before}
