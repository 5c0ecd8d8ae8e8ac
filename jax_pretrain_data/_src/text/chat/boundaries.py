r"""Learns from samples where a template starts and stops an answer.

A *gap* is what a template writes between the texts of two messages. ChatML has these two around an answer,
where the brackets hold what is trained:

    question<|im_end|>\n<|im_start|>assistant\n[answer<|im_end|>]\n<|im_start|>user\nquestion
            '----------- header --------------'       '- closing -''-- following ---'

`Gaps` reads gaps off small sample conversations. From those, `Openings` and `Endings` learn patterns, once
for each template, and then search the gaps of real conversations for them.
"""

import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jax_pretrain_data._src.core.errors import BadContent
from jax_pretrain_data._src.text.chat.adapter import (
    ANSWER,
    QUESTION,
    REASONED_ANSWER,
    RESULT,
    SAMPLE_NAME,
    SYSTEM,
    Adapter,
    sample_call,
)
from jax_pretrain_data._src.text.chat.marks import Marked
from jax_pretrain_data._src.text.chat.sandbox import GENERATION
from jax_pretrain_data._src.text.controls import ALIAS_START, Controls
from jax_pretrain_data._src.text.conversation import Conversation, Message

_TOKEN = re.compile(rf"{ALIAS_START}\d+>")
_LONGEST_TOKEN = len(f"{ALIAS_START}{2**31}>")
_ATOM = re.compile(rf"{_TOKEN.pattern}|<[^<>\s]*>|\[[^\[\]<>\s]*\]|\w+|.", re.DOTALL)
_TAG = re.compile(r"<[^<>\s]+>\s*")
_FINAL_TOKENS = re.compile(rf"(?:{_TOKEN.pattern}\s*)*{_TOKEN.pattern}\Z")
_LONGEST_HEADER = 32  # atoms that are looked for; more would only add the sample's own tools

# Samples: what precedes an answer, by its last role; the kinds of answer; and what follows one, by its role.
_BEFORE: dict[str, list[Message]] = {
    "system": [SYSTEM],
    "user": [QUESTION],
    "tool": [QUESTION, sample_call(), RESULT],
}
_ANSWERS: list[list[Message]] = [[ANSWER], [REASONED_ANSWER], [sample_call()], [ANSWER, QUESTION, ANSWER]]
_NEXT = {"system": SYSTEM, "user": QUESTION, "tool": RESULT, "assistant": ANSWER}


class Gaps:
    """The gaps of sample conversations, with aliases for control tokens."""

    def __init__(self, adapter: Adapter, controls: Controls, eos_token: str) -> None:
        self._adapter, self._controls, self.eos = adapter, controls, controls.aliased(eos_token)
        self.think_tag = re.compile(controls.aliased("<think>|</think>"))
        self._known: dict[str, str | None] = {}

    def between(self, before: list[Message], after: list[Message], *, prompt: bool = False) -> str | None:
        """What follows the last text of `before`, up to the first of `after` or the end.

        The gap is None if the template refuses the sample, or does not write the two side by side.
        """
        key = repr((before, after, prompt))
        if key not in self._known:
            self._known[key] = self._render_gap(before, after, prompt)
        return self._known[key]

    def _render_gap(self, before: list[Message], after: list[Message], prompt: bool) -> str | None:
        start = self._adapter.sample_start if before and before[0] is not SYSTEM else []
        sample = Conversation([*start, *before, *after], self._adapter.sample_tools, [], {})
        messages, tools, *_ = self._adapter.adapted(sample)
        marked, first_after = Marked(messages), len(messages) - len(after)
        try:
            rendering = self._adapter.render(marked.messages, tools, prompt=prompt)
        except BadContent:
            return None
        text, points, _ = marked.find(self._controls.aliased(rendering).replace(GENERATION, ""))
        starts = [at for at, field in points if field.place == first_after - 1] if first_after else [0]
        stops = [at for at, field in points if field.place == first_after] if after else [len(text)]
        if not starts or not stops or starts[-1] > stops[0]:
            return None
        if any(starts[-1] < point.at < stops[0] for point in points):
            return None
        return text[starts[-1] : stops[0]]

    @functools.cached_property
    def trailer(self) -> str:
        """What the template writes after the last turn and no other, such as a prompt for one more."""
        last, inner = (self.between([QUESTION, ANSWER], more) or "" for more in ([], [QUESTION]))
        if inner.startswith(last.rstrip()):
            return ""
        common = _shared_start(last, inner)
        first_token = _TOKEN.match(inner.lstrip())
        for token in (self.eos, first_token and first_token[0]):
            if token and token in common:
                return last.partition(token)[2]
        rest = last[len(common) :].strip()
        if rest == self.eos or not re.search(_pattern_of(rest), self.between([QUESTION], [ANSWER]) or ""):
            return ""
        # It is a prompt, which may begin as the user's header does. A first answer shows how it begins.
        first = self.between([], [ANSWER]) or ""
        header = _shared_end(last.rstrip(), first.rstrip())
        if header == last.rstrip() and header != first.rstrip():
            # A system message precedes it, and ends as an answer does.
            header = "".join(_atoms(header)[1:])
        return last[last.rindex(header.lstrip()) :] if rest in header else last[len(common) :]


