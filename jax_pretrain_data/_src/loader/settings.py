"""The top-level keys of a config, with the checks that need no data, and what follows from the stages."""

import contextlib
import dataclasses
import functools
import os
from typing import Annotated, Any, ClassVar, Literal, Self

import grain
import pydantic

from jax_pretrain_data._src.core.checks import Check, parse_allow
from jax_pretrain_data._src.core.errors import ConfigError, prefixed, quoted
from jax_pretrain_data._src.core.options import (
    OPAQUE,
    WRITTEN_COUNT,
    Options,
    Positive,
    Seed,
    Share,
    Size,
    VocabSize,
)
from jax_pretrain_data._src.corpus.preprocess import RecordTransform
from jax_pretrain_data._src.derived import CacheMode
from jax_pretrain_data._src.order.schedule import BatchShape, Regroup, ResolvedStage, Stage
from jax_pretrain_data._src.order.weights import (
    Weights,
    groups_in_use,
    left_out,
    members,
    one_line,
)
from jax_pretrain_data._src.sources.keys import Packing, RowKeys
from jax_pretrain_data._src.sources.source import Source, is_indexable
from jax_pretrain_data._src.storage.settings import Storage
from jax_pretrain_data._src.transforms.base import BatchTransform

Threads = Annotated[int, pydantic.Field(ge=0, le=1024)]
_REGROUP_NEEDS_BALANCE = "regroup: it sorts rows by cost. Set micro_batch.balance to attention or tokens."


