"""The benchmarks' server answers Amazon's own client, and ours, as S3 does."""

import boto3
import botocore.config
import pytest

from benchmarks.slow_store import slow_store
from tests.storage.support import filesystem, noise


@pytest.fixture
def store(tmp_path):
    (tmp_path / "bucket").mkdir()
    with slow_store(tmp_path, 0) as server:
        yield server


def test_listings_come_in_pages_and_ranges_are_clipped(store, tmp_path):
    keys = sorted([*(f"a/{number}" for number in range(1500)), "a/b/c & d", "a/b/e", "a.txt", "z/0"])
    for key in keys:
        (tmp_path / "bucket" / key).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "bucket" / key).write_text(key)
    client = boto3.client(
        "s3",
        "us-east-1",
        endpoint_url=store.storage["endpoint"],
        config=botocore.config.Config(signature_version=botocore.UNSIGNED),
    )

    def pages(**arguments):
        return [
            [one.get("Key") or one["Prefix"] for one in page["Contents"] + page.get("CommonPrefixes", [])]
            for page in client.get_paginator("list_objects_v2").paginate(Bucket="bucket", **arguments)
        ]

    assert pages() == [keys[:1000], keys[1000:]]
    assert pages(Prefix="a/", Delimiter="/") == [keys[1:1001], [*keys[1001:1501], "a/b/"]]
    assert pages(StartAfter="a/b/c & d") == [["a/b/e", "z/0"]]
    for wanted, content in {"2-4": b"b/c", "6-99": b"& d", "-3": b"& d", "8-": b"d"}.items():
        answer = client.get_object(Bucket="bucket", Key="a/b/c & d", Range=f"bytes={wanted}")
        assert answer["Body"].read() == content
    assert (store.counts.listings, store.counts.others, store.counts.bytes) == (5, 4, 10)


def test_uploads_whole_and_in_parts_change_the_version(store, limits):
    limits(upload_part_bytes=1000)
    files, versions = filesystem(store.storage), set()
    for content in (b"", b"small", noise(12_500)):
        with files._write("s3://bucket/new/file") as out:
            out.write(content)
        (file,) = files.under("s3://bucket/new")
        assert file.read(0, file.size) == content
        versions |= {file.version, files.file(file.path).version}
    assert len(versions) == 3


def test_what_is_deleted_is_no_longer_listed(store, tmp_path):
    for name in ("a & b", "c"):
        (tmp_path / "bucket" / name).write_text(name)
    files = filesystem(store.storage)
    assert len(files.under("s3://bucket")) == 2
    files._delete("s3://bucket/a & b")
    assert [file.name for file in files.under("s3://bucket")] == ["c"]
