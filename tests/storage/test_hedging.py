"""Slow requests are sent again."""

import asyncio
import itertools
import pickle

import pytest

from jax_pretrain_data._src.storage.file import Traffic
from jax_pretrain_data._src.storage.remote import hedging
from tests.storage.proxy import Answer
from tests.storage.support import filesystem, gpt_loader, write_shards
from tests.support import assert_same_batch

pytestmark = pytest.mark.xdist_group("emulators")


@pytest.fixture(autouse=True)
def hasty(short_pauses, limits, monkeypatch):
    limits(least_seconds_to_resend=0.001)
    monkeypatch.setattr(hedging, "_FIRST_PATIENCE", 0.001)


def answers(*outcomes):
    """A request whose tries end, one after another, after these seconds and with these results."""
    waiting = iter(outcomes)

    def request():
        return answer(*next(waiting))

    async def answer(seconds, result):
        await asyncio.sleep(seconds)
        if isinstance(result, Exception):
            raise result
        return result

    return request


def test_requests_that_hang_are_overtaken_and_no_batch_changes(s3, proxy, tmp_path, monkeypatch):
    monkeypatch.setattr(hedging, "_FIRST_PATIENCE", 0.5)
    data = write_shards(tmp_path)
    # Without a copy, a stalled request would be an error.
    storage = s3.storage(proxy.port, retries=0, timeout=20)
    batches = iter(gpt_loader(s3.upload(data), storage=storage, steps=3, threads=0))
    file = filesystem(storage)
    proxy.spoil("stall")
    assert file.file(s3.put("a", b"abc")).size == 3 and proxy.faults == ["stall"]
    proxy.spoil(None, "stall")
    for actual, expected in zip(batches, gpt_loader(data, steps=3), strict=True):
        assert_same_batch(actual, expected)
    metrics = batches.metrics()
    assert len(proxy.faults) == 2 and 1 <= metrics["requests_resent"] < metrics["requests"]
    assert metrics["seconds"]["network"] > 0


def test_a_store_that_throttles_gets_no_copies(s3, proxy, limits):
    limits(least_seconds_to_resend=1000)
    file = filesystem(s3.storage(proxy.port, retries=1, timeout=1)).file(s3.put("a", b"a"))
    proxy.spoil(Answer(429))
    file.read(0, 1)
    limits(least_seconds_to_resend=0.001)
    proxy.spoil("stall")
    assert file.read(0, 1) == b"a" and file.traffic.requests_resent == 0
    copy = pickle.loads(pickle.dumps(file))  # It knows nothing of the refusal.
    proxy.spoil("stall")
    assert copy.read(0, 1) == b"a" and copy.traffic.requests_resent > 0


def test_the_first_answer_wins_and_only_the_originals_failure_counts():
    def run(*outcomes):
        return hedging.Hedger(Traffic(), lambda: False).run(answers(*outcomes, *[(60, "late")] * 2), 1)

    assert run((60, "original"), (0, "copy")) == "copy"
    assert run((60, "original"), (60, "copy"), (0, "second copy")) == "second copy"
    assert run((0.05, "original"), (0, OSError())) == "original"
    with pytest.raises(KeyError):
        run((0.05, KeyError()))


def test_copies_are_capped_when_every_request_is_slow(monkeypatch):
    monkeypatch.setattr(hedging, "_SAMPLES_PER_UPDATE", 10**6)
    hedger = hedging.Hedger(traffic := Traffic(), lambda: False)
    for _ in range(100):
        hedger.run(answers(*itertools.repeat((0.005, None), 3)), 1)
    assert 16 <= traffic.requests_resent <= 16 + 4


@pytest.mark.parametrize(
    ("seconds", "patience"), [([0.03] * 128, 0.06), ([0.01] * 124 + [0.2, 0.3, 0.4, 10], 0.3)]
)
def test_a_copy_is_due_when_all_but_the_slowest_requests_have_been_answered(seconds, patience):
    latencies = hedging._Latencies()
    for one in seconds:
        latencies.add(one)
    assert latencies.patience == patience
