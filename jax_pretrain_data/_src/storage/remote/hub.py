"""Files of the Hugging Face Hub's repositories, at hf:// paths.

A revision's commit and that commit's lists of files are kept in the cache. So all hosts and all later
starts read the same files, and ask the Hub only for their bytes.
"""

import contextlib
import errno
import json
import os
import posixpath
import re
import threading
import urllib.parse
from collections.abc import Callable
from typing import Any, BinaryIO

from jax_pretrain_data._src.errors import ConfigError, logger, quoted
from jax_pretrain_data._src.storage.file import File, Listing, Traffic, Volume
from jax_pretrain_data._src.storage.keeper import Keeper
from jax_pretrain_data._src.storage.remote import hub_client
from jax_pretrain_data._src.storage.remote.downloads import Downloads
from jax_pretrain_data._src.storage.remote.network_file import NetworkFile
from jax_pretrain_data._src.storage.retry import retrying
from jax_pretrain_data._src.storage.settings import Storage

_REPOSITORY = re.compile(
    r"hf://(?:(?P<kind>datasets|models)/)?(?!(?:datasets|models|spaces|buckets)/)(?P<name>\w[\w.-]*/\w[\w.-]*)"
    r"(?:@(?P<revision>refs/(?:convert|pr)/[\w.-]+|\w[\w.%+-]*))?(?=/|\Z)",
    re.ASCII,
)
_COMMIT = re.compile("[0-9a-f]{40}")

_Folder = dict[str, tuple[int, str] | None]  # by name, a file's size and hash, or None for a folder


def repository_of(path: str) -> str | None:
    """The part of a path that names a repository and its revision. None if it is not on the Hub.

    >>> repository_of("hf://datasets/lab/web@refs/convert/parquet/default/*.parquet")
    'hf://datasets/lab/web@refs/convert/parquet'
    """
    if not path.startswith(("hf://", "https://huggingface.co/")):
        return None
    if not (found := _REPOSITORY.match(path)):
        shown = quoted(re.sub(r"//[^/]*@|\?.*", "...", path))  # They may hold a token.
        raise ConfigError(f"path: {shown} is not of the form hf://datasets/owner/name[@revision]/pattern.")
    return found[0]


