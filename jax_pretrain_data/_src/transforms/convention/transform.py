"""Chooses a convention's form for the rows at hand, and refuses rows that it has no way to express."""

import dataclasses
from typing import Literal

from jax_pretrain_data._src.core.errors import ConfigError, prefixed
from jax_pretrain_data._src.core.spec import (
    Batch,
    Objective,
    Spec,
)
from jax_pretrain_data._src.transforms.base import Bound, TransformContext
from jax_pretrain_data._src.transforms.convention import causal, masked
from jax_pretrain_data._src.transforms.convention.conversion import Conversion
from jax_pretrain_data._src.transforms.one_row import MapTransform
from jax_pretrain_data._src.transforms.requirements import require_tokens

_CAUSAL = {"maxtext": causal.maxtext, "megatron": causal.megatron, "transformers": causal.transformers}
_MASKED = {
    "transformers": masked.transformers,
    "mlperf": masked.mlperf,
    "paddle": masked.paddle,
    "colossalai": masked.colossalai,
}
_FLAT = ("mlperf", "paddle")
# MaxText permutes rows itself, and Megatron's context parallelism is the whole-row zigzag.
_CAUSAL_LAYOUTS = {"megatron": ("zigzag",), "transformers": ("zigzag", "striped", "document_zigzag")}

_TOKEN_FIELDS = ("input_ids", "segment_ids", "positions", "targets", "loss_weights")
# Without one of these fields, the rest of a row would train something else.
_NEEDED_TO_TRAIN = {
    "images": "a model would be trained on text about images that it never sees",
    "pair_mask": "rejected answers would be trained like chosen ones",
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Convention(MapTransform):
    """Gives a batch the names, meanings and ignore values of another system, in static shapes.

    `docs/conventions.md` lists each convention's fields.

    Attributes:
        name: `maxtext` or `megatron` for causal targets, `mlperf`, `paddle` or `colossalai` for masked
            ones, and `transformers` for either.
        strict: Leaves out the fields that the system does not know, `row_mask` and `source_ids` among
            them. By default they stay.

    >>> row = {"input_ids": [1, 2, 3, 4, 5, 0], "segment_ids": [1, 1, 1, 2, 2, 0]}
    >>> row |= {"positions": [0, 1, 2, 0, 1, 0]}
    >>> row |= {"targets": [2, 3, 0, 5, 0, 0], "loss_weights": [1, 1, 0, 1, 0, 0]}
    >>> Convention(name="transformers").map(row)["labels"].tolist()
    [-100, 2, 3, -100, 5, -100]
    """

    name: Literal["maxtext", "transformers", "megatron", "mlperf", "paddle", "colossalai"]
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
                if (
                    objective != spec.objective
                    and objective == "causal"
                    and not causal.predicts_next_tokens(batch)
                ):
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
        return Bound(
            kept.with_fields(fields), convert, warmup=train_every_token if has_room_for_all else None
        )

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
        if objective == "causal":
            return _CAUSAL[self.name](spec, context)
        if spec.max_segments != 1:
            raise _packed_rows()
        if self.name in _FLAT and context.in_loader and context.micro_batch_size is None:
            raise ConfigError(
                "has flat fields, which index the rows that one device computes at once. Set "
                "micro_batch.size."
            )
        return _MASKED[self.name](spec, context)


def _packed_rows() -> ConfigError:
    return ConfigError(
        "has no field that keeps the sequences of a packed row apart. "
        "Set packing.method to none, or remove the convention."
    )
