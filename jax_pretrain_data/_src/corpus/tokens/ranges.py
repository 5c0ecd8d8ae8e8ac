"""Token ids that are read in place, from files that do not list their records' lengths as a run needs them.

A format says where each record lies with a `TokenRangeShard`. `IndexedTokens` checks those ranges and caches
them, once.
"""

import abc
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from jax_pretrain_data._src.core.counting import running_total
from jax_pretrain_data._src.core.errors import BadContent, DataError
from jax_pretrain_data._src.corpus.cells import Scan, no_columns
from jax_pretrain_data._src.corpus.content_hash import ContentRule
from jax_pretrain_data._src.corpus.context import Context
from jax_pretrain_data._src.corpus.shards import DerivedShard, Scanned, Shard
from jax_pretrain_data._src.corpus.tokens.shards import ShardSummary, TokenLayout, TokenShard, lengths_in
from jax_pretrain_data._src.derived import Entry, EntryWriter, sealed_size
from jax_pretrain_data._src.storage.file import File
from jax_pretrain_data._src.text.columns import Record
from jax_pretrain_data._src.text.limits import MAX_RECORD_BYTES, TOO_LARGE

# Lengths are int32, so a longer record becomes several. This decides their numbers, and can never change.
LONGEST_RECORD = 1 << 30


