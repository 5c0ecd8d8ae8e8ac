"""Counter-based randomness: every value is a pure function of a key and an index.

What a seed gives is permanent. Golden tests pin these functions, and saved states record `ORDER_VERSION`.
"""

import hashlib

import numpy as np

from jax_pretrain_data._src.core.compiling import brief_kernel, inline_kernel, kernel

ORDER_VERSION = 1

_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)
_ROUNDS = 8


def make_key(*parts: object) -> np.uint64:
    """A key from names and numbers, such as a seed, a source's name and a purpose."""
    text = "\0".join(map(str, parts)).encode(errors="backslashreplace")
    return np.uint64(int.from_bytes(hashlib.blake2b(text, digest_size=8).digest(), "little"))


@inline_kernel
def _scramble(x: np.uint64) -> np.uint64:
    """The SplitMix64 finaliser, a bijection in which every input bit reaches every output bit."""
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


@brief_kernel
def fold(key: np.uint64, value: int | np.integer) -> np.uint64:
    """The `value`-th random 64 bits of `key`, which also serve as a key of their own."""
    return _scramble(np.uint64(key) ^ _scramble((np.uint64(value) + np.uint64(1)) * _GOLDEN_RATIO))


@brief_kernel
def uniform(key: np.uint64, counter: int) -> float:
    """The `counter`-th number in [0, 1) of `key`."""
    return float(fold(key, counter) >> np.uint64(11)) * 2.0**-53


@brief_kernel
def fold_each(key: np.uint64, epochs: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """One key for each (epoch, index)."""
    keys = np.empty(len(indices), np.uint64)
    for i in range(len(indices)):
        keys[i] = fold(fold(key, epochs[i]), indices[i])
    return keys


@brief_kernel
def fold_members(
    keys: np.ndarray, members: np.ndarray, epochs: np.ndarray, indices: np.ndarray
) -> np.ndarray:
    """One key for each (epoch, index), where `members` says which of `keys` each is derived from."""
    folded = np.empty(len(indices), np.uint64)
    for i in range(len(indices)):
        folded[i] = fold(fold(keys[members[i]], epochs[i]), indices[i])
    return folded


@inline_kernel
def _half_bits(size: int) -> np.uint64:
    """Half the bits of the smallest power of four that holds `size`."""
    half = np.uint64(3)  # Narrower halves mix poorly.
    while (np.uint64(1) << (half + half)) < np.uint64(size):
        half += np.uint64(1)
    return half


@kernel
def permute(index: int, size: int, key: np.uint64) -> int:
    """Where a random permutation of `range(size)` sends `index`, in constant time and memory.

    A Feistel network permutes the smallest power of four that holds `size`. Applying it again
    until the value is in range (cycle walking) restricts it to a permutation of `range(size)`.
    """
    if size == 1:
        return 0
    half = _half_bits(size)
    mask = (np.uint64(1) << half) - np.uint64(1)
    x = np.uint64(index)
    while True:
        left, right = x >> half, x & mask
        round_key = np.uint64(key)
        for _ in range(_ROUNDS):
            round_key += _GOLDEN_RATIO
            left, right = right, left ^ (_scramble(round_key ^ right) & mask)
        x = (left << half) | right
        if x < np.uint64(size):
            return np.int64(x)  # type: ignore[return-value]


@kernel
def unpermute(value: int, size: int, key: np.uint64) -> int:
    """The index that `permute` sends to `value`."""
    if size == 1:
        return 0
    half = _half_bits(size)
    mask = (np.uint64(1) << half) - np.uint64(1)
    x = np.uint64(value)
    while True:
        left, right = x >> half, x & mask
        for number in range(_ROUNDS, 0, -1):
            round_key = np.uint64(key) + np.uint64(number) * _GOLDEN_RATIO
            left, right = right ^ (_scramble(round_key ^ left) & mask), left
        x = (left << half) | right
        if x < np.uint64(size):
            return np.int64(x)  # type: ignore[return-value]


@brief_kernel
def permute_each(indices: np.ndarray, size: int, key: np.uint64, epochs: np.ndarray) -> np.ndarray:
    """`permute` of each index, with a permutation for each epoch."""
    out = np.empty(len(indices), np.int64)
    for i in range(len(indices)):
        out[i] = permute(indices[i], size, fold(key, epochs[i]))
    return out


def permutation(size: int, key: np.uint64, epoch: int = 0) -> np.ndarray:
    """A whole permutation of `range(size)`.

    >>> permutation(8, make_key(0)).tolist()
    [7, 0, 5, 2, 6, 4, 3, 1]
    """
    return permute_each(np.arange(size), size, key, np.full(size, epoch))
