"""`best_fit` and `none`, through the loader."""

import itertools
import json
import logging

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jax_pretrain_data as jpd
from tests.support import (
    DATA,
    assert_same_batch,
    causal_loader,
    joined,
    numbered_documents,
    rows_of,
    segments,
    write_corpus,
)

METHODS = ["best_fit", "none"]


def pieces(document, length, overlong):
    if len(document) <= length or overlong == "split":
        return [document[start : start + length] for start in range(0, len(document), length)]
    return [document[:length]] if overlong == "truncate" else []


def summary(loader):
    return rows_of(loader).summary()


@pytest.fixture
def corpus(tmp_path):
    numbers = itertools.count()

    def source(documents, **keys):
        return jpd.sources.Megatron(path=write_corpus(tmp_path / str(next(numbers)), documents), **keys)

    return source


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("overlong", ["drop", "truncate", "split"])
@given(
    lengths=st.lists(st.integers(0, 25), min_size=1, max_size=60),
    split=st.tuples(st.integers(0, 5), st.integers(0, 5)),
    window=st.sampled_from([{}, {"shuffle_window": 1}, {"shuffle_window": 20, "shuffle_lanes": 2}]),
    max_segments=st.sampled_from([None, 2]),
    shuffle=st.booleans(),
)
def test_each_epoch_holds_every_piece_once(
    corpus, method, overlong, lengths, split, window, max_segments, shuffle
):
    lengths = [30] * split[0] + [*lengths, 3] + [30] * split[1]
    documents, first, stop = numbered_documents(lengths), split[0], len(lengths) - split[1]
    source = corpus(documents, records=(first, stop), **window)
    packing = {"overlong": overlong, "max_segments": max_segments}
    loader = causal_loader(source, 8, method, packing=packing, epochs=2, batch_size=512, shuffle=shuffle)
    batch = loader.batch(0)
    rows = len(rows_of(loader))
    assert batch["row_mask"].sum() == 2 * rows
    assert batch["segment_ids"].max() <= (1 if method == "none" else max_segments or 8)

    expected = sorted(piece for one in documents[first:stop] for piece in pieces(one, 8, overlong))
    assert sorted(segments(batch)) == sorted(2 * expected)
    if "shuffle_lanes" not in window:  # Lanes rearrange a batch.
        assert sorted(segments({name: field[:rows] for name, field in batch.items()})) == expected

    # Tokens are numbered, so each target is its input plus one, and only an end lacks one.
    kept = {token for piece in expected for token in piece} - {one[0] for one in documents if one}
    trained = np.isin(batch["input_ids"] + 1, list(kept)) & (batch["segment_ids"] > 0)
    np.testing.assert_array_equal(batch["loss_weights"], trained)
    np.testing.assert_array_equal(batch["targets"], (batch["input_ids"] + 1) * trained)

    traced = [documents[span.record][span.start : span.stop] for row in loader.trace(0) for span in row]
    assert list(filter(None, traced)) == segments(batch)

    counts = summary(loader)
    assert counts["tokens_in_rows"] == sum(map(len, expected))
    lost = counts["tokens_dropped"] + counts["tokens_truncated"]
    assert counts["tokens_in_rows"] + lost == counts["tokens"] == sum(lengths[first:stop])


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("overlong", "kept", "lost"), [("drop", [2], 13), ("truncate", [2, 10], 3), ("split", [2, 3, 10], 0)]
)
def test_what_an_overlong_record_loses_is_logged(corpus, caplog, method, overlong, kept, lost):
    # https://github.com/huggingface/trl/pull/4632
    caplog.set_level(logging.INFO, "jax_pretrain_data")
    source = corpus(numbered_documents([13, 2]))
    loader = causal_loader(source, 10, method, packing={"overlong": overlong}, epochs=1)
    assert sorted(map(len, segments(joined(loader)))) == kept
    assert "1 of 2 records in source 'data'" in caplog.text
    assert f"{lost} tokens are left out" in caplog.text


