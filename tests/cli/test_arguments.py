import shlex
import subprocess
import sys

import pytest

import jax_pretrain_data as jpd
from jax_pretrain_data._src.cli.arguments import parse, parser
from jax_pretrain_data._src.cli.main import main

COMMANDS = parser().commands


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_has_help_and_examples_that_parse(name, capsys):
    assert main([name, "--help"]) == 0
    flags, examples = capsys.readouterr().out.split("examples:\n")
    assert all(flag in flags for flag in COMMANDS[name].flags)
    for example in examples.splitlines():
        assert parse(shlex.split(example.partition(">")[0])[1:]).command == name


def test_help_gives_defaults():
    assert COMMANDS["show"].flags["--step"].help.endswith("Default: 0.")


def test_a_config_is_the_first_argument_or_a_flag():
    expected = parse(["show", "--config=a.yaml", "--set=a=1", "--set", "b=2"])
    assert (expected.config, expected.set) == ("a.yaml", ["a=1", "b=2"])
    assert parse(["show", "a.yaml", "--set=a=1", "--set=b=2"]) == expected
    assert parse(["show", "--set=a=1", "a.yaml", "--set=b=2"]) == expected
    assert parse(["show", "--config=b.yaml", "--config", "a.yaml", "--set=a=1", "--set=b=2"]) == expected
    assert parse(["cache", "a", "b"]) == parse(["cache", "--config=a", "--config=b"])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "commands:"),
        ("insepct a", "Did you mean 'inspect'?"),
        ("--json inspect a", "The command comes first."),
        ("inspect", "CONFIG --config is required"),
        ("cache", "CONFIG --config is required"),
        ("inspect a --config=b", "not allowed with argument CONFIG"),
        ("inspect a --step=1", "'--step' is not a flag of inspect"),
        ("prepare a --dry-run", "Did you mean '--dry_run'?"),
        ("prepare a --work=2", "Did you mean '--workers'?"),
        ("inspect a \x1b[2J", r"Unexpected words: \x1b[2J"),
        ("inspect a --hosts=0", "--hosts: got '0', but it must be a whole number from 1."),
        ("bench a --seconds=nan", "it must be a number from 0.01."),
        ("find a --source=web", "required: --file, --record"),
    ],
)
def test_a_bad_command_line_gets_its_cause(line, message, capsys):
    assert main(line.split()) == 2
    out, err = capsys.readouterr()
    assert message in err and not out


@pytest.mark.parametrize(("line", "status"), [("--help", 0), ("show --help", 0), ("show --step=x", 2)])
def test_help_and_usage_errors_import_nothing_heavy(line, status):
    command = [sys.executable, "-X", "importtime", "-m", "jax_pretrain_data", *line.split()]
    done = subprocess.run(command, capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == status and "argparse" in imported
    assert not imported & {"jax", "numba", "grain", "numpy", "pydantic", "rich"}


def test_the_lazy_package_lists_its_names_and_no_others():
    assert [name for name in dir(jpd) if not name.startswith("__")] == sorted(jpd.__all__)
    assert not hasattr(jpd, "Settings")
