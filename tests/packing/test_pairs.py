import contextlib
import json

import numpy as np
import pytest

import jax_pretrain_data as jpd
from jax_pretrain_data._src.packing.overlong import shortened
from tests.corpus.support import as_if_large
from tests.packing.references import PAIRS, SMOLLM, VECTORS, assistant, user
from tests.packing.support import loader_of, marked, stored
from tests.support import assert_same_batch, command_result, host_rows, joined, segments

PLAIN_PAIR = {"prompt": "Ice is", "chosen": " cold", "rejected": " hot"}


def pair_loader(folder, records, length=64, method="none", name="data.jsonl", source=None, **keys):
    return loader_of(stored(folder, records, name, pairs=True, **(source or {})), length, method, **keys)


def test_ids_and_trained_tokens_are_those_of_trl(tmp_path):
    batch = joined(pair_loader(tmp_path, PAIRS, 128, tokenizer={"path": SMOLLM}))
    expected = json.loads((VECTORS / "trl_pairs.json").read_text())
    assert segments(batch) == [side for pair in expected for side in pair["input_ids"]]
    masks = [[0, *weights[:-1]] for weights in segments(batch, "loss_weights")]
    assert masks == [side for pair in expected for side in pair["completion_mask"]]


@pytest.mark.parametrize("name", ["data.jsonl", "data.parquet"])
@pytest.mark.parametrize(
    "record",
    [
        {"prompt": [user("Q")], "chosen": [assistant("A")], "rejected": [assistant("B")]},
        {"prompt": [user("Q")], "chosen": "A", "rejected": "B"},
        {"prompt": "Q", "chosen": [assistant("A")], "rejected": [assistant("B")]},
        {"chosen": [user("Q"), assistant("A")], "rejected": [user("Q"), assistant("B")]},
        {"prompt": "Q", "messages": [user("Q"), assistant("A")]}  # as UltraFeedback is stored
        | {"chosen": [user("Q"), assistant("A")], "rejected": [user("Q"), assistant("B")]},
        {"instruction": "Q", "input": "", "chosen": "A", "rejected": "B"},
        {
            "prompt": [user("Q")],
            "chosen": [user("Q"), assistant("A")],
            "rejected": [user("Q"), assistant("B")],
        },
        {"prompt": json.dumps([user("Q")]), "chosen": json.dumps([assistant("A")]), "rejected": "B"},
        {
            "chosen": json.dumps([user("Q"), assistant("A")]),
            "rejected": json.dumps([user("Q"), assistant("B")]),
        },
        {"messages": [user("Q"), assistant("A")], "rejected_response": "B"},
        {"messages": [user("Q"), assistant("A")], "rejected_messages": [user("Q"), assistant("B")]},
        {"chosen_messages": [user("Q"), assistant("A")], "rejected_messages": [user("Q"), assistant("B")]},
        {"instruction": "Q", "output": "A", "rejected_response": "B"},
        {"conversations": [{"from": "human", "value": "Q"}]}
        | {"chosen": {"from": "gpt", "value": "A"}, "rejected": {"from": "gpt", "value": "B"}},
    ],
)
def test_every_form_of_a_conversation_gives_the_same_pair(tmp_path, record, name):
    batch = pair_loader(tmp_path, [record], name=name).batch(0)
    assert [marked(batch, 0, side) for side in (1, 2)] == [f"^user:Q$\n^assistant:«{one}$\n»" for one in "AB"]
    assert batch["pair_mask"].tolist() == [[True], [False], [False], [False]]


def test_columns_rename_the_sides_and_earlier_answers_are_context(tmp_path):
    record = {"instruction": "Q", "history": [["a", "b"]], "system": "S", "good": "A", "bad": "B"}
    batch = pair_loader(
        tmp_path, [record], 128, source={"columns": {"chosen": "good", "rejected": "bad"}}
    ).batch(0)
    assert marked(batch, 0, 2) == "^system:S$\n^user:a$\n^assistant:b$\n^user:Q$\n^assistant:«B$\n»"


