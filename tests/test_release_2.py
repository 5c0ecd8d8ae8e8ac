"""What users stored with release 2 opens, and gives the batches that it gave then."""

import json

import pytest

import jax_pretrain_data as jpd
from tests import release_2
from tests.support import assert_same_batch

EXPECTED = json.loads((release_2.STORED / "expected.json").read_text())
# The changelog's upgrade steps, for the runs that need any.
UPGRADES = {
    "sample": {"allow": ["split_by_place"]},
    "length stages": {"allow": ["restart_epoch"]},
    "export": {"allow": ["restart_epoch"]},
}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    release_2.write_data(folder := tmp_path_factory.mktemp("data"))
    return folder


def assert_same_run(loader, expected):
    assert release_2.summary(loader) == expected["batches"]
    batches = iter(loader)
    batches.set_state(expected["state"])
    assert_same_batch(next(batches), loader.batch(release_2.SAVED_STEP))


@pytest.mark.parametrize("name", release_2.RUNS)
def test_its_runs_give_the_same_batches_and_its_states_resume(data, monkeypatch, name):
    monkeypatch.chdir(data)
    assert_same_run(jpd.Loader(**release_2.config(name) | UPGRADES.get(name, {})), EXPECTED[name])


def test_its_export_stands_alone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    loader = jpd.Loader.from_config(release_2.STORED / "export" / "config.yaml", ["cache=require"])
    assert_same_run(loader, EXPECTED["export"])
