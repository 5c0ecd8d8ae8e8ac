"""Labels with an ignore value, in place of targets and weights."""

import numpy as np

from jax_pretrain_data._src.core.errors import ConfigError
from jax_pretrain_data._src.core.spec import (
    Batch,
)
from jax_pretrain_data._src.storage import buffers
from jax_pretrain_data._src.transforms.convention.ignore_values import where_trained


def labels(batch: Batch, ignore: int, of: str = "targets") -> np.ndarray:
    """The field `of` at the positions that are trained, and `ignore` at the others."""
    values = np.ascontiguousarray(batch[of], np.int32)
    weights = np.ascontiguousarray(batch["loss_weights"], np.float32)
    out = buffers.empty(values.shape, np.int32)
    if not where_trained(values.reshape(-1), weights.reshape(-1), ignore, out.reshape(-1)):
        raise ConfigError(
            "only says whether a token is trained, but loss_weights holds "
            f"{weights[(weights != 0) & (weights != 1)][0]}. Keep your own weights in another field."
        )
    return out
