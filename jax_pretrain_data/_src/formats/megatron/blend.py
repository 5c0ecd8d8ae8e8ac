"""`format: megatron_blend`: the very samples of a Megatron GPT run, in its order.

The keys are Megatron's arguments. They give the sizes from which `order.py` builds the order, and each row is
read from the corpora at the places that it names.
"""

import dataclasses
import functools
import os
from typing import Annotated, Any

import numpy as np
import pydantic

from jax_pretrain_data._src.core.counting import running_total
from jax_pretrain_data._src.core.errors import ConfigError, run_error
from jax_pretrain_data._src.core.options import LOCATION, Count, Positive, Size, TokenId
from jax_pretrain_data._src.core.spec import Batch, Spec, standard
from jax_pretrain_data._src.corpus.context import Context
from jax_pretrain_data._src.corpus.length_index import Pieces
from jax_pretrain_data._src.corpus.listing import Listing
from jax_pretrain_data._src.corpus.tokens.documents import ShardDocuments
from jax_pretrain_data._src.corpus.tokens.manifest import list_tokens
from jax_pretrain_data._src.formats.megatron import kernels, order
from jax_pretrain_data._src.formats.megatron.corpus import SUFFIXES, Corpus, open_corpus, prefix_of
from jax_pretrain_data._src.formats.megatron.kernels import GPT_FIELDS, NO_TOKEN
from jax_pretrain_data._src.packing.rows import OwnOrder, Picks, Rows, Span, span_holding
from jax_pretrain_data._src.sources.opening import MaybePacking, Opening
from jax_pretrain_data._src.sources.source import Source
from jax_pretrain_data._src.storage.locations import absolute

MEGATRON_ORDER = OwnOrder("Megatron's own order", alternative="read its corpora with format megatron")


@dataclasses.dataclass(frozen=True, kw_only=True)
class InMegatronOrder(Source):
    """A source whose rows come in the order that Megatron gives them."""

    def _own_context(self, context: Context) -> Context:
        if context.holdout:
            raise ConfigError(
                "format: its order is Megatron's own, from which `holdout` cannot take records. Use the "
                f"blend's `split`, or {MEGATRON_ORDER.alternative}."
            )
        return super()._own_context(context)


