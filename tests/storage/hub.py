"""A stand-in for the Hugging Face Hub, with a second server as the store that it redirects to."""

import contextlib
import hashlib
import json
import re
import urllib.parse

from huggingface_hub import constants, file_download

from tests.storage.proxy import Answer, Proxy

PAGE = 3  # entries


class Hub:
    """One repository, `datasets/lab/set`."""

    url = "hf://datasets/lab/set"

    def __init__(self, server, store):
        self.commits, self.revisions = {}, {}
        self.requests, self.store_requests = server.requests, store.requests
        self.faults, self.store_faults = [], []  # for the next requests
        self.tokens, self.store_tokens = set(), set()
        self.signature, self.in_git = "first", set()
        self.server, self._store_port = server, store.port
        server.fault, store.fault = self._answer, self._serve

    def push(self, files, revision="main"):
        """`files` is a folder, or paths with their bytes."""
        if not isinstance(files, dict):
            files = {
                str(one.relative_to(files)): one.read_bytes() for one in files.rglob("*") if one.is_file()
            }
        commit = self.revisions[revision] = _hash(b"%d" % len(self.commits))
        self.commits[commit] = files
        return commit

    def upload(self, folder):
        """As a bucket's."""
        self.push(folder)
        return self.url

    def storage(self):
        return {}

    def _answer(self, request):
        self.tokens.add(request.headers["Authorization"])
        if self.faults and (fault := self.faults.pop(0)):
            return fault
        route, _, query = request.path.partition("?")
        found = re.fullmatch(r"(?:/api)?/datasets/lab/set/(revision|tree|resolve)/([^/]+)/?(.*)", route)
        if not found:
            return Answer(401, headers={"X-Error-Code": "RepoNotFound"})
        action, revision, path = map(urllib.parse.unquote, found.groups())
        if (commit := self.revisions.get(revision, revision)) not in self.commits:
            return Answer(404, headers={"X-Error-Code": "RevisionNotFound"})
        if action == "revision":
            return Answer(200, json.dumps({"id": "lab/set", "sha": commit}).encode())
        if action == "tree":
            return self._tree(self.commits[commit], path, dict(urllib.parse.parse_qsl(query)), request)
        if path in self.in_git:  # The Hub serves such a file itself.
            return _part(self.commits[commit][path], request)
        # As on the Hub, the signature holds only for the range that was asked for here, if any was.
        query = f"signature={self.signature}&range={request.headers.get('Range', 'any')}"
        target = f"http://127.0.0.1:{self._store_port}/{commit}/{found[3]}?{query}"
        return Answer(302, headers={"Location": target})

    def _tree(self, files, folder, query, request):
        entries, prefix = {}, f"{folder}/".lstrip("/")
        for path, content in files.items():
            entries[path] = {"type": "file", "path": path, "size": len(content), "oid": _hash(content)}
            while path := path.rpartition("/")[0]:
                entries[path] = {"type": "directory", "path": path, "size": 0, "oid": "0" * 40}
        is_deep, start = query["recursive"].lower() == "true", int(query.get("cursor", 0))
        below = [
            entry
            for path, entry in sorted(entries.items())
            if path.startswith(prefix) and (is_deep or "/" not in path.removeprefix(prefix))
        ]
        following = urllib.parse.urlencode(query | {"cursor": start + PAGE})
        link = f'<http://{request.headers["Host"]}{request.path.partition("?")[0]}?{following}>; rel="next"'
        headers = {"Link": link if start + PAGE < len(below) else None}
        return Answer(200, json.dumps(below[start : start + PAGE]).encode(), headers)

    def _serve(self, request):
        self.store_tokens.add(request.headers["Authorization"])
        if self.store_faults and (fault := self.store_faults.pop(0)):
            return fault
        route = r"/(\w+)/(.*)\?signature=(\w+)&range=(.*)"
        commit, path, signature, signed_range = re.fullmatch(route, request.path).groups()
        if signature != self.signature or signed_range not in ("any", request.headers["Range"]):
            return Answer(403)
        return _part(self.commits[commit][urllib.parse.unquote(path)], request)


def _part(content, request):
    if not request.headers["Range"]:
        return Answer(200, content)
    first, last = map(int, request.headers["Range"].removeprefix("bytes=").split("-"))
    return Answer(206, content[first : last + 1], {"Content-Range": f"bytes {first}-{last}/{len(content)}"})


def _hash(content):
    return hashlib.sha1(content).hexdigest()


def use_as_hub(server, monkeypatch):
    """Points `huggingface_hub`, which reads HF_ENDPOINT only when it is imported, at a loopback server."""
    url = f"http://127.0.0.1:{server.port}"
    monkeypatch.setattr(constants, "ENDPOINT", url)
    template = url + "/{repo_id}/resolve/{revision}/{filename}"
    for module in (constants, file_download):  # huggingface-hub 0.x keeps a copy in the second.
        monkeypatch.setattr(module, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)  # Its request would use up a fault.


@contextlib.contextmanager
def running_hub(monkeypatch):
    with Proxy(None) as server, Proxy(None) as store:
        use_as_hub(server, monkeypatch)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", False)
        monkeypatch.setenv("HF_TOKEN", "hf_secret")
        monkeypatch.setenv("HF_ENDPOINT", constants.ENDPOINT)  # for other processes
        yield Hub(server, store)
