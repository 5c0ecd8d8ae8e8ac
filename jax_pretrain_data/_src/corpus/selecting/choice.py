"""Which records pass `holdout`, `sample`, `where` and `lengths`, and were not dropped by `preprocess`."""

import dataclasses
import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jax_pretrain_data._src.core.errors import ConfigError, DataError, quoted, suggest
from jax_pretrain_data._src.core.options import Count, Options
from jax_pretrain_data._src.core.random import make_key
from jax_pretrain_data._src.corpus.cached_columns import CachedColumns
from jax_pretrain_data._src.corpus.cells import ABSENT, BAD, dotted_names, no_columns, split_name
from jax_pretrain_data._src.corpus.context import Context
from jax_pretrain_data._src.corpus.documents import Documents
from jax_pretrain_data._src.corpus.records import Collection
from jax_pretrain_data._src.corpus.selecting import conditions, holdout
from jax_pretrain_data._src.corpus.selecting.kernels import sampled
from jax_pretrain_data._src.corpus.shard_list import ColumnOrigins
from jax_pretrain_data._src.corpus.tokens.documents import ShardDocuments
from jax_pretrain_data._src.derived import Entry
from jax_pretrain_data._src.storage.file import digest
from jax_pretrain_data._src.text.columns import Columns

_RECORDS_SEARCHED_FOR_NAMES = 64


@dataclasses.dataclass(frozen=True, kw_only=True)
class Lengths(Options):
    """In tokens, and inclusive."""

    min: Count = 0
    max: Count | None = None

    def _validate(self) -> None:
        if self.max is not None and self.min > self.max:
            raise ConfigError(f"min: {self.min} is above max, {self.max}, so it keeps nothing. Swap them.")


class Verdicts(NamedTuple):
    keeps: np.ndarray  # for each record, whether it passes every key
    passed: dict[str, int]  # how many each key would keep by itself
    present: list[str]  # the keys of the columns that have a value
    lacking: dict[str, str]  # by the key of a column, the first file that lacks it


