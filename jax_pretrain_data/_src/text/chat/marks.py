"""Finds where a template writes each message, by rendering a copy whose texts carry *marks*.

A mark is a numbered word of letters and digits, which quoting and escaping leave alone. One stands at each
end of a text, inside any white space and tags, since templates trim those or look for them. Taking the marks
out of the rendering gives the real text again, and a `Point` for each.
"""

import bisect
import itertools
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax_pretrain_data._src.text.controls import ALIAS, SECRET
from jax_pretrain_data._src.text.conversation import REASONING, Message

_MARK = re.compile(rf"{SECRET}x(\d+)x")
_OPENING_TAGS = re.compile(r"(?:<[^<>\s]*>\s*)+")
_LONGEST_TAG = 64
_CLOSING_TAG = re.compile(r"</\w+>\Z")


class Field(NamedTuple):
    """A text of a message."""

    place: int  # of its message
    kind: str  # "content", "reasoning", "name" (of a call), "argument", or the "start" of an answer
    text: str


class Point(NamedTuple):
    """A position in a rendering that lies in, or at an end of, a field's text."""

    at: int
    field: Field


class Marked:
    """A copy of some messages with marks."""

    def __init__(self, messages: Sequence[Message], *, mark_blanks: bool = True) -> None:
        """Without `mark_blanks`, blank content is marked only where nothing else shows an answer."""
        self._fields: list[Field] = []  # by the number of the mark
        self._expected: dict[int, Field] = {}  # what is left out if the mark of that number is
        self._mark_blanks = mark_blanks
        self.messages = [self._message(place, message) for place, message in enumerate(messages)]

    def find(self, rendering: str) -> tuple[str, list[Point], list[Field]]:
        """A rendering of `self.messages` without its marks, their points, and the fields that it lacks."""
        split = _MARK.split(rendering)
        texts, points, seen = split[0::2], [], set()
        for at, number in zip(itertools.accumulate(map(len, texts)), map(int, split[1::2]), strict=False):
            field = self._fields[number]
            if field.kind != "name" or number not in seen:  # A result's header may repeat its call's name.
                points.append(Point(at, field))
            seen.add(number)
        return "".join(texts), points, [field for mark, field in self._expected.items() if mark not in seen]

    def _mark(self, field: Field) -> str:
        self._fields.append(field)
        return f"{SECRET}x{len(self._fields) - 1}x"

    def _end_mark(self, field: Field) -> str:
        self._expected[len(self._fields)] = field
        return self._mark(field)

    def _message(self, place: int, message: Message) -> Message:
        marked = message | {"content": self._content(place, message)}
        if len(message) == 2:
            return marked
        thoughts = {name: text for name in REASONING if isinstance(text := message.get(name), str)}
        with_marks = {
            text: self._around(place, "reasoning", text)
            for text in dict.fromkeys(thoughts.values())
            if text.strip()
        }
        marked.update({name: with_marks.get(text, text) for name, text in thoughts.items()})
        if "tool_calls" in message:
            marked["tool_calls"] = [self._call(place, call) for call in message["tool_calls"]]
        return marked

    def _content(self, place: int, message: Message) -> str:
        content = message["content"]
        if message["role"] != "assistant":
            if content.strip() or self._mark_blanks:
                return self._around(place, "content", content, inside_tags=True)
            return content
        # Templates part the reasoning from the answer at this tag, and may then drop it.
        thought, tag, answer = content.rpartition("</think>")
        if tag and thought.rpartition("<think>")[2].strip():
            thought = self._around(place, "reasoning", thought)
        is_shown_otherwise = "tool_calls" in message or (message.get(REASONING[0]) and not self._mark_blanks)
        if answer.strip() or not is_shown_otherwise:
            if answer.strip():  # Other templates cut off reasoning at tags of their own.
                self._expected[len(self._fields)] = Field(place, "start", answer)
            answer = self._around(place, "content", answer)
        return thought + tag + answer

    def _around(self, place: int, kind: str, text: str, *, inside_tags: bool = False) -> str:
        field = Field(place, kind, text)
        start, stop = _core(text, inside_tags=inside_tags)
        return f"{text[:start]}{self._mark(field)}{text[start:stop]}{self._end_mark(field)}{text[stop:]}"

    def _call(self, place: int, call: dict[str, Any]) -> dict[str, Any]:
        name = call["function"]["name"]
        name += self._end_mark(Field(place, "name", name))
        arguments = self._arguments(place, call["function"]["arguments"])
        return call | {"function": {"name": name, "arguments": arguments}}

    def _arguments(self, place: int, value: Any) -> Any:
        """Marks the texts of a call's arguments, so that nothing they spell can pass for the turn's end."""
        if isinstance(value, dict):
            return {key: self._arguments(place, item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._arguments(place, item) for item in value]
        if isinstance(value, str) and (stop := len(value.rstrip())):
            return value[:stop] + self._end_mark(Field(place, "argument", value)) + value[stop:]
        return value


def is_marked_at_its_ends(core: str) -> bool:
    """Whether a stripped content surely gets one mark before it, one after it, and no other."""
    return core != "" and core[0] != "<" and core[-1] != ">" and "</think>" not in core


def _core(text: str, *, inside_tags: bool) -> tuple[int, int]:
    """Where marks go: inside white space, after opening tags, and with `inside_tags` before a closing one."""
    stop = len(text.rstrip())
    start = min(stop, len(text) - len(text.lstrip()))
    first, last = start, stop
    if opening := _OPENING_TAGS.match(text, start):
        first = opening.end()
    if inside_tags and text.endswith(">", 0, stop):
        closing = _CLOSING_TAG.search(text, max(0, stop - _LONGEST_TAG), stop)
        last = len(text[: closing.start()].rstrip()) if closing else stop
    return (first, last) if first < last else (start, stop)


def moved(points: list[Point], source: str, target: str) -> list[Point] | None:
    """`points` of `source` as points of `target`, for a template that wrote otherwise because of marks.

    The two are compared between control tokens. Each such stretch may differ in one place, which may
    touch one message. Otherwise the result is None.
    """
    if ALIAS.findall(source) == ALIAS.findall(target):
        sources, targets = _stretches(source), _stretches(target)
    else:
        sources, targets = [(0, len(source))], [(0, len(target))]
    positions, result = [point.at for point in points], []
    for (start, stop), (new_start, new_stop) in zip(sources, targets, strict=True):
        old, new = source[start:stop], target[new_start:new_stop]
        head = _shared_length(old, new)
        tail = _shared_length(old[head:][::-1], new[head:][::-1])
        touched = set()
        for at, field in points[bisect.bisect_left(positions, start) : bisect.bisect(positions, stop)]:
            if at <= start + head:
                result.append(Point(new_start + at - start, field))
            elif at >= stop - tail:
                result.append(Point(new_stop - (stop - at), field))
            else:
                touched.add(field.place)
                result.append(Point(new_stop - tail, field))
        if len(touched) > 1:
            return None
    return result


def _stretches(text: str) -> list[tuple[int, int]]:
    edges = [0, *(edge for found in ALIAS.finditer(text) for edge in found.span()), len(text)]
    return list(zip(edges[0::2], edges[1::2], strict=True))


def _shared_length(old: str, new: str) -> int:
    """How many characters the two texts start with in common."""
    return bisect.bisect(range(len(old)), False, key=lambda last: not new.startswith(old[: last + 1]))
