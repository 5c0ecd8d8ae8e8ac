"""`verify`: reads every row of every source, through the transforms, and lists all that is bad."""

import argparse
import contextlib
import dataclasses
from typing import Any

from rich.console import Console

from jax_pretrain_data._src import transforms
from jax_pretrain_data._src.cli.output import counted, print_lines, without_warnings
from jax_pretrain_data._src.core.errors import DataError
from jax_pretrain_data._src.core.progress import progress
from jax_pretrain_data._src.corpus.bad_records import BadRecords
from jax_pretrain_data._src.corpus.context import Context
from jax_pretrain_data._src.corpus.shards import Location
from jax_pretrain_data._src.loader.graph import Graph
from jax_pretrain_data._src.loader.iterator import LoaderIterator
from jax_pretrain_data._src.loader.placement import Placement
from jax_pretrain_data._src.loader.run import NothingToValidate, Run, run_context
from jax_pretrain_data._src.loader.settings import Settings
from jax_pretrain_data._src.loader.validation import in_stored_order, unshuffled

_ONE_PASS = {"shuffle": False, "epochs": 1, "bad_records": "mask", "remainder": "pad", "stages": ()}
_ONE_PASS |= dict.fromkeys(("steps", "tokens", "weights", "accumulation_steps", "micro_batch"))
# These cannot find fault with a record, and some depend on the settings that one pass leaves out.
_LEFT_OUT = (transforms.Convention, transforms.NormalizeImage, transforms.AugmentImage)


def run(settings: Settings, arguments: argparse.Namespace) -> dict[str, Any]:
    kept = [transform for transform in settings.transforms if not isinstance(transform, _LEFT_OUT)]
    passes = {name: _one_pass(settings, name, kept) for name in settings.sources}
    context = run_context(next(iter(passes.values())))
    with without_warnings():  # The report lists what the log would.
        sources = {name: _verify(one_pass, context) for name, one_pass in passes.items()}
    if not any(source["errors"] for source in sources.values()):
        context.exclude_lists.check()
    return {
        "ok": not any(source["bad_records"] or source["errors"] for source in sources.values()),
        "sources": sources,
    }


def _one_pass(settings: Settings, name: str, kept: list[Any]) -> Settings:
    source, packing = in_stored_order(settings.sources[name]), unshuffled(settings.first_packing(name))
    if name in settings.own_sources:
        source = dataclasses.replace(source, repeat=None, max_epochs=None)
    own = {"sources": {name: source}, "packing": packing, "transforms": tuple(kept)}
    keys = settings._keys() | _ONE_PASS | own
    return type(settings)._from_mapping(keys | ({"may_fail": ()} if settings.is_validation else {}))


def _verify(settings: Settings, context: Context) -> dict[str, Any]:
    """The report on one source. Its `errors` are the faults that cannot be masked, such as a damaged file."""
    bad_records = BadRecords(mask=True, keep=True)
    try:
        graph = Graph(
            Run(settings, dataclasses.replace(context, bad_records=bad_records), is_partial=True), Placement()
        )
    except NothingToValidate:
        return {"rows": 0, "bad_records": [], "errors": []}
    except DataError as error:
        return {"rows": 0, "bad_records": [], "errors": [str(error)]}
    errors: dict[str, None] = {}
    step = 0
    with progress(f"Verifying {graph.run.names[0]}", len(graph.source)) as report:
        while step < len(graph.source):
            batches = LoaderIterator(graph, step=step)
            with contextlib.closing(batches):
                try:
                    for _ in batches:
                        step += 1
                        report(step)
                except DataError as error:
                    errors[str(error)] = None
                    step += 1
    seen = sorted((bad_records.problems or {}).items(), key=lambda item: item[0][:2])
    bad = [location._asdict() | {"problem": problem} for location, problem in seen]
    return {"rows": len(graph.run.sources[0]), "bad_records": bad, "errors": list(errors)}


def show(result: dict[str, Any], console: Console) -> None:
    for name, source in result["sources"].items():
        lines = [
            f"{Location(bad['file'], bad['record'], bad['line'])}: {bad['problem']}"
            for bad in source["bad_records"]
        ]
        summary = f"{name}: {counted(source['rows'], 'row')}, {counted(len(lines), 'bad record')}"
        errors = counted(len(source["errors"]), "error")
        summary += f", {errors}{' that `bad_records: mask` cannot skip' if source['errors'] else ''}."
        print_lines(console, [*lines, *source["errors"], summary])
