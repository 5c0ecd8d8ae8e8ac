"""`format: retro_chunks` and `format: retro_samples`."""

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
from jax_pretrain_data._src.formats.megatron.blend import MegatronBlend
from jax_pretrain_data._src.formats.megatron.blend_keys import MEGATRON_ORDER, InMegatronOrder
from jax_pretrain_data._src.formats.megatron.blend_rows import BlendRows
from jax_pretrain_data._src.formats.megatron.tables import MISSING, Database, Neighbors
from jax_pretrain_data._src.formats.megatron.workdir import Workdir
from jax_pretrain_data._src.packing import pack
from jax_pretrain_data._src.packing.artifacts import StageLengths
from jax_pretrain_data._src.packing.keys import PackingKeys
from jax_pretrain_data._src.packing.rows import Picks, Rows, Span
from jax_pretrain_data._src.storage.file import digest

_DATABASE = "db/merged/train.hdf5"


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

    def _artifacts(
        self, context: Context, packing: PackingKeys | None, lengths: StageLengths
    ) -> list[Artifact]:
        with keys_of("samples"):
            return self.samples._artifacts(context, packing, lengths)

    def _open_workdir(self, context: Context) -> Workdir:
        if self.workdir is None:
            raise ConfigError("workdir: neighbours are kept in a Retro work directory. Set this key.")
        return Workdir(context.files, os.fspath(self.workdir), self.samples, self.chunk_length)

    def _open_blend(
        self, context: Context, packing: PackingKeys | None, workdir: Workdir | None
    ) -> BlendRows:
        with keys_of("samples"):
            corpora = self.samples._open_corpora(context, packing)
        if workdir:
            workdir.check_corpora(corpora)
        with keys_of("samples"):
            # A blend may be longer than was asked for, but Retro finds no neighbours for the excess.
            return BlendRows(self.samples, corpora, context, limit=self.samples.samples)


@dataclasses.dataclass(frozen=True, kw_only=True)
class RetroChunks(_RetroSource):
    """A blend's samples cut into chunks, in order: the queries of Retro's neighbour search.

    Attributes:
        samples: The blend.
        chunk_length: Tokens in a chunk. It must divide the blend's `length`.
        workdir: A Retro work directory, whose corpora and settings the blend must match.
    """

    def _open(self, context: Context, packing: PackingKeys | None) -> Rows:
        workdir = None if self.workdir is None else self._open_workdir(context)
        samples = self._open_blend(context, packing, workdir)
        if workdir and (file := workdir.file(_DATABASE)):
            Database(file, samples.tokens, self.chunk_length)  # which checks itself against the corpora
        return ChunkRows(samples, self.chunk_length, workdir.neighbor_dir if workdir else None)


@dataclasses.dataclass(frozen=True, kw_only=True)
class RetroSamples(_RetroSource):
    """A blend's samples, with the neighbours of each chunk and their continuations.

    Attributes:
        samples: The blend. It needs `eod`, with which short chunks are filled.
        chunk_length: Tokens in a chunk. It must divide the blend's `length`.
        workdir: The Retro work directory, with its database and neighbours.
        neighbors: How many for each chunk.
        stop_at_document_end: Whether a document's last chunk is continued with `eod`. Megatron continues it
            with the database's next chunk, from another document.
    """

    workdir: str | os.PathLike[str] = dataclasses.field(metadata=LOCATION)
    neighbors: Size = 2
    stop_at_document_end: bool = False

    def _validate(self) -> None:
        super()._validate()
        if self.samples.eod is None:
            raise ConfigError("samples.eod: short neighbours are filled with this token. Add its id.")

    def _open(self, context: Context, packing: PackingKeys | None) -> Rows:
        workdir = self._open_workdir(context)
        folder, samples = workdir.neighbor_dir, self._open_blend(context, packing, workdir)
        if not (file := workdir.file(_DATABASE)):
            raise DataError(f"{workdir.path}: it has no {_DATABASE}. Finish building the database.")
        database = Database(file, samples.tokens, self.chunk_length)
        neighbors = Neighbors(context.files, folder, self.neighbors, database)
        if not len(neighbors):
            raise ConfigError(
                f"samples: {folder} holds no neighbours. Check `samples`, `seed`, `length` and the weights "
                "against the neighbour search, or run it for this blend."
            )
        chunks = self.samples.length // self.chunk_length
        # In February 2023, the search went on through all the samples of every corpus.
        most = sum(passes.samples[1] for passes in samples.index.plan.corpora)
        if not samples.items <= len(neighbors) / chunks <= (samples.items if workdir.is_late else most):
            raise ConfigError(
                f"samples.samples: {samples.items:,} samples have {samples.items * chunks:,} chunks, but "
                f"{folder} has neighbours for {len(neighbors):,}. Use the count that the search was run "
                "with, or finish it."
            )
        if self.neighbors > (saved := neighbors.saved):
            raise ConfigError(f"neighbors: got {self.neighbors}, but {folder} has {saved} a chunk. Lower it.")
        return SampleRows(self, samples, database, neighbors, folder)


