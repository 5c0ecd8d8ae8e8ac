"""Recognises what a record holds (text, a conversation or token ids) by the names of its columns.

"Our" names are those in `Content`; the `columns` key maps them to a file's own. A column that would change
what is trained but is not read is refused. The usual names of other data sets serve only to refuse such
columns and to suggest a `columns` line: nothing is read under a guessed name.
"""

import contextlib
import enum
import functools
import itertools
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

from jax_pretrain_data._src.core.errors import BadContent, ConfigError, quoted, suggest
from jax_pretrain_data._src.text.conversation import MEDIA
from jax_pretrain_data._src.text.keep_columns import without_kept
from jax_pretrain_data._src.text.options import AS_USUAL, ContentOptions
from jax_pretrain_data._src.text.stored_ids import ID_COLUMNS
from jax_pretrain_data._src.text.values import is_empty, is_text

Record = Mapping[str, Any]
Columns = Mapping[str, str] | None  # our name for a column, mapped to the file's

_OF_CONVERSATIONS = ("system", "tools", "functions", "chat_template_kwargs", "enable_thinking")
_UNUSED = "unused"  # Our names that start so set a column aside, which would otherwise be refused.
_SAMPLED = 64  # records, in which to look for unused columns


class Content(enum.Enum):
    """The columns that each kind of content needs, and those that it may have. The first to match wins."""

    IDS = ID_COLUMNS[:1], ID_COLUMNS[1:]
    MESSAGES = ("messages",), _OF_CONVERSATIONS
    SHAREGPT = ("conversations",), _OF_CONVERSATIONS
    COMPLETION = ("prompt", "completion"), _OF_CONVERSATIONS
    ALPACA = ("instruction", "output"), ("input", "history", *_OF_CONVERSATIONS)
    TEXT = ("text",), ()

    def __init__(self, needed: tuple[str, ...], optional: tuple[str, ...]) -> None:
        self.needed, self.optional = needed, optional


CHOSEN, REJECTED = ((side, f"{side}_messages", f"{side}_response") for side in ("chosen", "rejected"))
ANSWERS = ("output", "completion", "response", "answer")
_OF_PAIRS = (
    *(*CHOSEN, *REJECTED, *ANSWERS),
    *("prompt", "conversations", "messages", "instruction", "input", "history", *_OF_CONVERSATIONS),
)
IMAGE_COLUMNS = ("image", "images")
_RANKED = (*CHOSEN, *REJECTED)
# Our names, each with the names that data sets use for it (as `_spelling` writes them), the likeliest first.
_USUAL_NAMES = {
    "instruction": "prompt instruction question query problem userprompt inputtext input",
    "input": "context ctx passage paragraph article document doc background knowledge choice option",
    "history": "history chathistory",
    "system": "system systemprompt sysprompt systemmessage systeminstruction",
    "tools": "tooldefinition",
    "output": "output completion response solution answer target",
    "rejected": "rejectedanswer rejectedcompletion rejectedoutput",
    "label": "label ktotag ktolabel desirable isdesirable isgood thumbsup",
    "image": "image imagepath imagefile img imgpath picture photo",
    "text": "text content body code",
}
_MEANINGS = {usual: meaning for meaning, names in _USUAL_NAMES.items() for usual in names.split()}
_IDENTIFIER = re.compile(r"(?i)(^|_)(id|key|url|path)$|sha$|hash$")
# Columns that weigh a record or its tokens, each with the value that changes nothing.
_WEIGHTS = {
    **dict.fromkeys(("weight", "loss_weight", "loss_weights", "sample_weight", "loss_scale"), 1),
    **dict.fromkeys(("train", "training", "loss_mask", "completion_mask", "assistant_masks"), 1),
    "masked": 0,
}
_WEIGHTS_AND_MEDIA = frozenset({*_WEIGHTS, *MEDIA})


