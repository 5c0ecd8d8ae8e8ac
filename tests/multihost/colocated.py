"""What one process records of colocated loaders. Run as a script, it is one of two."""

import json
import pickle
import sys
from pathlib import Path

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jax_pretrain_data as jpd
import train
from tests.multihost.worker import local_shards
from tests.support import numbered_documents

STOP = 2
CASES = {
    "stages": {
        "packing": {"method": "concat", "length": 8},
        "stages": [{"step": 3, "length": 16}, {"step": 5, "batch_size": 4}],
        "steps": 7,
        "allow": ["restart_epoch"],
    },
    "padded": {"packing": {"method": "none", "length": 32}, "epochs": 1, "accumulation_steps": 2},
}


def write_data(folder):
    lines = [json.dumps({"input_ids": ids}) for ids in numbered_documents(range(2, 29))]
    (folder / "data.jsonl").write_text("\n".join(lines))


def loader(folder, case, **keys):
    usual = {"batch_size": 8, "transforms": [{"kind": "next_token"}], "cache_dir": folder / "cache"}
    sources = {"data": {"format": "json", "path": folder / "data.jsonl"}}
    return jpd.Loader(sources=sources, **usual | CASES[case] | keys)


def permuted():
    """With two processes, each has half of every row."""
    devices = np.array(jax.devices())[[3, 1, 2, 0]].reshape(2, 2)
    return NamedSharding(Mesh(devices, ("data", "sequence")), PartitionSpec("data", "sequence"))


def by_rows():
    return NamedSharding(Mesh(np.array(jax.devices())[::-1], ("data",)), PartitionSpec("data"))


def record(folder, case):
    """The steps before `STOP`, and then the others, both on the permuted mesh and resumed on another."""
    first = loader(folder, case, sharding=permuted(), colocated=True)
    batches = iter(first)
    straight = [next(batches) for _ in range(STOP)]
    resumed = iter(loader(folder, case, sharding=by_rows(), colocated=True))
    resumed.set_state(batches.get_state())
    straight += batches
    rest = list(resumed)
    plain = loader(folder, case, sharding=permuted())
    for step, batch in enumerate(straight):
        assert {name: field.sharding for name, field in batch.items()} == {
            name: spec.sharding for name, spec in plain.spec(step).items()
        }
    runs = {"straight": straight, "resumed": straight[:STOP] + rest, "alone": [first.batch(0)]}
    return {name: [local_shards(batch) for batch in run] for name, run in runs.items()}


if __name__ == "__main__":
    folder = Path(train.FLAGS(sys.argv)[1])
    train.connect()
    results = {case: record(folder, case) for case in CASES}
    (folder / f"{jax.process_index()}.pickle").write_bytes(pickle.dumps(results))