@pytest.mark.parametrize("scale", [contextlib.nullcontext, as_if_large])
@pytest.mark.parametrize("window", [None, 16])
def test_each_pair_comes_once_as_neighbours_on_any_host(tmp_path, scale, window):
    sizes = np.random.default_rng(0).integers(1, 16, (60, 3)).tolist()
    records = [
        {"prompt": "p" * p, "chosen": "c" * c, "rejected": "r" * r, "n": n}
        for n, (p, c, r) in enumerate(sizes)
    ]
    keys = {
        "packing": {"max_segments": 6},
        "shuffle": True,
        "micro_batch": {"size": 2, "balance": "attention", "varlen": True},
    }
    with scale():
        loader = pair_loader(
            tmp_path,
            records,
            96,
            "best_fit",
            source={"keep_columns": ["n"], "shuffle_window": window},
            **keys,
        )
        batch, seen = joined(loader), []
        assert_same_batch(
            {"ids": host_rows(loader, 1, np.array([2, 3]))["input_ids"]}, {"ids": batch["input_ids"][6:8]}
        )
        assert loader.find("data", "data.jsonl", int(batch["n"][5, 0])) == [(1, 1)]
        assert [span.record for span in loader.trace(0)[0]] == batch["n"][0][
            batch["pair_mask"][0].repeat(2)
        ].tolist()
    for row, pair in np.argwhere(batch["pair_mask"]):
        seen.append(number := batch["n"][row, 2 * pair])
        assert batch["n"][row, 2 * pair + 1] == number
        for segment, side in ((2 * pair + 1, "chosen"), (2 * pair + 2, "rejected")):
            assert marked(batch, row, segment) == f"{records[number]['prompt']}«{records[number][side]}$»"
    assert sorted(seen) == list(range(60))
    np.testing.assert_array_equal(batch["segment_ids"].max(axis=1), 2 * batch["pair_mask"].sum(axis=1))
    assert batch["pair_mask"].all(axis=1).any()
    assert loader.warmup_batch()["pair_mask"][:, 0].all()


@pytest.mark.parametrize("method", ["none", "best_fit"])
def test_overlong_acts_on_the_pair(tmp_path, method):
    long_answer = {"prompt": "ab", "chosen": "c" * 20, "rejected": "r"}
    long_prompt = {"prompt": "abcdefghi", "chosen": "cccccc", "rejected": "rrrrrr"}

    def sides(overlong):
        records = [long_answer, long_prompt, {"prompt": "p", "chosen": "c", "rejected": "r"}]
        batch = pair_loader(
            tmp_path, records, 12, method, packing={"max_segments": 2, "overlong": overlong}
        ).batch(0)
        return [[marked(batch, row, side) for side in (1, 2)] for row in np.flatnonzero(batch["pair_mask"])]

    assert sides("drop") == [["p«c$»", "p«r$»"]]
    assert sides("truncate") == [["ab«cccccc»", "ab«r$»"], ["ghi«ccc»", "ghi«rrr»"], ["p«c$»", "p«r$»"]]
    with pytest.raises(jpd.ConfigError, match="2 of 3 records .* line 1, 27 tokens"):
        sides("error")


def test_a_shortened_pair_fits_and_each_side_keeps_a_trained_token():
    rng = np.random.default_rng(0)
    for length in range(4, 40):
        prompts = rng.integers(0, 30, 500)
        sides = np.maximum(2, prompts[:, None] + rng.integers(1, 30, (500, 2)))
        skipped, counts = shortened(prompts, sides, length)
        spare = np.minimum(length, sides.sum(axis=1)) - counts.sum(axis=1)
        assert ((spare == 0) | ((spare == 1) & (skipped > 0))).all()
        assert (skipped >= 0).all() and (skipped[:, None] + counts <= sides).all()
        assert (counts > np.maximum(1, prompts - skipped)[:, None]).all()
        assert (skipped < np.maximum(1, prompts)).all()


