"""Where a cache's entries lie."""

import copy
import functools
import os
from typing import Literal, Self

from jax_pretrain_data._src.core.checks import Checks
from jax_pretrain_data._src.storage.cache_errors import CacheError
from jax_pretrain_data._src.storage.filesystem import FileSystem
from jax_pretrain_data._src.storage.remote.bucket import bucket_of
from jax_pretrain_data._src.storage.settings import default_cache_dir

CacheMode = Literal["auto", "require", "rebuild"]
FORMAT = "v3"  # the folder of the entries. Raise it when any kind comes to hold something else.
# These pin a Hub branch to a commit. Built again they might differ, so they stay where they were first kept.
PINS, PINS_FORMAT = ("hub-commit", "tokenizer"), "v2"
_LARGEST_KEPT, _MOST_KEPT = 4 << 20, 128 << 20  # bytes of one table, and of all, that stay in memory


class CacheFolder:
    """What the entries of a cache share.

    Attributes:
        seed: Another cache, from which an entry is copied rather than built.
        checks: They judge what was found while an entry was built.
    """

    seed: "CacheFolder | None" = None
    checks = Checks()

    def __init__(self, files: FileSystem, folder: str | None = None, mode: CacheMode = "auto") -> None:
        self.files, self.mode = files, mode
        self._room = [_MOST_KEPT]  # in a list, so that copies share it
        folder = os.path.expanduser(folder or default_cache_dir())
        self.folder = folder.rstrip("/") if "://" in folder else os.path.abspath(folder)
        if "://" in folder:
            bucket_of(folder, "cache_dir")

    def with_checks(self, checks: Checks) -> Self:
        """The same cache, for a source with an `allow` key of its own."""
        same = copy.copy(self)
        same.checks = checks
        return same

    def path_of(self, kind: str, key: str) -> str:
        return os.path.join(self.folder, PINS_FORMAT if kind in PINS else FORMAT, kind, key)

    def check_writable(self) -> None:
        """An exported source's folder has the layout of a cache, but may be the only copy of its data."""
        if self._is_exported_source:
            raise CacheError(
                f"cache_dir: {self.folder} is part of an export, which never changes. Name another folder."
            )

    @functools.cached_property
    def _is_exported_source(self) -> bool:
        return not self.seed and bool(self.files.file(os.path.join(self.folder, "source.json")))

    def may_keep(self, size: int) -> bool:
        """Whether so many bytes of an entry may stay in memory. If so, they count from now on."""
        if fits := size <= min(_LARGEST_KEPT, self._room[0]):
            self._room[0] -= size
        return fits
