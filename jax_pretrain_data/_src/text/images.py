"""Conversations with images, under the `image_tokens` key.

`find_images` takes the images out of a record, in whichever form it stores them, and leaves `IMAGE` where
each belongs. The chat template writes its *marker* there. `text_with_images` replaces each marker with the
image's framing and one *placeholder* token, and after tokenising `with_placeholders` repeats that token.
Under `native`, how often depends on the image's size.
"""

import bisect
import contextlib
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jax_pretrain_data._src.core import checks
from jax_pretrain_data._src.core.counting import running_total
from jax_pretrain_data._src.core.errors import BadContent, quoted, run_error
from jax_pretrain_data._src.core.spec import IGNORE, IMAGE_COUNT, IMAGE_MARKS, IMAGE_SIZES
from jax_pretrain_data._src.image.patches import PATCHES_A_TOKEN, gemma4_grid, size_code
from jax_pretrain_data._src.text.columns import IMAGE_COLUMNS, Columns, Content, Record, candidates, recognise
from jax_pretrain_data._src.text.conversation import IMAGE, WAS_A_PART, completion_as_messages, is_assistants
from jax_pretrain_data._src.text.encoded import RecordTokens
from jax_pretrain_data._src.text.keep_columns import without_kept
from jax_pretrain_data._src.text.options import ContentOptions, ImageTokens
from jax_pretrain_data._src.text.texts import conversation_of, render
from jax_pretrain_data._src.text.tokenizers.encoder import Encoder
from jax_pretrain_data._src.text.tokenizing import RecordText, record_text
from jax_pretrain_data._src.text.values import as_list, as_text, is_empty, is_text

_USUAL_MARKER = "<image>"  # Data sets write it whatever the model.
_IMAGE_TYPES = ("image", "image_url", "input_image")
_OWN_IMAGE_KEYS = ("image", "path", "url", "image_url", "value", "content")
_TEXT_KEYS = ("content", "value", "text")
_MOST_PLACEHOLDERS = 1 << 26  # in one record, which is as many tokens as a text may have

Sizes = Sequence[tuple[int, int]]  # the upright height and width of each of a record's images


class RecordWithImages(NamedTuple):
    record: Record  # with `IMAGE` where each image belongs, and no column of them
    kind: Content
    images: list[Any]  # as they are stored, in order
    is_doubtful: bool  # whether only markers in answers place them, which may just be text


def find_images(record: Record, kinds: list[Content], options: ContentOptions) -> RecordWithImages | None:
    """A record's images and their places, or None unless it is a conversation that may have some."""
    if (keys := options.image_tokens) is None or options.pairs:
        return None
    rest = {name: value for name, value in record.items() if name not in IMAGE_COLUMNS}
    kind = recognise(without_kept(rest, options.keep_columns), kinds)
    listed = _listed_images(record)
    conversation = completion_as_messages(rest) if kind is Content.COMPLETION else rest
    if kind in (Content.IDS, Content.TEXT) or conversation is None:
        if listed:
            raise BadContent(
                f"it has images, but they need a conversation, and its {kind.needed[0]!r} is none. Make it "
                "one, as `preprocess` can, or train without them with `columns: {unused: their_column}`."
            )
        return None
    search = functools.partial(_Finder, conversation, kind, keys.marker or keys.token)
    # A marker is only text where parts place the images, and in an answer unless an image is left for it.
    finder, is_doubtful = search(in_prompts=True), False
    if finder.has_image_parts:
        finder = search()
    elif finder.markers < len(listed):
        everywhere = search(in_prompts=True, in_answers=True)
        if everywhere.markers == len(listed):
            finder, is_doubtful = everywhere, not finder.markers
    if listed and not finder.own and not finder.has_parts and kind in (Content.MESSAGES, Content.COMPLETION):
        finder.put_first(len(listed), finder.record[kind.needed[0]])
    if finder.markers != len(listed):
        raise BadContent(
            f"it has {len(listed):,} images but {finder.markers:,} markers. Write {_USUAL_MARKER} once for "
            "each, or else a part of type 'image' for each."
        )
    left = iter(listed)
    images = [next(left) if image is None else image for image in finder.own]
    return RecordWithImages(finder.record, kind, images, is_doubtful)


def images_of(record: Record | BadContent | None, columns: Columns, options: ContentOptions) -> list[Any]:
    """A record's images, as they are stored. A record that is bad or dropped has none."""
    if record is not None and not isinstance(record, BadContent):
        with contextlib.suppress(BadContent):
            if found := find_images(record, candidates(columns), options):
                return found.images
    return []


