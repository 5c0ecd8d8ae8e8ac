import errno
import functools
import os
import threading
from pathlib import Path

import pytest

import jax_pretrain_data as jpd
from jax_pretrain_data._src.storage.disk import maps
from jax_pretrain_data._src.storage.gather import native_reads
from tests.storage.support import filesystem, gpt_loader, noise, read_ranges, write_shards
from tests.support import assert_same_batch, causal_loader

DATA = noise(100_000)


@pytest.fixture
def path(tmp_path):
    (tmp_path / "a").write_bytes(DATA)
    return str(tmp_path / "a")


def maps_of(folder):
    return Path("/proc/self/maps").read_text().count(str(folder))


def test_failed_and_short_reads_are_retried(path, monkeypatch):
    """Cases from Megatron-Bridge issue 3968 and mosaicml/streaming issue 759."""
    script, preadv = iter([errno.EIO, errno.ESTALE, "short", "nothing", "short"]), os.preadv

    def flaky(descriptor, buffers, offset):
        if isinstance(fault := next(script, None), int):
            raise OSError(fault, os.strerror(fault))
        return 0 if fault == "nothing" else preadv(descriptor, [buffers[0][: 3 if fault else None]], offset)

    monkeypatch.setattr(os, "preadv", flaky)
    file = filesystem({"mmap": False}).file(path)
    assert read_ranges(file, (50, 10), (0, 20)) == DATA[50:60] + DATA[:20]
    assert next(script, None) is None


@pytest.mark.parametrize(("code", "attempts"), [(errno.EIO, 4), (errno.EACCES, 1)])
def test_a_lasting_failure_names_the_path(path, monkeypatch, code, attempts):
    calls = []

    def broken(*arguments):
        calls.append(arguments)
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "preadv", broken)
    with pytest.raises(OSError, match=path) as caught:
        filesystem({"mmap": False, "retries": 3}).file(path).read(0, 1)
    assert (caught.value.errno, len(calls)) == (code, attempts)


def test_a_stalled_read_warns_with_file_and_step(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(native_reads, "IS_AVAILABLE", False)  # Only Python's reads can be held up from here.
    loader = gpt_loader(write_shards(tmp_path), storage={"mmap": False, "timeout": 0.1})
    expected, preadv, warned = loader.batch(7), os.preadv, threading.Event()

    def notice(record):
        if "0.bin: storage has stalled" in record.getMessage():
            warned.set()
        return True

    caplog.clear()
    monkeypatch.setattr(caplog.handler, "filters", [notice])
    monkeypatch.setattr(os, "preadv", lambda *arguments: warned.wait(60) and preadv(*arguments))
    assert_same_batch(loader.batch(7), expected)
    assert f"{tmp_path}/0.bin: storage has stalled" in caplog.text and "at step 7" in caplog.text


@pytest.mark.parametrize("call", ["stat", "listdir"])
def test_a_failure_while_listing_never_drops_a_file(tmp_path, monkeypatch, call):
    (tmp_path / "inner").mkdir()
    real = getattr(os, call)

    def denied(path, **keys):
        if str(path).endswith("inner"):
            raise OSError(errno.EACCES, "Permission denied")
        return real(path, **keys)

    with monkeypatch.context() as patch, pytest.raises(PermissionError, match="inner"):
        patch.setattr(os, call, denied)
        filesystem({}).under(str(tmp_path))


def test_links_are_followed_but_not_in_circles(tmp_path):
    for folder in ("data", "elsewhere"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "file").touch()
    (tmp_path / "data/link").symlink_to("../elsewhere")
    (tmp_path / "elsewhere/back").symlink_to("../data")
    found = filesystem({}).under(f"{tmp_path}/data")
    assert sorted(file.path for file in found) == [f"{tmp_path}/data/file", f"{tmp_path}/data/link/file"]


@pytest.mark.parametrize("target", ["nowhere", "link"])
def test_a_broken_link_is_listed_and_cannot_be_read(tmp_path, target):
    (tmp_path / "link").symlink_to(target)
    storage = filesystem({})
    for file in (*storage.under(str(tmp_path)), storage.file(f"{tmp_path}/link")):
        assert file.is_broken_link and file.size == 0
        for read in (file.open, file.local_path, functools.partial(file.read, 0, 0)):
            with pytest.raises(jpd.DataError, match=f"/link is a broken link to '{target}'"):
                read()
    with pytest.raises(jpd.ConfigError, match=r"(?s)/link is a broken link.*allow: \[unread_files\]"):
        storage.names(str(tmp_path))


def test_a_file_stays_readable_after_a_change_of_directory(path, monkeypatch):
    monkeypatch.chdir(os.path.dirname(path))
    file = filesystem({}).file("a")
    monkeypatch.chdir("/")
    assert file.read(0, 5) == DATA[:5]


@pytest.mark.skipif(not os.path.exists("/proc/self/maps"), reason="needs Linux's /proc")
class TestMaps:
    @pytest.fixture
    def few_maps(self, monkeypatch):
        monkeypatch.setattr(maps, "_MAX_MAPS", 4)
        for name in ("_alive", "_lent", "_in_order_of_age"):
            monkeypatch.setattr(maps, name, type(getattr(maps, name))())

    def test_they_are_bounded_however_many_views_are_kept(self, path, tmp_path, few_maps):
        storage = filesystem({})
        files = [storage.file(path) for _ in range(50)]
        views = [file._view(5, 70_000)[:5] for file in files]
        assert {read_ranges(file, *[(1, 1)] * 5) for file in files} == {DATA[1:2] * 5}
        assert 2 < maps_of(tmp_path) <= 4
        del files
        assert 0 < maps_of(tmp_path) <= 2 and {view.tobytes() for view in views} == {DATA[5:10]}
        del views
        assert maps_of(tmp_path) == 0

    def test_a_source_of_many_indexes_keeps_to_the_bound(self, tmp_path, cache_dir, few_maps):
        for shard in range(8):
            (tmp_path / f"{shard}.jsonl").write_text(f'{{"input_ids": [{shard}]}}\n' * 9000)
        loader = causal_loader(jpd.sources.Json(path=tmp_path), 2, "none", batch_size=200)
        shards = [int(Path(row[0].file).stem) for row in loader.trace(0)]
        assert loader.batch(0)["input_ids"][:, 0].tolist() == shards and len(set(shards)) == 8
        assert 0 < maps_of(tmp_path) + maps_of(cache_dir) <= 4

    def test_without_mmap_nothing_is_mapped(self, tmp_path, cache_dir):
        data = write_shards(tmp_path, shards=2, documents=5000, longest=30)
        loader = gpt_loader(data, storage={"mmap": False})
        batch = loader.batch(0)
        assert maps_of(data) == maps_of(cache_dir) == 0
        mapped = gpt_loader(data)
        assert_same_batch(mapped.batch(0), batch)
        assert maps_of(data)


def test_a_file_system_that_cannot_map_is_read_instead(path, monkeypatch):
    monkeypatch.setattr(maps._libc, "mmap", lambda *arguments: 2**64 - 1)
    file = filesystem({}).file(path)
    assert file._view(5, 5).tobytes() == file.read(5, 5) == DATA[5:10]


def test_a_mapped_file_that_shrinks_is_an_error_not_a_crash(tmp_path):
    loader = gpt_loader(write_shards(tmp_path))
    loader.batch(0)
    os.truncate(tmp_path / "0.bin", 10)
    with pytest.raises(jpd.DataError, match="0.bin: the file changed"):
        loader.batch(1)
