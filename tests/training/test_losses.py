"""A real transformer learns the same from a batch however it is packed, laid out, sharded or accumulated."""

import jax
import numpy as np
import pytest

from tests.support import causal_loader
from tests.training.support import (
    LAYOUTS,
    assert_close,
    conversations,
    gradients,
    packed_batch,
    sharding_of,
    tiny_model,
    unpacked_batch,
)
from training.losses import contrast, tally
from training.task import Task

forward = jax.jit(lambda model, batch: model(batch))


@pytest.fixture(scope="module")
def model():
    return tiny_model()


@pytest.fixture(scope="module")
def sharding():
    return sharding_of(np.reshape(jax.devices(), (2, 4)))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_packed_rows_give_the_loss_and_gradients_of_their_records_alone(model, sharding, layout):
    packed = packed_batch(conversations(), layout, sharding)
    assert packed["segment_ids"].max() > 1
    assert_close(gradients(model, packed), gradients(model, unpacked_batch(conversations())))


def test_that_comparison_notices_attention_across_records(model, sharding):
    packed = packed_batch(conversations(), None, sharding)
    merged = jax.device_put(np.minimum(packed["segment_ids"], 1), sharding)
    with pytest.raises(AssertionError):
        assert_close(gradients(model, packed | {"segment_ids": merged}), gradients(model, packed))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_changing_a_record_leaves_its_neighbours_logits_alone(model, sharding, layout):
    records = conversations()
    changed = [*records[:2], {"input_ids": [63] * 5, "labels": [63] * 5}, *records[3:]]
    before, after = (packed_batch(one, layout, sharding) for one in (records, changed))
    (row, column), *_ = np.argwhere(before["input_ids"] != after["input_ids"])
    segments = np.asarray(before["segment_ids"])
    in_record = (np.arange(4) == row)[:, None] & (segments == segments[row, column])
    assert (segments[row] > 0).sum() > in_record.sum() == 5
    moved = np.any(forward(model, before)["token"] != forward(model, after)["token"], axis=-1)
    np.testing.assert_array_equal(moved, in_record)


def test_a_causal_model_does_not_see_later_tokens(model, sharding):
    batch = packed_batch(conversations(), "zigzag", sharding)
    is_late = np.asarray(batch["positions"]) >= 4
    changed = batch | {"input_ids": jax.device_put(np.where(is_late, 0, batch["input_ids"]), sharding)}
    moved = np.any(forward(model, batch)["token"] != forward(model, changed)["token"], axis=-1)
    np.testing.assert_array_equal(moved, is_late)


def test_the_divisor_counts_the_labels_of_all_shards_and_accumulation_steps(model, sharding):
    five, one = {"input_ids": [1, 2, 3, 4, 5, 6]}, {"input_ids": [7, 8]}
    alone = [gradients(model, unpacked_batch([record]))[0] for record in (five, one)]
    expected = jax.tree.map(lambda a, b: (5 * np.asarray(a) + np.asarray(b)) / 6, *alone)
    # Each record lands on a shard, and then in an accumulation step, of its own.
    records = [five, {"input_ids": [9]}, one, {"input_ids": [9]}]
    for keys in ({"sharding": sharding}, {"accumulation_steps": 2}):
        grads, tallies = gradients(model, causal_loader(records, 16, "none", shuffle=False, **keys).batch(0))
        assert tallies["token"].weight == 6
        assert_close(grads, expected)


def test_sequence_shards_without_a_label_do_no_harm(model, sharding):
    record = {"input_ids": list(range(1, 9)), "labels": [-100] * 6 + [7, 8]}
    batch = packed_batch([record], None, sharding)
    assert np.asarray(batch["loss_weights"]).reshape(4, 4, 4).sum((0, 2)).tolist() == [0, 2, 0, 0]
    assert_close(gradients(model, batch), gradients(model, unpacked_batch([record])))


def test_a_batch_without_a_label_gives_zero(model):
    batch = unpacked_batch(conversations())
    batch["loss_weights"] = np.zeros_like(batch["loss_weights"])
    assert not any(np.any(leaf) for leaf in jax.tree.leaves(gradients(model, batch)))


def test_each_segment_of_a_packed_row_gets_its_own_next_sentence_prediction():
    def batch(ids, segments, positions, labels):
        fields = {"input_ids": ids, "targets": ids, "segment_ids": segments, "positions": positions}
        fields |= {"next_sentence_labels": labels, "row_mask": [True] * len(ids)}
        fields |= {"token_type_ids": np.equal(positions, 2).astype(int), "loss_weights": np.sign(ids) * 1.0}
        return {name: np.array(field) for name, field in fields.items()}

    packed = batch([[1, 2, 3, 1, 5, 0]], [[1, 1, 1, 2, 2, 0]], [[0, 1, 2, 0, 1, 0]], [[1, 0, -1]])
    alone = batch([[1, 2, 3], [1, 5, 0]], [[1, 1, 1], [1, 1, 0]], [[0, 1, 2], [0, 1, 0]], [[1], [0]])
    model = tiny_model(Task("masked", 64, next_sentence=True))
    tallies = jax.jit(tally)(model, packed)
    assert tallies["next_sentence"].weight == 2
    assert_close(tallies, jax.jit(tally)(model, alone))


def test_rows_of_one_class_are_positives_but_class_zero_and_filler_rows_are_not():
    chances = np.array(
        [
            [0.1, 0.6, 0.2, 0.1, 9],
            [0.6, 0.2, 0.1, 0.1, 9],
            [0.2, 0.1, 0.3, 0.4, 9],
            [0.1, 0.1, 0.4, 0.4, 9],
            [9, 9, 9, 9, 9],
        ]
    )
    batch = {"class_ids": np.array([7, 7, 0, 0, 7]), "row_mask": np.arange(5) < 4}
    loss, correct = jax.jit(contrast)(np.log(chances), batch)
    assert_close(loss[:4], -np.log([(0.1 * 0.6) ** 0.5, (0.6 * 0.2) ** 0.5, 0.3, 0.4]))
    assert correct[:3].tolist() == [True, True, False]


def test_a_missing_caption_and_padding_do_not_reach_the_image_text_model():
    rng, model = np.random.default_rng(0), tiny_model(Task("contrastive", 64))
    real = np.arange(4) < np.array([[4, 2], [3, 0]])[..., None]
    batch = {
        "images": rng.integers(256, size=(2, 20, 20, 3), dtype=np.uint8),
        "segment_ids": real.astype(int),
    }
    ids = rng.integers(1, 64, real.shape)
    same, padded, other = (
        forward(model, batch | {"input_ids": one})["contrastive"] for one in (ids, ids * real, ids * ~real)
    )
    np.testing.assert_array_equal(same, padded)
    assert (same != other).all()
