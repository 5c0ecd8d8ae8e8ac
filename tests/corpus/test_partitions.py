"""A folder `key=value` is a column."""

import json
import shutil

import pyarrow as pa
import pyarrow.parquet
import pytest

import jax_pretrain_data as jpd
from tests.formats.columns import documents, epoch
from tests.formats.test_webdataset import archive
from tests.storage.test_folders import put, write

WRITERS = {
    jpd.sources.Text: lambda folder, text: write(folder / "a.txt", text),
    jpd.sources.Json: lambda folder, text: write(folder / "a.jsonl", text),
    jpd.sources.Arrow: lambda folder, text: write(folder / "a.parquet", text),
    jpd.sources.Lmdb: lambda folder, text: write(folder / "a.lmdb", text),
    jpd.sources.Csv: lambda folder, text: put(folder / "a.csv", f"text\n{text}".encode()),
    jpd.sources.Webdataset: lambda folder, text: put(folder / "a.tar", archive([("a.txt", text.encode())])),
}


def kept(source, name):
    batch = epoch(source)
    return batch[name][batch["row_mask"]].reshape(-1).tolist()


@pytest.mark.parametrize("source", WRITERS)
def test_every_key_sees_it_in_every_format(tmp_path, source):
    for folder, text in {
        "lang=de/year=2023": "eins",
        "lang=en/year=2023": "one",
        "lang=en/year=2024": "two",
    }.items():
        WRITERS[source](tmp_path / folder, text)
    chosen = source(path=tmp_path, where={"lang": "en", "year": {"max": 2023}})
    assert documents(chosen) == [record["text"] for record in chosen] == ["one"]
    assert kept(source(path=tmp_path, keep_columns=["year"]), "year") == [2023, 2023, 2024]
    assert [record["label"] for record in source(path=tmp_path, columns={"label": "year"})] == [
        2023,
        2023,
        2024,
    ]


def test_the_values_are_those_that_arrow_wrote(tmp_path):
    columns = {
        "text": ["a", "b", "c"],
        "site": ["x/y z", None, "7"],
        "n": [-1, 2, 3],
        "ok": [True, False, True],
    }
    pyarrow.parquet.write_to_dataset(pa.table(columns), tmp_path, partition_cols=["site", "n", "ok"])
    for where, expected in [
        ({"site": "x/y z"}, "a"),
        ({"site": {"not": "x/y z"}}, "c"),
        ({"n": -1}, "a"),
        ({"ok": False}, "b"),
    ]:
        assert documents(jpd.sources.Arrow(path=tmp_path, where=where)) == [expected]


def test_it_is_no_field_unless_named_and_a_stored_value_comes_first(tmp_path):
    records = [{"text": "a", "n": 5}, {"text": "b"}]
    put(tmp_path / "day=1/n=2/a.jsonl", "\n".join(map(json.dumps, records)).encode())
    assert (
        list(jpd.sources.Json(path=tmp_path))
        == list(jpd.sources.Json(path=tmp_path, where={"day": 1}))
        == records
    )
    assert documents(jpd.sources.Json(path=tmp_path, where={"n": 2})) == ["b"]
    assert kept(jpd.sources.Json(path=tmp_path, keep_columns=["n"]), "n") == [5, 2]


def test_the_cache_tells_equal_files_in_two_partitions_apart(tmp_path):
    write(tmp_path / "n=1/a.jsonl", "same")
    write(tmp_path / "n=3/a.jsonl", "other")
    chosen = jpd.sources.Json(path=tmp_path, where={"n": [1, 3]})
    assert documents(chosen) == ["same", "other"]
    (tmp_path / "n=1").rename(tmp_path / "n=2")
    assert documents(chosen) == ["other"]
    shutil.copytree(tmp_path / "n=2", tmp_path / "n=1")
    assert kept(jpd.sources.Json(path=tmp_path, keep_columns=["n"], allow="duplicate_files"), "n") == [
        1,
        2,
        3,
    ]
