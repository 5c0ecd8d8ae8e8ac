import copy
import json
import pickle
import shutil

import pytest
import yaml

import jax_pretrain_data as jpd
from tests.support import (
    CountingSource,
    assert_same_batch,
    causal_loader,
    joined,
    numbered_documents,
    numbered_rows,
    state_after,
    write_corpus,
)


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    folder = tmp_path_factory.mktemp("corpora")
    lengths = {"a": [5, 9, 2, 7] * 5, "b": [3, 8] * 6, "c": [4] * 9}
    paths = {name: write_corpus(folder / name, numbered_documents(one)) for name, one in lengths.items()}
    return {
        "sources": {name: {"format": "megatron", "path": path} for name, path in paths.items()},
        "weights": {"a": 2, "b": 1},
        "stages": [
            {"step": 2, "batch_size": 6},
            {"step": 4, "skip": 1},
            {"step": 7, "weights": {"a": 0, "b": 1, "c": 3}},
        ],
        "packing": {"method": "concat", "length": 10},
        "transforms": [{"kind": "next_token"}],
        "batch_size": 4,
        "steps": 12,
    }


def resumed(config, state, overrides=()):
    batches = iter(jpd.Loader.from_config(config, overrides))
    batches.set_state(json.loads(json.dumps(state)))
    return batches


@pytest.mark.parametrize("method", ["concat", "best_fit", "none"])
def test_resuming_anywhere_equals_not_stopping(config, method):
    """After https://github.com/huggingface/datasets/issues/7901 and https://github.com/google/grain/pull/1179."""
    overrides = [f"packing.method={method}"]
    batches, states, unbroken = iter(jpd.Loader.from_config(config, overrides)), [], []
    for _ in range(12):
        states.append(batches.get_state())
        unbroken.append(next(batches))
    for step, state in enumerate([*states, batches.get_state()]):
        assert state["step"] == step
        for actual, expected in zip(resumed(config, state, overrides), unbroken[step:], strict=True):
            assert_same_batch(actual, expected)


def test_resuming_far_in_reads_only_that_batch_and_the_prefetch():
    """After https://github.com/huggingface/datasets/issues/5454."""
    source = CountingSource(numbered_rows(1000))
    loader = jpd.Loader(sources={"data": source}, batch_size=8, prefetch=2)
    expected, batches = loader.batch(10**7), iter(loader)
    state = loader._graph.checkpoints.state(10**7)  # The first one hashes a sample of the records.
    source.reads.clear()
    batches.set_state(state)
    assert_same_batch(next(batches), expected)
    assert 8 <= len(source.reads) <= 3 * 8


def test_set_state_rewinds_a_running_iterator(config):
    batches = iter(jpd.Loader.from_config(config))
    state, first, _ = batches.get_state(), next(batches), next(batches)
    batches.set_state(state)
    assert_same_batch(next(batches), first)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("seed=1", "seed: it was 0, and is now 1"),
        ("shuffle=false", "shuffle: it was True"),
        ("packing.length=12", "packing.length: it was 10, and is now 12"),
        ("tokenizer.path=bytes", "tokenizer: it differs"),
        ("sources.b.records=[0, 5]", r"sources.b.records: it was unset, and is now \[0, 5\]"),
        ("sources.b.packing.method=none", "sources.b.packing"),
        ("batch_size=8", "batch_size: the config differs"),
        ("weights.a=3", "weights: the config differs"),
        ("stages.1.skip=2", "stages: the config differs"),
    ],
)
def test_a_change_to_the_past_is_refused_by_name(config, override, message):
    with pytest.raises(jpd.ConfigError, match=message):
        resumed(config, state_after(jpd.Loader.from_config(config), 5), [override])


@pytest.mark.parametrize(
    "override",
    [
        "steps=100",
        "remainder=drop",
        "transforms=[]",
        "threads=0",
        "bad_records=mask",
        "storage.retries=3",
        "micro_batch.size=2",
        "weights={a: 0.5, b: 0.25}",
        "stages.2={step: 6, batch_size: 2, weights: {a: 1, b: 1, c: 0}}",
        "sources.c.records=[0, 2]",
    ],
)
def test_what_did_not_decide_the_past_is_free_to_change(config, override):
    original = jpd.Loader.from_config(config)
    batch = next(resumed(config, state_after(original, 5), [override]))
    assert batch["input_ids"].tolist() == original.batch(5)["input_ids"].tolist()


