"""The records of one Parquet or Arrow file.

A scan gives Arrow batches of just the wanted columns. To read by number, whole blocks (row groups or record
batches) are decoded, and the files of a source share one cache of the blocks that its shuffle is using.
"""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow
from pyarrow import types

from jax_pretrain_data._src.core.counting import Parts, divide_up
from jax_pretrain_data._src.core.errors import BadContent
from jax_pretrain_data._src.core.limits import LIMITS
from jax_pretrain_data._src.corpus.shards import (
    Chunk,
    NumberedRecords,
    Scanned,
    Select,
    Shard,
    Slices,
    Stretch,
    ids_in_bulk,
)
from jax_pretrain_data._src.derived import EntryWriter
from jax_pretrain_data._src.formats.arrow.tables import Batches, Parquet, TableFile, open_table
from jax_pretrain_data._src.storage.block_cache import BlockCache
from jax_pretrain_data._src.storage.file import File
from jax_pretrain_data._src.text import limits
from jax_pretrain_data._src.text.columns import Columns, Record, renamed, worth_reading
from jax_pretrain_data._src.text.options import ContentOptions
from jax_pretrain_data._src.text.stored_ids import OF_IDS_AND_LABELS
from jax_pretrain_data._src.text.values import as_written, is_list_of_numbers

_WINDOWS_KEPT = 3  # the one in use, the next, and the last, for a thread that lags

_Cache = BlockCache[tuple["_Blocks", int], pyarrow.Table]  # by a file's blocks and a block's number


def block_cache(window: int | None) -> _Cache:
    """A cache for all the files of a source, whose shuffle mixes `window` records at once if that is set."""

    def size(key: tuple[_Blocks, int]) -> int:
        """A block counts by its bytes or by its share of `window`, whichever is less, so a window fits."""
        (blocks, number), most = key, LIMITS.window_bytes
        by_records = int(blocks.counts[number]) * most // window if window else most
        # A block can be larger than a window, which then spans two of them.
        return min(int(blocks.sizes[number]), by_records, most)

    return BlockCache(lambda key: key[0].decode(key[1]), size, _WINDOWS_KEPT * LIMITS.window_bytes)


