"""`prepare --export`: a folder that holds a run's tokens, indexes, plans and tokenizer, and stands alone.

1. Each source is prepared with its folder as its cache, so that workers write tokens nowhere else.
2. It is described, and the run is prepared again from those drafts, which shows the indexes that it reads.
3. Each `source.json` is published. Of exports that race, the first to do so goes on and the others stop.
4. Whatever a source's folder holds besides is deleted, and `config.yaml` is written.

Nothing that a published description names is ever replaced or deleted.
"""

import dataclasses
import json
import os
import re
from collections.abc import Mapping
from typing import Any, NamedTuple, cast

import yaml

from jax_pretrain_data._src.core.errors import ConfigError, DataError, keys_of
from jax_pretrain_data._src.corpus.context import Context
from jax_pretrain_data._src.corpus.shards import Shard
from jax_pretrain_data._src.derived.export_schema import CONFIG_HEADER, VERSION, Description, path_in_source
from jax_pretrain_data._src.formats.base import Format
from jax_pretrain_data._src.formats.prepared.source import KEYS_THAT_STAY, Prepared
from jax_pretrain_data._src.loader.run import Run, run_context
from jax_pretrain_data._src.loader.settings import Settings
from jax_pretrain_data._src.loader.vocabulary import vocab_size_of
from jax_pretrain_data._src.packing.packed import PackedRows
from jax_pretrain_data._src.prepare.export_folder import (
    EXCLUDE_FOLDER,
    TOKENIZER_FOLDER,
    ExportFolder,
    belongs_to_another,
    refuse_inside,
)
from jax_pretrain_data._src.prepare.export_source import Copy, Draft, describe, made_from
from jax_pretrain_data._src.prepare.run import prepare
from jax_pretrain_data._src.prepare.tasks import Runner
from jax_pretrain_data._src.storage.file import digest
from jax_pretrain_data._src.storage.locations import absolute
from jax_pretrain_data._src.storage.writing import CONFIG

_NOT_OF_THE_DATA = ("storage", "cache_dir", "cache", "threads", "prefetch")
_SECRETS = ("access_key_id", "secret_access_key")


class Exported(NamedTuple):
    run: Run
    folders: dict[str, str]  # by source


def export(keys: Mapping[str, Any], settings: Settings, path: str, runner: Runner | None) -> Exported:
    """`keys` are the config that `settings` was made of."""
    if settings.cache == "rebuild":
        raise ConfigError("cache: an export never replaces a file. To 'rebuild', name an empty cache_dir.")
    if settings.shrink_to:
        raise ConfigError(
            "shrink_to: an export holds whole sources. Remove it, and set it on the export's config."
        )
    context, path = run_context(settings), absolute(path).rstrip("/")
    shards = {name: _packed_shards(settings, name, context) for name in settings.sources}
    refuse_inside(path, settings, shards)
    if not (names := _exportable(settings, shards, context, runner)):
        raise ConfigError("--export: no source of this config holds documents or conversations to export.")
    folder = ExportFolder(path, names, context.files)
    config = {key: value for key, value in keys.items() if key not in _NOT_OF_THE_DATA}
    folder.claim({"version": VERSION, "config": digest(json.dumps(config, default=str))})
    is_finished = folder.is_finished()
    published = {name: description for name in names if (description := folder.description(name))}
    for name, description in published.items():
        if description.made_from != made_from(settings.sources[name], shards[name], context):
            raise belongs_to_another(folder.of(name))
    if is_finished and (lost := [name for name in names if name not in published]):
        raise belongs_to_another(folder.of(lost[0]))
    try:
        run = _write_sources(settings, folder, published, runner)
    except (DataError, FileNotFoundError):
        if not is_finished and folder.is_finished():  # The winner of a race has deleted this one's work.
            raise belongs_to_another(path) from None
        raise
    finally:  # Also after a lost race, in which this process may have added files to the winner's.
        if not is_finished:
            folder.delete_undescribed()
    for name, content in _config_files(keys, run, folder.names).items():  # The config comes last.
        folder.write(name, content)
    return Exported(run, {name: folder.of(name) for name in names})


def _packed_shards(settings: Settings, name: str, context: Context) -> list[Shard]:
    """The shards of a source that packs the records of files. Any other source has none."""
    source = settings.sources[name]
    if not isinstance(source, Format) or isinstance(source, Prepared):
        return []
    own = source._own_context(dataclasses.replace(context, name=name))
    with keys_of(f"sources.{name}"), own.checks.active():
        return list(source._shards(own)) if source.packing or settings.packing else []


def _exportable(
    settings: Settings, shards: Mapping[str, list[Shard]], context: Context, runner: Runner | None
) -> list[str]:
    # An export names a record by its shard's file and a number, which a folder of images does not.
    names = [
        name for name, own in shards.items() if own and not any(shard.has_a_file_a_record for shard in own)
    ]
    if not settings.image_tokens and not context.segment_columns:
        return names
    # Images and raw columns are read from the original files, and tokenising shows which sources have any.
    rows = _rows_by_name(prepare(settings, runner))
    return [name for name in names if not rows[name].documents.spec.has_records]


