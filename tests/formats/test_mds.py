import gzip
import hashlib
import importlib
import io
import json
import os
import shutil

import numpy as np
import pytest
from PIL import Image

import jax_pretrain_data as jpd
from jax_pretrain_data._src.formats import mds
from jax_pretrain_data.sources import Mds
from tests.formats.columns import documents, token_lists
from tests.formats.foreign import as_they_read, copy_of, outcomes_of_damage, records
from tests.other_writers import FOLDER

THEIRS = as_they_read("mds")
IDS = [one["tokens"] for one in THEIRS["arrays"]]


def ids(source):
    return token_lists(source, length=512)


def edit_index(folder, change):
    index = json.loads((folder / "index.json").read_text())
    change(index["shards"][0])
    (folder / "index.json").write_text(json.dumps(index))


@pytest.mark.parametrize("name", sorted(THEIRS.keys() - {"encodings"}))
def test_we_read_the_ids_that_mosaic_does(name):
    expected = [one["tokens"] for one in THEIRS[name]]
    if name == "bytes":
        expected = [np.frombuffer(bytes.fromhex(one["hex"]), np.int64).tolist() for one in expected]
    source = Mds(path=FOLDER / "mds" / name, dtype="int64" if name == "bytes" else None)
    assert ids(source) == expected
    assert records(source) == [{"input_ids": one} for one in expected]


def test_we_read_every_encoding_as_mosaic_does():
    def pixels(value):
        if isinstance(value, list):
            return [pixels(one) for one in value]
        return np.asarray(Image.open(io.BytesIO(bytes.fromhex(value["hex"])))).tolist()

    ours = records(Mds(path=FOLDER / "mds/encodings"))
    files = ("png", "jpeg", "list[png]", "jpeg_array")
    assert [one | {name: pixels(one[name]) for name in files} for one in ours] == THEIRS["encodings"]


@pytest.mark.parametrize("column", ["pil", "jpeg"])
def test_images_reach_decode_image(column):
    source = Mds(path=FOLDER / "mds/encodings", columns={"image": column}, records=[0, 1])
    transforms = [{"kind": "decode_image", "size": [3, 4], "crop": "stretch"}]
    batch = jpd.Loader(sources={"a": source}, transforms=transforms, batch_size=1).batch(0)
    np.testing.assert_allclose(
        batch["images"][0], THEIRS["encodings"][0][column], atol=0 if column == "pil" else 40
    )


@pytest.mark.parametrize("keys", [{}, {"columns": {"input_ids": "tokens"}}])
def test_ids_are_read_in_place(tmp_path, keys):
    assert token_lists(Mds(path=FOLDER / "mds/arrays", **keys), length=512, cache_dir=tmp_path) == IDS
    assert not list(tmp_path.glob("*/tokens/*"))


def test_indexes_that_were_never_merged_and_shards_that_were_unpacked(tmp_path):
    merged, packed = copy_of("mds/merged", tmp_path), copy_of("mds/gz", tmp_path)
    assert ids(Mds(path=merged / "index.json")) == IDS
    (merged / "index.json").unlink()
    assert ids(Mds(path=merged)) == IDS
    first = packed / "shard.00000.mds.gz"
    first.with_suffix("").write_bytes(gzip.decompress(first.read_bytes()))
    assert ids(Mds(path=packed)) == IDS


@pytest.mark.parametrize(
    ("name", "keys", "message"),
    [
        ("bytes", {}, "dtype: .*shard.00000.mds stores its ids as bytes"),
        ("bytes", {"dtype": "int32"}, "dtype: as int32, .*mds holds .*Try uint64"),
        ("bytes", {"dtype": "uint16"}, "dtype: as uint16, .*Try uint64"),
        ("arrays", {"dtype": "uint16"}, "dtype: .*has no ids of this type"),
        ("arrays/shard.00000.mds", {}, "comes without an index.json"),
    ],
)
def test_wrong_keys(name, keys, message):
    with pytest.raises(jpd.ConfigError, match=message):
        ids(Mds(path=FOLDER / "mds" / name, **keys))


def test_a_pickled_column_is_refused_unless_it_is_set_aside():
    with pytest.raises(jpd.DataError, match="shard.00000.mds: its column 'extra' is pickled"):
        documents(Mds(path=FOLDER / "mds/pickled"))
    assert documents(Mds(path=FOLDER / "mds/pickled", columns={"unused": "extra"})) == ["a"]


def overwrite(path, offset, data):
    content = bytearray(path.read_bytes())
    content[offset : offset + len(data)] = data
    path.write_bytes(content)


FIRST = "shard.00000.mds"


