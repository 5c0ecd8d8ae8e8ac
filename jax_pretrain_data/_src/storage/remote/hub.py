"""Files of the Hugging Face Hub's repositories, at hf:// paths.

A revision's commit and that commit's lists of files are stored in the cache. So all hosts and all later
starts read the same files, and ask the Hub only for their bytes.

`huggingface_hub` gives the commit, a file's URL, the token and the HTTP session. Three of its calls do not
fit: `_list_tree`, `_redirect_target` and `_read_range` say why.
"""

import contextlib
import errno
import functools
import json
import posixpath
import re
import threading
import time
import urllib.parse
from collections.abc import Callable
from typing import Any, BinaryIO, TypeVar

from jax_pretrain_data._src.core.errors import ConfigError, logger, quoted
from jax_pretrain_data._src.storage.file import Children, File, Memo, Traffic, Volume
from jax_pretrain_data._src.storage.overlap import call_helpers
from jax_pretrain_data._src.storage.remote.network_file import Downloads, NetworkFile
from jax_pretrain_data._src.storage.retry import retrying
from jax_pretrain_data._src.storage.settings import Storage

_REPOSITORY = re.compile(
    r"hf://(?:(?P<kind>datasets|models)/)?(?!(?:datasets|models|spaces|buckets)/)(?P<name>\w[\w.-]*/\w[\w.-]*)"
    r"(?:@(?P<revision>refs/(?:convert|pr)/[\w.-]+|\w[\w.%+-]*))?(?=/|\Z)",
    re.ASCII,
)
_COMMIT = re.compile("[0-9a-f]{40}")
_LONGEST_WAIT_SECONDS = 310  # The Hub counts requests in windows of five minutes.
_MOST_REDIRECTS = 10
_LOG_IN = "set HF_TOKEN to a token that may read it, or run `hf auth login`"

