"""A run survives a source whose data has changed or gone, by the lines that the refusal prints."""

import collections
import json
import pickle
import re
import shutil

import grain
import numpy as np
import pytest
import yaml

import jax_pretrain_data as jpd
from jax_pretrain_data._src.cli.main import main
from tests.support import assert_same_batch, joined, numbered_documents, state_after, write_corpus

ROWS = {"web/a": 31, "web/b": 17, "code/a": 23, "code/b": 41}
SAVED_STEP = 5
RETIRED = {"step": SAVED_STEP, "weights": {"*": 1, "web/a": 0}}


@pytest.fixture
def config(tmp_path):
    sources = {name: {"format": "megatron", "path": str(tmp_path / name)} for name in ROWS}
    config = {"sources": sources, "packing": {"method": "concat", "length": 4}, "batch_size": 6, "threads": 0}
    for number, (name, rows) in enumerate(ROWS.items()):
        (tmp_path / name).mkdir(parents=True)
        rewrite(config, name, rows, first=1000 * number + 1)
    return config | {"transforms": [{"kind": "next_token"}]}


def rewrite(config, name, rows, first=9001):
    write_corpus(f"{config['sources'][name]['path']}/corpus", numbered_documents([4] * rows, first))


def remove(config, name):
    shutil.rmtree(config["sources"][name]["path"])


def resumed(config, state):
    batches = iter(jpd.Loader(**config))
    batches.set_state(json.loads(json.dumps(state)))
    return batches


def refusal(config, state):
    with pytest.raises(jpd.ConfigError) as caught:
        resumed(config, state)
    return str(caught.value)


def as_advised(config, state):
    keys = yaml.safe_load(refusal(config, state).partition("\n")[2])
    return config | keys | {"sources": config["sources"] | keys.get("sources", {})}


def rows_by_source(loader, steps):
    rows = collections.defaultdict(list)
    for step in steps:
        for spans in loader.trace(step):
            rows[spans[0].source].append(spans)
    return rows


def assert_others_carry_on(config, expected, but):
    """`expected` has each source's rows from the saved step on, in a run that nothing happened to."""
    actual = rows_by_source(jpd.Loader(**config), range(SAVED_STEP, SAVED_STEP + 6))
    assert but not in actual
    for name in expected.keys() - {but}:
        count = min(len(actual[name]), len(expected[name]))
        assert count and actual[name][:count] == expected[name][:count]


PATTERNS = {"web/*": 0.85, "code/*": 0.15}
MIXTURES = {
    "names": {"weights": {"web/a": 0.4, "web/b": 0.3, "code/a": 0.2, "code/b": 0.1}},
    "sizes": {},
    "epochs": {"epochs": 3},
    "patterns": {"weights": PATTERNS},
    "patterns that miss the new name": {"weights": {"*/a": 2, "*/b": 1}},
    "a name within a pattern": {"weights": {"web/a": 1, "*": 2}},
    "stages": {
        "weights": PATTERNS,
        "accumulation_steps": 2,
        "packing": {"method": "concat", "length": 4, "max_length": 8},
        "stages": [
            {"step": 1, "skip": 1, "batch_size": 4},
            {"step": 3, "length": 8, "weights": {"web/*": 1, "code/*": 1}},
            {"step": SAVED_STEP, "batch_size": 9, "accumulation_steps": 3},
            {"tokens": 400, "weights": {"web/*": 1, "code/*": 3}},
        ],
    },
}


