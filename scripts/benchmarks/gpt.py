"""200M uint16 tokens in documents of about 700, shuffled into batches of 256 x 2048. They lie in one Megatron
file, or in 40 sources of 25 files with equal weights. All loaders read the same files, and no index or plan
is timed. Ours gives all five token fields as `jax.Array`s on one CPU device.

Grain gives the same fields on the same device. It is strongest with `.batch()` of row numbers and then one
NumPy `map`, and each run checks that it then gives our batches bit for bit, from one file in stored order.
Its row numbers come from its own `shuffle` and `mix`, or, faster, from one NumPy permutation of all rows. It
also runs per example, and with its own packers. OLMo-core and megatron-core run with their fastest settings,
and stop at torch tensors; OLMo-core's hold only the ids, and a mask where it packs whole documents. In a
mixture, the peers that cut rows leave out the end of each file. Where documents stay whole, those longer than
a row are split, and padding counts as tokens.

Levanter reads a copy in its own format, which is written and read into its memory cache untimed. It runs its
default block shuffle, its mixture and its `DataLoader`. It is strongest with only the ids, as `jax.Array`s,
leaving out the step that makes each row's weights and segments. LitData too reads an untimed copy, with its
`TokensLoader`, and gives only ids. nanoGPT's loop over `np.memmap` keeps its map and stays in NumPy, both of
which make it faster. It gives ids and targets, and knows nothing of documents.

Ours plans its rows of whole documents untimed, so its peers may pack beforehand too. Those "over packed rows"
read one file that holds an epoch of our rows. Only Grain's own packer works while it is timed.
"""

import concurrent.futures
import dataclasses
import functools
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import jax_pretrain_data as jpd
from benchmarks.corpora import (
    END,
    MEAN_LENGTH,
    VOCABULARY,
    document_lengths,
    hollow_corpus,
    random_corpus,
    written,
)
from benchmarks.grain_peer import digest
from benchmarks.harness import call
from benchmarks.loaders import BATCH, FIVE_FIELDS, LENGTH, MILLIONS, causal_config, one_device
from benchmarks.tasks import WORKER_COUNTS, Figure, Rate, Size, Task
from benchmarks.timing import CORES, batches_per_second, private_megabytes

TOKENS, SOURCES, FILES, SMALL_FILES = 200_000_000, 40, 25, 2000
SHORT_BATCH, SHORT_LENGTH = 1000, 64
BEST_FIT = {"method": "best_fit", "length": LENGTH, "overlong": "split"}
TWO_FIELDS = "ids and targets"

_UNIT = "M tokens/s"
_SHAPE = {"batch_size": BATCH, "length": LENGTH, "end": END}
_THREAD_COUNTS = [{"threads": count} for count in (0, CORES, 2 * CORES)]

Sources = list[list[str]]  # the prefixes of each source's files


def tasks(data: Path, size: Size) -> list[Task]:
    single, several = one_file(data, size), mixture(data, size)
    for number in range(size.of(SMALL_FILES)):
        random_corpus(data / f"small/{number}", 40_000, seed=number)
    prefix, weights = single[0][0], {f"corpus{number}": 1 for number in range(SOURCES)}
    concat, best_fit = ours(single), ours(single, packing=BEST_FIT)
    blend = {"data_path": [prefix], "samples": 10**6, "length": LENGTH, "batch_size": BATCH}
    return [
        Task(
            "GPT rows from one file",
            _UNIT,
            concat,
            peers=[
                *_grain_by_the_batch(single),
                _grain("Grain per example", "per_row", single, target=20),
                _grain("Grain's ConcatThenSplitIterDataset", "concat", single),
                _olmo(single),
                _levanter(single),
                nanogpt(prefix, target=1.5),
                _litdata(single),
                Rate(
                    "megatron_peer.token_rate",
                    blend,
                    "megatron-core",
                    "megatron",
                    WORKER_COUNTS,
                    15,
                    "four token fields",
                ),
            ],
            references=[
                _numpy("Limit: a bare NumPy gather of the ids", "gather", prefix),
                Rate("gpt.copy_rate", {}, "Limit: copying the output bytes on all cores"),
            ],
            check=functools.partial(check_grain, prefix),
            headline=True,
        ),
        Task(
            f"GPT rows from {SOURCES} sources of {FILES} files",
            _UNIT,
            ours(several, weights=weights),
            peers=[
                *_grain_by_the_batch(several),
                _olmo(several, target=8),
                _levanter(several),
                _litdata(several),
            ],
            references=[dataclasses.replace(concat, name="Ours from one file", target=0.5)],
            headline=True,
        ),
        Task(
            "Whole documents (best_fit) from one file",
            _UNIT,
            best_fit,
            _whole_document_peers(data / "packed", single),
        ),
        Task(
            f"Whole documents (best_fit) from {SOURCES} sources of {FILES} files",
            _UNIT,
            ours(several, weights=weights, packing=BEST_FIT),
            peers=_whole_document_peers(data / "packed_mixture", several, target=8),
            references=[dataclasses.replace(best_fit, name="Ours from one file", target=0.5)],
            headline=True,
        ),
        Task(
            f"GPT rows from one source of {size.of(SMALL_FILES):,} small files",
            _UNIT,
            ours([data / "small"]),
        ),
        Task("GPT rows from one file, as NumPy arrays", _UNIT, ours(single, on_device=False)),
        _short_rows(prefix),
    ]


