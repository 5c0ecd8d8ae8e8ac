"""Tokenises texts, and finds the tokens of their trained spans.

Each text gets the ids that it has as a whole, as a model's users will give it, and all texts go to the
tokenizer in one parallel call. A text is held as *chunks*, whose ids are joined. Most have one. A very long
text has many, which are encoded at once to bound memory, and a `Spliced` text has one for each of its parts.

Spans are ranges of characters. Version 1 of `tokenizers` gives no offsets, so `_TokenFinder` turns them into
ranges of tokens.
"""

import bisect
import dataclasses
import itertools
import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jax_pretrain_data._src.core.errors import BadContent
from jax_pretrain_data._src.core.limits import LIMITS
from jax_pretrain_data._src.core.spec import IGNORE
from jax_pretrain_data._src.text.controls import ALIAS_START, alias
from jax_pretrain_data._src.text.encoded import RecordTokens, Span
from jax_pretrain_data._src.text.limits import MAX_RECORD_BYTES
from jax_pretrain_data._src.text.tokenizers.encoder import Encoder
from jax_pretrain_data._src.text.values import as_text

_MAX_TOKENS = MAX_RECORD_BYTES // 4  # As int32, they are within the limit on a stored record.
_MAX_UNBROKEN = 1 << 24  # characters without a place to cut
_CHUNKS_AT_ONCE = 16
_CUT_CONTEXT = 1024  # characters on either side of a cut that the tokenizer is shown
_CUT_TRIES = 8  # for each chunk
_WORD_END = re.compile(r"\S(?=\s)|\w(?=\W)")
_ANCHOR = re.compile(rf"({ALIAS_START}\d+>)")
_LEAD_CONTEXT = 256  # characters after which a tokenizer rarely feels where its text began
_DUMMY_START = "☺"  # Hardly any token goes on from this character.

_Encode = Callable[[str], list[int]]


class _Edge(NamedTuple):
    """A position in a text, and where it lies among the text's tokens."""

    at: int
    tokens_before: int  # those that end at or before it
    rest: Sequence[int] = ()  # if a token spans the position: the ids of that token's text up to it


_START = _Edge(0, 0)


class RecordText(NamedTuple):
    """A text that is ready for `tokenize`."""

    text: str  # with aliases for control tokens
    chunks: Sequence[str | np.ndarray]  # each a text to encode, or its ids, of any integer type
    cuts: Sequence[_Edge] = ()  # where the chunks of a long text start
    trained: Sequence[Span] | None = None  # in order; None trains all
    needs_ends: bool = True  # whether it lacks the start and end tokens, which a chat template writes itself
    images: Sequence[Span] = ()  # each with a single placeholder


def record_text(
    text: str, encoder: Encoder, *, trained: Sequence[Span] | None, needs_ends: bool
) -> RecordText:
    """Readies a text for `tokenize`. A long one is encoded here, and raises `BadContent` past a limit."""
    if is_long(text):
        return RecordText(text, *encode_long(text, encoder), trained, needs_ends)
    return RecordText(text, [text], (), trained, needs_ends)


def tokenize(texts: list[RecordText], encoder: Encoder) -> list[RecordTokens]:
    """The ids and labels of each text."""
    encoded = _encode_chunks([chunk for text in texts for chunk in text.chunks], encoder)
    chunks = [list(itertools.islice(encoded, len(text.chunks))) for text in texts]
    finders = [
        None if text.trained is None else _TokenFinder(text, _joined([], ids, []))
        for text, ids in zip(texts, chunks, strict=True)
    ]
    leads = list({lead for finder in finders if finder for lead in finder.leads()})
    known = {lead: ids.tolist() for lead, ids in zip(leads, _encode_chunks(leads, encoder), strict=True)}

    def encode(lead: str) -> list[int]:
        return known[lead] if lead in known else encoder.encode_aliased([lead])[0].tolist()

    results = []
    for text, own_chunks, finder in zip(texts, chunks, finders, strict=True):
        before, after = _missing_ends(text.text, own_chunks, encoder) if text.needs_ends else ([], [])
        ids = _joined(before, own_chunks, after)
        if finder is None:
            results.append(RecordTokens(ids))
            continue
        labels = np.full_like(ids, IGNORE)
        for start, stop in finder.token_ranges(text.trained or (), encode):
            trained = slice(len(before) + start, len(before) + stop)
            labels[trained] = ids[trained]
        labels[len(ids) - len(after) :] = after
        results.append(RecordTokens(ids, labels, images=finder.token_ranges(text.images, encode)))
    return results