@pytest.mark.parametrize("method", METHODS)
def test_an_overlong_record_is_an_error_by_default(corpus, method):
    # https://github.com/huggingface/trl/issues/5075
    with pytest.raises(jpd.ConfigError, match=r"packing.overlong: 1 of 3 records .* record 1, 13 tokens"):
        causal_loader(corpus(numbered_documents([10, 13, 2])), 10, method)


def test_unmeasured_records_show_their_length_when_read(caplog):
    documents = numbered_documents([10, 13])
    loader = causal_loader(documents, 10, "none", batch_size=1, shuffle=False)
    assert segments(loader.batch(0)) == [documents[0]]
    with pytest.raises(jpd.ConfigError, match="record 1, 13 tokens"):
        loader.batch(1)
    batch = causal_loader(documents, 10, "none", packing={"overlong": "truncate"}, shuffle=False).batch(0)
    assert segments(batch) == 2 * [documents[0], documents[1][:10]]
    assert batch["loss_weights"].sum() == 4 * 9
    assert caplog.text.count("Truncated data record 1 to 10 tokens") == 1


@pytest.mark.parametrize("method", METHODS)
def test_dropping_every_record_is_an_error(method):
    with pytest.raises(jpd.DataError, match="gives no rows"):
        causal_loader([[1, 2, 3]], 2, method, packing={"overlong": "drop"})


def test_a_source_can_pack_in_its_own_way(corpus):
    documents = numbered_documents([3, 3, 3, 3, 9])
    sources = {
        "web": corpus(documents[:2]),
        "chat": corpus(documents[2:], packing={"method": "none", "overlong": "drop"}),
    }
    batch = causal_loader(sources, 6, "best_fit", epochs=1, shuffle=False).batch(0)
    assert batch["input_ids"][:3].tolist() == [[1, 2, 3, 4, 5, 6], [7, 8, 9, 0, 0, 0], [10, 11, 12, 0, 0, 0]]
    assert batch["source_ids"].tolist() == [0, 1, 1, -1]


def partners(loader, epoch):
    return {frozenset(span.record for span in row) for row in loader.trace(epoch)}


@pytest.mark.parametrize("window", [None, 200])
def test_records_of_equal_length_change_partners_each_epoch(corpus, window):
    source = corpus(numbered_documents([5, 3] * 200), shuffle_window=window)
    loader = causal_loader(source, 8, "best_fit", batch_size=200)
    assert len(partners(loader, 0) & partners(loader, 1)) < 12
    assert (
        len(partners(loader, 0) & partners(causal_loader(source, 8, "best_fit", batch_size=200, seed=1), 0))
        < 12
    )
    stored = causal_loader(source, 8, "best_fit", batch_size=200, shuffle=False)
    assert_same_batch(stored.batch(1), stored.batch(0))


def test_a_seed_keeps_its_rows():
    loader = causal_loader(numbered_documents([5, 3, 3, 5, 2, 2, 2, 2, 8, 3]), 8, "best_fit", batch_size=5)
    rows = [[[span.record for span in row] for row in loader.trace(step)] for step in range(2)]
    assert rows == [[[3, 9], [2, 5, 6], [8], [0, 1], [4, 7]], [[7, 4], [8], [9, 5, 6], [3, 1], [0, 2]]]


def test_a_window_packs_only_its_own_records(corpus):
    source = corpus(numbered_documents([5] * 32 + [3] * 32), shuffle_window=32)
    assert len(causal_loader(source, 8, "best_fit", batch_size=1, epochs=1, shuffle=False)) == 32 + 16


