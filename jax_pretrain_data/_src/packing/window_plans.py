"""The best-fit plan of one window of records as a single array, and the search for a row's pieces in it.

The window's pieces are sorted by length in one or more stretches, each of which lies in a part of the table
of pieces. The array holds, as int64:

    a header     the counts of moves, of runs of rows, and of stretches; and a row's length
    moves        as `packing/best_fit_kernels.py` makes them; then each run's stop, and its last move
    stretches    each one's part, and its first piece there
    first ranks  of the pieces that are n short of a row, for each n. With a single stretch, only the first.
    starts       with several stretches, int32 for each n and stretch: where those pieces start in it

Where pieces take slots, each length stands for several kinds of piece in turn (`packing/piece_tables.py`).
"""

import numpy as np

from jax_pretrain_data._src.core.addresses import array_at
from jax_pretrain_data._src.core.compiling import kernel
from jax_pretrain_data._src.core.counting import last_at_most
from jax_pretrain_data._src.core.random import fold
from jax_pretrain_data._src.packing.best_fit_kernels import MOVE_COLUMNS, best_fit, count_items, write_ranks
from jax_pretrain_data._src.packing.piece_tables import PIECE_BYTES

_HEADER = 4


def plan_window(
    counts: np.ndarray, stretches: np.ndarray, max_segments: int, first_row: int, first_rank: int, kinds: int
) -> tuple[np.ndarray, int]:
    """The array, and the window's end in rows. `counts[s, n]` pieces of stretch s are n short of a row."""
    totals, length = counts.sum(axis=0, dtype=np.int64), counts.shape[1] - 1
    moves, stops, last_moves = best_fit(totals[::-1].copy(), max_segments, first_row, first_rank, kinds)
    ranks, starts = np.array([first_rank]), np.zeros(0, np.int32)
    if len(stretches) > 1:
        ranks = first_rank + totals.cumsum() - totals
        starts = (counts.cumsum(axis=1, dtype=np.int32) - counts).astype(np.int32).T.reshape(-1)
    header = np.array([len(moves), len(stops), len(stretches), length])
    padded = np.append(starts, np.zeros(len(starts) % 2, np.int32)).view(np.int64)
    array = np.concatenate(
        [header, moves.reshape(-1), stops, last_moves, stretches.reshape(-1), ranks, padded]
    )
    return array, int(stops.max(initial=first_row))


def moves_in(stored: np.ndarray) -> np.ndarray:
    """Those of a window, given the bytes of its array."""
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


@kernel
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
        key = fold(fold(np.uint64(sources[members[i], 0]), epochs[i]), 0)
        ranks = offsets[bounds[i] : bounds[i + 1]]
        write_ranks(moves, move, rows[i], key, permutes, ranks)
        for piece in range(bounds[i], bounds[i + 1]):
            part, number = _place_of(offsets[piece], windows[window_of_row[i]], stretches)
            parts[piece], offsets[piece] = sources[members[i], 1] + part, PIECE_BYTES * number
    return bounds, parts, offsets
