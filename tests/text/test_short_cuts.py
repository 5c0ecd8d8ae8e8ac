"""What is done for many records at once gives what each gives alone."""

import json
import types

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jax_pretrain_data as jpd
from jax_pretrain_data._src.core.errors import BadContent
from jax_pretrain_data._src.formats import json as json_format
from jax_pretrain_data._src.text import records as encoding
from jax_pretrain_data._src.text.records import encode_if_plain
from jax_pretrain_data._src.text.tokenizers.loading import load_tokenizer

VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-(10**30), 10**30) | st.floats() | st.text(st.characters()),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner, max_size=3),
)
SPELT = [
    "-0",
    "-0.0",
    "1E400",
    "1e-400",
    "0.1e1",
    "01",
    "1.",
    "NaN",
    '"\\ud800"',
    '"\t"',
    "1,",
    '1,"a":2',
    "9" * 5000,
]


def outcome(record):
    return str(record) if isinstance(record, BadContent) else repr(record)


@given(
    st.lists(
        VALUES.map(json.dumps) | st.sampled_from([*SPELT, "[" * 150 + "]" * 150]), min_size=1, max_size=3
    )
)
def test_a_block_of_lines_parses_as_each_line_does(values):
    for lines in ([f'{{"a": {value}}}' for value in values], values):
        together = json_format.JsonShard(types.SimpleNamespace(name="a.jsonl")).parse(lines)
        assert list(map(outcome, together)) == [outcome(json_format._parse_line(line)) for line in lines]


@pytest.mark.parametrize("path", ["bytes", "google-bert/bert-base-uncased"])
@pytest.mark.parametrize("columns", [None, {"text": "body"}])
def test_plain_texts_are_encoded_as_each_is_alone(monkeypatch, path, columns):
    encoder, name = load_tokenizer(jpd.Tokenizer(path=path)), "body" if columns else "text"
    records = [{name: text, "id": 1} for text in ["one two", "", "zwölf 猫 [SEP] <eos>."]]
    quick = encode_if_plain(records, encoder, columns)
    for odd in ({name: None}, {name: "\ud800"}, {name: "a", "weight": 0}, {"other": "a"}, BadContent("no")):
        assert encode_if_plain([*records, odd], encoder, columns) is None
    monkeypatch.setattr(encoding, "encode_if_plain", lambda *arguments: None)
    np.testing.assert_equal(tuple(quick[:2]), tuple(encoding.encode_records(records, encoder, columns)[:2]))
