"""The benchmarks compare like with like, and the docs show what they measured."""

import itertools
import json
import re
import shutil
import subprocess
import sys
import types
import xml.etree.ElementTree as ElementTree

import numpy as np
import pytest

import jax_pretrain_data as jpd
from benchmarks import SECTIONS, beside, corpora, gpt, numpy_peers, page, peer_run, tables, timing, venvs
from benchmarks.harness import Worker, WorkerError
from benchmarks.tasks import Rate, Size, Task
from samples import bert
from tests.support import ROOT

README = "# Title\n\n## Speed\n\nStale figures.\n\n## Limits\n\nSome.\n"
QUICK = Size(share=1, seconds=0.01, rounds=3)


def rate(name, value, target=None, **setting):
    measured = {"rate": value, "rounds": [value / 2, value]}
    return {"name": name, "gives": "rows", "setting": setting, "target": target, **measured}


def section(task_name, ours, peers, figures=()):
    task = {"name": task_name, "unit": "rows/s", "headline": True, "ours": rate("ours", ours), "peers": peers}
    return {
        "method": f"How {task_name} is measured.",
        "release": "0.2.0",
        "machine": "2 cores",
        "versions": {"olmo": {"ai2-olmo-core": "3.0.0"}},
        "tasks": [task | {"references": [rate("A limit", 10 * ours)]}],
        "figures": list(figures),
    }


@pytest.fixture
def root(tmp_path):
    (tmp_path / "docs").mkdir()
    (tmp_path / "README.md").write_text(README)
    return tmp_path


def test_the_readme_page_and_chart_give_the_ratio_to_the_strongest_peer(root):
    peers = [
        rate("Weak", 10, target=100),
        rate("Strong <b>", 200, workers=2) | {"gives": "ids", "tokenizers": "0.23"},
    ]
    start = {"name": "Start", "value": 2.5, "unit": "s", "at_least": None, "at_most": 2, "headline": True}
    page.publish(root, {"gpt": section("Rows", 600, peers, [start])})

    readme, text = (root / "README.md").read_text(), (root / "docs/benchmarks.md").read_text()
    assert "| Rows | 600 rows/s | rows | Strong <b> | ids, by `tokenizers` 0.23 | 3.0x |" in readme
    assert "| Start | 2.5 s |" in readme
    assert "Weak" not in readme and "Stale" not in readme
    assert readme.startswith("# Title\n\n## Speed\n") and readme.endswith("\n\n## Limits\n\nSome.\n")
    assert "| Strong <b> (workers=2) | 200 (100-200) | **3.0x** |\n| Weak | 10 (5-10) | 60x |\n" in text
    assert "| Start | 2.5 s |\n" in text and "ai2-olmo-core 3.0.0" in text
    assert tables.figure_row(start, with_targets=True) == "| Start | 2.5 s | at most 2: MISSED"
    assert "60x | at least 100: MISSED" in tables.task_table(section("Rows", 600, peers)["tasks"][0], True)
    labels = list(ElementTree.parse(root / "docs/benchmarks.svg").getroot().itertext())
    assert {"Rows", "Strong <b>", "3.0x"} <= set(labels) and "Weak" not in labels


def test_publishing_a_section_keeps_the_others_and_shows_a_loss_as_one(root):
    page.publish(root, {"bert": section("Shards", 40, [rate("Peer", 10)])})
    page.publish(root, {"gpt": section("Rows", 600, [rate("Peer", 100)])})
    page.publish(root, {"gpt": section("Rows", 25, [rate("Peer", 100)])})
    rows = re.findall(r"^\| (\w+) \| .* \| ([\d.]+x) \|$", (root / "README.md").read_text(), re.MULTILINE)
    assert rows == [("Rows", "0.25x"), ("Shards", "4.0x")]


def test_the_readme_leads_with_cold_storage(root):
    page.publish(root, {"gpt": section("Warm", 600, [rate("Peer", 100)])})
    page.publish(root, {"disk": section("Cold", 60, [rate("Peer", 10)])})
    assert re.search(
        r"(?s)Cold and slow.*\| Cold \|.*page cache.*\| Warm \|", (root / "README.md").read_text()
    )


