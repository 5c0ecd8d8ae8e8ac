"""An export may be the only copy of its data, and holds nothing that was withdrawn."""

import errno
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml

import jax_pretrain_data as jpd
from jax_pretrain_data._src.cli.main import main
from jax_pretrain_data._src.corpus.tokens import cached
from jax_pretrain_data._src.derived import EntryWriter
from jax_pretrain_data._src.derived import cache as cache_folder
from jax_pretrain_data._src.prepare.export_folder import ExportFolder
from tests.prepare.support import entries_in
from tests.prepare.test_export_equals import BEST_FIT, CONCAT, assert_same_steps, export, steps_of
from tests.support import assert_same_batch

SOURCE = {"format": "json", "path": "data"}


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write("data/a.jsonl", [{"text": f"text {n}"} for n in range(40)])


def write(path, records):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))


def export_source(*flags, to="out", **keys):
    return export({"sources": {"s": SOURCE | keys}}, "--workers=1", *flags, to=to)


def all_bytes(folder):
    return b"".join(path.read_bytes() for path in Path(folder).rglob("*") if path.is_file())


def times_in(folder):
    return {path: path.stat().st_mtime_ns for path in Path(folder).rglob("*")}


@pytest.mark.parametrize("packing", [CONCAT, BEST_FIT | {"max_segments": 4}], ids=["concat", "best_fit"])
@pytest.mark.parametrize("seed", range(2))
def test_it_holds_nothing_of_excluded_records_and_yet_no_row_moves(limits, packing, seed):
    limits(export_copy_bytes=100)
    rng, secret, score = np.random.default_rng(seed), 0x5EC2E7, 1234.5678
    excluded = [{"file": f"{n // 30}.jsonl", "record": n % 30} for n in (0, 29, *rng.choice(60, 9).tolist())]
    Path("data/a.jsonl").unlink()
    for file in range(2):
        records = []
        for number in range(30):
            is_secret = {"file": f"{file}.jsonl", "record": number} in excluded
            ids = [secret if is_secret else 1 + number] * int(rng.integers(2, 12))
            cells = {"score": (score if is_secret else 1.0) * rng.choice([-1, 1, 1]).item()}
            cells["site"] = "hush.example" if is_secret else "public"
            kept = {"each": ids} | ({} if packing is CONCAT else {"one": ids[0]})
            records.append({"input_ids": ids, "labels": [-100, *ids[1:]]} | kept | cells)
        write(f"data/{file}.jsonl", records)
    source = SOURCE | {"keep_columns": list(kept), "where": {"score": {"min": 0}, "site": {"not": "spam"}}}
    keys = {"sources": {"s": source | {"exclude": excluded}}, "packing": packing, "tokenizer": None}
    assert export(keys | {"holdout": 0.2}, "--workers=1") == 0
    traces = [np.int32(secret), np.int32(~secret), np.float64(score), np.float64(-score), np.bytes_(b"hush")]
    assert not any(trace.tobytes() in all_bytes("out") for trace in traces)
    expected = steps_of("run.yaml")
    assert all(trace.tobytes() in all_bytes(os.environ["JPD_CACHE_DIR"]) for trace in traces[:2])
    for changes in ([], ["sources.s.exclude=null"]):
        assert_same_steps(steps_of("out/config.yaml", "cache=require", "cache_dir=none", *changes), expected)
    original, exported = jpd.Loader.from_config("run.yaml"), jpd.Loader.from_config("out/config.yaml")
    for one, other in zip(original.validation(), exported.validation(), strict=True):
        assert_same_batch(one, other)


def test_nor_does_it_hold_the_problem_of_an_excluded_bad_record():
    write("data/b.jsonl", [{"input_ids": ["hush"]}, {"input_ids": ["other"]}])
    source = SOURCE | {"exclude": [{"file": "b.jsonl", "record": 0}], "allow": ["missing_columns"]}
    assert export({"sources": {"s": source}, "bad_records": "mask"}, "--workers=1") == 0
    assert b"hush" not in all_bytes("out")
    assert_same_steps(steps_of("out/config.yaml"), steps_of("run.yaml"))


