"""Turns stored rows of any layout into a block (`bert_blocks.py`), and checks every record."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jax_pretrain_data._src.core.counting import running_total
from jax_pretrain_data._src.core.errors import DataError
from jax_pretrain_data._src.formats.bert_hdf5.bert_blocks import HEAD, count_leading, list_labels, spread
from jax_pretrain_data._src.formats.bert_hdf5.datasets import for_kernels, read_rows
from jax_pretrain_data._src.formats.bert_hdf5.layouts import (
    IDS,
    MASK,
    NEXT_SENTENCE,
    PACKED_LENGTHS,
    PACKED_PREDICTIONS,
    POSITIONS,
    TARGETS,
    TYPES,
    Hdf5Shard,
)
from jax_pretrain_data._src.formats.bert_hdf5.ragged import Ragged, read_counts, read_ragged
from jax_pretrain_data._src.storage import buffers
from jax_pretrain_data._src.storage.file import File

_ID_RULE = "token ids lie in [0, 2**31). It may have been written with too narrow a type."


class Block(NamedTuple):
    data: np.ndarray
    records: int
    problems: dict[int, str]  # of its bad records, which are empty in `data`


class _Problems(dict[int, str]):
    """The first problem of each record."""

    def note(self, wrong: np.ndarray, message: Callable[[int], str]) -> None:
        for record in np.flatnonzero(wrong).tolist():
            self.setdefault(record, message(record))

    def note_outside(
        self, key: str, extremes: tuple[np.ndarray, np.ndarray], limits: np.ndarray | int, rule: str
    ) -> None:
        least, greatest = extremes
        self.note(
            (least < 0) | (greatest >= limits),
            lambda i: f"{key!r} holds {least[i] if least[i] < 0 else greatest[i]}, but {rule}",
        )


class _Records(NamedTuple):
    """One run of each column for each record."""

    ids: Ragged
    types: Ragged
    positions: Ragged
    targets: Ragged
    next_sentence: np.ndarray


def read_lengths(file: File, shard: Hdf5Shard, start: int, stop: int) -> np.ndarray:
    """The lengths of the records in stored rows `start` to `stop`, from as few bytes as the layout allows."""
    if shard.layout == "variable-length":
        return read_counts(file, shard.datasets[IDS], start, stop)
    if shard.layout == "pre-packed":
        (lengths,) = read_ragged(file, [shard.datasets[PACKED_LENGTHS]], start, stop)
        # A bad length stays in the index as 1, so that its record is read and reported.
        return lengths.joined().astype(np.int64).clip(1, file.size)
    return count_leading(read_rows(file, shard.datasets[MASK], start, stop))[0]


def read_block(file: File, shard: Hdf5Shard, start: int, stop: int) -> Block:
    """The records in stored rows `start` to `stop`."""
    problems = _Problems()
    read = {"variable-length": _read_variable, "pre-packed": _read_packed}.get(shard.layout, _read_padded)
    ids, types, positions, targets, next_sentence = read(file, shard, start, stop, problems)
    problems.note(ids.counts == 0, lambda i: "it has no tokens.")
    _note_unequal(problems, IDS, ids.counts, TYPES, types.counts)
    _note_unequal(problems, POSITIONS, positions.counts, TARGETS, targets.counts)
    lengths, counts = np.minimum(ids.counts, types.counts), np.minimum(positions.counts, targets.counts)

    bounds = HEAD * len(lengths) + running_total(lengths + 2 * counts + (lengths + 3) // 4)
    if bounds[-1] >= 2**31:
        raise DataError(f"{file.path}: a chunk of {stop - start:,} rows is too large. Write smaller chunks.")
    data, at = buffers.empty((int(bounds[-1]),), np.int32), bounds[:-1]
    problems.note_outside(IDS, spread(*ids[:2], lengths, data, at), 2**31, _ID_RULE)
    extremes = spread(*positions[:2], counts, data, at + lengths)
    problems.note_outside(POSITIONS, extremes, lengths, "a position must lie within its sequence.")
    extremes = spread(*targets[:2], counts, data, at + lengths + counts)
    problems.note_outside(POSITIONS if shard.layout == "dense" else TARGETS, extremes, 2**31, _ID_RULE)
    extremes = spread(*types[:2], lengths, data.view(np.uint8), 4 * (at + lengths + 2 * counts))
    problems.note_outside(TYPES, extremes, 256, "token types lie in [0, 256).")
    problems.note(
        (next_sentence < -1) | (next_sentence > 127),
        lambda i: f"{NEXT_SENTENCE!r} holds {next_sentence[i]}, but a label is a small class number.",
    )
    heads = data[: HEAD * len(lengths)].reshape(-1, HEAD)
    heads[:] = np.stack([at, lengths, counts, next_sentence.astype(np.int64)], axis=1)
    heads[list(problems), 1:] = 0, 0, -1
    return Block(data, len(lengths), problems)


def _note_unequal(problems: _Problems, key: str, counts: np.ndarray, other: str, others: np.ndarray) -> None:
    problems.note(
        counts != others, lambda i: f"it has {counts[i]} values in {key!r}, but {others[i]} in {other!r}."
    )


def _read_padded(file: File, shard: Hdf5Shard, start: int, stop: int, problems: _Problems) -> _Records:
    rows = {key: read_rows(file, dataset, start, stop) for key, dataset in shard.datasets.items()}

    def leading(key: str) -> np.ndarray:
        counts, is_leading = count_leading(rows[key])
        problems.note(~is_leading, lambda i: f"{key!r} has a 0 before its end, but padding must come last.")
        return counts

    def runs(key: str, counts: np.ndarray) -> Ragged:
        return Ragged(rows[key].reshape(-1), np.arange(stop - start) * rows[key].shape[1], counts)

    lengths = leading(MASK)
    if shard.layout == "dense":
        positions, targets = _list_labels(rows[POSITIONS])
    else:
        counts = leading(POSITIONS)  # Position 0 is [CLS], which is never predicted.
        positions, targets = runs(POSITIONS, counts), runs(TARGETS, counts)
    next_sentence = rows[NEXT_SENTENCE][:, 0] if NEXT_SENTENCE in rows else np.full(stop - start, -1)
    return _Records(runs(IDS, lengths), runs(TYPES, lengths), positions, targets, next_sentence)


def _list_labels(labels: np.ndarray) -> tuple[Ragged, Ragged]:
    positions, targets = buffers.empty((labels.size,), np.int32), buffers.empty((labels.size,), labels.dtype)
    bounds = list_labels(labels, positions, targets)
    runs = bounds[:-1], np.diff(bounds)
    return Ragged(for_kernels(positions), *runs), Ragged(for_kernels(targets), *runs)


def _read_variable(file: File, shard: Hdf5Shard, start: int, stop: int, problems: _Problems) -> _Records:
    datasets = [shard.datasets[key] for key in (IDS, TYPES, POSITIONS, TARGETS)]
    ids, types, positions, targets = read_ragged(file, datasets, start, stop)
    next_sentence = read_rows(file, shard.datasets[NEXT_SENTENCE], start, stop)[:, 0]
    return _Records(ids, types, positions, targets, next_sentence)


def _read_packed(file: File, shard: Hdf5Shard, start: int, stop: int, problems: _Problems) -> _Records:
    rows = dict(
        zip(shard.datasets, read_ragged(file, list(shard.datasets.values()), start, stop), strict=True)
    )
    members = rows[PACKED_LENGTHS].counts
    bounds, row = running_total(members), np.arange(stop - start).repeat(members)
    if len(unlisted := np.flatnonzero((members == 0) & (rows[IDS].counts > 0))):
        raise DataError(f"{file.path}: row {start + unlisted[0]} has tokens, but no {PACKED_LENGTHS!r}.")

    def one_each(key: str) -> np.ndarray:
        _note_unequal(problems, PACKED_LENGTHS, members[row], key, rows[key].counts[row])
        values, whole = np.zeros(len(row), np.int64), rows[key].counts == members
        values[whole[row]] = rows[key]._replace(counts=members * whole).joined()
        return values

    def split(key: str, sizes_key: str, sizes: np.ndarray) -> Ragged:
        before = running_total(sizes.clip(0, file.size))
        totals, stored = np.diff(before[bounds])[row], rows[key].counts[row]
        problems.note(
            totals != stored,
            lambda i: f"its row's {sizes_key!r} add up to {totals[i]}, but {key!r} has {stored[i]} values.",
        )
        starts = rows[key].starts[row] + before[:-1] - before[bounds[row]]
        return Ragged(rows[key].values, starts * (totals == stored), np.diff(before) * (totals == stored))

    lengths, counts = one_each(PACKED_LENGTHS), one_each(PACKED_PREDICTIONS)
    ids, types = (split(key, PACKED_LENGTHS, lengths) for key in (IDS, TYPES))
    positions, targets = (split(key, PACKED_PREDICTIONS, counts) for key in (POSITIONS, TARGETS))
    # Stored positions count from the start of the row.
    own = positions.joined().astype(np.int64) - (ids.starts - rows[IDS].starts[row]).repeat(positions.counts)
    positions = Ragged(for_kernels(own), running_total(positions.counts)[:-1], positions.counts)
    return _Records(ids, types, positions, targets, one_each(NEXT_SENTENCE))
