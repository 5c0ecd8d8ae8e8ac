import gzip
import json
import shutil

import hypothesis
import numpy as np
import PIL.Image
import pyarrow
import pyarrow.parquet
import pytest
import tokenizers
from hypothesis import strategies as st

import jax_pretrain_data as jpd
from jax_pretrain_data._src.cli import init
from jax_pretrain_data._src.cli.main import main
from jax_pretrain_data._src.core.named_classes import classes
from jax_pretrain_data._src.core.strict_yaml import parse_yaml
from jax_pretrain_data._src.storage.filesystem import FileSystem
from tests.formats.foreign import copy_of
from tests.other_writers import FOLDER
from tests.support import DATA

WORDS = "Some words, and more."
CHAT = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "Because."}]


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def write(tmp_path):
    """Writes files in `data` by their extensions. Each record says which file it is in."""

    def write_files(*names, record=None):
        for name in names:
            (path := tmp_path / "data" / name).parent.mkdir(parents=True, exist_ok=True)
            records = [record or {"text": f"{WORDS} {name} {number}"} for number in range(3)]
            lines = "".join(json.dumps(one) + "\n" for one in records).encode()
            if name.endswith(".parquet"):
                pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path)
            elif name.endswith(".png"):
                PIL.Image.new("RGB", (8, 8)).save(path)
            elif name.endswith((".txt", ".raw", ".md")):
                path.write_text(f"{WORDS} {name}\n")
            else:
                path.write_bytes(gzip.compress(lines) if name.endswith(".gz") else lines)

    return write_files


@pytest.fixture
def run(capsys, tmp_path):
    """Gives the config's keys and leaves it in run.yaml, or else gives all that was printed."""

    def command(*arguments, status=0):
        capsys.readouterr()
        assert main(["init", *map(str, arguments)]) == status, capsys.readouterr()
        out, err = capsys.readouterr()
        (tmp_path / "run.yaml").write_text(out)
        return out + err if status else jpd.read_config("run.yaml")

    return command


def source_of(keys):
    (source,) = keys["sources"].values()
    return source


def first_batch():
    return jpd.Loader.from_config("run.yaml").batch(0)


def files_read(keys):
    """The paths below `data` of all the files that the loader would read."""
    sources = (dict(source) for source in keys["sources"].values())
    made = [classes(jpd.sources)[source.pop("format")](**source) for source in sources]
    shards = [shard for source in made for shard in source.shards(FileSystem())]
    return sorted(shard.file.path.rpartition("data/")[2] for shard in shards)


SAMPLES = {
    "text": ("text", "targets"),
    "chat": ("json", "targets"),
    "pairs": ("json", "pair_mask"),
    "vision/varied": ("json", "image_indices"),
    "teacher": ("arrow", "targets"),
    "megatron": ("megatron", "targets"),
    "megatron/long": ("megatron", "targets"),
    "tokens": ("tokens", "targets"),
    "bert": ("bert_hdf5", "next_sentence_labels"),
    "images": ("image_text_tsv", "class_ids"),
    "shards": ("webdataset", "input_ids"),
    "shards/{00000..00001}.tar": ("webdataset", "images"),
    "vision/images": ("image_folder", "images"),
}


@pytest.mark.parametrize("sample", SAMPLES)
def test_each_sample_gives_a_batch(run, _checkout, sample):
    format, field = SAMPLES[sample]
    assert source_of(run(_checkout / "data/sample" / sample))["format"] == format
    assert field in first_batch()


OTHERS = {
    "csv": lambda new, _: new.joinpath("a.csv").write_text(f"id;body\n1;{WORDS}\n") and new,
    "lmdb": lambda new, _: jpd.sources.Lmdb.write(new / "a.lmdb", [{"messages": CHAT}]) or new,
    "mds": lambda *_: FOLDER / "mds/bytes",
    "tf_example": lambda new, _: copy_of("tf_example", new) / "ids.array_record",
    "tfds": lambda _, request: request.getfixturevalue("prepared")[0] / "array_record",
    "tokens": lambda *_: FOLDER / "olmo",
    "bert_hdf5": lambda *_: DATA / "bert/varlen.hdf5",
}


