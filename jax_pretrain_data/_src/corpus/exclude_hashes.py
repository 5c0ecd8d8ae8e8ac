"""Checks that an `exclude` entry still names the record that it was written for.

An entry names a record by its number, which an edit of the file can give to another. So `find` adds a
`record_hash`, and for an entry without one the cache remembers the hash. It has two halves: one of the file,
with which an unchanged file needs no read, and one of the record. It can refuse an entry, but never move it.
"""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from jax_pretrain_data._src.core.errors import ConfigError
from jax_pretrain_data._src.corpus.records import Collection
from jax_pretrain_data._src.derived import Cache, EntryWriter
from jax_pretrain_data._src.storage.file import digest
from jax_pretrain_data._src.storage.locations import absolute

NO_HASH = 0
_HALF, _LOW = 32, 2**32 - 1
_RECORDS_AT_ONCE = 1024
_NO_ENTRIES = np.zeros((0, 2), np.int64)


def record_hashes(stored: Collection, shard: int, records: np.ndarray) -> np.ndarray:
    """The int64 `record_hash` of some of a source's `records`, all of one shard."""
    chunks = np.split(records, range(_RECORDS_AT_ONCE, len(records), _RECORDS_AT_ONCE))
    own = np.concatenate([stored.record_hashes(chunk) for chunk in chunks])
    return _file_half(stored, shard) << _HALF | (own & np.uint64(_LOW)).astype(np.int64)


def _file_half(stored: Collection, shard: int) -> int:
    """It is never 0, so no hash is `NO_HASH`."""
    return int(digest(stored.origins.version(shard))[:7], 16) + 1


def check_entries(stored: Collection, by_shard: Mapping[int, np.ndarray], cache: Cache) -> None:
    """A `ConfigError` if another record has taken the place of one that is excluded.

    Args:
        by_shard: A row for each entry: its record's number in the file, its `record_hash`, and the record's
            number in the source.
    """
    folders: dict[str, dict[int, str]] = {}
    for shard in by_shard:
        path = stored.origins.paths[shard]
        folder, name = os.path.split(absolute(path)) if stored.origins.version(shard) else ("", path)
        folders.setdefault(folder, {})[shard] = name
    # One entry of the cache serves a whole folder, since a list may name records of 10^5 files.
    for folder, names in folders.items():
        _check_folder(stored, by_shard, folder, names, cache)


def _check_folder(
    stored: Collection, by_shard: Mapping[int, np.ndarray], folder: str, names: dict[int, str], cache: Cache
) -> None:
    seen: dict[str, np.ndarray] = {}  # by file: rows of a record's number and its hash

    def build(writer: EntryWriter) -> dict[str, Any]:
        writer.add("seen", np.concatenate([_NO_ENTRIES, *seen.values()]))
        return {"counts": {name: len(rows) for name, rows in seen.items()}}

    entry = cache.entry("excluded", folder, build, of=folder or "Python sources")
    if before := entry.load():
        counts = before.notes["counts"]
        seen |= zip(
            counts, np.split(before.array("seen"), np.cumsum([*counts.values()], dtype=int)), strict=False
        )
    is_new = False
    for shard, name in names.items():
        earlier = seen.get(name, _NO_ENTRIES)
        now = _checked(stored, shard, by_shard[shard], earlier, remembers=cache.mode != "require")
        rows = np.concatenate([now, earlier])
        seen[name] = rows[np.unique(rows[:, 0], return_index=True)[1]]
        is_new |= not np.array_equal(seen[name], earlier)
    if is_new:
        entry.replace()


def _checked(
    stored: Collection, shard: int, entries: np.ndarray, seen: np.ndarray, *, remembers: bool
) -> np.ndarray:
    """The rows to remember for a shard's `entries`, given the ascending rows that were `seen` before."""
    numbers, given, records = entries.T
    remembered = np.full(len(numbers), NO_HASH)
    is_seen = np.isin(numbers, seen[:, 0])
    remembered[is_seen] = seen[seen[:, 0].searchsorted(numbers[is_seen]), 1]
    has_hash, now = given != NO_HASH, np.full(len(numbers), NO_HASH)
    if stored.origins.version(shard):  # Nothing says that a Python source is unchanged.
        for known in (remembered, given):
            now = np.where(known >> _HALF == _file_half(stored, shard), known, now)
    if (to_read := (now == NO_HASH) & (has_hash | is_seen | remembers)).any():
        now[to_read] = record_hashes(stored, shard, records[to_read])
    # Entries that were renumbered after an edit may take each other's numbers.
    is_still_excluded = np.isin(remembered & _LOW, now & _LOW)
    is_right = np.where(has_hash, now & _LOW == given & _LOW, ~is_seen | is_still_excluded)
    if not is_right.all():
        at = int(is_right.argmin())
        raise ConfigError(
            f"exclude: {stored.origins.paths[shard]} has changed, and its record {numbers[at]} is not the "
            "one that the entry was written for. Look for that record, and give the entry its new number. If "
            f'this is the record to exclude, give the entry "record_hash": "{now[at]:016x}".'
        )
    return np.stack([numbers, now], axis=1)[now != NO_HASH]
