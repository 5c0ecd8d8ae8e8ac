"""Makes the text that is tokenised from a record's content, and checks that it is what the record means.

Plain text is trained whole. A prompt and a completion that are strings become one document, of which the
completion is trained. Anything else is a conversation, which the chat template renders. The checks report
likely mistakes, such as a column that would be left out, by a name that the `allow` key can list.
"""

import contextlib
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jax_pretrain_data._src.core import checks
from jax_pretrain_data._src.core.errors import BadContent, quoted
from jax_pretrain_data._src.text.columns import Content, Record, columns_line, meanings
from jax_pretrain_data._src.text.conversation import (
    IMAGE,
    WAS_A_PART,
    Conversation,
    Message,
    after_prompt,
    alpaca_prompt,
    as_content,
    as_context,
    completion_as_messages,
    from_turns,
    plain_turn,
    read_turns,
    spells_messages,
)
from jax_pretrain_data._src.text.encoded import Span
from jax_pretrain_data._src.text.limits import check_nesting
from jax_pretrain_data._src.text.options import ContentOptions
from jax_pretrain_data._src.text.tokenizers.encoder import Encoder
from jax_pretrain_data._src.text.tokenizing import RecordText, Spliced, record_text, spliced_text
from jax_pretrain_data._src.text.values import as_text, is_empty, is_text

_VERDICT = re.compile(
    r"\s*(?:true|false|yes|no|[tfyn]|good|bad|(?:un)?desirable|chosen|accepted|rejected|positive|negative"
    r"|(?:in)?correct|wrong|(?:dis)?liked?|(?:dis)?preferred|thumbs.?(?:up|down)|[-+]?[01](?:\.0*)?)\s*",
    re.IGNORECASE,
)
_NOT_WORDING = re.compile(rf"{IMAGE}|{WAS_A_PART}|<image>|[\W_]")
_ONE_WORD = re.compile(r"[^\W\d]{1,12}[.!?]?")


def text_of(record: Record, kind: Content, encoder: Encoder, options: ContentOptions) -> RecordText:
    """The text of a record that is neither token ids nor a pair, and has no images."""
    if isinstance(spliced := record.get("text"), Spliced):
        return _spliced(spliced, kind, encoder)
    if kind is Content.TEXT:
        _check_document([text := _plain_text(record, "text")], encoder)
        return record_text(encoder.aliased(text), encoder, trained=None, needs_ends=True)
    if kind is Content.COMPLETION:
        if (with_messages := completion_as_messages(record)) is None:
            prompt, completion = (_plain_text(record, name) for name in kind.needed)
            check_prompt(prompt, [completion])
            check_other_columns(record, kind.needed, [prompt, completion])
            return completion_text(record, prompt, completion, encoder)
        record = with_messages
    text, trained = render(conversation_of(record, kind), encoder, options)
    return record_text(text, encoder, trained=trained, needs_ends=False)


def conversation_of(record: Record, kind: Content) -> Conversation:
    """Reads a record's conversation. A prompt and a completion must be messages already."""
    if kind is Content.COMPLETION:
        prompt, completion = (read_turns(name, record[name]) for name in kind.needed)
        turns = as_context(prompt) + after_prompt(prompt, completion)
    elif kind is Content.ALPACA:
        turns = [*alpaca_prompt(record), plain_turn("assistant", as_text("output", record["output"]))]
    else:
        turns = read_turns(kind.needed[0], record[kind.needed[0]])
    conversation = from_turns(record, turns)
    texts = [message["content"] for message in conversation.messages]
    if kind is Content.ALPACA:
        check_prompt(texts[-2], texts[-1:])
    lacks_answer = conversation.messages[-1]["role"] != "assistant"
    check_other_columns(record, kind.needed + kind.optional, texts, lacks_answer=lacks_answer)
    return conversation


def render(conversation: Conversation, encoder: Encoder, options: ContentOptions) -> tuple[str, list[Span]]:
    """What the chat template makes of a conversation, and the spans of it that are trained."""
    _check_conversation(conversation.messages, encoder)
    if options.train_on == "last":
        conversation = conversation._replace(trained=conversation.trained[-1:])
    return encoder.chat_template(with_tools=bool(conversation.tools)).render(conversation)


