"""A source's manifest: all that a start needs to know of its files, so that it lists them and opens none.

It is stored under the source's place and settings, and holds the listing that it was built from.
"""

import json
import os
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jax_pretrain_data._src.data.context import Context
from jax_pretrain_data._src.errors import logger, run_error
from jax_pretrain_data._src.storage.cache import Build, EntryReader, EntryWriter
from jax_pretrain_data._src.storage.contents.signatures import refuse_pointer
from jax_pretrain_data._src.storage.file import File, digest

_IDENTITY = np.dtype("S32")
_NAMED = 3


class _Listed(NamedTuple):
    paths: list[str]
    sizes: list[int]
    versions: list[str]


def open_manifest(
    kind: str, settings: Any, files: Sequence[File], build: Build, context: Context
) -> EntryReader:
    """What `build` wrote for exactly these files, each of which then knows its identity without a read.

    Args:
        kind: What `build` describes. Change it when its output changes.
        settings: JSON values for all else that it depends on.
    """
    here = os.getcwd()
    paths = [file.path if "://" in file.path else os.path.join(here, file.path) for file in files]
    listed = _Listed(paths, [file.size for file in files], [file.version for file in files])
    listing = json.dumps(listed).encode()
    touched = np.array([file.touched for file in files], np.int64)

    def build_with_listing(writer: EntryWriter) -> dict[str, Any]:
        context.files.map(refuse_pointer, files)
        identities = context.files.map(lambda file: file.identity, files)
        writer.add("listing", np.frombuffer(zlib.compress(listing, 1), np.uint8))
        writer.add("identities", np.array(identities, _IDENTITY))
        writer.add("touched", touched)
        return (build(writer) or {}) | {"listing": digest(listing.decode())}

    subject = f"source {context.name!r}"
    entry = context.cache.entry("manifest", [kind, context.place, settings], build_with_listing, of=subject)
    if context.is_preparing or context.cache.mode == "rebuild":
        return entry.replace()
    if stored := entry.load():
        if stored.notes["listing"] == digest(listing.decode()):
            changes = _take_identities(stored, files, touched, context)
        else:
            changes = _changes(_Listed(*json.loads(zlib.decompress(stored.array("listing").data))), listed)
        if not changes:
            return stored
        if context.cache.mode == "require":
            raise run_error(
                f"cache: it is 'require', but the files of {subject} are not those that were prepared. "
                f"{changes} Restore them, or run `jax-pretrain-data prepare` again."
            )
        logger.warning("The files of %s are not those that it last had. %s", subject, changes)
    built = entry.replace()
    if context.cache.mode == "require":
        logger.warning(
            "%s has no manifest for %s at this path, so this start opened all its files. "
            "Run `jax-pretrain-data prepare` for a quick one.",
            context.cache.folder,
            subject,
        )
    return built


def _take_identities(
    stored: EntryReader, files: Sequence[File], touched: np.ndarray, context: Context
) -> str:
    """A touched file, such as a copy that kept its time, is sampled again. Says which then differ."""
    identities = stored.array("identities").astype(str).tolist()
    is_untouched = stored.array("touched") == touched
    doubtful = np.flatnonzero(~is_untouched).tolist()
    sampled = context.files.map(lambda number: files[number].identity, doubtful)
    for number in np.flatnonzero(is_untouched).tolist():
        files[number]._identity = identities[number]
    changed = [files[n].path for n, now in zip(doubtful, sampled, strict=True) if now != identities[n]]
    return _named("Changed", changed)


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
