"""A folder or glob stands for its data, whatever else other programs have left there."""

import itertools
import json
import lzma
import re
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet
import pytest

import jax_pretrain_data as jpd
from tests.formats.columns import documents
from tests.image_support import write_pairs

DATA = Path(__file__).parents[1] / "data"
SOURCES = {
    "txt": jpd.sources.Text,
    "jsonl": jpd.sources.Json,
    "parquet": jpd.sources.Arrow,
    "lmdb": jpd.sources.Lmdb,
}
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"ab" * 32 + b"\nsize 123456789\n"


def put(path, content=b"x"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


def write(path, text, kind=None):
    """A file with one document, in the format of its extension."""
    kind, record = kind or path.suffix[1:], {"text": text}
    put(path, (json.dumps(record) if kind == "jsonl" else text).encode())
    if kind == "parquet":
        pyarrow.parquet.write_table(pa.Table.from_pylist([record]), path)
    elif kind == "lmdb":
        jpd.sources.Lmdb.write(path, [record], overwrite=True)
    return path


def texts(kind, path, **keys):
    return documents(SOURCES[kind](path=path, **keys))


def refused(name, check="unread_files"):
    return pytest.raises(jpd.ConfigError, match=rf"{re.escape(name)}(?s:.*)allow: \[{check}\]")


@pytest.mark.parametrize("kind", SOURCES)
@pytest.mark.parametrize("pattern", ["", "**/*"])
def test_bookkeeping_backups_and_notes_are_passed_over(tmp_path, kind, pattern):
    write(tmp_path / f"out/part-0.{kind}", "data")
    names = ["_SUCCESS", "_committed_12", "_started_12", "_metadata", "_spark_metadata/0", "a_$folder$"]
    names += [f".part-0.{kind}.crc", f"._part-0.{kind}", f"__MACOSX/a.{kind}", f".git/a.{kind}", "Icon\r"]
    names += ["dataset_infos.json", "lock.mdb", "a.lmdb-lock", "Thumbs.db", f"part-0.{kind}.dvc"]
    names += [f"part-0.{kind}~", f"a.{kind}.bak", f"a_BASE_12.{kind}", f"part-0.{kind}.tmp"]
    names += ["README.md", "LICENSE", "readme.txt", "LICENSE-MIT.txt", "md5sums.txt", "requirements.txt"]
    for name in names + ([] if pattern else ["load.py", "a.log", "VERSION", "notes.md", "figure.png"]):
        put(tmp_path / "out" / name)
    assert texts(kind, tmp_path / "out" / pattern) == ["data"]


def spark(folder, kind):
    write(folder / f"day=1/part-00000-5f3a-c000.snappy.{kind}", "data")
    write(folder / f"_temporary/0/_temporary/attempt_1/part-00000-5f3a-c000.snappy.{kind}", "failed")
    return ["_SUCCESS", "._SUCCESS.crc", f"day=1/.part-00000-5f3a-c000.snappy.{kind}.crc"]


def datatrove(folder, kind):
    write(folder / f"output/00000.{kind}", "data")
    put(folder / "logs/completions/00000", b"")
    logs = ["executor.json", "executor.pik", "stats.json", "stats/00000.json", "logs/task_00000.log"]
    return [
        f"logs/{name}" for name in (*logs, "ranks_to_run.json", "launch_script.slurm", "slurm_logs/1.out")
    ]


def hub_snapshot(folder, kind):
    write(folder / f"data/train-00000-of-00001.{kind}", "data")
    names = ["README.md", ".gitattributes", "LICENSE", "dataset_infos.json", "toy.py", "assets/plot.png"]
    return [*names, "metadata.json", "stats.csv", "urls.txt", ".cache/huggingface/download/a.incomplete"]


def save_to_disk(folder, kind):
    for name in ("data-00000-of-00002", "cache-0123456789abcdef", "data-00000-of-00001"):
        write(folder / f"train/{name}.arrow", "data" if name.endswith("1") else "stale", kind)
    put(folder / "train/state.json", b'{"_data_files": [{"filename": "data-00000-of-00001.arrow"}]}')
    return ["dataset_dict.json", "train/dataset_info.json"]


@pytest.mark.parametrize(
    ("tool", "kind"),
    [*itertools.product([spark, datatrove, hub_snapshot], ["jsonl", "parquet"]), (save_to_disk, "parquet")],
)
def test_what_tools_leave_in_a_folder_needs_no_key(tmp_path, tool, kind):
    for name in tool(tmp_path, kind):
        put(tmp_path / name)
    assert texts(kind, tmp_path) == ["data"]


@pytest.mark.parametrize("kind", SOURCES)
@pytest.mark.parametrize("pattern", ["", "**/*"])
@pytest.mark.parametrize("name", ["_temporary/0/b.{}", "1.0.incomplete/b.{}", "b.{}.part", "a.{}.aria2"])
def test_unfinished_data_is_refused(tmp_path, kind, pattern, name):
    write(tmp_path / f"a.{kind}", "data")
    put(tmp_path / name.format(kind))
    with refused(name.format(kind)):
        texts(kind, tmp_path / pattern)
    assert texts(kind, tmp_path / pattern, allow="unread_files") == ["data"]


def test_a_leftover_is_read_if_it_is_asked_for(tmp_path):
    path = write(tmp_path / "out/_temporary/0/a.txt", "data")
    for asked in (path, path.parent, path.parents[1], tmp_path / "*/_temporary/**"):
        assert texts("txt", asked) == ["data"]


def test_relative_paths(tmp_path, monkeypatch):
    write(tmp_path / "_temporary/out/a.txt", "data")
    write(tmp_path / "_temporary/out/_temporary/a.txt", "stale")
    put(tmp_path / "_temporary/out/_SUCCESS")
    monkeypatch.chdir(tmp_path / "_temporary/out")
    for path in (".", "./", "**/*.txt", "../out", "../../_temporary/out/**"):
        assert texts("txt", path) == ["data"]


def test_only_parquet_folders_hide_every_name_with_an_underscore(tmp_path):
    for kind in ("txt", "parquet"):
        for name in ("_c0=1/a", "_old/b", "c"):
            write(tmp_path / kind / f"{name}.{kind}", name[-1])
    assert texts("txt", tmp_path / "txt") == ["a", "b", "c"]
    with refused("_old/b.parquet"):
        texts("parquet", tmp_path / "parquet")
    assert texts("parquet", tmp_path / "parquet", allow="unread_files") == ["a", "c"]


def test_a_table_that_a_saved_data_set_does_not_list(tmp_path):
    save_to_disk(tmp_path, "parquet")
    write(tmp_path / "train/more.parquet", "more")
    with refused("more.parquet"):
        texts("parquet", tmp_path)


@pytest.mark.parametrize(
    ("kind", "log", "data"),
    [
        ("Delta", "_delta_log/00000000000000000000.json", "day=1"),
        ("Hudi", ".hoodie/hoodie.properties", "2024/01"),
        ("Iceberg", "metadata/00001-ab.metadata.json", "data/day=1"),
    ],
)
def test_a_table_with_versions_is_refused(tmp_path, kind, log, data):
    table = tmp_path / "lake/table"
    put(table / log, b"{}")
    part = write(table / data / "part-0.parquet", "data")
    for path in (table, table.parent, part.parent, table / "**/*.parquet", part.parent / "*"):
        with pytest.raises(jpd.ConfigError, match=f"lake/table is an? {kind} table"):
            texts("parquet", path)
    assert texts("parquet", [part]) == ["data"]
    assert texts("parquet", write(table / "export/a.parquet", "data").parent) == ["data"]


@pytest.mark.parametrize("pattern", ["", "*.arrow"])
def test_the_copies_that_map_leaves_in_the_datasets_cache(tmp_path, pattern):
    for name in ("toy-train", "cache-0123456789abcdef", "cache-fedcba9876543210_00000_of_00002"):
        write(tmp_path / f"{name}.arrow", name[:3], "parquet")
    assert texts("parquet", tmp_path / pattern) == ["toy"]
    assert texts("parquet", tmp_path / "cache-0*") == ["cac"]


def test_a_repository_in_the_hubs_cache(tmp_path):
    blob = write(tmp_path / "blobs" / ("ab" * 32), "data", "jsonl")
    put(tmp_path / "refs/main")

    def add_revision(digit):
        (folder := tmp_path / "snapshots" / (digit * 40)).mkdir(parents=True)
        (folder / "a.jsonl").symlink_to(blob)
        return folder

    add_revision("1")
    assert texts("jsonl", tmp_path) == ["data"]
    newest = add_revision("2")
    with pytest.raises(jpd.ConfigError, match="several revisions"):
        texts("jsonl", tmp_path)
    assert texts("jsonl", newest) == ["data"]


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        *(("jsonl", name) for name in ("b.jsonlines", "a.jsonlines", "a.jsonl.1", "b.jsonl.br", "b.zip")),
        *(("jsonl", name) for name in ("b.parquet", "b.txt", "inner/part-00001")),
        *(("parquet", name) for name in ("b.pqt", "b.parquet.gzip", "000000_0", "b.jsonl")),
        *(("txt", name) for name in ("b.md", "wiki_01", "b.raw")),
    ],
)
def test_a_file_that_may_be_data_is_read_or_refused(tmp_path, kind, name):
    write(tmp_path / f"a.{kind}", "data")
    put(tmp_path / name)
    with refused(name):
        texts(kind, tmp_path)
    assert texts(kind, tmp_path, allow="unread_files") == texts(kind, tmp_path / f"*.{kind}") == ["data"]


