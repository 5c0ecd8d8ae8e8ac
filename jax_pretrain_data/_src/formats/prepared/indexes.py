"""The indexes and plans that an export brings along. They spare a start work, and can be built again."""

from collections.abc import Mapping
from typing import Any

from jax_pretrain_data._src.derived import FORMAT, Build, Cache, Entry
from jax_pretrain_data._src.derived.cache import ExportedEntry
from jax_pretrain_data._src.formats.prepared.description import Description
from jax_pretrain_data._src.storage.file import File


class CacheWithIndexes(Cache):
    """The run's cache, behind those of an export's indexes that are whole and in the cache's own layout."""

    def __init__(
        self, cache: Cache, description: Description, files: Mapping[str, File], may_build_in_memory: bool
    ) -> None:
        vars(self).update(vars(cache))
        self._indexes = {
            files[path].name: files[path]
            for path, size in description.indexes.items()
            if path.startswith(f"{FORMAT}/") and path in files and files[path].size == size
        }
        lacks_some = not self._indexes or len(self._indexes) < len(description.indexes)
        # An export must open without `prepare`, also where nothing can be written.
        self._may_build_in_memory = lacks_some and may_build_in_memory

    def entry(self, kind: str, key: Any, build: Build, *, of: str, **options: Any) -> Entry:
        if self._may_build_in_memory:
            options["is_dispensable"] = True
        entry = super().entry(kind, key, build, of=of, **options)
        file = self._indexes.get(entry.key)
        return ExportedEntry(self, file, kind, of, build) if file else entry
