"""Best-fit decreasing bin packing, worked out on the histogram of lengths.

rank   an item's place when all are sorted longest first
move   gives each of some consecutive bins the same number of items of one length

Bins that have had the same moves stay together, so the plan grows with the number of distinct lengths
and hardly with the number of items.

The plan of one shuffle window is stored as a single array. The window's pieces are sorted by length in one or
more stretches (`packing/pieces.py`). The array holds, as int64:

    a header     the counts of moves, of runs of rows, and of stretches; and a row's length
    moves        then each run's stop, and its last move
    stretches    each one's part, and its first piece there
    first ranks  of the pieces that are n short of a row, for each n. With a single stretch, only the first.
    starts       with several stretches, int32 for each n and stretch: where those pieces start in it

Where pieces take slots, each length stands for several kinds of piece in turn.
"""

import numpy as np

from jax_pretrain_data._src.core.addresses import array_at
from jax_pretrain_data._src.core.compiling import inline_kernel, kernel
from jax_pretrain_data._src.core.counting import last_at_most
from jax_pretrain_data._src.core.random import fold, permute, unpermute
from jax_pretrain_data._src.core.ranges import copy
from jax_pretrain_data._src.packing.piece_kernels import PIECE_BYTES

# The columns of a move. Bin `_BIN + i` gets `_EACH` ranks from `_RANK + i * _EACH`. All the items of that
# `_LENGTH` are the `_EQUALS` ranks from `_FIRST_EQUAL`. The bins' previous move is `_BACK` earlier, or 0.
_BIN, _RANK, _EACH, _FIRST_EQUAL, _EQUALS, _BACK, _LENGTH = range(7)
MOVE_COLUMNS = 7
# While planning, a move also has the bins that no later one has taken, the items in each of them, and
# the next move whose bins have as much room.
_START, _STOP, _HELD, _BELOW = range(MOVE_COLUMNS, MOVE_COLUMNS + 4)
_HEADER = 4


