"""A plan says which pieces of records each row holds. It needs only their lengths."""

import abc
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from jax_pretrain_data._src.corpus.context import Context
from jax_pretrain_data._src.corpus.documents import Documents, Tokens, bases_of
from jax_pretrain_data._src.corpus.length_index import Pieces
from jax_pretrain_data._src.corpus.selection import Selection
from jax_pretrain_data._src.derived import Entry
from jax_pretrain_data._src.packing.rows import Picks
from jax_pretrain_data._src.storage.gather import Upcoming


class Segments(NamedTuple):
    """Row r holds segments `bounds[r]` to `bounds[r + 1]`, and each segment is the start of a piece.

    A piece may have one token more than its segment. That shows that the record goes on, and with what.
    """

    bounds: np.ndarray
    pieces: Pieces
    lengths: np.ndarray


class SegmentReader(abc.ABC):
    """Finds the segments of rows and reads their tokens, for one source's plan or for several joined."""

    max_segments: int | None = 1  # None if unbounded
    continues = True  # whether a record that is cut at the end of a row goes on in another
    end_tokens: tuple[int, int] | None = None  # to put at each cut, in place of the record's own token
    members = 1  # how many sources it serves

    def __init__(self, documents: Documents, length: int, context: Context) -> None:
        self.documents, self.length, self.context = documents, length, context

    @abc.abstractmethod
    def segments(self, picks: Picks) -> Segments: ...

    def read(self, picks: Picks) -> tuple[Segments, Tokens]:
        segments = self.segments(picks)
        return segments, self.documents.read(segments.pieces)


FindSegments = Callable[[Picks], Segments]


class Plan(SegmentReader):
    is_joinable = False
    entry: Entry | None = None  # of the plan, if it is stored
    parts: Any = None

    def __init__(self, documents: Documents, selection: Selection, length: int, context: Context) -> None:
        super().__init__(documents, length, context)
        self.selection = selection

    def load(self) -> None:
        """Reads what the cache holds of the plan, or builds that. Making a plan does neither."""

    @abc.abstractmethod
    def __len__(self) -> int:
        """Rows an epoch."""

    @classmethod
    def join(cls, plans: Sequence[Self], documents: Documents, bases: np.ndarray) -> FindSegments:
        """`segments` for all of `plans`. `bases` has each one's first record and token in `documents`."""
        raise TypeError(f"{cls.__name__} is not joinable.")

    def will_read(self, upcoming: Upcoming) -> None:
        self.documents.will_read(upcoming)

    def cache_key(self, *settings: Any) -> list[Any]:
        """For what is derived from the lengths. Those of a Python source can change under one name."""
        lengths = self.documents.cache_key, self.documents.lengths.overview.checksum
        return [lengths, repr(self.selection), self.length, *settings]

    @abc.abstractmethod
    def first_rows_of_blocks(self) -> np.ndarray:
        """With a shuffle window: the bounds of the runs of rows that are read together."""

    def records_in_blocks(self, picks: Picks) -> np.ndarray:
        """A record of each block that is read with these rows."""
        return self.segments(picks).pieces.records

    def stable_ids(self, rows: np.ndarray) -> np.ndarray:
        return rows

    @functools.cached_property
    def tokens(self) -> range:
        """Those of the selected records, among all of the source."""
        return self.documents.lengths.tokens_in(self.selection.records)

    @property
    def counts(self) -> dict[str, int]:
        return {"records": len(self.selection.records), "tokens": len(self.tokens), "rows": len(self)}

    def summary(self) -> dict[str, Any]:
        tokens = len(self.tokens)
        return {"records": len(self.selection.records), "tokens": tokens, "tokens_in_rows": tokens}


class JoinedPlans(SegmentReader):
    """Plans that are alike, as one. Records and tokens are numbered across their sources."""

    def __init__(self, plans: Sequence[Plan]) -> None:
        first, several = plans[0], [plan.documents for plan in plans]
        super().__init__(first.documents.joined(several), first.length, first.context)
        self.max_segments = first.max_segments
        self.continues = first.continues
        self.end_tokens = first.end_tokens
        self.members = len(plans)
        self._segments = first.join(plans, self.documents, bases_of(several))

    def segments(self, picks: Picks) -> Segments:
        return self._segments(picks)