_Item = tuple[int, str] | None  # a file's size and hash, or None for a folder
_Result = TypeVar("_Result")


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
    """One commit of one repository. A key is a path inside it, such as `data/a.txt`."""

    def __init__(
        self, url: str, options: Storage, traffic: Traffic, downloads: Downloads, memo: Memo
    ) -> None:
        found = _REPOSITORY.match(url)
        assert found
        self._url, self._name = url, found["name"]
        self._type = "dataset" if found["kind"] == "datasets" else "model"
        self._revision = urllib.parse.unquote(found["revision"] or "main")
        self._options, self._traffic, self._memo = options, traffic, memo
        self._downloads = downloads
        self._answers: dict[str | None, Any] = {}  # each top-level folder's tree, and under None the commit
        self._signed_urls: dict[str, str] = {}  # by key
        self._locks: dict[str | None, Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_locks": {}, "_signed_urls": {}}

    def file(self, path: str) -> File | None:
        folder, _, name = (key := self._key(path)).rpartition("/")
        item = None if path.endswith("/") else self._items(folder).get(name)
        return item and _HubFile(self, key, *item)

    def children(self, folder: str, wanted: Callable[[str], bool]) -> Children:
        listing, key = Children([], []), self._key(folder)
        for name, item in self._items(key).items():
            if wanted(name) and item:
                listing.files.append(_HubFile(self, posixpath.join(key, name), *item))
            elif wanted(name):
                listing.folders.append(posixpath.join(self._url, key, name))
        return listing

    def write(self, path: str, *, overwrite: bool) -> contextlib.AbstractContextManager[BinaryIO]:
        raise OSError(errno.EROFS, "The Hub is only read. Write to a disk or a bucket", path)

    def read(self, key: str, span: range, file_size: int) -> bytes:
        """The bytes of a file at `span`. A signed URL that has expired is renewed."""
        read_from = functools.partial(_read_range, span, file_size, self._options.timeout)

        def attempt() -> bytes:
            url = self._signed_url(key)
            try:
                return read_from(url)
            except OSError as error:
                if error.errno == errno.EIO:  # Any other refusal may mean that the URL has expired.
                    raise
            return read_from(self._signed_url(key, expired=url))

        return retrying(attempt, f"{self._url}/{key}", self._options)

    def _signed_url(self, key: str, *, expired: str | None = None) -> str:
        """Where a file's bytes are. Threads share one answer, since the Hub limits how often it is asked."""
        from huggingface_hub import hf_hub_url

        def request() -> str:
            url = hf_hub_url(self._name, key, repo_type=self._type, revision=self._commit())
            return _redirect_target(url, self._options.timeout)

        with self._locks.setdefault(key, threading.Lock()):
            if self._signed_urls.get(key) in (None, expired):
                self._signed_urls[key] = _send(request)
            return self._signed_urls[key]

    def _key(self, path: str) -> str:
        return posixpath.normpath("/" + path.removeprefix(self._url).lstrip("/"))[1:]

    def _commit(self) -> str:
        def request() -> str:
            from huggingface_hub import HfApi

            info = HfApi().repo_info(
                self._name,
                revision=self._revision,
                repo_type=self._type,
                expand=["sha"],  # type: ignore[arg-type]  # It does take a list.
                timeout=self._options.timeout,
            )
            return _COMMIT.findall(info.sha or "")[0]

        def resolve() -> str:
            ask = functools.partial(self._ask, request)
            # Hosts that each stored a branch in their own home would come to hold different commits of it.
            commit = ask() if self._memo.is_personal else self._stored("hub-commit", [self._revision], ask)
            logger.info("%s is read at commit %s.", self._url, commit)
            return commit

        return self._revision if _COMMIT.fullmatch(self._revision) else self._once(None, resolve)

    def _items(self, folder: str) -> dict[str, _Item]:
        """A folder's items by name. Each top-level folder is listed whole, at 1,000 files a request."""

        def tree() -> dict[str, dict[str, _Item]]:
            folders: dict[str, dict[str, _Item]] = {}
            for key, item in self._stored("hub-files", [self._commit(), top], lambda: self._list_tree(top)):
                parent, _, name = key.rpartition("/")
                folders.setdefault(parent, {})[name] = item and tuple(item)
            return folders

        top = folder.partition("/")[0]
        if top and self._items("").get(top, "absent") is not None:
            return {}
        return self._once(top, tree).get(folder, {})

    def _list_tree(self, top: str) -> list[tuple[str, _Item]]:
        """Every key below a top-level folder, or for "" those at the top level.

        `HfApi.list_repo_tree` takes no timeout, and follows a mirror's links to the Hub itself.
        """
        from huggingface_hub import constants, get_session, utils

        route = f"{self._type}s/{self._name}/tree/{self._commit()}/{urllib.parse.quote(top, safe='')}"
        url = f"{constants.ENDPOINT}/api/{route.removesuffix('/')}"

        def request() -> tuple[list[tuple[str, _Item]], str]:
            headers, timeout = utils.build_hf_headers(), self._options.timeout
            response = get_session().get(f"{url}?{query}", headers=headers, timeout=timeout)
            response.raise_for_status()
            page = [
                (item["path"], (int(item["size"]), item["oid"]) if item["type"] == "file" else None)
                for item in response.json()
            ]
            return page, response.links.get("next", {}).get("url", "").partition("?")[2]

        items, query = [], f"recursive={'true' if top else 'false'}"
        while query:
            page, query = self._ask(request)
            items += page
        return items

    def _ask(self, request: Callable[[], _Result]) -> _Result:
        """The answer to a request about the repository, with retries. A wrong path is a `ConfigError`."""
        try:
            return retrying(lambda: _send(request), self._url, self._options)
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.EACCES, errno.ENETDOWN, errno.EBADMSG):
                raise
            problem = str(error.strerror)
            if self._type == "model" and error.errno in (errno.ENOENT, errno.EACCES):
                problem += ". The path of a data set starts with hf://datasets/"
        raise ConfigError(f"path: {self._url}: {problem}.")

    def _once(self, question: str | None, find: Callable[[], Any]) -> Any:
        """`find()`, called once in this process however many threads ask."""
        with self._locks.setdefault(question, threading.Lock()):
            if question not in self._answers:
                self._answers[question] = find()
            return self._answers[question]

    def _stored(self, kind: str, question: list[str], ask: Callable[[], Any]) -> Any:
        """The answer that the cache holds, which is `ask()` the first time."""
        cache_key = [f"{self._type}s", self._name, *question]
        stored = self._memo.remember(kind, cache_key, lambda: json.dumps(ask()).encode(), of=self._url)
        return json.loads(stored or "")


class _HubFile(NetworkFile):
    """A file whose version is its content's hash, so what is derived from it serves other commits too."""

    def __init__(self, repository: Repository, key: str, size: int, version: str) -> None:
        path = f"{repository._url}/{key}"
        super().__init__(path, size, version, repository._traffic, repository._downloads)
        self._repository, self._key = repository, key

    def _get(self, offset: int, size: int) -> bytes:
        return self._repository.read(self._key, range(offset, offset + size), self.size)


