"""Runs the command that a command line names, and reports its result or failure.

A command's module, and JAX with it, is imported only once the command line has been parsed.
"""

import argparse
import gc
import importlib
import json
import logging
import os
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any

from jax_pretrain_data._src.cli.arguments import parse
from jax_pretrain_data._src.core.errors import ConfigError, DataError, logger, prefixed, printable


def main(words: Sequence[str], *, is_whole_program: bool = False) -> int:
    """Runs one command. The status is 1 for a bad config or bad data, and 2 for a bad command line."""
    try:
        arguments = parse(words)
    except SystemExit as end:
        return int(end.code or 0)
    command = importlib.import_module(f"{__package__}.{arguments.command}")
    if is_whole_program:
        gc.freeze()  # Each full collection, and the exit, would go through all that JAX and Numba import.
    from jax_pretrain_data._src.cli.output import make_console
    from jax_pretrain_data._src.storage.writing import write_atomically

    try:
        result = _on_config(command, arguments) if "config" in arguments else command.run(arguments)
        if arguments.html:
            with write_atomically(arguments.html) as stream:
                stream.write(command.render(result).encode())
    except (ConfigError, DataError, OSError, ModuleNotFoundError) as error:
        print(printable(f"{type(error).__name__}: {error}", keep="\n"), file=sys.stderr)
        return 1
    if arguments.json:
        print(json.dumps(result, indent=2))
    elif arguments.html:
        print(printable(f"Wrote {arguments.html}"))
    else:
        command.show(result, make_console())
    return 0 if result.get("ok", True) else 1


def _on_config(command: ModuleType, arguments: argparse.Namespace) -> dict[str, Any]:
    from jax_pretrain_data._src.loader.config import make_settings, read_keys
    from jax_pretrain_data._src.loader.validation import validation_settings

    with prefixed(f"{arguments.config}: "):
        settings = make_settings(read_keys(arguments.config, arguments.set))
        return command.run(validation_settings(settings) if arguments.validation else settings, arguments)


class _PrintableLog(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print(printable(self.format(record)), file=sys.stderr)


def run() -> None:
    """The console script."""
    logger.addHandler(_PrintableLog())
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        sys.exit(main(sys.argv[1:], is_whole_program=True))
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
