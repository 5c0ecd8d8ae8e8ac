"""Runs a plain Grain `Map` or `RandomMap` on a batch, a row at a time."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import grain
import numpy as np

from jax_pretrain_data._src.core.errors import BadContent, ConfigError, DataError, quoted
from jax_pretrain_data._src.core.options import OPAQUE
from jax_pretrain_data._src.core.spec import (
    ALWAYS_PRESENT,
    FOLLOWING,
    LOCATIONS,
    ROW_KEYS,
    Batch,
    Spec,
    is_private,
)
from jax_pretrain_data._src.core.undeclared import as_numbers, infer_spec, store
from jax_pretrain_data._src.transforms.base import BatchTransform, Bound, TransformContext


@dataclasses.dataclass(frozen=True, kw_only=True)
class GrainMap(BatchTransform):
    """It declares no fields, so they are learnt from what it makes of one real row."""

    transform: Any = dataclasses.field(metadata=OPAQUE)

    @property
    def name(self) -> str:
        return type(self.transform).__name__

    def bind(self, spec: Spec, context: TransformContext) -> Bound:
        example = context.example()
        try:
            given = infer_spec(self._call(example, 0, context), context.raw_columns, before=spec)
        except BadContent as problem:
            raise self._bad_row(example, 0, problem) from None
        # It neither sees nor changes the private fields, and can only turn rows off.
        kept = spec.resized(given.length, given.max_segments).fields
        after = given.with_fields(
            {name: kept[name] for name in kept if is_private(name) or name in ALWAYS_PRESENT}
        )
        feeds_next_token = FOLLOWING in spec and context.objective == "causal"

        def apply(batch: Batch) -> Batch:
            rows = np.flatnonzero(batch["row_mask"]).tolist()
            tokens = _real_tokens(batch, rows) if feeds_next_token else None
            out = self._call_on_each(batch, rows, given, context)
            if tokens is not None and not np.array_equal(tokens, _real_tokens(batch | out, rows)):
                raise ConfigError(
                    f"transforms: {self.name} changes input_ids or their padding before next_token, but "
                    "cannot see the labels or the token that follows the row, so targets would be wrong. "
                    "Move it after next_token, or apply it to records, in the source's `preprocess`."
                )
            out["row_mask"] = batch["row_mask"] & out.get("row_mask", batch["row_mask"]).astype(bool)
            return out | {"source_ids": batch["source_ids"]}

        def keeping_all_rows(batch: Batch) -> Batch:
            return apply(batch) | {"row_mask": batch["row_mask"]}

        return Bound(after, apply, warmup=keeping_all_rows)

    def _call_on_each(self, batch: Batch, rows: list[int], given: Spec, context: TransformContext) -> Batch:
        out = given._filled(len(batch["row_mask"]))
        for name in out.keys() & batch.keys():
            if (out[name].shape, out[name].dtype) == (batch[name].shape, batch[name].dtype):
                out[name][:] = batch[name]  # for the rows that it does not see
        for row in rows:
            result = self._call(batch, row, context)
            try:
                if result.keys() != out.keys():
                    raise BadContent(f"it gave the fields {list(result)} here, but {list(out)} before.")
                for name, value in result.items():
                    _store_exactly(out[name], row, name, value)
            except BadContent as problem:
                raise self._bad_row(batch, row, problem) from None
        return out

    def _call(self, batch: Batch, row: int, context: TransformContext) -> Mapping[str, Any]:
        fields = {name: column[row] for name, column in batch.items() if not is_private(name)}
        if isinstance(self.transform, grain.transforms.RandomMap):
            key = np.array([batch[ROW_KEYS][row], context.salt])
            result = self.transform.random_map(fields, np.random.Generator(np.random.Philox(key=key)))
        else:
            result = self.transform.map(fields)
        if not isinstance(result, Mapping):
            raise ConfigError(f"kind: {self.name} gave {quoted(result)}, but a row is a dict of fields.")
        return result

    def _bad_row(self, batch: Batch, row: int, problem: BadContent) -> DataError:
        where = f" on {batch[LOCATIONS][row]()}" if LOCATIONS in batch else ""
        return DataError(f"The transform {self.name}{where}: {problem}")


def _store_exactly(column: np.ndarray, row: int, name: str, value: Any) -> None:
    """Even a lossless cast is refused, since the type would depend on which row came first."""
    store(column, row, name, value)
    if column.dtype != object and (dtype := np.asarray(as_numbers(name, value)).dtype) != column.dtype:
        raise BadContent(
            f"{quoted(name)} is {dtype} here, but was {column.dtype} before. Give it one type throughout."
        )


def _real_tokens(batch: Batch, rows: list[int]) -> np.ndarray:
    """The rows' tokens, with -1 in padding."""
    ids, segments = batch["input_ids"][rows], batch["segment_ids"][rows]
    return np.where(segments > 0, ids.astype(np.int64), -1) if ids.shape == segments.shape else ids
