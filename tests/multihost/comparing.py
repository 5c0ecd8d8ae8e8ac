"""What each of two processes meets when loaders compare them unasked. The second is the one that departs."""

import json
import sys
import threading
from pathlib import Path
from unittest import mock

import grain
import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jax_pretrain_data as jpd
import train
from jax_pretrain_data._src.loader import hosts


class Counting(grain.transforms.Map):
    def __init__(self):
        self.rows = 0

    def map(self, row):
        self.rows += 1
        return row


def outcome(batches):
    try:
        next(batches)
    except StopIteration:
        return "end"
    except jpd.ConfigError as error:
        return str(error)
    return "batch"


def record(folder, is_odd, exchanges):
    def loader(web="whole", **keys):
        sources = {"web": {"format": "text", "path": folder / web, **keys.pop("own", {})}, "mine": ["x"] * 9}
        usual = {"tokenizer": {"path": "bytes"}, "packing": {"method": "none", "length": 2}, "batch_size": 2}
        usual |= {"weights": {"web": 1, "mine": 1}, "steps": 4}
        sharding = NamedSharding(Mesh(np.array(jax.devices()), ("data",)), PartitionSpec("data"))
        return jpd.Loader(sources=sources, sharding=sharding, **usual | keys)

    def restored(loader, state):
        (batches := iter(loader)).set_state(state)
        return batches

    said, lacking = {}, "part" if is_odd else "whole"

    quiet = loader(transforms=[Counting()])
    for _ in range(1 + is_odd):
        quiet.batch(0), quiet.trace(1), quiet.warmup_batch(), next(iter(quiet.as_map_dataset()))
    (batches := iter(quiet)).start_prefetch()
    said["exchanges before next"] = len(exchanges)
    with jax.disable_jit():
        said["alike"] = [outcome(batches), outcome(batches), outcome(iter(quiet.map(dict)))]
    said["exchanges"] = list(exchanges)

    plain = iter(loader())
    states = [plain.get_state(), *(plain.get_state() for _ in plain)]
    said["file"] = outcome(batches := iter(loader(lacking)))
    if is_odd:  # Nobody answers it, so it must not ask again.
        said["again"] = [outcome(batches), batches.get_state()["step"]]
    said["mapped"] = outcome(iter(loader(lacking).map(dict).random_map(lambda batch, rng: batch, seed=0)))
    said["restored"] = outcome(restored(loader(), states[2]))
    said["restored apart"] = outcome(restored(loader(), states[2 + is_odd]))
    said["no steps left"] = outcome(restored(loader(), states[4]))
    said["more steps"] = outcome(restored(loader(steps=4 + is_odd), states[4]))
    retired = [{"step": 2, "weights": {"web": 0, "mine": 1}}]
    said["retired"] = outcome(restored(loader("gone" if is_odd else "whole", stages=retired), states[2]))
    said["source allowed"] = outcome(iter(loader(lacking, own={"allow": ["unchecked_hosts"]})))

    asked, allowed = loader(), loader(lacking, allow=["unchecked_hosts"])
    asked.check_hosts()
    if is_odd:
        said["alone"] = [outcome(iter(asked)), outcome(iter(allowed))]
    try:
        allowed.check_hosts()
    except jpd.ConfigError as error:
        said["allowed, but asked"] = str(error)
    return said


def main(folder):
    train.connect()
    exchanges, exchange = [], hosts._exchange

    def noting_thread(*given):
        exchanges.append(threading.current_thread().name)
        return exchange(*given)

    with mock.patch.object(hosts, "_exchange", noting_thread):
        said = record(folder, jax.process_index() == 1, exchanges)
    (folder / f"{jax.process_index()}.json").write_text(json.dumps(said))


if __name__ == "__main__":
    main(Path(train.FLAGS(sys.argv)[1]))
