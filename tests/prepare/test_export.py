import json
import re
import shutil

import pytest
import yaml

import jax_pretrain_data as jpd
from jax_pretrain_data._src.cli.main import main
from jax_pretrain_data._src.corpus.tokens import cached as tokenising
from jax_pretrain_data._src.derived import FORMAT
from jax_pretrain_data._src.prepare import export
from jax_pretrain_data._src.prepare.runners import Processes
from tests.prepare.support import entries_in
from tests.support import ROOT, assert_same_batch, state_after, write_corpus


@pytest.fixture
def config(tmp_path):
    (tmp_path / "raw").mkdir()
    for number in range(3):
        records = [
            {"body": "ab"[n % 2] * (n + number + 1), "score": n % 5, "lang": "no", "w": n} for n in range(20)
        ]
        (tmp_path / f"raw/{number}.jsonl").write_text("".join(json.dumps(one) + "\n" for one in records))
    (tmp_path / "raw/takedowns.list").write_text('{"file": "1.jsonl", "record": 3}')
    source = {
        "format": "json",
        "path": f"{tmp_path}/raw/*.jsonl",
        "columns": {"text": "body"},
        "keep_columns": ["w"],
    }
    source |= {
        "where": {"score": {"min": 2}, "lang": ["no", "1e5"]},
        "fraction": [0, 0.5],
        "sample": [0, 0.9],
    }
    keys = {
        "sources": {"web/edu": source | {"exclude": f"{tmp_path}/raw/takedowns.list"}},
        "tokenizer": {"path": "bytes"},
        "packing": {"method": "best_fit", "length": 32, "max_segments": 4},
        "storage": {"access_key_id": "hush", "secret_access_key": "hush"},
        "batch_size": 4,
    }
    (tmp_path / "run.yaml").write_text(yaml.safe_dump(keys).replace("1e5", "'1e5'"))
    return tmp_path / "run.yaml"


def run_export(config, *flags):
    return main(["prepare", f"--config={config}", f"--export={config.parent}/out", *flags])


def test_tokens_are_stored_once_and_selections_stay_keys(config, tmp_path, cache_dir, monkeypatch):
    monkeypatch.setattr(Processes, "least_worth_sharing", 0)
    assert run_export(config, "--workers=2") == 0
    assert not entries_in(cache_dir) and "hush" not in (tmp_path / "out/config.yaml").read_text()
    changes = [
        [],
        ["sources.web/edu.where={score: 1}", "sources.web/edu.fraction=[0.5, 1]", "packing.length=64"],
    ]
    expected = [jpd.Loader.from_config(config, [*one, f"cache_dir={tmp_path}/other"]) for one in changes]
    expected = [(loader.batch(3), loader.trace(3), state_after(loader, 2)) for loader in expected]
    shutil.rmtree(tmp_path / "raw")
    for change, mode, (batch, trace, state) in zip(changes, ("require", "rebuild"), expected, strict=True):
        loader = jpd.Loader.from_config(tmp_path / "out/config.yaml", [*change, f"cache={mode}"])
        assert_same_batch(loader.batch(3), batch)
        assert (loader.trace(3), state_after(loader, 2)) == (trace, state)
    for change, message in [
        ("sources.web/edu.where={w: 1}", "where.w: the export holds only .* lang, score"),
        ("sources.web/edu.columns={text: w}", "columns: an export's tokens are already made"),
        ("tokenizer.eos_id=1", "tokenizer: source 'web/edu' was tokenised with another"),
        (f"sources.web/edu.path={tmp_path}/out", "is a whole export"),
    ]:
        with pytest.raises(jpd.ConfigError, match=message):
            jpd.Loader.from_config(tmp_path / "out/config.yaml", [change])


def test_sound_entries_of_the_cache_are_copied_and_damaged_ones_built(
    config, tmp_path, cache_dir, monkeypatch
):
    (tmp_path / "raw/takedowns.list").write_text("")
    assert main(["prepare", f"--config={config}"]) == 0
    sound = entries_in(cache_dir / FORMAT / "tokens")
    damaged = next(cache_dir.glob("*/tokens/*"))
    damaged.write_bytes(b"x" + damaged.read_bytes()[1:])
    built, build = [], tokenising._TokenWriter.build
    monkeypatch.setattr(tokenising._TokenWriter, "build", lambda *given: built.append(1) or build(*given))
    assert run_export(config) == 0
    assert entries_in(tmp_path / "out/web_edu" / FORMAT / "tokens") == sound and len(built) == 1


