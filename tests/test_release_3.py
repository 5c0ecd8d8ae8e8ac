"""What users stored with release 3 opens, and gives the batches that it gave then."""

import json
import shutil

import pytest

import jax_pretrain_data as jpd
from jax_pretrain_data._src.corpus.tokens import cached
from tests import release_3
from tests.test_release_2 import assert_same_run

EXPECTED = json.loads((release_3.STORED / "expected.json").read_text())


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    release_3.write_data(folder := tmp_path_factory.mktemp("data"))
    return folder


@pytest.mark.parametrize("name", release_3.RUNS)
def test_its_runs_give_the_same_batches_and_its_states_resume(data, monkeypatch, name):
    monkeypatch.chdir(data)
    assert_same_run(jpd.Loader(**release_3.config(name)), EXPECTED[name])


@pytest.mark.parametrize("name", ["export", "export_arrays"])
def test_its_exports_stand_alone_when_the_cache_has_moved_on(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(cached, "_VERSION", cached._VERSION + 1)
    folder = shutil.copytree(release_3.STORED / name, tmp_path / "export")
    assert_same_run(jpd.Loader.from_config(folder / "config.yaml", ["cache=require"]), EXPECTED[name])
