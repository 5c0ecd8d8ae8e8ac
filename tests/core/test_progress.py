import io
import json
import re
import sys
import threading
import time

import numba
import pytest

import jax_pretrain_data as jpd
from jax_pretrain_data._src.core import progress as module
from jax_pretrain_data._src.core.errors import logger
from jax_pretrain_data._src.core.progress import progress
from jax_pretrain_data._src.corpus.tokens import cached
from tests.support import causal_loader


class Terminal(io.StringIO):
    def isatty(self):
        return True


class Notebook(io.StringIO):
    __module__ = "ipykernel.iostream"


@pytest.fixture
def display(monkeypatch):
    """A display of its own. It has no thread unless a test turns that on."""
    monkeypatch.setattr(module, "_display", module._Display())
    monkeypatch.setattr(module, "_TICK", 0.001)
    monkeypatch.delenv("RANK", raising=False)
    return module._display


def watched(monkeypatch, work):
    """What is on stderr once `work` has returned and the display's thread has ended."""
    monkeypatch.setattr(sys, "stderr", io.StringIO())
    work()
    for thread in threading.enumerate():
        if thread.name == "jpd-progress":
            thread.join()
    return sys.stderr.getvalue()


@pytest.mark.parametrize(
    ("environment", "quiet_seconds", "lines"),
    [
        ({"JPD_PROGRESS": "1"}, 0.02, 1),
        ({"JPD_PROGRESS": "1"}, 60, 0),
        ({"JPD_PROGRESS": "1", "RANK": "7"}, 0.02, 0),
        ({"JPD_PROGRESS": "0"}, 0.02, 0),
    ],
)
def test_short_jobs_add_up_to_one_line(display, monkeypatch, environment, quiet_seconds, lines):
    def work():
        for _ in range(100):
            with progress("Reading a\n\x1b[2J"):
                time.sleep(0.002)

    monkeypatch.setattr(module, "_QUIET_SECONDS", quiet_seconds)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert re.sub(r"\d\d:\d\d", "T", watched(monkeypatch, work)).splitlines() == lines * [
        r"jax_pretrain_data: Reading a\n\x1b[2J: T so far"
    ]


def test_a_day_of_work_gives_a_line_every_five_minutes(display, monkeypatch, capsys):
    with progress("Planning"), monkeypatch.context() as patch:
        for second in range(0, 24 * 3600, 10):
            patch.setattr(time, "monotonic", lambda second=second: second)
            display._show(second)
    assert len(capsys.readouterr().err.splitlines()) == 24 * 12 + 4


@pytest.mark.parametrize("stream", [Terminal, Notebook])
def test_a_bar_counts_its_parts_and_is_erased(display, monkeypatch, stream):
    monkeypatch.setattr(sys, "stderr", screen := stream())
    with progress("Opening"), progress("Tokenising", 100) as report:
        report(40)
        with progress("Building"), progress("Tokenising", 20) as report_part:
            report_part(10)
            display._show(3)
            bar = screen.getvalue()
            logger.warning("A warning")
            assert screen.getvalue() == bar + (blank := f"\r{' ' * (len(bar) - 1)}\r")
            display._show(3)
    assert bar.startswith("\rTokenising: [##########----------] 50%, ")
    assert screen.getvalue().endswith("left" + blank)


def test_a_loader_reports_a_source_as_one_job(display, monkeypatch, tmp_path):
    for number in range(4):
        (tmp_path / f"{number}.jsonl").write_text(json.dumps({"text": f"file {number}"}))
    encode = cached.encode

    def showing(*arguments):
        display._show(3)
        return encode(*arguments)

    monkeypatch.setattr(cached, "encode", showing)
    monkeypatch.setattr(sys, "stderr", screen := Terminal())
    causal_loader(jpd.sources.Json(path=tmp_path / "*.jsonl"), 4, tokenizer={"path": "bytes"})
    assert re.findall(r"Tokenising source 'data': \S+ (\d+)%", screen.getvalue()) == ["25", "50", "75"]


@pytest.mark.parametrize(("home", "jobs"), [("jax_pretrain_data.example", 1), ("their_code", 0)])
def test_only_our_own_kernels_are_announced(display, monkeypatch, home, jobs):
    def function():
        return 1

    added, add = [], display.add
    monkeypatch.setattr(display, "add", lambda job: (added.append(job.description), add(job)))
    monkeypatch.setitem(sys.modules, home, sys.modules[__name__])
    function.__module__ = home
    numba.njit(function)()
    assert added == jobs * ["Compiling kernels, which later runs reuse"] and not display._jobs
