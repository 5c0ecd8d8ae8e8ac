"""Finds the files in a folder, or those that match a glob, alike on a disk and in a bucket.

A `Snapshot` walks the folders level by level. In a bucket it answers from the listings that it has made, to
spare requests. A *deep* listing gives a thousand keys a request from any number of folders, but cannot leave
a folder out. So it is given up once it has run into too many keys that nobody asked for, and the folders are
listed one by one. A *marker* is an empty object that only stands for a folder.
"""

import collections
import dataclasses
import fnmatch
import functools
import os
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator, Sequence

from jax_pretrain_data._src.core import checks
from jax_pretrain_data._src.core.limits import LIMITS
from jax_pretrain_data._src.storage.file import Children, File, Volume
from jax_pretrain_data._src.storage.overlap import map_overlapping
from jax_pretrain_data._src.storage.remote.bucket import Bucket

_WILDCARD = re.compile(r"[*?\[]")
_WORTH_A_LISTING = 3  # requests that it may save
_MOST_SPARE_PAGES = 32  # Pages come one after another, while the listings of many folders overlap.
_SPARE_KEYS_IN_ITS_FOLDER, _SPARE_KEYS_ELSEWHERE = 50, 5  # for each path that is expected

_Step = tuple[str, tuple[str, ...]]  # a folder, and the parts of the pattern that are left


def has_wildcard(path: str) -> bool:
    return bool(_WILDCARD.search(path))


def split_pattern(pattern: str) -> tuple[str, list[str]]:
    """The folder before the first wildcard, and the parts of the path from there on.

    >>> split_pattern("s3://bucket/web/2024-*/*.bin")
    ('s3://bucket/web/', ['2024-*', '*.bin'])
    """
    wildcard = _WILDCARD.search(pattern)
    start = pattern.rfind("/", 0, wildcard.start() if wildcard else None) + 1
    return pattern[:start], [part for part in pattern[start:].split("/") if part]


def enters(parts: Sequence[str], names: Sequence[str]) -> bool:
    """Whether a walk for `parts` looks into the folder that `names` lead to.

    >>> enters(["2024-*", "*.bin"], ["2024-01"]), enters(["2024-*", "*.bin"], ["2024-01", "logs"])
    (True, False)
    >>> enters(["**", "*.bin"], ["a", "b"]), enters(["**", "*.bin"], ["a", ".git"])
    (True, False)
    """
    if not (parts and names):
        return bool(parts)
    is_match = _matcher(parts[0])(names[0])
    if parts[0] == "**":
        return (is_match and enters(parts, names[1:])) or enters(parts[1:], names)
    return is_match and enters(parts[1:], names[1:])


@functools.lru_cache(256)
def _matcher(part: str) -> Callable[[str], bool]:
    """Only a part that starts with a dot matches a hidden name."""
    match = re.compile(("" if part.startswith(".") else r"(?!\.)") + fnmatch.translate(part)).match
    return lambda name: match(name) is not None


@dataclasses.dataclass(slots=True)
class Folder:
    """All that lies directly in a folder of a bucket, by name."""

    files: dict[str, File] = dataclasses.field(default_factory=dict)
    folders: set[str] = dataclasses.field(default_factory=set)
    # obstore drops a key's last slash, so in a deep listing the marker of an empty folder looks like a file.
    may_hold_markers: bool = False


