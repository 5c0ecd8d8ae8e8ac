"""Finds files with few requests, by answering from the listings of a bucket that it has made.

One listing gives a thousand keys, from any number of folders. But it cannot leave a folder out, so it is
given up once it has run into too many keys that nobody asked for, and the folders are taken one by one.
"""

import collections
import dataclasses
import posixpath
from collections.abc import Callable, Iterable, Iterator, Sequence

from jax_pretrain_data._src.core import checks
from jax_pretrain_data._src.storage import globs
from jax_pretrain_data._src.storage.file import File, Listing, Volume
from jax_pretrain_data._src.storage.overlap import map_overlapping
from jax_pretrain_data._src.storage.remote.bucket import KEYS_IN_A_PAGE, Bucket

_WORTH_A_LISTING = 3  # requests that it may save
_MOST_SPARE_PAGES = 32  # They come one after another, while the listings of many folders overlap.
_SPARE_KEYS_IN_ITS_FOLDER, _SPARE_KEYS_ELSEWHERE = 50, 5  # for each path that is expected


@dataclasses.dataclass(slots=True)
class Folder:
    """All that lies directly in one, by name."""

    files: dict[str, File] = dataclasses.field(default_factory=dict)
    folders: set[str] = dataclasses.field(default_factory=set)
    # obstore drops a key's last slash, so in a deep listing the marker of an empty folder looks like a file.
    may_hold_markers: bool = False


class Snapshot:
    """The folders of buckets as one search has listed them, each just once. A disk is asked each time.

    Args:
        latest: Is told each folder that is listed, by its URL.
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
        return globs.walk(self, folder, ["**"])

    def glob(self, pattern: str) -> list[File]:
        """As `FileSystem.glob`, except that some of the files `may_be_marker`."""
        self._volume_of(pattern)  # refuses a wildcard in a bucket's name
        return [] if pattern.endswith("/") else globs.walk(self, *globs.split_pattern(pattern))

    def may_be_marker(self, file: File | None) -> bool:
        """Whether only a request can tell if `file` is an empty file or stands for an empty folder."""
        folder = file and not file.size and self._known.get(file.path.rpartition("/")[0])
        return bool(folder and folder.may_hold_markers)

    def children(self, folder: str, wanted: Callable[[str], bool]) -> Listing:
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
        return Listing(
            [file for name, file in found.files.items() if wanted(name)],
            [f"{url}/{name}" for name in sorted(found.folders) if wanted(name)],
        )

    def expect_walk(self, folder: str, parts: Sequence[str]) -> None:
        if not isinstance(bucket := self._volume_of(folder), Bucket):
            return
        url = bucket.url_of(folder)

        def is_wanted(inner: str) -> bool:
            return globs.enters(parts, inner.removeprefix(url).split("/")[1:])

        # Only a shallow listing of the root shows keys that start with a slash, which a deep one misnames.
        # It also explains doubled slashes.
        starts_deep = url != bucket.url and folder.count("//") == 1
        if self._folder(url) or (starts_deep and self._list_all(bucket, url, is_wanted, KEYS_IN_A_PAGE)):
            return
        count = len(self.children(folder, lambda name: is_wanted(f"{url}/{name}")).folders)
        if count >= _WORTH_A_LISTING and not (url == bucket.url and bucket.has_leading_slashes):
            self._list_all(bucket, url, is_wanted, KEYS_IN_A_PAGE * min(count, _MOST_SPARE_PAGES))

    def expect(self, paths: Iterable[str]) -> None:
        """Lists the folders that many of these files and folders share."""
        by_bucket = collections.defaultdict(list)
        for path in paths:
            volume = self._volume_of(path)
            if isinstance(volume, Bucket) and (url := volume.url_of(path)) != volume.url:
                by_bucket[volume].append(url)
        map_overlapping(lambda group: self._list_around(*group), by_bucket.items())

    def _list_around(self, bucket: Bucket, urls: list[str]) -> None:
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
            bucket, top, is_wanted, KEYS_IN_A_PAGE + spare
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
