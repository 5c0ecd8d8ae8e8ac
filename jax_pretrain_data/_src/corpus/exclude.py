"""The `exclude` key: its lists, and which records they name.

An entry of a list names a record by its file and its number there, which an edit of the file can give to
another record. So the `find` command adds a `record_hash`, and the cache remembers one for other entries. It
has two halves: one of the file, with which an unchanged file needs no read, and one of the record. The hash
can refuse an entry, but never move it.
"""

import collections
import fnmatch
import functools
import hashlib
import itertools
import json
import os
import re
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jax_pretrain_data._src.core.counting import groups
from jax_pretrain_data._src.core.errors import ConfigError, quoted, suggest
from jax_pretrain_data._src.core.limits import LIMITS
from jax_pretrain_data._src.corpus.records import Collection
from jax_pretrain_data._src.corpus.shard_list import ShardList, tidy
from jax_pretrain_data._src.derived import Cache, Entry, EntryReader, EntryWriter
from jax_pretrain_data._src.storage.decoding import open_text
from jax_pretrain_data._src.storage.file import File, digest
from jax_pretrain_data._src.storage.locations import absolute

Given = str | tuple[dict[str, Any], ...]  # a file's path, or the entries
ByFile = dict[str, np.ndarray]  # for each file, rows of a record's number and its `record_hash`

_LONGEST_LINE, _NAMES_COMPARED = 1 << 20, 10_000
_EXAMPLE = '{"file": "part-7.jsonl", "record": 12}, and any "record_hash" as `find` prints it'
_RECORD_HASH = re.compile("[0-7][0-9a-f]{15}")

NO_HASH = 0
_HALF, _LOW = 32, 2**32 - 1
_RECORDS_AT_ONCE = 1024
_NO_ENTRIES = np.zeros((0, 2), np.int64)


def parse_exclude(given: Any) -> Given | None:
    """The value of an `exclude` key in plain form, or a `ConfigError`."""
    if isinstance(given, str | os.PathLike) and os.fspath(given):
        return os.fspath(given)
    if not isinstance(given, list | tuple):
        raise ConfigError(
            f"exclude: got {quoted(given)}, but it must be the path of a JSON Lines file, or a list of "
            f"entries such as {_EXAMPLE}."
        )
    entries = []
    for number, entry in enumerate(given):
        if not (parsed := _parsed(entry)):
            raise ConfigError(f"exclude.{number}: got {quoted(entry)}, but an entry has the form {_EXAMPLE}.")
        entries.append(entry_for(*parsed))
    return tuple(entries) or None


def entry_for(file: str, record: int, record_hash: int) -> dict[str, Any]:
    return {"file": file, "record": record} | ({"record_hash": f"{record_hash:016x}"} if record_hash else {})


def _parsed(entry: Any) -> tuple[str, int, int] | None:
    """An entry's file, record and hash, or None if it is malformed. Any other keys are the user's own."""
    if type(entry) is not dict and not isinstance(entry, Mapping):
        return None
    file, record = entry.get("file"), entry.get("record")
    if not file or not isinstance(file, (str, os.PathLike)):
        return None
    written = entry.get("record_hash")
    if written is not None and not (isinstance(written, str) and _RECORD_HASH.fullmatch(written)):
        return None
    if (type(record) is int or isinstance(record, np.integer)) and 0 <= record < 2**53:
        return os.fspath(file), int(record), int(written, 16) if written else NO_HASH
    return None


def _entries_by_file(given: Given, cache: Cache) -> ByFile:
    if not isinstance(given, str):
        return _grouped(filter(None, map(_parsed, given)))
    if not (file := cache.files.file(os.path.expanduser(given))):
        raise ConfigError(f"exclude: there is no file {given}. Correct the path, or create it, even empty.")
    if file.size < LIMITS.exclude_bytes_cached:
        return _grouped(_read(file))

    def build(writer: EntryWriter) -> dict[str, Any]:
        return _write_by_file(_grouped(_read(file)), writer)

    key = [file.cache_key, file.touched]
    # It is dispensable, since a take-down must not wait for `prepare`.
    return _read_by_file(cache.entry("exclude", key, build, of=given, is_dispensable=True))


def _write_by_file(by_file: ByFile, writer: EntryWriter) -> dict[str, Any]:
    writer.add("entries", np.concatenate([_NO_ENTRIES, *by_file.values()]))
    return {"counts": {name: len(rows) for name, rows in by_file.items()}}


def _read_by_file(entry: Entry | EntryReader) -> ByFile:
    counts = entry.notes["counts"]
    stops = np.cumsum(list(counts.values()), dtype=int)
    return dict(zip(counts, np.split(entry.array("entries"), stops), strict=False))