def test_a_half_written_export_is_refused_and_then_finished(config, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(export, "describe", lambda *given: 1 / 0)
        run_export(config)
    with pytest.raises(jpd.ConfigError, match="the export did not finish"):
        len(jpd.sources.Prepared(path=tmp_path / "out/web_edu"))
    assert not (tmp_path / "out/config.yaml").exists()
    assert run_export(config) == 0
    whole = entries_in(tmp_path / "out")
    assert run_export(config) == 0 and entries_in(tmp_path / "out") == whole
    assert len(jpd.sources.Prepared(path=tmp_path / "out/web_edu")) == 60


def test_a_folder_with_other_files_is_refused(config, tmp_path, capsys):
    assert main(["prepare", f"--config={config}", f"--export={tmp_path}/raw"]) == 1
    assert "already holds other files" in capsys.readouterr().err


def test_a_missing_or_damaged_file_is_named_unless_it_can_be_built_again(config, tmp_path):
    assert run_export(config, "--set=holdout=0.1") == 0
    expected = jpd.Loader.from_config(config, ["holdout=0.1"]).batch(0)
    indexes = json.loads((tmp_path / "out/web_edu/source.json").read_text())["indexes"]
    assert {path.split("/")[1] for path in indexes} >= {"manifest", "selection", "plan", "pieces"}
    for name, content in entries_in(tmp_path / "out/web_edu").items():
        path = tmp_path / "out/web_edu" / name
        is_read = name in indexes or name == "source.json"
        for damaged in [content[:-1], *([bytes([content[0] ^ 1]) + content[1:]] if is_read else [])]:
            path.write_bytes(damaged)
            if name in indexes:
                loader = jpd.Loader.from_config(tmp_path / "out/config.yaml", ["cache=require"])
                assert_same_batch(loader.batch(0), expected)
            else:
                with pytest.raises(jpd.DataError, match=f"{path}.* Copy the export again"):
                    jpd.Loader.from_config(tmp_path / "out/config.yaml")
        path.write_bytes(content)


def test_the_reader_in_the_docs_gives_the_tokens_and_labels(tmp_path):
    records = [{"input_ids": ids, "labels": ids} for ids in (list(range(700)), [4])]
    records.append({"input_ids": [5, 6, 7], "labels": [-100, 6, 7]})
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    sources = {"a": {"format": "json", "path": f"{tmp_path}/a.jsonl"}}
    sources["a"]["exclude"] = [{"file": "a.jsonl", "record": 1}]
    sources["b"] = {"format": "megatron", "path": write_corpus(tmp_path / "b", [[1, 2], [], [3]])}
    keys = {"sources": sources, "packing": {"method": "concat", "length": 4}, "batch_size": 1}
    (tmp_path / "run.yaml").write_text(yaml.safe_dump(keys))
    assert run_export(tmp_path / "run.yaml") == 0
    names = {}
    exec(
        re.search(r"```python\n(.*?)```", (ROOT / "docs/reference/export.md").read_text(), re.DOTALL)[1],
        names,
    )
    read = {
        name: [[part.tolist() for part in one] for one in names["records"](tmp_path / "out" / name)]
        for name in "ab"
    }
    assert read["a"] == [[list(range(700)), [True] * 700], [[5, 6, 7], [False, True, True]]]
    assert [ids for ids, _ in read["b"]] == [[1, 2], [], [3]]


def test_sources_that_stay_behind_are_listed(checkout, tmp_path, capsys):
    keys = yaml.safe_load((checkout / "configs/bert_mlperf.yaml").read_text())
    (tmp_path / "run.yaml").write_text(yaml.safe_dump(keys))
    assert run_export(tmp_path / "run.yaml") == 1 and "no source of this config" in capsys.readouterr().err
    (tmp_path / "a.txt").write_text("a")
    keys = {
        "sources": {
            "bert": next(iter(keys["sources"].values())),
            "a": {"format": "text", "path": f"{tmp_path}/a.txt"},
        }
    }
    keys |= {"tokenizer": {"path": "bytes"}, "packing": {"method": "none", "length": 512}, "batch_size": 2}
    keys["transforms"] = [{"kind": "mask_tokens", "vocab_size": 50_000}]
    (tmp_path / "run.yaml").write_text(yaml.safe_dump(keys))
    assert run_export(tmp_path / "run.yaml") == 0 and "bert: not exported" in capsys.readouterr().out
    assert jpd.Loader.from_config(tmp_path / "out/config.yaml", ["cache=require"]).batch(0)
