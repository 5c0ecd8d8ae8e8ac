"""100,000 records of `input_ids` and `labels` in an Arrow file, with log-normal lengths (median 403, 55M
tokens), packed into shuffled batches of 128 x 4096. Padding is not counted. Ours gives all five token fields
as NumPy arrays, and is timed from making the `Loader` to the end of an epoch.

The first epoch counts the one-off costs of both sides. Ours starts with an empty cache: it hashes the file,
checks every token, plans the rows and builds every batch. TRL's `pack_dataset` maps the file and makes a
table of unpadded rows in memory. It is measured alone, which gives no shuffle and no batches, and with its
collator under a `DataLoader`. Later epochs count neither side's: ours finds its cache, and TRL collates its
table. Grain has no one-off step; it shuffles, packs and batches records that are already in memory, and makes
no targets.

A plan is timed as making a `Loader` whose length index is cached; LightBinPack gets a ready list of lengths.
"""

import functools
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

import jax_pretrain_data as jpd
from benchmarks.corpora import hollow_corpus, real_data, written
from benchmarks.harness import call
from benchmarks.loaders import FIVE_FIELDS
from benchmarks.tasks import WORKER_COUNTS, Figure, Rate, Size, Task
from benchmarks.timing import CORES, lowest, measure, repeated

RECORDS, BATCH, LENGTH = 100_000, 128, 4096
_BINS = (128, 1024)  # of Grain's packer
_COLLATED = "ids, labels and positions"


def tasks(data: Path, size: Size) -> list[Task]:
    path = _records(data, size)
    ours, theirs = {"path": path}, {"path": path, "length": LENGTH, "batch_size": BATCH}
    # No record is overlong, so `bfd_split` gives the same rows as the default, and skips a slow slice.
    packings = [{"strategy": "bfd"}, {"strategy": "bfd_split"}, {"strategy": "bfd_split", "processes": CORES}]
    bins = [{"bins": count} for count in _BINS]
    planned = size.of(10**6)
    return [
        Task(
            "Packed fine-tuning records, first epoch",
            "M tokens/s",
            Rate("sft.first_epoch_rate", ours, gives=FIVE_FIELDS),
            peers=[
                Rate(
                    "trl_peer.packing_rate",
                    {"path": path, "length": LENGTH},
                    "TRL's pack_dataset alone",
                    "trl",
                    packings,
                    target=6,
                    gives="a table of rows, no batches",
                ),
                Rate(
                    "trl_peer.first_epoch_rate",
                    theirs,
                    "TRL's pack_dataset and collator",
                    "trl",
                    WORKER_COUNTS[:2],
                    gives=_COLLATED,
                ),
            ],
            headline=True,
        ),
        Task(
            "Packed fine-tuning records, later epochs",
            "M tokens/s",
            Rate("sft.later_epoch_rate", ours, gives=FIVE_FIELDS),
            peers=[
                Rate(
                    "trl_peer.later_epoch_rate",
                    theirs,
                    "TRL's collator",
                    "trl",
                    WORKER_COUNTS,
                    gives=_COLLATED,
                ),
                Rate(
                    "grain_peer.first_fit_rate",
                    theirs,
                    "Grain's FirstFitPackIterDataset",
                    "grain",
                    bins,
                    target=15,
                    gives="ids, labels, segments and positions",
                ),
            ],
            headline=True,
        ),
        Task(
            f"Planning the rows of {planned:,} records",
            "M records/s",
            Rate("sft.plan_rate", {"prefix": _only_lengths(data, planned)}),
            peers=[
                Rate(
                    "lightbinpack_peer.plan_rate",
                    {"path": _saved_lengths(data, planned), "length": LENGTH},
                    "LightBinPack's obfd",
                    "lightbinpack",
                    target=1,
                )
            ],
        ),
    ]


def figures(data: Path, size: Size) -> Iterator[Figure]:
    yield from _fills(data, size)
    yield from _plans(data, size)
    yield from _wikipedia(data, size)
    yield from _layouts(data)


