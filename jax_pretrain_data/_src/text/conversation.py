"""Every layout of a conversation, brought to the one that chat templates take."""

import contextlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from jax_pretrain_data._src.core import checks
from jax_pretrain_data._src.core.errors import BadContent, quoted
from jax_pretrain_data._src.text.limits import MAX_MESSAGES
from jax_pretrain_data._src.text.messages import Message, Turn, read_turn, simple_turns, spells_messages
from jax_pretrain_data._src.text.values import as_list, as_structure, as_text, is_text, parsed

# Arguments of transformers' `apply_chat_template` that are not a template's own variables.
RESERVED_VARIABLES = ("messages", "tools", "add_generation_prompt", "continue_final_message", "chat_template")


class Conversation(NamedTuple):
    messages: list[Message]
    tools: list[Any]
    trained: list[int]  # the places of the assistant messages to train on
    variables: dict[str, Any]  # the record's own, for the template
    image_marker: str = ""  # what stands for an image in the text, if its messages have any


def from_messages(record: Mapping[str, Any], column: str) -> Conversation:
    return from_turns(record, read_turns(column, record[column]))


def from_completion(record: Mapping[str, Any]) -> Conversation:
    """A record that `completion_as_messages` gave. Only the completion is trained."""
    prompt, completion = (read_turns(name, record[name]) for name in ("prompt", "completion"))
    return from_turns(record, as_context(prompt) + after_prompt(prompt, completion))


def from_alpaca(record: Mapping[str, Any]) -> Conversation:
    prompt, answer = alpaca_prompt(record), as_text("output", record["output"])
    return from_turns(record, [*prompt, Turn({"role": "assistant", "content": answer}, is_trained=True)])


def as_content(name: str, value: Any) -> Any:
    """A prompt or an answer: a string, or else messages, also if they are stored as JSON text."""
    if not is_text(value):
        return value
    if spells_messages(text := as_text(name, value)):
        with contextlib.suppress(BadContent):  # The check of the text refuses it.
            messages = as_list(name, parsed(name, text))
            if all(isinstance(one, dict) and ("role" in one or "from" in one) for one in messages):
                return messages
    return text


def as_messages(name: str, value: Any, role: str) -> Any:
    """`as_content`, with a string as one message of this role."""
    content = as_content(name, value)
    return [{"role": role, "content": content}] if isinstance(content, str) else content


def completion_as_messages(record: Mapping[str, Any]) -> Mapping[str, Any] | None:
    """The record with its `prompt` and `completion` as messages, or None if they are one plain text."""
    prompt, completion = as_content("prompt", record["prompt"]), record["completion"]
    if isinstance(prompt, str) and is_text(completion):  # A plain prompt may ask for messages as JSON.
        return None
    prompt, completion = (
        as_messages("prompt", prompt, "user"),
        as_messages("completion", completion, "assistant"),
    )
    return {**record, "prompt": prompt, "completion": completion}


def as_context(turns: list[Turn]) -> list[Turn]:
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


def alpaca_prompt(record: Mapping[str, Any]) -> list[Turn]:
    history = as_list("history", record.get("history"))
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise BadContent(f"'history' is {quoted(history)}, but must be a list of [question, answer] pairs.")
    pairs = [[as_text("history", text) for text in pair] for pair in history]
    parts = (as_text("instruction", record["instruction"]), _optional_text(record, "input"))
    turns = []
    for question, answer in pairs:
        turns.append(Turn({"role": "user", "content": question}, is_trained=False))
        turns.append(Turn({"role": "assistant", "content": answer}, is_trained=True))
    return [*turns, Turn({"role": "user", "content": "\n".join(filter(None, parts))}, is_trained=False)]


def _optional_text(record: Mapping[str, Any], name: str) -> str:
    return "" if record.get(name) is None else as_text(name, record[name])


def read_turns(column: str, value: Any) -> list[Turn]:
    return simple_turns(value) or [
        read_turn(number, stored) for number, stored in enumerate(as_list(column, value))
    ]


def from_turns(record: Mapping[str, Any], turns: list[Turn]) -> Conversation:
    if len(turns) > MAX_MESSAGES:
        raise BadContent(f"it has {len(turns):,} messages, over the limit of {MAX_MESSAGES:,}. Split it.")
    if system := _optional_text(record, "system"):
        if not turns or turns[0].message["role"] != "system":
            turns = [Turn({"role": "system", "content": system}, is_trained=False), *turns]
        elif turns[0].message["content"] != system:
            raise BadContent("its 'system' column differs from its system message. Keep one of the two.")
    trained = [place for place, turn in enumerate(turns) if turn.is_trained]
    if not trained:
        raise BadContent("it has no assistant message to train on. Add the answer, or remove the record.")
    return Conversation([turn.message for turn in turns], _tools(record), trained, _variables(record))


def _tools(record: Mapping[str, Any]) -> list[Any]:
    """OpenAI's older files call them `functions`."""
    tools, functions = (as_list(name, record.get(name)) for name in ("tools", "functions"))
    if tools and functions:
        raise BadContent("it has both 'tools' and 'functions'. Keep one of the two.")
    return tools or functions


def _variables(record: Mapping[str, Any]) -> dict[str, Any]:
    """TRL's `chat_template_kwargs`, and verl's `enable_thinking`."""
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