@pytest.mark.parametrize("format", OTHERS)
def test_each_other_format_gives_a_batch(run, tmp_path, request, format):
    assert source_of(run(OTHERS[format](tmp_path, request)))["format"] == format
    assert first_batch()["loss_weights"].any()


def test_no_format_of_files_is_left_out():
    by_other_keys = {"megatron_blend", "retro_chunks", "retro_samples", "python", "prepared"}
    assert {format for format, _ in SAMPLES.values()} | {*OTHERS} == classes(
        jpd.sources
    ).keys() - by_other_keys


@pytest.mark.parametrize(
    ("record", "keys"),
    [
        ({"id": "1f0c9a7e55d3b2" * 3, "content": WORDS}, {"columns": {"text": "content"}}),
        ({"a: b\n#": WORDS, "no": "x"}, {"columns": {"text": "a: b\n#"}}),
        ({"text": WORDS, "image": "https://example.com/a.png"}, {}),
        ({"question": "Why?", "answer": "So."}, {"columns": {"prompt": "question", "completion": "answer"}}),
        ({"dialog": CHAT}, {"columns": {"messages": "dialog"}}),
        ({"tokens": [5, 6, 7]}, {"columns": {"input_ids": "tokens"}}),
        (
            {"question": "Why?", "chosen": "So.", "rejected": "No."},
            {"pairs": True, "columns": {"prompt": "question"}},
        ),
        ({"messages": CHAT, "label": True}, {"keep_columns": ["label"], "where": {"label": True}}),
        (
            {"img": "a.png", "caption": WORDS},
            {"columns": {"text": "caption", "image": "img"}, "image_root": "data/pics"},
        ),
        ({"x": 0.5, "y": 2}, {}),
    ],
)
def test_it_finds_the_columns(run, write, record, keys):
    write("a.jsonl", "pics/a.png", record=record)
    assert source_of(run("data")) == {"format": "json", "path": "data", **keys}
    assert first_batch()["row_mask"].any()


def shards(pattern, count=5):
    return [pattern.format(number) for number in range(count)]


@pytest.mark.parametrize(
    ("training", "others", "path"),
    [
        (["train.jsonl"], ["val.jsonl", "README.md"], "data/train.jsonl"),
        (shards("train/{}.parquet"), ["test/0.parquet"], "data/train"),
        (shards("c4-train.0{}.json.gz"), ["c4-validation.00.json.gz"], "data/*train*.json.gz"),
        (shards("{}/train/a.txt"), shards("{}/dev/a.txt"), "data/*/train*/*.txt"),
        (shards("part-{}.jsonl"), ["part-0-heldout.jsonl"], None),
        (
            [*shards("train{}.jsonl"), "extra.jsonl"],
            ["test.jsonl"],
            ["data/extra.jsonl", "data/train*.jsonl"],
        ),
        (shards("[a]/train-{}.jsonl"), ["[a]/test-0.jsonl"], "data/[[]a]/train*.jsonl"),
        (shards("wiki.train.{}.raw"), ["wiki.valid.0.raw"], "data/*train*.raw"),
        (shards("{}.json"), ["special_tokens_map.json", "stats.json"], None),
        (shards("train/a/{}.png", 1), ["val/a/0.png"], "data/train"),
    ],
)
def test_only_training_files_are_read(run, write, training, others, path):
    write(*training, *others)
    keys = run("data")
    assert path in (None, source_of(keys)["path"])
    assert source_of(keys)["format"] == "image_folder" or files_read(keys) == sorted(training)


NAMES = st.lists(st.sampled_from(["train", "val", "test", "web", "1", "22"]), min_size=1, max_size=3)


@hypothesis.given(st.sets(st.builds(str.join, st.sampled_from("/-"), NAMES), min_size=1, max_size=12))
def test_any_layout_gives_exactly_the_files_that_are_not_held_out(run, write, tmp_path, stems):
    shutil.rmtree(tmp_path / "data", ignore_errors=True)
    write(*(names := [f"{stem}.jsonl" for stem in stems]))
    if training := sorted(name for name in names if "val" not in name and "test" not in name):
        assert files_read(run("data")) == training
    else:
        assert "all its files are held out" in run("data", status=1)


