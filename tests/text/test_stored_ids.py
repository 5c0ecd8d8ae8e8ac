"""Columns beside `input_ids` are honoured, or refused by name."""

import json
import tracemalloc

import pyarrow
import pyarrow.parquet
import pytest

import jax_pretrain_data as jpd
from jax_pretrain_data._src.cli.main import main
from tests.support import assert_same_batch, causal_loader, segments

ONE_PASS = {"shuffle": False, "epochs": 1}


@pytest.fixture(params=["json", "arrow", "python"])
def stored(request, tmp_path):
    def store(records):
        if request.param == "json":
            (tmp_path / "a.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
        elif request.param == "arrow":
            names = {name for record in records for name in record}
            table = pyarrow.table({name: [record.get(name) for record in records] for name in names})
            pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
        return records if request.param == "python" else {"format": request.param, "path": tmp_path}

    return store


def first_batch(source, method="none", **keys):
    return causal_loader({"data": source}, 6, method, **ONE_PASS, **keys).batch(0)


@pytest.mark.parametrize("name", ["loss_mask", "label_mask", "assistant_mask", "completion_mask"])
@pytest.mark.parametrize("kind", [int, float, bool])
def test_only_a_masks_ones_are_trained(stored, name, kind):
    batch = first_batch(stored([{"input_ids": [1, 2, 3, 4], name: [*map(kind, [0, 0, 1, 1])]}]))
    assert segments(batch, "targets") == [[0, 3, 4, 0]]


@pytest.mark.parametrize(
    "column",
    [
        {"seq_lengths": [2, 2]},
        {"cu_seqlens": [0, 1, 4]},
        {"position_ids": [0, 1, 0, 1]},
        {"segment_ids": [1, 1, 2, 2]},
        {"loss_mask": [0, 0.5, 1, 1]},
        {"shift_labels": [2, 3, 4, -100]},
        {"label_ids": [-100, -100, 3, 4]},
        {"prompt_length": 2},
        {"response_mask": [0, 1, 1, 1]},
        {"weight": 0.5},
        {"images": ["boat.jpg"]},
        {"masked_lm_positions": [1]},
    ],
    ids=lambda column: next(iter(column)),
)
def test_what_cannot_be_honoured_is_refused_by_name(stored, column):
    source = stored([{"input_ids": [5, 6]}, {"input_ids": [1, 2, 3, 4]} | column])
    with pytest.raises(jpd.DataError, match=f"(line 2|record 1): .*'{next(iter(column))}'"):
        first_batch(source)


def test_columns_that_change_nothing_are_accepted(stored):
    harmless = {"seq_lengths": [2], "images": [], "weight": 1, "special_tokens_mask": [1, 0, 0]}
    padded = {"input_ids": [0, 7, 8], "attention_mask": [0, 1, 1], "position_ids": [1, 0, 1]}
    assert segments(first_batch(stored([padded | harmless] * 2))) == [[7, 8], [7, 8]]


def test_shifted_labels_are_refused_under_next_token(stored):
    source = stored(
        [{"input_ids": [1, 2], "labels": [-100, 2]}, {"input_ids": [3, 4, 5], "labels": [4, 5, 6]}]
    )
    assert segments(first_batch(source, allow="shifted_labels"), "targets") == [[2, 0], [5, 6, 0]]
    with pytest.raises(jpd.ConfigError, match="(line 2|record 1): the id 3 has the label 4"):
        first_batch(source)
    assert segments(first_batch(source, transforms=[]), "targets") == [[0, 2], [4, 5, 6]]


def test_so_are_those_of_records_that_are_not_packed(stored):
    row = {"input_ids": [3, 4, 9], "segment_ids": [1, 1, 0], "labels": [-100, 4, 0]}
    sources = {"data": stored([row, row | {"labels": [4, 5, 0]}])}
    loader = jpd.Loader(sources=sources, transforms=[{"kind": "next_token"}], batch_size=1, **ONE_PASS)
    assert loader.batch(0)["targets"].tolist() == [[4, 0, 0]]
    with pytest.raises(jpd.ConfigError, match="record 1: the id 3 has the label 4"):
        loader.batch(1)


LABELLED, BARE = {"input_ids": [1, 2, 3], "loss_mask": [0, 0, 1]}, {"input_ids": [4, 5]}


@pytest.mark.parametrize("records", [[LABELLED, BARE], [BARE, LABELLED], [BARE] * 8192 + [LABELLED]])
def test_a_mask_that_some_records_lack_is_refused(stored, records):
    with pytest.raises(jpd.ConfigError, match="without `labels` or a mask"):
        first_batch(stored(records), "concat")


def test_so_is_one_that_a_file_lacks_but_text_needs_none(tmp_path):
    source, keys = {"format": "json", "path": tmp_path}, {"tokenizer": {"path": "bytes"}}
    for name, record in (("a", LABELLED), ("b", {"text": "x"})):
        (tmp_path / f"{name}.jsonl").write_text(json.dumps(record))
    assert segments(first_batch(source, **keys), "targets") == [[0, 3, 0], [256, 0]]
    (tmp_path / "c.jsonl").write_text(json.dumps(BARE))
    with pytest.raises(jpd.ConfigError, match="c.jsonl: it holds ids without `labels` or a mask"):
        first_batch(source, **keys)


MASKED = [
    {
        "input_ids": [1, 9, 2],
        "labels": [-100, 5, -100],
        "token_type_ids": [0, 0, 1],
        "next_sentence_label": 1,
    },
    {"input_ids": [1, 6, 0], "labels": [-100, 6, -100], "attention_mask": [1, 1, 0]},
]


def test_stored_masks_types_and_sentence_labels_reach_the_batch(stored):
    batch = first_batch(stored(MASKED), "best_fit", packing={"max_segments": 3}, transforms=[])
    assert batch["input_ids"][0].tolist() == [1, 9, 2, 1, 6, 0]
    assert batch["targets"][0].tolist() == [0, 5, 0, 0, 6, 0]
    assert batch["loss_weights"][0].tolist() == [0, 1, 0, 0, 1, 0]
    assert batch["token_type_ids"][0].tolist() == [0, 0, 1, 0, 0, 0]
    assert batch["next_sentence_labels"][0].tolist() == [1, -1, -1]


def test_fresh_masks_start_from_the_original_tokens(stored):
    masking = {"kind": "mask_tokens", "rate": 1.0, "mask_id": 9, "vocab_size": 10, "special_ids": [1, 2]}
    assert first_batch(stored(MASKED), transforms=[masking])["targets"][0].tolist() == [0, 5, 0, 0, 0, 0]


def test_a_column_that_comes_late_in_a_file_or_in_one_file_only(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"input_ids": [1]}\n' * 9000 + json.dumps(MASKED[0]))
    (tmp_path / "b.jsonl").write_text('{"input_ids": [3, 4]}')
    allow = ["missing_columns", "shifted_labels"]
    batch = first_batch({"format": "json", "path": tmp_path, "records": [8999, 9002], "allow": allow})
    assert segments(batch, "token_type_ids") == [[0], [0, 0, 1], [0, 0]]
    assert batch["next_sentence_labels"][:3, 0].tolist() == [-1, 1, -1]


def test_a_python_source_whose_first_record_is_bad_is_cut_as_a_file_is(tmp_path):
    records = [{"input_ids": [-1]}, {"input_ids": list(range(1000, 1009))}]
    (tmp_path / "a.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    keys = {"tokenizer": {"path": "google-bert/bert-base-uncased"}, "bad_records": "mask"}
    from_python, from_file = (
        first_batch(source, packing={"overlong": "split"}, **keys)
        for source in (records, {"format": "json", "path": tmp_path})
    )
    assert_same_batch(from_python, from_file)
    assert segments(from_python) == [list(range(1000, 1006)), [1006, 1007, 1008]]


def test_masked_records_cost_a_few_bytes_each_and_verify_lists_them_all(tmp_path, capsys):
    count = 30_000
    (tmp_path / "a.jsonl").write_text('{"input_ids": [1, 2]}\n' + "".join(f"{i}\n" for i in range(count)))
    keys = {"sources": {"data": {"format": "json", "path": str(tmp_path / "a.jsonl")}}, "batch_size": 4}
    keys |= {"packing": {"method": "concat", "length": 4}, "bad_records": "mask"}
    jpd.Loader(**keys).batch(0)
    tracemalloc.start()
    batches = iter(jpd.Loader(**keys))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert batches.metrics()["bad_records"] == count
    assert peak < 2_000_000  # one block of messages, whatever their number
    (tmp_path / "run.yaml").write_text(json.dumps(keys))
    assert main(["verify", f"--config={tmp_path / 'run.yaml'}", "--json"]) == 1
    listed = json.loads(capsys.readouterr().out)["sources"]["data"]["bad_records"]
    assert [one["line"] for one in listed] == list(range(2, count + 2))
    assert all(f"it is {one['line'] - 2}," in one["problem"] for one in listed)
