import jax
import numpy as np
import pytest
from jax.sharding import AxisType

import jax_pretrain_data as jpd
from jax_pretrain_data.attention import lengths_and_offsets, natural_order, segment_starts
from tests.integrations.attention_support import LAYOUTS, random_rows, sharding_of

LENGTH, SEGMENTS = 32, 20


def all_three(batch):
    return natural_order(batch), segment_starts(batch), *lengths_and_offsets(batch, SEGMENTS)


def assert_describes(found, batch, plain):
    """`plain` is the batch without a layout."""
    columns, starts, lengths, offsets = map(np.asarray, found)
    assert {array.dtype for array in (columns, starts, lengths, offsets)} == {np.dtype(np.int32)}
    for row, ids in enumerate(plain["segment_ids"].tolist()):
        assert sorted(columns[row]) == list(range(LENGTH))
        assert (plain["input_ids"][row, columns[row]] == np.asarray(batch["input_ids"])[row]).all()
        assert starts[row].tolist() == [ids.index(ids[column]) for column in columns[row]]
        numbers = range(1, max(ids) + 1)
        unused = [-1] * (SEGMENTS - len(numbers))
        assert lengths[row].tolist() == [*map(ids.count, numbers), *unused]
        assert offsets[row].tolist() == [*map(ids.index, numbers), *unused, -1]


@pytest.mark.parametrize("axis_type", [None, AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("jit", [False, True])
def test_they_describe_the_rows_before_any_layout(axis_type, jit):
    sharding = axis_type and sharding_of((2, 2), axis_type=axis_type)
    function = jax.jit(all_three) if jit else all_three
    for seed in range(6):
        method = ("best_fit", "concat", "none")[seed % 3]
        for layout in LAYOUTS:
            batch = random_rows(seed, layout, LENGTH, sharding, method)
            found = function(batch)
            assert_describes(found, batch, random_rows(seed, None, LENGTH, None, method))
    if axis_type == AxisType.Explicit:
        assert found[0].sharding == found[1].sharding == batch["segment_ids"].sharding


def test_starts_and_columns_give_the_dense_mask_of_real_tokens():
    batch = random_rows(1, "document_zigzag", LENGTH, rows=8)
    columns, starts = natural_order(batch), segment_starts(batch)
    mask = (starts[..., None] <= columns[:, None]) & (columns[:, None] <= columns[..., None])
    real = batch["segment_ids"] > 0
    assert (mask[real] == jpd.attention_mask(batch)[:, 0][real]).all()


def test_accumulation_steps_filler_and_more_places_than_tokens():
    batch = {"segment_ids": np.array([[[1, 2]], [[0, 0]]]), "positions": np.zeros((2, 1, 2), int)}
    lengths, offsets = lengths_and_offsets(batch, 3)
    assert lengths.tolist() == [[[1, 1, -1]], [[-1, -1, -1]]]
    assert offsets.tolist() == [[[0, 1, -1, -1]], [[-1, -1, -1, -1]]]


@pytest.mark.parametrize("axis_type", [None, AxisType.Auto, AxisType.Explicit])
def test_too_many_segments_raise_also_under_jit(axis_type):
    batch = {"segment_ids": np.array([[1, 1, 1, 1], [1, 2, 3, 0]]), "positions": np.zeros((2, 4), int)}
    batch = jax.device_put(batch, axis_type and sharding_of((1, 1), axis_type=axis_type))
    compiled = jax.jit(lengths_and_offsets, static_argnums=1)
    assert compiled(batch, 3)[0].tolist() == [[4, -1, -1], [1, 1, 1]]
    with pytest.raises(jpd.ConfigError, match="max_segments: it is 2, but a row has 3 segments"):
        lengths_and_offsets(batch, 2)
    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match="but a row has 3 segments"):
        jax.block_until_ready(compiled(batch, 2))


@pytest.mark.parametrize("count", [0, None, 2.0, True])
def test_max_segments_must_be_a_count(count):
    with pytest.raises(jpd.ConfigError, match="max_segments: got"):
        lengths_and_offsets(random_rows(0, None, LENGTH), count)


def test_renamed_fields_are_asked_for():
    with pytest.raises(jpd.ConfigError, match="it lacks segment_ids and positions"):
        natural_order({"inputs_segmentation": np.ones((1, 4))})