def as_record(item: Any) -> Record | BadContent:
    """A source's item as a record. A bare text or list of ids stands for the record with just that column."""
    if isinstance(item, dict | Mapping):
        return item
    if isinstance(item, str | bytes):
        return {"text": item}
    if isinstance(item, list) or getattr(item, "ndim", 0) == 1:
        return {"input_ids": item}
    return BadContent(
        f"it is {quoted(item)}, but a record is a mapping of columns, a text or a list of token ids. "
        "Convert it to one of these."
    )


def renamed(record: Record | BadContent, columns: Columns) -> Record | BadContent:
    """`record` with the file's column names replaced by ours."""
    if not columns or isinstance(record, BadContent):
        return record
    for ours, theirs in columns.items():
        if theirs not in record and not ours.startswith(_UNUSED):
            return BadContent(f"`columns` names {quoted(theirs)}, but the record has {quoted(list(record))}.")
    others = {name: value for name, value in record.items() if name not in columns.values()}
    return others | {ours: record[theirs] for ours, theirs in columns.items() if theirs in record}


def _further_columns(options: ContentOptions) -> tuple[str, ...]:
    """The columns that are read only because of `keep_columns`, `pairs` or `image_tokens`."""
    of_images = IMAGE_COLUMNS if options.image_tokens else ()
    return (*options.keep_columns, *(_OF_PAIRS if options.pairs else of_images))


def content_columns(columns: Columns, options: ContentOptions, raw_columns: Collection[str]) -> Columns:
    """The `columns` key without names that only transforms read. Refuses any other that is not ours.

    A misspelt name would hide a column such as the labels.
    """
    known = dict.fromkeys(name for kind in Content for name in kind.needed + kind.optional)
    known |= dict.fromkeys(_further_columns(options))
    if columns and (others := set(raw_columns).difference(known)):
        columns = {ours: theirs for ours, theirs in columns.items() if ours not in others} or None
    for name in columns or ():
        if name not in known and not name.startswith(_UNUSED):
            raise ConfigError(
                f"columns: {quoted(name)} is none of our names, which go on the left. {suggest(name, known)}"
            )
    return columns


def candidates(columns: Columns) -> list[Content]:
    """The kinds of content to look for. A column that the user names decides, whatever else a record has."""
    return [kind for kind in Content if set(kind.needed).intersection(columns or ())] or list(Content)


def recognise(record: Record, kinds: list[Content]) -> Content:
    """The first of `kinds` that the record holds. Raises `BadContent` if there is none."""
    found = next((kind for kind in kinds if all(record.get(name) is not None for name in kind.needed)), None)
    if len(kinds) == len(Content):
        _refuse_preferences(record, found)
    if found:
        refuse_unsupported(record, found)
        return found
    for kind in kinds:
        if all(name in record for name in kind.needed):
            null = next(name for name in kind.needed if record[name] is None)
            raise BadContent(f"{null!r} is null. Fill it in, or remove the record.")
    expected = ", ".join(" with ".join(map(repr, kind.needed)) for kind in kinds)
    raise BadContent(
        f"it has the columns {', '.join(map(quoted, list(record)[:20])) or '(none)'}, but needs one of: "
        f"{expected}. Map our name to yours, as in {columns_line(suggested_columns(record, kinds))}."
    )


