"""The keys of a blend, and the plan that follows from them."""

import dataclasses
import functools
import os
from typing import Annotated, Any

import pydantic

from jax_pretrain_data._src.core.errors import ConfigError, run_error
from jax_pretrain_data._src.core.options import LOCATION, Count, Positive, Size, TokenId
from jax_pretrain_data._src.corpus.context import Context
from jax_pretrain_data._src.corpus.listing import Listing
from jax_pretrain_data._src.corpus.tokens.documents import ShardDocuments
from jax_pretrain_data._src.corpus.tokens.manifest import list_tokens
from jax_pretrain_data._src.derived import Artifact
from jax_pretrain_data._src.formats.megatron import sizes
from jax_pretrain_data._src.formats.megatron.corpus import Corpus, open_corpus, prefix_of
from jax_pretrain_data._src.formats.megatron.index import Plan
from jax_pretrain_data._src.packing.artifacts import StageLengths
from jax_pretrain_data._src.packing.keys import PackingKeys
from jax_pretrain_data._src.packing.rows import OwnOrder
from jax_pretrain_data._src.packing.source import Source
from jax_pretrain_data._src.storage.paths.locations import absolute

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
class BlendKeys(InMegatronOrder):
    """`MegatronBlend` describes them."""

    data_path: str | os.PathLike[str] | tuple[str | os.PathLike[str] | float, ...] = dataclasses.field(
        metadata=LOCATION
    )
    length: Size
    samples: Positive | None = None
    split: str | None = None
    part: sizes.Part = "train"
    seed: Annotated[int, pydantic.Field(ge=0, lt=2**32)] = 1234
    consumed_samples: Count = 0
    eod: TokenId | None = None
    pad: TokenId | None = None
    eod_mask_loss: bool = False
    reset_position_ids: bool = False
    reset_attention_mask: bool | None = None
    surplus: Annotated[float, pydantic.Field(ge=0, le=1000)] = sizes.SURPLUS
    version: sizes.Version = "0.16"

    def _validate(self) -> None:
        super()._validate()
        prefixes, weights = self._corpora
        if not self._shares[sizes.PARTS.index(self.part)]:
            raise ConfigError(f"part: split {self.split!r} gives {self.part} no share. Choose another part.")
        if weights and self.samples is None:
            raise ConfigError(
                "samples: a blend with weights needs this key. For training, it is Megatron's "
                "--train-samples, or --train-iters times --global-batch-size."
            )
        if self.version == "2023-02" and len(prefixes) > 1 and not weights:
            raise ConfigError("data_path: version 2023-02 blends only by weight. Put one before each prefix.")
        for key, is_set in (("surplus", self.surplus != sizes.SURPLUS), ("pad", self.pad is not None)):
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
    def _corpora(self) -> sizes.DataPath:
        entries = self.data_path if isinstance(self.data_path, tuple) else (self.data_path,)
        corpora = sizes.parse_data_path(entries)
        # As in --train-data-path, where Megatron disregards the weight of a single corpus.
        if self.split is None and len(corpora.prefixes) == 1 and self.version != "2023-02":
            return corpora._replace(weights=None)
        return corpora

    @functools.cached_property
    def _shares(self) -> list[float]:
        if self.split is None:
            return [float(part == self.part) for part in sizes.PARTS]
        return sizes.parse_split(self.split, self.version)

    @property
    def _requested_sizes(self) -> list[int | None]:
        """What Megatron asks of each corpus."""
        prefixes, weights = self._corpora
        if weights and self.samples:
            return list(sizes.requested_sizes(self.samples, weights, self.version, self.surplus))
        return [self.samples] if len(prefixes) == 1 else [None] * len(prefixes)

    def _fingerprint(self) -> dict[str, Any]:
        weights = self._corpora.weights
        return super()._fingerprint() | ({"data_path weights": weights} if weights else {})

    def _artifacts(
        self, context: Context, packing: PackingKeys | None, lengths: StageLengths
    ) -> list[Artifact]:
        return list_corpora(self._open_corpora(context, packing), context).artifacts()

    def _open_corpora(self, context: Context, packing: PackingKeys | None) -> list[Corpus]:
        if packing:
            raise run_error(
                f"sources: {context.name!r} gives Megatron's own rows, which `packing` cannot change. "
                "Remove `packing`; the source has its own `length`."
            )

        prefixes, snapshot = list(map(prefix_of, self._corpora.prefixes)), context.files._snapshot()
        snapshot.expect(
            prefix + suffix for prefix in prefixes if "://" in prefix for suffix in (".idx", ".bin")
        )

        def open_one(prefix: str) -> Corpus:
            if prefix and "\0" not in prefix:
                found = {path: snapshot.file(path) for path in (prefix + ".idx", prefix + ".bin")}
                if any(found.values()):
                    return open_corpus(found.get, prefix)
            raise ConfigError(
                f"data_path: {prefix!r} is not the prefix of a .bin and .idx. Check the spelling, and make "
                "each weight and each prefix an item of the list."
            )

        return context.files.map(open_one, prefixes)

    def _plan(self, tokens: ShardDocuments) -> Plan:
        corpora = []
        for corpus, first, requested in zip(
            tokens.shards, tokens.parts.bounds.tolist(), self._requested_sizes, strict=False
        ):
            stored = corpus.facts.record_count
            sequences = sizes.split_range(self._shares, self.part, stored, self.version)
            count = len(tokens.lengths.tokens_in(range(first + sequences.start, first + sequences.stop)))
            if count < (1 if requested else self.length + 1):
                raise ConfigError(
                    f"{'split' if self.split else 'data_path'}: the {self.part} part of {corpus.file.path} "
                    f"has {len(sequences):,} of its {stored:,} sequences and {count:,} tokens, "
                    "too few for a sample. Give that part a larger share, or leave the corpus out."
                )
            if sequences.stop >= 2**31:
                raise ConfigError(f"data_path: {corpus.file.path} has 2**31 sequences or more. Divide it.")
            corpora.append(sizes.plan_passes(sequences, count, requested, self.length))
        available = [passes.samples[1] for passes in corpora]
        items, shares = sum(available), sizes.normalized(available)
        if (weights := self._corpora.weights) and self.samples:
            items = sizes.weighted_length(self.samples, weights, self.version)
            # Twice, as in Megatron: the second time can change the last bit, which decides ties.
            shares = sizes.normalized(sizes.normalized(weights, self.version))
        elif self.samples and len(corpora) > 1:
            items = min(items, self.samples)
        return Plan(corpora, items, shares, self.samples is None, self.length, self.seed)


def list_corpora(corpora: list[Corpus], context: Context) -> Listing:
    """Their manifest is stored under their own paths, so that blends of the same corpora share it."""
    context = dataclasses.replace(context, place=[absolute(corpus.file.path) for corpus in corpora])
    return list_tokens(corpora, functools.partial(ShardDocuments, corpora, corpora), context)