def _atoms(text: str) -> list[str]:
    """The units in which gaps are compared, since different tags, and different aliases, begin alike.

    >>> _atoms("<think>so on")
    ['<think>', 'so', ' ', 'on']
    """
    return _ATOM.findall(text)


def _shared_start(first: str, second: str) -> str:
    """The atoms with which both texts start."""
    pairs = zip(_atoms(first), _atoms(second), strict=False)
    return "".join(atom for atom, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))


def _shared_end(first: str, second: str) -> str:
    """The atoms at the end of `first` with which `second` ends too, but for their numbers."""
    length = 0
    for mine, theirs in zip(reversed(_atoms(first)), reversed(_atoms(second)), strict=False):
        if mine != theirs and not (mine.isdigit() and theirs.isdigit()):
            break
        length += len(mine)
    return first[len(first) - length :]


def _pattern_of(text: str) -> str:
    """A pattern for a sample's text, in which any name may replace the sample's, and any number a turn's."""
    runs = []
    for run in re.split(f"({_TOKEN.pattern})", text):
        escaped = re.escape(run)
        if not _TOKEN.fullmatch(run):
            escaped = re.sub(r"\d+", r"\\d+", escaped).replace(SAMPLE_NAME, ".{0,200}?")
        runs.append(escaped)
    return "".join(runs)


def ends_in_token(text: str, stop: int) -> bool:
    """Whether `text[:stop]` ends in a control token."""
    start = text.rfind(ALIAS_START, max(0, stop - _LONGEST_TOKEN), stop)
    return start >= 0 and _TOKEN.fullmatch(text, start, stop) is not None


# Where an answer starts


class Start(NamedTuple):
    """Where an answer starts in a rendering."""

    header_end: int
    answer: int  # after any prefill


class _Header(NamedTuple):
    text: str
    prefill: Sequence[str]  # as atoms
    pattern: re.Pattern[str]

    def find(self, text: str, gap: range) -> Start | None:
        if not (found := self.pattern.search(text, gap.start, gap.stop)):
            return None
        at = found.end()
        for atom in self.prefill:
            if not text.startswith(atom, at, gap.stop):
                break
            at += len(atom)
        return Start(found.end(), at)


def _header(text: str, prefill: Sequence[str] = ()) -> _Header:
    return _Header(text, prefill, re.compile(_pattern_of(text)))


class _Prompt(NamedTuple):
    headers: Sequence[_Header] = ()  # the whole one, then ever shorter ends of it that no question has
    cue: _Header | None = None


