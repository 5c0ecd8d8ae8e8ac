import os

import h5py
import numpy as np
import pytest

import jax_pretrain_data as jpd
from jax_pretrain_data._src.formats.bert_hdf5.layouts import inspect_file, read_block
from jax_pretrain_data._src.storage.filesystem import FileSystem
from samples import bert
from tests.formats.bert_hdf5.support import (
    WIDTH,
    WRITERS,
    edit,
    examples,
    expected,
    loader,
    numbers,
    read_all,
    setting,
    write_shards,
)
from tests.support import assert_same_batch


@pytest.mark.parametrize("layout", WRITERS)
def test_each_missing_key_is_named(tmp_path, layout):
    WRITERS[layout](tmp_path / "a.h5", examples(4))
    with h5py.File(tmp_path / "a.h5") as file:
        keys = list(file)
    for key in keys:
        WRITERS[layout](tmp_path / "a.h5", examples(4))
        with h5py.File(tmp_path / "a.h5", "r+") as file:
            del file[key]
        with pytest.raises(jpd.DataError, match=f"a.h5: it lacks the dataset '{key}'"):
            loader(tmp_path)


@pytest.mark.parametrize(
    ("key", "values", "message"),
    [
        ("next_sentence_labels", np.zeros(3, int), "has 3 rows, but 'input_ids' has 4"),
        ("segment_ids", np.zeros((4, 31), int), "'segment_ids' have length 31, .* must have length 32"),
        ("masked_lm_ids", np.zeros((4, 2), int), "'masked_lm_ids' have length 2"),
        ("input_ids", np.zeros((4, WIDTH)), "'input_ids' is float64"),
        ("input_mask", np.zeros((4, 1, WIDTH), int), r"shape \(4, 1, 32\)"),
        ("next_sentence_labels", np.int8(1), r"shape \(\)"),
        ("next_sentence_labels", ["a", "b", "c", "d"], "must be rows of integers"),
    ],
)
def test_datasets_that_do_not_match(tmp_path, key, values, message):
    bert.write_padded(tmp_path / "a.h5", examples(4) | {key: values})
    with pytest.raises(jpd.DataError, match=f"a.h5: .*{message}"):
        loader(tmp_path)


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        ({"shape": (4, WIDTH)}, "'input_ids' was never written"),
        ({"shape": (2**40, WIDTH), "chunks": (8, 8)}, "bytes cannot hold"),
        ({"shape": (4, WIDTH), "external": [("elsewhere", 0, 512)]}, "stored in other files"),
        ({"shape": (4, WIDTH), "compression": 40_000, "allow_unknown_filter": True}, "filter 40000"),
    ],
)
def test_storage_that_cannot_be_read(tmp_path, dataset, message):
    bert.write_padded(tmp_path / "a.h5", examples(4))
    with h5py.File(tmp_path / "a.h5", "r+") as file:
        del file["input_ids"]
        file.create_dataset("input_ids", dtype=np.int32, **dataset)
    with pytest.raises(jpd.DataError, match=f"a.h5: .*{message}"):
        loader(tmp_path)


@pytest.mark.parametrize(
    ("layout", "key", "change", "message"),
    [
        ("padded", "masked_lm_positions", setting(0, 20), "holds 20, but a position must lie within"),
        ("padded", "masked_lm_positions", setting(0, -3), "holds -3"),
        ("padded", "masked_lm_positions", setting(0, 0), "has a 0 before its end"),
        ("padded", "input_mask", setting(0, 0), "'input_mask' has a 0 before its end"),
        ("padded", "input_mask", lambda row: 0 * row, "it has no tokens"),
        ("padded", "input_ids", setting(2, -25_536), "holds -25536, .* too narrow a type"),
        ("padded", "masked_lm_ids", setting(0, -5), "'masked_lm_ids' holds -5"),
        ("padded", "segment_ids", setting(0, -1), "'segment_ids' holds -1"),
        ("padded", "next_sentence_labels", lambda _: -7, "holds -7"),
        ("dense", "masked_lm_positions", setting(25, 200), "holds 25, but a position must lie within"),
        ("varlen", "masked_lm_positions", setting(0, 20), "holds 20"),
        ("varlen", "segment_ids", lambda row: row[:-1], "20 values in 'input_ids', but 19 in 'segment_ids'"),
        ("varlen", "masked_lm_ids", lambda row: row[:0], "3 values in 'masked_lm_positions', but 0"),
        ("packed", "packed_input_len", setting(0, 19), "add up to 19, but 'input_ids' has 20"),
        ("packed", "packed_masked_lm_len", setting(0, -1), "'packed_masked_lm_len' add up to"),
        ("packed", "next_sentence_labels", lambda row: row[:0], "but 0 in 'next_sentence_labels'"),
        ("packed", "masked_lm_positions", setting(0, 20), "holds 20"),
    ],
)
def test_a_bad_record_is_named_or_masked(tmp_path, layout, key, change, message):
    stored = bert.make_examples([20, 20, 20], WIDTH)
    WRITERS[layout](tmp_path / "a.h5", stored)
    edit(tmp_path / "a.h5", key, 1, change)
    one_by_one = loader(tmp_path, batch_size=1)
    assert one_by_one.batch(0)["row_mask"].all()
    with pytest.raises(jpd.DataError, match=f"a.h5 record 1: .*{message}"):
        one_by_one.batch(1)
    wanted = expected(stored, layout)
    for name in wanted.keys() - {"source_ids"}:
        wanted[name][1] = -1 if name == "next_sentence_labels" else 0
    assert_same_batch(read_all(tmp_path, 3, bad_records="mask"), wanted)


