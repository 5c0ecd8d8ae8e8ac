"""Narrow grants, races, odd keys and mounts, as stores and file systems present them."""

import errno
import os
import urllib.parse
import urllib.request

import numpy as np
import pytest

import jax_pretrain_data as jpd
from jax_pretrain_data._src.derived import Cache
from tests.storage.proxy import Answer
from tests.storage.support import cached_loader, filesystem, write_shards
from tests.support import assert_same_batch, causal_loader

pytestmark = pytest.mark.xdist_group("emulators")

LINES = b'{"input_ids": [1, 2, 3, 4]}\n'


def first_row(path, storage, **keys):
    loader = causal_loader(jpd.sources.Json(path=path), 4, "none", storage=storage, **keys)
    return loader.batch(0)["input_ids"][0].tolist()


def grant(bucket, *prefixes):
    """S3 under a policy for these prefixes. Without a right to list the whole bucket, it never says 404."""

    def fault(request):
        url = urllib.parse.urlsplit(request.path)
        key = urllib.parse.unquote(url.path).removeprefix(f"/{bucket.name}").removeprefix("/")
        listed = urllib.parse.parse_qs(url.query).get("prefix", [""])[0]
        is_hidden = key and request.command != "PUT" and not bucket.has(key)
        return "deny" if is_hidden or not (key or listed).startswith(prefixes) else None

    return fault


class TestAGrantOnAPrefix:
    @pytest.mark.parametrize("path", ["data", "data/", "data/0", "data/*.idx", "data/**/0.idx"])
    def test_it_is_enough_for_data_and_a_cache(self, s3, proxy, tmp_path, path):
        s3.upload(write_shards(tmp_path))
        proxy.fault = grant(s3, "data/", "cache/")
        loader = cached_loader(
            f"{s3.url}/{path}", storage=s3.storage(proxy.port), cache_dir=f"{s3.url}/cache"
        )
        assert_same_batch(loader.batch(0), cached_loader(tmp_path).batch(0))
        assert any(request.startswith("PUT") for request in proxy.requests)

    def test_what_it_leaves_out_is_refused(self, s3, proxy):
        s3.put("other/a.jsonl", LINES)
        proxy.fault = grant(s3, "data/")
        with pytest.raises(PermissionError, match=f"403 .* unless they may list its folder.*{s3.url}/other"):
            first_row(f"{s3.url}/other", s3.storage(proxy.port))

    def test_an_object_that_is_listed_but_refused_is_never_taken_for_missing(self, s3, proxy):
        for key in ("a.bin", "a.idx", "a/other", "a.idy"):
            s3.put(f"data/{key}", b"a")
        proxy.fault = lambda request: "deny" if request.command == "HEAD" else None
        files = filesystem(s3.storage(proxy.port))
        with pytest.raises(PermissionError, match="data/a.idx"):
            files.file(f"{s3.url}/data/a.idx")
        assert files.file(f"{s3.url}/data/a.idw") is None


class TestARaceToPublish:
    @staticmethod
    def entry(storage, bucket, mode="auto"):
        cache = Cache(filesystem(storage), f"{bucket.url}/cache", mode)
        return cache.entry("test", [], lambda writer: writer.add("values", np.arange(3)), of="a test")

    @pytest.mark.parametrize("mode", ["auto", "rebuild"])
    @pytest.mark.parametrize("status", [429, 403, 412, 409])
    def test_the_loser_uses_the_winners_entry(self, s3, proxy, status, mode):
        def lose(request):
            if request.command == "PUT":
                self.entry(s3.storage(), s3).notes  # noqa: B018
                return Answer(status)
            return None

        proxy.fault = lose
        entry = self.entry(s3.storage(proxy.port, retries=1), s3, mode)
        assert entry.array("values").tolist() == [0, 1, 2]
        if mode == "auto":  # It stops trying as soon as it sees the entry.
            assert len(proxy.faults) <= 2

    def test_a_refusal_stands_if_there_is_no_winner(self, s3, proxy):
        proxy.fault = lambda request: "deny" if request.command == "PUT" else None
        with pytest.raises(jpd.ConfigError, match="cache_dir: cannot write .*403"):
            self.entry(s3.storage(proxy.port), s3).array("values")
        self.entry(s3.storage(), s3).array("values")
        with pytest.raises(jpd.ConfigError, match="cache_dir: cannot write .*403"):
            self.entry(s3.storage(proxy.port), s3, "rebuild").array("values")


