import gzip
import struct
import zlib

import pytest

import jax_pretrain_data as jpd
from jax_pretrain_data._src.formats.tf_example import _checksum, parse_example
from jax_pretrain_data.ext import BadContent
from jax_pretrain_data.sources import TfExample
from tests.formats.columns import damaged_copies, documents, epoch, token_lists
from tests.formats.foreign import as_they_read, copy_of, outcomes_of_damage, records

THEIRS = as_they_read("tf_example")
IDS = [one["text"] for one in THEIRS["ids.tfrecord"]]


@pytest.fixture
def folder(tmp_path):
    copy = copy_of("tf_example", tmp_path)
    for path in list(copy.glob("*.tfrecord")):
        path.with_suffix(".tfrecord.gz").write_bytes(gzip.compress(path.read_bytes()))
        path.with_suffix(".tfrecord.zz").write_bytes(zlib.compress(path.read_bytes()))
    return copy


def field(tag, content):
    size, varint = len(content), b""
    while size >= 128:
        size, varint = size >> 7, varint + bytes([size & 127 | 128])
    return bytes([tag]) + varint + bytes([size]) + content


def example(name, feature):
    return field(0x0A, field(0x0A, field(0x0A, name) + field(0x12, feature)))


def framed(data, length=None):
    length = struct.pack("<Q", len(data) if length is None else length)
    return length + struct.pack("<I", _checksum(length)) + data + struct.pack("<I", _checksum(data))


@pytest.mark.parametrize("suffix", ["tfrecord", "tfrecord.gz", "tfrecord.zz", "array_record"])
def test_we_read_what_the_libraries_do(folder, suffix):
    mixed, ids = TfExample(path=folder / f"mixed.{suffix}"), TfExample(path=folder / f"ids.{suffix}")
    assert records(mixed) == [one | {"label": one["label"][0]} for one in THEIRS["mixed.tfrecord"]]
    assert documents(mixed) == [f"é {number}" for number in range(6)]
    assert records(ids) == [{"input_ids": one} for one in IDS]
    assert token_lists(ids, length=512) == IDS


def test_a_zlib_stream_that_is_cut_off(folder):
    path = folder / "ids.tfrecord.zz"
    path.write_bytes(path.read_bytes()[:-3])
    with pytest.raises(jpd.DataError, match="ids.tfrecord.zz.*cut off"):
        records(TfExample(path=path))


def test_the_content_tells_the_container_and_columns_may_name_the_ids(folder, tmp_path):
    (tmp_path / "c4").mkdir()
    (folder / "ids.array_record").rename(tmp_path / "c4/c4.array_record-00000-of-00002")
    (folder / "ids.tfrecord").rename(tmp_path / "c4/c4-00001-of-00002")
    source = TfExample(path=tmp_path / "c4", columns={"input_ids": "text"}, allow="duplicate_files")
    assert token_lists(source, length=512) == IDS * 2


def test_a_length_that_looks_like_gzip_and_unpacked_numbers(tmp_path):
    data = next(
        one
        for size in range(35_550, 35_615)
        if len(one := example(b"text", field(0x0A, field(0x0A, b"a" * size)))) == 0x8B1F
    )
    (tmp_path / "a.tfrecord").write_bytes(
        framed(data) + framed(example(b"text", field(0x1A, b"\x08\x05\x08\x06")))
    )
    assert token_lists(TfExample(path=tmp_path), length=36_000, batch_size=2)[1] == [5, 6]


@pytest.mark.usefixtures("memory_cap")
@pytest.mark.parametrize("read", [records, documents])
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (framed(b'{"text": "a"}'), "not a tf.train.Example"),
        (framed(example(b"a", b"") + field(0x12, b"\n\0")), "not a tf.train.Example"),
        (framed(b"abc")[:-1], "cut off"),
        (framed(b"abc")[:-1] + b"\0", "does not match its checksum"),
        (framed(b"", 2**40), "larger than the limit"),
    ],
)
def test_bad_input(tmp_path, read, content, message):
    (tmp_path / "a.tfrecord").write_bytes(content)
    with pytest.raises(jpd.DataError, match=f"a.tfrecord record 0: .*{message}"):
        read(TfExample(path=tmp_path))


@pytest.mark.usefixtures("memory_cap")
def test_too_many_numbers_are_refused_before_they_are_parsed():
    assert "limit of 32,000,000" in str(
        parse_example(example(b"a", field(0x1A, field(0x0A, bytes(130 << 20)))))
    )


@pytest.mark.parametrize("name", ["mixed.tfrecord", "mixed.tfrecord.gz", "mixed.array_record"])
def test_fuzz_of_files(folder, name, request):
    sound = records(TfExample(path=folder / name))
    request.getfixturevalue("memory_cap")  # now that array_record has started its threads, with their stacks
    outcomes = outcomes_of_damage(folder / name, lambda: records(TfExample(path=folder / name)))
    # A TFRecord file that is cut between records cannot be told from a whole one.
    assert all(
        outcome == (sound[: len(outcome)] if name.endswith("tfrecord") else sound) for outcome in outcomes
    )


@pytest.mark.usefixtures("memory_cap")
def test_fuzz_of_examples(folder):
    stored = (folder / "mixed.tfrecord").read_bytes()
    first = stored[12 : 12 + stored[0]]
    kinds = {type(parse_example(copy)) for copy in damaged_copies(first, 3000)}
    assert kinds == {dict, BadContent}


def test_an_array_record_file_that_was_cut_to_nothing_is_not_taken_for_an_empty_one(folder):
    (folder / "a.array_record").touch()
    with pytest.raises(jpd.DataError, match="a.array_record: it is empty"):
        len(TfExample(path=[folder / "a.array_record", folder / "ids.array_record"]))


def test_where_and_keep_columns(folder):
    source = TfExample(path=folder / "mixed.tfrecord", where={"text": ["é 1", "é 4"]}, keep_columns=["label"])
    assert epoch(source)["label"][:2].tolist() == [[-99], [-96]]
