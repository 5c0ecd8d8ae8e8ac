"""The loaders and meshes that every process count must agree on. Each mesh has four devices."""

import collections
from unittest import mock

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jax_pretrain_data as jpd
import samples.bert
import samples.images
from tests.support import ROOT, causal_loader, numbered_documents, write_corpus
from tests.training.support import write_config, write_pairs_and_pictures

# Each mesh's devices by rank, its axes, and the batch's. Of two processes, the first has ranks 0 and 1.
MESHES = {
    "data": ([0, 1, 2, 3], ("data",), ("data",)),
    "permuted": ([3, 0, 2, 1], ("data",), ("data",)),
    "model_in_host": ([[0, 1], [2, 3]], ("data", "model"), ("data",)),
    "model_across_hosts": ([[0, 2], [1, 3]], ("data", "model"), ("data",)),
    "sequence_in_host": ([[0, 1], [2, 3]], ("data", "sequence"), ("data", "sequence")),
    "sequence_across_hosts": ([[3, 0], [1, 2]], ("data", "sequence"), ("data", "sequence")),
    "rows_on_two_axes": ([[0, 1], [2, 3]], ("data", "fsdp"), (("fsdp", "data"),)),
}
# Each loader with the meshes that it is tried on.
CASES = [
    *((loader, mesh) for loader in ("mixture", "accumulated") for mesh in MESHES),
    ("zigzag", "sequence_across_hosts"),
    ("longer_rows", "sequence_across_hosts"),
    ("uneven_shards", "data"),
    ("ten_examples", "data"),
    ("two_rows", "model_across_hosts"),
    ("balanced_bert", "permuted"),
    ("images", "permuted"),
]


def sharding(name):
    ranks, axes, spec = MESHES[name]
    return NamedSharding(Mesh(np.array(jax.devices())[np.array(ranks)], axes), PartitionSpec(*spec))


def write_data(folder):
    write_corpus(folder / "web", numbered_documents([5, 40, 17, 3, 90, 28] * 4))
    write_corpus(folder / "chat", numbered_documents([4, 9, 16, 2, 7, 11] * 5, first=1000))
    (folder / "shards").mkdir()
    for name, count in {"0.txt": 5, "1.txt": 1, "2.txt": 0}.items():
        (folder / "shards" / name).write_text("".join(f"{name} {line}\n" for line in range(count)))
    examples = samples.bert.make_examples(np.random.default_rng(0).integers(5, 65, 200), width=64)
    samples.bert.write_padded(folder / "bert.hdf5", examples, compression="gzip")
    with mock.patch.object(samples.images, "SHARDS", {"images": (2, 10)}):
        samples.images.write(folder)
    write_pairs_and_pictures(folder)
    lines = [f"{number} green bottles hanging on the wall" for number in range(20)]
    write_config(folder, "train", lines, batch_size=2)
    one_a_row = {"method": "none", "length": 16}
    write_config(folder, "eval", ["x" * n for n in range(1, 11)], batch_size=4, epochs=1, packing=one_a_row)


def mixture(folder, sharding, web=None, **keys):
    sources = {
        "web": jpd.sources.Megatron(path=folder / "web", **web or {}),
        "chat": jpd.sources.Megatron(path=folder / "chat", packing={"method": "best_fit"}),
    }
    keys = {"batch_size": 12, "weights": {"web": 2, "chat": 1}, "steps": 8} | keys
    return causal_loader(sources, 16, sharding=sharding, **keys)


def accumulated(folder, sharding):
    stages = [
        {"step": 2, "batch_size": 24, "accumulation_steps": 3, "weights": {"web": 1, "chat": 1}, "skip": 1}
    ]
    return mixture(folder, sharding, batch_size=8, accumulation_steps=2, stages=stages, steps=4)


def zigzag(folder, sharding):
    layout = jpd.transforms.SequenceLayout(layout="document_zigzag", shards=2)
    return mixture(folder, sharding, transforms=[jpd.transforms.NextToken(), layout])


def longer_rows(folder, sharding):
    stages = [{"tokens": 500, "length": 64, "batch_size": 4}]
    web = {
        "sample": [0, 0.8],
        "lengths": {"min": 4},
        "exclude": [{"file": "web.bin", "record": n} for n in (1, 10)],
    }
    return mixture(
        folder, sharding, web, packing={"max_length": 64}, stages=stages, steps=6, allow=["restart_epoch"]
    )


def uneven_shards(folder, sharding):
    source = jpd.sources.Text(path=folder / "shards")
    return causal_loader(source, 16, "none", tokenizer={"path": "bytes"}, epochs=1, sharding=sharding)


def ten_examples(folder, sharding):
    return jpd.Loader.from_config(folder / "eval.yaml", ["batch_size=8"], sharding)


def two_rows(folder, sharding):
    return mixture(folder, sharding, batch_size=2)


def balanced_bert(folder, sharding, balance="tokens"):
    overrides = [
        f"sources.wikipedia.path={folder / 'bert.hdf5'}",
        f"micro_batch.balance={balance}",
        "steps=3",
    ]
    return jpd.Loader.from_config(ROOT / "configs" / "bert_mlperf.yaml", overrides, sharding)


def images(folder, sharding):
    """With random crops, colours, captions and erasing, and filler rows in the last batch."""
    overrides = [f"sources.pairs.path={folder / 'images'}", "batch_size=8", "epochs=1"]
    return jpd.Loader.from_config(ROOT / "configs" / "image_text.yaml", overrides, sharding)


def loader(name, folder, sharding):
    return globals()[name](folder, sharding)


class CountingSource:
    """Record i is the number i."""

    def __init__(self):
        self.reads = collections.Counter()

    def __len__(self):
        return 64

    def __getitem__(self, record):
        self.reads[record] += 1
        return {"record": record}


def rows_read(sharding):
    """The rows of a batch of eight that this process reads, each as often as it does."""
    source = CountingSource()
    loader = jpd.Loader(sources={"rows": source}, batch_size=8, shuffle=False, sharding=sharding)
    source.reads.clear()
    loader.batch(1)
    return sorted(record - 8 for record in source.reads.elements())
