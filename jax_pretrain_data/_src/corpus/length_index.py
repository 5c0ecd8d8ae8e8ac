"""The length index: where each record starts among all the tokens of its source.

Memory holds a first token and a checksum for each page of up to 4,096 records. The lengths stay in their
files, and a page is verified whenever it is read. Only a small source's are held too.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol, Self

import numpy as np

from jax_pretrain_data._src.core.addresses import holding
from jax_pretrain_data._src.core.counting import running_total
from jax_pretrain_data._src.core.errors import DataError
from jax_pretrain_data._src.corpus import length_pages
from jax_pretrain_data._src.corpus.length_pages import (
    BUFFERED,
    BYTES,
    FILE,
    FIRST_RECORD,
    FIRST_TOKEN,
    HELD,
    OFFSET,
    SOUND,
)
from jax_pretrain_data._src.storage.file import File
from jax_pretrain_data._src.storage.filesystem import FileSystem
from jax_pretrain_data._src.storage.gather import Gather, Upcoming

HISTOGRAM_TOPS = np.append(0, 2 ** np.arange(32))
_PAGES_SCANNED_AT_ONCE, _PAGES_FOUND_AT_ONCE = 1024, 4096
_NO_BYTES = np.zeros(0, np.uint8)


class Pieces(NamedTuple):
    """Piece i is `counts[i]` tokens of record `records[i]`, from its token `starts[i]`. All are int64."""

    records: np.ndarray
    starts: np.ndarray
    counts: np.ndarray
    firsts: np.ndarray  # where each begins among all the tokens of the source


class StoredLengths(Protocol):
    """What holds the lengths of one file's records, as int32."""

    def lengths_file(self) -> File: ...

    def repair_lengths(self) -> None:
        """Builds them again if they are derived data, and have been lost or damaged."""


class Overview(NamedTuple):
    """What the manifest says of all a source's lengths, so that a start need not read them."""

    histogram: list[int]
    longest: int
    checksum: int


class LengthIndex:
    """Finds records and tokens. `corpus/page_tables.py` builds and loads one.

    Args:
        table: The table of files that `corpus/length_pages.py` describes, `holding` what it points into.
    """

    def __init__(
        self,
        table: np.ndarray,
        stored: Sequence[StoredLengths],
        overview: Overview,
        files: FileSystem,
    ) -> None:
        self._table, self._stored, self._files = table, stored, files
        self.overview = overview
        self.first_tokens = table[FIRST_TOKEN]  # the bounds of the files
        self.record_count = int(table[FIRST_RECORD, -1])
        self.token_count = int(table[FIRST_TOKEN, -1])
        self.is_held = bool(table[HELD, :-1].all())
        self._gather = Gather(len(stored), lambda number: stored[number].lengths_file(), files)

    @classmethod
    def joined(cls, indexes: Sequence[Self]) -> Self:
        """One index, in which each one's records and tokens follow those of the last."""
        table = np.concatenate(
            [index._table[:, :-1] for index in indexes] + [indexes[-1]._table[:, -1:]], axis=1
        )
        for row in (FIRST_RECORD, FIRST_TOKEN):
            table[row] = running_total(np.concatenate([np.diff(index._table[row]) for index in indexes]))
        histograms, longest, checksums = zip(*(index.overview for index in indexes), strict=True)
        overview = Overview(np.sum(histograms, axis=0).tolist(), max(longest), sum(checksums))
        stored = [one for index in indexes for one in index._stored]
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
        """The number of records may be among them. If not `exactly`, it gives where their pages start."""
        tokens = np.full(len(records), self.token_count)
        inner = np.flatnonzero(records < self.record_count)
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
        if (damaged := length_pages.first_damaged(pages, buffer)) != SOUND:
            raise DataError(
                f"{self._stored[pages[FILE, damaged]].lengths_file().path}: the lengths from byte "
                f"{pages[OFFSET, damaged]:,} are not those that were indexed, so it is damaged or was "
                "edited. Copy it again, or if it is right, run once with `cache: rebuild`."
            )
        return buffer

    def _repair(self, files: np.ndarray) -> list[str]:
        """Returns the versions that these files have afterwards."""
        for file in files.tolist():
            self._stored[file].repair_lengths()
        self._gather.forget(files)
        return [self._stored[file].lengths_file().version for file in files.tolist()]
