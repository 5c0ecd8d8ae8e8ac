"""The index of a blend: for each item, the sequences that its tokens come from.

It is one stream in the cache, so a start reads none of it, and a batch only a few ranges:

    items       int64 for each item of the blend: its sample, numbered across the corpora
    for each corpus:
      places    int32: its sequences in shuffled order, epoch after epoch
      samples   a `SAMPLE` for each, in shuffled order
"""

import functools
import os
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jax_pretrain_data._src.core.counting import running_total
from jax_pretrain_data._src.core.errors import ConfigError
from jax_pretrain_data._src.core.progress import progress
from jax_pretrain_data._src.corpus.context import Context
from jax_pretrain_data._src.corpus.tokens.documents import ShardDocuments
from jax_pretrain_data._src.derived import EntryWriter
from jax_pretrain_data._src.formats.megatron import sample_order
from jax_pretrain_data._src.formats.megatron.sample_order import SAMPLE
from jax_pretrain_data._src.formats.megatron.sizes import Passes

_CHUNK = 1 << 16  # values at a time: few enough to stay in the processor's cache
_BLOCK = 4096  # items that are looked up together, since steps come in order


class Plan(NamedTuple):
    """All that decides the order, besides the sequences' lengths."""

    corpora: list[Passes]
    items: int
    weights: list[float]
    exhaustive: bool  # whether a corpus drops out of the blend once it is used up
    length: int
    seed: int


class Found(NamedTuple):
    """Item r starts `offsets[r]` tokens into `sequences[bounds[r] : bounds[r + 1]]` of `corpora[r]`."""

    corpora: np.ndarray
    offsets: np.ndarray
    bounds: np.ndarray
    sequences: np.ndarray


class BlendIndex:
    def __init__(self, plan: Plan, tokens: ShardDocuments, context: Context) -> None:
        self.plan, self._tokens, self._name = plan, tokens, f"source {context.name!r}"
        self._sizes = np.array([passes.samples[1] for passes in plan.corpora])
        self._first_samples = running_total(self._sizes)
        place_bytes = 4 * np.array([passes.places for passes in plan.corpora])
        self._places_at = 8 * plan.items + running_total(place_bytes + self._sizes * SAMPLE.itemsize)[:-1]
        self._samples_at = self._places_at + place_bytes
        corpora = [(one.sequences.start, one.sequences.stop, one.epochs, one.samples) for one in plan.corpora]
        key = [tokens.cache_key, corpora, *plan[1:]]
        self._entry = context.cache.entry("megatron-order", key, self._build, of=self._name)
        notes = self._entry.notes
        self.drawn: list[int] = notes["drawn"]  # how many items each corpus supplies
        self.most_sequences: int = notes["most_sequences"]  # in any item
        self._block = functools.lru_cache(maxsize=32)(self._read_block)

    def find(self, items: np.ndarray) -> Found:
        blocks, within = np.divmod(items, _BLOCK)
        table = np.empty((len(items), 4), np.int64)
        for block in set(blocks.tolist()):
            here = blocks == block
            table[here] = self._block(block)[within[here]]
        corpora, offsets, places_at, counts = table.T
        sequences = self._read(places_at.copy(), counts, np.dtype("<i4"))
        return Found(corpora, offsets, running_total(counts), sequences)

    def _read_block(self, block: int) -> np.ndarray:
        """Each item's corpus and offset, where its places are stored, and how many it has."""
        count = min(_BLOCK, self.plan.items - block * _BLOCK)
        numbers = self._read(np.array([8 * block * _BLOCK]), np.array([count]), np.dtype("<i8"))
        # Consecutive items take consecutive samples from each corpus, so one range a corpus covers them.
        order = numbers.argsort()
        bounds = numbers[order].searchsorted(self._first_samples)
        counts = np.diff(bounds)
        (used,) = counts.nonzero()
        skipped = numbers[order[bounds[used]]] - self._first_samples[used]
        samples = self._read(self._samples_at[used] + skipped * SAMPLE.itemsize, counts[used], SAMPLE)
        corpora, table = used.repeat(counts[used]), np.empty((count, 4), np.int64)
        places_at = self._places_at[corpora] + 4 * samples["place"]
        table[order] = np.stack([corpora, samples["offset"], places_at, samples["count"]], axis=1)
        return table

    def _read(self, offsets: np.ndarray, counts: np.ndarray, dtype: np.dtype) -> np.ndarray:
        return self._entry.read_ranges(offsets, counts * dtype.itemsize).view(dtype)

    def _build(self, writer: EntryWriter) -> dict[str, object]:
        plan, done = self.plan, 0
        total = plan.items + 2 * sum(passes.places + passes.samples[1] for passes in plan.corpora)
        _check_memory(plan)
        with progress(f"Building Megatron's order for {self._name}", total) as show:

            def advance(amount: int) -> None:
                nonlocal done
                done += amount
                show(done)

            drawn = self._write_items(writer, advance)
            most = [
                _write_corpus(writer, plan, passes, self._lengths_of(corpus), used, advance)
                for corpus, (passes, used) in enumerate(zip(plan.corpora, drawn, strict=True))
            ]
        return {"drawn": drawn, "most_sequences": max(most)}

    def _lengths_of(self, corpus: int) -> np.ndarray:
        records = range(*self._tokens.parts.bounds[corpus : corpus + 2].tolist())
        return np.concatenate([some.astype(np.int32) for some in self._tokens.lengths.scan(records)])

    def _write_items(self, writer: EntryWriter, advance: Callable[[int], None]) -> list[int]:
        plan, drawn = self.plan, np.zeros_like(self._sizes)
        limits = self._sizes if plan.exhaustive else np.full_like(drawn, plan.items)
        for first in range(0, plan.items, _CHUNK):
            items = np.empty(min(_CHUNK, plan.items - first), np.int64)
            sample_order.blend(np.array(plan.weights), limits, self._first_samples, first, drawn, items)
            writer.write(items)
            advance(len(items))
        if (overdrawn := drawn > self._sizes).any():
            corpus = overdrawn.argmax()
            raise ConfigError(
                f"data_path: the blend takes {drawn[corpus]:,} samples from corpus {corpus} (counting from "
                f"0), which has {self._sizes[corpus]:,}, so Megatron fails on it too. Change `samples`, or "
                "with weights and version 0.16, raise `surplus`."
            )
        return drawn.tolist()


