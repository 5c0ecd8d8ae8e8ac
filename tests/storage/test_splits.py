"""Files of two splits in one source are refused."""

import shutil

import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest

import jax_pretrain_data as jpd
from tests.formats.columns import documents
from tests.other_writers import FOLDER
from tests.storage.test_folders import FORMATS, put, refused, texts, write

WORDS = ["test", "validation", "val", "valid", "dev", "eval", "holdout", "held-out", "Heldout", "TEST"]
DECORATIONS = [
    "{}",
    "{}/chunk1/a",
    "a/b/c_{}0",
    "split={}/train",
    "c4-{}.00001-of-00008",
    "{}set",
    "my {} data",
]


def held_out(name):
    return refused(name, "held_out_files")


@hypothesis.given(
    st.sampled_from(WORDS), st.sampled_from(DECORATIONS), st.sampled_from(["train", "a"]), st.booleans()
)
def test_any_word_in_any_place(tmp_path_factory, word, decoration, other, is_glob):
    folder = tmp_path_factory.mktemp("data")
    write(folder / f"{other}.txt", "a")
    name = write(folder / f"{decoration.format(word)}.txt", "b")
    with held_out(str(name)):
        texts("txt", folder / "**/*.txt" if is_glob else folder)


@pytest.mark.parametrize(
    "names",
    [
        ("wikitrain", "wikitest"),
        ("myTrainSet", "myValSet"),
        ("eng.train", "eng.testa"),
        ("train2014", "minival2014"),
        ("validation", "test"),
        ("train", "trainval"),
        ("train", "testdev"),
        ("train", "development"),
        ("eval_data/train", "eval_data/eval"),
    ],
    ids="-".join,
)
def test_names_that_are_run_together_and_two_held_out_splits(tmp_path, names):
    for name in names:
        write(tmp_path / f"{name}.txt", name)
    with pytest.raises(jpd.ConfigError, match="another split"):
        texts("txt", tmp_path)
    assert sorted(texts("txt", tmp_path, allow="held_out_files")) == sorted(names)


def test_other_words_are_no_splits(tmp_path):
    names = [
        "train",
        "contest/a",
        "latest",
        "devices",
        "software_development/a",
        "medieval",
        "Testament",
        "interval",
        "pretrain",
        "value",
    ]
    for name in names:
        write(tmp_path / f"{name}.txt", name)
    assert len(texts("txt", tmp_path)) == len(names)


def test_one_split_and_splits_that_the_config_spells_out(tmp_path):
    for name in ("train/a", "train/train-1", "test/b", "test/test-1", "valid/val-1", "valid/validation-2"):
        write(tmp_path / f"dev/{name}.txt", name)
    train, test = tmp_path / "dev/train", tmp_path / "dev/test"
    for path in (
        train,
        test,
        tmp_path / "dev/valid",
        tmp_path / "*/test/*",
        [train / "a.txt", test / "b.txt"],
    ):
        assert len(texts("txt", path)) == 2
    assert len(texts("txt", [train, test])) == 4


def test_a_split_that_an_entry_or_a_list_file_hides(tmp_path):
    write(tmp_path / "a/train.txt", "a")
    write(tmp_path / "b/test.txt", "b")
    put(tmp_path / "all.list", b"a/train.txt\nb/test.txt")
    for path in (
        [tmp_path / "a", tmp_path / "b"],
        [tmp_path / "b/*", tmp_path / "a/*"],
        tmp_path / "all.list",
    ):
        with held_out("b/test.txt"):
            texts("txt", path)


@pytest.mark.parametrize("format", FORMATS)
def test_every_format(tmp_path, format):
    fill, source = FORMATS[format]
    fill(tmp_path / "train")
    fill(tmp_path / "validation/0")
    with held_out("validation/0"):
        len(source(path=tmp_path))


@pytest.mark.parametrize(
    ("source", "sample"), [(jpd.sources.Mds, "mds/arrays"), (jpd.sources.Webdataset, "webdataset")]
)
def test_the_corpora_of_other_systems(tmp_path, source, sample):
    for split in ("train", "val"):
        shutil.copytree(FOLDER / sample, tmp_path / split)
    with held_out("/val/"):
        len(source(path=tmp_path))


def test_the_files_of_nanogpt(tmp_path):
    for number, split in enumerate(("train", "val")):
        np.arange(number, 9, dtype="<u2").tofile(tmp_path / f"{split}.bin")
    with held_out("val.bin"):
        len(jpd.sources.Tokens(path=tmp_path, dtype="uint16"))


def test_the_splits_of_a_saved_dataset_dict_under_any_name(tmp_path):
    for split in ("train", "unsupervised"):
        write(tmp_path / split / "data-00000-of-00001.arrow", split, "parquet")
    put(tmp_path / "dataset_dict.json")
    for path in (tmp_path, tmp_path / "*/*.arrow"):
        with held_out("unsupervised"):
            texts("parquet", path)


def test_a_split_that_where_chooses(tmp_path):
    for split in ("train", "test"):
        write(tmp_path / f"split={split}/lang=en/0.jsonl", split)
    assert documents(jpd.sources.Json(path=tmp_path, where={"split": "train"})) == ["train"]
    with held_out("split=test"):
        documents(jpd.sources.Json(path=tmp_path, where={"lang": "en"}))
