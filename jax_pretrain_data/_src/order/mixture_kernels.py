"""Interleaves sources in fixed proportions, with random access to any position.

The sources are the leaves of a Huffman tree. Each inner node deals its positions to its two children
as evenly as integers allow, so it errs by at most half a row. Weights grow at least as fast as the
Fibonacci numbers towards the root, which keeps every source within 1.7 rows of its exact share,
however many there are.
"""

import heapq
from collections.abc import Sequence

import numpy as np

from jax_pretrain_data._src.core.compiling import brief_kernel, kernel

MAX_TOTAL_WEIGHT = 2**56


def build_tree(weights: Sequence[int]) -> np.ndarray:
    """Rows of (left, right, left weight, total weight), root last. Child `~i` is leaf `i`.

    >>> build_tree([1, 1, 2]).tolist()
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
def deal(tree: np.ndarray, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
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
def count_dealt(tree: np.ndarray, positions: int) -> np.ndarray:
    """How many of the first `positions` positions go to each leaf."""
    leaves, nodes = np.full(len(tree) + 1, positions), np.full(len(tree), positions)
    for node in range(len(tree) - 1, -1, -1):
        left = _count_left(nodes[node], tree[node, 2], tree[node, 3])
        for child, count in ((tree[node, 0], left), (tree[node, 1], nodes[node] - left)):
            if child < 0:
                leaves[~child] = count
            else:
                nodes[child] = count
    return leaves


@kernel
def positions_dealt(tree: np.ndarray, leaf: int, draws: np.ndarray, stop: int) -> np.ndarray:
    """The inverse of `deal` for one leaf's draws, whose positions must all lie before `stop`."""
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
