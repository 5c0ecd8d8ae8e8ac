"""The values of the columns that `where` compares, and the cache entry that holds them.

A *cell* is a record's value in one column. Cells are dictionary-encoded in chunks, so that a condition tests
each distinct text once. They are cached apart from the tokens, so that a new `where` tokenises nothing.
"""

import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jax_pretrain_data._src.core.counting import running_total
from jax_pretrain_data._src.core.errors import BadContent, ConfigError
from jax_pretrain_data._src.derived import Cache, Entry, EntryWriter
from jax_pretrain_data._src.text.values import as_written

if TYPE_CHECKING:
    import pyarrow

ABSENT, BAD = -1, -2  # the codes of a record without a value, and of one that cannot be read
PASSES, FAILS = -3, -4  # the codes of a record whose cell an export withholds, by what `where` made of it
_RECORDS_A_CHUNK, _BYTES_A_CHUNK = 1 << 16, 16 << 20
_RECORDS_SEARCHED_FOR_NAMES = 64

_NUMBER_TYPES = ("?", "<i8", "<u8", "<f2", "<f4", "<f8")  # An entry stores an index into this, or _JSON.
_JSON = -1


class Cells(NamedTuple):
    """One column of consecutive records."""

    codes: np.ndarray  # int32: each record's place in `values`, or ABSENT or BAD
    # Numbers of one type, or else distinct JSON values, of which a list holds the name of any other type.
    values: np.ndarray | list[Any]


Scan = Iterable[Sequence[Cells]]  # for each chunk of records, the cells of each column


def cells_of_records(records: Iterable[Any], names: Sequence[str]) -> Scan:
    rows: list[list[Any]] = []
    bad: list[int] = []
    size = 0
    for record in records:
        if isinstance(record, BadContent):
            bad.append(len(rows))
        rows.append(row := [_comparable(_value_at(record, name)) for name in names])
        size += sum(len(value) for value in row if type(value) is str)
        if len(rows) == _RECORDS_A_CHUNK or size >= _BYTES_A_CHUNK:
            yield _columns(rows, bad)
            rows, bad, size = [], [], 0
    if rows:
        yield _columns(rows, bad)


def _columns(rows: list[list[Any]], bad: list[int]) -> list[Cells]:
    columns = [_cells(column) for column in zip(*rows, strict=True)]
    for cells in columns:
        cells.codes[bad] = BAD
    return columns


def filled(cells: Cells, value: Any) -> Cells:
    """`cells` with `value` for the records that have none."""
    if value is None or not (is_absent := cells.codes == ABSENT).any():
        return cells
    values = cells.values if isinstance(cells.values, list) else cells.values.tolist()
    return Cells(np.where(is_absent, np.int32(len(values)), cells.codes), [*values, value])


def rows_of(scan: Scan) -> Iterator[tuple[Any, ...] | None]:
    """The values of each record of a scan, or None for one that cannot be read."""
    for columns in scan:
        # The codes BAD and ABSENT are -2 and -1, so they index the values that are appended.
        rows = zip(
            *(map([*values, None, None].__getitem__, codes.tolist()) for codes, values in columns),
            strict=True,
        )
        yield from (
            None if code == BAD else row for code, row in zip(columns[0].codes.tolist(), rows, strict=True)
        )


def split_name(name: str, has: Callable[[str], bool]) -> tuple[str, str] | None:
    """The longest start of a dotted name that is a column, and the rest.

    >>> split_name("meta.v1.score", {"meta", "meta.v1"}.__contains__)
    ('meta.v1', 'score')
    """
    start = name
    while start and not has(start):
        start = start.rpartition(".")[0]
    return (start, name[len(start) + 1 :]) if start else None


def _value_at(value: Any, name: str) -> Any:
    while name:
        if type(value) is dict and name in value:
            return value[name]
        if not isinstance(value, Mapping) or not (found := split_name(name, value.__contains__)):
            return None
        value, name = value[found[0]], found[1]
    return value


def _comparable(value: Any) -> Any:
    """None, a text, a number, a boolean, or the name of another type in a tuple.

    For `attributes`, the tuple of a list of at most one `[start, end, score]` also has that score, or None.
    """
    if type(value) is list and len(value) < 2:
        span = value[0] if value else (0, 0, None)
        if isinstance(span, list | tuple) and len(span) == 3 and isinstance(span[2], int | float | None):
            return "list", _comparable(span[2])
    if isinstance(value, np.ndarray) and value.size == 1:  # as a tf.train.Example holds a number
        value = value.reshape(-1)[0]
    if isinstance(value, float | np.floating):
        if value != value:  # Tables write NaN where a number is missing.
            return None
        return value if isinstance(value, np.float16 | np.float32) else float(value)
    if isinstance(value, np.bool_ | np.integer | np.str_):
        return value.item()
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    return value if isinstance(value, str | int | None) else (type(value).__name__,)


def _cells(column: Sequence[Any]) -> Cells:
    present = [value for value in column if value is not None]
    types = set(map(type, present))
    if types <= {int, float} and all(abs(value) <= 2**53 for value in present if type(value) is int):
        numbers = np.array(present, np.float64)
    elif types in ({np.float16}, {np.float32}):
        numbers = np.array(present)
    else:
        distinct: dict[tuple[type, Any], int] = {}  # by type too, since True equals 1
        keys = ((type(value), value) for value in column)
        codes = [ABSENT if key[1] is None else distinct.setdefault(key, len(distinct)) for key in keys]
        values = [value.item() if isinstance(value, np.generic) else value for _, value in distinct]
        return Cells(np.array(codes, np.int32), values)
    return _numbers(np.array([value is not None for value in column]), numbers)


