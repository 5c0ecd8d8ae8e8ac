"""The records of BERT shards, read a block at a time."""

import functools
import itertools
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jax_pretrain_data._src.core.addresses import addresses_of, holding
from jax_pretrain_data._src.core.counting import Parts, running_total
from jax_pretrain_data._src.core.progress import progress
from jax_pretrain_data._src.core.spec import STANDARD, Batch
from jax_pretrain_data._src.corpus.cells import no_columns
from jax_pretrain_data._src.corpus.context import Context
from jax_pretrain_data._src.corpus.documents import Documents, DocumentSpec, Tokens
from jax_pretrain_data._src.corpus.length_index import LengthIndex, Pieces
from jax_pretrain_data._src.corpus.page_tables import index_lengths
from jax_pretrain_data._src.corpus.records import Location
from jax_pretrain_data._src.corpus.selection import Selection
from jax_pretrain_data._src.corpus.shard_list import ShardList
from jax_pretrain_data._src.corpus.shards import Shard
from jax_pretrain_data._src.formats.bert_hdf5 import bert_blocks
from jax_pretrain_data._src.formats.bert_hdf5.decode import Block, read_block, read_lengths
from jax_pretrain_data._src.formats.bert_hdf5.index import ShardIndex
from jax_pretrain_data._src.storage import buffers
from jax_pretrain_data._src.storage.block_cache import BlockCache
from jax_pretrain_data._src.storage.file import File, digest
from jax_pretrain_data._src.storage.gather import Upcoming

# The default window decides the shuffled order, so these are permanent.
_BLOCKS_PER_WINDOW, _SMALLEST_WINDOW, _LARGEST_WINDOW = 16, 1 << 15, 1 << 17
# The one in use, which under best_fit straddles two; the next; and the last, for a thread that lags.
_WINDOWS_KEPT = 4
_BLOCKS_MEASURED_AT_ONCE = 64