@pytest.mark.parametrize(
    ("name", "pattern"), [("b.txt", ""), ("b.txt", "*.txt"), ("b", ""), ("b", "**/*.txt")]
)
def test_a_broken_link_to_a_file_or_folder(tmp_path, name, pattern):
    write(tmp_path / "a.txt", "data")
    (tmp_path / "README.md").symlink_to("gone")
    assert texts("txt", tmp_path / pattern) == ["data"]
    (tmp_path / name).symlink_to("unmounted/b")
    with refused(f"{name} is a broken link"):
        texts("txt", tmp_path / pattern)
    assert texts("txt", tmp_path / pattern, allow="unread_files") == ["data"]


def test_notes_are_data_only_if_they_are_spelt_out(tmp_path):
    for name in ("README_en.txt", "notice.txt", "license.jsonl"):
        write(tmp_path / name[-3:] / name, name)
    assert texts("txt", tmp_path / "txt") == texts("txt", tmp_path / "txt/*.txt") == ["notice.txt"]
    assert texts("txt", tmp_path / "txt/README*") == ["README_en.txt"]
    assert texts("jsonl", tmp_path / "onl") == ["license.jsonl"]


@pytest.mark.parametrize("pattern", ["", "a.*"])
@pytest.mark.parametrize("quicker", ["a.txt", "a.txt.gz"])
def test_a_file_beside_its_compressed_self_is_refused(tmp_path, pattern, quicker):
    put(tmp_path / quicker, b"one")
    put(tmp_path / "a.txt.xz", lzma.compress(b"one\ntwo"))
    with refused("a.txt.xz"):
        texts("txt", tmp_path / pattern)
    assert texts("txt", tmp_path / pattern, allow="unread_files") == ["one"]
    assert texts("txt", tmp_path / "*.xz") == ["one", "two"]


