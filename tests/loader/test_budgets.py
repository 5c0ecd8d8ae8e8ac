"""`tokens`, patterns in `weights`, `repeat` and `max_epochs`."""

import collections
import fnmatch
import re

import numpy as np
import pytest
import yaml

import jax_pretrain_data as jpd
from tests.support import (
    assert_same_batch,
    causal_loader,
    joined,
    numbered_documents,
    numbered_rows,
    state_after,
    write_corpus,
)

ROWS = {"web/a": 30, "web/b": 10, "code": 20}


@pytest.fixture
def make(tmp_path):
    """Loaders of `ROWS`, with keys for some of the sources. A row has 4 tokens, and a batch 10 rows."""
    paths = {
        name: write_corpus(tmp_path / str(number), numbered_documents([4] * rows, first=1000 * number + 1))
        for number, (name, rows) in enumerate(ROWS.items())
    }

    def make(own=(), **keys):
        sources = {
            name: {"format": "megatron", "path": paths[name], **dict(own).get(name, {})} for name in ROWS
        }
        return causal_loader(sources, 4, **{"batch_size": 10} | keys)

    return make


def counts(loader, steps):
    return np.bincount(joined(map(loader.batch, range(steps)))["source_ids"], minlength=3).tolist()


@pytest.mark.parametrize(
    ("written", "steps"),
    [
        ("40", 1),
        ("41", 2),
        ("3e11", 7_500_000_000),
        ("300B", 7_500_000_000),
        ("1.5K", 38),
        ("2.0e+3", 50),
        ("11T", 275 * 10**9),
    ],
)
def test_counts_of_tokens(written, steps):
    config = {"sources": {"a": [[1, 2]]}, "packing": {"method": "concat", "length": 4}, "batch_size": 10}
    assert len(jpd.Loader.from_config(config, [f"tokens={written}"])) == steps


@pytest.mark.parametrize("seed", range(10))
def test_tokens_stand_for_the_first_step_with_that_many_before_it(seed):
    rng = np.random.default_rng(seed)
    starts = np.cumsum(rng.integers(65, 300, 4)).tolist()
    changes = [
        {
            "batch_size": int(rng.integers(1, 9)),
            "length": int(rng.integers(1, 9)),
            "skip": int(rng.integers(2)),
        }
        for _ in starts[1:]
    ]
    documents = numbered_documents([5] * 50)
    stages = [change | {"tokens": start} for change, start in zip(changes, starts, strict=False)]
    loader = causal_loader(documents, 4, tokens=starts[-1], stages=stages, allow=["restart_epoch"])
    places = np.cumsum([0, *(np.prod(loader.spec(step)["input_ids"].shape) for step in range(len(loader)))])
    *firsts, end = places.searchsorted(starts).tolist()
    assert end == len(loader)
    by_step = causal_loader(
        documents,
        4,
        stages=[one | {"step": step} for one, step in zip(changes, firsts, strict=True)],
        allow=["restart_epoch"],
    )
    assert all(loader.trace(step) == by_step.trace(step) for step in range(end))


def test_the_earliest_end_wins(make):
    assert [len(make(tokens=200, **keys)) for keys in ({}, {"steps": 3}, {"steps": 9}, {"epochs": 1})] == [
        5,
        3,
        5,
        5,
    ]


def test_a_pattern_shares_its_weight_by_size(make):
    assert counts(make(weights={"web/*": 0.8, "code": 0.2}), 10) == [60, 20, 20]
    assert counts(make({"web/b": {"repeat": 9}}, weights={"web/*": 0.8, "code": 0.2}), 10) == [20, 60, 20]
    assert counts(make(weights={"*": 1, "web/a": 1}), 6) == [30, 10, 20]  # A name wins.
    assert counts(make(weights={"*": 1, "web/a": 0}), 3) == [0, 10, 20]
    assert counts(make({"web/a": {"repeat": 1 / 3}}), 4) == [10, 10, 20]
    spelt_out = make(weights={"web/a": 6, "web/b": 2, "code": 2})
    assert state_after(make(weights={"web/?": 4, "code": 1}), 2) == state_after(spelt_out, 2)


