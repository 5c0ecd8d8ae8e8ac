"""Retro's HDF5 tables: the chunk database, and the blocks of neighbours that point into it."""

import functools
import re

import numpy as np

from jax_pretrain_data._src.core.counting import Parts
from jax_pretrain_data._src.core.errors import DataError
from jax_pretrain_data._src.corpus.length_index import Pieces
from jax_pretrain_data._src.corpus.tokens.documents import ShardDocuments
from jax_pretrain_data._src.storage.contents.hdf5 import open_hdf5
from jax_pretrain_data._src.storage.file import File, digest
from jax_pretrain_data._src.storage.filesystem import FileSystem

MISSING = -1
_SAMPLED_ROWS = 64


class Table:
    """A matrix of integers. h5py only finds its bytes, so reads take no lock and work in any store."""

    def __init__(self, file: File, name: str) -> None:
        import h5py

        self.file = file
        with open_hdf5(file) as stored:
            if not isinstance(table := stored.get(name), h5py.Dataset):
                raise self.invalid(f"it has no table {name!r}")
            shape, self._dtype, self._offset = table.shape, table.dtype, table.id.get_offset()
            is_contiguous = table.chunks is None
            written = int(stored["n_written"][0]) if "n_written" in stored else None
        if not shape or len(shape) != 2 or not all(shape) or self._dtype.kind not in "iu":
            raise self.invalid(f"{name!r} is {self._dtype} of shape {shape}, not a matrix of integers")
        self.rows, self.columns = shape
        if not is_contiguous:
            raise DataError(
                f"{file.path}: {name!r} is chunked or compressed, but must be contiguous, as Megatron "
                "writes it. Convert it with: h5repack -f NONE -l CONTI"
            )
        if self._offset is None or written not in (None, self.rows):
            raise self.invalid(f"only {written or 0:,} of its {self.rows:,} rows were written")
        if self._offset + self.rows * self.columns * self._dtype.itemsize > file.size:
            raise self.invalid("it is cut off")

    def read(self, rows: np.ndarray, columns: int) -> np.ndarray:
        """The first `columns` of rows that exist, as int64."""
        width = self._dtype.itemsize
        data = self.file.read_ranges(
            self._offset + rows * self.columns * width, np.full(len(rows), columns * width)
        )
        return data.view(self._dtype).reshape(-1, columns).astype(np.int64)

    def invalid(self, reason: str) -> DataError:
        return DataError(f"{self.file.path}: {reason}. Copy it again, or run that stage of Retro again.")


class Database:
    """Each row is a chunk of a document: its corpus, sequence, start and stop."""

    def __init__(self, file: File, tokens: ShardDocuments, chunk_length: int) -> None:
        self.table, self._lengths, self._chunk_length = Table(file, "chunks"), tokens.lengths, chunk_length
        self._first_records = tokens.parts.bounds
        if self.table.columns < 4:
            raise self.table.invalid(f"its rows have {self.table.columns} columns, not 5")
        self.chunks(np.arange(_SAMPLED_ROWS) * (len(self) - 1) // (_SAMPLED_ROWS - 1))

    def __len__(self) -> int:
        return self.table.rows

    def chunks(self, rows: np.ndarray) -> Pieces:
        """A `DataError` unless Retro would cut these corpora just so."""
        stored = self.table.read(rows, 4)
        corpora, sequences, starts, stops = stored.T
        fits = (corpora >= 0) & (corpora < len(self._first_records) - 1) & (sequences >= 0)
        corpora = np.where(fits, corpora, 0)
        fits &= sequences < np.diff(self._first_records)[corpora]
        records = np.where(fits, self._first_records[corpora] + sequences, 0)
        firsts, lengths = self._lengths.find(records)
        left, sizes = lengths - stops, stops - starts
        fits &= (starts >= 0) & (starts % self._chunk_length == 0) & (stops > starts) & (left >= 0)
        # Only a document's last chunk is short, and it leaves out nothing but the end token.
        fits &= (sizes == self._chunk_length) | ((sizes < self._chunk_length) & (left <= 1))
        if not fits.all():
            corpus, sequence, start, stop = stored[fits.argmin()]
            raise DataError(
                f"{self.table.file.path}: row {rows[fits.argmin()]} names tokens {start} to {stop} of "
                f"sequence {sequence} in corpus {corpus}, which is not a chunk of {self._chunk_length} "
                "in the corpora of samples.data_path. List those that the database was built from, in order."
            )
        return Pieces(records, starts.copy(), sizes, firsts + starts)


class Neighbors:
    """The files `<start>-<stop>.hdf5` of one folder, which list database rows for each chunk of a blend."""

    def __init__(self, files: FileSystem, folder: str, count: int, database: Database) -> None:
        self._count, self._limit = count, len(database)
        blocks = [
            (int(match[1]), int(match[2]), file)
            for file in files.under(folder)
            if (match := re.fullmatch(r"([0-9]{1,18})-([0-9]{1,18})\.hdf5", file.name))
        ]
        self._files, bounds = list[File](), [0]
        for start, stop, file in sorted(blocks, key=lambda block: block[:2]):
            if start > bounds[-1]:
                raise DataError(
                    f"{folder}: no file has the neighbours of chunks {bounds[-1]:,} to {start:,}. "
                    "Finish the neighbour search, or copy the folder again."
                )
            if start < bounds[-1] or stop <= start:
                raise DataError(f"{file.path}: its chunks overlap another file's. Keep one search's files.")
            self._files.append(file)
            bounds.append(stop)
        self._parts = Parts(np.diff(bounds))
        # A run can have tens of thousands of files, so each is opened when its turn comes.
        self._table = functools.lru_cache(maxsize=1024)(self._open)

    def __len__(self) -> int:
        return self._parts.total

    @property
    def identity(self) -> str:
        return digest(len(self), self._files[0].identity, self._files[-1].identity)

    @property
    def saved(self) -> int:
        """How many neighbours the search kept for each chunk."""
        return Table(self._files[0], "neighbors").columns

    def _open(self, block: int) -> Table:
        table, rows = Table(self._files[block], "neighbors"), np.diff(self._parts.bounds)[block]
        if table.rows != rows or table.columns < self._count:
            raise table.invalid(
                f"it has {table.columns} neighbours for each of {table.rows:,} chunks, but needs at least "
                f"{self._count} for each of {rows:,}"
            )
        return table

    def read(self, chunks: np.ndarray) -> np.ndarray:
        """For each chunk, its nearest rows of the database, or `MISSING`."""
        nearest = np.empty((len(chunks), self._count), np.int64)
        for block, where, rows in self._parts.split(chunks):
            table = self._table(block)
            nearest[where] = found = table.read(rows, self._count)
            if (wrong := (found < MISSING) | (found >= self._limit)).any():
                raise table.invalid(
                    f"row {rows[wrong.any(axis=1).argmax()]} names chunk {found[wrong][0]:,} of a database "
                    f"that has {self._limit:,}"
                )
        return nearest
