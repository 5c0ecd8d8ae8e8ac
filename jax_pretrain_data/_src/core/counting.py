"""Arithmetic on counts, and on items that are numbered consecutively across several files or sources."""

from collections.abc import Iterator, Sequence

import numpy as np

from jax_pretrain_data._src.core.compiling import brief_kernel, kernel


def divide_up(count: int, size: int) -> int:
    """How many groups of `size` it takes to hold `count` things.

    >>> divide_up(7, 3)
    3
    """
    return (count + size - 1) // size


def running_total(counts: Sequence[int] | np.ndarray) -> np.ndarray:
    """The bounds of consecutive runs of these lengths.

    >>> running_total([2, 0, 3]).tolist()
    [0, 2, 2, 5]
    """
    bounds = np.zeros(len(counts) + 1, np.int64)
    np.add.accumulate(counts, dtype=np.int64, out=bounds[1:])
    return bounds


@kernel
def last_at_most(values: np.ndarray, value: int) -> int:
    """The index of the last of the ascending `values` that is at most `value`."""
    low, span = 0, len(values)
    while span > 1:
        half = span // 2
        low += half * (values[low + half] <= value)
        span -= half
    return low


@brief_kernel
def _is_uniform(keys: np.ndarray) -> bool:
    differences = 0
    for i in range(len(keys)):
        differences |= keys[i] != keys[0]
    return not differences


def groups(keys: np.ndarray) -> list[tuple[int, np.ndarray]]:
    """Each distinct key with the positions that hold it.

    >>> [(key, where.tolist()) for key, where in groups(np.array([7, 3, 7]))]
    [(3, [1]), (7, [0, 2])]
    """
    if not len(keys):
        return []
    if _is_uniform(keys):
        return [(int(keys[0]), np.arange(len(keys)))]
    order = keys.argsort(kind="stable")
    ordered = keys[order]
    cuts = [0, *((ordered[1:] != ordered[:-1]).nonzero()[0] + 1).tolist(), len(keys)]
    return [(int(ordered[cuts[i]]), order[cuts[i] : cuts[i + 1]]) for i in range(len(cuts) - 1)]


class Parts:
    """Consecutive runs of one numbering, such as the files of a source's records.

    >>> files = Parts([2, 0, 3])
    >>> files.total, files.find(3)
    (5, (2, 1))
    """

    def __init__(self, counts: Sequence[int] | np.ndarray) -> None:
        self.bounds = running_total(counts)
        self.total = int(self.bounds[-1])

    def holding(self, numbers: np.ndarray) -> np.ndarray:
        return self.bounds.searchsorted(numbers, side="right") - 1

    def find(self, number: int) -> tuple[int, int]:
        """The part that holds `number`, and its number within that."""
        part = int(self.holding(np.asarray(number)))
        return part, number - int(self.bounds[part])

    def split(self, numbers: np.ndarray) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Each part that holds some of `numbers`, their places in `numbers`, and their numbers within it."""
        for part, places in groups(self.holding(numbers)):
            yield part, places, numbers[places] - self.bounds[part]
