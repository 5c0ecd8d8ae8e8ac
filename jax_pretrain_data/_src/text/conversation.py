"""Reads a conversation in any trainer's layout, and brings it to the one that chat templates take.

OpenAI, ShareGPT, Alpaca, TRL, Axolotl and others name roles, texts, tool calls and reasoning differently.
`read_turns` makes a `Turn` of each stored message: the message in transformers' layout, and whether it is
trained. `from_turns` adds the record's system prompt, tools and template variables. What a template could not
be given without loss raises `BadContent`.
"""

import contextlib
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from jax_pretrain_data._src.core import checks
from jax_pretrain_data._src.core.errors import BadContent, quoted
from jax_pretrain_data._src.storage.decoding import is_valid
from jax_pretrain_data._src.text.limits import MAX_MESSAGES
from jax_pretrain_data._src.text.options import RESERVED_VARIABLES
from jax_pretrain_data._src.text.values import as_list, as_structure, as_text, is_empty, is_text, parsed

# A `role`, a string as `content`, perhaps `tool_calls` and reasoning, and the record's other keys.
Message = dict[str, Any]

# Stands for an image within content. Unicode keeps its second character for programs' own use.
IMAGE = "<\ufdd0image>"
WAS_A_PART = "<\ufdd0part>"  # Follows an image that the record did not write as text.
MEDIA = ("image", "images", "image_url", "audio", "audios", "audio_url", "video", "videos", "video_url")
REASONING = ("reasoning_content", "thinking", "reasoning")  # The first that a message has counts.

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "function_response", "ipython"), "tool"),
}
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")

_QUOTE = r"""\\*["']"""  # Text that was encoded twice has escaped quotes.
_SERIALISED_START = re.compile(
    rf"""\s*"?(?:\[\s*\{{|\{{\s*{_QUOTE}(?:role|from|content|value|messages|conversations){_QUOTE})"""
)
_SERIALISED_KIND = re.compile(
    rf"""["'](?:(?:role|from){_QUOTE}\s*:\s*{_QUOTE}(?i:{"|".join(_ROLES)})|type{_QUOTE}\s*:\s*{_QUOTE}text){_QUOTE}"""
)
_SERIALISED_TEXT = re.compile(rf"""["'](?:content|value|text|tool_calls){_QUOTE}\s*:""")

# Keys that say whether a message or a part is trained, each with its value for "it is".
_FLAGS = {
    "weight": 1,  # OpenAI, Axolotl
    "train": 1,  # Axolotl
    "training": 1,  # Axolotl
    "loss_weight": 1,  # LLaMA-Factory
    "loss_mask": 1,  # verl
    "loss": 1,  # ms-swift
    "loss_scale": 1,  # ms-swift
    "masked": 0,  # torchtune
}
# Keys that would change what is trained in a way that is not supported, each with the remedy.
_UNSUPPORTED = {
    **dict.fromkeys(MEDIA, "only text is supported. Remove the record"),
    **dict.fromkeys(
        ("train_detail", "training_detail", "reasoning_train_detail", "reasoning_training_detail"),
        "a message is trained whole or not at all. Use 'train', or store 'input_ids' and 'labels'",
    ),
    "tool_responses": "results are context, not an answer. Move each to a message with the role 'tool'",
}
# The types of content part: which field of the message each fills, and the keys that may hold its value.
_PARTS = {
    **dict.fromkeys(("text", "input_text", "output_text"), ("content", ("text", "value", "content"))),
    "refusal": ("content", ("refusal",)),
    **dict.fromkeys(
        ("reasoning", "thinking"), ("reasoning", ("text", "value", "content", "reasoning", "thinking"))
    ),
    "tool_call": ("calls", ("value", "tool_call", "content")),
}


class Turn(NamedTuple):
    message: Message
    is_trained: bool


class Conversation(NamedTuple):
    messages: list[Message]
    tools: list[Any]
    trained: list[int]  # the places of the assistant messages to train on
    variables: dict[str, Any]  # the record's own, for the template
    image_marker: str = ""  # what stands for an image in the text, if its messages have any


# From a record's columns to a conversation


