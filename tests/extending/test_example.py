"""The example of docs/guides/extending.md gets all that our own formats and transforms get."""

import importlib
import json
from pathlib import Path

import numpy as np
import pytest

import jax_pretrain_data as jpd
from jax_pretrain_data._src.cli.main import main
from tests.multihost.launcher import launch
from tests.support import ROOT, joined, segments, state_after


def records(*overrides):
    loader = jpd.Loader.from_config("run.yaml", ["epochs=1", *overrides])
    spans = [span for step in range(len(loader)) for row in loader.trace(step) for span in row]
    return sorted((Path(span.file).name, span.record) for span in spans)


def test_it_is_short_and_needs_only_ext(code_blocks):
    assert code_blocks[0].count("\n") < 40 and code_blocks[1].count("\n") < 20
    assert "_src" not in "".join(code_blocks)


def test_every_command_runs(lab, capsys):
    for command in (
        ["prepare", "--shard=0/2"],
        ["prepare"],
        ["inspect"],
        ["verify"],
        ["bench", "--seconds=0.01"],
    ):
        assert main([*command, "--config=run.yaml"]) == 0
    assert main(["show", "--config=run.yaml", "--set=cache=require"]) == 0
    assert "proteins: data/proteins/a.fasta record" in capsys.readouterr().out


def test_the_trainer_gives_the_same_losses_on_two_processes_as_on_one(lab, tmp_path):
    losses = []
    for processes in (1, 2):
        flags = [
            "--config=run.yaml",
            "--steps=3",
            "--layers=1",
            "--width=8",
            f"--metrics_file={processes}.jsonl",
        ]
        launch(ROOT / "scripts/train.py", flags, tmp_path, processes=processes, devices=2 // processes)
        losses.append(
            [json.loads(line)["loss"] for line in Path(f"{processes}.jsonl").read_text().splitlines()]
        )
    assert len(losses[0]) == 3 and losses[1] == pytest.approx(losses[0], rel=1e-4)


@pytest.mark.parametrize("method", ["best_fit", "none", "concat"])
@pytest.mark.parametrize("window", ["null", 9])
def test_splits_and_windows_count_stored_records_and_leave_out_dropped_ones(lab, method, window):
    keys = [
        f"packing.method={method}",
        f"sources.proteins.shuffle_window={window}",
        "sources.proteins.records=[2, 45]",
    ]
    expected = [("a.fasta", n) for n in range(2, 40) if n != 3] + [("b.fa", n) for n in (0, 1, 2, 4)]
    found = records(*keys)
    assert (sorted(set(found)) if method == "concat" else found) == expected


def test_a_bad_record_is_named(lab):
    Path("data/proteins/c.fa").write_text(">fine\nAC\n>empty\n")
    with pytest.raises(jpd.DataError, match=r"c.fa record 1: empty has no sequence"):
        records()


def test_on_its_own_it_is_a_grain_source_with_its_own_cache(lab, tmp_path):
    source = lab.Fasta(path="data/proteins", cache_dir=tmp_path / "own")
    assert (len(source), source[41]["name"]) == (80, "p1")
    assert list((tmp_path / "own").rglob("records/*"))


def test_the_transform_drops_its_share_whatever_the_batch_size(lab):
    small, large = (
        joined(jpd.Loader.from_config("run.yaml", ["epochs=1", f"batch_size={n}"])) for n in (1, 64)
    )
    rows = len(small["kept"])
    assert (small["kept"] == large["kept"][:rows]).all() and small["kept"].mean() == pytest.approx(
        0.9, abs=0.02
    )
    assert not small["loss_weights"][~small["kept"]].any()


def test_preprocessing_depends_on_content_and_its_own_seed_but_not_on_the_run(lab):
    def texts(*overrides):
        return sorted(segments(joined(jpd.Loader.from_config("run.yaml", ["epochs=1", *overrides]))))

    first = texts()
    assert max(map(len, first)) == 101
    Path("data/proteins/a.fasta").rename("data/proteins/z.fasta")
    assert texts("seed=5") == first != texts("sources.proteins.preprocess.0.seed=1")


def test_an_edit_or_a_new_version_builds_the_cache_again_and_a_new_field_is_refused_on_resume(lab):
    state = state_after(jpd.Loader.from_config("run.yaml"), 2)
    for change in ("length=99", "version=2"):
        with pytest.raises(jpd.ConfigError, match="sources.proteins.preprocess: it was"):
            iter(jpd.Loader.from_config("run.yaml", [f"sources.proteins.preprocess.0.{change}"])).set_state(
                state
            )
    for old, new in (('"X" in', '"XX" in'), ("line.strip()", "line.strip().lower()")):
        Path("my_lab.py").write_text(Path("my_lab.py").read_text().replace(old, new))
        importlib.reload(lab)
        with pytest.raises(jpd.ConfigError, match="cache: it is 'require'"):
            jpd.Loader.from_config("run.yaml", ["cache=require"])
        assert np.any(jpd.Loader.from_config("run.yaml").batch(0)["input_ids"])
