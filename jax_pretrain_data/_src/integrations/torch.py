"""The same batches for PyTorch, so that a JAX run can be checked against a torch one."""

import operator
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from jax_pretrain_data._src.core.errors import ConfigError, import_extra
from jax_pretrain_data._src.core.spec import Batch, Spec
from jax_pretrain_data._src.loader.dataset import Loader
from jax_pretrain_data._src.loader.graph import Graph
from jax_pretrain_data._src.loader.iterator import LoaderIterator
from jax_pretrain_data._src.loader.placement import Placement, TokenAxes
from jax_pretrain_data._src.order.schedule import BatchShape

if TYPE_CHECKING:
    import torch
else:
    torch = import_extra("torch", "torch")


class TorchLoader(torch.utils.data.IterableDataset):
    """This rank's contiguous share of each batch, as tensors, with integers as int64.

    Each iteration starts at the loaded state, or else at step 0. A `DataLoader` needs `batch_size=None`.

    Args:
        loader: Its `sharding`, if any, is ignored. It must have no `host`.
        rank: By default `torch.distributed`'s, or 0 without a process group. Likewise `world_size`.
        sequence_shards: This many consecutive ranks share rows and split their tokens.
    """

    def __init__(
        self, loader: Loader, rank: int | None = None, world_size: int | None = None, sequence_shards: int = 1
    ) -> None:
        distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        if not distributed and (rank is None) != (world_size is None) and (rank, world_size) != (None, 1):
            raise ConfigError("rank: without a process group, give both rank and world_size, or neither.")
        if rank is None:
            rank = torch.distributed.get_rank() if distributed else 0
        if world_size is None:
            world_size = torch.distributed.get_world_size() if distributed else 1
        if not 0 <= rank < world_size:
            raise ConfigError(f"rank: {rank} is not one of the {world_size} ranks, from 0.")
        if sequence_shards < 1 or world_size % sequence_shards:
            raise ConfigError(f"sequence_shards: {sequence_shards} must divide world_size, {world_size}.")
        run, given = loader._graph.run, loader._graph.placement
        if given.row_shards > 1 and not given.sharding:
            raise ConfigError(
                "host: rank and world_size decide a TorchLoader's rows. Remove it from the loader."
            )
        placement = _RankPlacement(rank, world_size, sequence_shards)
        placement.check_batch_sizes(run.settings)
        self._graph = Graph(run, placement)
        self._start = self._next = 0
        # Workers set this, since nothing else tells their parent that it no longer sees the batches.
        self._has_workers = torch.zeros((), dtype=torch.bool).share_memory_()

    def __len__(self) -> int:
        """The steps that an iteration gives."""
        return max(0, self._graph.run.schedule.length() - self._start)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[dict[str, "torch.Tensor"]]:
        worker = torch.utils.data.get_worker_info()
        self._has_workers.fill_(worker is not None)
        self._next = self._start
        return self._in_worker(worker.id, worker.num_workers) if worker else self._in_threads()

    def _in_threads(self) -> Iterator[dict[str, "torch.Tensor"]]:
        batches = LoaderIterator(self._graph, step=self._start)
        try:
            for batch in batches:
                self._next += 1
                yield batch
        finally:
            batches.close()

    def _in_worker(self, worker: int, workers: int) -> Iterator[dict[str, "torch.Tensor"]]:
        # A `DataLoader` takes from its workers in turn, which puts the steps back in order.
        return map(self._graph.batch, range(self._start + worker, len(self._graph.source), workers))

    def state_dict(self, step: int | None = None) -> dict[str, Any]:
        """The same state as a JAX iterator's `get_state()`.

        Args:
            step: How many batches the run has consumed, from its very start. It is needed under a
                `DataLoader` with workers, whose batches this object never sees.
        """
        if step is None and self._has_workers:
            raise ConfigError(
                "step: worker processes read the batches, so this object cannot tell how far the run is. "
                "Call state_dict(step=the number of batches consumed)."
            )
        if (step := self._next if step is None else operator.index(step)) < 0:
            raise ConfigError(f"step: got {step}, but it counts the batches consumed, from 0.")
        return self._graph.checkpoints.state(step)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Sets where iterations start. Call it before a `DataLoader` starts its workers."""
        self._start = self._next = self._graph.checkpoints.restore(state)
        self._has_workers.fill_(False)


class _RankPlacement(Placement):
    """The share that `Loader(host=...)` gives, cut further along its tokens, as tensors."""

    sequence_key = "sequence_shards"
    sequence_shards: int

    def __init__(self, rank: int, world_size: int, sequence_shards: int) -> None:
        row_shard, self._token_shard = divmod(rank, sequence_shards)
        super().__init__(world_size // sequence_shards, [row_shard], "the ranks' row shards")
        self.sequence_shards = sequence_shards

    def check_tokens(self, spec: Spec) -> None:
        if self.sequence_shards > 1 and not any(map(spec.token_axis, spec.fields)):
            raise ConfigError(
                f"sequence_shards: it is {self.sequence_shards}, but no field of {list(spec.fields)} runs "
                "over tokens. Keep input_ids or segment_ids in the rows, or set it to 1."
            )
        super().check_tokens(spec)

    def place(self, batch: Batch, token_axes: TokenAxes, shape: BatchShape) -> dict[str, Any]:
        own = {
            name: np.split(batch[name], self.sequence_shards, axis)[self._token_shard]
            for name, axis in token_axes.items()
            if axis
        }
        fields = super().place(batch | own, token_axes, shape)
        return {name: _tensor(name, field) for name, field in fields.items()}


def _tensor(name: str, field: np.ndarray) -> "torch.Tensor":
    if field.dtype.name == "bfloat16":  # NumPy has it only through an extension, which torch does not read.
        return torch.from_numpy(np.ascontiguousarray(field).view(np.int16)).view(torch.bfloat16)
    is_pixels = name in ("images", "patches") and field.dtype == np.uint8
    is_bounds = name.startswith("cu_seq_lens")  # FlashAttention takes them only as int32.
    widen = field.dtype.kind in "iu" and not is_pixels and not is_bounds
    return torch.from_numpy(np.require(field, np.int64 if widen else None, ["C", "W"]))
