"""`none`: one record, or one piece of a split record, a row."""

from typing import Any

import numpy as np

from jax_pretrain_data._src.core.counting import running_total
from jax_pretrain_data._src.core.errors import logger
from jax_pretrain_data._src.corpus.context import Context
from jax_pretrain_data._src.corpus.documents import Documents, Tokens
from jax_pretrain_data._src.corpus.selection import Selection
from jax_pretrain_data._src.derived import Entry, EntryWriter
from jax_pretrain_data._src.packing.overlong import Overlong, Survey
from jax_pretrain_data._src.packing.piece_table import PartBuilder, PartEntries, PieceTable
from jax_pretrain_data._src.packing.plan import Plan, Segments
from jax_pretrain_data._src.packing.rows import Picks


class Unpacked(Plan):
    """Rows and records go in step, unless some give no row or several. Then a table lists the pieces."""

    def __init__(
        self, documents: Documents, selection: Selection, length: int, context: Context, overlong: Overlong
    ) -> None:
        super().__init__(documents, selection, length, context)
        self._overlong, self.max_segments = overlong, overlong.segments_a_piece
        self.continues, self.end_tokens = overlong.continues, overlong.end_tokens
        # With costly lengths, and a row for every record, an overlong record shows when it is read.
        self._is_measured = (
            overlong.needs_table or documents.spec.attachments or not documents.spec.lengths_are_costly
        )
        self._truncated: set[int] = set()
        self._table: PieceTable | None = None
        self._row_count = len(selection.records)
        self.entry: Entry | None = None
        self.parts: PartEntries | None = None
        if self._is_measured and overlong.may_occur:
            self._name_entries(overlong.needs_table)

    def _name_entries(self, has_table: bool) -> None:
        records, context = self.selection.records, self.context
        rule = self._overlong.rule(drops_empty=False)
        windows = [np.array([[records.start, records.stop]])]
        builder = PartBuilder(
            self.documents.lengths, lambda: windows, self._overlong, rule, context, is_sorted=False
        )
        parts_key = self.cache_key(rule, *self._overlong.further_limits)
        parts = PartEntries(builder, parts_key, context)

        def build(writer: EntryWriter) -> dict[str, Any]:
            survey = self._overlong.survey()
            self._overlong.refuse_if_due(survey)
            if has_table and self.selection.window:
                writer.add("block_rows", self._rows_before(self.selection.blocks(self.documents)))
            return {"overlong": survey, "parts": parts.build_all() if has_table else None}

        key, subject = [parts.key, self._overlong.policy], f"source {context.name!r}"
        self.entry = context.cache.entry("unpacked", key, build, of=subject)
        self.parts = parts if has_table else None

    def load(self) -> None:
        if self.entry:
            self._overlong.report(Survey(*self.entry.notes["overlong"]))
        if self.entry and self.parts:
            self._table = PieceTable.of(self.parts, self.entry.notes["parts"], self.length)
            self._row_count = len(self._table)

    def _rows_before(self, records: np.ndarray) -> np.ndarray:
        rows, start, earlier = np.zeros_like(records), self.selection.records.start, 0
        for lengths in self.documents.lengths.scan(self.selection.records):
            counts = self._overlong.piece_counts(lengths, start)
            here = slice(*records.searchsorted([start, start + len(lengths) + 1]))
            rows[here] = earlier + running_total(counts)[records[here] - start]
            start, earlier = start + len(lengths), earlier + int(counts.sum())
        return rows

    def __len__(self) -> int:
        return self._row_count

    @property
    def counts(self) -> dict[str, int]:
        return super().counts if self._is_measured else {"records": len(self), "rows": len(self)}

    def segments(self, picks: Picks) -> Segments:
        return self._overlong.in_segments(self._placed(picks))

    def _placed(self, picks: Picks) -> Segments:
        if self._table is None:
            return self._overlong.first_pieces(self.records_in_blocks(picks))
        bounds = np.arange(len(picks.rows) + 1)
        return self._table.segments(bounds, picks.members, *self._table.locate(picks.rows))

    def read(self, picks: Picks) -> tuple[Segments, Tokens]:
        if self._is_measured:
            return super().read(picks)
        records = self.records_in_blocks(picks)
        lengths = np.full_like(picks.rows, self.length)
        pieces = self.documents.whole(records)._replace(counts=lengths + 1)
        tokens = self.documents.read(pieces)
        for record in records[np.diff(tokens.bounds) > self.length].tolist():
            self._found_overlong(record)
        return Segments(np.arange(len(records) + 1), pieces, lengths), tokens

    def _found_overlong(self, record: int) -> None:
        if self._overlong.policy == "error":
            length = len(self.documents.read(self.documents.whole(np.array([record]))).ids)
            which = f"records in source {self.context.name!r} are"
            raise self._overlong.refusal(which, record, length, " Only truncate lets a saved run resume.")
        if record not in self._truncated:
            if len(self._overlong.untrained(np.array([record]))):
                self.context.checks.report(
                    "untrained_records", self._overlong.untrained_problem("records", record)
                )
            self._truncated.add(record)
            if len(self._truncated).bit_count() == 1:  # Only each power of two is logged.
                logger.warning(
                    "Truncated %s to %d tokens: %d records of source %r so far.",
                    self.documents.locate(record),
                    self.length,
                    len(self._truncated),
                    self.context.name,
                )

    def stable_ids(self, rows: np.ndarray) -> np.ndarray:
        return rows if self._overlong.policy == "split" else self.records_in_blocks(Picks.of(rows))

    def records_in_blocks(self, picks: Picks) -> np.ndarray:
        if self._table is None:
            return picks.rows + self.selection.records.start
        return self._placed(picks).pieces.records

    def first_rows_of_blocks(self) -> np.ndarray:
        if self.entry is None or self._table is None:
            return self.selection.blocks(self.documents) - self.selection.records.start
        return self.entry.array("block_rows")

    def summary(self) -> dict[str, Any]:
        return self._overlong.amend(super().summary())
