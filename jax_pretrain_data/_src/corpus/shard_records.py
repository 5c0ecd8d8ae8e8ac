"""The records of a source's shards, as they are stored."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from jax_pretrain_data._src.core.counting import Parts, running_total
from jax_pretrain_data._src.core.errors import BadContent, DataError
from jax_pretrain_data._src.corpus.cached_columns import CachedColumns
from jax_pretrain_data._src.corpus.content_hash import ContentRule
from jax_pretrain_data._src.corpus.context import Context
from jax_pretrain_data._src.corpus.copies import refuse_copies
from jax_pretrain_data._src.corpus.file_hashes import hash_files, read_whole
from jax_pretrain_data._src.corpus.image_paths import ImagePaths
from jax_pretrain_data._src.corpus.listing import FileHashes, ForEachShard, Listing
from jax_pretrain_data._src.corpus.manifest import open_manifest
from jax_pretrain_data._src.corpus.origins import Origins
from jax_pretrain_data._src.corpus.record_copies import CachedCopy
from jax_pretrain_data._src.corpus.records import Location, Records
from jax_pretrain_data._src.corpus.shard_origins import ShardOrigins
from jax_pretrain_data._src.corpus.shards import (
    NumberedRecords,
    Shard,
    distinct_settings,
)
from jax_pretrain_data._src.derived import Artifact, Entry, EntryWriter
from jax_pretrain_data._src.storage.file import digest
from jax_pretrain_data._src.storage.gather import Upcoming
from jax_pretrain_data._src.text.columns import Columns, Record, renamed

# Decoded bytes that a shuffle mixes at once where records can only be read in large blocks. It decides the
# shuffled order, so it can never change.
WINDOW_BYTES = 256 << 20


class ShardRecords(Records):
    """It opens each shard when that is first read.

    Args:
        also_identified_by: JSON values that decide the records beside the shards, for states.
        settings: The same for cache keys, if the shards have no `settings`.
    """

    def __init__(
        self,
        shards: Sequence[Shard],
        columns: Columns,
        context: Context,
        also_identified_by: Sequence[Any] = (),
        image_root: str = "",
        settings: Any = None,
    ) -> None:
        self._settings = settings
        self._shards, self._columns, self._context = shards, columns, context
        self._also_identified_by = also_identified_by
        self._image_paths = ImagePaths(image_root, context.files)
        self._opened: dict[int, NumberedRecords] = {}
        files = [file for shard in shards for file in shard.files]
        self._manifest = open_manifest(
            "records", distinct_settings(shards), files, self._describe, context, read_whole(shards, context)
        )
        self._parts = Parts(self._manifest.array("counts"))
        if (size := self._manifest.notes["decoded_bytes"]) > WINDOW_BYTES:
            self.default_window = max(1, len(self) * WINDOW_BYTES // size)

    def _describe(self, writer: EntryWriter) -> dict[str, Any]:
        numbered = self._context.files.map(self._open, range(len(self._shards)))
        counts = np.array([len(one) for one in numbered], np.int64)
        writer.add("counts", counts)
        refuse_copies(
            (shard.file.path, _content_key(shard, one))
            for shard, one in zip(self._shards, numbered, strict=True)
            if len(one) and not shard._has_a_file_a_record
        )
        blocks = [
            one.blocks + first
            for one, first in zip(numbered, running_total(counts), strict=False)
            if one.blocks is not None
        ]
        has_blocks = len(blocks) == len(numbered)
        if has_blocks:
            writer.add("blocks", np.unique(np.concatenate(blocks)))
        return {
            "identities": [shard.identity for shard in self._shards],
            "cache_key": digest([[shard.cache_key, shard.settings] for shard in self._shards]),
            "has_blocks": has_blocks,
            "decoded_bytes": sum(one.decoded_bytes for one in numbered if one.must_decode),
        }

    def _open(self, number: int) -> NumberedRecords:
        return self._opened.setdefault(number, by_number(self._shards[number], self._context))

    def _numbered(self, number: int) -> NumberedRecords:
        if number not in self._opened:
            with self._context.checks.active():
                numbered = by_number(self._shards[number], self._context)
            if len(numbered) != (count := int(np.diff(self._parts.bounds[number : number + 2])[0])):
                raise DataError(
                    f"{self._shards[number].file.path}: it had {count:,} records when it was indexed, "
                    f"and now gives {len(numbered):,}. Run `jax-pretrain-data prepare` again."
                )
            self._opened.setdefault(number, numbered)
        return self._opened[number]

    def __len__(self) -> int:
        return self._parts.total

    @functools.cached_property
    def identity(self) -> str:
        return digest(self._manifest.notes["identities"], *self._also_identified_by)

    @property
    def content_hash(self) -> str | None:
        return self._manifest.notes["content"]

    @property
    def cache_key(self) -> str:
        return digest(self._manifest.notes["cache_key"], self._settings)

    @functools.cached_property
    def origins(self) -> Origins:
        return _NumberedOrigins(self._shards, self._parts, self._numbered)

    @functools.cached_property
    def blocks(self) -> np.ndarray | None:
        return self._manifest.array("blocks") if self._manifest.notes["has_blocks"] else None

    def locate(self, record: int) -> Location:
        shard, within = self._parts.find(record)
        return self._shards[shard].locate(*self._numbered(shard).stored_at(within))

    def will_read(self, upcoming: Upcoming) -> None:
        for shard, _, within in self._parts.split(upcoming.records):
            self._numbered(shard).will_read(within)

    def read(self, records: np.ndarray) -> Sequence[Record | BadContent]:
        found: dict[int, Record | BadContent] = {}

        def read_shard(part: tuple[int, np.ndarray, np.ndarray]) -> None:
            shard, places, within = part
            for place, stored in zip(places.tolist(), self._numbered(shard).read(within), strict=True):
                record = renamed(stored, self._columns)
                found[place] = self._image_paths.rooted(record, self._shards[shard].file)

        with self._context.checks.active():  # A format may report what it finds in a record.
            self._context.files.map(read_shard, self._parts.split(records))
        return [found[i] for i in range(len(records))]


class _NumberedOrigins(ShardOrigins):
    """Some shards know their identity and their records only once they are open."""

    def __init__(
        self, shards: Sequence[Shard], parts: Parts, opened: Callable[[int], NumberedRecords]
    ) -> None:
        super().__init__(shards, parts)
        self._opened = opened

    def identity(self, shard: int) -> Any:
        self._opened(shard)
        return super().identity(shard)

    def listed(self, shard: int) -> np.ndarray | None:
        return self._opened(shard).listed if isinstance(self._shards[shard], NumberedRecords) else None

    def columns(self, shard: int, names: Sequence[str], context: Context) -> CachedColumns:
        self._opened(shard)
        return super().columns(shard, names, context)

    def content_hashes(self, shard: int, rule: ContentRule, context: Context) -> Entry:
        self._opened(shard)
        return super().content_hashes(shard, rule, context)

    def records(self, shard: int) -> Iterable[Any]:
        self._opened(shard)
        return super().records(shard)


def _content_key(shard: Shard, numbered: NumberedRecords) -> Any:
    if isinstance(numbered, CachedCopy):
        return numbered.content_key
    return [shard.first, [file._content_hash or file.identity for file in shard.files]]


def by_number(shard: Shard, context: Context) -> NumberedRecords:
    hash_files(read_whole([shard], context), context)
    own = shard.by_number(context)
    return CachedCopy(shard, context) if own is None else own


def list_records(
    shards: Sequence[Shard],
    opener: Callable[[Context], Records],
    context: Context,
    columns: Columns = None,
    before_reading: Callable[[], None] = lambda: None,
) -> Listing:
    """The listing of shards whose records are read as they are stored."""

    def build(number: int) -> None:
        """Builds whatever index or copy the shard needs."""
        before_reading()
        len(by_number(shards[number], context))

    def inputs() -> list[Artifact]:
        return [FileHashes(shards, context), ForEachShard("records", shards, build, context)]

    size = sum(shard.file.size for shard in shards)
    return Listing(context, opener, size, inputs, shards, build, ContentRule(columns))
