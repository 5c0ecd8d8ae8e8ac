"""`micro_batch.varlen`: the fields for attention and loss kernels that skip padding.

Each field has one row for each micro-batch, and its indices count along that micro-batch's rows joined.
Its size is a fixed *capacity*, so that no shape depends on the data.
"""

import dataclasses
import functools

import numpy as np

from jax_pretrain_data._src.core.compiling import kernel
from jax_pretrain_data._src.core.errors import ConfigError
from jax_pretrain_data._src.core.spec import Batch, Spec, standard
from jax_pretrain_data._src.storage import buffers
from jax_pretrain_data._src.transforms.base import BatchTransform, Bound, TransformContext

FIELDS = (
    *("cu_seqlens", "max_seqlen", "token_indices", "num_tokens"),
    *("target_indices", "target_ids", "num_targets"),
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Varlen(BatchTransform):
    """Adds the varlen fields. The attributes are the keys of `micro_batch`."""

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
        assert context.most_segments, "only a loader binds it"
        limits = [limit for limit in (self.max_segments, spec.max_segments) if limit]
        limits = limits or [context.most_segments()]
        (length,) = spec.shape("segment_ids")
        tokens = min(self.max_tokens or 2**53, self.size * length)
        targets = min(self.max_targets or 2**53, tokens)
        fields = standard(
            "max_seqlen", "num_tokens", cu_seqlens=(self.size * limits[0] + 1,), token_indices=(tokens,)
        )
        if has_targets:
            fields |= standard("num_targets", target_indices=(targets,), target_ids=(targets,))
        index = functools.partial(self._index, limits[0], tokens, targets)

        def fill_capacities(batch: Batch) -> Batch:
            """Reshapes full synthetic rows so that they fill every capacity exactly."""
            columns = np.arange(length)
            real = columns < (tokens + np.arange(self.size)[::-1, None]) // self.size
            trained = real.reshape(-1) & (real.cumsum() <= targets)
            segments = min(limits)  # Per-segment fields have no room beyond packing's limit.
            # All segments but the last have one token, which keeps the longest as long as it can be.
            micro_batch = {
                "segment_ids": np.where(real, np.minimum(columns + 1, segments), 0),
                "positions": np.where(real, np.maximum(columns + 1 - segments, 0), 0),
                "loss_weights": trained,
                "targets": trained,
            }
            for name in micro_batch.keys() & batch.keys():
                batch[name][:] = np.resize(micro_batch[name], batch[name].shape)
            return index(batch)

        return Bound(spec.with_fields(fields), index, warmup=fill_capacities)

    def _index(self, max_segments: int, max_tokens: int, max_targets: int, batch: Batch) -> Batch:
        segment_ids = joined(batch["segment_ids"], self.size)
        cu_seqlens, most = segment_bounds(batch["segment_ids"], self.size, self.size * max_segments)
        if most >= cu_seqlens.shape[1]:
            raise _overflow("max_segments", f"{most} segments in {self.size} rows", max_segments)
        out = {"cu_seqlens": cu_seqlens, "max_seqlen": np.diff(cu_seqlens).max(axis=1)}
        out["token_indices"], out["num_tokens"] = nonzero(segment_ids, "tokens", max_tokens)
        if "loss_weights" in batch:
            indices, counts = nonzero(joined(batch["loss_weights"], self.size), "targets", max_targets)
            ids = take(joined(batch["targets"], self.size), indices, counts, fill=0)
            out |= {"target_indices": indices, "target_ids": ids, "num_targets": counts}
        return out


def joined(field: np.ndarray, size: int) -> np.ndarray:
    """A per-token field with every `size` rows joined into one."""
    return np.ascontiguousarray(field).reshape(len(field) // size, -1)


def segment_bounds(segment_ids: np.ndarray, size: int, capacity: int) -> tuple[np.ndarray, int]:
    """The running lengths of the segments in every `size` rows, and the largest count of segments."""
    bounds = np.empty((len(segment_ids) // size, capacity + 1), np.int32)
    return bounds, _index_segments(joined(segment_ids, size), segment_ids.shape[1], bounds).max()


def take(values: np.ndarray, indices: np.ndarray, counts: np.ndarray, fill: int) -> np.ndarray:
    """Each row's `values` at its first `counts` indices, then `fill`."""
    out = buffers.empty(indices.shape, np.int32)
    _take(values, indices, counts, fill, out)
    return out


def nonzero(values: np.ndarray, what: str, capacity: int) -> tuple[np.ndarray, np.ndarray]:
    """The indices at which each row is not zero, padded with zeros, and their counts."""
    indices = buffers.empty((len(values), capacity), np.int32)
    counts = _index_nonzero(values, indices)
    if counts.max() > capacity:
        raise _overflow(f"max_{what}", f"{counts.max():,} {what}", capacity)
    return indices, counts


def _overflow(key: str, found: str, capacity: int) -> ConfigError:
    return ConfigError(
        f"micro_batch.{key}: it is {capacity:,}, but a micro-batch has {found}. "
        "Raise it and resume; that changes no row."
    )


@kernel
def _index_nonzero(values: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Writes where each row of `values` is not zero, then zeros. Returns the counts, even those too large."""
    counts = np.empty(len(values), np.int32)
    for group in range(len(values)):
        row, out, count = values[group], indices[group], 0
        for at in range(len(row)):
            if count < len(out):  # Writing first and counting after spares a branch that masks make random.
                out[count] = at
            count += row[at] != 0
        out[count:] = 0
        counts[group] = count
    return counts


@kernel
def _take(values: np.ndarray, indices: np.ndarray, counts: np.ndarray, fill: int, out: np.ndarray) -> None:
    for group in range(len(values)):
        for i in range(counts[group]):
            out[group, i] = values[group, indices[group, i]]
        out[group, counts[group] :] = fill


@kernel
def _index_segments(segment_ids: np.ndarray, length: int, cu_seqlens: np.ndarray) -> np.ndarray:
    """Writes the running lengths of the segments, then the total. Returns the counts, even those too large.

    Each row of `segment_ids` is a micro-batch's rows of `length` tokens, joined.
    """
    counts = np.empty(len(segment_ids), np.int32)
    for group in range(len(segment_ids)):
        count = tokens = 0
        for first in range(0, segment_ids.shape[1], length):
            previous = 0
            for segment in segment_ids[group, first : first + length]:
                if segment:
                    if segment != previous:
                        if count < cu_seqlens.shape[1]:
                            cu_seqlens[group, count] = tokens
                        count, previous = count + 1, segment
                    tokens += 1
        cu_seqlens[group, count:] = tokens
        counts[group] = count
    return counts
