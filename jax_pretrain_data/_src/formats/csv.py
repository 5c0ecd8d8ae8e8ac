"""`format: csv`: a header and rows of cells, divided by commas, semicolons or tabs.

A file is read twice: first to find which columns hold numbers or booleans, and then to make its records.
Python's own reader parses it, since it can be strict. Arrow's accepts a file that is cut off within quotes,
and after a stray quote takes the rows up to the next one for a single cell.
"""

import collections
import contextlib
import csv
import dataclasses
import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TextIO

from jax_pretrain_data._src.formats import ext

# Content is exact text, even where it looks like a number. An empty cell in a required column is a null.
_REQUIRED = ("text", "prompt", "completion", "instruction", "output", "image")
_REQUIRED_IN_PAIRS = ("chosen", "rejected", "chosen_response", "rejected_response", "response", "answer")
_OPTIONAL = ("input", "system")
_NOT_UTF_8 = re.compile(r"[\ud800-\udfff]")

_Kind = Literal["int", "float", "bool", "text"]
_Converter = Callable[[str], Any]


class _Types(NamedTuple):
    """What the source says of its columns. Each file's cells decide the rest."""

    kinds: dict[str, _Kind]
    required: list[str]
    numeric: list[str]  # the columns in which a key needs numbers or booleans


@dataclasses.dataclass(frozen=True, kw_only=True)
class Csv(ext.Format):
    """A header, then a record in each row, divided by commas, semicolons or tabs. It may be compressed."""

    suffixes = (".csv", ".tsv")

    def shard(self, file: ext.File) -> ext.Shard:
        required = self._stored(*_REQUIRED, *(_REQUIRED_IN_PAIRS if self.pairs else ()))
        texts = required + self._stored(*_OPTIONAL)
        types = _Types(dict.fromkeys(texts, "text"), required, self._stored(*self.keep_columns))
        compared = {self._stored(name)[0]: _lists_texts(rule) for name, rule in (self.where or {}).items()}
        return _CsvShard(file, types, compared)

    def _stored(self, *names: str) -> list[str]:
        return [(self.columns or {}).get(name, name) for name in names]

    def _before_reading_records(self, shards: Sequence[ext.Shard], context: Any) -> None:
        """Without `packing`, any column can become a field, so the whole source decides each one's type."""
        # A shard is wrapped if a key names its partition's column.
        tables: list[Any] = [getattr(shard, "original", shard) for shard in shards]
        listing = [(table.file.path, table.file.size, table.file.version) for table in tables]
        entry = context.cache.entry(
            "csv-columns",
            [listing, tables[0].types],
            lambda writer: _compare_files(tables),
            of=tables[0].file.path,
            is_dispensable=lambda: True,
        )
        unused = [name for name in self.columns or () if name.startswith("unused")]
        not_fields = self._stored(*context.raw_columns, *unused)
        for name, cell in entry.notes["spoilt"].items():
            if context.in_loader and not context.all_columns_raw and name not in not_fields:
                context.checks.report(
                    "ignored_columns",
                    f"path: the column {ext.quoted(name)} mostly holds numbers, but {cell}, so it is text, "
                    "which batches leave out. Correct that cell.",
                )
        for table in tables:
            table.types.kinds.update(entry.notes["kinds"])


def _lists_texts(condition: Any) -> bool:
    """Whether a condition of `where` lists texts. A bound does not count: YAML reads 1e3 as text."""
    while isinstance(condition, dict) and "not" in condition:
        condition = condition["not"]
    return isinstance(condition[0] if isinstance(condition, list) else condition, str)


