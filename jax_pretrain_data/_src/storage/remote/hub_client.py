"""Requests to the Hugging Face Hub, with the endpoint, token and proxies of its own client.

That client's errors quote signed addresses, so they never leave this module.
"""

import contextlib
import errno
import functools
import json
import re
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from jax_pretrain_data._src.storage.overlap import call_helpers
from jax_pretrain_data._src.storage.retry import retrying
from jax_pretrain_data._src.storage.settings import Storage

_LONGEST_WAIT = 310  # seconds. The Hub counts requests in windows of five minutes.
_LOG_IN = "set HF_TOKEN to a token that may read it, or run `hf auth login`"
_LASTING = {  # by the answer's X-Error-Code
    "GatedRepo": (errno.EACCES, f"It is gated: accept its terms on the Hub, then {_LOG_IN}"),
    "RevisionNotFound": (errno.ENOENT, "It has no such branch, tag or commit"),
}


class Answer(NamedTuple):
    body: bytes
    next_query: str | None  # for the next page of a list


def endpoint() -> str:
    from huggingface_hub import constants

    return constants.ENDPOINT


def pages(route: str, query: str, path: str, options: Storage) -> Iterator[Any]:
    """The JSON value of each page of the API's answer. Failures are `OSError`s that name `path`."""

    def page(query: str) -> tuple[Any, str | None]:
        answer = get(f"{endpoint()}/api/{route}?{query}", options)
        try:
            return json.loads(answer.body), answer.next_query
        except ValueError:
            raise OSError(errno.EPROTO, f"{endpoint()} does not answer in JSON. Check HF_ENDPOINT") from None

    following: str | None = query
    while following is not None:
        value, following = retrying(functools.partial(page, following), path, options)
        yield value


def resolve(url: str, options: Storage) -> str:
    """One attempt to learn where a file's bytes are: at a signed URL, or at one of the Hub's own.

    It names no range, since the Hub would sign the URL for that range alone.
    """
    from huggingface_hub import get_hf_file_metadata

    _begin_request()
    try:
        # Unless told what to accept, the client asks for a Xet description in place of the URL.
        return get_hf_file_metadata(url, timeout=options.timeout, headers={"Accept": "*/*"}).location
    except Exception as error:
        failure = _failure(error)
    raise failure


def get(url: str, options: Storage, part: range | None = None, size: int = 0) -> Answer:
    """One attempt. The number of its `OSError` says whether to try again.

    Args:
        part: The bytes to fetch, of a file that must have `size` in all.
    """
    from huggingface_hub import utils

    _begin_request()
    headers = utils.build_hf_headers() if url.startswith(endpoint() + "/") else {}
    expected = part and f"bytes {part[0]}-{part[-1]}/{size}"
    if part:
        headers |= {"Range": f"bytes={part[0]}-{part[-1]}", "Accept-Encoding": "identity"}
    try:
        with _response(url, headers, options.timeout) as (got, read_body):
            is_whole = got.status_code == 200 and (not part or len(part) == size)
            is_right = is_whole or (got.status_code == 206 and got.headers.get("Content-Range") == expected)
            body = read_body() if is_right else b""
    except Exception as error:
        failure = _failure(error)
    else:
        if is_right and (not part or len(body) == len(part)):
            # A mirror may link to the Hub itself, so only the link's query is used.
            link = got.links.get("next")
            return Answer(body, link["url"].partition("?")[2] if link else None)
        cut = OSError(errno.EIO, f"The Hub sent {len(body):,} bytes, which is not what was asked for")
        failure = cut if is_right else _refusal(got.status_code, got.headers)
    raise failure


def _begin_request() -> None:
    from huggingface_hub import constants

    if constants.HF_HUB_OFFLINE:
        raise OSError(errno.ENETDOWN, "It must be fetched from the Hub, but HF_HUB_OFFLINE is set")
    call_helpers()


@contextlib.contextmanager
def _response(url: str, headers: dict[str, str], timeout: float) -> Iterator[tuple[Any, Callable[[], bytes]]]:
    """The answer to a GET, and a function that fetches its body."""
    from huggingface_hub import get_session

    session: Any = get_session()
    if callable(session.stream):
        with session.stream("GET", url, headers=headers, timeout=timeout, follow_redirects=True) as got:
            yield got, got.read
    else:  # huggingface-hub 0.x, which transformers 4 requires, uses requests in place of httpx.
        with session.get(url, headers=headers, timeout=timeout, stream=True) as got:
            yield got, lambda: got.content


def _failure(error: Exception) -> OSError:
    """What an error of the client means. Their types depend on its version."""
    if (response := getattr(error, "response", None)) is not None:
        return _refusal(response.status_code, response.headers)
    return OSError(errno.EIO, f"The request to the Hub failed ({type(error).__name__})")


def _refusal(status: int, headers: Mapping[str, str]) -> OSError:
    """It first waits for as long as a rate limit asks."""
    answered = f"The Hub answered {status}"
    if lasting := _LASTING.get(headers.get("X-Error-Code", "")):
        return OSError(lasting[0], f"{answered}. {lasting[1]}")
    if status in (401, 403, 404):
        code = errno.ENOENT if status == 404 else errno.EACCES
        return OSError(code, f"{answered}. Check the name. If it is private or gated, {_LOG_IN}")
    if status in (200, 206):
        return OSError(
            errno.EPROTO, f"{answered}, but not with the bytes that were asked for. Check HF_ENDPOINT"
        )
    if status == 429:
        asked = re.search(r"\bt=(\d{1,9})", headers.get("RateLimit", ""))
        if asked := asked or re.fullmatch(r"(\d{1,9})", headers.get("Retry-After", "")):
            time.sleep(min(int(asked[1]), _LONGEST_WAIT))
    return OSError(errno.EIO if status >= 500 or status in (408, 429) else errno.EPROTO, answered)
