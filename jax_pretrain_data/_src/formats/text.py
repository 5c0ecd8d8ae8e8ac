"""`format: text`: plain text, in which a document is a line, a block of lines or a whole file.

A file's first lines are checked for JSON and its name for CSV, since their syntax would be trained on.
"""

import dataclasses
import io
import itertools
import re
from collections.abc import Iterator
from typing import Literal

from jax_pretrain_data._src.core import checks
from jax_pretrain_data._src.core.errors import BadContent
from jax_pretrain_data._src.corpus.shards import Chunk, Scanned, Shard
from jax_pretrain_data._src.formats.base import Format
from jax_pretrain_data._src.formats.lines import LineShard, line_blocks, too_large
from jax_pretrain_data._src.storage.decoding import is_valid, open_text
from jax_pretrain_data._src.storage.file import File
from jax_pretrain_data._src.storage.file_kinds import format_by_name
from jax_pretrain_data._src.text.columns import Record
from jax_pretrain_data._src.text.limits import MAX_RECORD_BYTES

_NOT_UTF8 = "the line is not valid UTF-8. Save the file as UTF-8."
_LINES_JUDGED = 16
_KEY = r"""\s*("[^"]*"|'[^']*')\s*:"""
_RECORD_LINE = re.compile(rf"\s*(\{{{_KEY}.*\}}|\[[0-9]+(, ?[0-9]+)+\])\s*")
_INDENTED_OR_ARRAY = re.compile(rf"\s*(\{{\n|\[\s*\{{){_KEY}")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Text(Format):
    """Plain text, which may be compressed.

    Attributes:
        document: One document is a `line`, a `block` of lines between blank ones, or a `file`.
    """

    document: Literal["line", "block", "file"] = "line"

    suffixes = (".txt", ".text")

    def shard(self, file: File) -> Shard:
        return TextShard(file, self.document)


class TextShard(LineShard):
    def __init__(self, file: File, document: str) -> None:
        super().__init__(file)
        self.document, self.settings = document, ["text", document]

    def parse(self, lines: list[str]) -> list[Record | BadContent]:
        return [{"text": line} if is_valid(line) else BadContent(_NOT_UTF8) for line in lines]

    def scan_otherwise(self) -> Iterator[Scanned] | None:
        return None if self.document == "line" else self._scan_documents()

    def _chunks(self) -> Iterator[tuple[list[str], Chunk]]:
        if self._is_first_part:
            self._check_is_plain()
        return super()._chunks()

    def _check_is_plain(self) -> None:
        """Reports a file of records, which another format should parse."""
        with open_text(self.file) as text:
            stored = iter(lambda: text.stream.readline(MAX_RECORD_BYTES), "")
            bare = (line.removesuffix("\n").removeprefix("\ufeff") for line in stored)
            lines = list(itertools.islice(filter(str.strip, bare), _LINES_JUDGED))
        is_json_lines = 2 * sum(bool(_RECORD_LINE.fullmatch(line)) for line in lines) > len(lines)
        other = format_by_name(self.file.name)
        if self.document == "file":  # In a corpus of code, a JSON file or a table is a document.
            other = "json" if is_json_lines and (len(lines) > 1 or ".jsonl" in self.file.name) else None
        elif is_json_lines or _INDENTED_OR_ARRAY.match("\n".join(lines)):
            other = "json"
        if lines and other in ("json", "csv"):
            checks.report(
                "unparsed_text",
                f"format: {self.file.path} holds records, which `text` would train on with all their "
                f"syntax and columns. Set `format: {other}`.",
            )

    def _scan_documents(self) -> Iterator[Scanned]:
        self._check_is_plain()
        with open_text(self.file) as text:
            blocks = line_blocks(self.file, text.stream)
            numbered = itertools.chain.from_iterable(enumerate(lines, first) for first, lines in blocks)
            for first, document in self._documents(numbered):
                try:
                    if not document.isascii():
                        document.encode()
                except UnicodeEncodeError as error:
                    line = first + document.count("\n", 0, error.start)
                    yield Scanned(BadContent(_NOT_UTF8), 0, text.stored_bytes_read(), line)
                else:
                    yield Scanned({"text": document}, len(document), text.stored_bytes_read(), first)

    def _documents(self, numbered: Iterator[tuple[int, str]]) -> Iterator[tuple[int, str]]:
        """Each document's first line number and text. It neither starts nor ends with a blank line."""
        text = io.StringIO()  # A list of short lines would take many times their size.
        first = size = end = 0
        for number, line in numbered:
            if line and not line.isspace():
                first = first or number
                end = size + len(line)
            elif not first:
                continue
            elif self.document == "block":
                yield first, text.getvalue()[:end]
                text, first, size = io.StringIO(), 0, 0
                continue
            if size + len(line) > MAX_RECORD_BYTES:
                raise too_large(self.file, first)
            size += text.write(line + "\n")
        if first:
            yield first, text.getvalue()[:end]
