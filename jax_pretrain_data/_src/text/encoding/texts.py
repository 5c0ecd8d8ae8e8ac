"""Text and conversations as tokens, with labels for those that are trained."""

import itertools
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from jax_pretrain_data._src.core.errors import BadContent
from jax_pretrain_data._src.core.spec import IGNORE
from jax_pretrain_data._src.text import conversation
from jax_pretrain_data._src.text.columns import Content, Record
from jax_pretrain_data._src.text.content_checks import (
    check_control_token,
    check_conversation,
    check_other_columns,
    check_prompt,
    check_text,
)
from jax_pretrain_data._src.text.controls import alias
from jax_pretrain_data._src.text.encoding.edges import Edges
from jax_pretrain_data._src.text.encoding.long_texts import Piece, encode_if_long
from jax_pretrain_data._src.text.encoding.spliced import Parts, Spliced, encode_parts
from jax_pretrain_data._src.text.reading import Reading
from jax_pretrain_data._src.text.tokenizers.encoder import Encoder
from jax_pretrain_data._src.text.values import as_text, is_empty


class RecordText(NamedTuple):
    """A record that is ready for the tokenizer."""

    text: str  # with aliases for control tokens
    trained: Sequence[tuple[int, int]] | None  # ranges of characters, in order; None trains all
    needs_ends: bool  # whether it lacks the start and end tokens, which a chat template writes itself
    pieces: Sequence[Piece] = ()  # its tokens, if it is so long that it was encoded by itself
    parts: Parts | None = None  # in place of the text, if a transform has set tokens into it
    images: Sequence[tuple[int, int]] = ()  # ranges of characters, each with a single placeholder


class RecordTokens(NamedTuple):
    ids: np.ndarray
    labels: np.ndarray | None = None
    per_token: Mapping[str, np.ndarray] = MappingProxyType({})  # as in `Encoded`
    per_record: Mapping[str, np.ndarray] = MappingProxyType({})
    images: Sequence[tuple[int, int]] = ()  # the tokens of `RecordText.images`


def text_of(record: Record, kind: Content, encoder: Encoder, reading: Reading) -> RecordText:
    if isinstance(record.get("text"), Spliced):
        return _spliced(record["text"], kind, encoder)
    if kind is Content.TEXT:
        check_text([text := _plain_text(record, "text")], encoder)
        return _document(encoder.marked(text), None, encoder)
    if kind is Content.COMPLETION:
        if (with_messages := conversation.completion_as_messages(record)) is None:
            prompt, completion = (_plain_text(record, name) for name in kind.needed)
            check_prompt(prompt, [completion])
            check_other_columns(record, kind.needed, [prompt, completion])
            return completed(record, prompt, completion, encoder)
        record = with_messages
    return rendered(conversation_of(record, kind), encoder, reading)


def completed(record: Record, prompt: str, completion: str, encoder: Encoder) -> RecordText:
    """Two strings of `record` as one document, of which the second is trained."""
    for name in Content.COMPLETION.optional:
        if not is_empty(record.get(name)):
            names = "instruction: prompt" + (", output: completion" if "completion" in record else "")
            raise BadContent(
                f"a plain 'prompt' has no place for {name!r}. To use the chat template, give its columns "
                f"Alpaca's names, as in `columns: {{{names}}}`."
            )
    check_text([prompt, completion], encoder)
    prompt = encoder.marked(prompt)
    text = prompt + encoder.marked(completion)
    return _document(text, [(len(prompt), len(text))], encoder)


def _document(text: str, trained: Sequence[tuple[int, int]] | None, encoder: Encoder) -> RecordText:
    return RecordText(text, trained, needs_ends=True, pieces=encode_if_long(text, encoder))


def rendered(turns: conversation.Conversation, encoder: Encoder, reading: Reading) -> RecordText:
    check_conversation(turns, encoder)
    if reading.train_on == "last":
        turns = turns._replace(trained=turns.trained[-1:])
    text, trained = encoder.chat_template(with_tools=bool(turns.tools)).render(turns)
    return RecordText(text, trained, needs_ends=False, pieces=encode_if_long(text, encoder))


def _spliced(text: Spliced, kind: Content, encoder: Encoder) -> RecordText:
    if kind is not Content.TEXT:
        raise BadContent(
            f"`preprocess` changed its 'text', but its {kind.needed[0]!r} would be trained instead. Set "
            "`columns: {text: text}`, or remove the transform."
        )
    if 0 <= text.opening < len(text.parts) and isinstance(opening := text.parts[text.opening], str):
        check_control_token(encoder.controls.at_start(opening), encoder)
    return RecordText("", None, needs_ends=True, parts=Parts(text, encoder))


def _plain_text(record: Record, name: str) -> str:
    if isinstance(value := record[name], bytes) and _is_tf_example(value):
        raise BadContent(
            "it is a serialised tf.train.Example, not text. Parse it in your source, or read the files "
            "with `format: tf_example` or `format: tfds`."
        )
    return as_text(name, value)


