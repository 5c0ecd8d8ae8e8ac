import contextlib
import json
import os
import shutil
import time

import pytest

import jax_pretrain_data as jpd
from jax_pretrain_data._src.cli.main import main
from tests import release_2
from tests.prepare.support import entries_in, write_run


@pytest.fixture
def configs(tmp_path, cache_dir):
    """Two prepared runs with different tokenizers, whose entries are ten days old."""
    flags = []
    for name, eos_id in (("one", 0), ("other", 1)):
        (tmp_path / name).mkdir()
        flags.append(write_run(tmp_path / name, tokenizer={"path": "bytes", "eos_id": eos_id}))
        assert main(["prepare", flags[-1]]) == 0
    for path in cache_dir.rglob("*"):
        os.utime(path, (0, time.time() - 10 * 86400))
    return flags


def listed(capsys, *arguments):
    capsys.readouterr()
    assert main(["cache", *arguments, "--json"]) == 0
    return json.loads(capsys.readouterr().out)["entries"]


def test_it_lists_size_age_origin_and_need(configs, cache_dir, tmp_path, capsys):
    entries = listed(capsys, configs[0])
    assert sorted(entry["bytes"] for entry in entries) == sorted(map(len, entries_in(cache_dir).values()))
    assert {round(entry["days"]) for entry in entries} == {10}
    needed = {entry["origin"]: entry["needed"] for entry in entries if entry["kind"] == "tokens"}
    assert needed[f"{tmp_path}/one/web/0.jsonl"] and not needed[f"{tmp_path}/other/web/0.jsonl"]
    assert main(["cache", configs[0]]) == 0 and "Needed:" in capsys.readouterr().out


def test_it_deletes_only_old_entries_that_no_config_needs_and_only_when_told(configs, cache_dir, capsys):
    entry = next(cache_dir.glob("*/tokens/*"))
    strangers = [
        cache_dir / "notes.txt",
        entry.with_name("0" * 32),
        entry.parent / "export" / entry.name,
    ]
    for path in strangers:
        path.parent.mkdir(exist_ok=True)
        shutil.copy2(entry, path)
    older = shutil.copytree(entry.parent.parent, cache_dir / "v0", ignore=shutil.ignore_patterns("export"))
    before = entries_in(cache_dir)
    listed(capsys, configs[0], "--prune", "--days=1")
    listed(capsys, configs[0], "--prune", "--days=11", "--yes")
    assert main(["cache", configs[0], "--yes"]) == main(["cache", configs[0], "--prune", "--yes"]) == 1
    assert entries_in(cache_dir) == before
    listed(capsys, *configs, "--prune", "--days=0", "--yes")
    assert {name for name in before.keys() - entries_in(cache_dir).keys() if name[:3] != "v0/"} == set()
    assert list(entries_in(older)) == [f"tokens/{'0' * 32}"]
    listed(capsys, configs[0], "--prune", "--days=9", "--yes")
    assert all(path.exists() for path in strangers)
    assert main(["verify", configs[0], "--set=cache=require"]) == 0
    assert all(entry["needed"] for entry in listed(capsys, configs[0]))
    assert main(["cache", *configs, "--prune", "--days=0"]) == 1
    assert "is not fully prepared" in capsys.readouterr().err


@pytest.mark.parametrize("holdout", [None, 0.5])
def test_pruning_keeps_all_that_prepare_builds(tmp_path, cache_dir, monkeypatch, holdout):
    """Between them, these runs have every format and key that leaves an entry."""
    monkeypatch.chdir(tmp_path)
    release_2.write_data(tmp_path)
    flags = []
    for number, name in enumerate(release_2.RUNS):
        keys = release_2.config(name) | release_2.UPGRADES.get(name, {}) | {"holdout": holdout}
        (tmp_path / f"{number}.yaml").write_text(json.dumps(keys))
        flags.append(f"--config={number}.yaml")
        assert main(["prepare", flags[-1], "--workers=1"]) == 0
    built = entries_in(cache_dir).keys()
    assert main(["cache", *flags, "--prune", "--days=0", "--yes"]) == 0
    assert entries_in(cache_dir).keys() == built


@pytest.mark.parametrize(("holdout", "has_any"), [(0.05, True), (1e-9, False)])
def test_prepare_builds_the_validation_set_if_there_is_one(tmp_path, holdout, has_any):
    assert main(["prepare", write_run(tmp_path, holdout=holdout), "--workers=1"]) == 0
    loader = jpd.Loader.from_config(tmp_path / "run.yaml", ["cache=require"])
    with contextlib.nullcontext() if has_any else pytest.raises(jpd.ConfigError, match="no record is held"):
        assert loader.validation().batch(0)