class BertDocuments(Documents):
    spec = DocumentSpec(
        token_fields={name: np.dtype(STANDARD[name].dtype) for name in bert_blocks.TOKEN_FIELDS[1:]},
        record_fields={"next_sentence_labels": np.dtype(np.int32)},
        lengths_are_costly=True,
    )

    def __init__(self, files: Sequence[File], context: Context) -> None:
        self._context, self._index = context, ShardIndex(files, context)
        self.width = self._index.width
        self._largest_block = int(self._index.block_sizes.max(initial=0))
        self.default_window = min(
            max(_BLOCKS_PER_WINDOW * self._largest_block, _SMALLEST_WINDOW), _LARGEST_WINDOW
        )
        load = functools.partial(_load, self._index)
        self._cache = BlockCache[int, Block](load, self._index.block_sizes.item, capacity=0)
        self._table = np.zeros((3, 0), np.int64)
        weakref.finalize(self, self._cache.close)
        self.size_cache_for(Selection(range(len(self)), self.default_window))

    def size_cache_for(self, selection: Selection) -> None:
        """Makes room for the blocks that the shuffle window of `selection` has in use."""
        self._lanes = selection.lanes
        self._lane_capacity = _WINDOWS_KEPT * (selection.lane_window + self._largest_block)
        self._cache.capacity = self._lane_capacity

    def __len__(self) -> int:
        return self._index.blocks.total

    def locate(self, record: int) -> Location:
        return self._index.locate(record)

    @functools.cached_property
    def identity(self) -> str:
        return digest(self._context.files.map(lambda file: file.identity, self._index.files))

    @property
    def cache_key(self) -> str:
        return self._index.cache_key

    @functools.cached_property
    def shard_list(self) -> ShardList:
        parts = Parts(self._index.record_counts())
        records = map(range, parts.bounds[:-1], parts.bounds[1:])
        return ShardList(list(map(_BertShard, self._index.files, itertools.repeat(self), records)), parts)

    @property
    def blocks(self) -> np.ndarray:
        return self._index.blocks.bounds

    @functools.cached_property
    def lengths(self) -> LengthIndex:
        return index_lengths(self._context, self.cache_key, len(self), self._lengths)

    def _lengths(self) -> Iterator[np.ndarray]:
        blocks = range(len(self._index.block_sizes))
        with progress(f"Measuring the sequences of source {self._context.name!r}", len(blocks)) as report:
            for first in blocks[::_BLOCKS_MEASURED_AT_ONCE]:
                some = blocks[first : first + _BLOCKS_MEASURED_AT_ONCE]
                yield from self._context.files.map(lambda n: read_lengths(*self._index.stored_rows(n)), some)
                report(some.stop)

    def will_read(self, upcoming: Upcoming) -> None:
        self._cache.prefetch(dict.fromkeys(self._index.blocks.holding(upcoming.records).tolist()))

    def write_rows(self, records: np.ndarray, slots: np.ndarray, pad_id: int, out: Batch) -> int:
        """Writes a record into each slot. Returns their number of tokens, or -1 if one is bad or overlong."""
        fields = tuple(out[name] for name in bert_blocks.ROW_FIELDS)
        return bert_blocks.write_rows(self.block_table(records), records, slots, pad_id, fields)

    def block_table(self, records: np.ndarray) -> np.ndarray:
        """A table (`bert_blocks.py`) with the blocks of `records`. The last batch's mostly has them all."""
        table = self._table
        if not bert_blocks.holds(table, records):
            numbers = sorted(set(self._index.blocks.holding(records).tolist()))
            # A host keeps windows only for its own lanes, each of which shows as a block or more in a batch.
            capacity = min(self._lanes, len(numbers)) * self._lane_capacity
            self._cache.capacity = max(self._cache.capacity, capacity)
            addresses = addresses_of([block.data for block in self._cache.get(numbers)])
            rows = [self._index.blocks.bounds[numbers], self._index.block_sizes[numbers], addresses]
            table = self._table = holding(np.array(rows, np.int64), addresses)
        return table

    def read(self, pieces: Pieces) -> Tokens:
        records, starts = pieces.records, pieces.starts
        table = self.block_table(records)
        heads = holding(bert_blocks.find_records(table, records), table)
        lengths, labels = heads[:, 1], {"next_sentence_labels": heads[:, 3].astype(np.int32)}
        bad = None if lengths.all() else lengths == 0
        for record in () if bad is None else records[bad].tolist():
            number, within = self._index.blocks.find(record)
            (block,) = self._cache.get([number])
            self._context.bad_records.report(self.locate(record), block.problems[within])
        bounds = running_total(np.clip(lengths - starts, 0, pieces.counts))
        ids = buffers.empty((int(bounds[-1]),), np.int32)
        columns = {name: buffers.empty(ids.shape, dtype) for name, dtype in self.spec.token_fields.items()}
        fields = (ids, *(columns[name] for name in bert_blocks.TOKEN_FIELDS[1:]))
        bert_blocks.join_pieces(heads, starts, bounds, fields)
        return Tokens(ids, bounds, None, bad, columns, labels)


class _BertShard(Shard):
    def __init__(self, file: File, documents: BertDocuments, records: range) -> None:
        super().__init__(file)
        self._documents, self._numbers = documents, records

    def scan(self) -> Iterator[Any]:
        raise no_columns()

    def scan_hashes(self, rule: Any) -> Iterator[int]:
        for first in range(0, len(self._numbers), 1024):
            yield from self._documents.record_hashes(np.array(self._numbers[first : first + 1024])).tolist()


def _load(index: ShardIndex, number: int) -> Block:
    file, shard, start, stop = index.stored_rows(number)
    block = read_block(file, shard, start, stop)
    # The kernels trust the index to say which records a block has.
    if block.records != index.block_sizes[number]:
        raise file._changed()
    return block
