"""`best_fit`: whole records packed into rows by a plan that needs only their lengths.

The plan sorts pieces by length and gives each row some ranks in that order. Pieces of equal length
are interchangeable, so each epoch permutes them: rows keep their shape while records change partners.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from jax_pretrain_data._src.core.addresses import addresses_of
from jax_pretrain_data._src.core.counting import running_total
from jax_pretrain_data._src.core.random import ORDER_VERSION, permutation
from jax_pretrain_data._src.corpus.context import Context
from jax_pretrain_data._src.corpus.documents import Documents
from jax_pretrain_data._src.corpus.selection import Selection
from jax_pretrain_data._src.derived import EntryWriter
from jax_pretrain_data._src.packing.overlong import Overlong, Survey
from jax_pretrain_data._src.packing.piece_table import PartBuilder, PartEntries, PieceTable
from jax_pretrain_data._src.packing.plan import FindSegments, Plan, Segments
from jax_pretrain_data._src.packing.rows import Picks
from jax_pretrain_data._src.packing.window_plans import locate_rows, plan_window
from jax_pretrain_data._src.storage.gather import Upcoming

_WINDOWS_KEPT = 4  # for each lane


class BestFit(Plan):
    """Its entry holds an array for each window (`packing/window_plans.py`), read when it is reached."""

    is_joinable = True

    def __init__(
        self,
        documents: Documents,
        selection: Selection,
        length: int,
        context: Context,
        overlong: Overlong,
        max_segments: int | None,
    ) -> None:
        super().__init__(documents, selection, length, context)
        self.overlong, self.max_segments = overlong, max_segments
        self.continues, self.end_tokens = overlong.continues, overlong.end_tokens
        self._window_key = context.key("windows") if context.shuffle and selection.window else None
        rule = overlong.rule(drops_empty=True)
        key = self.cache_key(ORDER_VERSION, str(self._window_key), rule, *overlong.further_limits)
        builder = PartBuilder(
            documents.lengths, lambda: self.windows, overlong, rule, context, is_sorted=True
        )
        self.parts = PartEntries(builder, key, context)
        self.entry = context.cache.entry(
            "plan",
            [self.parts.key, overlong.policy, max_segments],
            self._plan,
            of=f"source {context.name!r}",
        )

    def load(self) -> None:
        notes = self.entry.notes
        self.overlong.report(Survey(*notes["overlong"]))
        self._window_rows = np.array(notes["window_rows"])
        self._window_bytes = np.array(notes["window_bytes"])
        self.table = PieceTable.of(self.parts, notes["parts"], self.length)
        self.window_plan = functools.lru_cache(_WINDOWS_KEPT * self.selection.lanes)(self._read_window)
        self._finder = _Finder([self], self.table)

    def __len__(self) -> int:
        return int(self._window_rows[-1])

    @functools.cached_property
    def windows(self) -> list[np.ndarray]:
        """For each set of records that is packed together, the (start, stop) of its blocks."""
        if self.selection.window is None:
            return [np.array([[self.selection.records.start, self.selection.records.stop]])]
        bounds = self.selection.blocks(self.documents)
        blocks = np.stack([bounds[:-1], bounds[1:]], axis=1)
        if self._window_key is not None:  # Dealt once: another deal would give another number of rows.
            blocks = blocks[permutation(len(blocks), self._window_key)]
        window = running_total(blocks[:, 1] - blocks[:, 0])[:-1] // self.selection.lane_window
        return np.split(blocks, np.flatnonzero(np.diff(window)) + 1)

    def _plan(self, writer: EntryWriter) -> dict[str, Any]:
        survey = self.overlong.survey()
        self.overlong.refuse_if_due(survey)
        parts = self.parts.build_all()
        window_rows, window_bytes, ranks = [0], [0], 0
        most_pieces = (self.max_segments or self.length) // self.overlong.segments_a_piece
        for _, group in itertools.groupby(self.parts.stretches(), key=lambda stretch: stretch.window):
            stretches = list(group)
            places = np.array([(stretch.part, stretch.first) for stretch in stretches])
            counts = np.array([stretch.counts for stretch in stretches])
            array, stop = plan_window(
                counts, places, most_pieces, window_rows[-1], ranks, self.overlong.kinds
            )
            writer.write(array)
            window_rows.append(stop)
            window_bytes.append(writer.stream_size)
            ranks += int(counts.sum())
        return {"overlong": survey, "parts": parts, "window_rows": window_rows, "window_bytes": window_bytes}

    def _read_window(self, window: int) -> np.ndarray:
        start, stop = self._window_bytes[window : window + 1], self._window_bytes[window + 1 : window + 2]
        return self.entry.read_ranges(start, stop - start)

    @functools.cached_property
    def _only_window(self) -> np.ndarray:
        return addresses_of([self.window_plan(0)])

    def segments(self, picks: Picks) -> Segments:
        return self.overlong.in_segments(self._placed(picks))

    def _placed(self, picks: Picks) -> Segments:
        if len(self._window_rows) == 2:
            return self._finder.segments(self._only_window, picks.members, picks)
        of_rows = self._window_rows.searchsorted(picks.rows, side="right") - 1
        numbers, places = np.unique(of_rows, return_inverse=True)
        windows = addresses_of(self.context.files.map(self.window_plan, numbers.tolist()))
        return self._finder.segments(windows, places, picks)

    @classmethod
    def join(cls, plans: Sequence[Self], documents: Documents, bases: np.ndarray) -> FindSegments:
        finder = _Finder(plans, PieceTable.joined([plan.table for plan in plans], bases))
        windows = addresses_of(plans[0].context.files.map(lambda plan: plan.window_plan(0), plans))
        return lambda picks: finder.segments(windows, picks.members, picks)

    @property
    def piece_count(self) -> int:
        return len(self.table)

    def will_read(self, upcoming: Upcoming) -> None:
        super().will_read(upcoming)
        self.table.will_read(upcoming, self.piece_count / len(self.selection.records))

    def first_rows_of_blocks(self) -> np.ndarray:
        return self._window_rows

    def records_in_blocks(self, picks: Picks) -> np.ndarray:
        windows = np.unique(self._window_rows.searchsorted(picks.rows, side="right") - 1)
        return np.concatenate([self.windows[window][:, 0] for window in windows])

    def summary(self) -> dict[str, Any]:
        return self.overlong.amend(super().summary())


class _Finder:
    def __init__(self, plans: Sequence[BestFit], table: PieceTable) -> None:
        keys = np.array([plan.context.key("partners") for plan in plans]).view(np.int64)
        first_parts = running_total([len(plan.table.parts) for plan in plans])[:-1]
        self._sources, self._table = np.stack([keys, first_parts], axis=1), table
        self._shuffles = plans[0].context.shuffle

    def segments(self, windows: np.ndarray, window_of_row: np.ndarray, picks: Picks) -> Segments:
        bounds, parts, offsets = locate_rows(
            windows,
            window_of_row,
            self._sources,
            self._shuffles,
            picks.members,
            picks.epochs,
            picks.rows,
        )
        return self._table.segments(bounds, picks.members, parts, offsets)
