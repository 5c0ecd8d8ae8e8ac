"""Derived data, built once and kept: token caches, length indexes, pack plans, line offsets.

Builds are deterministic and published atomically. Hosts that race therefore write the same bytes,
and none has to wait for another.
"""

from jax_pretrain_data._src.derived.artifact import Artifact, Part, Scope, other_data
from jax_pretrain_data._src.derived.builder import Build, NotBuilt, StartAgain, only_reading
from jax_pretrain_data._src.derived.cache import Cache, noting_keys
from jax_pretrain_data._src.derived.entry import BuildId, Entry
from jax_pretrain_data._src.derived.entry_file import EntryReader, EntryWriter
from jax_pretrain_data._src.derived.folder import FORMAT, PINS, CacheMode
from jax_pretrain_data._src.derived.keeper import open_cache
from jax_pretrain_data._src.derived.table import Table, TablePart, table_parts

__all__ = [
    "FORMAT",
    "PINS",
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
    "Table",
    "TablePart",
    "noting_keys",
    "only_reading",
    "open_cache",
    "other_data",
    "table_parts",
]
