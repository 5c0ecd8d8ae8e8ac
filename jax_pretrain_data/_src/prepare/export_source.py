"""One source of an export: how it is prepared into its folder, and then described.

A record that `exclude` names is *withheld*: the export has copies of its shard's entries with zeros in its
place. Its length stays, so that no row moves.
"""

import dataclasses
import json
import os
from collections.abc import Iterator, Sequence
from typing import Any, Self, cast

import numpy as np

from jax_pretrain_data._src.core.counting import running_total
from jax_pretrain_data._src.core.errors import DataError
from jax_pretrain_data._src.core.limits import LIMITS
from jax_pretrain_data._src.core.options import LOCATION, OPAQUE
from jax_pretrain_data._src.core.spec import is_private
from jax_pretrain_data._src.corpus.attributes import ShardAttributes
from jax_pretrain_data._src.corpus.cells import FAILS, PASSES, CachedColumns, Cells
from jax_pretrain_data._src.corpus.context import Context
from jax_pretrain_data._src.corpus.listing import ForEachShard, Listing
from jax_pretrain_data._src.corpus.manifest import read_whole
from jax_pretrain_data._src.corpus.records import Collection
from jax_pretrain_data._src.corpus.selecting.filters import Filters
from jax_pretrain_data._src.corpus.shards import Shard
from jax_pretrain_data._src.corpus.tokens.cached import table_of
from jax_pretrain_data._src.corpus.tokens.documents import ShardDocuments
from jax_pretrain_data._src.corpus.tokens.shards import BadList, BadListWriter, TokenLayout, TokenShard
from jax_pretrain_data._src.derived import Cache, Entry, EntryWriter
from jax_pretrain_data._src.derived.export_schema import (
    FORM_KEYS,
    SHARD_DEFAULTS,
    Description,
    named_paths,
    path_in_source,
)
from jax_pretrain_data._src.formats.base import Format
from jax_pretrain_data._src.formats.prepared.source import KEYS_THAT_STAY, Prepared
from jax_pretrain_data._src.packing.packed import PackedRows
from jax_pretrain_data._src.packing.rows import Rows
from jax_pretrain_data._src.prepare.export_folder import belongs_to_another
from jax_pretrain_data._src.sources.source import Source
from jax_pretrain_data._src.storage.file import File, digest


class _InExport(Source):
    """A source whose `cache_dir` is its folder of an export. It copies what the run's cache already has."""

    def _own_cache(self, context: Context) -> Cache:
        cache = super()._own_cache(context)
        cache.seed = context.cache
        return cache


@dataclasses.dataclass(frozen=True, kw_only=True)
class Copy(_InExport, Format):
    """A source that stores even the tokens that `original` reads in place, and every record's hash."""

    original: Format = dataclasses.field(metadata=OPAQUE)

    @classmethod
    def of(cls, source: Format, folder: str) -> Self:
        keys = {field.name: getattr(source, field.name) for field in dataclasses.fields(Format)}
        keys["cache_dir"] = folder
        return cls(**keys, original=source)

    def _place(self) -> list[Any]:
        return self.original._place()

    def _options_in_state(self, rows: Rows) -> dict[str, Any]:
        return self.original._options_in_state(rows)

    def _packed_listing(self, context: Context) -> Listing:
        shards = self.original._shards(context)
        self._stored_tokens(shards, context, is_packed=True)  # It refuses keys that the original would.
        tokens = self._token_caches(shards, context)
        listing = self._list_tokens(tokens, shards, context)
        hashes = ForEachShard(
            "hashes to export",
            tokens,
            lambda number: shards[number].content_hashes(listing.content_rule, context.cache),
            context,
        )
        return dataclasses.replace(listing, inputs=lambda: [*cast(Any, listing.inputs)(), hashes])


@dataclasses.dataclass(frozen=True, kw_only=True)
class Draft(_InExport, Prepared):
    """An exported source whose description is not published yet."""

    description_path: str = dataclasses.field(metadata=LOCATION)

    def _description_file(self, context: Context) -> File:
        if not (file := context.files.file(self.description_path)):
            raise belongs_to_another(str(self.path))
        return file


def made_from(source: Format, shards: Sequence[Shard], context: Context) -> str:
    """A hash of what a source's config does not show, and a listing does."""
    files = [file for shard in shards for file in shard.files]
    files += [paired.file for shard in shards if shard.attributes for paired in shard.attributes.paired]
    if isinstance(source.exclude, str):
        files += filter(None, [context.files.file(os.path.expanduser(source.exclude))])
    listing = [(file.path, file.size, file.version, file.touched) for file in files]
    return digest(listing, context.encoder and context.encoder.identity)


