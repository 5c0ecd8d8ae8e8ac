"""The `exclude` key: its lists, and which records they name."""

import collections
import fnmatch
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
from jax_pretrain_data._src.corpus.exclude_hashes import NO_HASH, check_entries
from jax_pretrain_data._src.corpus.records import Collection
from jax_pretrain_data._src.corpus.shard_list import Origins, tidy
from jax_pretrain_data._src.derived import Cache, EntryWriter
from jax_pretrain_data._src.storage.decoding import open_text
from jax_pretrain_data._src.storage.file import File, digest
from jax_pretrain_data._src.storage.locations import absolute

Given = str | tuple[dict[str, Any], ...]  # a file's path, or the entries

_LONGEST_LINE, _NAMES_COMPARED = 1 << 20, 10_000
_CACHED_FROM = 1 << 20  # bytes. Parsing a shorter file is about as quick as asking a bucket for an entry.
_EXAMPLE = '{"file": "part-7.jsonl", "record": 12}, and any "record_hash" as `find` prints it'
_RECORD_HASH = re.compile("[0-7][0-9a-f]{15}")


def checked(given: Any) -> Given | None:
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
        file, record, record_hash = parsed
        entries.append(entry_for(file, record, record_hash))
    return tuple(entries) or None


def entry_for(file: str, record: int, record_hash: int) -> dict[str, Any]:
    return {"file": file, "record": record} | ({"record_hash": f"{record_hash:016x}"} if record_hash else {})


def _parsed(entry: Any) -> tuple[str, int, int] | None:
    """Other keys, such as a reason, are the user's own."""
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


def _entries_by_name(given: Given, cache: Cache) -> dict[str, np.ndarray]:
    """For each file, a row for each entry: its `record` and its `record_hash`."""
    if not isinstance(given, str):
        return _grouped(filter(None, map(_parsed, given)))
    if not (file := cache.files.file(os.path.expanduser(given))):
        raise ConfigError(f"exclude: there is no file {given}. Correct the path, or create it, even empty.")
    if file.size < _CACHED_FROM:
        return _grouped(_read(file))

    def build(writer: EntryWriter) -> dict[str, Any]:
        by_name = _grouped(_read(file))
        writer.add("entries", np.concatenate([np.zeros((0, 2), np.int64), *by_name.values()]))
        return {"counts": {name: len(numbers) for name, numbers in by_name.items()}}

    # A take-down must not wait for `prepare`.
    entry = cache.entry("exclude", [file.cache_key, file.touched], build, of=given, is_dispensable=True)
    counts = entry.notes["counts"]
    stops = np.cumsum(list(counts.values()), dtype=int)
    return dict(zip(counts, np.split(entry.array("entries"), stops), strict=False))


def _grouped(entries: Iterable[tuple[str, int, int]]) -> dict[str, np.ndarray]:
    by_name = collections.defaultdict[str, list[int]](list)
    for name, *row in entries:
        by_name[name] += row
    return {name: np.array(rows, np.int64).reshape(-1, 2) for name, rows in by_name.items()}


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
    def __init__(self, as_written: Mapping[str, np.ndarray]) -> None:
        self.entries: dict[str, np.ndarray] = {}
        for name, rows in zip(map(tidy, as_written), as_written.values(), strict=True):
            self.entries[name] = np.concatenate([self.entries[name], rows]) if name in self.entries else rows
        # What the sources that name it have found.
        self.is_stored = {name: np.zeros(len(rows), bool) for name, rows in self.entries.items()}
        self.paths = collections.defaultdict[str, set[str]](set)
        self.origins: dict[str, Origins] = {}

    def problem(self, unopened: Sequence[str]) -> str | None:
        for name, rows in self.entries.items():
            if len(paths := sorted(self.paths[name])) > 1:
                return two_files(name, paths)
            if not paths and any(_may_hold(path, name) for path in unopened):
                continue
            if not paths:
                return no_file(name, self.origins)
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


def no_file(name: str, origins: Mapping[str, Origins]) -> str:
    known = dict.fromkeys(os.path.basename(path) for one in origins.values() for path in one.paths)
    last = os.path.basename(name)
    fix = (
        "Check its folders, or leave them out."
        if last in known
        else suggest(last, itertools.islice(known, _NAMES_COMPARED))
    )
    return f"there is no file {name} in source {' or '.join(map(repr, sorted(origins)[:5]))}. {fix}"


def no_record(path: str, record: int) -> str:
    return f"{path} has no record {record}. Records count from 0 in their file, as `show` prints them."


class ExcludeLists:
    """Those of a run. Sources may share one, so each is read once, and judged when all have opened."""

    def __init__(self) -> None:
        self._lists: dict[str, _List] = {}
        self._lock = threading.Lock()
        self._by_source: dict[str, np.ndarray] = {}

    def records(self, given: Given, stored: Collection, source: str, cache: Cache) -> np.ndarray:
        """The ascending numbers of the source's records that a list names."""
        key = absolute(given) if isinstance(given, str) else digest(given)
        found, origins = [np.zeros((0, 3), np.int64)], stored.origins.as_traced
        with self._lock:
            if key not in self._lists:
                self._lists[key] = _List(_entries_by_name(given, cache))
            listed = self._lists[key]
            listed.origins[source] = origins
            for name, shards in origins.named(listed.entries).items():
                places, records = origins.records_at(shards, listed.entries[name][:, 0])
                listed.is_stored[name][places] = True
                listed.paths[name].update(absolute(origins.paths[shard]) for shard in shards)
                found.append(np.column_stack([listed.entries[name][places], records]))
            entries = np.concatenate(found)
            if origins is stored.origins:  # Otherwise each record is a file, which no edit renumbers.
                readable = entries[~np.isin(entries[:, 2], stored.withheld)]
                shard_of = groups(origins.parts.holding(readable[:, 2]))
                check_entries(stored, {shard: readable[own] for shard, own in shard_of}, cache)
            ascending = np.sort(entries[:, 2])  # It is many times as quick as `np.unique`.
            self._by_source[source] = ascending[np.diff(ascending, prepend=-1) > 0]
            return self._by_source[source]

    def summary(self) -> dict[str, str]:
        """For hosts to compare. States leave it out, since it may change on resume."""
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
                raise ConfigError(f"sources.{min(listed.origins)}.exclude: {problem}")