class Openings:
    """Finds where an answer starts in the gap before it: where the generation prompt would have ended.

    That prompt is a header, which every answer has, and perhaps a *prefill* such as `<think>`, which only
    some have. Its *cue* is the part that `add_generation_prompt` adds to the earlier turn.
    """

    def __init__(self, gaps: Gaps) -> None:
        self._gaps = gaps
        self._prompt = functools.cache(self._learn_prompt)

    def start(self, text: str, gap: range, after: str | None) -> Start | None:
        """The start of the answer after `gap`. `after` is the role whose text precedes it, if any."""
        for header in self._headers(after):
            if start := header.find(text, gap):
                return start if after == "user" else self._past_cue(text, start, gap)
        return None

    def starts_with_cue(self, text: str) -> bool:
        cue = self._prompt("user").cue
        return cue is not None and cue.pattern.match(text) is not None

    def _past_cue(self, text: str, start: Start, gap: range) -> Start:
        """Moves `start` past the usual cue, which a template may write where its prompt has none."""
        cue = self._prompt("user").cue
        if cue and self.starts_with_cue(text[start.answer : gap.stop].lstrip()):
            return cue.find(text, range(start.answer, gap.stop)) or start
        return start

    def _headers(self, after: str | None) -> Iterator[_Header]:
        """The headers to look for, the likeliest first."""
        if after is None:
            yield from self._first_headers
        elif after == "user":
            yield from self._prompt("user").headers
            yield from self._later_calls
        else:
            if after != "assistant":
                yield from self._prompt(after).headers
            yield from self._usual_headers

    @functools.cached_property
    def _usual_headers(self) -> list[_Header]:
        return [header for header in self._prompt("user").headers if header.text.strip()]

    @functools.cached_property
    def _later_calls(self) -> list[_Header]:
        """The start of a call without a header. DeepSeek-R1's template gives only the first call one."""
        gap = self._gaps.between([*_BEFORE["tool"], ANSWER, QUESTION], [sample_call()])
        if not gap or self._gaps.between([QUESTION], []) != "":
            return []
        return [_Header("", (), re.compile(f"(?={_pattern_of(gap)})"))]

    @functools.cached_property
    def _first_headers(self) -> list[_Header]:
        """Headers of an answer that opens a conversation. All before its text counts as a prefill."""
        if (plain := self._gaps.between([], [ANSWER])) is None:
            return self._usual_headers
        headers = []
        for header in [*self._usual_headers, _header(functools.reduce(_shared_start, self._answer_gaps([])))]:
            if found := header.pattern.search(plain):
                headers.append(header._replace(prefill=_atoms(plain[found.end() :])))
        return headers

    def _answer_gaps(self, before: list[Message]) -> list[str]:
        return [gap for answer in _ANSWERS if (gap := self._gaps.between(before, answer)) is not None]

    def _learn_prompt(self, after: str) -> _Prompt:
        before = _BEFORE[after]
        gaps = self._answer_gaps(before)
        if not gaps or (halves := self._split_prompt(after, functools.reduce(_shared_start, gaps))) is None:
            return _Prompt()
        settled, cue = map(_atoms, halves)
        prompt = settled + cue
        if (bounds := _header_bounds(prompt, len(settled), gaps)) is None:
            return _Prompt()
        first, last = bounds
        whole = "".join(prompt[first:last])
        starts = [i for i in range(first + 1, last) if i == len(settled) or _TOKEN.fullmatch(prompt[i])]
        before_question = self._gaps.between([QUESTION, ANSWER], [QUESTION]) or ""
        ends = [end for i in starts if (end := "".join(prompt[i:last])).strip() not in before_question]
        headers = [_header(text, prompt[last:]) for text in (whole, *self._named(before, whole), *ends)]
        cue_text = "".join(prompt[len(settled) : last]).lstrip()
        return _Prompt(headers, _header(cue_text, prompt[last:]) if cue_text else None)

    def _split_prompt(self, after: str, common: str) -> tuple[str, str] | None:
        """The generation prompt's gap, as the earlier turn's end and the cue. Answers start with `common`."""
        prompt = self._gaps.between(_BEFORE[after], [], prompt=True)
        settled = self._gaps.between(_BEFORE[after], [])
        if prompt is None:
            return (common, "") if after == "user" else None
        written = _shared_start(prompt, common)
        if prompt != settled:
            end = len(_shared_start(prompt, settled or ""))
        elif (trailer := self._gaps.trailer.strip()) and trailer in written:  # It always prompts.
            end = written.rindex(trailer)
        elif common[len(written) :].strip() and self._ignores_prompt:
            prompt, end = common, len(written)
        else:
            end = len(prompt)
        return prompt[:end], prompt[end:]

    @property
    def _ignores_prompt(self) -> bool:
        return self._gaps.between([QUESTION], [], prompt=True) == self._gaps.between([QUESTION], [])

    def _named(self, before: list[Message], header: str) -> list[str]:
        """The header of an answer that has a `name`, if the template writes that."""
        plain = self._gaps.between(before, [ANSWER])
        named = self._gaps.between(before, [ANSWER | {"name": SAMPLE_NAME}])
        if not header or plain is None or named is None or named == plain:
            return []
        return [named.removesuffix(plain.partition(header)[2])]


def _header_bounds(prompt: list[str], cue_start: int, gaps: list[str]) -> tuple[int, int] | None:
    """The stretch of a prompt's atoms that all `gaps` hold: at the cue, or else as late as it can be."""

    def is_in_all(first: int, last: int) -> bool:
        stretch = "".join(prompt[first:last])
        return all(stretch in gap for gap in gaps)

    for first in range(cue_start, -1, -1):
        last = first
        while last < len(prompt) and is_in_all(first, last + 1):
            last += 1
        if "".join(prompt[first:last]).strip():
            while first > max(0, last - _LONGEST_HEADER) and is_in_all(first - 1, last):
                first -= 1
            return first, last
    # Answers have no header, unless the template writes something that its prompt does not show.
    if "".join(prompt[:cue_start]).strip() or (prompt[cue_start:] and all(gap.strip() for gap in gaps)):
        return None
    return 0, last


# Where an answer stops


class _Boundary(NamedTuple):
    closing: str  # the rest of the answer's turn
    following: str  # the start of the next