@pytest.mark.parametrize("rows", [ROWS["web/a"], 50], ids=["edited", "grown"])
@pytest.mark.parametrize("mixture", MIXTURES)
def test_the_printed_lines_retire_a_changed_source_and_add_it_anew(config, mixture, rows):
    config |= MIXTURES[mixture]
    original = jpd.Loader(**config)
    state, expected = state_after(original, SAVED_STEP), rows_by_source(original, range(SAVED_STEP, 12))
    specs = [original.spec(step) for step in range(12)]
    rewrite(config, "web/a", rows)
    assert refusal(config, state).startswith("sources.web/a: its data")
    mended = as_advised(config, state)
    batches = resumed(mended, state)
    assert batches.get_state() == state
    assert [jpd.Loader(**mended).spec(step) for step in range(12)] == specs
    later = [next(batches) for _ in range(12)]
    tokens = np.concatenate([batch["input_ids"][batch["source_ids"] == len(ROWS)].ravel() for batch in later])
    assert len(tokens) and (tokens[tokens > 0] > 9000).all()
    assert_others_carry_on(mended, expected, but="web/a")

    state, following = batches.get_state(), next(batches)
    shutil.copytree(
        config["sources"]["web/a"]["path"], moved := f"{config['sources']['web/a']['path']}_moved"
    )
    remove(config, "web/a")
    mended["sources"]["web/a_2"]["path"] = moved
    assert_same_batch(next(resumed(mended, state)), following)


@pytest.mark.parametrize("mixture", ["sizes", "patterns"])
@pytest.mark.parametrize("mishap", [remove, lambda *source: rewrite(*source, 50)], ids=["gone", "grown"])
def test_a_retired_source_whose_size_decided_shares_needs_the_exact_weights(config, mixture, mishap):
    config |= MIXTURES[mixture]
    original = jpd.Loader(**config)
    state, expected = state_after(original, SAVED_STEP), rows_by_source(original, range(SAVED_STEP, 12))
    mishap(config, "web/a")
    config["stages"] = [RETIRED]
    mended = as_advised(config, state)
    assert mended["sources"] == config["sources"]
    assert resumed(mended, state).get_state() == state
    assert_others_carry_on(mended, expected, but="web/a")


def test_an_unknown_size_leaves_no_later_step_known(config):
    remove(config, "web/a")
    with pytest.raises(jpd.ConfigError, match="web/a"):
        jpd.Loader(**config, stages=[RETIRED]).batch(SAVED_STEP)


def test_a_source_that_fails_to_open_stops_only_the_steps_that_give_it_weight(config):
    stages = [
        {"step": 2, "weights": {"web/a": 1, "web/b": 0}},
        {"step": 4, "weights": {"web/a": 0, "code/*": 1}},
    ]
    config |= {"weights": {"web/b": 1}, "stages": stages}
    original = jpd.Loader(**config)
    expected = {step: original.batch(step) for step in (0, 1, 4)}
    states = {step: state_after(original, step) for step in (3, 4)}
    remove(config, "web/a")
    loader = pickle.loads(pickle.dumps(jpd.Loader(**config)))
    batches = iter(loader)
    assert_same_batch(joined([next(batches), next(batches)]), joined([expected[0], expected[1]]))
    for needs_it in (lambda: next(batches), lambda: loader.trace(3), lambda: batches.set_state(states[3])):
        with pytest.raises(jpd.ConfigError, match="^sources.web/a.path: "):
            needs_it()
    batches.set_state(states[4])
    assert_same_batch(next(batches), expected[4])
    assert loader.spec(2) == original.spec(2)
    with pytest.raises(jpd.ConfigError, match="^sources.web/a.path: "):
        jpd.Loader(**config | {"stages": [*stages, {"step": 9, "weights": {"*": 1}}]})


class Count(grain.transforms.Map):
    def map(self, row):
        return row | {"count": (row["segment_ids"] > 0).sum(dtype=np.int32)}


@pytest.mark.parametrize("length", [4, 8])
def test_a_grain_transform_is_bound_without_the_source_that_is_gone(config, length):
    stage = {"step": SAVED_STEP, "length": length, "weights": {"web/a": 0, "*": 1}}
    config |= {"weights": {"web/a": 1}, "stages": [stage], "transforms": [Count()]}
    state = state_after(jpd.Loader(**config), SAVED_STEP)
    remove(config, "web/a")
    assert next(resumed(config, state))["count"].max() == length