def test_it_holds_nothing_of_a_file_that_was_removed_after_a_first_attempt():
    write("data/b.jsonl", [{"text": "PRIVATE"}])
    write("data/c.jsonl", [{"text": None}])
    private = "PRIVATE".encode("utf-16-le")
    assert export_source() == 1 and private in all_bytes("out")
    tokens = next(Path("out").glob("s/*/tokens"))
    (tokens / f".x.{'0' * 32}.elsewhere.partial").write_bytes(private)  # as a killed worker leaves it
    for name in "bc":
        Path(f"data/{name}.jsonl").unlink()
    assert export_source() == 0 and private not in all_bytes("out")


@pytest.mark.parametrize("step", ["write_draft", "publish", "delete_undescribed"])
@pytest.mark.parametrize("has_other_data", [False, True])
def test_of_two_that_race_each_that_reports_success_can_be_read(tmp_path, monkeypatch, step, has_other_data):
    """The second host does its whole export just before one `step` of the first."""
    shutil.copytree("data", "other/data")
    if has_other_data:
        write("other/data/a.jsonl", [{"text": f"other {n}"} for n in range(40)])
    statuses, usual = {}, getattr(ExportFolder, step)

    def after_the_other(*given):
        monkeypatch.setattr(ExportFolder, step, usual)
        with monkeypatch.context() as patch:
            patch.chdir("other" if has_other_data else ".")
            statuses[Path.cwd()] = export_source(to=tmp_path / "out")
        return usual(*given)

    monkeypatch.setattr(ExportFolder, step, after_the_other)
    status = export_source(to=tmp_path / "out")
    assert sorted([status, *statuses.values()]) == [0, has_other_data]
    monkeypatch.chdir(tmp_path if status == 0 else "other")
    assert_same_steps(steps_of(tmp_path / "out/config.yaml", "cache=require"), steps_of("run.yaml"))
    description = json.loads((tmp_path / "out/s/source.json").read_text())
    assert {*entries_in(tmp_path / "out/s")} == {
        "source.json",
        *description["sizes"],
        *description["indexes"],
    }


def test_nothing_writes_into_a_finished_one_or_deletes_from_it(capsys):
    assert export_source() == 0
    Path("out/s/notes.txt").write_text("the user's own")
    before = times_in("out")
    assert export_source("--workers=2") == 0
    write("data/b.jsonl", [{"text": "more"}])
    assert export_source() == export_source("--set=seed=1") == 1
    assert capsys.readouterr().err.count("is never replaced") == 2
    assert main(["prepare", "--config=run.yaml", "--workers=1"]) == 0
    Path("link").symlink_to("out/s")
    for cache_dir in ("out/s", "link"):
        flags = ["--config=out/config.yaml", f"--set=cache_dir={cache_dir}"]
        assert main(["cache", *flags, "--prune", "--days=0", "--yes"]) == 1
        flags[0] = "--config=run.yaml"
        assert main(["prepare", *flags, "--workers=1", "--set=cache=rebuild"]) == 1
        assert capsys.readouterr().err.count("is part of an export") == 2
    assert times_in("out") == before


