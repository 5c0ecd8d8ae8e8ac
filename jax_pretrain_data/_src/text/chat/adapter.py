"""Gives a template a conversation in the layout that it takes, so that none of the conversation is lost.

Templates differ in whether they write tools, calls, results and images, and in how they want them. None says
so, so `Adapter` finds out: it renders a small *sample* conversation that holds a probe text, and looks for
the probe in the result.
"""

import enum
import functools
import json
from collections.abc import Mapping
from typing import Any

from jax_pretrain_data._src.core.errors import BadContent
from jax_pretrain_data._src.text.chat.sandbox import GENERATION, Template
from jax_pretrain_data._src.text.controls import SECRET
from jax_pretrain_data._src.text.conversation import IMAGE, WAS_A_PART, Conversation, Message
from jax_pretrain_data._src.text.values import parsed

SAMPLE_NAME = "sample_name"
_CALL_ID = "123456789"  # Mistral's templates want nine characters.
_PROBE = f"probe{SECRET}"
_TOOLS_INTRODUCTION = "You can call these tools:"

# The messages of samples
SYSTEM = {"role": "system", "content": "rules"}
QUESTION = {"role": "user", "content": "question"}
ANSWER = {"role": "assistant", "content": "answer"}
REASONED_ANSWER = ANSWER | {"reasoning_content": "thought", "thinking": "thought"}
RESULT = {"role": "tool", "content": "result", "name": SAMPLE_NAME, "tool_call_id": _CALL_ID}


def sample_call(name: str = SAMPLE_NAME) -> Message:
    function = {"name": name, "arguments": {"key": "value"}}
    calls = [{"id": _CALL_ID, "type": "function", "function": function}]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def sample_tool(name: str = SAMPLE_NAME) -> dict[str, Any]:
    parameters = {"type": "object", "properties": {"key": {"type": "string", "description": "A key"}}}
    return {"type": "function", "function": {"name": name, "description": "A tool", "parameters": parameters}}


class _CallLayout(enum.Flag):
    """How a template wants tool calls. With no flag, it takes transformers' layout."""

    ARGUMENTS_AS_TEXT = enum.auto()
    NULL_CONTENT = enum.auto()


# The first to work wins. The last has both flags.
_CALL_LAYOUTS = (_CallLayout(0), _CallLayout.ARGUMENTS_AS_TEXT, _CallLayout.NULL_CONTENT, ~_CallLayout(0))


class Adapter:
    """A template with its variables, for conversations that agree in having a system message and tools.

    Some templates cannot do without a system message, or without tools. So the samples that show what a
    template takes have them if the conversations do.
    """

    def __init__(
        self, template: Template, variables: Mapping[str, Any], *, has_system: bool, has_tools: bool
    ) -> None:
        self._template, self._variables = template, variables
        self.sample_start: list[Message] = [SYSTEM] if has_system else []
        self.sample_tools = [sample_tool()] if has_tools else []

    def adapted(self, conversation: Conversation) -> Conversation:
        """The conversation with whatever the template knows nothing of written into its messages, as JSON."""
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
            messages = [_with_null_content(message, self._call_layout) for message in messages]
        if marker:
            messages = [self._with_images(message, marker) for message in messages]
        return self._render(_with_parts(messages) if self._takes_parts else messages, tools, prompt=prompt)

    def _render(self, messages: list[Message], tools: list[Any], *, prompt: bool = False) -> str:
        given = {"messages": messages, "tools": tools or None, "add_generation_prompt": prompt}
        return self._template.render({**self._variables, **given})

    def _with_images(self, message: Message, marker: str) -> Message:
        """Writes a message's images as parts if the template takes those, as a model's users will."""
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
        if "tool_calls" in message and self._call_layout is not None:
            return _with_arguments(message, self._call_layout)
        if "tool_calls" in message:
            message = _with_arguments(message, _CallLayout(0))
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
        """The text of a sample after `sample_start`, with content as the template takes it."""
        if messages[0]["role"] != "system":
            messages = self.sample_start + messages
        return self._sample(_with_parts(messages) if self._takes_parts else messages, tools)

    @functools.cached_property
    def _takes_parts(self) -> bool:
        """Whether the template reads content only from a list of parts, as those of vision models may."""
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
        return _PROBE in self._sample_text([QUESTION, ANSWER], [sample_tool(_PROBE)])

    @functools.cached_property
    def _call_layout(self) -> _CallLayout | None:
        """How the template wants tool calls, or None if it writes none."""
        found = None
        for layout in _CALL_LAYOUTS:
            text = self._sample_text([QUESTION, _in_layout(sample_call(_PROBE), layout)])
            if _PROBE not in text or (
                _CallLayout.NULL_CONTENT in layout and not self._ends_like_an_answer(text)
            ):
                continue
            if "{'key': 'value'}" not in text:  # A template that expects JSON text prints an object so.
                return layout
            if found is None:
                found = layout
        return found

    def _ends_like_an_answer(self, text: str) -> bool:
        """DeepSeek's first templates never end a turn with one call, which would teach a model not to."""
        ending = self._sample_text([QUESTION, ANSWER | {"content": _PROBE}]).partition(_PROBE)[2]
        return text.endswith(ending)

    @functools.cached_property
    def _writes_results(self) -> bool:
        call = ANSWER if self._call_layout is None else _in_layout(sample_call(), self._call_layout)
        return _PROBE in self._sample_text([QUESTION, call, RESULT | {"content": _PROBE}])


def _in_layout(message: Message, layout: _CallLayout) -> Message:
    return _with_null_content(_with_arguments(message, layout), layout)


def _with_arguments(message: Message, layout: _CallLayout) -> Message:
    """A copy with its calls' arguments as objects, or as text. Stored text is then kept as it is."""
    calls = []
    for call in message["tool_calls"]:
        arguments = call["function"]["arguments"]
        if _CallLayout.ARGUMENTS_AS_TEXT in layout:
            arguments = arguments if isinstance(arguments, str) else _as_json(arguments)
        elif isinstance(arguments, str):
            arguments = parsed("arguments", arguments)
        calls.append(call | {"function": call["function"] | {"arguments": arguments}})
    return message | {"tool_calls": calls}


def _with_null_content(message: Message, layout: _CallLayout | None) -> Message:
    if (
        layout
        and _CallLayout.NULL_CONTENT in layout
        and "tool_calls" in message
        and not message["content"].strip()
    ):
        return message | {"content": None}
    return message


def _with_parts(messages: list[Message]) -> list[Message]:
    return [
        message
        if isinstance(message["content"], list)
        else message | {"content": [{"type": "text", "text": message["content"]}]}
        for message in messages
    ]


def _with_envelope(tool: Any) -> Any:
    """A tool's definition in the layout that templates expect. ShareGPT stores just the function."""
    return {"type": "function", "function": tool} if isinstance(tool, dict) and "type" not in tool else tool


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
