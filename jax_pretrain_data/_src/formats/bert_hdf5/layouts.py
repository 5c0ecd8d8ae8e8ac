"""The four layouts in which BERT shards are written, and how each is decoded into blocks (`kernels.py`).

    dense            padded rows of ids, with a label or -1 for every token
    padded           padded rows of ids, with short lists of the masked positions and their targets
    variable-length  the same lists without padding
    pre-packed       variable-length rows that each join several records

`inspect_file` tells them apart and checks the datasets' shapes. `read_block` checks every record.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np

from jax_pretrain_data._src.core.counting import divide_up, running_total
from jax_pretrain_data._src.core.errors import BadContent, DataError, quoted
from jax_pretrain_data._src.formats.bert_hdf5.datasets import (
    Dataset,
    Ragged,
    describe,
    for_kernels,
    read_counts,
    read_ragged,
    read_rows,
)
from jax_pretrain_data._src.formats.bert_hdf5.kernels import HEAD, count_leading, list_labels, spread
from jax_pretrain_data._src.storage import buffers
from jax_pretrain_data._src.storage.file import File
from jax_pretrain_data._src.storage.hdf5 import damaged, open_hdf5
from jax_pretrain_data._src.text.columns import Record

if TYPE_CHECKING:
    import h5py

Layout = Literal["dense", "padded", "variable-length", "pre-packed"]

IDS, MASK, TYPES = "input_ids", "input_mask", "segment_ids"
POSITIONS, TARGETS, NEXT_SENTENCE = "masked_lm_positions", "masked_lm_ids", "next_sentence_labels"
PACKED_LENGTHS, PACKED_PREDICTIONS = "packed_input_len", "packed_masked_lm_len"

_KEYS: dict[Layout, tuple[str, ...]] = {
    "dense": (IDS, MASK, TYPES, POSITIONS),
    "padded": (IDS, MASK, TYPES, POSITIONS, TARGETS, NEXT_SENTENCE),
    "variable-length": (IDS, TYPES, POSITIONS, TARGETS, NEXT_SENTENCE),
    "pre-packed": (IDS, TYPES, POSITIONS, TARGETS, NEXT_SENTENCE, PACKED_LENGTHS, PACKED_PREDICTIONS),
}
_LEAST_BLOCK_ROWS = 2048  # Blocks decide the shuffled order, so this is permanent.
_ID_RULE = "token ids lie in [0, 2**31). It may have been written with too narrow a type."


class Contents(NamedTuple):
    """What h5py says of a file, as JSON values."""

    layout: Layout
    datasets: dict[str, Dataset]

    @property
    def width(self) -> int | None:
        return None if self.datasets[IDS].ragged else self.datasets[IDS].width

    @property
    def kind(self) -> str:
        """What the shards of one source must agree on."""
        return f"the {self.layout} layout" + (f" with {self.width} tokens a row" if self.width else "")

    @property
    def row_bounds(self) -> np.ndarray:
        """The stored rows at which blocks are cut: between the chunks of `input_ids`, the costliest."""
        ids = self.datasets[IDS]
        heights = [other.chunk[0] for other in self.datasets.values() if other.chunk and other.width > 1]
        step = ids.chunk[0] if ids.chunk and not ids.ragged else 1
        height = divide_up(max([_LEAST_BLOCK_ROWS, *heights]), step) * step
        return np.append(np.arange(0, ids.rows, height), ids.rows)

    def block_records(self, file: File) -> np.ndarray:
        """How many records each block has."""
        bounds = self.row_bounds
        if self.layout == "pre-packed" and bounds[-1]:
            members = read_counts(file, self.datasets[PACKED_LENGTHS], 0, int(bounds[-1]))
            bounds = running_total(members)[bounds]
        return np.diff(bounds)


def inspect_file(file: File) -> Contents:
    import h5py

    with open_hdf5(file) as opened:
        found = {key: item for key in opened if isinstance(item := opened.get(key), h5py.Dataset)}
        layout = _layout(found)
        if missing := [key for key in _KEYS[layout] if key not in found]:
            raise DataError(
                f"{file.path}: it lacks the dataset {missing[0]!r}. The {layout} layout has "
                f"{', '.join(_KEYS[layout])}; this file has {quoted(', '.join(map(str, found)))}."
            )
        keys = [*_KEYS[layout], *found.keys() & {NEXT_SENTENCE}]
        contents = Contents(layout, {key: describe(file, key, found[key]) for key in keys})
        if found[IDS].size and not found[IDS].id.get_storage_size():
            raise damaged(file, f"{IDS!r} was never written")
    _check_shapes(file, contents)
    return contents


def _layout(found: dict[str, "h5py.Dataset"]) -> Layout:
    if found.keys() & {PACKED_LENGTHS, PACKED_PREDICTIONS}:
        return "pre-packed"
    if IDS in found and found[IDS].dtype.hasobject:
        return "variable-length"
    # The same key holds a label for every token in one layout, and a few positions in the other.
    has_labels = IDS in found and POSITIONS in found and found[POSITIONS].shape == found[IDS].shape
    return "dense" if has_labels and TARGETS not in found else "padded"


def _check_shapes(file: File, contents: Contents) -> None:
    ids, positions = contents.datasets[IDS], contents.datasets[POSITIONS]
    for key, dataset in contents.datasets.items():
        if dataset.rows != ids.rows:
            raise DataError(
                f"{file.path}: {key!r} has {dataset.rows:,} rows, but {IDS!r} has {ids.rows:,}. "
                "Write the file again, with as many rows in each dataset."
            )
        ragged = contents.layout == "pre-packed" or (
            contents.layout == "variable-length" and key != NEXT_SENTENCE
        )
        width = {POSITIONS: positions.width, TARGETS: positions.width, NEXT_SENTENCE: 1}.get(key, ids.width)
        if dataset.ragged != ragged or dataset.width != width or not ids.width:
            raise DataError(
                f"{file.path}: the rows of {key!r} have {_row_form(dataset.ragged, dataset.width)}, but "
                f"in {contents.kind} they must have {_row_form(ragged, width or 1)}. Write the file again."
            )


def _row_form(ragged: bool, width: int) -> str:
    return "variable length" if ragged else f"length {width}"


class Block(NamedTuple):
    data: np.ndarray
    records: int
    problems: dict[int, str]  # of its bad records, which are empty in `data`

    def unmasked(self, record: int) -> Record | BadContent:
        """A record's ids with the masked ones restored, which are the same under every mask of its text."""
        if record in self.problems:
            return BadContent(self.problems[record])
        at, length, count, _ = self.data[HEAD * record : HEAD * (record + 1)].tolist()
        ids = self.data[at : at + length].copy()
        positions, targets = self.data[at + length : at + length + 2 * count].reshape(2, count)
        ids[positions] = targets
        return {"input_ids": ids}


