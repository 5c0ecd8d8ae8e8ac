"""A file that is given to the wrong format names the right one."""

import functools
import json

import h5py
import pyarrow
import pyarrow.parquet
import pytest

import jax_pretrain_data as jpd
from jax_pretrain_data._src.core.named_classes import classes
from tests.formats.columns import documents, epoch
from tests.formats.foreign import copy_of
from tests.other_writers import FOLDER
from tests.support import write_corpus

FORMATS = [
    "text",
    "json",
    "csv",
    "arrow",
    "lmdb",
    "megatron",
    "bert_hdf5",
    "tokens",
    "mds",
    "tf_example",
    "webdataset",
]
RECORDS = [{"id": number, "text": "Some words, and more."} for number in range(20)]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """The files of each format, each in a folder that holds no other format's."""
    new = functools.partial(tmp_path_factory.mktemp, "files")
    (lines := new() / "a.jsonl").write_text("".join(json.dumps(one) + "\n" for one in RECORDS))
    (table := new() / "a.csv").write_text("id,text\n" + "1,words\n" * 20)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(RECORDS), parquet := new() / "a.parquet")
    jpd.sources.Lmdb.write(lmdb := new() / "a.lmdb", RECORDS)
    write_corpus(corpus := new() / "a", [[5, 6]] * 20)
    with h5py.File(hdf5 := new() / "a.h5", "w") as file:
        file["input_ids"] = [[1, 2]]
    examples = copy_of("tf_example", new())
    return {
        "json": [lines],
        "csv": [table],
        "arrow": [parquet],
        "lmdb": [lmdb],
        "megatron": [corpus.with_suffix(".idx")],
        "bert_hdf5": [hdf5],
        "tokens": [
            FOLDER / "numpy/flat.npy",
            FOLDER / "olmo/part-0-00000.npy",
            *FOLDER.glob("datatrove/narrow/*.ds"),
        ],
        "mds": [FOLDER / "mds/arrays/shard.00000.mds", FOLDER / "mds/zstd/shard.00000.mds.zstd"],
        "tf_example": [examples / "ids.tfrecord", examples / "ids.array_record"],
        "webdataset": [FOLDER / "webdataset/a.tar", FOLDER / "webdataset/c.tar.gz"],
    }


def message(name, path):
    keys = {"dtype": "uint16"} if name == "tokens" else {}
    with pytest.raises((jpd.DataError, jpd.ConfigError)) as caught:
        epoch(classes(jpd.sources)[name](path=path, **keys))
    return str(caught.value)


@pytest.mark.parametrize("wrong", FORMATS)
def test_a_file(files, wrong):
    for right, paths in files.items():
        for path in paths if right != wrong else ():
            assert f"`format: {right}`" in message(wrong, path), path


@pytest.mark.parametrize("wrong", FORMATS)
def test_a_folder(files, wrong):
    for right, paths in files.items():
        # An index.json is JSON, and Dolma's side file is CSV.
        fits = right == wrong or (wrong, right) in (("json", "mds"), ("csv", "tokens"))
        for folder in () if fits else {path.parent for path in paths}:
            assert f"`format: {right}`" in message(wrong, folder), folder


@pytest.mark.parametrize("document", ["line", "block", "file"])
def test_json_lines_are_not_text_under_any_name(tmp_path, document):
    (tmp_path / "a.txt").write_text('\n{"text": "one"}\n{"text": "two"}\n')
    with pytest.raises(jpd.ConfigError, match=r"Set `format: json`(?s:.*)unparsed_text"):
        epoch(jpd.sources.Text(path=tmp_path, document=document))
    assert (
        '{"text": "two"}'
        in documents(jpd.sources.Text(path=tmp_path, document=document, allow="unparsed_text"))[-1]
    )


@pytest.mark.parametrize(
    "text",
    [
        '{"text": "a"}\n{"text": "b"}\n{"te',
        '{\n "text": "a"\n}\n',
        '[{"text": "a"}]',
        "{'text': 'a'}\n",
        "[1, 2, 3]\n[4,5]\n",
    ],
)
def test_nor_are_records_in_other_shapes(tmp_path, text):
    (tmp_path / "a.txt").write_text(text)
    with pytest.raises(jpd.ConfigError, match="Set `format: json`"):
        epoch(jpd.sources.Text(path=tmp_path))


def test_text_may_mention_json_and_code_may_include_it(tmp_path):
    (tmp_path / "a.txt").write_text('{"text": "one"}\nis a record\n')
    (tmp_path / "package.json").write_text('{\n"name": "a"}')
    assert len(jpd.sources.Text(path=tmp_path)) == 2
    assert len(jpd.sources.Text(path=tmp_path / "*", document="file")) == 2


@pytest.mark.parametrize(
    ("name", "right"),
    [
        ("parquet", "arrow"),
        ("jsonl", "json"),
        ("tsv", "csv"),
        ("txt", "text"),
        ("tar", "webdataset"),
        ("npy", "tokens"),
        ("TFRecord", "tf_example"),
    ],
)
def test_an_extension_in_place_of_a_format(name, right):
    with pytest.raises(jpd.ConfigError, match=f"is unknown. Such files are read by `format: {right}`"):
        jpd.Loader(sources={"a": {"format": name, "path": "data"}}, batch_size=1)


def test_flat_tokens_and_megatrons_are_told_apart(tmp_path):
    prefix = write_corpus(tmp_path / "a", [[5, 6]])
    assert "`format: megatron`" in message("tokens", f"{prefix}.bin")
    (tmp_path / "a.idx").unlink()
    assert "`format: tokens`" in message("megatron", f"{prefix}.bin")
