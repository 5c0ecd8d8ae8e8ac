import contextlib
import json
import shutil

import grain
import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

import jax_pretrain_data as jpd
from jax_pretrain_data._src.formats.arrow import shard, tables
from tests.formats.columns import damaged_copies, documents, epoch, spare_descriptors
from tests.image_support import encoded, picture
from tests.support import assert_same_batch, joined, segments
from tests.text.support import PLAIN, chat

KINDS = ["parquet", "feather", "arrow"]
TOKENISED = [{"input_ids": [i] * (i % 4 + 1), "labels": [-100] + [i] * (i % 4)} for i in range(10)]


def write(path, table, rows=3, **keys):
    table = pa.Table.from_pylist(table) if isinstance(table, list) else table
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(table, path, row_group_size=rows, write_page_checksum=True)
    else:
        is_file = path.suffix == ".feather"
        options = pa.ipc.IpcWriteOptions(compression="lz4" if is_file else None)
        with (pa.ipc.new_file if is_file else pa.ipc.new_stream)(
            path, table.schema, options=options
        ) as writer:
            writer.write_table(table, rows)
    return jpd.sources.Arrow(path=path, **keys)


@pytest.mark.parametrize("kind", KINDS)
def test_records_come_as_stored_in_any_order(tmp_path, kind):
    records = [
        {"text": f"t{i}", "image": {"bytes": bytes([i]), "path": "a"}, "n": i or None} for i in range(10)
    ]
    table = pa.Table.from_pylist(records)
    for stored in (table, table.set_column(0, "text", table["text"].dictionary_encode())):
        source = write(tmp_path / f"a.{kind}", stored)
        assert [source[i] for i in (9, 0, 4, 3)] == [records[i] for i in (9, 0, 4, 3)]
        assert documents(source) == [record["text"] for record in records]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("lists", [pa.list_(pa.int64()), pa.large_list(pa.int32()), pa.list_(pa.int16())])
def test_token_ids_are_read_in_bulk(tmp_path, monkeypatch, kind, lists):
    monkeypatch.delattr(shard, "_records")
    table = pa.Table.from_pylist(TOKENISED, pa.schema({"input_ids": lists, "labels": lists}))
    table = table.rename_columns(["tokens", "labels"])
    source = write(tmp_path / f"a.{kind}", table, columns={"input_ids": "tokens"})
    assert_same_batch(epoch(source), epoch(TOKENISED))


@pytest.mark.parametrize(
    ("bad", "match"),
    [
        ({"input_ids": None, "labels": None}, "'input_ids' is null"),
        ({"input_ids": [1, None], "labels": [1, 1]}, "must be a list of integers"),
        ({"input_ids": [1, 2], "labels": [1]}, "2 input_ids but 1 labels"),
        ({"input_ids": [2**31], "labels": [1]}, "holds 2147483648"),
    ],
)
def test_a_bad_record_is_named_or_masked(tmp_path, bad, match):
    source = write(tmp_path / "a.parquet", [*TOKENISED[:4], bad, *TOKENISED[4:]])
    with pytest.raises(jpd.DataError, match=f"a.parquet record 4: .*{match}"):
        epoch(source)
    assert segments(epoch(source, bad_records="mask")) == segments(epoch(TOKENISED))


def test_conversations_read_as_they_do_from_a_list(tmp_path):
    records = [chat("user", "Q", "assistant", "A"), chat("user", "R", "assistant", "")]
    records[1]["messages"][1]["tool_calls"] = [{"function": {"name": "f", "arguments": "{}"}}]
    tokenizer = {"path": "bytes", "chat_template": PLAIN}
    source = write(tmp_path / "a.parquet", records)
    assert_same_batch(epoch(source, tokenizer=tokenizer), epoch(records, tokenizer=tokenizer))


def test_unknown_and_preference_columns_are_listed(tmp_path):
    with pytest.raises(jpd.DataError, match="it has the columns 'prompt', 'response'"):
        epoch(write(tmp_path / "a.parquet", [{"prompt": "Q", "response": "A"}]))
    with pytest.raises(jpd.DataError, match="preference columns 'chosen'"):
        epoch(write(tmp_path / "b.parquet", [{"input_ids": [1], "chosen": "A"}]))


