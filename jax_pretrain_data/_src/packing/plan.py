"""`Plan`: which pieces of documents each row of a source holds. A plan needs only their lengths."""

import abc
import copy
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from jax_pretrain_data._src.core.counting import running_total
from jax_pretrain_data._src.corpus.context import Context
from jax_pretrain_data._src.corpus.documents import Documents, Tokens
from jax_pretrain_data._src.corpus.length_index import Pieces
from jax_pretrain_data._src.corpus.selection import Selection
from jax_pretrain_data._src.packing.rows import Holders, Picks
from jax_pretrain_data._src.storage.gather import Upcoming


class Segments(NamedTuple):
    """Row r holds segments `bounds[r]` to `bounds[r + 1]`, and each segment is the start of a piece.

    A piece may have one token more than its segment. That shows that the record goes on, and with what.
    """

    bounds: np.ndarray
    pieces: Pieces
    lengths: np.ndarray


class Plan(abc.ABC):
    """The rows of the selected documents of one source, or of several once it is `joined`."""

    max_segments: int | None = None  # in a row; None if unbounded
    continues = True  # whether a record that is cut at the end of a row goes on in another
    end_tokens: tuple[int, int] | None = None  # to put at each cut, in place of the record's own token
    is_joinable = True

    def __init__(self, documents: Documents, selection: Selection, length: int, context: Context) -> None:
        self.documents, self.selection, self.length, self.context = documents, selection, length, context

    @abc.abstractmethod
    def load(self) -> None:
        """Reads what the cache holds of the plan, or builds that. Making a plan does neither."""

    @abc.abstractmethod
    def __len__(self) -> int:
        """Rows per epoch."""

    @abc.abstractmethod
    def segments(self, picks: Picks) -> Segments: ...

    @abc.abstractmethod
    def holders(self, record: int) -> Holders:
        """The inverse of `segments`, for one of the selected records."""

    @abc.abstractmethod
    def first_rows_of_blocks(self) -> np.ndarray:
        """With a shuffle window: the bounds of the runs of rows that are read together."""

    @abc.abstractmethod
    def most_segments(self, *, may_scan: bool = False) -> int:
        """A bound on the segments in a row, for every epoch.

        Args:
            may_scan: Whether to pass over all the lengths if the cache lacks the bound and cannot take it.
        """

    def work(self, picks: Picks, power: int) -> np.ndarray:
        """For each row, the sum of its segments' lengths to this power."""
        segments = self.segments(picks)
        return np.diff(running_total(segments.lengths**power)[segments.bounds])

    @property
    def work_needs_reads(self) -> bool:
        """Whether `work` reads from storage for each row."""
        return not self.documents.lengths.is_held

    def read(self, picks: Picks) -> tuple[Segments, Tokens]:
        segments = self.segments(picks)
        return segments, self.documents.read(segments.pieces)

    def joined(self, plans: Sequence[Self]) -> Self:
        """A plan that can only `read`, for `plans` that are like this one. It numbers records across them."""
        joined = copy.copy(self)
        joined.documents = self.documents.joined([plan.documents for plan in plans])
        return joined

    def will_read(self, upcoming: Upcoming) -> None:
        self.documents.will_read(upcoming)

    def cache_key(self, *settings: Any) -> list[Any]:
        """For what is derived from the lengths. In a Python source they can change under one name."""
        lengths = self.documents.cache_key, self.documents.lengths.overview.checksum
        return [lengths, repr(self.selection), self.length, *settings]

    def records_in_blocks(self, picks: Picks) -> np.ndarray:
        """A record of each block that is read with these rows."""
        return self.segments(picks).pieces.records

    def stable_ids(self, rows: np.ndarray) -> np.ndarray:
        return rows

    @functools.cached_property
    def tokens(self) -> range:
        """The tokens of the selected records, among all those of the source."""
        return self.documents.lengths.tokens_in(self.selection.records)

    @property
    def counts(self) -> dict[str, int]:
        return {"records": len(self.selection.records), "tokens": len(self.tokens), "rows": len(self)}

    def summary(self) -> dict[str, Any]:
        tokens = len(self.tokens)
        counts = {"records": len(self.selection.records), "tokens": tokens, "tokens_in_rows": tokens}
        return counts | {"most_segments": self.most_segments(may_scan=True)}
