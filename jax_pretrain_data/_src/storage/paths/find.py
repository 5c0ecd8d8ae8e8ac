"""What a `path` key means: a file, a folder, a glob, a `.list` file, or a list of these."""

import collections
import contextlib
import functools
import os
import re
from collections.abc import Callable, Sequence

from jax_pretrain_data._src.core.errors import ConfigError, logger, quoted
from jax_pretrain_data._src.core.options import Paths
from jax_pretrain_data._src.storage import leftovers
from jax_pretrain_data._src.storage.contents import compression
from jax_pretrain_data._src.storage.contents.decoding import open_text
from jax_pretrain_data._src.storage.contents.signatures import format_by_name, main_format
from jax_pretrain_data._src.storage.disk.files import BrokenLink
from jax_pretrain_data._src.storage.file import File
from jax_pretrain_data._src.storage.filesystem import FileSystem
from jax_pretrain_data._src.storage.globs import has_wildcard, split_pattern
from jax_pretrain_data._src.storage.paths import data_files, splits
from jax_pretrain_data._src.storage.paths.data_files import PathItem
from jax_pretrain_data._src.storage.remote.snapshot import Snapshot

# A format's own say in which of the files of a folder or glob are read.
Sift = Callable[[PathItem, list[File]], list[File]]

_NUMBER = re.compile("0*([0-9]+)")


def natural_order(path: str) -> tuple[str, str]:
    """A sort key that compares runs of digits as numbers.

    >>> sorted(["10.h5", "a.h5", "2.h5", "-1.h5", "02.h5"], key=natural_order)
    ['02.h5', '2.h5', '10.h5', '-1.h5', 'a.h5']
    """
    folder, slash, name = path.rpartition("/")
    return _comparable_folder(folder) + slash + _comparable(name), path


def _comparable(text: str) -> str:
    """A number comes before any character, and a short one before a long one."""
    return _NUMBER.sub(lambda number: f"\0{chr(len(number[1]))}{number[1]}", text)


_comparable_folder = functools.lru_cache(256)(_comparable)


def has_suffix(*suffixes: str) -> Callable[[File], bool]:
    return lambda file: file.name.lower().endswith(suffixes)


def has_text_suffix(*suffixes: str) -> Callable[[File], bool]:
    """As `has_suffix`, but that of a codec may follow."""
    return has_suffix(*(suffix + codec for suffix in suffixes for codec in ("", *compression.SUFFIXES)))


def find_files(
    files: FileSystem,
    paths: Paths,
    is_data: Callable[[File], bool],
    *,
    implied_suffixes: Sequence[str] = (),
    sift: Sift | None = None,
) -> list[File]:
    """The files that `paths` stand for: entries in the order written, each one's files in natural order.

    Args:
        is_data: Picks the format's files out of a folder. A file that is named or globbed need not pass it.
        implied_suffixes: For formats named by a prefix, what to try adding to an entry.
    """
    written = [os.path.expanduser(path) for path in (paths if isinstance(paths, tuple) else [paths])]
    entries = [(entry, line) for entry in written for line in expand_list(files, entry)]
    if not entries:
        raise ConfigError("path: the list is empty. Name at least one file.")
    snapshot = files._snapshot()
    snapshot.expect(line for _, line in entries if "://" in line and not has_wildcard(line))
    matches = files.map(
        lambda entry: _match(files, snapshot, entry[1], is_data, implied_suffixes, sift), entries
    )
    found = [file for match in matches for file in match]
    path, count = collections.Counter(os.path.normpath(file.path) for file in found).most_common(1)[0]
    if count > 1:
        raise ConfigError(
            f"path: {path} is named {count} times, so an epoch would repeat it. "
            "Name it once; to see it more often, make it a source with a weight of its own."
        )
    paths_by_entry: dict[str, list[str]] = collections.defaultdict(list)
    for (entry, _), match in zip(entries, matches, strict=True):
        paths_by_entry[entry] += [file.path for file in match]
    splits.check_entries(paths_by_entry)
    return found


def expand_list(files: FileSystem, entry: str) -> list[str]:
    """A `.list` file's lines, which are relative to its own folder."""
    if not entry.lower().endswith(".list") or not (listing := files.file(entry)):
        return [entry]
    with open_text(listing) as text:
        lines = [line for raw in text.stream if (line := raw.strip()) and not line.startswith("#")]
    return [line if "://" in line else os.path.join(os.path.dirname(entry), line) for line in lines]


def _match(
    files: FileSystem,
    snapshot: Snapshot,
    text: str,
    is_data: Callable[[File], bool],
    suffixes: Sequence[str],
    sift: Sift | None,
) -> list[File]:
    if not text or "\0" in text:
        raise ConfigError(f"path: {quoted(text)} is not a path.")
    if "://" in text and re.search(r"[*?]", text):
        # A name may hold these too. The glob's listing settles that, which spares a request for each guess.
        with contextlib.suppress(PermissionError):
            snapshot.glob(text)
    for suffix in (*suffixes, ""):
        if file := snapshot.file(text + suffix):
            if isinstance(file, BrokenLink):
                raise ConfigError(f"path: {file.problem}")
            return [file]
    if listed := _in_order(snapshot.under(text)):
        item = PathItem(text, root=text)
    else:
        root, parts = split_pattern(text)
        item = PathItem(text, root, pattern="/".join(parts))
        with_suffix = [file for suffix in suffixes for file in snapshot.glob(text + suffix)]
        listed = _in_order(with_suffix or snapshot.glob(text))
        if listed and "://" not in text and "**" not in parts:  # That would walk the whole tree again.
            listed += [one for one in snapshot.glob(f"{text}.dvc") if not os.path.exists(one.path[:-4])]
    found = files._without_markers(snapshot, data_files.data_among(item, listed, is_data, snapshot.file))
    if sift:
        found = sift(item, found)
    if not found:
        raise _no_data(item, listed) if listed else _no_match(text, suffixes)
    data_files.refuse_hub_revisions(item, found)
    found = data_files.without_compressed_twins(item, found)
    if len(found) < len(listed):
        logger.info("%s: reading %d of its %d files.", text, len(found), len(listed))
    return found


def _in_order(files: list[File]) -> list[File]:
    return sorted(files, key=lambda file: natural_order(file.path))


def _no_data(item: PathItem, listed: list[File]) -> ConfigError:
    problem = f"{item.text} matches" if item.pattern else f"the folder {item.text} holds"
    others = [file for file in listed if not leftovers.is_never_data(item.below(file))]
    example, fix = (others or listed)[0], "Check `format`, or name the files with a glob."
    by_format = {format_by_name(file.name): file for file in reversed(others)}
    if other := main_format(by_format):
        example, fix = by_format[other], f"{fix} By its name, that file is for `format: {other}`."
    if unfetched := data_files.unfetched_by_dvc(listed):
        example, fix = unfetched[0], "Run `dvc pull`."
    return ConfigError(
        f"path: {problem} no file of this format (it has {quoted(item.below(example)[1:])}). {fix}"
    )


def _no_match(text: str, suffixes: Sequence[str]) -> ConfigError:
    where = "" if os.path.isabs(text) or "://" in text else f" in the working directory, {os.getcwd()}"
    fix = "Check the spelling."
    if any(os.path.isfile(f"{text.rstrip('/')}{suffix}.dvc") for suffix in (*suffixes, "")):
        fix = "DVC has yet to fetch it. Run `dvc pull`."
    return ConfigError(f"path: {text!r} matches no file{where}. {fix}")
