"""What is trained under templates of every kind, and what finding it costs."""

import re
from unittest import mock

import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest

import jax_pretrain_data as jpd
from jax_pretrain_data._src.text.chat.sandbox import Template
from jax_pretrain_data._src.text.records import encode_records
from jax_pretrain_data._src.text.tokenizers.loading import load_tokenizer
from tests.text.chat import sweep
from tests.text.chat.sweep import trained
from tests.text.support import PLAIN, SMOLLM, assert_refused, byte_encoder, chat, encode, shown

TWO_TURNS = chat("user", "Q", "assistant", "A", "user", "R", "assistant", "B")
CALL = {"type": "function", "function": {"name": "f", "arguments": '{"x":1}'}}
WITH_CALL = chat("user", "Q", "assistant", "", "tool", "3", "assistant", "A")
WITH_CALL["messages"][1]["tool_calls"] = [CALL]


def each(turn, end=""):
    return "{% for m in messages %}" + turn + "{% endfor %}" + end


def block(text, roles="('assistant',)"):
    return (
        f"{{% if m.role in {roles} %}}{{% generation %}}{text}{{% endgeneration %}}"
        f"{{% else %}}{text}{{% endif %}}"
    )


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        # The next turn's role token ends an answer.
        (
            each(
                "{{ '<mask>' if m.role == 'user' else '<bos>' }}{{ m.content }}",
                "{{ '<bos>' if add_generation_prompt }}",
            ),
            "<mask>Q<bos>«A<mask>»R<bos>«B<mask>»",
        ),
        # It has no generation prompt.
        (each("{{ m.role[0] }}:{{ m.content }}<eos>"), "u:Q<eos>a:«A<eos>»u:R<eos>a:«B<eos>»"),
        # It always has one.
        (each("# {{ m.role[0] }}:{{ m.content }} ", "# a:"), "# u:Q # a:«A »# u:R # a:«B »# a:"),
        # It numbers its turns.
        (
            each("{{ loop.index }} {{ m.role[0] }}:{{ m.content }};"),
            "1 u:Q;2 a:«A;»3 u:R;4 a:«B;»",
        ),
        # The last turn ends in another token.
        (
            each("{{ m.role[0] }}:{{ m.content }}{{ '<eos>' if loop.last else '<mask>' }}"),
            "u:Q<mask>a:«A<mask>»u:R<mask>a:«B<eos>»",
        ),
        # Its generation blocks hold the header.
        (each(block("{{ m.role[0] }}:{{ m.content }}<eos>")), "u:Q<eos>a:«A<eos>»u:R<eos>a:«B<eos>»"),
        # It reads content only from parts.
        (
            each("{{ m.role[0] }}:{{ m.content[0].text }}<eos>"),
            "u:Q<eos>a:«A<eos>»u:R<eos>a:«B<eos>»",
        ),
    ],
)
def test_no_header_is_trained_but_the_token_that_ends_the_turn(template, expected):
    assert shown(TWO_TURNS, byte_encoder(template)) == expected


def test_a_name_in_the_header_is_not_trained():
    record = chat("user", "Q", "assistant", "A")
    record["messages"][1]["name"] = "Ada B."
    template = PLAIN.replace("{{ m.role }}", "{{ m.role }}{{ '(' ~ m.name ~ ')' if m.name }}")
    assert trained(shown(record, byte_encoder(template))) == ["A<eos>"]


@pytest.mark.parametrize(
    "template",
    [
        each("{{ m.role }}:" + block("{{ m.thinking }}{{ m.content }}<eos>", "('assistant', 'tool')")),
        each("{{ m.role }}:{{ m.thinking }}" + block("{{ m.content }}<eos>")),
        "{% generation %}"
        + each("{{ m.role }}:{{ m.thinking }}{{ m.content }}<eos>")
        + "{% endgeneration %}",
    ],
)
def test_generation_blocks_cannot_train_a_result_or_leave_out_part_of_an_answer(template):
    record = chat("user", "Q", "assistant", "A", "tool", "3", "assistant", "B")
    record["messages"][3]["thinking"] = "Hm."
    assert trained(shown(record, byte_encoder(template))) == ["A<eos>", "Hm.B<eos>"]


