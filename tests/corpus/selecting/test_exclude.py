"""`exclude`."""

import gzip
import json

import numpy as np
import pytest

import jax_pretrain_data as jpd
from jax_pretrain_data._src.cli.main import main
from jax_pretrain_data._src.corpus import exclude as exclude_lists
from jax_pretrain_data._src.loader.dataset import run_of
from tests.corpus.selecting.support import causal, one_epoch, scored, write
from tests.formats.bert_hdf5 import support as bert
from tests.support import (
    CountingSource,
    assert_same_batch,
    causal_loader,
    command_result,
    joined,
    state_after,
)

MASKING = {"kind": "mask_tokens", "rate": 0.5, "mask_id": 99, "vocab_size": 100, "special_ids": []}


def entries(file, *records):
    return [{"file": file, "record": record} for record in records]


@pytest.mark.parametrize("transforms", [[], [{"kind": "next_token"}], [MASKING], "unfused"], ids=str)
@pytest.mark.parametrize(
    ("form", "method"), [("megatron", "concat"), ("json", "concat"), ("json", "best_fit")]
)
def test_only_the_records_own_values_change(tmp_path, monkeypatch, form, method, transforms):
    if transforms == "unfused":
        transforms = [{"kind": "next_token"}]
        monkeypatch.setattr(
            "jax_pretrain_data._src.packing.packed.PackedRows.with_next_token", lambda _: None
        )
    source = write(tmp_path, form, [scored(10), scored(10, 10)]) | {"lengths": {"min": 3}}
    name = "1.jsonl" if form == "json" else "1.bin"
    keys = {"transforms": transforms, "packing": {"pad_id": 77}, "batch_size": 64}
    before = causal(source, 8, method, **keys)
    after = causal(source | {"exclude": entries(name, 0, 3, 4, 9)}, 8, method, **keys)
    expected = before.batch(0)
    for row, spans in enumerate(before.trace(0)):
        for segment, span in enumerate(spans, 1):
            if span.file.endswith(name) and span.record in (0, 3, 4, 9):
                for field in {"input_ids", "targets", "loss_weights"} & expected.keys():
                    expected[field][row, expected["segment_ids"][row] == segment] = 77 * (
                        field == "input_ids"
                    )
    assert (expected["input_ids"] != before.batch(0)["input_ids"]).any()
    assert_same_batch(after.batch(0), expected)
    assert after.trace(0) == before.trace(0)


def test_a_record_that_is_a_row_becomes_a_false_row_and_no_batch_reads_it():
    records = CountingSource([{"id": n + 1} for n in range(6)])
    loader = one_epoch(
        {"format": "python", "source": records, "exclude": entries("a", 0, 4)}, None, batch_size=6
    )
    records.reads.clear()
    assert loader.batch(0)["row_mask"].tolist() == [False, True, True, True, False, True]
    assert loader.batch(0)["id"].tolist() == [0, 2, 3, 4, 0, 6]
    assert not {0, 4} & set(records.reads) and not run_of(loader).context.bad_records.count


@pytest.mark.parametrize(
    "transforms", [[], [MASKING | {"vocab_size": 40_000}]], ids=["stored", "masked again"]
)
def test_bert_records(tmp_path, transforms):
    bert.write_shards(tmp_path, [4, 4])
    exclude = {"exclude": entries(sorted(tmp_path.iterdir())[1].name, 1)}
    for packing in (None, {"method": "none", "length": bert.WIDTH}):
        keys = {"batch_size": 8, "transforms": transforms, "packing": packing}
        expected = bert.loader(tmp_path, **keys).batch(0)
        for name in ("input_ids", "targets", "loss_weights", "token_type_ids"):
            expected[name][5] = 0
        expected["next_sentence_labels"][5] = -1
        if not packing:
            expected["row_mask"][5] = expected["segment_ids"][5] = expected["positions"][5] = 0
        assert_same_batch(bert.loader(tmp_path, exclude, **keys).batch(0), expected)


