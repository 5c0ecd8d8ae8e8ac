"""Finds the trained spans of a plain conversation in its one rendering, without a second one with `marks`.

A *layout* is the gaps that a template writes around the texts of one sequence of roles, as a sample shows
them. If a record's rendering is exactly those gaps and its own texts, but for white space around the texts,
then it is known where each message lies. An answer's spans follow from the two gaps around it, which repeat,
so `SpanFinder` looks at each pair once. Any other record gets None, and is rendered again.

Only samples are learnt from, so no result depends on the records that came before.
"""

import functools
import itertools
import re
from collections.abc import Callable
from typing import NamedTuple

from jax_pretrain_data._src.core import checks
from jax_pretrain_data._src.core.errors import BadContent, ConfigError
from jax_pretrain_data._src.text.chat.marks import Field, Point, is_marked_at_its_ends
from jax_pretrain_data._src.text.chat.sandbox import GENERATION
from jax_pretrain_data._src.text.chat.spans import Rendering, SpanFinder, text_and_blocks
from jax_pretrain_data._src.text.controls import SECRET
from jax_pretrain_data._src.text.conversation import Conversation, Message
from jax_pretrain_data._src.text.encoded import Span

_LAYOUTS_KEPT, _TURNS_KEPT = 256, 8192
_PROBE = re.compile(rf"{SECRET}p(\d+)p")


class _Layout(NamedTuple):
    gaps: list[str]  # before each text and after the last, with `GENERATION`, and stripped of white space
    shifts: list[int]  # for each text, how many characters of `GENERATION` come before it


class _Turn(NamedTuple):
    """What is trained of an answer. Positions count from its text, as if that were one character long."""

    spans: list[Span]
    ending: str | None  # all that follows the text, if the last answer had to be given its end token
    findings: checks.Findings


class Layouts:
    """The layouts of one template. `render` gives the text of some messages, with `GENERATION`."""

    def __init__(self, render: Callable[[list[Message]], str], finder: SpanFinder) -> None:
        self._render, self._finder = render, finder
        self._layout = functools.lru_cache(_LAYOUTS_KEPT)(self._learn_layout)
        self._turn = functools.lru_cache(_TURNS_KEPT)(self._learn_turn)

    def trained(self, conversation: Conversation, rendered: str, text: str) -> tuple[str, list[Span]] | None:
        """What `SpanFinder.trained` gives, or None. `text` is `rendered` without `GENERATION`."""
        messages = conversation.messages
        if conversation.tools or max(map(len, messages)) > 2:
            return None
        contents = [message["content"] for message in messages]
        cores, roles = list(map(str.strip, contents)), tuple([message["role"] for message in messages])
        if not all(map(is_marked_at_its_ends, cores)) or not (layout := self._layout(roles)):
            return None
        gaps, starts, at = [], [], 0
        for core, gap in zip(cores, layout.gaps, strict=False):
            if (start := rendered.find(core, at + len(gap))) < 0:
                return None
            gaps.append(rendered[at:start])
            starts.append(start)
            at = start + len(core)
        gaps.append(rendered[at:])
        if list(map(str.strip, gaps)) != layout.gaps:
            return None

        spans, findings, around = [], checks.Findings(), (None, *roles, None)
        are_all = len(conversation.trained) == roles.count("assistant")
        for place in conversation.trained:
            earlier = contents[place - 1] if place else ""
            space = earlier[len(earlier.rstrip()) :]
            turn = self._turn(around[place], space, gaps[place], gaps[place + 1], around[place + 2], are_all)
            if turn is None:
                return None
            start = starts[place] - layout.shifts[place]
            last = start + len(cores[place]) - 1
            for first, stop in turn.spans:
                spans.append((first + (last if first > 0 else start), stop + (last if stop > 0 else start)))
            if turn.ending:
                text = text[: last + 1] + turn.ending
            findings |= turn.findings
        for check, problem in findings.items():
            checks.report(check, problem)
        return text, spans

    def _learn_layout(self, roles: tuple[str, ...]) -> _Layout | None:
        """None unless the template writes each text once and in order, and no answer shares a gap."""
        if ("assistant", "assistant") in itertools.pairwise(roles):
            return None
        sample = [{"role": role, "content": f"{SECRET}p{place}p"} for place, role in enumerate(roles)]
        try:
            split = _PROBE.split(self._render(sample))
        except (BadContent, ConfigError):  # The limits on a rendering are lower for so short a sample.
            return None
        edges = list(itertools.accumulate(gap.count(GENERATION) for gap in split[:-1:2]))
        if split[1::2] != [str(place) for place in range(len(roles))]:
            return None
        if any(count % 2 for count, role in zip(edges, roles, strict=True) if role != "assistant"):
            return None  # A generation block reaches beyond its answer's gaps.
        return _Layout([gap.strip() for gap in split[::2]], [count * len(GENERATION) for count in edges])

    def _learn_turn(
        self, before: str | None, space: str, opening: str, closing: str, after: str | None, are_all: bool
    ) -> _Turn | None:
        """An answer between texts of the roles `before`, which ends in `space`, and `after`.

        It is None if the finder cannot tell, since the record may be refused for another cause first.
        """
        lead = ("." if before else "") + opening
        text, blocks = text_and_blocks(f"{lead}.{closing}{'.' if after else ''}")
        start, own = len(lead.replace(GENERATION, "")), Field(1, "content", ".")
        points = [Point(start, own), Point(start + 1, own)]
        if before:
            points.insert(0, Point(1, Field(0, "content", "." + space)))
        if after:
            points.append(Point(len(text) - 1, Field(2, "content", ".")))
        rendering = Rendering(text, [before or "", "assistant", after or ""], points, blocks)
        with checks.holding() as findings:
            try:
                ended, spans = self._finder.trained(rendering, {1}, are_all=are_all)
            except BadContent:
                return None
        spans = [(first - start, stop - start) for first, stop in spans]
        return _Turn(spans, None if ended == text else ended[start + 1 :], findings)
