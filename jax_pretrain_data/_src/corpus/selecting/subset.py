"""A subset maps records to records, and documents to documents: what a source's keys leave of them.

`Filters` remove records, and a `SubsetTable` numbers the rest from 0, so nothing later knows of the others.
`exclude` removes none, so no row moves: a read says which of its records are excluded, and their part of a
row is blanked. `records` and `fraction` need no subset, since a `Selection` is a plain range.
"""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, Self, TypeVar

import numpy as np

from jax_pretrain_data._src.core.compiling import brief_kernel
from jax_pretrain_data._src.core.counting import last_at_most
from jax_pretrain_data._src.core.errors import BadContent
from jax_pretrain_data._src.corpus.context import Context
from jax_pretrain_data._src.corpus.documents import Documents, InPlace, Tokens, bases_of
from jax_pretrain_data._src.corpus.exclude import Given
from jax_pretrain_data._src.corpus.length_index import LengthIndex, Pieces
from jax_pretrain_data._src.corpus.records import Collection, Records
from jax_pretrain_data._src.corpus.selecting.filters import Filters, NoneHeldOut
from jax_pretrain_data._src.corpus.selecting.table import SubsetParts, SubsetTable
from jax_pretrain_data._src.corpus.selection import Selection
from jax_pretrain_data._src.corpus.shard_list import ShardList
from jax_pretrain_data._src.corpus.shards import Location
from jax_pretrain_data._src.storage.gather import Upcoming
from jax_pretrain_data._src.text.columns import Record

ReadCheck = Callable[[np.ndarray], None]  # takes the stored numbers of selected records before they are read
Stored = TypeVar("Stored", bound=Collection)


def subset_of(
    stored: Records | Documents,
    selection: Selection,
    filters: Filters,
    exclude: Given | None,
    context: Context,
    check: ReadCheck | None = None,
) -> tuple[Any, Selection]:
    """What is left of the `selection` of `stored`, and that selection in the numbers of the result."""
    if context.is_validation and not context.holdout:
        raise NoneHeldOut
    excluded, table = stored.withheld, None
    if exclude:
        listed = context.exclude_lists.records(exclude, stored, context.name, context.cache)
        excluded = np.union1d(excluded, listed) if len(excluded) else listed
    if filters.applies_to(stored, context):
        parts = SubsetParts(stored, selection.records, filters, context)
        if not len(table := SubsetTable([parts], np.zeros((1, 2), np.int64))):
            raise NoneHeldOut
        selection = selection.narrowed_to(len(table))
    elif not len(excluded):
        return stored, selection
    if isinstance(stored, Records):
        return RecordSubset(stored, table, excluded, check), selection
    return DocumentSubset(stored, table, excluded, check), selection


class Excluded(BadContent):
    """Stands for an excluded record. Its row is emptied as a masked one is, but it is no fault."""


class Subset(Collection, Generic[Stored]):
    """Some of a source's records, numbered from 0. It maps its own record numbers to stored ones.

    Args:
        stored: All the source's records.
        table: The selected records, or None if all are.
        excluded: The stored numbers of the excluded records, ascending.
        check: What to call before selected records are read.
    """

    def __init__(
        self, stored: Stored, table: SubsetTable | None, excluded: np.ndarray, check: ReadCheck | None
    ) -> None:
        self._stored, self._table, self._check = stored, table, check if table else None
        self._excluded = _NumberSet(excluded, len(stored))

    def __len__(self) -> int:
        return len(self._table or self._stored)

    @property
    def stored(self) -> Any:
        return self._stored

    @property
    def excluded(self) -> np.ndarray:
        return self._excluded.members

    def numbers_of(self, stored: np.ndarray) -> np.ndarray:
        return self._table.numbers_of(stored) if self._table else stored

    def _stored_numbers(self, records: np.ndarray) -> np.ndarray:
        return self._table.stored_records(records) if self._table else records

    def locate(self, record: int) -> Location:
        return self._stored.locate(int(self._stored_numbers(np.array([record]))[0]))

    @property
    def identity(self) -> str:
        return self._stored.identity

    @property
    def content_hash(self) -> str | None:
        return self._stored.content_hash

    @property
    def cache_key(self) -> str:
        return self._table.source.entry.key if self._table else self._stored.cache_key

    @property
    def shard_list(self) -> ShardList:
        return self._stored.shard_list

    @property
    def blocks(self) -> np.ndarray | None:
        return self._table.source.blocks if self._table else self._stored.blocks

    def will_read(self, upcoming: Upcoming) -> None:
        if self._table:
            self._table.will_read(upcoming)
            upcoming = upcoming._replace(
                records=self._table.stored_records(upcoming.records),
                block_records=upcoming.block_records * len(self._table.source.records) / len(self),
            )
        self._stored.will_read(upcoming)


