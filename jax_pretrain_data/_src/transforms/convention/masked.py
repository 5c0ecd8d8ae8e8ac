"""The fields that masked language models expect, for rows of one segment.

A flat field has upstream's shape after a leading axis of micro-batches, with a fixed capacity in place
of any ragged size. The capacities are those of the varlen fields if the batch has them.
"""

import math
from collections.abc import Callable

import numpy as np

from jax_pretrain_data._src.core.spec import (
    IGNORE,
    PER_TOKEN,
    Batch,
    Field,
    Spec,
)
from jax_pretrain_data._src.storage import buffers
from jax_pretrain_data._src.transforms import varlen
from jax_pretrain_data._src.transforms.base import TransformContext
from jax_pretrain_data._src.transforms.convention.conversion import Conversion
from jax_pretrain_data._src.transforms.convention.labels import labels
from jax_pretrain_data._src.transforms.varlen_kernels import index_nonzero, take_indexed

_PADDLE_MULTIPLE = 8
_PADDLE_BLOCKED = np.float32(-1e9)


def transformers(spec: Spec, context: TransformContext) -> Conversion:
    def convert(batch: Batch) -> Batch:
        fields = {"attention_mask": _real(batch, np.int32), "labels": labels(batch, IGNORE)}
        return fields | _next_sentence(batch, "next_sentence_label", shape=(), ignore=IGNORE)

    made = {"attention_mask": PER_TOKEN, "labels": PER_TOKEN} | _next_sentence_field(
        spec, "next_sentence_label", ()
    )
    return Conversion(
        {"input_ids": "input_ids"}, made, convert, ("next_sentence_labels",), shared=("token_type_ids",)
    )


def colossalai(spec: Spec, context: TransformContext) -> Conversion:
    def convert(batch: Batch) -> Batch:
        return {"input_mask": _real(batch, np.int32), "masked_lm_labels": labels(batch, -1)}

    return _with_token_types(spec, {"input_mask": PER_TOKEN, "masked_lm_labels": PER_TOKEN}, convert)


