"""`prepare`: builds all that a run needs in the cache, and can export its data."""

import argparse
import contextlib
import dataclasses
import os
import re
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
from rich.console import Console

from jax_pretrain_data._src.cli.output import (
    Table,
    byte_size,
    counted,
    duration,
    print_lines,
    print_table,
    rounded,
)
from jax_pretrain_data._src.core.cores import usable_cores
from jax_pretrain_data._src.core.errors import ConfigError, quoted
from jax_pretrain_data._src.core.progress import progress
from jax_pretrain_data._src.formats import Megatron
from jax_pretrain_data._src.loader.config import read_keys
from jax_pretrain_data._src.loader.run import Run, run_context
from jax_pretrain_data._src.loader.settings import Settings
from jax_pretrain_data._src.packing.packed import PackedRows, records_of
from jax_pretrain_data._src.packing.rows import Rows
from jax_pretrain_data._src.prepare.export import export
from jax_pretrain_data._src.prepare.run import list_pending, prepare, prepare_share
from jax_pretrain_data._src.prepare.runners import Processes, RayCluster
from jax_pretrain_data._src.prepare.tasks import Runner

_CHUNK_TOKENS = 1 << 22


def run(settings: Settings, flags: argparse.Namespace) -> dict[str, Any]:
    if flags.validation and flags.export:
        raise ConfigError("--validation: an export holds the held-out records too. Leave the flag out.")
    if settings.cache == "require":  # That is for the run which follows.
        settings = dataclasses.replace(settings, cache="auto")
    if flags.dry_run:
        if given := [name for name in ("shard", "ray", "output", "export") if getattr(flags, name)]:
            raise ConfigError(f"--{given[0]}: --dry_run lists the work of a plain `prepare`. Leave one out.")
        context = run_context(settings)
        pending = list_pending(settings, context, flags.workers or usable_cores())
        return {"cache_dir": context.cache.folder, "pending": [work._asdict() for work in pending]}
    if flags.shard is not None:
        if flags.workers or flags.ray:
            raise ConfigError("--shard: it is one share for one process. Leave out --workers and --ray.")
        if flags.output or flags.export:
            flag = "--output" if flags.output else "--export"
            raise ConfigError(f"{flag}: it exports whole sources. Run it without --shard, after the shards.")
        return _prepare_shard(settings, flags.shard)
    started = time.monotonic()
    with _runner(settings, flags.workers, flags.ray) as runner:
        if flags.export:
            opened, folders = export(read_keys(flags.config, flags.set), settings, flags.export, runner)
        else:
            opened = prepare(settings, runner)
    errors = opened.unopened.errors
    sources = {rows.context.name: rows for rows in opened.sources if rows.context.name not in errors}
    counts = {name: rows.counts for name, rows in sources.items()}
    result = {
        "cache_dir": opened.context.cache.folder,
        "shard": None,
        **{
            key: {name: own.get(key) for name, own in counts.items()} for key in ("rows", "records", "tokens")
        },
        "bytes": {name: _stored_bytes(rows) for name, rows in sources.items()},
        "unopened": {name: str(error) for name, error in errors.items()},
        "exported": _write_corpora(opened, flags.output) if flags.output else {},
        "seconds": time.monotonic() - started,
    }
    return result | ({"export": flags.export, "folders": folders} if flags.export else {})


def _stored_bytes(rows: Rows) -> int | None:
    """The size of a source's files, which their listing gave. None where another system cuts the rows."""
    if not (made_of := records_of(rows)):
        return None
    return sum(
        {file.path: file.size for shard in made_of[0].stored.shard_list for file in shard.files}.values()
    )


def _write_corpora(opened: Run, output: str) -> dict[str, str]:
    opened.unopened.check_all()
    prefixes, tokenised = {}, [_tokenised(rows) for rows in opened.sources]
    for rows in tokenised:
        name = rows.context.name
        prefixes[name] = output if len(tokenised) == 1 else f"{output}_{name}"
        Megatron.write(prefixes[name], _documents(rows), storage=opened.settings.storage)
    return prefixes


def _runner(
    settings: Settings, workers: int | None, ray: str | None
) -> contextlib.AbstractContextManager[Runner | None]:
    if ray is not None and workers:
        raise ConfigError("--workers: a Ray cluster has a worker for each of its CPUs. Leave it out.")
    if settings.cache == "rebuild" and (ray is not None or (workers or 1) > 1):
        raise ConfigError(
            "cache: only one process can 'rebuild'. To share the work, name an empty cache_dir."
        )
    if ray is not None:
        return contextlib.closing(RayCluster(ray))
    workers = workers or (1 if settings.cache == "rebuild" else usable_cores())
    return contextlib.closing(Processes(workers)) if workers > 1 else contextlib.nullcontext()


