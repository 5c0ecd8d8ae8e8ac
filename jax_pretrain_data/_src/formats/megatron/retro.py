"""`format: retro_chunks` and `format: retro_samples`: the two views that Retro takes of a Megatron blend.

The first cuts the blend's samples into chunks, for which Retro searches a database for neighbours. The second
gives the samples for training, with the neighbours that the search left in a work directory (`workdir.py`).
"""

import abc
import dataclasses
import functools
import os
from typing import Any

import numpy as np

from jax_pretrain_data._src.core.errors import ConfigError, DataError, keys_of
from jax_pretrain_data._src.core.options import LOCATION, Size
from jax_pretrain_data._src.core.spec import Batch, Spec, standard
from jax_pretrain_data._src.corpus.context import Context
from jax_pretrain_data._src.derived import Artifact
from jax_pretrain_data._src.formats.megatron.blend import BlendRows, InMegatronOrder, MegatronBlend
from jax_pretrain_data._src.formats.megatron.order import Samples
from jax_pretrain_data._src.formats.megatron.workdir import DATABASE, MISSING, Database, Neighbors, Workdir
from jax_pretrain_data._src.packing import writer_kernels as pack
from jax_pretrain_data._src.packing.rows import Picks, Rows, Span
from jax_pretrain_data._src.sources.opening import MaybePacking, Opening, StageLengths
from jax_pretrain_data._src.storage.file import digest


@dataclasses.dataclass(frozen=True, kw_only=True)
class _RetroSource(InMegatronOrder):
    samples: MegatronBlend
    chunk_length: Size = 64
    workdir: str | os.PathLike[str] | None = dataclasses.field(default=None, metadata=LOCATION)

    def _validate(self) -> None:
        super()._validate()
        if self.samples.length % self.chunk_length:
            raise ConfigError(
                f"chunk_length: {self.chunk_length} does not divide samples.length, {self.samples.length}, "
                "so some tokens would be in no chunk. Change one of the two."
            )

    @property
    def neighbor_dir(self) -> str:
        """The folder of the work directory that holds, or is to hold, the neighbours of these samples."""
        return self._open_workdir(self._own_context(Context())).neighbor_dir

    def _open(self, context: Context, packing: MaybePacking) -> Opening:
        def artifacts(lengths: StageLengths) -> list[Artifact]:
            with keys_of("samples"):
                return self.samples._open(context, packing).artifacts(lengths)

        return Opening(lambda: self._make_rows(context, packing), artifacts)

    @abc.abstractmethod
    def _make_rows(self, context: Context, packing: MaybePacking) -> Rows: ...

    def _open_workdir(self, context: Context) -> Workdir:
        if self.workdir is None:
            raise ConfigError("workdir: neighbours are kept in a Retro work directory. Set this key.")
        return Workdir(context.files, os.fspath(self.workdir), self.samples, self.chunk_length)


@dataclasses.dataclass(frozen=True, kw_only=True)
class RetroChunks(_RetroSource):
    """A blend's samples cut into chunks, in order: the queries of Retro's neighbour search.

    Attributes:
        samples: The keys of a `megatron_blend`.
        chunk_length: Tokens per chunk. It must divide the blend's `length`.
        workdir: A Retro work directory, which the blend must match.
    """

    def _make_rows(self, context: Context, packing: MaybePacking) -> Rows:
        return _ChunkRows(self, context, packing)


@dataclasses.dataclass(frozen=True, kw_only=True)
class RetroSamples(_RetroSource):
    """A blend's samples, with the neighbours of each chunk and their continuations.

    Attributes:
        samples: The keys of a `megatron_blend`, including `eod`.
        chunk_length: Tokens per chunk. It must divide the blend's `length`.
        workdir: The Retro work directory, with its database and neighbours.
        neighbors: Neighbours per chunk.
        stop_at_document_end: Continues a document's last chunk with `eod`; Megatron continues into the next
            document.
    """

    workdir: str | os.PathLike[str] = dataclasses.field(metadata=LOCATION)
    neighbors: Size = 2
    stop_at_document_end: bool = False

    def _validate(self) -> None:
        super()._validate()
        if self.samples.eod is None:
            raise ConfigError("samples.eod: short neighbours are filled with this token. Add its id.")

    def _make_rows(self, context: Context, packing: MaybePacking) -> Rows:
        return _SampleRows(self, context, packing)


class _RetroRows(BlendRows):
    """A blend's rows, checked against the work directory and its database if there are any."""

    def __init__(self, source: _RetroSource, context: Context, packing: MaybePacking) -> None:
        blend = source.samples
        self._chunk_length, self._chunks = source.chunk_length, blend.length // source.chunk_length
        workdir = None if source.workdir is None else source._open_workdir(context)
        self._neighbor_dir = workdir.neighbor_dir if workdir else ""
        with keys_of("samples"):
            corpora = blend._find_corpora(context, packing)
        if workdir:
            workdir.check_corpora(corpora)
        with keys_of("samples"):
            # A blend may be longer than was asked for, but Retro finds no neighbours for the excess.
            super().__init__(blend, corpora, context, limit=blend.samples)
        file = workdir.file(DATABASE) if workdir else None
        self._found_database = Database(file, self._tokens, self._chunk_length) if file else None

    def summary(self) -> dict[str, Any]:
        return super().summary() | ({"neighbor_dir": self._neighbor_dir} if self._neighbor_dir else {})


