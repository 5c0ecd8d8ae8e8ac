"""`format: bert_hdf5`: BERT's pre-masked sequences in HDF5 files.

h5py is asked once where each file's bytes are, and the cache keeps its answer. After that a file is read by
range, a block of records at a time (`layouts.py`). The blocks of the current shuffle window stay in memory,
the next ones are decoded in the background, and kernels copy records from them into the batch.
"""

import bisect
import dataclasses
import functools
import itertools
import json
import re
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np

from jax_pretrain_data._src.core import checks
from jax_pretrain_data._src.core.addresses import addresses_of, holding
from jax_pretrain_data._src.core.counting import Parts, running_total
from jax_pretrain_data._src.core.errors import BadContent, ConfigError, DataError
from jax_pretrain_data._src.core.progress import progress
from jax_pretrain_data._src.core.spec import STANDARD, Batch
from jax_pretrain_data._src.corpus.cells import no_columns
from jax_pretrain_data._src.corpus.context import Context
from jax_pretrain_data._src.corpus.documents import Documents, DocumentSpec, Tokens
from jax_pretrain_data._src.corpus.length_index import LengthIndex, Pieces, index_lengths
from jax_pretrain_data._src.corpus.listing import Listing
from jax_pretrain_data._src.corpus.selection import Selection
from jax_pretrain_data._src.corpus.shard_list import ShardList
from jax_pretrain_data._src.corpus.shard_records import ShardRecords, list_records
from jax_pretrain_data._src.corpus.shards import NumberedRecords, Shard
from jax_pretrain_data._src.derived import Cache, Entry, EntryWriter
from jax_pretrain_data._src.formats.bert_hdf5 import kernels
from jax_pretrain_data._src.formats.bert_hdf5.datasets import Dataset
from jax_pretrain_data._src.formats.bert_hdf5.layouts import (
    NEXT_SENTENCE,
    Block,
    Contents,
    inspect_file,
    read_block,
    read_lengths,
)
from jax_pretrain_data._src.sources.keys import Packing
from jax_pretrain_data._src.sources.opening import MaybePacking
from jax_pretrain_data._src.sources.source import FileSource
from jax_pretrain_data._src.storage import buffers
from jax_pretrain_data._src.storage.block_cache import BlockCache
from jax_pretrain_data._src.storage.file import File
from jax_pretrain_data._src.storage.gather import Upcoming
from jax_pretrain_data._src.storage.paths import find_files
from jax_pretrain_data._src.text.columns import Record

_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_SIGNATURE_OFFSETS = (0, 512, 1024, 2048, 4096)  # A user's own header may come first.
# Files with such names are taken unread, so that a damaged one is an error and not passed over.
_SHARD_NAME = re.compile(r".*\.(h5|hdf5?)|[^.]*[0-9]")
_LEFTOVER_NAME = re.compile(r".*(\.(tmp|temp|part|partial|incomplete|bak|old|orig)|\.(h5|hdf5?)\..*|~)")

# The default window decides the shuffled order, so these are permanent.
_BLOCKS_PER_WINDOW, _SMALLEST_WINDOW, _LARGEST_WINDOW = 16, 1 << 15, 1 << 17
# The window in use, which under best_fit straddles two; the next; and the last, for a thread that lags.
_WINDOWS_IN_MEMORY = 4
_BLOCKS_MEASURED_AT_ONCE = 64


@dataclasses.dataclass(frozen=True, kw_only=True)
class BertHdf5(FileSource):
    """BERT's HDF5 shards: dense, padded, variable-length or pre-packed. Stored masks become the targets.

    Attributes:
        packing: `best_fit` or `none`. By default the run's, or else `none` at the stored width.
        shuffle_window: By default 16 blocks, kept between 32,768 and 131,072 records.
    """

    packing: Packing | None = None

    def _listing(self, context: Context) -> Listing:
        files = find_files(context.files, self.path, _is_shard)
        # MLPerf keeps eval_all.hdf5 beside the 10,000 examples that were picked from it.
        whole = next((file for file in files if "eval_all" in file.name), None)
        if whole and len(files) > 1 and not isinstance(self.path, tuple):
            checks.report(
                "duplicate_files",
                f"path: by its name, {whole.path} holds the examples of the shards beside it, which would be "
                "read twice. Select it or them with a glob.",
            )
        contents_of = functools.lru_cache(maxsize=32)(_read_contents)  # They list every chunk, so are large.
        first = BertShard(files[0], context.cache, contents_of, None)
        shards = [first, *(BertShard(file, context.cache, contents_of, first) for file in files[1:])]
        return list_records(shards, functools.partial(BertDocuments, shards), context)

    def _select(self, stored: Any, context: Context) -> Selection:
        stored.size_cache_for(selection := super()._select(stored, context))
        return selection

    def _packing(self, run: MaybePacking, context: Context) -> Packing:
        own = self.packing or Packing()
        keys = own._over(run) if run else dataclasses.replace(own, method=own.method or "none")
        if keys.method == "concat":
            raise ConfigError(
                f"packing.method: concat would cut the sentence pairs of source {context.name!r} anywhere. "
                "Use best_fit with max_segments, or none."
            )
        return keys

    def _row_length(self, stored: "BertDocuments", context: Context) -> int:
        if not stored.width:
            raise ConfigError(
                f"packing: the shards of source {context.name!r} have rows of any length, so this key is "
                "required. For example: packing: {method: none, length: 512}"
            )
        return stored.width