class ArrowShard(Shard):
    """One file, or the row groups `groups` of it. A source `is_large` if its blocks cannot all be cached."""

    settings = ["arrow"]  # noqa: RUF012

    def __init__(
        self, file: File, cache: _Cache, groups: range | None = None, *, is_large: bool = False
    ) -> None:
        super().__init__(file)
        self._cache, self._groups, self._is_large = cache, groups, is_large

    def scan(self) -> Iterator[Scanned]:
        for batch, progress in self.scan_batches(list):
            size = batch.nbytes // batch.num_rows
            yield from (Scanned(record, size, progress) for record in _records(batch))

    def scan_batches(self, select: Select) -> Batches:
        return _in_chunks(self._table().batches(select))

    def chunks_to_tokenise(self, columns: Columns, reading: ContentOptions) -> Iterator[Chunk]:
        table = self._table()
        for batch, progress in _in_chunks(
            table.batches(lambda names: worth_reading(names, columns, reading))
        ):
            if encoded := ids_in_bulk(batch, columns, reading):
                in_file = _in_file(table, batch, columns, len(encoded.ids))
                yield Chunk(encoded._replace(in_file=in_file), progress)
            else:
                yield Chunk(self._with_arrays(batch, columns, reading), progress)

    def _table(self) -> TableFile:
        return open_table(self.file) if self._groups is None else Parquet(self.file, self._groups)

    def records_in(self, batch: pyarrow.RecordBatch) -> Sequence[Record | BadContent]:
        return _records(batch)

    def divide(self, size: int) -> Sequence[Shard]:
        if self.file.size <= size or not isinstance(table := open_table(self.file), Parquet):
            return []
        groups = len(table.layout())
        count = min(groups, divide_up(self.file.size, size))
        bounds = [groups * part // count for part in range(count + 1)] if count > 1 else []
        return [ArrowShard(self.file, self._cache, range(*pair)) for pair in itertools.pairwise(bounds)]

    def count_records(self, most: int | None = None) -> int:
        return int(open_table(self.file).layout()[:, 0].sum())

    def stretches(self, slices: Slices) -> Sequence[Stretch]:
        if not isinstance(table := open_table(self.file), Parquet) or not len(layout := table.layout()):
            return super().stretches(slices)
        groups = [ArrowShard(self.file, self._cache, range(n, n + 1)) for n in range(len(layout))]
        return slices.first_records(list(zip(groups, layout[:, 0].tolist(), strict=True)))

    def by_number(self, context: Any) -> NumberedRecords:
        return _Blocks(self.file, self._cache, context, self._is_large)


def _in_chunks(batches: Batches) -> Batches:
    for batch, progress in batches:
        fitting = batch.num_rows * 2 * LIMITS.chunk_bytes // max(1, batch.nbytes)
        count = max(1, min(fitting, LIMITS.chunk_records))
        for start in range(0, batch.num_rows, count):
            yield batch.slice(start, count), progress


def _in_file(
    table: TableFile, batch: pyarrow.RecordBatch, columns: Columns, token_count: int
) -> dict[str, tuple[str, int]] | None:
    """`Encoded.in_file` for a batch whose ids were taken in bulk."""
    found = {}
    for name, column in renamed(dict(zip(batch.column_names, batch.columns, strict=True)), columns).items():  # type: ignore[union-attr]
        if name in OF_IDS_AND_LABELS and column.null_count < len(column):
            values = column.flatten()
            # There are more values than tokens if stored padding was left out.
            if len(values) != token_count or (offset := table.offset_of(values)) is None:
                return None
            found[name] = values.to_numpy().dtype.str, offset
    return found


class _Blocks(NumberedRecords):
    def __init__(self, file: File, cache: _Cache, context: Any, is_large: bool) -> None:
        def build(writer: EntryWriter) -> None:
            writer.add("layout", open_table(file).layout().T.copy())

        entry = context.cache.entry("blocks", file.cache_key, build, of=file.path)
        self.counts, self.sizes, ends = entry.array("layout")
        self._table, self._parts = open_table(file, ends), Parts(self.counts)
        self._cache, self._context, self._is_large = cache, context, is_large
        self.blocks, self.decoded_bytes = self._parts.bounds, int(self.sizes.sum())
        self.must_decode = self._table.must_decode

    def __len__(self) -> int:
        return self._parts.total

    def decode(self, number: int) -> pyarrow.Table:
        return self._table.block(number, self._is_used)

    def will_read(self, records: np.ndarray) -> None:
        numbers = self._parts.holding(records)
        self._cache.prefetch((self, number) for number in dict.fromkeys(numbers.tolist()))

    def read(self, records: np.ndarray) -> Sequence[Record | BadContent]:
        found: dict[int, Record | BadContent] = {}
        for number, where, rows in self._parts.split(records):
            found.update(zip(where.tolist(), self._read_rows(number, rows), strict=True))
        return [found[i] for i in range(len(records))]

    def _read_rows(self, number: int, rows: np.ndarray) -> list[Record | BadContent]:
        # In a large source, only a shuffle window soon comes back to a block, which `will_read` has cached.
        is_one_off = self._is_large and (self, number) not in self._cache
        if is_one_off and (table := self._table.rows(number, rows, self._is_used)) is not None:
            return _records(table)
        (block,) = self._cache.get([(self, number)])
        return _records(block, rows.tolist())

    def _is_used(self, field: pyarrow.Field) -> bool:
        context = self._context
        is_field = context.shows_numbers and _may_hold_numbers(field.type)
        return is_field or context.shows_all_columns or field.name in context.raw_columns


def _may_hold_numbers(kind: pyarrow.DataType) -> bool:
    """Whether a column of this type can reach a batch as it is."""
    if hasattr(kind, "value_type") and not types.is_map(kind):  # lists and dictionaries
        return _may_hold_numbers(kind.value_type)
    is_other = (types.is_string, types.is_large_string, types.is_binary, types.is_large_binary)
    return not any(test(kind) for test in (*is_other, types.is_temporal, types.is_struct, types.is_map))


# From Arrow's values to Python's


def _records(
    table: pyarrow.RecordBatch | pyarrow.Table, rows: Sequence[int] | None = None
) -> list[Record | BadContent]:
    """The records in these rows of `table`, or in all."""
    if rows is None and all(
        kind in (pyarrow.string(), pyarrow.large_string()) for kind in table.schema.types
    ):
        with contextlib.suppress(UnicodeDecodeError):  # The slow way below finds the row.
            return table.to_pylist()
    columns = {name: (table[name], is_list_of_numbers(table[name].type)) for name in table.column_names}
    # Only in these can one value be past the limit. Lists of numbers stay arrays, which take no more room.
    large = [
        column
        for column, is_numbers in columns.values()
        if types.is_nested(column.type) and not is_numbers and _has_too_many_values(column)
    ]

    def record(row: int) -> Record | BadContent:
        if any(_has_too_many_values(column.slice(row, 1)) for column in large):
            return BadContent(f"{limits.TOO_MANY}. Split it.")
        try:
            return {name: _value(column, row, is_numbers) for name, (column, is_numbers) in columns.items()}
        except BadContent as problem:
            return problem.with_traceback(None)
        except UnicodeDecodeError:
            return BadContent("it holds text that is not valid UTF-8. Write the file again.")
        except (ValueError, OverflowError, RecursionError) as error:
            return BadContent(f"it holds a value that cannot be read ({error}). Write the file again.")

    return [record(row) for row in (range(table.num_rows) if rows is None else rows)]


def _value(column: pyarrow.Array | pyarrow.ChunkedArray, row: int, is_numbers: bool) -> Any:
    if is_numbers and (cell := column[row]).is_valid and not (values := cell.values).null_count:
        return values.to_numpy().copy()
    try:
        # Making a scalar copies its text, and ends the process if there is no room for that.
        (value,) = column.slice(row, 1).to_pylist()
    except (ValueError, OverflowError):
        value = _as_python(column[row])
    return as_written(value, column.type)


def _has_too_many_values(column: pyarrow.Array | pyarrow.ChunkedArray) -> bool:
    arrays = list(column.chunks) if isinstance(column, pyarrow.ChunkedArray) else [column]
    values = objects = 0
    while arrays:
        array = arrays.pop()
        values += len(array)
        if not types.is_primitive(array.type):
            objects += len(array)
        if isinstance(array, pyarrow.StructArray):
            arrays += [array.field(i) for i in range(array.type.num_fields)]
        elif isinstance(array, pyarrow.ListArray | pyarrow.LargeListArray) and len(array):
            arrays.append(array.values[array.offsets[0].as_py() : array.offsets[-1].as_py()])
        elif isinstance(array, pyarrow.FixedSizeListArray):
            arrays.append(array.flatten())
    return limits.is_too_many(values=values, objects=objects)


def _as_python(cell: pyarrow.Scalar) -> Any:
    """`as_py`, but a time that Python cannot hold, such as one with nanoseconds, becomes NumPy's."""
    try:
        return cell.as_py()
    except (ValueError, OverflowError):
        kind = cell.type
        if isinstance(cell, pyarrow.DictionaryScalar | pyarrow.ExtensionScalar):
            return _as_python(cell.value)
        if isinstance(cell, pyarrow.StructScalar) and len({field.name for field in kind}) == len(kind):
            return {field.name: _as_python(cell[i]) for i, field in enumerate(kind)}
        if isinstance(cell, pyarrow.MapScalar):
            return [(_as_python(pair[0]), _as_python(pair[1])) for pair in cell.values]
        if isinstance(cell, pyarrow.ListScalar):
            return [_as_python(item) for item in cell.values]
        if types.is_timestamp(kind):
            return np.datetime64(cell.value, kind.unit)
        if types.is_date(kind):
            return np.datetime64(cell.value, "D" if types.is_date32(kind) else "ms")
        if types.is_duration(kind) or types.is_time(kind):
            return np.timedelta64(cell.value, kind.unit)
        raise
