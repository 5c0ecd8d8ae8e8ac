import json

import numpy as np
import pytest

import jax_pretrain_data as jpd
from jax_pretrain_data._src.text.records import encode_records
from tests.text.support import assert_refused, byte_encoder, chat, encode, shown

EXCHANGE = "<bos>user:Q<eos>\n<bos>assistant:«A<eos>»\n"
USER, ASSISTANT = chat("user", "Q", "assistant", "A")["messages"]


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"text": "Hi"}, "«Hi<eos>»"),
        ({"text": "é".encode(), "messages": None, "id": 3}, "«é<eos>»"),
        ({"prompt": "1+1=", "completion": "2"}, "1+1=«2<eos>»"),
        ({"prompt": "Q", "completion": ""}, "Q«<eos>»"),
        ({"prompt": [USER], "completion": [ASSISTANT]}, EXCHANGE),
        ({"prompt": json.dumps([USER]), "completion": json.dumps([ASSISTANT]).encode()}, EXCHANGE),
        ({"prompt": [USER], "completion": "A"}, EXCHANGE),
        ({"prompt": "Q", "completion": [ASSISTANT]}, EXCHANGE),
        ({"prompt": [USER], "completion": [USER, ASSISTANT]}, EXCHANGE),
        (
            {"prompt": [USER, ASSISTANT, USER], "completion": [ASSISTANT]},
            EXCHANGE.replace("«", "").replace("»", "") + EXCHANGE,
        ),
        ({"instruction": "Q", "input": None, "output": "A", "text": "ignored"}, EXCHANGE),
        ({"instruction": "Q", "input": "x", "output": "A"}, EXCHANGE.replace("Q", "Q\nx")),
        (
            {"instruction": "Q", "output": "A", "system": "S", "history": [["Q", "A"]]},
            "<bos>system:S<eos>\n" + 2 * EXCHANGE,
        ),
        ({"messages": [USER, ASSISTANT], "prompt": "Q"}, EXCHANGE),
        ({"messages": json.dumps([USER, ASSISTANT])}, EXCHANGE),
        ({"messages": {"role": np.array([b"user", b"assistant"]), "content": ["Q", "A"]}}, EXCHANGE),
        ({"messages": [USER | {"content": [{"type": "text", "text": "Q"}]}, ASSISTANT]}, EXCHANGE),
        ({"messages": [USER, ASSISTANT | {"tool_calls": None}], "tools": None}, EXCHANGE),
        ({"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]}, EXCHANGE),
        (
            {"messages": [USER, ASSISTANT | {"weight": 0}, USER, ASSISTANT]},
            EXCHANGE.replace("«", "").replace("»", "") + EXCHANGE,
        ),
    ],
)
def test_content_is_recognised_by_its_columns(record, expected):
    assert shown(record) == expected


def test_a_named_column_decides_the_content():
    record = {"chosen": [USER, ASSISTANT], "rejected": [], "body": "B", "input_ids": [1]}
    assert shown(record, columns={"messages": "chosen"}) == EXCHANGE
    assert shown(record, columns={"text": "body"}) == "«B<eos>»"
    assert "names 'content'" in str(encode_records([record], None, {"text": "content"}).bad[0])


def test_a_start_token_before_a_prompt_is_not_trained():
    assert shown({"prompt": "", "completion": "A"}, byte_encoder(bos_id=257)) == "<bos>«A<eos>»"


def test_a_token_that_spans_prompt_and_completion_is_trained(smollm):
    assert shown({"prompt": "The sky is ", "completion": "blue"}, smollm) == "The sky is« blue<|im_end|>»"


@pytest.mark.parametrize("kind", [list, tuple, np.array, lambda ids: np.array(ids, np.int16)])
def test_stored_ids_keep_their_labels(kind):
    records = [
        {"input_ids": kind([1, 2, 3]), "labels": kind([-100, 2, 9])},
        {"input_ids": kind([]), "labels": []},
    ]
    for extra, labels in ([], []), ([{"input_ids": kind([4])}], [4]):
        encoded = encode_records(records + extra, None)
        assert (encoded.ids.tolist(), encoded.labels.tolist()) == ([1, 2, 3, *labels], [-100, 2, 9, *labels])
        assert encoded.ids.dtype == encoded.labels.dtype == np.int32


