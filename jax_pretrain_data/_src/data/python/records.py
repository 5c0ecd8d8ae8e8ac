"""The records of a Python source."""

import functools
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from jax_pretrain_data._src.data.content_hash import hash_with_numbers
from jax_pretrain_data._src.data.python.origins import PythonOrigins
from jax_pretrain_data._src.data.records import Location, Records
from jax_pretrain_data._src.errors import BadContent
from jax_pretrain_data._src.storage.file import digest
from jax_pretrain_data._src.text.arrow_cells import as_written
from jax_pretrain_data._src.text.columns import Record, as_record, holds_only_ids
from jax_pretrain_data._src.text.encoded import Encoded
from jax_pretrain_data._src.text.reading import Reading
from jax_pretrain_data._src.text.stored_ids import ids_of_table


class PythonRecords(Records):
    def __init__(self, source: Any, name: str, reading: Reading) -> None:
        self._source, self._name, self._count = source, name, len(source)
        self._reading = reading

    def __len__(self) -> int:
        return self._count

    def locate(self, record: int) -> Location:
        return Location(self._name, record)

    @property
    def identity(self) -> str:
        return digest(self._name, self._count)

    @functools.cached_property
    def content_hash(self) -> str:
        return self.origins.sample_hash()

    @property
    def cache_key(self) -> str:
        return self.identity

    @functools.cached_property
    def origins(self) -> PythonOrigins:
        dataset = self._source if self._is_hugging_face else None
        is_in_memory = type(self._source) in (list, tuple)
        return PythonOrigins(self, self._read_stored, is_in_memory=is_in_memory, dataset=dataset)

    def read(self, records: np.ndarray) -> Sequence[Record | BadContent]:
        items = [self._source[record] for record in records.tolist()]
        return [as_record(self._as_written(item) if self._is_hugging_face else item) for item in items]

    def record_hashes(self, records: np.ndarray) -> np.ndarray:
        return np.fromiter(map(hash_with_numbers, self._read_stored(records)), np.uint64)

    def _read_stored(self, records: np.ndarray) -> Sequence[Record | BadContent]:
        """Records to hash: those of a Hugging Face dataset as its files store them.

        What it gives depends on its format, which rounds floats, and on the version of the image decoder.
        """
        if not self._is_hugging_face:
            return self.read(records)
        from datasets.features.features import require_decoding
        from datasets.table import embed_table_storage

        table = self._as_arrow[records.tolist()]
        if any(require_decoding(self._source.features[name]) for name in table.column_names):
            table = embed_table_storage(table)  # An image's path would change when the data moves.
        return [self._as_written(item, parse_json=True) for item in table.to_pylist()]

    @functools.cached_property
    def _is_hugging_face(self) -> bool:
        # A subclass or a transform may give other records than those that are stored.
        is_plain = type(self._source) is getattr(sys.modules.get("datasets"), "Dataset", None)
        return is_plain and self._source.format["type"] != "custom"

    def _as_written(self, item: Any, *, parse_json: bool = False) -> Any:
        if not isinstance(item, dict):
            return item
        field = self._source.data.schema.field
        return {
            name: as_written(cell, field(name).type, parse_json=parse_json) for name, cell in item.items()
        }

    def read_ids(self, records: np.ndarray) -> Encoded | None:
        """Skips the Python lists that a tokenised Hugging Face dataset would make of its Arrow columns."""
        if not self._has_only_ids or not len(records):
            return None
        is_run = bool((np.diff(records) == 1).all())
        rows = slice(int(records[0]), int(records[-1]) + 1) if is_run else records.tolist()
        return ids_of_table(self._as_arrow[rows])

    @functools.cached_property
    def _has_only_ids(self) -> bool:
        names = self._as_arrow.format["columns"] if self._is_hugging_face else []
        return "input_ids" in names and holds_only_ids(names, None, self._reading)

    @functools.cached_property
    def _as_arrow(self) -> Any:
        """A Hugging Face dataset that gives the same columns in Arrow tables."""
        source = self._source
        names = source.column_names if source.format["output_all_columns"] else source.format["columns"]
        return source.with_format("arrow", columns=names)