class _View(Rows):
    """Rows that are made from a blend's."""

    own_order = MEGATRON_ORDER

    def __init__(self, samples: BlendRows, chunk_length: int, neighbor_dir: str | None) -> None:
        super().__init__(samples.context)
        self._samples, self._chunk_length, self._neighbor_dir = samples, chunk_length, neighbor_dir
        self._chunks = samples.blend.length // chunk_length  # in a sample

    @property
    def identity(self) -> str:
        return self._samples.identity

    @property
    def counts(self) -> dict[str, int]:
        return self._samples.counts | {"rows": len(self)}

    @property
    def fill(self) -> float:
        return self._samples.fill

    def summary(self) -> dict[str, Any]:
        return self._samples.summary() | ({"neighbor_dir": self._neighbor_dir} if self._neighbor_dir else {})


class ChunkRows(_View):
    def __len__(self) -> int:
        return len(self._samples) * self._chunks

    @functools.cached_property
    def spec(self) -> Spec:
        fields = standard("input_ids", "dataset_ids", doc_ids=(self._samples.index.most_sequences,))
        return Spec(fields, self._chunk_length)

    def read(self, picks: Picks, out: Batch) -> None:
        samples, chunks = np.divmod(picks.rows, self._chunks)
        found = self._samples.find(samples)
        out["input_ids"][picks.slots] = self._samples.text(
            found, self._chunk_length, chunks * self._chunk_length
        )
        counts, rows = np.diff(found.bounds), np.arange(len(found.bounds))
        pack.write_tokens(found.sequences, found.bounds, counts, rows, picks.slots, -1, out["doc_ids"])
        out["dataset_ids"][picks.slots] = found.corpora

    def trace(self, picks: Picks) -> list[list[Span]]:
        samples, chunks = np.divmod(picks.rows, self._chunks)
        return self._samples.spans(
            self._samples.find(samples), self._chunk_length, chunks * self._chunk_length
        )

    def work(self, picks: Picks, power: int) -> np.ndarray:
        return np.full(len(picks.rows), self._chunk_length**power)

    def warmup(self, out: Batch) -> None:
        out["input_ids"][:], out["doc_ids"][:], out["dataset_ids"][:] = 1, 0, 0


class SampleRows(_View):
    def __init__(
        self, source: RetroSamples, samples: BlendRows, database: Database, neighbors: Neighbors, folder: str
    ) -> None:
        super().__init__(samples, source.chunk_length, folder)
        self._source, self._database, self._neighbors = source, database, neighbors

    def __len__(self) -> int:
        return len(self._samples)

    @property
    def identity(self) -> str:
        return digest(super().identity, self._database.table.file.identity, self._neighbors.identity)

    @functools.cached_property
    def spec(self) -> Spec:
        shape = (self._chunks, self._source.neighbors)
        return self._samples.spec.with_fields(
            standard(neighbor_tokens=(*shape, 2 * self._chunk_length), neighbor_mask=shape)
        )

    def read(self, picks: Picks, out: Batch) -> None:
        self._samples.read(picks, out)
        nearest = self._nearest(picks)
        present = nearest != MISSING
        out["neighbor_mask"][picks.slots] = present.reshape(-1, *out["neighbor_mask"].shape[1:])
        rows = (nearest[present, None] + np.arange(2)).reshape(-1) % len(self._database)
        pieces = self._database.chunks(rows)
        if self._source.stop_at_document_end:
            goes_on = (pieces.records[1::2] == pieces.records[::2]) & (
                pieces.starts[1::2] > pieces.starts[::2]
            )
            pieces.counts[1::2][~goes_on] = 0
        tokens = self._samples.tokens.read(pieces)
        # Each neighbour and each continuation is a row of its own here.
        halves = out["neighbor_tokens"].reshape(-1, self._chunk_length)
        slots = _within(picks.slots, 2 * self._chunks * self._source.neighbors).reshape(-1, 2)
        eod, bounds = self._source.samples.eod or 0, np.arange(len(rows) + 1)
        pack.write_tokens(
            tokens.ids, tokens.bounds, pieces.counts, bounds, slots[present].ravel(), eod, halves
        )
        halves[slots[~present]] = 0

    def _nearest(self, picks: Picks) -> np.ndarray:
        """The database's row for each neighbour of each chunk, or `MISSING`."""
        chunks = _within(picks.rows + self._source.samples.consumed_samples, self._chunks)
        return self._neighbors.read(chunks).reshape(-1)

    def trace(self, picks: Picks) -> list[list[Span]]:
        return self._samples.trace(picks)

    def span_at(self, pick: Picks, field: str, place: int) -> Span:
        if field != "neighbor_tokens":
            return self._samples.span_at(pick, field, place)
        neighbor, is_continuation = divmod(place // self._chunk_length, 2)
        row = (self._nearest(pick)[[neighbor]] + is_continuation) % len(self._database)
        record, start, count, _ = (one.item() for one in self._database.chunks(row))
        return Span(self.context.name, *self._samples.tokens.locate(record)[:2], start, start + count)

    def work(self, picks: Picks, power: int) -> np.ndarray:
        return self._samples.work(picks, power)

    def warmup(self, out: Batch) -> None:
        self._samples.warmup(out)
        out["neighbor_tokens"][:], out["neighbor_mask"][:] = 1, True


def _within(wholes: np.ndarray, parts: int) -> np.ndarray:
    """The numbers of their parts.

    >>> _within(np.array([0, 3]), 2).tolist()
    [0, 1, 6, 7]
    """
    return (wholes[:, None] * parts + np.arange(parts)).reshape(-1)
