"""Gives a template a conversation in the form that it takes, so that none of it is lost."""

import enum
import functools
import json
from collections.abc import Mapping
from typing import Any

from jax_pretrain_data._src.core.errors import BadContent
from jax_pretrain_data._src.text.chat import samples
from jax_pretrain_data._src.text.chat.samples import ANSWER, QUESTION, RESULT, SYSTEM
from jax_pretrain_data._src.text.chat.template import GENERATION, Template
from jax_pretrain_data._src.text.controls import SECRET
from jax_pretrain_data._src.text.conversation import Conversation
from jax_pretrain_data._src.text.messages import IMAGE, WAS_A_PART, Message
from jax_pretrain_data._src.text.values import parsed

_PROBE = f"probe{SECRET}"
_TOOLS_INTRODUCTION = "You can call these tools:"


class _Calls(enum.Flag):
    """How a template wants tool calls. With no flag, it takes transformers' layout."""

    ARGUMENTS_AS_TEXT = enum.auto()
    NULL_CONTENT = enum.auto()


# The first to work wins. The last has both flags.
_CALL_FORMS = (_Calls(0), _Calls.ARGUMENTS_AS_TEXT, _Calls.NULL_CONTENT, ~_Calls(0))


class Forms:
    """A template with its variables, for conversations that start alike.

    Some templates cannot do without a system message, or without tools. So the samples that show what a
    template takes have them if the conversations do.
    """

    def __init__(
        self, template: Template, variables: Mapping[str, Any], *, has_system: bool, has_tools: bool
    ) -> None:
        self._template, self._variables = template, variables
        self.sample_start: list[Message] = [SYSTEM] if has_system else []
        self.sample_tools = [samples.tool()] if has_tools else []

    def adapted(self, conversation: Conversation) -> Conversation:
        """Writes what the template knows nothing of into the messages, as JSON."""
        messages = [self._adapted_message(message) for message in conversation.messages]
        tools, trained = conversation.tools, conversation.trained
        if not tools or self._writes_tools:
            return conversation._replace(messages=messages, tools=[_with_envelope(tool) for tool in tools])
        listing = "\n".join([_TOOLS_INTRODUCTION, *map(_as_json, tools)])
        first = messages[0]
        if first["role"] == "system":
            messages[0] = first | {"content": f"{first['content']}\n\n{listing}"}
        elif first["role"] == "user" and not self._writes_system:
            messages[0] = first | {"content": f"{listing}\n\n{first['content']}"}
        else:
            messages.insert(0, {"role": "system", "content": listing})
            trained = [place + 1 for place in trained]
        return conversation._replace(messages=messages, tools=[], trained=trained)

    def render(
        self, messages: list[Message], tools: list[Any], *, prompt: bool = False, marker: str = ""
    ) -> str:
        """The text of an `adapted` conversation, with `GENERATION` at the edges of generation blocks.

        Args:
            marker: What the text must have for each image.
        """
        if any("tool_calls" in message for message in messages):
            messages = [_with_null_content(message, self._calls) for message in messages]
        if marker:
            messages = [self._with_images(message, marker) for message in messages]
        return self._render(_with_parts(messages) if self._takes_parts else messages, tools, prompt=prompt)

    def _render(self, messages: list[Message], tools: list[Any], *, prompt: bool = False) -> str:
        given = {"messages": messages, "tools": tools or None, "add_generation_prompt": prompt}
        return self._template.render({**self._variables, **given})

    def _with_images(self, message: Message, marker: str) -> Message:
        """Images are parts if the template writes those, since a model's users will give it parts too."""
        if IMAGE not in (content := message["content"] or ""):
            return message
        sample = self._image_sample
        if marker + "\n" in sample:  # LLaVA's records have the line break that its template writes.
            content = content.replace(IMAGE + "\n", IMAGE)
        content = content.replace(WAS_A_PART, "")
        if marker not in sample:
            return message | {"content": content.replace(IMAGE, marker)}
        parts: list[Message] = []
        for text in content.split(IMAGE):
            if text:
                parts.append({"type": "text", "text": text})
            parts.append({"type": "image"})
        return message | {"content": parts[:-1]}

    @functools.cached_property
    def _image_sample(self) -> str:
        question = QUESTION | {"content": [{"type": "image"}, {"type": "text", "text": _PROBE}]}
        text = self._sample_text([question, ANSWER])
        return text if _PROBE in text and "'type'" not in text else ""  # It may just print the list.

    def _adapted_message(self, message: Message) -> Message:
        if "tool_calls" in message and self._calls is not None:
            return _with_arguments(message, self._calls)
        if "tool_calls" in message:
            message = _with_arguments(message, _Calls(0))
            lines = [message["content"], *(_as_json(call["function"]) for call in message.pop("tool_calls"))]
            return message | {"content": "\n".join(filter(None, lines))}
        if message["role"] == "tool" and not self._writes_results:
            return message | {"role": "user"}
        return message

    def _sample(self, messages: list[Message], tools: list[Any] | None = None) -> str:
        """The text of a sample that the template is given as it is, or nothing if it refuses."""
        if tools is None:
            tools = self.sample_tools if self.sample_tools and self._writes_tools else []
        try:
            return self._render(messages, tools).replace(GENERATION, "")
        except BadContent:
            return ""

    def _sample_text(self, messages: list[Message], tools: list[Any] | None = None) -> str:
        """The same after the usual start, and with content as the template takes it."""
        if messages[0]["role"] != "system":
            messages = self.sample_start + messages
        return self._sample(_with_parts(messages) if self._takes_parts else messages, tools)

    @functools.cached_property
    def _takes_parts(self) -> bool:
        """Templates of vision models may read content only from a list of parts."""
        messages = [*self.sample_start, QUESTION, ANSWER | {"content": _PROBE}]
        if _PROBE in self._sample(messages, self.sample_tools):
            return False
        text = self._sample(_with_parts(messages), self.sample_tools)
        return _PROBE in text and f"'text': '{_PROBE}" not in text  # It may just print the list.

    @functools.cached_property
    def _writes_system(self) -> bool:
        return _PROBE in self._sample_text([SYSTEM | {"content": _PROBE}, QUESTION], [])

    @functools.cached_property
    def _writes_tools(self) -> bool:
        return _PROBE in self._sample_text([QUESTION, ANSWER], [samples.tool(_PROBE)])

    @functools.cached_property
    def _calls(self) -> _Calls | None:
        """None if the template has no form for calls."""
        found = None
        for form in _CALL_FORMS:
            text = self._sample_text([QUESTION, _in_form(samples.call(_PROBE), form)])
            if _PROBE not in text or (_Calls.NULL_CONTENT in form and not self._ends_like_an_answer(text)):
                continue
            if "{'key': 'value'}" not in text:  # A template that expects JSON text prints an object so.
                return form
            if found is None:
                found = form
        return found

    def _ends_like_an_answer(self, text: str) -> bool:
        """DeepSeek's first templates never end a turn with one call, which would teach a model not to."""
        ending = self._sample_text([QUESTION, ANSWER | {"content": _PROBE}]).partition(_PROBE)[2]
        return text.endswith(ending)

    @functools.cached_property
    def _writes_results(self) -> bool:
        call = ANSWER if self._calls is None else _in_form(samples.call(), self._calls)
        return _PROBE in self._sample_text([QUESTION, call, RESULT | {"content": _PROBE}])


