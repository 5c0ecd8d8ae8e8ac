"""A table's rows as records of Python values."""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow
from pyarrow import types

from jax_pretrain_data._src.core.errors import BadContent
from jax_pretrain_data._src.text import limits
from jax_pretrain_data._src.text.columns import Record
from jax_pretrain_data._src.text.values import as_written, is_list_of_numbers


def records_of(
    table: pyarrow.RecordBatch | pyarrow.Table, rows: Sequence[int] | None = None
) -> list[Record | BadContent]:
    if rows is None and all(
        types.is_string(kind) or types.is_large_string(kind) for kind in table.schema.types
    ):
        with contextlib.suppress(UnicodeDecodeError):  # Going through the rows finds which.
            return table.to_pylist()
    columns = {name: (table[name], is_list_of_numbers(table[name].type)) for name in table.column_names}
    # Only in these can one cell be past the limit. Lists of numbers stay arrays, which take no more room.
    large = [
        column
        for column, is_numbers in columns.values()
        if types.is_nested(column.type) and not is_numbers and _has_too_many_values(column)
    ]

    def record(row: int) -> Record | BadContent:
        if any(_has_too_many_values(column.slice(row, 1)) for column in large):
            return BadContent(f"{limits.TOO_MANY}. Split it.")
        try:
            return {name: _value(column, row, is_numbers) for name, (column, is_numbers) in columns.items()}
        except BadContent as problem:
            return problem.with_traceback(None)
        except UnicodeDecodeError:
            return BadContent("it holds text that is not valid UTF-8. Write the file again.")
        except (ValueError, OverflowError, RecursionError) as error:
            return BadContent(f"it holds a value that cannot be read ({error}). Write the file again.")

    return [record(row) for row in (range(table.num_rows) if rows is None else rows)]


def may_hold_numbers(kind: pyarrow.DataType) -> bool:
    """Whether a column of this type can reach a batch as it is."""
    if hasattr(kind, "value_type") and not types.is_map(kind):  # lists and dictionaries
        return may_hold_numbers(kind.value_type)
    is_other = (types.is_string, types.is_large_string, types.is_binary, types.is_large_binary)
    return not any(test(kind) for test in (*is_other, types.is_temporal, types.is_struct, types.is_map))


def _value(column: pyarrow.Array | pyarrow.ChunkedArray, row: int, is_numbers: bool) -> Any:
    if is_numbers and (cell := column[row]).is_valid and not (values := cell.values).null_count:
        return values.to_numpy().copy()
    try:
        # Making a scalar copies its text, and ends the process if there is no room for that.
        (value,) = column.slice(row, 1).to_pylist()
    except (ValueError, OverflowError):
        value = _as_python(column[row])
    return as_written(value, column.type)


def _has_too_many_values(column: pyarrow.Array | pyarrow.ChunkedArray) -> bool:
    arrays = list(column.chunks) if isinstance(column, pyarrow.ChunkedArray) else [column]
    values = objects = 0
    while arrays:
        array = arrays.pop()
        values += len(array)
        if not types.is_primitive(array.type):
            objects += len(array)
        if isinstance(array, pyarrow.StructArray):
            arrays += [array.field(i) for i in range(array.type.num_fields)]
        elif isinstance(array, pyarrow.ListArray | pyarrow.LargeListArray) and len(array):
            arrays.append(array.values[array.offsets[0].as_py() : array.offsets[-1].as_py()])
        elif isinstance(array, pyarrow.FixedSizeListArray):
            arrays.append(array.flatten())
    return limits.is_too_many(values=values, objects=objects)


def _as_python(cell: pyarrow.Scalar) -> Any:
    """`as_py`, but a time that Python cannot hold, such as one with nanoseconds, becomes NumPy's."""
    try:
        return cell.as_py()
    except (ValueError, OverflowError):
        kind = cell.type
        if isinstance(cell, pyarrow.DictionaryScalar | pyarrow.ExtensionScalar):
            return _as_python(cell.value)
        if isinstance(cell, pyarrow.StructScalar) and len({field.name for field in kind}) == len(kind):
            return {field.name: _as_python(cell[i]) for i, field in enumerate(kind)}
        if isinstance(cell, pyarrow.MapScalar):
            return [(_as_python(pair[0]), _as_python(pair[1])) for pair in cell.values]
        if isinstance(cell, pyarrow.ListScalar):
            return [_as_python(item) for item in cell.values]
        if types.is_timestamp(kind):
            return np.datetime64(cell.value, kind.unit)
        if types.is_date(kind):
            return np.datetime64(cell.value, "D" if types.is_date32(kind) else "ms")
        if types.is_duration(kind) or types.is_time(kind):
            return np.timedelta64(cell.value, kind.unit)
        raise