@pytest.mark.parametrize("shuffle", [True, False])
def test_with_epochs_each_row_comes_repeat_times(make, shuffle):
    batch = joined(make({"web/b": {"repeat": 3}}, epochs=2, shuffle=shuffle))
    seen = collections.Counter(batch["input_ids"][batch["row_mask"]].ravel().tolist())
    assert len(seen) == 240
    assert {(token // 1000, count) for token, count in seen.items()} == {(0, 2), (1, 6), (2, 2)}


@pytest.mark.parametrize(("shuffle", "key"), [(True, "weights"), (False, "sources.web/a.repeat")])
def test_a_repeat_that_decided_rows_cannot_change_but_max_epochs_can(make, shuffle, key):
    state = state_after(make(shuffle=shuffle), 4)
    with pytest.raises(jpd.ConfigError, match=f"^{key}: "):
        iter(make({"web/a": {"repeat": 2}}, shuffle=shuffle)).set_state(state)
    resumed = iter(make({"web/a": {"max_epochs": 3}}, shuffle=shuffle, steps=9))
    resumed.set_state(state)
    assert_same_batch(next(resumed), make(shuffle=shuffle).batch(4))


@pytest.mark.parametrize("in_stage", [False, True])
@pytest.mark.parametrize(("name", "key"), [("code", "code"), ("web/b", "web/*")])
def test_max_epochs_gives_the_step_and_the_highest_weight_that_fits(make, in_stage, name, key):
    def with_weight(weight, limit):
        weights = {"web/*": 1, "code": 1} | {key: weight}
        keys = (
            {"weights": {"web/a": 1}, "stages": [{"step": 5, "weights": weights}]}
            if in_stage
            else {"weights": weights}
        )
        return make({name: {"max_epochs": limit}}, steps=30, **keys)

    with pytest.raises(jpd.ConfigError, match=f"sources.{name}.max_epochs: it is 2, but") as caught:
        with_weight(1, 2)
    step, where, weight = re.search(r"at step (\d+) .* in (\S+) to (\S+) or less", str(caught.value)).groups()
    assert where == ("stages.0.weights" if in_stage else "weights")
    number, free = list(ROWS).index(name), with_weight(1, None)
    assert counts(free, int(step))[number] <= 2 * ROWS[name] < counts(free, int(step) + 1)[number]
    assert 0.95 * 2 * ROWS[name] <= counts(with_weight(float(weight), 2), 30)[number] <= 2 * ROWS[name]
    with pytest.raises(jpd.ConfigError, match="max_epochs"):
        with_weight(float(weight) * 1.05, 2)


def test_max_epochs_allows_an_endless_run_that_drops_the_source(make):
    assert make({"code": {"max_epochs": 1}}, stages=[{"step": 6, "weights": {"web/*": 1, "code": 0}}]).batch(
        10**6
    )


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (
            {"tokens": "300b"},
            "tokens: got '300b', but it must be a whole number, such as 300000, 3e11 or 300B",
        ),
        ({"tokens": 2.5}, "tokens: got 2.5, but it must be a whole number"),
        ({"tokens": "1e99"}, "tokens: got .*less than"),
        ({"stages": [{"batch_size": 2}]}, "stages.0.step: this key is required, or `tokens`"),
        ({"stages": [{"step": 1, "tokens": 9}]}, "stages.0.tokens: it says when the stage starts"),
        ({"stages": [{"tokens": "2K"}, {"tokens": "1K"}]}, "stages.1.tokens: 1000 does not come after 2000"),
        (
            {"stages": [{"tokens": 41}, {"tokens": 80}]},
            "stages.1.tokens: 80 does not come after step 2, which has 80",
        ),
        ({"stages": [{"tokens": 400}, {"step": 9}]}, "stages.1.step: 9 does not come after step 10"),
        ({"weights": {"wbe/*": 1}}, r"weights: the pattern 'wbe/\*' matches no source"),
        (
            {"stages": [{"step": 1, "weights": {"web/*": 1, "*b": 1}}]},
            "stages.0.weights: source 'web/b' matches both",
        ),
        ({"weights": {"c*": 1, "code": 1}}, "has a weight of its own"),
        (
            {"own": {"code": {"repeat": 2}}, "weights": {"web/*": 1, "code": 1}},
            "sources.code.repeat: it counts only",
        ),
        (
            {"own": {"code": {"repeat": 1.5}}, "epochs": 1},
            "sources.code.repeat: it is 1.5, but with `epochs`",
        ),
        ({"own": {"code": {"repeat": 0}}}, "sources.code.repeat: got 0"),
        ({"own": {"code": {"max_epochs": 1}}}, "passes that at step 6 and never ends"),
        (
            {"own": {"code": {"max_epochs": 1}}, "steps": 2, "stages": [{"step": 1, "length": 8}]},
            "at step 1 and reaches .*, counting the epoch that a change of length cuts short",
        ),
        (
            {"own": {"code": {"max_epochs": 1}}, "epochs": 2},
            "at step 6 and reaches 2.000. Shorten the run, or",
        ),
    ],
)
def test_bad_budgets_are_named(make, keys, message):
    with pytest.raises(jpd.ConfigError, match=message):
        make(**keys)


