"""Renders a conversation with a chat template, and finds the text that the assistant produces.

A conversation is brought to the template's layout (`adapter`) and rendered (`sandbox`). A second rendering,
with `marks`, shows where each message went. What the template writes between messages is known from samples
(`boundaries`), which gives the trained `spans` without ever rendering a prefix of the conversation. Most
conversations fit a known layout, and need no second rendering (`layouts`).
"""

import difflib
import functools
import json
from collections.abc import Mapping
from typing import Any

from jax_pretrain_data._src.core import checks
from jax_pretrain_data._src.core.errors import BadContent, quoted
from jax_pretrain_data._src.text.chat.adapter import Adapter
from jax_pretrain_data._src.text.chat.boundaries import Gaps
from jax_pretrain_data._src.text.chat.layouts import Layouts
from jax_pretrain_data._src.text.chat.marks import Field, Marked, moved
from jax_pretrain_data._src.text.chat.sandbox import GENERATION, Template
from jax_pretrain_data._src.text.chat.spans import Rendering, SpanFinder, cannot_tell, text_and_blocks
from jax_pretrain_data._src.text.controls import ALIAS_START, SECRET, Controls
from jax_pretrain_data._src.text.conversation import Conversation, Message
from jax_pretrain_data._src.text.encoded import Span
from jax_pretrain_data._src.text.values import is_empty

_RENDERERS_KEPT = 64  # Records may each bring other variables.


class ChatTemplate:
    """A chat template for one tokenizer.

    Args:
        variables: The tokenizer's, such as `eos_token`, and the user's.
        hide: Whether a control token that a record spells stays text.
        must_read: The names of variables that would be set in vain if this template lacked them.
    """

    def __init__(
        self, source: str, variables: dict[str, Any], controls: Controls, *, hide: bool, must_read: list[str]
    ) -> None:
        self._template, self._variables = Template(source), variables
        self._controls, self._hide, self._must_read = controls, hide, must_read
        self._renderer = functools.lru_cache(_RENDERERS_KEPT)(self._new_renderer)

    def render(self, conversation: Conversation) -> tuple[str, list[Span]]:
        """The conversation's text, with aliases for control tokens, and its trained spans in order."""
        own = conversation.variables
        if self._must_read or own:
            self._check_variables(own)
        used = {name: value for name, value in own.items() if name in self._template.variables}
        has_system = conversation.messages[0]["role"] == "system"
        return self._renderer(json.dumps(used), has_system, bool(conversation.tools)).render(conversation)

    def _new_renderer(self, own_variables: str, has_system: bool, has_tools: bool) -> "_Renderer":
        own = json.loads(own_variables)
        variables = self._variables | (self._controls.hide_within(own) if self._hide else own)
        adapter = Adapter(self._template, variables, has_system=has_system, has_tools=has_tools)
        return _Renderer(adapter, self._controls, str(variables.get("eos_token", "")), hide=self._hide)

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


class _Renderer:
    """Renders the conversations of one `Adapter`, and holds all that has been learnt from its samples."""

    def __init__(self, adapter: Adapter, controls: Controls, eos_token: str, *, hide: bool) -> None:
        self._adapter, self._controls, self._hide = adapter, controls, hide
        self._spans = SpanFinder(Gaps(adapter, controls, eos_token))
        self._layouts = Layouts(lambda sample: controls.aliased(adapter.render(sample, [])), self._spans)

    def render(self, conversation: Conversation) -> tuple[str, list[Span]]:
        conversation = self._prepared(conversation)
        rendered = self._run_template(conversation.messages, conversation)
        text = rendered.replace(GENERATION, "")
        if text.count(SECRET) != text.count(ALIAS_START):  # These tokens would differ between hosts.
            raise BadContent(
                "the chat template escapes or cuts a text that spells a control token, or a generation "
                "block. Remove that spelling, or change tokenizer.chat_template."
            )
        if found := self._layouts.trained(conversation, rendered, text):
            return found
        text, blocks = text_and_blocks(rendered)
        try:
            return self._trained(conversation, text, blocks, mark_blanks=True)
        except BadContent:
            if all(message["content"].strip() for message in conversation.messages):
                raise
        # The template may skip what is blank, which the marks were not.
        return self._trained(conversation, text, blocks, mark_blanks=False)

    def _prepared(self, conversation: Conversation) -> Conversation:
        """The conversation as the template is given it."""
        conversation, controls = self._adapter.adapted(conversation), self._controls
        if not self._hide:
            return conversation._replace(messages=list(map(self._without_end_token, conversation.messages)))
        messages = [
            controls.hide_within(message)
            if len(message) > 2 or controls.spelt_in(message["content"])
            else message
            for message in conversation.messages
        ]
        return conversation._replace(messages=messages, tools=controls.hide_within(conversation.tools))

    def _without_end_token(self, message: Message) -> Message:
        """Cuts from an answer the token that the template will write after it."""
        name = message["role"] == "assistant" and self._controls.at_end(message["content"])
        if name and self._controls.aliased(name) == self._spans.endings.end_token:
            return message | {"content": message["content"].rstrip().removesuffix(name)}
        return message

    def _run_template(self, messages: list[Message], conversation: Conversation) -> str:
        text = self._adapter.render(messages, conversation.tools, marker=conversation.image_marker)
        return self._controls.aliased(text)

    def _trained(
        self, conversation: Conversation, text: str, blocks: list[Span], *, mark_blanks: bool
    ) -> tuple[str, list[Span]]:
        """The second rendering: finds the messages in `text` by their marks, and from them the spans."""
        marked = Marked(conversation.messages, mark_blanks=mark_blanks)
        with_marks = self._run_template(marked.messages, conversation).replace(GENERATION, "")
        unmarked, found, missing = marked.find(with_marks)
        self._check_what_is_left_out(conversation, missing)
        if (points := found if unmarked == text else moved(found, unmarked, text)) is None:
            raise cannot_tell()
        roles = [message["role"] for message in conversation.messages]
        places = set(conversation.trained)
        are_all = len(places) == roles.count("assistant")
        return self._spans.trained(Rendering(text, roles, points, blocks), places, are_all=are_all)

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
