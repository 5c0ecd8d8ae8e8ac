"""Lists, reads and writes objects in gs://, s3:// and az:// buckets.

A *key* is an object's path within its bucket. Each request is a function of an obstore store, which
the `Client` runs.
"""

import contextlib
import errno
import functools
import os
import posixpath
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping
from typing import Any, BinaryIO

from jax_pretrain_data._src.core.errors import ConfigError, quoted
from jax_pretrain_data._src.core.limits import LIMITS
from jax_pretrain_data._src.storage.file import Children, File, Traffic, Volume
from jax_pretrain_data._src.storage.remote.client import Client
from jax_pretrain_data._src.storage.remote.network_file import Downloads, NetworkFile
from jax_pretrain_data._src.storage.settings import Storage

_MAX_PARTS = 9000
_SLOW_UPLOAD = 5e6  # bytes a second


def bucket_of(url: str, key: str = "path") -> str:
    """The part of a URL that names its bucket.

    >>> bucket_of("gs://corpora/web/0.bin")
    'gs://corpora'
    """
    if re.search(r"(?i)\?.*(sig|signature|token)=|://[^/]*:[^/]*@", url):
        raise ConfigError(
            f"{key}: a URL holds credentials. Name the object alone, and put them in `storage`."
        )
    if not (found := re.match(r"(gs|s3|az)://[A-Za-z0-9$][\w.-]*(?=/|\Z)", url, re.ASCII)):
        raise ConfigError(
            f"{key}: {quoted(url)} is not of the form gs://bucket/key, s3://bucket/key or az://container/key."
        )
    return found[0]