@pytest.mark.parametrize(
    ("keys", "start", "lines"),
    [
        ({"weights": {"web/a": 1}}, "weights: .*would never be drawn", ["web/b: 0", "code: 0"]),
        ({"stages": [{"step": 0, "weights": {"web/*": 1}}]}, "stages.0.weights: .*never", ["code: 0"]),
        (
            {"stages": [{"step": 3, "weights": {"code": 1}}]},
            "stages.0.weights: .*stop",
            ["web/a: 0", "web/b: 0"],
        ),
        (
            {"weights": {"*": 1}, "stages": [{"step": 1, "skip": 1}, {"step": 3, "weights": {"web/*": 1}}]},
            "stages.1.weights: .*stop",
            ["code: 0"],
        ),
    ],
)
def test_weights_that_are_silent_about_a_source_are_refused(make, keys, start, lines):
    with pytest.raises(jpd.ConfigError, match=f"^{start}") as caught:
        make(**keys)
    assert str(caught.value).splitlines()[1:] == lines
    part = keys["stages"][-1] if "stages" in keys else keys
    part["weights"] |= yaml.safe_load("\n".join(lines))
    drawn = {list(ROWS)[number] for number in make(**keys).batch(3)["source_ids"]}
    assert drawn == ROWS.keys() - {line.partition(":")[0] for line in lines}


def test_a_source_needs_no_weight_before_it_joins_or_after_it_has_left(make):
    stages = [{"step": 1, "weights": {"web/*": 0, "code": 1}}, {"step": 2, "weights": {"code": 2}}]
    assert counts(make(weights={"web/a": 1}, stages=stages), 3) == [10, 0, 20]
    assert counts(make(weights={"web/a": 1}, stages=stages, steps=1), 1) == [10, 0, 0]


def test_a_pattern_is_matched_once_however_many_stages_have_it(monkeypatch):
    matches, match = [], fnmatch.fnmatchcase
    monkeypatch.setattr(fnmatch, "fnmatchcase", lambda *given: matches.append(given) or match(*given))
    sources = {f"once/{group}{number}": numbered_rows(2) for group in "ab" for number in range(5)}
    stages = [{"step": step, "weights": {"once/a*": step, "once/b*": 1}} for step in range(1, 30)]
    jpd.Loader(sources=sources, stages=stages, batch_size=2)
    assert len(matches) == 2 * len(sources)


def test_rows_without_tokens_have_no_budget_in_them():
    with pytest.raises(jpd.ConfigError, match="^tokens: these rows have no length"):
        jpd.Loader(sources={"a": numbered_rows(4)}, batch_size=2, tokens=100)
