"""`format: csv`."""

import collections
import dataclasses
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from jax_pretrain_data._src.formats import ext
from jax_pretrain_data._src.formats.csv.columns import Column, Kind, shared_kind, survey
from jax_pretrain_data._src.formats.csv.table import open_table

# Content is exact text, even where it looks like a number. An empty cell of one that is required is a null.
_REQUIRED = ("text", "prompt", "completion", "instruction", "output", "image")
_OPTIONAL = ("input", "system")
_OF_PAIRS = ("chosen", "rejected", "chosen_response", "rejected_response", "response", "answer")
_NOT_UTF_8 = re.compile(r"[\ud800-\udfff]")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Csv(ext.Format):
    """A header, then a record in each row, divided by commas, semicolons or tabs. It may be compressed."""

    suffixes = (".csv", ".tsv")

    def shard(self, file: ext.File) -> ext.Shard:
        required = self._stored(*_REQUIRED, *(_OF_PAIRS if self.pairs else ()))
        kinds: dict[str, Kind] = dict.fromkeys(required + self._stored(*_OPTIONAL), "text")
        compared = {self._stored(name)[0]: _is_about_text(one) for name, one in (self.where or {}).items()}
        return _CsvShard(file, _Types(kinds, required, self._stored(*self.keep_columns)), compared)

    def _stored(self, *names: str) -> list[str]:
        return [(self.columns or {}).get(name, name) for name in names]

    def _before_reading_records(self, shards: Sequence[ext.Shard], context: Any) -> None:
        """Without `packing`, any column can become a field, so the whole source decides each one's type."""
        # A shard is wrapped if a key names its partition's column.
        tables: list[Any] = [getattr(shard, "_shard", shard) for shard in shards]
        listing = [(one.file.path, one.file.size, one.file.version) for one in tables]
        entry = context.cache.entry(
            "csv-columns",
            [listing, tables[0].types],
            lambda writer: _compare(tables),
            of=tables[0].file.path,
            is_dispensable=lambda: True,
        )
        set_aside = [name for name in self.columns or () if name.startswith("unused")]
        no_fields = self._stored(*context.raw_columns, *set_aside)
        for name, spoilt in entry.notes["spoilt"].items():
            if context.in_loader and not context.all_columns_raw and name not in no_fields:
                context.checks.report(
                    "ignored_columns",
                    f"path: the column {ext.quoted(name)} mostly holds numbers, but {spoilt}, so it is text, "
                    "which batches leave out. Correct that cell.",
                )
        for table in tables:
            table.types.kinds.update(entry.notes["kinds"])


def _is_about_text(condition: Any) -> bool:
    """Whether a condition of `where` lists texts. A bound does not count: YAML reads 1e3 as text."""
    while isinstance(condition, dict) and "not" in condition:
        condition = condition["not"]
    return isinstance(condition[0] if isinstance(condition, list) else condition, str)


class _Types(NamedTuple):
    """What the source says of its columns. Each file's cells decide the rest."""

    kinds: dict[str, Kind]
    required: list[str]
    wanted: list[str]  # those in which a key needs numbers or booleans


class _CsvShard(ext.Shard):
    def __init__(self, file: ext.File, types: _Types, compared: Mapping[str, bool]) -> None:
        """`compared` says of each column of `where` whether it is compared as text."""
        super().__init__(file)
        self.types, self._compared, self.settings = types, compared, ["csv", types]

    def cached_columns(self, names: Sequence[str], cache: Any) -> Any:
        """A condition gives its column one type in all files. The tokens do not depend on that."""
        wanted = [name for name, is_text in self._compared.items() if not is_text]
        kinds: dict[str, Kind] = {name: "text" for name in self._compared if name not in wanted}
        twin = _CsvShard(self.file, _Types(kinds, self.types.required, wanted), {})
        twin.partition_values = self.partition_values
        return ext.Shard.cached_columns(twin, names, cache)

    def columns(self) -> dict[str, Column]:
        with open_table(self.file) as table:
            return survey(table, [name for name, kind in self.types.kinds.items() if kind == "text"])

    def scan(self) -> Iterator[ext.Scanned]:
        converters = {
            name: converter
            for name, column in self.columns().items()
            if (converter := column.converter(self.types.kinds.get(name), name in self.types.wanted))
        }
        with open_table(self.file) as table:
            converters |= {
                name: lambda cell: cell or None for name in self.types.required if name in table.names
            }
            for line, cells in table.rows():
                record = _record(table.names, cells, converters)
                yield ext.Scanned(record, sum(map(len, cells)), table.stored_bytes_read(), line)


def _compare(shards: Sequence[_CsvShard]) -> dict[str, Any]:
    """The kinds of the columns on which files differ, and the cell that spoils each column of numbers."""
    by_name = collections.defaultdict(list)
    for shard in shards:
        for name, column in shard.columns().items():
            by_name[name].append(column)
    kinds, spoilt = {}, {}
    for name, columns in by_name.items():
        kind = shared_kind(columns)
        if any(shared_kind([column]) != kind for column in columns):
            kinds[name] = kind
        cell = next((column.first_text for column in columns if column.first_text), None)
        if name and cell and sum(column.lead for column in columns) > 0:
            spoilt[name] = cell
    return {"kinds": kinds, "spoilt": spoilt}


def _record(
    names: list[str], cells: list[str], converters: dict[str, Callable[[str], Any]]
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
