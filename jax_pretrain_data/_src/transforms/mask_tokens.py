"""`kind: mask_tokens`: BERT's masking. This module checks the settings and builds the vocabulary's tables.

The kernels take seconds to compile, so they lie in `mask_kernels.py`, which imports little.
"""

import dataclasses
import functools
from typing import Annotated, Literal, NamedTuple

import numpy as np
import pydantic

from jax_pretrain_data._src.core.errors import ConfigError
from jax_pretrain_data._src.core.options import Size, TokenId
from jax_pretrain_data._src.core.spec import FOLLOWING, LABELS, ROW_KEYS, SEGMENT_KEYS, Batch, Spec, standard
from jax_pretrain_data._src.storage import buffers
from jax_pretrain_data._src.text.tokenizers.encoder import Encoder
from jax_pretrain_data._src.text.tokenizers.words import word_traits
from jax_pretrain_data._src.transforms import mask_kernels as mask
from jax_pretrain_data._src.transforms.base import (
    Bound,
    RandomMapTransform,
    TransformContext,
    require_text_order,
    require_tokens,
)

_UNITS = {"token": mask.TOKEN, "word": mask.WORD, "span": mask.SPAN}


class _Vocabulary(NamedTuple):
    traits: np.ndarray  # for each id, the bits of `transforms/mask_kernels.py`
    replacements: np.ndarray
    mask_id: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class MaskTokens(RandomMapTransform):
    """BERT's masking, fresh each epoch, in place of any stored masks. It adds `targets` and `loss_weights`.

    Of the tokens chosen, 80% become the mask, 10% a random token, and 10% stay.

    Attributes:
        rate: The share of each segment's tokens to choose, rounded, and at least one.
        max_predictions: The most tokens chosen in a segment.
        unit: What is chosen at once: a `token`, a `word`, or a `span` of up to 10 tokens.
        mask_id: The mask token; by default the tokenizer's.
        vocab_size: Random tokens are drawn below it; by default the tokenizer's.
        special_ids: Tokens that are never chosen or drawn; by default the tokenizer's.

    >>> masking = MaskTokens(rate=1.0, mask_id=3, vocab_size=100, special_ids=(0, 1, 2))
    >>> row = {"input_ids": [1, 50, 60, 2, 0], "segment_ids": [1, 1, 1, 1, 0]}
    >>> masking.random_map(row, np.random.default_rng(0))["targets"].tolist()
    [0, 50, 60, 0, 0]
    """

    rate: Annotated[float, pydantic.Field(gt=0, le=1)] = 0.15
    max_predictions: Size | None = None
    unit: Literal["token", "word", "span"] = "token"
    mask_id: TokenId | None = None
    vocab_size: Size | None = None
    special_ids: tuple[TokenId, ...] | None = None

    objective = "masked"

    def bind(self, spec: Spec, context: TransformContext) -> Bound:
        has_masks = "targets" in spec
        if has_masks and spec.objective != "masked":
            raise ConfigError(
                "kind: these rows already have targets, which are not stored masks. Keep one of next_token "
                "and mask_tokens, and give it a source of documents."
            )
        require_tokens(spec, "input_ids", "segment_ids", *(["targets", "loss_weights"] if has_masks else []))
        require_text_order(spec, "mask_tokens")
        vocabulary = (_vocabulary if context.encoder else _vocabulary_once)(self, context.encoder)
        # Synthetic rows repeat one token, which must fill the budget even if it is a special one.
        without_specials = vocabulary._replace(traits=np.zeros_like(vocabulary.traits))
        fields = standard("targets", "loss_weights")
        fields["input_ids"] = spec.fields["input_ids"]._replace(dtype=np.int32)
        after = spec.without(LABELS, FOLLOWING, SEGMENT_KEYS).with_fields(fields)
        return Bound(
            dataclasses.replace(after, objective="masked"),
            functools.partial(self._mask, vocabulary, context.salt),
            warmup=functools.partial(self._mask, without_specials, context.salt),
        )

    def _mask(self, vocabulary: _Vocabulary, salt: np.uint64, batch: Batch) -> Batch:
        def writable(field: np.ndarray, dtype: type) -> np.ndarray:
            return np.require(field, dtype, ["C", "W"])

        ids, segment_ids = writable(batch["input_ids"], np.int32), writable(batch["segment_ids"], np.int32)
        if has_masks := "targets" in batch:
            targets = writable(batch["targets"], np.int32)
            weights = writable(batch["loss_weights"], np.float32)
        else:
            targets, weights = buffers.empty(ids.shape, np.int32), buffers.empty(ids.shape, np.float32)
        row = mask.mask_rows(
            (ids, writable(batch.get(LABELS, ids), np.int32), segment_ids),
            (batch.get(SEGMENT_KEYS, np.empty((len(ids), 0), np.uint64)), batch[ROW_KEYS], salt),
            (*vocabulary,),
            (_UNITS[self.unit], self.rate, self.max_predictions or ids.shape[1]),
            targets,
            weights,
            has_masks,
        )
        if row >= 0:
            size, tokens = len(vocabulary.traits), ids[row][segment_ids[row] > 0]
            raise ConfigError(
                f"transforms: mask_tokens has a vocabulary of {size:,} ids, but a row holds "
                f"{tokens[(tokens < 0) | (tokens >= size)][0]}. Check vocab_size and the tokenizer."
            )
        return {"input_ids": ids, "targets": targets, "loss_weights": weights}


def _vocabulary(options: MaskTokens, encoder: Encoder | None) -> _Vocabulary:
    size, mask_id, special_ids = options.vocab_size, options.mask_id, options.special_ids
    if encoder:
        size = size or encoder.vocab_size
        mask_id = encoder.special_id("mask") if mask_id is None else mask_id
        special_ids = tuple(encoder.special_ids) if special_ids is None else special_ids
    if mask_id is None or size is None or special_ids is None:
        key = "mask_id" if mask_id is None else "vocab_size" if size is None else "special_ids"
        raise ConfigError(
            f"{key}: {'the tokenizer names none' if encoder else 'there is no `tokenizer` to take it from'}. "
            "Set it. For BERT's English vocabulary: mask_id: 103, vocab_size: 30522, "
            "special_ids: [0, 100, 101, 102]"
        )
    traits = np.zeros(size, np.uint8)
    if options.unit == "word":
        known = word_traits(encoder)[:size] if encoder else traits
        if not (known & mask.JOINS_PREVIOUS).any():
            raise ConfigError(
                "unit: 'word' needs a `tokenizer` whose decoder joins the pieces of a word, as WordPiece, "
                "byte-level BPE and SentencePiece do. Set one, or use token or span."
            )
        traits[: len(known)] = known
    traits[[token for token in (*special_ids, mask_id) if token < size]] = mask.SPECIAL
    replacements = np.flatnonzero(traits != mask.SPECIAL).astype(np.int32)
    if not len(replacements):
        raise ConfigError(f"special_ids: all {size} ids are special, which leaves none to mask. List fewer.")
    return _Vocabulary(traits, replacements, mask_id)


# A user's own Grain pipeline binds the transform for every row.
_vocabulary_once = functools.lru_cache(maxsize=16)(_vocabulary)
