"""A source's manifest: all that a start needs to know of its files, so that it lists them and opens none.

It is stored under the source's place and settings, and holds the listing that it was built from.
"""

import json
import os
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jax_pretrain_data._src.core.errors import logger
from jax_pretrain_data._src.corpus.context import Context
from jax_pretrain_data._src.corpus.file_hashes import hash_entry, hash_files
from jax_pretrain_data._src.derived import Build, EntryReader, EntryWriter
from jax_pretrain_data._src.storage.cache_errors import CacheError
from jax_pretrain_data._src.storage.contents.signatures import refuse_pointer
from jax_pretrain_data._src.storage.file import File, digest

_HASH = np.dtype("S32")
_NAMED = 3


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
    if context.renews_manifest or context.cache.mode == "rebuild":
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

    A file that was touched but kept its time, as a copy does, is sampled again if it is read in place. If it
    is read whole it must be hashed again, which a start under `cache: require` leaves to `prepare`.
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
        entry = hash_entry(file, context)  # `prepare` may have run on this host's own copy.
        return entry.find() and entry.notes["hash"] == contents[number]

    doubtful = np.flatnonzero(stored.array("touched") != touched).tolist()
    verdicts = context.files.map(is_unchanged, doubtful)
    if changed := [files[n].path for n, is_same in zip(doubtful, verdicts, strict=True) if not is_same]:
        return _named("Changed or copied", changed)
    for file, identity, content in zip(files, identities, contents, strict=True):
        file._identity, file._content_hash = identity, content or None
    return ""


def _changes(before: _Listed, now: _Listed) -> str:
    old, new = ({path: rest for path, *rest in zip(*one, strict=True)} for one in (before, now))
    sentences = (
        _named("Added", [path for path in new if path not in old]),
        _named("Removed", [path for path in old if path not in new]),
        _named("Changed", [path for path in new if path in old and old[path] != new[path]]),
    )
    return " ".join(filter(None, sentences)) or "They are listed in another order."


def _named(what: str, paths: list[str]) -> str:
    more = f" and {len(paths) - _NAMED:,} more" if len(paths) > _NAMED else ""
    return f"{what}: {', '.join(paths[:_NAMED])}{more}." if paths else ""
