"""`format: image_folder`."""

import codecs
import json
import os
import pickle
import shutil
import time

import grain
import pyarrow.csv
import pyarrow.parquet
import pytest

import jax_pretrain_data as jpd
from jax_pretrain_data.sources import ImageFolder
from tests.image_support import write_grey
from tests.support import state_after

# What torchvision 0.29's ImageFolder lists for these files, with its labels.
TORCHVISION = [
    ("10/a.png", 0),
    ("2/a.png", 1),
    ("Zebra/10.png", 2),
    ("Zebra/2.JPEG", 2),
    ("Zebra/B.png", 2),
    ("Zebra/z.webp", 2),
    ("Zebra/a/1.png", 2),
    ("Zebra/a b/1.png", 2),
    ("Zebra/a/c/1.png", 2),
    ("train/1.png", 3),
    ("é cat/[1].png", 4),
]


def write(root, *names):
    """Image n has the grey level n."""
    for level, name in enumerate(names):
        write_grey(root / name, level)
    return root


def loader(path, size=2, **keys):
    keys = {"transforms": [jpd.transforms.DecodeImage(size=1)], "shuffle": False, **keys}
    return jpd.Loader(sources={"a": ImageFolder(path=path)}, batch_size=size, **keys)


def without_images(path, **keys):
    records = ImageFolder(path=path, **keys)
    return [{name: value for name, value in one.items() if name != "image"} for one in records]


def labels(path, **keys):
    return [one.get("label") for one in without_images(path, **keys)]


def suggested(refusal):
    """The key that a refusal ends in."""
    key, _, value = str(refusal.value).splitlines()[-1].partition(": ")
    return {key: json.loads(value)}


def test_labels_and_order_are_torchvisions(tmp_path):
    names, expected = zip(*TORCHVISION, strict=True)
    classes = pickle.loads(pickle.dumps(loader(write(tmp_path, *names), len(names))))
    batch = classes.batch(0)
    assert batch["images"][:, 0, 0, 0].tolist() == list(range(len(names)))
    assert batch["label"].tolist() == list(expected) and batch["label"].dtype == "int32"
    assert [span.file for (span,) in classes.trace(0)] == [f"{tmp_path}/{name}" for name in names]
    assert [one["text"] for one in ImageFolder(path=tmp_path)] == [name.split("/")[0] for name in names]


def test_several_folders_share_their_classes(tmp_path):
    write(tmp_path, "x/b/1.png", "x/c/1.png", "y/a/1.png", "y/b/1.png")
    assert loader([tmp_path / "x", f"{tmp_path}/y/"], 4).batch(0)["label"].tolist() == [1, 2, 0, 1]


def test_what_is_no_class_or_image_is_passed_over(tmp_path):
    root = write(tmp_path / "set", "a/1.png", "b/\udcff.png", "a/._1.png", ".cache/1.png", "a/@eaDir/1.png")
    write(root, "__MACOSX/a/._1.png")
    for name in (
        "README.md",
        "LICENSE",
        "labels.txt",
        "a/1.json",
        "a/1.heic",
        "a/Thumbs.db",
        "get.py",
        "boxes.mat",
    ):
        (root / name).write_text("other")
    (root / "a/loop").symlink_to(root)
    (root / "c").symlink_to(write(tmp_path / "elsewhere", "1.png"))
    (root / "c/2.png").symlink_to("1.png")
    assert labels(root) == [0, 1, 2, 2]


@pytest.mark.parametrize(
    "name",
    ["preview.png", "b/scan.dcm", "b/2.HEIC", "b/2.png.gz", "b/photo", "b/2.png.1", "c.tar", "a/gone.png"],
)
def test_an_image_that_would_be_left_out_is_refused(tmp_path, name):
    write(tmp_path, "a/1.png", "b/1.png", name)
    if "gone" in name:
        (tmp_path / name).unlink()
        (tmp_path / name).symlink_to("nowhere")
    with pytest.raises(jpd.ConfigError, match=f"(?s){name} .*allow: .unread_files"):
        labels(tmp_path)
    assert labels(tmp_path, allow=["unread_files"]) == [0, 1]


