"""`prepare`: builds all that a run needs in the cache, and can export its data."""

import argparse
import contextlib
import dataclasses
import os
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
from rich.console import Console

from jax_pretrain_data._src.cli.output import print_lines, print_table
from jax_pretrain_data._src.core.cores import usable_cores
from jax_pretrain_data._src.core.errors import ConfigError, quoted
from jax_pretrain_data._src.core.progress import progress
from jax_pretrain_data._src.formats import Megatron
from jax_pretrain_data._src.loader.config import read_keys
from jax_pretrain_data._src.loader.run import Run, run_context
from jax_pretrain_data._src.loader.settings import Settings
from jax_pretrain_data._src.packing.packed import PackedRows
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
    with _runner(settings, flags.workers, flags.ray) as runner:
        if flags.export:
            opened, folders = export(read_keys(flags.config, flags.set), settings, flags.export, runner)
        else:
            opened = prepare(settings, runner)
    errors = opened.unopened.errors
    result = {
        "cache_dir": opened.context.cache.folder,
        "shard": None,
        "rows": {rows.context.name: len(rows) for rows in opened.sources if rows.context.name not in errors},
        "unopened": {name: str(error) for name, error in errors.items()},
        "exported": _write_corpora(opened, flags.output) if flags.output else {},
    }
    return result | ({"export": flags.export, "folders": folders} if flags.export else {})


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
    rows = ([*work.values(), "estimate" if work["parts"] is None else ""] for work in pending)
    print_table(
        console, f"To build in {cache_dir}", ["source", "artifact", "parts", "tasks", "bytes", ""], rows
    )
    megabytes = sum(work["bytes"] for work in pending) / 1e6
    lines = [f"That is about {megabytes:,.1f} MB to read. Nothing was built."]
    if any(work["parts"] is None for work in pending):
        lines.append("An estimate comes from the files' sizes, since it depends on work above it.")
    print_lines(console, lines)


def show(result: dict[str, Any], console: Console) -> None:
    if "pending" in result:
        _show_pending(result["pending"], result["cache_dir"], console)
        return
    lines = [f"{name}: {rows:,} rows per epoch." for name, rows in result["rows"].items()]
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
    print_lines(console, lines)
