"""Entries that only spare a start some requests, so that a cache which lacks or refuses one still serves."""

import functools
import os
from collections.abc import Callable
from typing import Any

import numpy as np

from jax_pretrain_data._src.core.errors import ConfigError, DataError, logger
from jax_pretrain_data._src.derived.cache import Cache
from jax_pretrain_data._src.derived.entry_file import EntryWriter
from jax_pretrain_data._src.derived.folder import CacheMode
from jax_pretrain_data._src.storage.filesystem import FileSystem
from jax_pretrain_data._src.storage.keeper import Keeper
from jax_pretrain_data._src.storage.settings import user_cache_dir


def open_cache(files: FileSystem, folder: str | None = None, mode: CacheMode = "auto") -> Cache:
    """A cache, which also becomes the keeper of `files`."""
    cache = Cache(files, folder, mode)
    files.keeper = _CacheKeeper(cache)
    return cache


class _CacheKeeper(Keeper):
    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self.is_personal = cache.folder == os.path.abspath(user_cache_dir())

    def keep(self, kind: str, key: Any, make: Callable[[], bytes | None], *, of: str) -> bytes | None:
        made = functools.cache(make)

        def build(writer: EntryWriter) -> None:
            if (content := made()) is None:
                raise DataError(
                    f"{self._cache.folder}: the {kind} of {of} is damaged. Run with cache: rebuild."
                )
            writer.add("content", np.frombuffer(content, np.uint8))

        entry = self._cache.entry(kind, key, build, of=of)
        if entry.find():
            return entry.array("content").tobytes()
        if made() is not None and self._cache.mode != "require":
            try:
                return entry.array("content").tobytes()  # It is another host's, if that came first.
            except ConfigError as refusal:
                logger.info("%s Every start does without it.", refusal)
        return made()
