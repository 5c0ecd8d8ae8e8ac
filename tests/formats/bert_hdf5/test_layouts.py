"""Every layout and way of storing it gives the same rows."""

import h5py
import numpy as np
import pytest

import jax_pretrain_data as jpd
from jax_pretrain_data._src.formats.bert_hdf5 import datasets
from samples import bert
from tests.formats.bert_hdf5.support import (
    WIDTH,
    WRITERS,
    examples,
    expected,
    loader,
    numbers,
    read_all,
    write_shards,
)
from tests.support import DATA, assert_same_batch, joined, segments

VECTORS = DATA / "bert"
EVERY_VECTOR = pytest.mark.parametrize("name", ["dense.h5", "padded.hdf5", "varlen.hdf5", "packed.hdf5"])
EVERY_LAYOUT = pytest.mark.parametrize("layout", WRITERS)


@EVERY_VECTOR
@pytest.mark.parametrize(("original", "no_label"), [("colossalai", -1), ("mlperf", 0)])
def test_values_equal_the_original_loaders(name, original, no_label):
    batch, theirs = read_all(VECTORS / name, 24), np.load(VECTORS / f"{original}.npz")
    ours = {
        "input_ids": batch["input_ids"],
        "input_mask": batch["segment_ids"],
        "segment_ids": batch["token_type_ids"],
        "masked_lm_labels": np.where(batch["loss_weights"], batch["targets"], no_label),
        "next_sentence_labels": batch["next_sentence_labels"],
    }
    for key, values in theirs.items():
        is_absent = (name, key) == ("dense.h5", "next_sentence_labels")
        np.testing.assert_array_equal(ours[key].ravel(), -1 if is_absent else values.ravel(), key)


@EVERY_VECTOR
def test_predictions_equal_paddles(name):
    theirs = np.load(VECTORS / "paddle.npz")
    for step, batch in enumerate(loader(VECTORS / name, batch_size=8)):
        positions, count = np.flatnonzero(batch["loss_weights"]), int(theirs[f"b{step}_mask_token_num"][0])
        assert positions.tolist() == theirs[f"b{step}_masked_lm_positions"][:count].tolist()
        assert (
            batch["targets"].flat[positions].tolist()
            == theirs[f"b{step}_masked_lm_labels"][:count, 0].tolist()
        )
    assert step == 2


@pytest.fixture
def without_h5py_reads(monkeypatch):
    monkeypatch.setattr(datasets, "read_with_h5py", lambda *_: pytest.fail("h5py read the rows"))


@EVERY_LAYOUT
@pytest.mark.parametrize(
    "storage", [{}, {"chunks": True}, {"compression": "gzip"}, {"compression": 0}], ids=str
)
def test_usual_storage_is_read_without_h5py(tmp_path, layout, storage, without_h5py_reads):
    stored = write_shards(tmp_path, [2100, 1, 300], layout, **storage)
    assert_same_batch(read_all(tmp_path, 2401), expected(stored, layout))


@pytest.mark.parametrize("chunks", [(1, 32), (7, 5), (2100, 1)])
@pytest.mark.parametrize("filters", [{}, {"shuffle": True}, {"shuffle": True, "fletcher32": True}], ids=str)
def test_any_chunk_shape_is_inflated_directly(tmp_path, chunks, filters, without_h5py_reads):
    stored = examples(2150)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for key, values in stored.items():
            shape, growing = chunks[: values.ndim], (None,) * values.ndim
            file.create_dataset(
                key, data=values, chunks=shape, maxshape=growing, compression="gzip", **filters
            )
    assert_same_batch(read_all(tmp_path, 2150), expected(stored))


@pytest.mark.parametrize(
    ("layout", "storage"),
    [
        ("padded", {"compression": "lzf"}),
        ("padded", {"scaleoffset": 0}),
        ("dense", {"fletcher32": True}),
        ("dense", {"shuffle": True}),
        ("varlen", {"compression": "lzf"}),
        ("varlen", {"compression": "gzip", "shuffle": True}),
        ("packed", {"compression": "lzf"}),
    ],
    ids=str,
)
def test_other_filters(tmp_path, layout, storage):
    stored = write_shards(tmp_path, [2100], layout, **storage)
    assert_same_batch(read_all(tmp_path, 2100), expected(stored, layout))


