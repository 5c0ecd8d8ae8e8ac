"""Filters: which records `preprocess`, `shrink_to`, `holdout`, `sample`, `where` and `lengths` leave.

No filter reads a record twice. `holdout` tests each shard's cached content hashes, `where` its cached cells,
`sample` a hash of each record's place, and `lengths` the length index. `table.py` stores the result.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, cast

import numpy as np

from jax_pretrain_data._src.core.compiling import kernel
from jax_pretrain_data._src.core.errors import ConfigError, DataError, quoted, suggest
from jax_pretrain_data._src.core.options import Count, Options
from jax_pretrain_data._src.core.random import make_key, uniform
from jax_pretrain_data._src.corpus.cells import ABSENT, BAD, CachedColumns, first_names, split_name
from jax_pretrain_data._src.corpus.content_hash import ContentRule
from jax_pretrain_data._src.corpus.context import Context
from jax_pretrain_data._src.corpus.documents import Documents
from jax_pretrain_data._src.corpus.records import Collection
from jax_pretrain_data._src.corpus.selecting import conditions
from jax_pretrain_data._src.corpus.shards import Shard
from jax_pretrain_data._src.corpus.share import EmptyShare, are_in_share
from jax_pretrain_data._src.corpus.tokens.documents import ShardDocuments
from jax_pretrain_data._src.derived import Entry
from jax_pretrain_data._src.storage.file import digest
from jax_pretrain_data._src.text.columns import Columns


@dataclasses.dataclass(frozen=True, kw_only=True)
class Lengths(Options):
    """The lengths of the records to keep, start and end tokens included.

    Attributes:
        min: The fewest tokens.
        max: The most tokens.
    """

    min: Count = 0
    max: Count | None = None

    def _validate(self) -> None:
        if self.max is not None and self.min > self.max:
            raise ConfigError(f"min: {self.min} is above max, {self.max}, so it keeps nothing. Swap them.")


class NoneHeldOut(Exception):
    """A source has no record to give to `Loader.validation`."""


class Filters:
    """A source's `sample`, `where` and `lengths`, given its `columns` key. `holdout` is in the context."""

    def __init__(
        self,
        sample: tuple[float, float] | None = None,
        where: Mapping[str, Any] | None = None,
        lengths: Lengths | None = None,
        renamed: Columns = None,
    ) -> None:
        self.sample, self.lengths, self._renamed = sample, lengths, renamed
        # Each condition, with the name that its column is stored under.
        self.where = [
            (_stored_name(name, renamed or {}), conditions.parse(f"where.{name}", given))
            for name, given in (where or {}).items()
        ]
        self.names = sorted({name for name, _ in self.where})

    def has_keys(self, context: Context) -> bool:
        return bool(context.holdout or self.sample or self.where or self.lengths)

    def applies_to(self, stored: Collection, context: Context) -> bool:
        has_dropped_records = isinstance(stored, ShardDocuments) and stored.has_dropped_records
        return self.has_keys(context) or has_dropped_records or bool(_share_to_keep(stored, context))

    def cache_key(self, stored: Collection, context: Context) -> list[Any]:
        """What decides the result besides the source's own key. Refuses keys that the source cannot serve."""
        if self.lengths and not isinstance(stored, Documents):
            raise ConfigError("lengths: it counts tokens, which needs `packing`. Set that, or use `where`.")
        columns = [shard.columns_key(self.names) for shard in stored.shard_list] if self.where else None
        if columns and (attributes := stored.shard_list[0].attributes):
            columns.append(attributes.source.content_hash)
        where = sorted(([name, *condition[1:]] for name, condition in self.where), key=repr)
        key: list[Any] = [self.sample, where, columns, self.lengths and self.lengths._keys()]
        if context.holdout:
            rule = content_rule(stored, self._renamed, context)
            hashes = [shard.hashes_key(rule) for shard in stored.shard_list]
            key += [context.holdout, context.is_validation, rule, hashes]
        return [*key, share] if (share := _share_to_keep(stored, context)) else key

    def content_hashes(self, stored: Collection, shard: int, context: Context) -> Entry:
        rule = content_rule(stored, self._renamed, context)
        return stored.shard_list[shard].content_hashes(rule, context.cache)

    def columns(self, stored: Collection, shard: int, context: Context) -> CachedColumns:
        return stored.shard_list[shard].cached_columns(self.names, context.cache)

    def judge(
        self, stored: Collection, records: range, lengths: np.ndarray | None, context: Context
    ) -> tuple[np.ndarray, dict[str, Any]]:
        """The indices of the `records` that pass, and notes for `check`. Documents need their `lengths`."""
        shards = dict(stored.shard_list.overlapping(records))
        judged = context.files.map(lambda item: self._judge_shard(stored, *item, context), [*shards.items()])
        by_shard, with_values = zip(*judged, strict=True)
        passes: dict[str, np.ndarray] = {}
        if isinstance(stored, ShardDocuments) and stored.has_dropped_records and lengths is not None:
            passes["preprocess"] = ~stored.are_dropped(records, lengths)
        passes |= {key: np.concatenate([own[key] for own in by_shard]) for key in by_shard[0]}
        if share := _share_to_keep(stored, context):
            passes["shrink_to"] = are_in_share(records, share)
        if self.lengths and lengths is not None:
            most = lengths.max() if self.lengths.max is None else self.lengths.max
            passes["lengths"] = (self.lengths.min <= lengths) & (lengths <= most)
        lacking = {}
        for name, condition in self.where:
            for shard, keys in zip(shards, with_values, strict=True):
                is_needed = condition.kind != conditions.ABSENCE
                if is_needed and condition.key not in keys and self._lacks(stored, shard, name, context):
                    lacking[condition.key] = stored.shard_list[shard].file.path
                    break
        kept = np.flatnonzero(np.logical_and.reduce(list(passes.values())))
        return kept, {
            "count": len(kept),
            "passed": {key: int(np.count_nonzero(own)) for key, own in passes.items()},  # by each key alone
            "present": sorted(set().union(*with_values)),  # the conditions whose column has a value
            "lacking": lacking,  # by condition, the first file that lacks its column
        }

    def _judge_shard(
        self, stored: Collection, number: int, within: range, context: Context
    ) -> tuple[dict[str, np.ndarray], set[str]]:
        """Which of a shard's records pass each key, and the conditions whose column has a value there."""
        shard, (first, stop) = stored.shard_list[number], stored.shard_list.parts.bounds[number : number + 2]

        def check_count(count: int, key: str) -> None:
            if count != stop - first:
                raise DataError(
                    f"{shard.file.path}: it gave {stop - first:,} records, and then {count:,} for "
                    f"`{key}`. If it has changed, run once with `cache: rebuild`."
                )

        passes, with_values = {}, set()
        if context.holdout:
            hashes = self.content_hashes(stored, number, context)
            check_count(hashes.count("hashes"), "holdout")
            passes["holdout"] = are_given(hashes.read_run("hashes", within), context)
        if self.sample:
            key = make_key("sample", digest(shard.identity))  # It can never change.
            numbers = shard.first + np.arange(within.start, within.stop)
            in_file = cast(np.ndarray, shard.numbers_in_file)[within] if shard.is_partial else numbers
            passes["sample"] = _sampled(key, in_file, *map(float, self.sample))
        if self.where:
            check_count(len(columns := self.columns(stored, number, context)), "where")
        for name, condition in self.where:
            chunks, start = [], first + within.start
            for cells in columns.read(name, within):
                chunks.append(condition.holds(cells, stored, range(start, stop)))
                start += len(cells.codes)
                if conditions.is_present(cells):
                    with_values.add(condition.key)
            passes[condition.key] = np.concatenate(chunks)
        return passes, with_values

    def _lacks(self, stored: Collection, shard: int, name: str, context: Context) -> bool:
        """Whether a file has records, and neither a value in a column nor the column with nulls."""
        columns = self.columns(stored, shard, context)
        codes = {code for cells in columns.read(name, range(len(columns))) for code in np.unique(cells.codes)}
        names = _first_names(stored.shard_list[shard]) if codes - {BAD} == {ABSENT} else {}
        return bool(names) and name not in names

    def check(
        self, stored: Collection, records: range, parts: list[dict[str, Any]], context: Context
    ) -> None:
        """Refuses a missing column or an empty result, given what `judge` noted of each part of `records`."""
        of_source = f"{len(records):,} records of source {context.name!r}"
        for name, condition in self.where:
            if not any(condition.key in part["present"] for part in parts):
                names = _first_names(stored.shard_list[stored.shard_list.parts.find(records.start)[0]])
                if (
                    name in names
                    and condition.kind == conditions.ABSENCE
                    and stored.shard_list.unread.is_share
                ):
                    continue  # A rare flag may be set only outside the share.
                fix = "It is always null, so remove it." if name in names else suggest(name, names)
                raise ConfigError(
                    f"{condition.key}: none of the {of_source} has a value in this column. {fix}"
                )
            if path := next(filter(None, (part["lacking"].get(condition.key) for part in parts)), None):
                context.checks.report(
                    "missing_columns",
                    f"{path} has no column {quoted(name)}, so `where` would leave out all its records. Add "
                    "the column, or make the file a source of its own.",
                )
        if context.is_validation or any(part["count"] for part in parts):
            return
        if context.shrink_to:
            raise EmptyShare.of(context)
        passed = {key: sum(part["passed"][key] for part in parts) for key in parts[0]["passed"]}
        strictest = min(passed, key=passed.__getitem__)
        if strictest == "holdout" and not passed[strictest]:
            raise ConfigError(f"holdout: it holds out all the {of_source}. Lower it, or set it to 0 there.")
        if not passed[strictest]:
            raise ConfigError(f"{strictest}: it keeps none of the {of_source}. Widen it.")
        each = ", ".join(f"{key} keeps {count:,}" for key, count in passed.items())
        raise ConfigError(f"{strictest}: none of the {of_source} passes every key ({each}). Widen one.")


