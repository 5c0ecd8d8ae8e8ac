"""The table of the records that a `Choice` keeps.

It is built in parts, each from one run of stored records, in bounded memory. A part's stream has a line for
each kept record: its stored number and, for documents, its first token. Their lengths follow. A start reads
only a summary of the parts, which is the top level of a length index.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from jax_pretrain_data._src.core.counting import divide_up, running_total
from jax_pretrain_data._src.core.progress import progress
from jax_pretrain_data._src.corpus.context import Context
from jax_pretrain_data._src.corpus.documents import Documents
from jax_pretrain_data._src.corpus.length_index import LengthIndex, Pieces
from jax_pretrain_data._src.corpus.page_tables import HELD, PageWriter, load_index, page_size
from jax_pretrain_data._src.corpus.records import Collection
from jax_pretrain_data._src.corpus.selecting.choice import Choice
from jax_pretrain_data._src.corpus.selecting.kernels import stored_pieces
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
from jax_pretrain_data._src.storage.file import File

_RECORDS_A_PART = 1 << 22  # The keys hold it, since it decides what each has.
# A part has at most one page for so many of the stored index, which a start holds as well.
_STORED_PAGES_A_PAGE = 3
BYTES_A_JUDGED_RECORD = 32  # roughly, to size the tasks of `prepare`


class Kept:
    """The kept among some `records` of one source. Its `counts` build whatever the cache lacks."""

    def __init__(self, stored: Collection, records: range, choice: Choice, context: Context) -> None:
        self.stored, self.records, self.choice, self.context = stored, records, choice, context
        self._index = stored.lengths if isinstance(stored, Documents) else None
        self.line_bytes = 16 if self._index else 8
        self._page = page_size(len(stored))
        source = [
            stored.cache_key,
            stored.identity,
            stored.content_hash,
            self._index and self._index.overview.checksum,
        ]
        key = [
            source,
            choice.cache_key(stored, context),
            records.start,
            records.stop,
            _RECORDS_A_PART,
            self._page,
        ]
        self._subject = f"source {context.name!r}"
        self.entry = context.cache.entry("selection", key, self._summarise, of=self._subject)
        self.key = self.entry.key
        self._builds: list[int] = []  # the hash of each part, once the summary is there
        self._part_count = divide_up(len(records), _RECORDS_A_PART)
        self.part_entry = functools.cache(self._part_entry)

    @functools.cached_property
    def _summary(self) -> Entry | EntryReader:
        stored = None if self.context.cache.mode == "rebuild" else self.entry.load()
        self.context.checks.report_each(stored.findings if stored else {})
        summary = stored or self.entry
        self._builds = summary.array("builds").tolist()
        return summary

    @functools.cached_property
    def counts(self) -> np.ndarray:
        """How many records each part keeps."""
        return self._summary.array("counts")

    def listed_parts(self) -> list[Part]:
        if self.entry.find():  # A part that is built again must then be the one that the summary knows.
            self._builds = self.entry.array("builds").tolist()
        size = BYTES_A_JUDGED_RECORD * min(len(self.records), _RECORDS_A_PART)
        return [Part(number, size) for number in range(self._part_count)]

    @functools.cached_property
    def blocks(self) -> np.ndarray | None:
        return None if self.stored.blocks is None else self._summary.array("blocks")

    def load_index(self) -> LengthIndex:
        counts = self.counts.tolist()
        offsets = [sealed_size(self.line_bytes * count) for count in counts]
        lengths = [
            _KeptLengths(part.entry, offset + 4 * part.rows)
            for part, offset in zip(table_parts(self.part_entry, counts), offsets, strict=True)
        ]
        return load_index(self._summary, self.counts, np.array(offsets), lengths, self.context.files)

    def _part_entry(self, number: int) -> Entry:
        start = number * _RECORDS_A_PART
        build = functools.partial(self._build_part, self.records[start : start + _RECORDS_A_PART])
        expected = BuildId(self._builds[number]) if self._builds else None
        key = [self.key, number]
        return self.context.cache.entry("kept-records", key, build, of=self._subject, expected=expected)

    def _build_part(self, records: range, writer: EntryWriter) -> dict[str, Any]:
        lengths = np.concatenate(list(self._index.scan(records))) if self._index else None
        keeps, passed, present, lacking = self.choice.judge(self.stored, records, lengths, self.context)
        places = np.flatnonzero(keeps)
        notes: dict[str, Any] = {
            "count": len(places),
            "passed": passed,
            "present": present,
            "lacking": lacking,
        }
        if (blocks := self.stored.blocks) is not None:
            inner = blocks[slice(*blocks.searchsorted([records.start, records.stop]))]
            notes["blocks"] = places.searchsorted(inner - records.start).tolist()
        if self._index is None or lengths is None:
            writer.write(records.start + places)
            return notes
        firsts = self._index.tokens_before(np.array([records.start])) + running_total(lengths)[places]
        writer.write(np.stack([records.start + places, firsts], axis=1))
        return notes | self._write_lengths(lengths[places].astype(np.int32), len(records), writer)

    def _write_lengths(self, lengths: np.ndarray, stored: int, writer: EntryWriter) -> dict[str, Any]:
        writer.add("kept_lengths", lengths)  # It is the first array.
        widening = max(1, divide_up(_STORED_PAGES_A_PAGE * len(lengths), stored))
        pages = PageWriter(writer, self._page * widening)
        pages.add_file(self._subject, len(lengths), [lengths] if len(lengths) else [])
        return pages.notes

    def _summarise(self, writer: EntryWriter) -> dict[str, Any]:
        entries, notes = [self.part_entry(number) for number in range(self._part_count)], []
        with progress(f"Selecting the records of {self._subject}", len(entries)) as report:
            for entry in entries:
                notes.append(entry.notes)
                report(len(notes))
        counts = np.array([part["count"] for part in notes], np.int64)
        self.choice.check(self.stored, self.records, notes, self.context)
        writer.add("counts", counts)
        writer.add("builds", np.array([entry.content_hash() for entry in entries], np.int64))
        if self.stored.blocks is not None:
            bounds = running_total(counts)
            blocks = [
                first + np.array(part["blocks"], np.int64) for first, part in zip(bounds, notes, strict=False)
            ]
            writer.add("blocks", np.unique(np.concatenate([bounds[[0, -1]], *blocks])))
        if self._index is None:
            return {}
        pages = PageWriter(writer, self._page)
        for entry in entries:
            pages.add_written(entry)
        return pages.notes | {"page": HELD if self._page == HELD else [part["page"] for part in notes]}


class _KeptLengths(NamedTuple):
    """The lengths of one part's records, which follow its lines."""

    entry: Callable[[], Entry]
    end: int  # their end in the entry's file

    def lengths_file(self) -> File:
        return self.entry().presumed_file(self.end)

    def repair_lengths(self) -> None:
        self.entry().array("kept_lengths")


