"""Parses the command line and reports failures. It defines no global flag of absl's."""

import functools
import gc
import json
import logging
import os
import sys
from typing import Any

from absl import flags

from jax_pretrain_data._src.cli import bench, cache, find, inspect, prepare, show, verify
from jax_pretrain_data._src.cli.output import make_console
from jax_pretrain_data._src.core.errors import (
    ConfigError,
    DataError,
    logger,
    prefixed,
    printable,
    quoted,
    suggest,
)
from jax_pretrain_data._src.loader.config import make_settings, read_keys
from jax_pretrain_data._src.loader.settings import Settings
from jax_pretrain_data._src.loader.validation import validation_settings
from jax_pretrain_data._src.storage.writing import write_atomically

_COMMANDS = {
    "inspect": inspect,
    "show": show,
    "find": find,
    "verify": verify,
    "prepare": prepare,
    "cache": cache,
    "bench": bench,
}
_SHARED_FLAGS = ("config", "set", "validation", "json")
_USAGE = "Usage: jax-pretrain-data COMMAND --config=FILE [--set=KEY=VALUE ...] [--validation] [--json]"


def _define_flags(command: str) -> flags.FlagValues:
    own = flags.FlagValues()
    text = functools.partial(flags.DEFINE_string, flag_values=own)
    integer = functools.partial(flags.DEFINE_integer, flag_values=own)
    number = functools.partial(flags.DEFINE_float, flag_values=own)
    switch = functools.partial(flags.DEFINE_bool, flag_values=own)
    flags.DEFINE_multi_string("config", None, "The YAML file.", flag_values=own)
    flags.DEFINE_multi_string("set", [], "An override, dotted.key=value.", flag_values=own)
    switch("json", False, "Print the result as JSON.")
    if command != "cache":
        switch("validation", False, "Work on the records that `holdout` keeps from training.")
    if command == "inspect":
        integer("hosts", 1, "How many hosts share each batch.", lower_bound=1)
        text("html", None, "A file to write a page with charts to.")
    elif command == "show":
        integer("step", 0, "The step to show.")
        integer("rows", 0, "How many rows to show; 0 for all.", lower_bound=0)
        text("html", None, "A file to write the rows to as a page.")
    elif command == "find":
        text("source", None, "The source's name.", required=True)
        text("file", None, "The file's path, or its last components.", required=True)
        text("record", None, "The record's number in it, from 0.", required=True)
        integer("stop", None, "The step before which to look.", lower_bound=0)
    elif command == "prepare":
        text("shard", None, "i/n: prepare only share i of n of the files.")
        text("output", None, "A prefix to export tokens to in Megatron's format.")
        integer("workers", None, "Processes; by default one per core.", lower_bound=1)
        text("ray", None, "The address of a Ray cluster to work on.")
        text("export", None, "A folder to export the run to, so that it needs no other file.")
        switch("dry_run", False, "List what is to be built, and build nothing.")
    elif command == "cache":
        switch("prune", False, "List the old entries that no --config needs.")
        number("days", None, "The age from which an entry is old.", lower_bound=0)
        switch("yes", False, "Delete them.")
    elif command == "bench":
        number("seconds", 5, "How long to measure.", lower_bound=0.01)
    own.set_gnu_getopt()
    return own


def _help() -> str:
    lines = [_USAGE]
    for command, module in _COMMANDS.items():
        own, summary = _define_flags(command), (module.__doc__ or "").partition(": ")[2].partition("\n")[0]
        lines.append(f"\n{command:<9}{summary}")
        lines += [f"  --{name:<10}{own[name].help}" for name in own if name not in _SHARED_FLAGS]
    return "\n".join(lines)


def _execute(command: str, settings: Settings, given: flags.FlagValues) -> dict[str, Any]:
    if given.validation:
        if command == "prepare" and given.export:
            raise ConfigError("--validation: an export holds the held-out records too. Leave the flag out.")
        settings = validation_settings(settings)
    if command == "inspect":
        return inspect.run(settings, given.hosts)
    if command == "show":
        return show.run(settings, given.step, given.rows, with_images=bool(given.html))
    if command == "find":
        return find.run(settings, given.source, given.file, given.record, given.stop)
    if command == "prepare":
        return prepare.run(
            read_keys(given.config[-1], given.set),
            settings,
            prepare.Flags._make(given[name].value for name in prepare.Flags._fields),
        )
    return bench.run(settings, given.seconds) if command == "bench" else verify.run(settings)


def _settings(path: str, given: flags.FlagValues) -> Settings:
    with prefixed(f"{path}: "):
        return make_settings(read_keys(path, given.set))


def _parse(arguments: list[str]) -> tuple[str, flags.FlagValues]:
    command = next((argument for argument in arguments if argument in _COMMANDS), None)
    if command is None:
        word = next((argument for argument in arguments if not argument.startswith("-")), "")
        raise flags.Error(
            f"{quoted(word)} is not a command. {suggest(word, _COMMANDS)}" if word else "Name a command."
        )
    given = _define_flags(command)
    positional = given(["jax-pretrain-data", *arguments])[1:]
    if positional != [command]:
        raise flags.Error(f"Unexpected words: {' '.join(word for word in positional if word != command)}")
    if not given.config:
        raise flags.Error("--config is required.")
    return command, given


def main(arguments: list[str]) -> int:
    """Runs one command. The status is 1 for a bad config or bad data, and 2 for a bad command line."""
    if not arguments or {"-h", "--help"} & set(arguments):
        print(_help())
        return 0 if arguments else 2
    try:
        command, given = _parse(arguments)
    except flags.Error as error:
        print(printable(str(error)), _USAGE, sep="\n", file=sys.stderr)
        return 2
    try:
        if command == "cache":  # It alone takes several configs. Otherwise the last one counts.
            configs = {path: _settings(path, given) for path in given.config}
            result = cache.run(configs, given.prune, given.days, given.yes)
        else:
            settings = _settings(given.config[-1], given)
            with prefixed(f"{given.config[-1]}: "):
                result = _execute(command, settings, given)
        if html := "html" in given and given.html:
            with write_atomically(html) as stream:
                stream.write(_COMMANDS[command].render(result).encode())
    except (ConfigError, DataError, OSError, ModuleNotFoundError) as error:
        print(printable(f"{type(error).__name__}: {error}", keep="\n"), file=sys.stderr)
        return 1
    if given.json:
        print(json.dumps(result, indent=2))
    elif html:
        print(printable(f"Wrote {html}"))
    else:
        _COMMANDS[command].show(result, make_console())
    return 0 if result.get("ok", True) else 1


class _PrintableLog(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print(printable(self.format(record)), file=sys.stderr)


def run() -> None:
    """The console script."""
    gc.freeze()  # Each full collection, and the exit, would go through all that JAX and Numba import.
    logger.addHandler(_PrintableLog())
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        sys.exit(main(sys.argv[1:]))
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
