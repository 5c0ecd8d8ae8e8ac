"""Documents that are too large to tokenise at once."""

import random
import tracemalloc

import numpy as np
import pytest

import jax_pretrain_data as jpd
from jax_pretrain_data._src.text.records import encode_records
from jax_pretrain_data._src.text.tokenizers.loading import load_tokenizer
from jax_pretrain_data._src.text.tokenizing import encode_long
from tests.text.support import PLAIN, SMOLLM, assert_refused, byte_encoder, chat, encode


def prose(size):
    words = [
        "tide",
        "Oban's",
        "12345678",
        "...",
        "\n",
        "\n\n",
        "  ",
        "潮が満ちる。",
        "é",
        "<eos>",
        "x" * 120,
        "☃",
    ]
    chooser = random.Random(0)
    return "".join(chooser.choice(words) + chooser.choice(["", " "]) for _ in range(size))


@pytest.mark.parametrize("path", ["bytes", SMOLLM, "google-bert/bert-base-uncased", "google-t5/t5-small"])
def test_a_long_text_gets_the_same_tokens_in_chunks(path, limits):
    encoder, text = load_tokenizer(jpd.Tokenizer(path=path, chat_template=PLAIN)), prose(4000)
    records = [{"text": text}, {"prompt": text, "completion": text}, chat("user", text, "assistant", text)]
    whole = encode_records(records, encoder)
    limits(long_text=4000, text_chunk=1500)
    assert len(encode_long(text, encoder)[0]) > 20
    chunks = encode_records(records, encoder)
    assert not chunks.bad
    np.testing.assert_array_equal(chunks.ids, whole.ids)
    np.testing.assert_array_equal(chunks.labels, whole.labels)


def test_a_long_text_never_reaches_the_tokenizer_whole(smollm, monkeypatch):
    longest, encode_texts = [], smollm.encode_aliased
    monkeypatch.setattr(
        smollm, "encode_aliased", lambda texts: longest.append(sum(map(len, texts))) or encode_texts(texts)
    )
    text = "The tide turns. " * 400_000
    encode({"text": "The tide."}, smollm)  # What the first call loads must not count.
    tracemalloc.start()
    ids = encode({"text": text}, smollm).ids
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(ids) == 4 * 400_000 + 2
    assert max(longest) < len(text) // 2
    assert peak < 4 * len(text)


def test_a_text_has_limits_on_its_tokens_and_on_a_stretch_that_cannot_be_cut(memory_cap):
    assert_refused({"text": "The tide. " * 20_000_000}, "more than the limit of 67,108,864 tokens")
    assert_refused({"text": "a" * (17 << 20)}, "no break between words within the limit of 16,777,216")
    assert encode({"text": "a" * (3 << 20)}, byte_encoder()).lengths.tolist() == [(3 << 20) + 1]