def first_epoch_rate(seconds: float, path: str) -> float:
    with tempfile.TemporaryDirectory() as caches:
        return repeated(lambda: _epoch(path, cache_dir=tempfile.mkdtemp(dir=caches)), seconds)


def later_epoch_rate(seconds: float, path: str) -> float:
    _loader(jpd.sources.Arrow(path=path), LENGTH)  # fills the cache
    return repeated(lambda: _epoch(path), seconds)


def _epoch(path: str, **keys: Any) -> float:
    """Its millions of tokens."""
    for _ in _loader(jpd.sources.Arrow(path=path), LENGTH, transforms=[jpd.transforms.NextToken()], **keys):
        pass
    return _token_count(path) / 1e6


@functools.cache
def _token_count(path: str) -> int:
    return sum(len(batch["input_ids"].values) for batch in pa.ipc.open_stream(pa.memory_map(path)))


def _fills(data: Path, size: Size) -> Iterator[Figure]:
    path = str(_records(data, size))
    full_rows = _token_count(path) / LENGTH
    rows = len(_loader(jpd.sources.Arrow(path=path), LENGTH, batch_size=1))
    yield Figure(f"Fill, log-normal lengths at {LENGTH}", 100 * full_rows / rows, "%", at_least=99.9)
    rows = call(
        "grain_peer.first_fit_rows", venv="grain", path=path, batch_size=BATCH, length=LENGTH, bins=max(_BINS)
    )
    yield Figure(f"Fill of Grain, with {max(_BINS):,} bins", 100 * full_rows / rows, "%")
    rows = call("trl_peer.packed_rows", venv="trl", path=path, length=LENGTH)
    yield Figure("Fill of TRL", 100 * full_rows / rows, "%")


def plan_rate(seconds: float, prefix: str) -> float:
    records, plans, spent = len(jpd.sources.Megatron(path=prefix)), 0, 0.0
    while spent < seconds:
        spent += _plan_cost(prefix)["seconds"]
        plans += 1
    return plans * records / spent / 1e6


def _plan_cost(prefix: str) -> dict[str, float]:
    source = jpd.sources.Megatron(path=prefix)
    with tempfile.TemporaryDirectory() as cache:
        _loader(source, LENGTH, method="concat", cache_dir=cache)  # builds the length index
        return measure(lambda: _loader(source, LENGTH, cache_dir=cache))


def plan_cost(prefix: str, warm_up: str) -> dict[str, float]:
    """The best seconds of three plans, and the memory of the first: later ones reuse what it freed."""
    _plan_cost(warm_up)
    costs = [_plan_cost(prefix) for _ in range(3)]
    return {"seconds": lowest(costs)["seconds"], "added": costs[0]["added"]}


def _plans(data: Path, size: Size) -> Iterator[Figure]:
    costs = []
    for count in (size.of(10**6), size.of(10**7)):
        cost = call("sft.plan_cost", prefix=_only_lengths(data, count), warm_up=_only_lengths(data, 2000))
        yield Figure(f"Plan for {count:,} records", cost["seconds"], "s")
        yield Figure("Peak memory of that plan", cost["added"], "MB")
        costs.append(cost)
    small, large = costs
    yield Figure("Time for ten times the records", large["seconds"] / small["seconds"], "x", at_most=12)
    if small["added"]:  # A tiny plan fits in memory that the process already has.
        yield Figure("Memory for ten times the records", large["added"] / small["added"], "x", at_most=12)