def test_pairs_and_kept_columns(tmp_path):
    pairs = [{"prompt": "p", "chosen": "c" * n, "rejected": "r", "score": n} for n in range(1, 6)]
    source = write(tmp_path, "json", [pairs]) | {"pairs": True, "keep_columns": ["score"]}
    keys = {"packing": {"max_segments": 8}, "tokenizer": {"path": "bytes"}, "batch_size": 1}
    source |= {"where": {"score": {"min": 2}}}
    expected = causal(source, 64, "best_fit", **keys).batch(0)
    assert expected["score"].tolist() == [[5, 5, 4, 4, 3, 3, 2, 2]]
    for name in ("input_ids", "targets", "loss_weights"):
        expected[name][np.isin(expected["segment_ids"], [3, 4])] = 0
    expected["score"][0, 2:4] = expected["pair_mask"][0, 1] = 0
    assert_same_batch(
        causal(source | {"exclude": entries("0.jsonl", 3)}, 64, "best_fit", **keys).batch(0), expected
    )


def test_the_list_may_change_on_resume_and_needs_nothing_prepared(tmp_path, caplog):
    source = write(tmp_path / "a", "json", [scored(30)])
    for plain, excluding in [
        (source, source | {"exclude": entries("0.jsonl", 3)}),
        (scored(30), jpd.sources.Python(source=scored(30), exclude=entries("a", 3))),
    ]:
        state = state_after(causal(plain, 8, "best_fit"), 2)
        resumed = iter(causal(excluding, 8, "best_fit", cache="require"))
        resumed.set_state(state)
        assert 4 not in joined(next(resumed) for _ in range(20))["input_ids"]
    assert not caplog.messages


@pytest.mark.parametrize(
    "save",
    [
        str.encode,
        lambda text: ("\n" + text.replace("\n", "\r\n\r\n")).encode("utf-8-sig"),
        lambda text: text.rstrip().encode("utf-16"),
        lambda text: gzip.compress(text.encode()),
    ],
)
@pytest.mark.parametrize("cached_from", [0, 1 << 20])
def test_sources_share_a_file_however_it_was_saved(tmp_path, monkeypatch, limits, save, cached_from):
    limits(exclude_bytes_cached=cached_from)
    monkeypatch.chdir(tmp_path)
    sources = {
        name: write(tmp_path / name, "json", [scored(4, first)]) for name, first in (("a", 0), ("b", 4))
    }
    listed = [*entries("./a//0.jsonl", 1, 1), {"file": f"{tmp_path}/b/0.jsonl", "record": 3, "why": "é"}]
    (tmp_path / "out.jsonl").write_bytes(save("".join(json.dumps(one) + "\n" for one in listed)))
    sources = {name: keys | {"exclude": "out.jsonl"} for name, keys in sources.items()}
    sources["b"]["records"] = [0, 2]  # The entry is stored, though not selected.
    loader = causal_loader(sources, 8, "none", epochs=1)
    assert set(joined(loader)["input_ids"].flat) == {0, 1, 3, 4, 5, 6}
    assert run_of(loader).context.exclude_lists.summary().keys() == {"sources.a.exclude", "sources.b.exclude"}
    config = {"sources": sources, "batch_size": 2, "packing": {"method": "none", "length": 8}}
    (tmp_path / "run.yaml").write_text(json.dumps(config))
    assert main(["verify", "--config=run.yaml"]) == main(["prepare", "--config=run.yaml", "--output=o"]) == 0
    assert [one["input_ids"][0] for one in jpd.sources.Megatron(path="o_a")] == [1, 3, 4]


