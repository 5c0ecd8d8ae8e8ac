"""`micro_batch.varlen`: the fields for kernels that skip padding."""

import dataclasses

import numpy as np

from jax_pretrain_data._src.core.errors import ConfigError
from jax_pretrain_data._src.core.spec import Batch, Spec, standard
from jax_pretrain_data._src.storage import buffers
from jax_pretrain_data._src.transforms.base import BatchTransform, Bound, TransformContext
from jax_pretrain_data._src.transforms.varlen_kernels import index_nonzero, index_segments, take_indexed

FIELDS = (
    "cu_seqlens",
    "max_seqlen",
    "token_indices",
    "num_tokens",
    "target_indices",
    "target_ids",
    "num_targets",
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Varlen(BatchTransform):
    """Its keys are those of `micro_batch`. Indices count along a micro-batch's rows joined."""

    size: int
    max_segments: int | None
    max_tokens: int | None
    max_targets: int | None

    def bind(self, spec: Spec, context: TransformContext) -> Bound:
        has_targets = "loss_weights" in spec
        for name in ["segment_ids", "loss_weights", "targets"] if has_targets else ["segment_ids"]:
            if name not in spec or spec.fields[name].axes != ("token",):
                found = f"has shape {spec.shape(name)}" if name in spec else "is missing"
                raise ConfigError(
                    f"micro_batch.varlen: it needs {name!r} with one value a token, but that {found}. "
                    "Set `packing`, and let your own transforms keep the field."
                )
        if spec.layout:
            raise ConfigError(
                "micro_batch.varlen: it describes segments as runs, which sequence_layout scatters. "
                "Remove one of the two."
            )
        limits = [limit for limit in (self.max_segments, spec.max_segments) if limit]
        if not limits:
            raise ConfigError(
                "micro_batch.max_segments: cu_seqlens needs a limit on the segments in a row. "
                "Set this key under concat, or packing.max_segments under best_fit."
            )
        (length,) = spec.shape("segment_ids")
        tokens = min(self.max_tokens or 2**53, self.size * length)
        targets = min(self.max_targets or 2**53, tokens)
        # Synthetic rows keep to the lower limit, since per-segment fields have no room beyond packing's.
        indexer = _Indexer(self.size, length, limits[0], tokens, targets, synthetic_segments=min(limits))
        fields = standard(
            "max_seqlen", "num_tokens", cu_seqlens=(self.size * limits[0] + 1,), token_indices=(tokens,)
        )
        if has_targets:
            fields |= standard("num_targets", target_indices=(targets,), target_ids=(targets,))
        return Bound(spec.with_fields(fields), indexer.index, warmup=indexer.fill_capacities)


@dataclasses.dataclass
class _Indexer:
    size: int
    length: int
    max_segments: int
    max_tokens: int
    max_targets: int
    synthetic_segments: int

    def index(self, batch: Batch) -> Batch:
        segment_ids = self._joined(batch["segment_ids"])
        cu_seqlens = np.empty((len(segment_ids), self.size * self.max_segments + 1), np.int32)
        segments = index_segments(segment_ids, self.length, cu_seqlens)
        if segments.max() >= cu_seqlens.shape[1]:
            raise _overflow(
                "max_segments", f"{segments.max()} segments in {self.size} rows", self.max_segments
            )
        out = {"cu_seqlens": cu_seqlens, "max_seqlen": np.diff(cu_seqlens).max(axis=1)}
        out["token_indices"], out["num_tokens"] = _index(segment_ids, "tokens", self.max_tokens)
        if "loss_weights" in batch:
            indices, counts = _index(self._joined(batch["loss_weights"]), "targets", self.max_targets)
            ids = buffers.empty(indices.shape, np.int32)
            take_indexed(self._joined(batch["targets"]), indices, counts, 0, ids)
            out |= {"target_indices": indices, "target_ids": ids, "num_targets": counts}
        return out

    def fill_capacities(self, batch: Batch) -> Batch:
        """Reshapes full synthetic rows so that they fill every capacity exactly."""
        columns = np.arange(self.length)
        lengths = (self.max_tokens + np.arange(self.size)[::-1, None]) // self.size
        real = columns < lengths
        trained = real.reshape(-1) & (real.cumsum() <= self.max_targets)
        # All segments but the last have one token, which keeps the longest as long as it can be.
        micro_batch = {
            "segment_ids": np.where(real, np.minimum(columns + 1, self.synthetic_segments), 0),
            "positions": np.where(real, np.maximum(columns + 1 - self.synthetic_segments, 0), 0),
            "loss_weights": trained,
            "targets": trained,
        }
        for name in micro_batch.keys() & batch.keys():
            batch[name][:] = np.resize(micro_batch[name], batch[name].shape)
        return self.index(batch)

    def _joined(self, field: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(field).reshape(-1, self.size * self.length)


def _index(values: np.ndarray, what: str, capacity: int) -> tuple[np.ndarray, np.ndarray]:
    indices = buffers.empty((len(values), capacity), np.int32)
    counts = index_nonzero(values, indices)
    if counts.max() > capacity:
        raise _overflow(f"max_{what}", f"{counts.max():,} {what}", capacity)
    return indices, counts


def _overflow(key: str, found: str, capacity: int) -> ConfigError:
    return ConfigError(
        f"micro_batch.{key}: it is {capacity:,}, but a micro-batch has {found}. "
        "Raise it and resume; that changes no row."
    )
