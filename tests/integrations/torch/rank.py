"""One of two gloo ranks: saves its share of two steps of every recipe, and its state after them."""

import itertools
import sys

import torch

import jax_pretrain_data as jpd
from jax_pretrain_data.torch import TorchLoader

if __name__ == "__main__":
    folder, rank, *recipes = sys.argv[1:]
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=int(rank), world_size=2)
    results = {}
    for recipe in recipes:
        shards = 2 if "sequence_parallel" in recipe else 1
        share = TorchLoader(jpd.Loader.from_config(f"configs/{recipe}.yaml"), sequence_shards=shards)
        results[recipe] = list(itertools.islice(share, 2)), share.state_dict()
    gathered = [None, None]
    torch.distributed.all_gather_object(gathered, results)
    if rank == "0":
        torch.save(gathered, f"{folder}/gathered.pt")
    torch.distributed.destroy_process_group()