def _write_sources(
    settings: Settings, folder: ExportFolder, published: Mapping[str, Description], runner: Runner | None
) -> Run:
    """Writes the sources that are not `published` yet. Returns the run that reads the export."""
    names = [name for name in folder.names if name not in published]

    def as_exported(name: str, kind: type[Prepared], **keys: Any) -> Prepared:
        stay = {key: getattr(settings.sources[name], key) for key in KEYS_THAT_STAY}
        return kind._from_mapping(stay | {"path": folder.of(name)} | keys)

    def prepare_with(
        sources: Mapping[str, Format], descriptions: Mapping[str, Description], asked: set[str] | None = None
    ) -> Run:
        sources = settings.sources | {name: as_exported(name, Prepared) for name in published} | {**sources}
        sizes = (description.vocab_size for description in descriptions.values())
        changed = dataclasses.replace(
            settings, sources=sources, vocab_size=next(filter(None, sizes), settings.vocab_size)
        )
        run = prepare(changed, runner, folder.path if names else None, asked)
        if names:
            run.unopened.check_all()  # A run may do without a retired source, but its export may not.
        return run

    moved = {name: Copy.of(settings.sources[name], folder.of(name)) for name in names}
    run = prepare_with(moved, published)
    if not names:
        return run
    drafts, readers = {}, {}
    for name in names:
        source = settings.sources[name]
        size = vocab_size_of(run) if source.preprocess else None
        drafts[name] = describe(source, _rows_by_name(run)[name])._replace(vocab_size=size)
        path = folder.write_draft(name, drafts[name])
        readers[name] = as_exported(name, Draft, description_path=path, cache_dir=folder.of(name))
    needed: set[str] = set()
    run = prepare_with(readers, {**published, **drafts}, needed)
    for name, draft in drafts.items():
        found = [file for file in folder.files.under(folder.of(name)) if file.name in needed]
        indexes = dict(sorted((path_in_source(file), file.size) for file in found))
        folder.publish(name, draft._replace(indexes=indexes))
    return run


def _rows_by_name(run: Run) -> dict[str, PackedRows]:
    return dict(zip(run.names, cast(list[PackedRows], run.sources), strict=True))


def _config_files(keys: Mapping[str, Any], run: Run, folders: Mapping[str, str]) -> dict[str, bytes]:
    """The export's config and the small files that it names, by their paths in it. The config is last."""
    config = dict(keys)
    files: dict[str, bytes] = {}
    config.pop("cache", None)
    if run.settings.vocab_size:  # It has room for the ids of a `preprocess` key, which is gone.
        config["vocab_size"] = run.settings.vocab_size
    if folders.keys() == keys["sources"].keys():  # Otherwise the sources that stay behind need them.
        config.pop("storage", None)
        config.pop("cache_dir", None)
    lists: dict[str, str] = {}
    config["sources"] = sources = {name: dict(source) for name, source in keys["sources"].items()}
    for name, source in sources.items():
        if isinstance(path := source.get("exclude"), str):
            if path not in lists and (file := run.context.files.file(os.path.expanduser(path))):
                lists[path] = f"{EXCLUDE_FOLDER}/{len(lists)}-{file.name}"
                files[lists[path]] = file.read(0, file.size)
            source["exclude"] = f"${{config}}/{lists.get(path)}"
        if name in folders:
            stay = KEYS_THAT_STAY - {"path", "storage", "cache_dir"}
            sources[name] = {"format": "prepared", "path": f"${{config}}/{folders[name]}"}
            sources[name] |= {key: value for key, value in source.items() if key in stay}
    for owner in (config, *sources.values()):
        if owner.get("storage"):
            owner["storage"] = {key: value for key, value in owner["storage"].items() if key not in _SECRETS}
    if encoder := run.context.encoder:
        config["tokenizer"] = tokenizer = dict(keys["tokenizer"])
        saved = {f"{TOKENIZER_FOLDER}/{name}": content for name, content in encoder.saved_files().items()}
        if saved:
            tokenizer["path"] = f"${{config}}/{next(iter(saved))}"
            tokenizer.pop("revision", None)
        if encoder.given_template:
            tokenizer["chat_template"] = encoder.given_template
        files |= saved
    return files | {
        CONFIG: (CONFIG_HEADER + yaml.dump(config, Dumper=_Dumper, sort_keys=False, width=110)).encode()
    }


class _Dumper(yaml.SafeDumper):
    """It quotes all text but plain words, since we read more spellings as numbers than PyYAML does."""

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.ScalarNode:
        is_word = re.fullmatch(r"[A-Za-z_][\w./-]*", text, re.ASCII)
        return self.represent_scalar("tag:yaml.org,2002:str", text, None if is_word else '"')


_Dumper.add_representer(str, _Dumper.represent_text)
