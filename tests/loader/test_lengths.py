"""A stage's `length`, and `packing.max_length`."""

import collections
import dataclasses
import itertools
import json
import pickle

import numpy as np
import pytest

import jax_pretrain_data as jpd
from jax_pretrain_data._src.cli.main import main
from jax_pretrain_data._src.loader.dataset import run_of
from tests.support import (
    assert_same_batch,
    causal_loader,
    joined,
    numbered_documents,
    numbered_rows,
    segments,
    write_corpus,
)


def tokens_of(loader, steps):
    return np.concatenate(
        [(batch := loader.batch(step))["input_ids"][batch["segment_ids"] > 0] for step in steps]
    )


def state_at(loader, step):
    return loader._graph.checkpoints.state(step)


def test_from_512_to_32768_tokens_nothing_repeats_and_little_is_passed_over(tmp_path):
    bounds = np.cumsum([1, *np.random.default_rng(0).integers(100, 20_000, 800)])
    documents = [np.arange(start, stop) for start, stop in itertools.pairwise(bounds)]
    total = bounds[-1] - 1
    loader = causal_loader(
        jpd.sources.Megatron(path=write_corpus(tmp_path / "corpus", documents, "<i4")),
        512,
        packing={"max_length": 32_768},
        batch_size=63,
        stages=[
            {"tokens": "2M", "length": 4096, "batch_size": 7},
            {"tokens": "4M", "length": 32_768, "batch_size": 1},
        ],
    )
    schedule = run_of(loader).schedule
    steps = next(step for step in range(1000) if schedule.cursors_after(step).epochs[0] >= 1)
    seen = tokens_of(loader, range(steps))
    assert len(np.unique(seen)) == len(seen)
    passed = [schedule.passed_over(period)[0] for period in schedule.periods[1:]]
    assert all(0 < share <= 0.01 for share in passed)
    assert total - len(seen) == pytest.approx(sum(passed) * total, abs=32_768)
    assert total - len(seen) <= 0.02 * total
    whole = {(document[0], len(document)) for document in documents if len(document) > 4096}
    last = joined(map(loader.batch, range(steps - 20, steps)))
    assert sum((one[0], len(one)) in whole for one in segments(last)) >= 10


@pytest.mark.parametrize("seed", range(12))
def test_random_stages_give_each_token_once_an_epoch_with_its_true_target(tmp_path, seed):
    rng = np.random.default_rng(seed)
    documents = {
        name: numbered_documents(rng.integers(1, 30, rng.choice([2, 40, 400])), first=10_000 * number + 1)
        for number, name in enumerate("abc")
    }
    stages = [
        {"step": int(step), "length": int(rng.choice([2, 4, 8, 16]))}
        | (
            {"weights": {"a": 1, "b": int(rng.integers(3)), "c": int(rng.integers(3))}}
            if rng.random() < 0.5
            else {}
        )
        for step in np.sort(rng.choice(40, 4, replace=False))
    ]
    keys = {
        "packing": {"max_length": 16},
        "stages": stages,
        "seed": seed,
        "shuffle": seed % 4 > 0,
        "batch_size": 24,
        "allow": ["restart_epoch"],  # Some sources are shorter than a block.
    }
    stored = {
        name: jpd.sources.Megatron(path=write_corpus(tmp_path / name, one)) for name, one in documents.items()
    }
    loader, apart = causal_loader(stored, 4, **keys), causal_loader(documents, 4, **keys)
    run, seen = run_of(loader), collections.Counter()
    ends = {document[-1] for source in documents.values() for document in source}
    for step in range(50):
        batch = loader.batch(step)
        assert_same_batch(batch, apart.batch(step))
        ids, is_real = batch["input_ids"], batch["segment_ids"] > 0
        assert (batch["targets"] == np.where(is_real & ~np.isin(ids, list(ends)), ids + 1, 0)).all()
        stream = run.streams[ids.shape[1]]
        for _, picks in stream.picks(stream.draw(step)):
            for slot, epoch in zip(picks.slots, picks.epochs.tolist(), strict=True):
                seen.update((epoch, token) for token in ids[slot][is_real[slot]].tolist())
    assert max(seen.values()) == 1