@dataclasses.dataclass(frozen=True, kw_only=True)
class MegatronBlend(InMegatronOrder):
    """The samples of Megatron's GPT dataset, in its order, with their targets and loss weights.

    Attributes:
        data_path: As `--data-path`: prefixes, or a weight before each prefix.
        length: Tokens per sample.
        samples: How many the trainer asks for, which decides the order; by default one epoch. Weights require
            it.
        split: The shares of train, valid and test, such as `"98,2,0"`. By default corpora are used whole.
        part: `train`, `valid` or `test`.
        seed: Megatron's seed. The run's `seed` and `shuffle` do not affect the order.
        consumed_samples: The sample to start at, as a Megatron checkpoint records it.
        eod: The token that ends a document. The next three keys need it.
        eod_mask_loss: Gives weight 0 where the input is `eod`.
        reset_position_ids: Restarts `positions` after each `eod`.
        reset_attention_mask: Starts a segment after each `eod`; implied by `reset_position_ids`.
        pad: The pad token, if the corpora hold it. It becomes 0, and is not trained.
        surplus: As `--mid-level-dataset-surplus`. Only for version `"0.16"`.
        version: Whose rules apply: `"0.16"` (megatron-core 0.11 to 0.21), `"0.10"` (from 0.5) or `"2023-02"`.
    """

    data_path: str | os.PathLike[str] | tuple[str | os.PathLike[str] | float, ...] = dataclasses.field(
        metadata=LOCATION
    )
    length: Size
    samples: Positive | None = None
    split: str | None = None
    part: order.Part = "train"
    seed: Annotated[int, pydantic.Field(ge=0, lt=2**32)] = 1234
    consumed_samples: Count = 0
    eod: TokenId | None = None
    pad: TokenId | None = None
    eod_mask_loss: bool = False
    reset_position_ids: bool = False
    reset_attention_mask: bool | None = None
    surplus: Annotated[float, pydantic.Field(ge=0, le=1000)] = order.SURPLUS
    version: order.Version = "0.16"

    def _validate(self) -> None:
        super()._validate()
        prefixes, weights = self._corpora
        if not self._shares[order.PARTS.index(self.part)]:
            raise ConfigError(f"part: split {self.split!r} gives {self.part} no share. Choose another part.")
        if weights and self.samples is None:
            raise ConfigError(
                "samples: a blend with weights needs this key. For training, it is Megatron's "
                "--train-samples, or --train-iters times --global-batch-size."
            )
        if self.version == "2023-02" and len(prefixes) > 1 and not weights:
            raise ConfigError("data_path: version 2023-02 blends only by weight. Put one before each prefix.")
        for key, is_set in (("surplus", self.surplus != order.SURPLUS), ("pad", self.pad is not None)):
            if is_set and (self.version == "2023-02" or (self.version, key) == ("0.10", "surplus")):
                raise ConfigError(f"{key}: version {self.version} has no such setting. Remove it.")
        for key in ("eod_mask_loss", "reset_position_ids", "reset_attention_mask"):
            if getattr(self, key) and self.eod is None:
                raise ConfigError(f"eod: {key} needs the id of the token that ends a document. Add it.")
        if self.reset_position_ids and self.reset_attention_mask is False:
            raise ConfigError(
                "reset_attention_mask: it is false, but positions that restart within a segment would let "
                "attention_mask show a token its future. Remove it, or turn reset_position_ids off."
            )

    @functools.cached_property
    def _corpora(self) -> order.DataPath:
        entries = self.data_path if isinstance(self.data_path, tuple) else (self.data_path,)
        corpora = order.parse_data_path(entries)
        # As in --train-data-path, where Megatron disregards the weight of a single corpus.
        if self.split is None and len(corpora.prefixes) == 1 and self.version != "2023-02":
            return corpora._replace(weights=None)
        return corpora

    @functools.cached_property
    def _shares(self) -> list[float]:
        if self.split is None:
            return [float(part == self.part) for part in order.PARTS]
        return order.parse_split(self.split, self.version)

    @property
    def _requested_sizes(self) -> list[int | None]:
        """How many samples Megatron asks of each corpus. None stands for one epoch."""
        prefixes, weights = self._corpora
        if weights and self.samples:
            return list(order.requested_sizes(self.samples, weights, self.version, self.surplus))
        return [self.samples] if len(prefixes) == 1 else [None] * len(prefixes)

    def _fingerprint(self) -> dict[str, Any]:
        weights = self._corpora.weights
        return super()._fingerprint() | ({"data_path weights": weights} if weights else {})

    def _open(self, context: Context, packing: MaybePacking) -> Opening:
        corpora = self._find_corpora(context, packing)
        return Opening(
            lambda: BlendRows(self, corpora, context), lambda _: _list_corpora(corpora, context).artifacts()
        )

    def _find_corpora(self, context: Context, packing: MaybePacking) -> list[Corpus]:
        if packing:
            raise run_error(
                f"sources: {context.name!r} gives Megatron's own rows, which `packing` cannot change. "
                "Remove `packing`; the source has its own `length`."
            )
        prefixes, snapshot = list(map(prefix_of, self._corpora.prefixes)), context.files._snapshot()
        snapshot.expect(prefix + suffix for prefix in prefixes if "://" in prefix for suffix in SUFFIXES)

        def find(prefix: str) -> Corpus:
            if prefix and "\0" not in prefix:
                found = {prefix + suffix: snapshot.file(prefix + suffix) for suffix in SUFFIXES}
                if any(found.values()):
                    return open_corpus(found.get, prefix)
            raise ConfigError(
                f"data_path: {prefix!r} is not the prefix of a .bin and .idx. Check the spelling, and make "
                "each weight and each prefix an item of the list."
            )

        return context.files.map(find, prefixes)

    def _sizes(self, corpora: list[Corpus], tokens: ShardDocuments) -> tuple[order.BlendSizes, list[int]]:
        """The sizes that decide the order, and how many tokens each corpus has in `part`."""
        epochs, token_counts, bounds = [], [], tokens.parts.bounds.tolist()
        for corpus, first, stop, requested in zip(
            corpora, bounds, bounds[1:], self._requested_sizes, strict=False
        ):
            sequences = order.split_range(self._shares, self.part, stop - first, self.version)
            count = len(tokens.lengths.tokens_in(range(first + sequences.start, first + sequences.stop)))
            if count < (1 if requested else self.length + 1):
                raise ConfigError(
                    f"{'split' if self.split else 'data_path'}: the {self.part} part of {corpus.file.path} "
                    f"has {len(sequences):,} of its {stop - first:,} sequences and {count:,} tokens, "
                    "too few for a sample. Give that part a larger share, or leave the corpus out."
                )
            if sequences.stop >= 2**31:
                raise ConfigError(f"data_path: {corpus.file.path} has 2**31 sequences or more. Divide it.")
            epochs.append(order.count_epochs(sequences, count, requested, self.length))
            token_counts.append(count)
        available = [corpus.samples[1] for corpus in epochs]
        items, shares = sum(available), order.normalized(available)
        if (weights := self._corpora.weights) and self.samples:
            items = order.weighted_length(self.samples, weights, self.version)
            # Twice, as in Megatron: the second time can change the last bit, which decides ties.
            shares = order.normalized(order.normalized(weights, self.version))
        elif self.samples and len(corpora) > 1:
            items = min(items, self.samples)
        return order.BlendSizes(
            epochs, items, shares, self.samples is None, self.length, self.seed
        ), token_counts


def _list_corpora(corpora: list[Corpus], context: Context) -> Listing:
    """The manifest is stored under the corpora's paths, so that blends of the same corpora share it."""
    context = dataclasses.replace(context, place=[absolute(corpus.file.path) for corpus in corpora])
    return list_tokens(corpora, functools.partial(ShardDocuments, corpora, corpora), context)