class _ChunkRows(_RetroRows):
    def __init__(self, source: RetroChunks, context: Context, packing: MaybePacking) -> None:
        super().__init__(source, context, packing)
        self._length, self._has_segments = self._chunk_length, False

    def __len__(self) -> int:
        return super().__len__() * self._chunks

    @functools.cached_property
    def spec(self) -> Spec:
        return Spec(standard("input_ids", "dataset_ids", doc_ids=(self._order.most_sequences,)), self._length)

    def _find(self, rows: np.ndarray) -> Samples:
        """Each chunk's sample, made to start where the chunk does."""
        items, chunks = np.divmod(rows, self._chunks)
        samples = super()._find(items)
        return samples._replace(offsets=samples.offsets + chunks * self._length)

    def read(self, picks: Picks, out: Batch) -> None:
        samples = self._find(picks.rows)
        ids = self._tokens.read(self._pieces(samples, self._length)).ids
        out["input_ids"][picks.slots] = ids.reshape(-1, self._length)
        counts, rows = np.diff(samples.bounds), np.arange(len(samples.bounds))
        pack.write_tokens(samples.sequences, samples.bounds, counts, rows, picks.slots, -1, out["doc_ids"])
        out["dataset_ids"][picks.slots] = samples.corpora

    def warmup(self, out: Batch) -> None:
        out["input_ids"][:], out["doc_ids"][:], out["dataset_ids"][:] = 1, 0, 0


class _SampleRows(_RetroRows):
    def __init__(self, source: RetroSamples, context: Context, packing: MaybePacking) -> None:
        super().__init__(source, context, packing)
        if self._found_database is None:
            raise DataError(f"{source.workdir}: it has no {DATABASE}. Finish building the database.")
        self._source, self._database, folder = source, self._found_database, self._neighbor_dir
        neighbors = self._neighbors = Neighbors(context.files, folder, source.neighbors, self._database)
        if not len(neighbors):
            raise ConfigError(
                f"samples: {folder} holds no neighbours. Check `samples`, `seed`, `length` and the weights "
                "against the neighbour search, or run it for this blend."
            )
        most = self._items
        if self._blend.version == "2023-02":  # That search went on through all the samples of every corpus.
            most = sum(corpus.samples[1] for corpus in self._order.sizes.corpora)
        if not self._items <= len(neighbors) / self._chunks <= most:
            raise ConfigError(
                f"samples.samples: {self._items:,} samples have {self._items * self._chunks:,} chunks, but "
                f"{folder} has neighbours for {len(neighbors):,}. Use the count that the search was run "
                "with, or finish it."
            )
        if source.neighbors > (saved := neighbors.saved):
            raise ConfigError(
                f"neighbors: got {source.neighbors}, but {folder} has {saved} a chunk. Lower it."
            )

    @property
    def identity(self) -> str:
        return digest(super().identity, self._database.matrix.file.identity, self._neighbors.identity)

    @functools.cached_property
    def spec(self) -> Spec:
        shape = (self._chunks, self._source.neighbors)
        return super().spec.with_fields(
            standard(neighbor_tokens=(*shape, 2 * self._chunk_length), neighbor_mask=shape)
        )

    def read(self, picks: Picks, out: Batch) -> None:
        super().read(picks, out)
        nearest = self._nearest(picks)
        present = nearest != MISSING
        out["neighbor_mask"][picks.slots] = present.reshape(-1, *out["neighbor_mask"].shape[1:])
        rows = (nearest[present, None] + np.arange(2)).reshape(-1) % len(self._database)
        pieces = self._database.chunks(rows)
        if self._source.stop_at_document_end:
            is_same_record = pieces.records[1::2] == pieces.records[::2]
            pieces.counts[1::2][~(is_same_record & (pieces.starts[1::2] > pieces.starts[::2]))] = 0
        tokens = self._tokens.read(pieces)
        # Each neighbour and each continuation is a row of its own here.
        halves = out["neighbor_tokens"].reshape(-1, self._chunk_length)
        slots = _within(picks.slots, 2 * self._chunks * self._source.neighbors).reshape(-1, 2)
        eod, bounds = self._blend.eod or 0, np.arange(len(rows) + 1)
        pack.write_tokens(
            tokens.ids, tokens.bounds, pieces.counts, bounds, slots[present].ravel(), eod, halves
        )
        halves[slots[~present]] = 0

    def _nearest(self, picks: Picks) -> np.ndarray:
        """The database's row for each neighbour of each chunk, or `MISSING`."""
        return self._neighbors.read(_within(picks.rows + self._blend.consumed_samples, self._chunks)).ravel()

    def span_at(self, pick: Picks, field: str, place: int) -> Span:
        if field != "neighbor_tokens":
            return super().span_at(pick, field, place)
        neighbor, is_continuation = divmod(place // self._chunk_length, 2)
        row = (self._nearest(pick)[[neighbor]] + is_continuation) % len(self._database)
        return self._span(*(column.item() for column in self._database.chunks(row)[:3]))

    def warmup(self, out: Batch) -> None:
        super().warmup(out)
        out["neighbor_tokens"][:], out["neighbor_mask"][:] = 1, True


def _within(wholes: np.ndarray, parts: int) -> np.ndarray:
    """The numbers of the parts of these wholes, if every whole has that many.

    >>> _within(np.array([0, 3]), 2).tolist()
    [0, 1, 6, 7]
    """
    return (wholes[:, None] * parts + np.arange(parts)).reshape(-1)
