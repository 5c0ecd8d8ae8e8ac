"""An S3 server for a folder, on 127.0.0.1, that delays every answer and counts what it is asked.

moto spends milliseconds of CPU on a request, so a benchmark against it would measure moto.
"""

import asyncio
import bisect
import contextlib
import ctypes
import html
import itertools
import multiprocessing
import os
import re
import shutil
import socket
import stat
import tempfile
import urllib.parse
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from xml.sax.saxutils import escape

PAGE = 1000  # keys in one answer to a listing

_MODIFIED = "Last-Modified: Thu, 01 Jan 2026 00:00:00 GMT\r\n"
_RANGE = re.compile(r"\r\nrange: bytes=([0-9]*)-([0-9]*)", re.IGNORECASE)
_LENGTH = re.compile(rb"\r\ncontent-length: ([0-9]+)", re.IGNORECASE)
_LAST_CHARACTER = "\U0010ffff"

Delay = float | Callable[[int], float]  # seconds, or a function that gives them for the n-th request


class Counts(ctypes.Structure):
    """What the server has answered so far. `token_bytes` are those of `bytes` that came from .bin files."""

    _fields_ = [(name, ctypes.c_int64) for name in ("listings", "others", "bytes", "token_bytes")]

    @property
    def requests(self) -> int:
        return self.listings + self.others


class Store(NamedTuple):
    storage: dict[str, Any]  # the config's key
    counts: Counts


@contextlib.contextmanager
def slow_store(folder: Path, delay: Delay) -> Iterator[Store]:
    """Each folder in `folder` is a bucket. Once one has been listed, change it only through the server."""
    context = multiprocessing.get_context("spawn")
    counts = context.RawValue(Counts)
    with tempfile.TemporaryDirectory(dir=folder, prefix=".uploads") as uploads:
        with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
            buckets = _Buckets(str(folder), uploads, counts)
            process = context.Process(target=_serve, args=(listener, buckets, delay), daemon=True)
            process.start()
            endpoint = f"http://127.0.0.1:{listener.getsockname()[1]}"
        try:
            yield Store({"endpoint": endpoint, "access_key_id": "any", "secret_access_key": "any"}, counts)
        finally:
            process.kill()
            process.join()


def _serve(listener: socket.socket, buckets: "_Buckets", delay: Delay) -> None:
    class Connection(asyncio.Protocol):
        def connection_made(self, transport: Any) -> None:
            self._transport, self._received = transport, bytearray()
            transport.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

        def data_received(self, data: bytes) -> None:
            self._received += data
            if (end := self._received.find(b"\r\n\r\n")) < 0:
                return
            length = _LENGTH.search(self._received, 0, end)
            if len(self._received) >= end + 4 + int(length[1] if length else 0):
                arrived, request, self._received = loop.time(), self._received, bytearray()
                answer = buckets.answer(request[:end].decode(), request[end + 4 :])
                seconds = delay(next(numbers)) if callable(delay) else delay
                loop.call_at(arrived + seconds, self._transport.write, answer)

    loop, numbers = asyncio.new_event_loop(), itertools.count(1)
    loop.run_until_complete(loop.create_server(Connection, sock=listener, backlog=1024))
    loop.run_forever()


