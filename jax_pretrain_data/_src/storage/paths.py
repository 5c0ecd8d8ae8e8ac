"""From the `path` key to files. An item of it is a file, a folder, a glob or a `.list` file of those.

A file that is named is always read. Of the files in a folder, or those that a glob matches, each one that may
be data is read or else reported as `unread_files`. `file_kinds.py` knows the names that are not data.
"""

import collections
import contextlib
import dataclasses
import functools
import os
import re
from collections.abc import Callable, Sequence

from jax_pretrain_data._src.core import checks
from jax_pretrain_data._src.core.errors import ConfigError, logger, quoted
from jax_pretrain_data._src.core.options import Paths
from jax_pretrain_data._src.storage import file_kinds, splits
from jax_pretrain_data._src.storage.decoding import CODEC_SUFFIXES, open_text
from jax_pretrain_data._src.storage.file import File
from jax_pretrain_data._src.storage.file_kinds import format_by_name, main_format, may_be_data
from jax_pretrain_data._src.storage.filesystem import FileSystem
from jax_pretrain_data._src.storage.local import BrokenLink
from jax_pretrain_data._src.storage.search import Snapshot, has_wildcard, split_pattern

_NUMBER = re.compile("0*([0-9]+)")
_NAMES_IN_A_MESSAGE = 3
_NAMES_THAT_TELL_THE_FORMAT = 32


@dataclasses.dataclass(frozen=True)
class PathItem:
    """A folder or glob in `path`."""

    text: str
    root: str  # the folder, or the one before the glob's first wildcard
    pattern: str = ""  # the rest of a glob

    def below(self, file: File) -> str:
        """The part of the file's path that the user did not choose, with a slash in front."""
        return "/" + os.path.normpath(file.path).split("/", self._depth)[-1]

    @functools.cached_property
    def _depth(self) -> int:
        return os.path.normpath(os.path.join(self.root, "name")).count("/")

    def mark(self, file: File, marks: re.Pattern[str]) -> re.Match[str] | None:
        """The first of the `marks` in the file's path. A glob that spells a mark out asks for such files."""
        if not marks.search(path := self.below(file)):
            return None
        return next((mark for mark in marks.finditer(path) if mark[0].strip("/") not in self.pattern), None)

    def report_unread(self, files: Sequence[File], why: str) -> None:
        """`why` ends the sentence, and then gives the fix."""
        if files:
            names = ", ".join(repr(self.below(file)[1:]) for file in files[:_NAMES_IN_A_MESSAGE])
            more = f" and {count:,} more" if (count := len(files) - _NAMES_IN_A_MESSAGE) > 0 else ""
            checks.report("unread_files", f"path: in {self.text}, {names}{more} would be left out, {why}")


def find_files(
    files: FileSystem,
    paths: Paths,
    is_data: Callable[[File], bool],
    *,
    implied_suffixes: Sequence[str] = (),
    sift: Callable[[PathItem, list[File]], list[File]] | None = None,
) -> list[File]:
    """The files that `paths` stand for: items in the order written, each one's files in natural order.

    Args:
        is_data: Picks the format's files out of a folder. A file that is named or globbed need not pass it.
        implied_suffixes: For formats named by a prefix, what to try adding to an item.
        sift: The format's own say in which of the files of a folder or glob are read.
    """
    written = [os.path.expanduser(path) for path in (paths if isinstance(paths, tuple) else [paths])]
    lines = [(text, line) for text in written for line in expand_list(files, text)]
    if not lines:
        raise ConfigError("path: the list is empty. Name at least one file.")
    snapshot = files._snapshot()
    snapshot.expect(line for _, line in lines if "://" in line and not has_wildcard(line))

    def match(text: str) -> list[File]:
        if named := _named_file(snapshot, text, implied_suffixes):
            return [named]
        item, listed = _list(snapshot, text, implied_suffixes)
        found = files._without_markers(snapshot, _data_among(snapshot, item, listed, is_data))
        if not (found := sift(item, found) if sift else found):
            raise _no_data(snapshot, item, listed)
        _refuse_hub_revisions(item, found)
        found = _without_compressed_twins(item, found)
        if len(found) < len(listed):
            logger.info("%s: reading %d of its %d files.", text, len(found), len(listed))
        return found

    matches = files.map(match, [line for _, line in lines])
    found = [file for some in matches for file in some]
    path, count = collections.Counter(os.path.normpath(file.path) for file in found).most_common(1)[0]
    if count > 1:
        raise ConfigError(
            f"path: {path} is named {count} times, so an epoch would repeat it. "
            "Name it once; to see it more often, make it a source with a weight of its own."
        )
    paths_by_item: dict[str, list[str]] = collections.defaultdict(list)
    for (text, _), some in zip(lines, matches, strict=True):
        paths_by_item[text] += [file.path for file in some]
    splits.check_items(paths_by_item)
    return found


