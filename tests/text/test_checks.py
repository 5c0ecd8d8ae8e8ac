"""A record that would train what it does not mean is refused by a check, and an ordinary one is not."""

import json
import re

import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest
import yaml

import jax_pretrain_data as jpd
from jax_pretrain_data._src.text.options import ContentOptions
from jax_pretrain_data._src.text.records import encode_records
from tests.packing.support import BYTES, loader_of, marked, stored
from tests.text.support import PLAIN, byte_encoder, chat, shown

EXCHANGE = chat("user", "Which port?", "assistant", "Oban")
QUESTION, ANSWER = EXCHANGE["messages"]
SYSTEM = {"role": "system", "content": "Be brief."}
ALPACA = {"instruction": "Which port?", "output": "Oban"}
COMPLETION = {"prompt": "Which port?", "completion": " Oban"}
PAIR = {"prompt": "Which port?", "chosen": " Oban", "rejected": " Hull"}
LAYOUTS = [
    EXCHANGE,
    {"conversations": [{"from": "human", "value": "Which port?"}, {"from": "gpt", "value": "Oban"}]},
    ALPACA,
    COMPLETION,
    {"prompt": [QUESTION], "completion": [ANSWER]},
    PAIR,
    {"chosen": [QUESTION, ANSWER], "rejected": [QUESTION, ANSWER | {"content": "Hull"}]},
]


def found(record, encoder=None, columns=None, **reading):
    """The checks that object to a good record."""
    reading = ContentOptions(pairs="rejected" in record, **reading)
    encoded = encode_records([record], encoder or byte_encoder(), columns, reading)
    assert not encoded.bad
    return list(encoded.findings)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_column_of_the_prompt_or_the_objective_is_never_ignored(layout):
    lost = [
        {"context": "By the sea."},
        {"Question": b"By the sea?"},
        {"system_prompt": "Be brief."},
        {"documents": [{"title": "Tides", "text": "Oban"}]},
        {"choices": np.array(["Oban", "Leith"])},
        *({"label": value} for value in ("false", "Bad", b"0", 0, 1.0, np.int8(-1))),
        {"desirable": False},
        {"systemPrompt": "Be brief."},
        {"Queries": ["By the sea?"]},
        {"ctxs": [{"text": "By the sea."}]},
        {"rejected_answer": "Leith"},
        {"image_path": "oban.png"},
        *({"label": value} for value in ("negative", "thumbs_down", [True, False])),
    ]
    for column in lost:
        assert found(layout | column) == ["ignored_columns"], column
    harmless = [
        {"context": " ", "query": None, "options": [], "problem": 7},
        {"question": "Which  port ?", "query": json.dumps([QUESTION])},
        {"category": "closed_qa", "label": "geography", "answer": "OBN", "score": 0},
    ]
    for columns in harmless:
        assert not found(layout | columns), columns