def from_turns(record: Mapping[str, Any], turns: list[Turn]) -> Conversation:
    """The conversation of `turns`, with what the record's other columns add to it."""
    if len(turns) > MAX_MESSAGES:
        raise BadContent(f"it has {len(turns):,} messages, over the limit of {MAX_MESSAGES:,}. Split it.")
    if system := _optional_text(record, "system"):
        if not turns or turns[0].message["role"] != "system":
            turns = [plain_turn("system", system), *turns]
        elif turns[0].message["content"] != system:
            raise BadContent("its 'system' column differs from its system message. Keep one of the two.")
    trained = [place for place, turn in enumerate(turns) if turn.is_trained]
    if not trained:
        raise BadContent("it has no assistant message to train on. Add the answer, or remove the record.")
    tools, functions = (as_list(name, record.get(name)) for name in ("tools", "functions"))
    if tools and functions:  # The second is the name in OpenAI's older files.
        raise BadContent("it has both 'tools' and 'functions'. Keep one of the two.")
    return Conversation([turn.message for turn in turns], tools or functions, trained, _variables(record))


def _variables(record: Mapping[str, Any]) -> dict[str, Any]:
    """A record's own template variables: TRL's `chat_template_kwargs`, and verl's `enable_thinking`."""
    variables = as_structure("chat_template_kwargs", record.get("chat_template_kwargs"))
    if variables is None:
        variables = {}
    if not isinstance(variables, dict):
        raise BadContent(f"'chat_template_kwargs' is {quoted(variables)}, but must map names to values.")
    for name in RESERVED_VARIABLES:
        if name in variables:
            raise BadContent(f"its 'chat_template_kwargs' has {name!r}, which cannot be set. Remove it.")
    thinking = as_structure("enable_thinking", record.get("enable_thinking"))
    if thinking is not None:
        if thinking not in (False, True):
            raise BadContent(f"'enable_thinking' is {quoted(thinking)}, but must be true or false.")
        if variables.setdefault("enable_thinking", bool(thinking)) != thinking:
            raise BadContent("its 'enable_thinking' differs from that in 'chat_template_kwargs'. Keep one.")
    return variables


def _optional_text(record: Mapping[str, Any], name: str) -> str:
    return "" if record.get(name) is None else as_text(name, record[name])


def alpaca_prompt(record: Mapping[str, Any]) -> list[Turn]:
    """The turns of an Alpaca record before its `output`."""
    history = as_list("history", record.get("history"))
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise BadContent(f"'history' is {quoted(history)}, but must be a list of [question, answer] pairs.")
    turns = [
        plain_turn(role, as_text("history", text))
        for pair in history
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]
    question = (as_text("instruction", record["instruction"]), _optional_text(record, "input"))
    return [*turns, plain_turn("user", "\n".join(filter(None, question)))]


def spells_messages(text: str) -> bool:
    """Whether `text` is messages, or a message's parts, as JSON or as Python prints them.

    >>> spells_messages("[{'role': 'user', 'content': 'Hi'}]"), spells_messages('{"role": "user", "id": 7}')
    (True, False)
    """
    return bool(
        _SERIALISED_START.match(text) and _SERIALISED_KIND.search(text) and _SERIALISED_TEXT.search(text)
    )


def as_content(name: str, value: Any) -> Any:
    """A prompt or an answer: a string, or else messages, also if they are stored as JSON text."""
    if not is_text(value):
        return value
    if spells_messages(text := as_text(name, value)):
        with contextlib.suppress(BadContent):  # The check of the text refuses it.
            messages = as_list(name, parsed(name, text))
            if all(isinstance(item, dict) and ("role" in item or "from" in item) for item in messages):
                return messages
    return text


def as_messages(name: str, value: Any, role: str) -> Any:
    """`as_content`, with a string as one message of this role."""
    content = as_content(name, value)
    return [{"role": role, "content": content}] if isinstance(content, str) else content


def completion_as_messages(record: Mapping[str, Any]) -> Mapping[str, Any] | None:
    """The record with its `prompt` and `completion` as messages, or None if they are one plain text."""
    prompt = as_content("prompt", record["prompt"])
    if isinstance(prompt, str) and is_text(record["completion"]):  # It may ask for messages as JSON.
        return None
    return {
        **record,
        "prompt": as_messages("prompt", prompt, "user"),
        "completion": as_messages("completion", record["completion"], "assistant"),
    }


def as_context(turns: list[Turn]) -> list[Turn]:
    """A copy of `turns` in which none is trained."""
    return [Turn(turn.message, is_trained=False) for turn in turns]


