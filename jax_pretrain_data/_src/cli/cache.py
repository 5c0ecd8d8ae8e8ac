"""`cache`: lists the cache's entries, and deletes old ones that no config needs."""

import argparse
import contextlib
import dataclasses
import os
import re
import time
from collections.abc import Sequence
from typing import Any

from rich.console import Console

from jax_pretrain_data._src.cli.output import (
    Table,
    byte_size,
    counted,
    print_lines,
    print_table,
    without_warnings,
)
from jax_pretrain_data._src.core.errors import ConfigError, DataError, prefixed
from jax_pretrain_data._src.derived import Cache, EntryReader
from jax_pretrain_data._src.derived.export_schema import NAME
from jax_pretrain_data._src.loader.config import make_settings, read_keys
from jax_pretrain_data._src.loader.run import run_context
from jax_pretrain_data._src.loader.settings import Settings
from jax_pretrain_data._src.prepare.run import prepare
from jax_pretrain_data._src.storage.file import File
from jax_pretrain_data._src.storage.writing import CacheError

_DAY = 24 * 3600


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    prune, days, yes = arguments.prune, arguments.days, arguments.yes
    if prune != (days is not None) or (yes and not prune):
        raise ConfigError("--prune: it goes with --days, the age from which to delete; --yes goes with both.")
    configs = {}
    for path in arguments.configs:
        with prefixed(f"{path}: "):
            configs[path] = make_settings(read_keys(path, arguments.set))
    cache = run_context(next(iter(configs.values()))).cache
    entries = _entries(cache)
    if prune:
        _refuse_an_export(entries, cache)
    needed, unprepared = set[str](), []
    for path, settings in configs.items():
        with prefixed(f"{path}: "):
            if not _is_prepared(settings, needed):
                unprepared.append(path)
    if unprepared and prune:
        raise ConfigError(
            f"--prune: {unprepared[0]} is not fully prepared, so it is not known what it needs. Run "
            "`jax-pretrain-data prepare` with it first."
        )
    for entry in entries:
        key = os.path.basename(entry["path"])
        entry["needed"] = key in needed and entry["path"] == cache.path_of(entry["kind"], key)
        entry["prunable"] = days is not None and not entry["needed"] and entry["days"] >= days
    if yes:
        cache.files.map(cache.files._delete, [entry["path"] for entry in entries if entry["prunable"]])
    return {
        "cache_dir": cache.folder,
        "entries": entries,
        "unprepared": unprepared,
        "prune": prune,
        "deleted": yes,
    }


def _refuse_an_export(entries: Sequence[dict[str, Any]], cache: Cache) -> None:
    """The folder of an exported source looks like a cache, and `cache_dir` or a link may lead to one."""
    folders = {os.path.dirname(entry["path"]) for entry in entries}
    resolved = [folder if "://" in folder else os.path.realpath(folder) for folder in folders]
    for source in {path.rsplit("/", 2)[0] for path in resolved}:
        if cache.files.file(os.path.join(source, NAME)):
            raise ConfigError(
                f"--prune: {source} is part of an export, which may be the only copy of its data, so nothing "
                "in it is deleted. Name another cache_dir."
            )


def _is_prepared(settings: Settings, needed: set[str]) -> bool:
    """Preparing asks for every entry, and so fills `needed`. Under `require`, that writes nothing."""
    try:
        with without_warnings():
            prepare(
                dataclasses.replace(settings, cache="require"), runner=None, asked=needed
            ).unopened.check_all()
    except CacheError:
        return False
    return True


def _entries(cache: Cache) -> list[dict[str, Any]]:
    """The cache's entries. A file counts only if it lies where entries do, and its footer has its name."""

    def describe(file: File) -> dict[str, Any] | None:
        with contextlib.suppress(DataError, FileNotFoundError):
            return {
                "path": file.path,
                "kind": os.path.basename(os.path.dirname(file.path)),
                "bytes": file.size,
                "days": max(0.0, (time.time() - file.written) / _DAY),
                "origin": EntryReader(file, file.name).origin,
            }
        return None

    found = []
    layouts = [name for name in cache.files.names(cache.folder)[1] if re.fullmatch("v[0-9]+", name)]
    for folder in (os.path.join(cache.folder, name) for name in layouts):  # Earlier releases' count too.
        place = re.compile(re.escape(folder) + r"/[\w-]+/[0-9a-f]{32}")
        found += [file for file in cache.files.under(folder) if place.fullmatch(file.path)]
    return sorted(
        filter(None, cache.files.map(describe, found)), key=lambda entry: (entry["origin"], entry["path"])
    )


def _count_and_size(entries: Sequence[dict[str, Any]]) -> str:
    return (
        f"{counted(len(entries), 'entry', 'entries')}, {byte_size(sum(entry['bytes'] for entry in entries))}"
    )


def show(result: dict[str, Any], console: Console) -> None:
    entries = result["entries"]
    shown = [entry for entry in entries if entry["prunable"] or not result["prune"]]
    needed = [entry for entry in entries if entry["needed"]]
    words = {True: "yes", False: "no"}
    rows = [
        [
            entry["origin"] or None,
            entry["kind"],
            byte_size(entry["bytes"]),
            int(entry["days"]),
            words[entry["needed"]],
        ]
        for entry in shown
    ]
    headers = ["built from", "contents", "size", "days old", "needed"]
    print_table(console, Table(result["cache_dir"], headers, rows, left=(0, 1)))
    lines = [f"In the cache: {_count_and_size(entries)}. Needed: {_count_and_size(needed)}."]
    lines += [f"{path} is not fully prepared, so it may need more." for path in result["unprepared"]]
    if result["prune"]:
        lines.append(f"{'Deleted' if result['deleted'] else '--yes would delete'} {_count_and_size(shown)}.")
    print_lines(console, lines)
