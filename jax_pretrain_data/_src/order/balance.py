"""Divides rows among micro-batches of equal size so that each carries about the same work."""

import heapq

import numpy as np

from jax_pretrain_data._src.core.compiling import kernel

_ROUNDS = 8
_FAR = 2**63 - 1


@kernel
def balance(work: np.ndarray, size: int) -> np.ndarray:
    """An order of the rows in which every `size` consecutive ones have near-equal total `work`.

    Rows are dealt heaviest first to the lightest micro-batch with room. Then heavy micro-batches
    swap rows with light ones.

    >>> balance(np.array([64, 64, 16, 16]), 2).tolist()
    [0, 2, 1, 3]
    """
    count = len(work) // size
    members, loads = np.empty((count, size), np.int64), np.zeros(count, np.int64)
    with_room = [(0, group, 0) for group in range(count)]
    for row in np.argsort(-work, kind="mergesort"):
        _, group, held = heapq.heappop(with_room)
        members[group, held] = row
        loads[group] += work[row]
        if held + 1 < size:
            heapq.heappush(with_room, (loads[group], group, held + 1))
    half = count // 2
    for turn in range(_ROUNDS):
        ranked = np.argsort(loads, kind="mergesort")
        for pair in range(half):  # Partners shift each round, so a pair with no useful swap is not stuck.
            _swap_best(work, members, loads, ranked[count - 1 - pair], ranked[(pair + turn) % half])
    return members.reshape(-1)


@kernel
def _swap_best(work: np.ndarray, members: np.ndarray, loads: np.ndarray, heavy: int, light: int) -> None:
    """Makes the swap that leaves the smallest gap. Of equally good ones it takes the first."""
    gap = loads[heavy] - loads[light]
    if gap <= 1:  # No swap does better.
        return
    by_work = np.argsort(work[members[light]], kind="mergesort")
    doubled = 2 * work[members[light]][by_work]
    best, gives, takes = gap, -1, -1
    for i in range(members.shape[1]):
        new_gap, partner = _nearest(doubled, by_work, 2 * work[members[heavy, i]] - gap)
        if new_gap < best:
            best, gives, takes = new_gap, i, partner
    if gives >= 0:
        moved = work[members[heavy, gives]] - work[members[light, takes]]
        members[heavy, gives], members[light, takes] = members[light, takes], members[heavy, gives]
        loads[heavy] -= moved
        loads[light] += moved


@kernel
def _nearest(ascending: np.ndarray, places: np.ndarray, target: int) -> tuple[int, int]:
    """How far the nearest value is from `target`, and the least of the `places` of such values."""
    first_above = int(np.searchsorted(ascending, target))
    best = (_FAR, -1)
    for neighbour in range(max(0, first_above - 1), min(first_above + 1, len(ascending))):
        first_equal = np.searchsorted(ascending, ascending[neighbour])
        candidate = (abs(ascending[neighbour] - target), places[first_equal])
        if candidate < best:
            best = candidate
    return best
