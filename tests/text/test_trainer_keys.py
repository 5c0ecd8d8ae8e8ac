"""Keys of other trainers' formats that change what is trained are honoured, or refused by name."""

import json

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

import jax_pretrain_data as jpd
from jax_pretrain_data._src.text.columns import Content, unused, worth_reading
from tests.support import causal_loader, segments
from tests.text.chat.sweep import trained
from tests.text.support import PLAIN, assert_refused, byte_encoder, chat, encode, shown

EXCHANGE = chat("user", "Q", "assistant", "A")
EFFORT = "[{{ effort | default('medium') }} {{ enable_thinking }}]" + PLAIN
FULL = PLAIN.replace(
    "{{ m.content }}",
    "{{ '(' ~ m.thinking ~ ')' if m.thinking }}{{ m.content }}"
    "{% for c in m.tool_calls %}{{ c.function.name }}({{ c.function.arguments | tojson }}){% endfor %}",
)
OFF = [
    {"weight": 0},
    {"train": False},
    {"training": False},
    {"loss_weight": 0.0},
    {"loss_mask": np.int64(0)},
    {"loss": False},
    {"masked": True},
]


def with_answer(**keys):
    record = chat("user", "Q", "assistant", "BAD", "user", "R", "assistant", "good")
    record["messages"][1] |= keys
    return record


def text(value, **keys):
    return {"type": "text", "text": value, **keys}


@pytest.mark.parametrize("flag", OFF)
def test_a_flag_makes_an_answer_context(flag):
    assert trained(shown(with_answer(**flag))) == ["good<eos>"]
    assert trained(shown(with_answer(content=[text("B", **flag), text("AD", **flag)]))) == ["good<eos>"]
    on = {key: not value for key, value in flag.items()}
    assert trained(shown(with_answer(**on))) == ["BAD<eos>", "good<eos>"]
    question = {"role": "user", "content": "Q"}
    assert shown({"messages": [question | flag, EXCHANGE["messages"][1]]}) == shown(EXCHANGE)
    assert_refused(
        {"messages": [question | on, EXCHANGE["messages"][1]]}, f"trained by its '{next(iter(on))}'"
    )


@pytest.mark.parametrize(
    ("keys", "match"),
    [
        ({"loss_weight": 0.5}, "message 1 has the loss_weight 0.5, but it must be 0 or 1"),
        ({"train": "false"}, "has the train 'false'"),
        ({"loss_mask": [0, 1]}, "has the loss_mask"),
        ({"weight": 1, "train": False}, "both trained and not by 'train' and 'weight'"),
        ({"content": [text("B", train=False), text("AD")]}, "both trained and not by 'train'"),
        ({"train_detail": [{"begin_offset": 0, "end_offset": 1, "train": False}]}, "has 'train_detail'"),
        ({"training_detail": [{"train": False}]}, "has 'training_detail'"),
        ({"ipython": True}, "has 'ipython'"),
        ({"eot": False}, "has 'eot'"),
        ({"tool_responses": [{"name": "f", "response": "3"}]}, "has 'tool_responses'"),
        ({"images": ["boat.jpg"]}, "has 'images'"),
        ({"audio": {"id": "1"}}, "has 'audio'"),
        ({"content": [{"type": "image_url", "value": "boat.jpg"}]}, "part of type 'image_url'"),
        ({"content": [{"type": "input_audio"}]}, "part of type 'input_audio'"),
        ({"content": [text("A", video="boat.mp4")]}, "has 'video'"),
        ({"content": [text("A"), {"type": "reasoning", "value": "Hm."}]}, "after its answer has begun"),
        ({"content": [{"type": "reasoning", "value": "Hm."}], "thinking": "So."}, "other reasoning"),
        ({"content": [{"type": "text"}]}, "must have a string"),
    ],
)
def test_what_a_message_asks_for_and_cannot_get_is_refused_by_name(keys, match):
    assert_refused(with_answer(**keys), match)


