"""The base of `best_fit` and `none`, and their table of every piece that they use.

With the table, building a row needs no look at the length index. Each part of it is built in bounded memory
from the lengths alone. A part holds some *stretches*: runs of records of one shuffle window, whose pieces are
sorted together.
"""

import abc
import bisect
import functools
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, NamedTuple

import numpy as np

from jax_pretrain_data._src.core.counting import running_total
from jax_pretrain_data._src.core.limits import LIMITS
from jax_pretrain_data._src.corpus.context import Context
from jax_pretrain_data._src.corpus.documents import Documents
from jax_pretrain_data._src.corpus.length_index import Pieces
from jax_pretrain_data._src.corpus.selection import Selection
from jax_pretrain_data._src.derived import Entry, EntryWriter, Part, Table, table_parts
from jax_pretrain_data._src.packing.overlong import Overlong
from jax_pretrain_data._src.packing.piece_kernels import PIECE_BYTES, PIECE_VALUES, unpack_pieces
from jax_pretrain_data._src.packing.plan import Plan, Segments
from jax_pretrain_data._src.packing.rows import Picks


class Stretch(NamedTuple):
    window: int
    blocks: np.ndarray  # the start and stop of each run of records
    weight: int  # about the most pieces that they can give


class PiecePlan(Plan):
    """A plan that places whole pieces in rows, and cuts none itself."""

    # Whether a stretch has its longest pieces first and no empty ones. Equal lengths keep their order.
    is_sorted: ClassVar[bool]
    has_table = True
    entry: Entry | None = None  # of the plan itself, if it has anything to store
    _table_key: list[Any]

    def __init__(
        self, documents: Documents, selection: Selection, length: int, context: Context, overlong: Overlong
    ) -> None:
        super().__init__(documents, selection, length, context)
        self.overlong, self.continues, self.end_tokens = overlong, overlong.continues, overlong.end_tokens
        self._rule = overlong.rule(drops_empty=self.is_sorted)
        self._groups = (length + 1) * overlong.kinds if self.is_sorted else 1  # of pieces that sort alike
        self._bases = np.zeros((1, 2), np.int64)  # each joined source's first record and token
        self._part_entries: dict[int, Entry] = {}

    @abc.abstractmethod
    def _placed(self, picks: Picks) -> Segments:
        """The pieces in these rows, each as one segment."""

    def segments(self, picks: Picks) -> Segments:
        return self.overlong.in_segments(self._placed(picks))

    def summary(self) -> dict[str, Any]:
        return self.overlong.amend(super().summary())

    def _entry(self, kind: str, key: Any, build: Callable[[EntryWriter], Any]) -> Entry:
        return self.context.cache.entry(kind, key, build, of=f"source {self.context.name!r}")

    def _key_of_table(self, *settings: Any) -> list[Any]:
        return [self.cache_key(*settings, self._rule, *self.overlong.further_limits), LIMITS.pieces_per_part]

    def _blocks_by_window(self) -> list[np.ndarray]:
        return [np.array([[self.selection.records.start, self.selection.records.stop]])]

    @functools.cached_property
    def windows(self) -> list[np.ndarray]:
        """For each set of records that is packed together, the start and stop of its blocks."""
        return self._blocks_by_window()

    @functools.cached_property
    def _parts(self) -> list[list[Stretch]]:
        parts: list[list[Stretch]] = []
        room = 0
        for window, blocks in enumerate(self.windows):
            for stretch in self._stretches(window, blocks):
                if stretch.weight > room:
                    parts.append([])
                    room = LIMITS.pieces_per_part
                parts[-1].append(stretch)
                room -= stretch.weight
        return parts

    def _stretches(self, window: int, blocks: np.ndarray) -> Iterator[Stretch]:
        """Halves the blocks until each half fits a part."""
        weight = records = int(np.diff(blocks).sum())
        if self._rule.stride:
            bounds = self.documents.lengths.tokens_before(blocks.reshape(-1), exactly=False).reshape(-1, 2)
            weight += int(np.diff(bounds).sum()) // self._rule.stride
        if weight <= LIMITS.pieces_per_part or records == 1:
            yield Stretch(window, blocks, weight)
            return
        if len(blocks) == 1:
            (start, stop), middle = blocks[0], blocks[0].sum() // 2
            blocks = np.array([[start, middle], [middle, stop]])
        for half in np.array_split(blocks, 2):
            yield from self._stretches(window, half)

    def listed_parts(self) -> list[Part]:
        """The table's parts. Overlong records are refused first, since the plan would then use no part."""
        if not self.has_table:
            return []
        if self.overlong.policy == "error":
            self.overlong.checked_survey()
        weights = [sum(stretch.weight for stretch in part) for part in self._parts]
        return [Part(number, PIECE_BYTES * weight) for number, weight in enumerate(weights)]

    def part_entry(self, part: int) -> Entry:
        def build(writer: EntryWriter) -> None:
            for stretch in self._parts[part]:
                counts = self._write_stretch(stretch.blocks, writer)
                (used,) = counts.nonzero()
                writer.append("groups", used)
                writer.append("counts", counts[used])
                writer.append("groups_used", np.array([len(used)]))

        if part not in self._part_entries:
            self._part_entries.setdefault(part, self._entry("pieces", [self._table_key, part], build))
        return self._part_entries[part]

    def _write_stretch(self, blocks: np.ndarray, writer: EntryWriter) -> np.ndarray:
        """A counting sort. Returns how many pieces each group has."""
        index, placers = self.documents.lengths, []
        first_tokens = index.tokens_before(blocks[:, 0].copy()).tolist()
        scanned = self.context.files.map(lambda block: list(index.scan(range(*block))), blocks.tolist())
        for record, token, chunks in zip(blocks[:, 0].tolist(), first_tokens, scanned, strict=True):
            for lengths in chunks:
                placers.append(self.overlong.placer(lengths, record, token, self._rule))
                record, token = record + len(lengths), token + int(lengths.sum())
        counts = np.zeros(self._groups, np.int64)
        for place in placers:
            place(counts, np.empty((0, PIECE_VALUES), np.int64))
        places, table = running_total(counts)[:-1], np.empty((counts.sum(), PIECE_VALUES), np.int64)
        for place in placers:
            place(places, table)
        writer.write(table)
        return counts

    def _build_table(self) -> list[int]:
        """Returns how many pieces each part has."""
        return [self.part_entry(part).stream_size // PIECE_BYTES for part in range(len(self._parts))]

    def _open_table(self, counts: list[int]) -> None:
        self.table = Table(table_parts(self.part_entry, counts), PIECE_BYTES, self.context.files)

    def _read_pieces(
        self, members: np.ndarray, bounds: np.ndarray, parts: np.ndarray, offsets: np.ndarray
    ) -> Segments:
        stored = self.table.read(parts, offsets).reshape(-1, PIECE_VALUES)
        *pieces, lengths = unpack_pieces(stored, bounds, members, self._bases, self.length)
        return Segments(bounds, Pieces(*pieces), lengths)


def equal_range(places: range, value: Any, key: Callable[[int], Any]) -> np.ndarray:
    """The places whose `key`, which ascends, is `value`."""
    start = bisect.bisect_left(places, value, key=key)
    return np.array(places[start : bisect.bisect_right(places, value, start, key=key)], np.int64)
