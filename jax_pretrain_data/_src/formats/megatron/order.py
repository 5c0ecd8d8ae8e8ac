"""Megatron's order of samples: how many each corpus supplies, and which sequences each one is made of.

A *sample* is `length + 1` tokens of a corpus's shuffled sequences, and an *item* is a sample's place in the
blend of all corpora. The last bit of a float can change the whole order, so the arithmetic is Megatron's own.

The order is built once, as the stream of one cache entry. A start reads none of it, and a batch a few ranges:

    items       int64 for each item of the blend: its sample, numbered across the corpora
    for each corpus:
      places    int32: its sequences in shuffled order, epoch after epoch
      samples   a `SAMPLE` for each, in shuffled order
"""

import functools
import itertools
import math
import os
import re
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import numpy as np

from jax_pretrain_data._src.core.counting import divide_up, running_total
from jax_pretrain_data._src.core.errors import ConfigError, quoted
from jax_pretrain_data._src.core.limits import LIMITS
from jax_pretrain_data._src.core.progress import progress
from jax_pretrain_data._src.corpus.context import Context
from jax_pretrain_data._src.corpus.tokens.documents import ShardDocuments
from jax_pretrain_data._src.derived import EntryWriter
from jax_pretrain_data._src.formats.megatron import kernels
from jax_pretrain_data._src.formats.megatron.kernels import SAMPLE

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
    if not entries or 0 < len(weights) < len(numbers) or not all(isinstance(item, str) for item in prefixes):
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


class Epochs(NamedTuple):
    """How often one corpus is read.

    Megatron may shuffle the last epoch apart. So each pair has the count before that epoch, and the total.
    """

    sequences: range
    epochs: tuple[int, int]
    samples: tuple[int, int]

    @property
    def places(self) -> int:
        return len(self.sequences) * self.epochs[1]


def count_epochs(sequences: range, tokens: int, requested: int | None, length: int) -> Epochs:
    """Enough epochs for `requested` samples. A last one that is less than 80% used is shuffled apart.

    >>> count_epochs(range(5), tokens=101, requested=25, length=10)
    Epochs(sequences=range(0, 5), epochs=(2, 3), samples=(20, 30))
    """

    def samples(epochs: int) -> int:
        return (epochs * tokens - 1) // length

    epochs = mixed = 1 if requested is None else divide_up(requested * length + 1, tokens)
    if requested and epochs > 1 and requested - samples(epochs - 1) < int(0.8 * samples(1)):
        mixed -= 1
    return Epochs(sequences, (mixed, epochs), (samples(mixed), samples(epochs)))


class BlendSizes(NamedTuple):
    """All that decides the order, besides the sequences' lengths."""

    corpora: list[Epochs]
    items: int
    weights: list[float]
    exhaustive: bool  # whether a corpus drops out of the blend once it is used up
    length: int
    seed: int


class Samples(NamedTuple):
    """Item r starts `offsets[r]` tokens into `sequences[bounds[r] : bounds[r + 1]]` of `corpora[r]`."""

    corpora: np.ndarray
    offsets: np.ndarray
    bounds: np.ndarray
    sequences: np.ndarray