def _is_shard(file: File) -> bool:
    """Names are no sure guide: they end in .h5, .hdf5, .hdf or nothing."""
    name = file.name.lower()
    if _SHARD_NAME.fullmatch(name):
        return True
    if _LEFTOVER_NAME.fullmatch(name):
        return False
    head = file.read(0, min(file.size, _SIGNATURE_OFFSETS[-1] + len(_SIGNATURE)))
    return any(head.startswith(_SIGNATURE, offset) for offset in _SIGNATURE_OFFSETS)


class BertShard(Shard, NumberedRecords):
    """One file, which must be of the same kind as its source's `leader`, the first.

    Its records are unmasked ids, by which `holdout` keeps all the maskings of a text on one side.
    """

    settings = ["bert_hdf5"]  # noqa: RUF012
    blocks: np.ndarray

    def __init__(
        self, file: File, cache: Cache, contents_of: Callable[[Entry], Contents], leader: "BertShard | None"
    ) -> None:
        super().__init__(file)
        self._cache, self._contents_of, self._leader = cache, contents_of, leader
        self._entry: Entry | None = None

    @property
    def entry(self) -> Entry:
        """Its stream is the file's `Contents` in JSON."""

        def build(writer: EntryWriter) -> dict[str, Any]:
            contents = inspect_file(self.file)
            writer.write(json.dumps(contents).encode())
            return {
                "blocks": running_total(contents.block_records(self.file)).tolist(),
                "kind": contents.kind,
                "width": contents.width,
                "has_labels": NEXT_SENTENCE in contents.datasets,
            }

        self._entry = self._entry or self._cache.entry("bert-shard", self.cache_key, build, of=self.file.path)
        return self._entry

    def by_number(self, context: Any) -> NumberedRecords:
        leader = self if self._leader is None else self._leader
        theirs, ours = leader.entry.notes, self.entry.notes
        if ours["kind"] != theirs["kind"]:
            raise DataError(
                f"{self.file.path}: it has {ours['kind']}, but {leader.file.path} has {theirs['kind']}. "
                "The shards of a source must agree: make a source of each kind."
            )
        if ours["has_labels"] != theirs["has_labels"]:
            checks.report(
                "missing_columns",
                f"path: only one of {leader.file.path} and {self.file.path} has {NEXT_SENTENCE!r}, so the "
                "other's would not be trained. Make a source of each kind.",
            )
        self.blocks = np.array(ours["blocks"])
        return self

    def __len__(self) -> int:
        return self.entry.notes["blocks"][-1]

    def stored_rows(self, record: int) -> tuple[File, Contents, int, int]:
        """Where the block with this record is stored: the arguments of `read_block` and `read_lengths`."""
        contents = self._contents_of(self.entry)
        block = bisect.bisect(self.entry.notes["blocks"], record) - 1
        start, stop = contents.row_bounds[block : block + 2].tolist()
        return self.file, contents, start, stop

    def read(self, records: np.ndarray) -> Sequence[Record | BadContent]:
        found: dict[int, Record | BadContent] = {}
        for _, places, within in Parts(np.diff(self.entry.notes["blocks"])).split(records):
            block = read_block(*self.stored_rows(records[places[0]]))
            found |= zip(places.tolist(), map(block.unmasked, within.tolist()), strict=True)
        return [found[place] for place in range(len(records))]

    def scan(self) -> Iterator[Record | BadContent]:
        for start, stop in itertools.pairwise(self.entry.notes["blocks"]):
            yield from self.read(np.arange(start, stop))

    def scan_cells(self, names: Sequence[str]) -> NoReturn:
        raise no_columns()


def _read_contents(entry: Entry) -> Contents:
    layout, datasets = json.loads(
        entry.read_ranges(np.zeros(1, np.int64), np.array([entry.stream_size])).tobytes()
    )
    return Contents(layout, {key: Dataset(*values) for key, values in datasets.items()})


