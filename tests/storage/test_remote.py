import errno
import os
import threading
from pathlib import Path

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st

import jax_pretrain_data as jpd
from jax_pretrain_data._src.storage.remote import network_file
from jax_pretrain_data._src.storage.remote.network_file import spans_to_request
from tests.storage.proxy import FAULTS
from tests.storage.support import filesystem, in_new_process, noise, read_ranges

pytestmark = pytest.mark.xdist_group("emulators")

DATA = noise(300_000)


@hypothesis.given(st.lists(st.tuples(st.integers(0, 280_000), st.integers(1, 20_000)), min_size=1))
def test_spans_hold_every_range_and_waste_little(ranges):
    spans, starts = spans_to_request(*np.array(ranges).T.copy())
    joined = b"".join(
        DATA[start : start + size] for start, size in zip(spans.offsets, spans.sizes, strict=True)
    )
    for (start, size), place in zip(ranges, starts, strict=True):
        assert joined[place : place + size] == DATA[start : start + size]
    assert (spans.offsets[1:] > (spans.offsets + spans.sizes)[:-1]).all()
    assert len(joined) <= 1.25 * sum(size for _, size in ranges) + 1024 * (len(ranges) - 1)


def test_near_ranges_share_a_request_and_far_ones_overlap(s3, proxy):
    file = filesystem(s3.storage(proxy.port, retries=0)).file(s3.put("a", DATA))
    together = threading.Barrier(3, timeout=25)  # No request is answered until all three have arrived.
    proxy.fault = lambda request: together.wait() and None
    ranges = [(0, 100), (200_000, 100), (150, 100), (100_000, 100), (200_100, 100)]
    assert read_ranges(file, *ranges) == b"".join(DATA[start : start + size] for start, size in ranges)
    assert sorted(proxy.body_bytes) == [0, 100, 200, 250]
    assert file.traffic.bytes_read == 550


def test_a_stream_reads_ahead_only_when_read_in_order(s3, proxy):
    data = noise(3 << 20)
    with filesystem(s3.storage(proxy.port)).file(s3.put("a", data)).open() as stream:
        assert b"".join(iter(lambda: stream.read(1000), b"")) == data
        assert len(proxy.requests) <= 6 and sum(proxy.body_bytes) == len(data)
        stream.seek(5)
        assert stream.read(1) == data[5:6] and proxy.body_bytes[-1] == 1 << 16


@pytest.mark.parametrize("fault", FAULTS)
def test_each_fault_is_retried_a_bounded_number_of_times(s3, proxy, fault):
    file = filesystem(s3.storage(proxy.port)).file(s3.put("a", DATA))
    hasty = filesystem(s3.storage(proxy.port, timeout=0.3 if fault == "stall" else 30))
    proxy.spoil(None, fault, fault)
    assert hasty.file(file.path).read(10, 1000) == DATA[10:1010]
    assert proxy.faults == [fault] * 2
    if fault != "stall":
        file = filesystem(s3.storage(proxy.port, retries=2)).file(file.path)
        proxy.fault = lambda request: fault
        retries = 10 if fault == "throttle" else 2
        with pytest.raises(OSError, match=f"after {retries} retries.*{file.path}"):
            file.read(0, 10)
        assert len(proxy.faults) == 2 + 1 + retries


def test_a_refusal_is_not_retried(s3, proxy):
    proxy.fault = lambda request: "deny"
    with pytest.raises(PermissionError, match=f"403 Forbidden.*{s3.url}/a"):
        filesystem(s3.storage(proxy.port)).file(f"{s3.url}/a")
    assert proxy.requests.count(f"HEAD /{s3.name}/a") == 1 and len(set(proxy.requests)) == len(proxy.requests)


def test_uploads_in_parts_and_listings_survive_faults(s3, proxy, limits):
    limits(upload_part_bytes=5 << 20)
    files, data = filesystem(s3.storage(proxy.port)), noise(6 << 20)
    proxy.spoil("fail", None, "reset", "fail", None, None, "fail")
    with files._write(f"{s3.url}/folder/a") as out:
        out.write(data)
    assert len(proxy.faults) == 4 and any("partNumber=2" in request for request in proxy.requests)
    proxy.spoil("cut", "short", "fail")
    (file,) = files.under(s3.url)
    assert file.read(0, file.size) == data


def test_folder_markers_and_missing_buckets(s3):
    for key in ("data/", "data/inner", "data/empty/"):
        s3.put(key, b"")
    s3.put("data/inner/a", b"a")
    files = filesystem(s3.storage())
    assert files.file(f"{s3.url}/data/inner") is None
    assert [file.path for file in files.under(f"{s3.url}/data")] == [f"{s3.url}/data/inner/a"]
    assert files.file("s3://no-such-bucket/a") is None and files.under("s3://no-such-bucket") == []


