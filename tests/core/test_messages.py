"""What users' own text may do to an error or a log."""

import logging
import os
import pickle

import pytest

import jax_pretrain_data as jpd
from jax_pretrain_data._src.core.errors import prefixed
from tests.support import causal_loader

NAMES = {
    "a:\nERROR b": r"a:\nERROR b",
    "a\x1b[2Jb": r"a\x1b[2Jb",
    "a\rb\x07": r"a\rb\x07",
    "a\x85b\u2028c\u202e": r"a\x85b\u2028c\u202e",
    os.fsdecode(b"caf\xe9"): r"caf\udce9",
    "caf\xe9 100%s": "caf\xe9 100%s",
}


def loader_of_a_bad_record(path, **keys):
    path.write_text('{"input_ids": [1, 2]}\nnot JSON\n')
    return causal_loader(jpd.sources.Json(path=path), 4, **keys)


@pytest.mark.parametrize(("name", "shown"), NAMES.items(), ids=range(len(NAMES)))
def test_a_files_name_stays_text_in_errors(tmp_path, name, shown):
    with pytest.raises(jpd.DataError) as bad_data:
        loader_of_a_bad_record(tmp_path / f"{name}.jsonl")
    with pytest.raises(jpd.ConfigError) as bad_config:
        jpd.Loader.from_config(tmp_path / f"{name}.yaml")
    for message in (str(bad_data.value), str(bad_config.value)):
        assert f"{tmp_path}/{shown}." in message and message.isprintable()


@pytest.mark.parametrize(("name", "shown"), NAMES.items(), ids=range(len(NAMES)))
def test_a_files_name_stays_text_in_the_log(tmp_path, caplog, name, shown):
    caplog.set_level(logging.INFO, "jax_pretrain_data")
    loader_of_a_bad_record(tmp_path / f"{name}.jsonl", bad_records="mask")
    assert sum(f"{tmp_path}/{shown}.jsonl" in message for message in caplog.messages) == 1
    assert all(message.isprintable() for message in caplog.messages)


def test_our_own_lines_survive_a_prefix_and_another_process():
    with pytest.raises(jpd.ConfigError) as caught, prefixed("run\t.yaml: "):
        raise jpd.ConfigError("stages: write this:", "stages:", "  - {step: 1}")
    copy = pickle.loads(pickle.dumps(caught.value))
    assert str(copy) == "run\\t.yaml: stages: write this:\nstages:\n  - {step: 1}"


def test_a_key_where_there_are_none_gets_a_sentence():
    with pytest.raises(jpd.ConfigError, match=r"0.shift: unknown key. There is nothing to choose from, so"):
        causal_loader([[1]], 4, transforms=[{"kind": "next_token", "shift": 1}])


def test_a_vast_value_is_quoted_briefly():
    vast = ["a" * 100] * 9
    for _ in range(12):
        vast = [vast] * 9
    with pytest.raises(jpd.ConfigError, match="sources.a.format: .* is unknown") as caught:
        jpd.Loader(sources={"a": {"format": vast}}, batch_size=1)
    assert len(str(caught.value)) < 1000


def test_a_key_that_means_something_else_is_not_suggested():
    with pytest.raises(jpd.ConfigError, match="pad_side: unknown key. Choose from"):
        causal_loader([[1, 2]], 4, packing={"pad_side": "left"})
    with pytest.raises(jpd.ConfigError, match="Did you mean 'pad_id'"):
        causal_loader([[1, 2]], 4, packing={"pad_token_id": 0})


def test_an_error_about_a_key_of_the_run_is_a_plain_config_error():
    with pytest.raises(jpd.ConfigError, match="^tokenizer: the data holds text") as refusal:
        causal_loader(jpd.sources.Python(source=["text"]), 4)
    assert type(refusal.value) is type(pickle.loads(pickle.dumps(refusal.value))) is jpd.ConfigError
