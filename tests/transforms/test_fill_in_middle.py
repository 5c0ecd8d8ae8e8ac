"""`kind: fill_in_middle`."""

import collections
import json
import re

import numpy as np
import pytest
import sentencepiece

import jax_pretrain_data as jpd
from tests.corpus.selecting.support import one_epoch, write
from tests.support import joined, segments
from tests.text.tokenizers.test_sentencepiece import train

IDS = {"prefix": 300, "suffix": 301, "middle": 302}
FAMILIES = {
    "StarCoder": (["<fim_prefix>", "<fim_suffix>", "<fim_middle>"], True),
    "Qwen": (["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"], False),
    "DeepSeek": (["<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"], False),
    "Code Llama": (["▁<PRE>", "▁<SUF>", "▁<MID>"], True),
}


def documents(folder, records, tokenizer=None, source=None, form="json", **keys):
    source = write(folder / "data", form, [records]) | (source or {})
    source["preprocess"] = [{"kind": "fill_in_middle", "rate": 1, **keys}]
    packing = {"method": "none", "length": 256}
    return segments(joined(one_epoch(source, tokenizer=tokenizer, packing=packing)))


def parts(ids, sentinels):
    """What lies after each of the three sentinels, which come once each and in order."""
    assert [token for token in ids if token in sentinels] == list(sentinels)
    first, second, third = map(ids.index, sentinels)
    return ids[first + 1 : second], ids[second + 1 : third], ids[third + 1 :]


def restored(ids, sentinels):
    prefix, suffix, middle = parts(ids[:-1], sentinels)
    return ids[: ids.index(sentinels[0])] + prefix + middle + suffix + ids[-1:]


def test_rates_orders_and_cuts(tmp_path):
    records = [{"text": "aé日", "n": n} for n in range(2000)]
    found = documents(tmp_path, records, {"path": "bytes"}, rate=0.8, spm_rate=0.25, **IDS)
    whole, counts = [*"aé日".encode(), 256], collections.Counter(map(tuple, found))
    expected = collections.Counter({tuple(whole): 0.2})
    for one, other in np.ndindex(4, 4):
        first, second = sorted((one, other))
        prefix, middle, suffix = (
            text.encode() for text in ("aé日"[:first], "aé日"[first:second], "aé日"[second:])
        )
        expected[300, *prefix, 301, *suffix, 302, *middle, 256] += 0.8 * 0.75 / 16
        expected[300, 301, *suffix, 302, *prefix, *middle, 256] += 0.8 * 0.25 / 16
    assert counts.keys() == expected.keys()
    assert all(abs(counts[ids] - 2000 * share) < 4 * (2000 * share) ** 0.5 for ids, share in expected.items())
    assert found != documents(tmp_path, records, {"path": "bytes"}, rate=0.8, spm_rate=0.25, seed=1, **IDS)


def tokenizer_of(folder, family):
    """One with a token for each character. Code Llama's puts a space before a text, as SentencePiece does."""
    names, are_special = FAMILIES[family]
    alphabet = sorted({*"abc ▁☺\n<>|_", *"".join(names)})
    plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added = [
        plain | {"id": token, "content": name, "special": are_special or name == "</s>"}
        for token, name in enumerate(["</s>", *names], len(alphabet))
    ]
    definition = {
        "version": "1.0",
        "added_tokens": added,
        "normalizer": {"type": "Prepend", "prepend": "▁"} if family == "Code Llama" else None,
        "decoder": {"type": "Fuse"},
        "model": {"type": "BPE", "vocab": {one: n for n, one in enumerate(alphabet)}, "merges": []},
    }
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    keys = {"path": str(folder / "tokenizer.json"), "eos_id": len(alphabet)}
    return keys, [token["id"] for token in added[1:]], alphabet