def test_a_saved_data_set_is_its_listed_shards(tmp_path):
    folder = tmp_path / "train"
    folder.mkdir()
    names = ["data-00000-of-00002.arrow", "data-00001-of-00002.arrow"]
    for name, text in zip([*names, "cache-1f.arrow"], "abc", strict=True):
        write(folder / name, [{"text": text}])
    (folder / "state.json").write_text(json.dumps({"_data_files": [{"filename": name} for name in names]}))
    (tmp_path / "dataset_dict.json").write_text('{"splits": ["train"]}')
    assert documents(jpd.sources.Arrow(path=folder)) == ["a", "b"]
    assert documents(jpd.sources.Arrow(path=tmp_path)) == ["a", "b"]
    (folder / names[1]).unlink()
    with pytest.raises(jpd.DataError, match="00001-of-00002.arrow: .* it is missing"):
        documents(jpd.sources.Arrow(path=folder))


@pytest.mark.parametrize("kind", KINDS)
def test_a_cut_file_is_never_taken_for_a_shorter_one(tmp_path, kind):
    whole = write(tmp_path / f"whole.{kind}", TOKENISED).path
    with open(whole, "rb") as stream:
        data = stream.read()
    for size in range(0, len(data), 8 if kind == "arrow" else 200):
        (tmp_path / "cut").write_bytes(data[:size])
        with pytest.raises(jpd.DataError, match="cut: it is cut off or damaged"):
            len(jpd.sources.Arrow(path=tmp_path / "cut"))


@pytest.mark.parametrize("kind", KINDS)
def test_damaged_files_raise_only_data_errors(tmp_path, kind):
    path = tmp_path / f"a.{kind}"
    write(path, [record | {"text": "words"} for record in TOKENISED])
    refused = 0
    for content in damaged_copies(path.read_bytes(), 40):
        path.write_bytes(content)
        refused += 1
        with contextlib.suppress(jpd.DataError):
            list(jpd.sources.Arrow(path=path))
            refused -= 1
    assert refused > 10


def test_a_shuffled_epoch_of_a_large_file_decodes_each_row_group_about_once(tmp_path, monkeypatch, limits):
    limits(window_bytes=4000)
    decoded, block = [], tables.Parquet.block
    monkeypatch.setattr(tables.Parquet, "block", lambda *call: decoded.append(call[1]) or block(*call))
    source = write(tmp_path / "a.parquet", pa.table({"n": np.arange(2000)}), rows=50)
    loader = jpd.Loader(sources={"data": source}, batch_size=20, epochs=1)
    numbers = joined(map(loader.batch, range(100)))["n"].tolist()
    assert sorted(numbers) == list(range(2000)) != numbers
    assert 40 <= len(decoded) <= 45


@pytest.mark.parametrize("kind", KINDS)
def test_many_files_need_few_descriptors(tmp_path, kind):
    write(tmp_path / f"0.{kind}", [{"n": 1}])
    for number in range(1, 100):
        shutil.copy(tmp_path / f"0.{kind}", tmp_path / f"{number}.{kind}")
    with spare_descriptors(30):
        assert list(jpd.sources.Arrow(path=tmp_path, allow="duplicate_files")) == [{"n": 1}] * 100


def calling(arguments):
    record = chat("user", "Q", "assistant", "")
    record["messages"][1]["tool_calls"] = [{"function": {"name": "f", "arguments": arguments}}]
    return record


@pytest.mark.parametrize("stored_as", ["struct", "map", "json"])
def test_nested_values_read_as_they_were_written(tmp_path, stored_as):
    records = [calling({"city": "Paris"}), calling({"unit": None if stored_as == "json" else "km"})]
    table = pa.Table.from_pylist(records)
    if stored_as == "map":
        function = pa.struct({"name": pa.string(), "arguments": pa.map_(pa.string(), pa.string())})
        calls = pa.list_(pa.struct({"function": function}))
        message = pa.struct({"role": pa.string(), "content": pa.string(), "tool_calls": calls})
        table = pa.Table.from_pylist(records, pa.schema({"messages": pa.list_(message)}))
    elif stored_as == "json":
        texts = pa.array([json.dumps(one) for record in records for one in record["messages"]], pa.json_())
        table = pa.table({"messages": pa.ListArray.from_arrays([0, 2, 4], texts)})
    assert list(write(tmp_path / "a.parquet", table)) == records


