"""Finds the images of a conversation, in whichever form it is stored, and where in its text each belongs."""

import contextlib
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jax_pretrain_data._src.core.errors import BadContent, quoted
from jax_pretrain_data._src.text.columns import IMAGE_COLUMNS, Columns, Content, Record, candidates, recognise
from jax_pretrain_data._src.text.conversation import completion_as_messages
from jax_pretrain_data._src.text.kept import without_kept
from jax_pretrain_data._src.text.messages import IMAGE, WAS_A_PART, is_assistants
from jax_pretrain_data._src.text.reading import Reading
from jax_pretrain_data._src.text.values import as_list, as_text, is_empty, is_text

_USUAL_MARKER = "<image>"  # Data sets write it whatever the model.
_IMAGE_TYPES = ("image", "image_url", "input_image")
_OWN_IMAGE_KEYS = ("image", "path", "url", "image_url", "value", "content")
_TEXT_KEYS = ("content", "value", "text")


class Illustrated(NamedTuple):
    record: Record  # with `IMAGE` where each image belongs, and no column of them
    kind: Content
    images: list[Any]  # as they are stored, in order
    is_doubtful: bool  # whether only markers in answers place them, which may just be text


def find_images(record: Record, kinds: list[Content], reading: Reading) -> Illustrated | None:
    """None unless the record is a conversation that may have images."""
    if reading.image_tokens is None or reading.pairs:
        return None
    rest = {name: value for name, value in record.items() if name not in IMAGE_COLUMNS}
    kind = recognise(without_kept(rest, reading.keep_columns), kinds)
    listed = _listed_images(record)
    conversation = completion_as_messages(rest) if kind is Content.COMPLETION else rest
    if kind in (Content.IDS, Content.TEXT) or conversation is None:
        if listed:
            raise BadContent(
                f"it has images, but they need a conversation, and its {kind.needed[0]!r} is none. Make it "
                "one, as `preprocess` can, or train without them with `columns: {unused: their_column}`."
            )
        return None
    search = functools.partial(
        _Finder, conversation, kind, reading.image_tokens.marker or reading.image_tokens.token
    )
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
    return Illustrated(finder.record, kind, images, is_doubtful)


def images_of(record: Record | BadContent | None, columns: Columns, reading: Reading) -> list[Any]:
    """A record that is bad or dropped has none."""
    if record is not None and not isinstance(record, BadContent):
        with contextlib.suppress(BadContent):
            if found := find_images(record, candidates(columns), reading):
                return found.images
    return []


def _is_list(value: Any) -> bool:
    """An array of numbers is one image, or the bytes of one, unless it has four axes and so stacks images."""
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
    """Goes through a conversation in order. What it does not know is left for `read_turn`.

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
        return [self._in_keys(message, is_answer=is_assistants(message)) for message in messages]

    def _in_keys(self, keys: Any, *, is_answer: bool) -> Any:
        """Those of a message, or of a part."""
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
            return self._in_keys(part, is_answer=is_answer)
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