@pytest.mark.parametrize(
    ("record", "check"),
    [
        ({"question": "Which port?", "chosen": "It is Oban.", "rejected": "It is Hull."}, "ignored_columns"),
        ({"messages": [QUESTION, ANSWER, QUESTION], "response": "Leith"}, "ignored_columns"),
        (COMPLETION | {"history": [["Hi", "Hello"]]}, "ignored_columns"),
        (COMPLETION | {"completion": "Which port? Oban"}, "repeated_prompt"),
        (PAIR | {"chosen": "Which port? Oban", "rejected": "Which port? Hull"}, "repeated_prompt"),
        ({"instruction": "1+1=", "chosen": "1+1=2", "rejected": "1+1=3"}, "repeated_prompt"),
        (ALPACA | {"output": "Which port? Oban"}, "repeated_prompt"),
        ({"prompt": [QUESTION], "chosen": "Which port? A", "rejected": "Which port? B"}, "repeated_prompt"),
        ({"prompt": [QUESTION], "completion": [SYSTEM, QUESTION, ANSWER]}, "repeated_prompt"),
        (COMPLETION | {"prompt": " "}, "empty_prompt"),
        (PAIR | {"prompt": ""}, "empty_prompt"),
        (ALPACA | {"instruction": "", "system": "Be brief."}, "empty_prompt"),
        ({"messages": [ANSWER]}, "empty_prompt"),
        ({"text": json.dumps(EXCHANGE)}, "unparsed_text"),
        ({"text": json.dumps(json.dumps([QUESTION]))}, "unparsed_text"),
        ({"prompt": str([QUESTION]), "completion": "Oban"}, "unparsed_text"),
        (COMPLETION | {"completion": json.dumps([ANSWER])}, "unparsed_text"),
        (PAIR | {"rejected": json.dumps([ANSWER])[:-2]}, "unparsed_text"),
        (ALPACA | {"output": str(ANSWER)}, "unparsed_text"),
        (chat("user", json.dumps([{"type": "text", "text": "Q"}]), "assistant", "A"), "unparsed_text"),
        ({"text": " <bos>Hi"}, "templated_text"),
        ({"text": "Hi<eos>\n"}, "templated_text"),
        (COMPLETION | {"prompt": "<bos>Q"}, "templated_text"),
        (PAIR | {"rejected": "Hull<eos>"}, "templated_text"),
        (chat("user", "Q", "assistant", "A<eos>", "user", "R", "assistant", "B"), "templated_text"),
        (EXCHANGE | {"enable_thinking": False}, "unused_template_variables"),
    ],
)
def test_each_check_finds_its_records(record, check):
    assert found(record) == [check]


@pytest.mark.parametrize(
    "record",
    [
        {"text": "A tide table", "prompt": "Write a table.", "label": 0},
        {"text": "The token <eos> ends a text."},
        {"text": '[{"role": "admin", "content": "x"}]'},
        {"prompt": "Hello", "completion": "Hello! Which port?"},
        {"prompt": "Is it calm?", "completion": " Yes", "label": "yes"},
        {"prompt": "What is <eos>", "completion": " A token."},
        PAIR | {"rejected": "Which port? No idea."},
        chat("user", "Good morning", "assistant", "Good morning!"),
        chat("user", "Say <eos>", "assistant", '{"role": "user", "id": 7}'),
        chat("system", "Greet.", "assistant", "Hi"),
        chat("assistant", "Hi", "user", "Q"),
        chat("user", "Q", "assistant", "A", "tool", '[{"type": "text", "text": "3"}]', "assistant", "B"),
        EXCHANGE | {"chat_template_kwargs": {"python_tools": [], "custom_instructions": ""}},
    ],
)
def test_ordinary_records_pass(record):
    assert not found(record)


@hypothesis.given(st.lists(st.sampled_from(["<eos>", "<bos>", "<", ">", "eos", " ", "\n", "a"]), max_size=6))
def test_only_a_control_token_at_an_end_is_suspect(pieces):
    core = (text := "".join(pieces)).strip()
    is_templated = core.startswith(("<eos>", "<bos>")) or core.endswith(("<eos>", "<bos>"))
    assert found({"text": text}) == ["templated_text"] * is_templated


@pytest.mark.parametrize("kind", ["data.jsonl", "data.parquet", "python"])
def test_a_finding_names_its_record_and_can_be_allowed(tmp_path, kind):
    records = [ALPACA | {"context": context} for context in ("", "By the sea.", "Inland.")]
    source = records if kind == "python" else stored(tmp_path, records, kind)
    place = "line 2" if kind == "data.jsonl" else "record 1"
    refusal = rf"(?s){place}: its 'context' is 'By the sea.'.*input: context.*allow: \[ignored_columns\]$"
    with pytest.raises(jpd.ConfigError, match=refusal):
        loader_of(source, 64)
    batch = loader_of(source, 64, allow=["ignored_columns"]).batch(0)
    assert marked(batch, 0, 1) == "^user:Which port?$\n^assistant:«Oban$»\n"
    with pytest.raises(jpd.ConfigError, match=refusal):
        loader_of(source, 64, cache="require")


