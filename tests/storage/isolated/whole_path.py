"""From raw text in a bucket to a resumed run, as a user would type it.

It takes minutes, so the suite leaves it out. `CONTRIBUTING.md` has the command.
"""

import collections
import gzip
import json
import os
import random
import subprocess
import sys

import numpy as np
import pytest

import jax_pretrain_data as jpd
from samples.text import paragraphs
from tests.multihost.launcher import launch
from tests.storage.isolated.ray_cluster import ADDRESS, ENVIRONMENT, cluster  # noqa: F401  (A fixture.)
from tests.storage.support import filesystem
from tests.support import ROOT
from tests.training.support import TINY, read_metrics

SAVED, STEPS, VOCABULARY = 6, 12, 512
LONGER = f"stages=[{{step: {SAVED}, length: 128, batch_size: 4}}]"
KEYS = {
    "batch_size": 8,
    "weights": {"web": 3, "books": 1},
    "packing": {"method": "concat", "length": 64, "max_length": 128},
    "transforms": [{"kind": "next_token"}],
}


def write_raw(folder):
    rng, texts = random.Random(0), paragraphs()
    for name in ("web", "books", "tokenizer"):
        (folder / name).mkdir(parents=True)
    for part in range(4):
        lines = (json.dumps({"text": text, "score": rng.randrange(5)}) for text in texts[part:400:4])
        (folder / f"web/{part}.jsonl.gz").write_bytes(gzip.compress("\n".join(lines).encode()))
    (folder / "books/all.txt").write_text("\n".join(texts[400:]), encoding="utf-8")
    common = collections.Counter(" ".join(texts).split()).most_common(VOCABULARY - 3)
    words = ["<pad>", "<end>", "<unk>", *dict(common)]
    model = {"type": "WordLevel", "unk_token": "<unk>", "vocab": {word: n for n, word in enumerate(words)}}
    definition = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": model,
    }
    (folder / "tokenizer/tokenizer.json").write_text(json.dumps(definition))


def keys_for(raw):
    web = {"format": "json", "path": f"{raw}/web", "where": {"score": {"min": 1}}}
    sources = {"web": web, "books": {"format": "text", "path": f"{raw}/books"}}
    return KEYS | {"sources": sources, "tokenizer": {"path": f"{raw}/tokenizer/tokenizer.json", "eos_id": 1}}


def command(*arguments):
    line = [sys.executable, "-m", "jax_pretrain_data", *arguments, "--json"]
    return json.loads(subprocess.check_output(line, env=os.environ | ENVIRONMENT))


def train(folder, processes, config, overrides, **flags):
    """Each step's figures."""
    folder.mkdir()
    flags = TINY | flags | {"config": config, "vocab_size": VOCABULARY, "metrics_file": folder / "metrics"}
    arguments = [*(f"--{name}={value}" for name, value in flags.items()), *(f"--set={o}" for o in overrides)]
    launch(ROOT / "scripts/train.py", arguments, folder, processes=processes)
    return read_metrics(folder / "metrics")


def assert_only_the_record_is_blank(before, after, file, record):
    """Returns the steps and rows that hold it."""
    places = []
    for step in range(STEPS):
        expected = {name: field.copy() for name, field in before.batch(step).items()}
        assert after.trace(step) == before.trace(step)
        for row, spans in enumerate(before.trace(step)):
            for segment, span in enumerate(spans, 1):
                if (span.file, span.record) == (file, record):
                    places.append({"step": step, "row": row})
                    for name in ("input_ids", "targets", "loss_weights"):
                        expected[name][row, expected["segment_ids"][row] == segment] = 0
        np.testing.assert_equal(after.batch(step), expected)
    return places


@pytest.mark.usefixtures("cluster")
def test_the_whole_path(s3, tmp_path, monkeypatch):
    write_raw(tmp_path / "raw")
    storage, export = s3.storage(), f"{s3.url}/export"
    keys = keys_for(s3.upload(tmp_path / "raw", "raw")) | {"storage": storage, "cache_dir": f"{s3.url}/cache"}
    (tmp_path / "run.yaml").write_text(json.dumps(keys))
    command("prepare", f"--config={tmp_path}/run.yaml", f"--ray={ADDRESS}")
    command("prepare", f"--config={tmp_path}/run.yaml", f"--ray={ADDRESS}", f"--export={export}")
    for file in filesystem(storage).under(s3.url):
        if not file.path.startswith(export):
            s3.delete(file.path.removeprefix(f"{s3.url}/"))

    # An export holds no secrets, so from here on the environment names the store.
    monkeypatch.setenv("AWS_ENDPOINT_URL", storage["endpoint"])
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", storage["access_key_id"])
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", storage["secret_access_key"])
    monkeypatch.setenv("AWS_ALLOW_HTTP", "true")
    config, checkpoints = f"{export}/config.yaml", tmp_path / "checkpoints"
    first = train(tmp_path / "two", 2, config, ["cache=require"], steps=SAVED, checkpoint_dir=checkpoints)

    shown = command("show", f"--config={config}", f"--set={LONGER}", f"--step={SAVED + 2}")
    suspect = next(span for row in shown["rows"] for span in row["spans"] if span["source"] == "web")
    named = [f"--{key}={suspect[key]}" for key in ("source", "file", "record")]
    found = command("find", f"--config={config}", f"--set={LONGER}", *named, f"--stop={STEPS}")
    takedowns = s3.put("takedowns.jsonl", json.dumps(found["exclude"]).encode())
    overrides = ["cache=require", LONGER, f"sources.web.exclude={takedowns}"]
    before, after = (jpd.Loader.from_config(config, own) for own in (overrides[:2], overrides))
    places = assert_only_the_record_is_blank(before, after, suspect["file"], suspect["record"])
    assert places == found["places"]
    assert found["places"][0]["step"] >= SAVED  # or the run below would differ from the start
    second = train(tmp_path / "four", 4, config, overrides, steps=STEPS, checkpoint_dir=checkpoints)

    # One process that reads the raw text from a disk, and never stops, must learn the same.
    (tmp_path / "local.yaml").write_text(json.dumps(keys_for(tmp_path / "raw")))
    entry = found["exclude"] | {"file": os.path.basename(found["exclude"]["file"])}
    overrides = [LONGER, f"sources.web.exclude=[{json.dumps(entry)}]"]
    straight = train(tmp_path / "one", 1, tmp_path / "local.yaml", overrides, steps=STEPS)
    assert [*first, *second] == list(straight) == list(range(1, STEPS + 1))
    for step, figures in (first | second).items():
        assert figures["token_count"] == after.batch(step - 1)["loss_weights"].sum()
        assert figures["loss"] == pytest.approx(straight[step]["loss"], rel=1e-5)
