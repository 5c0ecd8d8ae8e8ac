"""The length index: where each record starts among all the tokens of its source.

A *page* is the lengths of up to 4,096 consecutive records of one file. Memory holds only a first token and a
checksum for each page. The lengths stay in their files, and a page is verified whenever it is read. A small
source's lengths are *held* in memory too. The kernels that walk pages are in `length_pages.py`.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, Self

import deflate
import numpy as np

from jax_pretrain_data._src.core.addresses import holding
from jax_pretrain_data._src.core.counting import divide_up, running_total
from jax_pretrain_data._src.core.errors import DataError
from jax_pretrain_data._src.core.limits import LIMITS
from jax_pretrain_data._src.corpus import length_pages
from jax_pretrain_data._src.corpus.context import Context
from jax_pretrain_data._src.corpus.length_pages import (
    ADDRESS,
    BUFFERED,
    BYTES,
    FILE,
    FIRST_RECORD,
    FIRST_TOKEN,
    OFFSET,
)
from jax_pretrain_data._src.derived import Entry, EntryReader, EntryWriter
from jax_pretrain_data._src.storage.file import File
from jax_pretrain_data._src.storage.filesystem import FileSystem
from jax_pretrain_data._src.storage.gather import Gather, Upcoming

HISTOGRAM_TOPS = np.append(0, 2 ** np.arange(32))
_PAGES_SCANNED_AT_ONCE, _PAGES_FOUND_AT_ONCE = 1024, 4096
_NO_BYTES = np.zeros(0, np.uint8)

HELD = 0  # as a page size: the lengths themselves stay in memory
_RECORDS_A_HELD_PAGE = 32
_PAGES_WANTED = 1 << 14


class Pieces(NamedTuple):
    """Piece i is `counts[i]` tokens of record `records[i]`, from its token `starts[i]`. All are int64."""

    records: np.ndarray
    starts: np.ndarray
    counts: np.ndarray
    firsts: np.ndarray  # where each begins among all the tokens of the source
    # From a plan that spares a subset the look-up: the records' stored numbers. `firsts` are then stored too.
    stored_records: np.ndarray | None = None


class StoredLengths(Protocol):
    """What holds the lengths of one file's records, as int32."""

    def lengths_file(self) -> File: ...

    def repair_lengths(self) -> None:
        """Builds the lengths again if they are derived data, and have been lost or damaged."""


class Overview(NamedTuple):
    """What the manifest says of all a source's lengths, so that a start need not read them."""

    histogram: list[int]
    longest: int
    checksum: int