def _is_tf_example(data: bytes) -> bool:
    r"""Whether `data` is a serialised `Example` or `SequenceExample`, which can pass for UTF-8 text.

    >>> _is_tf_example(b"\n\x10\n\x0e\n\x04text\x12\x06\n\x04\n\x02Hi"), _is_tf_example(b"\nHi")
    (True, False)
    """
    if not data.startswith((b"\n", b"\x12")):  # the tags of its two fields, each a map of names to lists
        return False
    from google.protobuf import empty_pb2, message, unknown_fields

    def fields(serialised: bytes) -> list[tuple[int, bytes]]:
        found = unknown_fields.UnknownFieldSet(empty_pb2.Empty.FromString(serialised))
        return [(field.field_number, field.data) for field in found if isinstance(field.data, bytes)]

    try:
        entries = [fields(entry) for _, features in fields(data) for _, entry in fields(features)]
    except message.DecodeError:
        return False
    return bool(entries) and all(sorted(number for number, _ in entry) == [1, 2] for entry in entries)


def conversation_of(record: Record, kind: Content) -> conversation.Conversation:
    if kind is Content.COMPLETION:
        turns = conversation.from_completion(record)
    elif kind is Content.ALPACA:
        turns = conversation.from_alpaca(record)
        check_prompt(turns.messages[-2]["content"], [turns.messages[-1]["content"]])
    else:
        turns = conversation.from_messages(record, kind.needed[0])
    texts = [message["content"] for message in turns.messages]
    lacks_answer = turns.messages[-1]["role"] != "assistant"
    check_other_columns(record, kind.needed + kind.optional, texts, lacks_answer=lacks_answer)
    return turns


def encode_texts(texts: list[RecordText], encoder: Encoder) -> list[RecordTokens]:
    """Encodes each text whole, as a model's users will, and then what it takes to find the trained tokens."""
    short = iter(
        encoder.encode([text.text for text in texts if not (text.pieces or text.parts)], marked=True)
    )
    spliced = iter(encode_parts([text.parts for text in texts if text.parts], encoder))
    parts = [
        next(spliced) if text.parts else [piece.ids for piece in text.pieces] or [next(short)]
        for text in texts
    ]
    edges = {
        place: _edges(text, parts[place], text.trained)
        for place, text in enumerate(texts)
        if text.trained is not None
    }
    of_images = {
        place: _edges(text, parts[place], text.images) for place, text in enumerate(texts) if text.images
    }
    leads = list(
        dict.fromkeys(lead for one in (*edges.values(), *of_images.values()) for lead in one.leads())
    )
    encoded = dict(zip(leads, (ids.tolist() for ids in encoder.encode(leads, marked=True)), strict=True))

    def encode(lead: str) -> list[int]:
        return encoded[lead] if lead in encoded else encoder.encode([lead], marked=True)[0].tolist()

    def tokens_within(spans: Edges) -> list[tuple[int, int]]:
        found = spans.find(encode)
        return [(start.floor, stop.ceiling) for start, stop in zip(found[0::2], found[1::2], strict=True)]

    results = []
    for place, text in enumerate(texts):
        before, after = _ends(text, parts[place], encoder) if text.needs_ends else ([], [])
        ids, labels = _joined(before, parts[place], after), None
        if place in edges:
            labels = np.full_like(ids, IGNORE)
            for start, stop in tokens_within(edges[place]):
                trained = slice(len(before) + start, len(before) + stop)
                labels[trained] = ids[trained]
            labels[len(ids) - len(after) :] = after
        results.append(
            RecordTokens(ids, labels, images=tokens_within(of_images[place]) if text.images else ())
        )
    return results


def _edges(text: RecordText, parts: list[np.ndarray], spans: Sequence[tuple[int, int]]) -> Edges:
    positions = [at for span in spans for at in span]
    counts = itertools.accumulate(len(piece.ids) for piece in text.pieces)
    known = [(piece.start, count) for piece, count in zip(text.pieces[1:], counts, strict=False)]
    return Edges(text.text, _joined([], parts, []), positions, known)


def _ends(text: RecordText, parts: list[np.ndarray], encoder: Encoder) -> tuple[list[int], list[int]]:
    """The document's start and end, except where the text already spells them."""
    before, after = encoder.document_ends
    if encoder.options.parse_special_tokens:
        # White space may lie outside them, as does the line break after a template's last turn.
        core, last = text.text.strip(), np.concatenate([part[-len(after) :] for part in parts[-len(after) :]])
        if parts[0][: len(before)].tolist() == before or core.startswith("".join(map(alias, before))):
            before = []
        if last[-len(after) :].tolist() == after or core.endswith("".join(map(alias, after))):
            after = []
    return before, after


def _joined(before: list[int], parts: list[np.ndarray], after: list[int]) -> np.ndarray:
    if len(parts) == 1 and not before and not after:
        return parts[0].astype(np.int32, copy=False)
    return np.concatenate([np.array(before, np.int32), *parts, np.array(after, np.int32)], dtype=np.int32)
