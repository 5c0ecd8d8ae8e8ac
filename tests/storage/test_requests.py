"""What a start and a step ask of a bucket."""

import numpy as np
import pytest

from tests.corpus.support import as_if_large, loader, write_source
from tests.support import assert_same_batch

pytestmark = pytest.mark.xdist_group("emulators")


@pytest.fixture(params=["<u2", "json"])
def source(request, s3, proxy, tmp_path):
    """Makes loaders of one source on the disk or, with `remote`, with data and cache in the bucket."""
    rng = np.random.default_rng(0)
    files = [[rng.integers(1, 999, rng.integers(1, 80)) for _ in range(600)] for _ in range(4)]
    local = write_source(tmp_path / "data", request.param, files)
    s3.upload(tmp_path / "data")
    bucket = {"storage": s3.storage(proxy.port), "cache_dir": f"{s3.url}/cache"}

    def make(remote, method="concat", names="a", **own):
        keys = local | own | ({"path": f"{s3.url}/data"} if remote else {})
        return loader(dict.fromkeys(names, keys), method, batch_size=32, **(bucket if remote else {}))

    with as_if_large(page=256, pieces_a_part=1 << 20):
        yield make


@pytest.mark.parametrize("method", ["concat", "best_fit"])
def test_a_start_makes_few_requests_and_none_for_data(source, proxy, method):
    source(True, method)
    proxy.requests.clear()
    source(True, method)
    assert len(proxy.requests) <= 10
    assert not [one for one in proxy.requests if "/data/" in one or "/tokens/" in one]


def test_a_row_costs_a_page_and_its_tokens(source, proxy):
    source(True)
    remote = source(True)
    proxy.requests.clear()
    assert_same_batch(remote.batch(0), source(False).batch(0))
    assert len(proxy.requests) <= 2 * 32 and not [one for one in proxy.requests if one.startswith("HEAD")]


@pytest.mark.parametrize("method", ["concat", "best_fit"])
def test_a_selection_keeps_a_start_short_and_costs_a_row_one_request_more(source, proxy, method):
    keys = {"sample": [0, 0.5], "lengths": {"min": 20}}
    source(True, method, **keys)
    proxy.requests.clear()
    remote = source(True, method, **keys)
    assert len(proxy.requests) <= 10
    assert not [one for one in proxy.requests if "/data/" in one or "/kept-records/" in one]
    remote.batch(0)
    proxy.requests.clear()
    assert_same_batch(remote.batch(1), source(False, method, **keys).batch(1))
    requests = len(proxy.requests)  # before the trace makes its own
    assert requests <= 32 + 2 * sum(map(len, remote.trace(1)))


@pytest.mark.parametrize("sample", [None, [0, 0.5]], ids=["all", "half"])
def test_shuffled_documents_cost_two_requests_a_row_and_one_each(source, proxy, sample):
    keys = {"sample": sample, "packing": {"shuffle_documents": True}}
    source(True, **keys)
    proxy.requests.clear()
    remote = source(True, **keys)
    assert len(proxy.requests) <= 10 and not [one for one in proxy.requests if "-documents/" in one]
    remote.batch(0)
    proxy.requests.clear()
    assert_same_batch(remote.batch(10**9), source(False, **keys).batch(10**9))
    in_table, requests = sum("/shuffled-documents/" in one for one in proxy.requests), len(proxy.requests)
    assert 0 < in_table <= 2 * 32 and not [one for one in proxy.requests if "/kept-records/" in one]
    assert requests - in_table <= sum(map(len, remote.trace(10**9)))


@pytest.mark.parametrize("method", ["concat", "best_fit"])
@pytest.mark.parametrize("sample", [None, [0, 0.5]], ids=["all", "half"])
def test_a_window_is_read_in_large_ranges(source, proxy, method, sample):
    source(True, method, shuffle_window=500, sample=sample)
    remote, local = (source(where, method, shuffle_window=500, sample=sample) for where in (True, False))
    proxy.requests.clear()
    for step in range(20):
        assert_same_batch(remote.batch(step), local.batch(step))
    assert len(proxy.requests) < 0.1 * 20 * 32


def test_sources_that_open_at_once_are_still_built_where_they_must_be(source):
    assert_same_batch(source(True, "best_fit", "abcd").batch(1), source(False, "best_fit", "abcd").batch(1))