class _Problems(dict[int, str]):
    """The first problem of each record."""

    def note(self, wrong: np.ndarray, message: Callable[[int], str]) -> None:
        for record in np.flatnonzero(wrong).tolist():
            self.setdefault(record, message(record))

    def note_unequal(self, key: str, counts: np.ndarray, other: str, others: np.ndarray) -> None:
        self.note(
            counts != others, lambda i: f"it has {counts[i]} values in {key!r}, but {others[i]} in {other!r}."
        )

    def note_outside(
        self, key: str, extremes: tuple[np.ndarray, np.ndarray], limits: np.ndarray | int, rule: str
    ) -> None:
        least, greatest = extremes
        self.note(
            (least < 0) | (greatest >= limits),
            lambda i: f"{key!r} holds {least[i] if least[i] < 0 else greatest[i]}, but {rule}",
        )


class _Columns(NamedTuple):
    """One run of each column for each record."""

    ids: Ragged
    types: Ragged
    positions: Ragged
    targets: Ragged
    next_sentence: np.ndarray


def read_lengths(file: File, contents: Contents, start: int, stop: int) -> np.ndarray:
    """The lengths of the records in stored rows `start` to `stop`, from as few bytes as the layout allows."""
    if contents.layout == "variable-length":
        return read_counts(file, contents.datasets[IDS], start, stop)
    if contents.layout == "pre-packed":
        (lengths,) = read_ragged(file, [contents.datasets[PACKED_LENGTHS]], start, stop)
        # A bad length stays in the index as 1, so that its record is read and reported.
        return lengths.joined().astype(np.int64).clip(1, file.size)
    return count_leading(read_rows(file, contents.datasets[MASK], start, stop))[0]


