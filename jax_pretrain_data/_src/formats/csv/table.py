"""A table's header and rows, as cells of text.

Python's own reader parses it, since it can be strict. Arrow's accepts a file that is cut off within quotes,
and after a stray quote takes the rows up to the next one for a single cell.
"""

import collections
import contextlib
import csv
import itertools
import re
from collections.abc import Iterator
from typing import Any

from jax_pretrain_data._src.formats import ext

_LONGEST_ROW = 1 << 26  # characters, for each of which the reader takes four bytes
_MOST_DELIMITERS = 4_000_000
_DELIMITERS = "\t;,"  # A column's name is least likely to hold the first.
# A quote within a cell that is neither doubled nor escaped, which no writer that quotes would leave.
_BARE_QUOTE = re.compile(r'[^"\t\\]"[^"\t\n]')


@contextlib.contextmanager
def open_table(file: ext.File) -> Iterator["Table"]:
    with ext.open_text(file) as text:
        yield Table(file, text)


class Table:
    def __init__(self, file: ext.File, text: Any) -> None:
        self.file, self._stream, self.stored_bytes_read = file, text.stream, text.stored_bytes_read
        self._line_delimiters: set[int] = set()  # how many each line of the row has
        self._lines_read = self._row_size = self._row_delimiters = 0
        self._first_line, self.delimiter = 1, ","
        header = self._first_filled_line()
        unquoted = re.sub(r'"[^"]*"', '""', header)
        if declared := re.fullmatch(r'"?sep=([\t;,])"?\s*', header):  # as Excel reads it
            header, self.delimiter = self._first_filled_line(), declared[1]
        else:
            by_name = "\t" if ".tsv" in file.name.lower() else ","
            self.delimiter = next((one for one in _DELIMITERS if one in unquoted), by_name)
        if re.match(r"\s*(\{|\[\s*(\{|$))", header):
            raise ext.DataError(f"{file.path}: this is JSON. Set `format: json`.")
        # The limit belongs to the process, so it is only ever raised.
        csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_ROW))
        is_spaced = f"{self.delimiter} " in unquoted
        # Some write tabs between cells and no quotes, and others quote as for commas.
        self._may_lack_quoting = self.delimiter == "\t" and '"' not in header and not is_spaced
        lacks_quoting = self._may_lack_quoting and _quotes_are_text(file, header.count("\t"))
        self._reader = csv.reader(
            itertools.chain([header], iter(self._next_line, "")),
            delimiter=self.delimiter,
            quoting=csv.QUOTE_NONE if lacks_quoting else csv.QUOTE_MINIMAL,
            skipinitialspace=is_spaced,
            strict=True,
        )
        with self._checked():
            self._header = next(self._reader)
        self.names = [name.strip() for name in self._header]
        for name, count in collections.Counter(filter(None, self.names)).items():
            if count > 1:
                raise ext.DataError(f"{file.path}: it has two columns named {ext.quoted(name)}. Rename one.")

    def rows(self) -> Iterator[tuple[int, list[str]]]:
        """Each row's first line and cells, but for empty rows, and the headers that joining files leaves."""
        with self._checked():
            self._start_row()
            for cells in self._reader:
                if self._may_lack_quoting and self._lines_read > self._first_line:
                    self._check_joined_lines()
                if any(map(str.strip, cells)) and (cells != self._header or len(cells) == 1):
                    yield self._first_line, cells
                self._start_row()

    def _check_joined_lines(self) -> None:
        if self._line_delimiters == {len(self.names) - 1}:
            ext.report(
                "joined_rows",
                f"path: in {self.file.path}, a quote on line {self._first_line} joins the lines up to "
                f"{self._lines_read} into one row, but each could be a row of its own. If they are, put "
                "quotes around each cell that has a quote, and double those inside it.",
            )

    def _start_row(self) -> None:
        self._line_delimiters.clear()
        self._first_line, self._row_size, self._row_delimiters = self._lines_read + 1, 0, 0

    def _first_filled_line(self) -> str:
        self._start_row()
        while (line := self._next_line()) and not line.strip(_DELIMITERS + " \n"):
            self._start_row()
        return line

    def _next_line(self) -> str:
        line = self._stream.readline(_LONGEST_ROW + 1)
        if not self._row_size:
            line = line.removeprefix("\ufeff")
        self._lines_read += 1
        self._row_size += len(line)
        self._row_delimiters += (delimiters := line.count(self.delimiter))
        if not line.isspace():
            self._line_delimiters.add(delimiters)
        if self._row_size > _LONGEST_ROW or self._row_delimiters > _MOST_DELIMITERS:
            raise ext.DataError(
                f"{self.file.path} line {self._first_line}: the row has more than the limit of "
                f"{_LONGEST_ROW:,} characters or {_MOST_DELIMITERS:,} delimiters. Look for a stray quote."
            )
        return line

    @contextlib.contextmanager
    def _checked(self) -> Iterator[None]:
        try:
            yield
        except csv.Error as error:
            # Never masked: nobody can tell where the next row starts.
            raise ext.DataError(
                f"{self.file.path} line {self._first_line}: a cell starts with a quote but does not end "
                f"with one ({error}). If the file is cut off, copy it again. Otherwise put quotes around "
                """that cell, and double those inside it, as Spark does with `option("escape", '"')`."""
            ) from None


def _quotes_are_text(file: ext.File, tabs: int) -> bool:
    """Whether every line is a whole row, and some cell has a quote that would have been doubled."""
    has_bare_quote = False
    with ext.open_text(file) as text:
        while line := text.stream.readline(_LONGEST_ROW):
            if len(line) == _LONGEST_ROW or (line.count("\t") != tabs and not line.isspace()):
                return False
            has_bare_quote = has_bare_quote or ('"' in line and bool(_BARE_QUOTE.search(line)))
    return has_bare_quote
