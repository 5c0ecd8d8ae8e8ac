"""The records of a source's shards as they are stored, for runs without `packing` and for attachments.

A start learns each shard's count of records from the manifest, and opens the shard when it is first read. A
shard that can only be scanned is copied to the cache once, and read from there.
"""

import base64
import functools
import json
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jax_pretrain_data._src.core.counting import Parts, running_total
from jax_pretrain_data._src.core.errors import BadContent, DataError, quoted
from jax_pretrain_data._src.core.limits import LIMITS
from jax_pretrain_data._src.corpus.content_hash import ContentRule
from jax_pretrain_data._src.corpus.context import Context
from jax_pretrain_data._src.corpus.image_paths import ImagePaths
from jax_pretrain_data._src.corpus.listing import FileHashes, ForEachShard, Listing
from jax_pretrain_data._src.corpus.manifest import (
    distinct_settings,
    hash_files,
    open_manifest,
    read_whole,
    refuse_copies,
)
from jax_pretrain_data._src.corpus.records import Collection, Records
from jax_pretrain_data._src.corpus.shard_list import ShardList
from jax_pretrain_data._src.corpus.shards import NumberedRecords, Shard, files_key, split_bytes
from jax_pretrain_data._src.derived import Artifact, EntryWriter
from jax_pretrain_data._src.storage.file import digest
from jax_pretrain_data._src.storage.gather import Upcoming
from jax_pretrain_data._src.text.columns import Columns, Record, renamed

_BINARY = "\0binary"  # In a copied record, the key of an object that stands for bytes or an array.