@pytest.mark.parametrize("layout", ["padded", "varlen"])
@pytest.mark.parametrize("dtype", ["<i2", "<u2", ">i4", "<u4", "<i8", "<u8"])
def test_any_integer_type(tmp_path, layout, dtype):
    stored = examples(9)
    native = np.dtype(dtype).newbyteorder("=")  # h5py cannot write ragged rows in the other byte order.
    WRITERS[layout](
        tmp_path / "a.h5", {k: v.astype(dtype if layout == "padded" else native) for k, v in stored.items()}
    )
    assert_same_batch(read_all(tmp_path, 9), expected(stored))


def test_masks_may_be_booleans_or_token_ids(tmp_path):
    stored = examples(5)
    for name, mask in (("bool.h5", stored["input_mask"] != 0), ("ids.h5", stored["input_ids"])):
        bert.write_padded(tmp_path / name, stored | {"input_mask": mask})
        assert_same_batch(read_all(tmp_path / name, 5), expected(stored))


def test_ids_in_the_padding_of_predictions_are_ignored(tmp_path):
    stored = examples(20)
    junk = np.where(stored["masked_lm_positions"], stored["masked_lm_ids"], 77)
    bert.write_padded(tmp_path / "a.h5", stored | {"masked_lm_ids": junk})
    assert_same_batch(read_all(tmp_path, 20), expected(stored))


def test_a_dataset_that_was_never_written_holds_its_fill_value(tmp_path):
    stored = examples(5)
    bert.write_padded(tmp_path / "a.h5", stored)
    for chunks in (None, (2, 8)):
        with h5py.File(tmp_path / "a.h5", "r+") as file:
            del file["segment_ids"]
            file.create_dataset("segment_ids", (5, WIDTH), np.int8, chunks=chunks)
        assert_same_batch(read_all(tmp_path, 5), expected(stored | {"segment_ids": np.zeros((5, WIDTH))}))


@pytest.mark.parametrize("chunks", [None, True])
@pytest.mark.parametrize("libver", ["earliest", "latest"])
def test_rows_written_one_by_one_after_a_user_block(tmp_path, libver, chunks, without_h5py_reads):
    stored = examples(300)
    bert.write_varlen(tmp_path / ".source", stored)
    with (
        h5py.File(tmp_path / ".source") as source,
        h5py.File(tmp_path / "shard.data", "w", libver=libver, userblock_size=1024) as file,
    ):
        columns = [(file.create_dataset(k, (300,), v.dtype, chunks=chunks), v[:]) for k, v in source.items()]
        for row in [*range(300), *range(0, 300, 7)]:  # Writing a row again leaves a gap in the heap.
            for dataset, values in columns:
                dataset[row] = values[row]
    assert_same_batch(read_all(tmp_path, 300), expected(stored))


@EVERY_LAYOUT
def test_large_ids_and_a_masked_zero_come_through(tmp_path, layout):
    stored = examples(3)
    stored["input_ids"][:, 1], stored["masked_lm_ids"][:, 0] = (40_000, 70_000, 2**31 - 1), (0, 250_000, 0)
    WRITERS[layout](tmp_path / "a.h5", stored)
    assert_same_batch(read_all(tmp_path, 3), expected(stored, layout))


def test_a_row_larger_than_a_heap_collection(tmp_path):
    stored = bert.make_examples([9, 20_000, 11], 20_000)
    bert.write_varlen(tmp_path / "a.h5", stored)
    batch = read_all(tmp_path, 3, packing={"method": "none", "length": 20_000})
    assert_same_batch(batch, expected(stored))