def test_data_may_move_but_not_change(config, tmp_path):
    state = state_after(jpd.Loader.from_config(config), 5)
    for suffix in (".bin", ".idx"):
        shutil.copy(config["sources"]["a"]["path"] + suffix, tmp_path / f"moved{suffix}")
    assert resumed(config, state, [f"sources.a.path={tmp_path}/moved"]).get_state() == state
    grown = write_corpus(tmp_path / "grown", numbered_documents([5, 9, 2, 7] * 6))
    with pytest.raises(jpd.ConfigError, match="sources.a: its data.*new source in a stage"):
        resumed(config, state, [f"sources.a.path={grown}"])


@pytest.mark.parametrize(
    ("overrides", "wanted"),
    [
        (["stages.0.batch_size=2"], {"step": 5, "batch_size": 2}),
        (["weights={a: 0.1, c: 0.3}"], {"step": 5, "weights": {"a": 0.1, "c": 0.3, "b": 0}}),
    ],
)
def test_the_error_prints_the_stage_to_add(config, overrides, wanted):
    state = state_after(jpd.Loader.from_config(config), 5)
    with pytest.raises(jpd.ConfigError) as error:
        resumed(config, state, overrides)
    advice = yaml.safe_load(str(error.value).partition("\n")[2])
    assert advice["stages"][-2:] == [wanted, config["stages"][-1]]
    assert resumed(config | advice, state).get_state() == state


def test_new_data_joins_an_unweighted_run_as_the_error_says():
    old = {"sources": {"a": numbered_rows(6), "b": numbered_rows(9)}, "batch_size": 4}
    state = state_after(jpd.Loader(**old), 2)
    new = old | {"sources": old["sources"] | {"new": numbered_rows(5)}}
    with pytest.raises(jpd.ConfigError, match="weights") as error:
        resumed(new, state)
    assert 2 in next(resumed(new | yaml.safe_load(str(error.value).partition("\n")[2]), state))["source_ids"]


@pytest.mark.parametrize("shuffle", [True, False])
def test_going_on_past_a_padded_batch_is_refused_once(shuffle):
    config = {"sources": {"data": numbered_rows(10)}, "batch_size": 4, "epochs": 1, "shuffle": shuffle}
    state = state_after(jpd.Loader(**config), 3)
    for longer in (["epochs=2"], ["epochs=null", "steps=9"]):
        with pytest.raises(jpd.ConfigError, match=r"(?s)^epochs: .*the 2 rows .*\nallow: \[skipped_rows\]$"):
            resumed(config, state, longer)
    batches = resumed(config, state, ["epochs=2", "allow=[skipped_rows]"])
    assert_same_batch(next(batches), jpd.Loader.from_config(config, ["epochs=2"]).batch(3))
    assert len(list(resumed(config, batches.get_state(), ["epochs=2"]))) == 1


@pytest.mark.parametrize("keys", [{"batch_size": 5}, {"remainder": "drop"}, {"steps": 2}])
def test_a_run_that_padded_nothing_goes_on_for_another_epoch(keys):
    config = {"sources": {"data": numbered_rows(10)}, "batch_size": 4, "epochs": 1} | keys
    first = iter(jpd.Loader(**config))
    seen = joined(first)["id"].tolist()
    seen += joined(resumed(config, first.get_state(), ["epochs=2", "steps=null"]))["id"].tolist()
    assert sorted(seen) == sorted([*range(10)] * 2)


def test_a_state_of_a_later_format_asks_for_an_upgrade(config):
    with pytest.raises(jpd.ConfigError, match="format 2.*Upgrade"):
        resumed(config, {"version": 2})


def paths(node, path=()):
    yield path
    children = node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ()
    for key, child in children:
        yield from paths(child, (*path, key))


@pytest.mark.parametrize(
    "value", [None, True, -1, 2**70, 0.5, float("nan"), "", [], [[]], {}, {"": {}}], ids=str
)
@pytest.mark.usefixtures("memory_cap")
def test_a_damaged_state_is_a_config_error_or_harmless(config, value):
    loader = jpd.Loader.from_config(config)
    saved = {"state": state_after(loader, 6)}
    for *parents, key in list(paths(saved))[1:]:
        node = damaged = copy.deepcopy(saved)
        for parent in parents:
            node = node[parent]
        node[key] = value
        batches = iter(loader)
        try:
            batches.set_state(damaged["state"])
        except jpd.ConfigError:
            assert batches.get_state()["step"] == 0
        else:
            assert batches.get_state() == saved["state"]


