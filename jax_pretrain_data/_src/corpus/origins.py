"""The files that a source's records are stored in, as far as keys and people name records by them."""

import abc
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from jax_pretrain_data._src.core.counting import Parts, running_total
from jax_pretrain_data._src.storage.paths.locations import absolute


class Origins(abc.ABC):
    """The file of each shard of a source. Two shards share a path if each takes some of its records."""

    def __init__(self, paths: Sequence[str], parts: Parts, firsts: Sequence[int] | None = None) -> None:
        self.paths, self.parts = paths, parts
        self.firsts = firsts or [0] * len(paths)  # the number in its file of each one's first record

    @abc.abstractmethod
    def identity(self, shard: int) -> Any:
        """JSON values that are the same for every copy of a shard, as saved states know it."""

    def version(self, shard: int) -> Any:
        """JSON values that change whenever a shard's records do, or None if nothing shows that."""
        return self.identity(shard)

    def listed(self, shard: int) -> np.ndarray | None:
        """Each record's number in its file, unless those simply count up."""
        return None

    @property
    def as_traced(self) -> "Origins":
        """With the files that traces name. Those differ only where each record is a file of its own."""
        return self

    def overlapping(self, records: range) -> Iterator[tuple[int, range]]:
        """Each shard that holds some of the source's `records`, with their numbers in it."""
        first, last = self.parts.holding(np.array([records.start, records.stop - 1])).tolist()
        for shard in range(first, last + 1):
            start, stop = self.parts.bounds[shard : shard + 2].tolist()
            if start < stop:
                yield shard, range(max(records.start, start) - start, min(records.stop, stop) - start)

    def named(self, names: Collection[str]) -> dict[str, list[int]]:
        """The shards that each name stands for: those with that very path, or else those that end in it."""
        exactly: dict[str, list[int]] = {}
        by_ending: dict[str, list[int]] = {}
        last_parts = {name.rpartition("/")[2] for name in names}
        for shard, path in enumerate(self.paths):
            if path.rstrip("/").rpartition("/")[2] not in last_parts:
                continue
            for name in filter(names.__contains__, {tidy(path), whole := absolute(path)}):
                exactly.setdefault(name, []).append(shard)
            for name in filter(names.__contains__, _endings(whole)):
                by_ending.setdefault(name, []).append(shard)
        return by_ending | exactly

    def records_at(self, shards: Iterable[int], numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each record of a file's `shards` with one of these numbers in the file: the number's index, and
        the record's number in the source.
        """
        places, records = [], []
        for shard in shards:
            start, stop = self.parts.bounds[shard : shard + 2].tolist()
            if (listed := self.listed(shard)) is None:
                within = numbers - self.firsts[shard]
                places.append(np.flatnonzero((within >= 0) & (within < stop - start)))
                records.append(start + within[places[-1]])
            else:
                order = listed.argsort(kind="stable")
                low, high = (listed[order].searchsorted(numbers, side) for side in ("left", "right"))
                places.append(np.arange(len(numbers)).repeat(high - low))
                nth = np.arange(len(places[-1])) - running_total(high - low)[places[-1]]
                records.append(start + order[low[places[-1]] + nth])
        return np.concatenate(places), np.concatenate(records)


class FileOrigins(Origins):
    """A file for each record. There may be millions, so `path_of` gives the paths as they are needed."""

    def __init__(self, count: int, path_of: Callable[[int], str]) -> None:
        super().__init__(_Paths(count, path_of), Parts(np.ones(count, np.int64)))

    def identity(self, shard: int) -> Any:
        return os.path.basename(self.paths[shard])


class _Paths(Sequence[str]):
    def __init__(self, count: int, path_of: Callable[[int], str]) -> None:
        self._numbers, self._path_of = range(count), path_of

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, number: Any) -> Any:
        return self._path_of(self._numbers[number])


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
