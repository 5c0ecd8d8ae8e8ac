"""Describes a source that has been prepared in its folder of an export."""

import json
import os
from collections.abc import Sequence
from typing import Any, cast

from jax_pretrain_data._src.core.errors import DataError
from jax_pretrain_data._src.corpus.context import Context
from jax_pretrain_data._src.corpus.manifest import read_whole
from jax_pretrain_data._src.corpus.shards import Shard
from jax_pretrain_data._src.corpus.tokens.documents import ShardDocuments
from jax_pretrain_data._src.derived import Entry
from jax_pretrain_data._src.derived.export_schema import (
    FORM_KEYS,
    SHARD_DEFAULTS,
    Description,
    named_paths,
    path_in_source,
)
from jax_pretrain_data._src.formats.base import Format
from jax_pretrain_data._src.formats.prepared.source import KEYS_THAT_STAY
from jax_pretrain_data._src.packing.packed import PackedRows
from jax_pretrain_data._src.prepare.export_withheld import cells_without, tokens_without
from jax_pretrain_data._src.storage.file import digest


def made_from(source: Format, shards: Sequence[Shard], context: Context) -> str:
    """A hash of what a source's config does not show, and a listing does."""
    files = [file for shard in shards for file in shard.files]
    if isinstance(source.exclude, str):
        files += filter(None, [context.files.file(os.path.expanduser(source.exclude))])
    listing = [(file.path, file.size, file.version, file.touched) for file in files]
    return digest(listing, context.encoder and context.encoder.identity)


def describe(source: Format, rows: PackedRows) -> Description:
    """Builds what the shards still lack. The description has no indexes yet."""
    documents, context, choice = rows.documents.stored, rows.context, source._choice()
    assert isinstance(documents, ShardDocuments)
    bounds, withheld = documents.parts.bounds, rows.documents.excluded

    def describe_shard(number: int) -> dict[str, Any]:
        stored, shard = documents.stored_shards[number], documents.shards[number]
        own = withheld[slice(*withheld.searchsorted(bounds[number : number + 2]))] - bounds[number]
        tokens = tokens_without(shard, own, context) if len(own) else cast(Entry, shard.entry)
        cells = choice.columns(documents, number, context).entry if choice.names else None
        if cells and len(own):
            cells = cells_without(documents, number, own, choice, context)
        hashes = choice.content_hashes(documents, number, context)
        keys = {
            "file": stored.file.path,
            "first": stored.first,
            "records": shard.facts.record_count,
            "identity": stored.identity,
            "tokens": _stored_path(tokens, "tokens", context),
            "cells": cells and _stored_path(cells, "columns", context),
            "hashes": _stored_path(hashes, "content-hashes", context),
            "lengths_at": shard.facts.lengths_at,
            "build": tokens.content_hash(),
            "largest_id": 0 if len(own) else shard.facts.largest_id,  # It may be a withheld record's.
            "bad_records": shard.facts.bad_count,
            "withheld": own.tolist(),
        } | {key: getattr(shard.facts.form, key) for key in FORM_KEYS}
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
        compared=choice.names,
        renamed=source.columns,
        tokenizer=context.encoder.identity if context.encoder and not in_place else None,
        end_tokens=list(documents.spec.end_tokens) if documents.spec.end_tokens else None,
        options={key: value for key, value in options.items() if key not in KEYS_THAT_STAY},
        content_hash=documents.content_hash if is_hashed else None,
        working_directory=os.getcwd(),
        made_from=made_from(source, documents.stored_shards, context),
    )
    return Description(*json.loads(json.dumps(description)))  # as it will be read


def _stored_path(entry: Entry, kind: str, context: Context) -> str:
    """Builds the entry unless it is there."""
    entry.ensure()
    return context.cache.path_of(kind, entry.key).removeprefix(f"{context.cache.folder}/")
