"""Rows of tokens: a plan, and a writer that follows it. Sources that are alike share one of each."""

import collections
import dataclasses
import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jax_pretrain_data._src.core.errors import ConfigError
from jax_pretrain_data._src.core.spec import SEGMENT_KEYS, Batch, Spec
from jax_pretrain_data._src.corpus.context import Context
from jax_pretrain_data._src.corpus.documents import Documents
from jax_pretrain_data._src.corpus.length_index import HISTOGRAM_TOPS
from jax_pretrain_data._src.corpus.records import Collection
from jax_pretrain_data._src.corpus.selection import Locality, Selection
from jax_pretrain_data._src.packing.attachments import SizedAttachment, SlotLimit
from jax_pretrain_data._src.packing.best_fit import BestFit
from jax_pretrain_data._src.packing.concat import Concat
from jax_pretrain_data._src.packing.keys import PackingKeys
from jax_pretrain_data._src.packing.overlong import Overlong, Pairs
from jax_pretrain_data._src.packing.plain import PlainRows
from jax_pretrain_data._src.packing.plan import Plan
from jax_pretrain_data._src.packing.rows import Holders, Picks, Reader, Rows, Span, in_every_epoch
from jax_pretrain_data._src.packing.shuffled import ShuffledConcat
from jax_pretrain_data._src.packing.unpacked import Unpacked
from jax_pretrain_data._src.packing.writer import CausalWriter, Writer
from jax_pretrain_data._src.storage.gather import Upcoming

# A host that reads whole windows fetches the rows of all the hosts in its lane.
LEAST_SHARE_OF_A_WINDOW = 1 / 8


def make_plan(documents: Documents, selection: Selection, keys: PackingKeys, context: Context) -> Plan:
    assert keys.length, "the caller completes the keys"
    if documents.spec.has_pairs:
        keys._check_for_pairs(context.name)
    carried = (kind for kind in keys._attachments(documents, context) if kind.is_in(documents))
    sized = next((attachment for attachment in carried if isinstance(attachment, SizedAttachment)), None)
    if sized and keys.method == "concat":
        raise ConfigError(
            f"packing.method: source {context.name!r} has {sized.name}, whose tokens concat would cut. Give "
            "it best_fit or none."
        )
    for_plan = documents, selection, keys.length, context
    if keys.method == "concat":
        return (ShuffledConcat if keys.shuffle_documents else Concat)(*for_plan)
    given = documents, selection.records, keys.length, keys.overlong, context.name
    whole = Pairs if documents.spec.has_pairs else Overlong
    overlong = SlotLimit(sized, *given) if sized else whole(*given)
    if keys.method == "best_fit":
        return BestFit(keys.max_segments, *for_plan, overlong)
    return Unpacked(*for_plan, overlong)


def pack(
    documents: Documents, selection: Selection, keys: PackingKeys, context: Context, *, is_packed: bool = True
) -> "PackedRows":
    """`is_packed` is false for stored rows that are read without a `packing` key."""
    plan = make_plan(documents, selection, keys, context)
    plan.load()
    writer = Writer(plan, keys.pad_id or 0, keys._attachments(documents, context))
    writer.masks_excluded_rows = not is_packed
    return PackedRows(writer, keys)


