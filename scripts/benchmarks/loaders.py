"""Our loader, as the sections set it up and time it."""

import contextlib
import functools
import inspect
import json
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jax_pretrain_data as jpd
from benchmarks.timing import batches_per_second

BATCH, LENGTH = 256, 2048
MILLIONS = BATCH * LENGTH / 1e6  # of tokens in a batch
FIVE_FIELDS = "five token fields"


def causal_config(paths: list[Any], **keys: Any) -> dict[str, Any]:
    """GPT rows from a Megatron source at each path."""
    return {
        "sources": {
            f"corpus{number}": {"format": "megatron", "path": path} for number, path in enumerate(paths)
        },
        "packing": {"method": "concat", "length": LENGTH},
        "transforms": [{"kind": "next_token"}],
        "batch_size": BATCH,
        **keys,
    }


def new_loader(**config: Any) -> jpd.Loader:
    """A `Loader` on any commit. One that has no `allow` key has no checks to turn off either."""
    if "allow" not in inspect.signature(jpd.sources.Megatron).parameters:
        config.pop("allow", None)
    return jpd.Loader(**config)


def one_device() -> NamedSharding:
    return NamedSharding(Mesh(np.array(jax.devices()[:1]), ("data",)), PartitionSpec("data"))


def steady_rate(seconds: float, config: dict[str, Any], per_batch: float, on_device: bool = False) -> float:
    """The rate of an endless loader whose batches each hold `per_batch` of the task's unit."""
    with contextlib.closing(iter(_opened(json.dumps(config), on_device))) as batches:
        return per_batch * batches_per_second(batches, seconds)


@functools.cache
def _opened(config: str, on_device: bool) -> jpd.Loader:
    return new_loader(**json.loads(config), sharding=one_device() if on_device else None)
