from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jax_pretrain_data as jpd
from jax_pretrain_data._src.order.mixture import Interleaved, lowest_terms
from tests.support import assert_same_batch, causal_loader, joined, numbered_rows

weight_lists = st.lists(st.floats(1e-6, 1e3) | st.integers(1, 10**12), min_size=1, max_size=40)


def mixture(weights):
    named = {f"s{i:02}": weight for i, weight in enumerate(weights)}
    return Interleaved(lowest_terms(named), {name: i for i, name in enumerate(named)})


@given(weight_lists, st.sampled_from([0, 10**6, 2**52]))
def test_each_source_stays_within_two_rows_of_its_share_and_skips_none(weights, start):
    mixed = mixture(weights)
    sources, draws = mixed.deal(np.arange(start, start + 300))
    counts, exact = mixed.counts(start).tolist(), [Fraction(str(weight)) for weight in weights]
    for position, (source, draw) in enumerate(zip(sources, draws, strict=True), start + 1):
        assert draw == counts[source]
        counts[source] += 1
        if position % 10 == 0:
            total = sum(exact)
            assert all(abs(n - position * w / total) < 2 for n, w in zip(counts, exact, strict=True))
    assert counts == mixed.counts(start + 300).tolist()


@given(weight_lists)
def test_weights_in_lowest_terms_can_be_written_back_into_a_config(weights):
    reduced = lowest_terms({str(i): weight for i, weight in enumerate(weights)})
    assert lowest_terms(reduced) == reduced


@pytest.mark.parametrize("tiny", [1e-3, 1e-7, 1e-12])
def test_a_tiny_weight_is_not_rounded_away(tiny):
    assert mixture([1, tiny]).counts(round(10 / tiny))[1] == 10


def test_new_weights_carry_each_source_on_without_gaps_or_repeats():
    """After https://github.com/NVIDIA/Megatron-LM/issues/457."""
    rows = joined(
        jpd.Loader(
            sources={"a": numbered_rows(200), "b": numbered_rows(200)},
            weights={"a": 1, "b": 1},
            stages=[jpd.Stage(step=10, weights={"a": 2, "b": 1})],
            batch_size=10,
            steps=19,
            shuffle=False,
        )
    )
    assert rows["id"][rows["source_ids"] == 0].tolist() == list(range(110))
    assert rows["id"][rows["source_ids"] == 1].tolist() == list(range(80))


def test_weights_are_shares_of_tokens_not_of_documents():
    """After https://github.com/NVIDIA/Megatron-Energon/issues/212."""
    sources = {"short": [[1] * 4] * 500, "long": [[2] * 40] * 500}
    rows = joined(causal_loader(sources, 32, weights={"short": 1, "long": 1}, steps=20, batch_size=50))
    assert (rows["input_ids"] == 1).sum() / (rows["input_ids"] > 0).sum() == pytest.approx(0.5, abs=0.005)


def test_a_source_that_runs_out_starts_its_own_next_epoch_in_a_new_order():
    sources = {"small": numbered_rows(10), "large": numbered_rows(100), "unused": numbered_rows(5)}
    rows = joined(
        jpd.Loader(sources=sources, weights={"small": 1, "large": 1, "unused": 0}, batch_size=10, steps=4)
    )
    first, second = rows["id"][rows["source_ids"] == 0].reshape(2, 10).tolist()
    assert sorted(first) == sorted(second) == list(range(10))
    assert first != second
    assert 2 not in rows["source_ids"]


@given(st.lists(st.integers(1, 30), min_size=1, max_size=6), st.integers(1, 3), st.booleans())
def test_epochs_give_every_row_of_every_source_exactly_that_often(sizes, epochs, shuffle):
    sources = {f"s{i}": numbered_rows(size) for i, size in enumerate(sizes)}
    rows = joined(jpd.Loader(sources=sources, epochs=epochs, batch_size=7, shuffle=shuffle))
    seen = list(zip(rows["source_ids"][rows["row_mask"]], rows["id"][rows["row_mask"]], strict=True))
    stored = [(source, row) for source, size in enumerate(sizes) for row in range(size)]
    assert sorted(seen) == sorted(stored * epochs)
    assert shuffle or seen == stored * epochs


def test_the_order_of_sources_in_the_config_changes_only_source_ids():
    a, b = numbered_rows(20), numbered_rows(20, first=100)
    one, other = (jpd.Loader(sources=s, batch_size=16).batch(1) for s in ({"a": a, "b": b}, {"b": b, "a": a}))
    assert_same_batch(one, other | {"source_ids": 1 - other["source_ids"]})


def test_sources_with_rows_of_another_form_are_refused():
    with pytest.raises(jpd.ConfigError, match=r"'id' is int32\[\] in 'a', but int32\[2\] in 'b'"):
        jpd.Loader(sources={"a": numbered_rows(3), "b": [{"id": [1, 2]}]}, batch_size=2)
