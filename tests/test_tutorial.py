"""The tutorial's commands print what it shows, in an empty folder."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import portpicker

from jax_pretrain_data._src.cli.main import main
from tests.support import ROOT

PAGE = (ROOT / "docs/tutorial.md").read_text()


def files():
    return re.findall(r"Save\s+this\s+as\s+`(.*?)`.*?^```\w+\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL)


def commands():
    """Each with the output that the page shows."""
    consoles = "".join(re.findall(r"^```console\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL))
    return re.findall(r"^\$ (.*)\n((?:[^$].*\n|\n)*?)(?=\$ |\Z)", consoles, re.MULTILINE)


def pattern(shown):
    """A loss need agree only in its first digits, since CPUs round differently."""
    loose = re.sub(r"(loss \d\.\d)\d+", r"\1...", shown)
    return ".*".join(re.escape(" ".join(part.split())) for part in loose.split("..."))


def output_of(command, capsys):
    if command.startswith("jax-pretrain-data"):
        assert main(shlex.split(command)[1:]) == 0
        return capsys.readouterr().out
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    environment = os.environ | {"PATH": path, "PYTHONPATH": str(ROOT), "JAX_NUM_CPU_DEVICES": "1"}
    done = subprocess.run(["bash", "-c", command], env=environment, capture_output=True, text=True)
    return done.stdout + done.stderr


def test_the_tutorial(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name, text in files():
        Path(name).write_text(text.replace(":9876", f":{portpicker.pick_unused_port()}"))
    assert len(commands()) == PAGE.count("\n$ ")
    for command, shown in commands():
        printed = output_of(command, capsys)
        assert re.match(pattern(shown), " ".join(printed.split())), command + printed
