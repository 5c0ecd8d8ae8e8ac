"""Reads variable-length rows straight from HDF5's heap. h5py would make an array of each, under the GIL."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jax_pretrain_data._src.core.counting import running_total
from jax_pretrain_data._src.formats.bert_hdf5.datasets import Dataset, for_kernels, read_rows, read_with_h5py
from jax_pretrain_data._src.formats.bert_hdf5.heap import find_objects
from jax_pretrain_data._src.storage.file import File
from jax_pretrain_data._src.storage.hdf5 import damaged

_SIGNATURE = int.from_bytes(b"GCOL\x01", "little")
_HEADER = 16
_USUAL_COLLECTION = 1 << 16  # HDF5 makes a larger one only for a larger object.


class Ragged(NamedTuple):
    """Run i is `counts[i]` of `values`, from `starts[i]`."""

    values: np.ndarray
    starts: np.ndarray
    counts: np.ndarray

    def joined(self) -> np.ndarray:
        bounds = running_total(self.counts)
        return self.values[np.arange(bounds[-1]) + (self.starts - bounds[:-1]).repeat(self.counts)]


def read_counts(file: File, dataset: Dataset, start: int, stop: int) -> np.ndarray:
    """The lengths of rows `start` to `stop`, without their values where that is possible."""
    if dataset.storage == "h5py":
        return _through_h5py(file, dataset, start, stop).counts
    counts = read_rows(file, dataset, start, stop)["count"][:, 0].astype(np.int64)
    if counts.sum() > file.size:
        raise damaged(file, f"the rows of {dataset.key!r} are longer than the file")
    return counts


def read_ragged(file: File, datasets: Sequence[Dataset], start: int, stop: int) -> list[Ragged]:
    """Rows `start` to `stop` of each dataset, read together since they may share collections."""
    if any(dataset.storage == "h5py" for dataset in datasets):
        return [_through_h5py(file, dataset, start, stop) for dataset in datasets]
    references = np.stack([read_rows(file, dataset, start, stop)[:, 0] for dataset in datasets])
    counts = references["count"].astype(np.int64)
    itemsizes = np.array([np.dtype(dataset.dtype).itemsize for dataset in datasets])[:, None]
    heap, places = _read_objects(
        file, datasets[0].heap_base, references.ravel(), (counts * itemsizes).ravel()
    )
    starts = places.reshape(counts.shape) // itemsizes
    return [
        Ragged(for_kernels(heap.view(dataset.dtype)), starts[number], counts[number])
        for number, dataset in enumerate(datasets)
    ]


def _through_h5py(file: File, dataset: Dataset, start: int, stop: int) -> Ragged:
    rows = read_with_h5py(file, dataset, start, stop)
    bounds = running_total([len(row) for row in rows])
    # h5py leaves the bytes of such rows in their stored order, whatever type it gives them.
    values = np.frombuffer(b"".join(row.tobytes() for row in rows), dataset.dtype)
    return Ragged(for_kernels(values), bounds[:-1], np.diff(bounds))


def _read_objects(
    file: File, base: int, references: np.ndarray, sizes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The bytes of the heap's collections that hold these objects, and where each object is in them."""
    addresses = np.minimum(references["address"], file.size).astype(np.int64) + base
    order = np.flatnonzero(sizes)
    order = order[addresses[order].argsort(kind="stable")]
    is_first = np.diff(addresses[order], prepend=-1) != 0
    heap, starts, stops = _read_collections(file, addresses[order[is_first]])
    indices = references["index"][order].astype(np.int64)
    found = find_objects(heap.view(np.int64), starts, stops, is_first.cumsum() - 1, indices, sizes[order])
    if (found < 0).any() or sizes.sum() > len(heap):
        raise damaged(file, "a variable-length row is not where its dataset says")
    places = np.zeros_like(sizes)
    places[order] = 8 * found
    return heap, places


def _read_collections(file: File, addresses: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The collections at these ascending addresses, and the words at which each starts and stops."""
    room = np.diff(addresses, append=file.size) // 8 * 8
    # Only a collection's own header has its size. A generous guess saves object stores a round trip.
    sizes = np.minimum(room, _USUAL_COLLECTION)
    if (sizes < _HEADER).any():
        raise damaged(file, "a variable-length row lies outside the heap")
    heap, starts = file.read_ranges(addresses, sizes), running_total(sizes // 8)[:-1]
    signatures, stated = heap.view(np.int64)[starts] % 2**40, heap.view(np.int64)[starts + 1]
    if (wrong := (signatures != _SIGNATURE) | (stated < _HEADER) | (stated > room) | (stated % 8 != 0)).any():
        raise damaged(file, f"the heap at byte {addresses[wrong][0]:,} has no valid header")
    if (stated > sizes).any():
        heap, starts = file.read_ranges(addresses, stated), running_total(stated // 8)[:-1]
    return heap, starts, starts + stated // 8
