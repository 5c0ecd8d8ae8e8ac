"""A copy of a shard's records in the cache, for formats that can only be read in order."""

import base64
import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from jax_pretrain_data._src.core.errors import BadContent, DataError, quoted
from jax_pretrain_data._src.corpus.context import Context
from jax_pretrain_data._src.corpus.file_hashes import hash_files
from jax_pretrain_data._src.corpus.shards import (
    NumberedRecords,
    Shard,
    in_chunks,
    split_bytes,
)
from jax_pretrain_data._src.derived import EntryWriter
from jax_pretrain_data._src.text.columns import Record


class CachedCopy(NumberedRecords):
    def __init__(self, shard: Shard, context: Context) -> None:
        def build(writer: EntryWriter) -> None:
            end = 0
            writer.append_to_table("index", np.zeros(2, np.int64))
            for chunk in in_chunks(shard):
                stored = [_to_json(record) for record in chunk.records]
                writer.write(b"".join(stored))
                ends = end + np.cumsum([len(one) for one in stored])
                writer.append_to_table("index", np.stack([ends, np.array(chunk.lines)], axis=1).reshape(-1))
                end = int(ends[-1])

        hash_files(shard.files, context)
        key = [shard.cache_key, shard.settings]
        self._entry = context.cache.entry("records", key, build, of=shard.file.path)

    # The index holds two values for each record, after two zeros: where it ends, and its line.

    @property
    def content_key(self) -> int:
        """The same for every copy of the records, under any compression."""
        return self._entry.content_hash(without=["index"])

    def __len__(self) -> int:
        return self._entry.count("index") // 2 - 1

    def read(self, records: np.ndarray) -> Sequence[Record | BadContent]:
        starts, ends = self._entry.take("index", np.append(2 * records, 2 * records + 2)).reshape(2, -1)
        stored = split_bytes(self._entry.read_ranges(starts, ends - starts), ends - starts)
        return [_from_json(one) for one in stored]

    def stored_at(self, record: int) -> tuple[int, int | None]:
        return record, int(self._entry.take("index", np.array([2 * record + 3]))[0])


_BINARY = "\0binary"  # the key of an object that stands for bytes or an array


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
        text, *form = value[_BINARY]
        data = base64.b64decode(text)
        return np.frombuffer(data, form[0]).reshape(form[1]).copy()[()] if form else data

    value = json.loads(stored, object_hook=binary if b"\\u0000binary" in stored else None)
    return BadContent(value) if isinstance(value, str) else value