def _wikipedia(data: Path, size: Size) -> Iterator[Figure]:
    histogram = np.loadtxt(real_data("lengths/wikipedia_histogram.csv"), np.int64, delimiter=",", skiprows=1)
    lengths = histogram[:, 0].repeat(histogram[:, 1])
    source = jpd.sources.Megatron(path=hollow_corpus(data / "wikipedia", lengths))
    for name, max_segments, target in (("", None, 99.9), (", at most 12 segments", 12, 99.8)):
        rows = len(_loader(source, 512, batch_size=1, max_segments=max_segments))
        yield Figure(f"Fill, Wikipedia at 512{name}", 100 * lengths.sum() / rows / 512, "%", at_least=target)

    def lengths_by_micro_batch(balance: str) -> np.ndarray:
        loader = _loader(source, 512, "none", batch_size=512, micro_batch={"size": 8, "balance": balance})
        return np.array([loader.batch(step)["segment_ids"].sum(axis=1) for step in range(size.of(200))])

    unbalanced = lengths_by_micro_batch("none")
    dealt = -np.sort(-unbalanced).reshape(-1, 8, 64)  # round j gives rank r the sorted row j * 64 + r
    snake = np.where(np.arange(8)[:, None] % 2, dealt, dealt[:, :, ::-1])
    for name, rows, target in (
        ("balance: tokens", lengths_by_micro_batch("tokens"), 1),
        ("unbalanced", unbalanced, None),
        ("MLPerf's round-robin", dealt.transpose(0, 2, 1), None),
        ("NVIDIA's snake", snake.transpose(0, 2, 1), None),
    ):
        excess = _excess(rows.reshape(-1, 64, 8).sum(axis=2)).mean()
        yield Figure(f"Heaviest of 64 micro-batches over the mean, {name}", excess, "%", at_most=target)


def _layouts(data: Path) -> Iterator[Figure]:
    for layout, target in (("document_zigzag", 2), ("zigzag", None), ("striped", None)):
        transforms = [{"kind": "sequence_layout", "layout": layout, "shards": 4}]
        loader = _loader(jpd.sources.Megatron(path=_only_lengths(data, 20_000)), 8192, transforms=transforms)
        pairs = [
            ((batch["positions"] + 1) * (batch["segment_ids"] > 0))[batch["row_mask"]] for batch in loader
        ]
        excess = _excess(np.concatenate(pairs).reshape(-1, 4, 2048).sum(axis=2)).max()
        yield Figure(
            f"Busiest of 4 shards over the mean, worst row of 8192, {layout}", excess, "%", at_most=target
        )


def _excess(work: np.ndarray) -> np.ndarray:
    return 100 * (work.max(axis=1) / work.mean(axis=1) - 1)


def _loader(
    source: Any, length: int, method: str = "best_fit", max_segments: int | None = None, **keys: Any
) -> jpd.Loader:
    packing = jpd.Packing(length=length, method=method, max_segments=max_segments)
    return jpd.Loader(sources={"data": source}, packing=packing, **{"batch_size": BATCH, "epochs": 1, **keys})


def _log_normal(count: int) -> np.ndarray:
    return np.random.default_rng(0).lognormal(6, 0.8, count).astype(np.int64).clip(2, LENGTH)


def _only_lengths(data: Path, count: int) -> str:
    return hollow_corpus(data / f"lengths_{count}", _log_normal(count))


def _saved_lengths(data: Path, count: int) -> Path:
    np.save(data / "lengths.npy", _log_normal(count))
    return data / "lengths.npy"


def _records(data: Path, size: Size) -> Path:
    """An Arrow stream as Hugging Face writes them. The first third of each record is its prompt."""

    def write(folder: Path) -> None:
        rng, schema = np.random.default_rng(1), dict.fromkeys(("input_ids", "labels"), pa.list_(pa.int32()))
        with pa.ipc.new_stream(str(folder / "records.arrow"), pa.schema(schema)) as writer:
            for lengths in _log_normal(size.of(RECORDS)).reshape(-1, 1000):
                bounds = np.append(0, lengths.cumsum()).astype(np.int32)
                ids = rng.integers(0, 128_000, bounds[-1], np.int32)
                in_prompt = np.arange(len(ids)) < (bounds[:-1] + lengths // 3).repeat(lengths)
                columns = [
                    pa.ListArray.from_arrays(bounds, one) for one in (ids, np.where(in_prompt, -100, ids))
                ]
                writer.write(pa.record_batch(columns, names=list(schema)))

    return written(data / "records", write) / "records.arrow"
