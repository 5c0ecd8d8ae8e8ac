"""`train_on` and `keep_columns`."""

import contextlib
import dataclasses

import numpy as np
import pytest

import jax_pretrain_data as jpd
from tests.corpus.support import as_if_large
from tests.packing.support import loader_of, marked, stored
from tests.support import DATA, joined, numbered_documents
from tests.text.support import chat

TWO_ANSWERS = chat("user", "a", "assistant", "b", "user", "c", "assistant", "d")
FILES = ["data.jsonl", "data.parquet"]


def test_train_on_last_trains_one_answer_and_has_its_own_cache(tmp_path):
    for train_on, first in (("assistant", "«b$»"), ("last", "b$")):
        batch = loader_of(stored(tmp_path, [TWO_ANSWERS], train_on=train_on), 64).batch(0)
        assert marked(batch, 0, 1) == f"^user:a$\n^assistant:{first}\n^user:c$\n^assistant:«d$»\n"


@pytest.mark.parametrize("name", FILES)
def test_train_on_last_is_refused_for_a_conversation_that_is_already_ids(tmp_path, name):
    source = stored(tmp_path, [{"input_ids": [1, 2, 3, 4], "labels": [-100, 2, -100, 4]}], name)
    with pytest.raises(jpd.DataError, match="`train_on: last` cannot find the answers"):
        loader_of(source | {"train_on": "last"}, 8)


def numbered(count=40):
    """Each value can be told from its token, or from its record's first token."""
    documents = numbered_documents(np.random.default_rng(0).integers(1, 24, count))
    return [
        {
            "input_ids": ids,
            "half": [i / 2 for i in ids],
            "odd": [i % 2 == 1 for i in ids],
            "minus": [-i for i in ids],
        }
        | {"first": ids[0], "lengths": ids[0] / 4, "label": ids[0] % 3 == 0}
        for ids in documents
    ]


@pytest.mark.parametrize(
    ("name", "method"), [(FILES[0], "concat"), (FILES[1], "best_fit"), (FILES[0], "none")]
)
@pytest.mark.parametrize("layout", [None, "zigzag", "striped", "document_zigzag"])
def test_each_value_of_a_list_stays_at_its_token(tmp_path, name, method, layout):
    source = stored(tmp_path, numbered(), name, keep_columns=["half", "odd", "minus"])
    transforms = [{"kind": "next_token"}] + [
        {"kind": "sequence_layout", "layout": layout, "shards": 2}
    ] * bool(layout)
    packing = {} if method == "concat" else {"overlong": "split"}
    loader = loader_of(
        source,
        16,
        method,
        others={"b": source},
        packing=packing,
        transforms=transforms,
        shuffle=True,
        tokenizer=None,
    )
    batch = joined(loader)
    ids = batch["input_ids"]
    assert np.count_nonzero(ids) == 2 * ids.max()
    for field, expected in (("half", (ids / 2).astype(np.float32)), ("odd", ids % 2 == 1), ("minus", -ids)):
        np.testing.assert_array_equal(batch[field], expected, strict=True)


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("scale", [contextlib.nullcontext, as_if_large])
def test_a_number_stands_at_its_segment(tmp_path, name, scale):
    source = stored(tmp_path, numbered(), name, keep_columns=["first", "lengths", "label"])
    with scale():
        batch = joined(loader_of(source, 32, packing={"max_segments": 3}, shuffle=True, tokenizer=None))
    firsts = np.zeros((len(batch["row_mask"]), 3), np.int32)
    for row, column in np.argwhere((batch["positions"] == 0) & (batch["segment_ids"] > 0)):
        firsts[row, batch["segment_ids"][row, column] - 1] = batch["input_ids"][row, column]
    np.testing.assert_array_equal(batch["first"], firsts, strict=True)
    np.testing.assert_array_equal(batch["lengths"], (firsts / 4).astype(np.float32), strict=True)
    np.testing.assert_array_equal(batch["label"], (firsts % 3 == 0) & (firsts > 0), strict=True)


def test_a_column_gets_the_widest_type_of_any_record_or_file(tmp_path, limits):
    limits(chunk_records=1)
    stored(
        tmp_path, [{"input_ids": [1], "a": [1], "b": True}, {"input_ids": [2], "a": [0.5], "b": 2}], "1.jsonl"
    )
    stored(tmp_path, [{"input_ids": [3], "labels": [9], "a": [3], "b": 0.25}], "2.jsonl")
    batch = loader_of(
        {"format": "json", "path": str(tmp_path / "*.jsonl"), "keep_columns": ["a", "b"]},
        1,
        "none",
        allow=["missing_columns", "shifted_labels"],
    ).batch(0)
    assert (batch["a"].tolist(), batch["b"].tolist()) == ([[1], [0.5], [3], [0]], [[1], [2], [0.25], [0]])


