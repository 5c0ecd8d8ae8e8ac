"""`kind: sequence_layout`: reorders tokens for context parallelism.

A layout is a permutation of a row's columns. Of W sequence shards, the r-th holds the r-th of W equal slices.
"""

import dataclasses
import functools
from typing import Literal

import numpy as np

from jax_pretrain_data._src.core.compiling import kernel
from jax_pretrain_data._src.core.errors import ConfigError
from jax_pretrain_data._src.core.options import Size
from jax_pretrain_data._src.core.spec import FOLLOWING, Batch, Spec, is_private, standard
from jax_pretrain_data._src.storage import buffers
from jax_pretrain_data._src.transforms.base import Bound, MapTransform, TransformContext, require_tokens


@dataclasses.dataclass(frozen=True, kw_only=True)
class SequenceLayout(MapTransform):
    """Reorders each row's tokens so that its `shards` slices have equal causal attention work.

    Every per-token field moves, so make targets first.

    Attributes:
        layout: `zigzag` gives each shard an early and a late chunk, `document_zigzag` does so within each
            segment, and `striped` deals tokens in turn.
        shards: How many ways the sharding splits the token axis.

    >>> row = SequenceLayout(layout="zigzag", shards=2).map({"input_ids": [1, 2, 3, 4, 5, 6, 7, 8]})
    >>> row["input_ids"].tolist(), row["positions"].tolist()
    ([1, 2, 7, 8, 3, 4, 5, 6], [0, 1, 6, 7, 2, 3, 4, 5])
    """

    layout: Literal["zigzag", "striped", "document_zigzag"]
    shards: Size

    def bind(self, spec: Spec, context: TransformContext) -> Bound:
        if context.sequence_shards not in (None, self.shards):
            raise ConfigError(
                f"shards: it is {self.shards}, but the sharding splits tokens {context.sequence_shards} "
                "ways. Make them equal; the sharding's second entry names the mesh axis for tokens."
            )
        if spec.layout:
            raise ConfigError("kind: there are two sequence_layout transforms. Keep one.")
        require_tokens(spec, "input_ids", *{"segment_ids"} & spec.fields.keys(), fix="Set `packing`.")
        if FOLLOWING in spec and "targets" not in spec and not context.in_loader:
            # Nothing tells a later step of a user's own pipeline that the tokens have moved.
            raise ConfigError("kind: these rows have no targets yet. Make them before SequenceLayout.")
        (length,) = spec.shape("input_ids")
        unit = 2 * self.shards if self.layout == "zigzag" else self.shards
        if length % unit:
            raise ConfigError(
                f"shards: {self.layout} on {self.shards} shards needs a row length that is a multiple of "
                f"{unit}, but rows have {length} tokens. Set packing.length to {(length // unit + 1) * unit}."
            )
        if "positions" not in spec:  # Once tokens have moved, nothing else tells where they were.
            spec = spec.with_fields(standard("positions"))
        reorder = functools.partial(self._reorder, _token_axes(spec))
        return Bound(dataclasses.replace(spec, layout=self.layout), reorder)

    def _reorder(self, token_axes: dict[str, int], batch: Batch) -> Batch:
        segment_ids = batch["segment_ids"] if "segment_ids" in batch else np.ones_like(batch["input_ids"])
        if "positions" not in batch:
            batch["positions"] = _positions(segment_ids)
        order = self._order(np.ascontiguousarray(segment_ids, np.int32))
        return {
            name: _take(batch[name].swapaxes(1, axis), order).swapaxes(1, axis)
            for name, axis in token_axes.items()
        }

    def _order(self, segment_ids: np.ndarray) -> np.ndarray:
        """The columns to take: one order for all rows, or one for each row, as flat indices."""
        if self.layout != "document_zigzag":
            order_of = zigzag_order if self.layout == "zigzag" else striped_order
            return order_of(segment_ids.shape[1], self.shards)
        order = buffers.empty(segment_ids.shape, np.intp)
        document_zigzag_order(segment_ids, self.shards, order)
        return order


def _positions(segment_ids: np.ndarray) -> np.ndarray:
    columns = np.arange(segment_ids.shape[1], dtype=np.int32)
    starts = np.maximum.accumulate(columns * (segment_ids != np.roll(segment_ids, 1, axis=1)), axis=1)
    return np.where(segment_ids != 0, columns - starts, 0)


