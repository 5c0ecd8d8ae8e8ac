"""Shards of known content, and what a loader must make of them."""

import h5py
import numpy as np

import jax_pretrain_data as jpd
from samples import bert

WIDTH = 32
WRITERS = {
    "dense": bert.write_dense,
    "padded": bert.write_padded,
    "varlen": bert.write_varlen,
    "packed": bert.write_packed,
}


def examples(rows, seed=0):
    return bert.make_examples(np.random.default_rng(seed).integers(5, WIDTH + 1, rows), WIDTH, seed=seed)


def write_shards(folder, sizes, layout="padded", **storage):
    """Returns all their examples. Each one's second token is 1000 + its number, and is never masked."""
    whole = examples(sum(sizes))
    whole["input_ids"][:, 1] = 1000 + np.arange(sum(sizes))
    whole["masked_lm_positions"][whole["masked_lm_positions"] == 1] = 2
    repeats = np.diff(whole["masked_lm_positions"], prepend=0) == 0
    whole["masked_lm_ids"][repeats] = np.roll(whole["masked_lm_ids"], 1, axis=1)[repeats]
    for number, stop in enumerate(np.cumsum(sizes)):
        part = {key: values[stop - sizes[number] : stop] for key, values in whole.items()}
        WRITERS[layout](folder / f"{number}.h5", part, **storage)
    return whole


def numbers(batch):
    """The examples of `write_shards` that a batch holds, row by row."""
    return (batch["input_ids"][batch["positions"] == 1] - 1000).tolist()


def loader(path, source=None, **keys):
    """One epoch in stored order, unless `keys` say otherwise."""
    defaults = {
        "batch_size": 64,
        "epochs": 1,
        "shuffle": False,
        "packing": {"method": "none", "length": WIDTH},
    }
    return jpd.Loader(sources={"bert": jpd.sources.BertHdf5(path=path, **(source or {}))}, **defaults | keys)


def read_all(path, count, **keys):
    return loader(path, batch_size=count, **keys).batch(0)


def expected(examples, layout="padded"):
    """The batch that holds `examples`, built a row at a time."""
    real = examples["input_mask"] != 0
    targets, weights = np.zeros(real.shape, np.int32), np.zeros(real.shape, np.float32)
    for row, positions in enumerate(examples["masked_lm_positions"]):
        used = positions[positions > 0]
        targets[row, used], weights[row, used] = examples["masked_lm_ids"][row, : len(used)], 1
    labels = examples["next_sentence_labels"].astype(np.int32)[:, None]
    return {
        "input_ids": examples["input_ids"].astype(np.int32),
        "targets": targets,
        "loss_weights": weights,
        "segment_ids": real.astype(np.int32),
        "positions": (np.arange(real.shape[1]) * real).astype(np.int32),
        "token_type_ids": examples["segment_ids"].astype(np.int32),
        "next_sentence_labels": np.full_like(labels, -1) if layout == "dense" else labels,
        "row_mask": np.ones(len(real), bool),
        "source_ids": np.zeros(len(real), np.int32),
    }


def edit(path, key, row, change):
    """Replaces a stored row with `change` of it."""
    with h5py.File(path, "r+") as file:
        file[key][row] = change(np.array(file[key][row]))


def setting(index, value):
    def change(row):
        row[index] = value
        return row

    return change