def has_suffix(*suffixes: str) -> Callable[[File], bool]:
    return lambda file: file.name.lower().endswith(suffixes)


def has_text_suffix(*suffixes: str) -> Callable[[File], bool]:
    """As `has_suffix`, but a codec's suffix may follow."""
    return has_suffix(*(suffix + codec for suffix in suffixes for codec in ("", *CODEC_SUFFIXES)))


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


def expand_list(files: FileSystem, path: str) -> list[str]:
    """A `.list` file's lines, which are relative to its own folder. Any other path stands for itself."""
    if not path.lower().endswith(".list") or not (file := files.file(path)):
        return [path]
    with open_text(file) as text:
        lines = [line for raw in text.stream if (line := raw.strip()) and not line.startswith("#")]
    return [line if "://" in line else os.path.join(os.path.dirname(path), line) for line in lines]


def _named_file(snapshot: Snapshot, text: str, suffixes: Sequence[str]) -> File | None:
    if not text or "\0" in text:
        raise ConfigError(f"path: {quoted(text)} is not a path.")
    if "://" in text and re.search(r"[*?]", text):
        # A name may hold these too. The glob's listing settles that, which spares a request for each guess.
        with contextlib.suppress(PermissionError):
            snapshot.glob(text)
    file = next(filter(None, (snapshot.file(text + suffix) for suffix in (*suffixes, ""))), None)
    if isinstance(file, BrokenLink):
        raise ConfigError(f"path: {file.problem}")
    return file


def _list(snapshot: Snapshot, text: str, suffixes: Sequence[str]) -> tuple[PathItem, list[File]]:
    """The files in the folder `text`, or else those that it matches as a glob, in natural order."""
    item, listed = PathItem(text, root=text), snapshot.under(text)
    if not listed:
        root, parts = split_pattern(text)
        item = PathItem(text, root, pattern="/".join(parts))
        listed = [file for suffix in suffixes for file in snapshot.glob(text + suffix)] or snapshot.glob(text)
        if "://" not in text and "**" not in parts:  # That would walk the whole tree again.
            ends = [""] if listed else [*suffixes, ""]
            pointers = [file for end in ends for file in snapshot.glob(f"{text.rstrip('/')}{end}.dvc")]
            listed += _unfetched(snapshot, pointers)
    return item, sorted(listed, key=lambda file: natural_order(file.path))


def _data_among(
    snapshot: Snapshot, item: PathItem, listed: Sequence[File], is_data: Callable[[File], bool]
) -> list[File]:
    """The files of a folder that pass `is_data`, or the matches of a glob, but for leftovers."""
    taken: list[File] = []
    others: list[File] = []
    unfinished: list[File] = []
    for file in listed:
        if item.mark(file, file_kinds.LEFTOVER):
            continue
        if not (mark := item.mark(file, file_kinds.UNFINISHED)):
            (taken if not file.is_broken_link and (item.pattern or is_data(file)) else others).append(file)
        elif not _was_finished_later(snapshot, file, mark):
            unfinished.append(file)
    names = [file.name for file in taken[:_NAMES_THAT_TELL_THE_FORMAT]]
    format = main_format(list(map(format_by_name, names)))
    if format == "json" and any(".jsonl" in name for name in names):  # Then `stats.json` is not a shard.
        taken = [file for file in taken if not file_kinds.DESCRIPTION.search(file.name)]
    for link in others:
        if isinstance(link, BrokenLink) and (item.pattern or may_be_data(link.name, format) or is_data(link)):
            checks.report("unread_files", f"path: {link.problem}")
    if not taken:  # An error follows.
        return []
    unread = [file for file in others if file.size and may_be_data(file.name, format)]
    if unread and format not in file_kinds.TEXT_FORMATS:
        # A binary shard's companions, such as img2dataset's tables, have its name.
        stems = {os.path.splitext(_unpacked(file.path))[0] for file in taken}
        unread = [file for file in unread if os.path.splitext(file.path)[0] not in stems]
    item.report_unread(
        unread,
        "as not of this format by name, but may be data. Rename or move such files, or select those to read "
        "with a glob, which takes any extension.",
    )
    item.report_unread(
        [
            file
            for file in unfinished
            if format_by_name(file.name) == format or may_be_data(file.name, format)
        ],
        "as unfinished by name. Let the download or the job finish, or remove what it has left.",
    )
    item.report_unread(_unfetched(snapshot, listed), "since DVC has yet to fetch the data. Run `dvc pull`.")
    return taken