def _encode_chunks(chunks: Sequence[str | np.ndarray], encoder: Encoder) -> Iterator[np.ndarray]:
    """The ids of each chunk, from one parallel call."""
    texts = [chunk for chunk in chunks if isinstance(chunk, str)]
    dummy = _dummy_ids(encoder) if _Continuation in map(type, texts) else []
    if dummy:
        texts = [_DUMMY_START + text if type(text) is _Continuation else text for text in texts]
    encoded = iter(encoder.encode_aliased(list(map(str, texts))) if texts else ())
    for chunk in chunks:
        ids = next(encoded) if isinstance(chunk, str) else chunk
        if dummy and type(chunk) is _Continuation:
            ids = ids[len(dummy) :] if _starts_with(ids, dummy) else encoder.encode_aliased([str(chunk)])[0]
        yield ids


def _missing_ends(text: str, chunks: list[np.ndarray], encoder: Encoder) -> tuple[list[int], list[int]]:
    """The document's start and end tokens, except where the text already spells them."""
    before, after = encoder.document_ends
    if encoder.options.parse_special_tokens:
        # White space may lie outside them, as does the line break after a template's last turn.
        core, last = text.strip(), np.concatenate([ids[-len(after) :] for ids in chunks[-len(after) :]])
        if _starts_with(chunks[0], before) or core.startswith("".join(map(alias, before))):
            before = []
        if last[-len(after) :].tolist() == after or core.endswith("".join(map(alias, after))):
            after = []
    return before, after


def _joined(before: list[int], chunks: list[np.ndarray], after: list[int]) -> np.ndarray:
    if len(chunks) == 1 and not before and not after:
        return chunks[0].astype(np.int32, copy=False)
    return np.concatenate([np.array(before, np.int32), *chunks, np.array(after, np.int32)], dtype=np.int32)


def _starts_with(ids: np.ndarray, start: list[int]) -> bool:
    return ids[: len(start)].tolist() == start


# From positions to tokens


