import json
import math
import os
import pickle
import random
import shutil
from pathlib import Path

import grain
import h5py
import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jax_pretrain_data as jpd
from tests.support import DATA, assert_same_batch, joined, write_corpus

CASE = json.loads((DATA / "retro/case.json").read_text())
EXPECTED = dict(np.load(DATA / "retro/expected.npz"))
PRESENT = EXPECTED["neighbor_ids"] >= 0
TRAIN = Path("workdir/query/train_82ed3ab69bb9105e15d523212d56ab43")
DATABASE = Path("workdir/db/merged/train.hdf5")
CORPORA = Path("workdir/db/indexed_dataset_infos.json")
A, B = "workdir/data/a", "workdir/data/b"


@pytest.fixture(autouse=True)
def in_a_copy_of_the_vectors(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(DATA / "retro", tmp_path / "retro"))


def samples(blend=None, **keys):
    return jpd.sources.RetroSamples(**CASE | {"samples": CASE["samples"] | (blend or {})} | keys)


def chunks(blend=None, **keys):
    keys = {"chunk_length": 8, "workdir": "workdir"} | keys
    return jpd.sources.RetroChunks(samples=CASE["samples"] | (blend or {}), **keys)


def loader(source, batch_size=16, **keys):
    return jpd.Loader(sources={"data": source}, batch_size=batch_size, **keys)


def everything(source):
    return loader(source, len(source)).batch(0)


def read_table(path, name):
    with h5py.File(path) as file:
        return file[name][:]


