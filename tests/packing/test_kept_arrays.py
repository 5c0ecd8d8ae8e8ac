"""Kept columns with k numbers for each token."""

import json
import shutil

import jax.numpy as jnp
import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
import yaml
from array_record.python.array_record_module import ArrayRecordWriter

import jax_pretrain_data as jpd
from jax_pretrain_data._src.cli.main import main
from tests.packing.support import loader_of, stored
from tests.support import assert_same_batch, joined, numbered_documents

K = 3


def top(ids, dtype=np.float32):
    """Values that follow from the token, and that 16 bits hold exactly."""
    return (np.asarray(ids)[..., None] + np.arange(K) / 4).astype(dtype)


def example(ids, flat):
    """A tf.train.Example, as MaxText saves a teacher's logits."""
    from tensorflow_datasets.proto import tf_example_pb2

    message = tf_example_pb2.Example()
    message.features.feature["input_ids"].int64_list.value.extend(ids)
    message.features.feature["top"].float_list.value.extend(flat)
    return message.SerializeToString()


def write(folder, form, documents, dtype=np.float32, name="data", **keys):
    keys["keep_columns"] = ["top"]
    if form == "json":
        return stored(
            folder,
            [{"input_ids": ids, "top": top(ids).tolist()} for ids in documents],
            f"{name}.jsonl",
            **keys,
        )
    if form == "array_record":
        writer = ArrayRecordWriter(str(path := folder / f"{name}.array_record"), "group_size:1")
        for ids in documents:
            writer.write(example(ids, top(ids).reshape(-1).tolist()))
        writer.close()
        return {"format": "tf_example", "path": str(path), **keys}
    flat = pa.array(top(np.concatenate(documents), dtype).reshape(-1))
    inner = pa.FixedSizeListArray.from_arrays(flat, K)
    inner = inner.cast(pa.list_(flat.type)) if form == "lists" else inner
    lists = pa.ListArray.from_arrays(np.cumsum([0, *map(len, documents)]), inner)
    pyarrow.parquet.write_table(
        pa.table({"input_ids": documents, "top": lists}), path := folder / f"{name}.parquet"
    )
    return {"format": "arrow", "path": str(path), **keys}


def assert_at_their_tokens(batch, dtype=np.float32):
    real = (batch["segment_ids"] > 0) & (batch["input_ids"] > 0)
    np.testing.assert_array_equal(batch["top"], top(batch["input_ids"], dtype) * real[..., None], strict=True)
    assert real.any()


@pytest.mark.parametrize("form", ["json", "arrow", "lists", "array_record"])
@pytest.mark.parametrize("method", ["concat", "best_fit", "none"])
def test_each_token_keeps_its_values_under_every_layout(tmp_path, limits, form, method):
    limits(chunk_records=4)
    lengths = np.random.default_rng(len(form + method)).integers(1, 14, 20)
    source = write(tmp_path, form, numbered_documents(lengths))
    source["exclude"] = [{"file": source["path"], "record": 3}]
    for layout in (None, "zigzag", "striped", "document_zigzag"):
        transforms = [{"kind": "next_token"}, {"kind": "sequence_layout", "layout": layout, "shards": 2}]
        packing = {} if method == "concat" else {"overlong": "split"}
        loader = loader_of(
            source, 8, method, packing=packing, transforms=transforms[: 1 + bool(layout)], shuffle=True
        )
        assert_at_their_tokens(batch := joined(loader))
        assert np.count_nonzero(batch["input_ids"]) == lengths.sum() - lengths[3]
        assert loader.warmup_batch()["top"].shape == loader.spec()["top"].shape == (4, 8, K)


@pytest.mark.parametrize("transforms", [[], ["next_token"]])
@pytest.mark.parametrize("rows", [0, 3])
def test_rows_built_a_few_at_a_time_are_the_same(tmp_path, limits, transforms, rows):
    source = write(tmp_path, "arrow", numbered_documents([5, 13, 2, 7] * 5))
    expected = joined(loader_of(source, 8, "concat", transforms=transforms, shuffle=True))
    limits(array_bytes_at_once=rows * 8 * K * 4)
    assert_same_batch(joined(loader_of(source, 8, "concat", transforms=transforms, shuffle=True)), expected)


def test_16_bits_stay_16_bits_unless_another_file_has_32(tmp_path, cache_dir):
    documents = numbered_documents([40] * 10)
    half = write(tmp_path, "arrow", documents, np.float16)
    assert_at_their_tokens(joined(loader_of(half, 16, "concat", tokenizer=None)), np.float16)
    (entry,) = cache_dir.glob("*/tokens/*")
    assert entry.stat().st_size < 400 * (4 + 4 * K)
    write(tmp_path, "arrow", [[401, 402], []], name="more")
    write(tmp_path, "arrow", [[]], name="nothing")
    assert_at_their_tokens(joined(loader_of(half | {"path": str(tmp_path)}, 16, "concat", tokenizer=None)))


