"""Parquet and Arrow files as blocks of rows: row groups, or record batches."""

import abc
import collections
import contextlib
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow
import pyarrow.ipc
import pyarrow.parquet

from jax_pretrain_data._src.core.errors import DataError, printable
from jax_pretrain_data._src.corpus.shards import CHUNK_BYTES, CHUNK_RECORDS
from jax_pretrain_data._src.formats.arrow.messages import Batches
from jax_pretrain_data._src.storage.file import File
from jax_pretrain_data._src.storage.file_kinds import refuse_other_kind

Select = Callable[[list[str]], list[str]]  # from a file's columns to those to read
IsUsed = Callable[[pyarrow.Field], bool]

# Arrow's codecs and its parser of footers report a failed allocation as they do bad data.
_OUT_OF_MEMORY = re.compile(r"bad_alloc|out of memory|not enough memory|allocation.?failed", re.IGNORECASE)


class BlockTable(NamedTuple):
    """For each block, in int64."""

    rows: np.ndarray
    sizes: np.ndarray  # decoded bytes
    ends: np.ndarray  # where it ends in a stream


class TableFile(abc.ABC):
    """Holds no descriptor between calls."""

    must_decode = True

    def __init__(self, file: File) -> None:
        self.file = file

    @abc.abstractmethod
    def batches(self, select: Select) -> Iterator[tuple[pyarrow.RecordBatch, int]]:
        """All rows in order, with the bytes of the file that have been read so far."""

    @abc.abstractmethod
    def block(self, number: int, block_table: BlockTable, is_used: IsUsed) -> pyarrow.Table:
        """Columns that are not used hold nulls."""

    def rows(
        self, number: int, block_table: BlockTable, is_used: IsUsed, rows: np.ndarray
    ) -> pyarrow.Table | None:
        """Some rows of a block, if reading just those is cheaper than reading and keeping the block."""
        return None

    def scans_apart(self) -> int:
        """How many row groups there are that a scan can start at."""
        return 0

    def block_table(self) -> BlockTable:
        return _block_table([(batch.num_rows, batch.nbytes, end) for batch, end in self.batches(list)])

    @contextlib.contextmanager
    def checked(self) -> Iterator[None]:
        try:
            yield
        except MemoryError:  # Arrow's own is an `ArrowException` too.
            raise
        except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
            # Arrow reports bad data with the type of a failed read, but without an error number.
            if isinstance(error, OSError) and (error.errno or type(error) is not OSError):
                raise
            if _OUT_OF_MEMORY.search(str(error)):
                raise MemoryError(printable(f"{self.file.path}: {error}")) from error
            raise self._damaged(" ".join(str(error).split())[:200]) from error

    def _damaged(self, reason: str) -> DataError:
        return DataError(
            f"{self.file.path}: it is cut off or damaged, or is neither Parquet nor Arrow ({reason!r}). "
            "Copy or write it again, or change `format`."
        )

    def _distinct(self, names: list[str]) -> list[str]:
        if repeated := [name for name, count in collections.Counter(names).items() if count > 1]:
            raise DataError(f"{self.file.path}: it has two columns named {repeated[0]!r}. Rename one.")
        return names


def open_table(file: File, groups: range | None = None) -> TableFile:
    """`groups` are the row groups to scan of a Parquet file."""
    head = file.read(0, min(512, file.size))
    if head.startswith(b"PAR1"):
        return _Parquet(file, groups)
    if head.startswith(b"ARROW1"):
        return _ArrowFile(file)
    if not head.startswith(b"\xff\xff\xff\xff"):  # Streams have started so since Arrow 0.15.
        refuse_other_kind(file, "arrow", head=head)
    return _ArrowStream(file)


def _block_table(blocks: list[tuple[int, int, int]]) -> BlockTable:
    return BlockTable(*np.array(blocks, np.int64).reshape(-1, 3).T)


def _only_used(
    block: pyarrow.RecordBatch | pyarrow.Table, schema: pyarrow.Schema, is_used: IsUsed
) -> pyarrow.Table:
    blank = pyarrow.nulls(block.num_rows)
    return pyarrow.table({field.name: block[field.name] if is_used(field) else blank for field in schema})


