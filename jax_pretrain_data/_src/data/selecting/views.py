"""The bases of collections that stand in front of others, to keep or exclude some records."""

import inspect
from collections.abc import Hashable
from typing import Any

import numpy as np

from jax_pretrain_data._src.data.documents import Documents, InPlace, Tokens
from jax_pretrain_data._src.data.length_index import LengthIndex, Pieces
from jax_pretrain_data._src.data.origins import Origins
from jax_pretrain_data._src.data.records import Collection, Location

# The plain attributes, which say what documents hold and how they are read.
_TRAITS = [
    name
    for name, value in inspect.getmembers(Documents)
    if not (name.startswith("_") or callable(value) or isinstance(value, property))
]


class View(Collection):
    """It passes everything on."""

    inner: Collection

    def __len__(self) -> int:
        return len(self.inner)

    def locate(self, record: int) -> Location:
        return self.inner.locate(record)

    @property
    def identity(self) -> str:
        return self.inner.identity

    @property
    def content_hash(self) -> str | None:
        return self.inner.content_hash

    @property
    def cache_key(self) -> str:
        return self.inner.cache_key

    @property
    def origins(self) -> Origins:
        return self.inner.origins

    @property
    def blocks(self) -> np.ndarray | None:
        return self.inner.blocks

    def will_read(self, records: np.ndarray) -> None:
        self.inner.will_read(records)


class DocumentsView(View, Documents):
    inner: Documents

    def __init__(self, inner: Documents) -> None:
        self.inner = inner
        for name in _TRAITS:
            setattr(self, name, getattr(inner, name))

    @property
    def lengths(self) -> LengthIndex:
        return self.inner.lengths

    @property
    def kind(self) -> Hashable:
        return self.inner.kind and (type(self), self.inner.kind)

    def read(self, pieces: Pieces) -> Tokens:
        return self.inner.read(pieces)

    def record_values(self, name: str, records: np.ndarray) -> np.ndarray:
        return self.inner.record_values(name, records)

    def images(self, records: np.ndarray) -> list[list[Any]]:
        return self.inner.images(records)

    def in_place(self, pieces: Pieces) -> InPlace:
        return self.inner.in_place(pieces)

    def expect_blocks(self, records: int, blocks: int) -> None:
        self.inner.expect_blocks(records, blocks)

    def are_dropped(self, records: range, lengths: np.ndarray) -> np.ndarray:
        return self.inner.are_dropped(records, lengths)

    def unused_columns(self) -> list[str]:
        return self.inner.unused_columns()


def unselected(collection: Collection) -> Collection:
    """The source's own records, behind all views."""
    return unselected(collection.inner) if isinstance(collection, View) else collection


def innermost(documents: Documents) -> Documents:
    """The source's own documents, behind all views."""
    return innermost(documents.inner) if isinstance(documents, DocumentsView) else documents