def test_the_order_under_max_length_is_permanent():
    loader = causal_loader(
        [list(range(1, 2002))], 2, packing={"max_length": 8}, stages=[{"step": 1, "length": 4}]
    )
    assert [loader.batch(step)["input_ids"][:, 0].tolist() for step in range(2)] == [
        [851, 667, 661, 663],
        [577, 101, 573, 105],
    ]


def test_sources_stay_joined_and_are_opened_once(tmp_path, monkeypatch):
    listed, shards = [], jpd.sources.Megatron.shards
    monkeypatch.setattr(jpd.sources.Megatron, "shards", lambda *given: listed.append(1) or shards(*given))
    documents = numbered_documents([5] * 40)
    sources = {name: jpd.sources.Megatron(path=write_corpus(tmp_path / name, documents)) for name in "abc"}
    loader = causal_loader(sources, 4, packing={"max_length": 8}, stages=[{"step": 2, "length": 8}])
    assert len(listed) == 3
    assert [len(loader._graph.source[step].value.by_reader) for step in (1, 2)] == [1, 1]


@pytest.mark.parametrize("method", ["concat", "best_fit", "none"])
def test_without_max_length_a_saved_run_gains_a_length_only_if_it_may_restart_its_epoch(method):
    documents, stages = numbered_documents([4] * 24), [{"step": 2, "length": 8}]
    before = causal_loader(documents, 4, method)
    fix = "set packing.max_length to 8" if method == "concat" else "Only concat carries on"
    with pytest.raises(jpd.ConfigError, match=rf"at step 2, \['data'\] .*{fix}.*\nallow: \[restart_epoch\]$"):
        causal_loader(documents, 4, method, stages=stages)
    after = causal_loader(documents, 4, method, stages=stages, allow=["restart_epoch"])
    assert state_at(before, 2) == state_at(after, 2)
    batches = iter(after)
    batches.set_state(state_at(before, 2))
    epoch = joined(next(batches) for _ in range(6 if method == "none" else 3))
    assert sorted(epoch["input_ids"][epoch["segment_ids"] > 0]) == list(range(1, 97))
    metrics = batches.metrics()["sources"]["data"]
    assert (metrics["rows"], metrics["epochs"]) == (8 + len(epoch["input_ids"]), 2)


def test_a_shuffle_window_keeps_its_order_under_max_length_and_the_log_says_so(tmp_path, caplog):
    source = jpd.sources.Megatron(
        path=write_corpus(tmp_path / "a", numbered_documents([5] * 90)), shuffle_window=20
    )
    assert causal_loader(source, 4, packing={"max_length": 8}).trace(3) == causal_loader(source, 4).trace(3)
    assert caplog.text.count("has a shuffle_window") == 1
    keys = {"packing": {"max_length": 8}, "stages": [{"step": 2, "length": 8}]}
    with pytest.raises(jpd.ConfigError, match="A shuffle_window"):
        causal_loader(source, 4, **keys)
    allowed = dataclasses.replace(source, allow=["restart_epoch"])
    assert causal_loader(allowed, 4, **keys).trace(2)
    with pytest.raises(jpd.ConfigError, match=r"\['other'\] would start"):
        causal_loader({"data": allowed, "other": source}, 4, **keys)


