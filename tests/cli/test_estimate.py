"""`inspect` on data that is not tokenised yet."""

import gzip
import json
import random

import pytest

from jax_pretrain_data._src.cli import estimate
from jax_pretrain_data._src.cli.main import main


@pytest.fixture
def inspect(tmp_path, monkeypatch, capsys):
    """Inspects 1.3 MB in three files, whose records grow longer, beside a small source."""
    monkeypatch.setattr(estimate, "_SAMPLE_BYTES", 150_000)
    rng = random.Random(0)
    (tmp_path / "large").mkdir()
    for file in range(3):
        texts = ("".join(rng.choices("abé ", k=rng.randrange(10, 40 + 30 * file))) for _ in range(4000))
        lines = (json.dumps({"text": text, "score": rng.random()}) + "\n" for text in texts)
        (tmp_path / "large" / f"{file}.jsonl").write_text("".join(lines))
    (tmp_path / "small.txt.gz").write_bytes(gzip.compress("Größe 🙂\nab\n".encode()))

    def run(own, keys, *flags, command="inspect"):
        sources = {"large": {"format": "json", "path": str(tmp_path / "large")} | own}
        sources["small"] = {"format": "text", "path": str(tmp_path / "small.txt.gz"), "holdout": 0}
        config = {"sources": sources, "batch_size": 4, "tokenizer": {"path": "bytes"}, "tokens": "1M"}
        config |= {"packing": {"method": "concat", "length": 128}, "weights": {"large": 9, "small": 1}}
        (tmp_path / "run.yaml").write_text(json.dumps(config | keys))
        assert main([command, f"--config={tmp_path / 'run.yaml'}", *flags]) == 0
        printed = capsys.readouterr().out
        return json.loads(printed) if "--json" in flags else " ".join(printed.split())

    return run


@pytest.mark.parametrize(
    ("own", "keys"),
    [
        ({}, {}),
        ({"sample": [0, 0.5], "fraction": [0, 0.999]}, {"tokens": None, "weights": None, "epochs": 2}),
        ({"records": [100, 99_999], "exclude": [{"file": "0.jsonl", "record": 3}]}, {"holdout": 0.1}),
        ({"where": {"score": {"min": 0.9}}, "packing": {"method": "best_fit", "overlong": "split"}}, {}),
        (
            {},
            {
                "shrink_to": 0.7,
                "packing": {"method": "concat", "length": 128, "max_length": 256},
                "stages": [{"tokens": "500K", "length": 256, "weights": {"large": 1, "small": 0}}],
            },
        ),
    ],
)
def test_estimates_are_near_what_prepare_finds(inspect, own, keys):
    estimated = inspect(own, keys, "--json")
    inspect(own, keys, "--workers=1", command="prepare")
    exact = inspect(own, keys, "--json")
    assert (estimated["estimated"], exact["estimated"]) == (["large"], [])
    for key in ("records", "text_bytes", "available", "kept", "epochs", "fill"):
        assert estimated["sources"]["large"][key] == pytest.approx(exact["sources"]["large"][key], rel=0.1), (
            key
        )
    assert estimated["steps"] == pytest.approx(exact["steps"], rel=0.05)
    assert estimated["costs"]["cache_bytes"] == pytest.approx(exact["costs"]["cache_bytes"], rel=0.1)


def test_it_says_that_they_are_estimates_and_tokenises_little(inspect):
    printed = inspect({}, {})
    assert "Sources (estimates)" in printed
    assert "The figures of large are estimates" in printed and "of CPU time" in printed
    sources = inspect({}, {}, "--json")["sources"]
    assert 0 < sources["large"]["sampled_records"] < 1000
    assert sources["small"]["text_bytes"] == len("Größe 🙂ab".encode())


def test_a_validation_set_is_estimated_from_a_larger_sample(inspect):
    found = inspect({}, {"holdout": 0.04}, "--json", "--validation")["sources"]["large"]
    assert found["records"] == pytest.approx(480, rel=0.2)
