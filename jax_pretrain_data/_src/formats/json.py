"""`format: json`: JSON Lines, one array of records, or indented objects.

A file's start tells which it is. JSON Lines is parsed a chunk of lines at a time, and a broken line is one
bad record. The other two are parsed a value at a time by `_Cursor`, and a syntax error in them is fatal.
"""

import contextlib
import dataclasses
import itertools
import json
import re
from collections.abc import Callable, Iterator
from typing import Any

import msgspec

from jax_pretrain_data._src.core.errors import BadContent, DataError, quoted
from jax_pretrain_data._src.core.limits import LIMITS
from jax_pretrain_data._src.corpus.shards import Scanned, Shard
from jax_pretrain_data._src.formats.base import Format
from jax_pretrain_data._src.formats.lines import LineShard, too_large
from jax_pretrain_data._src.storage.decoding import Text, is_valid, open_text
from jax_pretrain_data._src.storage.file import File
from jax_pretrain_data._src.storage.file_kinds import format_by_name
from jax_pretrain_data._src.text import limits
from jax_pretrain_data._src.text.columns import Record
from jax_pretrain_data._src.text.limits import (
    MAX_DEPTH,
    MAX_RECORD_BYTES,
    TOO_DEEP,
    TOO_MANY,
    Tally,
    check_nesting,
    parse_json,
)

_NOT_SPACE = re.compile(r"[^ \t\n]")
_BRACE_ON_ITS_OWN_LINE = re.compile(r'\{[ \t]*\n\s*"')
_CONTAINERS = frozenset({dict, list})
_decode_object: Callable[[str], Any] = msgspec.json.Decoder(dict).decode


@dataclasses.dataclass(frozen=True, kw_only=True)
class Json(Format):
    """JSON Lines, one JSON array of records, or indented objects, any of which may be compressed."""

    suffixes = (".json", ".jsonl", ".ndjson")

    def shard(self, file: File) -> Shard:
        return JsonShard(file)


class JsonShard(LineShard):
    settings = ["json"]  # noqa: RUF012

    def parse(self, lines: list[str]) -> list[Record | BadContent]:
        """msgspec reads most of what `json` does, to the same values, and `json` judges the rest."""
        if max(map(len, lines)) <= limits.MAX_OBJECTS:
            with contextlib.suppress(msgspec.DecodeError, ValueError, RecursionError):
                records = list(map(_decode_object, lines))
                values = itertools.chain.from_iterable(map(dict.values, records))
                if _CONTAINERS.isdisjoint(map(type, values)):  # Then none is nested too deep.
                    return records
                return list(map(_as_record, records, lines))
        by_name = format_by_name(self.file.name)
        other_format = f", or set `format: {by_name}`" if by_name in ("csv", "text") else ""
        return [_parse_line(line, other_format) for line in lines]

    def scan_otherwise(self) -> Iterator[Scanned] | None:
        with open_text(self.file) as text:
            start = _Cursor(self.file, text)
            return self._scan_values() if start.peek() == "[" or start.is_at_indented_object() else None

    def _scan_values(self) -> Iterator[Scanned]:
        with open_text(self.file) as text:
            yield from _Cursor(self.file, text).records()


def _parse_line(line: str, other_format: str = "") -> Record | BadContent:
    try:
        return _as_record(parse_json(line), line)
    except BadContent as problem:
        return problem.with_traceback(None)
    except (ValueError, RecursionError) as error:
        return BadContent(f"{_explain(error)}. Write one JSON object a line, or one array{other_format}.")


def _as_record(value: Any, stored: str) -> Record | BadContent:
    if not is_valid(stored):
        return BadContent("it is not valid UTF-8. Save the file as UTF-8.")
    if not isinstance(value, dict):
        return BadContent(f'it is {quoted(value)}, but a record is an object such as {{"text": "..."}}.')
    try:
        if stored.count("[") + stored.count("{") > MAX_DEPTH:
            check_nesting(value)
    except BadContent as problem:
        return problem
    return value