class RecordSubset(Subset[Records], Records):
    """A subset of records. An excluded one is never read."""

    def read(self, records: np.ndarray) -> Sequence[Record | BadContent]:
        stored = self._stored_numbers(records)
        if self._check:
            self._check(stored)
        if (excluded := self._excluded.places_in(stored)) is None:
            return self._stored.read(stored)
        found = list(self._stored.read(np.delete(stored, excluded)))
        for place in excluded.tolist():
            found.insert(place, Excluded())
        return found


class DocumentSubset(Subset[Documents], Documents):
    """A subset of documents. Excluded ones are read too, so that the others can still be read in place."""

    def __init__(
        self, stored: Documents, table: SubsetTable | None, excluded: np.ndarray, check: ReadCheck | None
    ) -> None:
        super().__init__(stored, table, excluded, check)
        is_costly = stored.spec.lengths_are_costly and not table
        self.spec = dataclasses.replace(
            stored.spec, has_excluded_records=len(excluded) > 0, lengths_are_costly=is_costly
        )
        self._lengths = LengthIndex.joined([source.lengths for source in table.sources]) if table else None

    @property
    def lengths(self) -> LengthIndex:
        return self._stored.lengths if self._lengths is None else self._lengths

    def stored_pieces(self, pieces: Pieces) -> Pieces:
        if pieces.stored_records is not None:
            return pieces._replace(records=pieces.stored_records)
        return self._table.stored_pieces(pieces) if self._table else pieces

    def _checked_pieces(self, pieces: Pieces) -> Pieces:
        stored = self.stored_pieces(pieces)
        if self._check:
            self._check(stored.records)
        return stored

    def read(self, pieces: Pieces) -> Tokens:
        stored = self._checked_pieces(pieces)
        return self._stored.read(stored)._replace(excluded=self._excluded.places_in(stored.records))

    def in_place(self, pieces: Pieces) -> InPlace:
        stored = self._checked_pieces(pieces)
        return self._stored.in_place(stored)._replace(excluded=self._excluded.places_in(stored.records))

    def record_values(self, name: str, records: np.ndarray) -> np.ndarray:
        return self._stored.record_values(name, self._stored_numbers(records))

    def attached(self, name: str, records: np.ndarray) -> list[Any]:
        return self._stored.attached(name, self._stored_numbers(records))

    def unused_columns(self) -> list[str]:
        compared = [f"{name}." for name in self._table.source.filters.names] if self._table else []
        return [
            column
            for column in self._stored.unused_columns()
            if not any(name.startswith(f"{column}.") for name in compared)
        ]

    def will_read(self, upcoming: Upcoming) -> None:
        if self._lengths is not None:
            self._lengths.will_read(upcoming)
        super().will_read(upcoming)

    @property
    def join_key(self) -> Hashable:
        key = self._stored.join_key
        return key and (key, bool(self._table), self.spec.has_excluded_records)

    @classmethod
    def joined(cls, several: Sequence[Self]) -> Self:
        stored = [subset.stored for subset in several]
        bases, sources = bases_of(stored), [subset._table.source for subset in several if subset._table]
        table = SubsetTable(sources, bases) if sources else None
        excluded = [first + subset.excluded for first, subset in zip(bases[:, 0], several, strict=True)]
        return cls(stored[0].joined(stored), table, np.concatenate(excluded), None)


class _NumberSet:
    """Some of the numbers below `stop`. Finding one takes the same time however many there are."""

    def __init__(self, members: np.ndarray, stop: int) -> None:
        self.members, self._shift = members, (stop // (2 * len(members) + 1)).bit_length()
        bounds = np.arange((stop >> self._shift) + 2) << self._shift
        self._directory = members.searchsorted(bounds).astype(np.uint32)

    def places_in(self, numbers: np.ndarray) -> np.ndarray | None:
        """The indices of the members among `numbers`, or None if the set is empty."""
        if not len(self.members):
            return None
        return _places_among(self.members, self._directory, self._shift, numbers)


@brief_kernel
def _places_among(members: np.ndarray, directory: np.ndarray, shift: int, records: np.ndarray) -> np.ndarray:
    """The places of those `records` that are among the ascending `members`.

    `directory[n]` counts the members below `n << shift`, which spares a search most of its cache misses.
    """
    bounds = np.empty((len(records), 3), np.int64)  # then the first member between them
    for i in range(len(records)):  # In loops without branches, the loads overlap.
        bounds[i, 0], bounds[i, 1] = directory[records[i] >> shift], directory[(records[i] >> shift) + 1]
    for i in range(len(records)):
        bounds[i, 2] = members[min(bounds[i, 0], len(members) - 1)]
    places, count = np.empty(len(records), np.int64), 0
    for i in range(len(records)):
        places[count], nearest = i, bounds[i, 2]
        if bounds[i, 1] - bounds[i, 0] > 1:
            near = members[bounds[i, 0] : bounds[i, 1]]
            nearest = near[last_at_most(near, records[i])]
        count += nearest == records[i]
    return places[:count]
