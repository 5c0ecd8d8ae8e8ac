import json
import os
import shutil

import numpy as np
import pytest
import yaml

import jax_pretrain_data as jpd
from jax_pretrain_data._src.cli.main import main
from jax_pretrain_data._src.corpus import encoding as tokenising
from jax_pretrain_data._src.storage.local import LocalFile
from tests.corpus.support import as_if_large, assert_same_run, loader, random_files, write_source
from tests.support import assert_same_batch

LONGER = {"packing": {"max_length": 32}, "stages": [{"step": 2, "length": 32}], "allow": ["restart_epoch"]}


@pytest.fixture(params=["<u2", "json"])
def sources(request, tmp_path):
    rng = np.random.default_rng(0)
    files = [[rng.integers(1, 999, rng.integers(1, 40)) for _ in range(20)] for _ in range(5)]
    with as_if_large():
        yield {"a": write_source(tmp_path / "data", request.param, files)}


@pytest.fixture
def files_read(monkeypatch):
    paths, fetch = set(), LocalFile._fetch
    monkeypatch.setattr(LocalFile, "_fetch", lambda file, *rest: paths.add(file.path) or fetch(file, *rest))
    return paths


def state_at(run, step):
    batches = iter(run)
    batches._step = step
    return batches.get_state()


@pytest.mark.parametrize("method", ["concat", "best_fit", "none"])
@pytest.mark.parametrize("keys", [{}, LONGER])
def test_a_start_and_a_resume_open_no_data_file_and_no_token_cache(sources, files_read, method, keys):
    state = state_at(loader(sources, method, **keys), 3)
    files_read.clear()
    batches = iter(loader(sources, method, cache="require", **keys))
    batches.set_state(state)
    assert batches.get_state() == state
    assert {path.split("/")[-2] for path in files_read} - {"plan", "unpacked"} == {"manifest"}


@pytest.mark.parametrize("recipe", ["bert_mlperf", "image_text", "megatron_blend", "sft"])
def test_nor_do_other_formats_sample_their_files_again(checkout, monkeypatch, recipe):
    state = state_at(jpd.Loader.from_config(f"configs/{recipe}.yaml"), 1)
    monkeypatch.delattr("jax_pretrain_data._src.storage.file.File._samples")
    assert state_at(jpd.Loader.from_config(f"configs/{recipe}.yaml"), 1) == state


@pytest.mark.parametrize("change", ["Added", "Removed", "Changed", "Changed in disguise"])
def test_a_file_that_differs_is_named(sources, tmp_path, caplog, change):
    caplog.set_level("INFO", "jax_pretrain_data")
    loader(sources := {"a": sources["a"] | {"allow": ["duplicate_files"]}})
    own = sorted((tmp_path / "data").glob("3.*"))
    for path in own:
        if change == "Added":
            shutil.copy(path, path.with_stem("31"))
        elif change == "Removed":
            path.unlink()
    if change.startswith("Changed"):
        status, content = own[0].stat(), bytearray(own[0].read_bytes())
        content[15] = 1 if own[0].suffix == ".bin" else ord("1") + (content[15] == ord("1"))
        content[14] ^= own[0].suffix == ".bin"
        own[0].write_bytes(content)
        if change.endswith("disguise"):
            os.utime(own[0], ns=(status.st_atime_ns, status.st_mtime_ns))
    named = f"{change.replace('in disguise', 'or copied')}: {tmp_path}/data/3"
    with pytest.raises(jpd.ConfigError, match=f"not those that were prepared. {named}"):
        loader(sources, cache="require")
    assert_same_run(loader(sources), loader(sources, cache_dir=tmp_path / "fresh"))
    assert named in caplog.text


def test_data_that_was_touched_or_moved_still_serves(sources, tmp_path, caplog):
    expected = loader(sources, "best_fit").batch(0)
    for path in (tmp_path / "data").iterdir():
        path.chmod(0o444)
    assert_same_batch(loader(sources, "best_fit", cache="require").batch(0), expected)
    assert not caplog.text
    sources["a"]["path"] = (tmp_path / "data").rename(tmp_path / "moved")
    assert_same_batch(loader(sources, "best_fit", cache="require").batch(0), expected)
    assert "has no manifest" in caplog.text


def test_data_that_was_never_prepared_is_refused(sources):
    with pytest.raises(jpd.ConfigError, match="lacks a sound copy"):
        loader(sources, cache="require")


