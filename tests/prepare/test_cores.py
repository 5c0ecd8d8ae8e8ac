"""What a process may use of its machine."""

import dataclasses
import json
import os
import types
from pathlib import Path

import jax
import pytest

from jax_pretrain_data import ext
from jax_pretrain_data._src.cli.main import main
from jax_pretrain_data._src.core import cores
from jax_pretrain_data._src.prepare.runners import Processes
from tests.prepare.support import write_run


def v1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": f"{quota}\n", f"{folder}/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"cpu.max": "800000 100000\n"}, 8),
        ("0::/", {"cpu.max": "max 100000\n"}, 224),
        ("0::/", {"cpu.max": "10000 100000\n"}, 1),
        ("0::/", {"cpu.max": "125000 50000\n"}, 3),
        ("0::/", {"cpu.max": "90000000 100000\n"}, 224),
        ("0::/pod/box", {"pod/cpu.max": "400000 100000", "pod/box/cpu.max": "max 100000"}, 4),
        ("0::/pod/box", {"pod/cpu.max": "400000 100000", "pod/box/cpu.max": "200000 100000"}, 2),
        ("0::/mine", {"other/cpu.max": "100000 100000"}, 224),
        ("4:cpu,cpuacct:/docker/1f\n3:memory:/\n0::/", v1("cpu", 800000), 8),
        ("4:cpuacct,cpu:/job", v1("cpu/job", 600000), 6),
        ("1:cpu:/", v1("cpu", -1), 224),
        (None, {}, 224),
    ],
)
def test_a_cgroups_quota_counts(tmp_path, monkeypatch, request, membership, files, expected):
    for name, text in (files | ({"membership": membership} if membership else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(cores, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(cores, "_CGROUPS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: range(224))
    cores._quotas.cache_clear()
    request.addfinalizer(cores._quotas.cache_clear)
    assert cores.usable_cores() == expected


@dataclasses.dataclass(frozen=True, kw_only=True)
class NoteLimits(ext.RecordTransform):
    folder: str

    def apply(self, record, rng):
        limits = [cores.usable_cores(), jax.config.jax_platforms]
        Path(self.folder, f"limits-{os.getpid()}").write_text(json.dumps(limits))
        return record


def test_a_worker_has_one_core_and_no_accelerator(tmp_path, monkeypatch):
    (tmp_path / "a.txt").write_text("a\n" * 100)
    note = {"kind": "tests.prepare.test_cores.NoteLimits", "folder": str(tmp_path)}
    config = write_run(
        tmp_path, sources={"a": {"format": "text", "path": f"{tmp_path}/a.txt", "preprocess": [note]}}
    )
    monkeypatch.setenv("JAX_PLATFORMS", "cuda,cpu")
    monkeypatch.setattr(Processes, "least_worth_sharing", 0)
    assert main(["prepare", config, "--workers=2"]) == 0
    (of_worker,) = set(tmp_path.glob("limits-*")) - {tmp_path / f"limits-{os.getpid()}"}
    assert json.loads(of_worker.read_text()) == [1, "cpu"]


def test_bench_says_what_to_do_before_it_waits_for_a_pod(tmp_path, monkeypatch, caplog):
    def wait_for_other_hosts():
        raise TimeoutError

    monkeypatch.setattr(jax, "local_device_count", wait_for_other_hosts)
    monkeypatch.setattr(jax, "config", types.SimpleNamespace(values={"jax_platforms": "tpu,cpu"}))
    assert main(["bench", write_run(tmp_path)]) == 1
    assert "run `bench` on every host at once, or set JAX_PLATFORMS=cpu" in caplog.text