@pytest.mark.parametrize("role", ["user", "tool"])
def test_only_the_assistant_reasons_or_calls_in_parts(role):
    for part in ({"type": "reasoning", "value": "Hm."}, {"type": "tool_call", "value": '{"name": "f"}'}):
        assert_refused(chat(role, [part], "assistant", "A"), "only the assistant's messages")


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"content": [{"type": "text", "value": "A"}]}, "A"),
        (
            {"content": [{"type": "text", "content": "A"}], "masked": False, "ipython": False, "eot": True},
            "A",
        ),
        ({"content": [text("A", image=None)], "images": [], "train_detail": None}, "A"),
        ({"content": None, "refusal": "No."}, "No."),
        ({"content": [{"type": "refusal", "refusal": "No."}]}, "No."),
        ({"reasoning_content": "Hm."}, "(Hm.)BAD"),
        ({"reasoning": "Hm."}, "(Hm.)BAD"),
        ({"content": [{"type": "thinking", "thinking": "Hm."}, text("A")]}, "(Hm.)A"),
        (
            {
                "content": [
                    {"type": "reasoning", "value": "Hm."},
                    {"type": "tool_call", "value": '{"name": "f", "arguments": {"x": 1}}'},
                    {"type": "tool_call", "name": "g", "arguments": {}},
                ]
            },
            '(Hm.)f({"x": 1})g({})',
        ),
    ],
)
def test_parts_and_reasoning_are_read_under_their_names(keys, expected):
    assert trained(shown(with_answer(**keys), byte_encoder(FULL)))[0] == expected + "<eos>"


def test_functions_are_tools():
    tools = [{"name": "f"}]
    assert shown(EXCHANGE | {"functions": tools}) == shown(EXCHANGE | {"tools": tools}) != shown(EXCHANGE)


def test_a_records_variables_override_the_tokenizers():
    encoder = byte_encoder(EFFORT, chat_template_kwargs={"effort": "low", "enable_thinking": True})
    columns = [
        {},
        {"chat_template_kwargs": {"effort": "high"}},
        {"chat_template_kwargs": '{"effort": "<eos>"}'},
        {"enable_thinking": np.False_},
    ]
    starts = [shown(EXCHANGE | one, encoder).partition("<bos>")[0] for one in columns]
    assert starts == ["[low True]", "[high True]", "[<eos> True]", "[low False]"]
    assert encode(EXCHANGE | columns[2], encoder).ids.tolist().count(256) == 2


def test_only_variables_that_are_set_change_the_identity():
    unset, empty, low, high = (
        byte_encoder(chat_template_kwargs=one).identity
        for one in (None, {}, {"effort": "low"}, {"effort": "high"})
    )
    assert unset == empty == "e896c3c41a46e738ed3712e4720d04f1"  # as in release 1
    assert len({unset, low, high}) == 3


@pytest.mark.parametrize(
    "variables", [{"messages": []}, {"add_generation_prompt": True}, "high", {"a": object()}]
)
def test_bad_variables_name_their_key(variables):
    with pytest.raises(jpd.ConfigError, match="^chat_template_kwargs"):
        jpd.Tokenizer(path="bytes", chat_template_kwargs=variables)


