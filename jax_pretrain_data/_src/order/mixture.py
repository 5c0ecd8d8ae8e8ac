"""Mixtures: which source fills each position of the run's stream of rows.

`Interleaved` mixes sources in fixed proportions, and `Chained` reads them one after another. For any
position, both give the source and its *draw*, which is the number of rows that the source gave before.

Interleaved sources are the leaves of a Huffman tree. Each inner node deals its positions to its two children
as evenly as integers allow, so it errs by at most half a row. Weights grow at least as fast as the Fibonacci
numbers towards the root, which keeps every source within 1.7 rows of its share, however many there are.
"""

import heapq
import math
from collections.abc import Mapping, Sequence
from fractions import Fraction

import numpy as np

from jax_pretrain_data._src.core.compiling import brief_kernel, kernel
from jax_pretrain_data._src.core.counting import running_total

Shares = dict[str, int] | list[str]  # weights in lowest terms, or sources to read one after another
_MAX_TOTAL_WEIGHT = 2**56


def lowest_terms(weights: Mapping[str, float | Fraction]) -> dict[str, int]:
    """The same proportions as integers, by name, without zeros. No positive weight becomes 0.

    >>> lowest_terms({"web": 0.9, "old": 0, "chat": 0.1})
    {'chat': 1, 'web': 9}
    """
    # A float counts as the decimal that was written. Integers skip that, which is slow.
    exact = {
        name: weight if isinstance(weight, int) else Fraction(str(weight))
        for name, weight in sorted(weights.items())
        if weight
    }
    scale = math.lcm(*(weight.denominator for weight in exact.values()))
    whole = {name: int(weight * scale) for name, weight in exact.items()}
    divisor, total = math.gcd(*whole.values()), sum(whole.values())
    if total // divisor <= 2 * _MAX_TOTAL_WEIGHT:
        return {name: weight // divisor for name, weight in whole.items()}
    return lowest_terms({name: max(1, weight * _MAX_TOTAL_WEIGHT // total) for name, weight in whole.items()})


class Interleaved:
    """Sources in proportion. The order depends on their names, not on the order they are written in."""

    def __init__(self, weights: dict[str, int], numbers: Mapping[str, int]) -> None:
        self.shares: Shares = weights
        self.sources = np.array([numbers[name] for name in weights])
        self._tree = _build_tree(list(weights.values()))

    def deal(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each position's index in `sources`, and its draw."""
        return _deal(self._tree, positions)

    def counts(self, positions: int) -> np.ndarray:
        """How many of the first `positions` go to each of `sources`."""
        return _count_dealt(self._tree, positions)[~np.arange(len(self.sources))]

    def positions_of(self, index: int, draws: np.ndarray, stop: int) -> np.ndarray:
        """The inverse of `deal` for one of `sources`, whose draws must all come before position `stop`."""
        return _positions_dealt(self._tree, index, draws, stop)


class Chained:
    """Each source whole, in the order written, again and again."""

    def __init__(self, sizes: Mapping[str, int], numbers: Mapping[str, int]) -> None:
        self.shares: Shares = list(sizes)
        self.sources = np.array([numbers[name] for name in sizes])
        self._sizes = np.array(list(sizes.values()))
        self._firsts = running_total(self._sizes)

    def deal(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        epochs, within = np.divmod(positions, self._firsts[-1])
        sources = self._firsts.searchsorted(within, side="right") - 1
        return sources, epochs * self._sizes[sources] + within - self._firsts[sources]

    def counts(self, positions: int) -> np.ndarray:
        epochs, within = divmod(positions, int(self._firsts[-1]))
        return epochs * self._sizes + np.clip(within - self._firsts[:-1], 0, self._sizes)

    def positions_of(self, index: int, draws: np.ndarray, stop: int) -> np.ndarray:
        epochs, within = np.divmod(draws, self._sizes[index])
        return epochs * self._firsts[-1] + self._firsts[index] + within


def _build_tree(weights: Sequence[int]) -> np.ndarray:
    """Rows of (left, right, left weight, total weight), root last. Child `~i` is leaf `i`.

    A single source has no rows, so that its root is -1, which is leaf 0.

    >>> _build_tree([1, 1, 2]).tolist()
    [[-1, -2, 1, 2], [-3, 0, 2, 4]]
    """
    heap = [(weight, leaf, ~leaf) for leaf, weight in enumerate(weights)]
    heapq.heapify(heap)
    nodes: list[tuple[int, int, int, int]] = []
    while len(heap) > 1:
        (light, _, left), (heavy, _, right) = heapq.heappop(heap), heapq.heappop(heap)
        heapq.heappush(heap, (light + heavy, len(weights) + len(nodes), len(nodes)))
        nodes.append((left, right, light, light + heavy))
    return np.array(nodes, np.int64).reshape(-1, 4)


@brief_kernel
def _count_left(position: int, weight: int, total: int) -> int:
    """round(position * weight / total), exactly, although the product may not fit 64 bits."""
    quotient = int(float(position) * float(weight) / float(total))
    # The estimate is off by a few at most, so the remainder is small and wrapping arithmetic finds it.
    wrapped = np.uint64(position) * np.uint64(weight) - np.uint64(quotient) * np.uint64(total)
    return quotient + (np.int64(wrapped) + total // 2) // total  # type: ignore[return-value]


@brief_kernel
def _deal(tree: np.ndarray, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each position, its leaf and how many earlier positions went to that leaf."""
    leaves, draws = np.empty(len(positions), np.int64), np.empty(len(positions), np.int64)
    for i in range(len(positions)):
        node, position = len(tree) - 1, positions[i]
        while node >= 0:
            before = _count_left(position, tree[node, 2], tree[node, 3])
            if _count_left(position + 1, tree[node, 2], tree[node, 3]) > before:
                node, position = tree[node, 0], before
            else:
                node, position = tree[node, 1], position - before
        leaves[i], draws[i] = ~node, position
    return leaves, draws


@brief_kernel
def _count_dealt(tree: np.ndarray, positions: int) -> np.ndarray:
    """How many of the first `positions` positions reach each node, at its index, and leaf `i`, at `~i`."""
    counts = np.empty(2 * len(tree) + 1, np.int64)
    counts[len(tree) - 1] = positions
    for node in range(len(tree) - 1, -1, -1):
        left = _count_left(counts[node], tree[node, 2], tree[node, 3])
        counts[tree[node, 0]], counts[tree[node, 1]] = left, counts[node] - left
    return counts


@kernel
def _positions_dealt(tree: np.ndarray, leaf: int, draws: np.ndarray, stop: int) -> np.ndarray:
    """The inverse of `_deal` for one leaf's draws, whose positions must all lie before `stop`."""
    positions, child = draws.copy(), ~leaf
    for node in range(len(tree)):  # A parent comes after its children.
        if tree[node, 0] != child and tree[node, 1] != child:
            continue
        for i in range(len(positions)):
            low, high = positions[i], stop - 1
            while low < high:
                middle = (low + high) // 2
                left = _count_left(middle + 1, tree[node, 2], tree[node, 3])
                if (left if tree[node, 0] == child else middle + 1 - left) > positions[i]:
                    high = middle
                else:
                    low = middle + 1
            positions[i] = low
        child = node
    return positions