def _numbers(is_present: np.ndarray, numbers: np.ndarray) -> Cells:
    return Cells(np.where(is_present, is_present.cumsum(dtype=np.int32) - 1, ABSENT), numbers)


def cells_of_batches(batches: Iterable["pyarrow.RecordBatch"], names: Sequence[str]) -> Scan:
    """The cells of Arrow batches, with no Python for each record."""
    waiting, count, size = [], 0, 0
    for batch in batches:
        waiting.append(batch)
        count, size = count + batch.num_rows, size + batch.nbytes
        if count >= _RECORDS_A_CHUNK or size >= _BYTES_A_CHUNK:
            yield [_arrow_cells(waiting, count, name) for name in names]
            waiting, count, size = [], 0, 0
    if count:
        yield [_arrow_cells(waiting, count, name) for name in names]


def _arrow_cells(batches: list["pyarrow.RecordBatch"], count: int, name: str) -> Cells:
    import pyarrow
    import pyarrow.compute
    from pyarrow import types

    if not (found := split_name(name, batches[0].schema.names.__contains__)):
        return Cells(np.full(count, ABSENT, np.int32), [])
    column, rest = pyarrow.chunked_array([batch[found[0]] for batch in batches]), found[1]
    while rest and types.is_struct(kind := column.type):
        if not (found := split_name(rest, [field.name for field in kind].__contains__)):
            return Cells(np.full(count, ABSENT, np.int32), [])
        column, rest = pyarrow.compute.struct_field(column, [found[0]]), found[1]
    if types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    kind = column.type
    if not rest and (types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind)):
        is_present = ~column.is_null(nan_is_null=True).to_numpy()
        numbers = column.filter(is_present).to_numpy()
        numbers = numbers.astype(f"<{numbers.dtype.kind}8") if types.is_integer(kind) else numbers
        return _numbers(is_present, numbers)
    if not rest and (types.is_string(kind) or types.is_large_string(kind)):
        coded = column.cast(pyarrow.large_binary()).combine_chunks().dictionary_encode()
        texts = list(map(_comparable, coded.dictionary.to_pylist()))
        return Cells(coded.indices.fill_null(ABSENT).to_numpy(), texts)
    return _cells([_comparable(_nested(cell, rest)) for cell in column])


def _nested(cell: "pyarrow.Scalar", name: str) -> Any:
    try:
        return _value_at(as_written(cell.as_py(), cell.type), name)
    except (BadContent, ValueError, OverflowError):  # Its record is a bad one.
        return None


def first_names(records: Iterable[Any]) -> dict[str, None]:
    """The names by which `where` reaches the values of the first records."""
    first = itertools.islice(records, _RECORDS_SEARCHED_FOR_NAMES)
    return dict.fromkeys(name for record in first for name in _dotted_names(record))


def _dotted_names(record: Any, depth: int = 4) -> Iterator[str]:
    for name, value in record.items() if isinstance(record, Mapping) else ():
        if isinstance(value, Mapping) and depth:
            yield from (f"{name}.{inner}" for inner in _dotted_names(value, depth - 1))
        else:
            yield str(name)


class NoColumns(ConfigError):
    """Files of bare token ids were asked for a column."""


def no_columns() -> ConfigError:
    return NoColumns(
        "where: these files hold only token ids, and no columns. Use `attributes`, `sample` or `lengths`."
    )


class CachedColumns:
    """The entry with some columns of one shard: chunk after chunk, each with every column."""

    def __init__(self, entry: Entry) -> None:
        self.entry = entry

    @classmethod
    def of(
        cls, scan: Callable[[Sequence[str]], Scan], names: Sequence[str], key: Any, path: str, cache: Cache
    ) -> "CachedColumns":
        """The columns that `scan` gives, which it does on first use. `key` covers all that decides them."""
        listed = sorted(names)

        def build(writer: EntryWriter) -> dict[str, Any]:
            layout = []
            for columns in scan(listed):
                for codes, values in columns:
                    start, kind = writer.stream_size, _JSON
                    writer.write(codes.astype("<i4"))
                    if isinstance(values, list):
                        writer.write(json.dumps(values).encode())
                    else:
                        kind = list(map(np.dtype, _NUMBER_TYPES)).index(values.dtype)
                        writer.write(values)
                    layout.append((len(codes), start, writer.stream_size - start, kind))
            writer.add("layout", np.array(layout, np.int64).reshape(-1, len(listed), 4))
            return {"names": listed, "records": sum(row[0] for row in layout) // len(listed)}

        return cls(cache.entry("columns", [key, listed], build, of=path))

    def __len__(self) -> int:
        """The number of records. Asking builds the entry, unless it is stored."""
        return self.entry.notes["records"]

    def read(self, name: str, records: range) -> Iterator[Cells]:
        layout = self.entry.array("layout")[:, self.entry.notes["names"].index(name)]
        firsts = running_total(layout[:, 0]).tolist()
        for first, (count, offset, size, kind) in zip(firsts, layout.tolist(), strict=False):
            if first < records.stop and records.start < first + count:
                stored = self.entry.read_ranges(np.array([offset]), np.array([size]))
                codes = stored[: 4 * count].view("<i4")
                values = stored[4 * count :].tobytes()
                yield Cells(
                    codes[max(0, records.start - first) : records.stop - first],
                    json.loads(values) if kind == _JSON else np.frombuffer(values, _NUMBER_TYPES[kind]),
                )
