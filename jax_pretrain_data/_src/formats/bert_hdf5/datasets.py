"""Reads rows of HDF5 datasets by byte range, in many threads at once.

h5py holds one lock for the whole process, even while it inflates. So it is asked once where a dataset's
bytes are, and reads only those datasets whose storage is beyond this module. Variable-length
(*ragged*) rows are read straight from HDF5's heap, where h5py would make an array of each under the GIL.
"""

import contextlib
import importlib
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple

import deflate
import numpy as np

from jax_pretrain_data._src.core.counting import divide_up, running_total
from jax_pretrain_data._src.core.errors import DataError
from jax_pretrain_data._src.formats.bert_hdf5.kernels import find_objects, join_chunks
from jax_pretrain_data._src.storage import buffers
from jax_pretrain_data._src.storage.file import File
from jax_pretrain_data._src.storage.hdf5 import damaged, open_hdf5

if TYPE_CHECKING:
    import h5py

# What a variable-length dataset stores for each row: its length, and where the heap holds it.
REFERENCE = np.dtype([("count", "<u4"), ("address", "<u8"), ("index", "<u4")])

_DEFLATE, _SHUFFLE, _FLETCHER32 = 1, 2, 3
# Deflate has a checksum of its own, so Fletcher's after it can be passed over.
_OUR_PIPELINES = {(), *((*a, _DEFLATE, *b) for a in ((), (_SHUFFLE,)) for b in ((), (_FLETCHER32,)))}
_MOST_COMPRESSION = 2048  # twice what deflate can reach
_HEAP_SIGNATURE, _HEAP_HEADER = int.from_bytes(b"GCOL\x01", "little"), 16
_USUAL_COLLECTION = (
    1 << 16
)  # bytes of one part of the heap. HDF5 makes a larger one only for a larger object.


class Dataset(NamedTuple):
    """Where a dataset of integers is stored, as JSON values."""

    key: str
    rows: int
    width: int  # 1 if it has one axis
    dtype: str
    ragged: bool  # whether each row has a length of its own
    storage: Literal["contiguous", "chunks", "h5py"]
    heap_base: int  # what the heap's addresses count from
    chunk: list[int]  # height and width; empty unless it is chunked
    filters: list[int]
    offsets: list[int]  # of the whole, or of each chunk in row-major order
    sizes: list[int]


def describe(file: File, key: str, dataset: "h5py.Dataset") -> Dataset:
    import h5py

    element = h5py.check_vlen_dtype(dataset.dtype)
    ragged, dtype = element is not None, np.dtype(dataset.dtype if element is None else element)
    if dtype.kind not in "iub" or dataset.ndim not in ((1,) if ragged else (1, 2)):
        raise DataError(
            f"{file.path}: {key!r} is {dtype} of shape {dataset.shape}, but it must be rows of integers."
        )
    if dataset.is_virtual or dataset.external:
        raise DataError(f"{file.path}: {key!r} is stored in other files. Write it into the shard itself.")
    rows, width = (*dataset.shape, 1)[:2]
    chunk = [*dataset.chunks, 1][:2] if dataset.chunks else []
    itemsize = REFERENCE.itemsize if ragged else dtype.itemsize
    if max(rows * max(1, width), math.prod(chunk)) * itemsize > _MOST_COMPRESSION * file.size:
        raise damaged(file, f"{key!r} has shape {dataset.shape}, which {file.size:,} bytes cannot hold")
    settings, stored_type = dataset.id.get_create_plist(), dataset.id.get_type()
    filters = [settings.get_filter(number)[0] for number in range(settings.get_nfilters())]
    _load_filters(file, key, filters)
    described = Dataset(
        key, rows, width, dtype.str, ragged, "h5py", dataset.file.userblock_size, chunk, filters, [], []
    )
    is_plain = (stored_type.get_super() if ragged else stored_type) == h5py.h5t.py_create(dtype, logical=True)
    if not is_plain or dataset.file.id.get_create_plist().get_sizes() != (8, 8):
        return described
    if chunk:
        return _with_chunks(described, dataset) if tuple(filters) in _OUR_PIPELINES else described
    if dataset.id.get_storage_size() != rows * width * itemsize or dataset.id.get_offset() is None:
        return described  # It was never written, or is small enough to lie in its own header.
    return described._replace(storage="contiguous", offsets=[dataset.id.get_offset()])


