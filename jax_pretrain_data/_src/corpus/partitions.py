"""A folder `key=value`, as Spark, Hive and pyarrow write, is a column of the records below it.

The column exists only where a key of the source names it, and a value that a record stores comes first.
"""

import re
import urllib.parse
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import numpy as np

from jax_pretrain_data._src.core.errors import BadContent
from jax_pretrain_data._src.corpus.content_hash import ContentRule
from jax_pretrain_data._src.corpus.context import Context
from jax_pretrain_data._src.corpus.shards import (
    DerivedShard,
    NumberedRecords,
    Scanned,
    Shard,
    Slices,
    Stretch,
)
from jax_pretrain_data._src.text.columns import Record

_NULL = "__HIVE_DEFAULT_PARTITION__"
_TYPES: dict[str, Callable[[str], Any]] = {
    r"-?[0-9]{1,18}": int,
    r"-?[0-9]{1,15}(\.[0-9]+)?": float,
    "(?i)true|false": lambda text: text[0] in "tT",
}


def with_partitions(
    shards: Sequence[Shard], compared: Collection[str], read: Collection[str]
) -> Sequence[Shard]:
    """The shards, with the columns that `where` has `compared` and those that other keys `read`.

    The former stay out of the records, so that a change of `where` tokenises nothing again.
    """
    columns = {name: _column(shards, name) for name in {*compared, *read}}
    if not (columns := {name: column for name, column in columns.items() if column}):
        return shards
    made = []
    for number, shard in enumerate(shards):
        values = {name: column[number] for name, column in sorted(columns.items()) if number in column}
        if in_records := {name: value for name, value in values.items() if name in read}:
            shard = _Partition(shard, in_records)
        shard.partition_values = {name: value for name, value in values.items() if name in compared}
        made.append(shard)
    return made


def _column(shards: Sequence[Shard], name: str) -> dict[int, Any]:
    """The value of each shard that has one, by its number. All have one type."""
    folder = re.compile(f"(?:.*/)?{re.escape(name)}=([^/]*)/", re.DOTALL)
    texts = {
        number: urllib.parse.unquote(found[1])
        for number, shard in enumerate(shards)
        if "=" in shard.file.path and (found := folder.match(shard.file.path))
    }
    distinct = set(texts.values()) - {_NULL}
    fitting = (kind for regex, kind in _TYPES.items() if all(re.fullmatch(regex, text) for text in distinct))
    convert = next(fitting, str)
    return {number: None if text == _NULL else convert(text) for number, text in texts.items()}


def _filled(record: Record | BadContent, values: dict[str, Any]) -> Record | BadContent:
    if isinstance(record, BadContent):
        return record
    return {**record, **{name: value for name, value in values.items() if record.get(name) is None}}


class _Partition(DerivedShard):
    """A shard whose records get its folders' values."""

    def __init__(self, original: Shard, values: dict[str, Any]) -> None:
        super().__init__(original, [original.settings, values])
        self._values = values

    def scan_hashes(self, rule: ContentRule) -> Iterator[int]:
        return self.original.scan_hashes(rule) if self.has_a_file_a_record else super().scan_hashes(rule)

    def scan(self) -> Iterator[Record | BadContent | Scanned]:
        for item in self.original.scan():
            if isinstance(item, Scanned):
                yield item._replace(record=_filled(item.record, self._values))
            else:
                yield _filled(item, self._values)

    def count_records(self, most: int | None = None) -> int:
        return self.original.count_records(most)

    def bytes_covered(self, slices: Slices) -> int:
        return self.original.bytes_covered(slices)

    def stretches(self, slices: Slices) -> Sequence[Stretch]:
        return [
            stretch._replace(shard=_Partition(stretch.shard, self._values))
            for stretch in self.original.stretches(slices)
        ]

    def by_number(self, context: Context) -> NumberedRecords | None:
        stored = self.original.by_number(context)
        return None if stored is None else _PartitionRecords(stored, self._values)


class _PartitionRecords(NumberedRecords):
    def __init__(self, stored: NumberedRecords, values: dict[str, Any]) -> None:
        self._stored, self._values = stored, values
        self.blocks, self.decoded_bytes = stored.blocks, stored.decoded_bytes
        self.must_decode = stored.must_decode

    def __len__(self) -> int:
        return len(self._stored)

    def read(self, records: np.ndarray) -> Sequence[Record | BadContent]:
        return [_filled(record, self._values) for record in self._stored.read(records)]

    def will_read(self, records: np.ndarray) -> None:
        self._stored.will_read(records)

    def line_of(self, record: int) -> int | None:
        return self._stored.line_of(record)