class BlendOrder:
    """Looks up items in the cached order, and builds that if it is missing."""

    def __init__(self, sizes: BlendSizes, tokens: ShardDocuments, context: Context) -> None:
        self.sizes, self._tokens, self._name = sizes, tokens, f"source {context.name!r}"
        self._supply = np.array([corpus.samples[1] for corpus in sizes.corpora])
        self._first_samples = running_total(self._supply)
        place_bytes = 4 * np.array([corpus.places for corpus in sizes.corpora])
        starts = 8 * sizes.items + running_total(place_bytes + self._supply * SAMPLE.itemsize)
        self._places_at, self._samples_at, self._stream_size = (
            starts[:-1],
            starts[:-1] + place_bytes,
            starts[-1],
        )
        corpora = [(part.start, part.stop, epochs, samples) for part, epochs, samples in sizes.corpora]
        key = [tokens.cache_key, corpora, *sizes[1:]]
        self._entry = context.cache.entry("megatron-order", key, self._build, of=self._name)
        self.cache_key = self._entry.key
        self.drawn: list[int] = self._entry.notes["drawn"]  # how many items each corpus supplies
        self.most_sequences: int = self._entry.notes["most_sequences"]  # in any item
        self._page = functools.lru_cache(maxsize=32)(self._read_page)

    def find(self, items: np.ndarray) -> Samples:
        pages, within = np.divmod(items, LIMITS.blend_page_items)
        found = np.empty((len(items), 4), np.int64)
        for page in set(pages.tolist()):
            here = pages == page
            found[here] = self._page(page)[within[here]]
        corpora, offsets, places_at, counts = found.T
        sequences = self._read(places_at.copy(), counts, np.dtype("<i4"))
        return Samples(corpora, offsets, running_total(counts), sequences)

    def _read_page(self, page: int) -> np.ndarray:
        """For a run of items: each one's corpus and offset, where its places are stored, and their count."""
        first = page * LIMITS.blend_page_items
        count = min(LIMITS.blend_page_items, self.sizes.items - first)
        numbers = self._read(np.array([8 * first]), np.array([count]), np.dtype("<i8"))
        # Consecutive items take consecutive samples from each corpus, so one range a corpus covers them.
        order = numbers.argsort()
        bounds = numbers[order].searchsorted(self._first_samples)
        counts = np.diff(bounds)
        (used,) = counts.nonzero()
        skipped = numbers[order[bounds[used]]] - self._first_samples[used]
        samples = self._read(self._samples_at[used] + skipped * SAMPLE.itemsize, counts[used], SAMPLE)
        corpora, found = used.repeat(counts[used]), np.empty((count, 4), np.int64)
        places_at = self._places_at[corpora] + 4 * samples["place"]
        found[order] = np.stack([corpora, samples["offset"], places_at, samples["count"]], axis=1)
        return found

    def _read(self, offsets: np.ndarray, counts: np.ndarray, dtype: np.dtype) -> np.ndarray:
        return self._entry.read_ranges(offsets, counts * dtype.itemsize).view(dtype)

    def _build(self, writer: EntryWriter) -> dict[str, object]:
        sizes, written = self.sizes, 0
        needed = max(
            4 * corpus.places + (4 + SAMPLE.itemsize) * corpus.samples[1] for corpus in sizes.corpora
        )
        if needed > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
            raise ConfigError(
                f"samples: shuffling for {sizes.items:,} samples takes {needed / 1e9:,.0f} GB, more memory "
                "than this machine has. Lower it, or run `jax-pretrain-data prepare` on a larger machine."
            )
        with progress(f"Building Megatron's order for {self._name}", int(self._stream_size)) as report:

            def write(values: np.ndarray) -> None:
                nonlocal written
                writer.write(values)
                report(written := written + values.nbytes)

            drawn = self._write_items(write)
            most = max(self._write_corpus(corpus, used, write) for corpus, used in enumerate(drawn))
        return {"drawn": drawn, "most_sequences": most}

    def _write_items(self, write: Callable[[np.ndarray], None]) -> list[int]:
        """Returns how many items each corpus supplies."""
        sizes, drawn = self.sizes, np.zeros_like(self._supply)
        limits = self._supply if sizes.exhaustive else np.full_like(drawn, sizes.items)
        for first in range(0, sizes.items, LIMITS.blend_chunk):
            items = np.empty(min(LIMITS.blend_chunk, sizes.items - first), np.int64)
            kernels.blend(np.array(sizes.weights), limits, self._first_samples, first, drawn, items)
            write(items)
        if (overdrawn := drawn > self._supply).any():
            corpus = overdrawn.argmax()
            raise ConfigError(
                f"data_path: the blend takes {drawn[corpus]:,} samples from corpus {corpus} (counting from "
                f"0), which has {self._supply[corpus]:,}, so Megatron fails on it too. Change `samples`, or "
                "with weights and version 0.16, raise `surplus`."
            )
        return drawn.tolist()

    def _write_corpus(self, corpus: int, used: int, write: Callable[[np.ndarray], None]) -> int:
        """Returns the most sequences in any of the corpus's first `used` samples."""
        sequences, epochs, sample_counts = self.sizes.corpora[corpus]
        random, chunk = np.random.RandomState(self.sizes.seed), LIMITS.blend_chunk
        records = range(*self._tokens.parts.bounds[corpus : corpus + 2].tolist())
        lengths = np.concatenate([some.astype(np.int32) for some in self._tokens.lengths.scan(records)])
        places = np.arange(sequences.start, sequences.stop, dtype=np.int32)
        places = np.tile(places, epochs[1]) if epochs[1] > 1 else places
        shuffle_apart(places, len(sequences) * epochs[0], random)
        samples, token = np.zeros(sample_counts[1] + 1, SAMPLE), 0
        for first in range(0, len(places), chunk):
            token = kernels.cut_samples(
                lengths, places[first : first + chunk], first, token, self.sizes.length, samples
            )
            write(places[first : first + chunk])
        del places
        order: np.ndarray = np.arange(sample_counts[1], dtype=np.int32 if len(samples) < 2**31 else np.int64)
        shuffle_apart(order, sample_counts[0], random)
        most = 0
        for first in range(0, len(order), chunk):
            shuffled = samples.take(order[first : first + chunk])
            most = shuffled["count"][: max(0, used - first)].max(initial=most)
            write(shuffled)
        return int(most)


def shuffle_apart(values: np.ndarray, cut: int, random: np.random.RandomState) -> None:
    """What `random.shuffle` does to the values before `cut` and then to the rest, several times faster."""
    for run in (values[:cut], values[cut:]):
        top = len(run) - 1
        while top > 0:
            partners = next_partners(random, top)
            kernels.swap_down(run, top, partners)
            top -= len(partners)


def next_partners(random: np.random.RandomState, top: int) -> np.ndarray:
    """The next few indices with which NumPy's Fisher-Yates shuffle swaps, once it has come down to `top`."""
    # A random word yields at most one, so no word is taken from the next shuffle, or has the wrong width.
    words: np.ndarray
    if top >= 2**32:
        words = random.randint(0, 2**64, min(LIMITS.blend_chunk, top - 2**32 + 1), dtype=np.uint64)
    else:
        words = random.randint(0, 2**32, min(LIMITS.blend_chunk, top), dtype=np.uint32)
    return kernels.draw_partners(words, top)