class Choice:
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
        has_dropped = isinstance(stored, ShardDocuments) and stored.has_dropped_records
        return self.has_keys(context) or has_dropped

    def cache_key(self, stored: Collection, context: Context) -> list[Any]:
        """What it adds to the source's own key. It refuses keys that the source cannot serve."""
        if self.lengths and not isinstance(stored, Documents):
            raise ConfigError("lengths: it counts tokens, which needs `packing`. Set that, or use `where`.")
        content = _with_columns(stored).content_key(self.names) if self.where else None
        where = sorted(([name, *condition[1:]] for name, condition in self.where), key=repr)
        key = [self.sample, where, content, self.lengths and self.lengths._keys()]
        if context.holdout:
            rule, origins = holdout.content_rule(stored, self._renamed, context), stored.origins
            hashes = origins.hashes_key(rule) if isinstance(origins, ColumnOrigins) else None
            key += [context.holdout, context.is_validation, rule, hashes]
        return key

    def content_hashes(self, stored: Collection, shard: int, context: Context) -> Entry:
        return holdout.content_hashes(
            stored, shard, holdout.content_rule(stored, self._renamed, context), context
        )

    def columns(self, stored: Collection, shard: int, context: Context) -> CachedColumns:
        return _with_columns(stored).columns(shard, self.names, context)

    def judge(
        self, stored: Collection, records: range, lengths: np.ndarray | None, context: Context
    ) -> Verdicts:
        """`lengths` has those of `records`, if the source holds documents."""
        shares = list(stored.origins.overlapping(records))
        passes: dict[str, np.ndarray] = {}
        present: list[str] = []
        lacking: dict[str, str] = {}
        if isinstance(stored, ShardDocuments) and stored.has_dropped_records and lengths is not None:
            passes["preprocess"] = ~stored.are_dropped(records, lengths)
        if context.holdout:
            hashes = context.files.map(lambda share: self._hashes(stored, *share, context), shares)
            passes["holdout"] = holdout.are_given(np.concatenate(hashes), context)
        if self.sample:
            passes["sample"] = np.concatenate([_sampled(stored, *share, self.sample) for share in shares])
        if self.where:
            by_shard = context.files.map(lambda share: self._compare(stored, *share, context), shares)
            for number, (name, condition) in enumerate(self.where):
                passes[condition.key] = np.concatenate(
                    [holds for one in by_shard for holds, _ in one[number]]
                )
                have_values = [any(has_value for _, has_value in one[number]) for one in by_shard]
                if any(have_values):
                    present.append(condition.key)
                for (shard, _), has_value in zip(shares, have_values, strict=True):
                    if not has_value and self._lacks(stored, shard, name, context):
                        lacking[condition.key] = stored.origins.paths[shard]
                        break
        if self.lengths and lengths is not None:
            most = lengths.max() if self.lengths.max is None else self.lengths.max
            passes["lengths"] = (self.lengths.min <= lengths) & (lengths <= most)
        passed = {key: int(np.count_nonzero(one)) for key, one in passes.items()}
        return Verdicts(np.logical_and.reduce(list(passes.values())), passed, present, lacking)

    def _hashes(self, stored: Collection, shard: int, within: range, context: Context) -> np.ndarray:
        entry = self.content_hashes(stored, shard, context)
        _check_count(stored, shard, entry.count("hashes"), "holdout")
        return entry.read_run("hashes", within)

    def _lacks(self, stored: Collection, shard: int, name: str, context: Context) -> bool:
        """Whether a file has records, and neither a value in a column nor the column with nulls."""
        columns = self.columns(stored, shard, context)
        codes = {code for cells in columns.read(name, range(len(columns))) for code in np.unique(cells.codes)}
        names = _first_names(stored, shard) if codes - {BAD} == {ABSENT} else {}
        return bool(names) and name not in names

    def _compare(
        self, stored: Collection, shard: int, within: range, context: Context
    ) -> list[list[tuple[np.ndarray, bool]]]:
        """For each condition and chunk, where it holds, and whether any record has a value."""
        columns = self.columns(stored, shard, context)
        first, stop = stored.origins.parts.bounds[shard : shard + 2].tolist()
        _check_count(stored, shard, len(columns), "where")

        def compare(name: str, condition: conditions.Condition) -> list[tuple[np.ndarray, bool]]:
            chunks, start = [], first + within.start
            for cells in columns.read(name, within):
                holds = condition.holds(cells, stored, range(start, stop))
                chunks.append((holds, conditions.is_present(cells)))
                start += len(holds)
            return chunks

        return list(itertools.starmap(compare, self.where))

    def check(
        self, stored: Collection, records: range, verdicts: list[dict[str, Any]], context: Context
    ) -> None:
        """Refuses a missing column or an empty result, given each part's `count` and its `Verdicts`."""
        of_source = f"{len(records):,} records of source {context.name!r}"
        for name, condition in self.where:
            if not any(condition.key in part["present"] for part in verdicts):
                names = _first_names(stored, next(stored.origins.overlapping(records))[0])
                fix = "It is always null, so remove it." if name in names else suggest(name, names)
                raise ConfigError(
                    f"{condition.key}: none of the {of_source} has a value in this column. {fix}"
                )
            if path := next(filter(None, (part["lacking"].get(condition.key) for part in verdicts)), None):
                context.checks.report(
                    "missing_columns",
                    f"{path} has no column {quoted(name)}, so `where` would leave out all its records. Add "
                    "the column, or make the file a source of its own.",
                )
        if context.is_validation or any(part["count"] for part in verdicts):
            return
        passed = {key: sum(part["passed"][key] for part in verdicts) for key in verdicts[0]["passed"]}
        strictest = min(passed, key=passed.__getitem__)
        if strictest == "holdout" and not passed[strictest]:
            raise ConfigError(f"holdout: it holds out all the {of_source}. Lower it, or set it to 0 there.")
        if not passed[strictest]:
            raise ConfigError(f"{strictest}: it keeps none of the {of_source}. Widen it.")
        each = ", ".join(f"{key} keeps {count:,}" for key, count in passed.items())
        raise ConfigError(f"{strictest}: none of the {of_source} passes every key ({each}). Widen one.")


def _check_count(stored: Collection, shard: int, count: int, key: str) -> None:
    first, stop = stored.origins.parts.bounds[shard : shard + 2].tolist()
    if count != stop - first:
        raise DataError(
            f"{stored.origins.paths[shard]}: it gave {stop - first:,} records, and then {count:,} for "
            f"`{key}`. If it has changed, run once with `cache: rebuild`."
        )


def _first_names(stored: Collection, shard: int) -> dict[str, None]:
    """The dotted names of the columns of a shard's first records."""
    first = itertools.islice(_with_columns(stored).records(shard), _RECORDS_SEARCHED_FOR_NAMES)
    return dict.fromkeys(one for record in first for one in dotted_names(record))


def _stored_name(name: str, renamed: Mapping[str, str]) -> str:
    """The name in the files of a column that `columns` may have renamed.

    >>> _stored_name("text", {"text": "body"}), _stored_name("meta.lang", {"text": "body"})
    ('body', 'meta.lang')
    """
    found = split_name(name, renamed.__contains__)
    return renamed[found[0]] + name[len(found[0]) :] if found else name


def _with_columns(stored: Collection) -> ColumnOrigins:
    if not isinstance(origins := stored.origins, ColumnOrigins):
        raise no_columns()
    return origins


def _sampled(stored: Collection, shard: int, within: range, sample: tuple[float, float]) -> np.ndarray:
    key = make_key("sample", digest(stored.origins.identity(shard)))  # It can never change.
    return sampled(key, stored.origins.firsts[shard] + within.start, len(within), *map(float, sample))