class TokenRangeShard(Shard):
    """For files in which each record is one range of token ids. With `packing`, they are read in place.

    Attributes:
        is_read_whole: Whether the file is hashed whole. Make it false if `token_ranges` reads only an index.
        column: The file's name for the ids.
        has_gaps: Whether other bytes may lie between records.
        mask: A file that ends in a byte for each token: 1 where that is trained, else 0.
    """

    is_read_whole = True
    column = "input_ids"
    has_gaps = False
    mask: File | None = None

    @abc.abstractmethod
    def dtype(self) -> np.dtype:
        """A little-endian integer type."""

    @abc.abstractmethod
    def token_ranges(self) -> Iterable[tuple[np.ndarray, np.ndarray]]:
        """The records' byte offsets and their counts of tokens, in order and in chunks."""

    @property
    def files(self) -> Sequence[File]:
        return (self.file, self.mask) if self.mask else (self.file,)

    def scan(self) -> Iterable[Record | BadContent | Scanned]:
        dtype, number = self.dtype(), 0
        mask_at = 0
        if self.mask:
            mask_at = self._mask_at(sum(int(lengths.sum()) for _, lengths in self._checked_token_ranges()))
        with self.file.open() as tokens, (self.mask or self.file).open() as masks:
            masks.seek(mask_at)
            for offsets, lengths in self._checked_token_ranges():
                for offset, length in zip(offsets.tolist(), lengths.tolist(), strict=True):
                    if (size := length * dtype.itemsize) > MAX_RECORD_BYTES:
                        raise DataError(f"{self.locate(number)}: {TOO_LARGE}. Say what bounds its documents.")
                    tokens.seek(offset)
                    record = {self.column: np.frombuffer(tokens.read(size), dtype)}
                    if self.mask:
                        record["loss_mask"] = np.frombuffer(masks.read(length), np.uint8)
                    yield Scanned(record, size, offset + size)
                    number += 1

    def scan_hashes(self, rule: ContentRule) -> Iterator[int]:
        return super().scan_hashes(ContentRule({"input_ids": self.column}))

    def scan_cells(self, names: Sequence[str]) -> Scan:
        raise no_columns()

    def _checked_token_ranges(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The result of `token_ranges`, checked, since kernels will trust it."""
        dtype, end = self.dtype(), None
        if dtype.kind not in "iu" or dtype.byteorder == ">":
            raise DataError(f"{self.file.path}: it holds {dtype}, but token ids are little-endian integers.")
        for given in self.token_ranges():
            offsets, lengths = (np.asarray(values, np.int64) for values in given)
            if not len(lengths):
                continue
            room = (self.file.size - offsets) // dtype.itemsize
            if min(offsets.min(), lengths.min()) < 0 or (lengths > room).any():
                raise DataError(
                    f"{self.file.path}: a record lies outside its {self.file.size:,} bytes, so the file is "
                    "cut off or damaged. Copy or write it again."
                )
            ends = offsets + lengths * dtype.itemsize
            if not self.has_gaps and (end not in (None, offsets[0]) or (offsets[1:] != ends[:-1]).any()):
                raise DataError(
                    f"{self.file.path}: its records do not follow each other. Set `has_gaps` on its shard."
                )
            end = ends[-1]
            yield _cut(offsets, lengths, dtype.itemsize)

    def _mask_at(self, token_count: int) -> int:
        if self.mask and self.mask.size < token_count:
            raise DataError(f"{self.mask.path}: it is too short for {token_count:,} tokens. Copy it again.")
        return self.mask.size - token_count if self.mask else 0


def _cut(offsets: np.ndarray, lengths: np.ndarray, width: int) -> tuple[np.ndarray, np.ndarray]:
    """Each record that is too long, as several.

    >>> [part.tolist() for part in _cut(np.array([0, 0]), np.array([0, 2**30 + 5]), width=2)]
    [[0, 0, 2147483648], [0, 1073741824, 5]]
    """
    if lengths.max() <= LONGEST_RECORD:
        return offsets, lengths
    parts = np.maximum(1, (lengths + LONGEST_RECORD - 1) // LONGEST_RECORD)
    skipped = (np.arange(parts.sum()) - running_total(parts)[:-1].repeat(parts)) * LONGEST_RECORD
    left = lengths.repeat(parts) - skipped
    return offsets.repeat(parts) + skipped * width, np.minimum(left, LONGEST_RECORD)


class IndexedTokens(DerivedShard, TokenShard):
    """A `TokenRangeShard` with its cache entry: the lengths, after a stream of offsets if there are gaps."""

    original: TokenRangeShard

    def __init__(self, shard: TokenRangeShard, context: Context) -> None:
        super().__init__(shard, shard.settings)
        self._context = context
        self._index: Entry | None = None

    @property
    def cache_key(self) -> str:
        return self.ranges_entry().key

    def ranges_entry(self) -> Entry:
        if self._index is None:
            key = [self.original.cache_key, self.settings]
            expected = self.summary.build if hasattr(self, "summary") else None
            self._index = self._context.cache.entry(
                "token-ranges", key, self._build, of=self.file.path, expected=expected
            )
        return self._index

    def _build(self, writer: EntryWriter) -> dict[str, Any]:
        first, tokens = None, 0
        writer.append("lengths", np.zeros(0, np.int32))
        for offsets, lengths in self.original._checked_token_ranges():
            first = int(offsets[0]) if first is None else first
            tokens += int(lengths.sum())
            writer.append("lengths", lengths.astype(np.int32))
            if self.original.has_gaps:
                writer.write(offsets)
        return {
            "dtype": self.original.dtype().str,
            "tokens_at": first or 0,
            "mask_at": self.original._mask_at(tokens),
        }

    def look_ahead(self) -> None:
        self.ranges_entry().ensure()  # Unlike tokenising, building it mostly waits for reads.

    def describe(self) -> ShardSummary:
        index = self.ranges_entry()
        notes = index.notes
        return ShardSummary(
            TokenLayout(notes["dtype"], has_gaps=self.original.has_gaps, has_mask=bool(self.original.mask)),
            index.count("lengths"),
            lengths_at=sealed_size(index.stream_size),
            tokens_at=notes["tokens_at"],
            mask_at=notes["mask_at"],
            build=index.build_id,
        )

    def lengths(self) -> Iterator[np.ndarray]:
        return lengths_in(self.ranges_entry())

    def lengths_file(self) -> File:
        return self.ranges_entry().presumed_file(self.summary.lengths_at + 4 * self.summary.record_count)

    def repair_lengths(self) -> None:
        self.ranges_entry().array("lengths")

    def mask_file(self) -> File:
        assert self.original.mask
        return self.original.mask