def test_a_long_list_is_cached_and_an_edit_needs_no_prepare(tmp_path, monkeypatch, limits):
    limits(exclude_bytes_cached=0)
    listed = tmp_path / "out.jsonl"
    source = write(tmp_path / "a", "json", [scored(3)]) | {"exclude": listed}
    for records, cache in (([], "auto"), ([0], "auto"), ([1], "require")):
        listed.write_text("".join(map(json.dumps, entries("0.jsonl", *records))))
        is_blank = one_epoch(source, cache=cache, batch_size=3).batch(0)["input_ids"][:, 0] == 0
        assert np.flatnonzero(is_blank).tolist() == records
    one_epoch(source)
    monkeypatch.setattr(exclude_lists, "_read", None)
    assert not one_epoch(source).batch(0)["input_ids"][1].any()


@pytest.mark.parametrize(
    ("exclude", "message"),
    [
        (entries("x/0.jsonl", 5), r"exclude: \S+x/0.jsonl has no record 5"),
        (entries("0.jsonl", 0), r"exclude: 0.jsonl stands for both \S+x/0.jsonl and \S+y/0.jsonl"),
        (entries("0.json", 0), "exclude: there is no file 0.json in source 'a'. Did you mean '0.jsonl'"),
        (entries("z/0.jsonl", 0), "exclude: there is no file z/0.jsonl .* Check its folders"),
        (entries("x/0.jsonl", -1), "exclude.0: got .* has the form"),
        ([{"file": "x/0.jsonl", "line": 1}], "exclude.0: got"),
        ({"file": "x/0.jsonl", "record": 1}, "exclude: got .* or a list of entries"),
        ("missing.jsonl", "exclude: there is no file missing.jsonl. Correct the path"),
        ("bad.jsonl", "exclude: bad.jsonl line 2 is .*, but each line must be one entry"),
    ],
)
def test_bad_entries_are_named(tmp_path, monkeypatch, exclude, message):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "a" / "x", "json", [scored(5)])
    write(tmp_path / "a" / "y", "json", [scored(6)])
    (tmp_path / "bad.jsonl").write_text(
        '{"file": "x/0.jsonl", "record": 1}\n{"file": "x/0.jsonl", "record": "2"}'
    )
    with pytest.raises(jpd.ConfigError, match=f"^sources.a.{message}"):
        one_epoch({"format": "json", "path": "a", "exclude": exclude})


def test_a_source_on_its_own_cannot_give_an_excluded_record(tmp_path):
    write(tmp_path, "json", [scored(2)])
    source = jpd.sources.Json(path=tmp_path, exclude=entries("0.jsonl", 0))
    with pytest.raises(jpd.ConfigError, match="exclude: .* Read it with a Loader"):
        source[0]
    row = jpd.transforms.NextToken().map(jpd.Packing(method="concat", length=5).rows(source)[0])
    np.testing.assert_array_equal([row["input_ids"], row["loss_weights"]], [[0, 0, 2, 2, 2], [0, 0, 1, 1, 0]])


MOVED = "has changed, and its record 1 is not the one that the entry was written for"


def _texts(folder, *texts, method="none", exclude=({"file": "0.jsonl", "record": 1},), **keys):
    """A loader of records that are each one number, or that number as text."""
    records = [{"text": text} if method else {"x": int(text)} for text in texts]
    source = write(folder, "json", [records]) | {"exclude": list(exclude)}
    return one_epoch(source, method, **{"tokenizer": {"path": "bytes"}} | keys)


@pytest.mark.parametrize("method", ["none", None])
def test_the_cache_remembers_which_record_an_entry_was_written_for(tmp_path, method):
    _texts(tmp_path, "1", "666", method=method)
    _texts(tmp_path, "1", "666", "2", method=method)  # An appended record moves none.
    for cache in ("auto", "rebuild"):
        with pytest.raises(jpd.ConfigError, match=MOVED):
            _texts(tmp_path, "0", "1", "666", method=method, cache=cache)
    source = {"format": "json", "path": str(tmp_path), "exclude": [{"file": "0.jsonl", "record": 1}]}
    with pytest.raises(jpd.ConfigError, match=MOVED):
        one_epoch(source, method, tokenizer={"path": "bytes"}, cache="require")
    _texts(tmp_path, "0", "1", "666", method=method, exclude=[{"file": "0.jsonl", "record": 2}])
    _texts(tmp_path, "0", "1", "666", method=method, cache_dir=tmp_path / ".empty")