def test_stored_padding_is_removed_and_trls_masks_are_labels():
    records = [
        {"input_ids": [5, 6, 0], "attention_mask": [1, 1, 0], "completion_mask": [0, 1, 1]},
        {"input_ids": [0, 0, 7], "attention_mask": [0, 0, 1], "completion_mask": [True, True, True]},
    ]
    lengths, ids, labels, *_ = encode_records(records, None)
    assert (lengths.tolist(), ids.tolist(), labels.tolist()) == ([2, 1], [5, 6, 7], [-100, 6, 7])


def nested(depth):
    return [nested(depth - 1)] if depth else []


@pytest.mark.parametrize(
    ("record", "match"),
    [
        ({"id": "7", "body": "xyz"}, "it has the columns 'id', 'body', but needs one of.*{text: body}"),
        ({"Question": "Q", "answer": "A"}, "{prompt: Question, completion: answer}"),
        ({"instruction": "Q", "reply": "A"}, "{output: reply}"),
        ({"the chat": [USER, ASSISTANT]}, "{messages: 'the chat'}"),
        ({"tokens": [1, 2]}, "{input_ids: tokens}"),
        (chat("user", "Q", "assistant", object()), "'content' holds <object"),
        (chat("user", "Q", "assistant", "A", tools=[len]), "'tools' holds <built-in"),
        ({"messages": [USER, ASSISTANT | {"thinking": ["Hm."]}]}, "has the thinking .* must be a string"),
        ({"text": None}, "'text' is null"),
        ({"text": 3}, "'text' is 3, but must be a string"),
        ({"text": "\ud800"}, "not valid Unicode"),
        ({"prompt": "Q", "completion": None}, "'completion' is null"),
        ({"prompt": "Q", "completion": "A", "system": "S"}, "no place for 'system'"),
        ({"prompt": "Q", "chosen": "A", "rejected": "B"}, "preference columns 'chosen', 'rejected'"),
        ({"messages": [USER, ASSISTANT], "rejected": [USER]}, "preference columns 'rejected'"),
        ({"input_ids": [1], "chosen": [2]}, "preference columns 'chosen'"),
        ({"prompt": "Q", "completion": "A", "label": False}, "preference columns 'label'"),
        ({"input_ids": [1, 2], "labels": [1]}, "2 input_ids but 1 labels"),
        ({"input_ids": [1], "labels": 0}, "'labels' is 0, but must be a list"),
        ({"input_ids": [1], "labels": [-1]}, "'labels' holds -1"),
        ({"input_ids": [2**31]}, "holds 2147483648"),
        ({"input_ids": np.array([2**32 + 1])}, "holds 4294967297"),
        ({"input_ids": np.array([2**63], np.uint64)}, "holds 9223372036854775808"),
        ({"input_ids": [-1]}, "holds -1"),
        ({"input_ids": [1.5]}, "must be a list of integers"),
        ({"input_ids": [1, None]}, "must be a list of integers"),
        ({"input_ids": [[1]]}, "must be a list of integers"),
        ({"input_ids": "12"}, "must be a list of integers"),
        ({"input_ids": [1, 2], "attention_mask": [1, 2]}, "already packed"),
        (chat("user", "Q", "robot", "A"), "message 1 has the unknown role 'robot'"),
        (chat("user", None, "assistant", "A"), "message 0 has no content"),
        (chat("user", [{"type": "image"}], "assistant", "A"), "only parts of type 'text'"),
        (chat("user", "Q"), "no assistant message"),
        (chat("system", "S", "assistant", "A", system="T"), "differs from its system message"),
        (chat("user", "Q", "function_call", "f(x)"), "not valid JSON"),
        (chat(*["user", "Q", "assistant", "A"] * 1001), "2,002 messages, over the limit"),
        (chat("user", "Q", "assistant", "A", tools=nested(150)), "deeper than the limit of 100"),
        ({"messages": ["Q", "A"]}, "message 0 is 'Q'"),
        ({"instruction": "Q", "output": "A", "history": ["Q"]}, "list of .question, answer. pairs"),
    ],
)
def test_bad_records_say_why(record, match):
    assert_refused(record, match)


def test_text_needs_a_tokenizer_and_chat_a_template():
    with pytest.raises(jpd.ConfigError, match="^tokenizer: the data holds text"):
        encode({"text": "a"})
    with pytest.raises(jpd.ConfigError, match="^tokenizer.chat_template: .* has no chat template"):
        encode({"instruction": "Q", "output": "A"}, byte_encoder(None))
