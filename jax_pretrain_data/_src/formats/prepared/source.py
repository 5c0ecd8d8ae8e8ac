"""`format: prepared`: one source of an export, which stands in for original files that may be gone.

The source's description (`derived/export_schema.py`) becomes shards that answer with the original's paths,
identities and tokens. They are selected, packed and traced as the original's were.
"""

import collections
import dataclasses
import functools
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, cast

import numpy as np

from jax_pretrain_data._src.core.checks import Checks
from jax_pretrain_data._src.core.counting import running_total
from jax_pretrain_data._src.core.errors import ConfigError, DataError, run_error
from jax_pretrain_data._src.core.options import OPAQUE
from jax_pretrain_data._src.corpus.cells import CachedColumns
from jax_pretrain_data._src.corpus.content_hash import ContentRule, hash_of_ids
from jax_pretrain_data._src.corpus.context import Context
from jax_pretrain_data._src.corpus.listing import Listing
from jax_pretrain_data._src.corpus.tokens.documents import ShardDocuments
from jax_pretrain_data._src.corpus.tokens.manifest import list_tokens
from jax_pretrain_data._src.corpus.tokens.shards import EntryTokens, ShardSummary, TokenLayout
from jax_pretrain_data._src.derived import FORMAT, Build, BuildId, Cache, Entry
from jax_pretrain_data._src.derived.cache import ExportedEntry
from jax_pretrain_data._src.derived.export_schema import (
    FORM_KEYS,
    NAME,
    SHARD_DEFAULTS,
    Description,
    path_in_source,
    read_contents,
)
from jax_pretrain_data._src.formats.base import Format
from jax_pretrain_data._src.formats.prepared import format_1
from jax_pretrain_data._src.formats.prepared.format_1 import holds_stored_ids
from jax_pretrain_data._src.sources.opening import MaybePacking, Opening
from jax_pretrain_data._src.sources.source import FileSource, packing_required
from jax_pretrain_data._src.storage.file import File, MemoryFile, digest
from jax_pretrain_data._src.storage.writing import CONFIG

# These choose, shuffle and pack records, and so stay in the config. The other keys of a format decide tokens.
KEYS_THAT_STAY = frozenset({*(field.name for field in dataclasses.fields(FileSource)), "packing"})
_NO_BYTES = np.zeros(0, np.uint8)
_TOKENS_AT_ONCE = 1 << 22


@dataclasses.dataclass(frozen=True, kw_only=True)
class Prepared(Format):
    """One source's folder of `prepare --export`. Keys that would change its tokens are refused."""

    _records_can_move: ClassVar[bool] = False

    def _validate(self) -> None:
        super()._validate()
        if isinstance(self.path, tuple):
            raise ConfigError("path: got a list, but a prepared source is one folder. Make a source of each.")
        for field in dataclasses.fields(Format):
            if field.name not in KEYS_THAT_STAY and getattr(self, field.name) != field.default:
                raise ConfigError(f"{field.name}: an export's tokens are already made. Remove it.")

    def _open(self, context: Context, packing: MaybePacking) -> Opening:
        if self.packing is None and packing is None:
            raise packing_required(context)

        def opening(*, may_build_in_memory: bool) -> Opening:
            original, own = self._original(context, may_build_in_memory=may_build_in_memory)
            with own.checks.active():
                return original._open(own, packing).within(own.checks.active)

        return Opening(
            lambda: opening(may_build_in_memory=True).rows(),
            lambda lengths: opening(may_build_in_memory=False).artifacts(lengths),
        )

    def _listing(self, context: Context) -> Listing:
        original, context = self._original(context)
        return original._packed_listing(context)

    def _options_in_state(self, rows: Any) -> dict[str, Any]:
        own = cast(ExportedDocuments, rows.documents.stored)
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


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Original(Format):
    """The source that was exported, as far as its description knows it."""

    description: Description = dataclasses.field(metadata=OPAQUE)
    files: Mapping[str, File] = dataclasses.field(metadata=OPAQUE)

    _records_can_move: ClassVar[bool] = False

    def _packed_listing(self, context: Context) -> Listing:
        shards = [
            ExportedShard(shard, self.description, self.files, context.cache)
            for shard in self.description.shards
        ]
        listing = list_tokens(shards, functools.partial(ExportedDocuments, self.description, shards), context)
        return dataclasses.replace(listing, size=sum(self.description.sizes.values()))