def after_prompt(prompt: list[Turn], answer: list[Turn]) -> list[Turn]:
    """The turns of `answer`, without those at its start that repeat the end of `prompt`."""
    if answer and answer[0].message["role"] != "assistant":
        asked, given = ([turn.message for turn in turns] for turns in (prompt, answer))
        for count in range(min(len(asked), len(given) - 1), 0, -1):
            if asked[-count] == given[0] and asked[-count:] == given[:count]:
                return answer[count:]
        if given[0]["role"] == "system" and asked and asked[-1] in given:
            checks.report(
                "repeated_prompt",
                "its answer is a whole conversation that starts otherwise than its prompt, so the question "
                "would come twice. Cut it from the answer, as `preprocess` can.",
            )
    return answer


# From stored messages to turns


def plain_turn(role: str, text: str) -> Turn:
    return Turn({"role": role, "content": text}, role == "assistant")


def read_turns(column: str, stored: Any) -> list[Turn]:
    """The turns of a column of messages."""
    if turns := _plain_turns(stored):
        return turns
    turns = []
    for number, message in enumerate(as_list(column, stored)):
        try:
            turns.append(_turn(message))
        except BadContent as problem:
            raise BadContent(f"message {number} {problem}") from None
    return turns


def is_assistants(stored: Any) -> bool:
    """Whether a message that is not yet read is the assistant's."""
    speaker = stored.get("role") or stored.get("from") if isinstance(stored, Mapping) else None
    speaker = speaker.decode(errors="replace") if isinstance(speaker, bytes) else speaker
    return isinstance(speaker, str) and _ROLES.get(speaker.lower()) == "assistant"


def _plain_turns(stored: Any) -> list[Turn] | None:
    """A short cut for the usual list, whose messages have only a role and a text. None for any other."""
    if type(stored) is not list:
        return None
    turns = []
    for keys in stored:
        if type(keys) is not dict or len(keys) != 2:
            return None
        speaker, content = keys.get("role") or keys.get("from"), keys.get("content", keys.get("value"))
        if type(speaker) is not str or type(content) is not str or not is_valid(content):
            return None
        if speaker not in _ROLES or speaker == "function_call":
            return None
        turns.append(plain_turn(_ROLES[speaker], content))
    return turns


def _turn(stored: Any) -> Turn:
    """Reads one message. The texts of its errors carry on from "message 3"."""
    if not isinstance(stored, dict) or not ("role" in stored or "from" in stored):
        raise BadContent(f"is {quoted(stored)}, but must have 'role' and 'content', or 'from' and 'value'.")
    keys = {key: value for key, value in stored.items() if value is not None}
    speaker = keys.pop("role", None) or keys.pop("from", None)
    if not isinstance(speaker, str) or (speaker := speaker.lower()) not in _ROLES:
        raise BadContent(f"has the unknown role {quoted(speaker)}. Use one of: {', '.join(_ROLES)}.")
    role = _ROLES[speaker]
    content = keys.pop("content" if "content" in keys else "value", None)
    if role == "assistant" and not content and keys.get("refusal"):
        content = keys.pop("refusal")
    calls = keys.pop("tool_calls", None) or keys.pop("function_call", None)
    if speaker == "function_call":
        calls, content = content, None
    calls = _calls(calls) if calls else []
    parts = content if isinstance(content, list) else []
    if isinstance(content, list):
        content = _join_parts(parts, keys, calls)
        kinds = [part["type"] for part in parts if _PARTS[part["type"]][0] != "content"]
        if kinds and role != "assistant":
            raise BadContent(f"has a {kinds[0]!r} part, but only the assistant's messages can. Move it.")
    if calls:
        keys["tool_calls"] = [_tool_call(call) for call in calls]
    elif content is None:
        raise BadContent("has no content. Give it 'content' or 'value'.")
    if content is not None and not isinstance(content, str):
        raise BadContent(f"has the content {quoted(content)}, but it must be a string or a list of parts.")
    message = {"role": role, "content": content or "", **keys}
    _refuse_unsupported(message)
    return Turn(_with_reasoning_aliases(message), _is_trained(message, parts))


