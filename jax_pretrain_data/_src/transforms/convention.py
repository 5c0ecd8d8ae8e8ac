"""`kind: convention`: a batch as another system's model expects it.

Each convention is a function from the spec of our rows to a `Conversion`. Those for masked language models
take rows of one segment. Their *flat* fields have the other system's shape after a leading axis of
micro-batches, with a fixed capacity in place of any ragged size: that of the varlen fields, if there are any.

A `ConfigError` raised in a conversion continues a sentence that starts with the convention's name.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np

from jax_pretrain_data._src.core.compiling import kernel
from jax_pretrain_data._src.core.errors import ConfigError, prefixed
from jax_pretrain_data._src.core.spec import IGNORE, PER_TOKEN, Batch, Field, Objective, Spec
from jax_pretrain_data._src.storage import buffers
from jax_pretrain_data._src.transforms import varlen
from jax_pretrain_data._src.transforms.base import Bound, MapTransform, TransformContext, require_tokens

_FLAT = ("mlperf", "paddle")
# MaxText permutes rows itself, and Megatron's context parallelism is the whole-row zigzag.
_CAUSAL_LAYOUTS = {"megatron": ("zigzag",), "transformers": ("zigzag", "striped", "document_zigzag")}

_TOKEN_FIELDS = ("input_ids", "segment_ids", "positions", "targets", "loss_weights")
# Without one of these fields, the rest of a row would train something else.
_NEEDED_TO_TRAIN = {
    **dict.fromkeys(
        ("images", "patch_positions"), "a model would be trained on text about images that it never sees"
    ),
    "pair_mask": "rejected answers would be trained like chosen ones",
}
NO_LAST_TARGET = (
    "cannot train the last token of a row, whose target is in another row if a record is cut. Pack with "
    "best_fit, and without overlong: split."
)
_NEXT_SENTENCE = "next_sentence_labels"
_PADDLE_MULTIPLE = 8
_PADDLE_BLOCKED = np.float32(-1e9)


class Conversion(NamedTuple):
    """How to get another system's fields from ours."""

    renamed: dict[str, str]  # by their name, our field. It is skipped if rows lack it.
    made: dict[str, Field]
    make: Callable[[Batch], Batch]  # computes the `made` fields
    replaced: tuple[str, ...] = ()  # further fields of ours that the made ones stand in for
    shared: tuple[str, ...] = ()  # fields of ours that they know by the same name, which `strict` keeps
    spared: tuple[str, ...] = ()  # token fields that nothing stands in for, which stay unless `strict`

    def adding(self, name: str, field: Field, make: Callable[[Batch], np.ndarray]) -> "Conversion":
        return self._replace(
            made=self.made | {name: field}, make=lambda batch: self.make(batch) | {name: make(batch)}
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Convention(MapTransform):
    """Gives a batch another system's field names, meanings and ignore values.

    Attributes:
        name: `maxtext`, `tunix` or `megatron` for causal targets; `mlperf`, `paddle` or `colossalai` for
            masked ones; `transformers` for either.
        strict: Drops the fields that the system does not know, such as `row_mask`.

    >>> row = {"input_ids": [1, 2, 3, 4, 5, 0], "segment_ids": [1, 1, 1, 2, 2, 0]}
    >>> row |= {"positions": [0, 1, 2, 0, 1, 0]}
    >>> row |= {"targets": [2, 3, 0, 5, 0, 0], "loss_weights": [1, 1, 0, 1, 0, 0]}
    >>> Convention(name="transformers").map(row)["labels"].tolist()
    [-100, 2, 3, -100, 5, -100]
    """

    name: Literal["maxtext", "tunix", "transformers", "megatron", "mlperf", "paddle", "colossalai"]
    strict: bool = False

    def bind(self, spec: Spec, context: TransformContext) -> Bound:
        require_tokens(spec, *_TOKEN_FIELDS, fix="Set `packing`, and put next_token or mask_tokens first.")
        objective = spec.objective or ("causal" if self.name in _CAUSAL else "masked")
        with prefixed(f"name: {self.name} "):
            conversion = self._conversion(spec, objective, context)
            renamed = {theirs: ours for theirs, ours in conversion.renamed.items() if ours in spec}
            kept = self._kept(spec, conversion)
            fields = {theirs: spec.fields[ours] for theirs, ours in renamed.items()} | conversion.made
            if clashes := kept.fields.keys() & fields.keys():
                raise ConfigError(f"makes the field {min(clashes)!r}, which rows already have. Rename yours.")

        def convert(batch: Batch) -> Batch:
            with prefixed(f"transforms: the convention {self.name} "):
                if objective == "masked" and batch["segment_ids"].max() > 1:
                    raise _packed_rows()
                if objective == "causal" and not spec.objective and not _predicts_next_tokens(batch):
                    raise ConfigError(
                        "cannot tell what these targets are, since they are not the next tokens. Make them "
                        "with next_token, or give masked rows token_type_ids."
                    )
                return {theirs: batch[ours] for theirs, ours in renamed.items()} | conversion.make(batch)

        def train_every_token(batch: Batch) -> Batch:
            batch["targets"][:] = batch["loss_weights"][:] = 1
            return convert(batch)

        # Without varlen's capacities, flat fields have room for every token, whatever a mask's budget.
        has_room_for_all = self.name in _FLAT and "target_indices" not in spec
        warmup = train_every_token if has_room_for_all else None
        return Bound(kept.with_fields(fields), convert, warmup=warmup)

    def _kept(self, spec: Spec, conversion: Conversion) -> Spec:
        """The fields that pass through as they are."""
        if not self.strict:
            converted = {*_TOKEN_FIELDS, *conversion.renamed.values(), *conversion.replaced}
            # `labels` is where stored labels come from, so the targets already say the same.
            return spec.without(*converted.difference(conversion.spared), "labels")
        for name, harm in _NEEDED_TO_TRAIN.items():
            if name in spec:
                raise ConfigError(
                    f"does not know {name!r}, and without it {harm}. Remove `strict`, and have the model "
                    "use that field."
                )
        return spec.without(*spec.fields.keys() - conversion.shared)

    def _conversion(self, spec: Spec, objective: Objective, context: TransformContext) -> Conversion:
        fitting = _CAUSAL if objective == "causal" else _MASKED
        if self.name not in fitting:
            raise ConfigError(
                f"cannot express the {objective} targets of these rows. Use one of: {', '.join(fitting)}."
            )
        layouts = _CAUSAL_LAYOUTS.get(self.name, ()) if objective == "causal" else ()
        if spec.layout and spec.layout not in layouts:
            instead = f"Use {layouts[0]}, or remove" if layouts else "Remove"
            raise ConfigError(f"cannot take tokens in {spec.layout} order. {instead} sequence_layout.")
        if objective == "masked" and spec.max_segments != 1:
            raise _packed_rows()
        if self.name in _FLAT and context.in_loader and context.micro_batch_size is None:
            raise ConfigError(
                "has flat fields, which index the rows that one device computes at once. Set "
                "micro_batch.size."
            )
        return fitting[self.name](spec, context)


def _packed_rows() -> ConfigError:
    return ConfigError(
        "has no field that keeps the sequences of a packed row apart. "
        "Set packing.method to none, or remove the convention."
    )


def _maxtext(spec: Spec, context: TransformContext) -> Conversion:
    def convert(batch: Batch) -> Batch:
        return {
            "targets_position": _copy(batch["positions"]),
            "targets_segmentation": _labels(batch, 0, of="segment_ids"),
        }

    renamed = {"inputs": "input_ids", "inputs_position": "positions", "inputs_segmentation": "segment_ids"}
    made = {"targets_position": spec.fields["positions"], "targets_segmentation": PER_TOKEN}
    return Conversion(renamed | {"targets": "targets"}, made, convert)


def _tunix(spec: Spec, context: TransformContext) -> Conversion:
    for name, harm in _NEEDED_TO_TRAIN.items():
        if name in spec:
            raise ConfigError(f"has a loss that does not know {name!r}, so {harm}. Use rows of plain text.")

    def convert(batch: Batch) -> Batch:
        is_trained = _labels(batch, IGNORE) != IGNORE
        if (is_trained[:, :-1] & (batch["targets"][:, :-1] != batch["input_ids"][:, 1:])).any():
            raise ConfigError(
                "predicts the next of its input_tokens, but these targets are others. Make them with "
                "next_token, of labels that equal the ids."
            )
        if is_trained[:, -1].any():
            context.checks.report("dropped_labels", NO_LAST_TARGET)
        mask = buffers.empty(is_trained.shape, np.int32)
        mask[:, 0], mask[:, 1:] = 0, is_trained[:, :-1]
        return {"input_mask": mask}

    renamed = {"input_tokens": "input_ids", "positions": "positions", "segment_ids": "segment_ids"}
    return Conversion(renamed, {"input_mask": PER_TOKEN}, convert)


def _megatron(spec: Spec, context: TransformContext) -> Conversion:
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


def _causal_transformers(spec: Spec, context: TransformContext) -> Conversion:
    size, (length,) = context.micro_batch_size or 1, spec.shape("input_ids")
    most_segments = (spec.max_segments if context.in_loader else None) or length
    has_bounds = most_segments > 1 and not spec.layout
    capacity = size * min(most_segments + 1, length)  # A row's padding is one more segment.

    def convert(batch: Batch) -> Batch:
        shifted = _labels(batch, IGNORE)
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
    bounds, most = varlen.segment_bounds(segment_ids + 1, size, capacity)
    if most > capacity:
        raise ConfigError("got rows with more segments than packing.max_segments. Raise it, or remove it.")
    longest = np.diff(bounds[:, : most + 1]).max(axis=1)
    return {
        "cu_seq_lens_q": bounds,
        "cu_seq_lens_k": _copy(bounds),
        "max_length_q": longest,
        "max_length_k": _copy(longest),
    }


def _predicts_next_tokens(batch: Batch) -> bool:
    """Whether every trained target is the token beside it, wherever that is in the same segment."""
    segments = batch["segment_ids"]
    checked = (batch["loss_weights"][:, :-1] != 0) & (segments[:, :-1] == segments[:, 1:])
    return not (checked & (batch["targets"][:, :-1] != batch["input_ids"][:, 1:])).any()


def _copy(field: np.ndarray) -> np.ndarray:
    """A copy, since no two fields may share memory: a user may write to one, or donate both."""
    out = buffers.empty(field.shape, field.dtype)
    out[:] = field
    return out


def _masked_transformers(spec: Spec, context: TransformContext) -> Conversion:
    def convert(batch: Batch) -> Batch:
        return {"attention_mask": _real(batch, np.int32), "labels": _labels(batch, IGNORE)}

    made = {"attention_mask": PER_TOKEN, "labels": PER_TOKEN}
    conversion = Conversion({"input_ids": "input_ids"}, made, convert, (_NEXT_SENTENCE,), ("token_type_ids",))
    return _with_next_sentence(conversion, spec, "next_sentence_label", (), IGNORE)


def _colossalai(spec: Spec, context: TransformContext) -> Conversion:
    def convert(batch: Batch) -> Batch:
        return {"input_mask": _real(batch, np.int32), "masked_lm_labels": _labels(batch, -1)}

    return _with_token_types(spec, {"input_mask": PER_TOKEN, "masked_lm_labels": PER_TOKEN}, convert)


def _mlperf(spec: Spec, context: TransformContext) -> Conversion:
    size = context.micro_batch_size or 1

    def convert(batch: Batch) -> Batch:
        mask, dense = _real(batch, np.int32), _labels(batch, 0)
        tokens = batch["token_indices"] if "token_indices" in batch else _nonzero(mask, size)[0]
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
            "seq_len": lengths,
            "prefix_sum_seq_len": totals,
            "max_seq_len": lengths.reshape(-1, size).max(axis=1, keepdims=True),
            "nonzeros_indices": tokens,
            "num_valid": counts[:, None].astype(np.float32),
            "masked_lm_position": positions,
            "masked_lm_ids": ids,
        }

    targets = _capacity(spec, "target_indices", size)
    made = {
        "input_mask": PER_TOKEN,
        "masked_lm_labels": PER_TOKEN,
        "seq_len": Field(np.int32),
        "prefix_sum_seq_len": _flat(size + 1),
        "max_seq_len": _flat(1),
        "nonzeros_indices": _flat(_capacity(spec, "token_indices", size)),
        "num_valid": _flat(1, dtype=np.float32),
        "masked_lm_position": _flat(targets),
        "masked_lm_ids": _flat(targets),
    }
    conversion = _with_token_types(spec, made, convert, varlen.FIELDS)
    return _with_next_sentence(conversion, spec, _NEXT_SENTENCE, (), -1)


