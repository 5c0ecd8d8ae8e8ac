"""`micro_batch.regroup`. The oracle of tests/corpus/selecting tries it with the other keys."""

import json

import numpy as np
import pytest
import yaml

import jax_pretrain_data as jpd
from tests.support import assert_same_batch, joined, numbered_documents, state_after

DOCUMENTS = numbered_documents(np.random.default_rng(0).integers(1, 9, 103).tolist())


def loader_of(regroup=4, balance="attention", size=1, **keys):
    keys = {"sources": {"a": DOCUMENTS}, "batch_size": 4, "steps": 20, "threads": 0} | keys
    micro_batch = {"size": size, "balance": balance, "regroup": regroup}
    return jpd.Loader(packing={"method": "none", "length": 8}, micro_batch=micro_batch, **keys)


def resumed(loader, state):
    batches = iter(loader)
    batches.set_state(json.loads(json.dumps(state)))
    return batches


def rows(batches):
    return sorted(joined(batches)["input_ids"].tolist())


def lengths(loader):
    return [(batch["segment_ids"] > 0).sum(axis=1).tolist() for batch in loader]


def test_a_window_is_sorted_by_cost_and_cut_into_steps_in_an_order_that_a_seed_fixes():
    keys = {"sources": {"a": numbered_documents([1, 8, 2, 7, 3, 6, 4, 5])}, "batch_size": 2, "shuffle": False}
    assert lengths(loader_of(None, steps=4, **keys)) == [[8, 1], [7, 2], [6, 3], [5, 4]]
    dealt = [[2, 1], [4, 3], [8, 7], [6, 5], [4, 3], [6, 5], [2, 1], [8, 7]]
    assert lengths(loader_of(steps=8, **keys)) == dealt
    assert lengths(loader_of(steps=8, seed=1, **keys)) != dealt


def test_any_host_builds_its_share():
    whole, hosts = loader_of(), [loader_of(host=(index, 2), threads=4) for index in range(2)]
    for batch, *shares in zip(whole, *hosts, strict=True):
        assert_same_batch(joined(shares), batch)


def test_a_padded_batch_stays_the_last():
    masks = [batch["row_mask"].sum() for batch in loader_of(16, steps=None, epochs=1)]
    assert masks == [4] * 25 + [3]


def test_validation_keeps_its_stored_order():
    regrouped, plain = (loader_of(*keys, holdout=0.3).validation() for keys in [(), (None, "none")])
    assert_same_batch(joined(regrouped), joined(plain))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"balance": "none"}, "micro_batch.regroup: it sorts rows by cost. Set micro_batch.balance"),
        (
            {"regroup": None, "balance": "none", "stages": [{"step": 2, "regroup": 2}]},
            "stages.0.regroup: it sorts rows",
        ),
        ({"regroup": 0}, "micro_batch.regroup: got 0"),
        ({"stages": [{"step": 2, "regroup": 10**6}]}, "stages.0.regroup: got 1000000"),
    ],
)
def test_bad_settings_are_refused(keys, message):
    with pytest.raises(jpd.ConfigError, match=message):
        loader_of(**keys)


@pytest.mark.parametrize(
    ("step", "saved", "now"),
    [
        (6, {}, {"size": 2}),
        (6, {}, {"steps": 8}),
        (6, {}, {"stages": [{"step": 4}, {"step": 8, "regroup": 3, "batch_size": 2}]}),
        (8, {}, {"stages": [{"step": 8, "regroup": 1}]}),
        (6, {"steps": 6}, {"stages": [{"step": 6}]}),
        (6, {"regroup": None, "balance": "tokens"}, {"regroup": None, "stages": [{"step": 6, "regroup": 4}]}),
    ],
)
def test_a_change_that_leaves_the_begun_windows_alone_resumes_and_loses_no_row(step, saved, now):
    before, after = loader_of(**saved), loader_of(**now)
    batches = [*map(before.batch, range(step)), *resumed(after, state_after(before, step))]
    assert rows(batches) == rows(after)


@pytest.mark.parametrize(
    ("step", "saved", "now", "message"),
    [
        (6, {}, {"stages": [{"step": 6, "batch_size": 2}]}, "next boundary is step 8. Start no stage"),
        (5, {}, {"stages": [{"step": 7}]}, "next boundary is step 8"),
        (6, {}, {"steps": 7}, "next boundary is step 8"),
        (6, {"steps": 6}, {}, "next boundary is step 6. .* add the stage {step: 6}"),
        (5, {"stages": [{"step": 7}]}, {}, "add the stage {step: 7}"),
        (6, {}, {"balance": "tokens"}, "micro_batch.balance: it was 'attention', and is now 'tokens'"),
        (8, {}, {"balance": "none", "regroup": None}, "micro_batch.balance: it was 'attention'"),
    ],
)
def test_a_change_to_a_begun_window_is_refused(step, saved, now, message):
    with pytest.raises(jpd.ConfigError, match=message):
        resumed(loader_of(**now), state_after(loader_of(**saved), step))


@pytest.mark.parametrize(
    ("step", "saved", "now", "boundary"),
    [
        (6, {}, {"regroup": 2}, 8),
        (8, {}, {"regroup": None}, 8),
        (6, {"regroup": None}, {}, 6),
        (6, {}, {"batch_size": 2}, 8),
        (9, {}, {"stages": [{"step": 2}]}, 12),
        (9, {"stages": [{"step": 2}]}, {}, 10),
        (6, {"steps": 6}, {"batch_size": 2}, 6),
    ],
)
def test_another_past_is_refused_with_stages_that_resume_at_the_boundary(step, saved, now, boundary):
    before = loader_of(**saved)
    with pytest.raises(jpd.ConfigError, match="differs from the saved one") as refusal:
        resumed(loader_of(**now), state := state_after(before, step))
    advice = yaml.safe_load(str(refusal.value).split("\n", 1)[1])
    after = loader_of(**now | advice)
    resumed(after, state)
    assert all(stage["step"] <= boundary for stage in advice["stages"])
    assert_same_batch(*(joined(map(loader.batch, range(boundary))) for loader in (after, before)))


def test_a_source_that_a_begun_window_has_yet_to_reach_may_not_change():
    def mixed(rare):
        return loader_of(sources={"a": DOCUMENTS, "rare": rare}, weights={"a": 15, "rare": 1})

    with pytest.raises(jpd.ConfigError, match=r"sources.rare: its data .* needs the source until step 4"):
        resumed(mixed([[1] * 8]), state_after(mixed([[1]]), 1))