def test_the_google_client_lists_and_reads(gs):
    gs.put("data/a", DATA)
    (file,) = filesystem({"endpoint": gs.storage()["endpoint"]}).glob(f"{gs.url}/data/*")
    assert read_ranges(file, (100_000, 10), (0, 5)) == DATA[100_000:100_010] + DATA[:5]


@pytest.mark.parametrize("url", ["https://host/a", "s3://", "s3:///a", "gs://a*/b", "abfs://container/a"])
def test_other_urls_are_refused(url):
    with pytest.raises(jpd.ConfigError, match="path: .* is not of the form gs://bucket/key"):
        filesystem({}).file(url)


class TestMap:
    def test_local_files_stay_on_the_callers_thread(self, s3, tmp_path):
        (tmp_path / "a").write_bytes(b"a")
        files = filesystem(s3.storage())
        files.file(s3.put("a", b"a"))
        read = files.map(lambda _: (files.file(f"{tmp_path}/a").read(0, 1), threading.get_ident()), range(99))
        assert read == [(b"a", threading.get_ident())] * 99

    def test_it_nests_with_more_items_than_threads(self, s3):
        files = filesystem(s3.storage())
        file = files.file(s3.put("a", DATA))
        read = files.map(lambda i: read_ranges(file, (i, 1), (100_000 + i, 1)), range(80))
        assert read == [bytes([DATA[i], DATA[100_000 + i]]) for i in range(80)]

    def test_the_error_is_the_first_items_whichever_fails_first(self, s3):
        files, last_failed = filesystem(s3.storage()), threading.Event()
        file = files.file(s3.put("a", DATA))

        def fail(item):
            file.read(0, 1)
            assert last_failed.set() is None if item == 2 else last_failed.wait(60)
            raise KeyError(item)

        with pytest.raises(KeyError, match="0"):
            files.map(fail, range(3))


class TestDownloads:
    def test_one_download_serves_all(self, s3, proxy):
        url = s3.put("a.mdb", DATA)
        copies = [filesystem(s3.storage(proxy.port)).file(url) for _ in range(3)]
        threads = [threading.Thread(target=file.local_path) for file in copies]
        for action in ("start", "join"):
            for thread in threads:
                getattr(thread, action)()
        assert copies[0].local_path().endswith("a.mdb")
        assert sum(proxy.body_bytes) == len(DATA)

    def test_a_damaged_copy_is_fetched_again(self, s3):
        url = s3.put("a", DATA)
        copy = Path(filesystem(s3.storage()).file(url).local_path())
        copy.write_bytes(DATA[:10_000] + b"flip" + DATA[10_004:])
        assert Path(filesystem(s3.storage()).file(url).local_path()).read_bytes() == DATA

    def test_the_least_recently_used_make_way(self, s3, cache_dir, limits, caplog):
        limits(seconds_to_open_download=0)
        files = filesystem(s3.storage(download_gigabytes=0.0007))
        a, b, c = (files.file(s3.put(name, DATA)) for name in "abc")
        for file in (a, b):
            os.utime(network_file._note(Path(file.local_path())), (1, 1))
        a.local_path(), c.local_path()
        assert sorted(path.name[-1] for path in (cache_dir / "downloads").glob("[!.]*")) == ["a", "c"]
        assert Path(b.local_path()).read_bytes() == DATA and "/b is being downloaded again" in caplog.text
        with pytest.raises(jpd.ConfigError, match=f"storage.download_gigabytes: {s3.url}/large"):
            files.file(s3.put("large", DATA * 3)).local_path()

    def test_a_full_disk_is_explained(self, s3, cache_dir, monkeypatch):
        def full(descriptor):
            raise OSError(errno.ENOSPC, "No space left on device")

        monkeypatch.setattr(os, "fsync", full)
        with pytest.raises(jpd.ConfigError, match="cache_dir: cannot write a copy of s3://"):
            filesystem(s3.storage()).file(s3.put("a", DATA)).local_path()
        assert [path.suffix for path in (cache_dir / "downloads").iterdir()] == [".crc"]


def _read_in_forks(storage, url):
    def in_child():
        if pid := os.fork():
            return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        try:
            os._exit(0 if files.file(url).read(0, 1) == b"a" else 1)
        except RuntimeError as error:
            os._exit(2 if "spawn" in str(error) else 1)

    files = filesystem(storage)
    before = in_child()
    files.file(url)
    return before, in_child()


def test_a_fork_reads_or_explains_but_never_hangs(s3):
    assert in_new_process(_read_in_forks, s3.storage(), s3.put("a", b"a")) == [0, 2]