class Endings:
    """Finds where an answer stops in the gap after it: at the end of the token that ends its turn."""

    def __init__(self, gaps: Gaps, openings: Openings) -> None:
        self._gaps, self._openings = gaps, openings
        self._boundary = functools.cache(self._learn_boundary)
        self._patterns = functools.cache(self._learn_patterns)

    def stop(self, text: str, gap: range, before: str | None, *, is_call: bool) -> int | None:
        """The stop of the answer before `gap`. `before` is the role whose text follows it, if any does."""
        for pattern in self._patterns(is_call, before):
            if found := pattern.search(text, gap.start, gap.stop):
                return found.end()
        # Which token it is may depend on more than the samples show.
        found = self._any_final_token.search(text, gap.start, gap.stop)
        return found.end() if found else None

    def past_white_space(self, text: str, gap: range) -> int:
        """The end of an answer's turn, in a gap that runs from its `stop` to another answer."""
        closing = self._boundary(False, "assistant").closing
        tokens = closing.rstrip()
        space = closing[len(tokens) :] if ends_in_token(tokens, len(tokens)) else ""
        return gap.start + len(space) if text.startswith(space, gap.start, gap.stop) else gap.start

    def unwritten(self, *, is_call: bool) -> str | None:
        """The token that ends a last answer, if the template would write it only for the turn after it."""
        if not self._role_token_ends_turn or self._boundary(False, None).closing.strip():
            return None
        return (is_call and self._final_tokens(True, "tool")) or self._final_tokens(False, "user")

    @functools.cached_property
    def end_token(self) -> str | None:
        """The control token that follows the text of an answer, if one does."""
        found = _TOKEN.match(self._boundary(False, None).closing.lstrip())
        return found[0] if found else self.unwritten(is_call=False)

    def _learn_patterns(self, is_call: bool, before: str | None) -> list[re.Pattern[str]]:
        """Patterns that end where the trained text does, the likeliest first."""
        if tokens := self._final_tokens(is_call, before):
            return [re.compile(re.escape(tokens))]
        if before is None:
            return [re.compile(rf"(?={_pattern_of(self._gaps.trailer)}\Z)")]
        closing, following = self._boundary(is_call, before)
        if is_call:  # The rest of its closing depends on the arguments.
            text = closing.rstrip()
            closing = "".join(_atoms(text)[-1:]) + closing[len(text) :]
        own = _pattern_of(closing)
        if not following.strip():  # Nothing starts the next turn, so this one runs as far as it can.
            return [re.compile((r"(?s).*" if is_call else r"\s*") + own)]
        next_text = following.lstrip()
        next_start = _pattern_of(following.removesuffix(next_text) + _atoms(next_text)[0])
        patterns = [re.compile(f"{own}(?={next_start})")]
        if closing and (not is_call or _TAG.match(closing)):
            patterns.append(re.compile(own))
        return patterns

    def _final_tokens(self, is_call: bool, before: str | None) -> str | None:
        """The control tokens with which such a turn ends, if it does."""
        closing, following = self._boundary(is_call, before)
        if (
            self._role_token_ends_turn
            and before != "assistant"
            and (role := _TOKEN.match(following.lstrip()))
        ):
            return role[0]
        found = _FINAL_TOKENS.search(closing.rstrip())
        return found[0] if found else None

    @functools.cached_property
    def _role_token_ends_turn(self) -> bool:
        """Whether the model stops by writing the token that starts the next turn, as GLM does."""
        closing, following = self._boundary(False, "user")
        return not closing.strip() and _TOKEN.match(following.lstrip()) is not None

    @functools.cached_property
    def _any_final_token(self) -> re.Pattern[str]:
        endings = [self._final_tokens(is_call, role) for is_call in (False, True) for role in (None, *_NEXT)]
        tokens = [re.escape(_TOKEN.findall(ending)[-1]) for ending in endings if ending]
        return re.compile("|".join(tokens) or "(?!)")

    def _learn_boundary(self, is_call: bool, before: str | None) -> _Boundary:
        exchange = [QUESTION, sample_call() if is_call else ANSWER]
        last = self._gaps.between(exchange, [])
        if last is None and is_call:
            return self._boundary(False, before)
        last = (last or "").removesuffix(self._gaps.trailer)
        gap = self._gaps.between(exchange, [_NEXT[before]]) if before else None
        if gap is None:
            return _Boundary(last, "") if before in (None, "user") else self._boundary(is_call, "user")
        closing = _shared_start(last, gap)
        closing += self._other_ending(gap[len(closing) :], last[len(closing) :].rstrip())
        return _Boundary(closing, gap[len(closing) :])

    def _other_ending(self, rest: str, rest_if_last: str) -> str:
        """The token or tag at the start of `rest` that ends inner turns, where another ends the last."""
        if not rest_if_last or self._openings.starts_with_cue(rest):
            return ""
        if (token := _TOKEN.match(rest)) and ends_in_token(rest_if_last, len(rest_if_last)):
            return token[0]
        tag = _TAG.match(rest)
        ends_questions = tag and (self._gaps.between([QUESTION], [ANSWER]) or "").startswith(tag[0])
        return tag[0] if tag and ends_questions else ""
