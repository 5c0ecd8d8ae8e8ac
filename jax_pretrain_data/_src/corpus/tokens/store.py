"""Reads pieces of tokens from the shards of one source, or of several, in one gather.

A piece's first token counts across all the shards, so its file and offset follow from the shards' summaries.
Only shards with gaps or masks, and those whose entry points into their own file, need a further read.
"""

from collections.abc import Sequence
from typing import cast

import numpy as np

from jax_pretrain_data._src.core.compiling import brief_kernel, inline_kernel, kernel
from jax_pretrain_data._src.core.counting import groups, last_at_most, running_total
from jax_pretrain_data._src.core.errors import DataError
from jax_pretrain_data._src.core.ranges import place_ranges
from jax_pretrain_data._src.core.spec import IGNORE, fill_of
from jax_pretrain_data._src.corpus.documents import InPlace
from jax_pretrain_data._src.corpus.length_index import Pieces
from jax_pretrain_data._src.corpus.tokens.ranges import IndexedTokens
from jax_pretrain_data._src.corpus.tokens.shards import TokenLayout, TokenShard, padded_size
from jax_pretrain_data._src.derived import Entry, StreamGather
from jax_pretrain_data._src.storage import buffers
from jax_pretrain_data._src.storage.file import File
from jax_pretrain_data._src.storage.filesystem import FileSystem
from jax_pretrain_data._src.storage.gather import Gather, Upcoming
from jax_pretrain_data._src.text.keep_columns import other_shape, widest
from jax_pretrain_data._src.text.stored_ids import ids_and_labels


