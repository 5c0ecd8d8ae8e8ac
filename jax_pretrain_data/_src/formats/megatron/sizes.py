"""Megatron's arithmetic: which sequences a split holds, and how many samples each corpus supplies.

The last bit of a float can change the whole order, so every operation is done as Megatron does it.
"""

import itertools
import math
import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from jax_pretrain_data._src.core.counting import divide_up
from jax_pretrain_data._src.core.errors import ConfigError, quoted

Version = Literal["0.16", "0.10", "2023-02"]
Part = Literal["train", "valid", "test"]

PARTS = ("train", "valid", "test")
SURPLUS = 0.005


class DataPath(NamedTuple):
    prefixes: list[str]
    weights: list[float] | None


def parse_data_path(entries: Sequence[object]) -> DataPath:
    """Reads Megatron's `--data-path`.

    >>> parse_data_path(["0.3", "a", 0.7, "b"])
    DataPath(prefixes=['a', 'b'], weights=[0.3, 0.7])
    """
    numbers = [_number(entry) for entry in entries[::2]]
    weights = [number for number in numbers if number is not None] if len(entries) % 2 == 0 else []
    prefixes = entries[1::2] if weights else entries
    if not entries or 0 < len(weights) < len(numbers) or not all(isinstance(one, str) for one in prefixes):
        raise ConfigError(
            f"data_path: got {quoted(list(entries))}, but it must list prefixes, or a weight before each "
            "prefix. For example: [0.3, data/books, 0.7, data/web]"
        )
    if not all(weight > 0 for weight in weights) or not math.isfinite(sum(weights)):
        raise ConfigError(
            f"data_path: the weights are {quoted(weights)}, but each must be positive and finite. "
            "To leave a corpus out, remove it."
        )
    return DataPath([str(prefix).strip() for prefix in prefixes], weights or None)


def _number(entry: object) -> float | None:
    try:
        return float(str(entry))
    except ValueError:
        return None


def normalized(values: Sequence[float], version: Version = "0.16") -> list[float]:
    # Neither sum is Python's, which compensates for rounding from 3.12 on.
    total = np.cumsum(values)[-1] if version == "2023-02" else np.sum(values)
    return (np.array(values, np.float64) / total).tolist()


def parse_split(split: str, version: Version) -> list[float]:
    """The shares of train, valid and test.

    >>> parse_split("3,1", "0.16")
    [0.75, 0.25, 0.0]
    """
    # Megatron would take -1 for 1, and 1e2 for two numbers.
    words = [word for word in re.split(r"[\s,/]+", split) if word]
    is_plain = len(words) <= 3 and all(re.fullmatch(r"[0-9]+\.?[0-9]*|\.[0-9]+", word) for word in words)
    if not is_plain or not 0 < sum(map(float, words)) < math.inf:
        raise ConfigError(
            f"split: got {quoted(split)}, but it must give up to three shares, for train, valid and test, "
            'that are not all 0. For example: "98,2,0"'
        )
    return normalized([*map(float, words), 0.0, 0.0][:3], version)


def split_range(shares: Sequence[float], part: Part, sequences: int, version: Version) -> range:
    """The sequences of one part. It may be empty.

    >>> [split_range([0.5, 0.25, 0.25], "valid", 10, version) for version in ("0.16", "2023-02")]
    [range(5, 8), range(6, 8)]
    """
    if version == "2023-02":
        ends = list(itertools.accumulate(round(share * sequences) for share in shares))
        ends = [end - (ends[-1] - sequences) for end in ends]
    else:
        ends = [round(share * sequences) for share in itertools.accumulate(shares)]
    start, stop = [0, *ends][PARTS.index(part) :][:2]
    return range(start, stop) if 0 <= start <= stop else range(0)


def requested_sizes(samples: int, weights: Sequence[float], version: Version, surplus: float) -> list[int]:
    """How many samples a weighted blend asks of each corpus.

    >>> [requested_sizes(1001, [1, 4], version, SURPLUS) for version in ("0.16", "0.10")]
    [[203, 806], [202, 805]]
    """
    shares = [samples * weight for weight in normalized(weights, version)]
    return [math.ceil((math.ceil(share) if version == "0.16" else share) * (1 + surplus)) for share in shares]


def weighted_length(samples: int, weights: Sequence[float], version: Version) -> int:
    if version == "2023-02":  # Megatron's is longer, but its tail cannot always be read.
        return samples
    return sum(requested_sizes(samples, weights, version, 0.0 if version == "0.16" else SURPLUS))


class Passes(NamedTuple):
    """How one corpus is gone over. The pairs count what is shuffled first, and then everything."""

    sequences: range
    epochs: tuple[int, int]
    samples: tuple[int, int]

    @property
    def places(self) -> int:
        return len(self.sequences) * self.epochs[1]


def plan_passes(sequences: range, tokens: int, requested: int | None, length: int) -> Passes:
    """Enough epochs for `requested` samples. A last one that is less than 80% used is shuffled apart.

    >>> plan_passes(range(5), tokens=101, requested=25, length=10)
    Passes(sequences=range(0, 5), epochs=(2, 3), samples=(20, 30))
    """

    def samples(epochs: int) -> int:
        return (epochs * tokens - 1) // length

    epochs = mixed = 1 if requested is None else divide_up(requested * length + 1, tokens)
    if requested and epochs > 1 and requested - samples(epochs - 1) < int(0.8 * samples(1)):
        mixed -= 1
    return Passes(sequences, (mixed, epochs), (samples(mixed), samples(epochs)))
