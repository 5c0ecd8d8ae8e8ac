"""`format: mds`."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np

from jax_pretrain_data._src.formats import ext
from jax_pretrain_data._src.formats.mds.encodings import NUMBERS, TYPED_ARRAY, Decoder, decoder
from jax_pretrain_data._src.formats.mds.index import Column, Listed, find_shards
from jax_pretrain_data._src.formats.mds.shards import InPlace, OnlyIds, Schema, Streamed
from jax_pretrain_data._src.formats.tokens.layout import IdType


@dataclasses.dataclass(frozen=True, kw_only=True)
class Mds(ext.Format):
    """Mosaic's shards, compressed or not. `path` is the folder with their `index.json`.

    Attributes:
        dtype: The type of token ids that are stored as `bytes`.
    """

    dtype: IdType | None = None

    def shards(self, files: ext.FileSystem) -> Sequence[ext.Shard]:
        schemas: dict[tuple[Column, ...], Schema] = {}
        shards: list[ext.Shard] = []
        for listed in find_shards(files, self.path):
            if listed.columns not in schemas:
                schemas[listed.columns] = self._schema(listed)
            schema = schemas[listed.columns]
            if listed.codec:
                shards.append(Streamed(listed, schema))
            elif len(schema.columns) == 1 and (dtype := self._type_of_ids(schema.columns[0])):
                shards.append(OnlyIds(listed, schema, dtype))
            else:
                shards.append(InPlace(listed, schema))
        return shards

    def _schema(self, listed: Listed) -> Schema:
        columns, renaming = listed.columns, self.columns or {}
        has_ids = "input_ids" in renaming or any(column.name == "input_ids" for column in columns)
        if not has_ids and "tokens" not in renaming.values():  # LLM Foundry calls its ids `tokens`.
            columns = tuple(
                column._replace(name="input_ids")
                if column.name == "tokens" and _may_hold_ids(column)
                else column
                for column in columns
            )
        if self.dtype and not any(map(self._type_of_ids, columns)):
            raise ext.ConfigError(
                f"dtype: {listed.file.path} has no ids of this type, only "
                f"{ext.quoted([one[:2] for one in columns])}. Remove it, or name their column with `columns: "
                f"{{input_ids: its_name}}`."
            )
        decoders = [self._decoder(column, listed.file) for column in columns]
        untyped = [one for one in columns if one.encoding == "bytes" and self._our_name(one) == "input_ids"]
        settings = ["mds", listed.columns, self.columns, self.dtype]
        return Schema(columns, decoders, settings, untyped[0].name if untyped else None)

    def _our_name(self, column: Column) -> str:
        return next(
            (ours for ours, theirs in (self.columns or {}).items() if theirs == column.name), column.name
        )

    def _type_of_ids(self, column: Column) -> np.dtype | None:
        """If this is the column of ids, and its encoding or `dtype` fixes their type."""
        if self._our_name(column) != "input_ids":
            return None
        if column.encoding == "bytes":
            return NUMBERS[self.dtype] if self.dtype and column.size is None else None
        found = TYPED_ARRAY.fullmatch(column.encoding)
        if not found or "int" not in found[1] or "," in column.encoding or self.dtype not in (None, found[1]):
            return None
        dtype = NUMBERS[found[1]]
        fixed_size = int(found[2]) * dtype.itemsize if found[2] else None
        return dtype if column.size == fixed_size else None

    def _decoder(self, column: Column, file: ext.File) -> Decoder:
        name = self._our_name(column)
        if name.startswith("unused"):
            return bytes
        if column.encoding == "bytes" and (name == "input_ids" or (name == "labels" and self.dtype)):
            if not self.dtype:
                raise ext.ConfigError(
                    f"dtype: {file.path} stores its ids as bytes, and not their type, so this key is "
                    "required. LLM Foundry wrote int64."
                )
            return functools.partial(_ids, dtype=NUMBERS[self.dtype])
        if found := decoder(column.encoding):
            return found
        is_pickle = column.encoding == "pkl"
        problem = (
            "is pickled, and loading that could run code"
            if is_pickle
            else f"has the unknown encoding {ext.quoted(column.encoding)}"
        )
        raise ext.DataError(
            f"{file.path}: its column {ext.quoted(column.name)} {problem}. Write it as json or ndarray, or "
            f"set it aside with `columns: {{unused: {column.name[:80]}}}`."
        )


def _may_hold_ids(column: Column) -> bool:
    return column.encoding == "bytes" or column.encoding.startswith("ndarray")


def _ids(data: bytes, dtype: np.dtype) -> np.ndarray:
    if len(data) % dtype.itemsize:
        raise ext.BadContent(
            f"it has {len(data):,} bytes, which are not whole {dtype.name} ids. Check `dtype`."
        )
    return np.frombuffer(data, dtype).copy()
