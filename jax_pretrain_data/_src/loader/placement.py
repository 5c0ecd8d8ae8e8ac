"""Which rows of a batch this host builds, and the arrays in which it delivers them.

Each accumulation step of a batch is cut into equal *row shards*, and a host holds some of them. `Placement`
delivers those rows as NumPy arrays. `MeshPlacement` asks a sharding which rows they are, and makes them this
host's part of global `jax.Array`s.
"""

import contextlib
import functools
import math
import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jax_pretrain_data._src.core.counting import divide_up
from jax_pretrain_data._src.core.errors import ConfigError, quoted
from jax_pretrain_data._src.core.spec import Batch, Spec
from jax_pretrain_data._src.loader.settings import Settings
from jax_pretrain_data._src.order.schedule import BatchShape

TokenAxes = Mapping[str, int | None]  # for each field, its axis that runs over tokens


class Placement:
    """Delivers a host's rows as NumPy arrays. By default the host has the whole batch.

    Args:
        shards: Which of the `row_shards` this host holds.
        shards_are: What messages call the row shards.
    """

    sharding: NamedSharding | None = None
    sequence_shards: int | None = None  # how many ways token axes are split; None without a sharding
    sequence_key = "sharding"  # the key that says so

    def __init__(self, row_shards: int = 1, shards: Sequence[int] = (0,), shards_are: str = "") -> None:
        self.row_shards, self._shards, self._shards_are = row_shards, tuple(shards), shards_are

    def rows(self, shape: BatchShape) -> np.ndarray:
        """The rows of a batch that this host builds.

        >>> Placement(row_shards=2, shards=[1]).rows(BatchShape(8, accumulation_steps=2)).tolist()
        [2, 3, 6, 7]
        """
        return _rows_of_shards(self._shards, self.row_shards, shape)

    def rows_delivered(self, shape: BatchShape) -> int:
        """How many rows the arrays of a batch have."""
        return len(self.rows(shape))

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
        return {name: _split_accumulation(batch[name], shape) for name in token_axes}


@functools.lru_cache(maxsize=64)
def _rows_of_shards(shards: tuple[int, ...], row_shards: int, shape: BatchShape) -> np.ndarray:
    return np.arange(shape.rows).reshape(shape.accumulation_steps or 1, row_shards, -1)[:, shards].reshape(-1)


def _split_accumulation(local: np.ndarray, shape: BatchShape) -> np.ndarray:
    steps = shape.accumulation_steps
    return local.reshape(steps, len(local) // steps, *local.shape[1:]) if steps else local


class MeshPlacement(Placement):
    """The sharding's first entry applies to the row axis of every field, and its second to token axes."""

    sharding: NamedSharding

    def __init__(self, sharding: NamedSharding) -> None:
        if not isinstance(sharding, NamedSharding):
            raise ConfigError(
                f"sharding: got {quoted(sharding)}, but it must be a NamedSharding, such as "
                "NamedSharding(mesh, PartitionSpec('data')), or None for NumPy arrays."
            )
        self.sharding = sharding
        self._layout = functools.cache(self._find_layout)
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

    def __reduce__(self) -> tuple[Any, ...]:
        return MeshPlacement, (self.sharding,)

    def rows_delivered(self, shape: BatchShape) -> int:
        return shape.rows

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
        whole, sharding, to_local = self._layout(local.shape, shape.accumulation_steps, token_axis)
        local = _split_accumulation(local, shape)
        return jax.make_array_from_callback(whole, sharding, lambda index: local[to_local(index)])

    def _find_layout(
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


def placement_of(sharding: NamedSharding | None, host: tuple[int, int] | None) -> Placement:
    """The placement that these arguments of `Loader` ask for."""
    if host is None:
        return Placement() if sharding is None else MeshPlacement(sharding)
    if sharding is not None:
        raise ConfigError(
            "host: it says which rows this host builds, as `sharding` does. Keep one of the two."
        )
    match host:
        case (numbers.Integral(), numbers.Integral()) if 0 <= host[0] < host[1]:
            return Placement(int(host[1]), [int(host[0])], "the number of hosts")
    raise ConfigError(f"host: got {quoted(host)}, but it must be (index, count), with 0 <= index < count.")


@contextlib.contextmanager
def default_jax_settings(mesh: Any) -> Iterator[None]:
    """For the loader's programs, which run in the trainer's thread but must not depend on its settings."""
    with (
        jax.set_mesh(mesh),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
        jax.transfer_guard("allow"),
    ):
        yield
