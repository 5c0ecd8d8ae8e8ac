"""Turns the places of a conversation's messages in its rendering into the spans that are trained.

Whatever the template, the spans hold all that it wrote of each trained answer, and no text or header of any
other message. An answer's ends are found in the gaps around it (see `boundaries`). A template's own
`{% generation %}` blocks decide only what that rule leaves open.

A *point* is a position at either end of one text of a message: its content, its reasoning, or a call's name
or argument. A *gap* is what the template wrote between the points of two messages. Here `^` marks the points:

    Hi<|end|><|assistant|><think>Hello<|end|><|user|>Bye
      ^                          ^    ^              ^
      |                   |      |           |       |
      room.start   header_end    start.answer stop   room.stop

`Gaps` knows the template's gaps and special tokens from samples. From those, `Openings` finds `header_end`
and `start.answer`, which follows any text that the generation prompt supplies, and `Endings` finds `stop`.
"""

import bisect
import itertools
import math
import operator
from collections.abc import Collection, Sequence
from typing import NamedTuple

from jax_pretrain_data._src.core import checks
from jax_pretrain_data._src.core.errors import BadContent
from jax_pretrain_data._src.text.chat.boundaries import Endings, Gaps, Openings, Start, ends_in_token
from jax_pretrain_data._src.text.chat.marks import Point
from jax_pretrain_data._src.text.chat.sandbox import GENERATION
from jax_pretrain_data._src.text.encoded import Span


class Rendering(NamedTuple):
    """A rendered conversation, with the points at which its messages lie."""

    text: str  # with aliases for control tokens
    roles: Sequence[str]  # of its messages
    points: list[Point]
    blocks: list[Span]  # the template's generation blocks


class _Run(NamedTuple):
    """Points of one message with none of another between them. A template may put results in an answer."""

    place: int
    role: str
    points: list[Point]

    @property
    def is_call(self) -> bool:
        return self.points[-1].field.kind in ("name", "argument")


class _Answer(NamedTuple):
    """A run of the assistant's, with its start and stop if the gaps around it tell them."""

    run: _Run
    room: range  # between its neighbours' texts
    start: Start | None
    stop: int | None
    next_role: str | None


def text_and_blocks(rendered: str) -> tuple[str, list[Span]]:
    """A rendering without `GENERATION`, and the template's generation blocks in it."""
    runs = rendered.split(GENERATION)
    edges = list(itertools.accumulate(map(len, runs[:-1])))
    return "".join(runs), list(zip(edges[0::2], edges[1::2], strict=False))


def cannot_tell() -> BadContent:
    return BadContent(
        "in what the chat template makes of it, the assistant's text cannot be told from the rest. "
        "Set tokenizer.chat_template to a copy with {% generation %} and {% endgeneration %} around it."
    )


