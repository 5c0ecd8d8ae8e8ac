"""The records of one Parquet or Arrow file."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow

from jax_pretrain_data._src.core.counting import Parts, divide_up
from jax_pretrain_data._src.core.errors import BadContent
from jax_pretrain_data._src.corpus.cells import Scan, cells_of_batches, split_name
from jax_pretrain_data._src.corpus.context import Context
from jax_pretrain_data._src.corpus.shard_records import WINDOW_BYTES
from jax_pretrain_data._src.corpus.shards import (
    CHUNK_BYTES,
    CHUNK_RECORDS,
    Chunk,
    NumberedRecords,
    Scanned,
    Shard,
)
from jax_pretrain_data._src.derived import EntryWriter
from jax_pretrain_data._src.formats.arrow.records import may_hold_numbers, records_of
from jax_pretrain_data._src.formats.arrow.tables import BlockTable, IsUsed, Select, TableFile, open_table
from jax_pretrain_data._src.storage.block_cache import BlockCache
from jax_pretrain_data._src.storage.file import File
from jax_pretrain_data._src.text.columns import Columns, Record, holds_only_ids, renamed, worth_reading
from jax_pretrain_data._src.text.encoded import Encoded
from jax_pretrain_data._src.text.keep_columns import with_kept_of_table, without_kept
from jax_pretrain_data._src.text.options import Reading
from jax_pretrain_data._src.text.stored_ids import ids_of_table

_WINDOWS_KEPT = 3  # the one in use, the next, and the last, for a thread that lags

TableCache = BlockCache[tuple["_Blocks", int], pyarrow.Table]


def table_cache(window: int | None) -> TableCache:
    """For all the files of a source. A window is `WINDOW_BYTES`, or `window` records if those are more."""

    def size(key: tuple[_Blocks, int]) -> int:
        block_table, number = key[0].block_table, key[1]
        as_records = int(block_table.rows[number]) * WINDOW_BYTES // window if window else WINDOW_BYTES
        # A block can be larger than a window, which then spans two of them.
        return min(int(block_table.sizes[number]), as_records, WINDOW_BYTES)

    return BlockCache(
        lambda key: key[0].table.block(key[1], key[0].block_table, key[0].is_used),
        size,
        _WINDOWS_KEPT * WINDOW_BYTES,
    )


def shards_of(files: Sequence[File], window: int | None) -> list[Shard]:
    cache, is_large = table_cache(window), sum(file.size for file in files) > WINDOW_BYTES
    return [ArrowShard(file, cache, is_large=is_large) for file in files]


class ArrowShard(Shard):
    """`is_large` says that its source has too many blocks to keep them all."""

    settings = ["ArrowReader"]  # noqa: RUF012  # Cache keys hold this word.

    def __init__(
        self, file: File, cache: TableCache, groups: range | None = None, *, is_large: bool = False
    ) -> None:
        super().__init__(file)
        self._cache, self._groups, self._is_large = cache, groups, is_large

    def _divided(self, size: int) -> Sequence[Shard]:
        groups = open_table(self.file).scans_apart() if self.file.size > size else 0
        count = min(groups, divide_up(self.file.size, size))
        bounds = [groups * part // count for part in range(count + 1)] if count > 1 else []
        return [ArrowShard(self.file, self._cache, range(*pair)) for pair in itertools.pairwise(bounds)]

    def scan(self) -> Iterator[Scanned]:
        for batch, progress in self._batches(list):
            size = batch.nbytes // batch.num_rows
            yield from (Scanned(record, size, progress) for record in records_of(batch))

    def _chunks_to_tokenise(self, columns: Columns, reading: Reading) -> Iterator[Chunk]:
        for batch, progress in self._batches(lambda stored: worth_reading(stored, columns, reading)):
            yield Chunk(_token_ids(batch, columns, reading) or records_of(batch), progress)

    def _scan_cells(self, names: Sequence[str]) -> Scan:
        def select(stored: list[str]) -> list[str]:
            used = {found[0] for name in names if (found := split_name(name, stored.__contains__))}
            return [name for name in stored if name in used]

        return cells_of_batches((batch for batch, _ in open_table(self.file).batches(select)), names)

    def _batches(self, select: Select) -> Iterator[tuple[pyarrow.RecordBatch, int]]:
        for batch, progress in open_table(self.file, self._groups).batches(select):
            count = max(1, min(CHUNK_RECORDS, batch.num_rows * 2 * CHUNK_BYTES // max(1, batch.nbytes)))
            for start in range(0, batch.num_rows, count):
                yield batch.slice(start, count), progress

    def by_number(self, context: Context) -> NumberedRecords:
        def is_used(field: pyarrow.Field) -> bool:
            return (
                context.shows_all_columns or field.name in context.raw_columns or may_hold_numbers(field.type)
            )

        return _Blocks(open_table(self.file), is_used, self._cache, context, self._is_large)


class _Blocks(NumberedRecords):
    blocks: np.ndarray

    def __init__(
        self, table: TableFile, is_used: IsUsed, cache: TableCache, context: Context, is_large: bool
    ) -> None:
        def build(writer: EntryWriter) -> None:
            writer.add("layout", np.stack(table.block_table()))

        entry = context.cache.entry("blocks", table.file.cache_key, build, of=table.file.path)
        self.table, self._cache, self.block_table = table, cache, BlockTable(*entry.array("layout"))
        self.is_used, self._is_large = is_used, is_large
        self._parts = Parts(self.block_table.rows)
        self.blocks, self.must_decode = self._parts.bounds, table.must_decode
        self.decoded_bytes = int(self.block_table.sizes.sum())

    def __len__(self) -> int:
        return self._parts.total

    def will_read(self, records: np.ndarray) -> None:
        numbers = self._parts.holding(records)
        self._cache.prefetch((self, number) for number in dict.fromkeys(numbers.tolist()))

    def read(self, records: np.ndarray) -> Sequence[Record | BadContent]:
        found: dict[int, Record | BadContent] = {}
        for number, where, rows in self._parts.split(records):
            found.update(zip(where.tolist(), self._records(number, rows), strict=True))
        return [found[i] for i in range(len(records))]

    def _records(self, number: int, rows: np.ndarray) -> list[Record | BadContent]:
        # In a large source, only a shuffle window soon comes back to a block, and that announces it.
        if self._is_large and (self, number) not in self._cache:
            table = self.table.rows(number, self.block_table, self.is_used, rows)
            if table is not None:
                return records_of(table)
        (block,) = self._cache.get([(self, number)])
        return records_of(block, rows.tolist())


def _token_ids(batch: pyarrow.RecordBatch, columns: Columns, reading: Reading) -> Encoded | None:
    ours = renamed(dict(zip(batch.column_names, batch.columns, strict=True)), columns)
    if reading.pairs or isinstance(ours, BadContent) or "input_ids" not in ours:
        return None
    if not holds_only_ids(ours, columns, reading):
        return None
    encoded = ids_of_table(pyarrow.record_batch(without_kept(ours, reading.keep_columns)))
    return with_kept_of_table(encoded, ours, reading.keep_columns) if encoded else None