@pytest.mark.parametrize("method", ["concat", "best_fit", "none"])
def test_damage_never_gives_a_wrong_row(sources, cache_dir, method):
    def epoch(**keys):
        return list(loader(sources, method, epochs=1, threads=0, batch_size=64, **keys))

    expected, rng, refusals = epoch(), np.random.default_rng(0), 0
    entries = {path: path.read_bytes() for path in sorted(cache_dir.glob("*/*/*"))}
    kinds = sorted({path.parent.name for path in entries} - {"index"})
    for trial in range(36):
        own = [path for path in entries if path.parent.name == kinds[trial % len(kinds)]]
        path = own[rng.integers(len(own))]
        content = bytearray(entries[path])
        at = rng.integers(len(content))
        content[at : at + 4] = rng.bytes(len(content[at : at + 4]))
        path.write_bytes(content[:at] if trial % 5 == 0 else content)
        try:
            runs = [epoch(cache="require")]
        except jpd.ConfigError as error:
            assert f"Delete {path}" in str(error)
            runs, refusals = [], refusals + 1
        for run in (*runs, epoch()):
            for actual, batch in zip(run, expected, strict=True):
                assert_same_batch(actual, batch)
        path.write_bytes(entries[path])
    assert refusals > 15


def test_a_damaged_page_of_megatrons_index_is_named(tmp_path):
    documents = [[7] * (1 + number % 9) for number in range(6000)]
    with as_if_large(page=256):
        source = {"a": write_source(tmp_path, "<u2", [documents])}
        loader(source)
        status, content = (tmp_path / "0.idx").stat(), bytearray((tmp_path / "0.idx").read_bytes())
        content[10_034:10_042] = content[10_038:10_042] + content[10_034:10_038]  # between the samples
        (tmp_path / "0.idx").write_bytes(content)
        os.utime(tmp_path / "0.idx", ns=(status.st_atime_ns, status.st_mtime_ns))
        with pytest.raises(jpd.DataError, match="0.idx: the lengths from byte 9,250 are not those"):
            list(loader(source, epochs=1, batch_size=512))


def test_prepare_builds_again_whatever_has_been_deleted(sources, cache_dir, tmp_path):
    packing = {"method": "best_fit", "length": 16, "overlong": "split"}
    (tmp_path / "run.yaml").write_text(
        yaml.safe_dump({"sources": sources, "packing": packing, "batch_size": 8})
    )
    assert main(["prepare", f"--config={tmp_path}/run.yaml"]) == 0

    def stored():  # A manifest names the times of other entries.
        return {path: path.parent.name == "manifest" or path.read_bytes() for path in cache_dir.glob("*/*/*")}

    entries = stored()
    for kind in {path.parent for path in entries}:
        shutil.rmtree(kind)
        assert main(["prepare", f"--config={tmp_path}/run.yaml"]) == 0
        assert stored() == entries


def test_a_lost_token_cache_must_come_out_as_the_manifest_knows_it(tmp_path, cache_dir, monkeypatch):
    source = {"a": write_source(tmp_path, "json", random_files(np.random.default_rng(0), 1))}
    loader(source)
    shutil.rmtree(next(cache_dir.glob("*/tokens")))
    encode = tokenising.encode_records
    monkeypatch.setattr(tokenising, "encode_records", lambda records, *rest: encode(records[::-1], *rest))
    with pytest.raises(jpd.DataError, match="came out differently when built again"):
        loader(source).batch(0)


def test_masked_records_are_reported_without_opening_their_files(tmp_path, files_read, caplog):
    for number in range(3):
        (tmp_path / f"{number}.jsonl").write_text(
            "\n".join([json.dumps({"input_ids": [number]}), "oops"] * 5000)
        )
    source = {"a": {"format": "json", "path": tmp_path}}
    with as_if_large(page=256):
        loader(source, bad_records="mask")
        files_read.clear()
        caplog.clear()
        assert iter(loader(source, bad_records="mask")).metrics()["bad_records"] == 15_000
        assert len(files_read) == 1 and "0.jsonl line 40" in caplog.text and "15,000 bad" in caplog.text
        batch = loader(source, "none", bad_records="mask", shuffle=False, batch_size=30_000).batch(0)
    assert batch["row_mask"].tolist() == [True, False] * 15_000


def test_inspects_estimate_of_the_cache_is_close(tmp_path, cache_dir, capsys):
    documents = [np.arange(1 + number % 300) for number in range(3000)]
    keys = {"sources": {"a": write_source(tmp_path / "data", "json", [documents])}, "batch_size": 64}
    keys["packing"] = {"method": "best_fit", "length": 512}
    (tmp_path / "run.yaml").write_text(yaml.safe_dump(keys))
    assert main(["inspect", f"--config={tmp_path}/run.yaml", "--hosts=4", "--json"]) == 0
    costs = json.loads(capsys.readouterr().out)["costs"]
    assert costs["cache_bytes"] == pytest.approx(
        sum(path.stat().st_size for path in cache_dir.glob("*/*/*")), rel=0.1
    )
    assert costs["step_requests"] == pytest.approx(16 * 2 * 512 / 150, rel=0.05)
