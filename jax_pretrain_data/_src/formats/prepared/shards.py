"""The shards and documents of an export. They answer for files that may be gone."""

import collections
import copy
import dataclasses
import functools
import itertools
import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jax_pretrain_data._src.core.counting import running_total
from jax_pretrain_data._src.core.errors import ConfigError
from jax_pretrain_data._src.corpus.cached_columns import CachedColumns
from jax_pretrain_data._src.corpus.content_hash import ContentRule, hash_of_ids
from jax_pretrain_data._src.corpus.context import Context
from jax_pretrain_data._src.corpus.origins import Origins
from jax_pretrain_data._src.corpus.records import Location
from jax_pretrain_data._src.corpus.shard_origins import ShardOrigins
from jax_pretrain_data._src.corpus.tokens.bad_lists import BadList
from jax_pretrain_data._src.corpus.tokens.documents import ShardDocuments
from jax_pretrain_data._src.corpus.tokens.shards import Facts, Form, TokenShard, lengths_in
from jax_pretrain_data._src.corpus.tokens.writer import table_of
from jax_pretrain_data._src.derived import BuildId, Cache, Entry
from jax_pretrain_data._src.derived.cache import ExportedEntry
from jax_pretrain_data._src.formats.prepared.description import FORM_KEYS, SHARD_DEFAULTS, Description
from jax_pretrain_data._src.formats.prepared.format_1 import holds_stored_ids
from jax_pretrain_data._src.storage.file import File, MemoryFile

_NO_BYTES = np.zeros(0, np.uint8)
_TOKENS_AT_ONCE = 1 << 22


class ExportedShard(TokenShard):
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

    def describe(self) -> Facts:
        described = self._described
        form = {key: described[key] for key in FORM_KEYS}
        form |= {key: tuple(names) for key, names in form.items() if isinstance(names, list)}
        return Facts(
            form=Form(**form),
            record_count=described["records"],
            lengths_at=described["lengths_at"],
            bad_count=described["bad_records"],
            largest_id=described["largest_id"],
            build=BuildId(described["build"]),
        )

    def tokens_file(self) -> File:
        return self._files[self._described["tokens"]]

    def lengths_file(self) -> File:
        return self.tokens_file()

    def lengths(self) -> Iterator[np.ndarray]:
        return lengths_in(self.entry)

    def repair_lengths(self) -> None:
        self.entry.array("lengths")  # It raises the error that names the export.

    def scan(self) -> Iterable[Any]:
        """The original's records are gone."""
        return ()

    def record_field(self, name: str, records: np.ndarray) -> np.ndarray:
        if name in self.facts.form.record_fields:
            return self.entry.take(table_of(name), records)
        return super().record_field(name, records)

    def is_bad(self, records: np.ndarray) -> np.ndarray:
        return BadList(self.entry).holds(records) if self.facts.bad_count else super().is_bad(records)

    def bad_records(self) -> Iterator[tuple[Location, str]]:
        for record, problem in BadList(self.entry) if self.facts.bad_count else ():
            yield self.locate(record), problem

    def locate(self, record: int, line: int | None = None) -> Location:
        has_lines = self.entry.count("lines")
        return super().locate(
            record, int(self.entry.take("lines", np.array([record]))[0]) if has_lines else None
        )

    def _cached_columns(self, names: Sequence[str], context: Context) -> CachedColumns:
        compared = self._description.compared
        if missing := set(names) - set(compared):
            raise ConfigError(
                f"where.{min(missing)}: the export holds only the columns that its config compared: "
                f"{', '.join(compared) or 'none'}. Use those, or export the data again."
            )
        return CachedColumns(self._open("cells"))

    def _content_hashes(self, rule: ContentRule, context: Context) -> Entry:
        if self._described["hashes"]:
            return self._open("hashes")
        if self.facts.record_count and not holds_stored_ids(self._description, self._described):
            raise ConfigError(
                "holdout: it goes by a record's text, and an export of format 1 has only its tokens. Export "
                "the data again, or give this source `holdout: 0` and split it with `sample`."
            )
        return super()._content_hashes(rule, context)

    def _scan_hashes(self, rule: ContentRule) -> Iterator[int]:
        form, bounds = self.facts.form, running_total(self.entry.array("lengths"))
        firsts = np.flatnonzero(np.diff(bounds[:-1] // _TOKENS_AT_ONCE, prepend=-1)).tolist()
        for first, stop in itertools.pairwise([*firsts, len(bounds) - 1]):
            own = bounds[first : stop + 1]
            stored = self.entry.read_ranges(form.width * own[:1], form.width * (own[-1:] - own[0]))
            ids = stored.view(form.dtype)[:: len(form.columns)]
            yield from map(hash_of_ids, np.split(np.where(ids < 0, ~ids, ids), own[1:-1] - own[0]))


class ExportedDocuments(ShardDocuments):
    def __init__(self, description: Description, shards: Sequence[ExportedShard], context: Context) -> None:
        super().__init__(shards, shards, context)
        self.description = description
        ends = description.end_tokens  # The run may have no tokenizer to ask.
        self.spec = dataclasses.replace(self.spec, end_tokens=(ends[0], ends[1]) if ends else None)

    @classmethod
    def joined(cls, several: Sequence[Any]) -> Any:
        return ShardDocuments.joined(several)

    @property
    def content_hash(self) -> str | None:
        """That of the original's files."""
        return self.description.content_hash

    @property
    def withheld(self) -> np.ndarray:
        shards = zip(self.description.shards, self.parts.bounds.tolist(), strict=False)
        return np.array(
            [first + record for shard, first in shards for record in shard.get("withheld", ())], np.int64
        )

    @functools.cached_property
    def origins(self) -> Origins:
        origins = _ExportedOrigins(self.stored_shards, self.parts)
        origins.working_directory = self.description.working_directory or ""
        return origins


class _ExportedOrigins(ShardOrigins):
    working_directory = ""

    def named(self, names: Collection[str]) -> dict[str, list[int]]:
        """A file that had a relative path also answers to the whole path that it had then."""
        whole = copy.copy(self)
        whole.paths = [
            one if "://" in one else os.path.join(self.working_directory, one) for one in self.paths
        ]
        return super().named(names) | Origins.named(whole, names)