def _paddle(spec: Spec, context: TransformContext) -> Conversion:
    size = context.micro_batch_size or 1

    def convert(batch: Batch) -> Batch:
        additive = _real(batch, np.float32)
        np.multiply(np.subtract(1, additive, out=additive), _PADDLE_BLOCKED, out=additive)
        positions, ids, counts = _flat_targets(batch, _labels(batch, -1), size, _PADDLE_MULTIPLE, fill=-1)
        return {
            "input_mask": additive[:, None, None, :],
            "masked_lm_positions": positions,
            "masked_lm_labels": ids[:, :, None],
            "masked_lm_scale": counts[:, None].astype(np.float32),
        }

    targets = math.ceil(_capacity(spec, "target_indices", size) / _PADDLE_MULTIPLE) * _PADDLE_MULTIPLE
    made = {
        "input_mask": Field(np.float32, (1, 1, *spec.shape("input_ids"))),  # Every shard needs all keys.
        "masked_lm_positions": _flat(targets),
        "masked_lm_labels": _flat(targets, 1),
        "masked_lm_scale": _flat(1, dtype=np.float32),
    }
    conversion = _with_token_types(spec, made, convert, varlen.FIELDS)
    return _with_next_sentence(conversion, spec, _NEXT_SENTENCE, (1,), -1)