def test_rows_have_the_stored_width_without_packing():
    assert read_all(VECTORS / "padded.hdf5", 2, packing=None)["input_ids"].shape == (2, 32)
    own = {"packing": {"method": "best_fit", "max_segments": 3}}
    assert loader(VECTORS / "dense.h5", own, packing=None).spec()["next_sentence_labels"].shape == (64, 3)
    with pytest.raises(jpd.ConfigError, match="packing: .* rows of any length"):
        loader(VECTORS / "varlen.hdf5", packing=None)
    with pytest.raises(jpd.ConfigError, match="packing.method: concat would cut"):
        loader(VECTORS / "padded.hdf5", packing={"method": "concat", "length": 32})


@EVERY_LAYOUT
def test_best_fit_keeps_each_sequence_with_its_fields(tmp_path, layout):
    whole = expected(write_shards(tmp_path, [2100, 50], layout), layout)
    batch = joined(
        loader(tmp_path, packing={"method": "best_fit", "length": 64, "max_segments": 4}, shuffle=True)
    )
    order = numbers(batch)
    assert sorted(order) == list(range(2150)) and batch["row_mask"].sum() < 2150 / 3
    for name in ("input_ids", "targets", "loss_weights", "token_type_ids"):
        assert segments(batch, name) == segments({key: whole[key][order] for key in whole}, name)
    used = np.arange(4) < batch["segment_ids"].max(axis=1, keepdims=True)
    assert batch["next_sentence_labels"][used].tolist() == whole["next_sentence_labels"][order, 0].tolist()
    assert (batch["next_sentence_labels"][~used] == -1).all()


def test_split_and_truncated_rows_keep_their_own_targets(tmp_path):
    whole = expected(write_shards(tmp_path, [30]))
    split = joined(loader(tmp_path, packing={"method": "none", "length": 7, "overlong": "split"}))
    cut = read_all(tmp_path, 30, packing={"method": "none", "length": 7, "overlong": "truncate"})
    for name in ("input_ids", "targets", "loss_weights", "token_type_ids"):
        assert (
            split[name][split["segment_ids"] > 0].tolist() == whole[name][whole["segment_ids"] > 0].tolist()
        )
        np.testing.assert_array_equal(cut[name], whole[name][:, :7])


@EVERY_LAYOUT
def test_trace_names_the_file_and_sequence(tmp_path, layout):
    lengths = write_shards(tmp_path, [3, 2], layout)["input_mask"].sum(axis=1)
    spans = [span for row in loader(tmp_path).trace(0) for span in row]
    assert [(span.file[-4:], span.record) for span in spans] == [("0.h5", i) for i in range(3)] + [
        ("1.h5", 0),
        ("1.h5", 1),
    ]
    assert [span.stop for span in spans] == lengths.tolist()


def test_as_a_grain_source_it_gives_unpadded_records():
    source, batch = jpd.sources.BertHdf5(path=VECTORS / "packed.hdf5"), read_all(VECTORS / "padded.hdf5", 24)
    assert len(source) == 24 and source[-1]["next_sentence_labels"] == batch["next_sentence_labels"][23, 0]
    for name in ("input_ids", "targets", "loss_weights", "token_type_ids"):
        np.testing.assert_array_equal(
            source[5][name], batch[name][5][batch["segment_ids"][5] > 0], strict=True
        )


def test_sentence_labels_that_one_dense_shard_lacks_are_refused(tmp_path):
    for number in range(2):
        bert.write_dense(tmp_path / f"{number}.h5", examples(2, seed=number))
    with h5py.File(tmp_path / "1.h5", "a") as file:
        file["next_sentence_labels"] = np.ones(2, np.int8)
    with pytest.raises(jpd.ConfigError, match="only one of .*0.h5 and .*1.h5 has 'next_sentence_labels'"):
        loader(tmp_path)


def test_a_copy_of_a_shard_is_refused(tmp_path):
    write_shards(tmp_path, [2, 2])
    (tmp_path / "2.h5").write_bytes((tmp_path / "0.h5").read_bytes())
    with pytest.raises(jpd.ConfigError, match="0.h5 and .*2.h5 hold the same data"):
        loader(tmp_path)
