"""`none`: each row holds one document, or one piece of a split document."""

from typing import Any

import numpy as np

from jax_pretrain_data._src.core.counting import running_total
from jax_pretrain_data._src.core.errors import logger
from jax_pretrain_data._src.corpus.documents import Tokens
from jax_pretrain_data._src.corpus.length_index import Pieces
from jax_pretrain_data._src.derived import EntryWriter
from jax_pretrain_data._src.packing.overlong import Survey
from jax_pretrain_data._src.packing.pieces import PiecePlan, equal_range
from jax_pretrain_data._src.packing.plan import Segments
from jax_pretrain_data._src.packing.rows import Holders, Picks, in_every_epoch


class Unpacked(PiecePlan):
    """Rows and records go in step, unless some give no row or several. Only then is there a table."""

    is_sorted = False
    is_joinable = False

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        overlong, spec = self.overlong, self.documents.spec
        self.max_segments = overlong.segments_per_piece
        # With costly lengths, and a row for every record, an overlong record shows when it is read.
        self._is_measured = bool(overlong.needs_table or spec.attachments or not spec.lengths_are_costly)
        self._truncated: set[int] = set()
        if self._is_measured and overlong.may_occur:
            self._table_key = self._key_of_table()
            self.entry = self._entry("unpacked", [self._table_key, overlong.policy], self._plan)
        self.has_table = self.entry is not None and overlong.needs_table

    def _plan(self, writer: EntryWriter) -> dict[str, Any]:
        survey = self.overlong.checked_survey()
        if self.has_table and self.selection.window:
            writer.add("block_rows", self._rows_before(self.selection.blocks(self.documents)))
        return {"overlong": survey, "parts": self._build_table() if self.has_table else None}

    def load(self) -> None:
        if self.entry:
            self.overlong.report(Survey(*self.entry.notes["overlong"]))
            if self.has_table:
                self._open_table(self.entry.notes["parts"])

    def _rows_before(self, records: np.ndarray) -> np.ndarray:
        rows, start, earlier = np.zeros_like(records), self.selection.records.start, 0
        for lengths in self.documents.lengths.scan(self.selection.records):
            counts = self.overlong.piece_counts(lengths, start)
            here = slice(*records.searchsorted([start, start + len(lengths) + 1]))
            rows[here] = earlier + running_total(counts)[records[here] - start]
            start, earlier = start + len(lengths), earlier + int(counts.sum())
        return rows

    def __len__(self) -> int:
        return len(self.table) if self.has_table else len(self.selection.records)

    @property
    def counts(self) -> dict[str, int]:
        return super().counts if self._is_measured else {"records": len(self), "rows": len(self)}

    def most_segments(self, *, may_scan: bool = False) -> int:
        return self.overlong.segments_per_piece

    @property
    def work_needs_reads(self) -> bool:
        return self.has_table or self.documents.spec.has_pairs or super().work_needs_reads

    def _placed(self, picks: Picks) -> Segments:
        bounds = np.arange(len(picks.rows) + 1)
        if self.has_table:
            return self._read_pieces(picks.members, bounds, *self.table.locate(picks.rows))
        records = self.records_in_blocks(picks)
        firsts, lengths = self.documents.lengths.find(records)
        counts = np.minimum(lengths, self._rule.most)
        pieces = Pieces(records, np.zeros_like(records), counts, firsts)
        return Segments(bounds, pieces, np.minimum(counts, self.length))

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
        if self.overlong.policy == "error":
            length = len(self.documents.read(self.documents.whole(np.array([record]))).ids)
            which = f"records in source {self.context.name!r} are"
            raise self.overlong.refusal(which, record, length, " Only truncate lets a saved run resume.")
        if record not in self._truncated:
            if len(self.overlong.untrained(np.array([record]))):
                self.context.checks.report(
                    "untrained_records", self.overlong.untrained_problem("records", record)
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
        return rows if self.overlong.policy == "split" else self.records_in_blocks(Picks.of(rows))

    def records_in_blocks(self, picks: Picks) -> np.ndarray:
        """Each row's record."""
        if self.has_table:
            return self._placed(picks).pieces.records
        return picks.rows + self.selection.records.start

    def holders(self, record: int) -> Holders:
        def record_in(row: int) -> int:
            return self.records_in_blocks(Picks.of(np.array([row])))[0]

        return in_every_epoch(equal_range(range(len(self)), record, record_in))

    def first_rows_of_blocks(self) -> np.ndarray:
        if self.entry and self.has_table:
            return self.entry.array("block_rows")
        return self.selection.blocks(self.documents) - self.selection.records.start