def _prepare_shard(settings: Settings, shard: str) -> dict[str, Any]:
    parts = re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", shard)
    if not parts or int(parts[1]) >= int(parts[2]):
        raise ConfigError(
            f"--shard: got {quoted(shard)}, but it must be i/n with i from 0 to n - 1, such as 0/8."
        )
    context = run_context(settings)
    prepare_share(settings, context, int(parts[1]), int(parts[2]))
    return {"cache_dir": context.cache.folder, "shard": shard, "rows": {}, "unopened": {}, "exported": {}}


def _tokenised(rows: Rows) -> PackedRows:
    if not isinstance(rows, PackedRows):
        raise ConfigError(f"--output: source {rows.context.name!r} has no tokenised records. Leave it out.")
    spec = rows.documents.spec
    if spec.has_pairs or spec.attachments:
        raise ConfigError(
            f"--output: source {rows.context.name!r} has pairs or images, but Megatron's format holds single "
            "texts. Leave it out."
        )
    lost = [*(["labels"] if spec.has_labels else []), *spec.token_fields, *spec.record_fields]
    if lost:
        rows.context.checks.report(
            "dropped_labels",
            f"--output: Megatron's format holds token ids only, so source {rows.context.name!r} would lose "
            f"{', '.join(map(quoted, lost))}. Use --export, which keeps everything.",
        )
    return rows


def _documents(rows: PackedRows) -> Iterator[np.ndarray]:
    selected, done = rows.plan.selection.records, 0
    with progress(f"Exporting {rows.context.name}", len(selected)) as report:
        for lengths in rows.documents.lengths.scan(selected):
            cuts = np.flatnonzero(np.diff(lengths.cumsum() // _CHUNK_TOKENS)) + 1
            for records in np.split(selected.start + done + np.arange(len(lengths)), cuts):
                tokens = rows.documents.read(rows.documents.whole(records))
                excluded = set() if tokens.excluded is None else set(tokens.excluded.tolist())
                split = np.split(tokens.ids, tokens.bounds[1:-1])
                yield from (ids for place, ids in enumerate(split) if place not in excluded)
            done += len(lengths)
            report(done)


def _show_pending(pending: list[dict[str, Any]], cache_dir: str, console: Console) -> None:
    if not any(work["bytes"] for work in pending):  # A manifest is always written again.
        print_lines(console, [f"There is no data left to read into {cache_dir}."])
        return
    rows = [
        [work["source"], work["artifact"], work["parts"], work["tasks"], byte_size(work["bytes"])]
        for work in pending
    ]
    headers = ["source", "what to build", "parts", "tasks for workers", "data to read"]
    print_table(console, Table(f"To build in {cache_dir}", headers, rows, left=(0, 1)))
    lines = [f"That is about {byte_size(sum(work['bytes'] for work in pending))} to read. Nothing was built."]
    if any(work["parts"] is None for work in pending):
        lines.append("A line without parts depends on those above it, so its size is an estimate.")
    print_lines(console, lines)


def _source_line(result: dict[str, Any], name: str) -> str:
    counts = {noun: result[f"{noun}s"][name] for noun in ("token", "record")}
    held = " in ".join(counted(count, noun) for noun, count in counts.items() if count is not None)
    return f"{name}: {held}{', ' if held else ''}{counted(result['rows'][name], 'row')} per epoch."


def _closing_line(result: dict[str, Any]) -> str:
    unit = "rows" if None in result["tokens"].values() else "tokens"
    sizes, seconds = result["bytes"].values(), result["seconds"]
    files = f" from {byte_size(sum(sizes))} of files" if all(sizes) else ""
    return f"Prepared {rounded(sum(result[unit].values()))} {unit}{files} in {duration(seconds)}."


def show(result: dict[str, Any], console: Console) -> None:
    if "pending" in result:
        _show_pending(result["pending"], result["cache_dir"], console)
        return
    lines = [_source_line(result, name) for name in result["rows"]]
    lines += [
        f"{name}: it did not open, so a step that needs it will fail. {why}"
        for name, why in result["unopened"].items()
    ]
    lines += [f"{name}: exported to {prefix}.bin and .idx." for name, prefix in result["exported"].items()]
    if result["shard"]:
        lines.append(
            f"Shard {result['shard']} is in {result['cache_dir']}. When all have finished, run prepare "
            "once without --shard, to build the indexes that span files."
        )
    elif "export" in result:
        lines += [
            f"{name}: not exported, since an export holds only documents and conversations. Keep its files."
            for name in result["rows"]
            if name not in result["folders"]
        ]
        lines.append(f"The export's config is {os.path.join(result['export'], 'config.yaml')}.")
    elif not result["unopened"]:
        lines.append(f"All that this config needs is in {result['cache_dir']}.")
    if not result["shard"]:
        lines.append(_closing_line(result))
    print_lines(console, lines)