def test_arrays_from_preprocess(tmp_path):
    class Teach(jpd.ext.RecordTransform):
        def apply(self, record, rng):
            return record | {"top": top(record["input_ids"], jnp.bfloat16)}

    source = stored(tmp_path, [{"input_ids": [1, 2, 3]}], keep_columns=["top"], preprocess=[Teach()])
    assert_at_their_tokens(joined(loader_of(source, 8)), jnp.bfloat16)


def test_an_export_and_divided_files_keep_them(tmp_path, limits):
    limits(smallest_token_part=256)
    source = write(tmp_path, "json", numbered_documents([5, 2, 7] * 8))
    source["exclude"] = [{"file": "data.jsonl", "record": 1}]
    keys = {
        "sources": {"a": source},
        "batch_size": 4,
        "epochs": 1,
        "packing": {"method": "concat", "length": 8},
    }
    (config := tmp_path / "run.yaml").write_text(yaml.safe_dump(keys))
    assert not main(["prepare", f"--config={config}", "--workers=1", f"--export={tmp_path / 'export'}"])
    assert_at_their_tokens(expected := joined(jpd.Loader.from_config(config)))
    shutil.move(source["path"], tmp_path / "gone")
    assert_same_batch(joined(jpd.Loader.from_config(tmp_path / "export/config.yaml")), expected)


@pytest.mark.parametrize("name", ["data.jsonl", "data.parquet"])
@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ([[1, 2], [3]], "but a kept column holds .* lists of one length"),
        ([[1, 2], [3, None]], "but a kept column holds"),
        ([[1, 2]] * 3, "it has 2 tokens but 3 'top'"),
        (
            [[1, 2, 3]] * 2,
            "its 'top' has lists of 3 numbers for each token, but other records have lists of 2",
        ),
    ],
)
@pytest.mark.parametrize("chunk", [2, 100])
def test_a_ragged_array_or_one_of_another_size_names_its_record(tmp_path, limits, name, bad, message, chunk):
    limits(chunk_records=chunk)
    records = [{"input_ids": [1, 2], "top": values} for values in ([[1, 2]] * 2, [[1, 2]] * 2, bad)]
    with pytest.raises(jpd.DataError, match=rf"{name} (line 3|record 2): .*{message}"):
        loader_of(stored(tmp_path, records, name, keep_columns=["top"]), 8)


def test_files_with_another_k_are_both_named(tmp_path):
    for name, values in {"a": [[1, 2]], "b": [1]}.items():
        (tmp_path / f"{name}.jsonl").write_text(json.dumps({"input_ids": [1], "top": values}))
    with pytest.raises(jpd.DataError, match=r"b.jsonl: its 'top' has one number .* lists of 2 .*a.jsonl"):
        loader_of({"format": "json", "path": tmp_path, "keep_columns": ["top"]}, 8)


@pytest.mark.parametrize("shuffle_documents", [False, True])
def test_a_number_for_each_record_works_under_concat(tmp_path, shuffle_documents):
    lengths = np.random.default_rng(0).integers(1, 12, 40).tolist()
    records = [{"input_ids": [n] * length, "reward": n / 2} for n, length in enumerate(lengths, 1)]
    source, packing = (
        stored(tmp_path, records, keep_columns=["reward"]),
        {"shuffle_documents": shuffle_documents},
    )
    longer = stored(
        tmp_path, [{"input_ids": [50] * 30, "reward": 25.0}], "long.jsonl", keep_columns=["reward"]
    )
    keys = {"others": {"longer": longer}, "packing": packing, "shuffle": True, "epochs": 3}
    batch = joined(loader_of(source, 8, "concat", **keys))
    assert set(batch["source_ids"]) >= {0, 1} and batch["segment_ids"].max() <= batch["reward"].shape[1] <= 8
    real = batch["segment_ids"] > 0
    of_tokens = np.take_along_axis(batch["reward"], np.maximum(batch["segment_ids"] - 1, 0), 1)
    assert (of_tokens[real] == batch["input_ids"][real] / 2).all()


def test_arrays_beside_text_stay_16_bits_too(tmp_path):
    arrays = [top([*text.encode(), 256], np.float16) for text in ("ab", "cde")]
    inner = pa.FixedSizeListArray.from_arrays(pa.array(np.concatenate(arrays).reshape(-1)), K)
    table = pa.table({"text": ["ab", "cde"], "logits": pa.ListArray.from_arrays([0, 3, 7], inner)})
    pyarrow.parquet.write_table(table, path := tmp_path / "text.parquet")
    source = {"format": "arrow", "path": path, "keep_columns": ["top"], "columns": {"top": "logits"}}
    assert_at_their_tokens(joined(loader_of(source, 8)), np.float16)
