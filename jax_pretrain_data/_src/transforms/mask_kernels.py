"""BERT's masking. What a key gives is permanent; golden tests pin it.

A segment's positions are visited in random order until its budget is spent, so the work grows with the
budget and not with the segment.
"""

import numpy as np

from jax_pretrain_data._src.core.compiling import kernel
from jax_pretrain_data._src.core.random import fold, uniform
from jax_pretrain_data._src.core.spec import IGNORE
from jax_pretrain_data._src.text.tokenizers.words import JOINS_NEXT, JOINS_PREVIOUS

SPECIAL = 1  # A bit of an id's entry in `traits`, beside `JOINS_PREVIOUS` and `JOINS_NEXT`.
TOKEN, WORD, SPAN = range(3)

# SpanBERT's lengths: geometric, cut off at 10, with a mean of 3.8.
_SPAN_GOES_ON, _LONGEST_SPAN = 0.8, 10
_STRIDE = 32


@kernel
def _below(bits: np.uint64, limit: int) -> int:
    """A number in `range(limit)` from the upper half of `bits`, without a division."""
    return np.int64(((bits >> np.uint64(32)) * np.uint64(limit)) >> np.uint64(32))  # type: ignore[return-value]


@kernel
def _span_length(key: np.uint64) -> int:
    chance = uniform(key, 0) * (1 - _SPAN_GOES_ON**_LONGEST_SPAN)
    length, longer = 1, _SPAN_GOES_ON
    while length < _LONGEST_SPAN and chance >= 1 - longer:
        length, longer = length + 1, longer * _SPAN_GOES_ON
    return length


@kernel
def _is_free(trait: int, label: int, weight: float) -> bool:
    return (trait & SPECIAL == 0) & (label != IGNORE) & (weight == 0)


@kernel
def _are_joined(first: int, second: int, first_label: int, second_label: int) -> bool:
    """Whether neighbours with these traits are in one word."""
    joins = (first & JOINS_NEXT != 0) & (second & JOINS_PREVIOUS != 0)
    return joins & (first_label != IGNORE) & (second_label != IGNORE)


@kernel
def _choose(
    ids: np.ndarray,
    labels: np.ndarray,
    traits: np.ndarray,
    unit: int,
    budget: int,
    key: np.uint64,
    weights: np.ndarray,
    order: np.ndarray,
    chosen: np.ndarray,
) -> int:
    """Lists one segment's positions in `chosen`, sets their weights, and returns how many there are."""
    length, count = len(ids), 0
    for i in range(length):
        order[i] = i
    for turn in range(length):
        if count == budget:
            break
        bits = fold(key, turn)
        pick = np.uint64(turn + _below(bits, length - turn))
        picked, order[pick] = order[pick], order[turn]
        if not _is_free(traits[np.uint32(ids[picked])], labels[picked], weights[picked]):
            continue
        if unit == TOKEN:  # The usual case, without the loops below.
            weights[picked], chosen[np.uint64(count)] = 1, picked
            count += 1
            continue
        start: int = np.int64(picked)  # type: ignore[assignment]
        stop = start + 1
        if unit == WORD:
            if start and _are_joined(
                traits[ids[start - 1]], traits[ids[start]], labels[start - 1], labels[start]
            ):
                continue
            while stop < length and _are_joined(
                traits[ids[stop - 1]], traits[ids[stop]], labels[stop - 1], labels[stop]
            ):
                stop += 1
            if stop - start > budget - count:
                continue
        else:  # A span grows both ways, so that a segment's first tokens are not spared.
            size = min(_span_length(bits), budget - count)
            earliest = max(0, start - _below(fold(bits, 1), size))
            while start > earliest and _is_free(
                traits[ids[start - 1]], labels[start - 1], weights[start - 1]
            ):
                start -= 1
            while stop < min(length, start + size) and _is_free(
                traits[ids[stop]], labels[stop], weights[stop]
            ):
                stop += 1
        for position in range(start, stop):
            weights[position], chosen[count] = 1, position
            count += 1
    return count