def test_generation_blocks_help_where_the_header_cannot_be_foreseen():
    header = "{{ m.role }} {{ 'long' if m.content | length > 200 else 'short' }}:"
    record = chat("user", "Q", "assistant", "A" * 300, "user", "R", "assistant", "B" * 300)
    record["messages"][1]["weight"] = 0
    assert_refused(
        record, "cannot be told from the rest", byte_encoder(each(header + "{{ m.content }}<eos>"))
    )
    with_blocks = each(header + block("{{ m.content }}<eos>"))
    assert trained(shown(record, byte_encoder(with_blocks))) == ["B" * 300 + "<eos>"]


@pytest.mark.parametrize(
    "calls",
    [
        "{% for c in m.tool_calls %}{{ c.function.name + c.function.arguments }}{% endfor %}",
        "{% for c in m.tool_calls %}{{ c.function.name }}{{ c.function.arguments }}{% endfor %}",
        "{% for c in m.tool_calls if m.content is none %}{{ c.function.name + c.function.arguments }}{% endfor %}",  # noqa: E501
    ],
)
def test_calls_get_the_form_that_the_template_takes(calls):
    template = PLAIN.replace("{{ m.content }}", "{{ m.content or '' }}" + calls)
    assert trained(shown(WITH_CALL, byte_encoder(template))) == ['f{"x":1}<eos>', "A<eos>"]


def test_a_template_that_needs_tools_is_not_taken_for_one_without_calls():
    calls = "{% for c in m.tool_calls %}{{ c.function.name }}({{ c.function.arguments.x }}){% endfor %}"
    template = "{% for tool in tools %}{{ tool.function.name }}{% endfor %}" + PLAIN.replace(
        "{{ m.content }}", "{{ m.content }}" + calls
    )
    record = WITH_CALL | {"tools": [{"name": "f"}]}
    assert trained(shown(record, byte_encoder(template))) == ["f(1)<eos>", "A<eos>"]


def test_a_call_that_is_written_as_json_keeps_its_reasoning():
    record = chat("user", "Q", "assistant", "")
    record["messages"][1] |= {"tool_calls": [CALL], "reasoning": "Hm."}
    template = PLAIN.replace("{{ m.content }}", "{{ m.reasoning_content }}{{ m.content }}")
    assert trained(shown(record, byte_encoder(template))) == ['Hm.{"name": "f", "arguments": {"x": 1}}<eos>']


def test_a_template_may_skip_a_blank_message():
    template = PLAIN.replace("in messages", "in messages if m.content")
    record = chat("system", "", "user", "Q", "assistant", "A", "user", "", "assistant", "B")
    assert shown(record, byte_encoder(template)) == (
        "<bos>user:Q<eos>\n<bos>assistant:«A<eos>»\n<bos>assistant:«B<eos>»\n"
    )


def test_a_template_may_act_on_what_a_message_says():
    system = "{% set rules = m.content.replace('/quiet', '').strip() %}{{ rules or 'Be kind.' }}"
    template = PLAIN.replace("{{ m.content }}", system)
    text = shown(chat("system", "/quiet", "user", "Q /quiet", "assistant", "A"), byte_encoder(template))
    assert text == "<bos>system:Be kind.<eos>\n<bos>user:Q<eos>\n<bos>assistant:«A<eos>»\n"


def test_a_template_that_cuts_a_message_short_is_refused():
    encoder = byte_encoder(PLAIN.replace("m.content", "m.content[:100]"))
    assert_refused(chat("user", "Q", "assistant", "A" * 200), "leaves out its assistant message", encoder)