def completion_text(record: Record, prompt: str, completion: str, encoder: Encoder) -> RecordText:
    """Two strings of `record` as one document, of which the second is trained."""
    for name in Content.COMPLETION.optional:
        if not is_empty(record.get(name)):
            names = "instruction: prompt" + (", output: completion" if "completion" in record else "")
            raise BadContent(
                f"a plain 'prompt' has no place for {name!r}. To use the chat template, give its columns "
                f"Alpaca's names, as in `columns: {{{names}}}`."
            )
    _check_document([prompt, completion], encoder)
    prompt = encoder.aliased(prompt)
    text = prompt + encoder.aliased(completion)
    return record_text(text, encoder, trained=[(len(prompt), len(text))], needs_ends=True)


def _spliced(text: Spliced, kind: Content, encoder: Encoder) -> RecordText:
    if kind is not Content.TEXT:
        raise BadContent(
            f"`preprocess` changed its 'text', but its {kind.needed[0]!r} would be trained instead. Set "
            "`columns: {text: text}`, or remove the transform."
        )
    if 0 <= text.opening < len(text.parts) and isinstance(opening := text.parts[text.opening], str):
        _check_control_token(encoder.controls.at_start(opening), encoder)
    return spliced_text(text, encoder)


def _plain_text(record: Record, name: str) -> str:
    if isinstance(value := record[name], bytes) and _is_tf_example(value):
        raise BadContent(
            "it is a serialised tf.train.Example, not text. Parse it in your source, or read the files "
            "with `format: tf_example` or `format: tfds`."
        )
    return as_text(name, value)


def _is_tf_example(data: bytes) -> bool:
    r"""Whether `data` is a serialised `Example` or `SequenceExample`, which can pass for UTF-8 text.

    >>> _is_tf_example(b"\n\x10\n\x0e\n\x04text\x12\x06\n\x04\n\x02Hi"), _is_tf_example(b"\nHi")
    (True, False)
    """
    if not data.startswith((b"\n", b"\x12")):  # the tags of its two fields, each a map of names to lists
        return False
    from google.protobuf import empty_pb2, message, unknown_fields

    def fields(serialised: bytes) -> list[tuple[int, bytes]]:
        found = unknown_fields.UnknownFieldSet(empty_pb2.Empty.FromString(serialised))
        return [(field.field_number, field.data) for field in found if isinstance(field.data, bytes)]

    try:
        entries = [fields(entry) for _, features in fields(data) for _, entry in fields(features)]
    except message.DecodeError:
        return False
    return bool(entries) and all(sorted(number for number, _ in entry) == [1, 2] for entry in entries)


# Checks


def suspects(texts: Iterable[str], encoder: Encoder) -> list[str]:
    """The texts that start or end in a control token, or spell messages.

    For speed, their first and last characters rule most texts out.
    """
    controls = encoder.controls
    initials, finals = controls.initials, controls.finals
    return [
        text
        for text in map(str.strip, texts)
        if text and (text[0] in '[{"' or text[0] in initials or text[-1] in finals)
        if controls.at_an_end(text) or spells_messages(text)
    ]


def _check_document(texts: Sequence[str], encoder: Encoder) -> None:
    """Checks a document, which is `texts` joined."""
    _check_control_token(encoder.controls.at_an_end("".join(texts)), encoder)
    for text in texts:
        _check_parsed(text)


def _check_conversation(messages: list[Message], encoder: Encoder) -> None:
    controls = encoder.controls
    if suspects([message["content"] for message in messages], encoder):
        for message in messages:
            role, text = message["role"], message["content"]
            # A question may well end in the name of a token, and tools do answer in JSON.
            token = controls.at_an_end(text) if role == "assistant" else controls.at_start(text)
            _check_control_token(token, encoder)
            if role != "tool":
                _check_parsed(text)
    questions = [message["content"] for message in messages if message["role"] == "user"]
    prompts = questions or [message["content"] for message in messages if message["role"] != "assistant"]
    if not any(map(str.strip, prompts)):
        _report_empty_prompt()


def _check_control_token(name: str | None, encoder: Encoder) -> None:
    """Reports text that a chat template has already written, since it would lose its control tokens."""
    if name and not encoder.options.parse_special_tokens:
        checks.report("templated_text", encoder.templated_problem(name))


def _check_parsed(text: str) -> None:
    if spells_messages(text):
        checks.report(
            "unparsed_text",
            f"its text {quoted(text)} is messages written out as JSON or by Python, and would be trained "
            "with its brackets and keys. Store them as lists, or parse them with `preprocess`.",
        )