class TestOddKeys:
    @pytest.mark.parametrize("path", ["data", "data/*.jsonl", "data//b.jsonl"])
    def test_a_doubled_slash_is_named_without_retries(self, s3, proxy, path):
        s3.put("data/a.jsonl", LINES), s3.put("data//b/c.jsonl", LINES)
        with pytest.raises(OSError, match=r"The key 'data//' .* no empty part \(//\).* Rename") as caught:
            first_row(f"{s3.url}/{path}", s3.storage(proxy.port))
        assert "retries" not in str(caught.value)
        assert first_row(f"{s3.url}/data/a.jsonl", s3.storage()) == [1, 2, 3, 4]

    def test_a_doubled_slash_that_is_only_in_the_path_is_a_slip(self, s3):
        s3.put("data/a.jsonl", LINES)
        for path in ("data//a.jsonl", "/data", "data//*.jsonl"):
            assert first_row(f"{s3.url}/{path}", s3.storage()) == [1, 2, 3, 4]

    def test_a_control_character_is_named(self, s3):
        s3.put("data/a\tb.jsonl", LINES)
        with pytest.raises(OSError, match=r"The key 'data/a\\tb.jsonl' .* no control character"):
            first_row(f"{s3.url}/data", s3.storage())

    def test_a_leading_slash_is_refused_where_it_may_hide_data(self, s3, proxy):
        named, storage = s3.put("a.jsonl", LINES), s3.storage(proxy.port)
        listed = urllib.request.urlopen(f"http://127.0.0.1:{s3.port}/{s3.name}?list-type=2").read()
        slash = b"<CommonPrefixes><Prefix>/</Prefix></CommonPrefixes></ListBucketResult>"
        root = Answer(200, listed.replace(b"</ListBucketResult>", slash))
        proxy.fault = lambda request: (
            root if "delimiter" in request.path and "prefix" not in request.path else None
        )
        with pytest.raises(jpd.ConfigError, match="keys that start with a slash"):
            first_row(s3.url, storage)
        assert first_row(named, storage) == first_row(s3.url, storage, allow="unread_files") == [1, 2, 3, 4]


@pytest.mark.parametrize("path", ["data", "data/a.jsonl"])
@pytest.mark.parametrize("missing", ["etag", "content-length", "nothing"])
def test_an_object_that_google_unpacks_on_the_way_is_named(gs, proxy, path, missing):
    gs.put("data/a.jsonl", LINES)
    headers = {"etag": 'W/"1"', "last-modified": "Mon, 01 Jan 2024 00:00:00 GMT", "connection": "close"}
    unpacked = Answer(200, LINES, headers | {missing: None})
    proxy.fault = lambda request: unpacked if request.path.endswith("jsonl") else None
    with pytest.raises(OSError, match=f"Content-Encoding: gzip .* Upload it again.*{gs.url}/data/a.jsonl"):
        first_row(f"{gs.url}/{path}", {"endpoint": f"http://127.0.0.1:{proxy.port}"})
    assert len(proxy.faults) <= 2


@pytest.mark.parametrize("variable", ["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"])
def test_an_http_endpoint_in_the_environment_works_as_in_boto3(s3, monkeypatch, variable):
    url, storage = s3.put("a.jsonl", LINES), s3.storage()
    monkeypatch.setenv(variable, storage.pop("endpoint"))
    assert first_row(url, storage) == [1, 2, 3, 4]


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOTSUP, errno.EPERM, errno.EXDEV])
def test_a_cache_on_a_mount_without_rename_is_explained(tmp_path, cache_dir, monkeypatch, code):
    def refuse(*paths):
        raise OSError(code, os.strerror(code))

    (tmp_path / "a.jsonl").write_bytes(LINES)
    monkeypatch.setattr(os, "replace", refuse)
    with monkeypatch.context() as without_links:
        without_links.setattr(os, "link", refuse)
        with pytest.raises(
            jpd.ConfigError, match="cache_dir: .* refuses to rename .* name the bucket itself"
        ):
            first_row(tmp_path / "a.jsonl", None)
    assert not any(path.is_file() for path in cache_dir.rglob("*"))
    assert first_row(tmp_path / "a.jsonl", None) == [1, 2, 3, 4]