class TokenStore:
    """Either all of the shards are token caches, or none is."""

    def __init__(self, shards: Sequence[TokenShard], first_tokens: np.ndarray, files: FileSystem) -> None:
        self.layouts = list(dict.fromkeys(shard.summary.layout for shard in shards))
        numbers = {layout: number for number, layout in enumerate(self.layouts)}
        self._first_tokens = first_tokens
        self._layout_of = np.array([numbers[shard.summary.layout] for shard in shards])
        self._widths = np.array([layout.width for layout in self.layouts])[self._layout_of]
        self.has_labels = any(layout.has_labels or layout.has_mask for layout in self.layouts)
        self.token_fields = tuple(sorted({name for layout in self.layouts for name in layout.token_fields}))
        self.field_types = _field_types(shards)
        common = np.result_type(*(layout.dtype for layout in self.layouts))
        self._like = np.zeros(0, np.int64 if common.kind == "f" else common)  # as for uint64 beside int32
        self.is_cached = shards[0].entry is not None
        self.is_in_place = (
            not (self.is_cached or self.has_labels) and len(self.layouts) == 1 and self._like.itemsize <= 4
        )
        self._tokens_at = np.array([shard.summary.tokens_at for shard in shards])
        indexed = cast(Sequence[IndexedTokens], shards)  # Only they have gaps or masks.
        self._gaps = _Gaps(indexed, files) if any(layout.has_gaps for layout in self.layouts) else None
        self._masks = _Masks(indexed, files) if any(layout.has_mask for layout in self.layouts) else None

        def file_of(number: int) -> File:
            return shards[number].tokens_file()

        self._gather = (
            StreamGather(len(shards), lambda number: cast(Entry, shards[number].entry), file_of, files)
            if self.is_cached
            else Gather(len(shards), file_of, files)
        )
        if any(layout.in_file for layout in self.layouts):
            self._first_records = running_total([shard.summary.record_count for shard in shards])
            self._own_files = Gather(len(shards), lambda number: shards[number].file, files)

    def will_read(self, upcoming: Upcoming, tokens_per_record: float) -> None:
        self._gather.will_read(upcoming, tokens_per_record * max(layout.width for layout in self.layouts))

    def _locate(self, pieces: Pieces) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        bounds, files, offsets, sizes = _locate_pieces(
            self._first_tokens, self._widths, self._tokens_at, pieces.firsts, pieces.counts
        )
        if self._gaps:
            self._gaps.correct(offsets, files, pieces, self._widths)
        return bounds, files, offsets, sizes

    def in_place(self, pieces: Pieces) -> InPlace:
        assert isinstance(self._gather, Gather), "checksums lie between the ids of a token cache"
        bounds, *ranges = self._locate(pieces)
        buffer, starts = self._gather.read(*ranges)
        width = self._like.itemsize
        if self._gaps and (starts % width).any():  # Records overlap, and no one array has the ids of both.
            return InPlace(self._gather.read_joined(*ranges).view(self._like.dtype), bounds[:-1], bounds)
        return InPlace(buffer.view(self._like.dtype), starts // width, bounds)

    def read(self, pieces: Pieces) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """The bounds of the pieces once joined; and `input_ids`, with any `labels` and `token_fields`."""
        bounds, files, offsets, sizes = self._locate(pieces)
        columns = self._columns(pieces, bounds, files, offsets, sizes)
        if self._masks:
            firsts = pieces.firsts - self._first_tokens[files]
            trained = self._masks.read(files, firsts, pieces.counts, bounds)
            columns["labels"] = np.where(trained, columns["input_ids"].astype(np.int32), np.int32(IGNORE))
        return bounds, columns

    def _columns(
        self, pieces: Pieces, bounds: np.ndarray, files: np.ndarray, offsets: np.ndarray, sizes: np.ndarray
    ) -> dict[str, np.ndarray]:
        def read(layout: TokenLayout, own: np.ndarray | slice) -> dict[str, np.ndarray]:
            if layout.in_file:
                return self._read_in_file(layout, files[own], Pieces(*(values[own] for values in pieces[:4])))
            return _decoded(self._gather.read_joined(files[own], offsets[own], sizes[own]), layout)

        if len(self.layouts) == 1:
            return read(self.layouts[0], slice(None))
        total = int(bounds[-1])
        columns = {"input_ids": buffers.empty((total,), self._like.dtype)}
        for name in self.token_fields:
            dtype = self.field_types[name]
            columns[name] = np.full((total, *dtype.shape), fill_of(name), dtype.base)
        if self.has_labels:
            columns["labels"] = buffers.empty((total,), np.int32)
        for layout, own in groups(self._layout_of[files]):
            stored = read(self.layouts[layout], own)
            if self.has_labels:
                stored.setdefault("labels", stored["input_ids"])
            for name, values in stored.items():
                if (out := columns[name]).ndim == 1:
                    place_ranges(values, bounds[own], pieces.counts[own], out)
                else:  # As bytes, since kernels know no 16-bit reals.
                    width, values = out.strides[0], np.ascontiguousarray(values, out.dtype)
                    joined, target = (array.view(np.uint8).reshape(-1) for array in (values, out))
                    place_ranges(joined, width * bounds[own], width * pieces.counts[own], target)
        return columns

    def _read_in_file(self, layout: TokenLayout, files: np.ndarray, pieces: Pieces) -> dict[str, np.ndarray]:
        """Reads all columns in one gather, one after another. As the widest come first, each is aligned."""
        widths = np.array([np.dtype(dtype).itemsize for _, dtype in layout.in_file])
        filled = np.flatnonzero(pieces.counts)  # An empty piece may have been located in the next file.
        files, row_bytes = files[filled], 8 * len(widths)
        places = row_bytes * (pieces.records[filled] - self._first_records[files])
        starts = self._gather.read_joined(files, places, np.full_like(places, row_bytes)).view(np.int64)
        offsets = starts.reshape(-1, len(widths)).T + np.outer(widths, pieces.starts[filled])
        sizes = np.outer(widths, pieces.counts[filled])
        joined = self._own_files.read_joined(np.tile(files, len(widths)), offsets.ravel(), sizes.ravel())
        columns = zip(layout.in_file, np.split(joined, sizes.sum(axis=1).cumsum()[:-1]), strict=True)
        return ids_and_labels({name: stored.view(dtype) for (name, dtype), stored in columns})


def _field_types(shards: Sequence[TokenShard]) -> dict[str, np.dtype]:
    """The type of each further field, which holds its values in all the shards."""
    types: dict[str, np.dtype] = {}
    first_paths: dict[str, str] = {}
    for layout, shard in {shard.summary.layout: shard for shard in shards}.items():
        for name in (*layout.token_fields, *layout.record_fields):
            own, first = layout.type_of(name), first_paths.setdefault(name, shard.file.path)
            if own.shape != (usual := types.setdefault(name, own)).shape:
                raise DataError(f"{shard.file.path}: {other_shape(name, own, usual)} Compare {first}.")
            types[name] = widest([usual, own])
    return types


@brief_kernel
def _locate_pieces(
    first_tokens: np.ndarray,
    widths: np.ndarray,
    tokens_at: np.ndarray,
    firsts: np.ndarray,
    counts: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """The pieces' bounds once they are joined, and the file, byte offset and size of each.

    Args:
        first_tokens: The bounds of the files.
        widths: For each file, the bytes that it stores for a token.
        tokens_at: For each file, the offset of its first token.

    >>> found = _locate_pieces(*map(np.array, ([0, 3, 9], [2, 4], [128, 0], [6, 0], [3, 2])))
    >>> [part.tolist() for part in found]
    [[0, 3, 5], [1, 0], [12, 128], [12, 4]]
    """
    bounds, files = np.zeros(len(firsts) + 1, np.int64), np.empty(len(firsts), np.int64)
    offsets, sizes = np.empty(len(firsts), np.int64), np.empty(len(firsts), np.int64)
    for piece in range(len(firsts)):
        file = files[piece] = last_at_most(first_tokens[:-1], firsts[piece])
        offsets[piece] = tokens_at[file] + (firsts[piece] - first_tokens[file]) * widths[file]
        sizes[piece], bounds[piece + 1] = counts[piece] * widths[file], bounds[piece] + counts[piece]
    return bounds, files, offsets, sizes


class _Gaps:
    """Finds the records of the shards in which they lie apart."""

    def __init__(self, shards: Sequence[IndexedTokens], files: FileSystem) -> None:
        self._has_gaps = np.array([shard.summary.layout.has_gaps for shard in shards])
        self._first_records = running_total([shard.summary.record_count for shard in shards])
        self._offsets = StreamGather(
            len(shards),
            lambda number: shards[number].ranges_entry(),
            lambda number: shards[number].lengths_file(),
            files,
        )

    def correct(self, offsets: np.ndarray, files: np.ndarray, pieces: Pieces, widths: np.ndarray) -> None:
        apart = np.flatnonzero(self._has_gaps[files] & (pieces.counts > 0))
        files = files[apart]
        places = 8 * (pieces.records[apart] - self._first_records[files])
        starts = self._offsets.read_joined(files, places, np.full_like(places, 8)).view(np.int64)
        offsets[apart] = starts + pieces.starts[apart] * widths[files]


class _Masks:
    """Says which tokens are trained. In a shard without a mask, all are."""

    def __init__(self, shards: Sequence[IndexedTokens], files: FileSystem) -> None:
        self._shards = shards
        self._has_mask = np.array([shard.summary.layout.has_mask for shard in shards])
        self._mask_at = np.array([shard.summary.mask_at for shard in shards])
        self._gather = Gather(len(shards), lambda number: shards[number].mask_file(), files)

    def read(
        self, files: np.ndarray, firsts: np.ndarray, counts: np.ndarray, bounds: np.ndarray
    ) -> np.ndarray:
        """For `counts[i]` tokens from token `firsts[i]` of shard `files[i]`, which `bounds` join."""
        own, trained = np.flatnonzero(self._has_mask[files]), np.ones(bounds[-1], np.uint8)
        stored = self._gather.read_joined(files[own], (self._mask_at[files] + firsts)[own], counts[own])
        place_ranges(stored, bounds[own], counts[own], trained)
        if stored.max(initial=0) > 1:
            at = int(trained.argmax())
            mask = self._shards[files[bounds.searchsorted(at, side="right") - 1]].mask_file()
            raise DataError(
                f"{mask.path}: it holds {trained[at]}, but a mask has only 0 and 1. Check that it is one."
            )
        return trained.view(bool)


def _decoded(stored: np.ndarray, layout: TokenLayout) -> dict[str, np.ndarray]:
    values = stored.view(layout.dtype)
    if layout.width > values.itemsize:
        return _in_columns(values.reshape(-1, layout.width // values.itemsize), layout)
    if not layout.has_labels:
        return {"input_ids": values}
    labels = buffers.empty(values.shape, np.int32)
    _unfold_labels(values, IGNORE, labels)
    return {"input_ids": values, "labels": labels}


def _in_columns(table: np.ndarray, layout: TokenLayout) -> dict[str, np.ndarray]:
    """Further fields stay where they lie, since the writer copies them anyway."""
    columns, at = dict(zip(layout.columns, table.T, strict=False)), 4 * len(layout.columns)
    for name in layout.token_fields:
        if (dtype := layout.type_of(name)).shape:
            columns[name] = table.view(np.uint8)[:, at : at + dtype.itemsize].view(dtype.base)
            at += padded_size(dtype)
        else:
            columns[name] = columns[name] != 0 if dtype.kind == "b" else columns[name].view(dtype)
    if "labels" in columns:
        return columns | {name: columns[name].copy() for name in ("input_ids", "labels")}
    ids, labels = (buffers.empty((len(table),), np.int32) for _ in range(2))
    _unfold_column(table, IGNORE, ids, labels)
    return columns | {"input_ids": ids} | ({"labels": labels} if layout.has_labels else {})


@inline_kernel
def _unfolded(token: np.int32, ignore: int) -> tuple[np.int32, np.int32]:
    return np.int32(~token if token < 0 else token), np.int32(ignore if token < 0 else token)


@kernel
def _unfold_labels(tokens: np.ndarray, ignore: int, labels: np.ndarray) -> None:
    """Splits tokens whose sign says that they are not trained into ids, left in `tokens`, and labels."""
    for i in range(len(tokens)):
        tokens[i], labels[i] = _unfolded(tokens[i], ignore)


@kernel
def _unfold_column(table: np.ndarray, ignore: int, ids: np.ndarray, labels: np.ndarray) -> None:
    """`_unfold_labels` for tokens that are the first column of an array."""
    values, width = table.reshape(-1), np.uint64(table.shape[1])
    if width == 2:  # With a constant step, the loop becomes vector code.
        for i in range(np.uint64(len(ids))):
            ids[i], labels[i] = _unfolded(values[np.uint64(2) * i], ignore)
    else:
        for i in range(np.uint64(len(ids))):
            ids[i], labels[i] = _unfolded(values[width * i], ignore)
