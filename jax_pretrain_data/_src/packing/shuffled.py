"""`concat` with `shuffle_documents`: the documents are joined in a random order, and then cut as usual.

The cache holds one random order of all the documents, in groups (`shuffled_table.py`). Each epoch shuffles
the documents within every group, which gives them other neighbours. A group's tokens begin at the same place
in every epoch, so a row needs only its own groups, and no epoch needs an index of its own.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import numpy as np

from jax_pretrain_data._src.core.compiling import brief_kernel, kernel
from jax_pretrain_data._src.core.counting import last_at_most, running_total
from jax_pretrain_data._src.core.random import fold
from jax_pretrain_data._src.corpus.documents import bases_of
from jax_pretrain_data._src.corpus.length_index import Pieces
from jax_pretrain_data._src.derived import Table
from jax_pretrain_data._src.packing.concat import Concat, most_segments_in_ring
from jax_pretrain_data._src.packing.plan import Segments
from jax_pretrain_data._src.packing.rows import Picks
from jax_pretrain_data._src.packing.shuffled_table import (
    BEFORE,
    DOCUMENT_BYTES,
    DOCUMENT_VALUES,
    FIRST,
    RECORD,
    ShuffledTable,
    document_at,
    part_layout,
    ranks_of,
)

# The columns of a part of the table: where its tokens start once all documents are joined, and their count;
# its first rank, and its documents. Then those of its source: the first selected record, and their count; its
# key; and the numbers that its first stored record and token have among the sources that are read together.
_START, _TOKENS, _RANK, _DOCUMENTS, _SELECTED_FROM, _SELECTED, _KEY, _RECORD_BASE, _TOKEN_BASE = range(9)
# The columns of a stretch, which is what one row holds of one part: so many tokens from one of the part's.
_ROW, _PART, _FROM, _WANTED = range(4)
_VALUE_BYTES = 8
_GROUPS_SCANNED_AT_ONCE = 4096


class ShuffledConcat(Concat):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.stored = ShuffledTable(self.documents, self.selection.records, self.context)

    def load(self) -> None:
        super().load()
        records, counts = self.selection.records, self.stored.counts
        tokens = self.stored.entry.notes["tokens"]
        own = self.tokens.start + running_total(tokens)[:-1], tokens, running_total(counts)[:-1], counts
        shared = records.start, len(records), self.context.key("partners").view(np.int64), 0, 0
        self._parts = np.stack(np.broadcast_arrays(*own, *shared), axis=1)
        self._table = Table(self.stored.table_parts(), _VALUE_BYTES, self.context.files)

    def joined(self, plans: Sequence[Self]) -> Self:
        joined, counts = super().joined(plans), [len(plan._parts) for plan in plans]
        parts = [part for plan in plans for part in plan._table.parts]
        joined._table = Table(parts, _VALUE_BYTES, self.context.files)
        joined._parts = np.concatenate([plan._parts for plan in plans])
        documents = [plan.documents for plan in plans]
        bases = np.hstack([bases_of(documents), bases_of([subset.stored for subset in documents])])
        joined._parts[:, [_SELECTED_FROM, _START, _RECORD_BASE, _TOKEN_BASE]] += bases.repeat(counts, axis=0)
        return joined

    def cache_key(self, *settings: Any) -> list[Any]:
        return super().cache_key(self.stored.entry.key, *settings)

    def segments(self, picks: Picks) -> Segments:
        size = self.stored.group_size
        stretches, parts, offsets, counts = _locate_marks(self._parts, self._runs(picks), size)
        marks = self._table.read(parts, offsets, counts)
        places, counts = _locate_groups(self._parts, parts, marks, counts, size)
        documents = self._documents_at(parts, places, counts)
        bounds, fields = _cut(self._parts, stretches, places, documents, counts, picks.epochs, size)
        return Segments(bounds, Pieces(*fields[:-1]), fields[-1])

    def _documents_at(self, parts: np.ndarray, places: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """Runs of the table's documents. Each has one more, which says where its last document ends."""
        values = self._table.read(parts, DOCUMENT_BYTES * places, DOCUMENT_VALUES * (counts + 1))
        return values.reshape(-1, DOCUMENT_VALUES)

    def _tokens_before(self, rank: int, count: int) -> np.ndarray:
        """The bounds of the tokens of `count` documents from this rank on, or up to the end of its part."""
        part, place = divmod(rank, self.stored.part_size)
        count = min(count, self.stored.counts[part] - place)
        documents = self._documents_at(np.array([part]), np.array([place]), np.array([count]))
        return self._parts[part, _START] + documents[:, BEFORE]

    def _first_tokens(self, record: int) -> Callable[[np.ndarray], np.ndarray]:
        records, size = self.selection.records, self.stored.group_size
        group, place = divmod(ranks_of(record - records.start, 1, len(records)).item(), size)
        before = self._tokens_before(group * size, size)
        return lambda epochs: _first_tokens(before, place, self._parts[0, _KEY], epochs, group)

    @property
    def work_needs_reads(self) -> bool:
        return True

    def _count_most_segments(self) -> int:
        return most_segments_in_ring(self._worst_lengths(), min(self.length, len(self.tokens)))

    def _worst_lengths(self) -> Iterator[np.ndarray]:
        """Lengths that put at least as many segments in a row as any epoch does.

        Both ends of each group get its shortest documents, so lengths 1 2 3 4 5 become 1 2 3 2 1.
        """
        size, rank = self.stored.group_size, 0
        while rank < len(self.selection.records):
            lengths = np.diff(self._tokens_before(rank, _GROUPS_SCANNED_AT_ONCE * size))
            groups = np.sort(np.pad(lengths, (0, -len(lengths) % size)).reshape(-1, size))
            places, empty = np.arange(size), (groups == 0).sum(axis=1, keepdims=True)
            yield np.take_along_axis(groups, np.minimum(places, size - 1 - places + empty), axis=1).ravel()
            rank += len(lengths)