class BlendRows(Rows):
    """Row r is item `consumed_samples + r` of the blend, of whose items only the first `limit` are used."""

    own_order = MEGATRON_ORDER

    def __init__(
        self, blend: MegatronBlend, corpora: list[Corpus], context: Context, limit: int | None = None
    ) -> None:
        super().__init__(context)
        self._blend, self._corpora, self._length = blend, corpora, blend.length
        self._tokens: ShardDocuments = _list_corpora(corpora, context).open()
        sizes, self._token_counts = blend._sizes(corpora, self._tokens)
        self._items = min(sizes.items, limit or sizes.items)
        if blend.consumed_samples >= self._items:
            raise ConfigError(
                f"consumed_samples: {blend.consumed_samples:,} leaves none of the blend's {self._items:,} "
                "samples. Check it and `samples` against the Megatron run."
            )
        self._order = order.BlendOrder(sizes, self._tokens, context)
        self._has_segments = blend.reset_position_ids or bool(blend.reset_attention_mask)

    def __len__(self) -> int:
        return self._items - self._blend.consumed_samples

    @property
    def identity(self) -> str:
        return self._tokens.identity

    @property
    def counts(self) -> dict[str, int]:
        tokens = len(self._tokens.lengths.tokens_in(range(len(self._tokens))))
        return {"records": len(self._tokens), "tokens": tokens, "rows": len(self)}

    @functools.cached_property
    def spec(self) -> Spec:
        return Spec(
            standard(*GPT_FIELDS, "dataset_ids"), self._length, None if self._has_segments else 1, "causal"
        )

    def _find(self, rows: np.ndarray) -> order.Samples:
        return self._order.find(rows + self._blend.consumed_samples)

    def _pieces(self, samples: order.Samples, count: int) -> Pieces:
        """The pieces that hold the first `count` tokens of each sample. Some may be empty."""
        records = samples.sequences + self._tokens.parts.bounds[samples.corpora].repeat(
            np.diff(samples.bounds)
        )
        firsts, lengths = self._tokens.lengths.find(records)
        starts, counts = kernels.clip_sequences(lengths, samples.bounds, samples.offsets.copy(), count)
        return Pieces(records, starts, counts, firsts + starts)

    def _span(self, record: int, start: int, count: int) -> Span:
        return Span(self.context.name, *self._tokens.locate(record)[:2], start, start + count)

    def _spans(self, rows: np.ndarray, count: int) -> list[list[Span]]:
        samples = self._find(rows)
        pieces = np.split(np.stack(self._pieces(samples, count)[:3], axis=1), samples.bounds[1:-1])
        return [[self._span(*piece) for piece in row.tolist() if piece[2]] for row in pieces]

    def read(self, picks: Picks, out: Batch) -> int | None:
        blend, samples = self._blend, self._find(picks.rows)
        eod, pad = (NO_TOKEN if token is None else token for token in (blend.eod, blend.pad))
        ids = self._tokens.read(self._pieces(samples, self._length + 1)).ids
        kernels.write_rows(
            ids.reshape(-1, self._length + 1),
            picks.slots,
            eod if blend.eod_mask_loss else NO_TOKEN,
            eod if self._has_segments else NO_TOKEN,
            blend.reset_position_ids,
            pad,
            tuple(out[name] for name in GPT_FIELDS),
        )
        out["dataset_ids"][picks.slots] = samples.corpora
        return int(ids.max())

    def trace(self, picks: Picks) -> list[list[Span]]:
        return self._spans(picks.rows, self._length)

    def span_at(self, pick: Picks, field: str, place: int) -> Span:
        (spans,) = self._spans(pick.rows, self._length + ("targets" in self.spec))
        return span_holding(spans, place + (field == "targets"))

    def work(self, picks: Picks, power: int) -> np.ndarray:
        if not self._has_segments:
            return np.full(len(picks.rows), self._length**power)
        # Sequences stand in for segments, which they are if each ends in the only `eod` that it has.
        samples = self._find(picks.rows)
        return np.diff(running_total(self._pieces(samples, self._length).counts ** power)[samples.bounds])

    @property
    def work_key(self) -> Any:
        return [self._order.cache_key, self._blend.consumed_samples] if self._has_segments else None

    @property
    def fill(self) -> float:
        return 1.0

    def warmup(self, out: Batch) -> None:
        super().warmup(out)
        out["dataset_ids"][:] = 0

    def summary(self) -> dict[str, Any]:
        corpora = list[dict[str, Any]]()
        for corpus, epochs, tokens, drawn in zip(
            self._corpora, self._order.sizes.corpora, self._token_counts, self._order.drawn, strict=True
        ):
            counts = {"records": len(epochs.sequences), "tokens": tokens, "samples": drawn}
            corpora.append(
                {"path": corpus.file.path, **counts, "epochs": drawn * self._blend.length / tokens}
            )
        totals = {key: sum(corpus[key] for corpus in corpora) for key in ("records", "tokens")}
        return totals | {"tokens_in_rows": len(self) * self._length, "corpora": corpora}