class Bucket(Volume):
    def __init__(
        self, url: str, options: Storage, traffic: Traffic, downloads: Downloads, local_cache: str
    ) -> None:
        self.url, self._traffic, self._local_cache = url, traffic, local_cache
        scheme, _, name = url.partition("://")
        self.has_leading_slashes = False  # as far as listings have shown
        self._client = Client(scheme, name, options, traffic)
        self._downloads = downloads

    def file(self, path: str) -> File | None:
        if not (key := self._key(path)) or path.endswith("/"):
            return None

        async def head(store: Any) -> Any:
            return await store.head_async(key)

        try:
            file = _BucketFile(self, self._client.read(head, path))
        except FileNotFoundError:
            return None
        except PermissionError as refusal:
            if "answered 403" not in str(refusal.strerror):  # There may have been no credentials to send.
                raise
            if self._is_known_absent(key, path):
                return None
            hint = "A missing object is refused too, unless they may list its folder"
            raise PermissionError(refusal.errno, f"{refusal.strerror}. {hint}", path) from None
        with contextlib.suppress(PermissionError):
            # Some stores and tools stand for a folder with an empty object.
            if not file.size and any(self.children(path, bool)):
                return None
        return file

    def file_of_size(self, path: str, size: int) -> File:
        file = _BucketFile(self, {"path": self._key(path), "size": size, "e_tag": "any"})
        file.version = ""  # Any version will do.
        return file

    def _is_known_absent(self, key: str, path: str) -> bool:
        """Whether listings show that there is no such object, which a grant on a prefix may refuse to say."""
        folder = posixpath.dirname(key)
        with contextlib.suppress(OSError):
            # Keys come in order, so the first that is not before this one settles it.
            return self._first_key(folder, path, not_before=key) != key
        # A grant on `data/*` covers neither `data` nor `data.idx`, which are tried before the folder.
        for granted in dict.fromkeys([key, posixpath.splitext(key)[0]]):
            with contextlib.suppress(OSError):
                if self._first_key(granted, path):
                    return True
        return False

    def _first_key(self, folder: str, path: str, not_before: str = "") -> str | None:
        def request(store: Any) -> str | None:
            chunks = store.list(folder, offset=not_before[:-1].rstrip("./") or None, chunk_size=1)
            # An empty object may only stand for a folder.
            keys = (meta["path"] for chunk in chunks for meta in chunk if meta["size"])
            return next((key for key in keys if key >= not_before), None)

        return self._client.send(request, path)

    def children(self, folder: str, wanted: Callable[[str], bool]) -> Children:
        key = self._key(folder)
        try:
            found = self._client.send(lambda store: store.list_with_delimiter(key), folder, in_parts=True)
        except FileNotFoundError:
            return Children([], [])
        folders = set(found["common_prefixes"])
        self.has_leading_slashes |= key in folders
        if not folders and not found["objects"] and "//" in (spelt := folder.removeprefix(self.url)):
            # Doubled slashes are taken for a slip. If the keys do have them, this listing says so.
            with contextlib.suppress(PermissionError):
                self.children(self.url + spelt.partition("//")[0], lambda name: not name)
        objects = [meta for meta in found["objects"] if meta["size"] or meta["path"] not in folders]
        return Children(
            [
                _BucketFile(self, meta)
                for meta in objects
                if meta["path"] != key and wanted(posixpath.basename(meta["path"]))
            ],
            [f"{self.url}/{inner}" for inner in sorted(folders - {key}) if wanted(posixpath.basename(inner))],
        )

    def descendants(self, folder: str, is_wanted: Callable[[str], bool], spare: int) -> list[File] | None:
        """The objects at any depth, markers of folders among them, from one listing.

        None if unwanted folders hold `spare` keys more than the others, or may be what keeps it from listing.
        """
        key, wanted = self._key(folder), functools.cache(is_wanted)

        def request(store: Any) -> list[File] | None:
            files: list[File] = []
            excess = 0
            for page in store.list(key, chunk_size=LIMITS.keys_per_page):
                listed = [_BucketFile(self, meta) for meta in page if meta["path"] != key]
                excess += sum(-1 if wanted(file.path.rpartition("/")[0]) else 1 for file in listed)
                if excess > spare:
                    return None
                files += listed
            return files

        try:
            return self._client.send(request, folder, in_parts=True)
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.EACCES, errno.EPROTO):
                raise
            return [] if error.errno == errno.ENOENT else None

    def url_of(self, path: str) -> str:
        """The one spelling of a path that its file has."""
        return f"{self.url}/{self._key(path)}".removesuffix("/")

    @contextlib.contextmanager
    def write(self, path: str, *, overwrite: bool) -> Iterator[BinaryIO]:
        """The content waits on disk, so that a failed upload can start again."""
        key = self._key(path)
        os.makedirs(self._local_cache, exist_ok=True)
        with tempfile.TemporaryFile(dir=self._local_cache) as spool:
            yield spool
            size = spool.seek(0, os.SEEK_END)
            part, was_tried = max(LIMITS.upload_part_bytes, size // _MAX_PARTS), False

            def upload(store: Any) -> None:
                nonlocal was_tried
                # An attempt may have lost to another host's: Google allows a name one write a second.
                if was_tried and not overwrite and _exists(store, key):
                    return
                was_tried = True
                spool.seek(0)
                store.put(key, spool, chunk_size=part, max_concurrency=4)

            if overwrite or not self.file(path):
                self._client.send(
                    upload, path, in_parts=True, body=min(size, part), grace=size / _SLOW_UPLOAD
                )

    def delete(self, path: str) -> None:
        key = self._key(path)
        with contextlib.suppress(FileNotFoundError):
            self._client.send(lambda store: store.delete(key), path)

    def _key(self, path: str) -> str:
        if re.search(r"[\x00-\x1f\x7f\ud800-\udfff]", path):
            raise ConfigError(f"path: {quoted(path)} has a character that an object's name cannot hold.")
        return posixpath.normpath("/" + path.removeprefix(self.url).lstrip("/"))[1:]


def _exists(store: Any, key: str) -> bool:
    from obstore.exceptions import PermissionDeniedError

    with contextlib.suppress(FileNotFoundError, PermissionDeniedError):
        return bool(store.head(key))
    return False


def _version(meta: Mapping[str, Any]) -> str:
    # Azure quotes an ETag in a header, but not in a listing.
    return (meta["e_tag"] or "").removeprefix("W/").strip('"') or str(int(meta["last_modified"].timestamp()))


class _BucketFile(NetworkFile):
    def __init__(self, bucket: Bucket, meta: Mapping[str, Any]) -> None:
        self._key, self._client = meta["path"], bucket._client
        path = f"{bucket.url}/{self._key}"
        super().__init__(path, meta["size"], _version(meta), bucket._traffic, bucket._downloads)
        self.written = meta["last_modified"].timestamp() if "last_modified" in meta else 0.0

    def _matches(self, meta: Mapping[str, Any]) -> bool:
        if not self.version:  # This file is from `file_of_size`.
            return meta["size"] >= self.size
        return (meta["size"], _version(meta)) == (self.size, self.version)

    def _get(self, offset: int, size: int) -> memoryview:
        async def request(store: Any) -> memoryview:
            answer = await store.get_async(self._key, options={"range": (offset, offset + size)})
            # Each answer is checked here, since not every store honours If-Match.
            if not self._matches(answer.meta):
                raise self._changed()
            if len(body := memoryview(await answer.bytes_async()).cast("B")) != size:
                raise OSError(errno.EIO, f"The store sent {len(body):,} of {size:,} bytes")
            return body

        try:
            return self._client.read(request, self.path, size)
        except OSError as error:
            raise (self._changed() if error.errno == errno.ERANGE else error) from None