class _TokenFinder:
    """Finds the tokens at positions of one text.

    No token spans a control token, so those are *anchors*, which are placed by counting them. A position
    after an anchor is placed by encoding its *lead*, the text between the two. Most leads are one header.
    """

    def __init__(self, text: RecordText, ids: np.ndarray) -> None:
        self._text, self._ids, self._spans = text.text, ids, (text.trained or (), text.images)
        self._cuts = text.cuts or [_START]
        runs = _ANCHOR.split(text.text)
        aliases, bounds = runs[1::2], list(itertools.accumulate(map(len, runs)))
        starts, stops = bounds[:-1:2], bounds[1::2]
        is_anchor, placed = np.zeros(len(ids), bool), set()
        for name in (names := set(aliases)):
            is_token = ids == int(name[len(ALIAS_START) : -1])
            if np.count_nonzero(is_token) == aliases.count(name):  # Text can give the unknown token too.
                is_anchor |= is_token
                placed.add(name)
        if placed != names:
            are_placed = [name in placed for name in aliases]
            starts, stops = (list(itertools.compress(edges, are_placed)) for edges in (starts, stops))
        # Where each anchor starts and stops, and its index among the ids. The text's ends are two more.
        self._starts, self._stops = [0, *starts, bounds[-1]], [0, *stops, bounds[-1]]
        self._indices = [0, *is_anchor.nonzero()[0].tolist(), len(ids)]

    def leads(self) -> Iterator[str]:
        """The texts that `token_ranges` will encode, so that those of many records can be encoded at once."""
        for spans in filter(None, self._spans):
            for previous, at in itertools.pairwise(itertools.chain([0], *spans)):
                anchor = bisect.bisect(self._starts, at) - 1
                if at == (start := self._starts[anchor]) or at == self._stops[anchor]:
                    continue
                if at - start > _LEAD_CONTEXT:
                    nearest = max(self._cut_before(at).at, previous)
                    if nearest - _LEAD_CONTEXT > start:
                        yield self._text[(start := nearest - _LEAD_CONTEXT) : nearest]
                yield self._text[start:at]

    def token_ranges(self, spans: Sequence[Span], encode: _Encode) -> list[tuple[int, int]]:
        """The tokens of each span, with those that lie only partly in it."""
        ranges, stop = [], _START
        for first, last in spans:
            start = self._edge(first, stop, encode)
            stop = self._edge(last, start, encode)
            ranges.append((start.tokens_before, stop.tokens_before + bool(stop.rest)))
        return ranges

    def _edge(self, at: int, previous: _Edge, encode: _Encode) -> _Edge:
        anchor = bisect.bisect(self._starts, at) - 1
        anchor_start, index = self._starts[anchor], self._indices[anchor]
        if at == anchor_start or at == self._stops[anchor]:
            return _Edge(at, index + (at > anchor_start))
        # Without control tokens, leads from the text's start would cost the square of its length. So a lead
        # may start a little before the nearest known edge, if its tokens agree with the text's there.
        if at - anchor_start > _LEAD_CONTEXT:
            nearest = cut if (cut := self._cut_before(at)).at > previous.at else previous
            if (start := nearest.at - _LEAD_CONTEXT) > anchor_start and nearest.tokens_before:
                lead, earlier = encode(self._text[start:at]), encode(self._text[start : nearest.at])
                settled = len(earlier) - len(nearest.rest)
                agrees = settled > 0 and earlier == [*lead[:settled], *nearest.rest]
                if agrees and earlier[settled - 1] == self._ids[nearest.tokens_before - 1]:
                    return self._aligned(at, nearest.tokens_before, lead[settled:])
        return self._aligned(at, index, encode(self._text[anchor_start:at]))

    def _cut_before(self, at: int) -> _Edge:
        return self._cuts[bisect.bisect(self._cuts, (at + 1,)) - 1]

    def _aligned(self, at: int, index: int, lead: list[int]) -> _Edge:
        """The edge at `at`, given the ids of the text from the token at `index` up to there."""
        whole = self._ids[index : index + len(lead)].tolist()
        same = len(lead) if lead == whole else len(os.path.commonprefix([lead, whole]))  # noqa: RUF071
        return _Edge(at, index + same, lead[same:])


# Long texts


def is_long(text: str) -> bool:
    return len(text) >= LIMITS.long_text


def encode_long(text: str, encoder: Encoder) -> tuple[list[np.ndarray], list[_Edge]]:
    """The ids of a long text in chunks, and where each chunk starts.

    A tokenizer takes many times a text's size in memory, so it is never given the whole. Each chunk is
    encoded after the text that leads up to it, which gives the same ids.
    """
    leads = {0: [], **dict(_cuts(text, encoder))}
    spans = list(itertools.pairwise([*leads, len(text)]))
    chunks, edges, count = [], [], 0
    for first in range(0, len(spans), _CHUNKS_AT_ONCE):
        some = spans[first : first + _CHUNKS_AT_ONCE]
        encoded = encoder.encode_aliased([text[max(0, start - _CUT_CONTEXT) : stop] for start, stop in some])
        for (start, _), ids in zip(some, encoded, strict=True):
            if not _starts_with(ids, leads[start]):  # The tokenizer looks further ahead than the context.
                return encoder.encode_aliased([text]), []
            narrowest = np.min_scalar_type(ids.max(initial=0))
            chunks.append(ids[len(leads[start]) :].astype(narrowest))
            edges.append(_Edge(start, count))
            count += len(chunks[-1])
        if count > _MAX_TOKENS:
            raise BadContent(f"its text comes to more than the limit of {_MAX_TOKENS:,} tokens. Split it.")
    return chunks, edges


