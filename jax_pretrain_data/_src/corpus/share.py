"""Reading a part of a source's files: the share that `shrink_to` keeps, or as far as `records` reaches.

The files, end to end, are cut into equal strata, and the share is one *slice* of bytes from each. A slice
starts at the same byte whatever the share, so a smaller share lies within a larger. Each format turns its
file's slices into stretches of records (`Shard.stretches`). Records are taken whole, so all slices are then
widened or narrowed alike, until their records cover the share of the bytes as nearly as they can.

Which records a share holds depends only on the files' contents and order, and can never change.
"""

import bisect
import fractions
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self, cast

import numpy as np

from jax_pretrain_data._src.core.counting import running_total
from jax_pretrain_data._src.core.errors import ConfigError
from jax_pretrain_data._src.core.limits import LIMITS
from jax_pretrain_data._src.corpus.cells import Scan
from jax_pretrain_data._src.corpus.context import Context
from jax_pretrain_data._src.corpus.listing import BYTES_A_RECORD
from jax_pretrain_data._src.corpus.manifest import distinct_settings, open_manifest
from jax_pretrain_data._src.corpus.shard_list import ALL_READ, Unread
from jax_pretrain_data._src.corpus.shards import (
    Batches,
    DerivedShard,
    Location,
    Scanned,
    Select,
    Shard,
    Slices,
    Stretch,
)
from jax_pretrain_data._src.derived import Cache, EntryWriter

# More strata even out what the files hold, but each rounds to whole records and costs a seek.
_FEWEST_STRATA, _MOST_STRATA, _STRATUM_BYTES = 16, 64, 128 << 20
# Decompressed bytes from which the size of compressed text is judged: of all files, and at most of one.
_PROBE_BYTES, _LONGEST_PROBE = 64 << 20, 32 << 20
_WIDTHS_AN_OCTAVE = 256  # that slices can have
_GOLDEN_RATIO = 0x9E3779B97F4A7C15  # Its multiples modulo 2**64 are spread as evenly as any can be.

_ALWAYS_COUNTED = 1 << 30  # bytes of a source that are counted to see how far `records` reaches
_MOST_FROM_A_CUT_FILE = 1 << 20  # records. Workers cannot divide such a file among them.


class EmptyShare(ConfigError):
    """`shrink_to` leaves a source no record."""

    _is_complete = True

    @classmethod
    def of(cls, context: Context) -> Self:
        return cls(
            f"shrink_to: a share of {context.shrink_to:g} leaves source {context.name!r} no record to train "
            "on. Raise it, or remove the source."
        )


