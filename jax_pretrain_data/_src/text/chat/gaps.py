r"""What a template writes between the texts of two messages, read off small samples.

ChatML has these two gaps around an answer. The brackets hold what is trained.

    question<|im_end|>\n<|im_start|>assistant\n[answer<|im_end|>]\n<|im_start|>user\nquestion
            '----------- header --------------'       '- closing -''-- following ---'
"""

import functools
import re

from jax_pretrain_data._src.core.errors import BadContent
from jax_pretrain_data._src.text.chat import samples
from jax_pretrain_data._src.text.chat.forms import Forms
from jax_pretrain_data._src.text.chat.marks import Marked
from jax_pretrain_data._src.text.chat.samples import ANSWER, QUESTION, SYSTEM
from jax_pretrain_data._src.text.chat.template import GENERATION
from jax_pretrain_data._src.text.controls import ALIAS_START, Controls
from jax_pretrain_data._src.text.conversation import Conversation
from jax_pretrain_data._src.text.messages import Message

TOKEN = re.compile(rf"{ALIAS_START}\d+>")
_LONGEST_TOKEN = len(f"{ALIAS_START}{2**31}>")
_ATOM = re.compile(rf"{TOKEN.pattern}|<[^<>\s]*>|\[[^\[\]<>\s]*\]|\w+|.", re.DOTALL)


class Gaps:
    def __init__(self, forms: Forms, controls: Controls, eos_token: str) -> None:
        self._forms, self._controls, self.eos = forms, controls, controls.mark(eos_token)
        self.think_tag = re.compile(controls.mark("<think>|</think>"))
        self._known: dict[str, str | None] = {}

    def between(self, before: list[Message], after: list[Message], *, prompt: bool = False) -> str | None:
        """What follows the last text of `before`, up to the first of `after` or the end.

        It is None if the template refuses the sample, or does not write the two side by side.
        """
        key = repr((before, after, prompt))
        if key not in self._known:
            self._known[key] = self._render_gap(before, after, prompt)
        return self._known[key]

    def _render_gap(self, before: list[Message], after: list[Message], prompt: bool) -> str | None:
        start = self._forms.sample_start if before and before[0] is not SYSTEM else []
        sample = Conversation([*start, *before, *after], self._forms.sample_tools, [], {})
        messages, tools, *_ = self._forms.adapted(sample)
        marked, first_after = Marked(messages), len(messages) - len(after)
        try:
            rendering = self._forms.render(marked.messages, tools, prompt=prompt)
        except BadContent:
            return None
        text, points, _ = marked.find(self._controls.mark(rendering).replace(GENERATION, ""))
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
        common = shared_start(last, inner)
        first_token = TOKEN.match(inner.lstrip())
        for token in (self.eos, first_token and first_token[0]):
            if token and token in common:
                return last.partition(token)[2]
        rest = last[len(common) :].strip()
        if rest == self.eos or not re.search(pattern_of(rest), self.between([QUESTION], [ANSWER]) or ""):
            return ""
        # It is a prompt, which may begin as the user's header does. A first answer shows how it begins.
        first = self.between([], [ANSWER]) or ""
        header = _shared_end(last.rstrip(), first.rstrip())
        if header == last.rstrip() and header != first.rstrip():
            # A system message precedes it, and ends as an answer does.
            header = "".join(atoms(header)[1:])
        return last[last.rindex(header.lstrip()) :] if rest in header else last[len(common) :]


def atoms(text: str) -> list[str]:
    """The units in which gaps are compared, since different tags, and different aliases, begin alike.

    >>> atoms("<think>so on")
    ['<think>', 'so', ' ', 'on']
    """
    return _ATOM.findall(text)


def shared_start(one: str, other: str) -> str:
    length = 0
    for mine, theirs in zip(atoms(one), atoms(other), strict=False):
        if mine != theirs:
            break
        length += len(mine)
    return one[:length]


def _shared_end(one: str, other: str) -> str:
    """The atoms at the end of `one` with which `other` ends too, but for their numbers."""
    length = 0
    for mine, theirs in zip(reversed(atoms(one)), reversed(atoms(other)), strict=False):
        if mine != theirs and not (mine.isdigit() and theirs.isdigit()):
            break
        length += len(mine)
    return one[len(one) - length :]


def pattern_of(text: str) -> str:
    """Matches part of a gap, with any name for the sample's, and any number for one such as a turn's."""
    parts = []
    for piece in re.split(f"({TOKEN.pattern})", text):
        escaped = re.escape(piece)
        if not TOKEN.fullmatch(piece):
            escaped = re.sub(r"\d+", r"\\d+", escaped).replace(samples.NAME, ".{0,200}?")
        parts.append(escaped)
    return "".join(parts)


def ends_in_token(text: str, stop: int) -> bool:
    """Whether `text[:stop]` ends in a control token."""
    start = text.rfind(ALIAS_START, max(0, stop - _LONGEST_TOKEN), stop)
    return start >= 0 and TOKEN.fullmatch(text, start, stop) is not None
