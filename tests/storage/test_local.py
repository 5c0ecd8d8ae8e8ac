import errno
import functools
import gc
import os
import resource
import shutil
import threading
import time
import types
from pathlib import Path

import numpy as np
import pytest

import jax_pretrain_data as jpd
from jax_pretrain_data._src.storage import file as storage_file
from jax_pretrain_data._src.storage import local, native_reads, overlap
from jax_pretrain_data._src.storage.gather import Gather
from tests.formats.columns import spare_descriptors
from tests.storage.support import filesystem, gpt_loader, in_new_process, noise, read_ranges, write_shards
from tests.support import assert_same_batch

DATA = noise(100_000)
needs_kernels = pytest.mark.skipif(not native_reads.IS_AVAILABLE, reason="needs Linux")


@pytest.fixture
def path(tmp_path):
    (tmp_path / "a").write_bytes(DATA)
    return str(tmp_path / "a")


def test_failed_and_short_reads_are_retried(path, monkeypatch):
    """Cases from Megatron-Bridge issue 3968 and mosaicml/streaming issue 759."""
    script, preadv = iter([errno.EIO, errno.ESTALE, "short", "nothing", "short"]), os.preadv

    def flaky(descriptor, buffers, offset):
        if isinstance(fault := next(script, None), int):
            raise OSError(fault, os.strerror(fault))
        return 0 if fault == "nothing" else preadv(descriptor, [buffers[0][: 3 if fault else None]], offset)

    monkeypatch.setattr(os, "preadv", flaky)
    file = filesystem({}).file(path)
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
        filesystem({"retries": 3}).file(path).read(0, 1)
    assert (caught.value.errno, len(calls)) == (code, attempts)


