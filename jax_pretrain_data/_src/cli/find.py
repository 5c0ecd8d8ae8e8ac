"""`find`: the steps and rows that hold one record, and the line that excludes it."""

import argparse
import json
import re
from typing import Any

from rich.console import Console

from jax_pretrain_data._src.cli.output import counted, print_lines
from jax_pretrain_data._src.core.errors import ConfigError, prefixed, quoted
from jax_pretrain_data._src.corpus.exclude import entry_for
from jax_pretrain_data._src.loader.find import find, record_hash
from jax_pretrain_data._src.loader.run import Run
from jax_pretrain_data._src.loader.settings import Settings

_MOST_SHOWN = 40


def run(settings: Settings, arguments: argparse.Namespace) -> dict[str, Any]:
    source, record = arguments.source, arguments.record
    if not re.fullmatch(r"[0-9]{1,18}", digits := record.replace(",", "")):  # `show` writes commas.
        raise ConfigError(f"--record: got {quoted(record)}, but it must be a record's number, from 0.")
    opened = Run(settings)
    with prefixed("--"):
        found = find(opened, source, arguments.file, int(digits), arguments.stop)
    rows = opened.sources[opened.names.index(source)]
    return {
        "source": source,
        "exclude": entry_for(found.file, int(digits), record_hash(rows, found.stored)),
        "selected": found.is_selected,
        "stop": found.stop,
        "places": [{"step": step, "row": row} for step, row in found.places],
    }


def show(result: dict[str, Any], console: Console) -> None:
    entry, places = result["exclude"], result["places"]
    count = counted(len(places), "row")
    verdict = f"is in {count} before step {result['stop']:,}" if result["selected"] else "is not selected"
    lines = [f"{result['source']}: {entry['file']} record {entry['record']:,} {verdict}."]
    lines += [f"  step {place['step']}, row {place['row']}" for place in places[:_MOST_SHOWN]]
    if len(places) > _MOST_SHOWN:
        lines.append(f"  and {len(places) - _MOST_SHOWN:,} more, which --json lists")
    lines += ["To keep it out of training, add this line to the source's `exclude` file:", json.dumps(entry)]
    print_lines(console, lines)
