"""`pairs: true`: a record with a chosen and a rejected answer becomes both sides, one after the other.

A *side* is the prompt with one of the answers. `texts_of_pair` finds the prompt, in a column of its own or as
the start that the answers share, and makes each side's text. `joined_sides` joins their tokens.
"""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from jax_pretrain_data._src.core.errors import BadContent, quoted
from jax_pretrain_data._src.core.spec import CHOSEN_LENGTH, IGNORE, PROMPT_LENGTH, REJECTED_LENGTH
from jax_pretrain_data._src.text.columns import (
    ANSWERS,
    CHOSEN,
    REJECTED,
    Content,
    Record,
    columns_line,
    likeliest_columns,
    refuse_unsupported,
)
from jax_pretrain_data._src.text.conversation import (
    Turn,
    after_prompt,
    alpaca_prompt,
    as_content,
    as_context,
    as_messages,
    from_turns,
    plain_turn,
    read_turns,
)
from jax_pretrain_data._src.text.encoded import RecordTokens
from jax_pretrain_data._src.text.options import ContentOptions
from jax_pretrain_data._src.text.texts import check_other_columns, check_prompt, completion_text, render
from jax_pretrain_data._src.text.tokenizers.encoder import Encoder
from jax_pretrain_data._src.text.tokenizing import RecordText, record_text
from jax_pretrain_data._src.text.values import as_list, is_empty, is_text

_SIDES = ("chosen", "rejected")
_CONVERSATIONS = ("conversations", "messages")
_EQUAL = "its 'chosen' and 'rejected' are equal, so it prefers nothing. Remove the record."


def texts_of_pair(stored: Record, encoder: Encoder, options: ContentOptions) -> list[RecordText]:
    record = _with_sides(stored)
    refuse_unsupported(record, Content.MESSAGES)
    used = [*_SIDES, *Content.MESSAGES.optional]
    if _is_plain_text(record):
        prompt, answers = _prompt_and_answers(record)
        check_other_columns(record, used, [prompt, *answers])
        return [completion_text(record, prompt, answer, encoder) for answer in answers]
    start, endings, columns = _turns(record)
    texts = [turn.message["content"] for turns in (start, *endings) for turn in turns]
    check_other_columns(record, [*used, *columns], texts)
    if all(is_text(record[side]) for side in _SIDES):
        check_prompt(start[-1].message["content"], [record[side] for side in _SIDES])
    return [_side(record, as_context(start) + ending, encoder, options) for ending in endings]


def _first_present(record: Record, names: Sequence[str]) -> str | None:
    return next((name for name in names if record.get(name) is not None), None)


def _with_sides(stored: Record) -> Record:
    """The record with its answers as `chosen` and `rejected`, and these and its `prompt` as content."""
    record = dict(stored)
    chosen, rejected = _first_present(stored, CHOSEN), _first_present(stored, REJECTED)
    if rejected and stored.keys().isdisjoint(CHOSEN):  # As in ms-swift, the record's own answer is chosen.
        chosen = _first_present(stored, (*_CONVERSATIONS, *ANSWERS))
    for side, name in zip(_SIDES, (chosen, rejected), strict=True):
        if name is None:
            raise BadContent(
                f"it has no {side!r}, which every record of a source of pairs needs. Fill it in, or map our "
                f"name to yours, as in `columns: {{{side}: its_name}}`."
            )
        value = record.pop(name)
        record[side] = as_list(name, value) if name in _CONVERSATIONS else as_content(name, value)
    return record | {"prompt": as_content("prompt", record.get("prompt"))}


def _is_plain_text(record: Record) -> bool:
    if _first_present(record, (*_CONVERSATIONS, "instruction")):
        return False
    return all(is_text(record[side]) for side in _SIDES) and isinstance(record["prompt"], str | None)


def _prompt_and_answers(record: Record) -> tuple[str, list[str]]:
    chosen, rejected = (record[side] for side in _SIDES)
    if record["prompt"] is not None:
        check_prompt(record["prompt"], [chosen, rejected])
        return record["prompt"], [chosen, rejected]
    if not is_empty(record.get("input")):
        raise BadContent("it has 'input' but no 'instruction'. Set `columns: {instruction: input}`.")
    # As in TRL, each answer keeps a character, and the space before it.
    shared = len(os.path.commonprefix([chosen, rejected]))  # noqa: RUF071  # These are not paths.
    if shared == min(len(chosen), len(rejected)) or chosen[:shared].endswith(" "):
        shared -= 1
    if shared < 1:
        raise BadContent(_EQUAL) if chosen == rejected else _no_prompt(record)
    return chosen[:shared], [chosen[shared:], rejected[shared:]]


