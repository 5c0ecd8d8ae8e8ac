"""Records and documents that say which of those read are excluded. None is removed, so no row moves."""

from collections.abc import Sequence
from typing import Self

import numpy as np

from jax_pretrain_data._src.counting import running_total
from jax_pretrain_data._src.data.documents import Documents, InPlace, Tokens
from jax_pretrain_data._src.data.length_index import Pieces
from jax_pretrain_data._src.data.records import Collection, Records
from jax_pretrain_data._src.data.selecting.views import DocumentsView, View
from jax_pretrain_data._src.errors import BadContent
from jax_pretrain_data._src.kernels.selections import places_among
from jax_pretrain_data._src.text.columns import Record


class Excluded(BadContent):
    """Stands for an excluded record. Its row is emptied as a masked one is, but it is no fault."""


class _NumberSet:
    """Some of the numbers below `stop`. Finding one takes the same time however many there are."""

    def __init__(self, members: np.ndarray, stop: int) -> None:
        self.members, self._shift = members, (stop // (2 * len(members) + 1)).bit_length()
        bounds = np.arange((stop >> self._shift) + 2) << self._shift
        self._directory = members.searchsorted(bounds).astype(np.uint32)

    def places_in(self, numbers: np.ndarray) -> np.ndarray:
        return places_among(self.members, self._directory, self._shift, numbers)


class ExcludingDocuments(DocumentsView):
    """The writer blanks them, so that the tokens of the others are still read in place."""

    def __init__(self, inner: Documents, excluded: np.ndarray) -> None:
        super().__init__(inner)
        self.excluded = excluded  # ascending
        self._excluded, self.has_excluded_records = _NumberSet(excluded, len(inner)), True

    @classmethod
    def joined(cls, several: Sequence[Self]) -> Self:
        inners = [one.inner for one in several]
        firsts = running_total([len(one) for one in several])
        excluded = [first + one.excluded for first, one in zip(firsts, several, strict=False)]
        return cls(inners[0].joined(inners), np.concatenate(excluded))

    def read(self, pieces: Pieces) -> Tokens:
        return self.inner.read(pieces)._replace(excluded=self._excluded.places_in(pieces.records))

    def in_place(self, pieces: Pieces) -> InPlace:
        return self.inner.in_place(pieces)._replace(excluded=self._excluded.places_in(pieces.records))


class ExcludingRecords(View, Records):
    """An excluded record is never read."""

    inner: Records

    def __init__(self, inner: Records, excluded: np.ndarray) -> None:
        self.excluded = excluded  # ascending
        self.inner, self._excluded = inner, _NumberSet(excluded, len(inner))

    def read(self, records: np.ndarray) -> Sequence[Record | BadContent]:
        places = self._excluded.places_in(records)
        found = list(self.inner.read(np.delete(records, places)))
        for place in places.tolist():
            found.insert(place, Excluded())
        return found


def excluded_from(collection: Collection) -> np.ndarray:
    """The stored numbers of a source's excluded records, selected or not."""
    if isinstance(collection, ExcludingDocuments | ExcludingRecords):
        return collection.excluded
    return excluded_from(collection.inner) if isinstance(collection, View) else np.zeros(0, np.int64)


def excluding(inner: Records | Documents, excluded: np.ndarray) -> Records | Documents:
    if isinstance(inner, Records):
        return ExcludingRecords(inner, excluded)
    return ExcludingDocuments(inner, excluded)