@pytest.mark.parametrize("name", FILES)
def test_stored_padding_leaves_with_its_values_and_a_kept_mask_still_masks(tmp_path, name):
    record = {
        "input_ids": [9, 1, 2, 3],
        "attention_mask": [0, 1, 1, 1],
        "loss_mask": [0, 0, 0, 1],
        "weights": [4, 5, 6, 7],
    }
    batch = loader_of(stored(tmp_path, [record], name, keep_columns=["weights", "loss_mask"]), 4).batch(0)
    assert (batch["weights"][0].tolist(), batch["loss_weights"][0].tolist()) == ([5, 6, 7, 0], [0, 1, 0, 0])


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("column", ["label", "kto_tag"])
def test_a_judged_answer_is_refused_unless_its_label_is_kept(tmp_path, name, column):
    records = [TWO_ANSWERS | {column: verdict} for verdict in (True, False)]
    with pytest.raises(jpd.DataError, match="keep_columns"):
        loader_of(stored(tmp_path, records, name), 64, "none")
    batch = loader_of(stored(tmp_path, records, name, keep_columns=[column]), 64, "none").batch(0)
    assert batch[column][:2].tolist() == [[True], [False]]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Weigh(jpd.ext.BatchTransform):
    def bind(self, spec, context):
        def apply(batch):
            of_tokens = np.take_along_axis(batch["weight"], np.maximum(batch["segment_ids"] - 1, 0), axis=1)
            return {"loss_weights": batch["loss_weights"] * of_tokens}

        return jpd.ext.Bound(spec, apply)


def test_a_transform_turns_a_renamed_weight_into_loss_weights(tmp_path):
    records = [{"text": "ab", "loss_weights": 0.5}, {"text": "c", "loss_weights": 2}]
    source = stored(tmp_path, records, keep_columns=["weight"], columns={"weight": "loss_weights"})
    loader = loader_of(source, 6, packing={"max_segments": 2}, transforms=[{"kind": "next_token"}, Weigh()])
    assert loader.batch(0)["loss_weights"][0].tolist() == [0.5, 0.5, 0, 2, 0, 0]


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize(
    ("value", "problem"),
    [
        ([1], "2 tokens but 1 'x'"),
        (None, "no 'x'"),
        ([1, None], "a kept column holds"),
        ([1, 2**31], "fit int32"),
    ],
)
def test_a_bad_value_names_its_record_and_can_be_masked(tmp_path, name, value, problem):
    source = stored(
        tmp_path,
        [{"input_ids": [1, 2], "x": one} for one in ([3, 4], value, [5, 6])],
        name,
        keep_columns=["x"],
    )
    with pytest.raises(jpd.DataError, match=f"{name} (line 2|record 1): .*{problem}"):
        loader_of(source, 2, "none")
    batch = loader_of(source, 2, "none", bad_records="mask").batch(0)
    assert (batch["x"][:3].tolist(), batch["row_mask"][:3].tolist()) == (
        [[3, 4], [0, 0], [5, 6]],
        [True, False, True],
    )


def test_keys_that_cannot_work_are_refused(tmp_path):
    source = stored(tmp_path, numbered(3), keep_columns=["first"])
    for name in ("loss_weights", "labels", "_x"):
        with pytest.raises(jpd.ConfigError, match=f"keep_columns: '{name}' is reserved"):
            loader_of(source | {"keep_columns": [name]}, 32)
    with pytest.raises(jpd.ConfigError, match="packing.max_segments: .* one first a segment"):
        loader_of(source, 32, "best_fit")
    with pytest.raises(jpd.ConfigError, match="'first' is int32.* but missing in 'b'"):
        loader_of(source, 32, "none", others={"b": [[1, 2]]})
    with pytest.raises(jpd.ConfigError, match="keep_columns: .* needs `packing`"):
        jpd.Loader(sources={"a": source}, batch_size=1)
    with pytest.raises(jpd.ConfigError, match="train_on: these files are read in place"):
        loader_of(
            {"format": "megatron", "path": str(DATA / "megatron" / "a"), "train_on": "last"}, 8, "concat"
        )
    mixed = stored(
        tmp_path, [{"input_ids": [1], "x": 1}, {"input_ids": [1], "x": [1]}], "b.jsonl", keep_columns=["x"]
    )
    with pytest.raises(jpd.DataError, match="b.jsonl: .*'x' is a list .* a number in others"):
        loader_of(mixed, 4, "none")


def test_a_start_does_not_go_through_all_kept_columns_for_each(tmp_path, monkeypatch):
    calls, resized = [], jpd.ext.Spec.resized
    monkeypatch.setattr(jpd.ext.Spec, "resized", lambda *given: calls.append(1) or resized(*given))
    names = [f"c{number}" for number in range(100)]
    source = stored(tmp_path, [{"input_ids": [1, 2], **dict.fromkeys(names, 7)}], keep_columns=names)
    assert loader_of(source, 4, "none").batch(0)["c99"][0].tolist() == [7]
    assert 0 < len(calls) < 10