class _CsvShard(ext.Shard):
    """`compared` says of each column of `where` whether it is compared as text."""

    def __init__(self, file: ext.File, types: _Types, compared: Mapping[str, bool]) -> None:
        super().__init__(file)
        self.types, self._compared, self.settings = types, compared, ["csv", types]

    def scan(self) -> Iterator[ext.Scanned]:
        kinds, required, numeric = self.types
        converters = {
            name: convert
            for name, column in self.survey().items()
            if (convert := column.converter(kinds.get(name), name in numeric))
        }
        with ext.open_text(self.file) as text:
            table = _Table(self.file, text.stream)
            converters |= {name: lambda cell: cell or None for name in required if name in table.names}
            for line, cells in table.rows():
                record = _record(table.names, cells, converters)
                yield ext.Scanned(record, sum(map(len, cells)), text.stored_bytes_read(), line)

    def survey(self) -> dict[str, "_Column"]:
        """Reads the file, to see what the cells look like in each column that need not be text."""
        with ext.open_text(self.file) as text:
            table = _Table(self.file, text.stream)
            spellings = [*_SPELLINGS, _DECIMAL_COMMA] if table.delimiter == ";" else _SPELLINGS
            columns = {
                place: _Column(spellings, spellings)
                for place, name in enumerate(table.names)
                if self.types.kinds.get(name) != "text"
            }
            for line, cells in table.rows() if columns else ():
                if len(cells) == len(table.names):
                    for place, column in columns.items():
                        column.add(cells[place], self.file, line)
        return {table.names[place]: column for place, column in columns.items()}

    def own_columns(self, names: Sequence[str], cache: Any) -> Any:
        """A condition gives its column one type in all files. The tokens do not depend on that."""
        kinds: dict[str, _Kind] = {name: "text" for name, is_text in self._compared.items() if is_text}
        numeric = [name for name in self._compared if name not in kinds]
        twin = _CsvShard(self.file, _Types(kinds, self.types.required, numeric), {})
        twin.partition_values = self.partition_values
        return ext.Shard.own_columns(twin, names, cache)


def _record(
    names: list[str], cells: list[str], converters: dict[str, _Converter]
) -> dict[str, Any] | ext.BadContent:
    if len(cells) != len(names):
        return ext.BadContent(
            f"it has {len(cells):,} cells, but the header, {ext.quoted(names)}, has {len(names):,}. Put "
            "the header on the first line, and quotes around each cell that holds the delimiter."
        )
    if not all(cell.isascii() or not _NOT_UTF_8.search(cell) for cell in cells):
        return ext.BadContent("it is not valid UTF-8. Save the file as UTF-8.")
    if "" in names and any(cell.strip() for name, cell in zip(names[1:], cells[1:], strict=True) if not name):
        return ext.BadContent(
            f"it has a value in a column that the header, {ext.quoted(names)}, does not name. Put the header "
            "on the first line, with a name for each column."
        )
    record: dict[str, Any] = dict(zip(names, cells, strict=True))
    for name, convert in converters.items():
        record[name] = convert(record[name])
    record.pop("", None)  # Only the first may hold anything, as pandas's index does.
    return record


# The types of columns

_MISSING = ("", "na", "n/a", "#n/a", "nan", "null")
_PLAINLY_TEXT = 1000  # After that many more cells of text than of numbers, the rest need no look.


class _Spelling(NamedTuple):
    """One way to write a number or a boolean."""

    kind: _Kind
    fits: Callable[[str], Any]
    convert: _Converter


# The narrowest comes first. Digits that a number would lose, as of 007, stay text.
_WHOLE, _EXPONENT = "-?(0|[1-9][0-9]{0,17})", "([eE][-+][0-9]+)?"
_SPELLINGS = [
    _Spelling("int", re.compile(_WHOLE).fullmatch, int),
    _Spelling("float", re.compile(rf"{_WHOLE}(\.[0-9]+)?{_EXPONENT}").fullmatch, float),
    _Spelling("bool", re.compile("(?i)true|false").fullmatch, lambda cell: cell.lower() == "true"),
]
# Spreadsheets write semicolons where the comma marks decimals.
_DECIMAL_COMMA = _Spelling(
    "float",
    re.compile(f"{_WHOLE}(,[0-9]+)?{_EXPONENT}").fullmatch,
    lambda cell: float(cell.replace(",", ".")),
)


