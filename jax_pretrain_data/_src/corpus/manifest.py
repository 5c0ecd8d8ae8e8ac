"""A source's manifest: all that a start needs to know of its files, so that it lists them and opens none.

It is stored under the source's paths and settings, and holds the listing that it was built from, with the
files' hashes. A file's sampled `identity`, size and time miss an edit that keeps all three, so a file that is
read whole also gets a SHA-256, which its derived data is stored under. That hash is cached under the file's
status, so a file that was only touched or copied is hashed again, but not tokenised again.
"""

import functools
import hashlib
import json
import os
import zlib
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jax_pretrain_data._src.core import checks
from jax_pretrain_data._src.core.errors import logger
from jax_pretrain_data._src.corpus.context import Context
from jax_pretrain_data._src.corpus.shards import Shard
from jax_pretrain_data._src.derived import Build, Entry, EntryReader, EntryWriter
from jax_pretrain_data._src.storage.file import File, MemoryFile, digest
from jax_pretrain_data._src.storage.file_kinds import refuse_pointer
from jax_pretrain_data._src.storage.locations import absolute
from jax_pretrain_data._src.storage.overlap import one_ahead
from jax_pretrain_data._src.storage.writing import CacheError

_HASH = np.dtype("S32")
_HASHED_AT_ONCE = 2 << 20  # bytes
_NAMED = 3  # paths in a message


class _Listed(NamedTuple):
    paths: list[str]
    sizes: list[int]
    versions: list[str]


def open_manifest(
    kind: str,
    settings: Any,
    files: Sequence[File],
    build: Build,
    context: Context,
    whole: Sequence[File] = (),
) -> EntryReader:
    """What `build` wrote for exactly these files, each of which then knows its hashes without a read.

    Args:
        kind: What `build` describes. Change it when its output changes.
        settings: JSON values for all else that it depends on.
        whole: Those of the files that are read whole, and so get a content hash.
    """
    here = os.getcwd()
    paths = [file.path if "://" in file.path else os.path.join(here, file.path) for file in files]
    listed = _Listed(paths, [file.size for file in files], [file.version for file in files])
    listing = json.dumps(listed).encode()
    touched = np.array([file.touched for file in files], np.int64)

    def build_with_listing(writer: EntryWriter) -> dict[str, Any]:
        context.files.map(refuse_pointer, files)
        identities = context.files.map(lambda file: file.identity, files)
        hash_files(whole, context)
        notes = build(writer) or {}
        contents = [file._content_hash or "" for file in files]
        writer.add("listing", np.frombuffer(zlib.compress(listing, 1), np.uint8))
        writer.add("identities", np.array(identities, _HASH))
        writer.add("contents", np.array(contents if any(contents) else [], _HASH))
        writer.add("touched", touched)
        return notes | {
            "listing": digest(listing.decode()),
            "content": digest(contents) if any(contents) else None,
        }

    subject = f"source {context.name!r}"
    key = [kind, context.place, settings, bool(whole)]
    entry = context.cache.entry("manifest", key, build_with_listing, of=subject)
    if context.cache.rebuilds("manifest"):
        return entry.replace()
    if stored := entry.load():
        if stored.notes["listing"] == digest(listing.decode()):
            changes = _take_hashes(stored, files, touched, context)
        else:
            changes = _changes(_Listed(*json.loads(zlib.decompress(stored.array("listing").data))), listed)
        if not changes:
            context.checks.report_each(stored.findings)
            return stored
        if context.cache.mode == "require":
            raise CacheError(
                f"cache: it is 'require', but the files of {subject} are not those that were prepared. "
                f"{changes} Restore them, or run `jax-pretrain-data prepare` again."
            )
        logger.info("The files of %s are not those that it last had. %s", subject, changes)
    built = entry.replace()
    if context.cache.mode == "require" and files:
        logger.warning(
            "%s has no manifest for %s at this path, so this start opened all its files. "
            "Run `jax-pretrain-data prepare` for a quick one.",
            context.cache.folder,
            subject,
        )
    return built