def read_block(file: File, contents: Contents, start: int, stop: int) -> Block:
    """The records in stored rows `start` to `stop`."""
    problems = _Problems()
    read = {"variable-length": _read_variable, "pre-packed": _read_packed}.get(contents.layout, _read_padded)
    ids, types, positions, targets, next_sentence = read(file, contents, start, stop, problems)
    problems.note(ids.counts == 0, lambda i: "it has no tokens.")
    problems.note_unequal(IDS, ids.counts, TYPES, types.counts)
    problems.note_unequal(POSITIONS, positions.counts, TARGETS, targets.counts)
    lengths, counts = np.minimum(ids.counts, types.counts), np.minimum(positions.counts, targets.counts)

    bounds = HEAD * len(lengths) + running_total(lengths + 2 * counts + (lengths + 3) // 4)
    if bounds[-1] >= 2**31:
        raise DataError(f"{file.path}: a chunk of {stop - start:,} rows is too large. Write smaller chunks.")
    data, at = buffers.empty((int(bounds[-1]),), np.int32), bounds[:-1]
    problems.note_outside(IDS, spread(*ids[:2], lengths, data, at), 2**31, _ID_RULE)
    extremes = spread(*positions[:2], counts, data, at + lengths)
    problems.note_outside(POSITIONS, extremes, lengths, "a position must lie within its sequence.")
    extremes = spread(*targets[:2], counts, data, at + lengths + counts)
    problems.note_outside(POSITIONS if contents.layout == "dense" else TARGETS, extremes, 2**31, _ID_RULE)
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


def _read_padded(file: File, contents: Contents, start: int, stop: int, problems: _Problems) -> _Columns:
    rows = {key: read_rows(file, dataset, start, stop) for key, dataset in contents.datasets.items()}

    def leading(key: str) -> np.ndarray:
        counts, is_leading = count_leading(rows[key])
        problems.note(~is_leading, lambda i: f"{key!r} has a 0 before its end, but padding must come last.")
        return counts

    def runs(key: str, counts: np.ndarray) -> Ragged:
        return Ragged(rows[key].reshape(-1), np.arange(stop - start) * rows[key].shape[1], counts)

    lengths = leading(MASK)
    if contents.layout == "dense":
        positions, targets = _list_labels(rows[POSITIONS])
    else:
        counts = leading(POSITIONS)  # Position 0 is [CLS], which is never predicted.
        positions, targets = runs(POSITIONS, counts), runs(TARGETS, counts)
    next_sentence = rows[NEXT_SENTENCE][:, 0] if NEXT_SENTENCE in rows else np.full(stop - start, -1)
    return _Columns(runs(IDS, lengths), runs(TYPES, lengths), positions, targets, next_sentence)


def _list_labels(labels: np.ndarray) -> tuple[Ragged, Ragged]:
    positions, targets = buffers.empty((labels.size,), np.int32), buffers.empty((labels.size,), labels.dtype)
    bounds = list_labels(labels, positions, targets)
    runs = bounds[:-1], np.diff(bounds)
    return Ragged(for_kernels(positions), *runs), Ragged(for_kernels(targets), *runs)


def _read_variable(file: File, contents: Contents, start: int, stop: int, problems: _Problems) -> _Columns:
    datasets = [contents.datasets[key] for key in (IDS, TYPES, POSITIONS, TARGETS)]
    ids, types, positions, targets = read_ragged(file, datasets, start, stop)
    next_sentence = read_rows(file, contents.datasets[NEXT_SENTENCE], start, stop)[:, 0]
    return _Columns(ids, types, positions, targets, next_sentence)


def _read_packed(file: File, contents: Contents, start: int, stop: int, problems: _Problems) -> _Columns:
    rows = dict(
        zip(contents.datasets, read_ragged(file, list(contents.datasets.values()), start, stop), strict=True)
    )
    members = rows[PACKED_LENGTHS].counts
    bounds, row = running_total(members), np.arange(stop - start).repeat(members)
    if len(unlisted := np.flatnonzero((members == 0) & (rows[IDS].counts > 0))):
        raise DataError(f"{file.path}: row {start + unlisted[0]} has tokens, but no {PACKED_LENGTHS!r}.")

    def one_each(key: str) -> np.ndarray:
        problems.note_unequal(PACKED_LENGTHS, members[row], key, rows[key].counts[row])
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
    return _Columns(ids, types, positions, targets, one_each(NEXT_SENTENCE))