@pytest.mark.parametrize(
    ("path", "to", "is_refused"),
    [
        ("data/", "data/out", True),
        ("data/**/*.json*", "data/deep/out", True),
        ("*/*.json*", "out", True),
        ("data", "link/out", True),
        ("link", "data/out", True),
        ("data", "elsewhere/out", True),
        ("files.list", "data/out", True),
        ("data/*.jsonl", "data/out", False),
        ("data/**/a.*l", "data/out", False),
        ("data", "data-out", False),
    ],
)
def test_a_folder_is_refused_if_a_source_would_read_it(capsys, path, to, is_refused):
    Path("link").symlink_to("data")
    Path("files.list").write_text("data")
    if "elsewhere" in to:
        write("elsewhere/b.jsonl", [{"text": "linked"}])
        Path("data/more").symlink_to("../elsewhere")
    if path.startswith("*"):
        Path("link").unlink()
    assert export_source(path=path, to=to) == is_refused
    assert ("lies in the folder of source 's'" in capsys.readouterr().err) == is_refused != Path(to).exists()


def test_whole_paths_in_exclude_hold_from_any_working_directory(monkeypatch):
    entries = [{"file": os.path.abspath("data/a.jsonl"), "record": record} for record in (1, 2)]
    assert export_source(exclude=entries[:1]) == 0
    more = f"sources.s.exclude={json.dumps(entries)}"
    expected = steps_of("run.yaml"), steps_of("run.yaml", more)
    monkeypatch.chdir("out")
    assert_same_steps(steps_of("config.yaml"), expected[0])
    assert_same_steps(steps_of("config.yaml", more), expected[1])


def test_a_full_disk_is_blamed_on_the_export(monkeypatch, capsys):
    def full(*given):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(EntryWriter, "write", full)
    assert export_source() == 1
    assert "--export: cannot write" in (error := capsys.readouterr().err) and "cache_dir" not in error


def test_it_outlives_the_layout_of_the_cache_and_the_version_of_its_tokens(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(cache_folder, "FORMAT", "v0")
        patch.setattr(cached, "_VERSION", 0)
        assert (
            export_source(
                "--set=holdout=0.1", packing={"method": "best_fit"}, where={"text": {"not": "text 3"}}
            )
            == 0
        )
    expected = steps_of("run.yaml", "holdout=0.1")
    shutil.rmtree("data")
    for mode in ("require", "auto"):
        assert_same_steps(steps_of("out/config.yaml", f"cache={mode}", "cache_dir=run.yaml/no"), expected)


def test_holdout_may_be_added_later():
    assert export_source() == 0
    expected = steps_of("run.yaml", "holdout=0.3")
    assert expected[1] != steps_of("run.yaml")[1]
    shutil.rmtree("data")
    assert_same_steps(steps_of("out/config.yaml", "holdout=0.3"), expected)


def test_its_config_has_room_for_the_ids_that_preprocess_named():
    fim = {"kind": "fill_in_middle", "rate": 1, "prefix": 300, "suffix": 301, "middle": 302}
    assert export_source(preprocess=[fim]) == 0
    assert yaml.safe_load(Path("out/config.yaml").read_text())["vocab_size"] == 303
    assert export_source(preprocess=[fim]) == 0


@pytest.mark.parametrize(
    ("record", "keys", "lost"),
    [
        ({"input_ids": [1, 2], "labels": [-100, 2]}, {}, "labels"),
        ({"input_ids": [1, 2], "token_type_ids": [0, 1]}, {}, "token_type_ids"),
        ({"input_ids": [1, 2], "w": [3, 4]}, {"keep_columns": ["w"]}, "w"),
    ],
)
def test_a_megatron_corpus_is_refused_if_it_would_lose_anything(capsys, record, keys, lost):
    write("data/a.jsonl", [record] * 20)
    config = {"sources": {"s": SOURCE | keys}, "packing": CONCAT, "batch_size": 1}
    Path("run.yaml").write_text(yaml.safe_dump(config))
    command = ["prepare", "--config=run.yaml", "--workers=1", "--output=corpus"]
    assert main(command) == 1 and not Path("corpus.bin").exists()
    assert f"'{lost}'. Use --export" in capsys.readouterr().err
    assert main([*command, "--set=allow=[dropped_labels]"]) == 0
    assert jpd.sources.Megatron(path="corpus")[0]["input_ids"].tolist() == [1, 2]