def _redirect_target(url: str, timeout: float) -> str:
    """The URL outside the Hub that `url` leads to, or else the Hub's own last one.

    `get_hf_file_metadata` adds retries of its own in version 0.36, and in 1.33 takes the token along to
    another port of the same host.
    """
    from huggingface_hub import get_session, utils

    session: Any = get_session()
    options = {"follow_redirects" if _is_httpx(session) else "allow_redirects": False}
    for _ in range(_MOST_REDIRECTS):
        # No range is named, since the Hub would sign the URL for that range alone.
        response = session.head(url, headers=utils.build_hf_headers(), timeout=timeout, **options)
        if not response.is_redirect:
            response.raise_for_status()
            break
        url = urllib.parse.urljoin(url, location := response.headers["Location"])
        if any(urllib.parse.urlsplit(location)[:2]):  # A renamed repository's has no scheme or host.
            break
    return url


def _read_range(span: range, file_size: int, timeout: float, url: str) -> bytes:
    """One attempt to fetch exactly the bytes at `span`.

    `HfFileSystem` asks the Hub where the file is at every read, and does not check which bytes came.
    """
    from huggingface_hub import constants, get_session, utils

    headers = utils.build_hf_headers() if url.startswith(constants.ENDPOINT + "/") else {}
    headers |= {"Range": f"bytes={span[0]}-{span[-1]}", "Accept-Encoding": "identity"}

    def request() -> bytes | None:
        session: Any = get_session()
        is_httpx = _is_httpx(session)
        # The body is streamed, since a server that ignores the range sends the whole file.
        get = functools.partial(session.stream, "GET") if is_httpx else session.get
        options = {"follow_redirects": True} if is_httpx else {"stream": True}
        with get(url, headers=headers, timeout=timeout, **options) as response:
            response.raise_for_status()
            if response.status_code == 206:
                is_right = response.headers.get("Content-Range") == f"bytes {span[0]}-{span[-1]}/{file_size}"
            else:
                is_right = response.status_code == 200 and len(span) == file_size
            return (response.read() if is_httpx else response.content) if is_right else None

    if (body := _send(request)) is None:
        problem = "The Hub answered, but not with the bytes that were asked for. Check HF_ENDPOINT"
        raise OSError(errno.EPROTO, problem)
    if len(body) != len(span):
        raise OSError(errno.EIO, f"The Hub sent {len(body):,} bytes, which is not what was asked for")
    return body


def _is_httpx(session: Any) -> bool:
    """Whether the library's session is one of httpx. Version 0.x uses requests."""
    return callable(session.stream)


def _send(request: Callable[[], _Result]) -> _Result:
    """One attempt at `request()`. Any failure is an `OSError`, whose number says whether to try again."""
    from huggingface_hub import constants, errors

    if constants.HF_HUB_OFFLINE:
        raise OSError(errno.ENETDOWN, "It must be fetched from the Hub, but HF_HUB_OFFLINE is set")
    call_helpers()
    try:
        return request()
    except Exception as error:  # Its type depends on the library's version.
        response, name = getattr(error, "response", None), type(error).__name__
        if response is not None:
            failure = _refusal(response.status_code, response.headers)
        elif isinstance(error, errors.HFValidationError):
            failure = OSError(errno.ENOENT, "No repository can have that name. Check the name")
        elif isinstance(error, LookupError | TypeError | ValueError):
            problem = f"{constants.ENDPOINT} does not answer as the Hub does ({name}). Check HF_ENDPOINT"
            failure = OSError(errno.EBADMSG, problem)
        else:
            failure = OSError(errno.EIO, f"The request to the Hub failed ({name})")
    raise failure  # Raised here, it has no link to the library's error, which may quote a signed URL.


def _refusal(status: int, headers: Any) -> OSError:
    """The error for an HTTP status. After a rate limit, it first waits for as long as the Hub asks."""
    answered, code = f"The Hub answered {status}", headers.get("X-Error-Code")
    if code == "GatedRepo":
        return OSError(errno.EACCES, f"{answered}. It is gated: accept its terms on the Hub, then {_LOG_IN}")
    if code == "RevisionNotFound":
        return OSError(errno.ENOENT, f"{answered}. It has no such branch, tag or commit")
    if status in (401, 403, 404):
        number = errno.ENOENT if status == 404 else errno.EACCES
        return OSError(number, f"{answered}. Check the name. If it is private or gated, {_LOG_IN}")
    if status == 429:  # The library waits only in some of its calls, and never before version 1.2.
        asked = re.search(r"\bt=(\d{1,9})", headers.get("RateLimit", ""))
        if asked := asked or re.fullmatch(r"(\d{1,9})", headers.get("Retry-After", "")):
            time.sleep(min(int(asked[1]), _LONGEST_WAIT_SECONDS))
    return OSError(errno.EIO if status >= 500 or status in (408, 429) else errno.EPROTO, answered)