def _in_form(message: Message, form: _Calls) -> Message:
    return _with_null_content(_with_arguments(message, form), form)


def _with_arguments(message: Message, form: _Calls) -> Message:
    """A copy with its calls' arguments as objects, or as text. Stored text is then kept as it is."""
    calls = []
    for call in message["tool_calls"]:
        arguments = call["function"]["arguments"]
        if _Calls.ARGUMENTS_AS_TEXT in form:
            arguments = arguments if isinstance(arguments, str) else _as_json(arguments)
        elif isinstance(arguments, str):
            arguments = parsed("arguments", arguments)
        calls.append(call | {"function": call["function"] | {"arguments": arguments}})
    return message | {"tool_calls": calls}


def _with_null_content(message: Message, form: _Calls | None) -> Message:
    if form and _Calls.NULL_CONTENT in form and "tool_calls" in message and not message["content"].strip():
        return message | {"content": None}
    return message


def _with_parts(messages: list[Message]) -> list[Message]:
    return [
        one
        if isinstance(one["content"], list)
        else one | {"content": [{"type": "text", "text": one["content"]}]}
        for one in messages
    ]


def _with_envelope(tool: Any) -> Any:
    """A tool's definition in the layout that templates expect. ShareGPT stores just the function."""
    return {"type": "function", "function": tool} if isinstance(tool, dict) and "type" not in tool else tool


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
