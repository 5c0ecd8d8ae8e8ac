"""Derived data, built once and stored in the cache: tokens, length indexes, plans, line offsets."""

from jax_pretrain_data._src.derived.artifact import Artifact, Part, Scope, other_data
from jax_pretrain_data._src.derived.cache import (
    FORMAT,
    Build,
    BuildId,
    Cache,
    CacheMode,
    Entry,
    NotBuilt,
    StartAgain,
    only_reading,
    open_cache,
)
from jax_pretrain_data._src.derived.entry_file import EntryReader, EntryWriter, sealed_size
from jax_pretrain_data._src.derived.table import StreamGather, Table, TablePart, table_parts

__all__ = [
    "FORMAT",
    "Artifact",
    "Build",
    "BuildId",
    "Cache",
    "CacheMode",
    "Entry",
    "EntryReader",
    "EntryWriter",
    "NotBuilt",
    "Part",
    "Scope",
    "StartAgain",
    "StreamGather",
    "Table",
    "TablePart",
    "only_reading",
    "open_cache",
    "other_data",
    "sealed_size",
    "table_parts",
]
