"""Output for people, in a terminal or on a page.

Data and settings stay text, never markup or control codes.
"""

import contextlib
import logging
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jinja2
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from jax_pretrain_data._src.core.errors import logger, printable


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


def rounded(count: int | None, suffixes: str = "KMBT") -> str:
    """A count, in three digits if it is large.

    >>> rounded(9_999), rounded(12_345), rounded(999_999), rounded(11 * 10**12)
    ('9,999', '12.3K', '1M', '11T')
    """
    if count is None or count < 10_000:
        return cell(count)
    value = float(f"{count:.3g}")
    power = min(len(suffixes), (len(f"{value:.0f}") - 1) // 3)
    return f"{value / 1000**power:g}{suffixes[power - 1]}"


def percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.2%}"


def print_table(console: Console, title: str, headers: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, collapse_padding=True, pad_edge=False)
    for number, header in enumerate(headers):
        table.add_column(header, justify="right" if number and header else "left", overflow="fold")
    for row in rows:
        table.add_row(*(Text(cell(value)) for value in row))
    console.print(Text(printable(title), style="bold"), table, "", sep="\n")


def render_page(template: str, values: dict[str, Any]) -> str:
    """A self-contained page from a file in `templates/`. Every value is escaped, and no script may run."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        trim_blocks=True,
        finalize=lambda value: printable(str(value), keep="\n\t"),
    )
    return environment.get_template(template).render(values, cell=cell, percent=percent, rounded=rounded)