def _explain(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return TOO_DEEP
    if isinstance(error, json.JSONDecodeError):
        return f"it is not valid JSON ({error.msg.removesuffix(' at')} at column {error.colno})"
    return f"it is not valid JSON ({error})"


class _Cursor:
    """Reads values that may span lines one at a time, so the file can be larger than memory."""

    def __init__(self, file: File, text: Text) -> None:
        self._file, self._decoder = file, json.JSONDecoder()
        self._stream, self._stored_bytes_read = text
        self._text, self._at, self._line = "", 0, 1

    def records(self) -> Iterator[Scanned]:
        """The items of one array, or else objects as `json.dump` with `indent`, or jq, writes them."""
        if self.peek() != "[":
            while self.peek():
                yield self._record()
            return
        self._take("[")
        separator = self._take("]") if self.peek() == "]" else ","
        while separator == ",":
            yield self._record()
            separator = self._take(",]")
        if self.peek():
            raise self._invalid("more text follows the array. In JSON Lines, each line is an object")

    def is_at_indented_object(self) -> bool:
        """Whether an object of several lines comes next. A broken line of JSON Lines is not one."""
        if self.peek() != "{":
            return False
        if _BRACE_ON_ITS_OWN_LINE.match(self._text, self._at):
            return True
        try:
            _, end = self._decoder.raw_decode(self._text, self._at)
        except (ValueError, RecursionError):
            return False
        return "\n" in self._text[self._at : end]

    def _record(self) -> Scanned:
        self.peek()
        value, end = self._value()
        stored, line = self._text[self._at : end], self._line
        self._advance(end)
        return Scanned(_as_record(value, stored), len(stored), self._stored_bytes_read(), line)

    def peek(self) -> str:
        """Moves to the next character that is not white space, and returns it, or "" at the end."""
        while not (found := _NOT_SPACE.search(self._text, self._at)):
            self._advance(len(self._text))
            if not self._read_more():
                return ""
        self._advance(found.start())
        return found[0]

    def _take(self, expected: str) -> str:
        if not (character := self.peek()):
            raise self._invalid("the file ends inside the array, so it is cut off")
        if character not in expected:
            raise self._invalid(f"expected one of {expected!r}, but found {character!r}")
        self._at += 1
        return character

    def _value(self) -> tuple[Any, int]:
        while True:
            try:
                return self._decoder.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                # An error near the end of the text, or in a string, may just be where reading stopped.
                may_be_cut = error.pos > len(self._text) - 16 or error.msg.startswith("Unterminated")
                if not (may_be_cut and self._read_more()):
                    self._advance(error.pos)
                    raise self._invalid(f"it is not valid JSON ({error.msg.removesuffix(' at')})") from None
            except (ValueError, RecursionError) as error:
                raise self._invalid(_explain(error)) from None

    def _advance(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        waiting = len(self._text) - self._at
        if waiting > MAX_RECORD_BYTES:
            raise too_large(self._file, self._line)
        is_long = waiting >= LIMITS.json_read
        more = self._more_of_long_record(waiting) if is_long else self._stream.read(LIMITS.json_read)
        if more:
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)

    def _more_of_long_record(self, waiting: int) -> str:
        """Enough text that few attempts to parse are needed, but not more values than it may hold."""
        tally = Tally()
        tally.add(self._text[self._at :])
        if tally.is_too_many:
            raise DataError(f"{self._file.path} line {self._line}: {TOO_MANY}. Split it.")
        pieces, size = [], min(15 * waiting, MAX_RECORD_BYTES + 1 - waiting)
        while size > 0 and not tally.is_too_many and (piece := self._stream.read(LIMITS.json_read)):
            tally.add(piece)
            pieces.append(piece)
            size -= len(piece)
        return "".join(pieces)

    def _invalid(self, reason: str) -> DataError:
        # Never masked: after a syntax error, nobody can tell where the next record starts.
        return DataError(f"{self._file.path} line {self._line}: {reason}. Repair the file.")
