import concurrent.futures
import json
import pickle
import shutil
import socket
from unittest import mock

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import ray  # Imported under `capsys`, Ray 2.40 would close pytest's stderr.

import jax_pretrain_data as jpd
from jax_pretrain_data._src.cli.main import main
from jax_pretrain_data._src.loader.config import make_settings
from jax_pretrain_data._src.loader.run import Run, run_context
from jax_pretrain_data._src.prepare import runners
from jax_pretrain_data._src.prepare.run import list_pending, prepare
from jax_pretrain_data._src.prepare.runners import Processes
from jax_pretrain_data._src.prepare.tasks import Runner, run_task
from jax_pretrain_data._src.text.tokenizers import huggingface
from tests.corpus.support import as_if_large
from tests.prepare.support import comparable, entries_in, write_run
from tests.text.support import PLAIN, chat


class Here(Runner):
    """Runs each task at once in this process, but as a worker would: from nothing but the task."""

    workers, least_worth_sharing = 1000, 0

    def __init__(self, before=lambda task: task):
        self.tasks, self._before = [], before

    def submit(self, task):
        self.tasks.append(task)
        future = concurrent.futures.Future()
        future.set_result(run_task(pickle.loads(pickle.dumps(self._before(task)))))
        return future

    def close(self):
        pass


def settings_of(source, cache_dir, **keys):
    packing = {"method": "best_fit", "length": 16, "overlong": "split"}
    config = {"sources": {"a": source}, "packing": packing, "batch_size": 2, "cache_dir": cache_dir}
    return make_settings(config | {"tokenizer": {"path": "bytes", "chat_template": PLAIN}} | keys)


def random_lines(rng, kind):
    """With all that makes a line's number, or the width of the stored tokens, depend on other parts."""
    odd = ["", " ", "\ufeffé", "[1]", "BZh91AY&SY"]
    if kind == "json":
        odd += map(
            json.dumps, [{"input_ids": [70_000], "labels": [70_000]}, chat("user", "Q", "assistant", "A")]
        )
    texts = ["猫" * rng.integers(1, 30) for _ in range(60)]
    lines = [json.dumps({"text": text}, ensure_ascii=False) if kind == "json" else text for text in texts]
    lines[1:] = [rng.choice(odd) if rng.random() < 0.2 else line for line in lines[1:]]
    return "".join(line + rng.choice(["\n", "\r\n", "\r"], p=[0.7, 0.2, 0.1]) for line in lines)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("kind", ["json", "text", "arrow"])
