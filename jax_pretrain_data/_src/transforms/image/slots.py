"""A row has one image, or if it is packed, an axis of slots for them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jax_pretrain_data._src.core.spec import FOLLOWING, IGNORE, LABELS, Batch, Spec


def has_slots(spec: Spec) -> bool:
    return spec.fields["images"].axes[0] == "image"


def in_use(batch: Mapping[str, Any]) -> Any:
    """`[rows, slots]`, on the host or on the devices."""
    return batch["image_mask"] & batch["row_mask"][..., None]


def leave_untrained(spec: Spec, batch: Batch, row: int, segment_id: int) -> None:
    """Empties a segment of targets and kept values. Its tokens stay, and nothing moves."""
    inside = batch["segment_ids"][row] == segment_id
    for name, field in spec.fields.items():
        if field.cleared and name not in ("segment_ids", "positions"):
            if field.axes[:1] == ("token",):
                batch[name][row, inside] = field.fill
            elif field.axes[:1] == ("segment",):
                batch[name][row, segment_id - 1] = field.fill
    if FOLLOWING in spec:  # `next_token` has yet to run.
        batch[LABELS][row, inside] = IGNORE
        if segment_id == np.max(batch["segment_ids"][row]):
            batch[FOLLOWING][row] = IGNORE