def test_each_setting_has_its_own_cached_plan(corpus):
    source = corpus(numbered_documents([2] * 12 + [9]))

    def rows(length=8, cache="auto", **packing):
        return len(
            causal_loader(source, length, "best_fit", packing=packing, batch_size=1, epochs=1, cache=cache)
        )

    assert [rows(overlong=policy) for policy in ("drop", "truncate", "split")] == [3, 4, 5]
    assert (rows(overlong="drop", max_segments=2), rows(length=33)) == (6, 1)
    assert rows(overlong="drop", cache="require") == 3
    with pytest.raises(jpd.ConfigError, match="lacks a sound copy of the plan"):
        rows(length=34, cache="require")


@pytest.mark.parametrize("saved", range(6))
def test_the_record_that_did_not_fit_survives_a_restart(saved):
    # https://github.com/pytorch/torchtitan/pull/3008
    documents = numbered_documents([3, 3, 3])

    def start():
        return iter(causal_loader(documents, 4, "best_fit", batch_size=1, epochs=2))

    first, second = start(), start()
    before = list(itertools.islice(first, saved))
    second.set_state(json.loads(json.dumps(first.get_state())))
    seen = segments(joined([*before, *second]))
    assert sorted(seen[:3]) == sorted(seen[3:]) == documents


def test_a_resumed_run_rebuilds_its_plan_and_carries_on(corpus, tmp_path):
    lengths = np.random.default_rng(0).integers(1, 20, 80).tolist()
    source = corpus(numbered_documents(lengths), shuffle_window=32)
    keys = {"packing": {"overlong": "split"}, "epochs": 2, "batch_size": 16}
    first = iter(causal_loader(source, 16, "best_fit", **keys))
    next(first), next(first)
    second = iter(causal_loader(source, 16, "best_fit", cache_dir=tmp_path / "elsewhere", **keys))
    second.set_state(first.get_state())
    assert_same_batch(joined(second), joined(first))


@pytest.mark.parametrize("epochs", [1, 2, 3])
@pytest.mark.parametrize("remainder", ["pad", "drop"])
def test_the_length_is_the_number_of_batches(epochs, remainder):
    # https://github.com/axolotl-ai-cloud/axolotl/issues/3152
    documents = numbered_documents([5, 3, 7, 2, 2, 8, 6, 4, 1, 6])
    loader = causal_loader(documents, 8, "best_fit", epochs=epochs, remainder=remainder)
    assert len(loader) == len(list(loader)) == (6 * epochs + 3 * (remainder == "pad")) // 4


def test_dropping_the_only_batch_is_an_error():
    # https://github.com/axolotl-ai-cloud/axolotl/issues/3848
    with pytest.raises(jpd.ConfigError, match="'drop' leaves no batch"):
        causal_loader([[1, 2]], 8, "best_fit", epochs=1, remainder="drop")


def test_a_record_never_predicts_its_neighbour():
    # https://github.com/meta-pytorch/torchtune/issues/1177
    batch = causal_loader([[1, 2, 3], [4, 5]], 6, "best_fit", batch_size=1).batch(0)
    assert batch["targets"].tolist() == [[2, 3, 0, 5, 0, 0]]
    assert batch["loss_weights"].tolist() == [[1, 1, 0, 1, 0, 0]]
    assert batch["positions"].tolist() == [[0, 1, 2, 0, 1, 0]]


def test_boundaries_and_padding_come_from_lengths_not_from_the_end_token():
    # https://github.com/pytorch/torchtitan/issues/3130, with 0 as both the end token and the padding
    batch = causal_loader([[5, 0, 7, 0], [8, 9]], 8, "best_fit", batch_size=1).batch(0)
    assert batch["segment_ids"].tolist() == [[1, 1, 1, 1, 2, 2, 0, 0]]
    assert batch["targets"].tolist() == [[0, 7, 0, 0, 9, 0, 0, 0]]
    assert batch["loss_weights"].tolist() == [[1, 1, 1, 0, 1, 0, 0, 0]]


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("length", [2, 3, 4])
def test_the_first_token_of_an_answer_is_trained_wherever_the_row_ends(method, length):
    # https://github.com/NVIDIA-NeMo/Speech/pull/6409
    record = {"input_ids": [1, 2, 3, 4], "labels": [-100, -100, 3, 4]}
    batch = causal_loader([record], length, method, packing={"overlong": "split"}, epochs=1).batch(0)
    trained = batch["loss_weights"] == 1
    assert sorted(zip(batch["input_ids"][trained], batch["targets"][trained], strict=True)) == [
        (2, 3),
        (3, 4),
    ]


