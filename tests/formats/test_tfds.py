import shutil
import sys

import numpy as np
import pytest

import jax_pretrain_data as jpd
from jax_pretrain_data._src.core.errors import BadContent
from jax_pretrain_data._src.corpus.context import Context
from jax_pretrain_data._src.formats.tf_example import TfRecords
from tests.formats.columns import damaged_copies, documents, epoch, token_lists
from tests.formats.toy_tfds import FORMATS, crc32c, example, frame
from tests.support import assert_same_batch
from tests.text.support import PLAIN


@pytest.fixture
def copy_of(prepared, tmp_path):
    return lambda name: shutil.copytree(prepared[0] / name / "toy" / "1.0.0", tmp_path / name)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("split", ["train", "train[25%:90%]", "test+train[-2:]"])
def test_a_split_has_the_records_that_tfds_gives(prepared, name, split):
    root, builder = prepared
    theirs = builder.as_data_source(split=split)
    expected = [example(int(theirs[i]["text"][2:])) for i in range(len(theirs))]
    source = jpd.sources.Tfds(path="toy:1.0.0", data_dir=root / name, split=split)
    for record, stored in zip(source, expected, strict=True):
        columns = {key: [message[key] for message in stored["messages"]] for key in ("role", "content")}
        np.testing.assert_equal(record, stored | {"messages": columns})
    assert token_lists(source) == [record["input_ids"] for record in expected]
    assert "tensorflow" not in sys.modules


def test_all_splits_are_read_only_if_that_is_meant(prepared):
    keys = {"path": prepared[0] / "tfrecord" / "toy", "split": "all"}
    with pytest.raises(jpd.ConfigError, match="toy-test.* belongs to another split"):
        len(jpd.sources.Tfds(**keys))
    assert len(jpd.sources.Tfds(**keys, allow="held_out_files")) == 15


def test_text_and_conversations_are_tokenised(prepared):
    path, tokenizer = prepared[0] / "parquet" / "toy", {"path": "bytes", "chat_template": PLAIN}
    texts = documents(jpd.sources.Tfds(path=path, split="test", columns={"text": "text"}))
    assert sorted(texts) == ["é12", "é13", "é14"]
    source = jpd.sources.Tfds(
        path=path, split="test", columns={"messages": "messages", "unused": "image", "unused_2": "label"}
    )
    same = [{"messages": example(int(text[1:]))["messages"]} for text in texts]
    assert_same_batch(epoch(source, tokenizer=tokenizer), epoch(same, tokenizer=tokenizer))


def test_trace_counts_records_within_the_shard(prepared):
    source = jpd.sources.Tfds(path=prepared[0] / "tfrecord" / "toy", split="train[5:]")
    loader = jpd.Loader(
        sources={"a": source}, batch_size=1, shuffle=False, packing={"method": "none", "length": 16}
    )
    ((span,),) = loader.trace(0)
    assert (span.file[-14:], span.record) == ("00001-of-00003", 1)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("read", [len, token_lists])
def test_a_cut_or_missing_shard_is_named(copy_of, name, read):
    folder = copy_of(name)
    shard = folder / f"toy-train.{name}-00001-of-00003"
    data = shard.read_bytes()
    # The last is cut between two records, or is another, whole shard.
    for content in (data[:-100], b"", (folder / f"toy-test.{name}-00001-of-00003").read_bytes()):
        shard.write_bytes(content)
        with pytest.raises(jpd.DataError, match=f"{shard.name}.*cut off"):
            read(jpd.sources.Tfds(path=folder))
    shard.unlink()
    with pytest.raises(jpd.DataError, match=f"{shard.name}: .* missing"):
        read(jpd.sources.Tfds(path=folder))


def test_a_flipped_bit_in_a_tfrecord_is_one_bad_record(copy_of):
    folder = copy_of("tfrecord")
    shard = folder / "toy-train.tfrecord-00000-of-00003"
    data = bytearray(shard.read_bytes())
    data[-10] ^= 1
    shard.write_bytes(data)
    for read in (list, token_lists):
        with pytest.raises(jpd.DataError, match=f"{shard.name} record 3: it does not match its checksum"):
            read(jpd.sources.Tfds(path=folder))
    assert len(token_lists(jpd.sources.Tfds(path=folder), bad_records="mask")) == 11


@pytest.mark.usefixtures("memory_cap")
def test_no_damage_to_a_tfrecord_gives_a_wrong_record(tmp_path):
    assert crc32c(b"123456789") == 0xE3069283  # the published check value
    records, context = [b"", b"a", bytes(range(40)), b"last"], Context()
    data = b"".join(map(frame, records))

    def in_order(file):
        return TfRecords(file, bytes).scan()

    def at_random(file):
        index = TfRecords(file, bytes).by_number(context)
        return in_order(file) if index is None else index.read(np.arange(len(index)))

    for content in [*damaged_copies(data, 200), frame(b"a")[:8] + b"\xff" * 20]:
        (tmp_path / "a").write_bytes(content)
        for read in (in_order, at_random):
            try:
                found = list(read(context.files.file(str(tmp_path / "a"))))
            except jpd.DataError:
                continue
            assert found != records
            assert all(isinstance(one, BadContent) or one == records[i] for i, one in enumerate(found))


def test_bad_settings_name_their_key(copy_of, tmp_path):
    folder = copy_of("parquet")
    for split in ("valid", "train[", "train[5:5]", "train[:200%]"):
        with pytest.raises(jpd.ConfigError, match="^split: "):
            len(jpd.sources.Tfds(path=folder, split=split))
    with pytest.raises(jpd.ConfigError, match="^path: .* holds no dataset_info.json"):
        len(jpd.sources.Tfds(path="mnist", data_dir=tmp_path))
    copy_of("tfrecord")
    with pytest.raises(
        jpd.ConfigError, match=r"several data sets or versions. Add one of \['parquet', 'tfrecord'\]"
    ):
        len(jpd.sources.Tfds(path=tmp_path))


def test_metadata_cannot_name_a_module_to_import(copy_of):
    features = copy_of("parquet") / "features.json"
    features.write_text(
        features.read_text().replace("tensorflow_datasets.core.features.text_feature", "this")
    )
    with pytest.raises(jpd.DataError, match="names the feature class 'this.Text'"):
        jpd.sources.Tfds(path=features.parent)[0]
    assert "this" not in sys.modules


def test_the_same_slices_in_another_order_have_a_manifest_of_their_own(prepared):
    root, builder = prepared
    for split in ("train[:1]+train[1:3]", "train[1:3]+train[:1]"):
        theirs = builder.as_data_source(split=split)
        expected = [example(int(theirs[i]["text"][2:])) for i in range(3)]
        source = jpd.sources.Tfds(path=root / "tfrecord" / "toy", split=split)
        assert token_lists(source) == [record["input_ids"] for record in expected]
        assert [record["text"] for record in source] == [record["text"] for record in expected]