def test_a_deep_folder(tmp_path):
    os.makedirs(tmp_path / ("x/" * 300))
    assert labels(write(tmp_path, "x/" * 600 + "1.png", "y/1.png")) == [0, 1]


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["images/1.png", "images/2.png", "labels/notes.txt"], [None, None]),
        ([f"{number:02}/1.png" for number in range(12)], list(range(12))),
        (["n01/1.png", "n03/1.png"], [0, 1]),
        (["bullet_train/1.png", "test_tube/test.png", "train/1.png", "valley/1.png"], [0, 1, 2, 3]),
        (["00000/1.png", "00000_stats.json", "00001/2.png", "00001_stats.json", "_tmp/a.txt"], [None, None]),
    ],
)
def test_ordinary_folders_need_no_key(tmp_path, names, expected):
    assert labels(write(tmp_path, *names)) == expected


@pytest.mark.parametrize(
    ("folders", "message", "classes"),
    [
        ("0 1 10 2", "'10' would get label 2", "0 1 2 10"),
        ("0 1 3", "'3' would get label 2", "0 1 3"),
        ("class_10 class_2", "'class_10' would get label 0", "class_2 class_10"),
        ("10_cat 2_dog", "'10_cat' would get label 0", "2_dog 10_cat"),
    ],
)
def test_numbered_folders_need_classes_unless_they_sort_by_number(tmp_path, folders, message, classes):
    write(tmp_path, *(f"{name}/1.png" for name in folders.split()))
    with pytest.raises(jpd.ConfigError, match=f"^sources.a.classes: .*{message}") as refusal:
        loader(tmp_path)
    records = without_images(tmp_path, **suggested(refusal))
    assert {one["text"]: one["label"] for one in records} == {
        name: n for n, name in enumerate(classes.split())
    }
    for name in folders.split():
        (tmp_path / name / "1.txt").write_text("Then the folders only store the images.")
    assert set(labels(tmp_path)) == {None}


def test_classes_give_the_labels_and_keep_the_order(tmp_path):
    write(tmp_path, "1/1.png", "2/1.png", "test/1.png", "empty/notes.txt")
    assert labels(tmp_path, classes=[0, 2, "test", 1]) == [3, 1, 2]
    assert without_images(tmp_path, classes=[], allow=["held_out_files"]) == [{}, {}, {}]
    for classes, message in (([1, "test"], "lacks the folder '2'"), ([1, 2, "1"], "'1' twice")):
        with pytest.raises(jpd.ConfigError, match=f"^classes: .*{message}"):
            labels(tmp_path, classes=classes)


@pytest.mark.parametrize("below", ["", "images"])
def test_a_split_that_lacks_a_class_needs_classes(tmp_path, below):
    for split, names in {"train": "abc", "val": "ac", "test": "a", "dev": "xy", "other": "0ab"}.items():
        write(tmp_path / split / below, *(f"{name}/1.png" for name in names))
    with pytest.raises(jpd.ConfigError, match="lacks the class 'b' of .*train") as refusal:
        labels(tmp_path / "val" / below)
    assert labels(tmp_path / "val" / below, **suggested(refusal)) == [0, 2]
    assert [labels(tmp_path / split / below) for split in ("train", "test", "dev")] == [
        [0, 1, 2],
        [0],
        [0, 1],
    ]


def test_sources_of_a_run_agree_on_their_labels(tmp_path):
    write(tmp_path, "x/a/1.png", "x/b/1.png", "y/b/1.png", "y/c/1.png")

    def batch(**keys):
        sources = {name: ImageFolder(path=tmp_path / name, **keys) for name in "xy"}
        transforms = [jpd.transforms.DecodeImage(size=1)]
        return jpd.Loader(sources=sources, transforms=transforms, batch_size=4, shuffle=False).batch(0)

    with pytest.raises(jpd.ConfigError, match="label 0 is 'b' here, but 'a' in source 'x'") as refusal:
        batch()
    assert batch(**suggested(refusal))["label"].tolist() == [0, 1, 1, 2]


def test_a_state_holds_only_classes_that_change_labels(tmp_path):
    def with_classes(*classes):
        sources = {"a": ImageFolder(path=tmp_path, classes=classes)}
        return jpd.Loader(
            sources=sources, transforms=[jpd.transforms.DecodeImage(size=1)], batch_size=2, shuffle=False
        )

    state = state_after(loader(write(tmp_path, "a/1.png", "c/1.png")), 1)
    iter(with_classes("a", "c")).set_state(state)
    with pytest.raises(ValueError, match="classes"):
        iter(with_classes("a", "b", "c")).set_state(state)