def test_no_batch_inherits_from_another():
    # https://github.com/NVIDIA/Megatron-LM/issues/1269, in rows long enough for pooled buffers
    length = 1 << 15
    documents = [np.ones(3, int), np.ones(length + 1, int)]
    loader = causal_loader(
        documents, length, "none", packing={"overlong": "split"}, batch_size=1, shuffle=False
    )
    held = loader.batch(1)
    for _ in range(3):
        for field in loader.batch(0).values():
            field[:] = 0
        assert loader.batch(1)["loss_weights"].all()
        assert loader.batch(0)["loss_weights"].sum() == 2
    assert held["loss_weights"].all()


@pytest.fixture
def framing_tokenizer(tmp_path):
    """Its words are the numbers 4 to 99, and it puts 1 and 2 around a text as BERT's does."""
    vocabulary = {"[UNK]": 0, "[CLS]": 1, "[SEP]": 2, "[MASK]": 3}
    vocabulary |= {str(word): word for word in range(4, 100)}
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False) | {"special": True}
    model = {"unk_token": "[UNK]", "continuing_subword_prefix": "##", "max_input_chars_per_word": 9}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [{"id": i, "content": name, **flags} for i, name in enumerate(list(vocabulary)[:4])],
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {"type": "BertProcessing", "cls": ["[CLS]", 1], "sep": ["[SEP]", 2]},
        "model": {"type": "WordPiece", "vocab": vocabulary, **model},
    }
    (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer))
    return {"path": tmp_path / "tokenizer.json"}


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("overlong", ["split", "truncate"])
@pytest.mark.parametrize("stored", [True, False])
def test_every_piece_of_a_framed_document_is_framed(framing_tokenizer, tmp_path, method, overlong, stored):
    documents = numbered_documents(range(1, 12), first=4)
    source = [" ".join(map(str, document)) for document in documents]
    if stored:
        (tmp_path / "a.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in source))
        source = jpd.sources.Json(path=tmp_path / "a.jsonl")
    keys = {"packing": {"overlong": overlong}, "tokenizer": framing_tokenizer, "epochs": 1, "batch_size": 32}
    loader = causal_loader(source, 6, method, **keys)
    batch = loader.batch(0)
    expected = [[1, *piece, 2] for document in documents for piece in pieces(document, 4, overlong)]
    assert sorted(segments(batch)) == sorted(expected)
    assert segments(batch, "targets") == [[*piece[1:], 0] for piece in segments(batch)]
    assert summary(loader)["tokens_in_rows"] == sum(map(len, expected))


def test_a_frame_needs_room(framing_tokenizer):
    with pytest.raises(jpd.ConfigError, match="packing.length: 2 leaves no room"):
        causal_loader(["4"], 2, "none", packing={"overlong": "split"}, tokenizer=framing_tokenizer)


@pytest.mark.parametrize("number", range(3))
def test_there_are_as_many_rows_as_the_mllm_trainer_packer_makes(number):
    case = json.loads((DATA / "sft/original.json").read_text())["greedy_knapsack"][number]
    documents = numbered_documents(case["lengths"])
    loader = causal_loader(documents, case["capacity"], "best_fit", batch_size=1, epochs=1, shuffle=False)
    rows = [[span.stop for span in loader.trace(step)[0]] for step in range(len(loader))]
    assert len(rows) == len(case["knapsacks"])
    # Its rule is first fit, which in the last case puts some short records in other rows than best fit.
    assert (rows == case["knapsacks"]) == (number < 2)
