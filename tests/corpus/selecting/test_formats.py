"""Every format chooses, finds and excludes by the files and numbers that its traces give."""

import pytest

import jax_pretrain_data as jpd
from jax_pretrain_data._src.loader.dataset import run_of
from tests.corpus.selecting.support import one_epoch
from tests.image_support import write_grey, write_lines, write_pairs
from tests.other_writers import FOLDER
from tests.support import joined


def places(loader):
    return [
        (span.file, span.record) for step in range(len(loader)) for row in loader.trace(step) for span in row
    ]


def check(source, where, holds, **keys):
    """`holds` is given each stored record."""
    keys = {"method": None, "batch_size": 64} | keys
    stored = one_epoch(source, **keys)
    every, records = places(stored), run_of(stored).settings.sources["a"]
    expected = [place for number, place in enumerate(every) if holds(records[number])]
    assert 0 < len(expected) < len(every)
    assert places(one_epoch(source | where, **keys)) == expected
    halves = [
        places(one_epoch(source | {"sample": half, "allow": ["split_by_place"]}, **keys))
        for half in ([0, 0.5], [0.5, 1])
    ]
    assert sorted(halves[0] + halves[1]) == sorted(every)

    file, record = expected[-1]
    loader = one_epoch(source | where | {"exclude": [{"file": file, "record": record}]}, **keys)
    rows = [row for row, place in enumerate(expected) if place == (file, record)]
    assert loader.find("a", file, record) == [(0, row) for row in rows]
    batch = joined(loader)
    is_left = batch["input_ids"].any(axis=1) if keys["method"] else batch["row_mask"]
    assert [row for row in range(len(expected)) if not is_left[row]] == rows


def test_webdataset():
    source = {"format": "webdataset", "path": str(FOLDER / "webdataset")}
    check(source, {"where": {"json.width": {"min": 54}}}, lambda record: record["json"]["width"] >= 54)


def test_tf_example():
    source = {"format": "tf_example", "path": str(FOLDER / "tf_example" / "mixed.tfrecord")}
    check(
        source,
        {"where": {"text": {"not": "é 1"}, "label": {"max": -97}}},
        lambda one: one["label"] in (-100, -98, -97),
    )


def test_csv(tmp_path):
    source = {
        "format": "csv",
        "path": str(write_lines(tmp_path / "a.csv", ["n,t", *(f"{n},x" for n in range(9))])),
    }
    check(source, {"where": {"n": [2, 5]}}, lambda record: record["n"] in (2, 5))


@pytest.mark.parametrize("folder", ["mds/arrays", "mds/zstd", "datatrove/narrow"])
def test_stored_ids(folder):
    source = {"format": "mds" if "mds" in folder else "tokens", "path": str(FOLDER / folder)}
    packing = {"method": "none", "length": 256, "overlong": "truncate"}
    stored = one_epoch(source, packing=packing, batch_size=64)
    lengths = [span.stop for row in stored.trace(0) for span in row]
    chosen = one_epoch(source | {"lengths": {"min": 10}}, packing=packing, batch_size=64)
    long = [row for row, length in enumerate(lengths) if length >= 10]
    assert 0 < len(long) < len(lengths)
    assert (chosen.batch(0)["input_ids"][: len(long)] == stored.batch(0)["input_ids"][long]).all()
    with pytest.raises(jpd.ConfigError, match="sources.a.where.*(no columns|has a value in this column)"):
        one_epoch(source | {"where": {"score": 1}}, packing=packing)


def test_a_slice_of_tfds_keeps_its_numbers(prepared):
    source = {"format": "tfds", "path": str(prepared[0] / "array_record/toy/1.0.0"), "split": "train[2:11]"}
    keys = {"method": "none", "packing": {"method": "none", "length": 16}}
    check(source, {"where": {"label": 1}}, lambda record: record["label"] == 1, **keys)
    sample = {"sample": [0, 0.75]}  # TFDS writes other bytes each time, and a half may keep none of nine.
    whole = places(one_epoch(source | {"split": "train"} | sample, **keys))
    sliced = places(one_epoch(source, **keys))
    assert places(one_epoch(source | sample, **keys)) == [one for one in whole if one in sliced]


def test_an_image_folder(tmp_path):
    for number in range(9):
        write_grey(tmp_path / "abc"[number % 3] / f"{number}.png", number)
    check(
        {"format": "image_folder", "path": str(tmp_path)},
        {"where": {"label": [0, 2]}},
        lambda one: one["label"] != 1,
    )


def test_image_text_with_a_line_list(tmp_path):
    write_pairs(tmp_path, [{"captions": [f"caption {number}"]} for number in range(9)])
    for side in ("image", "text"):
        write_lines(tmp_path / f"{side}.linelist", [1, 2, 4, 5, 7, 7])
    where = {"where": {"image": {"not": "image 2"}}}
    check(
        {"format": "image_text_tsv", "path": str(tmp_path)},
        where,
        lambda record: record["image"] != b"image 2",
    )
