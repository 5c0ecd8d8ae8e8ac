"""The commands, their flags and their help. It imports nothing heavy, so that help is instant."""

import argparse
import math
import textwrap
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from jax_pretrain_data._src.core.errors import printable, quoted, suggest

PROGRAM = "jax-pretrain-data"


class Parser(argparse.ArgumentParser):
    """The parser of the program, or of one of its `commands`."""

    def __init__(self, **keys: Any) -> None:
        # An abbreviation in a script would break when a flag is added.
        super().__init__(**keys, allow_abbrev=False, formatter_class=argparse.RawDescriptionHelpFormatter)
        self.commands: dict[str, Parser] = {}

    def flag(self, name: str, meaning: str, **keys: Any) -> None:
        """Adds a flag, which is a switch if it has no `metavar`. Its help ends in its default."""
        default = "" if keys.get("default") in (None, []) else f" Default: {keys['default']}."
        kind: dict[str, Any] = {} if "metavar" in keys else {"action": "store_true"}
        self.add_argument(name, help=meaning + default, **kind, **keys)

    @property
    def flags(self) -> dict[str, argparse.Action]:
        """Each flag by its name, such as `--json`."""
        return {name: action for name, action in self._option_string_actions.items() if action.dest != "help"}

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.format_usage()}{printable(message)}\nFor more, run: {self.prog} --help\n")


def parser() -> Parser:
    """The whole command line. The module of a command's name runs it."""
    program = Parser(
        prog=PROGRAM,
        usage="%(prog)s COMMAND ...",
        description="Writes, checks and prepares a run's config and data. No command needs an accelerator.",
        epilog=f"Each command has its own --help. To begin:\n  {PROGRAM} init data/ > run.yaml\n"
        f"  {PROGRAM} show run.yaml",
    )
    program.set_defaults(json=False, html=None, validation=False)
    commands = program.add_subparsers(title="commands", dest="command", metavar="COMMAND", prog=PROGRAM)
    program.commands = commands.choices

    def command(name: str, summary: str, *examples: str, takes: str = "CONFIG [flags]") -> Parser:
        added = commands.add_parser(
            name,
            help=summary,
            description=textwrap.fill(summary, 79),
            usage=f"%(prog)s {takes}".strip(),
            epilog="\n  ".join(["examples:", *(f"{PROGRAM} {name} {example}" for example in examples)]),
        )
        if takes.startswith("CONFIG"):
            _add_config(added, several=takes.startswith("CONFIG..."))
        return added

    init = command(
        "init",
        "Print a config that runs on these files or folders. What it had to assume is a comment.",
        "data/ > run.yaml",
        "gs://corpora/web gs://corpora/code --tokenizer=Qwen/Qwen3-8B > run.yaml",
        takes="PATH... [flags]",
    )
    init.add_argument("paths", metavar="PATH", nargs="+", help="A file, folder, glob or URL: one source.")
    init.flag(
        "--tokenizer",
        "A name on the Hugging Face Hub, or a path. Default: one that lies beside the data, or else bytes.",
        metavar="NAME",
    )

    inspect = command(
        "inspect",
        "Show what a run draws from each source, its stages, the records' lengths and a batch's fields.",
        "run.yaml",
        "run.yaml --hosts=64 --html=run.html",
    )
    inspect.flag("--hosts", "How many hosts share each batch.", metavar="N", type=_at_least(1), default=1)
    inspect.flag("--html", "Write a page with charts to this file.", metavar="FILE")

    show = command(
        "show",
        "Decode what the model sees at one step, with each segment's file and record.",
        "run.yaml --rows=2",
        "run.yaml --step=7400 --row=3 --tokens",
        "run.yaml --source=web --html=step.html",
    )
    show.flag("--step", "The step to show.", metavar="N", type=int, default=0)
    show.flag("--rows", "How many rows to show, or 0 for all.", metavar="N", type=_at_least(0), default=0)
    show.flag("--row", "Show only this row of the batch, counted from 0.", metavar="N", type=_at_least(0))
    show.flag("--source", "Show only the rows of this source.", metavar="NAME")
    show.flag("--tokens", "Mark where each token ends.")
    show.flag("--ids", "Show each token's id.")
    show.flag("--html", "Write the rows, with their images, to this file as a page.", metavar="FILE")

    find = command(
        "find",
        "List the steps and rows that hold one record, and print the line that excludes it.",
        "run.yaml --source=web --file=part-0007.parquet --record=51233",
        takes="CONFIG --source NAME --file FILE --record N [flags]",
    )
    find.flag("--source", "The record's source.", metavar="NAME", required=True)
    find.flag("--file", "Its file's path, or the last parts of that.", metavar="FILE", required=True)
    find.flag("--record", "Its number in the file, counted from 0.", metavar="N", required=True)
    find.flag("--stop", "Look only before this step. Default: the run's end.", metavar="N", type=_at_least(0))

    command("verify", "Read every row, and list each bad record. Exits with 1 if there is one.", "run.yaml")

    prepare = command(
        "prepare",
        "Tokenise, index and plan all that a run needs, so that it starts at once.",
        "run.yaml",
        "run.yaml --ray=auto",
        "run.yaml --export=gs://runs/data",
    )
    prepare.flag("--workers", "How many processes. Default: one per core.", metavar="N", type=_at_least(1))
    prepare.flag("--ray", "Work on the Ray cluster at this address, or auto.", metavar="ADDRESS")
    prepare.flag("--shard", "Prepare only share I of N of the files, counted from 0.", metavar="I/N")
    prepare.flag("--dry_run", "List what is to be built, and build nothing.")
    prepare.flag("--export", "Also write a copy of the run that needs no other file.", metavar="FOLDER")
    prepare.flag("--output", "Also write the tokens in Megatron's format.", metavar="PREFIX")

    cache = command(
        "cache",
        "List the cache's entries, and delete old ones that none of these configs needs.",
        "run.yaml",
        "run.yaml other.yaml --prune --days=30 --yes",
        takes="CONFIG... [flags]",
    )
    cache.flag("--prune", "List the old entries that no config needs. It goes with --days.")
    cache.flag("--days", "The age from which an entry is old.", metavar="N", type=_at_least(0.0))
    cache.flag("--yes", "Delete what --prune lists.")

    bench = command(
        "bench",
        "Measure how fast this host makes batches, and which stage is the slowest.",
        "run.yaml --seconds=30",
    )
    bench.flag("--seconds", "How long to measure.", metavar="N", type=_at_least(0.01), default=5.0)

    command("schema", "Print the JSON Schema of a config, for editors.", "> schema.json", takes="")
    return program


