"""The hash of a record's content, which decides whether `holdout` holds the record out.

It depends on no file, format, tokenizer or seed. Runs and exports rely on its values, so they never change.
"""

import contextlib
import hashlib
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from jax_pretrain_data._src.core.errors import BadContent
from jax_pretrain_data._src.text.columns import Columns, Record, renamed

UNREADABLE = 2**64 - 1  # No share holds such a record out, so training meets it and reports it.

_PROMPTS_OF_PAIRS = ("messages", "conversations", "prompt", "question", "instruction", "input")
_SIDES = [(f"chosen{end}", f"rejected{end}") for end in ("", "_messages", "_response")]
# The columns that each kind of content must have, and all those that are hashed, in order.
_LAYOUTS: tuple[tuple[tuple[str, ...], tuple[str, ...]], ...] = (
    (("input_ids",), ("input_ids",)),
    *((sides, (*_PROMPTS_OF_PAIRS, *sides)) for sides in _SIDES),
    (("messages",), ("messages",)),
    (("conversations",), ("conversations",)),
    (("prompt", "completion"), ("prompt", "completion")),
    (("instruction", "output"), ("instruction", "input", "output")),
    (("text",), ("text",)),
)
_IMAGES = ("image", "images")
# The first of these that a message, a part of one or an image has stands for it. Roles and ids do not count.
_PAYLOADS = ("content", "value", "text", "bytes", "path", "url")
_INSTRUCTING = ("system", "developer")  # Their messages do not count, as the column `system` does not.
_DEEPEST = 32
_NUMBER = bool | int | float | np.number | np.bool_
# Among columns of unknown names: those that number a record, and those that only describe it.
_NUMBERING = re.compile(r"(?i)_.*|unused.*|id|idx|index|key|uu?id")
_METADATA = re.compile(
    r"(?i)(.*[_.])?(id|idx|index|key|uu?id|ur[il]|path|file(name)?|source|split|date|time(stamp)?|meta(data)?)"
)


class ContentRule(NamedTuple):
    """Which of a source's columns are its content."""

    columns: Columns = None  # the source's `columns` key
    has_images: bool = True  # whether images reach the batch, or else only tokens

    def hash(self, stored: Record | BadContent) -> int:
        """A 64-bit hash that is the same for every copy of a record.

        >>> rule = ContentRule({"text": "body"})
        >>> rule.hash({"body": "Hello", "id": 1}) == ContentRule().hash({"text": b"Hello", "score": 0.5})
        True
        """
        if isinstance(record := renamed(stored, self.columns), BadContent):
            return UNREADABLE
        names = self._names(record)
        if names == ["input_ids"]:
            return _hash_of_stored_ids(record)
        return hash_of_texts(leaf for name in names for leaf in _leaves(_parsed(name, record[name])))

    def hashes(self, records: Iterable[Record | BadContent]) -> np.ndarray:
        return np.fromiter(map(self.hash, records), np.uint64)

    def _names(self, record: Record) -> list[str]:
        named = self.columns or {}
        layouts = [pair for pair in _LAYOUTS if all(_is_content(record.get(name), name) for name in pair[0])]
        # As for tokenising, a column that the user names decides the kind of content.
        needed, names = ([pair for pair in layouts if named.keys() & pair[0]] or layouts or [((), ())])[0]
        if self.has_images and "input_ids" not in needed:
            names = (*_IMAGES, *names)
        return [name for name in names if record.get(name) is not None] or self._unknown_names(record)

    def _unknown_names(self, record: Record) -> list[str]:
        """The content among columns that only `preprocess` or the user's own code understands.

        With too many columns, an edit would move the record. With too few, a whole class would be held out.

        >>> record = {"doc_id": "a7", "body": "Hello", "stars": 4}
        >>> ContentRule(has_images=False)._unknown_names(record), ContentRule()._unknown_names(record)
        (['body'], ['body', 'stars'])
        >>> ContentRule()._unknown_names({"id": 0, "user_id": 7, "stars": 4})
        ['stars', 'user_id']
        """
        every = sorted(record, key=str)
        unnumbered = [name for name in every if not _NUMBERING.fullmatch(str(name))]
        content = [name for name in unnumbered if not _METADATA.fullmatch(str(name))]
        texts = [name for name in content if not isinstance(record[name], _NUMBER | None)]
        if self.has_images:
            return (content if texts else unnumbered) or every
        return [name for name in unnumbered if name in (self.columns or ())] or texts or unnumbered or every