def _check_memory(plan: Plan) -> None:
    needed = max(4 * passes.places + (4 + SAMPLE.itemsize) * passes.samples[1] for passes in plan.corpora)
    if needed > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
        raise ConfigError(
            f"samples: shuffling for {plan.items:,} samples takes {needed / 1e9:,.0f} GB, more memory than "
            "this machine has. Lower it, or run `jax-pretrain-data prepare` on a larger machine."
        )


def _write_corpus(
    writer: EntryWriter,
    plan: Plan,
    passes: Passes,
    lengths: np.ndarray,
    used: int,
    advance: Callable[[int], None],
) -> int:
    """Returns the most sequences in any of the first `used` samples."""
    random, sequences = np.random.RandomState(plan.seed), passes.sequences
    places = np.arange(sequences.start, sequences.stop, dtype=np.int32)
    places = np.tile(places, passes.epochs[1]) if passes.epochs[1] > 1 else places
    _shuffle_apart(places, len(sequences) * passes.epochs[0], random, advance)
    samples, token = np.zeros(passes.samples[1] + 1, SAMPLE), 0
    for first in range(0, len(places), _CHUNK):
        token = sample_order.cut_samples(
            lengths, places[first : first + _CHUNK], first, token, plan.length, samples
        )
        writer.write(places[first : first + _CHUNK])
        advance(min(_CHUNK, len(places) - first))
    del places
    order: np.ndarray = np.arange(passes.samples[1], dtype=np.int32 if len(samples) < 2**31 else np.int64)
    most = 0
    _shuffle_apart(order, passes.samples[0], random, advance)
    for first in range(0, len(order), _CHUNK):
        shuffled = samples.take(order[first : first + _CHUNK])
        most = shuffled["count"][: max(0, used - first)].max(initial=most)
        writer.write(shuffled)
        advance(len(shuffled))
    return int(most)


def _shuffle_apart(
    values: np.ndarray, cut: int, random: np.random.RandomState, advance: Callable[[int], None]
) -> None:
    """What `random.shuffle` does to the values before `cut` and then to the rest, several times faster."""
    for run in (values[:cut], values[cut:]):
        top = len(run) - 1
        while top > 0:
            partners = next_partners(random, top)
            sample_order.swap_down(run, top, partners)
            top -= len(partners)
            advance(len(partners))


def next_partners(random: np.random.RandomState, top: int) -> np.ndarray:
    """The next few partners of a shuffle that has come down to `top`."""
    # A word yields at most one partner, so none is taken from the next shuffle, or has the wrong width.
    words: np.ndarray
    if top >= 2**32:
        words = random.randint(0, 2**64, min(_CHUNK, top - 2**32 + 1), dtype=np.uint64)
    else:
        words = random.randint(0, 2**32, min(_CHUNK, top), dtype=np.uint32)
    return sample_order.draw_partners(words, top)