class ShardRecords(Records):
    """The records of these shards, with `columns` renamed.

    Args:
        also_identified_by: JSON values that decide the records beside the shards, for states.
    """

    def __init__(
        self,
        shards: Sequence[Shard],
        columns: Columns,
        context: Context,
        also_identified_by: Sequence[Any] = (),
        image_root: str = "",
    ) -> None:
        self._shards, self._columns, self._context = shards, columns, context
        self._also_identified_by = also_identified_by
        self._image_paths = ImagePaths(image_root, context.files)
        self._readers: dict[int, NumberedRecords] = {}
        files = [file for shard in shards for file in shard.files]
        self._manifest = open_manifest(
            "records", distinct_settings(shards), files, self._describe, context, read_whole(shards, context)
        )
        self._parts = Parts(self._manifest.array("counts"))
        if (size := self._manifest.notes["decoded_bytes"]) > LIMITS.window_bytes:
            self.default_window = max(1, len(self) * LIMITS.window_bytes // size)

    def _describe(self, writer: EntryWriter) -> dict[str, Any]:
        """Builds the manifest, which opens every shard."""
        readers = self._context.files.map(lambda shard: by_number(shard, self._context), self._shards)
        self._readers.update(enumerate(readers))
        counts = np.array([len(reader) for reader in readers], np.int64)
        writer.add("counts", counts)
        refuse_copies(
            (shard.file.path, reader.content_key if isinstance(reader, _CachedCopy) else files_key(shard))
            for shard, reader in zip(self._shards, readers, strict=True)
            if len(reader) and not shard.has_a_file_a_record and not shard.is_partial
        )
        blocks = [
            reader.blocks + first
            for reader, first in zip(readers, running_total(counts), strict=False)
            if reader.blocks is not None
        ]
        has_blocks = len(blocks) == len(readers)
        if has_blocks:
            writer.add("blocks", np.unique(np.concatenate(blocks)))
        return {
            "identities": [shard.identity for shard in self._shards],
            "cache_key": digest([[shard.cache_key, shard.settings] for shard in self._shards]),
            "has_blocks": has_blocks,
            "decoded_bytes": sum(reader.decoded_bytes for reader in readers if reader.must_decode),
        }

    def reader(self, shard: int) -> NumberedRecords:
        """The open shard with this number."""
        if shard not in self._readers:
            with self._context.checks.active():
                reader = by_number(self._shards[shard], self._context)
            if len(reader) != (count := int(np.diff(self._parts.bounds[shard : shard + 2])[0])):
                raise DataError(
                    f"{self._shards[shard].file.path}: it had {count:,} records when it was indexed, "
                    f"and now gives {len(reader):,}. Run `jax-pretrain-data prepare` again."
                )
            self._readers.setdefault(shard, reader)
        return self._readers[shard]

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
        return self._manifest.notes["cache_key"]

    @functools.cached_property
    def shard_list(self) -> ShardList:
        return ShardList(self._shards, self._parts, lambda shard, record: self.reader(shard).line_of(record))

    @functools.cached_property
    def blocks(self) -> np.ndarray | None:
        return self._manifest.array("blocks") if self._manifest.notes["has_blocks"] else None

    def will_read(self, upcoming: Upcoming) -> None:
        for shard, _, within in self._parts.split(upcoming.records):
            self.reader(shard).will_read(within)

    def read(self, records: np.ndarray) -> Sequence[Record | BadContent]:
        found: dict[int, Record | BadContent] = {}

        def read_shard(part: tuple[int, np.ndarray, np.ndarray]) -> None:
            shard, places, within = part
            for place, stored in zip(places.tolist(), self.reader(shard).read(within), strict=True):
                record = renamed(stored, self._columns)
                found[place] = self._image_paths.rooted(record, self._shards[shard].file)

        with self._context.checks.active():  # A format may report what it finds in a record.
            self._context.files.map(read_shard, self._parts.split(records))
        return [found[i] for i in range(len(records))]


def by_number(shard: Shard, context: Context) -> NumberedRecords:
    """Opens a shard, and builds whatever index or copy that needs."""
    hash_files(read_whole([shard], context), context)
    own = shard.by_number(context)
    return _CachedCopy(shard, context) if own is None else own


def list_records(
    shards: Sequence[Shard],
    opener: Callable[[Context], Collection],
    context: Context,
    columns: Columns = None,
    before_reading: Callable[[], None] = lambda: None,
) -> Listing:
    """The listing of shards whose records are read as they are stored."""

    def build(number: int) -> None:
        before_reading()
        len(by_number(shards[number], context))

    def inputs() -> list[Artifact]:
        return [FileHashes(shards, context), ForEachShard("records", shards, build, context)]

    size = sum(shard.file.size for shard in shards)
    return Listing(context, opener, size, inputs, shards, build, ContentRule(columns))


class _CachedCopy(NumberedRecords):
    """A shard's records as JSON, end to end. After two zeros, "index" has each one's end and its line."""

    def __init__(self, shard: Shard, context: Context) -> None:
        def build(writer: EntryWriter) -> None:
            end = 0
            writer.append_paged("index", np.zeros(2, np.int64))
            for chunk in shard.scan_chunks():
                stored = [_to_json(record) for record in chunk.records]
                writer.write(b"".join(stored))
                ends = end + np.cumsum(list(map(len, stored)))
                writer.append_paged("index", np.stack([ends, np.array(chunk.lines)], axis=1).reshape(-1))
                end = int(ends[-1])

        hash_files(() if shard.is_partial else shard.files, context)
        key = [shard.cache_key, shard.settings]
        self._entry = context.cache.entry("records", key, build, of=shard.file.path)

    @property
    def content_key(self) -> int:
        """The same for every copy of the records, under any compression."""
        return self._entry.content_hash(without=["index"])

    def __len__(self) -> int:
        return self._entry.count("index") // 2 - 1

    def read(self, records: np.ndarray) -> Sequence[Record | BadContent]:
        starts, ends = self._entry.take("index", np.append(2 * records, 2 * records + 2)).reshape(2, -1)
        stored = split_bytes(self._entry.read_ranges(starts, ends - starts), ends - starts)
        return list(map(_from_json, stored))

    def line_of(self, record: int) -> int:
        return int(self._entry.take("index", np.array([2 * record + 3]))[0])


def _to_json(record: Any) -> bytes:
    def binary(value: Any) -> Any:
        if isinstance(value, bytes):
            return {_BINARY: [base64.b64encode(value).decode()]}
        if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
            return {_BINARY: [base64.b64encode(value.tobytes()).decode(), value.dtype.str, value.shape]}
        raise DataError(f"A record holds {quoted(value)}, but must be made of JSON values, bytes and arrays.")

    return json.dumps(str(record) if isinstance(record, BadContent) else record, default=binary).encode()


def _from_json(stored: bytes) -> Record | BadContent:
    def binary(value: dict[str, Any]) -> Any:
        if _BINARY not in value:
            return value
        text, *array = value[_BINARY]
        data = base64.b64decode(text)
        return np.frombuffer(data, array[0]).reshape(array[1]).copy()[()] if array else data

    value = json.loads(stored, object_hook=binary if b"\\u0000binary" in stored else None)
    return BadContent(value) if isinstance(value, str) else value
