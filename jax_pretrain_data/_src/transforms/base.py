"""The base of batch transforms, ours and other people's.

A transform is a dataclass of settings. Its `bind` takes the spec of the rows that reach it, checks them once,
and returns the spec after it together with a function that converts whole batches.
"""

import abc
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple

import grain
import jax
import numpy as np

from jax_pretrain_data._src.core.checks import Checks
from jax_pretrain_data._src.core.compiling import kernel
from jax_pretrain_data._src.core.errors import BadContent, ConfigError, DataError, prefixed
from jax_pretrain_data._src.core.options import Options
from jax_pretrain_data._src.core.random import fold, fold_each, make_key, uniform
from jax_pretrain_data._src.core.spec import LOCATIONS, ROW_KEYS, SEGMENT_KEYS, Batch, Objective, Spec
from jax_pretrain_data._src.core.undeclared import infer_spec, store
from jax_pretrain_data._src.corpus.bad_records import BadRecords
from jax_pretrain_data._src.storage.filesystem import FileSystem
from jax_pretrain_data._src.text.tokenizers.encoder import Encoder

Apply = Callable[[dict[str, Any]], Mapping[str, Any]]


class Bound(NamedTuple):
    """A transform that is ready for rows of one spec.

    Attributes:
        spec: The rows after it. A field that is not here is dropped.
        apply: From a batch to the fields that it adds or replaces. It may also change arrays in place. Rows
            whose `row_mask` is false hold fill values. Several threads call it, each with some rows of a
            batch, so a row's result may depend on nothing but that row.
        on_devices: Whether `apply` is JAX code, to be compiled and run after the batch is placed. Without a
            sharding it is called with NumPy arrays.
        warmup: In place of `apply` for the synthetic rows of `warmup_batch`.
    """

    spec: Spec
    apply: Apply
    on_devices: bool = False
    warmup: Apply | None = None


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class TransformContext:
    """The run as one transform sees it. The defaults serve a transform in a user's own Grain pipeline.

    In a loader, `bind` may call `most_segments()` for a bound on the segments in any row of any source, also
    where `spec.max_segments` is None.
    """

    # Mixed into row and segment keys, so that two transforms never share randomness.
    salt: np.uint64 = dataclasses.field(default_factory=make_key)
    in_loader: bool = False
    objective: Objective | None = None  # of the whole run, even before its targets are made
    raw_columns: frozenset[str] = frozenset()  # those that later transforms want as they are stored
    micro_batch_size: int | None = None
    sequence_shards: int | None = None  # how many ways the sharding splits token axes; None without one
    threads: int | None = 0  # among which to share a batch's work; None for one on each core
    encoder: Encoder | None = None
    files: FileSystem = dataclasses.field(default_factory=FileSystem)
    bad_records: BadRecords = dataclasses.field(default_factory=BadRecords)
    checks: Checks = dataclasses.field(default_factory=Checks)
    example: Callable[[], Batch] = dict  # gives one real row, as it reaches this transform
    first_rows: Callable[[int, int], Batch] | None = None  # likewise, given a source's id and a count
    most_segments: Callable[[], int] | None = None

    def uniform(self, batch: Mapping[str, Any], count: int) -> Any:
        """`[rows, count]` random numbers in [0, 1), which depend on the seed, source, epoch and row alone."""
        keys = batch[ROW_KEYS]
        if keys.dtype == np.uint64:
            return draws(keys, self.salt, count)
        salted = keys ^ np.array([self.salt]).view(np.uint32)  # Devices get each key as two halves.
        own = jax.random.wrap_key_data(salted, impl="threefry2x32")
        return jax.vmap(lambda key: jax.random.uniform(key, (count,), np.float32))(own)

    def reject(self, batch: Batch, row: int, problem: BadContent) -> None:
        """Reports a row's record as bad. If it is masked, the loader empties the row afterwards."""
        self.bad_records.report(batch[LOCATIONS][row]() if LOCATIONS in batch else None, problem)
        batch["row_mask"][row] = False


