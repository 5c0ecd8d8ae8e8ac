"""`FileSystem`: turns paths into files, by passing each path to its volume: the disk, a bucket or the Hub."""

import contextlib
import json
from collections.abc import Callable, Iterable, Sequence
from typing import Any, BinaryIO

from jax_pretrain_data._src.storage.file import File, Memo, Traffic, Volume
from jax_pretrain_data._src.storage.file_kinds import LEFTOVER
from jax_pretrain_data._src.storage.local import Disk
from jax_pretrain_data._src.storage.overlap import Item, Result, map_overlapping
from jax_pretrain_data._src.storage.remote.bucket import Bucket, bucket_of
from jax_pretrain_data._src.storage.remote.hub import Repository, repository_of
from jax_pretrain_data._src.storage.remote.network_file import Downloads
from jax_pretrain_data._src.storage.search import Folder, Snapshot
from jax_pretrain_data._src.storage.settings import Storage, check_endpoint, local_cache_dir

_JUDGED_AT_EACH_START = 2  # The cache would take as many requests.


class FileSystem:
    """Finds files on disks, in buckets and on the Hub, with the source's `storage` settings."""

    def __init__(
        self, options: Storage | None = None, cache_dir: str | None = None, traffic: Traffic | None = None
    ) -> None:
        self.options = options or Storage()
        self.traffic = traffic or Traffic()
        self.local_cache = local_cache_dir(cache_dir)
        self._disk = Disk(self.options, self.traffic)
        self._downloads = Downloads(f"{self.local_cache}/downloads", self.options.download_gigabytes)
        self._remote_volumes: dict[str, Volume] = {}
        self._listed: dict[str, Folder] = {}
        self.memo = Memo()

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_listed": {}}

    @property
    def _is_remote(self) -> bool:
        """Whether any path so far was in a bucket or on the Hub."""
        return bool(self._remote_volumes)

    def file(self, path: str) -> File | None:
        """The file at `path`, or None if there is none."""
        return self._volume(path).file(path)

    def _file_of_size(self, path: str, size: int) -> File | None:
        return self._volume(path).file_of_size(path, size)

    def under(self, folder: str) -> list[File]:
        """Every file in `folder` at any depth, hidden ones aside, in no particular order."""
        snapshot = self._snapshot()
        return self._without_markers(snapshot, snapshot.under(folder))

    def glob(self, pattern: str) -> list[File]:
        """The files that match, hidden ones aside, in no particular order."""
        snapshot = self._snapshot()
        return self._without_markers(snapshot, snapshot.glob(pattern))

    def names(self, folder: str) -> tuple[list[str], list[str]]:
        """The names of the files and of the folders directly in `folder`, which is quick for millions.

        They are in no particular order. Hidden ones, and the folders of other programs, are left out.
        """
        files, folders = self._volume(folder).names(folder)
        folders = [name for name in folders if name[0] != "." and not LEFTOVER.search(f"/{name}/")]
        return [name for name in files if name[0] != "."], folders

    def _snapshot(self) -> Snapshot:
        """A snapshot for a search in several steps, which starts from nothing."""
        return Snapshot(self._volume, self._listed)

    def as_listed(self) -> Snapshot:
        """A snapshot that answers from the latest listings, for what lies beside the files just found."""
        return Snapshot(self._volume, self._listed, self._listed)

    def _without_markers(self, snapshot: Snapshot, found: list[File]) -> list[File]:
        """The files that do not just stand for an empty folder."""
        doubtful = [file for file in found if snapshot.may_be_marker(file)]
        groups = [[file] for file in doubtful]
        is_real = self._verdicts("empty-files", groups, lambda group: bool(self.file(group[0].path)))
        markers = {file for file, real in zip(doubtful, is_real, strict=True) if not real}
        return [file for file in found if file not in markers]

    def _verdicts(
        self, kind: str, groups: Sequence[Sequence[File]], judge: Callable[[Sequence[File]], Result]
    ) -> list[Result]:
        """`judge` of each group of files, which must be a JSON value that depends on nothing else.

        Many are remembered in the cache, so that later starts read none of these files.
        """
        if len(groups) <= _JUDGED_AT_EACH_START:
            return self.map(judge, groups)
        key = [[(file.path, file.size, file.version) for file in group] for group in groups]
        stored = self.memo.remember(
            kind, key, lambda: json.dumps(self.map(judge, groups)).encode(), of=groups[0][0].path
        )
        return json.loads(stored or "")

    def _write(self, path: str, *, overwrite: bool = True) -> contextlib.AbstractContextManager[BinaryIO]:
        """A stream whose content appears at `path` whole when the block ends, or not at all.

        Args:
            overwrite: If false, and there is a file by then, that file stays.
        """
        return self._volume(path).write(path, overwrite=overwrite)

    def _delete(self, path: str) -> None:
        self._volume(path).delete(path)

    def map(self, function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        """`function` of each item: a plain loop on local files, and concurrent once it reads a bucket."""
        return map_overlapping(function, items)

    def _volume(self, path: str) -> Volume:
        if "://" not in path:
            return self._disk
        url = repository_of(path) or bucket_of(path)
        if url not in self._remote_volumes:
            check_endpoint(self.options, [url, *self._remote_volumes])  # A file may name another store.
            shared = url, self.options, self.traffic, self._downloads
            volume = (
                Repository(*shared, self.memo) if url.startswith("hf:") else Bucket(*shared, self.local_cache)
            )
            self._remote_volumes.setdefault(url, volume)
        return self._remote_volumes[url]