@dataclasses.dataclass
class _Column:
    """What the cells of one column of one file look like."""

    possible: list[_Spelling]
    fitting: list[_Spelling]  # the spellings that fit every cell so far
    lead: int = 0  # how many more of its cells are numbers or booleans than text
    first_text: str | None = None  # the place and content of its first cell of text

    def add(self, cell: str, file: ext.File, line: int) -> None:
        if self.lead < -_PLAINLY_TEXT or (cell := cell.strip()).lower() in _MISSING:
            return
        self.fitting = [spelling for spelling in self.fitting if spelling.fits(cell)]
        is_value = self.fitting or any(spelling.fits(cell) for spelling in self.possible)
        self.lead += 1 if is_value else -1
        if not (is_value or self.first_text or cell.isdigit()):
            self.first_text = f"{file.path} line {line} has {ext.quoted(cell)}"

    def converter(self, kind: _Kind | None, is_numeric: bool) -> _Converter | None:
        """Converts a cell to `kind`, or by default to the narrowest that fits. None leaves it text.

        If a key needs numbers here, only other cells stay text, so that the key's error names one of those.
        """
        chosen = next((spelling for spelling in self.fitting if kind in (None, spelling.kind)), None)

        def convert(cell: str) -> Any:
            if (cell := cell.strip()).lower() in _MISSING:
                return None
            spelling = chosen or next((spelling for spelling in self.possible if spelling.fits(cell)), None)
            return spelling.convert(cell) if spelling else cell

        return convert if chosen or is_numeric else None


def _compare_files(shards: Sequence[_CsvShard]) -> dict[str, Any]:
    """The kinds of the columns on which files differ, and the cell that spoils each column of numbers."""

    def narrowest(columns: list[_Column]) -> _Kind:
        shared = set.intersection(*({spelling.kind for spelling in column.fitting} for column in columns))
        return next((spelling.kind for spelling in _SPELLINGS if spelling.kind in shared), "text")

    by_name = collections.defaultdict(list)
    for shard in shards:
        for name, column in shard.survey().items():
            by_name[name].append(column)
    kinds, spoilt = {}, {}
    for name, columns in by_name.items():
        kind = narrowest(columns)
        if any(narrowest([column]) != kind for column in columns):
            kinds[name] = kind
        cell = next((column.first_text for column in columns if column.first_text), None)
        if name and cell and sum(column.lead for column in columns) > 0:
            spoilt[name] = cell
    return {"kinds": kinds, "spoilt": spoilt}


# Rows of cells

_LONGEST_ROW = 1 << 26  # characters, for each of which the reader takes four bytes
_MOST_DELIMITERS = 4_000_000
_DELIMITERS = "\t;,"  # A column's name is least likely to hold the first.
# A quote within a cell that is neither doubled nor escaped, which no writer that quotes would leave.
_BARE_QUOTE = re.compile(r'[^"\t\\]"[^"\t\n]')


class _Table:
    """A file's column names and rows. Its header tells its delimiter and quoting."""

    def __init__(self, file: ext.File, stream: TextIO) -> None:
        self.file, self._stream = file, stream
        self._line_delimiters: set[int] = set()  # how many each line of the row has
        self._lines_read = self._row_size = self._row_delimiters = 0
        self._first_line, self.delimiter = 1, ","
        header = self._first_filled_line()
        unquoted = re.sub(r'"[^"]*"', '""', header)
        if declared := re.fullmatch(r'"?sep=([\t;,])"?\s*', header):  # as Excel reads it
            header, self.delimiter = self._first_filled_line(), declared[1]
        else:
            by_name = "\t" if ".tsv" in file.name.lower() else ","
            self.delimiter = next(filter(unquoted.__contains__, _DELIMITERS), by_name)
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
        """Each row's first line and cells. It skips empty rows, and headers that joining files has left."""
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
