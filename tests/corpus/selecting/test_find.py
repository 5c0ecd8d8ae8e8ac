"""`loader.find` and the `find` command. `test_oracle.py` holds it against `trace` in random runs."""

import collections
import json

import numpy as np
import pytest

import jax_pretrain_data as jpd
from jax_pretrain_data._src.cli.main import main
from jax_pretrain_data._src.core.random import make_key, permute, unpermute
from tests.corpus.selecting.support import causal, one_epoch, scored, write
from tests.formats.bert_hdf5 import support as bert


def assert_inverts_trace(loader, stop):
    places = collections.defaultdict(set)
    for step in range(stop):
        for row, spans in enumerate(loader.trace(step)):
            for span in spans:
                places[span.source, span.file, span.record].add((step, row))
    assert places
    for record, expected in places.items():
        assert loader.find(*record, stop) == sorted(expected), record


@pytest.mark.parametrize("size", [1, 2, 63, 64, 65, 1000, 2**40 + 1])
def test_a_permutation_is_inverted(size):
    key = make_key(size)
    for index in np.random.default_rng(0).integers(size, size=50).tolist():
        assert unpermute(permute(index, size, key), size, key) == index


def test_rows_without_packing_bert_shards_and_pairs(tmp_path):
    table = write(tmp_path / "a", "arrow", [[{"id": n + k} for n in range(23)] for k in (0, 1)])
    table |= {"records": [3, 40], "shuffle_window": 12, "shuffle_lanes": 2}
    for source in (table, table | {"where": {"id": {"min": 5}}}):
        assert_inverts_trace(one_epoch(source, None, shuffle=True, epochs=3), 6)
    bert.write_shards(tmp_path / "a", [9, 8])
    assert_inverts_trace(bert.loader(tmp_path / "a", shuffle=True, epochs=2, batch_size=4), 9)
    pairs = [{"prompt": "p", "chosen": "c" * n, "rejected": "r"} for n in range(1, 12)]
    source = write(tmp_path / "b", "json", [pairs]) | {"pairs": True}
    assert_inverts_trace(
        causal(source, 32, "best_fit", packing={"max_segments": 4}, tokenizer={"path": "bytes"}), 4
    )


def test_a_far_step_is_found_without_the_steps_before_it():
    sources = {"a": scored(50), "b": scored(20)}
    loader = jpd.Loader(
        sources=sources, weights={"a": 10**9, "b": 1}, packing={"method": "none", "length": 8}, batch_size=4
    )
    places = loader.find("b", "b", 7, stop=10**11)
    assert len(places) == 20 and all(loader.trace(step)[row][0].record == 7 for step, row in places)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("aa", "x/0.jsonl", 0, 5), "source: there is no source 'aa'. Did you mean 'a'"),
        (("a", "1.jsonl", 0, 5), "file: there is no file 1.jsonl in source 'a'"),
        (("a", "0.jsonl", 0, 5), "file: 0.jsonl stands for both"),
        (("a", "x/0.jsonl", 5, 5), r"record: \S+ has no record 5"),
        (("a", "x/0.jsonl", -1, 5), r"record: \S+ has no record -1"),
        (("a", "x/0.jsonl", 0), "stop: this run is endless"),
        (("a", "x/0.jsonl", 0, -1), "stop: got -1"),
        (("a", "x/0.jsonl", 0, 10**12), "stop: the source has .* epochs"),
    ],
)
def test_bad_arguments_are_named(tmp_path, arguments, message):
    write(tmp_path / "x", "json", [scored(5)])
    write(tmp_path / "y", "json", [scored(6)])
    with pytest.raises(jpd.ConfigError, match=message):
        causal({"format": "json", "path": str(tmp_path)}, 8).find(*arguments)


def test_a_blend_is_refused(tmp_path):
    write(tmp_path, "megatron", [scored(9)])
    blend = jpd.sources.MegatronBlend(data_path=[str(tmp_path / "0")], length=4)
    with pytest.raises(jpd.ConfigError, match="source: 'a' has Megatron's own order"):
        jpd.Loader(sources={"a": blend}, batch_size=1).find("a", "0.bin", 0)


def test_a_spike_from_show_to_find_to_exclude_to_resume(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "data", "json", [scored(20), scored(20, 20)])
    source = {"format": "json", "path": "data", "where": {"score": {"min": 1}}, "exclude": "out.jsonl"}
    keys = {"batch_size": 2, "steps": 30, "packing": {"method": "concat", "length": 8}}
    (tmp_path / "run.yaml").write_text(json.dumps(keys | {"sources": {"a": source}}))
    (tmp_path / "out.jsonl").touch()
    before = jpd.Loader.from_config("run.yaml")
    state = iter(before).get_state()

    def command(*words, status=0):
        assert main([*words, "--config=run.yaml"]) == status
        return "".join(capsys.readouterr())

    span = json.loads(command("show", "--step=9", "--json"))["rows"][1]["spans"][0]
    flags = [f"--{name}={span[name]}" for name in ("source", "file", "record")]
    *lines, entry = command("find", *flags).splitlines()
    assert "  step 9, row 1" in lines
    (tmp_path / "out.jsonl").write_text(entry)
    resumed = iter(jpd.Loader.from_config("run.yaml"))
    resumed.set_state(state)
    changed = [
        f"  step {step}, row {row}"
        for step, batch in enumerate(resumed)
        for row in np.flatnonzero((batch["input_ids"] != before.batch(step)["input_ids"]).any(axis=1))
    ]
    assert changed == lines[1:-1]
    assert "record 0 is not selected" in command("find", *flags[:2], "--record=0")
    assert "has no record 1000" in command("find", *flags[:2], "--record=1,000", status=1)
    assert "--record: got 'x'" in command("find", *flags[:2], "--record=x", status=1)
    assert "--record" in command("find", *flags[:2], status=2)