def slices_of(sizes: Sequence[int], share: float | fractions.Fraction) -> dict[int, list[tuple[int, int]]]:
    """The ascending ranges of bytes that a share takes from files of these sizes, by file.

    >>> slices_of([300, 100, 1200], 0.02)[0], slices_of([300, 100, 1200], 0.1)[0]
    ([(61, 63), (123, 125), (285, 287)], [(61, 71), (123, 133), (285, 295)])
    """
    bounds = running_total(sizes).tolist()
    total, exact = bounds[-1], fractions.Fraction(str(share))
    strata = min(_MOST_STRATA, max(_FEWEST_STRATA, len(sizes), total // _STRATUM_BYTES))
    slices: dict[int, list[tuple[int, int]]] = {}
    for number in range(strata):
        low, high = total * number // strata, total * (number + 1) // strata
        first = low + ((high - low) * _spread(number) >> 64)
        end = first + round(exact * (high - low))
        for start, stop in ((low, low + end - high), (first, min(end, high))):  # It wraps around.
            while start < stop:
                file = bisect.bisect(bounds, start) - 1
                begin, start = start - bounds[file], min(stop, bounds[file + 1])
                own = slices.setdefault(file, [])
                own.append((own.pop()[0] if own and own[-1][1] == begin else begin, start - bounds[file]))
    return slices


def _spread(number: int) -> int:
    return (number + 1) * _GOLDEN_RATIO % 2**64


def are_in_share(records: range, share: float) -> np.ndarray:
    """The share of a source that is opened whole. It is evenly spread over the records' numbers.

    >>> np.flatnonzero(are_in_share(range(40), 0.1)).tolist()
    [4, 12, 25, 33]
    """
    numbers = np.arange(records.start + 1, records.stop + 1, dtype=np.uint64)
    return numbers * np.uint64(_GOLDEN_RATIO) < np.uint64(fractions.Fraction(str(share)) * 2**64 // 1)


def share_of(shards: Sequence[Shard], context: Context) -> tuple[list[Shard], Unread]:
    """The shards of the files that `shrink_to` reaches, cut down to its share, and the other shards."""
    sizes, share = [shard.file.size for shard in shards], context.shrink_to or 1
    probe = min(_LONGEST_PROBE, _PROBE_BYTES // min(len(shards), _MOST_STRATA))

    def cut(width: int) -> dict[int, Slices | None]:
        """Each file's slices, or None if they are all of it."""
        octave, step = divmod(width, _WIDTHS_AN_OCTAVE)
        of_a_stratum = (1 + fractions.Fraction(step, _WIDTHS_AN_OCTAVE)) * fractions.Fraction(2) ** octave
        return {
            number: None if ranges == [(0, sizes[number])] else Slices(ranges, _spread(number) / 2**64, probe)
            for number, ranges in slices_of(sizes, min(of_a_stratum, fractions.Fraction(1))).items()
        }

    def covered(width: int) -> int:
        def of_file(item: tuple[int, Slices | None]) -> int:
            return shards[item[0]].bytes_covered(item[1]) if item[1] else sizes[item[0]]

        return sum(context.files.map(of_file, [*cut(width).items()]))

    def build(writer: EntryWriter) -> dict[str, int]:
        mantissa, exponent = math.frexp(share)
        start = int((exponent + 2 * mantissa - 2) * _WIDTHS_AN_OCTAVE)
        return {"width": _nearest(functools.cache(covered), share * sum(sizes), start)}

    if not any(sizes):
        raise EmptyShare.of(context)
    key = [context.place, distinct_settings(shards), sizes, [shard.file.version for shard in shards], share]
    entry = context.cache.entry("share-width", key, build, of=f"source {context.name!r}", is_dispensable=True)
    if not (taken := cut(entry.notes["width"])):
        raise EmptyShare.of(context)
    read = [Share(shards[n], slices, context.cache) if slices else shards[n] for n, slices in taken.items()]
    return read, Unread([shard for number, shard in enumerate(shards) if number not in taken], is_share=True)


def _nearest(rising: Callable[[int], int], target: float, start: int) -> int:
    """Of the two arguments between which a function reaches `target`, the nearer. It is sought from `start`.

    >>> [_nearest(lambda n: n // 10 * 10, target, start=0) for target in (74, 76, -74)]
    [79, 80, -70]
    """
    low, high = start - 1, start
    while rising(low) >= target:
        low -= 8 + start - low
    while rising(high) < target:
        high += 8 + high - start
    above = low + bisect.bisect_left(range(low, high), target, key=rising)
    return above if rising(above) - target <= target - rising(above - 1) else above - 1


def reached_by(shards: Sequence[Shard], stop: int, context: Context) -> tuple[Sequence[Shard], Unread]:
    """The shards that hold the first `stop` records, and those after them. Counting tokenises nothing."""
    sizes = running_total([shard.file.size for shard in shards]).tolist()

    def build(writer: EntryWriter) -> dict[str, int]:
        count = 0
        for reached, shard in enumerate(shards, 1):
            wanted = stop - count
            # A file that is mostly used is tokenised whole, which also serves any other `records`.
            may_cut = wanted <= _MOST_FROM_A_CUT_FILE and shard.file.size > LIMITS.smallest_token_part
            if reached == len(shards) and not may_cut:
                break
            count += (own := shard.count_records(2 * wanted if may_cut else wanted))
            if count >= stop:
                return {"reached": reached, "cut": wanted if may_cut and own >= 2 * wanted else 0}
            # One process counts, and for most of a large source that would take longer than it saves.
            if count and sizes[reached] * stop / count > max(sizes[-1] / 2, _ALWAYS_COUNTED):
                break
        return {"reached": len(shards), "cut": 0}

    files = [file for shard in shards for file in shard.files]
    notes = open_manifest("reach", [distinct_settings(shards), stop], files, build, context).notes
    read = list(shards[: notes["reached"]])
    if notes["cut"]:
        read[-1] = Share(read[-1], notes["cut"], context.cache)
    return read, Unread(shards[len(read) :]) if notes["cut"] or len(read) < len(shards) else ALL_READ


class Share(DerivedShard):
    """Some of a file's records. Their lines count from their stretch's start, until `locate`.

    Args:
        wanted: The file's slices, or how many of its first records to take.
    """

    def __init__(self, original: Shard, wanted: Slices | int, cache: Cache) -> None:
        super().__init__(original, [original.settings, wanted])
        self.is_partial, self.partition_values = True, original.partition_values
        self._wanted, self._cache = wanted, cache
        self._taken: Sequence[Stretch] = ()
        if isinstance(wanted, int):
            self._taken = [Stretch(original, wanted, self.bytes_to_read, lambda: (0, wanted, 0))]
        if original.attributes:
            self.attributes = original.attributes.of_share(self)

    @property
    def taken(self) -> Sequence[Stretch]:
        self._taken = self._taken or self.original.stretches(cast(Slices, self._wanted))
        return self._taken

    @property
    def bytes_to_read(self) -> int:
        wanted = self._wanted
        return min(self.file.size, wanted * BYTES_A_RECORD) if isinstance(wanted, int) else wanted.size

    def scan(self) -> Iterator[Any]:
        if (batches := self.scan_batches(list)) is not None:
            for batch, progress in batches:
                size = batch.nbytes // batch.num_rows
                yield from (Scanned(record, size, progress) for record in self.records_in(batch))
            return
        for stretch in self.taken:
            yield from itertools.islice(stretch.shard.scan(), stretch.count)

    def scan_batches(self, select: Select) -> Batches | None:
        scans = [stretch.shard.scan_batches(select) for stretch in self.taken]
        if None in scans:
            return None
        return itertools.chain(*map(_first_rows, scans, (stretch.count for stretch in self.taken)))

    def records_in(self, batch: Any) -> Sequence[Any]:
        return self.original.records_in(batch)

    def scan_cells(self, names: Sequence[str]) -> Scan:
        if type(self.original).own_columns is Shard.own_columns or not self.taken:
            return super().scan_cells(names)
        # The format has rules of its own for a column's type, as CSV does. Its one stretch starts the file.
        whole, records = self.original.own_columns(names, self._cache), range(self.taken[0].count or 0)
        return zip(*(whole.read(name, records) for name in names), strict=True)

    def columns_key(self, names: Sequence[str]) -> Any:
        return self.original.own_columns(names, self._cache).entry.key

    @functools.cached_property
    def _places(self) -> np.ndarray:
        """Each stretch's `place`. That may count the whole file, so it waits until a record is named."""

        def build(writer: EntryWriter) -> None:
            writer.add(
                "places", np.array([stretch.place() for stretch in self.taken], np.int64).reshape(-1, 3)
            )

        key = [self.cache_key, self.settings]
        return self._cache.entry("share", key, build, of=self.file.path, is_dispensable=True).array("places")

    @property
    def numbers_in_file(self) -> np.ndarray:
        firsts, counts, _ = self._places.T
        return self.first + np.arange(counts.sum()) + (firsts - running_total(counts)[:-1]).repeat(counts)

    def locate(self, record: int, line: int | None = None) -> Location:
        bounds = running_total(self._places[:, 1]).tolist()
        stretch = bisect.bisect(bounds, record) - 1
        first, _, lines_before = self._places[stretch].tolist()
        return self.original.locate(first + record - bounds[stretch], line and lines_before + line)


def _first_rows(batches: Any, count: int | None) -> Batches:
    assert count is not None
    for batch, progress in batches if count else ():
        if batch.num_rows:
            yield batch.slice(0, count), progress
        if (count := count - batch.num_rows) <= 0:
            return
