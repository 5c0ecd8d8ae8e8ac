"""Which source fills each position of the stream. A draw counts the rows that a source gave before."""

import math
from collections.abc import Mapping
from fractions import Fraction

import numpy as np

from jax_pretrain_data._src.core.counting import running_total
from jax_pretrain_data._src.order import mixture_kernels as mix

Shares = dict[str, int] | list[str]  # weights in lowest terms, or sources to read one after another


def lowest_terms(weights: Mapping[str, float | Fraction]) -> dict[str, int]:
    """The same proportions as integers, by name, without zeros. No positive weight becomes 0.

    >>> lowest_terms({"web": 0.9, "old": 0, "chat": 0.1})
    {'chat': 1, 'web': 9}
    """
    # A float counts as the decimal that was written. Integers skip that, which is slow.
    exact = {
        name: weight if isinstance(weight, int) else Fraction(str(weight))
        for name, weight in sorted(weights.items())
        if weight
    }
    scale = math.lcm(*(weight.denominator for weight in exact.values()))
    whole = {name: int(weight * scale) for name, weight in exact.items()}
    divisor, total = math.gcd(*whole.values()), sum(whole.values())
    if total // divisor <= 2 * mix.MAX_TOTAL_WEIGHT:
        return {name: weight // divisor for name, weight in whole.items()}
    return lowest_terms(
        {name: max(1, weight * mix.MAX_TOTAL_WEIGHT // total) for name, weight in whole.items()}
    )


class Interleaved:
    """Sources in proportion. The order depends on their names, not on the order they are written in."""

    def __init__(self, weights: dict[str, int], numbers: Mapping[str, int]) -> None:
        self.shares: Shares = weights
        self.sources = np.array([numbers[name] for name in weights])
        self._tree = mix.build_tree(list(weights.values()))

    def deal(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each position's index in `sources`, and its draw."""
        if len(self.sources) == 1:
            return np.zeros_like(positions), positions
        return mix.deal(self._tree, positions)

    def counts(self, positions: int) -> np.ndarray:
        """How many of the first `positions` go to each of `sources`."""
        return np.array([positions]) if len(self.sources) == 1 else mix.count_dealt(self._tree, positions)

    def positions_of(self, index: int, draws: np.ndarray, stop: int) -> np.ndarray:
        """The inverse of `deal` for one of `sources`, whose draws must all come before position `stop`."""
        return mix.positions_dealt(self._tree, index, draws, stop)


class Chained:
    """Each source whole, in the order written, again and again."""

    def __init__(self, sizes: Mapping[str, int], numbers: Mapping[str, int]) -> None:
        self.shares: Shares = list(sizes)
        self.sources = np.array([numbers[name] for name in sizes])
        self._sizes = np.array(list(sizes.values()))
        self._firsts = running_total(self._sizes)

    def deal(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        epochs, within = np.divmod(positions, self._firsts[-1])
        sources = self._firsts.searchsorted(within, side="right") - 1
        return sources, epochs * self._sizes[sources] + within - self._firsts[sources]

    def counts(self, positions: int) -> np.ndarray:
        epochs, within = divmod(positions, int(self._firsts[-1]))
        return epochs * self._sizes + np.clip(within - self._firsts[:-1], 0, self._sizes)

    def positions_of(self, index: int, draws: np.ndarray, stop: int) -> np.ndarray:
        epochs, within = np.divmod(draws, self._sizes[index])
        return epochs * self._firsts[-1] + self._firsts[index] + within