def write_table(path, name, table, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        file.create_dataset(name, data=table, **options)


def edit_json(path, change):
    Path(path).write_text(json.dumps(change(json.loads(Path(path).read_text()))))


def test_chunks_are_megatrons():
    rows = joined(loader(chunks()))
    np.testing.assert_array_equal(rows["input_ids"], EXPECTED["chunk_text"])
    np.testing.assert_array_equal(rows["doc_ids"], EXPECTED["chunk_doc_ids"])
    blend = everything(jpd.sources.MegatronBlend(**CASE["samples"]))
    np.testing.assert_array_equal(rows["dataset_ids"], blend["dataset_ids"].repeat(4))


def test_samples_are_megatrons_but_for_missing_neighbours():
    config = {"sources": {"data": {"format": "retro_samples", **CASE}}, "batch_size": 16}
    rows = joined(jpd.Loader.from_config(config))
    assert not PRESENT.all()
    np.testing.assert_array_equal(rows["input_ids"], EXPECTED["text"][:, :-1])
    np.testing.assert_array_equal(rows["targets"], EXPECTED["text"][:, 1:])
    np.testing.assert_array_equal(rows["neighbor_mask"], PRESENT)
    np.testing.assert_array_equal(rows["neighbor_tokens"], EXPECTED["neighbor_tokens"] * PRESENT[..., None])


def test_a_sample_with_no_neighbours_at_all():
    write_table(TRAIN / "0000-0100.hdf5", "neighbors", np.full((100, 4), -1))
    row = samples()[0]
    assert not row["neighbor_mask"].any() and not row["neighbor_tokens"].any()


def test_continuations_can_stop_at_the_end_of_the_document():
    documents, nearest = read_table(DATABASE, "chunks")[:, :2], EXPECTED["neighbor_ids"]
    ends = (documents[nearest] != documents[(nearest + 1) % len(documents)]).any(axis=-1)
    assert 0 < (ends & PRESENT).sum() < PRESENT.sum()
    expected = EXPECTED["neighbor_tokens"] * PRESENT[..., None]
    expected[ends, 8:] = 0
    np.testing.assert_array_equal(everything(samples(stop_at_document_end=True))["neighbor_tokens"], expected)


def test_short_chunks_are_filled_with_the_end_token():
    expected = (
        np.where(EXPECTED["neighbor_tokens"] == 0, 77, EXPECTED["neighbor_tokens"]) * PRESENT[..., None]
    )
    np.testing.assert_array_equal(everything(samples({"eod": 77}))["neighbor_tokens"], expected)


def test_each_part_has_its_own_neighbours():
    source = samples({"part": "valid", "samples": 8}, neighbors=4)
    assert source.neighbor_dir == "workdir/query/valid_3a93ee5a6e33b40d8a57a5ea5a546778"
    stored = read_table(f"{source.neighbor_dir}/000-032.hdf5", "neighbors")
    np.testing.assert_array_equal(everything(source)["neighbor_mask"].reshape(32, 4), stored >= 0)
    assert chunks().neighbor_dir == chunks()._rows.summary()["neighbor_dir"] == str(TRAIN)


@pytest.mark.parametrize("part", ["train", "valid", "test"])
def test_chunks_need_no_workdir_and_stop_at_the_samples_asked_for(part):
    keys = {"part": part, "split": "60,20,20", "samples": 13}
    blend = everything(jpd.sources.MegatronBlend(**CASE["samples"] | keys))
    assert len(blend["input_ids"]) == 14
    np.testing.assert_array_equal(
        everything(chunks(keys, workdir=None))["input_ids"], blend["input_ids"][:13].reshape(-1, 8)
    )


def test_consumed_samples_moves_chunks_and_neighbours_along():
    for make, first in ((samples, 5), (chunks, 20)):
        rest = {name: field[first:] for name, field in everything(make()).items()}
        assert_same_batch(everything(make({"consumed_samples": 5})), rest)


@pytest.mark.parametrize("make", [chunks, samples])
def test_sharded_warmup_and_grain_rows_agree_with_plain_batches(make):
    mesh = Mesh(np.array(jax.devices()).reshape(4, 2), ("data", "seq"))
    sharded, expected = (
        loader(make(), sharding=NamedSharding(mesh, PartitionSpec("data", "seq"))),
        loader(make()).batch(2),
    )
    assert_same_batch(sharded.batch(2), expected)
    assert jax.tree.map(np.shape, sharded.warmup_batch()) == jax.tree.map(np.shape, expected)
    del expected["row_mask"], expected["source_ids"]
    assert_same_batch(grain.MapDataset.source(pickle.loads(pickle.dumps(make()))).batch(16)[2], expected)


def test_trace_names_the_tokens_of_each_chunk():
    corpora = {f"{prefix}.bin": jpd.sources.Megatron(path=prefix) for prefix in (A, B)}
    traced = [
        [t for span in row for t in corpora[span.file][span.record]["input_ids"][span.start : span.stop]]
        for row in loader(chunks(), 64).trace(1)
    ]
    assert traced == EXPECTED["chunk_text"][64:128].tolist()


def test_a_state_survives_a_moved_workdir_but_not_other_neighbours():
    batches = iter(loader(samples()))
    next(batches)
    state, expected = batches.get_state(), next(batches)
    os.rename("workdir", "moved")
    moved = samples({"data_path": [0.25, "./moved/data/a", 0.75, "moved/data/b.bin"]}, workdir="moved")
    batches = iter(loader(moved))
    batches.set_state(state)
    assert_same_batch(next(batches), expected)
    write_table(f"{moved.neighbor_dir}/0000-0100.hdf5", "neighbors", np.zeros((100, 4), np.int64))
    with pytest.raises(jpd.ConfigError, match="its data is not what the saved run read"):
        iter(loader(moved)).set_state(state)


@pytest.fixture
def february_2023():
    """Rearranges the work directory into the older layout, and gives the blend's keys for it."""
    nearest = np.concatenate([read_table(path, "neighbors") for path in sorted(TRAIN.iterdir())])
    folder = f"workdir/pretraining/train_indexmap_{math.ceil(64 * 0.25 * 1.005)}ns_32sl_1234s"
    write_table(f"{folder}/0000-0256.hdf5", "neighbors", nearest)
    write_table(f"{folder}/0256-0300.hdf5", "neighbors", nearest[:44])  # past the samples asked for
    write_table(DATABASE, "chunks", read_table(DATABASE, "chunks").astype(np.int64))
    shutil.rmtree("workdir/query")
    os.remove("workdir/config.json")
    edit_json(CORPORA, lambda corpora: [one | {"prefix": f"/old/place/{one['prefix']}"} for one in corpora])
    arguments = {"seed": 1234, "split": "80,20,0", "train_samples": 64, "seq_length": 512}
    Path("workdir/args.json").write_text(json.dumps(arguments | {"retro_gpt_seq_length": 32}))
    return {"version": "2023-02"}


def test_the_layout_of_february_2023(february_2023):
    rows = everything(samples(february_2023))
    blend = everything(jpd.sources.MegatronBlend(**CASE["samples"] | february_2023))
    np.testing.assert_array_equal(rows["input_ids"], blend["input_ids"])
    np.testing.assert_array_equal(rows["neighbor_tokens"], EXPECTED["neighbor_tokens"] * PRESENT[..., None])


def test_the_older_layout_is_checked_by_its_arguments_or_else_its_folder_names(february_2023):
    with pytest.raises(
        jpd.ConfigError, match="samples.version: it is '0.16', but workdir has no config.json"
    ):
        len(samples())
    with pytest.raises(jpd.ConfigError, match="samples.seed: got 1, but the neighbours are for 1234"):
        len(samples(february_2023 | {"seed": 1}))
    os.remove("workdir/args.json")
    assert len(samples(february_2023)) == 64
    with pytest.raises(jpd.ConfigError, match="32sl_1s holds no neighbours"):
        len(samples(february_2023 | {"seed": 1}))
    with pytest.raises(jpd.ConfigError, match=r"samples.data_path: got \[0.25, 0.5\]"):
        len(samples(february_2023 | {"data_path": [0.25, A, 0.5, B]}))


@pytest.mark.parametrize("make", [chunks, samples])
@pytest.mark.parametrize(
    ("blend", "keys", "message"),
    [
        ({}, {"chunk_length": 5}, "chunk_length: 5 does not divide samples.length, 32"),
        ({}, {"chunk_length": 16}, "chunk_length: got 16, but the neighbours are for 8"),
        ({}, {"workdir": "elsewhere"}, "workdir: elsewhere has no db/indexed_dataset_infos.json"),
        ({"data_path": [0.75, B, 0.25, A]}, {}, "these corpora in another order"),
        ({"data_path": [1, A]}, {}, "built from other corpora"),
        ({"data_path": [0.25, A, 0.75, DATA / "megatron/c"]}, {}, "built from other corpora"),
        ({"data_path": [0.25, A, 0.75, DATA / "megatron/b"]}, {}, "built from 'b' with 45"),
        ({"data_path": [0.25, A, 0.75, "nowhere/b"]}, {}, "samples.data_path: 'nowhere/b' is not the prefix"),
        ({"data_path": [0.5, A, 0.5, B]}, {}, r"got \[0.5, 0.5\], but the neighbours are for \[0.25, 0.75\]"),
        ({"data_path": [A, B]}, {}, "got 'unweighted'"),
        ({"seed": 1}, {}, "samples.seed: got 1, but the neighbours are for 1234"),
        ({"samples": 60}, {}, "samples.samples: got 60, but the neighbours are for 64"),
        ({"length": 16}, {}, "samples.length: got 16"),
        ({"split": "90,10,0"}, {}, "samples.split: got '90,10,0'"),
        ({"version": "2023-02"}, {}, "samples.version: it is '2023-02', but workdir has a config.json"),
    ],
)
def test_a_blend_that_the_workdir_was_not_made_for(make, blend, keys, message):
    with pytest.raises(jpd.ConfigError, match=message):
        loader(make(blend, **keys))


@pytest.mark.parametrize(
    ("blend", "keys", "message"),
    [
        (
            {"part": "valid", "samples": 4},
            {},
            "sources.data.samples.samples: 4 samples have 16 chunks, .* for 32",
        ),
        ({}, {"neighbors": 5}, "neighbors: got 5, but .* has 4"),
        ({"eod": None}, {}, "samples.eod: short neighbours"),
    ],
)
def test_settings_that_the_neighbours_cannot_serve(blend, keys, message):
    with pytest.raises(jpd.ConfigError, match=message):
        loader(samples(blend, **keys))


def test_the_same_shares_may_be_spelled_another_way():
    assert len(samples({"data_path": [1, A, 3, B], "split": "8,2"})) == 64


def test_corpora_of_one_name_are_told_apart_by_their_folders():
    for name in "ab":
        for suffix in (".bin", ".idx"):
            os.renames(f"workdir/data/{name}{suffix}", f"{name}/text{suffix}")
    edit_json(CORPORA, lambda corpora: [one | {"prefix": f"/old/{one['prefix']}/text"} for one in corpora])
    assert len(samples({"data_path": [0.25, "a/text", 0.75, "b/text"]})) == 64
    with pytest.raises(jpd.ConfigError, match="in another order"):
        len(samples({"data_path": [0.25, "b/text", 0.75, "a/text"]}))


@pytest.mark.parametrize("make", [chunks, samples])
def test_another_corpus_of_the_same_name_and_document_count(make):
    write_corpus(B, [row["input_ids"] for row in jpd.sources.Megatron(path=B)][::-1], "<i4")
    with pytest.raises(jpd.DataError, match=r"train.hdf5: row \d+ names tokens .* in corpus 1"):
        len(make())


def unfinish_the_database():
    with h5py.File(DATABASE, "r+") as file:
        file["n_written"][0] = 155


MIDDLE = TRAIN / "0100-0200.hdf5"
BLOCK = np.zeros((100, 4), np.int64)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (MIDDLE.unlink, "no file has the neighbours of chunks 100 to 200"),
        ((TRAIN / "0000-0100.hdf5").unlink, "no file has the neighbours of chunks 0 to 100"),
        ((TRAIN / "0200-0256.hdf5").unlink, "64 samples have 256 chunks, but .* for 200"),
        (lambda: shutil.rmtree(TRAIN), "holds no neighbours"),
        (lambda: shutil.copy(MIDDLE, TRAIN / "0150-0250.hdf5"), "0150-0250.hdf5: its chunks overlap"),
        (lambda: os.truncate(MIDDLE, 3000), "0100-0200.hdf5: HDF5 cannot read it"),
        (lambda: write_table(MIDDLE, "other", BLOCK), "no table 'neighbors'"),
        (lambda: write_table(MIDDLE, "neighbors", BLOCK[:99]), "for each of 99 chunks"),
        (
            lambda: write_table(MIDDLE, "neighbors", BLOCK + 332),
            "row 0 names chunk 332 of a database that has 332",
        ),
        (lambda: write_table(MIDDLE, "neighbors", BLOCK - 2), "names chunk -2"),
        (lambda: write_table(MIDDLE, "neighbors", BLOCK / 2), "not a matrix of integers"),
        (lambda: write_table(MIDDLE, "neighbors", BLOCK, compression="gzip"), "h5repack"),
        (
            lambda: write_table(MIDDLE, "neighbors", None, shape=(100, 4), dtype="i8"),
            "only 0 of its 100 rows",
        ),
        (DATABASE.unlink, "it has no db/merged/train.hdf5"),
        (unfinish_the_database, "only 155 of its 332 rows were written"),
        (lambda: CORPORA.write_text("[{"), "not valid JSON"),
        (lambda: CORPORA.write_text("{}"), "not a JSON list"),
        (
            lambda: edit_json("workdir/config.json", lambda c: c | {"retro_neighbor_dirs": {}}),
            "names no folder",
        ),
    ],
)
def test_a_damaged_workdir_is_explained(damage, message):
    damage()
    with pytest.raises((jpd.DataError, jpd.ConfigError), match=message):
        everything(samples())


def test_any_values_in_the_json_files_give_rows_or_one_of_our_errors():
    rng, refused = random.Random(0), 0
    values = [
        None,
        True,
        -1,
        1.5,
        10**400,
        "",
        "x",
        "\0",
        [],
        [[]],
        [1, 2],
        {},
        {"train": 1},
        {"train": "\0"},
    ]
    originals = {path: path.read_text() for path in (CORPORA, Path("workdir/config.json"))}
    for _ in range(200):
        path = rng.choice(list(originals))
        content = json.loads(originals[path])
        settings = rng.choice(content) if path == CORPORA else content
        settings[rng.choice(list(settings))] = rng.choice(values)
        path.write_text(json.dumps(content))
        try:
            np.testing.assert_array_equal(samples()[0]["input_ids"], EXPECTED["text"][0, :-1])
        except (jpd.ConfigError, jpd.DataError):
            refused += 1
        path.write_text(originals[path])
    assert 40 < refused < 160