@pytest.mark.parametrize(
    "names",
    [
        ["train/a/1.png", "val/a/1.png", "extra/1.png"],
        ["a/1.png", "b/1.png", "test/1.png"],
        ["a/train/1.png", "a/Test/1.png", "b/train/1.png"],
        ["COCO_train2014_1.png", "COCO_val2014_1.png"],
    ],
)
def test_held_out_images_are_refused(tmp_path, names):
    write(tmp_path, *names)
    for keys in ({}, {"classes": []}):
        with pytest.raises(jpd.ConfigError, match=r"(?s)(val|[Tt]est).* another split.*\[held_out_files"):
            labels(tmp_path, **keys)
    assert len(labels(tmp_path, classes=[], allow=["held_out_files"])) == len(names)


def write_metadata(path, *rows):
    if path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    else:
        save = pyarrow.csv.write_csv if path.suffix == ".csv" else pyarrow.parquet.write_table
        save(pyarrow.Table.from_pylist(list(rows)), path)


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_metadata_gives_the_columns(tmp_path, suffix):
    root = write(tmp_path / "[set]", "1.png", "a/2.png", "b/c/3.png")
    rows = [("./a/2.png", "007", 5), ("1.png", "1.0", 6), ("a\\2.png", "8", 7)]
    write_metadata(
        root / f"metadata.{suffix}", *({"file_name": f, "text": t, "label": n} for f, t, n in rows)
    )
    write_metadata(root / f"b/metadata.{suffix}", {"image_file_name": "c/3.png", "text": "9", "label": 8})
    assert [one["text"] for one in without_images(root)] == ["1.0", "007", "8", "9"]
    batch = loader(root, 4).batch(0)
    assert (batch["images"][:, 0, 0, 0].tolist(), batch["label"].tolist()) == ([0, 1, 1, 2], [6, 5, 7, 8])
    assert labels(root, where={"label": {"min": 7}}) == [7, 8]
    source = ImageFolder(path=root, exclude=[{"file": "a/2.png", "record": 0}])
    run = jpd.Loader(
        sources={"a": source}, transforms=[jpd.transforms.DecodeImage(size=1)], batch_size=4, shuffle=False
    )
    assert run.batch(0)["row_mask"].tolist() == [True, False, False, True]


def test_with_metadata_folders_are_classes_only_if_listed(tmp_path):
    write(tmp_path, "a/1.png", "b/1.png")
    write_metadata(
        tmp_path / "metadata.csv", *({"file_name": f"{name}/1.png", "caption": name} for name in "ab")
    )
    assert without_images(tmp_path) == [{"caption": "a"}, {"caption": "b"}]
    assert without_images(tmp_path, classes=["b", "a"], columns={"text": "caption"})[0] == {
        "label": 1,
        "text": "a",
    }
    write_metadata(tmp_path / "metadata.csv", {"id": 1, "age": 40})  # another program's
    assert labels(tmp_path) == [0, 1]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"file_name": "1.png"}], r"2.png has no row.*\[missing_side_files"),
        (
            [{"file_name": name} for name in ("1.png", "2.png", "../3.png")],
            "line 3 names '../3.png'.*no such",
        ),
        ([{"file_name": "1.png"}, {"text": "a"}], "line 2: 'file_name' is None"),
        ([{"filename": "1.png", "Caption": "a"}], r"no column 'file_name'.*\[ignored_columns"),
    ],
)
def test_metadata_that_does_not_fit_the_images(tmp_path, rows, message):
    write(tmp_path, "set/1.png", "set/2.png", "3.png")
    write_metadata(tmp_path / "set/metadata.jsonl", *rows)
    with pytest.raises((jpd.ConfigError, jpd.DataError), match=f"(?s){message}"):
        labels(tmp_path / "set")


@pytest.mark.parametrize("edited", ["2.txt", "metadata.csv"])
def test_a_batch_does_not_depend_on_the_caches_age(tmp_path, edited):
    def save(*texts):
        if edited == "metadata.csv":
            write_metadata(
                tmp_path / edited, *({"file_name": f"{n}.png", "text": t} for n, t in enumerate(texts))
            )
        for number, text in enumerate(texts if edited == "2.txt" else ()):
            if number == 2 or not (tmp_path / f"{number}.txt").exists():
                (tmp_path / f"{number}.txt").write_text(text)

    def packed(**keys):
        keys |= {"tokenizer": {"path": "bytes"}, "packing": {"method": "none", "length": 2}, "transforms": []}
        return bytes(loader(tmp_path, 3, **keys).batch(0)["input_ids"][:, 0].tolist())

    write(tmp_path, "0.png", "1.png", "2.png")
    for last, kept in (("a", 2), ("b", 1)):
        save("a", "c", last)
        assert len(ImageFolder(path=tmp_path, where={"text": "a"})) == kept
        assert packed() == packed(cache="require") == f"ac{last}".encode()
    save("a", "c", "d")
    with pytest.raises(jpd.ConfigError, match="not those that were prepared"):
        packed(cache="require")


