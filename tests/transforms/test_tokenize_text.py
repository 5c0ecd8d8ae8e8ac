import collections
import json

import numpy as np
import pyarrow.parquet
import pytest

import jax_pretrain_data as jpd
from jax_pretrain_data._src.text.tokenizers.loading import load_tokenizer
from jax_pretrain_data.transforms import TokenizeText
from tests.image_support import apply
from tests.support import DATA

BYTES = {"path": "bytes", "bos_id": 257}


def loader(texts, tokenizer=BYTES, keys=None, **options):
    keys = {"batch_size": len(texts), "shuffle": False, "tokenizer": tokenizer, **(keys or {})}
    rows = [{"text": text} for text in texts]
    return jpd.Loader(sources={"pairs": rows}, transforms=[TokenizeText(**options)], **keys)


def test_ids_and_masks_are_clips(real_data):
    cases = json.loads((DATA / "clip" / "captions.json").read_text(encoding="utf-8"))
    tokenizer = {"path": real_data / "clip" / "tokenizer.json"}
    batch = loader([case["text"] for case in cases], tokenizer, length=77).batch(0)
    assert batch["input_ids"].tolist() == [case["input_ids"] for case in cases]
    assert batch["segment_ids"].tolist() == [case["attention_mask"] for case in cases]


def test_truncation_keeps_both_ends_and_the_mask_comes_from_lengths():
    batch = loader(["abcdef", "\0", ""], length=4, pad_id=0).batch(0)
    assert batch["input_ids"].tolist() == [[257, 97, 98, 256], [257, 0, 256, 0], [257, 256, 0, 0]]
    assert batch["segment_ids"].tolist() == [[1, 1, 1, 1], [1, 1, 1, 0], [1, 1, 0, 0]]


def test_several_captions_are_the_first_and_missing_ones_are_masked():
    batch = loader([["a", "b", "c"], "d"], length=3, captions=2).batch(0)
    assert batch["input_ids"][..., 1].tolist() == [[97, 98], [100, 256]]
    assert batch["segment_ids"].tolist() == [[[1, 1, 1], [1, 1, 1]], [[1, 1, 1], [0, 0, 0]]]


def test_one_caption_is_drawn_anew_each_epoch_unless_the_first_is_asked_for():
    def picked(**options):
        batch = loader([["a", "b", "c"]], keys={"batch_size": 600}, length=3, **options).batch(0)
        return batch["input_ids"][..., 1].tolist()

    assert picked()[:6] == [97, 98, 97, 98, 98, 99]
    assert all(160 < count < 240 for count in collections.Counter(picked()).values())
    assert set(picked(pick="first")) == {97}
    orders = {tuple(row) for row in picked(pick="random", captions=4)}
    assert len(orders) == 6 and all(sorted(order) == [97, 98, 99, 256] for order in orders)


@pytest.mark.parametrize("text", ["é", "é".encode(), ["é"], ("é".encode(),), np.array(["é"]), np.str_("é")])
def test_every_form_of_text_in_a_pipeline_of_your_own(text):
    row = apply(TokenizeText(length=4, tokenizer=BYTES), text=text, label=3)
    assert row["input_ids"].tolist() == [257, 195, 169, 256]
    assert row.keys() == {"input_ids", "segment_ids", "label"}


@pytest.mark.parametrize("text", [None, [], 7, [["a"]], b"\xff", "\ud800"], ids=ascii)
def test_bad_text(text):
    with pytest.raises(jpd.DataError, match="^pairs record 1: "):
        loader(["a", text], length=3).batch(0)
    batch = loader(["a", text, "b"], keys={"bad_records": "mask"}, length=3).batch(0)
    assert batch["row_mask"].tolist() == [True, False, True]
    assert batch["segment_ids"].sum(axis=1).tolist() == [3, 0, 3] and batch["input_ids"][2, 1] == 98


def test_another_column(tmp_path):
    table = pyarrow.table({"text": ["no", "no"], "caption": ["a", None]})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    keys = {"sources": {"pairs": jpd.sources.Arrow(path=tmp_path)}, "tokenizer": BYTES, "shuffle": False}
    captions = jpd.Loader(transforms=[TokenizeText(length=3, column="caption")], batch_size=1, **keys)
    assert captions.batch(0)["input_ids"].tolist() == [[257, 97, 256]]
    assert captions.warmup_batch()["input_ids"].shape == (1, 3)
    with pytest.raises(jpd.DataError, match="record 1: 'caption' holds None"):
        captions.batch(1)
    with pytest.raises(jpd.ConfigError, match="needs the field 'title'.* in `column`"):
        jpd.Loader(transforms=[TokenizeText(length=3, column="title")], batch_size=1, **keys)


def test_the_warmup_batch_has_no_padding():
    assert loader(["a"], length=9, captions=3).warmup_batch()["segment_ids"].tolist() == [[[1] * 9] * 3]


def test_config_errors():
    with pytest.raises(jpd.ConfigError, match="^transforms.0.length: 2 leaves no room"):
        loader(["a"], length=2)
    with pytest.raises(jpd.ConfigError, match="tokenizer: tokenize_text needs one"):
        loader(["a"], tokenizer=None, length=8)


def test_clips_words_decode_with_spaces(real_data):
    encoder = load_tokenizer(jpd.Tokenizer(path=real_data / "clip" / "tokenizer.json"))
    assert encoder.decode(encoder.encode(["a sleepy cat"])[0].tolist()) == "a sleepy cat "


def test_a_caption_that_ends_in_a_control_token_needs_parse_special_tokens():
    def ids(caption, **keys):
        return loader([caption], BYTES | keys, length=12).batch(0)["input_ids"][0, 1:4].tolist()

    with pytest.raises(jpd.ConfigError, match="^pairs record 0: .*'<mask>'.*parse_special_tokens"):
        ids("a<mask>")
    assert ids("a<mask>b") == ids("a<mask>", parse_special_tokens=False) == list(b"a<m")
    assert ids("a<mask>", parse_special_tokens=True) == [97, 258, 256]