class _Buckets:
    def __init__(self, folder: str, uploads: str, counts: Counts) -> None:
        self._folder, self._uploads, self._counts = folder, uploads, counts
        self._contents: dict[str, tuple[list[str], list[str]]] = {}  # each bucket's keys, and their XML

    def answer(self, head: str, body: bytes) -> bytes:
        method, target, _ = head.split(" ", 2)
        name, _, query = target.partition("?")
        name = urllib.parse.unquote(name)
        arguments = dict(urllib.parse.parse_qsl(query, keep_blank_values=True)) if query else {}
        if "list-type" in arguments:
            self._counts.listings += 1
            return self._list(name.strip("/"), arguments)
        self._counts.others += 1
        if method in ("GET", "HEAD"):
            return self._read(self._folder + name, head)
        self._contents.pop(name.split("/")[1], None)
        if "delete" in arguments:
            return _delete(Path(self._folder + name), re.findall("<Key>(.*?)</Key>", body.decode()))
        return self._write(Path(self._folder + name), method, arguments, body)

    def _read(self, path: str, head: str) -> bytes:
        try:
            status = os.stat(path)
        except (FileNotFoundError, NotADirectoryError):
            status = None
        if not status or not stat.S_ISREG(status.st_mode):
            return _response("404 Not Found")
        size, about = status.st_size, f"ETag: {_tag(status)}\r\n{_MODIFIED}"
        if head.startswith("HEAD"):
            return f"HTTP/1.1 200 OK\r\n{about}Content-Length: {size}\r\n\r\n".encode()
        start, stop = 0, size
        if wanted := _RANGE.search(head):
            first, last = wanted.groups()
            start = int(first) if first else max(0, size - int(last))
            stop = min(size, int(last) + 1) if first and last else size
            if start >= size:
                return _response("416 Range Not Satisfiable")
            about += f"Content-Range: bytes {start}-{stop - 1}/{size}\r\n"
        descriptor = os.open(path, os.O_RDONLY)
        body = os.pread(descriptor, stop - start, start)
        os.close(descriptor)
        self._counts.bytes += len(body)
        self._counts.token_bytes += len(body) * path.endswith(".bin")
        return _response("206 Partial Content" if wanted else "200 OK", body, about)

    def _write(self, path: Path, method: str, arguments: dict[str, str], body: bytes) -> bytes:
        """A plain PUT, or a step of a multipart upload."""
        parts = Path(self._uploads, arguments.get("uploadId") or uuid.uuid4().hex)
        parts.mkdir(exist_ok=True)
        if "uploads" in arguments:
            return _xml("InitiateMultipartUploadResult", f"<UploadId>{parts.name}</UploadId>")
        if method == "PUT":
            (parts / arguments.get("partNumber", "1").zfill(5)).write_bytes(body)
            if "partNumber" in arguments:
                return _response("200 OK", headers='ETag: "part"\r\n')
        if method == "DELETE":
            shutil.rmtree(parts)
            return _response("204 No Content")
        whole, *rest = sorted(parts.iterdir())
        with whole.open("ab") as out:
            out.writelines(part.read_bytes() for part in rest)
        path.parent.mkdir(parents=True, exist_ok=True)
        tag = _tag(whole.replace(path).stat())
        shutil.rmtree(parts)
        if method == "PUT":
            return _response("200 OK", headers=f"ETag: {tag}\r\n")
        return _xml("CompleteMultipartUploadResult", f"<ETag>{tag}</ETag>")

    def _list(self, bucket: str, arguments: dict[str, str]) -> bytes:
        """One page of ListObjectsV2. Its continuation token is the number of the next key."""
        if bucket not in self._contents:
            self._contents[bucket] = _scan(os.path.join(self._folder, bucket))
        keys, objects = self._contents[bucket]
        prefix, delimiter = arguments.get("prefix", ""), arguments.get("delimiter")
        at = max(
            bisect.bisect_left(keys, prefix),
            bisect.bisect_right(keys, arguments.get("start-after", "")),
            int(arguments.get("continuation-token", 0)),
        )
        stop, page, folders = bisect.bisect_left(keys, prefix + _LAST_CHARACTER), [], []
        while at < stop and len(page) + len(folders) < PAGE:
            if delimiter and (end := keys[at].find(delimiter, len(prefix))) >= 0:
                folder = keys[at][: end + len(delimiter)]
                folders.append(f"<CommonPrefixes><Prefix>{escape(folder)}</Prefix></CommonPrefixes>")
                at = bisect.bisect_left(keys, folder + _LAST_CHARACTER)
            else:
                page.append(objects[at])
                at += 1
        more = f"<IsTruncated>true</IsTruncated><NextContinuationToken>{at}</NextContinuationToken>" * (
            at < stop
        )
        return _xml("ListBucketResult", "".join([more, *page, *folders]))


def _delete(bucket: Path, escaped_keys: list[str]) -> bytes:
    for key in escaped_keys:
        (bucket / html.unescape(key)).unlink(missing_ok=True)
    return _xml("DeleteResult", "".join(f"<Deleted><Key>{key}</Key></Deleted>" for key in escaped_keys))


def _scan(bucket: str) -> tuple[list[str], list[str]]:
    paths = (f"{folder}/{name}" for folder, _, names in os.walk(bucket, followlinks=True) for name in names)
    statuses = {path[len(bucket) + 1 :]: os.stat(path) for path in sorted(paths)}
    return list(statuses), [
        f"<Contents><Key>{escape(key)}</Key><Size>{status.st_size}</Size><ETag>{_tag(status)}</ETag>"
        "<LastModified>2026-01-01T00:00:00Z</LastModified></Contents>"
        for key, status in statuses.items()
    ]


def _tag(status: os.stat_result) -> str:
    return f'"{status.st_size:x}-{status.st_mtime_ns:x}"'


def _xml(element: str, content: str) -> bytes:
    return _response("200 OK", f"<{element}>{content}</{element}>".encode())


def _response(status: str, body: bytes = b"", headers: str = "") -> bytes:
    return f"HTTP/1.1 {status}\r\n{headers}Content-Length: {len(body)}\r\n\r\n".encode() + body