@pytest.mark.parametrize("read", [ids, records])
@pytest.mark.parametrize(("name", "algorithm"), [("arrays", "md5"), ("gz", "sha256"), ("snap", "xxh64")])
def test_a_shard_must_have_the_hash_that_its_index_lists(tmp_path, read, name, algorithm):
    folder = copy_of(f"mds/{name}", tmp_path)
    (shard,) = folder.glob(f"{FIRST}*")
    library = hashlib if hasattr(hashlib, algorithm) else importlib.import_module("xxhash")

    def list_hash_of(content):
        hashes = {algorithm: getattr(library, algorithm)(content).hexdigest()}
        edit_index(folder, lambda one: (one["zip_data"] or one["raw_data"]).update(hashes=hashes))

    list_hash_of(shard.read_bytes() + b"x")
    with pytest.raises(jpd.DataError, match=f"{shard.name}: its {algorithm} hash is not"):
        read(Mds(path=folder))
    list_hash_of(shard.read_bytes())
    assert len(read(Mds(path=folder))) == len(IDS)


def test_hashes_are_verified_once(tmp_path, monkeypatch):
    verified, new_hash = [], mds._new_hash
    monkeypatch.setattr(
        mds, "_new_hash", lambda name, file: verified.append(file.name) or new_hash(name, file)
    )
    for _ in range(2):
        assert ids(Mds(path=FOLDER / "mds/br", cache_dir=tmp_path)) == IDS
    assert sorted(verified) == sorted(path.name for path in FOLDER.glob("mds/br/*.mds*"))


def test_an_index_that_merges_two_splits(tmp_path):
    folder = copy_of("mds/merged", tmp_path)
    (folder / "1").rename(folder / "val")
    (folder / "index.json").write_text((folder / "index.json").read_text().replace('"1/', '"val/'))
    with pytest.raises(jpd.ConfigError, match="held_out_files"):
        ids(Mds(path=folder / "index.json"))


@pytest.mark.usefixtures("memory_cap")
@pytest.mark.parametrize("read", [ids, records])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda at: os.truncate(at / FIRST, 700), f"{FIRST}: it has 700 bytes, but .*index.json says"),
        (lambda at: (at / FIRST).unlink(), f"index.json: its shard '{FIRST}' is missing"),
        (lambda at: shutil.copy(at / FIRST, at / "shard.00009.mds"), "00009.mds: no index.json lists"),
        (
            lambda at: os.truncate(at / "index.json", 99),
            "index.json: it is not what Mosaic's MDSWriter writes",
        ),
        (lambda at: overwrite(at / FIRST, 0, b"\xff" * 4), f"{FIRST}: .*counts 4,294,967,295 records"),
        (lambda at: overwrite(at / FIRST, 8, b"\xff" * 4), f"{FIRST}: .*offsets are out of order"),
        (lambda at: overwrite(at / FIRST, (at / FIRST).read_bytes()[4] + 5, b"\2"), f"{FIRST} record 0: "),
        (lambda at: edit_index(at, lambda one: one.update(samples=1)), f"{FIRST}: .*index.json lists 1"),
        (lambda at: edit_index(at, lambda one: one.update(format="json")), "only mds 2 is read"),
        (
            lambda at: edit_index(at, lambda one: one.update(column_encodings=["ndarray:uint16"])),
            "its columns are not",
        ),
        (
            lambda at: edit_index(at, lambda one: one["raw_data"].update(basename=f"../arrays/{FIRST}")),
            "outside its folder",
        ),
        (
            lambda at: edit_index(at, lambda one: one["raw_data"].update(basename=str(at / FIRST))),
            "outside its folder",
        ),
    ],
)
def test_damage(tmp_path, read, damage, message):
    damage(folder := copy_of("mds/arrays", tmp_path))
    with pytest.raises(jpd.DataError, match=message):
        read(Mds(path=folder))


@pytest.mark.usefixtures("memory_cap")
@pytest.mark.parametrize("name", ["zstd", "gz", "bz2", "br", "snap"])
@pytest.mark.parametrize("change", [-1, 1, 2**32 - 2000])
def test_a_compressed_shard_of_another_size_than_listed(tmp_path, name, change):
    edit_index(
        folder := copy_of(f"mds/{name}", tmp_path),
        lambda one: one["raw_data"].update(bytes=one["raw_data"]["bytes"] + change),
    )
    with pytest.raises(jpd.DataError, match=f"{FIRST}.*cut off or damaged"):
        ids(Mds(path=folder))


@pytest.mark.usefixtures("memory_cap")
@pytest.mark.parametrize(
    ("file", "read"),
    [
        (f"encodings/{FIRST}", records),
        ("encodings/index.json", records),
        (f"fixed/{FIRST}", ids),
        (f"merged/1/{FIRST}", ids),
        (f"zstd/{FIRST}.zstd", records),
        (f"snap/{FIRST}.snappy", records),
    ],
)
def test_fuzz(tmp_path, file, read):
    path = copy_of(f"mds/{os.path.dirname(file)}", tmp_path) / os.path.basename(file)
    count = len(read(Mds(path=path.parent)))
    assert {len(one) for one in outcomes_of_damage(path, lambda: read(Mds(path=path.parent)), 80)} <= {count}
