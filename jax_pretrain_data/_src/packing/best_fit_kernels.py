"""Best-fit decreasing bin packing, worked out on the histogram of lengths.

rank   an item's place when all are sorted longest first
move   gives each of some consecutive bins the same number of items of one length

Bins that have had the same moves stay together, so the plan grows with the number of distinct lengths
and hardly with the number of items.
"""

import numpy as np

from jax_pretrain_data._src.core.compiling import kernel
from jax_pretrain_data._src.core.random import fold, permute, unpermute
from jax_pretrain_data._src.core.ranges import copy

# The columns of a move. Bin `_BIN + i` gets `_EACH` ranks from `_RANK + i * _EACH`. All the items of that
# length are the `_EQUALS` ranks from `_FIRST_EQUAL`. The bins' previous move is `_BACK` earlier; 0 if none.
_BIN, _RANK, _EACH, _FIRST_EQUAL, _EQUALS, _BACK = range(6)
MOVE_COLUMNS = 6
# While planning, a move also has the bins that no later one has taken, the items in each of them, and
# the next move whose bins have as much room.
_START, _STOP, _HELD, _BELOW = range(MOVE_COLUMNS, MOVE_COLUMNS + 4)


def best_fit(
    counts: np.ndarray, max_items: int, first_bin: int, first_rank: int, kinds: int = 1
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Puts each item, longest first, in the fullest bin with room for it.

    `counts[n]` items have length n, and a bin holds `len(counts) - 1`. Returns the moves and, for each
    run of bins with the same last move, where it stops and that move.

    With several `kinds`, a bin also has `kinds - 1` slots, and `counts[n * kinds + s]` items need s of them.
    """
    moves = _make_moves(counts, max_items, first_bin, first_rank, kinds)
    last = np.flatnonzero(moves[:, _START] < moves[:, _STOP])
    last = last[moves[last, _STOP].argsort()]
    return moves[:, :MOVE_COLUMNS].copy(), moves[last, _STOP], last


@kernel
def _make_moves(
    counts: np.ndarray, max_items: int, first_bin: int, first_rank: int, kinds: int
) -> np.ndarray:
    capacity, moves = len(counts) // kinds - 1, np.empty((64, _BELOW + 1), np.int64)
    # The moves with open bins form a stack for each number of free slots and amount of room, and a bit says
    # which stacks hold any.
    top, occupied = np.full((kinds, capacity + 1), -1), np.zeros((kinds, capacity // 64 + 1), np.uint64)
    made, bins, rank = 0, first_bin, first_rank
    for item in range(len(counts) - 1, kinds - 1, -1):
        first_equal, left = rank, counts[item]
        length, slots = divmod(item, kinds)
        while left:
            free, room = _fullest(occupied, length, slots)
            if room < 0:
                free, room, previous, start, available, held = kinds - 1, capacity, made, bins, left, 0
            else:
                previous = top[free, room]
                start, held = moves[previous, _START], moves[previous, _HELD]
                available = moves[previous, _STOP] - start
            # A bin that takes an item is then the fullest with room, so it takes all that it can.
            each = min(room // length, max_items - held, left, free // slots if slots else left)
            stop = start + min(available, left // each)
            if previous == made:
                bins = stop
            else:
                moves[previous, _START] = stop
                if stop == moves[previous, _STOP]:
                    _set_top(top[free], occupied[free], room, moves[previous, _BELOW])
            free, room, held = free - each * slots, room - each * length, held + each
            if made == len(moves):
                full, moves = moves.ravel(), np.empty((2 * made, _BELOW + 1), np.int64)
                copy(full, moves.ravel()[: len(full)])
            move = (start, rank, each, first_equal, counts[item], made - previous)
            for column, value in enumerate(move + (start, stop, held, top[free, room])):  # noqa: RUF005
                moves[made, column] = value
            if room and held < max_items:
                _set_top(top[free], occupied[free], room, made)
            made, rank, left = made + 1, rank + each * (stop - start), left - each * (stop - start)
    return moves[:made]


@kernel
def _fullest(occupied: np.ndarray, length: int, slots: int) -> tuple[int, int]:
    """The free slots and the room of the bins that fit an item most tightly. The room is -1 if none does."""
    best_free, best_room = 0, -1
    for free in range(slots, len(occupied)):
        room = _tightest(occupied[free], length)
        if room >= 0 and (best_room < 0 or room < best_room):
            best_free, best_room = free, room
    return best_free, best_room


@kernel
def _tightest(occupied: np.ndarray, length: int) -> int:
    """The first set bit at or after `length`, or -1."""
    at = length >> 6
    word = occupied[at] >> np.uint64(length & 63) << np.uint64(length & 63)
    while not word:
        at += 1
        if at == len(occupied):
            return -1
        word = occupied[at]
    return (at << 6) + int(np.log2(np.float64(word & (~word + np.uint64(1)))) + 0.5)


@kernel
def _set_top(top: np.ndarray, occupied: np.ndarray, room: int, move: int) -> None:
    if (top[room] < 0) != (move < 0):
        occupied[room >> 6] ^= np.uint64(1) << np.uint64(room & 63)
    top[room] = move


@kernel
def count_items(moves: np.ndarray, move: int) -> int:
    """In a bin whose last move is `move`."""
    count = moves[move, _EACH]
    while moves[move, _BACK]:
        move -= moves[move, _BACK]
        count += moves[move, _EACH]
    return count


@kernel
def write_ranks(
    moves: np.ndarray, move: int, number: int, key: np.uint64, permutes: bool, out: np.ndarray
) -> None:
    """The ranks in bin `number`, whose last move is `move`. `key` permutes the items of equal length.

    >>> moves, stops, last = best_fit(np.array([0, 1, 2, 1, 0]), 9, 0, 0)  # 3, 2, 2, 1 into bins of 4
    >>> ranks = np.empty(count_items(moves, last[0]), np.int64)
    >>> write_ranks(moves, last[0], 0, np.uint64(0), False, ranks)
    >>> stops.tolist(), ranks.tolist()
    ([1, 2], [0, 3])
    """
    at = len(out)
    while at:
        each, first_equal = moves[move, _EACH], moves[move, _FIRST_EQUAL]
        at -= each
        for j in range(each):
            rank = moves[move, _RANK] + (number - moves[move, _BIN]) * each + j
            if permutes:
                rank = first_equal + permute(rank - first_equal, moves[move, _EQUALS], fold(key, first_equal))
            out[at + j] = rank
        move -= moves[move, _BACK]


@kernel
def bins_of_ranks(
    moves: np.ndarray, ranks: np.ndarray, epochs: np.ndarray, key: np.uint64, permutes: bool
) -> np.ndarray:
    """The inverse of `write_ranks`, as `locate_rows` calls it. `ranks` count from the window's first."""
    bins, first_ranks = np.empty(len(ranks), np.int64), moves[:, _RANK].copy()
    for i in range(len(ranks)):
        rank = first_ranks[0] + ranks[i]
        if permutes:
            move = moves[np.searchsorted(first_ranks, rank, side="right") - 1]
            first, own_key = move[_FIRST_EQUAL], fold(fold(fold(key, epochs[i]), 0), move[_FIRST_EQUAL])
            rank = first + unpermute(rank - first, move[_EQUALS], own_key)
        move = moves[np.searchsorted(first_ranks, rank, side="right") - 1]
        bins[i] = move[_BIN] + (rank - move[_RANK]) // move[_EACH]
    return bins
