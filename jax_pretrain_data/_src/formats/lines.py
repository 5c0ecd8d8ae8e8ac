"""Shards of files with a record on each line, which are parsed a chunk of lines at a time.

A plain UTF-8 file can be divided by bytes, among workers or for `shrink_to`: each part takes the lines that
start within it. Of a compressed file, only the first part can be read without the others.
"""

import abc
import codecs
import contextlib
import copy
import functools
import io
import itertools
from collections.abc import Iterator, Sequence
from typing import Literal, Self, TextIO

import numpy as np

from jax_pretrain_data._src.core.counting import divide_up
from jax_pretrain_data._src.core.errors import BadContent, DataError
from jax_pretrain_data._src.core.limits import LIMITS
from jax_pretrain_data._src.corpus.shards import Chunk, Scanned, Shard, Slices, Stretch
from jax_pretrain_data._src.storage.decoding import Text, decompressed_size, open_decompressed, open_text
from jax_pretrain_data._src.storage.file import File, open_ranges
from jax_pretrain_data._src.text.columns import Record
from jax_pretrain_data._src.text.limits import MAX_RECORD_BYTES, TOO_LARGE

_SHORT_START = 1 << 20  # stored bytes. It decides what `shrink_to` keeps, so it can never change.
_SEARCHED_AT_ONCE = 1 << 14
_DECODED_AT_ONCE = 1 << 14  # A single emoji makes every character of a string take four bytes.


def too_large(file: File, line: int) -> DataError:
    return DataError(
        f"{file.path} line {line}: {TOO_LARGE}. Check the file's format and line ends, or split the record."
    )


def line_blocks(file: File, stream: TextIO) -> Iterator[tuple[int, list[str]]]:
    """Chunks of lines without their ends, each with the number of its first line."""
    number = 1
    while lines := _next_lines(stream):
        if max(map(len, lines)) >= MAX_RECORD_BYTES:
            raise too_large(file, number + [len(line) >= MAX_RECORD_BYTES for line in lines].index(True))
        for first in range(0, len(lines), LIMITS.chunk_records):
            yield number + first, lines[first : first + LIMITS.chunk_records]
        number += len(lines)


def _next_lines(stream: TextIO) -> list[str]:
    """About a chunk of lines. Joining files leaves byte-order marks, which go."""
    lines: list[str] = []
    size = 0
    while size < LIMITS.chunk_bytes and (text := stream.read(_DECODED_AT_ONCE)):
        some = text.split("\n")
        if last := some.pop():
            some.append(last + stream.readline(MAX_RECORD_BYTES).removesuffix("\n"))
        lines += [line.removeprefix("\ufeff") for line in some] if "\ufeff" in text else some
        size += len(text) + len(some[-1])
    return lines


def is_plain_utf8(file: File) -> bool:
    """Whether the stored bytes are the text itself."""
    with open_text(file) as text:
        decoded = text.stream.read(16).encode(errors="surrogateescape")
    stored = file.read(0, min(file.size, 128)).removeprefix(codecs.BOM_UTF8)
    return stored.replace(b"\r\n", b"\n").replace(b"\r", b"\n").startswith(decoded)


