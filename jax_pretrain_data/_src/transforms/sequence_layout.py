"""`kind: sequence_layout`."""

import dataclasses
import functools
from typing import Literal

import numpy as np

from jax_pretrain_data._src.core.errors import ConfigError
from jax_pretrain_data._src.core.options import Size
from jax_pretrain_data._src.core.spec import FOLLOWING, Batch, Spec, is_private, standard
from jax_pretrain_data._src.storage import buffers
from jax_pretrain_data._src.transforms.base import Bound, TransformContext
from jax_pretrain_data._src.transforms.layout_kernels import (
    document_zigzag_order,
    striped_order,
    zigzag_order,
)
from jax_pretrain_data._src.transforms.one_row import MapTransform
from jax_pretrain_data._src.transforms.requirements import require_tokens


@dataclasses.dataclass(frozen=True, kw_only=True)
class SequenceLayout(MapTransform):
    """Reorders each row's tokens so that `shards` equal slices of it carry equal causal attention work.

    Every per-token field moves, so make targets first. `positions` and `segment_ids` then say where
    each token came from.

    Attributes:
        layout: `zigzag` gives each shard an early and a late chunk of the row, and `striped` every
            `shards`-th token. `document_zigzag` zigzags each segment, which balances packed rows.
        shards: How many ways the token axis is split.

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
        """One order for all rows, or one for each that counts along the rows joined."""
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