@pytest.mark.parametrize(
    "keys",
    [
        {"stages": [{"step": 0, "length": 8}]},
        {"stages": [{"step": 6, "length": 8}]},  # Each source has given one epoch exactly.
        {"stages": [{"step": 1, "length": 4}]},
        {"stages": [{"step": 1, "length": 8}], "steps": 1},
        {"weights": {"a": 1}, "stages": [{"step": 1, "length": 8, "weights": {"a": 0, "b": 1}}]},
        {"weights": {"a": 1}, "stages": [{"step": 1, "length": 8, "weights": {"a": 1, "b": 99}}], "steps": 3},
    ],
)
def test_a_change_of_length_that_cuts_no_epoch_short_is_accepted(keys):
    sources = {"a": numbered_documents([4] * 12), "b": numbered_documents([4] * 12, first=100)}
    loader = causal_loader(sources, 4, **keys)
    assert len(tokens_of(loader, [0])) == loader.batch(0)["input_ids"].size


def test_sources_that_come_one_after_another_change_their_length_only_between_passes():
    def make(step):
        sources = {"a": numbered_documents([4] * 8), "b": numbered_documents([4] * 8, first=33)}
        stages = [{"step": step, "length": 8}]
        return causal_loader(sources, 4, packing={"max_length": 8}, shuffle=False, stages=stages)

    assert tokens_of(make(4), range(6)).tolist() == [*range(1, 65)] * 2
    for step in (1, 2, 3):
        with pytest.raises(jpd.ConfigError, match=r"(?s)begin again with the first.*\[restart_epoch\]"):
            make(step)


def test_hosts_that_differ_in_a_budget_or_a_length_have_other_summaries(tmp_path):
    path = write_corpus(tmp_path / "a", numbered_documents([5] * 9))

    def summary(repeat=None, **keys):
        sources = {"a": jpd.sources.Megatron(path=path, repeat=repeat), "b": [[1]]}
        loader = causal_loader(sources, 4, allow=["restart_epoch"], **keys)
        return json.dumps(loader._graph.hosts.summary(0))

    changes = [{}, {"host": (0, 2)}, {"repeat": 2}, {"tokens": 99}, {"packing": {"max_length": 8}}]
    changes += [{"stages": [{"step": 5, "length": length}]} for length in (8, 16)]
    assert len({summary(**keys) for keys in changes}) == len(changes)
    assert summary(tokens="2K") == summary(tokens=2000)


def test_a_source_is_packed_only_at_the_lengths_that_draw_from_it():
    sources = {"short": numbered_documents([3] * 8), "long": numbered_documents([7] * 4, first=100)}
    stages = [
        {"step": 1, "length": 8, "weights": {"short": 0, "long": 1}},
        {"step": 2, "length": 4, "weights": {"short": 1, "long": 0}},
    ]
    loader = causal_loader(sources, 4, "best_fit", weights={"short": 1}, stages=stages)
    assert sorted(segments(loader.batch(1))) == sources["long"]
    assert sorted(segments(joined(map(loader.batch, [0, 2])))) == sources["short"]  # It carries on.
    assert loader.warmup_batch(1)["input_ids"].shape == (4, 8)
    assert_same_batch(pickle.loads(pickle.dumps(loader)).batch(1), loader.batch(1))


@pytest.mark.parametrize(
    "keys",
    [
        {
            "transforms": [
                {"kind": "next_token"},
                {"kind": "sequence_layout", "layout": "zigzag", "shards": 2},
            ]
        },
        {"transforms": [{"kind": "next_token"}, {"kind": "convention", "name": "maxtext"}]},
        {"transforms": [{"kind": "mask_tokens", "mask_id": 1, "vocab_size": 999, "special_ids": [0]}]},
        {"micro_batch": {"size": 2, "varlen": True, "max_segments": 16, "balance": "attention"}},
        {"accumulation_steps": 2},
    ],
)
def test_after_a_change_all_is_as_in_a_run_of_that_length(keys):
    sources = {"old": numbered_documents([5] * 20), "new": numbered_documents([6] * 20, first=200)}
    stage = {"step": 3, "length": 16, "weights": {"old": 0, "new": 1}}
    staged = causal_loader(sources, 8, weights={"old": 1}, stages=[stage], **keys)
    plain = causal_loader(sources, 16, weights={"old": 0, "new": 1}, **keys)
    assert staged.spec(3) == plain.spec() != staged.spec(2)
    assert_same_batch(staged.batch(4), plain.batch(1))
    assert_same_batch(staged.warmup_batch(3), plain.warmup_batch())
    assert staged.trace(4) == plain.trace(1)


