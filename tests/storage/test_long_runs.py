"""A loader on flaky storage and on many files, and what it reports of itself."""

import itertools
import os
import random
import resource
import time

import pytest

import jax_pretrain_data as jpd
from tests.storage.proxy import FAULTS
from tests.storage.support import gpt_loader, write_shards
from tests.support import assert_same_batch, causal_loader, write_corpus

pytestmark = pytest.mark.xdist_group("emulators")


def test_a_thousand_steps_through_a_flaky_proxy(s3, proxy, tmp_path):
    data, rng = write_shards(tmp_path, shards=2, documents=100), random.Random(0)
    proxy.fault = lambda request: rng.choice(FAULTS) if rng.random() < 0.1 else None
    keys = {"batch_size": 1, "steps": 1000}
    flaky = gpt_loader(s3.upload(data), storage=s3.storage(proxy.port, timeout=1), threads=6, **keys)
    for actual, expected in zip(flaky, gpt_loader(data, **keys), strict=True):
        assert_same_batch(actual, expected)
    assert len(proxy.faults) > 75 and set(proxy.faults) == set(FAULTS)


def test_the_same_iterator_carries_on_after_an_outage(s3, proxy, tmp_path):
    data = write_shards(tmp_path, shards=2)
    loader = gpt_loader(s3.upload(data), storage=s3.storage(proxy.port, retries=1), threads=2, steps=30)
    iterator = iter(loader)
    batches = list(itertools.islice(iterator, 3))
    proxy.fault = lambda request: "fail" if request.path.endswith("1.bin") else None
    for _ in range(2):
        with pytest.raises(OSError, match=f"503 Service Unavailable.*{s3.url}/data/1.bin"):
            while True:
                batches.append(next(iterator))
        assert iterator.metrics()["step"] == len(batches)
    proxy.spoil()
    for actual, expected in zip([*batches, *iterator], gpt_loader(data, steps=30), strict=True):
        assert_same_batch(actual, expected)


def test_an_io_failure_is_never_masked(s3, proxy):
    source = jpd.sources.Json(path=s3.put("a.jsonl", b'{"input_ids": [1, 2]}\n'))
    gets = itertools.count()  # The first GET is for the file's identity, and the others for its records.
    proxy.fault = lambda request: "reset" if request.command == "GET" and next(gets) else None
    with pytest.raises(OSError, match="a.jsonl"):
        causal_loader(source, 4, storage=s3.storage(proxy.port, retries=1), bad_records="mask")


def test_a_stalled_request_warns_with_object_and_step(s3, proxy, tmp_path, caplog):
    url = s3.upload(write_shards(tmp_path))
    loader = gpt_loader(url, storage=s3.storage(proxy.port, timeout=2))
    caplog.clear()
    proxy.spoil(None, None, "stall")
    loader.batch(41)
    assert f"{url}/0.bin: storage has stalled" in caplog.text and "at step 41" in caplog.text


@pytest.mark.skipif(not os.path.exists("/proc/self/fd"), reason="needs Linux's /proc")
def test_a_thousand_shards_with_few_descriptors(tmp_path):
    """The case of Megatron-Bridge issue 3968."""
    write_corpus(tmp_path / "0", [[7] * 40_000])
    for shard, suffix in itertools.product(range(1, 1000), ("bin", "idx")):
        os.link(tmp_path / f"0.{suffix}", tmp_path / f"{shard}.{suffix}")
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")) + 32, limits[1]))
    try:
        loader = gpt_loader(tmp_path, batch_size=512, steps=4, allow=["duplicate_files"])
        assert [(batch["input_ids"] == 7).all() for batch in loader] == [True] * 4
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_metrics(tmp_path):
    (tmp_path / "chat.jsonl").write_text('{"input_ids": [1, 2, 3]}\n' * 9 + "not JSON\n")
    sources = {
        "web": jpd.sources.Megatron(path=write_corpus(tmp_path / "web", [[1, 2]] * 4)),
        "chat": jpd.sources.Json(path=tmp_path / "chat.jsonl"),
    }
    keys = {"weights": {"web": 3, "chat": 1}, "bad_records": "mask", "shuffle": False, "prefetch": 3}
    iterator = iter(causal_loader(sources, 4, "none", **keys))
    before = iterator.metrics()
    assert (before["step"], before["wait_seconds"], before["queue_depth"]) == (0, 0, 0)
    next(iterator), next(iterator)
    deadline = time.monotonic() + 60
    while (metrics := iterator.metrics())["queue_depth"] < 3 and time.monotonic() < deadline:
        time.sleep(0.01)
    assert metrics.pop("wait_seconds") > 0 and metrics.pop("bytes_read") > before["bytes_read"] > 0
    seconds = metrics.pop("seconds")
    assert seconds.pop("network") == 0 and min(seconds.values()) > 0
    assert {"disk", "scheduling", "reading and packing", "placement"} <= seconds.keys()
    assert metrics == {
        "step": 2,
        "queue_depth": 3,
        "requests": 0,
        "requests_resent": 0,
        "bad_records": 1,
        "sources": {
            "web": {"rows": 6, "epochs": 1.5, "fill": 0.5},
            "chat": {"rows": 2, "epochs": 0.2, "fill": 0.75},
        },
    }
