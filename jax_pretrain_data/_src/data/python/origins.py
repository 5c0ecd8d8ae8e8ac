"""A Python source as one file, which has the source's name."""

import hashlib
import json
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from jax_pretrain_data._src.counting import Parts
from jax_pretrain_data._src.data.cached_columns import CachedColumns
from jax_pretrain_data._src.data.cells import Scan, cells_of_batches, cells_of_records
from jax_pretrain_data._src.data.content_hash import ContentRule
from jax_pretrain_data._src.data.context import Context
from jax_pretrain_data._src.data.records import Records
from jax_pretrain_data._src.data.selecting.conditions import Condition
from jax_pretrain_data._src.data.selecting.holdout import are_given
from jax_pretrain_data._src.data.shard_origins import ColumnOrigins
from jax_pretrain_data._src.errors import DataError
from jax_pretrain_data._src.storage.cache import Entry, EntryWriter
from jax_pretrain_data._src.storage.file import digest

_SAMPLED_RECORDS, _SAMPLED_IN_MEMORY = 64, 4096
_READ_AT_ONCE, _ROWS_A_BATCH = 64, 8192


class PythonOrigins(ColumnOrigins):
    """Nothing says when a Python object has changed, so its cached columns are known by their values.

    Args:
        read_stored: Reads records in the form in which they are hashed.
        is_in_memory: Whether it is quick to look at all of them. Otherwise a sample stands for them.
        dataset: The source, if it is a Hugging Face dataset, whose columns are Arrow's.
    """

    def __init__(
        self,
        records: Records,
        read_stored: Callable[[np.ndarray], Sequence[Any]],
        *,
        is_in_memory: bool,
        dataset: Any,
    ) -> None:
        super().__init__([records.locate(0).file], Parts([len(records)]))
        self._records, self._is_in_memory, self._dataset = records, is_in_memory, dataset
        self._read_stored = read_stored
        self._hashes_key: str | None = None
        self._content_keys: dict[tuple[str, ...], str] = {}

    def identity(self, shard: int) -> Any:
        return None  # Only its index decides a record's sample, under any name.

    def sample_hash(self) -> str:
        """A hash of records from all over the source, which stands for it in states."""
        count = _SAMPLED_IN_MEMORY if self._is_in_memory else _SAMPLED_RECORDS
        return digest(self._records.record_hashes(self._spread(count)).tolist())

    def _spread(self, count: int) -> np.ndarray:
        return np.unique(np.linspace(0, len(self._records) - 1, count).astype(np.int64))

    def records(self, shard: int) -> Iterable[Any]:
        for start in range(0, len(self._records), _READ_AT_ONCE):
            yield from self._read_stored(np.arange(start, min(start + _READ_AT_ONCE, len(self._records))))

    def _scan(self, names: Sequence[str]) -> Scan:
        if self._dataset is None:
            return cells_of_records(self.records(0), names)
        used = [one for one in self._dataset.column_names if any(name.startswith(one) for name in names)]
        tables = self._dataset.with_format("arrow", columns=used or None).iter(_ROWS_A_BATCH)
        return cells_of_batches((batch for table in tables for batch in table.to_batches()), names)

    def _witnesses(self) -> Iterable[Any]:
        """The records by which the cache knows the source."""
        return self.records(0) if self._is_in_memory else self._records.read(self._spread(_SAMPLED_RECORDS))

    def hashes_key(self, rule: ContentRule) -> str:
        if self._dataset is not None:
            return self._dataset._fingerprint
        if self._hashes_key is None:
            self._hashes_key = hashlib.blake2b(rule.hashes(self._witnesses()).tobytes()).hexdigest()
        return self._hashes_key

    def content_hashes(self, shard: int, rule: ContentRule, context: Context) -> Entry:
        def build(writer: EntryWriter) -> None:
            writer.append_to_table("hashes", rule.hashes(self.records(0)))

        key = [self._records.identity, self.hashes_key(rule), rule]
        return context.cache.entry("content-hashes", key, build, of=f"source {context.name!r}")

    def content_key(self, names: Sequence[str]) -> str:
        if self._dataset is not None:
            return self._dataset._fingerprint
        if tuple(names) not in self._content_keys:
            content, chunks = hashlib.blake2b(), cells_of_records(self._witnesses(), names)
            for codes, values in (cells for chunk in chunks for cells in chunk):
                content.update(codes.tobytes())
                content.update(json.dumps(values).encode() if isinstance(values, list) else values.tobytes())
            self._content_keys[tuple(names)] = content.hexdigest()
        return self._content_keys[tuple(names)]

    def columns(self, shard: int, names: Sequence[str], context: Context) -> CachedColumns:
        key = [self._records.identity, self.content_key(names)]
        return CachedColumns.of(self._scan, names, key, f"source {context.name!r}", context)

    def check_of(
        self, where: Sequence[tuple[str, Condition]], rule: ContentRule, context: Context
    ) -> Callable[[np.ndarray], None] | None:
        """If only a sample vouches for the cached selection, each record is judged again when it is read."""

        def refuse_unless(passes: np.ndarray, numbers: Sequence[int], key: str) -> None:
            if not passes.all():
                raise DataError(
                    f"{self._records.locate(numbers[int(passes.argmin())])}: it fails {key}, but passed when "
                    "the source was selected. If the data has changed, run once with `cache: rebuild`."
                )

        def check(records: np.ndarray) -> None:
            read, numbers = self._records.read(records), records.tolist()
            if context.holdout:
                refuse_unless(are_given(rule.hashes(read), context), numbers, "holdout")
            for columns in cells_of_records(read, [name for name, _ in where]) if where else ():
                for (_, condition), cells in zip(where, columns, strict=True):
                    refuse_unless(condition.holds(cells, self._records, numbers), numbers, condition.key)
                numbers = numbers[len(columns[0].codes) :]

        is_known = self._is_in_memory or self._dataset is not None
        return check if (where or context.holdout) and not is_known else None
