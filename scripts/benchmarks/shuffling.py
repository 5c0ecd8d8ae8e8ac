"""`packing.shuffle_documents`, on the corpora and batches of [gpt](#gpt). Plain `concat` reads a row at once,
and here has all its lengths in memory. With shuffled documents a row reads its part of the cached order, and
then each of its four or so documents. megatron-core shuffles documents too. No index is timed.

Starts are those of [scale](#scale), from disk. The resume is at step 10^7, which on 10^8 documents is about
75 epochs in. Neighbours are counted in 20 batches, from 20 files that stand for 20 topics of equal size.
"""

import dataclasses
import itertools
from collections.abc import Iterator
from pathlib import Path

import jax_pretrain_data as jpd
from benchmarks import gpt, scale
from benchmarks.corpora import document_lengths, hollow_corpus
from benchmarks.loaders import BATCH, LENGTH, causal_config
from benchmarks.starts import state_at
from benchmarks.tasks import WORKER_COUNTS, Figure, Rate, Size, Task

SHUFFLED = {"method": "concat", "length": LENGTH, "shuffle_documents": True}
FILES, TOPICS, STEPS = 100, 20, 20


def tasks(data: Path, size: Size) -> list[Task]:
    def task(name: str, sources: gpt.Sources, *peers: Rate) -> Task:
        plain = dataclasses.replace(gpt.ours(sources), name="Plain `concat`", target=0.5)
        return Task(name, "M tokens/s", gpt.ours(sources, packing=SHUFFLED), peers, [plain])

    one_file = gpt.one_file(data, size)
    blend = {"data_path": one_file[0], "samples": 10**6, "length": LENGTH, "batch_size": BATCH}
    peer = Rate("megatron_peer.token_rate", blend, "megatron-core", "megatron", WORKER_COUNTS, target=10)
    return [
        task("Shuffled documents from one file", one_file, peer),
        task(f"Shuffled documents from {gpt.SOURCES} sources of {gpt.FILES} files", gpt.mixture(data, size)),
    ]


def figures(data: Path, size: Size) -> Iterator[Figure]:
    yield from _starts(data, size)
    lengths = document_lengths(size.of(50_000))
    files = [hollow_corpus(data / f"topics/{topic}", lengths) for topic in range(TOPICS)]
    config = causal_config([files], allow=["duplicate_files"])
    yield Figure("Neighbours that share a topic by chance", 100 / TOPICS, "%")
    yield Figure(
        "With shuffled documents", _sharing_a_file(jpd.Loader(**config | {"packing": SHUFFLED})), "%"
    )
    yield Figure("With plain `concat`", _sharing_a_file(jpd.Loader(**config)), "%")


def _starts(data: Path, size: Size) -> Iterator[Figure]:
    documents = size.of(scale.DOCUMENTS_IN_A_FILE)
    with scale.linked_megatron(data, 1, documents).on_disk(packing=SHUFFLED) as config:
        jpd.Loader(**config | {"cache": "auto"})
        small = scale.start_cost(size, config)
    with scale.linked_megatron(data, FILES, documents).on_disk(packing=SHUFFLED) as config:
        prepared, large = scale.prepare_cost(config), scale.start_cost(size, config)
        resumed = scale.start_cost(size, config, state_at(config, scale.RESUMED_STEP))
    yield Figure(f"Prepare {FILES * documents:,} shuffled documents", prepared["seconds"], "s")
    yield Figure("Its peak memory", prepared["peak"], "MB", at_most=2000)
    yield Figure("Start on them", large["seconds"], "s", at_most=2)
    yield Figure("Resume on them", resumed["seconds"], "s", at_most=2)
    more = large["peak"] - small["peak"]
    yield Figure(f"The start's peak memory, less that on {documents:,} documents", more, "MB", at_most=50)


def _sharing_a_file(loader: jpd.Loader) -> float:
    """The percentage of neighbouring documents that are from one file."""
    pairs = [pair for step in range(STEPS) for row in loader.trace(step) for pair in itertools.pairwise(row)]
    return 100 * sum(one.file == other.file for one, other in pairs) / len(pairs)
