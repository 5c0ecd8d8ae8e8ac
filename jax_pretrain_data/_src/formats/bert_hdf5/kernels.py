"""Kernels that decode BERT's shards into blocks, and write blocks' records into a batch.

A block holds some thousand records in one compact form, whatever their stored layout. It is one int32 array,
which begins with each record's *head*: where its body is, its length, its number of predictions and its
next-sentence label. A *body* is the ids, the predicted positions, their targets, and the token types (bytes).

A *directory* has a column for each of some blocks, in order: its first record, its number of records and its
address. Addresses let one call read dozens of blocks, where a call for each would spend its time waiting
for the GIL. A directory keeps its blocks alive (`core/addresses.py`).
"""

import numpy as np

from jax_pretrain_data._src.core.addresses import array_at
from jax_pretrain_data._src.core.compiling import brief_kernel, kernel
from jax_pretrain_data._src.core.spec import IGNORE

HEAD = 4
_WORDS_A_CACHE_LINE = 16
_HEAP_INDICES = 1 << 16
TOKEN_FIELDS = ("input_ids", "token_type_ids", "targets", "loss_weights")
ROW_FIELDS = (*TOKEN_FIELDS, "segment_ids", "positions", "next_sentence_labels")


@kernel
def count_leading(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """How many values of each row are not 0, and whether those all come first.

    >>> [part.tolist() for part in count_leading(np.array([[7, 1, 0], [1, 0, 1]]))]
    [[2, 2], [True, False]]
    """
    counts, leading = np.empty(len(rows), np.int64), np.empty(len(rows), np.bool_)
    for row in range(len(rows)):
        values, count, gaps = rows[row], np.int32(0), False
        for i in range(len(values)):
            count = np.int32(count + np.int32(values[i] != 0))
        for i in range(count):
            gaps |= values[i] == 0
        counts[row], leading[row] = count, not gaps
    return counts, leading


@kernel
def list_labels(rows: np.ndarray, positions: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Lists the labels other than -1 and -100, row after row. Returns the bounds of each row's."""
    bounds, at = np.zeros(len(rows) + 1, np.int64), np.uint64(0)
    for row in range(len(rows)):
        labels, first = rows[row], at
        end, last = np.int32(0), np.int32(0)
        for i in range(len(labels)):  # Vector code passes over the padding.
            last = np.int32(i + 1) if labels[i] != -1 else np.int32(0)
            end = max(end, last)
        for i in range(end):  # No branch, since labels come at random.
            positions[at] = i
            at += np.uint64((labels[i] != -1) & (labels[i] != IGNORE))
        for listed in range(first, at):
            targets[listed] = labels[positions[listed]]
        bounds[row + 1] = at
    return bounds


@kernel
def spread(
    values: np.ndarray, starts: np.ndarray, counts: np.ndarray, out: np.ndarray, places: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Copies runs of `values` to `places` in `out`. Returns each run's least and greatest value, or 0."""
    least, greatest = np.zeros(len(starts), values.dtype), np.zeros(len(starts), values.dtype)
    for run in range(len(starts)):
        source, target = np.uint64(starts[run]), np.uint64(places[run])
        if counts[run]:
            low = high = values[source]
            for i in range(np.uint64(counts[run])):
                out[target + i] = value = values[source + i]
                low, high = min(low, value), max(high, value)
            least[run], greatest[run] = low, high
    return least, greatest


@kernel
def join_chunks(chunks: np.ndarray, first: int, out: np.ndarray) -> None:
    """Lays `chunks` side by side: row r of `out` joins row `first + r` of each."""
    breadth = chunks.shape[2]
    for row in range(len(out)):
        for chunk in range(len(chunks)):
            for i in range(breadth):
                out[row, np.uint64(chunk * breadth + i)] = chunks[chunk, np.uint64(first + row), i]


@kernel
def find_objects(
    words: np.ndarray,
    starts: np.ndarray,
    stops: np.ndarray,
    collections: np.ndarray,
    indices: np.ndarray,
    sizes: np.ndarray,
) -> np.ndarray:
    """The int64 word at which each object's data begins, or -1 unless it is there and has its size.

    HDF5 keeps variable-length rows as objects in the *collections* of its global heap. In 8-byte words, a
    collection is a signature and its size, then objects: each an index in the low 16 bits of a word, a size
    in bytes, and data padded to whole words. Index 0 is the free space at the end.

    Collection c is `words[starts[c] : stops[c]]`. `collections`, one for each object, must ascend.
    """
    found, places, walked = np.full(len(indices), -1), np.full(_HEAP_INDICES, -1), -1
    for i in range(len(indices)):
        start, stop = starts[collections[i]], stops[collections[i]]
        if collections[i] != walked:
            walked, at = collections[i], start + 4
            while at <= stop and words[at - 2] % _HEAP_INDICES and 0 <= words[at - 1] <= 8 * (stop - at):
                places[words[at - 2] % _HEAP_INDICES] = at
                at += (words[at - 1] + 7) // 8 + 2
        # What earlier collections left in `places` lies before `start`.
        if (
            indices[i] < _HEAP_INDICES
            and places[indices[i]] > start
            and words[places[indices[i]] - 1] == sizes[i]
        ):
            found[i] = places[indices[i]]
    return found


@brief_kernel
def holds(directory: np.ndarray, records: np.ndarray) -> bool:
    """Whether the blocks of `directory` have all of `records`."""
    for record in records:
        block = np.searchsorted(directory[0], record, side="right") - 1
        if block < 0 or record >= directory[0, block] + directory[1, block]:
            return False
    return True


@kernel
def find_records(directory: np.ndarray, records: np.ndarray) -> np.ndarray:
    """Each record's head, with the address of its body, which this brings into the CPU's cache.

    In loops of their own, the cache misses overlap. A last column only keeps those loads from being dropped.
    """
    heads = np.empty((len(records), HEAD + 1), np.int64)
    for i in range(len(records)):
        block = np.searchsorted(directory[0], records[i], side="right") - 1
        heads[i, 0], heads[i, 1] = directory[2, block], HEAD * (records[i] - directory[0, block])
    for i in range(len(records)):
        head = array_at(heads[i, 0] + 4 * heads[i, 1], HEAD, np.int32)
        heads[i, 0] += 4 * np.int64(head[0])
        heads[i, 1], heads[i, 2], heads[i, 3] = head[1], head[2], head[3]
    for i in range(len(records)):
        body, bits = array_at(heads[i, 0], heads[i, 1] * 5 // 4 + 2 * heads[i, 2], np.int32), 0
        for word in range(0, len(body), _WORDS_A_CACHE_LINE):
            bits |= body[word]
        heads[i, HEAD] = bits
    return heads


@kernel
def _write_piece(
    address: int, length: int, count: int, start: int, size: int, at: int, fields: tuple[np.ndarray, ...]
) -> None:
    """Writes `size` tokens of a record, from its `start`, to flat `TOKEN_FIELDS`."""
    body = array_at(address, length + 2 * count + (length + 3) // 4, np.int32)
    stored_types = body[length + 2 * count :].view(np.uint8)
    ids, types, targets, weights = fields
    source, target = np.uint64(start), np.uint64(at)  # Unsigned indices let the loop become vector code.
    for i in range(np.uint64(size)):
        ids[target + i], types[target + i] = body[source + i], stored_types[source + i]
        targets[target + i], weights[target + i] = 0, 0
    for i in range(length, length + count):
        if 0 <= body[i] - start < size:
            place = np.uint64(at + body[i] - start)
            targets[place], weights[place] = body[i + count], 1


@kernel
def join_pieces(
    heads: np.ndarray, starts: np.ndarray, bounds: np.ndarray, fields: tuple[np.ndarray, ...]
) -> None:
    """Writes each record, from its start, between its `bounds` in `TOKEN_FIELDS`."""
    for i in range(len(heads)):
        size = bounds[i + 1] - bounds[i]
        _write_piece(heads[i, 0], heads[i, 1], heads[i, 2], starts[i], size, bounds[i], fields)


@kernel
def write_rows(
    directory: np.ndarray, records: np.ndarray, slots: np.ndarray, pad_id: int, fields: tuple[np.ndarray, ...]
) -> int:
    """Makes each record a row of `ROW_FIELDS`. Returns the token count, or -1 if one is empty or too long."""
    ids, types, targets, weights, segment_ids, positions, next_sentence = fields
    heads, width, tokens = find_records(directory, records), ids.shape[1], 0
    flat = ids.reshape(-1), types.reshape(-1), targets.reshape(-1), weights.reshape(-1)
    for row in range(len(records)):
        slot, length = slots[row], heads[row, 1]
        if not 0 < length <= width:
            return -1
        _write_piece(heads[row, 0], length, heads[row, 2], 0, length, slot * width, flat)
        for i in range(np.uint64(length), np.uint64(width)):
            ids[slot, i], types[slot, i], targets[slot, i], weights[slot, i] = pad_id, 0, 0, 0
        for i in range(width):
            is_real = np.int32(i) < np.int32(length)
            segment_ids[slot, i], positions[slot, i] = is_real, np.int32(i) if is_real else np.int32(0)
        next_sentence[slot, 0] = heads[row, 3]
        tokens += length
    return tokens