@pytest.mark.parametrize("parses", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_sentinels_are_found_and_stay_text_where_the_data_spells_them(tmp_path, family, parses):
    keys, sentinels, alphabet = tokenizer_of(tmp_path, family)
    texts = [f"a b{name}{name}c" + "a" * n for name in FAMILIES[family][0] for n in range(10)]
    found = documents(
        tmp_path, [{"text": one} for one in texts], keys | {"parse_special_tokens": parses}, rate=0.7
    )
    assert 10 < sum(ids[0] == sentinels[0] for ids in found) < 30
    for ids, text in zip(found, texts, strict=True):
        *body, end = restored(ids, sentinels) if ids[0] == sentinels[0] else ids
        spelt = "".join(alphabet[token] for token in body)
        assert end == keys["eos_id"] and (spelt == text or (family, spelt) == ("Code Llama", "▁" + text))


@pytest.mark.parametrize("kind", ["control_symbols", "user_defined_symbols"])
def test_sentencepiece_adds_no_space_at_a_cut(tmp_path, kind):
    names = FAMILIES["Qwen"][0]
    options = {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity", kind: names}
    path = train(tmp_path / "tokenizer.model", remove_extra_whitespaces=False, **options)
    theirs = sentencepiece.SentencePieceProcessor(str(path))
    texts = [f"the  Work {n}\n is {names[n % 3]} licensed" for n in range(60)]
    found = documents(tmp_path, [{"text": one} for one in texts], {"path": str(path)})
    sentinels = list(map(theirs.piece_to_id, names))
    for ids, text in zip(found, texts, strict=True):
        assert theirs.decode(restored(ids, sentinels)) == text


def test_a_long_part_has_the_tokens_of_a_short_one(tmp_path, limits):
    keys, _, _ = tokenizer_of(tmp_path, "Code Llama")
    records = [{"text": "ab c" * n} for n in range(1, 30)]
    expected = documents(tmp_path, records, keys)
    limits(long_text=10)
    assert documents(tmp_path / "again", records, keys) == expected


@pytest.mark.parametrize("form", ["megatron", "json"])
def test_stored_ids_keep_their_ends(tmp_path, form):
    stored = [[257, *range(1, n), 256] for n in range(1, 30)]
    records = [{"input_ids": ids, "attention_mask": [1] * len(ids)} for ids in stored]
    for tokenizer, start in (({"path": "bytes", "bos_id": 257}, 257), (None, 300)):
        found = documents(tmp_path, records, tokenizer, form=form, **IDS)
        assert [restored(ids, [300, 301, 302]) for ids in found] == stored
        assert {ids[0] for ids in found} == {start} and {ids[-1] for ids in found} == {256}


def test_where_and_lengths_see_stored_columns_and_transformed_tokens(tmp_path):
    records = [{"body": "x" * n, "n": n} for n in range(1, 9)]
    keys = {"columns": {"text": "body"}, "where": {"n": {"min": 3}}, "lengths": {"max": 9}}
    assert list(map(len, documents(tmp_path, records, {"path": "bytes"}, keys, **IDS))) == [7, 8, 9]


@pytest.mark.parametrize(
    ("keys", "tokenizer", "message"),
    [
        ({}, {"path": "bytes"}, "prefix: the tokenizer has no fill-in-the-middle tokens"),
        (IDS | {"suffix": "<suf>"}, {"path": "bytes"}, "suffix: the tokenizer has no token '<suf>'"),
        ({"prefix": "<bos>", "suffix": "<mask>"}, {"path": "bytes"}, "middle: the tokenizer has no"),
        ({}, None, "prefix: there is no `tokenizer` to look in"),
        (IDS | {"middle": 300}, None, "middle: 300 is also the prefix"),
        (IDS | {"rate": 1.5}, None, "rate: got 1.5"),
    ],
)
def test_bad_keys_are_named(tmp_path, keys, tokenizer, message):
    with pytest.raises(jpd.ConfigError, match=f"^sources.a.preprocess.0.{message}"):
        documents(tmp_path, [{"input_ids": [1, 2]}], tokenizer, **keys)


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"content": "a"}, "fill_in_middle cuts `text` or `input_ids`, but it has ['content']"),
        ({"text": "a", "prompt": "b", "completion": "c"}, "its 'prompt' would be trained instead"),
        ({"input_ids": [1, 2], "labels": [-100, 2]}, "but it has 'labels'"),
        ({"input_ids": [1, 0], "attention_mask": [1, 0]}, "but it has 'attention_mask'"),
        ({"input_ids": [1.5]}, "must be a list of integers"),
        ({"text": 5}, "'text' is 5"),
    ],
)
def test_records_that_cannot_be_cut_are_bad(tmp_path, record, message):
    with pytest.raises(jpd.DataError, match=f"0.jsonl line 1: .*{re.escape(message)}"):
        documents(tmp_path, [record], {"path": "bytes"}, **IDS)


def test_it_is_not_a_transform_of_batches():
    with pytest.raises(jpd.ConfigError, match="transforms.0: FillInMiddle .* a source's `preprocess`"):
        one_epoch([[1]], transforms=[{"kind": "fill_in_middle", "rate": 1}])