@pytest.mark.parametrize("pattern", ["", "**/*.txt"])
def test_folders_of_any_depth(tmp_path, pattern):
    folder = tmp_path
    for _ in range(300):
        (folder := folder / "x").mkdir()
    write(folder / "a.txt", "data")
    assert texts("txt", tmp_path / pattern) == ["data"]


def fill_megatron(folder):
    for suffix in ("bin", "idx"):
        put(folder / f"a.{suffix}", (DATA / f"megatron/a.{suffix}").read_bytes())
    return folder / "a.bin"


# How to fill a folder, which gives one of its files, and the source that reads it.
FORMATS = {
    **{kind: (lambda folder, kind=kind: write(folder / f"a.{kind}", "a"), SOURCES[kind]) for kind in SOURCES},
    "megatron": (fill_megatron, jpd.sources.Megatron),
    "bert": (
        lambda folder: put(folder / "a.h5", (DATA / "bert/dense.h5").read_bytes()),
        jpd.sources.BertHdf5,
    ),
    "tsv": (lambda folder: write_pairs(folder, [{"captions": "a"}]) / "text.tsv", jpd.sources.ImageTextTsv),
}


@pytest.mark.parametrize("format", ["megatron", "bert", "tsv"])
def test_the_other_formats_follow_the_same_rules(tmp_path, format):
    fill, source = FORMATS[format]
    shard = fill(tmp_path / "out")
    count = len(source(path=tmp_path / "out"))
    fill(tmp_path / "out/_temporary/0")
    with refused("_temporary/0"):
        len(source(path=tmp_path / "out"))
    put(tmp_path / "out/_SUCCESS")
    assert len(source(path=tmp_path / "out")) == count
    put(tmp_path / f"out/b{shard.suffix}.br")
    with refused(f"b{shard.suffix}.br"):
        len(source(path=tmp_path / "out"))