@pytest.mark.parametrize("loop", numpy_peers.LOOPS)
def test_the_plain_loaders_give_rows_of_the_file_with_their_targets(tmp_path, loop):
    np.arange(41, dtype="<u2").tofile(tmp_path / "a.bin")
    keys = {"threads": 2} if loop == "preads" else {"is_packed": True}
    ids, targets = next(numpy_peers.LOOPS[loop](tmp_path / "a.bin", "<u2", 200, 8, **keys))
    assert (ids == ids[:, :1] + np.arange(8)).all() and (targets == ids + 1).all()
    assert loop == "preads" or set(ids[:, 0]) == {0, 8, 16, 24, 32}


def test_the_docs_show_the_published_results():
    results = json.loads((ROOT / page.RESULTS).read_text())
    for name, text in page.documents(results, (ROOT / "README.md").read_text()).items():
        assert (ROOT / name).read_text() == text, f"{name} is written by scripts/benchmarks/page.py"


@pytest.mark.parametrize("flag", ["--smoke", "--beside=HEAD", "--rounds=1"])
def test_only_a_full_run_is_published(flag):
    command = [sys.executable, ROOT / "scripts/benchmark.py", "gpt", "--publish", flag]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode and "Only a full run is published" in done.stderr


def test_benchmarks_use_only_public_names():
    sources = {path.stem: path.read_text() for path in (ROOT / "scripts/benchmarks").glob("*.py")}
    assert set(SECTIONS) <= sources.keys()
    for name, source in sources.items():
        # The only way to cuDNN's packed attention is private to JAX.
        assert not re.search(r"(?<!self)\._[a-z]", source.replace("jax._src.cudnn", "")), name


def test_the_clock_skips_what_was_built_ahead_and_counts_whole_bursts(monkeypatch):
    now = [0.0]

    def batches():  # Four workers have eight batches ready, and then deliver four together each second.
        for step in itertools.count():
            if step >= 8 and step % 4 == 0:
                now[0] += 1
            yield step

    monkeypatch.setattr(timing, "time", types.SimpleNamespace(perf_counter=lambda: now[0]))
    assert timing.batches_per_second(batches(), seconds=2.5, builders=4) == 4


@pytest.fixture
def stand_ins(tmp_path, monkeypatch):
    """A copy of the harness that has the module `benchmarks.stand_in`."""
    shutil.copytree(ROOT / "scripts/benchmarks", tmp_path / "scripts/benchmarks")
    shutil.copy(ROOT / "scripts/releases.py", tmp_path / "scripts")
    (tmp_path / "scripts/benchmarks/stand_in.py").write_text(
        "def scripted(seconds, rates, workers=0, calls=[]):\n"
        "    print('noise')\n"
        "    calls.append(workers)\n"
        "    return rates[workers][calls.count(workers) - 1]\n"
        "def of_the_package(seconds):\n"
        "    import jax_pretrain_data\n"
        "    return jax_pretrain_data.RATE\n"
    )
    monkeypatch.setattr("benchmarks.harness.ROOT", tmp_path)


def test_a_peer_counts_at_its_best_setting_and_by_its_median_round(stand_ins):
    ours = Rate("stand_in.scripted", {"rates": [[1, 90, 30, 60]]})
    # The first setting is fastest only while warming up.
    peer_rates = [[99, 5], [8, 12, 10, 20], [6]]
    peer = Rate(
        "stand_in.scripted", {"rates": peer_rates}, "Peer", settings=[{"workers": n} for n in range(3)]
    )
    result = peer_run.race(Task("Rows", "rows/s", ours, [peer], tokenises=True), QUICK)
    assert result["peers"][0]["tokenizers"] == venvs.our_versions()["tokenizers"]
    assert (result["ours"]["rate"], result["ours"]["rounds"]) == (60, [90, 30, 60])
    assert (result["peers"][0]["rate"], result["peers"][0]["setting"]) == (12, {"workers": 1})