@dataclasses.dataclass(frozen=True, kw_only=True)
class MicroBatch(Options):
    """The consecutive rows that one device computes at once.

    Attributes:
        size: Their number. It must divide each device's rows in an accumulation step.
        balance: Reorders each batch to give micro-batches equal `tokens`, or equal `attention` work (the sum
            of squared segment lengths).
        regroup: With `balance`, also reorders rows across this many steps, up to 1,024, to even out each
            step.
        varlen: Adds `cu_seqlens` and the other fields for kernels that skip padding.
        max_segments: Segments per row that `cu_seqlens` has room for; by default the most that can occur.
        max_tokens: The capacity of `token_indices`; by default every token.
        max_targets: The capacity of `target_indices` and `target_ids`; by default `max_tokens`.
    """

    size: Size
    balance: Literal["none", "tokens", "attention"] = "none"
    regroup: Regroup | None = None
    varlen: bool = False
    max_segments: Size | None = None
    max_tokens: Positive | None = None
    max_targets: Positive | None = None

    def _validate(self) -> None:
        if self.regroup and self.balance == "none":
            raise ConfigError(_REGROUP_NEEDS_BALANCE)
        for key in ("max_segments", "max_tokens", "max_targets"):
            if getattr(self, key) and not self.varlen:
                raise ConfigError(f"{key}: it sizes the varlen fields. Set varlen to true, or remove it.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings(RowKeys):
    """The top-level keys of a config, which are also the keywords of `Loader`.

    Attributes:
        sources: Names mapped to sources. Renaming a source changes its order.
        batch_size: Rows in a global batch.
        seed: Decides the order and every random transform.
        shuffle: With false, rows come in a fixed order, and unweighted sources one after another.
        epochs: Ends the run when every row has come exactly this often. Not with `weights`.
        steps: Ends the run after this many batches. The earliest of `epochs`, `steps` and `tokens` wins; with
            none, the run is endless.
        tokens: Ends the run after this many tokens, padding included: `3e11` or `300B` (K, M, B or T).
        remainder: `pad` fills the last batch with rows whose `row_mask` is false; `drop` omits that batch.
        weights: Each source's share of rows; by default its row count. Every source needs one here or in a
            stage, even 0. Sources that match a pattern, such as `"web/*"`, divide its weight by row count. A
            name overrides a pattern.
        accumulation_steps: With A, every field is `[A, batch_size / A, ...]`, sharded on its second axis.
        stages: Changes during the run, in order.
        transforms: What is done to each row, in order.
        micro_batch: Balancing, and fields for kernels that skip padding.
        holdout: The share of records kept for `loader.validation()`, chosen by a hash of their content.
        shrink_to: Runs on this share of every source, with `tokens`, `steps` and stages shrunk alike.
        vocab_size: Any id or target that reaches it is an error. By default the tokenizer's size, with room
            for ids that the config names.
        allow: Names of checks to let pass. It changes no row.
        bad_records: `raise`, or `mask` to log a bad record and leave its place empty. Failed reads always
            raise.
        storage: Endpoints, credentials and retries.
        threads: Batches built at once: by default one per core, up to 8; with a bucket, 8. It also limits the
            threads that share a batch's decoding. 0 uses the caller's thread.
        prefetch: Batches built ahead, in host memory. By default what fits in 2 GiB, from 2 to 100.
        cache_dir: Where tokens and indexes are cached. By default `JPD_CACHE_DIR`, or else the user's cache
            folder.
        cache: `auto` builds what is missing, `require` fails instead, and `rebuild` builds everything again.
    """

    sources: dict[str, Any] = dataclasses.field(metadata=OPAQUE)
    batch_size: Size
    seed: Seed = 0
    shuffle: bool = True
    epochs: Positive | None = None
    steps: Positive | None = None
    tokens: Annotated[Positive, WRITTEN_COUNT] | None = None
    remainder: Literal["pad", "drop"] = "pad"
    weights: Weights | None = None
    accumulation_steps: Size | None = None
    stages: tuple[Stage, ...] = ()
    transforms: tuple[Any, ...] = dataclasses.field(default=(), metadata=OPAQUE)
    micro_batch: MicroBatch | None = None
    holdout: Share | None = None
    shrink_to: Annotated[float, pydantic.Field(gt=0, le=1)] | None = None
    vocab_size: VocabSize | None = None
    allow: tuple[Check, ...] = dataclasses.field(default=(), metadata=OPAQUE)
    bad_records: Literal["raise", "mask"] = "raise"
    storage: Storage | None = dataclasses.field(default=None, repr=False)  # Errors must not quote it.
    threads: Threads | None = None
    prefetch: Threads | None = None
    cache_dir: str | os.PathLike[str] | None = None
    cache: CacheMode = "auto"

    is_validation: ClassVar[bool] = False

    @property
    def micro_batch_size(self) -> int:
        return self.micro_batch.size if self.micro_batch else 1

    @property
    def balance(self) -> Literal["none", "tokens", "attention"]:
        return self.micro_batch.balance if self.micro_batch else "none"

    @property
    def regroup(self) -> int:
        """The steps in a window, before any stage changes that."""
        return (self.micro_batch and self.micro_batch.regroup) or 1

    @functools.cached_property
    def _all_stages(self) -> list[ResolvedStage]:
        """The run's own keys as a stage at step 0, and then `stages`."""
        shape = BatchShape(self.batch_size, self.accumulation_steps)
        stages = [ResolvedStage(None, Stage(step=0), shape, None, self.weights, None, self.regroup)]
        for number, stage in enumerate(self.stages):
            counts = {key: self.shrunk(getattr(stage, key)) for key in ("step", "tokens", "skip")}
            shrunk = dataclasses.replace(stage, **counts) if self.shrink_to else stage  # type: ignore[arg-type]
            stages.append(stages[-1].followed_by(number, shrunk))
        return stages

    def shrunk(self, count: int | None) -> int | None:
        """A count of steps or tokens under `shrink_to`. Only 0 becomes 0."""
        return max(1, round(count * self.shrink_to)) if count and self.shrink_to else count

    def unshrunk(self, count: int) -> int:
        """What to write in a config for `shrunk` to give this count."""
        return round(count / self.shrink_to) if self.shrink_to else count

    @property
    def resolved_stages(self) -> list[ResolvedStage]:
        """The stages that have steps. One at step 0 takes the place of the run's own keys."""
        is_replaced = self.stages and not (self.stages[0].step or self.stages[0].tokens)
        return self._all_stages[1:] if is_replaced else self._all_stages

    def batch_shapes(self) -> list[tuple[str, BatchShape]]:
        """Each shape of the run, with the prefix of the keys that set it."""
        return [(_prefix(stage), stage.shape) for stage in self._all_stages]

    @property
    def own_sources(self) -> dict[str, Source]:
        """The sources that have keys, which plain Python objects do not."""
        return {name: source for name, source in self.sources.items() if isinstance(source, Source)}

    @functools.cached_property
    def repeats(self) -> dict[str, float]:
        own = {name: source.repeat for name, source in self.own_sources.items()}
        return {name: own.get(name) or 1 for name in self.sources}

    @functools.cached_property
    def _groups(self) -> list[list[list[str]]]:
        """For each resolved stage, its `groups_in_use`."""
        return [groups_in_use(stage.weights, self.sources) for stage in self.resolved_stages]

    @functools.cached_property
    def changes_length(self) -> bool:
        return any(stage.length for stage in self.stages)

    @functools.cached_property
    def lengths(self) -> dict[str, list[int | None]]:
        """The lengths of row at which each source is drawn from, in order. None stands for its own."""
        first = self.packing.length if self.packing else None
        lengths: dict[str, dict[int | None, None]] = {name: {} for name in self.sources}
        for stage, groups in zip(self.resolved_stages, self._groups, strict=True):
            for name in (name for group in groups for name in group):
                lengths[name][stage.length or first] = None
        return {name: list(found) for name, found in lengths.items()}

    @functools.cached_property
    def retired(self) -> set[str]:
        """The sources without weight in the last stage."""
        return set(self.sources).difference(*self._groups[-1])

    def first_packing(self, name: str) -> Packing | None:
        """The run's `packing`, with the length that rows have when this source joins."""
        if self.packing and self.lengths[name] and self.lengths[name][0] != self.packing.length:
            return dataclasses.replace(self.packing, length=self.lengths[name][0])
        return self.packing

    def naming_length(self, length: int) -> contextlib.AbstractContextManager[None]:
        """Has a `ConfigError` name the stage that brings this length, if the run does not start with it."""
        numbers = [number for number, stage in enumerate(self.stages) if stage.length == length]
        is_new = numbers and not (self.packing and self.packing.length == length)
        return prefixed(f"stages.{numbers[0]}.length: with rows of {length} tokens, " if is_new else "")

    def with_weights(self, stage: int | None, weights: Weights) -> Self:
        """These settings with other weights in one stage, or at the top."""
        if stage is None:
            return dataclasses.replace(self, weights=weights)
        stages = list(self.stages)
        stages[stage] = dataclasses.replace(stages[stage], weights=weights)
        return dataclasses.replace(self, stages=tuple(stages))

    def _validate(self) -> None:
        object.__setattr__(self, "allow", parse_allow(self.allow))
        if self.shrink_to == 1:
            object.__setattr__(self, "shrink_to", None)
        if not isinstance(self.sources, dict) or not self.sources:
            raise ConfigError(
                f"sources: got {quoted(self.sources)}, but it must map names to sources. "
                "For example: sources: {web: {format: text, path: web.txt}}"
            )
        for name, source in self.sources.items():
            if not isinstance(name, str):
                raise ConfigError(f"sources: the name {quoted(name)} must be a string. Put it in quotes.")
            if not is_indexable(source):
                raise ConfigError(
                    f"sources.{name}: got {quoted(source)}, but a source is a mapping with a `format`, "
                    "or an object with __len__ and __getitem__."
                )
        for number, transform in enumerate(self.transforms):
            if isinstance(transform, RecordTransform):
                raise ConfigError(
                    f"transforms.{number}: {type(transform).__name__} transforms records, not batches. "
                    "Move it to a source's `preprocess`."
                )
            if not isinstance(transform, BatchTransform | grain.transforms.Map | grain.transforms.RandomMap):
                raise ConfigError(
                    f"transforms.{number}: got {quoted(transform)}, but a transform is a mapping with a "
                    "`kind`, an ext.BatchTransform, or a Grain Map or RandomMap."
                )
        super()._validate()
        self._validate_weights(self.weights)
        for number, stage in enumerate(self.stages):
            with prefixed(f"stages.{number}."):
                self._validate_weights(stage.weights)
                self._validate_length(stage.length)
                if stage.regroup and self.balance == "none":
                    raise ConfigError(_REGROUP_NEEDS_BALANCE)
                self._validate_order(stage, self.stages[number - 1] if number else None)
        self._validate_all_are_named()
        self._validate_repeats()

    def _validate_length(self, length: int | None) -> None:
        if length and self.epochs:
            raise ConfigError(
                "length: `epochs` gives every row equally often, and another length cuts other rows. "
                "Use `tokens` or `steps` to end the run."
            )
        if length and self.packing:
            self.packing._check_length(length)

    def _validate_order(self, stage: Stage, before: Stage | None) -> None:
        """Compares stages that count in the same unit. The schedule compares steps with tokens."""
        for key in ("step", "tokens"):
            start, earlier = getattr(stage, key), getattr(before, key, None)
            if start is not None and earlier is not None and start <= earlier:
                raise ConfigError(
                    f"{key}: {start} does not come after {earlier}. List stages in order, one for each step."
                )

    def _validate_all_are_named(self) -> None:
        stages = self._all_stages if self.weights else self.resolved_stages
        unnamed = left_out([stage.weights for stage in stages], self.sources)
        for number, (stage, names) in enumerate(zip(stages, unnamed, strict=True)):
            if names:
                effect = "would stop at this stage" if number else "would never be drawn"
                raise ConfigError(
                    f"{_prefix(stage)}weights: it leaves out {quoted(names)}, which {effect}. "
                    "Give each a weight, or if you mean it, add to it:",
                    *(one_line({name: 0})[1:-1] for name in names),
                )

    def _validate_repeats(self) -> None:
        repeated = {name: source.repeat for name, source in self.own_sources.items() if source.repeat}
        if not repeated:
            return
        shared_by_size = {
            name for groups in self._groups for group in groups if len(group) > 1 for name in group
        }
        # Retiring a source spells out the shares that it had, and may leave another alone in its pattern.
        last = self._all_stages[-1].weights
        if last and self.retired:
            shared_by_size |= self.retired | (self.sources.keys() - last.keys())
        for name, repeat in repeated.items():
            if self.epochs and repeat % 1:
                raise ConfigError(
                    f"sources.{name}.repeat: it is {repeat:g}, but with `epochs` each row comes a whole "
                    "number of times. Round it, or end the run with `tokens` or `steps`."
                )
            if not self.epochs and name not in shared_by_size:
                raise ConfigError(
                    f"sources.{name}.repeat: it counts only where sources share by size, which is without "
                    "`weights` or within a pattern, and this one never does. Remove it, and set its weight."
                )

    def _validate_weights(self, weights: Weights | None) -> None:
        if weights is None:
            return
        if self.epochs:
            raise ConfigError(
                "weights: `epochs` gives every row equally often. Use `steps` to end a mixture."
            )
        members(weights, self.sources)
        if not any(weights.values()):
            raise ConfigError("weights: all are 0. Give at least one source a positive weight.")


def _prefix(stage: ResolvedStage) -> str:
    """How the names of a stage's keys begin in messages."""
    return "" if stage.number is None else f"stages.{stage.number}."
