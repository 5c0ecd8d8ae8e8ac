"""From a kind and a key to their entry."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any

from jax_pretrain_data._src.derived.builder import Build
from jax_pretrain_data._src.derived.entry import BuildId, Entry
from jax_pretrain_data._src.derived.folder import CacheFolder
from jax_pretrain_data._src.storage.file import digest

_noted: contextvars.ContextVar[set[str] | None] = contextvars.ContextVar("noted", default=None)


class Cache(CacheFolder):
    """A folder of entries."""

    def entry(
        self,
        kind: str,
        key: Any,
        build: Build,
        *,
        of: str,
        is_dispensable: bool = False,
        expected: BuildId | None = None,
    ) -> Entry:
        """The entry for `key`, which is built on first use unless it is stored.

        Args:
            kind: What it holds, such as "tokens". Change the name when the builder's output changes.
            key: JSON values that cover everything the content depends on.
            of: What it is derived from, for messages.
            is_dispensable: Whether it is built in memory if it may not or cannot be stored.
            expected: The build that the caller relies on. Any other is a `DataError`.
        """
        name = _name_of(kind, key)
        return Entry(self, kind, name, build, of, is_dispensable, expected)


@contextlib.contextmanager
def noting_keys() -> Iterator[set[str]]:
    """Collects the keys of all the entries that are asked for, stored or not."""
    keys: set[str] = set()
    reset = _noted.set(keys)
    try:
        yield keys
    finally:
        _noted.reset(reset)


def _name_of(kind: str, key: Any) -> str:
    name = digest(kind, key)
    if (noted := _noted.get()) is not None:
        noted.add(name)
    return name