def test_token_ids_may_lie_beside_what_they_were_made_from(tmp_path):
    fill_megatron(tmp_path)
    count = len(jpd.sources.Megatron(path=tmp_path))
    for name in ("web.jsonl", "input.txt", "meta.pkl", "prepare.py", "a_train_indexmap_8ns_doc_idx.npy"):
        put(tmp_path / name)
    put(tmp_path / "cache/3a-GPTDataset-valid-description.txt")
    assert len(jpd.sources.Megatron(path=tmp_path)) == count


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    ("pointer", "match"),
    [
        (LFS_POINTER, "Git LFS"),
        (LFS_POINTER.replace(b"\n", b"\r\n"), "Git LFS"),
        (b"/annex/objects/MD5E-s99--" + b"ab" * 16 + b".txt\n", "git annex get"),
        (b"../.git/annex/objects/Xy/Zw/MD5E-s99--ab/MD5E-s99--ab", "git annex get"),
    ],
)
def test_a_pointer_is_not_taken_for_the_data(tmp_path, format, pointer, match):
    fill, source = FORMATS[format]
    path = put(fill(tmp_path), pointer)
    with pytest.raises(jpd.DataError, match=f"{path.name}: .*{match}"):
        len(source(path=tmp_path / "a" if format == "megatron" else tmp_path))


def test_a_pointer_in_a_prepared_data_set(tmp_path):
    put(tmp_path / "dataset_info.json", LFS_POINTER)
    with pytest.raises(jpd.DataError, match="Git LFS"):
        len(jpd.sources.Tfds(path=tmp_path))


def test_data_that_dvc_or_annex_has_not_fetched(tmp_path):
    put(tmp_path / "a.txt.dvc")
    for path in (tmp_path, tmp_path / "a.txt", tmp_path / "*.txt"):
        with pytest.raises(jpd.ConfigError, match="dvc pull"):
            texts("txt", path)
    write(tmp_path / "more/b.txt", "b")
    put(tmp_path / "more.dvc")
    write(tmp_path / "b.txt", "b2")
    for path in (tmp_path, tmp_path / "*.txt"):
        with refused("'a.txt.dvc' would be left out"):
            texts("txt", path)
    (tmp_path / "c.txt").symlink_to(".git/annex/objects/Xy/Zw/key")
    with pytest.raises(jpd.ConfigError, match="git annex get"):
        texts("txt", tmp_path / "c.txt")


def test_a_folder_that_dvc_has_fetched_need_not_match_the_glob(tmp_path):
    write(tmp_path / "a.txt", "a")
    write(tmp_path / "more/b.txt", "b")
    put(tmp_path / "more.dvc")
    assert texts("txt", tmp_path / "*") == ["a"]


@pytest.mark.parametrize("kind", SOURCES)
@pytest.mark.parametrize(
    ("archive", "match"), [("zip", "a zip archive"), ("tar", "a tar archive"), ("gztar", "tar|gzip")]
)
def test_an_archive_is_named_as_such(tmp_path, kind, archive, match):
    write(tmp_path / f"in/a.{kind}", "words " * 2000)
    with pytest.raises(jpd.DataError, match=f"this is .*({match}).* Unpack it"):
        texts(kind, shutil.make_archive(tmp_path / "a", archive, tmp_path / "in", f"a.{kind}"))