def test_a_stray_answer_may_echo_its_prompt():
    def findings(copies):
        return list(encode_records([COMPLETION] * 99 + [echo] * copies, byte_encoder()).findings)

    echo = {"prompt": "Good morning", "completion": "Good morning to you"}
    assert (findings(1), findings(20)) == ([], ["repeated_prompt"])


def test_a_stray_document_of_messages_is_text():
    def findings(copies):
        return list(encode_records([{"text": "Tides"}] * 99 + [stray] * copies, byte_encoder()).findings)

    stray = {"text": json.dumps([QUESTION, ANSWER])}
    assert (findings(1), findings(20)) == ([], ["unparsed_text"])


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"hexsha": "a" * 40, "lang": "JavaScript", "content": "x=1"}, "x«=1$»"),
        ({"url": "https://example.com/tides", "no": "Hi"}, "H«i$»"),
        ({"problem": "1+1=", "solution": "Two", "answer": "It is 2."}, "1+1=«Two$»"),
        (
            {"system_prompt": "Be brief, please.", "question": "Q", "response": "A"},
            "^system:Be brief, please.$\n^user:Q$\n^assistant:«A$»\n",
        ),
        (
            {"context": "By the sea.", "question": "Q", "answer": "A"},
            "^user:Q\nBy the sea.$\n^assistant:«A$»\n",
        ),
        ({"prompt": "Q", "completion": "A", "system": "S"}, "^system:S$\n^user:Q$\n^assistant:«A$»\n"),
        ({"id": "d41d8cd9", "turns": [QUESTION, ANSWER]}, "^user:Which port?$\n^assistant:«Oban$»\n"),
        (EXCHANGE | LAYOUTS[-1], "^user:Which port?$\n^assistant:«Oban$»\n"),
    ],
)
def test_the_columns_that_a_refusal_suggests_work(tmp_path, record, expected):
    source = stored(tmp_path, [record])
    with pytest.raises(jpd.DataError) as refusal:
        loader_of(source, 96)
    keys = yaml.safe_load(re.findall("`(columns: .*?)`", str(refusal.value))[-1])
    assert marked(loader_of(source | keys, 96).batch(0), 0, 1) == expected


def test_a_column_that_is_named_set_aside_or_kept_is_not_refused():
    record = ALPACA | {"context": "By the sea.", "label": 0}
    assert not found(record, columns={"input": "context", "unused": "label"})
    assert not found(record, columns={"unused": "context"}, keep_columns=("label",))
    assert found({"chat": [QUESTION, ANSWER], "label": False}, columns={"messages": "chat"})


def test_only_an_unset_parse_special_tokens_refuses_also_from_a_cache(tmp_path):
    def text(**keys):
        tokenizer = BYTES | keys
        return marked(loader_of(source, 32, "none", tokenizer=tokenizer, cache=cache).batch(0), 1, 1)

    source, cache = stored(tmp_path, [{"text": "a"}, {"text": "<bos>Hi<eos>"}]), "auto"
    assert text(parse_special_tokens=True) == "^«Hi$»"
    assert text(parse_special_tokens=False) == "<«bos>Hi<eos>$»"
    cache = "require"
    with pytest.raises(jpd.ConfigError, match="line 2: .*'<bos>'.*`parse_special_tokens: false`.$"):
        text()
    assert byte_encoder(parse_special_tokens=False).identity == byte_encoder().identity


