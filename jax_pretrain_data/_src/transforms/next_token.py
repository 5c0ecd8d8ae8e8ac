"""`kind: next_token`: the targets of a causal language model."""

import dataclasses

import numpy as np

from jax_pretrain_data._src.core.errors import ConfigError
from jax_pretrain_data._src.core.spec import FOLLOWING, IGNORE, LABELS, Batch, Spec, standard
from jax_pretrain_data._src.packing.writer_kernels import shift_rows
from jax_pretrain_data._src.storage import buffers
from jax_pretrain_data._src.transforms.base import (
    Bound,
    MapTransform,
    TransformContext,
    require_text_order,
    require_tokens,
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class NextToken(MapTransform):
    """Adds `targets` and `loss_weights`: each token predicts the next of its own record.

    That holds even where the next token falls in another row. The weight is 0 after a record's
    last token, and where the next is not trained, as in a prompt.

    >>> row = NextToken().map({"input_ids": [1, 2, 3, 4, 5, 0], "segment_ids": [1, 1, 1, 2, 2, 0]})
    >>> row["targets"].tolist(), row["loss_weights"].tolist()
    ([2, 3, 0, 5, 0, 0], [1.0, 1.0, 0.0, 1.0, 0.0, 0.0])
    """

    objective = "causal"

    def bind(self, spec: Spec, context: TransformContext) -> Bound:
        require_tokens(spec, "input_ids", "segment_ids", *{"labels"} & spec.fields.keys())
        require_text_order(spec, "next_token")
        if "targets" in spec:
            raise ConfigError("kind: these rows already have targets. Remove next_token.")
        if "loss_weights" in spec or ("labels" in spec and FOLLOWING in spec):
            raise ConfigError(
                "kind: next_token would pass over the labels or loss_weights that an earlier transform "
                "made. Change loss_weights after next_token, or give the source's records `labels`."
            )
        after = spec.without(LABELS, FOLLOWING).with_fields(standard("targets", "loss_weights"))
        return Bound(dataclasses.replace(after, objective="causal"), _shift)


def _shift(batch: Batch) -> Batch:
    ids = batch["input_ids"]
    labels = batch.get(LABELS, batch.get("labels", ids))
    following = batch[FOLLOWING] if FOLLOWING in batch else np.full(len(ids), IGNORE, np.int32)
    ids, labels, segment_ids = (
        np.ascontiguousarray(field, np.int32) for field in (ids, labels, batch["segment_ids"])
    )
    targets, weights = buffers.empty(ids.shape, np.int32), buffers.empty(ids.shape, np.float32)
    shift_rows(ids, labels, segment_ids, following, targets, weights)
    return {"targets": targets, "loss_weights": weights}
