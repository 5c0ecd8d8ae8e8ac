"""A conversation that is rendered once gets the tokens, labels and refusals that a second rendering gives."""

import random

import pytest

from jax_pretrain_data._src.text.chat.layouts import Layouts
from jax_pretrain_data._src.text.chat.sandbox import Template
from jax_pretrain_data._src.text.options import ContentOptions
from jax_pretrain_data._src.text.records import encode_records
from tests.text.chat import sweep
from tests.text.support import byte_encoder, chat, shown

ROLES = {"s": "system", "u": "user", "a": "assistant", "t": "tool"}
ORDERS = ["ua", "ua", "uaua", "suaua", "uauaua", "uau", "aua", "uaa", "uata"]
SPACES = [*[""] * 8, " ", "\n", "\n\n", " \n    ", "\t", "\u3000", " " * 20]
WORDS = ["Hello", "a", "t", "1", "assistant", "user\nassistant", "think", "|", ":", "猫", 'say "so"', "a\nb"]
ODD = ["", "/no_think", "<think>so</think>it", "x</think>y", "a <s> b", "<b>", "a<|im_end|>b", "[INST] a"]


def random_record(rng):
    def content():
        return rng.choice(SPACES) + rng.choice(ODD if rng.random() < 0.04 else WORDS) + rng.choice(SPACES)

    return {"messages": [{"role": ROLES[letter], "content": content()} for letter in rng.choice(ORDERS)]}


def outcome(records, encoder, train_on):
    encoded = encode_records(records, encoder, options=ContentOptions(train_on=train_on))
    arrays = [array.tolist() for array in encoded[:3] if array is not None]
    return arrays, {place: str(problem) for place, problem in encoded.bad.items()}, encoded.findings


def test_real_templates_give_what_two_renderings_give(tmp_path, monkeypatch):
    rng, trained, results = random.Random(0), Layouts.trained, []

    def counted(*arguments):
        results.append(trained(*arguments))
        return results[-1]

    for name, template in sweep.templates().items():
        encoder = sweep.Vocabulary(tmp_path, template).encoder
        records, train_on = [random_record(rng) for _ in range(12)], rng.choice(["assistant", "last"])
        monkeypatch.setattr(Layouts, "trained", counted)
        once = outcome(records, encoder, train_on)
        monkeypatch.setattr(Layouts, "trained", lambda *arguments: None)
        assert once == outcome(records, encoder, train_on), name
    assert sum(map(bool, results)) > len(results) / 2


def test_a_plain_conversation_is_rendered_once(monkeypatch):
    encoder, render, renderings = byte_encoder(), Template.render, []
    shown(chat("user", "Hi", "assistant", "Hello"), encoder)
    monkeypatch.setattr(Template, "render", lambda *arguments: renderings.append(1) or render(*arguments))
    row = shown(chat("user", "Why?\n", "assistant", " So. "), encoder)
    assert row == "<bos>user:Why?\n<eos>\n<bos>assistant:« So. <eos>»\n"
    assert len(renderings) == 1


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("{{ m.content }}{{ '!' if m.content == 'So' }}", "«So!<eos>»"),
        ("{{ m.content | replace('So', 'Thus') }}", "«Thus<eos>»"),
    ],
)
def test_a_template_that_looks_at_the_text_is_not_taken_for_its_sample(content, expected):
    encoder = byte_encoder("{% for m in messages %}<bos>{{ m.role }}:" + content + "<eos>{% endfor %}")
    assert shown(chat("user", "Hi", "assistant", "Hello"), encoder).endswith("assistant:«Hello<eos>»")
    assert shown(chat("user", "Hi", "assistant", "So"), encoder).endswith(f"assistant:{expected}")
