"""The chat templates of real models, from TRL's wheel."""

import json

import pytest

from tests.text.chat import sweep
from tests.text.chat.sweep import Vocabulary, conversation, plain, trained

READ_BY_RELEASE_1 = 7514  # of the sweep's conversations, right or wrong


@pytest.fixture(scope="module")
def templates():
    return sweep.templates()


def test_no_template_gets_a_wrong_span(templates, tmp_path):
    references = {name: sweep.reference(text) for name, text in templates.items() if "_training" in name}
    wrong, read, compared = [], 0, 0
    for name, template in templates.items():
        layouts = sweep.layouts_of(name)
        rows = Vocabulary(tmp_path, template).rows([conversation(layout) for layout in layouts])
        reference = references.get(name.removesuffix("_training") + "_training")
        for layout, row in zip(layouts, rows, strict=True):
            if not isinstance(row, str):
                assert "cannot be told" not in str(row), (name, layout)
                continue
            read += 1
            faults = sweep.misplaced_words(layout, row) + sweep.trained_headers(row)
            if reference and not layout.startswith("a"):  # No prompt precedes a first message.
                differs = sweep.differs_from_blocks(layout, row, reference(layout))
                compared += differs is not None
                faults += ["differs from the generation blocks"] if differs else []
            if faults:
                wrong.append((name, layout, faults, row[-300:]))
    assert not wrong
    assert len(templates) == 202
    assert read >= READ_BY_RELEASE_1
    assert compared > read // 3


def test_a_training_copy_of_glm_ends_a_last_answer_alike(templates, tmp_path):
    records = [conversation(layout) for layout in ("ua", "uc")]
    own, copys = (
        Vocabulary(tmp_path, templates[name]).rows(records) for name in ("glm4moe", "glm4moe_training")
    )
    assert own == copys and own[0].endswith("<|user|>»") and own[1].endswith("<|observation|>»")


def test_the_sweeps_checks_see_wrong_spans():
    right = "<|user|>W0textW<|assistant|>«W1textW<|user|>»W2textW"
    assert not sweep.misplaced_words("uau", right) + sweep.trained_headers(right)
    assert sweep.misplaced_words("uau", right.replace("»W2textW", "W2textW»")) == ["W2textW"]
    assert sweep.misplaced_words("uau", right.replace("«W1textW", "W1textW«")) == ["W1textW"]
    assert sweep.misplaced_words("uAu", right) == ["W1textW"]
    assert sweep.trained_headers(right.replace("<|assistant|>«", "«<|assistant|>"))
    assert sweep.differs_from_blocks("uau", right.replace("<|user|>»", "»<|user|>"), right)


@pytest.mark.parametrize(
    ("name", "layout", "expected"),
    [
        (
            "glm4moe",
            "udtaua",
            [
                "\n<think></think>\n<tool_call>tide\n<arg_key>port</arg_key>\n"
                "<arg_value>W1argumentW</arg_value>\n</tool_call><|observation|>",
                "\n<think></think>\nW3textW<|user|>",
                "\n<think></think>\nW5textW<|user|>",
            ],
        ),
        (
            "gptoss",
            "udtr",
            [
                ' to=functions.tide<|channel|>commentary json<|message|>{"port": "W1argumentW"}<|call|>',
                "<|channel|>analysis<|message|>W3reasonW<|end|>"
                "<|start|>assistant<|channel|>final<|message|>W3textW<|return|>",
            ],
        ),
        (
            "deepseekv3_v5",
            "ucta",
            [
                '<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>tide<｜tool▁sep｜>{"port": "W1argumentW"}'
                "<｜tool▁call▁end｜><｜tool▁calls▁end｜><｜end▁of▁sentence｜>",
                "W3textW<｜end▁of▁sentence｜>",
            ],
        ),
        ("idefics3", "ua", [" W1textW<end_of_utterance>"]),
    ],
)
def test_exactly_the_answers_are_trained(templates, tmp_path, name, layout, expected):
    (row,) = Vocabulary(tmp_path, templates[name]).rows([conversation(layout)])
    assert trained(row) == expected


def test_a_records_variables_change_the_prompt_and_so_the_span(templates, tmp_path):
    records = [conversation("ua"), conversation("ua") | {"enable_thinking": False}]
    thinking, not_thinking = Vocabulary(tmp_path, templates["qwen3"]).rows(records)
    assert trained(thinking) == ["<think>\n\n</think>\n\nW1textW<|im_end|>"]
    assert trained(not_thinking) == ["W1textW<|im_end|>"]


def test_a_result_that_is_stored_as_a_question_keeps_the_reasoning_before_it(templates, tmp_path):
    record = conversation("urua")
    record["messages"][2]["content"] = "<tool_response>\nW2textW\n</tool_response>"
    (row,) = Vocabulary(tmp_path, templates["qwen3"]).rows([record])
    assert "W1reasonW" in row
    assert not sweep.misplaced_words("urua", row)


def test_an_answer_that_the_template_writes_as_a_question_is_refused(templates, tmp_path):
    (row,) = Vocabulary(tmp_path, templates["llama3_1"]).rows([conversation("a") | {"tools": sweep.TOOLS}])
    assert "cannot be told from the rest" in str(row)


@pytest.mark.parametrize("name", ["qwen3", "qwen3_6", "glm4moe", "glm4_7", "glm5", "glm5_3"])
def test_real_agents_train_their_answers_and_no_result(templates, real_data, tmp_path, name):
    lines = (real_data / "chat" / "reason_tool_use_demo.jsonl").read_text().splitlines()
    records = [json.loads(line.replace("«", "").replace("»", "")) for line in lines]
    for record in records:  # Answers quote results, so each text gets an ending of its own.
        for place, message in enumerate(record["messages"]):
            for part in message["content"]:
                part["value"] += "" if part["type"] == "tool_call" else f"W{place}{part['type']}W"
    vocabulary = Vocabulary(tmp_path, templates[name])
    assert all(isinstance(row, str) for row in vocabulary.rows([json.loads(line) for line in lines]))
    for record, row in zip(records, vocabulary.rows(records), strict=True):
        learnt = "".join(trained(row))
        assert "<tool_response>" not in learnt
        assert len(trained(row)) == sum(message["role"] == "assistant" for message in record["messages"])
        for place, message in enumerate(record["messages"]):
            for part in message["content"]:
                word = f"W{place}{part['type']}W"
                if part["type"] == "tool_call":
                    assert json.loads(part["value"])["name"] in learnt
                elif part["type"] == "text" or word in plain(row):
                    assert word in plain(row)
                    assert (word in learnt) == (message["role"] == "assistant")