def _with_token_types(
    spec: Spec, made: dict[str, Field], make: Callable[[Batch], Batch], replaced: tuple[str, ...] = ()
) -> Conversion:
    """A conversion for a system that calls the token types `segment_ids`, and cannot do without them."""
    renamed = {"input_ids": "input_ids", "segment_ids": "token_type_ids"}
    conversion = Conversion(renamed, made, make, (*replaced, _NEXT_SENTENCE))
    if "token_type_ids" in spec:
        return conversion
    return conversion.adding("segment_ids", PER_TOKEN, lambda rows: np.zeros(rows["targets"].shape, np.int32))


def _flat(*shape: int, dtype: type = np.int32) -> Field:
    return Field(dtype, shape, per_micro_batch=True)


def _capacity(spec: Spec, varlen_field: str, size: int) -> int:
    return spec.shape(varlen_field)[0] if varlen_field in spec else size * spec.shape("input_ids")[0]


def _real(batch: Batch, dtype: type) -> np.ndarray:
    return np.not_equal(batch["segment_ids"], 0, out=buffers.empty(batch["segment_ids"].shape, dtype))


def _with_next_sentence(
    conversion: Conversion, spec: Spec, name: str, shape: tuple[int, ...], ignore: int
) -> Conversion:
    """Adds each row's next-sentence label under `name`, if rows have such labels."""
    if _NEXT_SENTENCE not in spec:
        return conversion

    def make(batch: Batch) -> np.ndarray:
        first = batch[_NEXT_SENTENCE].reshape(len(batch["input_ids"]), -1)[:, 0]
        return np.where(batch["row_mask"] & (first >= 0), first, ignore).reshape(-1, *shape)

    return conversion.adding(name, Field(spec.fields[_NEXT_SENTENCE].dtype, shape), make)