def figures(data: Path, size: Size) -> Iterator[Figure]:
    for tokens in (size.of(TOKENS), size.of(10 * TOKENS)):
        prefix = hollow_corpus(data / f"hollow_{tokens}", document_lengths(tokens // MEAN_LENGTH))
        megabytes = call("gpt.memory", prefix=prefix, steps=size.of(1000))
        name = f"Most private memory in {size.of(1000):,} steps, {tokens // 10**6:,}M tokens"
        yield Figure(name, megabytes, "MB", at_most=1000)


def one_file(data: Path, size: Size) -> Sources:
    return [[random_corpus(data / "corpus", size.of(TOKENS))]]


def mixture(data: Path, size: Size) -> Sources:
    file_tokens = max(size.of(TOKENS) // (SOURCES * FILES), 10 * LENGTH)
    return [
        [
            random_corpus(data / f"mixture/{source}/{file}", file_tokens, source * FILES + file)
            for file in range(FILES)
        ]
        for source in range(SOURCES)
    ]


def ours(paths: list[Any], on_device: bool = True, **keys: Any) -> Rate:
    arguments = {"config": causal_config(paths, **keys), "per_batch": MILLIONS, "on_device": on_device}
    return Rate("loaders.steady_rate", arguments, gives=FIVE_FIELDS)


def _grain(name: str, pipeline: str, sources: Sources, target: float | None = None, **more: Any) -> Rate:
    arguments = {"pipeline": pipeline, "sources": sources, **_SHAPE, **more}
    return Rate("grain_peer.token_rate", arguments, name, "grain", _THREAD_COUNTS, target, FIVE_FIELDS)


def _grain_by_the_batch(sources: Sources) -> list[Rate]:
    return [
        _grain("Grain with NumPy batches", "batched", sources, permuted=True),
        _grain("Grain with NumPy batches and its own shuffle", "batched", sources),
    ]


def nanogpt(prefix: str, target: float | None = None, **keys: Any) -> Rate:
    return dataclasses.replace(_numpy("nanoGPT's loop", "nanogpt", prefix, **keys), target=target)


def _numpy(name: str, loop: str, prefix: str, **keys: Any) -> Rate:
    shape = {"dtype": "<u2", "batch_size": BATCH, "length": LENGTH}
    arguments = {"loop": loop, "path": f"{prefix}.bin", **shape, **keys}
    return Rate("numpy_peers.token_rate", arguments, name, gives=TWO_FIELDS)


def _litdata(sources: Sources) -> Rate:
    paths = [f"{prefix}.bin" for files in sources for prefix in files]
    arguments = {"paths": paths, "batch_size": BATCH, "length": LENGTH}
    return Rate("litdata_peer.token_rate", arguments, "LitData", "litdata", WORKER_COUNTS, gives="ids")


def packed_rows(folder: Path, sources: Sources) -> str:
    """The prefix of a file that holds an epoch of our rows of whole documents."""

    def write(partial: Path) -> None:
        loader = jpd.Loader(**causal_config(sources, packing=BEST_FIT, transforms=[], epochs=1))
        with (partial / "rows.bin").open("wb") as out:
            for batch in loader:
                batch["input_ids"][batch["row_mask"]].astype(np.uint16).tofile(out)

    return str(written(folder, write) / "rows")


def _whole_document_peers(folder: Path, sources: Sources, target: float | None = None) -> list[Rate]:
    packed = packed_rows(folder, sources)
    row_loaders = [nanogpt(packed, is_packed=True), _litdata([[packed]]), _grain_by_the_batch([[packed]])[0]]
    return [
        *(dataclasses.replace(rate, name=f"{rate.name} over packed rows") for rate in row_loaders),
        _grain("Grain's FirstFitPackIterDataset", "first_fit", sources),
        _olmo(sources, packed=True, target=target),
    ]


def _olmo(sources: Sources, packed: bool = False, target: float | None = None) -> Rate:
    paths = [f"{prefix}.bin" for files in sources for prefix in files]
    arguments = {"paths": paths, "packed": packed, "vocabulary": VOCABULARY, **_SHAPE}
    gives = "ids and a mask" if packed else "ids"
    return Rate("olmo_peer.token_rate", arguments, "OLMo-core", "olmo", WORKER_COUNTS, target, gives)


def _levanter(sources: Sources) -> Rate:
    settings = [
        {"ids_only": True, "fetch": 2},
        {"ids_only": True, "fetch": 32},
        {"ids_only": False, "fetch": 2},
    ]
    arguments = {"sources": sources, **_SHAPE}
    return Rate("levanter_peer.token_rate", arguments, "Levanter", "levanter", settings, gives="ids")


def check_grain(prefix: str, venv: str | None = "grain", steps: int = 4) -> None:
    loader = jpd.Loader(**causal_config([prefix], shuffle=False))
    expected = [digest(loader.batch(step)) for step in range(steps)]
    for pipeline in ("batched", "per_row"):
        theirs = call(
            "grain_peer.digests", venv=venv, pipeline=pipeline, prefix=prefix, steps=steps, **_SHAPE
        )
        if theirs != expected:
            raise RuntimeError(f"Grain's {pipeline} pipeline does not give our batches.")


def _short_rows(prefix: str) -> Task:
    """Where the cost of each batch shows, rather than that of each token."""
    packing = {"method": "concat", "length": SHORT_LENGTH}
    config = causal_config([prefix], packing=packing, transforms=[], batch_size=SHORT_BATCH)
    config["sources"]["corpus0"]["records"] = [0, 10_000]
    return Task(
        f"Batches of {SHORT_BATCH:,} rows of {SHORT_LENGTH} tokens, as NumPy arrays",
        "batches/s",
        Rate("loaders.steady_rate", {"config": config, "per_batch": 1}),
        references=[Rate("gpt.gather_rate", {"prefix": prefix}, "Limit: a bare NumPy gather of their ids")],
    )


def gather_rate(seconds: float, prefix: str) -> float:
    tokens = np.fromfile(f"{prefix}.bin", np.uint16, 10_000 * MEAN_LENGTH)
    table = tokens[: len(tokens) // SHORT_LENGTH * SHORT_LENGTH].reshape(-1, SHORT_LENGTH)
    picks = itertools.cycle(np.random.default_rng(0).integers(len(table), size=(100, SHORT_BATCH)))
    return batches_per_second((table[rows].astype(np.int32) for rows in picks), seconds)


def copy_rate(seconds: float) -> float:
    def copy(_: int) -> float:
        source = np.ones((5, BATCH, LENGTH), np.int32)
        targets = itertools.cycle([np.ones_like(source) for _ in range(2)])
        return batches_per_second((np.copyto(target, source) for target in targets), seconds)

    with concurrent.futures.ThreadPoolExecutor(CORES) as pool:
        return sum(pool.map(copy, range(CORES))) * MILLIONS


def memory(prefix: str, steps: int) -> float:
    return max(
        private_megabytes() for _ in jpd.Loader(**causal_config([prefix], steps=steps), sharding=one_device())
    )