def check_prompt(prompt: str, answers: Sequence[str]) -> None:
    """Checks a prompt and its answers that are all strings."""
    if not (prompt := prompt.strip()):
        _report_empty_prompt()
    # The answer to "Hello" may start in the same word.
    elif all(answer.lstrip().startswith(prompt) for answer in answers) and not _ONE_WORD.fullmatch(prompt):
        checks.report(
            "repeated_prompt",
            f"its answer starts with its prompt, {quoted(prompt)}, which would come twice and be trained. "
            "Cut it from the answer, as `preprocess` can.",
        )


def _report_empty_prompt() -> None:
    checks.report(
        "empty_prompt",
        "its prompt is empty, so its answer would be trained without a question. Fill it in, or name the "
        "column that holds it with `columns`.",
    )


def check_other_columns(
    record: Record, used: Collection[str], texts: Sequence[str], *, lacks_answer: bool = False
) -> None:
    """Checks that no column but the `used` ones would change what is trained.

    Args:
        texts: All that was read from the record. A column that only repeats some of it loses nothing.
        lacks_answer: Whether the record's last message is not the assistant's.
    """
    for name, meaning in meanings(tuple(record)).items():
        if name in used or (value := record[name]) is None or meaning == "text":
            continue
        if meaning == "label":
            if _is_verdict(value, answer=texts[-1]):
                checks.report(
                    "ignored_columns",
                    f"its {name!r} is {quoted(value)}, which may say whether the answer is a good one, but "
                    "all answers would be trained alike. List it in the source's `keep_columns`, as a number "
                    "or a boolean.",
                )
        elif meaning == "image":
            if not is_empty(value) and not any(IMAGE in text for text in texts):
                checks.report(
                    "ignored_columns",
                    f"its {name!r} may be an image, which would be left out. Set the key image_tokens, and "
                    f"name it with {columns_line({'image': name})}.",
                )
        elif (lacks_answer or meaning != "output") and _is_lost(name, value, texts):
            ours = _free_name(meaning, record, used)
            mapping = f"Name it with {columns_line({ours: name})}, or add" if ours else "Add"
            checks.report(
                "ignored_columns",
                f"its {name!r} is {quoted(value)}, which would be left out. {mapping} it to the text with "
                "`preprocess`.",
            )


def _free_name(meaning: str, record: Record, used: Collection[str]) -> str | None:
    """Our name under which a column of this meaning would be read, unless another column has it."""
    if meaning in ("instruction", "input"):
        if "chosen" in used and "instruction" not in used:  # a pair that lacks its prompt
            meaning = "instruction" if "system" in record else "prompt"
            used = [*used, meaning]
        else:
            meaning = "input"
    return meaning if meaning in used and is_empty(record.get(meaning)) else None


def _is_verdict(value: Any, answer: str) -> bool:
    """Whether a label says if the answer is good. A class, which is the answer itself, does not."""
    if (
        isinstance(value, list) and value and all(isinstance(item, bool) for item in value)
    ):  # a verdict for each step
        return True
    value = value.decode(errors="replace") if isinstance(value, bytes) else value
    if not isinstance(value, str | int | float | np.generic) or not _VERDICT.fullmatch(str(value)):
        return False
    return isinstance(value, bool | np.bool_) or str(value).strip().lower() != answer.strip().lower()


def _is_lost(name: str, value: Any, texts: Sequence[str]) -> bool:
    """Whether a cell holds any wording that `texts` lack."""
    check_nesting(value)
    whole = "".join(texts)
    missing = [text for text in _texts_in(name, value) if text not in whole]
    # Whoever built a prompt from it may have changed its spacing and punctuation.
    wording = _NOT_WORDING.sub("", whole) if missing else ""
    return any(_NOT_WORDING.sub("", text) not in wording for text in missing)


def _texts_in(name: str, value: Any) -> Iterator[str]:
    if is_text(value):
        with contextlib.suppress(BadContent):
            value = as_content(name, value)
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping):
        for key, item in value.items():
            if key not in ("role", "from", "type"):
                yield from _texts_in(name, item)
    elif isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.dtype.kind in "OSU"):
        for item in np.atleast_1d(value) if isinstance(value, np.ndarray) else value:
            yield from _texts_in(name, item)