def location_of(batch: Batch, row: int) -> object:
    """Where a row's record is stored, for a message."""
    return batch[LOCATIONS][row]() if LOCATIONS in batch else "A record"


@dataclasses.dataclass(frozen=True, kw_only=True)
class BatchTransform(Options, abc.ABC):
    """The base of transforms: a frozen dataclass whose fields are its YAML keys.

    The class's name seeds its random numbers. To keep them when you rename it, set the class attribute
    `stored_name` to the old name. Subclasses inherit that.
    """

    stored_name: ClassVar[str | None] = None

    # Sources are opened before transforms are bound, and need to know these two.
    objective: ClassVar[Objective | None] = None  # what the targets are, if it makes them

    @property
    def raw_columns(self) -> tuple[str, ...]:
        """The columns that the transform wants as they are stored. A class attribute can replace this.

        Names are those after `columns`. A record without the column is an error, and so are files of bare ids
        and exports, which have no columns.
        """
        return ()

    def _waits_for(self, later: "BatchTransform") -> bool:
        """Whether to run after a transform that the config lists later, since neither affects the other."""
        return False

    @abc.abstractmethod
    def bind(self, spec: Spec, context: TransformContext) -> Bound:
        """Prepares the transform for rows of this spec. The loader calls it once for each row length.

        If the transform does not fit the rows, it raises a `ConfigError` that starts with the key at fault.
        """


@dataclasses.dataclass(frozen=True, kw_only=True)
class MapTransform(BatchTransform, grain.transforms.Map):
    """A batch transform that is also a Grain `Map`, for the rows of a user's own pipeline."""

    def map(self, element: Mapping[str, Any]) -> dict[str, Any]:
        """Transforms one row."""
        return _apply_to_row(self, element, {})


@dataclasses.dataclass(frozen=True, kw_only=True)
class RandomMapTransform(BatchTransform, grain.transforms.RandomMap):
    """A batch transform that is also a Grain `RandomMap`."""

    def random_map(self, element: Mapping[str, Any], rng: np.random.Generator) -> dict[str, Any]:
        """Transforms one row, with randomness drawn from `rng`."""
        key = rng.integers(2**64, dtype=np.uint64)
        keys = {ROW_KEYS: np.array([key])}
        if self.objective == "masked" and "input_ids" in element:
            segments = np.arange(np.size(element["input_ids"]))
            keys[SEGMENT_KEYS] = fold_each(key, np.zeros_like(segments), segments)[None]
        return _apply_to_row(self, element, keys)


_OUTSIDE_A_LOADER = TransformContext()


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
        bound = transform.bind(spec, _OUTSIDE_A_LOADER)
    batch |= bound.apply(batch)
    return {name: batch[name][0] for name in bound.spec.fields}


def require_tokens(
    spec: Spec, *names: str, fix: str = "Set `packing`; method none keeps a record a row."
) -> None:
    """Raises a `ConfigError` unless the named fields hold one value for each token."""
    spec.require(*names, fix=fix)
    if not spec.length or any(spec.fields[name].axes != ("token",) for name in names):
        shapes = {name: spec.shape(name) for name in names}
        raise ConfigError(
            "kind: it needs one run of tokens a row, with one value a token and of one length, but rows "
            f"have {shapes}. {fix}"
        )


def require_text_order(spec: Spec, kind: str) -> None:
    if spec.layout:
        raise ConfigError(
            f"kind: {kind} works on tokens in their natural order. Move it before sequence_layout."
        )


@kernel
def draws(keys: np.ndarray, salt: np.uint64, count: int) -> np.ndarray:
    """For each key, its first `count` numbers in [0, 1). Asking for more changes none of them."""
    out = np.empty((len(keys), count))
    for row in range(len(keys)):
        key = fold(keys[row], salt)
        for i in range(count):
            out[row, i] = uniform(key, i)
    return out
