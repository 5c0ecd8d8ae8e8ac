"""`inspect --hosts` against what a server counts for one host of 512."""

import json

import numpy as np
import pytest
import yaml

import jax_pretrain_data as jpd
from benchmarks.corpora import hollow_corpus
from benchmarks.slow_store import slow_store
from jax_pretrain_data._src.cli.main import main
from jax_pretrain_data._src.storage import gather

STEPS = 40
BEST_FIT = {"packing": {"method": "best_fit", "length": 2048}}
BALANCE = {"micro_batch": {"size": 1, "balance": "attention"}}
LANES = {"shuffle_window": 64 * 160, "shuffle_lanes": 64}
CASES = {
    "concat": ({}, {}),
    "best_fit": ({}, BEST_FIT),
    "shuffled documents": ({}, {"packing": {"method": "concat", "length": 2048, "shuffle_documents": True}}),
    "a window without lanes": ({"shuffle_window": 10_000}, {}),
    "lanes": (LANES, {}),
    "balance": ({}, BALANCE),
    "lanes that balance mixes": (LANES, BALANCE),
}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    folder = tmp_path_factory.mktemp("buckets")
    hollow_corpus(folder / "corpus/tokens", np.random.default_rng(0).integers(200, 1800, 200_000))
    (folder / "cache").mkdir()
    with slow_store(folder, 0) as store:
        yield store


@pytest.mark.parametrize("case", CASES)
def test_a_steps_requests_and_bytes_are_as_estimated(store, case, limits, monkeypatch, tmp_path, capsys):
    limits(lengths_in_memory=0, entry_bytes_in_memory=0, least_seconds_to_resend=1000)
    monkeypatch.setattr(gather, "_SMALLEST_CHUNK", 4096)  # The corpus is small too.
    source, keys = CASES[case]
    config = {
        "sources": {"web": {"format": "megatron", "path": "s3://corpus/tokens", **source}},
        "packing": {"method": "concat", "length": 2048},
        "batch_size": 1024,
        "steps": STEPS + 1,
        "storage": store.storage,
        "cache_dir": "s3://cache/all",
    } | keys
    (path := tmp_path / "run.yaml").write_text(yaml.safe_dump(config))
    assert main(["prepare", f"--config={path}", "--workers=1"]) == 0
    capsys.readouterr()
    assert main(["inspect", f"--config={path}", "--hosts=512", "--json"]) == 0
    costs = json.loads(capsys.readouterr().out)["costs"]

    loader = jpd.Loader(**config, host=(100, 512))
    batch_bytes = sum(field.nbytes for field in loader.batch(0).values())
    requests, size = store.counts.requests, store.counts.bytes
    for step in range(1, STEPS + 1):
        loader.batch(step)
    assert costs["step_requests"] == pytest.approx((store.counts.requests - requests) / STEPS, rel=0.3)
    assert costs["step_bytes"] == pytest.approx((store.counts.bytes - size) / STEPS, rel=0.3)
    assert costs["prefetch_bytes"] == 100 * batch_bytes