class Snapshot:
    """The folders of buckets as one search has listed them, each just once. A disk is asked each time.

    Args:
        latest: Receives each folder that is listed, by its URL, for later snapshots.
        known: The folders that need no listing.
    """

    def __init__(
        self,
        volume_of: Callable[[str], Volume],
        latest: dict[str, Folder],
        known: dict[str, Folder] | None = None,
    ) -> None:
        self._volume_of = volume_of
        self._latest = latest
        self._known = {} if known is None else known

    def file(self, path: str) -> File | None:
        if isinstance(volume := self._volume_of(path), Bucket) and not path.endswith("/"):
            parent, _, name = volume.url_of(path).rpartition("/")
            if (folder := self._folder(parent)) and not self.may_be_marker(file := folder.files.get(name)):
                return file
        return volume.file(path)

    def under(self, folder: str) -> list[File]:
        """As `FileSystem.under`, except that some of the files `may_be_marker`."""
        return self._walk(folder, ["**"])

    def glob(self, pattern: str) -> list[File]:
        """As `FileSystem.glob`, except that some of the files `may_be_marker`."""
        self._volume_of(pattern)  # refuses a wildcard in a bucket's name
        return [] if pattern.endswith("/") else self._walk(*split_pattern(pattern))

    def may_be_marker(self, file: File | None) -> bool:
        """Whether only a request can tell if `file` is an empty file or stands for an empty folder."""
        folder = file and not file.size and self._known.get(file.path.rpartition("/")[0])
        return bool(folder and folder.may_hold_markers)

    def children(self, folder: str, wanted: Callable[[str], bool]) -> Children:
        if not isinstance(volume := self._volume_of(folder), Bucket):
            return volume.children(folder, wanted)
        url = volume.url_of(folder)
        if not (found := self._folder(url)):
            files, inner = volume.children(folder, lambda name: True)
            found = Folder({file.name: file for file in files}, set(map(posixpath.basename, inner)))
            self._learn({url: found})
        if url == volume.url and volume.has_leading_slashes and wanted(""):
            checks.report(
                "unread_files",
                f"path: {url} has keys that start with a slash, which cannot be read. Rename them, or name "
                "the folders that hold the data.",
            )
        return Children(
            [file for name, file in found.files.items() if wanted(name)],
            [f"{url}/{name}" for name in sorted(found.folders) if wanted(name)],
        )

    def _walk(self, folder: str, parts: list[str]) -> list[File]:
        """The files below `folder` that match, each once. `**` stands for any number of folders."""
        found: dict[str, File] = {}
        steps = [(folder, tuple(parts))] if parts else []
        while steps:  # level by level, since folders can be nested deeper than Python's calls
            results = map_overlapping(lambda step: self._step(*step), steps)
            found |= {file.path: file for files, _ in results for file in files}
            steps = list(dict.fromkeys(step for _, further in results for step in further))
        return list(found.values())

    def _step(self, folder: str, parts: tuple[str, ...]) -> tuple[list[File], list[_Step]]:
        """The files that match directly in `folder`, and the steps that the first part leads to."""
        part, rest = parts[0], parts[1:]
        if not has_wildcard(part):
            path = os.path.join(folder, part)
            if rest:
                return [], [(path, rest)]
            return [file] if (file := self.file(path)) else [], []
        if (rest or part == "**") and isinstance(volume := self._volume_of(folder), Bucket):
            self._list_for_walk(volume, folder, parts)
        files, folders = self.children(folder, _matcher(part))
        if part == "**":
            steps = [(inner, parts) for inner in folders] + ([(folder, rest)] if rest else [])
        else:
            steps = [(inner, rest) for inner in folders if rest]
        # A broken link may stand for a folder that would have been searched.
        return [file for file in files if not rest or (file.is_broken_link and "." not in file.name)], steps

    def _list_for_walk(self, bucket: Bucket, folder: str, parts: Sequence[str]) -> None:
        """Makes a deep listing, if that pays, of a folder that is about to be searched for `parts`."""
        url = bucket.url_of(folder)

        def is_wanted(inner: str) -> bool:
            return enters(parts, inner.removeprefix(url).split("/")[1:])

        # Only a shallow listing of the root shows keys that start with a slash, which a deep one misnames.
        # It also explains doubled slashes.
        starts_deep = url != bucket.url and folder.count("//") == 1
        if self._folder(url) or (
            starts_deep and self._list_all(bucket, url, is_wanted, LIMITS.keys_per_page)
        ):
            return
        count = len(self.children(folder, lambda name: is_wanted(f"{url}/{name}")).folders)
        if count >= _WORTH_A_LISTING and not (url == bucket.url and bucket.has_leading_slashes):
            self._list_all(bucket, url, is_wanted, LIMITS.keys_per_page * min(count, _MOST_SPARE_PAGES))

    def expect(self, paths: Iterable[str]) -> None:
        """Lists the folders that many of these paths share, before the paths are asked for."""
        by_bucket = collections.defaultdict(list)
        for path in paths:
            volume = self._volume_of(path)
            if isinstance(volume, Bucket) and (url := volume.url_of(path)) != volume.url:
                by_bucket[volume].append(url)
        map_overlapping(lambda group: self._list_around(*group), by_bucket.items())

    def _list_around(self, bucket: Bucket, urls: list[str]) -> None:
        """Tries a deep listing of the folder that `urls` share, and else of each branch below it."""
        if len(urls) < _WORTH_A_LISTING:
            return
        top = posixpath.commonprefix([url.rpartition("/")[0] + "/" for url in urls]).rpartition("/")[0]
        named = set(urls)
        by_name = collections.defaultdict(list)
        for url in urls:
            by_name[url[len(top) + 1 :].partition("/")[0]].append(url)
        branches = [[url for url in same if url != f"{top}/{name}"] for name, same in by_name.items()]
        spare = len(urls) * (_SPARE_KEYS_ELSEWHERE if any(branches) else _SPARE_KEYS_IN_ITS_FOLDER)

        def is_wanted(folder: str) -> bool:
            return not named.isdisjoint(_lineage(folder))

        # Two branches are listed no faster together, and may have large neighbours.
        if len(by_name) >= _WORTH_A_LISTING and self._list_all(
            bucket, top, is_wanted, LIMITS.keys_per_page + spare
        ):
            return
        map_overlapping(lambda branch: self._list_around(bucket, branch), branches)

    def _list_all(self, bucket: Bucket, top: str, is_wanted: Callable[[str], bool], spare: int) -> bool:
        """Learns all the folders from `top` down, unless `Bucket.descendants` gives up."""
        if (files := bucket.descendants(top, is_wanted, spare)) is None:
            return False
        folders = {top: Folder(may_hold_markers=True)}

        def folder_at(url: str) -> Folder:
            if url not in folders:
                parent, _, name = url.rpartition("/")
                folder_at(parent).folders.add(name)
                folders[url] = Folder(may_hold_markers=True)
            return folders[url]

        for file in files:
            parent, _, name = file.path.rpartition("/")
            # A key comes twice if a folder's marker has the name of a file, which comes first.
            folder_at(parent).files.setdefault(name, file)
        for url, folder in folders.items():
            for name in folder.folders & folder.files.keys():
                if folder.files.pop(name).size and (namesake := bucket.file(f"{url}/{name}")):
                    folder.files[name] = namesake
        self._learn(folders)
        return True

    def _learn(self, folders: dict[str, Folder]) -> None:
        self._known.update(folders)
        self._latest.update(folders)

    def _folder(self, url: str) -> Folder | None:
        """What listings have shown of a folder, which is empty if they show that there is none."""
        inner = None
        for around in _lineage(url):
            if folder := self._known.get(around):
                if inner is None:
                    return folder
                return None if inner in folder.folders else Folder()
            inner = around.rpartition("/")[2]
        return None


def _lineage(url: str) -> Iterator[str]:
    """A folder, and those around it.

    >>> list(_lineage("s3://bucket/a/b"))
    ['s3://bucket/a/b', 's3://bucket/a', 's3://bucket']
    """
    while "://" in url:
        yield url
        url = url.rpartition("/")[0]