def _no_prompt(record: Record) -> BadContent:
    named = likeliest_columns(name for name in record if record[name] is not None)
    ours = "instruction" if "system" in named else "prompt"  # Plain text has no place for a system prompt.
    line = columns_line({ours: named.get("instruction") or named.get("input", "its_name")})
    return BadContent(f"it has no prompt, and its answers start differently. Name it with {line}.")


def _turns(record: Record) -> tuple[list[Turn], list[list[Turn]], Sequence[str]]:
    """The turns of the prompt, those of each answer, and the columns that gave the prompt."""
    chosen, rejected = answers = [_answer(side, record[side]) for side in _SIDES]
    prompt, columns = record["prompt"], ["prompt"]
    if prompt is not None and not is_text(prompt):
        start = read_turns("prompt", prompt)
    elif chosen[0].message["role"] != "assistant":  # It is a whole conversation.
        if rejected[0].message["role"] == "assistant" and len(rejected) == 1:  # It replaces the last answer.
            rejected = chosen[:-1] + rejected
        most = min(len(chosen), len(rejected)) - 1
        shared = next((place for place in range(most) if chosen[place] != rejected[place]), most)
        start, answers, columns = chosen[:shared], [chosen[shared:], rejected[shared:]], []
    elif column := _first_present(record, _CONVERSATIONS):
        start, columns = read_turns(column, record[column]), []
        if start and start[-1].message["role"] == "assistant":
            raise BadContent(
                f"its {column!r} ends with an answer, but must stop before it. Remove that turn."
            )
    elif record.get("instruction") is not None:
        start, columns = alpaca_prompt(record), ["instruction", "input", "history"]
    elif prompt is not None:
        start = [plain_turn("user", prompt)]
    else:
        start = []
    if not start:
        raise _no_prompt(record)
    answers = [after_prompt(start, turns) for turns in answers]
    for side, turns in zip(_SIDES, answers, strict=True):
        if not turns[0].is_trained:
            raise BadContent(
                f"its {side!r} goes on from the prompt with a {turns[0].message['role']} message that is not "
                "trained. Give both sides the same prompt, and then an answer each."
            )
    return start, answers, columns


def _answer(side: str, value: Any) -> list[Turn]:
    if not (turns := read_turns(side, as_messages(side, value, "assistant"))):
        raise BadContent(f"its {side!r} is {quoted(value)}, but must hold an answer. Fill it in.")
    return turns


def _side(record: Record, turns: list[Turn], encoder: Encoder, options: ContentOptions) -> RecordText:
    text, trained = render(from_turns(record, turns), encoder, options)
    if trained and turns[-1].is_trained:  # TRL also trains what the template writes after the turn's end.
        trained = [*trained[:-1], (trained[-1][0], len(text))]
    return record_text(text, encoder, trained=trained, needs_ends=False)


def joined_sides(chosen: RecordTokens, rejected: RecordTokens) -> RecordTokens:
    """The tokens of both sides as one record, with the lengths of its prompt and of each side."""
    if np.array_equal(chosen.ids, rejected.ids):
        raise BadContent(_EQUAL)
    starts, labels = [], []
    for name, side in zip(_SIDES, (chosen, rejected), strict=True):
        assert side.labels is not None
        if (side.labels[1:] == IGNORE).all():
            raise BadContent(f"its {name!r} has no token to train on. Fill it in, or remove the record.")
        starts.append(int(np.argmax(side.labels != IGNORE)))
        labels.append(side.labels)
    # Where a token spans the end of the prompt on one side, both answers start at that token.
    prompt = min(starts)
    for side, own, start in zip((chosen, rejected), labels, starts, strict=True):
        own[prompt:start] = side.ids[prompt:start]
    lengths = {PROMPT_LENGTH: prompt, CHOSEN_LENGTH: len(chosen.ids), REJECTED_LENGTH: len(rejected.ids)}
    return RecordTokens(
        np.concatenate([chosen.ids, rejected.ids]),
        np.concatenate(labels),
        per_record={name: np.array([length], np.int32) for name, length in lengths.items()},
    )
