import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jax_pretrain_data as jpd
from tests.support import assert_same_batch, joined, numbered_rows


def loader(rows=50, **keys):
    return jpd.Loader(sources={"data": numbered_rows(rows)}, **keys)


def test_evaluation_pads_with_masked_rows_rather_than_repeats():
    """After https://github.com/pytorch/pytorch/issues/25162."""
    evaluation = loader(10, batch_size=8, epochs=1, shuffle=False)
    rows = joined(evaluation)
    assert len(evaluation) == 2
    assert rows["id"].tolist() == [*range(10), *[0] * 6]
    assert rows["row_mask"].tolist() == [True] * 10 + [False] * 6
    assert rows["source_ids"].tolist() == [0] * 10 + [-1] * 6
    assert [len(spans) for spans in evaluation.trace(1)] == [1, 1, 0, 0, 0, 0, 0, 0]


def test_dropping_the_only_batch_is_a_clear_error():
    """After https://github.com/axolotl-ai-cloud/axolotl/issues/3848."""
    with pytest.raises(jpd.ConfigError, match="remainder: 'drop' leaves no batch.* 1 rows.* 4"):
        loader(1, batch_size=4, epochs=1, remainder="drop")


def test_the_earlier_end_wins():
    assert len(loader(batch_size=10, epochs=1, steps=3)) == 3
    assert len(loader(batch_size=10, epochs=1, steps=30)) == 5


def test_an_endless_loader_has_no_length_and_reaches_any_step():
    endless = loader(batch_size=10, shuffle=False)
    with pytest.raises(TypeError, match="endless"):
        len(endless)
    assert endless.batch(10**12 + 1)["id"].tolist() == list(range(10, 20))


@pytest.mark.parametrize("step", [-1, 3])
@pytest.mark.parametrize("method", ["batch", "trace", "spec", "warmup_batch"])
def test_a_step_outside_the_run_is_an_index_error(method, step):
    with pytest.raises(IndexError, match="3 steps"):
        getattr(loader(batch_size=4, steps=3), method)(step)


def test_a_skip_jumps_over_batches():
    """After https://github.com/huggingface/datasets/issues/5454."""
    original, skipping = loader(batch_size=4), loader(batch_size=4, stages=[jpd.Stage(step=5, skip=3)])
    assert_same_batch(skipping.batch(4), original.batch(4))
    assert_same_batch(skipping.batch(5), original.batch(8))


stages = st.dictionaries(
    st.integers(0, 8), st.tuples(st.none() | st.integers(1, 9), st.integers(0, 2)), max_size=3
).map(
    lambda plan: [jpd.Stage(step=s, batch_size=size, skip=skip) for s, (size, skip) in sorted(plan.items())]
)


@given(stages, st.integers(1, 9), st.integers(30, 60), st.sampled_from(["pad", "drop"]))
def test_stages_cut_one_stream_of_rows_and_the_length_is_exact(stages, size, rows, remainder):
    run = loader(rows, batch_size=size, stages=stages, epochs=2, remainder=remainder)
    stream, expected = loader(rows, batch_size=2 * rows).batch(0)["id"].tolist(), []
    while True:
        for stage in stages:
            if stage.step == len(expected):
                size = stage.batch_size or size
                del stream[: stage.skip * size]
        if len(stream) < (size if remainder == "drop" else 1):
            break
        expected.append(stream[:size])
        del stream[:size]
    assert [batch["id"][batch["row_mask"]].tolist() for batch in run] == expected
    assert len(run) == len(expected)


def test_accumulation_only_reshapes_and_can_change_in_a_stage():
    stage = jpd.Stage(step=1, batch_size=12, accumulation_steps=3)
    run = loader(batch_size=8, accumulation_steps=2, stages=[stage], shuffle=False)
    assert run.batch(0)["id"].tolist() == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert np.array_equal(run.batch(1)["id"], np.arange(8, 20).reshape(3, 4))
    assert run.spec(1)["row_mask"].shape == run.warmup_batch(1)["row_mask"].shape == (3, 4)


def test_restating_the_weights_changes_nothing():
    keys = {"sources": {"a": numbered_rows(9), "b": numbered_rows(9)}, "weights": {"a": 0.7, "b": 0.3}}
    restated = jpd.Loader(**keys, batch_size=3, stages=[jpd.Stage(step=1, weights={"a": 7, "b": 3})])
    assert_same_batch(restated.batch(2), jpd.Loader(**keys, batch_size=3).batch(2))