def _token_axes(spec: Spec) -> dict[str, int]:
    for name in spec.inferred & spec.fields.keys():
        if spec.length in spec.shape(name)[1:]:
            raise ConfigError(
                f"kind: sequence_layout cannot tell which axes of {name!r}, of shape {spec.shape(name)}, "
                f"run over the {spec.length} tokens. Give it just one such axis, the first, or make it after "
                "sequence_layout."
            )
    return {name: axis for name in spec.fields if not is_private(name) and (axis := spec.token_axis(name))}


def _take(field: np.ndarray, order: np.ndarray) -> np.ndarray:
    out = buffers.empty(field.shape, field.dtype)
    # The default mode would fill a temporary first. No index is out of range.
    if order.ndim == 1:
        return field.take(order, axis=1, out=out, mode="clip")
    return field.reshape(order.size, *field.shape[2:]).take(order, axis=0, out=out, mode="clip")


def zigzag_order(length: int, shards: int) -> np.ndarray:
    """Gives each shard an early and a late chunk, so that causal work is even.

    >>> zigzag_order(8, shards=2).tolist()
    [0, 1, 6, 7, 2, 3, 4, 5]
    """
    chunks = np.arange(length).reshape(2 * shards, -1)
    return np.concatenate([chunks[:shards], chunks[: shards - 1 : -1]], axis=1).reshape(-1)


def striped_order(length: int, shards: int) -> np.ndarray:
    """Deals the tokens to the shards in turn.

    >>> striped_order(8, shards=2).tolist()
    [0, 2, 4, 6, 1, 3, 5, 7]
    """
    return np.arange(length).reshape(-1, shards).T.reshape(-1)


@kernel
def document_zigzag_order(segment_ids: np.ndarray, shards: int, order: np.ndarray) -> None:
    """Zigzags each segment on its own, with no padding. `order` counts along the rows joined.

    A segment's first tokens, which are its cheapest, are spare: as many as leave the others a whole
    number of chunks. A row's spare tokens are dealt to the shards in turn, in order of cost. Each shard
    thus gets the same number of tokens, and the same number of attended pairs to within `2 * shards`.

    >>> order = np.empty((1, 10), np.int64)
    >>> document_zigzag_order(np.array([[1, 1, 1, 1, 2, 2, 2, 2, 2, 0]], np.int32), 2, order)
    >>> order.reshape(2, 5).tolist()
    [[0, 3, 5, 8, 9], [1, 2, 4, 6, 7]]
    """
    length, chunks = segment_ids.shape[1], 2 * shards
    bounds, filled = np.empty(length + 1, np.int64), np.empty(shards, np.int64)
    for row in range(len(segment_ids)):
        segments, out, first = segment_ids[row], order[row], row * length
        runs = _find_runs(segments, bounds)
        turns = _first_turns(segments, bounds[: runs + 1], chunks)
        for shard in range(shards):
            filled[shard] = shard * (length // shards)
        for run in range(runs):
            token = bounds[run]
            size, spare = divmod(bounds[run + 1] - token, chunks)
            for position in range(spare):
                cost = position + 1 if segments[token] else 0
                shard = turns[cost] % shards
                out[filled[shard]] = first + token
                turns[cost], filled[shard], token = turns[cost] + 1, filled[shard] + 1, token + 1
            for chunk in range(chunks if size else 0):
                shard = min(chunk, chunks - 1 - chunk)
                places = out[filled[shard] : filled[shard] + size]
                for i in range(len(places)):
                    places[i] = first + token + i
                filled[shard], token = filled[shard] + size, token + size


@kernel
def _find_runs(values: np.ndarray, bounds: np.ndarray) -> int:
    """Writes the bounds of the runs of equal values, and returns how many runs there are."""
    runs = bounds[0] = 0
    for i in range(1, len(values)):
        if values[i] != values[i - 1]:
            runs += 1
            bounds[runs] = i
    bounds[runs + 1] = len(values)
    return runs + 1


@kernel
def _first_turns(segments: np.ndarray, bounds: np.ndarray, chunks: int) -> np.ndarray:
    """For each cost, how many spare tokens cost less. A token costs the keys it sees; padding, nothing."""
    counts = np.zeros(chunks + 1, np.int64)
    for run in range(len(bounds) - 1):
        for position in range((bounds[run + 1] - bounds[run]) % chunks):
            counts[position + 2 if segments[bounds[run]] else 1] += 1
    return np.cumsum(counts)