def best_fit(
    counts: np.ndarray, max_items: int, first_bin: int, first_rank: int, kinds: int = 1
) -> tuple[np.ndarray, np.ndarray, np.ndarray, int]:
    """Puts each item, longest first, in the fullest bin with room for it.

    `counts[n]` items have length n, and a bin holds `len(counts) - 1`. Returns the moves; for each run of
    bins with the same last move, where it stops and that move; and the most items in any bin.

    With several `kinds`, a bin also has `kinds - 1` slots, and `counts[n * kinds + s]` items need s of them.
    """
    capacity = len(counts) // kinds - 1
    top, occupied = np.full((kinds, capacity + 1), -1), np.zeros((kinds, capacity // 64 + 1), np.uint64)
    moves = _make_moves(counts, max_items, first_bin, first_rank, top, occupied)
    last = np.flatnonzero(moves[:, _START] < moves[:, _STOP])
    last = last[moves[last, _STOP].argsort()]
    return moves[:, :MOVE_COLUMNS].copy(), moves[last, _STOP], last, int(moves[:, _HELD].max(initial=0))


@kernel
def _make_moves(
    counts: np.ndarray, max_items: int, first_bin: int, first_rank: int, top: np.ndarray, occupied: np.ndarray
) -> np.ndarray:
    """The moves with open bins form a stack for each number of free slots and amount of room.

    `top` has the top move of each stack or -1, and `occupied` a bit for each stack that holds any.
    """
    kinds, capacity, moves = len(top), top.shape[1] - 1, np.empty((64, _BELOW + 1), np.int64)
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
            move = moves[made]
            move[_BIN], move[_RANK], move[_EACH], move[_LENGTH] = start, rank, each, length
            move[_FIRST_EQUAL], move[_EQUALS], move[_BACK] = first_equal, counts[item], made - previous
            move[_START], move[_STOP], move[_HELD], move[_BELOW] = start, stop, held, top[free, room]
            if room and held < max_items:
                _set_top(top[free], occupied[free], room, made)
            made, rank, left = made + 1, rank + each * (stop - start), left - each * (stop - start)
    return moves[:made]


@inline_kernel
def _fullest(occupied: np.ndarray, length: int, slots: int) -> tuple[int, int]:
    """The free slots and the room of the bins that fit an item most tightly. The room is -1 if none does."""
    best_free, best_room = 0, -1
    for free in range(slots, len(occupied)):
        room = _tightest(occupied[free], length)
        if room >= 0 and (best_room < 0 or room < best_room):
            best_free, best_room = free, room
    return best_free, best_room


@inline_kernel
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


@inline_kernel
def _set_top(top: np.ndarray, occupied: np.ndarray, room: int, move: int) -> None:
    if (top[room] < 0) != (move < 0):
        occupied[room >> 6] ^= np.uint64(1) << np.uint64(room & 63)
    top[room] = move


@inline_kernel
def _sum_of_lengths(moves: np.ndarray, move: int, power: int) -> int:
    """The sum of the items' lengths to this power, in a bin whose last move is `move`."""
    total = moves[move, _EACH] * moves[move, _LENGTH] ** power
    while moves[move, _BACK]:
        move -= moves[move, _BACK]
        total += moves[move, _EACH] * moves[move, _LENGTH] ** power
    return total


@inline_kernel
def count_items(moves: np.ndarray, move: int) -> int:
    """In a bin whose last move is `move`."""
    return _sum_of_lengths(moves, move, 0)


@inline_kernel
def write_ranks(
    moves: np.ndarray, move: int, number: int, key: np.uint64, permutes: bool, out: np.ndarray
) -> None:
    """The ranks in bin `number`, whose last move is `move`. `key` permutes the items of equal length.

    >>> moves, stops, last, _ = best_fit(np.array([0, 1, 2, 1, 0]), 9, 0, 0)  # 3, 2, 2, 1 into bins of 4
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


def plan_window(
    counts: np.ndarray, stretches: np.ndarray, max_segments: int, first_row: int, first_rank: int, kinds: int
) -> tuple[np.ndarray, int, int]:
    """The array, the window's end in rows, and the most pieces in a row.

    `counts[s, n]` pieces of stretch s are n short of a row.
    """
    totals, length = counts.sum(axis=0, dtype=np.int64), counts.shape[1] - 1
    moves, stops, last_moves, most = best_fit(totals[::-1].copy(), max_segments, first_row, first_rank, kinds)
    ranks, starts = np.array([first_rank]), np.zeros(0, np.int32)
    if len(stretches) > 1:
        ranks = first_rank + totals.cumsum() - totals
        starts = (counts.cumsum(axis=1, dtype=np.int32) - counts).astype(np.int32).T.reshape(-1)
    header = np.array([len(moves), len(stops), len(stretches), length])
    padded = np.append(starts, np.zeros(len(starts) % 2, np.int32)).view(np.int64)
    array = np.concatenate(
        [header, moves.reshape(-1), stops, last_moves, stretches.reshape(-1), ranks, padded]
    )
    return array, int(stops.max(initial=first_row)), most


def moves_in(stored: np.ndarray) -> np.ndarray:
    """The moves of a window, given the bytes of its array."""
    array = stored.view(np.int64)
    return array[_HEADER : _HEADER + array[0] * MOVE_COLUMNS].reshape(-1, MOVE_COLUMNS)


@kernel
def _moves_of(address: int, row: int) -> tuple[np.ndarray, int, int]:
    """A window's moves, the last of them for a row, and the address of its stretches."""
    header = array_at(address, _HEADER, np.int64)
    moves = array_at(address + 8 * _HEADER, header[0] * MOVE_COLUMNS, np.int64).reshape(-1, MOVE_COLUMNS)
    address += 8 * (_HEADER + moves.size)
    stops = array_at(address, header[1], np.int64)
    last_moves = array_at(address + 8 * header[1], header[1], np.int64)
    run = 0 if row < stops[0] else last_at_most(stops, row) + 1
    return moves, last_moves[run], address + 16 * header[1]


@inline_kernel
def _place_of(rank: int, window: int, address: int) -> tuple[int, int]:
    """The part that holds a rank's piece, and its number there. `address` is that of the stretches."""
    header = array_at(window, _HEADER, np.int64)
    count, length = header[2], header[3]
    stretches = array_at(address, 2 * count, np.int64)
    first_ranks = array_at(address + 16 * count, length + 1 if count > 1 else 1, np.int64)
    if count == 1:
        return stretches[0], stretches[1] + rank - first_ranks[0]
    short = last_at_most(first_ranks, rank)
    starts = array_at(address + 16 * count + 8 * (length + 1) + 4 * count * short, 2 * count, np.int32)
    stretch, left = 0, rank - first_ranks[short]
    while left >= starts[count + stretch] - starts[stretch]:
        left -= starts[count + stretch] - starts[stretch]
        stretch += 1
    return stretches[2 * stretch], stretches[2 * stretch + 1] + starts[stretch] + left


@kernel
def work_of_rows(windows: np.ndarray, window_of_row: np.ndarray, rows: np.ndarray, power: int) -> np.ndarray:
    """Each row's sum of its pieces' lengths to this power. The arguments are as for `locate_rows`."""
    work = np.empty(len(rows), np.int64)
    for i in range(len(rows)):
        moves, move, _ = _moves_of(windows[window_of_row[i]], rows[i])
        work[i] = _sum_of_lengths(moves, move, power)
    return work


@kernel
def locate_rows(
    windows: np.ndarray,
    window_of_row: np.ndarray,
    sources: np.ndarray,
    permutes: bool,
    members: np.ndarray,
    epochs: np.ndarray,
    rows: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The bounds of each row's pieces, and for each piece its part and its byte offset there.

    Args:
        windows: The `addresses_of` some windows' arrays.
        window_of_row: For each row, which of those it is in.
        sources: For each member, its key and the number of its first part.
    """
    bounds = np.zeros(len(rows) + 1, np.int64)
    for i in range(len(rows)):
        moves, move, _ = _moves_of(windows[window_of_row[i]], rows[i])
        bounds[i + 1] = bounds[i] + count_items(moves, move)
    parts, offsets = np.empty(bounds[-1], np.int64), np.empty(bounds[-1], np.int64)
    for i in range(len(rows)):
        moves, move, stretches = _moves_of(windows[window_of_row[i]], rows[i])
        key = fold(fold(np.uint64(sources[members[i], 0]), epochs[i]), np.int64(0))
        ranks = offsets[bounds[i] : bounds[i + 1]]
        write_ranks(moves, move, rows[i], key, permutes, ranks)
        for piece in range(bounds[i], bounds[i + 1]):
            part, number = _place_of(offsets[piece], windows[window_of_row[i]], stretches)
            parts[piece], offsets[piece] = sources[members[i], 1] + part, PIECE_BYTES * number
    return bounds, parts, offsets
