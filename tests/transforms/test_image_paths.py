"""An `image` that is a path is read from its folder, and from nowhere else."""

import json
import os
import pickle
import random

import grain
import numpy as np
import pyarrow.parquet
import pytest
from PIL import Image

import jax_pretrain_data as jpd
from jax_pretrain_data.transforms import DecodeImage
from tests.image_support import apply, write_grey
from tests.support import state_after

INSIDE, OUTSIDE = 10, 200  # grey levels


@pytest.fixture
def folder(tmp_path):
    write_grey(tmp_path / "set" / "images" / "a b.png", INSIDE)
    for name in ("secret.png", "set2/secret.png"):
        write_grey(tmp_path / name, OUTSIDE)
    return tmp_path / "set"


def loader(file, images, source=None, transforms=(), **keys):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("".join(json.dumps({"file": image}) + "\n" for image in images))
    source = jpd.sources.Json(path=file, columns={"image": "file"}, **source or {})
    transforms = [*transforms, DecodeImage(size=1)]
    return jpd.Loader(
        sources={"a": source}, transforms=transforms, batch_size=len(images), shuffle=False, **keys
    )


def levels(loader):
    return loader.batch(0)["images"][:, 0, 0, 0].tolist()


def test_every_spelling_of_a_path_within_the_folder(folder):
    (folder / "link.png").symlink_to("images/a b.png")
    paths = ["images/a b.png", "./images//a b.png", "images\\a b.png", "x/../images/a b.png", "link.png"]
    assert levels(loader(folder / "a.jsonl", [*paths, f"{folder}/images/a b.png"])) == [INSIDE] * 6


def test_each_file_of_a_source_has_its_own_folder(tmp_path, monkeypatch):
    for level in (1, 2):
        write_grey(tmp_path / f"{level}/a.png", level)
        pyarrow.parquet.write_table(pyarrow.table({"image": ["a.png"]}), tmp_path / f"{level}/a.parquet")
    monkeypatch.chdir(tmp_path)
    sources = {"a": jpd.sources.Arrow(path="*/a.parquet", allow="duplicate_files")}
    both = jpd.Loader(sources=sources, transforms=[DecodeImage(size=1)], batch_size=2, shuffle=False)
    monkeypatch.chdir("/")
    assert levels(both) == [1, 2]


def test_image_root_may_be_a_link_and_may_change_on_resume(folder, tmp_path):
    (tmp_path / "moved").symlink_to(folder / "images")
    images = ["a b.png", {"bytes": None, "path": "a b.png"}]
    first, second = (
        loader(tmp_path / "lists/a.jsonl", images, {"image_root": root})
        for root in (folder / "images", f"{tmp_path}/moved/")
    )
    assert levels(first) == levels(second) == [INSIDE] * 2
    iter(second).set_state(state_after(first, 1))


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("../secret.png", "leads out of the folder"),
        ("images/../../set2/secret.png", "leads out of the folder"),
        ("..\\secret.png", "leads out of the folder"),
        ("TMP/secret.png", "leads out of the folder"),
        ("TMP/set2/secret.png", "leads out of the folder"),
        ("up/secret.png", "through a link"),
        ("link.png", "through a link"),
        ("file://TMP/secret.png", "leads out of the folder"),
        ("https://photos.invalid/a.png", "Download it"),
        (".", "leads out of the folder"),
        ("", "neither a path nor the bytes"),
        ("a\0.png", "neither a path nor the bytes"),
        ("iVBORw0KGgo" * 1000, "neither a path nor the bytes"),
    ],
    ids=lambda value: value[:30],
)
@pytest.mark.parametrize("form", [str, lambda path: {"bytes": None, "path": path}], ids=["text", "mapping"])
def test_a_path_that_leaves_its_folder_is_a_bad_record(folder, tmp_path, path, message, form):
    (folder / "up").symlink_to(tmp_path)
    (folder / "link.png").symlink_to("../secret.png")
    images = [form("images/a b.png"), form(path.replace("TMP", str(tmp_path)))]
    with pytest.raises(jpd.DataError, match=f"a.jsonl line 2: .*{message}"):
        levels(loader(folder / "a.jsonl", images))
    assert levels(loader(folder / "a.jsonl", images, bad_records="mask")) == [INSIDE, 0]


def test_no_random_path_reaches_a_file_outside(folder, tmp_path):
    (folder / "images" / "up").symlink_to("../..")
    parts = ["..", ".", "", "images", "up", "set", "set2", str(tmp_path), "a b.png", "secret.png"]
    rng, seen = random.Random(0), set()
    paths = [
        rng.choice("/\\").join([*rng.choices(parts, k=rng.randrange(4)), rng.choice(parts[-2:])])
        for _ in range(999)
    ]
    (folder / "a.jsonl").write_text("".join(json.dumps({"image": path}) + "\n" for path in paths))
    for record in jpd.sources.Json(path=folder / "a.jsonl"):
        try:
            seen.add(apply(DecodeImage(size=1), **record)["images"].item(0))
        except jpd.DataError as error:
            seen.add("refused" if "leads out" in str(error) else "missing")
    assert seen == {INSIDE, "refused", "missing"}


def test_a_snapshot_in_the_hubs_cache(tmp_path):
    write_grey(tmp_path / "blobs" / "ab12", INSIDE)
    (snapshot := tmp_path / "snapshots" / ("c0" * 20)).mkdir(parents=True)
    (snapshot / "a.png").symlink_to("../../blobs/ab12")
    assert levels(loader(snapshot / "metadata.jsonl", ["a.png"])) == [INSIDE]


def test_a_missing_file_is_never_masked_and_a_huge_one_is_not_read(folder):
    with pytest.raises(jpd.DataError, match="set/a b.png: .* missing.* image_root"):
        levels(loader(folder / "a.jsonl", ["a b.png"], bad_records="mask"))
    os.truncate(folder / "images" / "a b.png", 3 << 30)
    with pytest.raises(jpd.DataError, match="line 1: .* an image may have 2 GiB"):
        levels(loader(folder / "a.jsonl", ["images/a b.png"]))


def test_your_own_code_sees_the_stored_text(folder, tmp_path):
    class Open(grain.transforms.Map):
        def map(self, row):
            return {"image": np.array(Image.open(tmp_path / row["image"]))}

    assert levels(loader(folder / "a.jsonl", ["secret.png"], transforms=[Open()])) == [OUTSIDE]
    (folder / "a.jsonl").write_text('{"image": "images/a b.png"}')
    record = pickle.loads(pickle.dumps(jpd.sources.Json(path=folder / "a.jsonl")[0]))
    assert json.dumps(record) == '{"image": "images/a b.png"}'
    assert apply(DecodeImage(size=1), **record)["images"].item(0) == INSIDE


@pytest.mark.parametrize("form", [lambda path: path, lambda path: {"path": path}], ids=["bare", "mapping"])
def test_paths_from_your_own_source(folder, tmp_path, monkeypatch, form):
    monkeypatch.chdir(folder)
    assert apply(DecodeImage(size=1), image=form("images/a b.png"))["images"].item(0) == INSIDE
    assert apply(DecodeImage(size=1), image=form(tmp_path / "secret.png"))["images"].item(0) == OUTSIDE
    with pytest.raises(jpd.DataError, match="give a pathlib.Path"):
        apply(DecodeImage(size=1), image=form(str(tmp_path / "secret.png")))
