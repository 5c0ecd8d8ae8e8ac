import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jax_pretrain_data._src.packing.best_fit_kernels import best_fit, count_items, write_ranks


def packed(lengths, capacity, max_items=None):
    """Each bin's items, as indices into `lengths`."""
    lengths = np.array(lengths, np.int64)
    counts = np.bincount(lengths, minlength=capacity + 1)
    items = np.argsort(-lengths, kind="stable")
    moves, stops, last, _ = best_fit(counts, max_items or capacity, 0, 0)
    bins = []
    for number in range(stops.max(initial=0)):
        move = last[stops.searchsorted(number, side="right")]
        write_ranks(
            moves, move, number, np.uint64(0), False, ranks := np.empty(count_items(moves, move), np.int64)
        )
        bins.append(items[ranks].tolist())
    return bins


def textbook_loads(lengths, capacity):
    loads = []
    for length in sorted(filter(None, lengths), reverse=True):
        if fitting := [load for load in loads if load + length <= capacity]:
            loads[loads.index(max(fitting))] += length
        else:
            loads.append(length)
    return sorted(loads)


@st.composite
def problems(draw):
    capacity = draw(st.sampled_from([1, 7, 63, 64, 65, 128, 300]))
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    choices = rng.integers(0, capacity // draw(st.sampled_from([1, 2, 9])) + 1, draw(st.integers(1, 80)))
    return rng.choice(choices, draw(st.integers(0, 400))).tolist(), capacity


def test_an_item_goes_to_the_fullest_bin_with_room():
    # First fit would put the 1 with the 7.
    assert packed([7, 5, 4, 1], 10) == [[0], [1, 2, 3]]


@given(problems())
def test_bins_are_as_full_as_the_textbook_algorithm_makes_them(problem):
    lengths, capacity = problem
    loads = [sum(lengths[item] for item in items) for items in packed(lengths, capacity)]
    assert sorted(loads) == textbook_loads(lengths, capacity)


@given(problems(), st.sampled_from([None, 1, 2, 3, 12]))
def test_every_item_is_placed_once_within_both_limits(problem, max_items):
    lengths, capacity = problem
    bins = packed(lengths, capacity, max_items)
    assert sorted(item for items in bins for item in items) == np.flatnonzero(lengths).tolist()
    assert all(0 < sum(lengths[item] for item in items) <= capacity for items in bins)
    assert all(len(items) <= (max_items or capacity) for items in bins)


def fill(counts, max_items):
    capacity = len(counts) - 1
    return counts @ np.arange(capacity + 1) / capacity / best_fit(counts, max_items, 0, 0)[1][-1]


@pytest.mark.parametrize(("max_items", "least"), [(512, 0.999), (12, 0.998)])
def test_fill_on_wikipedia_lengths(wikipedia_counts, max_items, least):
    assert least <= fill(wikipedia_counts, max_items) <= 1


def test_fill_on_log_normal_lengths():
    lengths = np.random.default_rng(0).lognormal(6, 0.8, 100_000).astype(np.int64).clip(1, 4096)
    assert 0.999 <= fill(np.bincount(lengths, minlength=4097), 4096) <= 1


def test_the_plan_does_not_grow_with_the_number_of_items():
    counts = np.random.default_rng(0).integers(0, 10**10, 513)
    assert len(best_fit(counts, 512, 0, 0)[0]) < 10 * 512


@pytest.mark.parametrize("seed", range(20))
def test_items_that_need_slots_are_each_placed_once_within_all_limits(seed):
    rng = np.random.default_rng(seed)
    capacity, kinds, max_items = rng.integers(2, 150), int(rng.integers(2, 7)), int(rng.integers(1, 9))
    items = -np.sort(-rng.integers(kinds, (capacity + 1) * kinds, 200))
    moves, stops, last, _ = best_fit(
        np.bincount(items, minlength=(capacity + 1) * kinds), max_items, 0, 0, kinds
    )
    placed = []
    for number in range(stops[-1]):
        move = last[stops.searchsorted(number, side="right")]
        ranks = np.empty(count_items(moves, move), np.int64)
        write_ranks(moves, move, number, np.uint64(seed), True, ranks)
        lengths, slots = np.divmod(items[ranks], kinds)
        assert lengths.sum() <= capacity and slots.sum() < kinds and len(ranks) <= max_items
        placed += ranks.tolist()
    assert sorted(placed) == list(range(200))
