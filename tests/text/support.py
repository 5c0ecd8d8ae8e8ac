"""Small tokenizers, and a view of what a record trains."""

import json

import numpy as np
import pytest

import jax_pretrain_data as jpd
from jax_pretrain_data._src.text.records import encode_records
from jax_pretrain_data._src.text.tokenizers.loading import load_tokenizer

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
PLAIN = (
    "{% for m in messages %}{{ bos_token }}{{ m.role }}:{{ m.content }}{{ eos_token }}\n{% endfor %}"
    "{% if add_generation_prompt %}{{ bos_token }}assistant:{% endif %}"
)


def byte_encoder(template=PLAIN, **keys):
    return load_tokenizer(jpd.Tokenizer(path="bytes", chat_template=template, **keys))


def chat(*turns, **columns):
    """`chat("user", "Hi", "assistant", "Hello")`"""
    messages = [{"role": role, "content": text} for role, text in zip(turns[::2], turns[1::2], strict=True)]
    return {"messages": messages, **columns}


def encode(record, encoder=None, columns=None):
    encoded = encode_records([record], encoder, columns)
    assert not encoded.bad, encoded.bad
    return encoded


def shown(record, encoder=None, columns=None):
    """The record's text, with «trained» runs marked."""
    encoder = encoder or byte_encoder()
    _, ids, labels, *_ = encode(record, encoder, columns)
    trained = np.ones(len(ids), bool) if labels is None else labels != -100
    assert labels is None or (labels[trained] == ids[trained]).all()
    runs = np.split(np.arange(len(ids)), np.flatnonzero(np.diff(trained)) + 1)
    return "".join(
        ("«{}»" if trained[run[0]] else "{}").format(encoder.decode(ids[run].tolist())) for run in runs
    )


def assert_refused(record, match, encoder=None):
    """The record is bad, and its neighbours are not."""
    good = {"input_ids": [7]}
    encoded = encode_records([good, record, good], encoder or byte_encoder())
    assert encoded.lengths.tolist() == [1, 0, 1]
    with pytest.raises(Exception, match=match):
        raise encoded.bad[1]


def write_llama_like(folder, **config):
    """A unigram tokenizer that adds a start token, and has its control tokens in its vocabulary."""
    controls = ["<unk>", "<s>", "</s>"]
    pieces = [[name, 0.0] for name in controls] + [[piece, -5.0] for piece in ["▁", "▁a", *"abs</>"]]
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    metaspace = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": True}
    start, text = {"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}
    definition = {
        "version": "1.0",
        "truncation": {"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0},
        "added_tokens": [{"id": i, "content": name, **flags} for i, name in enumerate(controls)],
        "pre_tokenizer": metaspace,
        "decoder": metaspace,
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [start, text],
            "pair": [start, text, {"Sequence": {"id": "B", "type_id": 1}}],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}},
        },
        "model": {"type": "Unigram", "unk_id": 0, "vocab": pieces},
    }
    folder.mkdir(exist_ok=True)
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"bos_token": "<s>", "eos_token": "</s>", **config})
    )
    return folder