def test_a_stalled_read_warns_with_file_and_step(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(native_reads, "IS_AVAILABLE", False)  # Only Python's reads can be held up from here.
    loader = gpt_loader(write_shards(tmp_path), storage={"timeout": 0.1})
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


@needs_kernels
def test_a_loader_holds_no_map_of_data_or_cache_and_its_descriptors_end_with_it(tmp_path, cache_dir):
    gc.collect()  # The loaders of earlier tests may hold all the descriptors that are spare.
    data = write_shards(tmp_path / "data", shards=20, documents=500, longest=300)
    loader = gpt_loader(data, method="best_fit", packing={"overlong": "split"}, batch_size=512)
    loader.batch(0)
    maps = Path("/proc/self/maps").read_text()
    assert str(data) not in maps and str(cache_dir) not in maps
    assert len(descriptors_in(data)) == 20
    del loader
    gc.collect()
    assert not descriptors_in(data) and not descriptors_in(cache_dir)


def descriptors_in(folder):
    links = Path("/proc/self/fd").iterdir()
    return sorted(int(link.name) for link in links if os.path.realpath(link).startswith(str(folder)))


@needs_kernels
@pytest.mark.parametrize(("limit", "held"), [(1024, range(768, 1024)), (1600, range(1024, 1424))])
def test_descriptors_are_held_in_a_quarter_of_the_limit_and_other_files_still_read(tmp_path, limit, held):
    def read(count):
        for number in range(count):
            (tmp_path / str(number)).write_bytes(DATA[number : number + 3])
        storage = filesystem({})
        gather = Gather(count, lambda number: storage.file(f"{tmp_path}/{number}"), storage)
        ones = np.ones(count, np.int64)
        assert gather.read_joined(np.arange(count), ones, ones).tobytes() == DATA[1 : count + 1]
        return descriptors_in(tmp_path)

    gc.collect()
    with spare_descriptors(limit - len(os.listdir("/dev/fd"))):
        found = read(450)
    assert found and set(found) <= set(held)


@needs_kernels
@pytest.mark.parametrize("files", ["held", "opened", "on a network mount"])
def test_cold_reads_give_the_right_bytes_and_fetch_only_their_pages(tmp_path, monkeypatch, files):
    monkeypatch.setattr(native_reads, "_MOST_HELD", 1 << 16 if files == "held" else 0)
    monkeypatch.setattr(local, "is_on_network", lambda device: files == "on a network mount")
    contents = np.random.default_rng(0).integers(0, 256, (3, 8 << 20), np.uint8)
    storage = filesystem({})
    gather = Gather(3, lambda number: storage.file(f"{tmp_path}/{number}"), storage)
    for number, content in enumerate(contents):
        with (tmp_path / str(number)).open("wb") as out:
            out.write(content)
            os.fsync(out)
    # Linux would read far ahead of ranges that follow each other so closely.
    ranges = [(file, 4096 * (100 + page), 4000) for file in range(3) for page in range(4)]
    ranges.append((1, 2 << 20, 1 << 20))

    def evict():
        for number in range(3):
            with (tmp_path / str(number)).open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    evict()
    gather.read(*np.array(ranges).T.copy())  # Loading the kernel for cold reads may use the disk too.
    evict()
    monkeypatch.delattr(os, "preadv")  # Python does not step in.
    before = resource.getrusage(resource.RUSAGE_THREAD).ru_inblock
    buffer, starts = gather.read(*np.array(ranges).T.copy())
    fetched = 512 * (resource.getrusage(resource.RUSAGE_THREAD).ru_inblock - before)
    for (file, offset, size), start in zip(ranges, starts, strict=True):
        assert np.array_equal(buffer[start : start + size], contents[file, offset : offset + size])
    assert files == "on a network mount" or fetched <= 1.05 * len(buffer)


@needs_kernels
def test_pieces_of_one_file_that_are_opened_at_once_keep_their_descriptors(path, monkeypatch):
    gc.collect()
    storage, spare = filesystem({}), native_reads._spare_descriptor
    gather = Gather(2, lambda number: storage.file(path), storage)

    def read(*files):
        ones = np.ones(len(files), np.int64)
        assert gather.read_joined(np.array(files), ones, ones).tobytes() == DATA[1:2] * len(files)

    def while_another_thread_opens_it(name):
        monkeypatch.setattr(native_reads, "_spare_descriptor", spare)
        read(0)
        return spare(name)

    monkeypatch.setattr(native_reads, "_spare_descriptor", while_another_thread_opens_it)
    read(1)
    held = descriptors_in(path)
    read(0, 1)
    assert held and descriptors_in(path) == held


@needs_kernels
def test_a_file_that_is_replaced_between_the_opening_of_its_pieces_is_refused(path):
    gc.collect()
    storage, ones = filesystem({}), np.ones(2, np.int64)
    gather = Gather(2, lambda number: storage.file(path), storage)
    gather.read(np.array([0]), ones[:1], ones[:1])
    os.unlink(path)
    Path(path).write_bytes(DATA[::-1])
    with pytest.raises(jpd.DataError, match="changed"):
        gather.read(np.arange(2), ones, ones)
    assert len(descriptors_in(path)) == 2


def test_the_mmap_key_is_refused_with_its_fix(tmp_path):
    with pytest.raises(jpd.ConfigError, match="storage.mmap: .* Remove this key"):
        gpt_loader(write_shards(tmp_path), storage={"mmap": False})


def edit(path, at=50_000):
    """Changes bytes, by default between the samples, and sets the time back."""
    before = path.stat()
    with path.open("r+b") as stream:
        stream.seek(at)
        stream.write(b"edit")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def replace(path):
    edit(copy := shutil.copy2(path, path.with_name("copy")))
    copy.replace(path)


CHANGES = {
    "touch": Path.touch,
    "cut": lambda path: os.truncate(path, 9),
    "delete": Path.unlink,
    "edit": edit,
    "replace": replace,
    "replace with another mode": lambda path: (replace(path), path.chmod(0o400)),
    "edit a sample and the mode": lambda path: (edit(path, at=0), path.chmod(0o400)),
    "make a folder": lambda path: (path.unlink(), path.mkdir()),
}


@pytest.fixture(params=["compiled", "python"])
def running(request, tmp_path, monkeypatch):
    """A loader that has read from its one file, 0.bin."""
    if request.param == "python":
        monkeypatch.setattr(native_reads, "IS_AVAILABLE", False)
    loader = gpt_loader(write_shards(tmp_path))
    loader.batch(0)
    return loader


@pytest.mark.parametrize("change", CHANGES)
def test_any_change_is_seen_at_the_next_read(running, tmp_path, change):
    CHANGES[change](tmp_path / "0.bin")
    for _ in range(2):
        with pytest.raises(jpd.DataError, match="0.bin: the file (changed|was deleted)"):
            running.batch(0)


@pytest.mark.parametrize("change", ["cut", "edit", "replace"])
def test_so_is_a_change_to_any_image_of_a_folder(tmp_path, change):
    for name in ("cat/0.png", "cat/1.png", "dog/0.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(name.encode() + DATA)
    source = jpd.sources.ImageFolder(path=tmp_path)
    assert source[1]["image"] == b"cat/1.png" + DATA
    CHANGES[change](tmp_path / "cat/1.png")
    with pytest.raises(jpd.DataError, match="cat/1.png: the file changed"):
        source[1]


@needs_kernels
def test_an_open_file_whose_folder_is_swapped_still_gives_its_own_rows(tmp_path):
    loader = gpt_loader(write_shards(tmp_path / "data"))
    expected = loader.batch(0)
    (tmp_path / "data").rename(tmp_path / "old")
    shutil.copytree(tmp_path / "old", tmp_path / "data")
    (tmp_path / "data/0.bin").write_bytes(bytes((tmp_path / "old/0.bin").stat().st_size))
    assert_same_batch(loader.batch(0), expected)


def test_a_new_mode_or_link_is_no_change(running, tmp_path, monkeypatch):
    expected = running.batch(1)
    for change in (lambda path: path.chmod(0o400), lambda path: os.link(path, tmp_path / "backup")):
        change(tmp_path / "0.bin")
        assert_same_batch(running.batch(1), expected)
    if native_reads.IS_AVAILABLE:
        monkeypatch.delattr(os, "preadv")  # Compiled reads have taken over again.
        assert_same_batch(running.batch(1), expected)


def test_on_a_network_mount_the_samples_decide_what_a_new_change_time_means(path, monkeypatch):
    monkeypatch.setattr(local, "is_on_network", lambda device: True)
    file = filesystem({}).file(path)
    assert file.identity
    os.chmod(path, os.stat(path).st_mode)
    assert file.read(50_000, 4) == DATA[50_000:50_004]
    storage_file.wait_for_tick_after(time.time_ns())
    edit(Path(path), at=0)
    with pytest.raises(jpd.DataError, match="the file changed"):
        file.read(50_000, 4)


def test_a_fresh_file_is_sampled_only_after_the_tick_in_which_it_was_written(path, monkeypatch):
    """Where the clock for files is coarse, a second write within that tick leaves all times as they are."""
    file, pauses = filesystem({}).file(path), []
    monkeypatch.setattr(
        storage_file, "time", types.SimpleNamespace(time=lambda: file.touched / 1e9, sleep=pauses.append)
    )
    assert file.identity and sum(pauses) > 0.01


@pytest.mark.parametrize(("kind", "expected"), [("dvs", True), ("nfs4", True), ("ext4", False)])
def test_network_mounts_are_told_by_their_type(monkeypatch, kind, expected):
    monkeypatch.setattr(
        Path, "read_text", lambda *_, **keys: f"9 1 0:77 / /data rw shared:2 - {kind} /data rw"
    )
    assert local.is_on_network.__wrapped__(os.makedev(0, 77)) == expected


def overlap_before_and_after_a_fork():
    def all_meet():
        together = threading.Barrier(8, timeout=20)
        overlap.map_overlapping(lambda _: (overlap.call_helpers(), together.wait()), range(8))

    all_meet()
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    all_meet()
    os._exit(0)


def test_reads_overlap_in_a_forked_child():
    assert in_new_process(overlap_before_and_after_a_fork) == 0
