"""Sequences have Wikipedia's lengths and Zipf-distributed ids, in 8 shards of 36,000 for each layout: dense
and contiguous, padded with gzip, and variable-length. Each loader delivers a shuffled epoch in batches of 256
x 512, timed from opening the first shard to the last batch. Ours starts with an empty cache.

The strongest peer reads a shard whole with h5py, and cuts batches from it with NumPy; each of its workers
takes other shards. The per-example peer works as ColossalAI's and MLPerf's loaders do: a torch `DataLoader`
builds and collates a shard's examples one by one. Since it takes each shard on its own, it is timed on one.
Both shuffle only within a shard, and give ids, token types, a mask and labels. Fresh masks come from the
variable-length shards: with NumPy for a batch at a time, or from transformers'
`DataCollatorForLanguageModeling`, which is given tensors that are already in memory. Memory is the peak over
288,000 rows.
"""

import concurrent.futures
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import deflate
import h5py
import numpy as np

import jax_pretrain_data as jpd
from benchmarks.corpora import real_data, written
from benchmarks.harness import call
from benchmarks.loaders import new_loader
from benchmarks.tasks import WORKER_COUNTS, Figure, Rate, Size, Task
from benchmarks.timing import CORES, private_megabytes, repeated
from samples import bert

SHARDS, SHARD_ROWS, BATCH, WIDTH, VOCABULARY = 8, 36_000, 256, 512, 30_522
MASKING = {"mask_id": bert.MASK, "vocab_size": VOCABULARY, "special_ids": [0, bert.CLS, bert.SEP]}


def tasks(data: Path, size: Size) -> list[Task]:
    shards = _shards(data, size)

    def peer(
        function: str, name: str, layout: str, venv: str, target: float | None = None, **more: Any
    ) -> Rate:
        arguments = {"folder": shards / layout, "batch_size": BATCH, "width": WIDTH, **more}
        return Rate(f"bert_peers.{function}", arguments, name, venv, WORKER_COUNTS, target, "BERT's fields")

    def stored_masks(name: str, layout: str, target: float, **more: Any) -> Task:
        peers = [
            peer("numpy_rate", "h5py with NumPy batches", layout, "h5py"),
            peer("per_example_rate", "A per-example DataLoader", layout, "h5py", target),
        ]
        ours = Rate("bert.epoch_rate", {"folder": shards / layout}, gives="BERT's fields")
        return Task(f"BERT from {name} shards", "rows/s", ours, peers, **more)

    arguments = {"folder": shards / "gzip", "rows": SHARDS * size.of(SHARD_ROWS)}
    limit = Rate("bert.inflation_rate", arguments, "Limit: libdeflate alone, on all cores")
    return [
        stored_masks("gzip", "gzip", target=6, references=[limit], headline=True),
        stored_masks("dense", "dense", target=6),
        stored_masks("variable-length", "varlen", target=3),
        Task(
            "BERT with fresh masks",
            "rows/s",
            Rate(
                "bert.epoch_rate",
                {"folder": shards / "varlen", "transforms": [{"kind": "mask_tokens", **MASKING}]},
            ),
            peers=[
                peer("numpy_rate", "h5py with NumPy batches", "varlen", "h5py", masking=MASKING),
                peer("collator_rate", "transformers' collator", "varlen", "trl", target=30),
            ],
        ),
    ]


def figures(data: Path, size: Size) -> Iterator[Figure]:
    shards, steps = _shards(data, size), SHARDS * size.of(SHARD_ROWS) // BATCH
    few, many = (call("bert.memory", folder=shards / name, steps=steps) for name in ("gzip", "many"))
    yield Figure(f"Peak private memory, {SHARDS} gzip shards", few, "MB", at_most=2000)
    yield Figure(f"Peak private memory, {10 * SHARDS} gzip shards", many, "MB", at_most=2000)
    yield Figure("Growth of memory at ten times the shards", many / few, "x", at_most=1.1)
    shares = call("bert.lane_shares", folder=shards / "gzip")
    yield Figure("Bytes inflated by the busiest of 4 hosts, with 8 lanes", 100 * max(shares), "%", at_most=35)