@kernel
def _begin_shuffle(key: np.int64, epoch: int, group: int, order: np.ndarray) -> np.uint64:
    """Resets `order`, which has an item for each of a group's documents. Returns the key of their shuffle."""
    for i in range(len(order)):
        order[i] = i
    return fold(fold(np.uint64(key), epoch), group)


@kernel
def _choose(key: np.uint64, turn: int, documents: int) -> np.uint64:
    """The item of `order` that comes at this turn of a Fisher-Yates shuffle. What it gives is permanent."""
    bits = fold(key, turn) >> np.uint64(32)
    return np.uint64(turn) + (bits * np.uint64(documents - turn) >> np.uint64(32))


@kernel
def _first_tokens(
    before: np.ndarray, place: int, key: np.int64, epochs: np.ndarray, group: int
) -> np.ndarray:
    """Where the document at `place` of a group begins in each epoch. `before` bounds the group's tokens."""
    firsts, order = np.full(len(epochs), before[0]), np.empty(len(before) - 1, np.int64)
    for i in range(len(epochs)):
        group_key = _begin_shuffle(key, epochs[i], group, order)
        for turn in range(len(order)):
            chosen = _choose(group_key, turn, len(order))
            other, order[chosen] = order[chosen], order[turn]
            if other == place:
                break
            firsts[i] += before[other + 1] - before[other]
    return firsts


@brief_kernel
def _locate_marks(parts: np.ndarray, runs: np.ndarray, group_size: int) -> tuple[np.ndarray, ...]:
    """The stretches of rows' `runs` of tokens, and the part, offset and count of the marks around each."""
    found, starts = [], parts[:, _START]
    for row in range(len(runs)):
        token, left, start, stop = runs[row, 0], runs[row, 1], runs[row, 2], runs[row, 3]
        while left:
            part = last_at_most(starts, token)
            wanted = min(left, starts[part] + parts[part, _TOKENS] - token)
            found.append((row, part, token - starts[part], wanted))
            token, left = start if token + wanted == stop else token + wanted, left - wanted
    stretches = np.empty((len(found), 4), np.int64)
    offsets, counts = np.empty(len(found), np.int64), np.empty(len(found), np.int64)
    for i, (row, part, token, wanted) in enumerate(found):
        directory, _, spacing = part_layout(parts[part, _DOCUMENTS], parts[part, _TOKENS], group_size)
        stretches[i] = row, part, token, wanted
        offsets[i] = _VALUE_BYTES * (directory + token // spacing)
        counts[i] = (token + wanted - 1) // spacing - token // spacing + 2
    return stretches, stretches[:, _PART].copy(), offsets, counts


@brief_kernel
def _locate_groups(
    parts: np.ndarray, numbers: np.ndarray, marks: np.ndarray, mark_counts: np.ndarray, group_size: int
) -> tuple[np.ndarray, np.ndarray]:
    """For each stretch, the place of the first document of its groups, and how many documents they have."""
    places, counts, at = np.empty_like(numbers), np.empty_like(numbers), 0
    for i in range(len(numbers)):
        places[i], at = marks[at] * group_size, at + mark_counts[i]
        counts[i] = min((marks[at - 1] + 1) * group_size, parts[numbers[i], _DOCUMENTS]) - places[i]
    return places, counts


@kernel
def _cut(
    parts: np.ndarray,
    stretches: np.ndarray,
    places: np.ndarray,
    documents: np.ndarray,
    counts: np.ndarray,
    epochs: np.ndarray,
    group_size: int,
) -> tuple[np.ndarray, np.ndarray]:
    """The bounds of each row's pieces; and the fields of `Pieces`, then their segments' lengths.

    Args:
        documents: For each stretch in turn, `counts[i]` + 1 documents of its part from `places[i]` on.
    """
    bounds, scratch = np.zeros(len(epochs) + 1, np.int64), np.empty(group_size, np.int64)
    table, used, at = np.empty((len(documents), 6), np.int64), 0, 0
    for i in range(len(stretches)):
        row, part, token = stretches[i, _ROW], parts[stretches[i, _PART]], stretches[i, _FROM]
        stop = token + stretches[i, _WANTED]
        for skipped in range(0, counts[i], group_size):
            group = documents[at + skipped : at + min(skipped + group_size, counts[i]) + 1]
            if group[-1, BEFORE] <= token or token == stop:
                continue
            rank, order, end = part[_RANK] + places[i] + skipped, scratch[: len(group) - 1], group[0, BEFORE]
            key = _begin_shuffle(part[_KEY], epochs[row], rank // group_size, order)
            for turn in range(len(order)):
                chosen = _choose(key, turn, len(order))
                place, order[chosen] = order[chosen], order[turn]
                size = group[place + 1, BEFORE] - group[place, BEFORE]
                end += size
                if end > token:
                    start, length = size - (end - token), min(end, stop) - token
                    record = part[_SELECTED_FROM] + document_at(rank + place, part[_SELECTED])
                    stored = part[_RECORD_BASE] + group[place, RECORD]
                    first = part[_TOKEN_BASE] + group[place, FIRST] + start
                    table[used] = record, start, min(length + 1, size - start), first, stored, length
                    used, token = used + 1, token + length
                    if token == stop:
                        break
        bounds[row + 1], at = used, at + counts[i] + 1
    return bounds, table[:used].T.copy()
