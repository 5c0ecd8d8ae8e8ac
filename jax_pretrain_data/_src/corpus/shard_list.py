"""A source's shards in order: where its record n is stored, and which record lies at a place in a file.

A source numbers its records from 0 across its shards. Traces, errors and `exclude` name a record by a file
and a number in it. That file is the shard's own, except where each record is a file, whose number is then 0.
"""

import bisect
import functools
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jax_pretrain_data._src.core.counting import Parts, running_total
from jax_pretrain_data._src.corpus.shards import Location, Shard
from jax_pretrain_data._src.storage.locations import absolute


class Unread(NamedTuple):
    """The shards that a run does not reach (`share.py`). `exclude` may still name their records."""

    shards: Sequence[Shard] = ()
    is_share: bool = False  # whether the others are the share of `shrink_to`, and not the first files


ALL_READ = Unread()


class ShardList(Sequence[Shard]):
    """The shards as their format made them. Two share a file if each takes some of its records.

    Args:
        parts: How many records each shard has.
        line_of: Gives the line of a shard's record, from the numbers of both.
        working_directory: What relative paths started from, if that may not be this process's.
    """

    def __init__(
        self,
        shards: Sequence[Shard],
        parts: Parts,
        line_of: Callable[[int, int], int | None] | None = None,
        working_directory: str = "",
        unread: Unread = ALL_READ,
    ) -> None:
        self._shards, self.parts, self.unread = shards, parts, unread
        self._line_of, self._working_directory = line_of, working_directory
        self.has_a_file_a_record = any(shard.has_a_file_a_record for shard in shards)

    def __len__(self) -> int:
        return len(self._shards)

    def __getitem__(self, number: Any) -> Any:
        return self._shards[number]

    def locate(self, record: int) -> Location:
        shard, within = self.parts.find(record)
        return self._shards[shard].locate(within, self._line_of(shard, within) if self._line_of else None)

    def overlapping(self, records: range) -> Iterator[tuple[int, range]]:
        """Each shard that holds some of the source's `records`, with their numbers in it."""
        first, last = self.parts.holding(np.array([records.start, records.stop - 1])).tolist()
        for shard in range(first, last + 1):
            start, stop = self.parts.bounds[shard : shard + 2].tolist()
            if start < stop:
                yield shard, range(max(records.start, start) - start, min(records.stop, stop) - start)

    @functools.cached_property
    def paths(self) -> Sequence[str]:
        """The files as traces name them: one for each shard, unread ones last, or else for each record."""
        if self.has_a_file_a_record:
            return _RecordPaths(self)
        return [shard.file.path for shard in (*self._shards, *self.unread.shards)]

    def has_every_record(self, indices: Iterable[int]) -> bool:
        """Whether all records of these `paths` are here, so that one which is not does not exist."""
        return self.has_a_file_a_record or all(
            index < len(self) and not self._shards[index].is_partial for index in indices
        )

    def named(self, names: Collection[str]) -> dict[str, list[int]]:
        """For each `tidy` name, the indices of the `paths` that equal it, or else of those that end in it."""
        exactly: dict[str, list[int]] = {}
        by_ending: dict[str, list[int]] = {}
        last_parts = {name.rpartition("/")[2] for name in names}
        for index, path in enumerate(self.paths):
            if path.rstrip("/").rpartition("/")[2] not in last_parts:
                continue
            wholes = {absolute(path)}
            if self._working_directory and "://" not in path:
                wholes.add(absolute(os.path.join(self._working_directory, path)))
            for name in filter(names.__contains__, {tidy(path), *wholes}):
                exactly.setdefault(name, []).append(index)
            for name in filter(names.__contains__, {end for whole in wholes for end in _endings(whole)}):
                by_ending.setdefault(name, []).append(index)
        return by_ending | exactly

    def records_at(self, indices: Iterable[int], numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The records that have one of these `numbers` in a file, given its `indices` from `named`.

        Returns:
            For each such record, the index of its number in `numbers`, and its own number in the source.
        """
        places, records = zip(*(self._records_at(index, numbers) for index in indices), strict=True)
        return np.concatenate(places), np.concatenate(records)

    def _records_at(self, index: int, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if self.has_a_file_a_record:
            places = np.flatnonzero(numbers == 0)
            return places, np.full(len(places), index)
        if index >= len(self):
            return np.zeros(0, np.int64), np.zeros(0, np.int64)
        shard, (start, stop) = self._shards[index], self.parts.bounds[index : index + 2].tolist()
        if (in_file := shard.numbers_in_file) is None:
            within = numbers - shard.first
            places = np.flatnonzero((within >= 0) & (within < stop - start))
            return places, start + within[places]
        order = in_file.argsort(kind="stable")  # Several records may have one number.
        low, high = (in_file[order].searchsorted(numbers, side) for side in ("left", "right"))
        places = np.arange(len(numbers)).repeat(high - low)
        nth = np.arange(len(places)) - running_total(high - low)[places]
        return places, start + order[low[places] + nth]


class _RecordPaths(Sequence[str]):
    """Each record's file. There may be millions, so the paths are made as they are needed."""

    def __init__(self, shards: ShardList) -> None:
        self._shards, self._bounds = shards, shards.parts.bounds.tolist()

    def __len__(self) -> int:
        return self._bounds[-1]

    def __getitem__(self, record: Any) -> Any:
        if record >= len(self):
            raise IndexError(record)
        shard = bisect.bisect(self._bounds, record) - 1
        return self._shards[shard].locate(record - self._bounds[shard]).file


def tidy(name: str) -> str:
    """A file's name in the spelling that `named` takes."""
    return name if "://" in name else os.path.normpath(os.path.expanduser(name))


def _endings(path: str) -> Iterator[str]:
    """The path without its first folder, without its first two, and so on.

    >>> list(_endings("/a/b/c.txt"))
    ['a/b/c.txt', 'b/c.txt', 'c.txt']
    """
    while path := path.partition("/")[2]:
        yield path