class Repository(Volume):
    """One commit of one repository."""

    def __init__(
        self, url: str, options: Storage, traffic: Traffic, local_cache: str, keeper: Keeper
    ) -> None:
        found = _REPOSITORY.match(url)
        assert found
        self._url = url
        self._name = found["name"]
        self._kind = found["kind"] or "models"
        self._revision = urllib.parse.unquote(found["revision"] or "main")
        self.options, self._traffic, self._keeper = options, traffic, keeper
        self.downloads = Downloads(os.path.join(local_cache, "downloads"), options.download_gigabytes)
        self._known: dict[str | None, Any] = {}  # the commit, and the folders below each outermost one
        self._signed_urls: dict[str, str] = {}  # by the file's URL on the Hub
        self._locks: dict[str | None, Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_locks": {}, "_signed_urls": {}}

    def file(self, path: str) -> File | None:
        folder, _, name = (key := self._key(path)).rpartition("/")
        found = None if path.endswith("/") else self._folder(folder).get(name)
        return found and self._file(key, *found)

    def children(self, folder: str, wanted: Callable[[str], bool]) -> Listing:
        listing, key = Listing([], []), self._key(folder)
        for name, found in self._folder(key).items():
            if wanted(name) and found:
                listing.files.append(self._file(posixpath.join(key, name), *found))
            elif wanted(name):
                listing.folders.append(posixpath.join(self._url, key, name))
        return listing

    def write(self, path: str, *, overwrite: bool) -> contextlib.AbstractContextManager[BinaryIO]:
        raise OSError(errno.EROFS, "The Hub is only read. Write to a disk or a bucket", path)

    def signed_url(self, url: str, *, expired: str | None = None) -> str:
        """Where a file's bytes are. Threads share one answer, since the Hub limits how often it is asked."""
        with self._locks.setdefault(url, threading.Lock()):
            if self._signed_urls.get(url) in (None, expired):
                self._signed_urls[url] = hub_client.resolve(url, self.options)
            return self._signed_urls[url]

    def _key(self, path: str) -> str:
        return posixpath.normpath("/" + path.removeprefix(self._url).lstrip("/"))[1:]

    def _file(self, key: str, size: int, content_hash: str) -> File:
        prefix = "datasets/" if self._kind == "datasets" else ""
        route = f"{prefix}{self._name}/resolve/{self._commit()}/{urllib.parse.quote(key)}"
        return _HubFile(f"{self._url}/{key}", size, content_hash, self._traffic, self, route)

    def _once(self, key: str | None, find: Callable[[], Any]) -> Any:
        with self._locks.setdefault(key, threading.Lock()):
            if key not in self._known:
                self._known[key] = find()
            return self._known[key]

    def _kept(self, kind: str, key: list[str], ask: Callable[[], Any]) -> Any:
        key = [self._kind, self._name, *key]
        kept = self._keeper.keep(kind, key, lambda: json.dumps(ask()).encode(), of=self._url)
        return json.loads(kept or "")

    def _commit(self) -> str:
        def ask() -> str:
            route = f"revision/{urllib.parse.quote(self._revision, safe='')}"
            (commit,) = self._ask(route, "expand=sha", lambda page: [_COMMIT.findall(page["sha"])[0]])
            return commit

        def resolve() -> str:
            # Hosts that each kept a branch in their own home would come to hold different commits of it.
            commit = ask() if self._keeper.is_personal else self._kept("hub-commit", [self._revision], ask)
            logger.info("%s is read at commit %s.", self._url, commit)
            return commit

        return self._revision if _COMMIT.fullmatch(self._revision) else self._once(None, resolve)

    def _folder(self, key: str) -> _Folder:
        """Each outermost folder is listed whole, which takes a request for every thousand files in it."""
        outermost = key.partition("/")[0]
        if outermost and self._folder("").get(outermost, "absent") is not None:
            return {}
        return self._once(outermost, lambda: self._list(outermost)).get(key, {})

    def _list(self, outermost: str) -> dict[str, _Folder]:
        def entries(page: Any) -> list[Any]:
            return [
                [one["path"], [int(one["size"]), one["oid"]] if one["type"] == "file" else None]
                for one in page
            ]

        def ask() -> list[Any]:
            route = f"tree/{commit}/{urllib.parse.quote(outermost, safe='')}".removesuffix("/")
            return self._ask(route, f"recursive={'true' if outermost else 'false'}", entries)

        commit = self._commit()
        folders: dict[str, _Folder] = {}
        for key, found in self._kept("hub-files", [commit, outermost], ask):
            folder, _, name = key.rpartition("/")
            folders.setdefault(folder, {})[name] = found and tuple(found)
        return folders

    def _ask(self, route: str, query: str, items: Callable[[Any], list[Any]]) -> list[Any]:
        pages = hub_client.pages(f"{self._kind}/{self._name}/{route}", query, self._url, self.options)
        try:
            return [item for page in pages for item in items(page)]
        except (LookupError, TypeError, ValueError):
            problem = f"{hub_client.endpoint()} does not answer as the Hub does. Check HF_ENDPOINT"
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.EACCES, errno.ENETDOWN):
                raise
            problem = str(error.strerror)
            if self._kind == "models" and error.errno != errno.ENETDOWN:
                problem += ". The path of a data set starts with hf://datasets/"
        raise ConfigError(f"path: {self._url}: {problem}.")


class _HubFile(NetworkFile):
    """Its version is the hash of its content, so what is derived from it serves other commits too."""

    def __init__(
        self, path: str, size: int, version: str, traffic: Traffic, repository: Repository, route: str
    ) -> None:
        super().__init__(path, size, version, traffic, repository.downloads)
        self._repository, self._route = repository, route

    def _get(self, offset: int, out: memoryview) -> None:
        repository, part = self._repository, range(offset, offset + len(out))
        url = f"{hub_client.endpoint()}/{self._route}"

        def attempt() -> bytes:
            signed = repository.signed_url(url)
            try:
                return hub_client.get(signed, repository.options, part, self.size).body
            except OSError as error:
                if error.errno == errno.EIO:  # Any other refusal may mean that the URL has expired.
                    raise
            renewed = repository.signed_url(url, expired=signed)
            return hub_client.get(renewed, repository.options, part, self.size).body

        try:
            out[:] = retrying(attempt, self.path, repository.options)
        except FileNotFoundError:
            raise self._gone() from None
        self.traffic.add(len(out))