def _take_hashes(stored: EntryReader, files: Sequence[File], touched: np.ndarray, context: Context) -> str:
    """Gives the files their stored hashes, or else says which have changed.

    A file whose ctime has changed but not its mtime, as after `cp -p`, is sampled again if it is read in
    place. If it is read whole it must be hashed again, which `cache: require` leaves to `prepare`.
    """
    identities = stored.array("identities").astype(str).tolist()
    contents = stored.array("contents").astype(str).tolist() or [""] * len(files)

    def is_unchanged(number: int) -> bool:
        file = files[number]
        if contents[number] in ("", identities[number]):
            return file.identity == identities[number]
        if context.cache.mode != "require":
            return False  # A new manifest spares the next start this.
        file._identity = identities[number]
        entry = _hash_entry(file, context)  # `prepare` may have run on this host's own copy.
        return entry.find() and entry.notes["hash"] == contents[number]

    doubtful = np.flatnonzero(stored.array("touched") != touched).tolist()
    verdicts = context.files.map(is_unchanged, doubtful)
    if changed := [files[n].path for n, is_same in zip(doubtful, verdicts, strict=True) if not is_same]:
        return _named("Changed or copied", changed)
    for file, identity, content in zip(files, identities, contents, strict=True):
        file._identity, file._content_hash = identity, content or None
    return ""


def _changes(before: _Listed, now: _Listed) -> str:
    old, new = ({path: rest for path, *rest in zip(*side, strict=True)} for side in (before, now))
    sentences = (
        _named("Added", [path for path in new if path not in old]),
        _named("Removed", [path for path in old if path not in new]),
        _named("Changed", [path for path in new if path in old and old[path] != new[path]]),
    )
    return " ".join(filter(None, sentences)) or "They are listed in another order."


def _named(what: str, paths: list[str]) -> str:
    more = f" and {len(paths) - _NAMED:,} more" if len(paths) > _NAMED else ""
    return f"{what}: {', '.join(paths[:_NAMED])}{more}." if paths else ""


def hash_files(files: Sequence[File], context: Context) -> None:
    """Gives each file its content hash, and so its final `cache_key`."""

    def hash_file(file: File) -> None:
        file._content_hash = _hash_entry(file, context).notes["hash"] if needs_pass(file) else file.identity

    context.files.map(
        hash_file, [file for file in files if file._content_hash is None and not isinstance(file, MemoryFile)]
    )


def read_whole(shards: Sequence[Shard], context: Context) -> list[File]:
    """The files to hash. `holdout` and `where` also read those whole that are otherwise read in place."""
    scanned = (
        shard for shard in shards if (shard.is_read_whole or context.scans_records) and not shard.is_partial
    )
    return [file for shard in scanned if not shard.has_a_file_a_record for file in shard.files]


def needs_pass(file: File) -> bool:
    """Whether its hash takes a pass over it. A small file's sample is all of it."""
    return len(file._sampled_ranges()) > 1


def _hash_entry(file: File, context: Context) -> Entry:
    def build(writer: object) -> dict[str, str]:
        hashed = hashlib.sha256()
        with file.open() as stream:
            for block in one_ahead(iter(functools.partial(stream.read, _HASHED_AT_ONCE), b"")):
                hashed.update(block)
        return {"hash": hashed.hexdigest()[:32]}

    key = [file.identity, file.name, file.version, file.touched, file.inode]
    return context.cache.entry("file-hash", key, build, of=file.path)


def distinct_settings(shards: Sequence[Shard]) -> list[str]:
    """A hash of each of the shards' `settings`, of which even 10^5 shards share a few."""
    by_object = {id(shard.settings): shard.settings for shard in shards}
    return sorted({digest(settings) for settings in by_object.values()})


def refuse_copies(contents: Iterable[tuple[str, Any]]) -> None:
    """The check `duplicate_files`.

    Args:
        contents: Each shard's path, with JSON values for its content, or None if that does not count.
    """
    first_paths: dict[str, str] = {}
    for path, content in contents:
        first = path if content is None else first_paths.setdefault(digest(content), path)
        if first != path and absolute(first) != absolute(path):  # A blend may name one corpus twice.
            checks.report(
                "duplicate_files",
                f"{first} and {path} hold the same data, so an epoch would repeat it. Remove one of them, "
                "or leave it out of `path`.",
            )
            return
