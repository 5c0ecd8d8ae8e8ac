"""Kernels for `megatron_blend`: Megatron's shuffle, its cuts, its greedy blend, and its GPT fields.

The shuffled sequences of a corpus, joined, are its *stream*. A sequence's *place* is its rank there.
"""

import numpy as np

from jax_pretrain_data._src.core.compiling import brief_kernel, kernel

# A sample starts `offset` tokens into the sequence at `place`, and touches `count` sequences.
SAMPLE = np.dtype([("place", "<i8"), ("offset", "<i4"), ("count", "<i4")])
GPT_FIELDS = ("input_ids", "targets", "segment_ids", "positions", "loss_weights")
NO_TOKEN = -1


@kernel
def draw_partners(words: np.ndarray, top: int) -> np.ndarray:
    """Whom NumPy's legacy shuffle swaps `top`, `top - 1`, ... with, given at most `top` random words.

    >>> draw_partners(np.array([7, 13, 2], np.uint32), 5).tolist()
    [5, 2]
    """
    partners = np.empty(len(words), np.int64)
    count, mask = 0, 1
    while mask < top:
        mask = 2 * mask + 1
    for word in words:
        partner = np.int64(word) & mask
        partners[count] = partner
        accepted = partner <= top  # As a branch, this would be mispredicted for up to half the words.
        count, top = count + accepted, top - accepted  # type: ignore[assignment]
        if top <= mask >> 1:
            mask >>= 1
    return partners[:count]


@kernel
def swap_down(values: np.ndarray, top: int, partners: np.ndarray) -> None:
    """The swaps of a Fisher-Yates shuffle. Apart from the draws, their cache misses overlap."""
    for i in range(len(partners)):
        here, there = np.uint64(top - i), np.uint64(partners[i])
        values[here], values[there] = values[there], values[here]


@kernel
def cut_samples(
    all_lengths: np.ndarray, sequences: np.ndarray, place: int, token: int, length: int, samples: np.ndarray
) -> int:
    """Notes where samples start within `sequences`, which lie at `place` and `token` of the stream.

    `samples` has one entry more than there are samples, and its first is filled in already.
    Returns the token after `sequences`.
    """
    lengths = np.empty(len(sequences), np.int64)
    for i in range(len(sequences)):  # in a loop of its own, so that the cache misses overlap
        lengths[i] = all_lengths[np.uint64(sequences[i])]
    sample = max(1, -(-token // length))
    for i in range(len(lengths)):
        while sample * length < token + lengths[i]:
            samples[sample]["place"] = place + i
            samples[sample]["offset"] = sample * length - token
            samples[sample - 1]["count"] = place + i - samples[sample - 1]["place"] + 1
            sample += 1
        token += lengths[i]
    return token


@kernel
def blend(
    weights: np.ndarray, limits: np.ndarray, firsts: np.ndarray, item: int, drawn: np.ndarray, out: np.ndarray
) -> None:
    """Gives each item from `item` on to the corpus that is furthest behind its weight.

    A corpus drops out once it is `drawn` as often as its limit. Its samples are numbered from its first.

    >>> out = np.empty(4, np.int64)
    >>> blend(np.array([0.25, 0.75]), np.array([9, 9]), np.array([0, 10]), 0, np.zeros(2, np.int64), out)
    >>> out.tolist()
    [10, 0, 11, 12]
    """
    for i in range(len(out)):
        total, chosen, furthest = float(max(item + i, 1)), 0, -np.inf
        for corpus in range(len(weights)):
            behind = weights[corpus] * total - float(drawn[corpus])
            if behind > furthest and drawn[corpus] < limits[corpus]:
                chosen, furthest = corpus, behind
        out[i] = firsts[chosen] + drawn[chosen]
        drawn[chosen] += 1


@brief_kernel
def clip_sequences(
    lengths: np.ndarray, bounds: np.ndarray, skips: np.ndarray, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Each sequence's start and size among the `count` tokens that follow row r's first `skips[r]`.

    Row r is the sequences of `lengths[bounds[r] : bounds[r + 1]]`.

    >>> [part.tolist() for part in clip_sequences(np.array([4, 3, 2]), np.array([0, 3]), np.array([1]), 4)]
    [[1, 0, 0], [3, 1, 0]]
    """
    starts, counts = np.empty_like(lengths), np.empty_like(lengths)
    for row in range(len(skips)):
        skip = skips[row]
        for piece in range(bounds[row], bounds[row + 1]):
            starts[piece] = min(max(skip, 0), lengths[piece])
            counts[piece] = min(max(skip + count, 0), lengths[piece]) - starts[piece]
            skip -= lengths[piece]
    return starts, counts


@kernel
def split_after(tokens: np.ndarray, eod: int, lengths: np.ndarray) -> int:
    """Writes the lengths of the segments that `eod` ends, and returns how many there are.

    >>> lengths = np.empty(5, np.int64)
    >>> lengths[: split_after(np.array([5, 0, 0, 7, 0]), 0, lengths)].tolist()
    [2, 1, 2]
    """
    count = start = 0
    for first in range(0, len(tokens) - 1, 64):
        block, found = tokens[:-1][first : first + 64], False
        for i in range(len(block)):  # This becomes vector code, unlike the search.
            found |= block[i] == np.int32(eod)
        for i in range(len(block) if found else 0):
            if block[i] == eod:
                lengths[count] = first + i + 1 - start
                count, start = count + 1, first + i + 1
    lengths[count] = len(tokens) - start
    return count + 1


@kernel
def write_rows(
    texts: np.ndarray,
    slots: np.ndarray,
    untrained_after: int,
    segment_after: int,
    reset_positions: bool,
    pad: int,
    out: tuple[np.ndarray, ...],
) -> None:
    """Writes the `GPT_FIELDS` of samples that have one token more than a row.

    As in Megatron, segments end at a token's value, not where the index says. `untrained_after`,
    `segment_after` and `pad` are token ids, or `NO_TOKEN`.
    """
    input_ids, targets, segment_ids, positions, weights = out
    length = texts.shape[1] - 1
    lengths = np.full(length, length)
    # As int32, so that the comparisons become vector code.
    skipped, padding = np.int32(untrained_after), np.int32(pad)
    for row in range(len(slots)):
        slot, at = np.uint64(slots[row]), np.uint64(0)
        count = 1 if segment_after == NO_TOKEN else split_after(texts[row, :-1], segment_after, lengths)
        for number in range(count):
            first_position = 0 if reset_positions else np.int64(at)
            for i in range(np.uint64(lengths[number])):
                token, target = np.int32(texts[row, at + i]), np.int32(texts[row, at + i + np.uint64(1)])
                input_ids[slot, at + i] = token if token != padding else np.int32(0)
                targets[slot, at + i] = target if target != padding else np.int32(0)
                segment_ids[slot, at + i], positions[slot, at + i] = number + 1, first_position + np.int64(i)
                weights[slot, at + i] = (token != skipped) & (target != padding)
            at += np.uint64(lengths[number])