def test_a_retired_source_cannot_come_back_with_other_data(config):
    config |= MIXTURES["names"] | {"stages": [RETIRED]}
    state = state_after(jpd.Loader(**config), SAVED_STEP)
    rewrite(config, "web/a", 50)
    batches = resumed(config, state)
    next(batches)
    config["stages"].append({"step": 9, "weights": {"*": 1}})
    assert refusal(config, batches.get_state()).startswith("sources.web/a: its data")
    rewrite(config, "web/a", ROWS["web/a"], first=1)
    assert next(resumed(config, batches.get_state()))


def test_the_new_source_keeps_every_key(config, tmp_path):
    (path := tmp_path / "text.jsonl").write_text(
        "".join(f'{{"body": "no {n}", "n": {n}}}\n' for n in range(40))
    )
    keys = {"format": "json", "path": str(path), "columns": {"text": "body"}, "where": {"n": {"min": 3}}}
    keys |= {"preprocess": [{"kind": "fill_in_middle", "rate": 0.5, "prefix": 1, "suffix": 2, "middle": 3}]}
    keys |= {"exclude": [{"file": "text.jsonl", "record": 7}], "lengths": {"min": 2}, "repeat": 2}
    config |= {"sources": {"no": keys, "b": config["sources"]["web/b"]}, "tokenizer": {"path": "bytes"}}
    config["vocab_size"] = 2000
    state = state_after(jpd.Loader(**config), SAVED_STEP)
    keys["where"] = {"n": {"min": 9}}
    mended = as_advised(config, state)
    assert mended["sources"]["no_2"] == keys
    assert next(resumed(mended, state))


def test_a_message_quotes_neither_objects_nor_storage(config):
    config["sources"]["web/a"]["storage"] = {"retries": 2}
    config["sources"]["mine"] = [[1, 2, 3, 4]] * 30
    state = state_after(jpd.Loader(**config), SAVED_STEP)
    rewrite(config, "web/a", 50)
    config["sources"]["mine"] = [[1, 2, 3, 4]] * 31
    lines = refusal(config, state).splitlines()
    assert lines[2:4] == ["  web/a_2: null  # the same as 'web/a'", "  mine_2: null  # the same as 'mine'"]


def test_sources_that_come_one_after_another_retire_only_with_their_counts(config):
    config |= {"shuffle": False, "stages": [RETIRED | {"step": 7}]}
    original = jpd.Loader(**config)
    state, expected = state_after(original, 7), original.batch(7)
    rewrite(config, "web/a", ROWS["web/a"])
    assert_same_batch(next(resumed(config, state)), expected)
    rewrite(config, "web/a", 32)
    assert "its size placed the other sources' rows" in refusal(config, state)


def test_weights_of_a_past_that_the_state_only_hashes_are_found_again(config, limits):
    limits(history_numbers=1)
    config["stages"] = [{"step": step, "weights": {"web/*": step + 1, "code/*": 1}} for step in range(4)]
    state = state_after(jpd.Loader(**config), SAVED_STEP)
    assert state["fingerprint"]["earlier"]["changes"] == 3
    rewrite(config, "web/a", 50)
    assert resumed(as_advised(config, state), state).get_state() == state


class Many:
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return self.rows

    def __getitem__(self, index):
        return {"id": 0}


@pytest.fixture
def large():
    """A config whose shares are numbers of 16 digits and more."""
    rows = {"web/a": 912_345_679, "web/b": 48_271_003, "code/a": 77_003_111, "code/b": 5_000_011}
    return {
        "sources": {name: Many(count) for name, count in rows.items()},
        "batch_size": 64,
        "weights": PATTERNS,
    }


@pytest.mark.parametrize(
    "change",
    [
        {"weights": {"web/*": 0.7, "code/*": 0.3}},
        {"batch_size": 8},
        {"sources": {"web/new": Many(1_000_003)}},
    ],
    ids=["weights", "batch size", "source"],
)
def test_a_refusal_prints_weights_as_people_write_them(large, change):
    state = state_after(jpd.Loader(**large), 2)
    assert max(state["fingerprint"]["history"][0]["weights"].values()) > 10**15
    config = large | change | {"sources": large["sources"] | change.get("sources", {})}
    assert not re.search(r"\d{3}", refusal(config, state))
    assert resumed(as_advised(config, state), state).get_state() == state


