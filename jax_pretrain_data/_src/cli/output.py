"""Output for people, in a terminal or on a page.

Data and settings stay text, never markup or control codes.
"""

import argparse
import contextlib
import logging
import textwrap
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jinja2
import rich.table
from jinja2.runtime import Markup
from rich import box
from rich.console import Console
from rich.text import Text

from jax_pretrain_data._src.core.errors import logger, printable

_MOST_COLUMNS_SQUEEZED = 6


def make_console() -> Console:
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 160  # A log or a pipe has no width to squeeze tables into.
    return console


@contextlib.contextmanager
def without_warnings() -> Iterator[None]:
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


def print_lines(console: Console, lines: Iterable[str]) -> None:
    """Prints lines without wrapping them, so that a path can be copied."""
    for line in lines:
        console.print(printable(line), soft_wrap=True, markup=False)


def cell(value: Any) -> str:
    """A value as a table shows it.

    >>> cell(1234567), cell(0.25), cell(None)
    ('1,234,567', '0.25', '-')
    """
    if isinstance(value, int) or (isinstance(value, float) and value >= 1000):
        return f"{value:,.0f}"
    return "-" if value is None else f"{value:.3g}" if isinstance(value, float) else printable(str(value))


def rounded(count: int | None) -> str:
    """A count, in three digits if it is large.

    >>> rounded(9_999), rounded(12_345), rounded(999_999), rounded(11 * 10**12)
    ('9,999', '12.3K', '1M', '11T')
    """
    return cell(count) if count is None or count < 10_000 else _scaled(count, ["", "K", "M", "B", "T"])


def byte_size(count: int | None) -> str:
    """A number of bytes, in decimal units.

    >>> byte_size(12), byte_size(1_234_567)
    ('12 B', '1.23 MB')
    """
    return "-" if count is None else _scaled(count, [" B", " kB", " MB", " GB", " TB", " PB"])


def _scaled(count: int, suffixes: list[str]) -> str:
    value = float(f"{count:.3g}")
    power = min(len(suffixes) - 1, (len(f"{value:.0f}") - 1) // 3)
    return f"{value / 1000**power:g}{suffixes[power]}"


def duration(seconds: float) -> str:
    """A time, in the unit that suits it.

    >>> duration(3.14), duration(600), duration(1_512_000)
    ('3.1 s', '10.0 minutes', '420.0 hours')
    """
    size, unit = (1, "s") if seconds < 120 else (60, "minutes") if seconds < 7200 else (3600, "hours")
    return f"{seconds / size:,.1f} {unit}"


def counted(count: int, noun: str, plural: str = "") -> str:
    """A count with its noun.

    >>> counted(1, "row"), counted(1200, "row"), counted(0, "entry", "entries")
    ('1 row', '1,200 rows', '0 entries')
    """
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.2%}"


class Table(NamedTuple):
    title: str
    headers: Sequence[str]
    rows: Sequence[Sequence[Any]]
    left: Collection[int] = (0,)  # the columns of words, which are aligned left

    def columns(self, kept: Sequence[int]) -> "Table":
        headers, *rows = ([line[number] for number in kept] for line in (self.headers, *self.rows))
        return Table(self.title, headers, rows, [place for place, own in enumerate(kept) if own in self.left])


def print_table(console: Console, table: Table) -> None:
    """Where a table is too wide, its headers wrap. If numbers still would, it is printed in two parts."""
    least = [
        max(map(len, [*header.split(), *(cell(row[number]) for row in table.rows)]))
        for number, header in enumerate(table.headers)
    ]
    count = len(least)
    for header_width in (16, 10, 0):
        widths = [max(own, header_width) for own in least]
        headers = list(map(textwrap.wrap, table.headers, widths))
        if (
            sum(max(own, *map(len, lines)) + 2 for own, lines in zip(least, headers, strict=True))
            <= console.width
        ):
            break
    else:
        if count > _MOST_COLUMNS_SQUEEZED:
            print_table(console, table.columns(range(count // 2 + 1)))
            rest = table.columns([0, *range(count // 2 + 1, count)])
            print_table(console, rest._replace(title=f"{table.title}, continued"))
            return
    drawn = rich.table.Table(box=box.SIMPLE_HEAD, show_edge=False, collapse_padding=True, pad_edge=False)
    for number, lines in enumerate(headers):
        drawn.add_column(
            "\n".join(lines), justify="left" if number in table.left else "right", overflow="fold"
        )
    for row in table.rows:
        drawn.add_row(*(Text(cell(value)) for value in row))
    console.print(Text(printable(table.title), style="bold"), drawn, "", sep="\n")


def provenance(arguments: argparse.Namespace) -> dict[str, Any]:
    """Which run a page is of. It has the keys of overrides but not their values, which may be secrets."""
    keys = [override.partition("=")[0] for override in arguments.set]
    return {"config": arguments.config, "overridden": keys, "validation": arguments.validation}


def render_page(template: str, values: dict[str, Any]) -> str:
    """A self-contained page from a file in `templates/`. Every value is escaped, and no script may run."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        trim_blocks=True,
        finalize=lambda value: value if isinstance(value, Markup) else printable(str(value), keep="\n\t"),
    )
    environment.globals |= {"cell": cell, "counted": counted, "percent": percent, "rounded": rounded}
    return environment.get_template(template).render(values)