def describe(source: Format, rows: PackedRows) -> Description:
    """Builds what the shards still lack. The description has no indexes yet."""
    documents, context, filters = rows.documents.stored, rows.context, source._filters()
    assert isinstance(documents, ShardDocuments)
    bounds, withheld = documents.parts.bounds, rows.documents.excluded

    def describe_shard(number: int) -> dict[str, Any]:
        stored, shard = documents.stored_shards[number], documents.shards[number]
        own = withheld[slice(*withheld.searchsorted(bounds[number : number + 2]))] - bounds[number]
        layout, tokens = shard.summary.layout, cast(Entry, shard.entry)
        attributes = stored.attributes if stored.attributes and stored.attributes.source.kept else None
        if attributes:
            layout = _with_record_fields(layout, attributes.source.types)
        if attributes or len(own):
            tokens = _copy_of_tokens(shard, own, attributes, context)
        cells = filters.columns(documents, number, context).entry if filters.names else None
        if cells and len(own):
            cells = _cells_without(documents, number, own, filters, context)
        hashes = filters.content_hashes(documents, number, context)
        keys = {
            "file": stored.file.path,
            "first": stored.first,
            "records": shard.summary.record_count,
            "identity": stored.identity,
            "tokens": _stored_path(tokens, "tokens", context),
            "cells": cells and _stored_path(cells, "columns", context),
            "hashes": _stored_path(hashes, "content-hashes", context),
            "lengths_at": shard.summary.lengths_at,
            "build": tokens.content_hash(),
            "largest_id": 0 if len(own) else shard.summary.largest_id,  # It may be a withheld record's.
            "bad_records": shard.summary.bad_count,
            "withheld": own.tolist(),
        } | {key: getattr(layout, key) for key in FORM_KEYS}
        return {key: value for key, value in keys.items() if value or key not in SHARD_DEFAULTS}

    shards = context.files.map(describe_shard, range(len(documents.shards)))
    sizes = {path_in_source(file): file.size for file in context.files.under(context.cache.folder)}
    if lost := set(named_paths(shards)) - sizes.keys():
        raise DataError(f"{context.cache.folder}/{min(lost)} was deleted meanwhile. Run the command again.")
    in_place = source._stored_tokens(documents.stored_shards, context, is_packed=True)
    # The export has hashed every file, but its states must be those of the original, which may hash none.
    is_hashed = all(read_whole([shard], context) for shard in in_place)
    options = source._options_in_state(rows)
    description = Description(
        shards=shards,
        sizes={path: sizes[path] for path in named_paths(shards)},
        indexes={},
        compared=filters.names,
        renamed=source.columns,
        tokenizer=context.encoder.identity if context.encoder and not in_place else None,
        end_tokens=list(documents.spec.end_tokens) if documents.spec.end_tokens else None,
        options={key: value for key, value in options.items() if key not in KEYS_THAT_STAY},
        content_hash=documents.content_hash if is_hashed else None,
        working_directory=os.getcwd(),
        made_from=made_from(source, documents.stored_shards, context),
    )
    return Description(*json.loads(json.dumps(description)))  # as it will be read


def _with_record_fields(layout: TokenLayout, types: dict[str, np.dtype]) -> TokenLayout:
    floats, booleans = ([name for name, dtype in types.items() if dtype.kind == kind] for kind in "fb")
    return layout._replace(
        record_fields=(*layout.record_fields, *types),
        float_fields=(*layout.float_fields, *floats),
        bool_fields=(*layout.bool_fields, *booleans),
    )


def _stored_path(entry: Entry, kind: str, context: Context) -> str:
    """Builds the entry unless it is there."""
    entry.ensure()
    return context.cache.path_of(kind, entry.key).removeprefix(f"{context.cache.folder}/")


def _copy_of_tokens(
    shard: TokenShard, records: np.ndarray, attributes: ShardAttributes | None, context: Context
) -> Entry:
    """The shard's tokens and kept attributes, with zeros for every value of `records`."""
    entry, form = shard.entry, shard.summary.layout
    types = attributes.source.types if attributes else {}
    assert entry is not None

    def build(writer: EntryWriter) -> dict[str, Any]:
        bounds = form.width * running_total(lengths := entry.array("lengths"))
        starts, stops = bounds[records], bounds[records + 1]
        for first in range(0, entry.stream_size, LIMITS.export_copy_bytes):
            size = min(LIMITS.export_copy_bytes, entry.stream_size - first)
            stored = entry.read_ranges(np.array([first]), np.array([size]))
            for number in range(stops.searchsorted(first), starts.searchsorted(first + size)):
                stored[max(0, starts[number] - first) : stops[number] - first] = 0
            writer.write(stored)
        writer.append("lengths", lengths)
        writer.append_paged("lines", entry.array("lines"))
        for name in (*form.record_fields, *types):
            holder = attributes.kept if attributes and name in types else entry
            values = np.array(holder.array(table_of(name)), types.get(name))
            if not is_private(name):  # A private field says where a record is cut, which plans need.
                values[records] = 0
            writer.append_paged(table_of(name), values)
        bad, withheld = BadListWriter(writer), set(records.tolist())
        for record, problem in BadList(entry) if shard.summary.bad_count else ():
            bad.add(record, "it is excluded." if record in withheld else problem)  # A problem may quote it.
        bad.flush()
        return {"bad": bad.count}

    key = [entry.key, records.tolist(), *([attributes.kept.key, repr(types)] if attributes else ())]
    return context.cache.entry("tokens", key, build, of=shard.file.path)


def _cells_without(
    stored: Collection, shard: int, records: np.ndarray, filters: Filters, context: Context
) -> Entry:
    """The shard's `where` columns. Of `records` they say only whether each passed."""
    columns, first = filters.columns(stored, shard, context), int(stored.shard_list.parts.bounds[shard])

    def chunks(name: str) -> Iterator[Cells]:
        conditions, start = [condition for own, condition in filters.where if own == name], 0
        for codes, values in columns.read(name, range(len(columns))):
            own = records[(start <= records) & (records < start + len(codes))]
            cells, numbers = Cells(codes[own - start], values), (first + own).tolist()
            passes = np.logical_and.reduce([test.holds(cells, stored, numbers) for test in conditions])
            kept = codes.copy()
            kept[own - start] = np.where(passes, PASSES, FAILS)
            used, kept[kept >= 0] = np.unique(kept[kept >= 0], return_inverse=True)
            yield Cells(kept, [values[code] for code in used] if isinstance(values, list) else values[used])
            start += len(codes)

    def scan(names: Sequence[str]) -> Iterator[Sequence[Cells]]:
        return zip(*map(chunks, names), strict=True)

    key = [columns.entry.key, records.tolist(), filters.where]
    return CachedColumns.of(scan, filters.names, key, stored.shard_list.paths[shard], context.cache).entry
