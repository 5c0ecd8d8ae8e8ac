"""Preference pairs. A plan places each as one piece, which then becomes two segments."""

import numpy as np

from jax_pretrain_data._src.data.length_index import Pieces
from jax_pretrain_data._src.errors import ConfigError
from jax_pretrain_data._src.packing.keys import PackingKeys
from jax_pretrain_data._src.packing.overlong import Overlong
from jax_pretrain_data._src.packing.plan import Segments
from jax_pretrain_data._src.spec import CHOSEN_LENGTH, PROMPT_LENGTH, REJECTED_LENGTH

_SHORTEST_ROW = 4  # Each side needs a token to train, and one to predict it from.


def check_keys_for_pairs(keys: PackingKeys, source: str) -> None:
    reason = f"source {source!r} holds pairs, whose sides are two segments of one row"
    if keys.method == "concat":
        raise ConfigError(f"packing.method: {reason}, but concat cuts anywhere. Use best_fit or none.")
    if keys.overlong == "split":
        raise ConfigError(f"packing.overlong: {reason}, so they cannot be split. Use drop or truncate.")
    if keys.method == "best_fit" and (keys.max_segments is None or keys.max_segments % 2):
        raise ConfigError(f"packing.max_segments: {reason}. Set it to an even number: twice the pairs a row.")
    if (keys.length or 0) < _SHORTEST_ROW:
        raise ConfigError(f"packing.length: {reason}. Set it to at least {_SHORTEST_ROW}.")


class Pairs(Overlong):
    """A truncated pair fills a row."""

    segments_a_piece = 2

    def in_segments(self, placed: Segments) -> Segments:
        records, documents = placed.pieces.records, self._documents
        prompts, chosen, rejected = (
            documents.record_values(name, records).astype(np.int64)
            for name in (PROMPT_LENGTH, CHOSEN_LENGTH, REJECTED_LENGTH)
        )
        skipped, counts = shortened(prompts, np.stack([chosen, rejected], axis=1), self._length)
        starts = np.stack([skipped, chosen + skipped], axis=1).reshape(-1)
        pieces = Pieces(
            records.repeat(2), starts, counts.reshape(-1), placed.pieces.firsts.repeat(2) + starts
        )
        return Segments(2 * placed.bounds, pieces, pieces.counts)

    def untrained(self, records: np.ndarray) -> np.ndarray:
        return records[:0]


def shortened(prompts: np.ndarray, sides: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray]:
    """How many tokens each pair's prompt loses at its start, and how many each side then has.

    Answers lose their ends, the longer first. Only a prompt that leaves them no room is cut, and then they
    get up to half of the row.

    >>> skipped, counts = shortened(np.array([2, 2, 9]), np.array([[4, 3], [20, 4], [20, 10]]), 12)
    >>> skipped.tolist(), counts.tolist()
    ([0, 0, 5], [[4, 3], [8, 4], [7, 5]])
    """
    answers = sides - prompts[:, None]
    for_answers = np.minimum(answers, length // 4).sum(axis=1)
    kept = np.where(2 * prompts + 2 > length, (length - for_answers) // 2, prompts)
    room = length - 2 * kept
    chosen = np.minimum(answers[:, 0], np.maximum((room + 1) // 2, room - answers[:, 1]))
    rejected = np.minimum(answers[:, 1], room - chosen)
    return prompts - kept, kept[:, None] + np.stack([chosen, rejected], axis=1)
