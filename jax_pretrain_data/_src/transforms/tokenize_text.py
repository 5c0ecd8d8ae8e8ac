"""`kind: tokenize_text`: an image's captions as tokens, chosen anew in each epoch."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import numpy as np
import pydantic

from jax_pretrain_data._src.core.errors import BadContent, ConfigError, quoted, run_error
from jax_pretrain_data._src.core.options import Size, TokenId
from jax_pretrain_data._src.core.spec import Axis, Batch, Spec, standard
from jax_pretrain_data._src.storage.decoding import is_valid
from jax_pretrain_data._src.text.options import Tokenizer
from jax_pretrain_data._src.text.tokenizers.encoder import Encoder
from jax_pretrain_data._src.text.tokenizers.loading import load_tokenizer
from jax_pretrain_data._src.transforms.base import (
    Bound,
    RandomMapTransform,
    TransformContext,
    location_of,
    require_text_order,
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class TokenizeText(RandomMapTransform):
    """Turns an image's captions into `input_ids`, with `segment_ids` of 0 in padding.

    Attributes:
        length: Tokens per caption. A longer one is cut, and keeps its start and end tokens.
        captions: Captions per row. More than one adds an axis.
        pick: `random` captions, all different, or the `first`. By default one is random, and several are the
            first.
        pad_id: The padding token; by default the end token, as for CLIP.
        tokenizer: Replaces the run's. Required outside a loader.
        column: The column that holds the captions.

    >>> tokenize = TokenizeText(length=5, tokenizer={"path": "bytes", "bos_id": 257})
    >>> row = tokenize.random_map({"text": "hi"}, np.random.default_rng(0))
    >>> row["input_ids"].tolist(), row["segment_ids"].tolist()
    ([257, 104, 105, 256, 256], [1, 1, 1, 1, 0])
    """

    length: Size
    captions: Annotated[int, pydantic.Field(gt=0, le=2**16)] = 1
    pick: Literal["random", "first"] | None = None
    pad_id: TokenId | None = None
    tokenizer: Tokenizer | None = None
    column: Annotated[str, pydantic.Field(min_length=1)] = "text"

    @property
    def raw_columns(self) -> tuple[str, ...]:
        return (self.column,)

    def bind(self, spec: Spec, context: TransformContext) -> Bound:
        load = load_tokenizer if context.in_loader else _load_once
        encoder = load(self.tokenizer, context.files) if self.tokenizer else context.encoder
        if encoder is None:
            raise ConfigError("tokenizer: tokenize_text needs one. Set tokenizer.path, here or for the run.")
        if self.length <= (added := sum(map(len, encoder.document_ends))):
            raise ConfigError(
                f"length: {self.length} leaves no room beside {added} start and end tokens. Raise it."
            )
        if self.pad_id is None and not encoder.options.append_eos:
            raise ConfigError("pad_id: with `append_eos: false` there is no end token to pad with. Set it.")
        require_text_order(spec, "tokenize_text")
        spec.require(self.column, fix="Name the source's column in `column`, and leave out `packing`.")

        def longest_captions(batch: Batch) -> Batch:
            places = range(len(batch[self.column]) * self.captions)
            bodies = [np.ones(self.length, np.int32)] * len(places)
            return self._fields(len(batch[self.column]), places, bodies, encoder)

        axes: tuple[Axis, ...] = ("token",) if self.captions == 1 else (self.captions, "token")
        after = spec.without(self.column).resized(self.length, spec.max_segments)
        after = after.with_fields(standard(input_ids=axes, segment_ids=axes))
        return Bound(after, functools.partial(self._tokenize, encoder, context), warmup=longest_captions)

    def _tokenize(self, encoder: Encoder, context: TransformContext, batch: Batch) -> Batch:
        is_random = self.pick == "random" or (self.pick is None and self.captions == 1)
        numbers = context.uniform(batch, self.captions).tolist()
        places, texts = list[int](), list[str]()
        for row in np.flatnonzero(batch["row_mask"]).tolist():
            try:
                captions = _captions(batch[self.column][row], self.column)
                picked = _sample(captions, numbers[row]) if is_random else captions[: self.captions]
                texts += (own := [_text(caption, self.column) for caption in picked])
                places += range(row * self.captions, row * self.captions + len(picked))
            except BadContent as problem:
                context.reject(batch, row, problem)
                continue
            name = next(filter(None, map(encoder.controls.at_an_end, own)), None)
            if name and encoder.options.parse_special_tokens is None:
                raise run_error(f"{location_of(batch, row)}: {encoder.templated_problem(name)}")
        return self._fields(len(batch[self.column]), places, encoder.encode(texts), encoder)

    def _fields(self, rows: int, places: Sequence[int], bodies: list[np.ndarray], encoder: Encoder) -> Batch:
        before, after = encoder.document_ends
        pad_id = after[-1] if self.pad_id is None else self.pad_id
        ids = np.full((rows * self.captions, self.length), pad_id, np.int32)
        lengths = np.zeros((len(ids), 1), np.int32)
        for place, body in zip(places, bodies, strict=True):
            tokens = [*before, *body[: self.length - len(before) - len(after)].tolist(), *after]
            ids[place, : len(tokens)], lengths[place] = tokens, len(tokens)
        shape = (rows, self.length) if self.captions == 1 else (rows, self.captions, self.length)
        segment_ids = (np.arange(self.length) < lengths).astype(np.int32)
        return {"input_ids": ids.reshape(shape), "segment_ids": segment_ids.reshape(shape)}


# A user's own Grain pipeline binds the transform for every row.
_load_once = functools.lru_cache(maxsize=8)(load_tokenizer)


def _captions(value: Any, column: str) -> Sequence[Any]:
    value = value.tolist() if isinstance(value, np.ndarray) else value
    captions = value if isinstance(value, list | tuple) else [value]
    if not captions:
        raise BadContent(f"{quoted(column)} is an empty list, but an image needs a caption.")
    return captions


def _sample(captions: Sequence[Any], numbers: Sequence[float]) -> list[Any]:
    """One caption for each number while they last, without replacement."""
    left = list(captions)
    return [left.pop(int(number * len(left))) for number in numbers[: len(left)]]


def _text(caption: Any, column: str) -> str:
    text = caption.decode(errors="surrogateescape") if isinstance(caption, bytes) else caption
    if not isinstance(text, str):
        raise BadContent(
            f"{quoted(column)} holds {quoted(caption)}, but must be a string or a list of strings."
        )
    if not is_valid(text):
        raise BadContent("the text is not valid Unicode. Save it as UTF-8.")
    return text