def _join_parts(parts: list[Any], keys: dict[str, Any], calls: list[Any]) -> str:
    """The text of a list of parts. Its reasoning goes into `keys`, and its calls into `calls`."""
    found: dict[str, list[Any]] = {"content": [], "reasoning": [], "calls": []}
    has_answered = False
    for part in parts:
        kind = part.get("type") if isinstance(part, dict) else None
        if not isinstance(kind, str) or kind not in _PARTS:
            raise BadContent(
                f"has a part of type {quoted(kind)}, {quoted(part)}, but only parts of type 'text', "
                "'reasoning' and 'tool_call' are read, and images if image_tokens is set. Remove it."
            )
        _refuse_unsupported(part)
        field, names = _PARTS[kind]
        value = next((part[name] for name in names if part.get(name) is not None), None)
        if field == "calls":
            found[field] += [part] if value is None else _calls(value)
        elif not isinstance(value, str):
            raise BadContent(f"has the part {quoted(part)}, which must have a string as {names[0]!r}.")
        else:
            found[field].append(value)
        if field == "reasoning" and has_answered:
            raise BadContent("has a 'reasoning' part after its answer has begun. Split the message there.")
        if field == "calls" or (field == "content" and str(value).strip()):
            has_answered = True
    if reasoning := "".join(found["reasoning"]):
        if any(keys.get(name) and keys[name] != reasoning for name in REASONING):
            raise BadContent("has a 'reasoning' part, and other reasoning in a key. Keep one of the two.")
        keys[REASONING[0]] = reasoning
    if calls and found["calls"]:
        raise BadContent("has both 'tool_calls' and 'tool_call' parts. Keep one of the two.")
    calls += found["calls"]
    return "".join(found["content"])


def _refuse_unsupported(keys: dict[str, Any]) -> None:
    for key, value in keys.items():
        if key in _UNSUPPORTED and not is_empty(value):
            raise BadContent(f"has {key!r}, but {_UNSUPPORTED[key]}.")
    if keys.get("role") == "assistant":  # torchtune's
        if keys.get("ipython"):
            raise BadContent("has 'ipython' set, but a call is read from 'tool_calls'. Move it there.")
        if not keys.get("eot", True):
            raise BadContent("has 'eot' false, but the chat template decides where turns end. Remove it.")


def _with_reasoning_aliases(message: Message) -> Message:
    """Templates read reasoning under two names, so transformers fills in both."""
    for name in REASONING:
        if name in message:
            if message[name] and not isinstance(message[name], str):
                raise BadContent(f"has the {name} {quoted(message[name])}, but it must be a string.")
            return {"thinking": message[name], **message, "reasoning_content": message[name]}
    return message


def _is_trained(message: Message, parts: list[Message]) -> bool:
    """Whether a message is trained, by the flags on it and on its content parts, which must agree."""
    said = _flags(message)
    of_parts = [_flags(part) for part in parts]
    for flags in of_parts:
        said += flags
    names = " and ".join(sorted({repr(name) for name, _ in said}))
    verdicts = {verdict for _, verdict in said}
    if message["role"] != "assistant":
        if True in verdicts:
            raise BadContent(
                f"is to be trained by its {names}, but only the assistant's messages are. Remove that key."
            )
        return False
    if not _flags(message) and not all(of_parts):
        verdicts.add(True)  # A part that says nothing is trained.
    if len(verdicts) > 1:
        raise BadContent(
            f"is both trained and not by {names}, but a message is trained whole or not at all. "
            "Make them agree, or split the message."
        )
    return False not in verdicts


def _flags(keys: dict[str, Any]) -> list[tuple[str, bool]]:
    """The flags among `keys`, each with whether it asks for training."""
    found = [(key, value) for key, value in keys.items() if key in _FLAGS and value is not None]
    for key, value in found:
        if value not in (0, 1):
            raise BadContent(f"has the {key} {quoted(value)}, but it must be 0 or 1, or false or true.")
    return [(key, value == _FLAGS[key]) for key, value in found]


def _calls(value: Any) -> list[Any]:
    try:
        return as_list("tool_calls", value)
    except BadContent as problem:
        raise BadContent(f"has calls that cannot be read: {problem}") from None


def _tool_call(call: Any) -> dict[str, Any]:
    """A call in OpenAI's layout. Its arguments are an object or valid JSON text, as they were stored."""
    function = call.get("function") or call if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadContent(f"has the tool call {quoted(call)}, which must have a 'name' and 'arguments'.")
    arguments = next((function[key] for key in _ARGUMENT_KEYS if function.get(key) is not None), None)
    if arguments is None and (unknown := function.keys() - {"name", "id", "type", "index", *_ARGUMENT_KEYS}):
        raise BadContent(f"has a tool call that has {quoted(min(unknown))}, but no 'arguments'.")
    arguments = arguments or {}
    if isinstance(arguments, str):
        try:
            parsed("arguments", arguments)
        except BadContent as problem:
            raise BadContent(f"has a tool call whose {problem}") from None
    identifier = {"id": call["id"]} if call.get("id") else {}
    return {**identifier, "type": "function", "function": {"name": function["name"], "arguments": arguments}}
