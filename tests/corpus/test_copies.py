"""Two shards of one source with equal content."""

import gzip
import json
import shutil

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from PIL import Image

import jax_pretrain_data as jpd
from tests.corpus.selecting.support import one_epoch, scored, write

REFUSAL = r"(?s)hold the same data.*allow: \[duplicate_files\]"


def numbers(count):
    return [{"x": number} for number in range(count)]


@pytest.mark.parametrize(
    ("form", "method"),
    [("json", "none"), ("arrow", "none"), ("megatron", "none"), ("json", None), ("arrow", None)],
)
def test_they_are_refused_under_any_name(tmp_path, form, method):
    records = scored if method else numbers
    source = write(tmp_path, form, [records(5), records(6)])
    one_epoch(source, method)
    (tmp_path / "deeper").mkdir()
    for path in tmp_path.glob("0.*"):
        shutil.copy(path, tmp_path / "deeper" / f"other{path.suffix}")
    with pytest.raises(jpd.ConfigError, match=REFUSAL) as refusal:
        one_epoch(source, method)
    assert "/0." in str(refusal.value) and "deeper/other." in str(refusal.value)
    assert one_epoch(source, method, allow=["duplicate_files"]).batch(0)["row_mask"].sum() == 16


def test_a_link_to_a_file_of_ids_is_a_copy(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(100_000, dtype="<u4").reshape(-1, 8))
    (tmp_path / "b.npy").symlink_to("a.npy")
    with pytest.raises(jpd.ConfigError, match=REFUSAL):
        one_epoch({"format": "tokens", "path": tmp_path})


@pytest.mark.parametrize("method", ["none", None])
def test_so_is_one_under_another_compression(tmp_path, method):
    lines = "".join(json.dumps(record) + "\n" for record in (scored if method else numbers)(5)).encode()
    (tmp_path / "a.jsonl").write_bytes(lines)
    (tmp_path / "b.jsonl.gz").write_bytes(gzip.compress(lines))
    with pytest.raises(jpd.ConfigError, match=REFUSAL):
        one_epoch({"format": "json", "path": tmp_path}, method)


@pytest.mark.parametrize("method", ["none", None])
def test_files_without_records_are_no_copies(tmp_path, method):
    table = pyarrow.Table.from_pylist((scored if method else numbers)(5))
    source = write(tmp_path, "arrow", [table, table.slice(0, 0), table.slice(0, 0)])
    assert one_epoch(source, method).batch(0)["row_mask"].sum() == 5


def test_large_files_that_differ_only_between_their_samples_are_no_copies(tmp_path):
    lines = [b"line %010d\n" % number for number in range(20_000)]
    (tmp_path / "a.txt").write_bytes(b"".join(lines))
    lines[3000] = lines[3000].upper()
    (tmp_path / "b.txt").write_bytes(b"".join(lines))
    loader = one_epoch({"format": "text", "path": tmp_path}, "concat", tokenizer={"path": "bytes"})
    assert len(loader) == 40_000 * 16 // (16 * 8)


def test_the_same_words_about_other_images_are_neither_a_copy_nor_the_same_record(tmp_path):
    said = [{"role": "user", "content": "<image>?"}, {"role": "assistant", "content": "cat"}]
    for colour in ("red", "blue"):
        Image.new("RGB", (2, 2), colour).save(tmp_path / f"{colour}.png")
    source = write(tmp_path, "json", [[{"messages": said, "image": f"{one}.png"}] for one in ("red", "blue")])
    keys = {
        "tokenizer": {
            "path": "bytes",
            "chat_template": "{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}",
        },
        "image_tokens": {"token": "<mask>", "count": 1},
        "packing": {"method": "none", "length": 8, "max_images": 1},
        "transforms": [{"kind": "decode_image", "size": 2}],
    }
    assert one_epoch(source, **keys).batch(0)["row_mask"].sum() == 2
    one_epoch(excluding := source | {"exclude": [{"file": "0.jsonl", "record": 0}]}, **keys)
    write(tmp_path, "json", [[{"messages": said, "image": f"{one}.png"} for one in ("blue", "red")]])
    with pytest.raises(jpd.ConfigError, match="its record 0 is not the one"):
        one_epoch(excluding, **keys)
    shutil.copy(tmp_path / "0.jsonl", tmp_path / "2.jsonl")
    with pytest.raises(jpd.ConfigError, match=REFUSAL):
        one_epoch(source, **keys)
