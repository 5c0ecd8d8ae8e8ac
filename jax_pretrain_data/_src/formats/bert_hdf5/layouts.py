"""Tells the four layouts apart, checks a shard's datasets against each other, and cuts it into blocks."""

from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np

from jax_pretrain_data._src.core.counting import divide_up, running_total
from jax_pretrain_data._src.core.errors import DataError, quoted
from jax_pretrain_data._src.formats.bert_hdf5.datasets import Dataset, describe
from jax_pretrain_data._src.formats.bert_hdf5.ragged import read_counts
from jax_pretrain_data._src.storage.file import File
from jax_pretrain_data._src.storage.hdf5 import damaged, open_hdf5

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


class Hdf5Shard(NamedTuple):
    layout: Layout
    datasets: dict[str, Dataset]

    @property
    def width(self) -> int | None:
        return None if self.datasets[IDS].ragged else self.datasets[IDS].width

    @property
    def form(self) -> str:
        """What the shards of one source must agree on."""
        return f"the {self.layout} layout" + (f" with {self.width} tokens a row" if self.width else "")

    @property
    def row_bounds(self) -> np.ndarray:
        """The stored rows at which blocks are cut: between the chunks of `input_ids`, the costliest."""
        ids = self.datasets[IDS]
        heights = [one.chunk[0] for one in self.datasets.values() if one.chunk and one.width > 1]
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


def inspect_shard(file: File) -> Hdf5Shard:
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
        shard = Hdf5Shard(layout, {key: describe(file, key, found[key]) for key in keys})
        if found[IDS].size and not found[IDS].id.get_storage_size():
            raise damaged(file, f"{IDS!r} was never written")
    _check_shapes(file, shard)
    return shard


def _layout(found: dict[str, "h5py.Dataset"]) -> Layout:
    if found.keys() & {PACKED_LENGTHS, PACKED_PREDICTIONS}:
        return "pre-packed"
    if IDS in found and found[IDS].dtype.hasobject:
        return "variable-length"
    # The same key holds a label for every token in one layout, and a few positions in the other.
    has_labels = IDS in found and POSITIONS in found and found[POSITIONS].shape == found[IDS].shape
    return "dense" if has_labels and TARGETS not in found else "padded"


def _check_shapes(file: File, shard: Hdf5Shard) -> None:
    ids, positions = shard.datasets[IDS], shard.datasets[POSITIONS]
    for key, dataset in shard.datasets.items():
        if dataset.rows != ids.rows:
            raise DataError(
                f"{file.path}: {key!r} has {dataset.rows:,} rows, but {IDS!r} has {ids.rows:,}. "
                "Write the file again, with as many rows in each dataset."
            )
        ragged = shard.layout == "pre-packed" or (shard.layout == "variable-length" and key != NEXT_SENTENCE)
        width = {POSITIONS: positions.width, TARGETS: positions.width, NEXT_SENTENCE: 1}.get(key, ids.width)
        if dataset.ragged != ragged or dataset.width != width or not ids.width:
            raise DataError(
                f"{file.path}: the rows of {key!r} have {_row_form(dataset.ragged, dataset.width)}, but "
                f"in {shard.form} they must have {_row_form(ragged, width or 1)}. Write the file again."
            )


def _row_form(ragged: bool, width: int) -> str:
    return "variable length" if ragged else f"length {width}"