def test_beside_measures_each_version_of_the_package(stand_ins, tmp_path, monkeypatch, capsys):
    for name, text in {"tree": "RATE = 30", "commit": "RATE = 40", "old": ""}.items():
        (tmp_path / name / "jax_pretrain_data").mkdir(parents=True)
        (tmp_path / name / "jax_pretrain_data/__init__.py").write_text(text)
    monkeypatch.setattr(beside, "ROOT", tmp_path / "tree")
    task = Task("Rows", "rows/s", Rate("stand_in.of_the_package", {}))

    assert beside.compare(task, tmp_path / "commit", QUICK)["ratio"] == 0.75
    assert "0.75x (rounds 0.75 to 0.75)  Rows: 30 rows/s, beside 40" in capsys.readouterr().out
    assert "has no attribute 'RATE'" in beside.compare(task, tmp_path / "old", QUICK)["error"]
    with pytest.raises(RuntimeError, match="The package comes from"):  # the installed one
        beside.compare(task, tmp_path / "empty", QUICK)


def test_a_failure_in_a_worker_is_raised_with_its_traceback():
    with Worker() as worker, pytest.raises(WorkerError, match=r"(?s)timing.lowest failed.*IndexError"):
        worker.call("timing.lowest", costs=[])


def test_a_peer_is_installed_again_only_when_its_pins_change(tmp_path, monkeypatch):
    commands = []
    monkeypatch.setenv("JPD_PEERS", str(tmp_path))
    monkeypatch.setattr(venvs.subprocess, "run", lambda command, check: commands.append(command))
    (tmp_path / "toy").mkdir()
    for pin in ("toy==1", "toy==1", "toy==2"):
        monkeypatch.setitem(venvs.PEERS, "toy", [[pin]])
        assert venvs.python("toy") == tmp_path / "toy/bin/python"
    assert [command[-1] for command in commands if "pip" in command] == ["toy==1", "toy==2"]


def test_grain_gives_our_batches_and_the_check_notices_if_not(tmp_path):
    gpt.check_grain(corpora.random_corpus(tmp_path / "corpus", 1_300_000), venv=None, steps=2)
    # Grain's pipelines find documents by their end token, and these have none.
    jpd.sources.Megatron.write(tmp_path / "endless", np.ones((600, 1000), np.int32))
    with pytest.raises(RuntimeError, match="does not give our batches"):
        gpt.check_grain(str(tmp_path / "endless"), venv=None, steps=1)


@pytest.mark.parametrize("write", [bert.write_dense, bert.write_padded, bert.write_varlen])
def test_h5py_with_numpy_gives_our_rows(tmp_path, write):
    from benchmarks import bert_peers  # which imports torch

    write(tmp_path / "0.h5", bert.make_examples(np.random.default_rng(0).integers(16, 65, 50), 64))
    source = jpd.sources.BertHdf5(path=tmp_path / "0.h5")
    ours = jpd.Loader(sources={"a": source}, packing={"method": "none", "length": 64}, batch_size=50).batch(0)
    labels = np.where(ours["loss_weights"] > 0, ours["targets"], bert_peers.NO_LABEL)
    expected = np.hstack([ours["input_ids"], ours["token_type_ids"], ours["segment_ids"], labels])
    theirs = [
        np.hstack([batch[key] for key in ("input_ids", "segment_ids", "input_mask", "labels")])
        for batch in bert_peers.NumpyBatches([tmp_path / "0.h5"], 16, 64, masking=None)
    ]
    assert sorted(np.vstack(theirs).tolist()) == sorted(expected.tolist())


def test_a_commands_peak_counts_its_workers():
    hold = "import time; held = b'x' * 200_000_000; time.sleep(1.5)"
    workers = f"[subprocess.Popen([sys.executable, '-c', {hold!r}]) for _ in range(2)]"
    with Worker() as worker:
        code = f"import subprocess, sys; [worker.wait() for worker in {workers}]"
        assert 400 < worker.call("timing.measure_python", arguments=["-c", code])["peak"] < 500
