"""Renders a conversation with a chat template, and finds the text that the assistant produces.

A conversation is rendered as it is, and once more with `marks` that show where each message went. What
the template writes between messages is known from samples (`gaps`), so no prefix is ever rendered.
"""

import difflib
import functools
import itertools
import json
from collections.abc import Iterable, Mapping
from typing import Any

from jax_pretrain_data._src.core import checks
from jax_pretrain_data._src.core.errors import BadContent, quoted
from jax_pretrain_data._src.text.chat.forms import Forms
from jax_pretrain_data._src.text.chat.gaps import Gaps
from jax_pretrain_data._src.text.chat.marks import Field, Marked, Point, moved
from jax_pretrain_data._src.text.chat.spans import Layout, Rendered, Span, Spans, cannot_tell
from jax_pretrain_data._src.text.chat.template import GENERATION, Template
from jax_pretrain_data._src.text.controls import ALIAS_START, SECRET, Controls
from jax_pretrain_data._src.text.conversation import Conversation
from jax_pretrain_data._src.text.messages import Message
from jax_pretrain_data._src.text.values import is_empty

_SETTINGS_KEPT = 64  # Records may each bring other variables.


class ChatTemplate:
    def __init__(
        self,
        source: str,
        variables: Mapping[str, Any],
        controls: Controls,
        *,
        hide: bool,
        must_read: Iterable[str],
    ) -> None:
        """A template for one tokenizer.

        Args:
            variables: The tokenizer's, such as `eos_token`, and the user's.
            hide: Whether a control token that a record spells stays text.
            must_read: The names of variables that would be set in vain if this template lacked them.
        """
        self._template, self._variables = Template(source), variables
        self._controls, self._hide, self._must_read = controls, hide, list(must_read)
        self._learnt = functools.lru_cache(_SETTINGS_KEPT)(self._learn)

    def render(self, conversation: Conversation) -> Rendered:
        if self._must_read or conversation.variables:
            self._check_variables(conversation.variables)
        used = {name: one for name, one in conversation.variables.items() if name in self._template.variables}
        has_system = conversation.messages[0]["role"] == "system"
        forms, spans = self._learnt(json.dumps(used), has_system, bool(conversation.tools))
        conversation = forms.adapted(conversation)
        if self._hide:
            messages = [self._hidden_message(message) for message in conversation.messages]
        else:
            messages = [
                self._without_end_token(one, spans.endings.end_token) for one in conversation.messages
            ]
        tools = self._hidden(conversation.tools)
        conversation = conversation._replace(messages=messages, tools=tools)
        text, blocks = self._text_and_blocks(forms.render(messages, tools, marker=conversation.image_marker))
        roles = [message["role"] for message in messages]

        def rendered(marked: Marked) -> Rendered:
            layout = Layout(text, roles, self._points(conversation, marked, forms, text), blocks)
            return spans.trained(layout, set(conversation.trained))

        try:
            return rendered(Marked(messages))
        except BadContent:
            if all(message["content"].strip() for message in messages):
                raise
        # The template may skip what is blank, which the marks were not.
        return rendered(Marked(messages, mark_blanks=False))

    def _check_variables(self, own: Mapping[str, Any]) -> None:
        for name in (*self._must_read, *(name for name, value in own.items() if not is_empty(value))):
            if name not in self._template.variables:
                where = "the record" if name in own else "tokenizer.chat_template_kwargs"
                close = difflib.get_close_matches(name, sorted(self._template.variables), n=1)
                fix = f"Did you mean {close[0]!r}?" if close else "Remove it."
                checks.report(
                    "unused_template_variables",
                    f"{where} sets {quoted(name)}, but the chat template has no such variable. {fix}",
                )

    def _learn(self, own_variables: str, has_system: bool, has_tools: bool) -> tuple[Forms, Spans]:
        variables = {**self._variables, **self._hidden(json.loads(own_variables))}
        forms = Forms(self._template, variables, has_system=has_system, has_tools=has_tools)
        gaps = Gaps(forms, self._controls, str(variables.get("eos_token", "")))
        return forms, Spans(gaps)

    def _without_end_token(self, message: Message, token: str | None) -> Message:
        """An answer may already spell the token that the template writes after it."""
        name = message["role"] == "assistant" and self._controls.at_end(message["content"])
        if name and self._controls.mark(name) == token:
            return message | {"content": message["content"].rstrip().removesuffix(name)}
        return message

    def _hidden(self, value: Any) -> Any:
        return self._controls.hide_within(value) if self._hide else value

    def _hidden_message(self, message: Message) -> Message:
        is_plain_text = len(message) == 2 and not self._controls.spelt_in(message["content"])
        return message if is_plain_text else self._hidden(message)

    def _text_and_blocks(self, rendering: str) -> tuple[str, list[Span]]:
        pieces = self._controls.mark(rendering).split(GENERATION)
        text = "".join(pieces)
        if text.count(SECRET) != text.count(ALIAS_START):  # These tokens would differ between hosts.
            raise BadContent(
                "the chat template escapes or cuts a text that spells a control token, or a generation "
                "block. Remove that spelling, or change tokenizer.chat_template."
            )
        edges = list(itertools.accumulate(map(len, pieces[:-1])))
        return text, list(zip(edges[0::2], edges[1::2], strict=False))

    def _points(self, conversation: Conversation, marked: Marked, forms: Forms, text: str) -> list[Point]:
        """Where the messages are in `text`."""
        rendering = forms.render(marked.messages, conversation.tools, marker=conversation.image_marker)
        found = marked.find(self._controls.mark(rendering).replace(GENERATION, ""))
        self._check_what_is_left_out(conversation, found.missing)
        points = found.points if found.text == text else moved(found.points, found.text, text)
        if points is None:
            raise cannot_tell()
        return points

    def _check_what_is_left_out(self, conversation: Conversation, missing: list[Field]) -> None:
        for place, kind, text in missing:
            if kind in ("content", "name"):
                role = conversation.messages[place]["role"]
                what = f"{role} message" if kind == "content" else "call of the tool"
                raise BadContent(
                    f"the chat template leaves out its {what} {quoted(self._controls.reveal(text))}. "
                    "Move that text, or set tokenizer.chat_template."
                )
        for place, kind, text in missing:
            if kind == "argument":
                what, fix = "the argument", "Set"
            elif place in conversation.trained:
                is_earlier = place < conversation.trained[-1]  # Many templates keep only the last reasoning.
                what = "the start of the answer" if kind == "start" else "the reasoning"
                fix = "Set the source's `train_on: last`, or" if is_earlier else "Set"
            else:
                continue
            checks.report(
                "dropped_content",
                f"the chat template leaves out {what} {quoted(self._controls.reveal(text))}. {fix} "
                "tokenizer.chat_template to one that writes it.",
            )
