"""The fields that causal language models expect. A `ConfigError` here continues the convention's name."""

import numpy as np

from jax_pretrain_data._src.core.errors import ConfigError
from jax_pretrain_data._src.core.spec import (
    IGNORE,
    PER_TOKEN,
    Batch,
    Field,
    Spec,
)
from jax_pretrain_data._src.storage import buffers
from jax_pretrain_data._src.transforms.base import TransformContext
from jax_pretrain_data._src.transforms.convention.conversion import Conversion
from jax_pretrain_data._src.transforms.convention.labels import labels


def maxtext(spec: Spec, context: TransformContext) -> Conversion:
    def convert(batch: Batch) -> Batch:
        return {
            "targets_position": _copy(batch["positions"]),
            "targets_segmentation": labels(batch, 0, of="segment_ids"),
        }

    renamed = {"inputs": "input_ids", "inputs_position": "positions", "inputs_segmentation": "segment_ids"}
    made = {"targets_position": spec.fields["positions"], "targets_segmentation": PER_TOKEN}
    return Conversion(renamed | {"targets": "targets"}, made, convert)


def megatron(spec: Spec, context: TransformContext) -> Conversion:
    renamed = {
        "tokens": "input_ids",
        "labels": "targets",
        "loss_mask": "loss_weights",
        "position_ids": "positions",
        "dataset_id": "dataset_ids",
    }
    shared = ("cu_seqlens", "max_seqlen", "neighbor_tokens")
    # Megatron has a dense [1, L, L] mask a row in place of segment_ids.
    return Conversion(renamed, {}, lambda batch: {}, shared=shared, spared=("segment_ids",))


def transformers(spec: Spec, context: TransformContext) -> Conversion:
    size, (length,) = context.micro_batch_size or 1, spec.shape("input_ids")
    most_segments = (spec.max_segments if context.in_loader else None) or length
    has_bounds = most_segments > 1 and not spec.layout
    capacity = size * min(most_segments + 1, length)  # A row's padding is one more segment.

    def convert(batch: Batch) -> Batch:
        shifted = labels(batch, IGNORE)
        if spec.layout:  # A model would shift `labels` along the array, which is no longer the text's order.
            return {"shift_labels": shifted}
        segments, positions = batch["segment_ids"], batch["positions"]
        if np.where(segments[:, 1:] != segments[:, :-1], positions[:, 1:], 0).any():
            raise ConfigError(
                "tells segments apart by positions that restart, but these run on. Set reset_position_ids."
            )
        unshifted = buffers.empty(shifted.shape, np.int32)
        unshifted[:, 0], unshifted[:, 1:] = IGNORE, shifted[:, :-1]
        bounds = _flash_attention_bounds(segments, size, capacity) if has_bounds else {}
        return {"shift_labels": shifted, "labels": unshifted} | bounds

    made = dict.fromkeys(["shift_labels"] if spec.layout else ["shift_labels", "labels"], PER_TOKEN)
    for side in "qk" if has_bounds else ():
        made[f"cu_seq_lens_{side}"] = Field(np.int32, (capacity + 1,), per_micro_batch=True)
        made[f"max_length_{side}"] = Field(np.int32, per_micro_batch=True)
    return Conversion({"input_ids": "input_ids", "position_ids": "positions"}, made, convert)


def _flash_attention_bounds(segment_ids: np.ndarray, size: int, capacity: int) -> Batch:
    """Where segments start in each `size` rows joined. Padding counts, or its output would be undefined."""
    is_start = (np.diff(segment_ids, prepend=np.int32(-1)) != 0).reshape(len(segment_ids) // size, -1)
    groups, starts = np.nonzero(is_start)
    places = np.arange(len(groups)) - np.searchsorted(groups, groups)
    if places.max() >= capacity:
        raise ConfigError("got rows with more segments than packing.max_segments. Raise it, or remove it.")
    bounds = np.full((len(is_start), capacity + 1), is_start.shape[1], np.int32)
    bounds[groups, places] = starts
    longest = np.diff(bounds[:, : places.max() + 2]).max(axis=1)
    return {
        "cu_seq_lens_q": bounds,
        "cu_seq_lens_k": _copy(bounds),
        "max_length_q": longest,
        "max_length_k": _copy(longest),
    }


def predicts_next_tokens(batch: Batch) -> bool:
    """Whether every trained target is the token beside it, wherever that is in the same segment."""
    segments = batch["segment_ids"]
    checked = (batch["loss_weights"][:, :-1] != 0) & (segments[:, :-1] == segments[:, 1:])
    return not (checked & (batch["targets"][:, :-1] != batch["input_ids"][:, 1:])).any()


def _copy(field: np.ndarray) -> np.ndarray:
    """No two fields share memory: a user may write to one, or donate both."""
    out = buffers.empty(field.shape, field.dtype)
    out[:] = field
    return out
