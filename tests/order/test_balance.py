import hashlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jax_pretrain_data._src.order.balance import balance


def loads(work, order, size):
    return work[order].reshape(-1, size).sum(axis=1)


@given(st.integers(1, 9), st.integers(1, 9), st.sampled_from([1, 2, 100, 2**48]), st.integers(0, 2**32))
def test_it_permutes_the_rows_and_leaves_a_gap_of_at_most_one_row(count, size, limit, seed):
    work = np.random.default_rng(seed).integers(0, limit, count * size)
    order = balance(work, size)
    assert sorted(order) == list(range(len(work)))
    assert np.ptp(loads(work, order, size)) <= np.ptp(work)


def test_swaps_mend_what_dealing_leaves():
    # Dealing alone gives 3 + 2 + 2 and 3 + 2 + 0.
    work = np.array([3, 3, 2, 2, 2, 0])
    assert loads(work, balance(work, 3), 3).tolist() == [6, 6]


@pytest.mark.parametrize("power", [1, 2])
def test_the_heaviest_of_64_micro_batches_of_wikipedia_is_within_a_percent(wikipedia_counts, power):
    lengths = np.random.default_rng(0).choice(513, (200, 512), p=wikipedia_counts / wikipedia_counts.sum())
    excess = [loads(work, balance(work, 8), 8).max() * 64 / work.sum() - 1 for work in lengths**power]
    assert np.mean(excess) < 0.01


@pytest.mark.parametrize(("limit", "expected"), [(5, "d66f5664c84b"), (4096, "1dc4b4ccb278")])
def test_the_order_is_release_1s(limit, expected):
    work = (np.arange(2048) ** 3 % 1_000_003 % limit) ** 2
    assert hashlib.sha256(balance(work, 256).tobytes()).hexdigest()[:12] == expected
