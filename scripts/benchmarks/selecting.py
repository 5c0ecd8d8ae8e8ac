"""What `where`, `holdout`, `sample`, `exclude` and `find` cost, in batches of 256 x 2048 on one CPU device.
Documents have about 700 tokens, and their scores are independent, so that few kept records are neighbours.

`where` and `holdout` run on Parquet files of token ids, which are read from the token cache. `holdout` is
compared with a `sample` of the same size. The other rates and `find` use 10^7 documents: 100 hard links to
one Megatron corpus. The `exclude` file names a random tenth of them, so nearly every batch blanks dozens. A
new threshold is timed on 10^7 records of four tokens each, in ten Parquet files whose tokens and scores are
cached, from making the `Loader` to its first batch. `find` is timed with its kernels compiled.
"""

import json
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
import pyarrow.parquet

import jax_pretrain_data as jpd
from benchmarks.corpora import MEAN_LENGTH, VOCABULARY, document_lengths, random_corpus, written
from benchmarks.harness import call
from benchmarks.loaders import LENGTH, MILLIONS, causal_config
from benchmarks.starts import Config
from benchmarks.tasks import Figure, Rate, Size, Task

SCORED_DOCUMENTS, RECORDS, LINKS, STEPS = 200_000, 10**7, 100, 10**6
_FILES = 10


def tasks(data: Path, size: Size) -> list[Task]:
    def rate(source: dict[str, Any], **more: Any) -> Rate:
        arguments = {"config": _config(source), "per_batch": MILLIONS, "on_device": True}
        return Rate("loaders.steady_rate", arguments, **more)

    def task(name: str, source: dict[str, Any], keys: dict[str, Any], target: float) -> Task:
        without = rate(source, name="The same without that key", target=target)
        return Task(name, "M tokens/s", rate(source | keys), references=[without])

    count = size.of(SCORED_DOCUMENTS)
    scored = _scored(data / f"scored-{count}", document_lengths(count))
    linked, documents = _linked(data, size)
    entries, listed = _exclude_file(data, documents)
    sampled = rate(scored | {"sample": [0, 1 / 3]}, name="The same with `sample` instead", target=1)
    return [
        task("`where` keeps a third", scored, {"where": {"score": {"min": 2 / 3}}}, 0.5),
        Task(
            "`holdout` keeps a third", "M tokens/s", rate(scored | {"holdout": 2 / 3}), references=[sampled]
        ),
        task("`sample` keeps a third, read in place", linked, {"sample": [0, 1 / 3]}, 0.5),
        task(f"`exclude` has {entries:,} entries", linked, {"exclude": listed}, 0.91),
    ]


def figures(data: Path, size: Size) -> Iterator[Figure]:
    records = size.of(RECORDS)
    scored = _scored(data / f"short-{records}", np.full(records, 4))
    seconds = call("selecting.new_threshold", source=scored)
    yield Figure(f"A new threshold for {records:,} records", seconds, "s", at_most=5)
    linked, documents = _linked(data, size)
    steps = size.of(STEPS)
    for method, keys in {"concat": {}, "best_fit": {"overlong": "split"}}.items():
        config = _config(linked, packing={"method": method, "length": LENGTH, **keys}, steps=steps)
        seconds = call("selecting.first_find", config=config, record=documents // 2)
        yield Figure(f"`find` over {steps:,} steps, {method}", seconds, "s", at_most=1)
    entries, listed = _exclude_file(data, documents)
    first, later = call("selecting.added_to_starts", source=linked, keys={"exclude": listed})
    yield Figure(f"What {entries:,} `exclude` entries add to the first start after an edit", first, "s")
    yield Figure("What they add to a later start", later, "s")


def _config(source: dict[str, Any], **keys: Any) -> Config:
    allow = ["duplicate_files"] if source["format"] == "megatron" else []  # Its files are links.
    return causal_config([], sources={"corpus": source}, allow=allow, **keys)


def _scored(folder: Path, lengths: np.ndarray) -> dict[str, Any]:
    def write(partial: Path) -> None:
        rng = np.random.default_rng(0)
        for number, own in enumerate(np.array_split(lengths, _FILES)):
            ids = np.resize(rng.integers(VOCABULARY, size=1 << 12, dtype=np.int32), own.sum())
            columns = {
                "input_ids": pyarrow.ListArray.from_arrays(np.append(0, own.cumsum()).astype(np.int32), ids),
                "score": rng.random(len(own), np.float32),
            }
            pyarrow.parquet.write_table(pyarrow.table(columns), partial / f"{number}.parquet")

    return {"format": "arrow", "path": str(written(folder, write))}


def _linked(data: Path, size: Size) -> tuple[dict[str, Any], int]:
    """The source, and the documents in each of its files."""
    documents = size.of(RECORDS // LINKS)

    def write(folder: Path) -> None:
        random_corpus(folder / "0", documents * MEAN_LENGTH)
        for number in range(1, LINKS):
            for suffix in (".bin", ".idx"):
                os.link(folder / f"0{suffix}", folder / f"{number}{suffix}")

    return {"format": "megatron", "path": str(written(data / f"linked-{documents}", write))}, documents


def _exclude_file(data: Path, documents: int) -> tuple[int, str]:
    count = LINKS * documents // 10

    def write(folder: Path) -> None:
        chosen = np.random.default_rng(0).choice(LINKS * documents, count, replace=False).tolist()
        entries = ({"file": f"{one // documents}.bin", "record": one % documents} for one in chosen)
        (folder / "entries.jsonl").write_text("".join(json.dumps(one) + "\n" for one in entries))

    return count, str(written(data / f"exclude-{count}", write) / "entries.jsonl")


def _first_batch_seconds(config: Config) -> float:
    started = time.perf_counter()
    jpd.Loader(**config).batch(0)
    return time.perf_counter() - started


def new_threshold(source: dict[str, Any]) -> float:
    _first_batch_seconds(_config(source | {"where": {"score": {"min": 0.9}}}))
    return _first_batch_seconds(_config(source | {"where": {"score": {"min": 2 / 3}}}))


def added_to_starts(source: dict[str, Any], keys: dict[str, Any]) -> list[float]:
    _, without = (_first_batch_seconds(_config(source)) for _ in range(2))
    return [_first_batch_seconds(_config(source | keys)) - without for _ in range(2)]


def first_find(config: Config, record: int) -> float:
    """A toy run first compiles the kernels, as only a machine's first `find` has to."""
    jpd.Loader(**config | {"sources": {"toy": [[1, 2]]}}).find("toy", "toy", 0, stop=1)
    loader = jpd.Loader(**config)
    started = time.perf_counter()
    places = loader.find("corpus", "57.bin", record)
    seconds = time.perf_counter() - started
    if not places or not all(
        record in [span.record for span in loader.trace(step)[row]] for step, row in places
    ):
        raise RuntimeError(f"`find` gave {places}, but the traces disagree.")
    return seconds
