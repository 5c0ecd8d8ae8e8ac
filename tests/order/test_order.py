"""Windows and lanes."""

import types

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jax_pretrain_data as jpd
from jax_pretrain_data._src.core.counting import running_total
from jax_pretrain_data._src.corpus.context import Context
from jax_pretrain_data._src.corpus.selection import Locality, Selection
from jax_pretrain_data._src.order.shuffle import order_of
from tests.support import assert_same_batch, host_rows, joined, numbered_documents, write_corpus


class Blocks:
    """As much of `Rows` as an order asks for."""

    own_order = token_blocks = None

    def __init__(self, sizes, window, lanes=1, **context):
        self.locality = Locality(running_total(sizes), window, lanes)
        self.context = Context(**{"shuffle": True} | context)

    def __len__(self):
        return int(self.locality.blocks[-1])

    def of(self, picks):
        """The epoch and block of each row."""
        blocks = self.locality.blocks.searchsorted(picks.rows, side="right") - 1
        return set(zip(picks.epochs.tolist(), blocks.tolist(), strict=True))


def pick(order, draws):
    return order.pick(np.arange(len(draws)), np.asarray(draws), np.zeros(len(draws), np.int64))


SIZES = st.lists(st.integers(1, 40), min_size=1, max_size=30)


def test_the_order_is_permanent():
    epochs = pick(order_of(Blocks([3] * 4, window=3, lanes=2)), range(24)).rows.reshape(2, 12)
    assert epochs.tolist() == [[4, 7, 3, 8, 5, 6, 11, 0, 9, 2, 10, 1], [9, 1, 10, 0, 11, 2, 7, 5, 6, 3, 8, 4]]


@given(SIZES, st.integers(1, 200), st.integers(1, 20), st.sampled_from([0, 10**9]))
def test_each_row_comes_once_an_epoch(sizes, window, lanes, epoch):
    order, size = order_of(Blocks(sizes, window, lanes)), sum(sizes)
    draws = np.arange(2 * size) + epoch * size
    picks = pick(order, draws)
    assert np.sort(picks.rows.reshape(2, size)).tolist() == [list(range(size))] * 2
    assert picks.epochs.tolist() == [epoch] * size + [epoch + 1] * size
    assert pick(order, draws[::-3]).rows.tolist() == picks.rows[::-3].tolist()


@given(SIZES, st.integers(1, 200), st.integers(1, 20), st.integers(0, 3))
def test_lanes_share_blocks_only_at_their_ends(sizes, window, lanes, epoch):
    rows = Blocks(sizes, window, lanes)
    order, draws = order_of(rows), np.arange(len(rows)) + epoch * len(rows)
    touched = [rows.of(pick(order, draws[draws % order.lanes == lane])) for lane in range(order.lanes)]
    assert sum(map(len, touched)) < len(sizes) + order.lanes


@given(SIZES, st.integers(1, 200), st.integers(1, 6), st.booleans())
def test_a_lane_announces_the_blocks_that_it_goes_on_to_read_and_no_others(sizes, window, lanes, shuffle):
    rows = Blocks(sizes, window, lanes, shuffle=shuffle)
    order, announced, read = order_of(rows, epochs=3), set(), set()
    for turn, draw in enumerate(range(order.lanes - 1, 3 * len(rows), order.lanes)):
        read |= rows.of(pick(order, [draw]))
        assert not turn or read <= announced
        if upcoming := order.upcoming(np.array([draw])):
            announced |= rows.of(upcoming)
    assert announced == read


def test_a_window_mixes_its_blocks_and_no_more():
    rows = Blocks([100] * 100, window=1000)
    first, second = (pick(order_of(rows), range(start, start + 1000)) for start in (0, 10_000))
    assert len(rows.of(first)) == len(rows.of(pick(order_of(rows), range(100)))) == 10
    assert np.mean(np.abs(np.diff(first.rows)) == 1) < 0.02
    assert set(first.rows // 100) != set(second.rows // 100)
    assert (
        pick(order_of(Blocks([100] * 100, 1000, seed=1)), range(9)).rows.tolist() != first.rows[:9].tolist()
    )


def test_the_last_window_is_not_left_short():
    rows = Blocks([1] * 1001, window=1000)
    assert len(order_of(rows, epochs=1).upcoming(np.array([1000])).rows) == 500


def test_without_shuffling_windows_and_lanes_change_nothing():
    order = order_of(Blocks([3, 4], window=2, lanes=3, shuffle=False))
    assert order.lanes == 1 and pick(order, range(9)).rows.tolist() == [0, 1, 2, 3, 4, 5, 6, 0, 1]


def test_a_selection_clips_stored_blocks_and_bounds_its_own():
    stored, none = (
        types.SimpleNamespace(blocks=np.array([0, 10, 10, 20, 30])),
        types.SimpleNamespace(blocks=None),
    )
    assert Selection(range(5, 22), window=8).blocks(stored).tolist() == [5, 10, 20, 22]
    assert Selection(range(5, 12), window=96, lanes=2).blocks(none).tolist() == [5, 8, 11, 12]
    assert len(Selection(range(10**10), window=16).blocks(none)) <= 2**20 + 1


PACKINGS = [
    {"method": "concat"},
    {"method": "best_fit", "overlong": "split"},
    {"method": "best_fit", "overlong": "drop", "max_segments": 2},
    {"method": "none", "overlong": "split"},
    {"method": "none", "overlong": "drop"},
]


@pytest.mark.parametrize("packing", PACKINGS, ids=lambda keys: "-".join(map(str, keys.values())))
@settings(max_examples=20)
@given(
    st.lists(st.integers(0, 12), max_size=40),
    st.none() | st.integers(1, 60),
    st.integers(1, 9),
    st.integers(0, 3),
)
def test_each_token_comes_once_an_epoch_with_every_packer(
    tmp_path_factory, packing, lengths, window, lanes, skipped
):
    documents = numbered_documents([2] * 4 + lengths)
    path = write_corpus(tmp_path_factory.mktemp("corpus") / "a", documents)
    source = jpd.sources.Megatron(
        path=path, records=(skipped, 99), shuffle_window=window, shuffle_lanes=lanes
    )
    keys = {"sources": {"a": source}, "packing": {"length": 8, **packing}, "threads": 0}
    rows = len(jpd.Loader(**keys, batch_size=1, epochs=1))
    kept = [one for one in documents[skipped:] if len(one) <= 8 or packing.get("overlong") != "drop"]
    for batch in jpd.Loader(**keys, batch_size=rows, epochs=2):
        assert sorted(batch["input_ids"][batch["segment_ids"] > 0]) == [
            token for one in kept for token in one
        ]


@pytest.mark.parametrize("records", [1024, 1021])
def test_each_slice_of_the_batch_stays_within_its_own_blocks(tmp_path, records):
    path = write_corpus(tmp_path / "a", numbered_documents([1] * records))
    source = jpd.sources.Megatron(path=path, shuffle_window=512, shuffle_lanes=4)  # blocks of 8 records
    loader = jpd.Loader(
        sources={"a": source}, packing={"method": "none", "length": 1}, batch_size=16, epochs=2
    )
    ids = joined(loader)["input_ids"].reshape(-1, 4, 4)
    for epoch in (ids[:63], ids[64:127]):
        assert sum(len(np.unique((epoch[:, host] - 1) // 8)) for host in range(4)) < 128 + 4
    share = {name: field[4:8] for name, field in loader.batch(5).items()}
    assert_same_batch(host_rows(loader, 5, np.arange(4, 8)), share)