def test_what_a_shell_expands_becomes_few_sources_without_notes_or_held_out_files(run, write):
    names = ["README.md", "chat.jsonl", "val.txt", "web-0.txt", "web-1.txt"]
    write(*names, record={"messages": CHAT})
    keys = run(*(f"data/{name}" for name in names))
    assert len(keys["sources"]) == 2 and files_read(keys) == ["chat.jsonl", "web-0.txt", "web-1.txt"]
    assert first_batch()["loss_weights"].any()


def test_a_class_is_not_taken_for_a_split(run, write):
    write("cat/0.png", "test_tube/0.png")
    assert run("data")["transforms"] == [{"kind": "decode_image", "size": 224}, {"kind": "normalize_image"}]
    assert set(first_batch()["label"]) == {0, 1}


def test_a_huge_folder_is_sampled(run, write, monkeypatch):
    write(*shards("{}/train.jsonl", 300), *shards("{}/val.jsonl", 300))
    listed, names = [], FileSystem.names
    with monkeypatch.context() as patch:
        patch.setattr(FileSystem, "names", lambda self, folder: listed.append(folder) or names(self, folder))
        keys = run("data")
    assert len(listed) < 100 and files_read(keys) == sorted(shards("{}/train.jsonl", 300))


@pytest.mark.parametrize(
    ("dtype", "first", "key"), [("uint16", 7, "ends_with"), ("uint32", 50256, "starts_with")]
)
def test_bare_ids_get_their_type_and_separator(run, tmp_path, dtype, first, key):
    ids = np.random.default_rng(0).integers(50_000, size=5000)
    ids[::100], ids[0] = 50256, first
    ids.astype(dtype).tofile(tmp_path / "train.bin")
    (tmp_path / "input.txt").write_text(WORDS)
    assert source_of(run(".")) == {"format": "tokens", "path": ".", "dtype": dtype, key: 50256}


def test_the_tokenizer_is_the_given_one_or_lies_beside_the_data(run, write, tmp_path):
    write("a.jsonl")
    assert run("data")["tokenizer"] == {"path": "bytes"}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "<|endoftext|>": 1}, unk_token="?"))
    tokenizer.add_special_tokens(["<|endoftext|>"])
    (tmp_path / "tokenizer").mkdir()
    tokenizer.save("tokenizer/tokenizer.json")
    (end,) = json.loads(tokenizer.to_str())["added_tokens"]
    assert run("data")["tokenizer"] == {"path": "tokenizer/tokenizer.json", "eos_id": end["id"]}
    assert run("data", "--tokenizer=bytes")["tokenizer"] == {"path": "bytes"}


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ([], "data: it is no file, and holds or matches none"),
        (["README.md", "load.py"], "no file in it is data by its name"),
        (["a.jsonl", "b.parquet"], "several formats"),
        (["a.jsonl", "b.jsonl.part"], "as unfinished by name"),
    ],
)
def test_a_folder_that_gives_no_config_is_told_why(run, write, names, message):
    write(*names)
    assert message in run("data", status=1)


def test_records_that_cannot_share_a_source_or_a_run_are_listed(run, write):
    write("a.jsonl")
    write("b.jsonl", record={"prompt": "Why?", "chosen": "So.", "rejected": "No."})
    assert "data/b.jsonl: preference pairs" in run("data", status=1)
    assert "no run can mix them" in run("data/a.jsonl", "data/b.jsonl", status=1)


def test_an_export_has_its_own_config(run):
    assert "export/config.yaml" in run(DATA / "release_2/export", status=1)


def test_records_that_will_be_refused_are_a_comment_and_a_failure(run, write):
    write("a.jsonl", record={"text": WORDS, "weight": 2})
    assert "# TO FIX: data/a.jsonl record 0: its 'weight' is 2" in run("data", status=1)


@hypothesis.given(st.text(min_size=1), st.text())
@hypothesis.example("no", "1e3")
@hypothesis.example("<<", "a\x85b: c\u2028\x1b")
def test_names_stay_text_in_values_and_comments(name, text):
    keys = {"sources": {"a": {"path": [text], "class_sets": {name: 1}}}}
    lines = list(init._lines(keys, {("sources",): [text]}))
    assert parse_yaml("\n".join(lines)) == keys and all(map(str.isprintable, lines))