def _cuts(text: str, encoder: Encoder) -> Iterator[tuple[int, list[int]]]:
    """Ends of words at which the tokenizer is seen to start a new token, each with the ids just before it."""
    last, size = 0, LIMITS.text_chunk
    for start in range(size, len(text), size):
        if start - last > _MAX_UNBROKEN:
            raise BadContent(
                f"its text has no break between words within the limit of {_MAX_UNBROKEN:,} characters. "
                "Split it."
            )
        for found in itertools.islice(_WORD_END.finditer(text, start, start + size), _CUT_TRIES):
            at = found.end()
            contexts = [text[at - _CUT_CONTEXT : at], text[at - _CUT_CONTEXT : at + _CUT_CONTEXT]]
            lead, around = encoder.encode_aliased(contexts)
            if _starts_with(around, lead.tolist()):
                yield at, lead.tolist()
                last = at
                break


# Text with token ids set into it. Only a record transform can make it, so no data can forge those ids.


@dataclasses.dataclass(frozen=True)
class Spliced:
    """A record's `text` as texts, each of which is tokenised by itself, and token ids.

    Attributes:
        parts: In order. The document's start and end tokens are added around them.
        opening: The place of the part that starts the text. Only it gets the space that some tokenizers,
            such as SentencePiece's, put before a text.
    """

    parts: Sequence[str | int]
    opening: int = 0


class Vocabulary:
    """What a transform of records may ask of the run's tokenizer."""

    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder

    @property
    def document_ends(self) -> tuple[list[int], list[int]]:
        """The ids before and after every document."""
        return self._encoder.document_ends

    def id_of(self, name: str) -> int | None:
        """The id of a control token, or of a text that is a single token."""
        if name in self._encoder.controls.ids:
            return self._encoder.controls.ids[name]
        ids = self._ids(name)
        return ids[0] if len(ids) == 1 and self._encoder.decode(ids) == name else None

    def spelling(self, token: int) -> str | None:
        """The text that becomes this token wherever the data holds it, if there is one."""
        encoder = self._encoder
        name = encoder.controls.names.get(token) or (token < encoder.vocab_size and encoder.decode([token]))
        return name if name and token in self._ids(name) else None

    def _ids(self, text: str) -> list[int]:
        return next(_encode_chunks([_Continuation(self._encoder.aliased(text))], self._encoder)).tolist()


class _Continuation(str):
    """A chunk that does not open its document. It is encoded after `_DUMMY_START`, whose ids are dropped."""


def spliced_text(spliced: Spliced, encoder: Encoder) -> RecordText:
    """Raises `BadContent` for a part that is neither a text nor a token id."""
    chunks: list[str | np.ndarray] = []
    for place, part in enumerate(spliced.parts or [""]):
        if isinstance(part, int | np.integer):
            if not 0 <= part < 2**31:
                raise BadContent(f"its text holds the id {part}, but token ids lie in [0, 2**31).")
            chunks.append(np.array([part], np.int32))
        elif is_long(text := encoder.aliased(as_text("text", part))):
            chunks.append(_long_part(text, [] if place == spliced.opening else _dummy_ids(encoder), encoder))
        else:
            chunks.append(text if place == spliced.opening else _Continuation(text))
    return RecordText("", chunks)


def _long_part(text: str, dummy: list[int], encoder: Encoder) -> np.ndarray:
    ids = _joined([], encode_long(_DUMMY_START + text if dummy else text, encoder)[0], [])
    return ids[len(dummy) :] if _starts_with(ids, dummy) else _long_part(text, [], encoder)


def _dummy_ids(encoder: Encoder) -> list[int]:
    """The ids of `_DUMMY_START`, or none if the tokenizer treats the start of a text like any other place."""
    dummy, alone, both = (
        ids.tolist() for ids in encoder.encode_aliased([_DUMMY_START, "a", _DUMMY_START + "a"])
    )
    return dummy if both != dummy + alone and both[: len(dummy)] == dummy else []
