"""`concat`: the documents joined in stored order and cut into rows by arithmetic, with no index of rows.

When shuffling, each epoch starts at another token and wraps around, so the cuts move.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Self

import numpy as np

from jax_pretrain_data._src.core.compiling import brief_kernel
from jax_pretrain_data._src.core.counting import divide_up, running_total
from jax_pretrain_data._src.core.random import fold
from jax_pretrain_data._src.corpus.documents import bases_of
from jax_pretrain_data._src.packing.plan import Plan, Segments
from jax_pretrain_data._src.packing.rows import Holders, Picks


class Concat(Plan):
    def load(self) -> None:
        source = self.tokens.start, self.tokens.stop, self.context.key("rotation")
        self._sources = np.array([source], np.uint64).view(np.int64)

    def __len__(self) -> int:
        return divide_up(len(self.tokens), self.length)

    def joined(self, plans: Sequence[Self]) -> Self:
        joined = super().joined(plans)
        joined._sources = np.concatenate([plan._sources for plan in plans])
        joined._sources[:, :2] += bases_of([plan.documents for plan in plans])[:, 1:]
        return joined

    def _runs(self, picks: Picks) -> np.ndarray:
        rotates = self.context.shuffle
        return _token_runs(self._sources, self.length, rotates, picks.members, picks.epochs, picks.rows)

    def segments(self, picks: Picks) -> Segments:
        return Segments(*self.documents.lengths.cut(self._runs(picks)))

    def most_segments(self, *, may_scan: bool = False) -> int:
        entry = self.context.cache.entry(
            "most-segments",
            self.cache_key(),
            lambda writer: {"most": self._count_most_segments()},
            of=f"source {self.context.name!r}",
            is_dispensable=may_scan or self.documents.lengths.is_held,
        )
        return entry.notes["most"]

    def _count_most_segments(self) -> int:
        lengths = self.documents.lengths.scan(self.selection.records)
        return most_segments_in_ring(lengths, min(self.length, len(self.tokens)))

    def _first_tokens(self, record: int) -> Callable[[np.ndarray], np.ndarray]:
        """From epochs to where the record begins in each, once all documents are joined."""
        first, _ = self.documents.lengths.find(np.array([record]))
        return lambda epochs: first

    def holders(self, record: int) -> Holders:
        _, (size,) = self.documents.lengths.find(np.array([record]))
        firsts, total, length = self._first_tokens(record), len(self.tokens), self.length

        def find(epochs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            zeros = np.zeros_like(epochs)
            starts = (firsts(epochs) - self._runs(Picks.of(zeros, epochs))[:, 0]) % total
            # The record that an epoch starts in has its beginning at the epoch's end.
            stops = np.append(np.minimum(starts + size, total), starts + size - total)
            starts = np.append(starts, zeros)
            counts = np.where(starts < stops, (stops - 1) // length + 1 - starts // length, 0)
            rows = (starts // length - running_total(counts)[:-1]).repeat(counts) + np.arange(counts.sum())
            return np.tile(epochs, 2).repeat(counts), rows

        return find

    def first_rows_of_blocks(self) -> np.ndarray:
        def first_rows() -> np.ndarray:
            before = self.documents.lengths.tokens_before(self.selection.blocks(self.documents))
            return (before - self.tokens.start + self.length - 1) // self.length

        if self.documents.lengths.is_held:
            return first_rows()
        entry = self.context.cache.entry(
            "block-rows",
            self.cache_key(),
            lambda writer: writer.add("rows", first_rows()),
            of=f"source {self.context.name!r}",
            is_dispensable=True,
        )
        return entry.array("rows")


def most_segments_in_ring(chunks: Iterable[np.ndarray], length: int) -> int:
    """The most segments in any `length` tokens, when documents with these lengths are joined in a ring.

    >>> most_segments_in_ring([np.array([1, 9, 0]), np.array([2])], 5)  # Of 9, 2, 1 and 9: 1 + 2 + 1 + 1.
    4
    """
    first_starts = recent_starts = np.zeros(0, np.int64)
    tokens = most = 0

    def most_in_a_row(starts: np.ndarray) -> int:
        """A row has one segment, and another for each document that starts after its first token."""
        return 1 + int((starts.searchsorted(starts + length - 1) - np.arange(len(starts))).max(initial=0))

    for lengths in chunks:
        bounds = tokens + running_total(lengths[lengths > 0])
        starts, tokens = np.append(recent_starts, bounds[:-1]), int(bounds[-1])
        most = max(most, most_in_a_row(starts))
        first_starts = np.append(first_starts, bounds[:-1][bounds[:-1] < length])
        recent_starts = starts[starts > tokens - length]
    return max(most, most_in_a_row(np.append(recent_starts, tokens + first_starts)))


@brief_kernel
def _token_runs(
    sources: np.ndarray, length: int, rotates: bool, members: np.ndarray, epochs: np.ndarray, rows: np.ndarray
) -> np.ndarray:
    """Each row's first token and its number of tokens, with its source's start and stop.

    Args:
        sources: For each member, its first token, the one after its last, and its key.
        rotates: Whether each epoch starts at another token.

    >>> zeros = np.zeros(2, np.int64)
    >>> _token_runs(np.array([[10, 15, 0]]), 4, False, zeros, zeros, np.array([0, 1])).tolist()
    [[10, 4, 10, 15], [14, 1, 10, 15]]
    """
    runs = np.empty((len(rows), 4), np.int64)
    for i in range(len(rows)):
        start, stop, key = sources[members[i], 0], sources[members[i], 1], np.uint64(sources[members[i], 2])
        rotation = np.int64(fold(key, epochs[i]) % np.uint64(stop - start)) if rotates else 0
        runs[i, 0] = start + (rows[i] * length + rotation) % (stop - start)
        runs[i, 1], runs[i, 2], runs[i, 3] = min(length, stop - start - rows[i] * length), start, stop
    return runs
