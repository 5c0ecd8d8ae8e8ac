"""Joins sources that are alike into one reader, so that a batch costs the same for one source or hundreds."""

import collections
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from jax_pretrain_data._src.packing.packed import PackedRows
from jax_pretrain_data._src.packing.plan import JoinedPlans
from jax_pretrain_data._src.packing.rows import Picks, Reader, Rows
from jax_pretrain_data._src.spec import SEGMENT_KEYS, Batch, Spec


class Group(NamedTuple):
    reader: Reader
    sources: list[int]  # its members, by their numbers in the run


def in_groups(sources: Sequence[Rows]) -> list[Group]:
    groups: list[Group] = []
    alike = collections.defaultdict[Hashable, dict[int, PackedRows]](dict)
    for number, rows in enumerate(sources):
        if isinstance(rows, PackedRows) and (kind := _kind(rows)):
            alike[kind][number] = rows
        else:
            groups.append(Group(rows, [number]))
    for members in alike.values():
        first, *others = members.values()
        groups.append(Group(_JoinedRows([first, *others]) if others else first, list(members)))
    return groups


def _kind(rows: PackedRows) -> tuple[object, ...] | None:
    """None for a source that stays alone: one with windows or masking keys, or not read by range."""
    plan, writer = rows.plan, rows.writer
    is_joinable = plan.is_joinable and rows.documents.join_key
    if not is_joinable or plan.selection.window or SEGMENT_KEYS in writer.spec:
        return None
    cuts = type(plan), plan.length, plan.max_segments, plan.continues, plan.end_tokens
    return rows.documents.join_key, cuts, type(writer), writer.pad_id, writer.attachments


class _JoinedRows(Reader):
    def __init__(self, members: Sequence[PackedRows]) -> None:
        first = members[0].writer
        plans = JoinedPlans([rows.plan for rows in members])
        self._writer = type(first)(plans, first.pad_id, first.attachments)
        for rows, built in zip(members, self._writer.built, strict=True):
            rows.built.append(built)

    @property
    def spec(self) -> Spec:
        return self._writer.spec

    def read(self, picks: Picks, out: Batch) -> int | None:
        return self._writer.write(picks, out)
