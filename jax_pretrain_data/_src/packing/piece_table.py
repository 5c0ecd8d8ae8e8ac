"""The table of every piece that a plan uses, so that a row needs no look at the length index.

Each of its parts is built in bounded memory from the lengths alone.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from jax_pretrain_data._src.core.counting import running_total
from jax_pretrain_data._src.core.limits import LIMITS
from jax_pretrain_data._src.corpus.context import Context
from jax_pretrain_data._src.corpus.length_index import LengthIndex, Pieces
from jax_pretrain_data._src.derived import Entry, EntryWriter, Part, Table, TablePart, table_parts
from jax_pretrain_data._src.packing.overlong import Overlong
from jax_pretrain_data._src.packing.piece_tables import PIECE_BYTES, PIECE_VALUES, Rule, unpack_pieces
from jax_pretrain_data._src.packing.plan import Segments
from jax_pretrain_data._src.storage.filesystem import FileSystem


class Stretch(NamedTuple):
    """Records of one window whose pieces are sorted together."""

    window: int
    blocks: np.ndarray  # the start and stop of each run of records
    weight: int  # about the most pieces that they can give


class BuiltStretch(NamedTuple):
    """Its pieces lie longest first, and those of one length in the order of its blocks."""

    window: int
    blocks: np.ndarray
    part: int
    first: int  # its first piece in that part
    counts: np.ndarray  # of the pieces that are n short of a row


class PartBuilder:
    """Decides what each part holds, and builds it.

    Args:
        windows: Gives for each window the start and stop of its blocks of records.
        is_sorted: Whether a stretch has its longest pieces first. Otherwise they keep their order.
    """

    def __init__(
        self,
        index: LengthIndex,
        windows: Callable[[], list[np.ndarray]],
        overlong: Overlong,
        rule: Rule,
        context: Context,
        *,
        is_sorted: bool,
    ) -> None:
        self._index, self._windows, self._rule, self._context = index, windows, rule, context
        self.overlong = overlong
        self._groups = (rule.length + 1) * overlong.kinds if is_sorted else 1

    @functools.cached_property
    def parts(self) -> list[list[Stretch]]:
        parts: list[list[Stretch]] = []
        room = 0
        for window, blocks in enumerate(self._windows()):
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
            bounds = self._index.tokens_before(blocks.reshape(-1), exactly=False).reshape(-1, 2)
            weight += int(np.diff(bounds).sum()) // self._rule.stride
        if weight <= LIMITS.pieces_per_part or records == 1:
            yield Stretch(window, blocks, weight)
            return
        if len(blocks) == 1:
            (start, stop), middle = blocks[0], blocks[0].sum() // 2
            blocks = np.array([[start, middle], [middle, stop]])
        for half in np.array_split(blocks, 2):
            yield from self._stretches(window, half)

    def build(self, part: int, writer: EntryWriter) -> None:
        for stretch in self.parts[part]:
            counts = self._write_stretch(stretch.blocks, writer)
            (used,) = counts.nonzero()
            writer.append("groups", used)
            writer.append("counts", counts[used])
            writer.append("groups_used", np.array([len(used)]))

    def _write_stretch(self, blocks: np.ndarray, writer: EntryWriter) -> np.ndarray:
        first_tokens = self._index.tokens_before(blocks[:, 0].copy()).tolist()
        scanned = self._context.files.map(
            lambda block: list(self._index.scan(range(*block))), blocks.tolist()
        )

        placers = []
        for record, token, chunks in zip(blocks[:, 0].tolist(), first_tokens, scanned, strict=True):
            for lengths in chunks:
                placers.append(self.overlong.placer(lengths, record, token, self._rule))
                record, token = record + len(lengths), token + int(lengths.sum())

        def place(places: np.ndarray, table: np.ndarray) -> None:
            for placer in placers:
                placer(places, table)

        counts = np.zeros(self._groups, np.int64)
        place(counts, np.empty((0, PIECE_VALUES), np.int64))
        table = np.empty((counts.sum(), PIECE_VALUES), np.int64)
        place(running_total(counts)[:-1], table)
        writer.write(table)
        return counts

    def counts(self, entry: Entry) -> Iterator[np.ndarray]:
        """For each stretch of a part that is built, how many of its pieces each group has."""
        groups = entry.array("groups")
        counts = entry.array("counts")
        bounds = running_total(entry.array("groups_used"))
        for start, stop in zip(bounds[:-1].tolist(), bounds[1:].tolist(), strict=True):
            dense = np.zeros(self._groups, np.int32)
            dense[groups[start:stop]] = counts[start:stop]
            yield dense


class PartEntries:
    """The entries of one plan's table. Each is made once, and only when it is needed."""

    def __init__(
        self,
        builder: PartBuilder,
        key: Any,
        context: Context,
    ) -> None:
        self.builder, self.context = builder, context
        self.key = [key, LIMITS.pieces_per_part]
        self._entries: dict[int, Entry] = {}

    def entry(self, part: int) -> Entry:
        if part not in self._entries:
            key, build = [self.key, part], functools.partial(self.builder.build, part)
            subject = f"source {self.context.name!r}"
            entry = self.context.cache.entry("pieces", key, build, of=subject)
            self._entries.setdefault(part, entry)
        return self._entries[part]

    def stretches(self, window: int | None = None) -> Iterator[BuiltStretch]:
        """Those of one window, or of all."""
        for part, stretches in enumerate(self.builder.parts):
            if window is not None and not stretches[0].window <= window <= stretches[-1].window:
                continue
            first = 0
            for stretch, counts in zip(stretches, self.builder.counts(self.entry(part)), strict=True):
                if window in (None, stretch.window):
                    yield BuiltStretch(stretch.window, stretch.blocks, part, first, counts)
                first += int(counts.sum())

    def listed(self) -> list[Part]:
        """Refuses records that are too long for a row first, since the plan would then use no part."""
        if (overlong := self.builder.overlong).policy == "error":
            overlong.refuse_if_due(overlong.survey())
        weights = [sum(stretch.weight for stretch in part) for part in self.builder.parts]
        return [Part(number, PIECE_BYTES * weight) for number, weight in enumerate(weights)]

    def build_all(self) -> list[int]:
        """Returns how many pieces each has."""
        return [self.entry(part).stream_size // PIECE_BYTES for part in range(len(self.builder.parts))]


class PieceTable(Table):
    """Reads the pieces of one plan, or of several whose parts are numbered one after another."""

    def __init__(self, parts: Sequence[TablePart], files: FileSystem, bases: np.ndarray, length: int) -> None:
        super().__init__(parts, PIECE_BYTES, files)
        self._own_files, self._bases, self._length = files, bases, length

    @classmethod
    def of(cls, entries: PartEntries, counts: list[int], length: int) -> Self:
        return cls(
            table_parts(entries.entry, counts), entries.context.files, np.zeros((1, 2), np.int64), length
        )

    @classmethod
    def joined(cls, tables: Sequence[Self], bases: np.ndarray) -> Self:
        """`bases` has the number that each one's first record and token now have."""
        return cls(
            [part for table in tables for part in table.parts], tables[0]._own_files, bases, tables[0]._length
        )

    def segments(
        self, bounds: np.ndarray, members: np.ndarray, parts: np.ndarray, offsets: np.ndarray
    ) -> Segments:
        stored = self.read(parts, offsets).reshape(-1, PIECE_VALUES)
        *pieces, lengths = unpack_pieces(stored, bounds, members, self._bases, self._length)
        return Segments(bounds, Pieces(*pieces), lengths)

    def record_of(self, part: int, piece: int) -> int:
        return int(self.read(np.array([part]), np.array([PIECE_BYTES * piece]))[0])