def _was_finished_later(snapshot: Snapshot, file: File, mark: re.Match[str]) -> bool:
    before, after = file.path[: mark.start() - len(mark.string)], mark.string[mark.end() :]
    if mark[0].startswith("/"):  # Spark's failed attempts stay beside a job that has succeeded.
        return bool(snapshot.file(os.path.join(before, "_SUCCESS")))
    # aria2 writes under the final name.
    return mark[0] != ".aria2" and bool((finished := snapshot.file(before + after)) and finished.size)


def _unfetched(snapshot: Snapshot, listed: Sequence[File]) -> list[File]:
    """The `.dvc` files without the file or folder that they are named after."""
    pointers = {file.path.removesuffix(".dvc"): file for file in listed if file.path.endswith(".dvc")}
    return [
        file
        for path, file in pointers.items()
        if not (snapshot.file(path) or any(snapshot.children(path, bool)))
    ]


def _refuse_hub_revisions(item: PathItem, files: Sequence[File]) -> None:
    first_seen: dict[str, str] = {}
    for file in files:
        found = "/snapshots/" in file.path and re.match(r"(.*)/snapshots/[0-9a-f]{40}(?=/)", file.path)
        if found and (first := first_seen.setdefault(found[1], found[0])) != found[0]:
            raise ConfigError(
                f"path: {item.text} holds several revisions of one repository, so records would repeat. "
                f"Name one, such as {first} or {found[0]}."
            )


def _without_compressed_twins(item: PathItem, files: Sequence[File]) -> list[File]:
    """Of `a.jsonl` and `a.jsonl.gz`, either may be cut off or out of date, so the user has to choose."""
    ranks = {suffix: rank for rank, suffix in enumerate((*CODEC_SUFFIXES, ".tgz"), 1)}
    quickest: dict[str, File] = {}
    for file in sorted(files, key=lambda file: ranks.get(file.path[file.path.rfind(".") :].lower(), 0)):
        quickest.setdefault(_unpacked(file.path), file)
    chosen = set(quickest.values())
    # Mosaic unpacks its shards in place, and its index says how large they must be.
    if twins := [file for file in files if file not in chosen and format_by_name(file.name) != "mds"]:
        item.report_unread(
            twins,
            f"as a compressed copy, but {quoted(quickest[_unpacked(twins[0].path)].name)} may be cut off or "
            "out of date. Keep one file of each pair, or select one kind with a glob.",
        )
    return [file for file in files if file in chosen]


def _unpacked(path: str) -> str:
    stem, suffix = os.path.splitext(path)
    return stem if suffix.lower() in CODEC_SUFFIXES else f"{stem}.tar" if suffix == ".tgz" else path


def _no_data(snapshot: Snapshot, item: PathItem, listed: list[File]) -> ConfigError:
    if not listed:
        is_absolute = os.path.isabs(item.text) or "://" in item.text
        where = "" if is_absolute else f" in the working directory, {os.getcwd()}"
        return ConfigError(f"path: {item.text!r} matches no file{where}. Check the spelling.")
    others = [file for file in listed if not file_kinds.LEFTOVER.search(item.below(file))]
    example, fix = (others or listed)[0], "Check `format`, or name the files with a glob."
    by_format = {format_by_name(file.name): file for file in reversed(others)}
    if unfetched := _unfetched(snapshot, listed):
        example, fix = unfetched[0], "DVC has yet to fetch the data. Run `dvc pull`."
    elif other := main_format(by_format):
        example, fix = by_format[other], f"{fix} By its name, that file is for `format: {other}`."
    problem = f"{item.text} matches" if item.pattern else f"the folder {item.text} holds"
    return ConfigError(
        f"path: {problem} no file of this format (it has {quoted(item.below(example)[1:])}). {fix}"
    )
