"""The `bad_records` key: an unusable record raises, or else is masked, counted and logged."""

import collections
import threading
from collections.abc import Iterable, Sequence

from jax_pretrain_data._src.core.errors import BadContent, DataError, logger
from jax_pretrain_data._src.corpus.shards import Location

LOGGED = 20  # After this many, a bad record is logged only if its count is a power of two.
_RECORDS_A_MASK = 4096


class BadRecords:
    """Raises for a bad record, or counts the distinct ones that are masked.

    Args:
        keep: Whether to keep every one's problem in `problems`. There can be millions.
    """

    def __init__(self, *, mask: bool = False, keep: bool = False) -> None:
        self.mask, self.count = mask, 0
        self.problems: dict[Location, str] | None = {} if keep else None
        self._seen: dict[tuple[str, int], int] = collections.defaultdict(int)  # bit masks of records
        self._seen_lists: set[str] = set()
        self._lock = threading.Lock()

    def report(
        self, location: Location | None, problem: BadContent | str, *, are_all_bad: bool = False
    ) -> None:
        """Raises, unless bad records are masked: then the caller leaves the record's place empty."""
        if location is None:  # a row in a user's own Grain pipeline
            raise DataError(str(problem))
        self.refuse_unless_masked(location, problem, are_all_bad=are_all_bad)
        block, within = divmod(location.record, _RECORDS_A_MASK)
        with self._lock:
            if self._seen[location.file, block] >> within & 1:
                return
            self._seen[location.file, block] |= 1 << within
            number = self.count = self.count + 1
        self._note(number, location, str(problem))

    def report_list(
        self,
        key: str,
        count: int,
        first: Sequence[tuple[Location, str]],
        every: Iterable[tuple[Location, str]],
        *,
        are_all_bad: bool = False,
    ) -> None:
        """`report` for all of a source's. `every` is costly, so only `keep` looks beyond the `first`."""
        if not count:
            return
        self.refuse_unless_masked(*first[0], are_all_bad=are_all_bad)
        with self._lock:
            if key in self._seen_lists:
                return
            self._seen_lists.add(key)
            before, self.count = self.count, self.count + count
        for number, (location, problem) in enumerate(first if self.problems is None else every, before + 1):
            self._note(number, location, problem)
        if self.count > LOGGED:
            logger.warning("Masked %s bad records so far. `verify` lists them.", f"{self.count:,}")

    def refuse_unless_masked(
        self, location: Location, problem: BadContent | str, *, are_all_bad: bool = False
    ) -> None:
        """`are_all_bad` says that the caller has seen no good record, so masking would leave nothing."""
        if not self.mask:
            advice = "" if are_all_bad else " If only a few records are like this, set bad_records to mask."
            raise DataError(f"{location}: {problem}{advice}")

    def _note(self, number: int, location: Location, problem: str) -> None:
        if self.problems is not None:
            self.problems[location] = problem
        if number <= LOGGED or number.bit_count() == 1:
            logger.warning("Masked bad record number %d, %s: %s", number, location, problem)