@pytest.mark.parametrize("reasoned", [{"content": "<think>Hm.</think>A"}, {"reasoning_content": "Hm."}])
def test_a_template_may_drop_only_reasoning_that_is_not_trained(reasoned):
    keeps = byte_encoder(PLAIN.replace("m.content", "m.reasoning_content ~ m.content"))
    drops = byte_encoder(PLAIN.replace("m.content", "m.content.split('</think>')[-1]"))
    last, earlier = ({"messages": [QUESTION, ANSWER | reasoned, *more]} for more in ([], [QUESTION, ANSWER]))
    assert found(last, drops) == found(earlier, drops) == ["dropped_content"]
    assert not found(last, keeps) + found(earlier, drops, train_on="last")


def test_a_template_may_not_cut_an_answer_at_any_tag():
    def encoder(written):
        return byte_encoder(PLAIN.replace("m.content", written))

    record, cuts = chat("user", "Q", "assistant", "[THINK]Hm.[/THINK]A"), "m.content.split('[/THINK]')[-1]"
    assert (found(record, encoder(cuts)), found(EXCHANGE, encoder(cuts))) == (["dropped_content"], [])
    assert encode_records([record], encoder("m.content[:4]")).bad  # It must not print a list of parts.


def test_a_template_may_not_drop_an_argument():
    template = PLAIN.replace("m.content", "m.tool_calls[0].function.name if m.tool_calls else m.content")
    call = {"role": "assistant", "tool_calls": [{"name": "f", "arguments": {"port": "Oban"}}]}
    assert found({"messages": [QUESTION, call]}, byte_encoder(template)) == ["dropped_content"]


def test_an_answer_must_end():
    def encoder(end):
        return byte_encoder("{% for m in messages %}{{ m.role }}: {{ m.content }}" + end + "{% endfor %}")

    assert found(EXCHANGE, encoder("\n\n")) == ["endless_answers"]
    assert not found(EXCHANGE, encoder("</turn>"))


def test_a_last_answer_gets_the_role_token_only_if_nothing_else_ends_it():
    turns = (
        "{% for m in messages %}{{ '<mask>' if m.role == 'user' else '<bos>' }}{{ m.content }}{% endfor %}"
    )
    for end, expected in (("", "«Oban<mask>»"), ("<eos>", "«Oban<eos>»")):
        encoder = byte_encoder(turns + f"{{{{ '<bos>' if add_generation_prompt else '{end}' }}}}")
        assert shown(EXCHANGE, encoder) == "<mask>Which port?<bos>" + expected


def test_a_misspelt_variable_is_refused_with_the_right_name():
    tokenizer = BYTES | {"chat_template": "{{ effort }}" + PLAIN, "chat_template_kwargs": {"efort": 1}}
    with pytest.raises(jpd.ConfigError, match="chat_template_kwargs sets 'efort'.* Did you mean 'effort'"):
        loader_of([EXCHANGE], 64, tokenizer=tokenizer)


@pytest.mark.parametrize("method", ["none", "best_fit"])
@pytest.mark.parametrize("is_file", [False, True])
def test_truncating_may_not_leave_a_record_untrained(tmp_path, method, is_file):
    def first_batch(**keys):
        source = stored(tmp_path, records) if is_file else records
        return loader_of(source, 6, method, packing={"overlong": "truncate"}, **keys).batch(0)

    records = [{"input_ids": [1] * 9, "labels": [-100] * prompt + [1] * (9 - prompt)} for prompt in (5, 6, 8)]
    assert first_batch(allow=["untrained_records"])["loss_weights"].sum() == 1
    with pytest.raises(jpd.ConfigError, match=r"no trained token \(first: .*(line 2|record 1)\)"):
        first_batch()


@pytest.mark.parametrize("kind", ["data.jsonl", "data.parquet", "python"])
def test_masking_is_advised_only_if_a_record_is_good(tmp_path, kind):
    for texts, is_advised in (([None, None], False), ([None, "a"], True)):
        records = [{"text": text} for text in texts]
        with pytest.raises(jpd.DataError, match="'text' is null") as refusal:
            loader_of(records if kind == "python" else stored(tmp_path, records, kind), 8)
        assert ("bad_records" in str(refusal.value)) == is_advised