class PackedRows(Rows):
    def __init__(self, writer: Writer, keys: PackingKeys, built: list[np.ndarray] | None = None) -> None:
        super().__init__(writer.plan.context)
        self.writer, self.plan, self.documents, self.keys = writer, writer.plan, writer.plan.documents, keys
        self.built = built or []  # the counts of every writer that builds this source's rows, for `fill`
        self.built.append(writer.built[0])

    def __len__(self) -> int:
        return len(self.plan)

    @property
    def spec(self) -> Spec:
        return self.writer.spec

    @property
    def identity(self) -> str:
        return self.documents.identity

    @property
    def content_hash(self) -> str | None:
        return self.documents.content_hash

    @property
    def counts(self) -> dict[str, int]:
        return self.plan.counts

    def measure(self) -> None:
        self.documents.lengths.tokens_in(self.plan.selection.records)

    def with_next_token(self) -> Rows | None:
        if "targets" in self.spec or self.documents.spec.end_tokens:
            return None
        writer = CausalWriter(self.plan, self.writer.pad_id, self.writer.attachments)
        return PackedRows(writer, self.keys, self.built)

    def at_length(self, length: int) -> Rows:
        keys = dataclasses.replace(self.keys, length=length)
        return pack(self.documents, self.plan.selection, keys, self.context)

    @property
    def token_blocks(self) -> tuple[int, int] | None:
        block = self.keys.max_length
        if not block or self.keys.method != "concat" or self.plan.selection.window:
            return None
        return block // self.plan.length, len(self.plan.tokens) // block

    def read(self, picks: Picks, out: Batch) -> int | None:
        return self.writer.read(picks, out)

    def trace(self, picks: Picks) -> list[list[Span]]:
        bounds, pieces, lengths = self.plan.segments(picks)
        spans = [
            Span(self.context.name, *self.documents.locate(record)[:2], start, start + length)
            for record, start, length in zip(
                pieces.records.tolist(), pieces.starts.tolist(), lengths.tolist(), strict=True
            )
        ]
        return [spans[bounds[row] : bounds[row + 1]] for row in range(len(picks.rows))]

    @functools.cached_property
    def locality(self) -> Locality | None:
        selection = self.plan.selection
        return None if selection.window is None else selection.locality(self.plan.first_rows_of_blocks())

    def will_read(self, picks: Picks, share: float) -> None:
        selection = self.plan.selection
        if selection.window is None:
            return
        records = np.zeros(0, np.int64)
        if len(picks.rows) and self.documents.blocks is not None:  # Finding the records may take a read.
            records = self.plan.records_in_blocks(picks)
        self.plan.will_read(Upcoming(records, selection.block_records, self.blocks_in_use(share)))

    def blocks_in_use(self, share: float) -> int:
        """How many blocks a host with this share of each batch reads at once, or 0 if it reads row by row."""
        selection = self.plan.selection
        if selection.window is None or (lanes := share * selection.lanes) < LEAST_SHARE_OF_A_WINDOW:
            return 0
        lane_records = min(selection.lane_window, len(selection.records))
        return (lane_records // selection.block_records + 1) * (math.ceil(lanes) + 1)

    def stable_ids(self, rows: np.ndarray) -> np.ndarray:
        return self.plan.stable_ids(rows)

    def work(self, picks: Picks, power: int) -> np.ndarray:
        return self.plan.work(picks, power)

    @property
    def work_key(self) -> Any:
        return self.plan.cache_key(self.keys._fingerprint()) if self.plan.work_needs_reads else None

    def most_segments(self) -> int:
        return self.plan.max_segments or self.plan.most_segments()

    def warmup(self, out: Batch) -> None:
        super().warmup(out)
        if "pair_mask" in out:
            half = self.plan.length // 2
            out["segment_ids"][:, half:], out["pair_mask"][:, 0] = 2, True
            out["positions"][:, half:] -= half
        for attachment in self.writer.attachments:
            attachment.warmup(out)

    @property
    def fill(self) -> float | None:
        rows, tokens = np.sum(self.built, axis=0).tolist()
        return tokens / (rows * self.plan.length) if rows else None

    def summary(self) -> dict[str, Any]:
        counts = self.documents.lengths.histogram(self.plan.selection.records)
        tops = HISTOGRAM_TOPS.tolist()
        used = np.flatnonzero(counts)
        lengths = [
            {"min": tops[i - 1] + 1 if i else 0, "max": tops[i], "records": int(counts[i])}
            for i in range(used[0], used[-1] + 1)
        ]
        with self.context.checks.active():  # It scans the first file again.
            unused_columns = self.documents.unused_columns()
        return self.plan.summary() | {
            "records_stored": len(self.documents.stored),
            "tokens_stored": self.documents.stored.lengths.token_count,
            "lengths": lengths,
            "unused_columns": unused_columns,
        }


def records_of(rows: Rows) -> tuple[Collection, range] | None:
    """What the rows are made of, and which of those they use. None where another system cuts the rows."""
    if isinstance(rows, PackedRows):
        return rows.documents, rows.plan.selection.records
    return (rows.records, rows.selection.records) if isinstance(rows, PlainRows) else None


def holders(rows: Rows, record: int) -> Holders:
    """Finds the rows that hold one of `records_of(rows)`."""
    if isinstance(rows, PackedRows):
        return rows.plan.holders(record)
    return in_every_epoch(record - rows.stable_ids(np.zeros(1, np.int64)))


class Group(NamedTuple):
    reader: Reader
    sources: list[int]  # its members, by their numbers in the run


def in_groups(sources: Sequence[Rows]) -> list[Group]:
    """Joins sources that are alike into one reader, so that a batch costs the same for one or hundreds."""
    groups: list[Group] = []
    alike = collections.defaultdict[Hashable, dict[int, PackedRows]](dict)
    for number, rows in enumerate(sources):
        if isinstance(rows, PackedRows) and (key := _join_key(rows)):
            alike[key][number] = rows
        else:
            groups.append(Group(rows, [number]))
    return groups + [Group(_joined([*members.values()]), [*members]) for members in alike.values()]


def _join_key(rows: PackedRows) -> tuple[object, ...] | None:
    """None for a source that stays alone: one with windows or masking keys, or not read by range."""
    plan, writer = rows.plan, rows.writer
    is_joinable = plan.is_joinable and rows.documents.join_key
    if not is_joinable or plan.selection.window or SEGMENT_KEYS in writer.spec:
        return None
    cuts = type(plan), plan.length, plan.max_segments, plan.continues, plan.end_tokens
    return rows.documents.join_key, cuts, type(writer), writer.pad_id, writer.attachments


def _joined(members: Sequence[PackedRows]) -> Reader:
    if len(members) == 1:
        return members[0]
    first = members[0].writer
    plan = first.plan.joined([rows.plan for rows in members])
    writer = type(first)(plan, first.pad_id, first.attachments, len(members))
    for rows, built in zip(members, writer.built, strict=True):
        rows.built.append(built)
    return writer
