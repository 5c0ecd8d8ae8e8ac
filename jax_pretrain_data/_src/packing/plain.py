"""Rows without `packing`: each record's columns become its row's fields."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jax_pretrain_data._src.core.errors import BadContent, DataError, quoted
from jax_pretrain_data._src.core.spec import LOCATIONS, RAW, Batch, Spec, is_private, standard
from jax_pretrain_data._src.core.undeclared import as_numbers, infer_spec, store
from jax_pretrain_data._src.corpus.context import Context
from jax_pretrain_data._src.corpus.records import Records
from jax_pretrain_data._src.corpus.selecting.subset import Excluded
from jax_pretrain_data._src.corpus.selection import Locality, Selection
from jax_pretrain_data._src.corpus.shards import Location
from jax_pretrain_data._src.packing.rows import Picks, Rows, Span
from jax_pretrain_data._src.storage.gather import Upcoming
from jax_pretrain_data._src.text.columns import Record


class _Example(NamedTuple):
    """The first good record, whose fields and shapes all others must have."""

    number: int
    spec: Spec
    settled: set[str]  # the columns for which it shows whether they are fields, as a null does not


class PlainRows(Rows):
    """Numbers are stacked. Other columns, and those that a transform `needs`, wait as objects."""

    def __init__(self, records: Records, selection: Selection, context: Context) -> None:
        super().__init__(context)
        self.records, self.selection = records, selection

    def __len__(self) -> int:
        return len(self.selection.records)

    @property
    def identity(self) -> str:
        return self.records.identity

    @property
    def content_hash(self) -> str | None:
        return self.records.content_hash

    @property
    def counts(self) -> dict[str, int]:
        return {"records": len(self.records), "rows": len(self)}

    @functools.cached_property
    def _example(self) -> _Example:
        for number in self.selection.records:
            (record,) = self.records.read(np.array([number]))
            try:
                spec = self._spec_of(columns := _good(record))
                unsettled = {
                    name for name, field in spec.fields.items() if field.optional and columns[name] is None
                }
                return _Example(number, spec, spec.fields.keys() - unsettled)
            except BadContent as problem:
                self._report(functools.partial(self.records.locate, number), problem)
        raise DataError(
            f"Every record of source {self.context.name!r} is bad or excluded. `verify` lists the bad."
        )

    def _report(self, locate: Callable[[], Location], problem: BadContent) -> None:
        if not isinstance(problem, Excluded):
            self.context.bad_records.report(locate(), problem)

    def _spec_of(self, record: Record) -> Spec:
        wanted_raw = set(self.context.raw_columns)
        if self.context.all_columns_raw:
            wanted_raw.update(name for name in record if not is_private(name))
        spec = infer_spec(record, wanted_raw)
        # Sources without a class, or without a column that batches leave out anyway, can still be mixed in.
        unused = {name for name, field in spec.fields.items() if field is RAW} - wanted_raw
        optional = unused | ({"class_ids"} & record.keys())
        return spec.with_fields({name: spec.fields[name]._replace(optional=True) for name in optional})

    @functools.cached_property
    def spec(self) -> Spec:
        return self._example.spec.with_fields(standard(LOCATIONS))

    def read(self, picks: Picks, out: Batch) -> None:
        numbers, fields = self.stable_ids(picks.rows), self._example.spec.fields
        records = self.records.read(numbers)
        for slot, number, record in zip(picks.slots.tolist(), numbers.tolist(), records, strict=True):
            locate = out[LOCATIONS][slot] = functools.partial(self.records.locate, number)
            try:
                columns = _good(record)
                for name, field in fields.items():
                    if name not in columns and field.dtype is not object:
                        raise BadContent(f"it lacks the column {quoted(name)}, which other records have.")
                    store(out[name], slot, name, columns.get(name))
                if not columns.keys() <= self._example.settled:
                    self._check_late_columns(columns, locate)
            except BadContent as problem:
                self._report(locate, problem)
                out["row_mask"][slot] = False
                for name, field in fields.items():
                    out[name][slot] = field.fill

    def _check_late_columns(self, columns: Record, locate: Callable[[], Location]) -> None:
        context = self.context
        if context.checks.allows("missing_columns"):
            return
        for name in sorted(columns.keys() - self._example.settled, key=str):
            if columns[name] is None or is_private(name):
                continue
            is_wanted = context.all_columns_raw or name in context.raw_columns
            if is_wanted or as_numbers(name, columns[name]) is not None:
                first = self.records.locate(self._example.number)
                context.checks.report(
                    "missing_columns",
                    f"{locate()} has the column {quoted(name)}, but {first} has no value there, so batches "
                    "would leave it out. Give every record a value.",
                )

    def trace(self, picks: Picks) -> list[list[Span]]:
        locations = map(self.records.locate, self.stable_ids(picks.rows).tolist())
        return [[Span(self.context.name, location.file, location.record, 0, 0)] for location in locations]

    def stable_ids(self, rows: np.ndarray) -> np.ndarray:
        return rows + self.selection.records.start

    @functools.cached_property
    def locality(self) -> Locality | None:
        if self.selection.window is None:
            return None
        return self.selection.locality(self.selection.blocks(self.records) - self.selection.records.start)

    def will_read(self, picks: Picks, share: float) -> None:
        if self.records.blocks is not None:
            self.records.will_read(Upcoming(self.stable_ids(picks.rows)))

    def summary(self) -> dict[str, Any]:
        return {"records": len(self), "records_stored": len(self.records.stored)}

    def warmup(self, out: Batch) -> None:
        # Only a real record is sure to be valid, since the columns can mean anything.
        self.read(Picks.of(np.array([self._example.number - self.selection.records.start])), out)
        for name in self.spec.fields:
            out[name][1:] = out[name][:1]


def _good(record: Record | BadContent) -> Record:
    if isinstance(record, BadContent):
        raise record
    return record
