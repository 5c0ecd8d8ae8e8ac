import bz2
import gzip
import lzma
import pickle
import struct

import pyarrow
import pyarrow.parquet
import pytest

import jax_pretrain_data as jpd
from tests.formats.columns import damaged_copies, documents
from tests.formats.test_lmdb import write as write_lmdb
from tests.image_support import write_pairs

CODECS = {
    "gz": lambda data: gzip.compress(data, mtime=0),
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda data: pyarrow.compress(data, "zstd", asbytes=True),
    "lz4": lambda data: pyarrow.compress(data, "lz4", asbytes=True),
}


def lines(path, content):
    path.write_bytes(content)
    return [record["text"] for record in jpd.sources.Text(path=path)]


@pytest.mark.parametrize("codec", CODECS)
def test_every_codec_in_every_format(tmp_path, codec):
    compress = CODECS[codec]
    for folder in ("text", "json"):
        (tmp_path / folder).mkdir()
    (tmp_path / f"text/a.txt.{codec}").write_bytes(compress(b"one\nt") + compress(b"") + compress(b"wo\n"))
    assert documents(jpd.sources.Text(path=tmp_path / "text")) == ["one", "two"]
    (tmp_path / f"json/a.jsonl.{codec}").write_bytes(compress(b'{"text": "one"}'))
    assert documents(jpd.sources.Json(path=tmp_path / "json")) == ["one"]
    assert documents(write_lmdb(tmp_path / "a.lmdb", {b"0": compress(pickle.dumps({"text": "one"}))})) == [
        "one"
    ]
    for path in list(write_pairs(tmp_path / "pairs", [{"captions": "one"}]).iterdir()):
        path.write_bytes(compress(path.read_bytes()))
        path.rename(f"{path}.{codec}")
    assert jpd.sources.ImageTextTsv(path=tmp_path / "pairs")[0]["text"] == ["one"]


@pytest.mark.parametrize(
    ("container", "codec"),
    [
        *(("parquet", codec) for codec in ("snappy", "gzip", "brotli", "zstd", "lz4")),
        *((container, codec) for container in ("new_file", "new_stream") for codec in ("zstd", "lz4")),
    ],
)
def test_every_codec_that_arrow_writes(tmp_path, container, codec):
    texts = [f"{number} " * 9 for number in range(6)]
    table, path = pyarrow.table({"text": texts}), tmp_path / "a"
    if container == "parquet":
        pyarrow.parquet.write_table(table, path, compression=codec, row_group_size=2)
    else:
        options = pyarrow.ipc.IpcWriteOptions(compression=codec)
        with getattr(pyarrow.ipc, container)(path, table.schema, options=options) as writer:
            writer.write_table(table, max_chunksize=2)
    source = jpd.sources.Arrow(path=path)
    assert documents(source) == [record["text"] for record in source] == texts


@pytest.mark.parametrize("window_log", [28, 31])
def test_zstandard_with_a_long_window(tmp_path, window_log):
    """What `zstd --long` writes from a pipe: a frame that declares its window, here with one raw block."""
    frame = (
        b"\x28\xb5\x2f\xfd\0" + bytes([(window_log - 10) << 3]) + struct.pack("<I", 3 << 3 | 1)[:3] + b"one"
    )
    assert lines(tmp_path / "a.txt.zst", frame) == ["one"]


def test_the_content_decides_and_not_the_name(tmp_path):
    skippable = b"\x50\x2a\x4d\x18\4\0\0\0\0\0\0\0"  # as pzstd writes
    assert lines(tmp_path / "a.txt.gz", b"unpacked by a browser") == ["unpacked by a browser"]
    assert lines(tmp_path / "b.txt.zst", CODECS["gz"](b"one") + bytes(9)) == ["one"]
    assert lines(tmp_path / "c.txt", skippable + CODECS["zst"](b"one")) == ["one"]
    assert lines(tmp_path / "d.txt", b"BZh9x is a key") == ["BZh9x is a key"]


@pytest.mark.parametrize("codec", ["gz", "bz2", "xz"])  # those with a checksum by default
def test_damage_never_passes_for_the_end(tmp_path, codec):
    first, second = CODECS[codec](b"one\n"), CODECS[codec](b"two\n")
    refused = 0
    for number, damaged in enumerate(damaged_copies(second, 30)):
        try:
            assert not damaged or lines(tmp_path / f"{number}.txt", first + damaged) == ["one", "two"]
        except jpd.DataError as error:
            assert "cut off or damaged" in str(error)
            refused += 1
    assert refused > 20


@pytest.mark.parametrize("codec", CODECS)
def test_a_cut_file_is_refused(tmp_path, codec):
    whole = CODECS[codec](b"one two three\n" * 99)
    for size in range(12, len(whole), 5):
        with pytest.raises(jpd.DataError, match="cut off or damaged"):
            lines(tmp_path / f"{size}.txt", whole[:size])


@pytest.mark.parametrize(
    ("name", "content", "match"),
    [
        ("a.txt.lzma", lzma.compress(b"one", lzma.FORMAT_ALONE), "legacy .lzma format"),
        ("a.txt.br", pyarrow.compress(b"one " * 99, "brotli", asbytes=True), "compression is not read"),
        ("a.txt.gz.gz", gzip.compress(gzip.compress(b"one")), "compressed with gzip. Unpack it"),
    ],
)
def test_other_compression_is_named(tmp_path, name, content, match):
    with pytest.raises(jpd.DataError, match=match):
        lines(tmp_path / name, content)