def _nonzero(field: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    return varlen.nonzero(varlen.joined(field, size), "tokens", size * field.shape[1])


def _flat_targets(
    batch: Batch, dense: np.ndarray, size: int, multiple: int, fill: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each micro-batch, where its targets are, their `dense` labels, and their number."""
    if "target_indices" in batch:
        indices, counts = batch["target_indices"], batch["num_targets"]
    else:
        indices, counts = _nonzero(batch["loss_weights"], size)
    if short := -indices.shape[1] % multiple:
        indices = np.pad(indices, ((0, 0), (0, short)))
    return indices, varlen.take(varlen.joined(dense, size), indices, counts, fill), counts


_CAUSAL = {"maxtext": _maxtext, "tunix": _tunix, "megatron": _megatron, "transformers": _causal_transformers}
_MASKED = {
    "transformers": _masked_transformers,
    "mlperf": _mlperf,
    "paddle": _paddle,
    "colossalai": _colossalai,
}


def _labels(batch: Batch, ignore: int, of: str = "targets") -> np.ndarray:
    """The field `of` at the positions that are trained, and `ignore` at the others."""
    values = np.ascontiguousarray(batch[of], np.int32)
    weights = np.ascontiguousarray(batch["loss_weights"], np.float32)
    out = buffers.empty(values.shape, np.int32)
    if not _where_trained(values.reshape(-1), weights.reshape(-1), ignore, out.reshape(-1)):
        raise ConfigError(
            "only says whether a token is trained, but loss_weights holds "
            f"{weights[(weights != 0) & (weights != 1)][0]}. Keep your own weights in another field."
        )
    return out


@kernel
def _where_trained(values: np.ndarray, weights: np.ndarray, ignore: int, out: np.ndarray) -> bool:
    """Writes `values` where the weight is not 0, and `ignore` elsewhere. False unless weights are 0 or 1."""
    fill, other_weights = np.int32(ignore), 0
    for i in range(len(out)):  # No branches, so that the loop becomes vector code.
        value, weight = values[i], weights[i]
        out[i] = value if weight != 0 else fill
        other_weights += (weight != 0) & (weight != 1)
    return other_weights == 0