@pytest.mark.parametrize(
    ("record", "problem"),
    [
        (PLAIN_PAIR | {"rejected": " cold"}, "are equal"),
        ({"chosen": [user("Q"), assistant("A")], "rejected": [user("Q"), assistant("A")]}, "are equal"),
        (PLAIN_PAIR | {"rejected": None}, "no 'rejected'"),
        ({"text": "Ice"}, "no 'chosen'"),
        (PLAIN_PAIR | {"chosen": None, "answer": "ice"}, "no 'chosen'"),
        (PLAIN_PAIR | {"chosen": []}, "must hold an answer"),
        (PLAIN_PAIR | {"weight": 2}, "'weight'"),
        (PLAIN_PAIR | {"images": ["a.png"]}, "'images'"),
        ({"question": "Q", "chosen": "Yes", "rejected": "No"}, "no prompt.*prompt: question"),
        ({"input": "Q", "chosen": "It is", "rejected": "It is not"}, "no 'instruction'"),
        ({"messages": [user("Q"), assistant("A")], "chosen": "A", "rejected": "B"}, "ends with an answer"),
        (
            {"chosen": [user("Q"), user("R"), assistant("A")], "rejected": [user("Q"), assistant("B")]},
            "same prompt",
        ),
    ],
)
def test_a_bad_pair_is_named_or_masked_whole(tmp_path, record, problem):
    records = [PLAIN_PAIR, record, PLAIN_PAIR]
    with pytest.raises(jpd.DataError, match=f"data.jsonl line 2: .*{problem}"):
        pair_loader(tmp_path, records)
    batch = pair_loader(tmp_path, records, bad_records="mask").batch(0)
    assert batch["pair_mask"][:3, 0].tolist() == [True, False, True]
    assert batch["loss_weights"][:3].sum(axis=1).tolist() == [11, 0, 11]


@pytest.mark.parametrize(
    ("method", "keys", "problem"),
    [
        ("concat", {}, "packing.method"),
        ("none", {"packing": {"overlong": "split"}}, "packing.overlong"),
        ("best_fit", {}, "packing.max_segments"),
        ("best_fit", {"packing": {"max_segments": 3}}, "packing.max_segments"),
        ("none", {"others": {"text": ["Ice"]}}, "'pair_mask' .* missing in 'text'"),
    ],
)
def test_keys_that_would_part_or_dilute_pairs_are_refused(tmp_path, method, keys, problem):
    with pytest.raises(jpd.ConfigError, match=problem):
        pair_loader(tmp_path, [PLAIN_PAIR], 64, method, **keys)


def test_show_sets_the_sides_apart(tmp_path):
    loader = pair_loader(tmp_path, [PLAIN_PAIR] * 2, 64, "best_fit", packing={"max_segments": 4})
    (row,) = command_result(loader, "show", "--rows=1")["rows"]
    captions = [segment["side"] for segment in row["segments"]]
    assert captions == ["pair 1, chosen", "pair 1, rejected", "pair 2, chosen", "pair 2, rejected"]


def test_real_pairs_and_judged_answers_load(real_data):
    keys = {"packing": {"max_segments": 8, "overlong": "truncate"}, "tokenizer": {"path": SMOLLM}}
    source = {"format": "json", "path": str(real_data / "chat" / "dpo_en_demo.json"), "pairs": True}
    assert joined(loader_of(source, 4096, **keys))["pair_mask"].sum() == 40
    source = {
        "format": "json",
        "path": str(real_data / "chat" / "kto_en_demo.json"),
        "keep_columns": ["label"],
    }
    judged = json.loads((real_data / "chat" / "kto_en_demo.json").read_text())
    batch = joined(loader_of(source | {"train_on": "last"}, 4096, "none", **keys))
    assert batch["label"][batch["row_mask"], 0].tolist() == [record["label"] for record in judged]