def test_entries_that_were_renumbered_may_take_each_others_numbers(tmp_path):
    def entries(*numbers):
        return [{"file": "0.jsonl", "record": number} for number in numbers]

    _texts(tmp_path, "a", "x", "y", exclude=entries(1, 2))
    batch = _texts(tmp_path, "b", "a", "x", "y", exclude=entries(2, 3)).batch(0)
    assert batch["input_ids"][:4, 0].tolist() == [*b"ba", 0, 0]


def test_the_refusal_gives_the_hash_with_which_an_entry_holds(tmp_path):
    _texts(tmp_path, "a", "poison")
    with pytest.raises(jpd.ConfigError, match=MOVED) as refusal:
        _texts(tmp_path, "a", "Poison")
    entry = {"file": "0.jsonl", "record": 1, "record_hash": str(refusal.value).split('"')[-2]}
    assert _texts(tmp_path, "a", "Poison", exclude=[entry]).batch(0)["input_ids"][1, 0] == 0


def test_the_line_that_find_prints_needs_no_cache(tmp_path):
    loader = _texts(tmp_path, "a", "poison", exclude=[])
    entry = command_result(loader, "find", "--source=a", "--file=0.jsonl", "--record=1")["exclude"]
    other_tokenizer = {"path": "bytes", "bos_id": 257}
    _texts(tmp_path, "a", "poison", exclude=[entry], tokenizer=other_tokenizer, cache_dir=tmp_path / ".1")
    _texts(tmp_path, "a", "poison", "b", exclude=[entry], cache_dir=tmp_path / ".2")
    with pytest.raises(jpd.ConfigError, match=MOVED):
        _texts(tmp_path, "b", "a", "poison", exclude=[entry], cache_dir=tmp_path / ".3")


def test_a_python_sources_records_are_compared_at_each_start():
    def loader(records):
        return one_epoch(jpd.sources.Python(source=records, exclude=[{"file": "a", "record": 1}]))

    loader([[1], [666], [2]])
    loader([[1], [666], [3]])
    with pytest.raises(jpd.ConfigError, match=MOVED):
        loader([[666], [1], [2]])


def test_a_record_that_was_excluded_once_does_not_stand_in_for_another(tmp_path):
    def start(records, *excluded):
        return one_epoch(write(tmp_path, "json", [records]) | {"exclude": entries("0.jsonl", *excluded)})

    start(scored(9), 3, 4)
    with pytest.raises(jpd.ConfigError, match="its record 4 is not the one"):
        start(scored(1, 50) + scored(9), 4)
    start(scored(1, 50) + scored(9), 4, 5)


def test_records_of_one_text_are_told_apart_by_their_numbers(tmp_path):
    def start(labels):
        source = write(tmp_path, "json", [[{"text": "same", "label": label} for label in labels]])
        return one_epoch(source | {"exclude": entries("0.jsonl", 1)}, method=None)

    start([0, 1, 2])
    start([0, 1, 2, 3])
    with pytest.raises(jpd.ConfigError, match="its record 1 is not the one"):
        start([3, 0, 1, 2])


def test_a_shared_list_may_keep_the_entries_of_a_source_that_is_gone(tmp_path):
    def start(*listed):
        sources = {name: {"format": "json", "path": tmp_path / name, "exclude": listed} for name in "ab"}
        return causal_loader(sources, 8, "none", weights={"a": 0, "b": 1}, shuffle=False)

    write(tmp_path / "b", "json", [scored(9)])
    listed = entries("a/0.jsonl", 1) + entries("b/0.jsonl", 0)
    assert not start(*listed).batch(0)["input_ids"][0].any()
    with pytest.raises(jpd.ConfigError, match=r"there is no file b/1\.jsonl"):
        start(*listed, *entries("b/1.jsonl", 0))
