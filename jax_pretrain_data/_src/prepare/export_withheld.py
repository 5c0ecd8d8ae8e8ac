"""Copies of a shard's entries without its excluded records. Their lengths stay, so that no row moves."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jax_pretrain_data._src.core.counting import running_total
from jax_pretrain_data._src.core.spec import is_private
from jax_pretrain_data._src.corpus.cached_columns import CachedColumns
from jax_pretrain_data._src.corpus.cells import FAILS, PASSES, Cells
from jax_pretrain_data._src.corpus.context import Context
from jax_pretrain_data._src.corpus.records import Collection
from jax_pretrain_data._src.corpus.selecting.choice import Choice
from jax_pretrain_data._src.corpus.tokens.shards import BadList, BadListWriter, TokenShard
from jax_pretrain_data._src.corpus.tokens.writer import table_of
from jax_pretrain_data._src.derived import Entry, EntryWriter

_BYTES_AT_ONCE = 16 << 20


def tokens_without(shard: TokenShard, records: np.ndarray, context: Context) -> Entry:
    """The shard's tokens, with zeros for every value of `records`."""
    entry, form = shard.entry, shard.facts.form
    assert entry is not None

    def build(writer: EntryWriter) -> dict[str, Any]:
        bounds = form.width * running_total(lengths := entry.array("lengths"))
        starts, stops = bounds[records], bounds[records + 1]
        for first in range(0, entry.stream_size, _BYTES_AT_ONCE):
            size = min(_BYTES_AT_ONCE, entry.stream_size - first)
            stored = entry.read_ranges(np.array([first]), np.array([size]))
            for number in range(stops.searchsorted(first), starts.searchsorted(first + size)):
                stored[max(0, starts[number] - first) : stops[number] - first] = 0
            writer.write(stored)
        writer.append("lengths", lengths)
        writer.append_to_table("lines", entry.array("lines"))
        for name in form.record_fields:
            values = entry.array(table_of(name)).copy()
            if not is_private(name):  # A private field says where a record is cut, which plans need.
                values[records] = 0
            writer.append_to_table(table_of(name), values)
        bad, withheld = BadListWriter(writer), set(records.tolist())
        for record, problem in BadList(entry) if shard.facts.bad_count else ():
            bad.add(record, "it is excluded." if record in withheld else problem)  # A problem may quote it.
        bad.flush()
        return {"bad": bad.count}

    return context.cache.entry("tokens", [entry.key, records.tolist()], build, of=shard.file.path)


def cells_without(
    stored: Collection, shard: int, records: np.ndarray, choice: Choice, context: Context
) -> Entry:
    """The shard's `where` columns. Of `records` they say only whether each passed."""
    columns, first = choice.columns(stored, shard, context), int(stored.origins.parts.bounds[shard])

    def chunks(name: str) -> Iterator[Cells]:
        conditions, start = [condition for own, condition in choice.where if own == name], 0
        for codes, values in columns.read(name, range(len(columns))):
            own = records[(start <= records) & (records < start + len(codes))]
            cells, numbers = Cells(codes[own - start], values), (first + own).tolist()
            passes = np.logical_and.reduce([one.holds(cells, stored, numbers) for one in conditions])
            kept = codes.copy()
            kept[own - start] = np.where(passes, PASSES, FAILS)
            used, kept[kept >= 0] = np.unique(kept[kept >= 0], return_inverse=True)
            yield Cells(kept, [values[code] for code in used] if isinstance(values, list) else values[used])
            start += len(codes)

    def scan(names: Sequence[str]) -> Iterator[Sequence[Cells]]:
        return zip(*map(chunks, names), strict=True)

    key = [columns.entry.key, records.tolist(), choice.where]
    return CachedColumns.of(scan, choice.names, key, stored.origins.paths[shard], context).entry
