"""Where an answer stops in the gap after it: at the end of the token that ends its turn."""

import functools
import re
from typing import NamedTuple

from jax_pretrain_data._src.text.chat import samples
from jax_pretrain_data._src.text.chat.gaps import TOKEN, Gaps, atoms, ends_in_token, pattern_of, shared_start
from jax_pretrain_data._src.text.chat.openings import Openings
from jax_pretrain_data._src.text.chat.samples import ANSWER, QUESTION, RESULT, SYSTEM

_NEXT = {"system": SYSTEM, "user": QUESTION, "tool": RESULT, "assistant": ANSWER}
_TAG = re.compile(r"<[^<>\s]+>\s*")
_FINAL_TOKENS = re.compile(rf"(?:{TOKEN.pattern}\s*)*{TOKEN.pattern}\Z")


class _Boundary(NamedTuple):
    closing: str  # the rest of the answer's turn
    following: str  # the start of the next


class Endings:
    def __init__(self, gaps: Gaps, openings: Openings) -> None:
        self._gaps, self._openings = gaps, openings
        self._boundary = functools.cache(self._learn_boundary)
        self._patterns = functools.cache(self._learn_patterns)

    def stop(self, text: str, gap: range, before: str | None, *, is_call: bool) -> int | None:
        """`before` is the role whose text follows the gap, if any does."""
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
        found = TOKEN.match(self._boundary(False, None).closing.lstrip())
        return found[0] if found else self.unwritten(is_call=False)

    def _learn_patterns(self, is_call: bool, before: str | None) -> list[re.Pattern[str]]:
        """Patterns that end where the trained text does, the likeliest first."""
        if tokens := self._final_tokens(is_call, before):
            return [re.compile(re.escape(tokens))]
        if before is None:
            return [re.compile(rf"(?={pattern_of(self._gaps.trailer)}\Z)")]
        closing, following = self._boundary(is_call, before)
        if is_call:  # The rest of its closing depends on the arguments.
            text = closing.rstrip()
            closing = "".join(atoms(text)[-1:]) + closing[len(text) :]
        own = pattern_of(closing)
        if not following.strip():  # Nothing starts the next turn, so this one runs as far as it can.
            return [re.compile((r"(?s).*" if is_call else r"\s*") + own)]
        next_text = following.lstrip()
        next_start = pattern_of(following.removesuffix(next_text) + atoms(next_text)[0])
        patterns = [re.compile(f"{own}(?={next_start})")]
        if closing and (not is_call or _TAG.match(closing)):
            patterns.append(re.compile(own))
        return patterns

    def _final_tokens(self, is_call: bool, before: str | None) -> str | None:
        """The control tokens with which such a turn ends, if it does."""
        closing, following = self._boundary(is_call, before)
        if self._role_token_ends_turn and before != "assistant" and (role := TOKEN.match(following.lstrip())):
            return role[0]
        found = _FINAL_TOKENS.search(closing.rstrip())
        return found[0] if found else None

    @functools.cached_property
    def _role_token_ends_turn(self) -> bool:
        """Whether the model stops by writing the token that starts the next turn, as GLM does."""
        closing, following = self._boundary(False, "user")
        return not closing.strip() and TOKEN.match(following.lstrip()) is not None

    @functools.cached_property
    def _any_final_token(self) -> re.Pattern[str]:
        endings = [self._final_tokens(is_call, role) for is_call in (False, True) for role in (None, *_NEXT)]
        tokens = [re.escape(TOKEN.findall(ending)[-1]) for ending in endings if ending]
        return re.compile("|".join(tokens) or "(?!)")

    def _learn_boundary(self, is_call: bool, before: str | None) -> _Boundary:
        exchange = [QUESTION, samples.call() if is_call else ANSWER]
        last = self._gaps.between(exchange, [])
        if last is None and is_call:
            return self._boundary(False, before)
        last = (last or "").removesuffix(self._gaps.trailer)
        gap = self._gaps.between(exchange, [_NEXT[before]]) if before else None
        if gap is None:
            return _Boundary(last, "") if before in (None, "user") else self._boundary(is_call, "user")
        closing = shared_start(last, gap)
        closing += self._other_ending(gap[len(closing) :], last[len(closing) :].rstrip())
        return _Boundary(closing, gap[len(closing) :])

    def _other_ending(self, rest: str, rest_if_last: str) -> str:
        """The token or tag at the start of `rest` that ends inner turns, where another ends the last."""
        if not rest_if_last or self._openings.starts_with_cue(rest):
            return ""
        if (token := TOKEN.match(rest)) and ends_in_token(rest_if_last, len(rest_if_last)):
            return token[0]
        tag = _TAG.match(rest)
        ends_questions = tag and (self._gaps.between([QUESTION], [ANSWER]) or "").startswith(tag[0])
        return tag[0] if tag and ends_questions else ""