def _is_list(value: Any) -> bool:
    """Whether a cell is a list. An array of numbers is one image, unless four axes stack several."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "OSU":
        return True
    return isinstance(value, list | tuple) or getattr(value, "ndim", 0) == 4


def _listed_images(record: Record) -> list[Any]:
    present = [name for name in IMAGE_COLUMNS if not is_empty(record.get(name))]
    if len(present) > 1:
        raise BadContent("it has both 'image' and 'images'. Keep one of the two.")
    if not present:
        return []
    images = list(stored) if _is_list(stored := record[present[0]]) else [stored]
    if any(map(is_empty, images)):
        raise BadContent(f"its {present[0]!r} has an empty entry. Fill it in, or remove the record.")
    return images


class _Finder:
    """Copies a conversation with `IMAGE` at each image's place. What is malformed is left for `read_turns`.

    Args:
        in_prompts: Whether a marker stands for an image in the text of roles other than the assistant.
        in_answers: Whether it does in the assistant's.
    """

    def __init__(
        self,
        record: Record,
        kind: Content,
        marker: str,
        *,
        in_prompts: bool = False,
        in_answers: bool = False,
    ) -> None:
        self._marker, self._in_prompts, self._in_answers = marker, in_prompts, in_answers
        self.own: list[Any] = []  # for each image so far, itself if its part holds it, or else None
        self.has_parts = self.has_image_parts = False
        self.record = dict(record)
        if kind is Content.ALPACA:
            self.record["history"] = list(map(self._in_exchange, as_list("history", record.get("history"))))
            for name in ("instruction", "input", "output"):
                self.record[name] = self._in_text(record.get(name), is_answer=name == "output")
        else:
            self.record |= {name: self._in_messages(name, record[name]) for name in kind.needed}

    @property
    def markers(self) -> int:
        """How many places wait for an image of the record's list."""
        return sum(image is None for image in self.own)

    def _in_exchange(self, pair: Any) -> Any:
        if not isinstance(pair, list):
            return pair
        return [self._in_text(text, is_answer=place > 0) for place, text in enumerate(pair)]

    def _in_text(self, value: Any, *, is_answer: bool) -> Any:
        if not is_text(value) or not (self._in_answers if is_answer else self._in_prompts):
            return value
        text = as_text("content", value).replace(self._marker, IMAGE).replace(_USUAL_MARKER, IMAGE)
        self.own += [None] * text.count(IMAGE)
        return text

    def _in_messages(self, column: str, value: Any) -> list[Any]:
        # Parts may hold the bytes of an image, which `as_list` would take for text.
        is_ready = _is_list(value) and all(isinstance(message, Mapping) for message in value)
        messages = value if is_ready else as_list(column, value)
        return [self._in_message_or_part(message, is_answer=is_assistants(message)) for message in messages]

    def _in_message_or_part(self, keys: Any, *, is_answer: bool) -> Any:
        if not isinstance(keys, Mapping):
            return keys
        name = next((name for name in _TEXT_KEYS if keys.get(name) is not None), None)
        if name is None:
            return keys
        if not _is_list(keys[name]):
            return {**keys, name: self._in_text(keys[name], is_answer=is_answer)}
        self.has_parts = True
        return {**keys, name: [self._in_part(part, is_answer=is_answer) for part in keys[name]]}

    def _in_part(self, part: Any, *, is_answer: bool) -> Any:
        if not isinstance(part, Mapping) or part.get("type") not in _IMAGE_TYPES:
            return self._in_message_or_part(part, is_answer=is_answer)
        self.has_image_parts = True
        own = next((part[key] for key in _OWN_IMAGE_KEYS if not is_empty(part.get(key))), None)
        if isinstance(own, str) and own in (self._marker, _USUAL_MARKER):
            own = None
        if own is None and part.get("index") not in (None, len(self.own)):
            raise BadContent(
                f"its image number {len(self.own)} has the index {quoted(part['index'])}, but parts take the "
                "images in order. Sort them."
            )
        self.own.append(own.get("url", own) if isinstance(own, Mapping) else own)
        return {"type": "text", "text": IMAGE + WAS_A_PART}

    def put_first(self, count: int, messages: list[Any]) -> None:
        """TRL's rule for plain strings: all images go before the first text of the user."""
        for message in messages:
            is_question = isinstance(message, dict) and message.get("role") == "user"
            if is_question and is_text(message.get("content")):
                message["content"] = (IMAGE + WAS_A_PART) * count + as_text("content", message["content"])
                self.own = [None] * count
                return