class LineShard(Shard):
    _part: tuple[int, int] | None = None  # the bytes in which its lines start, if it is not the whole file
    _is_compressed = False  # If so, `_part` counts decompressed bytes, and starts at 0 and ends with a line.
    _is_first_part = True
    _stored_as: Literal["plain", "compressed", "otherwise"] | None = None
    _text_size = 0  # of a compressed file, once it has been judged

    @abc.abstractmethod
    def parse(self, lines: list[str]) -> Sequence[Record | BadContent]:
        """A record for each line. None of them is blank."""

    @abc.abstractmethod
    def scan_otherwise(self) -> Iterator[Scanned] | None:
        """The records, if in this file they are not one a line after all."""

    def scan(self) -> Iterator[Scanned]:
        if self._part is None and (other := self.scan_otherwise()) is not None:
            yield from other
            return
        for lines, (records, progress, numbers) in self._chunks():
            assert isinstance(records, list) and numbers
            yield from map(Scanned, records, map(len, lines), itertools.repeat(progress), numbers)

    def scan_chunks(self) -> Iterator[Chunk]:
        if self._part is None and self.scan_otherwise() is not None:
            return super().scan_chunks()
        return (chunk for _, chunk in self._chunks())

    def count_records(self, most: int | None = None) -> int:
        if self._part is None and self.scan_otherwise() is not None:
            return super().count_records(most)
        count = 0
        for lines, _, _ in self._lines():
            count += len(lines)
            if most is not None and count >= most:
                return most
        return count

    def _chunks(self) -> Iterator[tuple[list[str], Chunk]]:
        for lines, progress, numbers in self._lines():
            yield lines, Chunk(self.parse(lines), progress, numbers)

    def _lines(self) -> Iterator[tuple[list[str], int, Sequence[int]]]:
        """Chunks of the lines that are not blank, with the bytes read so far and the lines' numbers."""
        with open_text(self.file) if self._part is None else self._open_part(*self._part) as text:
            for first, lines in line_blocks(self.file, text.stream):
                self.line_count = first + len(lines) - 1
                numbers: Sequence[int] = range(first, first + len(lines))
                if not all(lines) or any(map(str.isspace, lines)):
                    numbers = [number for number in numbers if lines[number - first].strip()]
                    lines = [lines[number - first] for number in numbers]
                if lines:
                    yield lines, text.stored_bytes_read(), numbers

    def divide(self, size: int) -> list[Self]:
        if self.file.size <= size or not is_plain_utf8(self.file) or self.scan_otherwise() is not None:
            return []
        return self._between([number * size for number in range(divide_up(self.file.size, size) + 1)])

    def _between(self, bounds: Sequence[int]) -> list[Self]:
        parts = [copy.copy(self) for _ in bounds[1:]]
        for part, (start, stop) in zip(parts, itertools.pairwise(bounds), strict=True):
            part._part, part._is_first_part = (start, stop), not start
        return parts

    def _how_stored(self) -> Literal["plain", "compressed", "otherwise"]:
        """Whether its records are lines of UTF-8, and if so how those are stored."""
        if self._stored_as is None:
            with open_text(self.file) as text:
                has_lines = text.stream.encoding == "utf-8-sig" and self.scan_otherwise() is None
            self._stored_as = (
                ("plain" if is_plain_utf8(self.file) else "compressed") if has_lines else "otherwise"
            )
        return self._stored_as

    def bytes_covered(self, slices: Slices) -> int:
        # Rounding hardly changes a long start of a compressed file, which is slow to measure.
        if self._how_stored() == "plain" or (self._stored_as == "compressed" and slices.size < _SHORT_START):
            return min(self.file.size, round(sum(stretch.size for stretch in self.stretches(slices))))
        return slices.size

    def stretches(self, slices: Slices) -> Sequence[Stretch]:
        if self._how_stored() == "otherwise":
            return super().stretches(slices)
        if self._stored_as == "compressed":
            return [self._compressed_start(slices)]
        bounds = [0, *map(self._line_start, itertools.chain(*slices.ranges))]
        parts = self._between(bounds)  # A gap comes before each slice.
        parts[1]._is_first_part = True

        @functools.cache
        def totals() -> np.ndarray:
            """The records and lines before each of `bounds`."""
            return np.cumsum([(0, 0), *((part.count_records(), part.line_count) for part in parts)], axis=0)

        def place(number: int) -> tuple[int, int, int]:
            (first, lines), (stop, _) = totals()[number : number + 2].tolist()
            return first, stop - first, lines

        return [
            Stretch(
                parts[number], None, bounds[number + 1] - bounds[number], functools.partial(place, number)
            )
            for number in range(1, len(parts), 2)
        ]

    def _compressed_start(self, slices: Slices) -> Stretch:
        """As large a share of the text as the slices are of the file."""
        self._text_size = self._text_size or decompressed_size(self.file, slices.probe)
        size, end = self._text_size, 0
        wanted = size * slices.size // self.file.size
        with open_decompressed(self.file) as plain:
            while (line := len(plain.readline(MAX_RECORD_BYTES))) and end + slices.rounding * line < wanted:
                end += line
        (part,) = self._between([0, end])
        part._is_compressed = True
        return Stretch(part, None, end * self.file.size / max(1, size), lambda: (0, part.count_records(), 0))

    @contextlib.contextmanager
    def _open_part(self, start: int, stop: int) -> Iterator[Text]:
        if not self._is_compressed:
            start, stop = self._line_start(start), self._line_start(stop)

        def fill(offset: int, out: memoryview) -> None:
            out[:] = plain.read(len(out)) if plain else self.file.read(start + offset, len(out))

        with (
            open_decompressed(self.file) if self._is_compressed else contextlib.nullcontext() as plain,
            open_ranges(self.file.path, stop - start, fill, read_ahead=LIMITS.chunk_bytes) as stored,
        ):
            yield Text(
                io.TextIOWrapper(stored, "utf-8" if start else "utf-8-sig", "surrogateescape"), stored.tell
            )

    def _line_start(self, offset: int) -> int:
        """The offset of the first line that starts at or after `offset`."""
        while 0 < offset < self.file.size:
            found = self.file.read(offset - 1, min(_SEARCHED_AT_ONCE, self.file.size - offset)).find(b"\n")
            if found >= 0:
                return offset + found
            offset += _SEARCHED_AT_ONCE
        return min(offset, self.file.size)