class SpanFinder:
    """Finds the trained spans in the renderings of one template."""

    def __init__(self, gaps: Gaps) -> None:
        self._gaps, self._openings = gaps, Openings(gaps)
        self.endings = Endings(gaps, self._openings)

    def trained(
        self, rendering: Rendering, places: Collection[int], *, are_all: bool
    ) -> tuple[str, list[Span]]:
        """The text with the spans of the answers at `places`. The last gets the end token that it lacks.

        Args:
            are_all: Whether every answer of the conversation is trained. Generation blocks are written for
                that. For fewer answers, they only stand in for the gaps.
        """
        answers = [answer for answer in self._answers(rendering) if answer.run.place in places]
        if len({answer.run.place for answer in answers}) < len(places):
            raise cannot_tell()
        text, spans = rendering.text, []
        for answer in answers:
            *earlier, (start, stop) = self._of_answer(rendering, answer, prefers_blocks=are_all)
            if answer.next_role is None and (token := self.endings.unwritten(is_call=answer.run.is_call)):
                text, stop = text[:stop] + token + text[stop:], stop + len(token)
            has_ending = text[answer.run.points[-1].at : stop].strip() or ends_in_token(text, stop)
            if not has_ending and answer.next_role != "assistant":
                checks.report(
                    "endless_answers",
                    "the chat template writes no end token after its answer, so a model would not learn to "
                    "stop. Set tokenizer.chat_template to a copy that writes {{ eos_token }} there.",
                )
            spans += [span for span in (*earlier, (start, stop)) if span[0] < span[1]]
        return text, spans

    def _of_answer(self, rendering: Rendering, answer: _Answer, *, prefers_blocks: bool) -> list[Span]:
        start, stop = answer.start, answer.stop
        wants_blocks = rendering.blocks and (prefers_blocks or start is None or stop is None)
        if wants_blocks and (blocks := self._from_blocks(rendering, answer)):
            return blocks
        if start is None or stop is None:
            raise cannot_tell()
        return [(start.answer, stop)]

    def _answers(self, rendering: Rendering) -> list[_Answer]:
        runs = [
            _Run(place, rendering.roles[place], list(points))
            for place, points in itertools.groupby(rendering.points, operator.attrgetter("field.place"))
        ]
        answers: list[_Answer] = []
        for before, run, after in zip([None, *runs], runs, [*runs[1:], None], strict=False):
            if run.role != "assistant":
                continue
            if before and before.role in ("user", "assistant") and before.place > run.place:
                raise cannot_tell()  # The template has changed the order.
            opening = range(before.points[-1].at if before else 0, run.points[0].at)
            closing = range(run.points[-1].at, after.points[0].at if after else len(rendering.text))
            if before and before.role == "assistant":
                start = self._start_after_answer(rendering.text, opening, answers[-1].stop)
            else:
                start = self._start(rendering.text, opening, before)
            next_role = after.role if after else None
            stop = self.endings.stop(rendering.text, closing, next_role, is_call=run.is_call)
            answers.append(_Answer(run, range(opening.start, closing.stop), start, stop, next_role))
        return answers

    def _start(self, text: str, gap: range, before: _Run | None) -> Start | None:
        if before is None:
            return self._openings.start(text, gap, None)
        # White space that ends the earlier text could pass for a header, if the template has kept it.
        earlier = before.points[-1].field.text
        space = earlier[len(earlier.rstrip()) :]
        start = None
        if space and text.startswith(space, gap.start, gap.stop):
            start = self._openings.start(text, range(gap.start + len(space), gap.stop), before.role)
        return start or self._openings.start(text, gap, before.role)

    def _start_after_answer(self, text: str, gap: range, earlier_stop: int | None) -> Start | None:
        """The start of an answer that follows another. Some templates write no header between the two."""
        start = self._openings.start(text, gap, "assistant")
        if earlier_stop is None or (start and start.header_end > earlier_stop):
            return start
        at = self.endings.past_white_space(text, range(earlier_stop, gap.stop))
        return Start(at, at)

    def _from_blocks(self, rendering: Rendering, answer: _Answer) -> list[Span]:
        """The answer's blocks, cut to its turn. There are none unless they hold all of its texts."""
        text, blocks = rendering.text, _blocks_of(answer, rendering.blocks)
        if not all(_holds(blocks, point.at) for point in answer.run.points):
            return []
        first, last = blocks[0][0], self._blocks_stop(text, blocks[-1], answer)
        if answer.start:
            header = text[max(first, answer.room.start) : answer.start.header_end]
            if first < answer.room.start or self._gaps.think_tag.sub("", header).strip():
                first = answer.start.answer
        if first < answer.room.start or last > answer.room.stop:
            raise cannot_tell()
        blocks[-1] = (blocks[-1][0], last)
        return [(max(start, first), _without_idle_space(text, min(stop, last))) for start, stop in blocks]

    def _blocks_stop(self, text: str, last_block: Span, answer: _Answer) -> int:
        stop = _without_idle_space(text, last_block[1])
        if answer.stop is None or answer.stop == stop:
            return stop
        # Phi's blocks also hold the end token that follows the last turn's own.
        beyond = text[answer.stop : stop].strip()
        if answer.next_role is None and beyond and beyond == self._gaps.eos:
            return stop
        return answer.stop if ends_in_token(text, answer.stop) else min(stop, answer.stop)


def _blocks_of(answer: _Answer, blocks: list[Span]) -> list[Span]:
    """The blocks that hold a text of the answer, or lie in its turn and hold no text at all."""
    first, last = answer.run.points[0].at, answer.run.points[-1].at
    turn_start = answer.start.header_end if answer.start else answer.room.start
    turn_stop = answer.room.stop
    if answer.next_role == "assistant" and answer.stop is not None:
        turn_stop = answer.stop
    low = bisect.bisect_left(blocks, answer.room.start, key=operator.itemgetter(1))
    high = bisect.bisect(blocks, (answer.room.stop, math.inf))
    own = []
    for start, stop in blocks[low:high]:
        is_in_room = answer.room.start <= start and stop <= answer.room.stop
        is_in_turn = turn_start < stop and start < min(stop, turn_stop)
        if (start <= last and first <= stop) or (is_in_room and is_in_turn):
            own.append((start, stop))
    return own


def _holds(blocks: list[Span], at: int) -> bool:
    place = bisect.bisect(blocks, (at, math.inf))
    return place > 0 and at <= blocks[place - 1][1]


def _without_idle_space(text: str, stop: int) -> int:
    """`stop`, moved before any white space after the token that ends a turn, which no model generates."""
    end = stop
    while end > 0 and text[end - 1].isspace():
        end -= 1
    return end if end < stop and ends_in_token(text, end) else stop
