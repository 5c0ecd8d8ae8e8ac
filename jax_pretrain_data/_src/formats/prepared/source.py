"""`format: prepared`."""

import dataclasses
import functools
import os
from collections.abc import Mapping
from typing import Any, ClassVar, cast

from jax_pretrain_data._src.core.checks import Checks
from jax_pretrain_data._src.core.errors import ConfigError, DataError, run_error
from jax_pretrain_data._src.core.options import OPAQUE
from jax_pretrain_data._src.corpus.context import Context
from jax_pretrain_data._src.corpus.listing import Listing
from jax_pretrain_data._src.corpus.tokens.manifest import list_tokens
from jax_pretrain_data._src.derived import Artifact
from jax_pretrain_data._src.formats.base import Format
from jax_pretrain_data._src.formats.file_source import FileSource, packing_required
from jax_pretrain_data._src.formats.prepared import format_1
from jax_pretrain_data._src.formats.prepared.description import NAME, Description, read_contents
from jax_pretrain_data._src.formats.prepared.indexes import CacheWithIndexes
from jax_pretrain_data._src.formats.prepared.shards import ExportedDocuments, ExportedShard
from jax_pretrain_data._src.packing.artifacts import StageLengths
from jax_pretrain_data._src.packing.keys import PackingKeys
from jax_pretrain_data._src.packing.packed import PackedRows
from jax_pretrain_data._src.packing.rows import Rows
from jax_pretrain_data._src.storage.cache_errors import CONFIG
from jax_pretrain_data._src.storage.file import File, digest

# These choose, shuffle and pack records, and so stay in the config. The other keys of a format decide tokens.
KEYS_THAT_STAY = frozenset({*(field.name for field in dataclasses.fields(FileSource)), "packing"})


@dataclasses.dataclass(frozen=True, kw_only=True)
class Prepared(Format):
    """One source's folder of `prepare --export`. It gives the original's batches, traces and states."""

    _records_can_move: ClassVar[bool] = False

    def _validate(self) -> None:
        super()._validate()
        if isinstance(self.path, tuple):
            raise ConfigError("path: got a list, but a prepared source is one folder. Make a source of each.")
        for field in dataclasses.fields(Format):
            if field.name not in KEYS_THAT_STAY and getattr(self, field.name) != field.default:
                raise ConfigError(f"{field.name}: an export's tokens are already made. Remove it.")

    def _open(self, context: Context, packing: PackingKeys | None) -> Rows:
        if self.packing is None and packing is None:
            raise packing_required(context)
        original, context = self._original(context)
        with context.checks.active():
            return original._open(context, packing)

    def _listing(self, context: Context) -> Listing:
        original, context = self._original(context)
        return original._packed_listing(context)

    def _artifacts(
        self, context: Context, packing: PackingKeys | None, lengths: StageLengths
    ) -> list[Artifact]:
        if self.packing is None and packing is None:
            raise packing_required(context)
        original, context = self._original(context, may_build_in_memory=False)
        with context.checks.active():
            return [
                one.within(context.checks.active) for one in original._artifacts(context, packing, lengths)
            ]

    def _options_in_state(self, rows: Rows) -> dict[str, Any]:
        own = cast(ExportedDocuments, cast(PackedRows, rows).documents.stored)
        return own.description.options | self._fingerprint()

    def _description_file(self, context: Context) -> File:
        folder, files = os.path.expanduser(str(self.path)), context.files.as_listed()
        if file := files.file(os.path.join(folder, NAME)):
            return file
        if files.file(os.path.join(folder, CONFIG)):
            raise ConfigError(
                f"path: {folder} is a whole export. Use its config.yaml, or name one source's folder."
            )
        raise ConfigError(
            f"path: {folder} has no {NAME}, so it is not an exported source, or the export did not finish. "
            "To finish it, run `jax-pretrain-data prepare --export` again."
        )

    def _original(self, context: Context, *, may_build_in_memory: bool = True) -> tuple["_Original", Context]:
        folder = os.path.expanduser(str(self.path))
        files = {path_in_source(file): file for file in context.files.under(folder)}
        version, contents = read_contents(self._description_file(context))
        description = format_1.description_of(contents) if version == 1 else Description(**contents)
        for path, size in description.sizes.items():
            if path not in files or files[path].size != size:
                state = "has another size than it should" if path in files else "is missing"
                raise DataError(f"{os.path.join(folder, path)} {state}. Copy the export again, whole.")
        encoder = context.encoder
        if encoder and description.tokenizer not in (None, encoder.identity, encoder.former_identity):
            raise run_error(
                f"tokenizer: source {context.name!r} was tokenised with another one, or with other keys. "
                "Use those of the export's config.yaml."
            )
        if version == 1:
            description = format_1.with_forms(description, files, context.cache)
            cache = context.cache.with_checks(Checks(format_1.ALLOWED))
            context = dataclasses.replace(
                context, cache=cache, vocab_size=context.vocab_size or format_1.ANY_ID
            )
        keys = {field.name: getattr(self, field.name) for field in dataclasses.fields(Format)}
        keys["columns"] = description.renamed
        original = _Original(**keys, description=description, files=files)
        place = ["prepared", digest(description.shards)]  # Its manifest is found wherever the folder is.
        cache = CacheWithIndexes(context.cache, description, files, may_build_in_memory)
        return original, dataclasses.replace(context, cache=cache, place=place)


def path_in_source(file: File) -> str:
    """How a description names a file: by its name and the two folders above it."""
    return "/".join(file.path.split("/")[-3:])


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Original(Format):
    """The source that was exported, as far as its description knows it."""

    description: Description = dataclasses.field(metadata=OPAQUE)
    files: Mapping[str, File] = dataclasses.field(metadata=OPAQUE)

    _records_can_move: ClassVar[bool] = False

    def _packed_listing(self, context: Context) -> Listing:
        shards = [
            ExportedShard(one, self.description, self.files, context.cache) for one in self.description.shards
        ]
        listing = list_tokens(shards, functools.partial(ExportedDocuments, self.description, shards), context)
        return dataclasses.replace(listing, size=sum(self.description.sizes.values()))