def mlperf(spec: Spec, context: TransformContext) -> Conversion:
    size = context.micro_batch_size or 1

    def convert(batch: Batch) -> Batch:
        mask, dense = _real(batch, np.int32), labels(batch, 0)
        lengths = mask.sum(axis=1, dtype=np.int32)
        totals = np.zeros((len(mask) // size, size + 1), np.int32)
        np.cumsum(lengths.reshape(-1, size), axis=1, out=totals[:, 1:])
        positions, ids, counts = _flat_targets(batch, dense, size, multiple=1, fill=0)
        if np.count_nonzero(dense) != counts.sum():
            context.checks.report(
                "dropped_labels",
                "marks tokens without a label by 0 in masked_lm_labels, but a masked token has id 0, so a "
                "loss on that field would skip it. Add 0 to mask_tokens' special_ids, or use `paddle`.",
            )
        return {
            "input_mask": mask,
            "masked_lm_labels": dense,
            **_next_sentence(batch, "next_sentence_labels", shape=()),
            "seq_len": lengths,
            "prefix_sum_seq_len": totals,
            "max_seq_len": lengths.reshape(-1, size).max(axis=1, keepdims=True),
            "nonzeros_indices": batch["token_indices"] if "token_indices" in batch else _index(mask, size)[0],
            "num_valid": counts[:, None].astype(np.float32),
            "masked_lm_position": positions,
            "masked_lm_ids": ids,
        }

    targets = _capacity(spec, "target_indices", size)
    made = {
        "input_mask": PER_TOKEN,
        "masked_lm_labels": PER_TOKEN,
        **_next_sentence_field(spec, "next_sentence_labels", ()),
        "seq_len": Field(np.int32),
        "prefix_sum_seq_len": _flat(size + 1),
        "max_seq_len": _flat(1),
        "nonzeros_indices": _flat(_capacity(spec, "token_indices", size)),
        "num_valid": _flat(1, dtype=np.float32),
        "masked_lm_position": _flat(targets),
        "masked_lm_ids": _flat(targets),
    }
    return _with_token_types(spec, made, convert, varlen.FIELDS)


def paddle(spec: Spec, context: TransformContext) -> Conversion:
    size = context.micro_batch_size or 1

    def convert(batch: Batch) -> Batch:
        additive = _real(batch, np.float32)
        np.multiply(np.subtract(1, additive, out=additive), _PADDLE_BLOCKED, out=additive)
        positions, ids, counts = _flat_targets(
            batch, labels(batch, -1), size, multiple=_PADDLE_MULTIPLE, fill=-1
        )
        return {
            "input_mask": additive[:, None, None, :],
            "masked_lm_positions": positions,
            "masked_lm_labels": ids[:, :, None],
            **_next_sentence(batch, "next_sentence_labels", shape=(1,)),
            "masked_lm_scale": counts[:, None].astype(np.float32),
        }

    targets = math.ceil(_capacity(spec, "target_indices", size) / _PADDLE_MULTIPLE) * _PADDLE_MULTIPLE
    made = {
        "input_mask": Field(np.float32, (1, 1, *spec.shape("input_ids"))),  # Every shard needs all keys.
        "masked_lm_positions": _flat(targets),
        "masked_lm_labels": _flat(targets, 1),
        **_next_sentence_field(spec, "next_sentence_labels", (1,)),
        "masked_lm_scale": _flat(1, dtype=np.float32),
    }
    return _with_token_types(spec, made, convert, varlen.FIELDS)


def _with_token_types(
    spec: Spec, made: dict[str, Field], convert: Callable[[Batch], Batch], replaced: tuple[str, ...] = ()
) -> Conversion:
    """These systems call the token types `segment_ids`, and cannot do without them."""
    renamed, replaced = (
        {"input_ids": "input_ids", "segment_ids": "token_type_ids"},
        (*replaced, "next_sentence_labels"),
    )
    if "token_type_ids" in spec:
        return Conversion(renamed, made, convert, replaced)

    def with_zeros(batch: Batch) -> Batch:
        return convert(batch) | {"segment_ids": np.zeros(batch["input_ids"].shape, np.int32)}

    return Conversion(renamed, made | {"segment_ids": PER_TOKEN}, with_zeros, replaced)


def _flat(*shape: int, dtype: type = np.int32) -> Field:
    return Field(dtype, shape, per_micro_batch=True)


def _capacity(spec: Spec, varlen_field: str, size: int) -> int:
    return spec.shape(varlen_field)[0] if varlen_field in spec else size * spec.shape("input_ids")[0]


def _real(batch: Batch, dtype: type) -> np.ndarray:
    return np.not_equal(batch["segment_ids"], 0, out=buffers.empty(batch["segment_ids"].shape, dtype))


def _next_sentence_field(spec: Spec, name: str, shape: tuple[int, ...]) -> dict[str, Field]:
    ours = spec.fields.get("next_sentence_labels")
    return {name: Field(ours.dtype, shape)} if ours else {}


def _next_sentence(batch: Batch, name: str, shape: tuple[int, ...], ignore: int = -1) -> Batch:
    if "next_sentence_labels" not in batch:
        return {}
    first = batch["next_sentence_labels"].reshape(len(batch["input_ids"]), -1)[:, 0]
    return {name: np.where(batch["row_mask"] & (first >= 0), first, ignore).reshape(-1, *shape)}


def _index(values: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    grouped = np.ascontiguousarray(values).reshape(len(values) // size, -1)
    indices = buffers.empty(grouped.shape, np.int32)
    return indices, index_nonzero(grouped, indices)


def _flat_targets(
    batch: Batch, dense: np.ndarray, size: int, *, multiple: int, fill: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each micro-batch, where its targets are, their `dense` labels, and their number."""
    if "target_indices" in batch:
        indices, counts = batch["target_indices"], batch["num_targets"]
    else:
        indices, counts = _index(batch["loss_weights"], size)
    if short := -indices.shape[1] % multiple:
        indices = np.pad(indices, ((0, 0), (0, short)))
    ids = buffers.empty(indices.shape, np.int32)
    take_indexed(dense.reshape(len(ids), -1), indices, counts, fill, ids)
    return indices, ids, counts
