"""What users stored with release 1 opens, and gives the batches that it gave then."""

import json
import math
import shutil

import pytest

import jax_pretrain_data as jpd
from jax_pretrain_data._src.loader.dataset import run_of
from jax_pretrain_data._src.prepare.run import prepare
from tests import release_1
from tests.support import assert_same_batch

EXPECTED = json.loads((release_1.STORED / "expected.json").read_text())


def loader_of(name, **keys):
    """With the upgrade step for stored ids that are not the tokenizer's."""
    return release_1.loader(name, vocab_size=70_000, **keys)


@pytest.fixture
def old_cache(tmp_path, monkeypatch):
    release_1.copy_data(tmp_path / "data")
    monkeypatch.chdir(tmp_path / "data")
    return shutil.copytree(release_1.STORED / "cache", tmp_path / "cache")


@pytest.mark.parametrize("name", release_1.RUNS)
def test_its_states_resume_with_the_same_batches(old_cache, name):
    loader = loader_of(name)
    assert release_1.summary(loader, release_1.SAVED_STEP) == EXPECTED[name]["next"]
    batches = iter(loader)
    batches.set_state(EXPECTED[name]["state"])
    assert_same_batch(next(batches), loader.batch(release_1.SAVED_STEP))


@pytest.mark.parametrize("name", ["text", "bad text", "chat", "ids", "megatron", "packed bert"])
def test_prepare_migrates_its_cache(old_cache, name):
    with pytest.raises(jpd.ConfigError, match="lacks a sound copy.*prepare"):
        loader_of(name, cache_dir=old_cache, cache="require")
    prepare(run_of(loader_of(name, cache_dir=old_cache)).settings, None)
    loader = loader_of(name, cache_dir=old_cache, cache="require")
    assert release_1.summary(loader, release_1.SAVED_STEP) == EXPECTED[name]["next"]


@pytest.mark.parametrize("name", ["text", "text in windows", "megatron", "packed source", "packed bert"])
def test_its_runs_can_gain_a_length_and_start_their_next_epoch(old_cache, name):
    loader = loader_of(name, stages=[{"step": release_1.SAVED_STEP, "length": 64}], allow=["restart_epoch"])
    batches = iter(loader)
    batches.set_state(EXPECTED[name]["state"])
    epoch = math.ceil(batches.metrics()["sources"]["data"]["epochs"])
    assert next(batches)["input_ids"].shape == (4, 64)
    rows = len(run_of(loader).sources_at[64][0])
    assert batches.metrics()["sources"]["data"]["epochs"] == pytest.approx(epoch + 4 / rows)


def test_a_large_table_keeps_its_default_window(tmp_path):
    assert release_1.order_of_a_large_table(tmp_path) == EXPECTED["large table"]
