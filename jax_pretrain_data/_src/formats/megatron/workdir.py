"""A Retro work directory: its settings, its database of chunks, and each chunk's nearest neighbours.

A *chunk* is a short run of a document's tokens. Neighbours are stored by chunk number alone, so those of any
other blend would read without complaint. Hence all that the directory records is checked against the blend.
"""

import functools
import itertools
import json
import operator
import os
import re
from typing import Any

import numpy as np

from jax_pretrain_data._src.core.counting import Parts
from jax_pretrain_data._src.core.errors import ConfigError, DataError, quoted
from jax_pretrain_data._src.corpus.length_index import Pieces
from jax_pretrain_data._src.corpus.tokens.documents import ShardDocuments
from jax_pretrain_data._src.formats.megatron import order
from jax_pretrain_data._src.formats.megatron.blend import MegatronBlend
from jax_pretrain_data._src.formats.megatron.corpus import Corpus, prefix_of
from jax_pretrain_data._src.storage.decoding import open_text
from jax_pretrain_data._src.storage.file import File, digest
from jax_pretrain_data._src.storage.filesystem import FileSystem
from jax_pretrain_data._src.storage.hdf5 import open_hdf5

DATABASE = "db/merged/train.hdf5"
MISSING = -1  # in place of a neighbour
_CORPORA = "db/indexed_dataset_infos.json"
_MAX_CHARACTERS = 64 << 20
_SAMPLED_ROWS = 64


class Workdir:
    """Finds the files of a work directory, and refuses one that was made for another blend."""

    def __init__(self, files: FileSystem, path: str, blend: MegatronBlend, chunk_length: int) -> None:
        self._files, self._blend = files, blend
        self.path = os.path.expanduser(path)
        if not (listing := self.file(_CORPORA)):
            raise ConfigError(
                f"workdir: {self.path} has no {_CORPORA}. Name the folder in which Retro built its database."
            )
        self._listing, self._corpora = listing.path, _read_json(listing, list)
        if not all(isinstance(item, dict) and isinstance(item.get("prefix"), str) for item in self._corpora):
            raise _damaged(listing.path, "an entry has no prefix")
        config = self.file("config.json")
        self.is_since_2024 = config is not None
        if self.is_since_2024 == (blend.version == "2023-02"):
            raise ConfigError(
                f"samples.version: it is {blend.version!r}, but {self.path} has {'a' if config else 'no'} "
                "config.json, which Retro has written since March 2024. Use '2023-02' for a work directory "
                "of February 2023, and else the version of the megatron-core that made it."
            )
        saved = config or self.file("args.json")
        self._saved_path = (saved or listing).path
        self._saved: dict[str, Any] = _read_json(saved, dict) if saved else {}
        self._check_order()
        self._check_settings(chunk_length)

    def file(self, relative: str) -> File | None:
        return self._files.file(os.path.join(self.path, relative))

    @property
    def neighbor_dir(self) -> str:
        blend = self._blend
        if not self.is_since_2024:
            name = f"{blend.part}_indexmap_{blend._requested_sizes[0]}ns_{blend.length}sl_{blend.seed}s"
            return os.path.join(self.path, "pretraining", name)
        names = self._saved.get("retro_neighbor_dirs")
        if not isinstance(names, dict) or not isinstance(names.get(blend.part), str | None):
            raise _damaged(self._saved_path, "it does not name the folders in retro_neighbor_dirs")
        if not names.get(blend.part):
            raise ConfigError(
                f"samples.part: {self._saved_path} names no folder of neighbours for {blend.part}. "
                "Choose a part that Retro's preprocessing covered."
            )
        return os.path.join(self.path, "query", names[blend.part])

    def check_corpora(self, corpora: list[Corpus]) -> None:
        for listed, corpus in zip(self._corpora, corpora, strict=True):
            if listed.get("n_docs", corpus.document_count) != corpus.document_count:
                raise ConfigError(
                    f"samples.data_path: {corpus.file.path} has {corpus.document_count:,} documents, but the "
                    f"database was built from {quoted(listed['prefix'])} with {quoted(listed['n_docs'])}. "
                    f"List the corpora of {self._listing}, in its order."
                )

    def _check_order(self) -> None:
        ours = [_components(prefix) for prefix in self._blend._corpora.prefixes]
        listed = [_components(corpus["prefix"]) for corpus in self._corpora]
        # Corpora may have moved, so only a name has to agree. Folders count if they suggest another order.
        names, listed_names = ([path[0] for path in paths] for paths in (ours, listed))
        if sorted(names) != sorted(listed_names):
            problem = "other corpora"
        elif names != listed_names or any(
            _shared(path, own) < max(_shared(path, other) for other in listed)
            for path, own in zip(ours, listed, strict=True)
        ):
            problem = "these corpora in another order"
        else:
            return
        raise ConfigError(
            f"samples.data_path: the database was built from {problem}: {self._listing} lists "
            f"{quoted([corpus['prefix'] for corpus in self._corpora])}. List the same, in that order."
        )

    def _setting(self, name: str) -> Any:
        """In February 2023, some were Megatron's general arguments, which had no prefix."""
        return self._saved.get(f"retro_gpt_{name}", None if self.is_since_2024 else self._saved.get(name))

    def _check_settings(self, chunk_length: int) -> None:
        blend = self._blend
        settings: list[tuple[str, Any, Any]] = [
            ("samples.seed", blend.seed, self._setting("seed")),
            ("samples.length", blend.length, self._setting("seq_length")),
            ("chunk_length", chunk_length, self._setting("chunk_length")),
        ]
        if blend.part == "train":
            settings.append(("samples.samples", blend.samples, self._setting("train_samples")))
        split, data_path = self._setting("split"), self._setting("data_path")
        if not isinstance(data_path, list):
            data_path = [item for info in self._corpora for item in (info.get("ratio", 1), info["prefix"])]
        try:
            shares = blend._shares if split is None else order.parse_split(str(split), blend.version)
            weights = order.parse_data_path(data_path).weights
        except ConfigError as error:
            raise _damaged(self._saved_path, str(error).partition(", but")[0]) from None
        if shares != blend._shares:
            settings.append(("samples.split", blend.split, split))
        own = blend._corpora.weights
        own_mix, saved_mix = (given and order.normalized(given, blend.version) for given in (own, weights))
        if len(self._corpora) > 1 and own_mix != saved_mix:
            settings.append(("samples.data_path", own or "unweighted", weights or "unweighted"))
        for key, ours, theirs in settings:
            if theirs not in (None, ours):
                raise ConfigError(
                    f"{key}: got {quoted(ours)}, but the neighbours are for {quoted(theirs)}, as "
                    f"{self._saved_path} records. Use that, or search for neighbours again."
                )