def test_a_template_that_escapes_a_spelt_control_token_is_refused():
    encoder = byte_encoder(PLAIN.replace("m.content", "m.content | escape"))
    assert_refused(chat("user", "<eos>", "assistant", "A"), "escapes or cuts a text", encoder)


def test_a_lack_of_memory_does_not_make_a_record_bad():
    encoder = byte_encoder("{{ strftime_now('%Y') }}" + PLAIN)
    with mock.patch("jax_pretrain_data._src.text.chat.sandbox._TODAY") as today:
        today.strftime.side_effect = MemoryError
        with pytest.raises(MemoryError):
            encode_records([TWO_TURNS], encoder)
    assert trained(shown(TWO_TURNS, encoder)) == ["A<eos>", "B<eos>"]


TRICKY = st.lists(
    st.sampled_from(["<eos>", "<bos>", "assistant:", "user:", "\n", " ", ";", "x", "<b>", "</b>", "é"]),
    max_size=5,
).map("".join)


@hypothesis.settings(max_examples=150)
@hypothesis.given(
    turns=st.lists(st.tuples(st.sampled_from("suatA"), TRICKY), min_size=1, max_size=6),
    start=st.sampled_from(["<bos>", ""]),
    end=st.sampled_from(["<eos>", "<mask><eos>", "|"]),
)
def test_no_text_of_a_message_can_move_a_span(turns, start, end):
    roles = {"s": "system", "u": "user", "t": "tool", "a": "assistant", "A": "assistant"}
    turns = [*turns, ("a", "z")]
    messages = [{"role": roles[kind], "content": text, "weight": int(kind == "a")} for kind, text in turns]
    template = each(
        start + "{{ m.role }}:{{ m.content }}" + end,
        f"{{{{ '{start}assistant:' if add_generation_prompt }}}}",
    )
    expected = "".join(
        f"{start}{roles[kind]}:" + (f"«{text}{end}»" if kind == "a" else text + end) for kind, text in turns
    )
    assert shown({"messages": messages}, byte_encoder(template)) == expected


NO_CONTROLS = each("{{ m.role }}: {{ m.content }}\n\n", "{{ 'assistant: ' if add_generation_prompt }}")


@pytest.mark.parametrize("template", [None, NO_CONTROLS])
def test_a_conversation_is_rendered_once_and_encoded_in_linear_work(template, monkeypatch):
    encoder = load_tokenizer(jpd.Tokenizer(path=SMOLLM, chat_template=template))
    answers = [f"The tide turns at {number} past noon, more or less." for number in range(1000)]
    record = chat(*[part for answer in answers for part in ("user", "And then?", "assistant", answer)])
    encode(TWO_TURNS, encoder)
    renderings, characters, render, encode_texts = [], [], Template.render, encoder.encode_aliased
    monkeypatch.setattr(Template, "render", lambda *given: renderings.append(1) or render(*given))
    monkeypatch.setattr(
        encoder, "encode_aliased", lambda texts: characters.extend(texts) or encode_texts(texts)
    )
    text = shown(record, encoder)
    assert [re.sub(r"<\|im_end\|>", "", run).strip() for run in trained(text)] == answers
    assert len(renderings) == 2  # The other is of a sample with the same roles.
    assert sum(map(len, characters)) < 20 * len(sweep.plain(text))


def test_an_unknown_token_in_a_text_does_not_shift_the_spans():
    template = each(
        "<unk>{{ m.role }}: {{ m.content }}</s>", "{{ '<unk>assistant:' if add_generation_prompt }}"
    )
    encoder = load_tokenizer(jpd.Tokenizer(path="google-t5/t5-small", chat_template=template))
    _, ids, labels, *_ = encode(chat("user", "☃ and ☃", "assistant", "snow"), encoder)
    assert np.count_nonzero(ids == 2) == 4
    assert encoder.decode(ids[labels != -100].tolist()) == "snow</s>"