def test_resuming_anywhere_equals_not_stopping_and_an_earlier_length_is_held():
    def make(*stages):
        return causal_loader(
            numbered_documents([7] * 300), 4, packing={"max_length": 16}, stages=stages, steps=6
        )

    stages = {"step": 2, "length": 16}, {"step": 4, "length": 4}
    batches = iter(make(*stages))
    for _ in range(6):
        resumed = iter(make(*stages))
        resumed.set_state(json.loads(json.dumps(batches.get_state())))
        assert_same_batch(next(resumed), next(batches))
    with pytest.raises(jpd.ConfigError, match="length: the config differs") as caught:
        iter(make({"step": 2, "length": 8})).set_state(state_at(make(*stages), 3))
    assert str(caught.value).endswith("stages:\n  - {step: 2, length: 16}\n  - {step: 3, length: 8}")
    with pytest.raises(jpd.ConfigError, match="packing.max_length: it was unset, and is now 16"):
        iter(make()).set_state(state_at(causal_loader(numbered_documents([7] * 300), 4), 1))
    restated = make({"step": 1, "length": 4})
    assert state_at(restated, 3) == state_at(make(), 3)
    assert_same_batch(restated.batch(2), make().batch(2))


def test_prepare_builds_the_plans_of_every_length(tmp_path, capsys):
    config = {
        "sources": {
            "a": {"format": "megatron", "path": write_corpus(tmp_path / "a", numbered_documents([3] * 50))}
        },
        "packing": {"method": "best_fit", "length": 4},
        "stages": [{"step": 1, "length": 9}],
        "batch_size": 2,
        "cache_dir": str(tmp_path / "cache"),
        "cache": "require",
        "allow": ["restart_epoch"],
    }
    (path := tmp_path / "run.yaml").write_text(json.dumps(config))
    for command in (["prepare"], ["verify"], ["show", "--step=1"], ["inspect"]):
        assert main([*command, f"--config={path}"]) == 0, capsys.readouterr()
    assert (jpd.Loader.from_config(path).batch(1)["segment_ids"] == [1, 1, 1, 2, 2, 2, 3, 3, 3]).all()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"packing": {"max_length": 10}}, "packing.length: 4 does not divide packing.max_length, 10"),
        (
            {"packing": {"max_length": 8}, "stages": [{"step": 1, "length": 16}]},
            "stages.0.length: 16 does not divide",
        ),
        ({"epochs": 1, "stages": [{"step": 1, "length": 8}]}, "stages.0.length: `epochs` gives every row"),
        (
            {"method": "best_fit", "stages": [{"step": 1, "length": 2}]},
            "stages.0.length: with rows of 2 tokens, packing.overlong",
        ),
        (
            {
                "stages": [{"step": 1, "length": 6}],
                "transforms": [
                    {"kind": "next_token"},
                    {"kind": "sequence_layout", "layout": "zigzag", "shards": 2},
                ],
            },
            "stages.0.length: with rows of 6 tokens, transforms.1",
        ),
    ],
)
def test_a_length_that_does_not_fit_is_refused_at_the_start(keys, message):
    with pytest.raises(jpd.ConfigError, match=message):
        causal_loader(numbered_documents([3] * 9), 4, allow=["restart_epoch"], **keys)


def test_rows_that_are_not_packed_cannot_change_their_length():
    with pytest.raises(jpd.ConfigError, match="stages.0.length: .*source 'a' has no `packing`"):
        jpd.Loader(sources={"a": numbered_rows(4)}, batch_size=2, stages=[{"step": 1, "length": 8}])