def test_an_edited_image_is_preprocessed_again(tmp_path):
    class Size(grain.transforms.Map):
        def map(self, record):
            return {"input_ids": [len(record["image"])]}

    source = {"format": "image_folder", "path": write(tmp_path, "1.png", "2.png"), "preprocess": [Size()]}
    for size in (100, 200):
        os.truncate(tmp_path / "2.png", size)
        run = jpd.Loader(
            sources={"a": source}, packing={"method": "none", "length": 1}, batch_size=2, shuffle=False
        )
        assert run.batch(0)["input_ids"][1].tolist() == [size]


def test_a_missing_caption_is_refused_at_the_start(tmp_path):
    (write(tmp_path, "a/1.png", "b/2.png") / "a/1.txt").write_text("fine")
    with pytest.raises(
        jpd.ConfigError, match=r"(?s)b/2.png has no caption .*a/1.png has.*\[missing_side_files"
    ):
        loader(tmp_path)
    masking = loader(tmp_path, allow=["missing_side_files"], bad_records="mask")
    assert masking.batch(0)["row_mask"].tolist() == [True, False]


@pytest.mark.parametrize(
    ("name", "stored"),
    [
        ("a.b.txt", "a café\nat night\n".encode()),
        ("a.b.TXT", codecs.BOM_UTF8 + "a café\r\nat night\r\n\r\n".encode()),
        ("a.b.png.txt", " a café\r\nat night".encode("utf-16")),
    ],
)
def test_captions_as_people_save_them(tmp_path, name, stored):
    (write(tmp_path, "a.b.png") / name).write_bytes(stored)
    assert without_images(tmp_path) == [{"text": "a café\nat night"}]


def test_captions_in_class_folders(tmp_path):
    for name in ("cat", "dog"):
        (write(tmp_path / name, "1.png") / "1.txt").write_text(f"a {name}")
    assert without_images(tmp_path) == [{"label": 0, "text": "a cat"}, {"label": 1, "text": "a dog"}]


def test_layouts_without_classes(tmp_path):
    (write(tmp_path, "1.png", "2.png") / "empty").mkdir()
    assert without_images(tmp_path) == [{}, {}]
    write(tmp_path, "more/3.png")
    for name in ("1", "2", "more/3"):
        (tmp_path / f"{name}.txt").write_text(name)
    assert without_images(tmp_path) == [{"text": name} for name in ("1", "2", "more/3")]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("b/2.txt", "café".encode("cp1252"), "2.txt.*UTF-8"),
        ("b/2.txt", b"a" * 2**20 + b"b", "caption has over"),
        ("b/2.png", b"", "no known format"),
        ("b/2.png", 1 << 30, "larger than the limit"),
    ],
)
def test_bad_records_name_their_image(tmp_path, name, content, message):
    write(tmp_path, "a/1.png", "b/2.png")
    for caption in ("a/1.txt", "b/2.txt"):
        (tmp_path / caption).write_text("fine")
    if isinstance(content, int):
        os.truncate(tmp_path / name, content)
    else:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(jpd.DataError, match=f"b/2.png record 0: .*{message}"):
        loader(tmp_path).batch(0)
    assert loader(tmp_path, bad_records="mask").batch(0)["row_mask"].tolist() == [True, False]


