"""Which rows of a batch this host builds, and how they become its part of the global arrays."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jax_pretrain_data._src.core.counting import divide_up
from jax_pretrain_data._src.core.errors import ConfigError, quoted
from jax_pretrain_data._src.core.spec import Batch, Spec
from jax_pretrain_data._src.loader.settings import Settings
from jax_pretrain_data._src.order.schedule import BatchShape

TokenAxes = Mapping[str, int | None]


class Placement:
    """This one gives a host whole batches as NumPy arrays. Subclasses give it a share.

    Args:
        shards: Those of the `row_shards` equal slices of every accumulation step that this host holds.
        shards_are: What the slices are, for messages.
    """

    has_devices = False
    sharding: NamedSharding | None = None
    sequence_shards: int | None = None  # how many ways token axes are split; None without a sharding
    sequence_key = "sharding"  # the key that says so

    def __init__(self, row_shards: int = 1, shards: Sequence[int] = (0,), shards_are: str = "") -> None:
        self.row_shards = row_shards
        self._shards = list(shards)
        self._shards_are = shards_are
        self.rows = functools.cache(functools.partial(rows_of_shards, self._shards, row_shards))

    def check_batch_sizes(self, settings: Settings) -> None:
        """Every shard of every accumulation step must hold whole micro-batches."""
        for key, shape in settings.batch_shapes():
            factors = {
                self._shards_are: self.row_shards,
                "accumulation_steps": shape.accumulation_steps or 1,
                "micro_batch.size": settings.micro_batch_size,
            }
            if shape.rows % (unit := math.prod(factors.values())):
                why = " x ".join(f"{name} ({factor})" for name, factor in factors.items() if factor > 1)
                raise ConfigError(
                    f"{key}batch_size: {shape.rows} is not divisible by {why}. "
                    f"Use a multiple of {unit}, such as {divide_up(shape.rows, unit) * unit}."
                )

    def check_tokens(self, spec: Spec) -> None:
        split = [name for name in spec.fields if spec.token_axis(name)]
        if split and spec.length and self.sequence_shards and spec.length % self.sequence_shards:
            raise ConfigError(
                f"{self.sequence_key}: it splits tokens {self.sequence_shards} ways, but {split[0]} has "
                f"{spec.length} a row. Make the length a multiple of {self.sequence_shards}."
            )

    def sharding_of(self, token_axis: int | None, accumulation_steps: int | None) -> NamedSharding | None:
        return None

    def place(self, batch: Batch, token_axes: TokenAxes, shape: BatchShape) -> dict[str, Any]:
        """The fields in `token_axes` as they are delivered, given this host's `rows` of them."""
        return {name: split_accumulation(batch[name], shape) for name in token_axes}


def rows_of_shards(shards: list[int], row_shards: int, shape: BatchShape) -> np.ndarray:
    """The rows of a batch that some of its `row_shards` shards hold.

    >>> rows_of_shards([1], 2, BatchShape(8, accumulation_steps=2)).tolist()
    [2, 3, 6, 7]
    """
    return np.arange(shape.rows).reshape(shape.accumulation_steps or 1, row_shards, -1)[:, shards].reshape(-1)


def split_accumulation(local: np.ndarray, shape: BatchShape) -> np.ndarray:
    steps = shape.accumulation_steps
    return local.reshape(steps, len(local) // steps, *local.shape[1:]) if steps else local


class MeshPlacement(Placement):
    """The sharding's first entry applies to the row axis of every field, and its second to token axes."""

    has_devices = True
    sharding: NamedSharding

    def __init__(self, sharding: NamedSharding) -> None:
        if not isinstance(sharding, NamedSharding):
            raise ConfigError(
                f"sharding: got {quoted(sharding)}, but it must be a NamedSharding, such as "
                "NamedSharding(mesh, PartitionSpec('data')), or None for NumPy arrays."
            )
        self.sharding, self.mesh = sharding, sharding.mesh
        self._plan = functools.cache(self._make_plan)
        self._row_entry, self._token_entry, *others = (*sharding.spec, None, None)
        if any(others):
            raise ConfigError(
                f"sharding: {sharding.spec} has more than two entries. Give those of rows and tokens."
            )
        row_shards = self._count(self._row_entry)
        self.sequence_shards = self._count(self._token_entry)
        # Asking the sharding is what keeps permuted devices, and model axes that span hosts, right.
        held = self.sharding_of(None, None).addressable_devices_indices_map((row_shards,)).values()
        if not (shards := sorted({index[0].start or 0 for index in held if index})):
            raise ConfigError(
                "sharding: its mesh has no device of this process. Make the loader only where it has."
            )
        super().__init__(row_shards, shards, "the mesh's row shards")

    def _count(self, entry: str | tuple[str, ...] | None) -> int:
        axes = (entry,) if isinstance(entry, str) else entry or ()
        return math.prod(self.sharding.mesh.shape[axis] for axis in axes)

    def sharding_of(self, token_axis: int | None, accumulation_steps: int | None) -> NamedSharding:
        if token_axis == 1 and not accumulation_steps and len(self.sharding.spec) <= 2:
            return self.sharding
        entries = [None, self._row_entry] if accumulation_steps else [self._row_entry]
        if token_axis and self._token_entry:
            entries += [None] * (token_axis - 1) + [self._token_entry]
        return NamedSharding(
            self.sharding.mesh, PartitionSpec(*entries), memory_kind=self.sharding.memory_kind
        )

    def place(self, batch: Batch, token_axes: TokenAxes, shape: BatchShape) -> dict[str, Any]:
        # A guard is there to catch transfers that nobody meant. These are what the loader is for.
        with jax.transfer_guard_host_to_device("allow"):
            return {name: self._place(batch[name], shape, axis) for name, axis in token_axes.items()}

    def _place(self, local: np.ndarray, shape: BatchShape, token_axis: int | None) -> jax.Array:
        whole, sharding, to_local = self._plan(local.shape, shape.accumulation_steps, token_axis)
        local = split_accumulation(local, shape)
        return jax.make_array_from_callback(whole, sharding, lambda index: local[to_local(index)])

    def _make_plan(
        self, local: tuple[int, ...], accumulation_steps: int | None, token_axis: int | None
    ) -> tuple[tuple[int, ...], NamedSharding, Callable[[Any], tuple[slice, ...]]]:
        """A field's global shape and sharding, and where each device's index lies in the local array."""
        leading = (accumulation_steps,) if accumulation_steps else ()
        axis = len(leading)
        per_shard = local[0] // (accumulation_steps or 1) // len(self._shards)
        firsts = {shard * per_shard: number * per_shard for number, shard in enumerate(self._shards)}

        def to_local(index: tuple[slice, ...]) -> tuple[slice, ...]:
            first = firsts[index[axis].start or 0]
            return (*index[:axis], slice(first, first + per_shard), *index[axis + 1 :])

        whole = (*leading, per_shard * self.row_shards, *local[1:])
        return whole, self.sharding_of(token_axis, accumulation_steps), to_local