def test_an_id_beyond_32_bits_is_not_wrapped(tmp_path):
    stored = {key: values.astype(np.uint64) for key, values in examples(2).items()}
    stored["input_ids"][1, 1] = 2**63 + 5
    bert.write_padded(tmp_path / "a.h5", stored)
    with pytest.raises(jpd.DataError, match=f"record 1: 'input_ids' holds {2**63 + 5}"):
        read_all(tmp_path, 2)


@pytest.mark.parametrize("layout", WRITERS)
@pytest.mark.parametrize("kept", [0, 0.01, 0.9])
def test_a_truncated_file(tmp_path, layout, kept):
    write_shards(tmp_path, [20, 20], layout)
    os.truncate(tmp_path / "1.h5", int(kept * (tmp_path / "1.h5").stat().st_size))
    with pytest.raises(jpd.DataError, match="1.h5: .*cut off or damaged"):
        loader(tmp_path, bad_records="mask")


@pytest.mark.parametrize("layout", ["dense", "varlen"])
def test_a_file_truncated_while_it_is_read(tmp_path, layout):
    write_shards(tmp_path, [3000], layout)
    source = jpd.sources.BertHdf5(path=tmp_path)
    source[0]
    os.truncate(tmp_path / "0.h5", 5000)
    with pytest.raises(jpd.DataError, match="0.h5: the file changed"):
        source[2999]


@pytest.mark.parametrize("storage", [{"compression": "gzip"}, {"fletcher32": True}], ids=str)
def test_a_damaged_chunk_fails_at_its_own_step(tmp_path, storage):
    write_shards(tmp_path, [64, 64], **storage)
    with h5py.File(tmp_path / "1.h5") as file:
        chunk = file["input_ids"].id.get_chunk_info(0)
    with (tmp_path / "1.h5").open("r+b") as stream:
        stream.seek(chunk.byte_offset + chunk.size // 2)
        stream.write(b"\xff\x01\xff")
    batches = iter(loader(tmp_path, bad_records="mask"))
    assert numbers(next(batches)) == list(range(64))
    with pytest.raises(jpd.DataError, match="1.h5: .*damaged"):
        next(batches)


@pytest.mark.parametrize(
    ("writer", "width", "form"),
    [
        (bert.write_dense, 32, "the dense layout with 32"),
        (bert.write_padded, 16, "the padded layout with 16"),
    ],
)
def test_shards_must_agree(tmp_path, writer, width, form):
    write_shards(tmp_path, [4])
    writer(tmp_path / "1.h5", bert.make_examples([9], width))
    with pytest.raises(
        jpd.DataError, match=f"1.h5: it has {form} .* but .*0.h5 has the padded layout with 32"
    ):
        loader(tmp_path)


@pytest.mark.parametrize(
    "names",
    [
        ("wiki_training_0.hdf5", "wiki_test_0.hdf5"),
        ("training/part_0.hdf5", "eval/part_0.hdf5"),
        ("part_eval_10k.hdf5", "eval_all.hdf5"),
    ],
)
def test_training_and_test_shards_are_merged_only_on_request(tmp_path, names):
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        bert.write_padded(tmp_path / name, examples(2))
    for path in (tmp_path, f"{tmp_path}/**/*.hdf5"):
        with pytest.raises(jpd.ConfigError, match="held_out_files|duplicate_files"):
            loader(path)
    assert len(jpd.sources.BertHdf5(path=[tmp_path / name for name in names], allow="duplicate_files")) == 4


def test_shards_are_found_under_any_name_and_leftovers_are_not(tmp_path):
    write_shards(tmp_path, [1] * 8)
    names = ["1.hdf5", "2.hdf", "10.H5", "11_output_00000", "12.records", "13_latest", "1.h5.bak", ".1.h5"]
    for number, name in enumerate(names):
        (tmp_path / f"{number}.h5").rename(tmp_path / f"shard{name}".replace("shard.", "."))
    (tmp_path / "shard_list_1.lst").write_text("[]")
    (tmp_path / "_SUCCESS").touch()
    assert numbers(read_all(tmp_path, 8)) == list(range(6))


@pytest.mark.parametrize(
    ("layout", "storage"),
    [
        ("padded", {"compression": "gzip", "shuffle": True}),
        ("dense", {}),
        ("varlen", {}),
        ("packed", {"chunks": True}),
    ],
    ids=str,
)
@pytest.mark.usefixtures("memory_cap")
def test_fuzzed_bytes_give_a_block_or_a_data_error(tmp_path, layout, storage):
    write_shards(tmp_path, [60], layout, **storage)
    files, path, random = FileSystem(), tmp_path / "0.h5", np.random.default_rng(0)
    shard, intact = inspect_file(files.file(str(path))), np.fromfile(path, np.uint8)
    good, used = read_block(files.file(str(path)), shard, 0, shard.row_bounds[1]), np.flatnonzero(intact)
    noticed = 0
    for _ in range(250):
        fuzzed = intact.copy()
        for place in random.choice(used, random.integers(1, 6)):
            fuzzed[place : place + random.choice([1, 1, 2, 8])] = random.choice(
                [0, 255, random.integers(256)]
            )
        fuzzed.tofile(path)
        try:
            block = read_block(files.file(str(path)), shard, 0, shard.row_bounds[1])
        except jpd.DataError as error:
            assert str(path) in str(error)
            noticed += 1
            continue
        noticed += bool(block.problems)
        assert block.data.nbytes < 4 * good.data.nbytes
        if "compression" in storage:  # Its checksums let no change through.
            heads = block.data[: 4 * 60].reshape(60, 4)
            np.testing.assert_array_equal(heads, good.data[: 4 * 60].reshape(60, 4))
            for place, length, count, _ in heads:
                body = slice(place, place + length + 2 * count)
                assert block.data[body].tolist() == good.data[body].tolist()
    assert noticed > 50