@pytest.mark.parametrize(
    ("record", "match"),
    [
        *(
            (EXCHANGE | {name: ["boat"]}, f"its '{name}' is")
            for name in ("images", "image", "videos", "audios")
        ),
        ({"instruction": "<image>", "output": "A", "images": np.array(["boat"])}, "its 'images' is"),
        ({"prompt": "Q", "completion": "A", "audio": {"path": "a.wav"}}, "its 'audio' is"),
        (EXCHANGE | {"weight": 2}, "its 'weight' is 2"),
        (EXCHANGE | {"kto_tag": 0}, "preference columns 'kto_tag'"),
        (EXCHANGE | {"rejected_response": "B"}, "preference columns 'rejected_response'"),
        (EXCHANGE | {"chat_template_kwargs": [1]}, "must map names to values"),
        (EXCHANGE | {"chat_template_kwargs": {"add_generation_prompt": True}}, "cannot be set"),
        (EXCHANGE | {"enable_thinking": 2}, "must be true or false"),
        (
            {"prompt": "Q", "completion": "A", "chat_template_kwargs": {"a": 1}},
            "no place for 'chat_template_kw",
        ),
        ({"text": "Hi", "weight": 0}, "its 'weight' is 0.*unused: weight"),
        ({"text": "Hi", "sample_weight": np.float32(0.5)}, "its 'sample_weight'"),
        ({"text": "Hi", "loss_weight": "0.5"}, "its 'loss_weight'"),
        ({"text": "Hi", "loss_mask": [0, 1]}, "its 'loss_mask'"),
        ({"text": "Hi", "train": False}, "its 'train'"),
    ],
)
def test_what_a_record_asks_for_and_cannot_get_is_refused_by_name(record, match):
    assert_refused(record, match)


@pytest.mark.parametrize(
    "columns",
    [{"weight": 1.0}, {"weight": None}, {"weight": "3 kg"}, {"loss_mask": [1, 1]}, {"image": "a.jpg"}],
)
def test_a_column_that_changes_nothing_leaves_a_text_alone(columns):
    assert shown({"text": "Hi"} | columns) == "«Hi<eos>»"


def rows(path, format, **keys):
    source = getattr(jpd.sources, format)(path=path, **keys)
    tokenizer = {"path": "bytes", "chat_template": EFFORT}
    batch = causal_loader(source, 64, "none", tokenizer=tokenizer, epochs=1, shuffle=False).batch(0)
    return [byte_encoder().decode(ids) for ids in segments(batch)]


@pytest.mark.parametrize("format", ["Json", "Arrow"])
def test_files_give_these_columns_and_one_can_be_set_aside(tmp_path, format):
    records = [EXCHANGE | {"chat_template_kwargs": {"effort": "high"}, "images": ["boat.jpg"]}, EXCHANGE]
    path = tmp_path / "chat"
    if format == "Json":
        path.write_text("\n".join(map(json.dumps, records)))
    else:
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path)
    with pytest.raises(jpd.DataError, match="its 'images' is"):
        rows(path, format)
    assert [row[:7] for row in rows(path, format, columns={"unused": "images"})] == ["[high ]", "[medium"]


def test_a_table_is_read_for_what_is_honoured_or_refused_and_the_rest_is_unused():
    stored = ["id", "chat", "enable_thinking", "images", "weight", "text"]
    columns = {"messages": "chat"}
    assert worth_reading(stored, columns) == ["chat", "enable_thinking", "images", "weight"]
    assert worth_reading(stored, columns | {"unused": "images"}) == ["chat", "enable_thinking", "weight"]
    assert worth_reading(["text", "image", "weight"], None) == ["text", "weight"]
    assert unused(stored, Content.MESSAGES, columns) == ["id", "images", "weight", "text"]
    assert unused(["text", "system"], Content.TEXT) == ["system"]


@pytest.mark.parametrize("value", [b"Hi", b"Hi" * 100, b"\xff"])
def test_a_serialised_example_is_refused_as_such(value):
    from tensorflow_datasets.proto import tf_example_pb2

    example = tf_example_pb2.Example()
    example.features.feature["text"].bytes_list.value.append(value)
    example.features.feature["id"].int64_list.value.append(3)
    with pytest.raises(jpd.DataError, match="serialised tf.train.Example"):
        causal_loader([example.SerializeToString()], 256, "none", tokenizer={"path": "bytes"}).batch(0)
    assert shown({"text": b"\n\x03one"}) == "«\n\x03one<eos>»"