def test_only_the_pattern_of_a_retired_source_is_spelt_out(large):
    state = state_after(jpd.Loader(**large), 2)
    large["sources"]["web/a"].rows += 1
    mended = as_advised(large, state)
    assert mended["weights"].keys() == {"web/a", "web/b", "code/*"}
    assert mended["stages"] == [{"step": 2, "weights": PATTERNS | {"web/a": 0}}]
    mended["sources"]["web/a_2"] = large["sources"]["web/a"]
    assert resumed(mended, state).get_state() == state


def test_weights_that_only_long_numbers_give_are_left_to_the_saved_config(large):
    computed = {name: len(source) ** 0.7 for name, source in large["sources"].items()}
    state = state_after(jpd.Loader(**large | {"weights": computed}), 2)
    assert refusal(large, state).endswith(
        "Take them from that run's config, and make any change in a new stage."
    )


@pytest.mark.parametrize("seed", range(20))
def test_the_printed_lines_mend_any_change_to_the_past(config, seed):
    rng = np.random.default_rng(seed)

    def history_keys():
        def weights():
            keys = [list(ROWS), ["web/*", "code/*"], ["*"], ["web/a", "*/b", "code/a"]][rng.integers(4)]
            return {key: int(rng.integers(number == 0, 4)) / 10 for number, key in enumerate(keys)}

        changes = {"weights": weights, "batch_size": lambda: int(rng.integers(4, 9)), "skip": lambda: 1}
        changes["length"] = lambda: int(rng.choice([4, 8]))
        stages = [
            {"step": int(step)} | {key: make() for key, make in changes.items() if rng.random() < 0.4}
            for step in np.sort(rng.choice(9, 3, replace=False))
        ]
        return {"weights": weights() if rng.random() < 0.7 else None, "stages": stages}

    config["allow"] = ["restart_epoch"]
    saved = config | history_keys()
    state = jpd.Loader(**saved)._graph.checkpoints.state(SAVED_STEP)
    if seed % 2:
        rewrite(config, str(rng.choice(list(state["fingerprint"]["sources"]))), 50)
    config |= history_keys() | {"batch_size": 3}
    assert resumed(as_advised(config, state), state).get_state() == state


def test_validation_does_without_a_retired_source_that_is_gone(config):
    config |= MIXTURES["names"] | {"stages": [RETIRED], "holdout": 0.3}
    whole = joined(jpd.Loader(**config).validation())
    remove(config, "web/a")
    rest = joined(pickle.loads(pickle.dumps(jpd.Loader(**config).validation())))
    assert set(whole["source_ids"]) >= {0, 1, 2, 3}
    for name in ("input_ids", "source_ids"):
        assert rest[name][rest["row_mask"]].tolist() == whole[name][whole["source_ids"] > 0].tolist()


def test_a_run_whose_retired_source_is_gone_can_be_prepared_but_not_exported(config, tmp_path, capsys):
    config |= MIXTURES["names"] | {"stages": [RETIRED], "cache_dir": str(tmp_path / "prepared")}
    state = state_after(jpd.Loader(**config | {"cache_dir": None}), SAVED_STEP)
    remove(config, "web/a")
    (path := tmp_path / "run.yaml").write_text(json.dumps(config))
    assert main(["prepare", f"--config={path}", "--shard=0/1"]) == 0, capsys.readouterr()
    assert main(["prepare", f"--config={path}", "--workers=1"]) == 0, capsys.readouterr()
    assert next(resumed(config | {"cache": "require"}, state))
    assert main(["prepare", f"--config={path}", "--workers=1", f"--export={tmp_path / 'export'}"]) != 0