@kernel
def _end_of_run(values: np.ndarray, start: int) -> int:
    value, stop = values[start], start
    while stop + _STRIDE <= len(values):
        differences = np.int32(0)
        for i in range(_STRIDE):  # With an unsigned index this becomes vector code.
            differences |= values[np.uint64(stop + i)] ^ value
        if differences:
            break
        stop += _STRIDE
    while stop < len(values) and values[stop] == value:
        stop += 1
    return stop


@kernel
def _greatest_unsigned(ids: np.ndarray) -> int:
    greatest = np.uint32(0)
    for i in range(len(ids)):
        greatest = max(greatest, np.uint32(ids[i]))
    return greatest  # type: ignore[return-value]


@kernel
def _count_before_zero(keys: np.ndarray) -> int:
    count = 0
    while count < len(keys) and keys[count]:
        count += 1
    return count


@kernel
def mask_rows(
    rows: tuple[np.ndarray, np.ndarray, np.ndarray],
    keys: tuple[np.ndarray, np.ndarray, np.uint64],
    vocabulary: tuple[np.ndarray, np.ndarray, int],
    choice: tuple[int, float, int],
    targets: np.ndarray,
    weights: np.ndarray,
    holds_masks: bool,
) -> int:
    """Corrupts the ids in place, a segment at a time. Returns the first row with an unknown id, or -1.

    Args:
        rows: The ids, their labels (IGNORE is never chosen) and their segment ids.
        keys: Those of the segments up to the first 0, those of the rows for any further segments, and a salt.
        vocabulary: Each id's traits, the ids that may be drawn as replacements, and the mask's id.
        choice: The unit, the rate, and the most predictions in a segment.
        holds_masks: Whether `targets` and `weights` arrive with earlier masks, to be undone first.
    """
    (ids, labels, segment_ids), (segment_keys, row_keys, salt) = rows, keys
    (traits, replacements, mask_id), (unit, rate, most) = vocabulary, choice
    order, chosen = np.empty(ids.shape[1], np.uint32), np.empty(ids.shape[1], np.uint32)
    for row in range(len(ids)):
        row_ids, row_targets, row_weights, segments = ids[row], targets[row], weights[row], segment_ids[row]
        for i in range(len(row_ids)):
            token, target = row_ids[i], row_targets[i]
            row_ids[i] = target if holds_masks & (row_weights[i] != 0) else token
            row_targets[i], row_weights[i] = 0, 0
        stop, keyed = 0, _count_before_zero(segment_keys[row])
        while stop < len(segments):
            start, number, stop = stop, segments[stop], _end_of_run(segments, stop)
            if number <= 0:
                continue
            tokens, own_targets = row_ids[start:stop], row_targets[start:stop]
            if _greatest_unsigned(tokens) >= len(traits):
                return row
            key = fold(
                segment_keys[row, number - 1] if number <= keyed else fold(row_keys[row], number), salt
            )
            budget = min(most, max(1, int(np.rint(rate * len(tokens)))))
            own_labels, own_weights = labels[row, start:stop], row_weights[start:stop]
            count = _choose(
                tokens, own_labels, traits, unit, budget, fold(key, 0), own_weights, order, chosen
            )
            key = fold(key, 1)
            for position in chosen[:count]:
                token, bits = tokens[position], fold(key, position)
                tenth = _below(bits << np.uint64(32), 10)
                # Only a tenth of the draws are used, so the others need not miss the cache.
                other = replacements[np.uint64(_below(bits, len(replacements)) * (tenth == 8))]
                own_targets[position] = token
                # Arithmetic, since a branch would be mispredicted.
                tokens[position] = (tenth < 8) * mask_id + (tenth == 8) * other + (tenth == 9) * token
    return -1
