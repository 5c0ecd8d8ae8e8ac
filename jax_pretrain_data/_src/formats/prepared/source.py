"""`format: prepared`."""

import copy
import dataclasses
import os
from collections.abc import Sequence
from typing import Any

from jax_pretrain_data._src.data.context import Context
from jax_pretrain_data._src.data.documents import Documents
from jax_pretrain_data._src.data.records import Records
from jax_pretrain_data._src.data.shards import Shard
from jax_pretrain_data._src.data.tokens.cached import CachedTokens
from jax_pretrain_data._src.errors import ConfigError, DataError, run_error
from jax_pretrain_data._src.formats.base import Format
from jax_pretrain_data._src.formats.file_source import FileSource
from jax_pretrain_data._src.formats.prepared.description import NAME, Description
from jax_pretrain_data._src.options import OPAQUE
from jax_pretrain_data._src.packing.keys import PackingKeys
from jax_pretrain_data._src.packing.rows import Rows
from jax_pretrain_data._src.storage.file import File, digest

# These choose, shuffle and pack records, and so stay in the config. The other keys of a format decide tokens.
KEYS_THAT_STAY = frozenset({*(field.name for field in dataclasses.fields(FileSource)), "packing"})


@dataclasses.dataclass(frozen=True, kw_only=True)
class Prepared(Format):
    """One source's folder of `prepare --export`. It gives the original's batches, traces and states."""

    def _validate(self) -> None:
        super()._validate()
        if isinstance(self.path, tuple):
            raise ConfigError("path: got a list, but a prepared source is one folder. Make a source of each.")
        for field in dataclasses.fields(self):
            if field.name not in KEYS_THAT_STAY and getattr(self, field.name) != field.default:
                raise ConfigError(f"{field.name}: an export's tokens are already made. Remove it.")

    def _open(self, context: Context, packing: PackingKeys | None) -> Rows:
        if self.packing is None and packing is None:
            raise run_error(
                f"packing: source {context.name!r} holds sequences of any length, so this key is required."
            )
        original, context = self._original(context)
        return original._open(context, packing)

    def _collection(self, context: Context) -> Records | Documents:
        original, context = self._original(context)
        return original._documents(context)

    def _prepare(self, context: Context, packing: PackingKeys | None, share: slice) -> None:
        """No file of it needs work."""

    def _options_in_state(self, rows: Rows) -> dict[str, Any]:
        return {**(rows.context.original_options or {}), **self._fingerprint()}

    def _original(self, context: Context) -> tuple["Original", Context]:
        folder = os.path.expanduser(str(self.path))
        listed = {"/".join(file.path.split("/")[-3:]): file for file in context.files.under(folder)}
        description = Description.read(_find_description(folder, context))
        for path, size in description.sizes.items():
            if path not in listed or listed[path].size != size:
                state = "has another size than it should" if path in listed else "is missing"
                raise DataError(f"{os.path.join(folder, path)} {state}. Copy the export again, whole.")
        if context.encoder and description.tokenizer not in (None, context.encoder.identity):
            raise run_error(
                f"tokenizer: source {context.name!r} was tokenised with another one, or with other keys. "
                "Use those of the export's config.yaml."
            )
        cache = copy.copy(context.cache)
        cache.exported = {os.path.basename(path): listed[path] for path in description.sizes}
        original = Original(**self._keys() | description.keys, description=description)
        return original, original.context(dataclasses.replace(context, cache=cache))


def _find_description(folder: str, context: Context) -> File:
    files = context.files.as_listed()
    if file := files.file(os.path.join(folder, NAME)):
        return file
    if files.file(os.path.join(folder, "config.yaml")):
        raise ConfigError(
            f"path: {folder} is a whole export. Use its config.yaml, or name one source's folder."
        )
    raise ConfigError(
        f"path: {folder} has no {NAME}, so it is not an exported source, or the export did not finish. To "
        "finish it, run `jax-pretrain-data prepare --export` again."
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Original(Format):
    """The source that was exported, as far as its description knows it."""

    description: Description = dataclasses.field(metadata=OPAQUE)

    def context(self, context: Context) -> Context:
        """Its manifest is found wherever the folder is."""
        place = ["prepared", digest(self.description.shards)]
        return dataclasses.replace(context, place=place, original_options=self.description.options)

    def _shards(self, context: Context) -> Sequence[Shard]:
        return self.description.original_shards(str(self.path))

    def _token_caches(self, shards: Sequence[Shard], context: Context) -> list[CachedTokens]:
        context, description = dataclasses.replace(context, reading=self._reading), self.description
        return [
            CachedTokens(shard, self.columns, context, description.settings[described["token_settings"]])
            for shard, described in zip(shards, description.shards, strict=True)
        ]

    def _documents(self, context: Context) -> Documents:
        documents, ends = super()._documents(context), self.description.end_tokens
        documents.end_tokens = (ends[0], ends[1]) if ends else None  # The run may have no tokenizer to ask.
        return documents
