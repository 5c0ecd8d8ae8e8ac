"""Whatever decided the tokens, an export gives the original's run after all that it was made of has gone."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml

import jax_pretrain_data as jpd
from jax_pretrain_data._src.cli.main import main
from tests.image_support import picture
from tests.support import assert_same_batch, state_after, write_corpus
from tests.text.support import PLAIN, chat
from tests.text.tokenizers.test_sentencepiece import train
from tests.training.support import write_pairs_and_pictures

CONCAT, BEST_FIT = {"method": "concat", "length": 16}, {"method": "best_fit", "length": 128}
FIM = {"kind": "fill_in_middle", "rate": 0.5, "prefix": 300, "suffix": 301, "middle": 302}


@pytest.fixture
def raw(tmp_path, monkeypatch):
    """All paths are relative."""
    monkeypatch.chdir(tmp_path)
    (folder := Path("raw")).mkdir()
    (folder / "a.txt").write_text("".join(f"the work {'is free ' * (n % 7)}{n}\n" for n in range(60)))
    (folder / "chat.jinja").write_text(PLAIN)
    write_pairs_and_pictures(folder)
    return folder


def text_and_ids_with_fim(raw):
    ids = write_corpus(raw / "ids", [list(range(1, 2 + n)) for n in range(30)])
    return {
        "sources": {
            "text": {"format": "text", "path": "raw/a.txt", "preprocess": [FIM], "lengths": {"min": 20}},
            "ids": {"format": "megatron", "path": str(ids), "preprocess": [FIM]},
        }
    }


def pairs_with_a_template_file(raw):
    return {
        "sources": {"pairs": {"format": "json", "path": "raw/pairs.jsonl", "pairs": True}},
        "tokenizer": {"path": "bytes", "chat_template": "raw/chat.jinja"},
        "packing": BEST_FIT | {"max_segments": 4},
    }


def last_answers(raw):
    turns = [chat("user", "a", "assistant", "b" * n, "user", "c", "assistant", str(n)) for n in range(1, 9)]
    (raw / "chats.jsonl").write_text("\n".join(map(json.dumps, turns)))
    return {
        "sources": {"chats": {"format": "json", "path": "raw/chats.jsonl", "train_on": "last"}},
        "tokenizer": {"path": "bytes", "chat_template": "raw/chat.jinja"},
        "packing": BEST_FIT | {"method": "none"},
    }


def flat_tokens_with_masks(raw):
    rng = np.random.default_rng(0)
    np.save(raw / "ids.npy", rng.integers(0, 9, 500).astype(np.uint32))
    np.save(raw / "trained.npy", rng.random(500) < 0.5)
    source = {"format": "tokens", "path": "raw/ids.npy", "mask_path": "raw/trained.npy", "ends_with": 0}
    return {"sources": {"flat": source | {"sample": [0, 0.8], "exclude": [{"file": "ids.npy", "record": 2}]}}}


def stages_with_sentencepiece(raw):
    source = {"format": "text", "path": "raw/a.txt"}
    return {
        "sources": {
            "blocks": source,
            "windows": source | {"shuffle_window": 20},
            "whole": source | {"packing": {"method": "best_fit", "overlong": "split"}},
        },
        "tokenizer": {"path": str(train(raw / "tokenizer.model"))},
        "packing": CONCAT | {"max_length": 32},
        "stages": [{"step": 2, "length": 32}],
        "allow": ["restart_epoch"],
    }


def shuffled_documents(raw):
    source = {"format": "text", "path": "raw/a.txt"}
    return {
        "sources": {
            "all": source | {"exclude": [{"file": "a.txt", "record": 2}]},
            "some": source | {"records": [9, 50]},
        },
        "packing": CONCAT | {"shuffle_documents": True},
        "holdout": 0.2,
        "batch_size": 64,  # The steps take several epochs.
    }


def export(keys, *flags, to="out"):
    usual = {"tokenizer": {"path": "bytes"}, "packing": CONCAT, "transforms": [{"kind": "next_token"}]}
    Path("run.yaml").write_text(yaml.safe_dump(usual | {"batch_size": 4} | keys))
    return main(["prepare", "--config=run.yaml", f"--export={to}", *flags])


def steps_of(config, *changes):
    loader = jpd.Loader.from_config(config, changes)
    return [loader.batch(step) for step in range(4)], [loader.trace(3), state_after(loader, 3)]


def assert_same_steps(actual, expected):
    for one, other in zip(actual[0], expected[0], strict=True):
        assert_same_batch(one, other)
    assert actual[1] == expected[1]


@pytest.mark.parametrize(
    "write",
    [
        text_and_ids_with_fim,
        pairs_with_a_template_file,
        last_answers,
        flat_tokens_with_masks,
        stages_with_sentencepiece,
        shuffled_documents,
    ],
    ids=lambda write: write.__name__,
)
def test_it_is_the_same_run(raw, tmp_path, monkeypatch, write):
    assert export(write(raw)) == 0
    expected = steps_of("run.yaml")
    shutil.rmtree(raw)
    monkeypatch.chdir(shutil.move(tmp_path / "out", tmp_path / "copy [1]"))
    assert_same_steps(steps_of("config.yaml", "cache=require", "cache_dir=empty"), expected)


def test_conversations_with_images_stay_behind(raw, capsys):
    keys = {
        "sources": {
            "pictures": {"format": "json", "path": "raw/pictures.jsonl"},
            "text": {"format": "text", "path": "raw/a.txt"},
        },
        "tokenizer": {"path": "bytes", "chat_template": PLAIN},
        "image_tokens": {"token": "<mask>", "count": 3},
        "packing": BEST_FIT | {"max_images": 3},
        "transforms": [{"kind": "next_token"}, {"kind": "decode_image", "size": 8}],
    }
    assert export(keys) == 0 and "pictures: not exported" in capsys.readouterr().out
    expected = steps_of("run.yaml")
    assert any(batch["image_mask"].any() for batch in expected[0])
    (raw / "a.txt").unlink()
    assert_same_steps(steps_of("out/config.yaml", "cache=require"), expected)


def test_so_does_a_folder_with_a_file_for_each_record(raw, capsys):
    (raw / "captioned").mkdir()
    for name in "abc":
        picture(8, 8).save(raw / f"captioned/{name}.png")
        (raw / f"captioned/{name}.txt").write_text(name * 9)
    folder = {"format": "image_folder", "path": "raw/captioned", "columns": {"unused": "image"}}
    assert export({"sources": {"folder": folder, "text": {"format": "text", "path": "raw/a.txt"}}}) == 0
    assert "folder: not exported" in capsys.readouterr().out
    assert_same_steps(steps_of("out/config.yaml", "cache=require"), steps_of("run.yaml"))


def test_rebuild_is_refused(raw, capsys):
    assert export({"sources": {"text": {"format": "text", "path": "raw/a.txt"}}}, "--set=cache=rebuild") == 1
    assert "name an empty cache_dir" in capsys.readouterr().err and not Path("out").exists()
