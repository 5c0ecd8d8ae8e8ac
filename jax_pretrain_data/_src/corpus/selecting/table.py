"""The table of a subset: for each record that the filters keep, where it is stored.

A row has the record's stored number and, for a document, its first token. Each part is built from one run of
stored records, in bounded memory, and has the kept documents' lengths after its rows. A start reads only a
summary of the parts, which holds their counts and the pages of the subset's length index.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from jax_pretrain_data._src.core.compiling import brief_kernel
from jax_pretrain_data._src.core.counting import divide_up, running_total
from jax_pretrain_data._src.core.limits import LIMITS
from jax_pretrain_data._src.core.progress import progress
from jax_pretrain_data._src.corpus.context import Context
from jax_pretrain_data._src.corpus.documents import Documents
from jax_pretrain_data._src.corpus.length_index import (
    HELD,
    CachedLengths,
    LengthIndex,
    PageWriter,
    Pieces,
    load_index,
    page_size,
)
from jax_pretrain_data._src.corpus.records import Collection
from jax_pretrain_data._src.corpus.selecting.filters import Filters
from jax_pretrain_data._src.derived import (
    BuildId,
    Entry,
    EntryReader,
    EntryWriter,
    Part,
    Table,
    sealed_size,
    table_parts,
)
from jax_pretrain_data._src.derived.table import TablePart

# A part has at most one page for so many of the stored index, which a start holds as well.
_STORED_PAGES_A_PAGE = 3
BYTES_A_JUDGED_RECORD = 32  # roughly, to size the tasks of `prepare`


class SubsetParts:
    """The cache entries of the subset that `filters` leave of a source's `records`: parts and a summary."""

    def __init__(self, stored: Collection, records: range, filters: Filters, context: Context) -> None:
        self.stored, self.records, self.filters, self.context = stored, records, filters, context
        self._index = stored.lengths if isinstance(stored, Documents) else None
        self.row_bytes = 16 if self._index else 8
        self._page, self._part_size = page_size(len(stored)), LIMITS.records_per_subset_part
        self._part_count, self._subject = divide_up(len(records), self._part_size), f"source {context.name!r}"
        source = stored.cache_key, stored.identity, stored.content_hash, self._index and self._index.overview
        sizes = records.start, records.stop, self._part_size, self._page
        key = [source, filters.cache_key(stored, context), sizes]
        self.entry = context.cache.entry("selection", key, self._summarise, of=self._subject)
        self._builds: list[int] = []  # the hash of each part, once the summary is there
        self.part_entry = functools.cache(self._part_entry)

    @functools.cached_property
    def _summary(self) -> Entry | EntryReader:
        stored = None if self.context.cache.mode == "rebuild" else self.entry.load()
        self.context.checks.report_each(stored.findings if stored else {})
        summary = stored or self.entry
        self._builds = summary.array("builds").tolist()
        return summary

    @functools.cached_property
    def table_parts(self) -> list[TablePart]:
        """The parts, with how many records each keeps. Asking builds whatever the cache lacks."""
        return table_parts(self.part_entry, self._summary.array("counts").tolist())

    def listed_parts(self) -> list[Part]:
        if self.entry.find():  # A part that is built again must then be the one that the summary knows.
            self._builds = self.entry.array("builds").tolist()
        size = BYTES_A_JUDGED_RECORD * min(len(self.records), self._part_size)
        return [Part(number, size) for number in range(self._part_count)]

    @functools.cached_property
    def blocks(self) -> np.ndarray | None:
        return None if self.stored.blocks is None else self._summary.array("blocks")

    @functools.cached_property
    def lengths(self) -> LengthIndex:
        """The length index of the subset's documents."""
        offsets = [sealed_size(self.row_bytes * part.rows) for part in self.table_parts]
        stored = [
            CachedLengths(part.entry, offset + 4 * part.rows)
            for part, offset in zip(self.table_parts, offsets, strict=True)
        ]
        counts = self._summary.array("counts")
        return load_index(self._summary, counts, np.array(offsets), stored, self.context.files)

    def _part_entry(self, number: int) -> Entry:
        start = number * self._part_size
        build = functools.partial(self._build_part, self.records[start : start + self._part_size])
        expected = BuildId(self._builds[number]) if self._builds else None
        key = [self.entry.key, number]
        return self.context.cache.entry("kept-records", key, build, of=self._subject, expected=expected)

    def _build_part(self, records: range, writer: EntryWriter) -> dict[str, Any]:
        lengths = np.concatenate(list(self._index.scan(records))) if self._index else None
        kept, notes = self.filters.judge(self.stored, records, lengths, self.context)
        if (blocks := self.stored.blocks) is not None:
            inner = blocks[slice(*blocks.searchsorted([records.start, records.stop]))]
            notes["blocks"] = kept.searchsorted(inner - records.start).tolist()
        if self._index is None or lengths is None:
            writer.write(records.start + kept)
            return notes
        firsts = self._index.tokens_before(np.array([records.start])) + running_total(lengths)[kept]
        writer.write(np.stack([records.start + kept, firsts], axis=1))
        widening = max(1, divide_up(_STORED_PAGES_A_PAGE * len(kept), len(records)))
        pages = PageWriter(writer, self._page * widening, with_lengths=True)
        pages.add_file(self._subject, len(kept), [lengths[kept]] if len(kept) else [])
        return notes | pages.notes

    def _summarise(self, writer: EntryWriter) -> dict[str, Any]:
        entries, notes = [self.part_entry(number) for number in range(self._part_count)], []
        with progress(f"Selecting the records of {self._subject}", len(entries)) as report:
            for entry in entries:
                notes.append(entry.notes)
                report(len(notes))
        counts = np.array([part["count"] for part in notes], np.int64)
        self.filters.check(self.stored, self.records, notes, self.context)
        writer.add("counts", counts)
        writer.add("builds", np.array([entry.content_hash() for entry in entries], np.int64))
        if self.stored.blocks is not None:
            bounds = running_total(counts)
            blocks = [bounds[n] + np.array(part["blocks"], np.int64) for n, part in enumerate(notes)]
            writer.add("blocks", np.unique(np.concatenate([bounds[[0, -1]], *blocks])))
        if self._index is None:
            return {}
        pages = PageWriter(writer, self._page)
        for entry in entries:
            pages.add_written(entry)
        return pages.notes | {"page": HELD if self._page == HELD else [part["page"] for part in notes]}