def text_with_images(found: RecordWithImages, encoder: Encoder, options: ContentOptions) -> RecordText:
    keys, count = options.image_tokens, len(found.images)
    assert keys is not None
    if count * keys.count > _MOST_PLACEHOLDERS:
        raise BadContent(f"its {count:,} images take over {_MOST_PLACEHOLDERS:,} tokens. Split it.")
    if found.is_doubtful:
        checks.report(
            "images_in_answers",
            "its only <image> markers are in answers, where they may be text, and its prompt would have no "
            "image. Write a marker in the prompt, or a part of type 'image', for each image.",
        )
    marker = keys.marker or keys.token
    conversation = conversation_of(found.record, found.kind)._replace(image_marker=marker if count else "")
    text, trained = render(conversation, encoder, options)
    if not count:
        return record_text(text, encoder, trained=trained, needs_ends=False)
    written, framed = map(encoder.controls.aliased, (marker, keys.before + keys.token + keys.after))
    between = text.split(written)
    if len(between) != count + 1:
        raise BadContent(
            f"it has {count:,} images, but the chat template writes {quoted(marker)} {len(between) - 1:,} "
            "times. Move them to turns that may have images, or correct image_tokens.marker."
        )
    starts = (np.cumsum([len(part) + len(written) for part in between[:-1]]) - len(written)).tolist()

    def moved(at: int) -> int:
        return at + (len(framed) - len(written)) * bisect.bisect_left(starts, at)

    trained = [(moved(start), moved(stop)) for start, stop in trained]
    whole = record_text(framed.join(between), encoder, trained=trained, needs_ends=False)
    return whole._replace(images=[(moved(start), moved(start) + len(framed)) for start in starts])


def with_placeholders(
    tokens: RecordTokens, keys: ImageTokens, encoder: Encoder, sizes: Sizes
) -> RecordTokens:
    """Repeats each image's placeholder, and leaves the image's tokens untrained. `native` needs `sizes`."""
    assert tokens.labels is not None
    (places,) = np.nonzero(tokens.ids == _id_of(keys.token, encoder))
    if len(places) != len(tokens.images):
        raise BadContent(
            f"it has {len(tokens.images):,} images, but {quoted(keys.token)} comes {len(places):,} times "
            "among its tokens. Remove it from the text."
        )
    repeats, labels = np.ones(len(tokens.ids), np.int64), tokens.labels.copy()
    grids = [gemma4_grid(*size, keys.count * PATCHES_A_TOKEN) for size in sizes]
    repeats[places] = [math.prod(grid) // PATCHES_A_TOKEN for grid in grids] if keys.native else keys.count
    for start, stop in tokens.images:
        labels[start:stop] = IGNORE
    ids, moved = tokens.ids.repeat(repeats), running_total(repeats)
    spans, runs = moved[np.array(tokens.images)], moved[np.stack([places, places + 1], axis=1)]
    per_token = {IMAGE_MARKS: _marks(len(ids), spans, runs, keys.count)}
    if keys.native:
        per_token[IMAGE_SIZES] = np.zeros(len(ids), np.int32)
        per_token[IMAGE_SIZES][moved[places]] = [size_code(*size) for size in sizes]
    return RecordTokens(
        ids, labels.repeat(repeats), per_token, {IMAGE_COUNT: np.array([len(places)], np.int32)}
    )


def _marks(length: int, spans: np.ndarray, runs: np.ndarray, count: int) -> np.ndarray:
    """A mark for each of a record's tokens, which says what it is to the record's images.

    A mark is 0 in text. Its lowest bit says that no cut may fall before the token. The other bits number the
    placeholders from 1, with `count` numbers for each image. `spans` has each image's tokens with their
    framing, and `runs` its placeholders, which may be fewer than `count`.

    >>> _marks(6, np.array([[1, 5]]), np.array([[2, 4]]), 2).tolist()
    [0, 0, 3, 5, 1, 0]
    """
    marks = np.zeros(length, np.int32)
    for image, (start, stop) in enumerate(runs.tolist()):
        marks[start:stop] = 2 * (image * count + 1 + np.arange(stop - start))
    for start, stop in spans.tolist():
        marks[start + 1 : stop] |= 1
    return marks


@functools.lru_cache(maxsize=1)
def _id_of(token: str, encoder: Encoder) -> int:
    (ids,) = encoder.encode_aliased([encoder.controls.aliased(token)])
    if len(ids) != 1:
        raise run_error(
            f"image_tokens.token: {encoder.options.path} makes {len(ids)} tokens of {quoted(token)}. Name "
            "one of its special tokens."
        )
    return int(ids[0])