class ExportedShard(EntryTokens):
    """One object of a description's `shards`. `files` has the export's files by their paths there."""

    def __init__(
        self, described: dict[str, Any], description: Description, files: Mapping[str, File], cache: Cache
    ) -> None:
        super().__init__(MemoryFile(described["file"], _NO_BYTES))
        self._described = collections.ChainMap(described, SHARD_DEFAULTS)
        self._description, self._files, self._cache = description, files, cache
        self.first = described["first"]
        self._entry: Entry | None = None

    def _open(self, key: str) -> Entry:
        return ExportedEntry(self._cache, self._files[self._described[key]], key, self.file.path)

    @property
    def entry(self) -> Entry:
        self._entry = self._entry or self._open("tokens")
        return self._entry

    @property
    def files(self) -> Sequence[File]:
        return ()

    @property
    def identity(self) -> Any:
        return self._described["identity"]

    @property
    def cache_key(self) -> str:
        return self.entry.key

    def describe(self) -> ShardSummary:
        described = self._described
        form = {key: described[key] for key in FORM_KEYS}
        form |= {key: tuple(names) for key, names in form.items() if isinstance(names, list)}
        form["array_fields"] = tuple(map(tuple, form["array_fields"]))
        return ShardSummary(
            layout=TokenLayout(**form),
            record_count=described["records"],
            lengths_at=described["lengths_at"],
            bad_count=described["bad_records"],
            largest_id=described["largest_id"],
            build=BuildId(described["build"]),
        )

    def scan(self) -> Iterable[Any]:
        """The original's records are gone."""
        return ()

    def cached_columns(self, names: Sequence[str], cache: Cache) -> CachedColumns:
        compared = self._description.compared
        if missing := set(names) - set(compared):
            raise ConfigError(
                f"where.{min(missing)}: the export holds only the columns that its config compared: "
                f"{', '.join(compared) or 'none'}. Use those, or export the data again."
            )
        return CachedColumns(self._open("cells"))

    def content_hashes(self, rule: ContentRule, cache: Cache) -> Entry:
        if self._described["hashes"]:
            return self._open("hashes")
        if self.summary.record_count and not holds_stored_ids(self._description, self._described):
            raise ConfigError(
                "holdout: it goes by a record's text, and an export of format 1 has only its tokens. Export "
                "the data again, or give this source `holdout: 0` and split it with `sample`."
            )
        return super().content_hashes(rule, cache)

    def scan_hashes(self, rule: ContentRule) -> Iterator[int]:
        form, bounds = self.summary.layout, running_total(self.entry.array("lengths"))
        firsts = np.flatnonzero(np.diff(bounds[:-1] // _TOKENS_AT_ONCE, prepend=-1)).tolist()
        for first, stop in itertools.pairwise([*firsts, len(bounds) - 1]):
            own = bounds[first : stop + 1]
            stored = self.entry.read_ranges(form.width * own[:1], form.width * (own[-1:] - own[0]))
            ids = stored.view(form.dtype)[:: len(form.columns)]
            yield from map(hash_of_ids, np.split(np.where(ids < 0, ~ids, ids), own[1:-1] - own[0]))


class ExportedDocuments(ShardDocuments):
    def __init__(self, description: Description, shards: Sequence[ExportedShard], context: Context) -> None:
        super().__init__(shards, shards, context, working_directory=description.working_directory or "")
        self.description = description
        ends = description.end_tokens  # The run may have no tokenizer to ask.
        self.spec = dataclasses.replace(self.spec, end_tokens=(ends[0], ends[1]) if ends else None)

    @classmethod
    def joined(cls, several: Sequence[Any]) -> Any:
        return ShardDocuments.joined(several)

    @property
    def content_hash(self) -> str | None:
        """The hash of the original's files."""
        return self.description.content_hash

    @property
    def withheld(self) -> np.ndarray:
        shards = zip(self.description.shards, self.parts.bounds.tolist(), strict=False)
        return np.array(
            [first + record for shard, first in shards for record in shard.get("withheld", ())], np.int64
        )


class CacheWithIndexes(Cache):
    """The run's cache, behind those of an export's indexes that are whole and in the cache's own layout."""

    def __init__(
        self, cache: Cache, description: Description, files: Mapping[str, File], may_build_in_memory: bool
    ) -> None:
        vars(self).update(vars(cache))
        self._indexes = {
            files[path].name: files[path]
            for path, size in description.indexes.items()
            if path.startswith(f"{FORMAT}/") and path in files and files[path].size == size
        }
        lacks_some = not self._indexes or len(self._indexes) < len(description.indexes)
        # An export must open without `prepare`, also where nothing can be written.
        self._may_build_in_memory = lacks_some and may_build_in_memory

    def entry(self, kind: str, key: Any, build: Build, *, of: str, **options: Any) -> Entry:
        if self._may_build_in_memory:
            options["is_dispensable"] = True
        entry = super().entry(kind, key, build, of=of, **options)
        file = self._indexes.get(entry.key)
        return ExportedEntry(self, file, kind, of, build) if file else entry
