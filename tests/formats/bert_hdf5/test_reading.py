"""Many shards, hosts, processes and threads."""

import collections
import gc
import multiprocessing
import os
import pickle
import threading

import numpy as np
import pytest

import jax_pretrain_data as jpd
from jax_pretrain_data._src.formats.bert_hdf5 import source as bert_source
from jax_pretrain_data._src.storage.block_cache import BlockCache
from jax_pretrain_data._src.storage.gather import Upcoming
from samples import bert
from tests.formats.bert_hdf5.support import WIDTH, examples, expected, loader, numbers, read_all, write_shards
from tests.storage import emulators
from tests.support import ROOT, assert_same_batch, host_rows, joined, rows_of

SIZES = [20 + number % 7 for number in range(128)]
ROWS = sum(SIZES)
BEST_FIT = {"method": "best_fit", "length": WIDTH, "max_segments": 3}
PACKERS = pytest.mark.parametrize("packing", [None, BEST_FIT], ids=["none", "best_fit"])


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")
    write_shards(folder, SIZES, compression="gzip")
    return folder


@pytest.fixture(autouse=True)
def index_the_shards_once(cache_dir, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("JPD_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "bert_cache"))


@pytest.fixture
def loads(monkeypatch):
    """The path and thread of each block that is decoded."""
    seen, read_block = [], bert_source.read_block

    def noting(file, *arguments):
        seen.append((file.path, threading.current_thread()))
        return read_block(file, *arguments)

    monkeypatch.setattr(bert_source, "read_block", noting)
    return seen


def finish_background_loads():
    for thread in threading.enumerate():
        if thread.name == "jpd-blocks":
            thread.join(60)
            assert not thread.is_alive()


def test_the_default_window_mixes_shards_and_changes_each_epoch(shards):
    twice = loader(shards, shuffle=True, epochs=2)
    order = numbers(joined(twice))
    assert sorted(order[:ROWS]) == sorted(order[ROWS:]) == list(range(ROWS)) and order[:ROWS] != order[ROWS:]
    assert len({span.file for (span,) in twice.trace(0)}) > 32


def test_the_order_is_permanent(tmp_path):
    write_shards(tmp_path, [2500, 1200], compression="gzip")
    order = numbers(read_all(tmp_path, 4, shuffle=True))
    order += numbers(
        loader(tmp_path, {"shuffle_window": 2000, "shuffle_lanes": 2}, shuffle=True, batch_size=4).batch(0)
    )
    assert order == [2832, 1938, 385, 3453, 2863, 2934, 947, 1131]


@PACKERS
@pytest.mark.parametrize("shuffle", [True, False])
def test_only_the_first_window_is_waited_for(shards, loads, packing, shuffle):
    run = loader(shards, {"shuffle_window": 200}, shuffle=shuffle, packing=packing, batch_size=16)
    order = numbers(run.batch(0))
    finish_background_loads()
    first = len(loads)
    for step in range(1, len(run)):
        order += numbers(run.batch(step))
        finish_background_loads()
    assert sorted(order) == list(range(ROWS))
    assert first < 40 and threading.current_thread() not in [thread for _, thread in loads[first:]]
    assert sorted(collections.Counter(path for path, _ in loads).values()) == [1] * 128


@PACKERS
def test_a_host_decodes_little_more_than_its_own_lanes(shards, loads, packing):
    order, source = [], {"shuffle_window": 200, "shuffle_lanes": 8}
    for host in range(4):
        run = loader(shards, source, shuffle=True, packing=packing)
        for step in range(len(run)):
            order += numbers(host_rows(run, step, np.arange(16) + 16 * host))
        finish_background_loads()
        assert len(loads) <= 0.35 * 128
        loads.clear()
    assert sorted(order) == list(range(ROWS))


def test_memory_and_descriptors_are_bounded(shards):
    run, most = loader(shards, {"shuffle_window": 50}, shuffle=True), 0
    descriptors, cache = len(os.listdir("/dev/fd")), rows_of(run).documents._cache
    for _ in run:
        most = max(most, len(cache._slots))
        assert len(os.listdir("/dev/fd")) < descriptors + 20
    assert 2 <= most <= 20


def test_a_second_run_opens_no_shard_in_h5py(shards, monkeypatch):
    first = loader(shards, packing=BEST_FIT).batch(3)
    monkeypatch.setattr(bert_source, "inspect_file", None)
    monkeypatch.setattr(bert_source, "read_lengths", None)
    assert_same_batch(loader(shards, packing=BEST_FIT, cache="require").batch(3), first)


def test_a_shard_that_is_written_again_is_indexed_again(tmp_path):
    for rows in (5, 9):
        bert.write_padded(tmp_path / "a.h5", examples(rows), compression="gzip")
        assert_same_batch(read_all(tmp_path, rows), expected(examples(rows)))


def test_empty_shards_are_passed_over(tmp_path):
    write_shards(tmp_path, [0, 5, 0, 1, 0])
    assert numbers(read_all(tmp_path, 8)) == list(range(6))
    with pytest.raises(jpd.DataError, match="is empty"):
        loader(tmp_path / "0.h5")


@pytest.mark.parametrize("hosts", [1, 2, 4])
@pytest.mark.parametrize(("stop", "count"), [(1000, 1000), (10_000, ROWS)])
def test_evaluation_gives_each_example_once(shards, hosts, stop, count):
    run = loader(shards, {"records": [0, stop]}, batch_size=512)
    shares = np.split(np.arange(512), hosts)
    order = [n for step in range(len(run)) for rows in shares for n in numbers(host_rows(run, step, rows))]
    assert order == list(range(count))


def test_resuming_within_a_window(shards):
    keys = {"source": {"shuffle_window": 300, "shuffle_lanes": 2}, "shuffle": True}
    unbroken, resumed = iter(loader(shards, **keys)), iter(loader(shards, **keys))
    for _ in range(7):
        next(unbroken)
    resumed.set_state(unbroken.get_state())
    assert_same_batch(joined(resumed), joined(unbroken))


def _send_records(source, wanted, pipe):
    pipe.send([source[number]["input_ids"].tolist() for number in wanted])


@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_a_source_that_has_been_read_survives_pickling_and_fork(shards):
    source, wanted = jpd.sources.BertHdf5(path=shards), range(0, ROWS, 97)
    source[0]
    fork, received = multiprocessing.get_context("fork"), []
    for copy in (source, pickle.loads(pickle.dumps(source))):
        reader, writer = fork.Pipe(duplex=False)
        worker = fork.Process(target=_send_records, args=(copy, wanted, writer), daemon=True)
        with source._standalone[0]._cache._lock:  # as if another thread were reading at that moment
            worker.start()
        assert reader.poll(60)
        received.append(reader.recv())
        worker.join()
    assert received == [[source[number]["input_ids"].tolist() for number in wanted]] * 2


def test_readers_share_each_load():
    loaded = []
    cache = BlockCache(lambda number: loaded.append(number) or str(number), lambda number: 1, capacity=50)
    readers = [threading.Thread(target=cache.get, args=(list(range(50)),)) for _ in range(4)]
    for reader in readers:
        reader.start()
    assert cache.get([7, 3]) == ["7", "3"]
    for reader in readers:
        reader.join()
    assert sorted(loaded) == list(range(50))


def test_a_failed_background_load_is_tried_again():
    failures = [OSError("once")]

    def load(number):
        if failures:
            raise failures.pop()
        return "block"

    cache = BlockCache(load, lambda number: 1, capacity=1)
    cache.prefetch([0])
    finish_background_loads()
    assert not failures and cache.get([0]) == ["block"]


def test_a_dropped_source_stops_loading(shards, monkeypatch):
    go, loaded = threading.Event(), []
    monkeypatch.setattr(bert_source, "read_block", lambda *block: go.wait() and loaded.append(block))
    records = jpd.sources.BertHdf5(path=shards)._standalone[0]
    records.will_read(Upcoming(np.arange(ROWS)))
    del records
    gc.collect()
    go.set()
    finish_background_loads()
    assert len(loaded) <= 8


def test_object_stores_give_the_same_batches_by_range(tmp_path):
    kinds = {"dense": {}, "padded": {"compression": "gzip"}, "varlen": {}, "packed": {"compression": "lzf"}}
    with emulators.moto() as port:
        bucket = emulators.S3Bucket(port)
        for layout, storage in kinds.items():
            (tmp_path / layout).mkdir()
            write_shards(tmp_path / layout, [9000 if layout == "dense" else 2100, 30], layout, **storage)
            url, keys = bucket.upload(tmp_path / layout, layout), {"shuffle": True, "batch_size": 512}
            remote = loader(url, storage=bucket.storage(), **keys)
            assert_same_batch(joined(remote), joined(loader(tmp_path / layout, **keys)))
        one_block = iter(loader(f"{bucket.url}/dense", {"records": [0, 64]}, storage=bucket.storage()))
        assert numbers(next(one_block)) == list(range(64))
        assert one_block.metrics()["bytes_read"] < (tmp_path / "dense/0.h5").stat().st_size / 3
        finish_background_loads()


def test_the_recipes_read_the_sample(tmp_path, monkeypatch):
    (tmp_path / "data/sample/bert").mkdir(parents=True)
    bert.write(tmp_path / "data/sample/bert")
    monkeypatch.chdir(tmp_path)
    batch = jpd.Loader.from_config(ROOT / "configs/bert_mlperf.yaml").batch(0)
    assert (
        batch["input_ids"].shape == (32, 128)
        and batch["num_targets"].sum() == batch["loss_weights"].sum() > 0
    )
    assert joined(jpd.Loader.from_config(ROOT / "configs/bert_eval.yaml"))["row_mask"].sum() == 500
