import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jax_pretrain_data._src.core.random import fold, make_key, permutation, permute_each, uniform


def test_the_shuffle_is_a_bijection_at_every_small_size():
    for size in range(1, 1100):
        assert np.array_equal(np.sort(permutation(size, make_key(size))), np.arange(size))


@pytest.mark.parametrize("size", [4**k + d for k in (6, 8, 9, 10) for d in (-1, 0, 1)])
def test_the_shuffle_is_a_bijection_around_powers_of_four(size):
    assert np.bincount(permutation(size, make_key(3)), minlength=size).tolist() == [1] * size


@given(st.integers(2**20, 2**53), st.integers(0, 2**64 - 1))
def test_huge_shuffles_stay_in_range_without_collisions(size, seed):
    indices = np.append(np.arange(500), size - 1 - np.arange(500))
    rows = permute_each(indices, size, make_key(seed), np.zeros_like(indices))
    assert len(set(rows.tolist())) == len(rows)
    assert 0 <= rows.min() <= rows.max() < size


@pytest.mark.parametrize("size", [2, 3, 5, 17, 70])
def test_each_row_is_equally_likely_in_each_place(size):
    epochs = np.arange(4000).repeat(size)
    places = np.tile(np.arange(size), 4000)
    counts = np.bincount(places * size + permute_each(places, size, make_key(0), epochs))
    chi_squared, freedom = ((counts - 4000 / size) ** 2 / (4000 / size)).sum(), size * (size - 1)
    assert chi_squared < freedom + 6 * np.sqrt(2 * freedom)


def test_neighbours_in_the_order_are_unrelated():
    order = permutation(100_000, make_key(0))
    assert abs(np.corrcoef(order[:-1], order[1:])[0, 1]) < 0.02
    assert abs(np.corrcoef(order, np.arange(len(order)))[0, 1]) < 0.02


def test_a_later_epoch_is_not_another_seeds_first():
    assert not np.array_equal(permutation(50, make_key(0), epoch=1), permutation(50, make_key(1), epoch=0))


def test_the_values_of_a_key_are_permanent():
    key = make_key(0, "web", "order")
    assert [int(key), fold(key, 7), uniform(key, 7), permutation(10, key, epoch=2).tolist()] == [
        14757068908122137113,
        1470477986631682909,
        0.07971477138490901,
        [8, 2, 0, 3, 4, 5, 1, 9, 7, 6],
    ]