def test_tasks_give_the_entries_that_one_process_does(tmp_path, limits, kind, seed):
    rng, source = np.random.default_rng(seed), {"format": kind, "path": f"{tmp_path}/?.data"}
    for number in range(3):
        if kind == "arrow":
            texts = [None if rng.random() < 0.1 else "x" * rng.integers(50) for _ in range(40)]
            pyarrow.parquet.write_table(
                pyarrow.table({"text": texts}), tmp_path / f"{number}.data", row_group_size=7
            )
        else:
            (tmp_path / f"{number}.data").write_bytes(
                ("\ufeff" * (seed % 2) + random_lines(rng, kind)).encode()
            )
    limits(smallest_token_part=[40, 300][seed // 2])
    keys = {"bad_records": "mask", "vocab_size": 70_001}
    with as_if_large(pieces_a_part=200):
        prepare(settings_of(source, tmp_path / "alone", **keys), None)
        prepare(settings_of(source, tmp_path / "shared", **keys), runner := Here())
        assert {task.artifact for task in runner.tasks} == {"tokens", "length index", "pieces"}
        assert sum(len(task.parts) for task in runner.tasks if task.artifact == "tokens") > 9
        assert comparable(entries_in(tmp_path / "shared")) == comparable(entries_in(tmp_path / "alone"))
        prepare(settings_of(source, tmp_path / "shared", **keys), runner := Here())
    assert not runner.tasks


def test_workers_hash_the_files_that_are_too_large_to_sample_whole_once(tmp_path):
    for name, size in (("a", 10), ("b", 70_000), ("c", 70_000)):
        (tmp_path / f"{name}.txt").write_text(name * size)
    settings = settings_of({"format": "text", "path": f"{tmp_path}/*.txt"}, tmp_path / "cache")
    for expected in ([1, 2], []):
        prepare(settings, runner := Here())
        hashed = [
            number for task in runner.tasks if task.artifact == "file hashes" for number, *_ in task.parts
        ]
        assert sorted(hashed) == expected


@pytest.mark.parametrize("part", [100, 10**6])
def test_bare_ids_beside_a_conversation_are_refused_however_the_file_is_divided(tmp_path, limits, part):
    records = [{"text": "a"}] * 20 + [{"input_ids": [1]}] * 20 + [chat("user", "Q", "assistant", "A")]
    (tmp_path / "a.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    limits(smallest_token_part=part)
    with pytest.raises(jpd.ConfigError, match="a.jsonl line 21: it holds ids without `labels`"):
        prepare(settings_of({"format": "json", "path": tmp_path / "a.jsonl"}, tmp_path / "cache"), Here())


@pytest.mark.parametrize("part", [100, 10**6])
@pytest.mark.parametrize("line", ["oops", "x" * 999])
def test_a_bad_record_on_a_worker_is_the_same_error(tmp_path, monkeypatch, limits, part, line):
    (tmp_path / "a.jsonl").write_text('{"text": "a"}\n\n' * 40 + line)
    limits(smallest_token_part=part)
    monkeypatch.setattr("jax_pretrain_data._src.formats.lines.MAX_RECORD_BYTES", 500)
    errors = []
    for runner in (None, Here()):
        with pytest.raises(jpd.DataError, match="a.jsonl line 81") as caught:
            prepare(settings_of({"format": "json", "path": tmp_path / "a.jsonl"}, tmp_path / "cache"), runner)
        errors.append(str(caught.value))
    assert errors[0] == errors[1]


def test_unpacked_records_are_indexed_by_workers(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"x": 1}')
    source = {"format": "json", "path": tmp_path / "a.jsonl"}
    prepare(settings_of(source, tmp_path / "cache", packing=None), runner := Here())
    assert [task.artifact for task in runner.tasks] == ["records"]


def test_a_worker_with_another_cache_or_other_files_is_refused(tmp_path):
    (tmp_path / "a.txt").write_text("a")
    settings = settings_of({"format": "text", "path": tmp_path / "a.txt"}, tmp_path / "cache")

    def hide_the_cache(task):
        next((tmp_path / "cache").glob(".prepare-*")).unlink()
        return task

    with pytest.raises(jpd.ConfigError, match=f"cache_dir: a process on {socket.gethostname()} does not see"):
        prepare(settings, Here(hide_the_cache))
    with pytest.raises(jpd.ConfigError, match="a worker finds .*a.txt to be other"):
        prepare(settings, Here(lambda task: (tmp_path / "a.txt").write_text("bb") and task))


def test_a_worker_with_another_version_is_refused():
    refusal = str(runners._remote_function("sources 0")(b"never opened"))
    assert "has another version of jax_pretrain_data" in refusal and "(sources 0)" in refusal


def test_an_unreachable_cluster_is_refused_and_none_is_started(tmp_path, capsys):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        config = write_run(tmp_path)
        for address in (f"127.0.0.1:{closed.getsockname()[1]}", "local", ""):
            assert main(["prepare", config, f"--ray={address}"]) == 1
            assert "--ray: cannot reach a cluster" in capsys.readouterr().err


def test_a_cluster_that_never_starts_a_server_for_its_client_is_given_up(tmp_path, monkeypatch, capsys):
    init = mock.Mock(side_effect=ConnectionAbortedError("See its log."))  # A real cluster takes 40 s a time.
    monkeypatch.setattr(ray, "init", init)
    with socket.create_server(("127.0.0.1", 0)) as head:
        assert main(["prepare", write_run(tmp_path), f"--ray=ray://127.0.0.1:{head.getsockname()[1]}"]) == 1
    assert init.call_count == 4
    assert "4 times to start a server for this client (See its log.). Start its" in capsys.readouterr().err


def test_processes_and_shards_give_the_same_entries_though_one_dies(tmp_path, monkeypatch, caplog):
    config = write_run(tmp_path)
    assert main(["prepare", config, "--workers=1", f"--set=cache_dir={tmp_path}/alone"]) == 0
    for flag in ("--shard=0/2", "--shard=1/2", "--workers=1"):
        assert main(["prepare", config, flag, f"--set=cache_dir={tmp_path}/shards"]) == 0
    (tmp_path / "die").touch()
    monkeypatch.setattr(Processes, "least_worth_sharing", 0)
    assert main(["prepare", config, "--workers=2", f"--set=cache_dir={tmp_path}/shared"]) == 0
    assert (tmp_path / "died").exists() and caplog.text.count("A worker died") == 1
    assert (
        comparable(entries_in(tmp_path / "shared"))
        == comparable(entries_in(tmp_path / "shards"))
        == comparable(entries_in(tmp_path / "alone"))
    )


def test_a_dry_run_builds_nothing_and_lists_what_is_left(tmp_path, cache_dir, capsys):
    config = write_run(tmp_path, holdout=0.1, stages=[{"step": 2, "length": 64}], allow=["restart_epoch"])

    def pending():
        before = entries_in(cache_dir)
        capsys.readouterr()
        assert main(["prepare", config, "--dry_run", "--workers=2", "--json"]) == 0
        assert entries_in(cache_dir) == before
        listed = json.loads(capsys.readouterr().out)["pending"]
        return {one["artifact"]: one for one in listed if one["source"] == "web"}

    first = pending()
    assert first["tokens"]["parts"] == 6
    assert first["tokens"]["bytes"] == sum(file.stat().st_size for file in (tmp_path / "web").iterdir())
    assert [name for name, one in first.items() if one["parts"] is None] == [
        "length index",
        "record hashes",
        "kept records",
        "pieces",
        "pieces of rows of 64",
    ]
    assert main(["prepare", config, "--dry_run"]) == 0 and "estimate" in capsys.readouterr().out
    assert main(["prepare", config, "--shard=0/2"]) == 0
    assert pending()["tokens"]["parts"] == 3
    assert main(["prepare", config, "--workers=1"]) == 0
    assert list(pending()) == ["manifest"]
    whole = entries_in(cache_dir)
    shutil.rmtree(next(cache_dir.glob("*/pieces")))
    assert {name: one["parts"] for name, one in pending().items()} == {
        "manifest": 1,
        "pieces": 1,
        "pieces of rows of 64": 1,
    }
    assert main(["prepare", config, "--workers=1"]) == 0
    assert entries_in(cache_dir) == whole


def test_a_dry_run_counts_the_tasks_of_a_divided_file(tmp_path, limits):
    (tmp_path / "a.txt").write_text("some words\n" * 100)
    limits(smallest_token_part=256)
    settings = settings_of({"format": "text", "path": tmp_path / "a.txt"}, tmp_path / "cache")
    tokens = list_pending(settings, run_context(settings), Here.workers)[0]
    prepare(settings, runner := Here())
    assert tokens.tasks == sum(task.artifact == "tokens" for task in runner.tasks) > 2


@pytest.mark.parametrize(
    "keys",
    [
        {"packing": {"method": "best_fit", "length": 4}},
        {"packing": {"method": "best_fit", "length": 64}, "stages": [{"step": 1, "length": 4}]},
        {"packing": {"method": "none", "length": 64}, "stages": [{"step": 1, "length": 4}]},
    ],
)
def test_prepare_refuses_a_plan_in_the_loaders_words(tmp_path, keys):
    (tmp_path / "a.txt").write_text("some words\n")
    settings = settings_of({"format": "text", "path": tmp_path / "a.txt"}, tmp_path / "cache", **keys)
    errors = []
    for start in (lambda: prepare(settings, Here()), lambda: Run(settings)):
        with pytest.raises(jpd.ConfigError) as caught:
            start()
        errors.append(str(caught.value))
    assert errors[0] == errors[1]


def test_a_task_is_given_up_when_four_workers_have_died_in_it(tmp_path):
    class Deadly(Here):
        deaths = (MemoryError,)

        def submit(self, task):
            self.tasks.append(task)
            future = concurrent.futures.Future()
            future.set_exception(MemoryError())
            return future

    (tmp_path / "a.txt").write_text("a")
    settings = settings_of({"format": "text", "path": tmp_path / "a.txt"}, tmp_path / "cache")
    with pytest.raises(OSError, match="4 workers died in one task of source 'a', perhaps for lack of memory"):
        prepare(settings, runner := Deadly())
    assert len(runner.tasks) == 4


def test_an_old_tokenizers_is_named_once_on_large_work(tmp_path, monkeypatch, limits, caplog):
    monkeypatch.setattr(huggingface.importlib.metadata, "version", lambda name: "0.22.1")
    limits(slow_tokenizer_bytes=5)
    for name, text in {"a": "abc", "b": "abcdef", "c": "abcdefg"}.items():
        (tmp_path / f"{name}.txt").write_text(text)
    keys = {
        "tokenizer": {"path": "openai-community/gpt2"},
        "packing": {"method": "concat", "length": 1},
        "batch_size": 1,
    }
    for names, warnings in [("a", 0), ("abc", 1), ("abc", 1)]:
        jpd.Loader(
            sources={name: {"format": "text", "path": tmp_path / f"{name}.txt"} for name in names}, **keys
        )
        assert caplog.text.count("in an environment of its own") == warnings