def test_a_run_that_met_an_overlong_record_resumes_with_truncate_only():
    def loader(**packing):
        return causal_loader([[1], [2], [3] * 9], 4, "none", packing=packing, batch_size=1, shuffle=False)

    state = state_after(loader(), 2)
    with pytest.raises(jpd.ConfigError, match="Only truncate lets a saved run resume"):
        loader().batch(2)
    batches = iter(loader(overlong="truncate"))
    batches.set_state(state)
    assert next(batches)["input_ids"].tolist() == [[3] * 4]
    for saved, overlong in ((state, "drop"), (batches.get_state(), "error")):
        with pytest.raises(jpd.ConfigError, match="packing.overlong: it was"):
            iter(loader(overlong=overlong)).set_state(saved)


def test_sources_in_stored_order_gain_another_only_before_they_repeat():
    def loader(names):
        sources = {name: numbered_rows(2, first=10 * "abc".index(name)) for name in names}
        return jpd.Loader(sources=sources, batch_size=2, shuffle=False)

    batches = iter(loader("abc"))
    batches.set_state(state_after(loader("ab"), 2))
    assert next(batches)["id"].tolist() == [20, 21]
    for names, steps in (("abc", 3), ("acb", 2), ("ba", 1)):
        with pytest.raises(jpd.ConfigError, match="one after another"):
            iter(loader(names)).set_state(state_after(loader("ab"), steps))


def test_an_edit_between_the_sampled_blocks_is_refused(tmp_path):
    text = "".join(f"document number {number}\n" for number in range(20_000))
    (path := tmp_path / "a.txt").write_text(text)
    config = {"sources": {"web": {"format": "text", "path": path}}, "tokenizer": {"path": "bytes"}}
    config |= {"packing": {"method": "none", "length": 32}, "batch_size": 4}
    state = state_after(jpd.Loader(**config), 2)
    path.write_text(text.replace("number 3000\n", "number\n3000\n"))
    with pytest.raises(jpd.ConfigError, match="sources.web: its data is not"):
        resumed(config, state)
    del state["fingerprint"]["sources"]["web"]["content"]  # Release 2 saved only the counts.
    with pytest.raises(jpd.ConfigError, match="sources.web: its data had 20000 records.*now has 20001"):
        resumed(config, state)


@pytest.mark.parametrize("override", ["packing.pad_id=0", "sources.a.packing={pad_id: 0, method: concat}"])
def test_writing_out_a_default_is_no_change(config, override):
    assert resumed(config, state_after(jpd.Loader.from_config(config), 5), [override]).metrics()["step"] == 5


def test_a_state_needs_no_second_look_at_a_packed_sources_tokenizer(monkeypatch):
    rows = jpd.Packing(method="concat", length=2).rows(["ab"], tokenizer=jpd.Tokenizer(path="bytes"))
    loader = jpd.Loader(sources={"data": rows}, batch_size=1)
    monkeypatch.delattr("jax_pretrain_data._src.corpus.context.load_tokenizer")
    assert state_after(loader, 1)["fingerprint"]["sources"]["data"]["options"]["tokenizer"]


def test_a_long_history_gives_a_small_state_and_a_short_error():
    names = [f"source{number}" for number in range(60)]
    stages = [
        {"step": step, "weights": dict.fromkeys(names, 2) | {"source0": step}} for step in range(1, 300)
    ]
    config = {"sources": dict.fromkeys(names, numbered_rows(2)), "batch_size": 1, "stages": stages}
    state = state_after(jpd.Loader(**config), 301)
    assert len(json.dumps(state)) < 50_000
    assert resumed(config, state).get_state() == state
    for number, where in ((5, r"before step 2\d\d"), (290, "at step 291")):
        with pytest.raises(jpd.ConfigError, match=f"^stages: .*{where}") as error:
            resumed(config, state, [f"stages.{number}.weights.source1=7"])
        assert len(str(error.value)) < 300


def test_a_copy_of_a_loader_refuses_data_that_has_changed(tmp_path):
    write_corpus(tmp_path / "a", numbered_documents([9, 9]))
    loader = causal_loader(jpd.sources.Megatron(path=tmp_path), 4, epochs=1)
    pickled = pickle.dumps(loader)
    assert_same_batch(pickle.loads(pickled).batch(1), loader.batch(1))
    write_corpus(tmp_path / "b", numbered_documents([9]))
    with pytest.raises(jpd.DataError, match="'data' has changed since its loader was pickled"):
        pickle.loads(pickled)