class LengthIndex:
    """Finds where a record starts, and which records hold a run of tokens. `load_index` makes one.

    Args:
        table: The table of files that `corpus/length_pages.py` describes, `holding` what it points into.
        held: All the lengths, if they are in memory as one array.
    """

    def __init__(
        self,
        table: np.ndarray,
        stored: Sequence[StoredLengths],
        overview: Overview,
        files: FileSystem,
        held: np.ndarray | None = None,
    ) -> None:
        self._table, self._stored, self._files, self._held = table, stored, files, held
        self.overview = overview
        self.first_tokens = table[FIRST_TOKEN]  # the bounds of the files
        self.record_count = int(table[FIRST_RECORD, -1])
        self.token_count = int(table[FIRST_TOKEN, -1])
        self.is_held = bool(table[ADDRESS, :-1].all())
        self._gather = Gather(len(stored), lambda number: stored[number].lengths_file(), files)

    @classmethod
    def joined(cls, indexes: Sequence[Self]) -> Self:
        """One index for several sources, whose records and tokens are numbered one after another."""
        table = np.hstack([*(index._table[:, :-1] for index in indexes), indexes[-1]._table[:, -1:]])
        for row in (FIRST_RECORD, FIRST_TOKEN):
            table[row] = running_total(np.concatenate([np.diff(index._table[row]) for index in indexes]))
        histograms, longest, checksums = zip(*(index.overview for index in indexes), strict=True)
        overview = Overview(np.sum(histograms, axis=0).tolist(), max(longest), sum(checksums))
        stored = [lengths for index in indexes for lengths in index._stored]
        return cls(holding(table, indexes), stored, overview, indexes[0]._files)

    def find(self, records: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each record's first token and length."""
        if len(records) > _PAGES_FOUND_AT_ONCE and not self.is_held:
            shares = np.split(records, range(_PAGES_FOUND_AT_ONCE, len(records), _PAGES_FOUND_AT_ONCE))
            firsts, lengths = zip(*map(self.find, shares), strict=True)
            return np.concatenate(firsts), np.concatenate(lengths)
        pages = length_pages.pages_of_records(self._table, records)
        return length_pages.find_records(pages, self._read(pages), records)

    def tokens_before(self, records: np.ndarray, *, exactly: bool = True) -> np.ndarray:
        """The tokens before each record, or before its page if not `exactly`. The end counts as a record."""
        tokens = np.where(records > 0, self.token_count, 0)
        if not len(inner := np.flatnonzero((records > 0) & (records < self.record_count))):
            return tokens
        pages = length_pages.pages_of_records(self._table, records[inner])
        tokens[inner] = pages[FIRST_TOKEN]
        if exactly and len(within_pages := inner[pages[FIRST_RECORD] != records[inner]]):
            tokens[within_pages] = self.find(records[within_pages])[0]
        return tokens

    def tokens_in(self, records: range) -> range:
        return range(*self.tokens_before(np.array([records.start, records.stop])).tolist())

    def cut(self, runs: np.ndarray) -> tuple[np.ndarray, Pieces, np.ndarray]:
        """Runs of tokens (`pages_of_runs`) as pieces of records.

        Returns the bounds of each run's pieces; the pieces, each with the next token of its record if there
        is one; and their lengths without that.
        """
        pages, run_bounds = length_pages.pages_of_runs(self._table, runs)
        bounds, fields = length_pages.cut_pages(pages, self._read(pages), run_bounds)
        return bounds, Pieces(*fields[:4]), fields[4]

    def scan(self, records: range) -> Iterator[np.ndarray]:
        """The records' int64 lengths, in bounded memory."""
        if records and self._held is not None:
            yield self._held[records.start : records.stop].astype(np.int64)
            return
        record = records.start
        while record < records.stop:
            pages = length_pages.pages_from(self._table, record, records.stop, _PAGES_SCANNED_AT_ONCE)
            lengths, first = length_pages.join_pages(pages, self._read(pages)), int(pages[FIRST_RECORD, 0])
            yield lengths[record - first : records.stop - first]
            record = first + len(lengths)

    def histogram(self, records: range) -> np.ndarray:
        """At i, how many records have a length of at most `HISTOGRAM_TOPS[i]`, and above the one before."""
        if len(records) == self.record_count:
            return np.array(self.overview.histogram)
        counts = np.zeros(len(HISTOGRAM_TOPS), np.int64)
        for lengths in self.scan(records):
            length_pages.add_to_histogram(lengths.astype(np.int32), counts)
        return counts

    def will_read(self, upcoming: Upcoming) -> None:
        self._gather.will_read(upcoming, bytes_per_record=4)

    def _read(self, pages: np.ndarray) -> np.ndarray:
        """A buffer with the pages that are not held. Their places in it are written to `pages`."""
        if self.is_held:
            return _NO_BYTES
        failed_versions = None
        while True:
            try:
                return self._read_and_verify(pages)
            except (DataError, FileNotFoundError) as error:
                failure = error
            # Other hosts may replace a cached file many times, so only a second failure on one version lasts.
            versions = self._repair(np.unique(pages[FILE][pages[BYTES] > 0]))
            if versions == failed_versions:
                raise failure
            failed_versions = versions

    def _read_and_verify(self, pages: np.ndarray) -> np.ndarray:
        buffer, pages[BUFFERED] = self._gather.read(pages[FILE], pages[OFFSET], pages[BYTES])
        if (damaged := length_pages.first_damaged(pages, buffer)) != length_pages.UNDAMAGED:
            raise DataError(
                f"{self._stored[pages[FILE, damaged]].lengths_file().path}: the lengths from byte "
                f"{pages[OFFSET, damaged]:,} are not those that were indexed, so it is damaged or was "
                "edited. Copy it again, or if it is right, run once with `cache: rebuild`."
            )
        return buffer

    def _repair(self, files: np.ndarray) -> list[str]:
        """Repairs these files' lengths, and returns the versions that the files then have."""
        for file in files.tolist():
            self._stored[file].repair_lengths()
        self._gather.forget(files)
        return [self._stored[file].lengths_file().version for file in files.tolist()]


def page_size(records: int) -> int:
    """The records in a page of the index of a source with so many records, or HELD."""
    if records <= LIMITS.lengths_in_memory:
        return HELD
    sizes = LIMITS.length_page_sizes  # A row verifies a whole page, so small ones are quicker.
    return next((size for size in sizes if records <= size * _PAGES_WANTED), sizes[-1])


class PageWriter:
    """Writes each page's total and checksum, file after file, and if `with_lengths` the lengths too."""

    def __init__(self, writer: EntryWriter, page: int, *, with_lengths: bool = False) -> None:
        self._writer, self._page = writer, page
        self._with_lengths = with_lengths or page == HELD
        self._histogram = np.zeros(len(HISTOGRAM_TOPS), np.int64)
        self._longest = self._checksum = 0
        for name, dtype in (("lengths", np.int32), ("page_tokens", np.int64), ("page_checksums", np.uint32)):
            writer.append(name, np.zeros(0, dtype))

    def add_file(self, name: str, count: int, chunks: Iterable[np.ndarray]) -> None:
        pages = 0 if self._page == HELD else divide_up(count, self._page)
        done = 0
        totals, checksums = np.zeros(pages, np.int64), np.zeros(pages, np.uint32)
        for chunk in chunks:
            lengths, first, done = chunk.astype(np.int32), done, done + len(chunk)
            if done > count:
                break
            if self._page:
                length_pages.add_to_pages(lengths, first, self._page, totals, checksums)
            if self._with_lengths:
                self._writer.append("lengths", lengths)
            length_pages.add_to_histogram(lengths, self._histogram)
            self._longest = max(self._longest, int(lengths.max(initial=0)))
            self._checksum = deflate.crc32(lengths.data.cast("B"), self._checksum)
        if done != count:
            raise DataError(
                f"{name}: it changed while its {count:,} records were being indexed. Start again."
            )
        self._writer.append("page_tokens", totals)
        self._writer.append("page_checksums", checksums)

    def add_written(self, entry: Entry) -> None:
        """Takes over the files that another writer wrote to `entry`."""
        for name in ("lengths", "page_tokens", "page_checksums"):
            if entry.count(name) and (name != "lengths" or self._with_lengths):
                self._writer.append(name, entry.array(name))
        overview = Overview(*entry.notes["overview"])
        self._histogram += overview.histogram
        self._longest = max(self._longest, overview.longest)
        self._checksum = deflate.crc32(str(overview.checksum).encode(), self._checksum)

    @property
    def notes(self) -> dict[str, Any]:
        return {"page": self._page, "overview": [self._histogram.tolist(), self._longest, self._checksum]}


def load_index(
    written: Entry | EntryReader,
    counts: np.ndarray,
    offsets: np.ndarray,
    stored: Sequence[StoredLengths],
    files: FileSystem,
) -> LengthIndex:
    """The index in a `PageWriter`'s entry, given each file's records and the offset of their lengths."""
    is_held = written.notes["page"] == HELD
    page = _RECORDS_A_HELD_PAGE if is_held else written.notes["page"]  # which may list one for each file
    page_counts = (counts + page - 1) // page
    first_records, first_pages = running_total(counts), running_total(page_counts)
    table = np.zeros((length_pages.FILE_ROWS, len(counts) + 1), np.int64)
    if is_held:
        values = written.array("lengths")
        numbers_in_files = np.arange(first_pages[-1]) - first_pages[:-1].repeat(page_counts)
        page_firsts = first_records[:-1].repeat(page_counts) + page * numbers_in_files
        starts = running_total(values)[np.append(page_firsts, len(values))]
        table[ADDRESS] = values.ctypes.data + 4 * first_records
    else:
        values = written.array("page_checksums")
        starts = running_total(written.array("page_tokens"))
        table[length_pages.CHECKSUMS] = values.ctypes.data + 4 * first_pages
    table[FIRST_RECORD], table[FIRST_TOKEN] = first_records, starts[first_pages]
    table[length_pages.STARTS] = starts.ctypes.data + 8 * first_pages
    table[OFFSET, :-1], table[length_pages.PAGE, :-1] = offsets, page
    overview = Overview(*written.notes["overview"])
    return LengthIndex(holding(table, (values, starts)), stored, overview, files, values if is_held else None)


def index_lengths(
    context: Context, key: str, count: int, measure: Callable[[], Iterable[np.ndarray]]
) -> LengthIndex:
    """The index of records whose lengths no file holds, so that the cache has to."""

    def build(writer: EntryWriter) -> dict[str, Any]:
        pages = PageWriter(writer, page_size(count), with_lengths=True)
        pages.add_file(subject, count, measure())
        return pages.notes

    subject = f"source {context.name!r}"
    entry = context.cache.entry("record-lengths", key, build, of=subject)
    stored = CachedLengths(lambda: entry, 4 * count)
    return load_index(entry, np.array([count]), np.zeros(1, np.int64), [stored], context.files)


class CachedLengths(NamedTuple):
    """The `StoredLengths` in a cache entry that a `PageWriter` wrote `with_lengths`."""

    entry: Callable[[], Entry]
    end: int  # The lengths are the entry's first array, and end at this byte.

    def lengths_file(self) -> File:
        return self.entry().presumed_file(self.end)

    def repair_lengths(self) -> None:
        self.entry().array("lengths")