def test_a_misspelt_name_in_columns_cannot_hide_the_labels(tmp_path):
    source = write(tmp_path / "a.parquet", [{"input_ids": [1], "y": [-100]}], columns={"label": "y"})
    with pytest.raises(jpd.ConfigError, match="sources.data.columns: 'label' .* Did you mean 'labels'"):
        epoch(source)


NANOSECONDS = 1_700_000_000_123_456_789


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("time", [(NANOSECONDS, "ns"), (2**60, "us")])  # Any pandas would hold the first.
def test_a_time_that_python_cannot_hold_stops_no_record(tmp_path, kind, time):
    fetched = pa.array([time[0]], pa.timestamp(time[1]))
    columns = {
        "image": pa.StructArray.from_arrays([[encoded(picture(), "PNG")], fetched], ["bytes", "fetched"]),
        "fetched": fetched,
        "history": pa.ListArray.from_arrays([0, 1], fetched),
        "by_name": pa.MapArray.from_arrays([0, 1], ["first"], fetched),
        "took": pa.array([1], pa.duration("ns")),
        "lasts": pa.array([2**60], pa.duration("s")),
        "never": pa.array([2**60], pa.timestamp("us", "UTC")),
        "day": pa.array([2**30], pa.date32()),
        "hour": pa.array([1], pa.time64("ns")),
    }
    source = write(tmp_path / f"a.{kind}", pa.table(columns))
    transforms = [jpd.transforms.DecodeImage(size=(48, 64), crop="stretch")]
    batch = jpd.Loader(sources={"data": source}, transforms=transforms, batch_size=1).batch(0)
    assert (batch["images"][0] == np.array(picture())).all()
    assert source[0]["fetched"] == source[0]["history"][0] == np.datetime64(*time)


@pytest.mark.parametrize("kind", KINDS)
def test_wrong_text_is_one_records_fault(tmp_path, kind):
    texts = pa.array([b"one", b"caf\xe9"]).view(pa.string())
    source = write(tmp_path / f"a.{kind}", pa.table({"text": texts}))
    with pytest.raises(jpd.DataError, match="record 1: .*not valid UTF-8"):
        documents(source)
    assert documents(source, bad_records="mask") == ["one"]


@pytest.mark.parametrize(
    "failure",
    [
        pa.ArrowMemoryError("malloc of size 1073741824 failed"),
        OSError("ZSTD decompression failed: Allocation error : not enough memory"),
        OSError("Couldn't deserialize thrift: std::bad_alloc"),
    ],
)
def test_a_failed_allocation_is_not_damage(tmp_path, monkeypatch, failure):
    def fail(*_, **__):
        raise failure

    source = write(tmp_path / "a.parquet", [{"text": "one"}])
    for method in ("iter_batches", "read_row_group"):
        monkeypatch.setattr(pyarrow.parquet.ParquetFile, method, fail)
    for read in (documents, list):
        with pytest.raises(MemoryError):
            read(source)


@pytest.mark.parametrize("kind", KINDS)
def test_columns_that_nothing_uses_are_not_decoded(tmp_path, kind):
    class UrlLength(grain.transforms.Map):
        def map(self, row):
            return row | {"url": len(row["url"])}

    def batch(*more):
        transforms = [jpd.transforms.DecodeImage(size=(48, 64), crop="stretch"), *more]
        keys = {"batch_size": 2, "shuffle": False, "bad_records": "mask", "transforms": transforms}
        return jpd.Loader(sources={"data": source}, **keys).batch(0)

    columns = {
        "photo": [encoded(picture(), "PNG")] * 2,
        "url": pa.array([b"one", b"caf\xe9"]).view(pa.string()),
        "tags": [[], ["a"]],
        "box": [[1, 2], [3, 4]],
    }
    source = write(tmp_path / f"a.{kind}", pa.table(columns), columns={"image": "photo"})
    assert (batch()["images"] == np.array(picture())).all() and batch()["box"].tolist() == columns["box"]
    assert batch(UrlLength())["url"].tolist() == [3, 0]