def _with_chunks(described: Dataset, dataset: "h5py.Dataset") -> Dataset:
    (height, breadth), chunks = described.chunk, []  # type: ignore[var-annotated]
    dataset.id.chunk_iter(chunks.append)
    chunks.sort()
    across = divide_up(described.width, breadth)
    is_whole = len(chunks) == divide_up(described.rows, height) * across and all(
        (*chunk.chunk_offset, 0)[:2] == (number // across * height, number % across * breadth)
        and not chunk.filter_mask
        for number, chunk in enumerate(chunks)
    )
    if not is_whole:  # A chunk was never written, or skipped a filter.
        return described
    offsets, sizes = [chunk.byte_offset for chunk in chunks], [chunk.size for chunk in chunks]
    return described._replace(storage="chunks", offsets=offsets, sizes=sizes)


def _load_filters(file: File, key: str, filters: list[int]) -> None:
    import h5py

    for code in filters:
        if not h5py.h5z.filter_avail(code):
            with contextlib.suppress(ImportError):
                importlib.import_module("hdf5plugin")
        if not h5py.h5z.filter_avail(code):
            raise DataError(
                f"{file.path}: {key!r} needs HDF5 filter {code}, which is not installed. "
                "For Blosc, LZ4, Zstandard and others, run: pip install hdf5plugin"
            )


def read_with_h5py(file: File, dataset: Dataset, start: int, stop: int) -> np.ndarray:
    _load_filters(file, dataset.key, dataset.filters)
    with open_hdf5(file) as opened:
        return opened[dataset.key][start:stop]


def read_rows(file: File, dataset: Dataset, start: int, stop: int) -> np.ndarray:
    """Rows `start` to `stop` as a matrix: of integers, or of references if the dataset is ragged."""
    dtype = REFERENCE if dataset.ragged else np.dtype(dataset.dtype)
    if dataset.storage == "contiguous":
        row_size = dataset.width * dtype.itemsize
        rows = file._read_range(dataset.offsets[0] + start * row_size, (stop - start) * row_size).view(dtype)
    elif dataset.storage == "chunks":
        rows = _read_chunks(file, dataset, dtype, start, stop)
    else:
        rows = read_with_h5py(file, dataset, start, stop)
    rows = rows.reshape(stop - start, dataset.width)
    return rows if dataset.ragged else for_kernels(rows)


def for_kernels(values: np.ndarray) -> np.ndarray:
    """Native, aligned and read-only, so that a kernel is compiled once for each type of integer."""
    dtype = np.dtype(np.uint8 if values.dtype.kind == "b" else f"{values.dtype.kind}{values.dtype.itemsize}")
    values = np.require(values, dtype, ["C", "A"]).view()
    values.flags.writeable = False
    return values


def _read_chunks(file: File, dataset: Dataset, dtype: np.dtype, start: int, stop: int) -> np.ndarray:
    height, breadth = dataset.chunk
    across, first, last = divide_up(dataset.width, breadth), start // height, divide_up(stop, height)
    offsets, sizes = (part[first * across : last * across] for part in (dataset.offsets, dataset.sizes))
    stored, at = file.read_ranges(np.array(offsets, np.int64), np.array(sizes, np.int64)).data, 0
    strip = breadth * dtype.itemsize
    band = buffers.empty((across, height, strip), np.uint8)
    out = buffers.empty((stop - start, across * strip), np.uint8)
    # Plain memory copies keep the GIL between two inflations; each time it is let go, threads queue for it.
    places, word = band.reshape(-1).data, f"u{math.gcd(strip, 8)}"
    for number, size in enumerate(sizes):
        chunk = _decode(stored[at : at + size], dataset.filters, height * breadth, dtype.itemsize)
        if chunk is None:
            raise damaged(file, f"the chunk of {dataset.key!r} at byte {offsets[number]:,} does not decode")
        places[number % across * len(chunk) :][: len(chunk)], at = chunk, at + size
        if (number + 1) % across == 0:
            top = (first + number // across) * height - start
            join_chunks(band.view(word), max(0, -top), out[max(0, top) : top + height].view(word))
    return out.view(dtype)[:, : dataset.width]


def _decode(stored: memoryview, filters: list[int], count: int, itemsize: int) -> memoryview | None:
    """A chunk's bytes, or None if it is damaged."""
    if _DEFLATE in filters:
        try:
            stream = stored[:-4] if _FLETCHER32 in filters else stored
            stored = memoryview(deflate.zlib_decompress(stream, count * itemsize))
        except deflate.DeflateError:
            return None
    if len(stored) != count * itemsize:
        return None
    if _SHUFFLE in filters:
        return np.stack(list(np.frombuffer(stored, np.uint8).reshape(itemsize, count)), axis=1).ravel().data
    return stored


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
        return _ragged_with_h5py(file, dataset, start, stop).counts
    counts = read_rows(file, dataset, start, stop)["count"][:, 0].astype(np.int64)
    if counts.sum() > file.size:
        raise damaged(file, f"the rows of {dataset.key!r} are longer than the file")
    return counts


def read_ragged(file: File, datasets: Sequence[Dataset], start: int, stop: int) -> list[Ragged]:
    """Rows `start` to `stop` of each dataset, read together since they may share collections."""
    if any(dataset.storage == "h5py" for dataset in datasets):
        return [_ragged_with_h5py(file, dataset, start, stop) for dataset in datasets]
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


def _ragged_with_h5py(file: File, dataset: Dataset, start: int, stop: int) -> Ragged:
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
    if (sizes < _HEAP_HEADER).any():
        raise damaged(file, "a variable-length row lies outside the heap")
    heap, starts = file.read_ranges(addresses, sizes), running_total(sizes // 8)[:-1]
    signatures, stated = heap.view(np.int64)[starts] % 2**40, heap.view(np.int64)[starts + 1]
    if (
        wrong := (signatures != _HEAP_SIGNATURE)
        | (stated < _HEAP_HEADER)
        | (stated > room)
        | (stated % 8 != 0)
    ).any():
        raise damaged(file, f"the heap at byte {addresses[wrong][0]:,} has no valid header")
    if (stated > sizes).any():
        heap, starts = file.read_ranges(addresses, stated), running_total(stated // 8)[:-1]
    return heap, starts, starts + stated // 8