class BertDocuments(Documents):
    """The shards' records with their masks, copied in bulk from the blocks that are in memory."""

    spec = DocumentSpec(
        token_fields={name: np.dtype(STANDARD[name].dtype) for name in kernels.TOKEN_FIELDS[1:]},
        record_fields={"next_sentence_labels": np.dtype(np.int32)},
        lengths_are_costly=True,
    )

    def __init__(self, shards: Sequence[BertShard], context: Context) -> None:
        self._context, self._records = context, ShardRecords(shards, None, context)
        self._block_sizes = np.diff(self.blocks)
        self._blocks = Parts(self._block_sizes)
        self._largest_block = int(self._block_sizes.max(initial=0))
        self.default_window = min(
            max(_BLOCKS_PER_WINDOW * self._largest_block, _SMALLEST_WINDOW), _LARGEST_WINDOW
        )
        # The loading threads must not keep this object alive, so that they stop when it is dropped.
        load = functools.partial(_load, self.shard_list, self.blocks)
        self._cache = BlockCache[int, Block](load, self._block_sizes.item, capacity=0)
        weakref.finalize(self, self._cache.close)
        self._directory = np.zeros((3, 0), np.int64)
        self.size_cache_for(Selection(range(len(self)), self.default_window))

    def size_cache_for(self, selection: Selection) -> None:
        """Makes room for the blocks that the shuffle window of `selection` has in use."""
        self._lanes = selection.lanes
        self._lane_capacity = _WINDOWS_IN_MEMORY * (selection.lane_window + self._largest_block)
        self._cache.capacity = self._lane_capacity

    def __len__(self) -> int:
        return len(self._records)

    @property
    def identity(self) -> str:
        return self._records.identity

    @property
    def cache_key(self) -> str:
        return self._records.cache_key

    @property
    def shard_list(self) -> ShardList:
        return self._records.shard_list

    @property
    def blocks(self) -> np.ndarray:
        assert self._records.blocks is not None
        return self._records.blocks

    @property
    def width(self) -> int | None:
        """The tokens in a stored row, if rows are padded."""
        return self.shard_list[0].entry.notes["width"]

    @functools.cached_property
    def lengths(self) -> LengthIndex:
        def measure(block: int) -> np.ndarray:
            return read_lengths(*_stored_rows(self.shard_list, int(self.blocks[block])))

        def measure_all() -> Iterator[np.ndarray]:
            blocks = range(len(self._block_sizes))
            with progress(f"Measuring the sequences of source {self._context.name!r}", len(blocks)) as report:
                for first in blocks[::_BLOCKS_MEASURED_AT_ONCE]:
                    some = blocks[first : first + _BLOCKS_MEASURED_AT_ONCE]
                    yield from self._context.files.map(measure, some)
                    report(some.stop)

        return index_lengths(self._context, self.cache_key, len(self), measure_all)

    def will_read(self, upcoming: Upcoming) -> None:
        self._cache.prefetch(dict.fromkeys(self._blocks.holding(upcoming.records).tolist()))

    def _directory_of(self, records: np.ndarray) -> np.ndarray:
        """A directory (`kernels.py`) with the blocks of `records`. The last batch's mostly has them all."""
        directory = self._directory
        if not kernels.holds(directory, records):
            numbers = sorted(set(self._blocks.holding(records).tolist()))
            # A host keeps windows only for its own lanes, each of which shows as a block or more in a batch.
            capacity = min(self._lanes, len(numbers)) * self._lane_capacity
            self._cache.capacity = max(self._cache.capacity, capacity)
            addresses = addresses_of([block.data for block in self._cache.get(numbers)])
            rows = [self._blocks.bounds[numbers], self._block_sizes[numbers], addresses]
            directory = self._directory = holding(np.array(rows, np.int64), addresses)
        return directory

    def write_rows(self, records: np.ndarray, slots: np.ndarray, pad_id: int, out: Batch) -> int:
        """Writes a record into each slot. Returns their number of tokens, or -1 if one is bad or overlong."""
        fields = tuple(out[name] for name in kernels.ROW_FIELDS)
        return kernels.write_rows(self._directory_of(records), records, slots, pad_id, fields)

    def read(self, pieces: Pieces) -> Tokens:
        records, starts = pieces.records, pieces.starts
        directory = self._directory_of(records)
        heads = holding(kernels.find_records(directory, records), directory)
        lengths, labels = heads[:, 1], {"next_sentence_labels": heads[:, 3].astype(np.int32)}
        bad = None if lengths.all() else lengths == 0
        for record in () if bad is None else records[bad].tolist():
            number, within = self._blocks.find(record)
            (block,) = self._cache.get([number])
            self._context.bad_records.report(self.locate(record), block.problems[within])
        bounds = running_total(np.clip(lengths - starts, 0, pieces.counts))
        ids = buffers.empty((int(bounds[-1]),), np.int32)
        columns = {name: buffers.empty(ids.shape, dtype) for name, dtype in self.spec.token_fields.items()}
        fields = (ids, *(columns[name] for name in kernels.TOKEN_FIELDS[1:]))
        kernels.join_pieces(heads, starts, bounds, fields)
        return Tokens(ids, bounds, None, bad, columns, labels)


def _stored_rows(shards: ShardList, record: int) -> tuple[File, Contents, int, int]:
    """`BertShard.stored_rows`, for a record's number across all shards."""
    shard, within = shards.parts.find(record)
    return shards[shard].stored_rows(within)


def _load(shards: ShardList, bounds: np.ndarray, number: int) -> Block:
    file, contents, start, stop = _stored_rows(shards, int(bounds[number]))
    block = read_block(file, contents, start, stop)
    # The kernels trust the manifest to say which records a block has.
    if block.records != bounds[number + 1] - bounds[number]:
        raise file._changed()
    return block