def _grouped(entries: Iterable[tuple[str, int, int]]) -> ByFile:
    by_file = collections.defaultdict[str, list[int]](list)
    for name, *row in entries:
        by_file[name] += row
    return {name: np.array(rows, np.int64).reshape(-1, 2) for name, rows in by_file.items()}


def _read(file: File) -> Iterator[tuple[str, int, int]]:
    with open_text(file) as text:
        for number, line in enumerate(iter(lambda: text.stream.readline(_LONGEST_LINE), ""), 1):
            if not (line := line.removeprefix("\ufeff").strip()):
                continue
            try:
                parsed = _parsed(json.loads(line))
            except (ValueError, RecursionError):
                parsed = None
            if not parsed:
                raise ConfigError(
                    f"exclude: {file.path} line {number} is {quoted(line)}, but each line must be one entry "
                    f"such as {_EXAMPLE}."
                )
            yield parsed


class _List:
    """One list, and which of its entries the sources that use it have found."""

    def __init__(self, as_written: ByFile) -> None:
        self.entries: dict[str, np.ndarray] = {}
        for name, rows in zip(map(tidy, as_written), as_written.values(), strict=True):
            self.entries[name] = np.concatenate([self.entries[name], rows]) if name in self.entries else rows
        self.is_stored = {name: np.zeros(len(rows), bool) for name, rows in self.entries.items()}
        self.paths = collections.defaultdict[str, set[str]](set)
        self.by_source: dict[str, ShardList] = {}

    def problem(self, unopened: Sequence[str]) -> str | None:
        for name, rows in self.entries.items():
            if len(paths := sorted(self.paths[name])) > 1:
                return two_files(name, paths)
            if not paths and any(_may_hold(path, name) for path in unopened):
                continue
            if not paths:
                return no_file(name, self.by_source)
            if not self.is_stored[name].all():
                return no_record(paths[0], int(rows[self.is_stored[name].argmin(), 0]))
        return None


def _may_hold(path: str, name: str) -> bool:
    """Whether an entry's `file` may be one that a source's `path` stood for, going by the names alone.

    >>> [_may_hold(path, "a.jsonl") for path in ("/x/a.jsonl", "/x/*.jsonl", "/x", "/x/b.jsonl")]
    [True, True, True, False]
    >>> _may_hold("/data/old", "old/a.jsonl"), _may_hold("/data/old", "new/a.jsonl")
    (True, False)
    """
    last, (*folders, own) = os.path.basename(path.rstrip("/")), name.split("/")
    if fnmatch.fnmatchcase(own, f"{last}*") or last.endswith(".list"):  # Megatron's paths are prefixes.
        return True
    return bool(fnmatch.filter(folders, last)) if folders else "." not in last


def two_files(name: str, paths: list[str]) -> str:
    return f"{name} stands for both {paths[0]} and {paths[1]}. Give more of its path."


def no_file(name: str, by_source: Mapping[str, ShardList]) -> str:
    known = dict.fromkeys(os.path.basename(path) for shards in by_source.values() for path in shards.paths)
    last = os.path.basename(name)
    fix = (
        "Check its folders, or leave them out."
        if last in known
        else suggest(last, itertools.islice(known, _NAMES_COMPARED))
    )
    return f"there is no file {name} in source {' or '.join(map(repr, sorted(by_source)[:5]))}. {fix}"


def no_record(path: str, record: int) -> str:
    return f"{path} has no record {record}. Records count from 0 in their file, as `show` prints them."


class ExcludeLists:
    """A run's lists. Sources may share one, so each is read once, and checked when all have opened."""

    def __init__(self) -> None:
        self._lists: dict[str, _List] = {}
        self._lock = threading.Lock()
        self._by_source: dict[str, np.ndarray] = {}

    def records(self, given: Given, stored: Collection, source: str, cache: Cache) -> np.ndarray:
        """The ascending numbers of the source's records that a list names."""
        key = absolute(given) if isinstance(given, str) else digest(given)
        found, shards = [np.zeros((0, 3), np.int64)], stored.shard_list
        with self._lock:
            if key not in self._lists:
                self._lists[key] = _List(_entries_by_file(given, cache))
            listed = self._lists[key]
            listed.by_source[source] = shards
            for name, files in shards.named(listed.entries).items():
                places, records = shards.records_at(files, listed.entries[name][:, 0])
                listed.is_stored[name][places if shards.has_every_record(files) else ...] = True
                listed.paths[name].update(absolute(shards.paths[file]) for file in files)
                found.append(np.column_stack([listed.entries[name][places], records]))
            entries = np.concatenate(found)
            if not shards.has_a_file_a_record:  # No edit renumbers a record that is a file.
                _check_entries(stored, entries[~np.isin(entries[:, 2], stored.withheld)], cache)
            ascending = np.sort(entries[:, 2])  # It is many times as quick as `np.unique`.
            self._by_source[source] = ascending[np.diff(ascending, prepend=-1) > 0]
            return self._by_source[source]

    def summary(self) -> dict[str, str]:
        """Hashes for hosts to compare. States leave them out, since a list may change on resume."""
        return {
            f"sources.{name}.exclude": hashlib.blake2b(records.tobytes(), digest_size=8).hexdigest()
            for name, records in sorted(self._by_source.items())
            if len(records)
        }

    def check(self, unopened: Sequence[str] = ()) -> None:
        """A `ConfigError` for an entry that names no record, or two.

        Args:
            unopened: The paths of sources that have a list but did not open, whose files may be gone.
        """
        for listed in self._lists.values():
            if problem := listed.problem(unopened):
                raise ConfigError(f"sources.{min(listed.by_source)}.exclude: {problem}")