def test_a_file_that_is_not_there_is_never_masked(tmp_path):
    write(tmp_path, "a/1.png", "a/2.png")
    (tmp_path / "a/2.png").write_text(f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\n")
    masking = loader(tmp_path, bad_records="mask")
    with pytest.raises(jpd.DataError, match="2.png: this is a Git LFS pointer"):
        masking.batch(0)
    (tmp_path / "a/2.png").unlink()
    with pytest.raises(jpd.DataError, match="2.png: the file has gone"):
        masking.batch(0)


@pytest.mark.parametrize(
    ("names", "path", "message"),
    [
        (["pets/cat/1.png", "pets/dog/1.png"], "", "one folder, .*/pets, would be the only class"),
        (["a/1.png", "b/notes.txt", "c/1.png"], "", "/b holds no image, but would count as a class"),
        (["a/0.parquet"], "", "holds no file of this format .*0.parquet.*`format: arrow`"),
        (["a/1.png"], "a/1.png", "not a folder"),
        (["a/1.png"], "*/*.png", "not a folder"),
        (["a/1.png"], "b", "matches no file"),
    ],
)
def test_bad_layouts(tmp_path, names, path, message):
    with pytest.raises((jpd.ConfigError, jpd.DataError), match=message):
        loader(write(tmp_path, *names) / path)


def test_a_folder_is_named_once(tmp_path):
    with pytest.raises(jpd.ConfigError, match="^sources.a.path: .*none twice"):
        loader([write(tmp_path, "1.png"), f"{tmp_path}/."])


@pytest.mark.parametrize(
    "change",
    [
        lambda root: write(root, "b/3.png"),
        lambda root: (root / "b/2.png").rename(root / "b/3.png"),
        lambda root: (root / "b").rename(root / "c"),
        lambda root: write_grey(root / "b/1.png", 99),
    ],
)
def test_a_state_moves_with_the_folder_and_notices_a_change(tmp_path, change):
    state = state_after(loader(write(tmp_path / "first", "a/1.png", "b/1.png", "b/2.png")), 1)
    copy = shutil.copytree(tmp_path / "first", tmp_path / "copy")
    iter(loader(copy)).set_state(state)
    change(copy)
    with pytest.raises(jpd.ConfigError, match="not those that were prepared.*copy/[bc]"):
        loader(copy, cache="require")
    with pytest.raises(ValueError, match="'a'|sources.a"):
        iter(loader(copy)).set_state(state)


def test_a_start_asks_about_one_file_a_class_and_caches_one_entry(tmp_path, cache_dir, monkeypatch):
    write(tmp_path, *(f"{name}/{number}.png" for name in "abc" for number in range(50)))
    asked, stat = set(), os.stat
    monkeypatch.setattr(os, "stat", lambda path, **keys: asked.add(str(path)) or stat(path, **keys))
    loader(tmp_path)
    assert sum(path.endswith(".png") for path in asked) == 3
    assert sum(path.is_file() for path in cache_dir.rglob("*")) == 1


def test_images_are_excluded_as_traces_name_them(tmp_path):
    write(tmp_path, "a/1.png", "a/2.png", "b/1.png", "b/2.png")
    (span,) = loader(tmp_path, 4).trace(0)[1]

    def row_mask(*entries):
        source = ImageFolder(
            path=tmp_path, exclude=[{"file": file, "record": record} for file, record in entries]
        )
        keys = {"transforms": [jpd.transforms.DecodeImage(size=1)], "shuffle": False}
        return jpd.Loader(sources={"a": source}, batch_size=4, **keys).batch(0)["row_mask"].tolist()

    assert row_mask((span.file, span.record), ("b/1.png", 0)) == [True, False, False, True]
    for entry, message in (
        (("1.png", 0), "stands for both"),
        (("a/1.png", 1), "no record 1"),
        (("a", 0), "no file"),
    ):
        with pytest.raises(jpd.ConfigError, match=message):
            row_mask(entry)


def test_where_follows_labels_that_a_new_class_has_shifted(tmp_path):
    write(tmp_path, "b/1.png", "c/1.png")
    assert [one["text"] for one in ImageFolder(path=tmp_path, where={"label": 1})] == ["c"]
    write(tmp_path, "a/1.png")
    assert [one["text"] for one in ImageFolder(path=tmp_path, where={"label": 1})] == ["b"]


def test_another_format_names_this_one(tmp_path):
    for path in (write(tmp_path, "a/1.png"), tmp_path / "a/1.png"):
        with pytest.raises((jpd.ConfigError, jpd.DataError), match="`format: image_folder`"):
            len(jpd.sources.Json(path=path))


def test_holdout_goes_by_the_path_within_the_source(tmp_path):
    def trained(root, names):
        for name in names:
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(f"{name} in {root}")
        return {one["image"].decode().split()[0] for one in ImageFolder(path=root, holdout=0.5)}

    names = [f"{folder}/{number}.png" for folder in "ab" for number in range(50)]
    kept = trained(tmp_path / "first", names)
    assert 30 < len(kept) < 70 and len({name[2:] for name in kept}) > len(kept) / 2
    assert trained(tmp_path / "second", [*names[1:], "0/new.png"]) - {"0/new.png"} == kept - {names[0]}


def test_opening_outlasts_the_tick_of_its_listing(tmp_path):
    """Files get their times from a coarse clock, so a change in that tick would seem to be older."""
    source, coarse_clock = ImageFolder(path=write(tmp_path, "a/1.png", "b/1.png")), 5
    for _ in range(20):
        before = time.time_ns()
        assert all(shard.files for shard in source.shards(jpd.ext.FileSystem()))
        assert time.clock_gettime_ns(coarse_clock) > before