class _Parquet(TableFile):
    _footer = None  # kept once blocks are read, since each needs it

    def __init__(self, file: File, groups: range | None) -> None:
        super().__init__(file)
        self._scanned = groups

    def scans_apart(self) -> int:
        return len(self.block_table().rows)

    @contextlib.contextmanager
    def _open(self) -> Iterator[pyarrow.parquet.ParquetFile]:
        with self.checked(), self.file.open() as stream:
            # A buffer makes it read a page at a time, so a huge row group needs no more memory.
            yield pyarrow.parquet.ParquetFile(
                stream,
                metadata=self._footer,
                buffer_size=1 << 20,
                pre_buffer=False,
                page_checksum_verification=True,
            )

    def batches(self, select: Select) -> Iterator[tuple[pyarrow.RecordBatch, int]]:
        with self._open() as parquet:
            names, done = select(self._distinct(parquet.schema_arrow.names)), 0
            rows, sizes, _ = self._groups(parquet.metadata)
            count = int(np.clip(CHUNK_BYTES * int(rows.sum()) // max(1, int(sizes.sum())), 1, CHUNK_RECORDS))
            groups = range(len(rows)) if self._scanned is None else self._scanned
            for group in groups:
                for batch in parquet.iter_batches(count, [group], names, use_threads=False):
                    done += batch.num_rows
                    yield batch, self.file.size * done // max(1, int(rows.sum()))
            if done != (listed := rows[groups.start : groups.stop].sum()):
                raise self._damaged(f"it lists {listed} rows and holds {done}")

    def _groups(self, metadata: Any) -> BlockTable:
        groups = map(metadata.row_group, range(metadata.num_row_groups))
        block_table = _block_table([(group.num_rows, group.total_byte_size, 0) for group in groups])
        if (block_table.rows < 0).any() or block_table.rows.sum() != metadata.num_rows:
            raise self._damaged("its row counts disagree")
        return block_table

    def block_table(self) -> BlockTable:
        with self._open() as parquet:
            self._distinct(parquet.schema_arrow.names)
            return self._groups(parquet.metadata)

    def block(self, number: int, block_table: BlockTable, is_used: IsUsed) -> pyarrow.Table:
        with self._open() as parquet:
            self._footer = parquet.metadata
            schema = parquet.schema_arrow
            names = [field.name for field in schema if is_used(field)]
            table = parquet.read_row_group(number, names, use_threads=False)
        if table.num_rows != block_table.rows[number]:
            raise self._damaged(f"row group {number} lacks rows")
        return _only_used(table, schema, is_used)


class _ArrowFile(TableFile):
    """The format with a footer, also known as Feather, which is compressed by default."""

    def batches(self, select: Select) -> Iterator[tuple[pyarrow.RecordBatch, int]]:
        with self.checked(), self.file.open() as stream:
            reader = pyarrow.ipc.open_file(stream)
            names, count = select(self._distinct(reader.schema.names)), reader.num_record_batches
            for number in range(count):
                yield _valid(reader.get_batch(number)).select(names), self.file.size * (number + 1) // count

    def block(self, number: int, block_table: BlockTable, is_used: IsUsed) -> pyarrow.Table:
        with self.checked(), self.file.open() as stream:
            batch = _valid(pyarrow.ipc.open_file(stream).get_batch(number))
        return _only_used(batch, batch.schema, is_used)


class _ArrowStream(TableFile):
    """What Hugging Face's `save_to_disk` writes."""

    must_decode = False
    _stored: Batches | None = None

    def batches(self, select: Select) -> Iterator[tuple[pyarrow.RecordBatch, int]]:
        with self.checked(), self.file.open() as stream:
            reader = pyarrow.ipc.open_stream(_Bounded(stream, self.file.size))
            names, end = select(self._distinct(reader.schema.names)), stream.tell()
            for batch in reader:
                end = stream.tell()
                yield _valid(batch).select(names), end
            # Arrow itself takes a file that is cut between two batches for a whole one.
            if stream.tell() == end or stream.tell() != self.file.size:
                raise self._damaged("the end-of-stream marker is not at its end")

    def block(self, number: int, block_table: BlockTable, is_used: IsUsed) -> pyarrow.Table:
        with self.checked():
            batch = self._batches(block_table).whole(number)
        return _only_used(batch, batch.schema, is_used)

    def rows(
        self, number: int, block_table: BlockTable, is_used: IsUsed, rows: np.ndarray
    ) -> pyarrow.Table | None:
        if "://" in self.file.path:  # It would take several requests, one after another.
            return None
        with self.checked():
            return self._batches(block_table).rows(number, rows, is_used)

    def _batches(self, block_table: BlockTable) -> Batches:
        self._stored = self._stored or Batches(self.file, block_table.ends)
        return self._stored


class _Bounded:
    """A stream that allocates no more than it has, whatever size a damaged file asks for."""

    closed = False

    def __init__(self, stream: Any, size: int) -> None:
        self._stream, self._size = stream, size

    def read(self, size: int) -> bytes:
        return self._stream.read(min(size, self._size))


def _valid(batch: pyarrow.RecordBatch) -> pyarrow.RecordBatch:
    """Arrow trusts the offsets in a file, and a wrong one would read other memory."""
    batch.validate()
    for column in batch.columns:
        # A wrong date or character is one record's fault at most, and no fault in a column that is not used.
        if pyarrow.types.is_string(column.type):
            column.view(pyarrow.binary()).validate(full=True)
        elif pyarrow.types.is_large_string(column.type):
            column.view(pyarrow.large_binary()).validate(full=True)
        elif not pyarrow.types.is_temporal(column.type):
            column.validate(full=True)
    return batch