def _components(prefix: str) -> list[str]:
    """A corpus's name, and then its folders from the innermost."""
    return os.path.normpath(prefix_of(prefix.strip())).split("/")[::-1]


def _shared(path: list[str], other: list[str]) -> int:
    """How many leading components two such lists have in common."""
    return sum(itertools.takewhile(bool, map(operator.eq, path, other)))


def _read_json(file: File, kind: type) -> Any:
    with open_text(file) as text:
        content = text.stream.read(_MAX_CHARACTERS)
    try:
        value = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise _damaged(file.path, f"it is not valid JSON ({error})") from None
    if not isinstance(value, kind):
        raise _damaged(
            file.path, f"it holds {quoted(value)}, not a JSON {'list' if kind is list else 'object'}"
        )
    return value


def _damaged(path: str, reason: str) -> DataError:
    return DataError(f"{path}: {reason}. Restore the file that Retro's preprocessing wrote.")


class Matrix:
    """An HDF5 matrix of integers. h5py only finds its bytes, so reads take no lock and work in any store."""

    def __init__(self, file: File, name: str) -> None:
        import h5py

        self.file = file
        with open_hdf5(file) as stored:
            if not isinstance(dataset := stored.get(name), h5py.Dataset):
                raise self.invalid(f"it has no table {name!r}")
            shape, self._dtype, self._offset = dataset.shape, dataset.dtype, dataset.id.get_offset()
            is_contiguous = dataset.chunks is None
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
    """The chunks that can be neighbours. Each row has one chunk's corpus, sequence, start and stop."""

    def __init__(self, file: File, tokens: ShardDocuments, chunk_length: int) -> None:
        self.matrix, self._lengths, self._chunk_length = Matrix(file, "chunks"), tokens.lengths, chunk_length
        self._first_records = tokens.parts.bounds
        if self.matrix.columns < 4:
            raise self.matrix.invalid(f"its rows have {self.matrix.columns} columns, not 5")
        self.chunks(np.arange(_SAMPLED_ROWS) * (len(self) - 1) // (_SAMPLED_ROWS - 1))

    def __len__(self) -> int:
        return self.matrix.rows

    def chunks(self, rows: np.ndarray) -> Pieces:
        """The pieces that these rows name. Raises `DataError` unless Retro would cut the corpora just so."""
        stored = self.matrix.read(rows, 4)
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
                f"{self.matrix.file.path}: row {rows[fits.argmin()]} names tokens {start} to {stop} of "
                f"sequence {sequence} in corpus {corpus}, which is not a chunk of {self._chunk_length} "
                "in the corpora of samples.data_path. List those that the database was built from, in order."
            )
        return Pieces(records, starts.copy(), sizes, firsts + starts)


class Neighbors:
    """The files `<start>-<stop>.hdf5` of one folder, which list database rows for each chunk of a blend."""

    def __init__(self, files: FileSystem, folder: str, count: int, database: Database) -> None:
        self._count, self._limit = count, len(database)
        spans = [
            (int(match[1]), int(match[2]), file)
            for file in files.under(folder)
            if (match := re.fullmatch(r"([0-9]{1,18})-([0-9]{1,18})\.hdf5", file.name))
        ]
        self._files, bounds = list[File](), [0]
        for start, stop, file in sorted(spans, key=lambda span: span[:2]):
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
        self._matrix = functools.lru_cache(maxsize=1024)(self._open)

    def __len__(self) -> int:
        return self._parts.total

    @property
    def identity(self) -> str:
        return digest(len(self), self._files[0].identity, self._files[-1].identity)

    @property
    def saved(self) -> int:
        """How many neighbours the search kept for each chunk."""
        return Matrix(self._files[0], "neighbors").columns

    def _open(self, number: int) -> Matrix:
        matrix, rows = Matrix(self._files[number], "neighbors"), np.diff(self._parts.bounds)[number]
        if matrix.rows != rows or matrix.columns < self._count:
            raise matrix.invalid(
                f"it has {matrix.columns} neighbours for each of {matrix.rows:,} chunks, but needs at least "
                f"{self._count} for each of {rows:,}"
            )
        return matrix

    def read(self, chunks: np.ndarray) -> np.ndarray:
        """For each chunk, its nearest rows of the database, or `MISSING`."""
        nearest = np.empty((len(chunks), self._count), np.int64)
        for number, where, rows in self._parts.split(chunks):
            matrix = self._matrix(number)
            nearest[where] = found = matrix.read(rows, self._count)
            if (wrong := (found < MISSING) | (found >= self._limit)).any():
                raise matrix.invalid(
                    f"row {rows[wrong.any(axis=1).argmax()]} names chunk {found[wrong][0]:,} of a database "
                    f"that has {self._limit:,}"
                )
        return nearest
