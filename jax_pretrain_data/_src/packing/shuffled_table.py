"""The table behind `shuffle_documents`: a source's documents in one random order, cut into *groups*.

A document's *rank* is its place in that order. No seed decides it, so one table serves every run.

The table is built in two passes, each in parts that any machine can build in bounded memory. First a run of
consecutive documents is *dealt*: sorted by the part of the table that each goes to. Then each part collects
its documents from every deal. A part is a stream of int64 values:

    documents   for each, the tokens before it in the part, and its record and first token as they are
                stored, so that a subset has nothing to look up; then one more, for the total
    directory   for evenly spaced tokens of the part, the group that holds each

So two reads find any run of tokens, and a start holds only the total of each part.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from jax_pretrain_data._src.core.compiling import brief_kernel, kernel
from jax_pretrain_data._src.core.counting import divide_up, running_total
from jax_pretrain_data._src.core.limits import LIMITS
from jax_pretrain_data._src.core.progress import progress
from jax_pretrain_data._src.core.random import ORDER_VERSION, make_key, permute, unpermute
from jax_pretrain_data._src.corpus.context import Context
from jax_pretrain_data._src.corpus.documents import Documents
from jax_pretrain_data._src.corpus.length_index import Pieces
from jax_pretrain_data._src.derived import Entry, EntryWriter, Part, TablePart, table_parts

BEFORE, RECORD, FIRST = range(3)  # In a deal, BEFORE has the document's place in its part, above its length.
DOCUMENT_VALUES = 3
DOCUMENT_BYTES = 8 * DOCUMENT_VALUES
_DEALT_AT_ONCE = 1 << 18
_MARKS_PER_GROUP = 8  # in the directory. One row in so many reads a group that it does not need.
_RANK_KEY = make_key("shuffle_documents")  # It decides the order, so it can never change.


class ShuffledTable:
    """The cache entries of the table of a source's selected `records`. Making one reads nothing."""

    def __init__(self, documents: Documents, records: range, context: Context) -> None:
        self._documents, self._records, self._context = documents, records, context
        self.group_size = LIMITS.documents_per_group
        self.part_size = divide_up(LIMITS.pieces_per_part, self.group_size) * self.group_size
        firsts = np.arange(0, len(records), self.part_size)
        self.counts = np.minimum(self.part_size, len(records) - firsts)  # of documents, by part and by deal
        self._subject = f"source {context.name!r}"
        lengths = documents.cache_key, documents.lengths.overview.checksum
        key = [lengths, repr(records), self.group_size, self.part_size, ORDER_VERSION]
        self.entry = context.cache.entry("document-order", key, self._summarise, of=self._subject)
        self.deal_entry = self._numbered("dealt-documents", self._build_deal)
        self.part_entry = self._numbered("shuffled-documents", self._build_part)

    def _numbered(self, kind: str, build: Callable[[int, EntryWriter], Any]) -> Callable[[int], Entry]:
        @functools.cache
        def entry(number: int) -> Entry:
            key = [self.entry.key, number]
            return self._context.cache.entry(kind, key, functools.partial(build, number), of=self._subject)

        return entry

    def listed_parts(self) -> list[Part]:
        """The parts of either pass."""
        return [Part(number, DOCUMENT_BYTES * count) for number, count in enumerate(self.counts.tolist())]

    def table_parts(self) -> list[TablePart]:
        """The parts, as those of a `Table` with one value a row."""
        layouts = (part_layout(count, 0, self.group_size) for count in self.counts.tolist())
        return table_parts(self.part_entry, [values + marks for values, marks, _ in layouts])

    def _build_deal(self, number: int, writer: EntryWriter) -> None:
        first, count = number * self.part_size, int(self.counts[number])
        ranks = ranks_of(first, count, len(self._records))
        bounds = running_total(np.bincount(ranks // self.part_size, minlength=len(self.counts)))
        dealt, free = np.empty((count, DOCUMENT_VALUES), np.int64), bounds[:-1].copy()
        for start in range(0, count, _DEALT_AT_ONCE):
            stored = self._as_stored(self._records[first : first + count][start : start + _DEALT_AT_ONCE])
            _deal(ranks[start:], stored.counts, stored.records, stored.firsts, self.part_size, free, dealt)
        writer.write(dealt)
        writer.add("bounds", bounds)

    def _as_stored(self, records: range) -> Pieces:
        index, numbers = self._documents.lengths, np.arange(records.start, records.stop)
        lengths = np.concatenate(list(index.scan(records)))
        firsts = index.tokens_before(numbers[:1]) + running_total(lengths)[:-1]
        return self._documents.stored_pieces(Pieces(numbers, np.zeros_like(numbers), lengths, firsts))

    def _build_part(self, number: int, writer: EntryWriter) -> dict[str, Any]:
        count, files = int(self.counts[number]), self._context.files
        documents = np.zeros((count + 1, DOCUMENT_VALUES), np.int64)

        def collect(deal: Entry) -> None:
            start, stop = DOCUMENT_BYTES * deal.array("bounds")[number : number + 2, None]
            dealt = deal.read_ranges(start, stop - start).view(np.int64)
            _place(dealt.reshape(-1, DOCUMENT_VALUES), documents)

        deals = list(map(self.deal_entry, range(len(self.counts))))
        for deal, is_stored in zip(deals, files.map(Entry.find, deals), strict=True):
            if not is_stored:  # Built at once, they would not fit in memory.
                deal.ensure()
        files.map(collect, deals)
        before = documents[:, BEFORE].cumsum(out=documents[:, BEFORE])
        tokens = int(before[-1])
        _, marks, spacing = part_layout(count, tokens, self.group_size)
        writer.write(documents)
        writer.write(before[: count : self.group_size].searchsorted(spacing * np.arange(marks), "right") - 1)
        return {"tokens": tokens}

    def _summarise(self, writer: EntryWriter) -> dict[str, Any]:
        tokens: list[int] = []
        with progress(f"Shuffling the documents of {self._subject}", len(self.counts)) as report:
            for number in range(len(self.counts)):
                tokens.append(self.part_entry(number).notes["tokens"])
                report(len(tokens))
        return {"tokens": tokens}


@brief_kernel
def part_layout(documents: int, tokens: int, group_size: int) -> tuple[int, int, int]:
    """A part's values before its directory, the marks in that, and the tokens from one mark to the next.

    >>> part_layout(5, 100, group_size=4)
    (18, 17, 7)
    """
    gaps = _MARKS_PER_GROUP * ((documents + group_size - 1) // group_size)
    return DOCUMENT_VALUES * (documents + 1), gaps + 1, tokens // gaps + 1


@kernel
def document_at(rank: int, documents: int) -> int:
    """Which of so many documents has this rank."""
    return permute(rank, documents, _RANK_KEY)


@kernel
def ranks_of(first: int, count: int, documents: int) -> np.ndarray:
    """The inverse of `document_at`, for `count` consecutive documents."""
    ranks = np.empty(count, np.int64)
    for i in range(count):
        ranks[i] = unpermute(first + i, documents, _RANK_KEY)
    return ranks


@kernel
def _deal(
    ranks: np.ndarray,
    lengths: np.ndarray,
    records: np.ndarray,
    firsts: np.ndarray,
    part_size: int,
    free: np.ndarray,
    dealt: np.ndarray,
) -> None:
    """Goes on with a counting sort of documents by part. `free` has each part's next row of `dealt`."""
    for i in range(len(lengths)):
        part, place = divmod(ranks[i], part_size)
        dealt[free[part]] = place << 32 | lengths[i], records[i], firsts[i]
        free[part] += 1


@kernel
def _place(dealt: np.ndarray, documents: np.ndarray) -> None:
    """Puts dealt documents in their places. A length goes to the next place, to be added up later."""
    for i in range(len(dealt)):
        place, length = divmod(dealt[i, BEFORE], 1 << 32)
        documents[place, RECORD], documents[place, FIRST] = dealt[i, RECORD], dealt[i, FIRST]
        documents[place + 1, BEFORE] = length
