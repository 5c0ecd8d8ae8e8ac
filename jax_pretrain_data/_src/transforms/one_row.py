"""Makes a batch transform a Grain transform too, which works on one row of a user's own pipeline."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import grain
import numpy as np

from jax_pretrain_data._src.core.errors import BadContent, DataError, prefixed
from jax_pretrain_data._src.core.random import fold_each
from jax_pretrain_data._src.core.spec import ROW_KEYS, SEGMENT_KEYS
from jax_pretrain_data._src.core.undeclared import infer_spec, store
from jax_pretrain_data._src.transforms.base import BatchTransform, TransformContext

_NO_RUN = TransformContext()


@dataclasses.dataclass(frozen=True, kw_only=True)
class MapTransform(BatchTransform, grain.transforms.Map):
    def map(self, element: Mapping[str, Any]) -> dict[str, Any]:
        """Transforms one row."""
        return _apply_to_row(self, element, {})


@dataclasses.dataclass(frozen=True, kw_only=True)
class RandomMapTransform(BatchTransform, grain.transforms.RandomMap):
    def random_map(self, element: Mapping[str, Any], rng: np.random.Generator) -> dict[str, Any]:
        """Transforms one row, with randomness drawn from `rng`."""
        key = rng.integers(2**64, dtype=np.uint64)
        keys = {ROW_KEYS: np.array([key])}
        if self.objective == "masked" and "input_ids" in element:
            segments = np.arange(np.size(element["input_ids"]))
            keys[SEGMENT_KEYS] = fold_each(key, np.zeros_like(segments), segments)[None]
        return _apply_to_row(self, element, keys)


def _apply_to_row(
    transform: BatchTransform, row: Mapping[str, Any], keys: dict[str, np.ndarray]
) -> dict[str, Any]:
    try:
        spec = infer_spec(row, transform.raw_columns)
    except BadContent as problem:
        raise DataError(str(problem)) from None
    batch = spec._filled(1)
    for name, value in row.items():
        store(batch[name], 0, name, value)
    batch = {"row_mask": np.ones(1, bool)} | batch | keys
    with prefixed(f"{type(transform).__name__}."):
        bound = transform.bind(spec, _NO_RUN)
    batch |= bound.apply(batch)
    return {name: batch[name][0] for name in bound.spec.fields}