def record_hashes(stored: Collection, shard: int, records: np.ndarray) -> np.ndarray:
    """The int64 `record_hash` of some of a source's `records`, all of one shard."""
    chunks = np.split(records, range(_RECORDS_AT_ONCE, len(records), _RECORDS_AT_ONCE))
    own = np.concatenate([stored.record_hashes(chunk) for chunk in chunks])
    return _file_half(stored, shard) << _HALF | (own & np.uint64(_LOW)).astype(np.int64)


def _file_half(stored: Collection, shard: int) -> int:
    """The upper half of a shard's record hashes. It is never 0, so no hash is `NO_HASH`."""
    return int(digest(stored.shard_list[shard].cache_key)[:7], 16) + 1


def _check_entries(stored: Collection, entries: np.ndarray, cache: Cache) -> None:
    """A `ConfigError` if another record has taken the place of one that is excluded.

    Args:
        entries: For each, its record's number in the file, its `record_hash`, and its number in the source.
    """
    folders = collections.defaultdict[str, list[Any]](list)
    for number, own in groups(stored.shard_list.parts.holding(entries[:, 2])):
        shard = stored.shard_list[number]
        folder, name = os.path.split(absolute(shard.file.path)) if shard.cache_key else ("", shard.file.path)
        folders[folder].append((name, number, entries[own]))
    # One cache entry serves a whole folder, since a list may name records of 10^5 files.
    for folder, files in folders.items():
        seen: ByFile = {}
        build = functools.partial(_write_by_file, seen)
        remembered, is_new = cache.entry("excluded", folder, build, of=folder or "Python sources"), False
        if before := remembered.load():
            seen |= _read_by_file(before)
        for name, number, own in files:
            earlier = seen.get(name, _NO_ENTRIES)
            now = _checked_hashes(stored, number, own, earlier, remembers=cache.mode != "require")
            rows = np.concatenate([now, earlier])
            seen[name] = rows[np.unique(rows[:, 0], return_index=True)[1]]
            is_new |= not np.array_equal(seen[name], earlier)
        if is_new:
            remembered.replace()


def _checked_hashes(
    stored: Collection, shard: int, entries: np.ndarray, seen: np.ndarray, *, remembers: bool
) -> np.ndarray:
    """The rows to remember for a shard's `entries`, given the ascending rows that were `seen` before."""
    numbers, given, records = entries.T
    remembered = np.full(len(numbers), NO_HASH)
    is_seen = np.isin(numbers, seen[:, 0])
    remembered[is_seen] = seen[seen[:, 0].searchsorted(numbers[is_seen]), 1]
    has_hash, now = given != NO_HASH, np.full(len(numbers), NO_HASH)
    if stored.shard_list[shard].cache_key:  # Nothing says that a Python source is unchanged.
        for known in (remembered, given):
            now = np.where(known >> _HALF == _file_half(stored, shard), known, now)
    if (to_read := (now == NO_HASH) & (has_hash | is_seen | remembers)).any():
        now[to_read] = record_hashes(stored, shard, records[to_read])
    # Entries that were renumbered after an edit may take each other's numbers.
    is_still_excluded = np.isin(remembered & _LOW, now & _LOW)
    is_right = np.where(has_hash, now & _LOW == given & _LOW, ~is_seen | is_still_excluded)
    if not is_right.all():
        at, path = int(is_right.argmin()), stored.shard_list[shard].file.path
        raise ConfigError(
            f"exclude: {path} has changed, and its record {numbers[at]} is not the "
            "one that the entry was written for. Look for that record, and give the entry its new number. If "
            f'this is the record to exclude, give the entry "record_hash": "{now[at]:016x}".'
        )
    return np.stack([numbers, now], axis=1)[now != NO_HASH]
