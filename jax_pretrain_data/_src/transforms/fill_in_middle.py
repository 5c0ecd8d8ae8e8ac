"""`kind: fill_in_middle`: reorders a record's text or ids, so that a causal model learns to fill a gap.

Three *sentinel* tokens mark the prefix, the suffix and the middle. This module uses only the public `ext`.
"""

import dataclasses
import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any

import numpy as np
import pydantic

from jax_pretrain_data._src.transforms import ext

_Share = Annotated[float, pydantic.Field(ge=0, le=1)]
_Id = Annotated[int, pydantic.Field(ge=0, lt=2**31)]

# The columns that are read beside `input_ids`, with a value for each token.
_PER_TOKEN = (
    *("labels", "token_type_ids", "attention_mask", "completion_mask", "assistant_masks", "assistant_mask"),
    *("loss_mask", "label_mask", "position_ids", "positions", "segment_ids", "document_ids", "sequence_ids"),
)
_ROLES = ("prefix", "suffix", "middle")
_FAMILIES = (
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen
    ("<\uff5cfim▁begin\uff5c>", "<\uff5cfim▁hole\uff5c>", "<\uff5cfim▁end\uff5c>"),  # DeepSeek
    ("▁<PRE>", "▁<SUF>", "▁<MID>"),  # Code Llama
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class FillInMiddle(ext.RecordTransform):
    """Moves a random middle part of a document to its end. It goes in a source's `preprocess`.

    Attributes:
        rate: The share of documents that are transformed.
        spm_rate: The share of those whose suffix comes first.
        prefix: The prefix's sentinel token, by name or id. All three default to the tokenizer's.
        suffix: The suffix's sentinel.
        middle: The middle's sentinel.

    >>> cut = FillInMiddle(rate=1, spm_rate=0, prefix=91, suffix=92, middle=93)
    >>> cut.apply({"input_ids": [1, 2, 3, 4, 5, 6, 0]}, np.random.default_rng(1))["input_ids"].tolist()
    [91, 1, 92, 93, 2, 3, 4, 5, 6, 0]
    """

    rate: _Share
    spm_rate: _Share = 0.5
    prefix: str | _Id | None = None
    suffix: str | _Id | None = None
    middle: str | _Id | None = None

    def apply(self, record: dict[str, Any], rng: np.random.Generator) -> Mapping[str, Any] | None:
        return self.bind(None)(record, rng)

    def bind(self, vocabulary: ext.Vocabulary | None) -> Callable[..., dict[str, Any]]:
        if vocabulary and not vocabulary.document_ends[1]:
            raise ext.ConfigError(
                "kind: fill_in_middle needs the end token, which is all that says where a middle stops. "
                "Remove `append_eos: false`."
            )
        return _BoundFillInMiddle(self, self._sentinels(vocabulary), vocabulary).apply

    def _sentinels(self, vocabulary: ext.Vocabulary | None) -> list[int]:
        def id_of(token: str | int | None) -> int | None:
            if not isinstance(token, str):
                return token
            return vocabulary.id_of(token) if vocabulary else None

        family = next((names for names in _FAMILIES if None not in map(id_of, names)), [None] * 3)
        sentinels: list[int] = []
        for role, usual in zip(_ROLES, family, strict=True):
            given = getattr(self, role)
            if (found := id_of(usual if given is None else given)) is None:
                if vocabulary is None:
                    problem = "there is no `tokenizer` to look in"
                elif given is None:
                    problem = "the tokenizer has no fill-in-the-middle tokens that are known here"
                else:
                    problem = f"the tokenizer has no token {ext.quoted(given)}"
                raise ext.ConfigError(
                    f"{role}: {problem}. Set prefix, suffix and middle to names of its tokens, or to ids, "
                    "which may lie beyond its vocabulary."
                )
            if found in sentinels:
                raise ext.ConfigError(
                    f"{role}: {found} is also the {_ROLES[sentinels.index(found)]}. Give each its own."
                )
            sentinels.append(found)
        return sentinels


class _BoundFillInMiddle:
    """The transform once the ids of its sentinels are known."""

    def __init__(self, keys: FillInMiddle, sentinels: list[int], vocabulary: ext.Vocabulary | None) -> None:
        self._keys, self._sentinels, self._vocabulary = keys, sentinels, vocabulary
        # Some tokenizers find their sentinels in any text. Split after their first character, they stay text.
        spelt = [
            name for token in sentinels if vocabulary and len(name := vocabulary.spelling(token) or "") > 1
        ]
        within = (f"(?<={re.escape(name[0])})(?={re.escape(name[1:])})" for name in spelt)
        self._spelt, self._within_spelt = spelt, re.compile("|".join(within))

    def apply(self, record: dict[str, Any], rng: np.random.Generator) -> dict[str, Any]:
        has_ids, has_text = record.get("input_ids") is not None, record.get("text") is not None
        if not has_ids and not has_text:
            raise ext.BadContent(
                f"fill_in_middle cuts `text` or `input_ids`, but it has {ext.quoted(list(record))}. Name its "
                "text, as in `columns: {text: content}`, or give conversations a source of their own."
            )
        is_cut, is_spm = rng.random(2) < (self._keys.rate, self._keys.spm_rate)
        shares = rng.random(2)  # Raw draws, since NumPy does not promise how it makes integers of them.
        if has_text:
            record["text"] = self._text(record["text"], shares if is_cut else None, is_spm)
        if has_ids and is_cut:
            record |= self._ids(record, shares, is_spm)
        return record

    def _arranged(self, whole: Any, shares: np.ndarray, is_spm: bool) -> list[Any]:
        first, second = sorted((shares * (len(whole) + 1)).astype(np.int64).tolist())
        prefix, middle, suffix = whole[:first], whole[first:second], whole[second:]
        before_prefix, before_suffix, before_middle = self._sentinels
        if is_spm:
            return [before_prefix, before_suffix, suffix, before_middle, prefix, middle]
        return [before_prefix, prefix, before_suffix, suffix, before_middle, middle]

    def _text(self, text: Any, shares: np.ndarray | None, is_spm: bool) -> Any:
        if isinstance(text, ext.Spliced):
            raise ext.ConfigError(
                "kind: an earlier transform has set tokens into the text. Keep one of the two."
            )
        try:
            whole = text.decode() if isinstance(text, bytes) else text
        except UnicodeDecodeError:
            whole = None
        is_spelt = isinstance(whole, str) and any(name in whole for name in self._spelt)
        if not isinstance(whole, str) or (shares is None and not is_spelt):
            return text  # If it is no text, tokenising says so.
        parts = [whole] if shares is None else self._arranged(whole, shares, is_spm)
        split = self._within_spelt.split
        parted = [split(part) if is_spelt and isinstance(part, str) else [part] for part in parts]
        prefix_at = 0 if shares is None else 4 if is_spm else 1
        return ext.Spliced(list(itertools.chain(*parted)), opening=sum(map(len, parted[:prefix_at])))

    def _ids(self, record: dict[str, Any], shares: np.ndarray, is_spm: bool) -> dict[str, Any]:
        try:
            ids = np.asarray(record["input_ids"])
        except ValueError:
            return {}
        if ids.ndim != 1 or ids.dtype.kind not in "iu":
            return {}  # Tokenising says what is wrong.
        start, stop = self._body(ids.tolist())
        parts = [ids[:start], *self._arranged(ids[start:stop], shares, is_spm), ids[stop:]]
        moved = np.concatenate([np.atleast_1d(part).astype(np.int64) for part in parts])
        return {"input_ids": moved} | {name: np.ones_like(moved) for name in _masks_of_ones(record, len(ids))}

    def _body(self, ids: Sequence[int]) -> tuple[int, int]:
        """The range between a document's start and end tokens. Without a tokenizer, the last is the end."""
        if self._vocabulary is None:
            return 0, len(ids) - 1
        before, after = self._vocabulary.document_ends
        stop = len(ids) - len(after) if ids[-len(after) :] == after else len(ids)
        for opening in (before, after):  # Some corpora put the end token first.
            if opening and ids[:stop][: len(opening)] == opening:
                return len(opening), stop
        return 0, stop


def _masks_of_ones(record: dict[str, Any], length: int) -> list[str]:
    """The record's masks that are all ones. Any other per-token column is refused, since tokens move."""
    names = []
    for name in filter(record.__contains__, _PER_TOKEN):
        if (values := record[name]) is None:
            continue
        if "mask" not in name or not np.array_equal(values, np.ones(length)):
            raise ext.BadContent(
                f"fill_in_middle moves tokens and trains them all, but it has {name!r}. If that says "
                f"nothing, set it aside with `columns: {{unused: {name}}}`."
            )
        names.append(name)
    return names