def suggested_columns(record: Record, kinds: list[Content]) -> dict[str, str]:
    """What `columns` may have to say of a record that is none of `kinds`.

    >>> suggested_columns({"id": "1f0c9a7e55d3b2", "body": "A tide table"}, list(Content))
    {'text': 'body'}
    """
    cells = {name: value for name, value in record.items() if isinstance(name, str)}
    texts = [
        name
        for name, value in cells.items()
        if isinstance(value, str | bytes | None) and not _IDENTIFIER.search(name)
    ]
    lists = {name: value[0] for name, value in cells.items() if isinstance(value, list) and value}
    chats = [name for name, first in lists.items() if isinstance(first, Mapping)]
    texts.sort(key=lambda name: len(cells[name] or ""), reverse=True)
    named = likeliest_columns(cells)
    prompt = named.get("instruction")
    unnamed = [name for name in texts if name not in named.values() and not chats and "text" not in named]
    if prompt and (answer := named.get("output") or next(iter(unnamed), None)):
        further = {meaning: named[meaning] for meaning in ("input", "system") if named.get(meaning) in texts}
        is_alpaca = further or prompt == "instruction" or answer == "output"
        if prompt in texts and (is_alpaca or Content.COMPLETION not in kinds):
            return {"instruction": prompt, "output": answer, **further}
        return {"prompt": prompt, "completion": answer}
    if named.get("text") in texts:
        return {"text": named["text"]}
    if chats:
        return {"messages": chats[0]}
    if ids := [name for name, first in lists.items() if type(first) is int and re.search("tokens|ids", name)]:
        return {"input_ids": ids[0]}
    return {"text": texts[0] if texts else "its_name"}


def columns_line(columns: Mapping[str, str]) -> str:
    """A `columns` line for an error message to suggest.

    >>> columns_line({"prompt": "prompt", "completion": "no", "system": "a b"})
    "`columns: {completion: 'no', system: 'a b'}`"
    """
    renames = {ours: theirs for ours, theirs in columns.items() if ours != theirs} or columns
    is_bare = re.compile(r"(?i)(?!(yes|no|on|off|true|false|null)$)[a-z_]\w*").fullmatch
    pairs = (f"{ours}: {theirs if is_bare(theirs) else quoted(theirs)}" for ours, theirs in renames.items())
    return f"`columns: {{{', '.join(pairs)}}}`"


def _spelling(name: str) -> str:
    """A name in a form that is the same for `systemPrompt`, `System prompts` and `system_prompt`."""
    letters = re.sub("[ _-]", "", name.lower())
    return re.sub("ies$", "y", letters).removesuffix("s")


@functools.lru_cache(maxsize=256)
def meanings(names: tuple[Any, ...]) -> Mapping[str, str]:
    """The columns that have a usual name, each with our name for such a column."""
    spelt = {name: _spelling(name) for name in names if isinstance(name, str)}
    return {name: _MEANINGS[spelling] for name, spelling in spelt.items() if spelling in _MEANINGS}


def likeliest_columns(names: Iterable[Any]) -> dict[str, str]:
    """The likeliest of these columns for each of our names.

    >>> likeliest_columns(["system_prompt", "input", "Question", "id"])
    {'instruction': 'Question', 'system': 'system_prompt'}
    """
    found = meanings(tuple(names))
    ranked = sorted(found, key=lambda name: list(_MEANINGS).index(_spelling(name)), reverse=True)
    return dict(sorted({found[name]: name for name in ranked}.items()))


def _refuse_preferences(record: Record, found: Content | None) -> None:
    if names := [name for name in _RANKED if not isinstance(record.get(name), int | float | None)]:
        if found:
            alone = {found.needed[0]: found.needed[0]}
        else:
            alone = {"completion" if is_text(record[names[0]]) else "messages": names[0]}
        raise BadContent(
            f"it has the preference columns {', '.join(map(repr, names))}, which would be lost. Set the "
            f"source's `pairs: true`. To train without that, name the content, as in {columns_line(alone)}."
        )
    is_judged = isinstance(record.get("label"), bool | np.bool_)
    if found not in (Content.IDS, Content.TEXT, None) and (is_judged or record.get("kto_tag") is not None):
        name = "label" if is_judged else "kto_tag"
        raise BadContent(
            f"it has the preference columns {name!r}, which would be lost. List it in the source's "
            f"`keep_columns`, or train on every answer with {columns_line({_UNUSED: name})}."
        )


def _refusable(kind: Content) -> Collection[str]:
    """The columns that would change what `kind` trains, but are not supported."""
    if kind is Content.IDS:
        return ()
    return _WEIGHTS if kind is Content.TEXT else _WEIGHTS_AND_MEDIA


