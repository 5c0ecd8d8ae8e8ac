"""The bad records of one file, as its token cache holds them."""

import itertools
import json
import zlib
from collections.abc import Iterator

import numpy as np

from jax_pretrain_data._src.core.counting import running_total
from jax_pretrain_data._src.derived import Entry, EntryWriter

_PROBLEMS_A_BLOCK = 4096  # They are much alike, so blocks of them compress to a few bytes each.


class BadListWriter:
    def __init__(self, writer: EntryWriter) -> None:
        self._writer = writer
        self._waiting: dict[int, str] = {}
        self.count = 0

    def add(self, record: int, problem: str) -> None:
        self._waiting[record] = problem
        self.count += 1
        if len(self._waiting) == _PROBLEMS_A_BLOCK:
            self.flush()

    def flush(self) -> None:
        if self._waiting:
            block = zlib.compress(json.dumps(list(self._waiting.values())).encode())
            self._writer.append_to_table("bad_records", np.array(list(self._waiting), np.int64))
            self._writer.append_to_table("problems", np.frombuffer(block, np.uint8))
            self._writer.append("problem_sizes", np.array([len(block)], np.int64))
            self._waiting = {}


class BadList:
    """It is read only as far as it is used."""

    def __init__(self, entry: Entry) -> None:
        self._entry = entry
        self.count: int = entry.notes["bad"]

    def holds(self, records: np.ndarray) -> np.ndarray:
        """By bisection, since the list may be long."""
        low, span = np.zeros_like(records), self.count
        while span > 1:
            half = span // 2
            low += half * (self._entry.take("bad_records", low + half) <= records)
            span -= half
        return self._entry.take("bad_records", low) == records

    def __iter__(self) -> Iterator[tuple[int, str]]:
        """Each record with its problem."""
        bounds = running_total(self._entry.array("problem_sizes")).tolist()
        for block, (start, stop) in enumerate(itertools.pairwise(bounds)):
            problems = json.loads(zlib.decompress(self._entry.take("problems", np.arange(start, stop)).data))
            records = self._entry.take("bad_records", block * _PROBLEMS_A_BLOCK + np.arange(len(problems)))
            yield from zip(records.tolist(), problems, strict=True)