def _shards(data: Path, size: Size) -> Path:
    def write(folder: Path) -> None:
        histogram = real_data("lengths/wikipedia_histogram.csv")
        lengths, counts = np.loadtxt(histogram, np.int64, delimiter=",", skiprows=1).T
        drawn = np.random.default_rng(0).choice(lengths, size.of(SHARD_ROWS), p=counts / counts.sum())
        examples = bert.make_examples(drawn, WIDTH, topics=1, words=VOCABULARY - bert.FIRST_WORD)
        narrow = {key: one.astype(np.int16) if one.itemsize > 1 else one for key, one in examples.items()}
        for name in ("dense", "gzip", "varlen", "many"):
            (folder / name).mkdir()
        bert.write_dense(folder / "dense/0.h5", examples)
        bert.write_padded(folder / "gzip/0.h5", examples, compression="gzip")
        bert.write_varlen(folder / "varlen/0.h5", narrow)
        for layout in ("dense", "gzip", "varlen"):  # Copies, since links would share the processor's caches.
            for number in range(1, SHARDS):
                shutil.copyfile(folder / layout / "0.h5", folder / layout / f"{number}.h5")
        for number in range(10 * SHARDS):
            os.link(folder / f"gzip/{number % SHARDS}.h5", folder / f"many/{number}.h5")

    return written(data / "shards", write)


def _loader(folder: str, source: dict[str, Any] | None = None, **keys: Any) -> jpd.Loader:
    return new_loader(
        sources={"wikipedia": {"format": "bert_hdf5", "path": folder, **(source or {})}},
        packing={"method": "none", "length": WIDTH},
        batch_size=BATCH,
        epochs=1,
        allow=["duplicate_files"],
        **keys,
    )


def epoch_rate(seconds: float, folder: str, **keys: Any) -> float:
    def epoch() -> int:
        loader = _loader(folder, cache_dir=tempfile.mkdtemp(dir=caches), **keys)
        return sum(np.count_nonzero(batch["row_mask"]) for batch in loader)

    with tempfile.TemporaryDirectory() as caches:
        return repeated(epoch, seconds)


def memory(folder: str, steps: int) -> float:
    return max(private_megabytes() for step, _ in enumerate(_loader(folder, steps=steps)) if step % 16 == 0)


def lane_shares(folder: str) -> list[float]:
    """What each of 4 ranks, with a loader of its own, reads in an epoch, as a share of the stored bytes."""
    from jax_pretrain_data.torch import TorchLoader  # Importing torch takes seconds.

    shares = []
    for rank in range(4):
        loader = _loader(folder, {"shuffle_lanes": 8})
        counter = iter(loader)
        before = counter.metrics()["bytes_read"]
        for _ in TorchLoader(loader, rank=rank, world_size=4):
            pass
        shares.append(counter.metrics()["bytes_read"] - before)
    return [share / sum(path.stat().st_size for path in Path(folder).iterdir()) for share in shares]


def inflation_rate(seconds: float, folder: str, rows: int) -> float:
    chunks = []
    for path in Path(folder).iterdir():
        stored = memoryview(path.read_bytes())
        with h5py.File(path) as file:
            for dataset in file.values():
                found: list[Any] = []
                dataset.id.chunk_iter(found.append)
                size = int(np.prod(dataset.chunks)) * dataset.dtype.itemsize
                chunks += [(stored[one.byte_offset :][: one.size], size) for one in found]

    def inflate_share(core: int) -> None:
        for stream, size in chunks[core::CORES]:
            deflate.zlib_decompress(stream, size)

    def inflate_all() -> int:
        list(pool.map(inflate_share, range(CORES)))
        return rows

    with concurrent.futures.ThreadPoolExecutor(CORES) as pool:
        return repeated(inflate_all, seconds)