class SubsetTable(Table):
    """Reads the table of one source's subset, or of several whose records are numbered one after another.

    Args:
        bases: The number that each source's first stored record and token have once they are joined.
    """

    def __init__(self, sources: Sequence[SubsetParts], bases: np.ndarray) -> None:
        parts = [part for source in sources for part in source.table_parts]
        super().__init__(parts, sources[0].row_bytes, sources[0].context.files)
        self.sources = sources
        self._bases = bases.repeat([len(source.table_parts) for source in sources], axis=0)

    @property
    def source(self) -> SubsetParts:
        """The only source. Joined tables are read, and asked nothing else."""
        (source,) = self.sources
        return source

    def stored_pieces(self, pieces: Pieces) -> Pieces:
        parts, offsets = self.locate(pieces.records)
        records, firsts = _stored_pieces(self.read(parts, offsets), parts, self._bases, pieces.starts)
        return Pieces(records, pieces.starts, pieces.counts, firsts)

    def stored_records(self, records: np.ndarray) -> np.ndarray:
        parts, offsets = self.locate(records)
        return self.read(parts, offsets)[:: self._row_bytes // 8] + self._bases[parts, 0]

    def numbers_of(self, stored: np.ndarray) -> np.ndarray:
        """The numbers in the subset of those of the `stored` records that it holds."""
        low, span = np.zeros_like(stored), len(self)
        while span > 1:  # All are bisected at once, so that each round is one gather.
            half = span // 2
            low += half * (self.stored_records(low + half) <= stored)
            span -= half
        return low[self.stored_records(low) == stored]


@brief_kernel
def _stored_pieces(
    rows: np.ndarray, parts: np.ndarray, bases: np.ndarray, starts: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each piece's stored record and first token. `bases` has what each part's rows count from."""
    records, firsts = np.empty(len(parts), np.int64), np.empty(len(parts), np.int64)
    for i in range(len(parts)):
        records[i] = bases[parts[i], 0] + rows[2 * i]
        firsts[i] = bases[parts[i], 1] + rows[2 * i + 1] + starts[i]
    return records, firsts