def hash_with_numbers(record: Record | BadContent) -> int:
    """Tells records apart for states and `exclude`, to which labels and other numbers matter too."""
    if isinstance(record, BadContent):
        return UNREADABLE
    numbers = [name for name, cell in record.items() if isinstance(cell, _NUMBER | list | np.ndarray)]
    names = sorted({*ContentRule()._names(record), *numbers}, key=str)
    return hash_of_texts(leaf for name in names for leaf in _leaves(record[name]))


def _is_content(value: Any, name: str) -> bool:
    if name in ("chosen", "rejected") and isinstance(value, int | float):  # a score, or a count of votes
        return False
    return value is not None


def hash_of_texts(texts: Iterable[str | bytes]) -> int:
    hasher = hashlib.blake2b(digest_size=8)
    for text in texts:
        data = text.encode(errors="surrogatepass") if isinstance(text, str) else text
        hasher.update(len(data).to_bytes(8, "little"))
        hasher.update(data)
    return int.from_bytes(hasher.digest(), "little")


def hash_of_ids(ids: np.ndarray) -> int:
    """The hash of a record of token ids, in whichever integer type they are stored."""
    return hash_of_texts([ids.astype("<u4", copy=False).tobytes()])


def _hash_of_stored_ids(record: Record) -> int:
    try:
        ids = np.asarray(record["input_ids"], np.int64)
        if (mask := record.get("attention_mask")) is not None:  # Padding is not content.
            ids = ids[np.asarray(mask, bool)]
    except (TypeError, ValueError, IndexError, OverflowError):
        return UNREADABLE
    return hash_of_ids(ids)


def _parsed(name: str, value: Any) -> Any:
    """Tables store messages as JSON text, all in one cell or each in an item of a list."""
    with contextlib.suppress(ValueError, TypeError, RecursionError):
        messages = None
        if name != "text" and isinstance(value, str | bytes) and value.lstrip()[:1] in ("[", b"["):
            messages = json.loads(value)
        elif isinstance(value, list) and value and isinstance(value[0], str):
            messages = [json.loads(item) for item in value]
        if messages is not None and all(isinstance(message, dict) for message in messages):
            return messages
    return value


def _leaves(value: Any, depth: int = 0) -> Iterator[str | bytes]:
    """The texts in a cell. Nulls and empty texts are left out, since formats differ in which they write."""
    if isinstance(value, str | bytes):
        yield from [value] if value else ()
    elif isinstance(value, os.PathLike):  # Its folders change when the data moves.
        yield os.path.basename(value)
    elif isinstance(value, _NUMBER):
        yield str(value.item() if isinstance(value, np.generic) else value)
    elif value is None or depth == _DEEPEST:
        return
    elif isinstance(value, Mapping):
        if str(value.get("role") or value.get("from")) in _INSTRUCTING:
            return
        payload = next((key for key in _PAYLOADS if value.get(key) is not None), None)
        for key in [payload] if payload else sorted(value.keys() - {"role", "from"}, key=str):
            yield from _leaves(value[key], depth + 1)
    elif (numbers := _numbers(value)) is not None:
        yield from _leaves(numbers.item() if numbers.size == 1 else numbers.tobytes())
    elif isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0:
        for item in value:
            yield from _leaves(item, depth + 1)


def _numbers(value: Any) -> np.ndarray | None:
    """A list of numbers, an array or a decoded image, in the widest type of its kind."""
    if isinstance(value, list | tuple) and not (value and isinstance(value[0], int | float | np.number)):
        return None
    with contextlib.suppress(TypeError, ValueError):
        if (array := np.asarray(value)).dtype.kind in "biuf":
            return array.astype("<f8" if array.dtype.kind == "f" else "<i8")
    return None
