"""`best_fit`: whole records packed into rows by a plan that needs only their lengths.

The plan sorts pieces by length and gives each row some ranks in that order. Pieces of equal length
are interchangeable, so each epoch permutes them: rows keep their shape while records change partners.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from jax_pretrain_data._src.core.addresses import addresses_of
from jax_pretrain_data._src.core.counting import running_total
from jax_pretrain_data._src.core.random import ORDER_VERSION, permutation
from jax_pretrain_data._src.corpus.documents import bases_of
from jax_pretrain_data._src.derived import Entry, EntryWriter, Table
from jax_pretrain_data._src.packing import best_fit_kernels as kernels
from jax_pretrain_data._src.packing.overlong import Survey
from jax_pretrain_data._src.packing.piece_kernels import PIECE_BYTES, PIECE_VALUES
from jax_pretrain_data._src.packing.pieces import PiecePlan, equal_range
from jax_pretrain_data._src.packing.plan import Segments
from jax_pretrain_data._src.packing.rows import Holders, Picks
from jax_pretrain_data._src.storage.gather import Upcoming

_WINDOWS_KEPT = 4  # for each lane


class _BuiltStretch(NamedTuple):
    window: int
    blocks: np.ndarray
    part: int
    first: int  # its first piece in that part
    counts: np.ndarray  # of the pieces that are n short of a row


class BestFit(PiecePlan):
    """Its entry holds an array for each window (`packing/best_fit_kernels.py`), read when it is reached."""

    is_sorted = True
    entry: Entry

    def __init__(self, max_segments: int | None, *args: Any) -> None:
        super().__init__(*args)
        self.max_segments = max_segments
        shuffles_blocks = self.context.shuffle and self.selection.window
        self._window_key = self.context.key("windows") if shuffles_blocks else None
        self._table_key = self._key_of_table(ORDER_VERSION, str(self._window_key))
        key = [self._table_key, self.overlong.policy, max_segments, kernels.MOVE_COLUMNS]
        self.entry = self._entry("plan", key, self._plan)

    def _blocks_by_window(self) -> list[np.ndarray]:
        if self.selection.window is None:
            return super()._blocks_by_window()
        bounds = self.selection.blocks(self.documents)
        blocks = np.stack([bounds[:-1], bounds[1:]], axis=1)
        if self._window_key is not None:  # Dealt once: another deal would give another number of rows.
            blocks = blocks[permutation(len(blocks), self._window_key)]
        window = running_total(blocks[:, 1] - blocks[:, 0])[:-1] // self.selection.lane_window
        return np.split(blocks, np.flatnonzero(np.diff(window)) + 1)

    def _built_stretches(self, window: int | None = None) -> Iterator[_BuiltStretch]:
        """The stretches of one window, or of all."""
        for part, stretches in enumerate(self._parts):
            if window is not None and not stretches[0].window <= window <= stretches[-1].window:
                continue
            entry, first = self.part_entry(part), 0
            ends = entry.array("groups_used").cumsum()[:-1]
            groups, counts = (np.split(entry.array(name), ends) for name in ("groups", "counts"))
            for stretch, used, sizes in zip(stretches, groups, counts, strict=True):
                if window in (None, stretch.window):
                    dense = np.zeros(self._groups, np.int32)
                    dense[used] = sizes
                    yield _BuiltStretch(stretch.window, stretch.blocks, part, first, dense)
                first += int(sizes.sum())

    def _plan(self, writer: EntryWriter) -> dict[str, Any]:
        survey, parts = self.overlong.checked_survey(), self._build_table()
        window_rows, window_bytes, ranks, fullest = [0], [0], 0, 0
        most = (self.max_segments or self.length) // self.overlong.segments_per_piece
        for _, group in itertools.groupby(self._built_stretches(), key=lambda stretch: stretch.window):
            stretches = list(group)
            places = np.array([(stretch.part, stretch.first) for stretch in stretches])
            counts = np.array([stretch.counts for stretch in stretches])
            array, stop, pieces = kernels.plan_window(
                counts, places, most, window_rows[-1], ranks, self.overlong.kinds
            )
            fullest = max(fullest, pieces)
            writer.write(array)
            window_rows.append(stop)
            window_bytes.append(writer.stream_size)
            ranks += int(counts.sum())
        windows = {"window_rows": window_rows, "window_bytes": window_bytes}
        return {"overlong": survey, "parts": parts, "most_pieces": fullest} | windows

    def load(self) -> None:
        notes = self.entry.notes
        self.overlong.report(Survey(*notes["overlong"]))
        self._open_table(notes["parts"])
        self._window_rows, starts = np.array(notes["window_rows"]), np.array(notes["window_bytes"])
        sizes = np.diff(starts)
        self._window_plan = functools.lru_cache(_WINDOWS_KEPT * self.selection.lanes)(
            lambda window: self.entry.read_ranges(starts[[window]], sizes[[window]])
        )
        # For each source, its key and the number of its first part.
        self._sources = np.array([[self.context.key("partners"), 0]], np.uint64).view(np.int64)

    def __len__(self) -> int:
        return int(self._window_rows[-1])

    @functools.cached_property
    def _only_windows(self) -> np.ndarray:
        """The address of each source's array, where each has a single window."""
        return addresses_of([self._window_plan(0)])

    def joined(self, plans: Sequence[Self]) -> Self:
        joined, files = super().joined(plans), self.context.files
        joined.table = Table([part for plan in plans for part in plan.table.parts], PIECE_BYTES, files)
        joined._bases = bases_of([plan.documents for plan in plans])
        joined._sources = np.concatenate([plan._sources for plan in plans])
        joined._sources[:, 1] = running_total([len(plan.table.parts) for plan in plans])[:-1]
        joined._only_windows = addresses_of(files.map(lambda plan: plan._window_plan(0), plans))
        return joined

    def _windows_of(self, picks: Picks) -> tuple[np.ndarray, np.ndarray]:
        """The windows that hold these rows, and each row's place among those."""
        return np.unique(self._window_rows.searchsorted(picks.rows, side="right") - 1, return_inverse=True)

    def _window_plans(self, picks: Picks) -> tuple[np.ndarray, np.ndarray]:
        """The addresses of the arrays of these rows' windows, and each row's place among those."""
        if len(self._window_rows) == 2:
            return self._only_windows, picks.members
        numbers, places = self._windows_of(picks)
        return addresses_of(self.context.files.map(self._window_plan, numbers.tolist())), places

    def _placed(self, picks: Picks) -> Segments:
        rows = picks.members, picks.epochs, picks.rows
        located = kernels.locate_rows(*self._window_plans(picks), self._sources, self.context.shuffle, *rows)
        return self._read_pieces(picks.members, *located)

    def most_segments(self, *, may_scan: bool = False) -> int:
        return self.entry.notes["most_pieces"] * self.overlong.segments_per_piece

    @property
    def work_needs_reads(self) -> bool:
        """The plan has every row's shape, but a host holds only the windows that it is reading."""
        return self.documents.spec.has_pairs or len(self._window_rows) > 2

    def work(self, picks: Picks, power: int) -> np.ndarray:
        if self.documents.spec.has_pairs:  # The plan does not say how a pair divides into sides.
            return super().work(picks, power)
        return kernels.work_of_rows(*self._window_plans(picks), picks.rows, power)

    @property
    def piece_count(self) -> int:
        return len(self.table)

    def will_read(self, upcoming: Upcoming) -> None:
        super().will_read(upcoming)
        self.table.will_read(upcoming, self.piece_count / len(self.selection.records))

    def first_rows_of_blocks(self) -> np.ndarray:
        return self._window_rows

    def records_in_blocks(self, picks: Picks) -> np.ndarray:
        return np.concatenate([self.windows[window][:, 0] for window in self._windows_of(picks)[0]])

    def holders(self, record: int) -> Holders:
        window = next(number for number, blocks in enumerate(self.windows) if _place_in(blocks, record))
        ranks = self._ranks(list(self._built_stretches(window)), record)
        moves, key = kernels.moves_in(self._window_plan(window)), self.context.key("partners")

        def find(epochs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            epochs, each = epochs.repeat(len(ranks)), np.tile(ranks, len(epochs))
            return epochs, kernels.bins_of_ranks(moves, each, epochs, key, self.context.shuffle)

        return find

    def _ranks(self, stretches: list[_BuiltStretch], record: int) -> np.ndarray:
        """The places of a record's pieces among all those of its window."""
        number = next(number for number, stretch in enumerate(stretches) if _place_in(stretch.blocks, record))
        own, own_counts = stretches[number], np.zeros(self._groups, np.int64)
        place = self.overlong.placer(
            self.documents.lengths.find(np.array([record]))[1], record, 0, self._rule
        )
        place(own_counts, np.empty((0, PIECE_VALUES), np.int64))

        def place_of_piece(piece: int) -> object:
            stored = self.table.read(np.array([own.part]), np.array([PIECE_BYTES * piece]))
            return _place_in(own.blocks, int(stored[0]))

        counts = np.array([stretch.counts for stretch in stretches], np.int64)
        ranks = [np.zeros(0, np.int64)]
        for short in np.flatnonzero(own_counts).tolist():
            start = own.first + int(own.counts[:short].sum())
            as_long = range(start, start + int(own.counts[short]))
            found = equal_range(as_long, _place_in(own.blocks, record), place_of_piece)
            ranks.append(counts[:, :short].sum() + counts[:number, short].sum() + found - start)
        return np.concatenate(ranks)


def _place_in(blocks: np.ndarray, record: int) -> tuple[int, int] | None:
    """A key that sorts records in the order of `blocks`, or None if they lack this one."""
    holding = np.flatnonzero((blocks[:, 0] <= record) & (record < blocks[:, 1]))
    return (int(holding[0]), record) if len(holding) else None