class KeptTable(Table):
    """Reads the lines of one `Kept`, or of several whose records are numbered one after another."""

    def __init__(self, several: Sequence[Kept], bases: np.ndarray) -> None:
        """`bases` has the number that each one's first stored record and token now have."""
        parts = [part for kept in several for part in table_parts(kept.part_entry, kept.counts.tolist())]
        super().__init__(parts, several[0].line_bytes, several[0].context.files)
        self.several, self._bases = several, bases.repeat([len(kept.counts) for kept in several], axis=0)

    @classmethod
    def of(cls, kept: Kept) -> Self:
        return cls([kept], np.zeros((1, 2), np.int64))

    def _lines(self, records: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        parts, offsets = self.locate(records)
        return self.read(parts, offsets), parts

    def stored_pieces(self, pieces: Pieces) -> Pieces:
        records, firsts = stored_pieces(*self._lines(pieces.records), self._bases, pieces.starts)
        return Pieces(records, pieces.starts, pieces.counts, firsts)

    def stored_records(self, records: np.ndarray) -> np.ndarray:
        lines, parts = self._lines(records)
        return lines[:: self._row_bytes // 8] + self._bases[parts, 0]

    def stored_record(self, record: int) -> int:
        return int(self.stored_records(np.array([record]))[0])

    def kept_among(self, stored: np.ndarray) -> np.ndarray:
        """The numbers that these stored records now have, if they are kept."""
        low, span = np.zeros_like(stored), len(self)
        while span > 1:  # All are bisected at once, so that each round is one gather.
            half = span // 2
            low += half * (self.stored_records(low + half) <= stored)
            span -= half
        return low[self.stored_records(low) == stored]
