"""Checks that the prompt and the answers which were read from a record are what it means."""

import contextlib
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jax_pretrain_data._src.core import checks
from jax_pretrain_data._src.core.errors import BadContent, quoted
from jax_pretrain_data._src.text.columns import Record, columns_line, roles
from jax_pretrain_data._src.text.conversation import Conversation, as_content
from jax_pretrain_data._src.text.limits import check_nesting
from jax_pretrain_data._src.text.messages import IMAGE, WAS_A_PART, spells_messages
from jax_pretrain_data._src.text.tokenizers.encoder import Encoder
from jax_pretrain_data._src.text.values import is_empty, is_text

_VERDICT = re.compile(
    r"\s*(?:true|false|yes|no|[tfyn]|good|bad|(?:un)?desirable|chosen|accepted|rejected|positive|negative"
    r"|(?:in)?correct|wrong|(?:dis)?liked?|(?:dis)?preferred|thumbs.?(?:up|down)|[-+]?[01](?:\.0*)?)\s*",
    re.IGNORECASE,
)
_NOT_WORDING = re.compile(rf"{IMAGE}|{WAS_A_PART}|<image>|[\W_]")
_ONE_WORD = re.compile(r"[^\W\d]{1,12}[.!?]?")


def suspects(texts: Iterable[str], encoder: Encoder) -> list[str]:
    """Those that `check_text` may object to. Their first and last characters clear most texts."""
    controls = encoder.controls
    initials, finals = controls.initials, controls.finals
    return [
        text
        for text in map(str.strip, texts)
        if text and (text[0] in '[{"' or text[0] in initials or text[-1] in finals)
        if controls.at_an_end(text) or spells_messages(text)
    ]


def check_text(texts: Sequence[str], encoder: Encoder) -> None:
    """Checks a document, which is `texts` joined."""
    check_control_token(encoder.controls.at_an_end("".join(texts)), encoder)
    for text in texts:
        _check_parsed(text)


def check_conversation(conversation: Conversation, encoder: Encoder) -> None:
    messages, controls = conversation.messages, encoder.controls
    for message in messages if suspects([one["content"] for one in messages], encoder) else ():
        role, text = message["role"], message["content"]
        # A question may well end in the name of a token, and tools do answer in JSON.
        check_control_token(
            controls.at_an_end(text) if role == "assistant" else controls.at_start(text), encoder
        )
        if role != "tool":
            _check_parsed(text)
    questions = [one["content"] for one in messages if one["role"] == "user"]
    prompts = questions or [one["content"] for one in messages if one["role"] != "assistant"]
    if not any(map(str.strip, prompts)):
        _report_empty_prompt()


def check_control_token(name: str | None, encoder: Encoder) -> None:
    """Text that a chat template has already written would lose its control tokens."""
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
        lacks_answer: Whether its last message is not the assistant's.
    """
    for name, role in roles(tuple(record)).items():
        if name in used or (value := record[name]) is None or role == "text":
            continue
        if role == "label":
            if _is_verdict(value, answer=texts[-1]):
                checks.report(
                    "ignored_columns",
                    f"its {name!r} is {quoted(value)}, which may say whether the answer is a good one, but "
                    "all answers would be trained alike. List it in the source's `keep_columns`, as a number "
                    "or a boolean.",
                )
        elif role == "image":
            if not is_empty(value) and not any(IMAGE in text for text in texts):
                checks.report(
                    "ignored_columns",
                    f"its {name!r} may be an image, which would be left out. Set the key image_tokens, and "
                    f"name it with {columns_line({'image': name})}.",
                )
        elif (lacks_answer or role != "output") and _is_lost(name, value, texts):
            ours = _free_name(role, record, used)
            mapping = f"Name it with {columns_line({ours: name})}, or add" if ours else "Add"
            checks.report(
                "ignored_columns",
                f"its {name!r} is {quoted(value)}, which would be left out. {mapping} it to the text with "
                "`preprocess`.",
            )


def _free_name(role: str, record: Record, used: Collection[str]) -> str | None:
    """Our name under which a column of this role would be read, unless another column has it."""
    if role in ("instruction", "input"):
        is_pair = "chosen" in used and "instruction" not in used
        role = ("instruction" if "system" in record else "prompt") if is_pair else "input"
        used = [*used, role] if is_pair else used
    return role if role in used and is_empty(record.get(role)) else None


def _is_verdict(value: Any, answer: str) -> bool:
    """A label that is the answer itself, as in classifying, is none."""
    if isinstance(value, list) and value and all(isinstance(item, bool) for item in value):  # one a step
        return True
    value = value.decode(errors="replace") if isinstance(value, bytes) else value
    if not isinstance(value, str | int | float | np.generic) or not _VERDICT.fullmatch(str(value)):
        return False
    return isinstance(value, bool | np.bool_) or str(value).strip().lower() != answer.strip().lower()


def _is_lost(name: str, value: Any, texts: Sequence[str]) -> bool:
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
