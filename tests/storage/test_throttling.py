"""A store that asks for fewer requests, as when a pod restarts."""

import collections
import concurrent.futures
import contextlib
import random
import threading
import time
import types

import pytest

from jax_pretrain_data._src.storage import retry
from tests.storage.proxy import Answer
from tests.storage.support import cached_loader, filesystem, write_shards
from tests.support import assert_same_batch

pytestmark = pytest.mark.xdist_group("emulators")

SLOW_DOWN = Answer(503, b"<Error><Code>SlowDown</Code></Error>")
REFUSALS = {
    "GCS": Answer(429),
    "S3": SLOW_DOWN,
    "Azure": Answer(503, b"<Error><Code>ServerBusy</Code></Error>"),
}


@pytest.mark.parametrize("store", REFUSALS)
def test_a_start_rides_out_more_refusals_than_retries(s3, proxy, tmp_path, store):
    data, keys = write_shards(tmp_path), {"cache_dir": f"{s3.url}/cache", "batch_size": 2}
    url, tries = s3.upload(data), collections.Counter()
    cached_loader(url, storage=s3.storage(), **keys).batch(0)

    def refuse_at_first(request):
        tries[key := (request.command, request.path)] += 1
        return REFUSALS[store] if tries[key] <= 3 else None

    proxy.fault = refuse_at_first
    loader = cached_loader(url, storage=s3.storage(proxy.port, retries=1), cache="require", **keys)
    assert_same_batch(loader.batch(0), cached_loader(data, batch_size=2).batch(0))
    assert max(tries.values()) > 3


def test_pauses_are_spread_from_none_up_and_last_minutes(s3, proxy, monkeypatch, limits):
    file, pauses = filesystem(s3.storage(proxy.port)).file(s3.put("a", b"a")), []
    limits(first_retry_pause=0.1)
    monkeypatch.setattr(retry, "_jitter", random.Random(0))
    reader = threading.current_thread()

    def sleep(seconds):  # The watchdog of stalls sleeps on this clock too.
        (pauses.append if threading.current_thread() is reader else time.sleep)(seconds)

    clock = types.SimpleNamespace(sleep=sleep, monotonic=lambda: time.monotonic() + sum(pauses))
    monkeypatch.setattr(retry, "time", clock)
    proxy.fault = lambda request: SLOW_DOWN
    with pytest.raises(OSError, match=r"503 .* SlowDown, after \d+ retries"):
        file.read(0, 1)
    assert 500 < sum(pauses) < 630 and min(pauses[10:]) < 5 < 25 < max(pauses) < 30


def test_fewer_requests_are_in_flight_until_the_store_recovers(s3, proxy, limits):
    limits(requests_in_flight=8)
    file = filesystem(s3.storage(proxy.port)).file(s3.put("a", b"a"))

    def can_overlap(count, patience):
        together = threading.Barrier(count, timeout=patience)

        def hold(request):
            with contextlib.suppress(threading.BrokenBarrierError):
                together.wait()

        proxy.fault = hold
        with concurrent.futures.ThreadPoolExecutor(count) as pool:
            assert list(pool.map(file.read, [0] * count, [1] * count)) == [b"a"] * count
        return not together.broken

    assert can_overlap(8, patience=25)
    proxy.spoil(*[SLOW_DOWN] * 4)
    file.read(0, 1)
    assert not can_overlap(3, patience=0.3)
    for _ in range(32):
        file.read(0, 1)
    assert can_overlap(8, patience=25)