def _add_config(command: Parser, *, several: bool) -> None:
    """Adds the arguments of a command that reads one `config`, or several `configs`."""
    keys: dict[str, Any] = {"metavar": "CONFIG", "default": argparse.SUPPRESS}
    either, meaning = command.add_mutually_exclusive_group(required=True), "The same as CONFIG."
    if several:
        either.add_argument("configs", nargs="*", help="The runs' YAML files.", **keys)
        either.add_argument("--config", dest="configs", action="append", help=meaning, **keys)
    else:
        either.add_argument("config", nargs="?", help="The run's YAML file.", **keys)
        either.add_argument("--config", help=meaning, **keys)
        command.flag("--validation", "Work on the records that `holdout` keeps from training.")
    override = "Override a key, as in packing.length=4096. It can be repeated."
    command.flag("--set", override, metavar="KEY=VALUE", action="append", default=[])
    command.flag("--json", "Print the result as JSON.")


def _at_least(least: float) -> Callable[[str], float]:
    """Parses a number of the same type as `least`."""

    def number(text: str) -> float:
        try:
            if least <= (value := type(least)(text)) < math.inf:
                return value
        except ValueError:
            pass
        kind = "whole number" if isinstance(least, int) else "number"
        raise argparse.ArgumentTypeError(f"got {quoted(text)}, but it must be a {kind} from {least:g}.")

    return number


def parse(words: Sequence[str]) -> argparse.Namespace:
    """The arguments of one command. Help and usage errors end in `SystemExit`."""
    program = parser()
    if not words:
        program.exit(2, program.format_help())
    if words[0] not in (*program.commands, "-h", "--help"):
        fix = "The command comes first." if words[0].startswith("-") else suggest(words[0], program.commands)
        program.error(f"{quoted(words[0])} is not a command. {fix}")
    arguments, unknown = program.parse_known_args(words)
    command = program.commands[arguments.command]
    if flag := next((word.partition("=")[0] for word in unknown if word.startswith("-")), None):
        command.error(f"{quoted(flag)} is not a flag of {arguments.command}. {suggest(flag, command.flags)}")
    if unknown:
        command.error(f"Unexpected words: {' '.join(unknown)}")
    return arguments
