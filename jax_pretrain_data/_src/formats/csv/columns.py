"""Which columns of a table hold numbers or booleans."""

import dataclasses
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any, Literal, NamedTuple

from jax_pretrain_data._src.formats import ext
from jax_pretrain_data._src.formats.csv.table import Table

Kind = Literal["int", "float", "bool", "text"]
_MISSING = ("", "na", "n/a", "#n/a", "nan", "null")
_PLAINLY_TEXT = 1000  # After that many more cells of text than of numbers, the rest need no look.


class _Spelling(NamedTuple):
    kind: Kind
    pattern: re.Pattern[str]
    convert: Callable[[str], Any]


# The narrowest comes first. Digits that a number would lose, as of 007, stay text.
_WHOLE = r"-?(0|[1-9][0-9]{0,17})"
_SPELLINGS = [
    _Spelling("int", re.compile(_WHOLE), int),
    _Spelling("float", re.compile(rf"{_WHOLE}(\.[0-9]+)?([eE][-+][0-9]+)?"), float),
    _Spelling("bool", re.compile("(?i)true|false"), lambda cell: cell.lower() == "true"),
]
# Spreadsheets write semicolons where the comma marks decimals.
_DECIMAL_COMMA = _Spelling(
    "float", re.compile(rf"{_WHOLE}(,[0-9]+)?([eE][-+][0-9]+)?"), lambda cell: float(cell.replace(",", "."))
)


def _filled(cell: str) -> str | None:
    return None if (cell := cell.strip()).lower() in _MISSING else cell


@dataclasses.dataclass
class Column:
    """What the cells of one column of one file look like."""

    possible: list[_Spelling]
    fitting: list[_Spelling]  # those that fit every cell
    lead: int = 0  # how many more of its cells are numbers or booleans than text
    first_text: str | None = None  # the place and content of such a cell

    def add(self, cell: str, file: ext.File, line: int) -> None:
        if (self.lead < -_PLAINLY_TEXT) or not (text := _filled(cell)):
            return
        self.fitting = [one for one in self.fitting if one.pattern.fullmatch(text)]
        is_value = bool(self.fitting) or any(one.pattern.fullmatch(text) for one in self.possible)
        self.lead += 1 if is_value else -1
        if not (is_value or self.first_text or text.isdigit()):
            self.first_text = f"{file.path} line {line} has {ext.quoted(text)}"

    def converter(self, kind: Kind | None, is_wanted: bool) -> Callable[[str], Any] | None:
        """From a cell to a value of `kind`, or by default of the narrowest one. None leaves it text.

        Args:
            is_wanted: Whether a key needs numbers or booleans. Then only other cells stay text, so
                that the key's error names one of those.
        """
        if chosen := next((one for one in self.fitting if kind in (None, one.kind)), None):
            return lambda cell: chosen.convert(text) if (text := _filled(cell)) else None

        def convert_if_possible(cell: str) -> Any:
            text = _filled(cell)
            return text and next(
                (one.convert(text) for one in self.possible if one.pattern.fullmatch(text)), text
            )

        return convert_if_possible if is_wanted else None


def survey(table: Table, always_text: Collection[str]) -> dict[str, Column]:
    possible = [*_SPELLINGS, _DECIMAL_COMMA] if table.delimiter == ";" else _SPELLINGS
    columns = {i: Column(possible, possible) for i, name in enumerate(table.names) if name not in always_text}
    for line, cells in table.rows() if columns else ():
        for i, column in columns.items() if len(cells) == len(table.names) else ():
            column.add(cells[i], table.file, line)
    return {table.names[i]: column for i, column in columns.items()}


def shared_kind(columns: Sequence[Column]) -> Kind:
    """The narrowest that fits one column in all these files."""
    kinds = set.intersection(*({one.kind for one in column.fitting} for column in columns))
    return next((one.kind for one in _SPELLINGS if one.kind in kinds), "text")
