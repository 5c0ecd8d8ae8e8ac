"""Builds and loads the part of a length index that stays in memory."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import deflate
import numpy as np

from jax_pretrain_data._src.core.addresses import holding
from jax_pretrain_data._src.core.counting import divide_up, running_total
from jax_pretrain_data._src.core.errors import DataError
from jax_pretrain_data._src.corpus import length_pages
from jax_pretrain_data._src.corpus.context import Context
from jax_pretrain_data._src.corpus.length_index import HISTOGRAM_TOPS, LengthIndex, Overview, StoredLengths
from jax_pretrain_data._src.derived import Entry, EntryReader, EntryWriter
from jax_pretrain_data._src.storage.file import File
from jax_pretrain_data._src.storage.filesystem import FileSystem

HELD = 0  # as a page size: the lengths themselves stay in memory
_MOST_HELD = 1 << 19  # records
_RECORDS_A_HELD_PAGE = 32
# A row verifies a whole page, so small ones are quicker. The largest cost under a byte for 256 records.
_PAGE_SIZES, _PAGES_WANTED = (256, 512, 1024, 2048, 4096), 1 << 14


def page_size(records: int) -> int:
    if records <= _MOST_HELD:
        return HELD
    return next((size for size in _PAGE_SIZES if records <= size * _PAGES_WANTED), _PAGE_SIZES[-1])


class PageWriter:
    """Writes the pages of one file after another."""

    def __init__(self, writer: EntryWriter, page: int, *, with_lengths: bool = False) -> None:
        self._writer = writer
        self._page = page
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
            if entry.count(name):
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
    """From a `PageWriter`'s entry, and for each file its count of records and the offset of their lengths."""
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
        table[length_pages.HELD] = values.ctypes.data + 4 * first_records
    else:
        values = written.array("page_checksums")
        starts = running_total(written.array("page_tokens"))
        table[length_pages.CHECKSUMS] = values.ctypes.data + 4 * first_pages
    table[length_pages.FIRST_RECORD], table[length_pages.FIRST_TOKEN] = first_records, starts[first_pages]
    table[length_pages.STARTS] = starts.ctypes.data + 8 * first_pages
    table[length_pages.OFFSET, :-1], table[length_pages.PAGE, :-1] = offsets, page
    return LengthIndex(holding(table, (values, starts)), stored, Overview(*written.notes["overview"]), files)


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
    # The lengths are the entry's first array, and it has no stream.
    return load_index(
        entry, np.array([count]), np.zeros(1, np.int64), [_CachedLengths(entry, count)], context.files
    )


class _CachedLengths:
    def __init__(self, entry: Entry, count: int) -> None:
        self._entry, self._count = entry, count

    def lengths_file(self) -> File:
        return self._entry.presumed_file(4 * self._count)

    def repair_lengths(self) -> None:
        self._entry.array("lengths")
