"""Token orders for context parallelism. Shard r of W holds the r-th of W equal slices of an order."""

import numpy as np

from jax_pretrain_data._src.core.compiling import kernel


def zigzag_order(length: int, shards: int) -> np.ndarray:
    """Gives each shard an early and a late chunk, so that causal work is even.

    >>> zigzag_order(8, shards=2).tolist()
    [0, 1, 6, 7, 2, 3, 4, 5]
    """
    chunks = np.arange(length).reshape(2 * shards, -1)
    return np.concatenate([chunks[:shards], chunks[: shards - 1 : -1]], axis=1).reshape(-1)


def striped_order(length: int, shards: int) -> np.ndarray:
    """Deals the tokens to the shards in turn.

    >>> striped_order(8, shards=2).tolist()
    [0, 2, 4, 6, 1, 3, 5, 7]
    """
    return np.arange(length).reshape(-1, shards).T.reshape(-1)


@kernel
def document_zigzag_order(segment_ids: np.ndarray, shards: int, order: np.ndarray) -> None:
    """Zigzags each segment on its own, with no padding. `order` counts along the rows joined.

    A segment's first tokens, which are its cheapest, are spare: as many as leave the others a whole
    number of chunks. A row's spare tokens are dealt to the shards in turn, in order of cost. Each shard
    thus gets the same number of tokens, and the same number of attended pairs to within `2 * shards`.

    >>> order = np.empty((1, 10), np.int64)
    >>> document_zigzag_order(np.array([[1, 1, 1, 1, 2, 2, 2, 2, 2, 0]], np.int32), 2, order)
    >>> order.reshape(2, 5).tolist()
    [[0, 3, 5, 8, 9], [1, 2, 4, 6, 7]]
    """
    length, chunks = segment_ids.shape[1], 2 * shards
    bounds, filled = np.empty(length + 1, np.int64), np.empty(shards, np.int64)
    for row in range(len(segment_ids)):
        segments, out, first = segment_ids[row], order[row], row * length
        runs = _find_runs(segments, bounds)
        turns = _first_turns(segments, bounds[: runs + 1], chunks)
        for shard in range(shards):
            filled[shard] = shard * (length // shards)
        for run in range(runs):
            token = bounds[run]
            size, spare = divmod(bounds[run + 1] - token, chunks)
            for position in range(spare):
                cost = position + 1 if segments[token] else 0
                shard = turns[cost] % shards
                out[filled[shard]] = first + token
                turns[cost], filled[shard], token = turns[cost] + 1, filled[shard] + 1, token + 1
            for chunk in range(chunks if size else 0):
                shard = min(chunk, chunks - 1 - chunk)
                places = out[filled[shard] : filled[shard] + size]
                for i in range(len(places)):
                    places[i] = first + token + i
                filled[shard], token = filled[shard] + size, token + size


@kernel
def _find_runs(values: np.ndarray, bounds: np.ndarray) -> int:
    """Writes the bounds of the runs of equal values, and returns how many runs there are."""
    runs = bounds[0] = 0
    for i in range(1, len(values)):
        if values[i] != values[i - 1]:
            runs += 1
            bounds[runs] = i
    bounds[runs + 1] = len(values)
    return runs + 1


@kernel
def _first_turns(segments: np.ndarray, bounds: np.ndarray, chunks: int) -> np.ndarray:
    """For each cost, how many spare tokens cost less. A token costs the keys it sees; padding, nothing."""
    counts = np.zeros(chunks + 1, np.int64)
    for run in range(len(bounds) - 1):
        for position in range((bounds[run + 1] - bounds[run]) % chunks):
            counts[position + 2 if segments[bounds[run]] else 1] += 1
    return np.cumsum(counts)
