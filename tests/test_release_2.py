"""What users stored with release 2 opens, and gives the batches that it gave then."""

import json
import shutil

import pytest
import yaml

import jax_pretrain_data as jpd
from jax_pretrain_data._src.cli.main import main
from jax_pretrain_data._src.corpus.tokens import cached
from tests import release_2
from tests.prepare.support import entries_in
from tests.support import assert_same_batch

EXPECTED = json.loads((release_2.STORED / "expected.json").read_text())


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    release_2.write_data(folder := tmp_path_factory.mktemp("data"))
    return folder


def assert_same_run(loader, expected):
    assert release_2.summary(loader) == expected["batches"]
    if "validation" in expected:
        assert release_2.summary(loader.validation()) == expected["validation"]
    batches = iter(loader)
    batches.set_state(expected["state"])
    assert_same_batch(next(batches), loader.batch(release_2.SAVED_STEP))


@pytest.mark.parametrize("name", release_2.RUNS)
def test_its_runs_give_the_same_batches_and_its_states_resume(data, monkeypatch, name):
    monkeypatch.chdir(data)
    assert_same_run(jpd.Loader(**release_2.config(name) | release_2.UPGRADES.get(name, {})), EXPECTED[name])


@pytest.fixture
def export(tmp_path, monkeypatch):
    """A copy of its export, which nothing may change, and a token cache of a later version."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(cached, "_VERSION", cached._VERSION + 1)
    folder = shutil.copytree(release_2.STORED / "export", tmp_path / "export")
    yield folder
    assert entries_in(folder / "data_0") == entries_in(release_2.STORED / "export" / "data_0")


@pytest.mark.parametrize("mode", ["auto", "require"])
@pytest.mark.parametrize("cache_dir", ["cache", "export/config.yaml/unwritable"])
def test_its_export_stands_alone(export, mode, cache_dir):
    loader = jpd.Loader.from_config(export / "config.yaml", [f"cache={mode}", f"cache_dir={cache_dir}"])
    assert_same_run(loader, EXPECTED["export"])


def test_no_later_check_refuses_the_config_of_its_export(export):
    keys = yaml.safe_load((export / "config.yaml").read_text())
    keys["sources"]["data/0"] |= {"sample": [0.1, 0.9], "storage": {"mmap": False}}
    keys |= {"storage": {"mmap": False}, "weights": {"data/0": 1, "data/1": 1}}
    keys["stages"][0]["weights"] = {"data/1": 1}
    (export / "config.yaml").write_text(yaml.safe_dump(keys))
    loader = jpd.Loader.from_config(export / "config.yaml")
    assert [{*loader.batch(step)["source_ids"].tolist()} for step in (0, 8)] == [{0, 1}, {1}]


def test_the_labels_of_its_export_are_not_dropped_unasked(export, capsys):
    assert main(["prepare", f"--config={export}/config.yaml", "--workers=1", "--output=corpus"]) == 1
    assert "source 'data/1' would lose 'labels'" in capsys.readouterr().err


def test_only_stored_ids_of_its_export_can_be_held_out(export, data):
    def held_out(source):
        keys = {"packing": {"method": "none", "length": 512}, "batch_size": 24, "holdout": 0.65}
        return jpd.Loader(sources={"s": source}, **keys).validation().batch(0)

    original = release_2.RUNS["numpy"]["sources"]["data/0"]
    expected = held_out(original | {"path": data / original["path"]})
    assert_same_batch(held_out({"format": "prepared", "path": export / "data_2"}), expected)
    for name in ("data_0", "data_1"):
        with pytest.raises(jpd.ConfigError, match="holdout: .* format 1 has only its tokens"):
            held_out({"format": "prepared", "path": export / name})