def _share_to_keep(stored: Collection, context: Context) -> float | None:
    """`shrink_to`, unless only that share of the source's files was read."""
    return context.shrink_to if context.shrink_to and not stored.shard_list.unread.is_share else None


def content_rule(stored: Collection, columns: Columns, context: Context) -> ContentRule:
    return ContentRule(columns, not isinstance(stored, Documents) or bool(context.reading.image_tokens))


def are_given(hashes: np.ndarray, context: Context) -> np.ndarray:
    """Which records are on this run's side of the `holdout` split: the held-out ones only in validation."""
    is_held_out = hashes < np.uint64(int((context.holdout or 0) * 2**64))
    return is_held_out == context.is_validation


def _first_names(shard: Shard) -> dict[str, None]:
    """The dotted names of the columns of a shard's first records."""
    names = first_names(shard.scan_records())
    others = {**shard.partition_values, **(shard.attributes.names() if shard.attributes else {})}
    return names and dict.fromkeys([*others, *names])


def _stored_name(name: str, renamed: Mapping[str, str]) -> str:
    """The name in the files of a column that `columns` may have renamed.

    >>> _stored_name("text", {"text": "body"}), _stored_name("meta.lang", {"text": "body"})
    ('body', 'meta.lang')
    """
    found = split_name(name, renamed.__contains__)
    return renamed[found[0]] + name[len(found[0]) :] if found else name


@kernel
def _sampled(key: np.uint64, records: np.ndarray, start: float, stop: float) -> np.ndarray:
    """Whether each of these records of a file draws a number from `start` and below `stop`."""
    keeps = np.empty(len(records), np.bool_)
    for i in range(len(records)):
        keeps[i] = start <= uniform(key, records[i]) < stop
    return keeps
