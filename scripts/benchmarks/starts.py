"""What a start costs, for a fresh process to measure."""

import contextlib
from typing import Any

import jax

import jax_pretrain_data as jpd
from benchmarks.loaders import one_device
from benchmarks.timing import cpu_seconds, measure

Config = dict[str, Any]


def first_batch(config: Config, state: dict[str, Any] | None = None) -> dict[str, float]:
    """A start or resume, its first batch and a `get_state()`."""
    opened = []  # Closing the iterator waits for the batches that it builds ahead, so it outlives the timing.

    def start() -> None:
        batches = iter(jpd.Loader(**config, sharding=one_device()))
        opened.append(batches)
        if state:
            batches.set_state(state)
        jax.block_until_ready(next(batches))
        batches.get_state()

    cost = measure(start)
    opened[0].close()
    return cost


def cpu_seconds_to_first_batch(config: Config) -> float:
    """All that this process has used by then, its imports included."""
    with contextlib.closing(iter(jpd.Loader(**config, sharding=one_device()))) as batches:
        jax.block_until_ready(next(batches))
        return cpu_seconds()


def state_at(config: Config, step: int) -> dict[str, Any]:
    """The state of a run that has come that far."""
    with contextlib.closing(iter(jpd.Loader(**config))) as batches:
        next(batches)
        return batches.get_state() | {"step": step, "rows": step * config["batch_size"]}