def refuse_unsupported(record: Record, kind: Content) -> None:
    refusable = _refusable(kind)
    for name in record:
        if name not in refusable or is_empty(value := record[name]):
            continue
        if name in IMAGE_COLUMNS:
            problem = "images need the key image_tokens, and a conversation that is not a pair"
        elif name in MEDIA:
            problem = "audio, video and addresses in conversations are not supported"
        elif _weighs(value, neutral=_WEIGHTS[name]):
            problem = "records of text cannot be weighted or masked"
        else:
            continue
        raise BadContent(
            f"its {name!r} is {quoted(value)}, but {problem}. Remove such records, or train on their text "
            f"alone with `columns: {{{_UNUSED}: {name}}}`."
        )


def _weighs(value: Any, neutral: int) -> bool:
    """Whether a cell holds a number other than `neutral`. A text such as "3 kg" weighs something else."""
    if isinstance(value, list | tuple | np.ndarray):
        return any(_weighs(item, neutral) for item in value)
    if isinstance(value, str) and value.lower() in ("false", "true"):
        value = value.lower() == "true"
    try:
        return float(value) != neutral
    except (TypeError, ValueError):
        return False
    except OverflowError:
        return True


def unused(
    names: Iterable[str], content: Content | None, columns: Columns = None, options: ContentOptions = AS_USUAL
) -> list[str]:
    """The stored columns of a record that have no part in its tokens, if it holds `content`.

    >>> unused(["id", "body", "text"], Content.TEXT, {"text": "body"})
    ['id', 'text']
    """
    columns = columns or {}
    ours = (content.needed + content.optional if content else ()) + _further_columns(options)
    used = {columns[name] for name in ours if name in columns}
    used.update(name for name in ours if name not in columns and name not in columns.values())
    return [name for name in names if name not in used]


def unused_in(records: Iterable[Record | BadContent], columns: Columns, options: ContentOptions) -> list[str]:
    """The `unused` columns of the first good records."""
    found: dict[str, None] = {}
    for stored in itertools.islice(records, _SAMPLED):
        record = renamed(stored, columns)
        if isinstance(stored, BadContent) or isinstance(record, BadContent):
            continue
        with contextlib.suppress(BadContent):
            record = without_kept(
                record, options.keep_columns + (IMAGE_COLUMNS if options.image_tokens else ())
            )
            content = None if options.pairs else recognise(record, candidates(columns))
            found |= dict.fromkeys(unused(stored, content, columns, options))
    return list(found)


def worth_reading(stored: Collection[str], columns: Columns, options: ContentOptions = AS_USUAL) -> list[str]:
    """The columns of a file that decide its tokens, or all if an error will have to list them."""
    set_aside = {theirs for ours, theirs in (columns or {}).items() if ours.startswith(_UNUSED)}
    named = set((columns or {}).values()) - set_aside
    names = {*stored, *(columns or ())}
    kinds = [kind for kind in candidates(columns) if names.issuperset(kind.needed)]
    if not kinds or options.pairs or not set(stored).issuperset(named):
        return list(stored)
    wanted = {*_RANKED, *_further_columns(options)}
    for kind in kinds:
        wanted.update(kind.needed, kind.optional, _refusable(kind))
        if kind not in (Content.IDS, Content.TEXT):
            wanted.update(name for name, meaning in meanings(tuple(stored)).items() if meaning != "text")
    wanted = wanted - set_aside | named
    return [name for name in stored if name in wanted]


def holds_only_ids(names: Collection[str], columns: Columns, options: ContentOptions = AS_USUAL) -> bool:
    """Whether records with these columns, if `input_ids` is not null, need no look at the others."""
    if options.train_on == "last":  # They are refused, one by one.
        return False
    doubtful = (*_RANKED, *IMAGE_COLUMNS) if options.image_tokens else _RANKED
    return candidates(columns)[0] is Content.IDS and not any(name in names for name in doubtful)
