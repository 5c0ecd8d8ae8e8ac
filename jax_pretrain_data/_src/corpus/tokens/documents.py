"""The documents of a source's token shards: files of ids, or our own token caches."""

import dataclasses
import functools
from collections.abc import Hashable, Sequence
from typing import Any, Protocol, Self

import numpy as np

from jax_pretrain_data._src.core.counting import Parts
from jax_pretrain_data._src.core.errors import DataError, quoted
from jax_pretrain_data._src.core.spec import is_private
from jax_pretrain_data._src.corpus.context import Context
from jax_pretrain_data._src.corpus.documents import Documents, DocumentSpec, InPlace, Tokens
from jax_pretrain_data._src.corpus.length_index import LengthIndex, Pieces
from jax_pretrain_data._src.corpus.records import Collection
from jax_pretrain_data._src.corpus.shard_list import ALL_READ, ShardList, Unread
from jax_pretrain_data._src.corpus.shards import Shard
from jax_pretrain_data._src.corpus.tokens.manifest import SourceSummary, open_token_shards
from jax_pretrain_data._src.corpus.tokens.shards import TokenShard
from jax_pretrain_data._src.corpus.tokens.store import TokenStore
from jax_pretrain_data._src.storage.file import digest
from jax_pretrain_data._src.storage.gather import Upcoming


class Originals(Protocol):
    """The records that cached tokens were made from. Their attachments stay there, and are read again."""

    @property
    def records(self) -> Collection: ...

    def attached(self, name: str, records: np.ndarray, files: Parts) -> list[Any]:
        """As `Documents.attached`. `files` says which file holds each record."""


class ShardDocuments(Documents):
    """The documents of these shards. The constructor reads the source's manifest, or else builds it.

    Args:
        stored: The format's own shard for each of `shards`.
        summary: Stands for the manifest, where sources are joined.
        working_directory: As for `ShardList`, like `unread`.
    """

    def __init__(
        self,
        shards: Sequence[TokenShard],
        stored: Sequence[Shard],
        context: Context,
        summary: SourceSummary | None = None,
        working_directory: str = "",
        unread: Unread = ALL_READ,
    ) -> None:
        self._working_directory, self._unread = working_directory, unread
        self.shards, self.stored_shards, self._context = shards, stored, context
        self._summary = summary or open_token_shards(shards, context)
        self.parts = Parts([shard.summary.record_count for shard in shards])
        store = self._store = TokenStore(shards, self.lengths.first_tokens, context.files)
        record_fields = sorted({name for layout in store.layouts for name in layout.record_fields})
        if mixed := {*store.token_fields} & {*record_fields}:
            raise _list_and_number(min(mixed), shards)
        if attributes := None if summary else stored[0].attributes:
            attributes.source.open(context)
        self._attribute_types = attributes.source.types if attributes else {}
        holds_documents = all(layout.holds_documents for layout in store.layouts)
        self.spec = DocumentSpec(
            has_labels=store.has_labels,
            has_own_targets=any(layout.has_own_targets for layout in store.layouts),
            token_fields={name: store.field_types[name] for name in store.token_fields},
            record_fields={name: store.field_types[name] for name in record_fields} | self._attribute_types,
            end_tokens=context.encoder.end_tokens if context.encoder and holds_documents else None,
            is_in_place=store.is_in_place and not self._attribute_types,
        )
        # A record that `preprocess` dropped has no tokens, and a subset leaves it out.
        self.has_dropped_records = any(layout.has_dropped_records for layout in store.layouts)
        self._has_bad_records = any(shard.summary.bad_count for shard in shards)
        self._originals: Originals | None = None

    def attach(self, originals: Originals) -> None:
        """Lets `attached` read the records again."""
        self._originals, self.spec = originals, dataclasses.replace(self.spec, has_records=True)
        # They are far more costly to read at random than tokens are.
        self.default_window = originals.records.default_window

    @property
    def blocks(self) -> np.ndarray | None:
        return self._originals.records.blocks if self._originals else None

    def will_read(self, upcoming: Upcoming) -> None:
        self.lengths.will_read(upcoming)
        self._store.will_read(upcoming, tokens_per_record=self.lengths.token_count / len(self))
        if self._originals:
            self._originals.records.will_read(upcoming)

    def attached(self, name: str, records: np.ndarray) -> list[Any]:
        assert self._originals
        return self._originals.attached(name, records, self.parts)

    @property
    def join_key(self) -> Hashable:
        if (spec := self.spec).record_fields or self._originals:
            return None
        stored = frozenset(
            (layout.dtype, layout.columns, layout.has_labels, layout.has_gaps, layout.has_mask)
            for layout in self._store.layouts
        )
        return (
            stored,
            self._store.is_cached,
            spec.has_own_targets,
            spec.end_tokens,
            *spec.token_fields.items(),
        )

    @classmethod
    def joined(cls, several: Sequence[Self]) -> Self:
        summary = SourceSummary(
            LengthIndex.joined([source.lengths for source in several]),
            digest([source.identity for source in several]),
            digest([source.cache_key for source in several]),
        )
        return cls(
            [shard for source in several for shard in source.shards],
            [shard for source in several for shard in source.stored_shards],
            several[0]._context,
            summary,
        )

    def __len__(self) -> int:
        return self.parts.total

    @property
    def lengths(self) -> LengthIndex:
        return self._summary.lengths

    @functools.cached_property
    def identity(self) -> str:
        """Files beyond `records` count, as they do in an export, which has them all."""
        if self._unread.shards and not self._unread.is_share:
            return digest([shard.identity for shard in (*self.shards, *self._unread.shards)])
        return self._summary.identity

    @property
    def content_hash(self) -> str | None:
        """If not all files were hashed, it starts with the count of those that are read, and a colon."""
        content = self._summary.content_hash
        return content if self._unread is ALL_READ else content and f"{len(self.shards)}:{content}"

    @property
    def cache_key(self) -> str:
        return self._summary.cache_key

    @functools.cached_property
    def shard_list(self) -> ShardList:
        def line_of(shard: int, record: int) -> int | None:
            return self.shards[shard].line_of(record)

        return ShardList(self.stored_shards, self.parts, line_of, self._working_directory, self._unread)

    def are_dropped(self, records: range, lengths: np.ndarray) -> np.ndarray:
        """Whether `preprocess` dropped each of these records, which have those lengths."""
        is_dropped, empty = np.zeros(len(records), bool), np.flatnonzero(lengths == 0)
        for file, where, within in self.parts.split(records.start + empty):
            if (shard := self.shards[file]).summary.layout.has_dropped_records:
                is_dropped[empty[where]] = ~shard.is_bad(within)
        return is_dropped

    def unused_columns(self) -> list[str]:
        return self.shards[0].unused_columns()

    def in_place(self, pieces: Pieces) -> InPlace:
        return self._store.in_place(pieces)

    def read(self, pieces: Pieces) -> Tokens:
        records, (bounds, columns) = pieces.records, self._store.read(pieces)
        ids, labels = columns.pop("input_ids"), columns.pop("labels", None)
        is_checked = self._store.is_cached or ids.dtype == np.uint16 or not len(ids)
        if not is_checked and (ids.min() < 0 or ids.max() >= 2**31):
            raise self._not_a_token(ids, records, bounds)
        per_piece = {
            name: self.record_values(name, records)
            for name in self.spec.record_fields
            if not is_private(name)
        }
        return Tokens(ids, bounds, labels, self._bad(records, bounds), columns, per_piece)

    def record_values(self, name: str, records: np.ndarray) -> np.ndarray:
        values = np.empty(len(records), self.spec.record_fields[name])
        for file, where, within in self.parts.split(records):
            if name in self._attribute_types:
                values[where] = self.stored_shards[file].attributes.values(name, within)
            else:
                values[where] = self.shards[file].record_field(name, within)
        return values

    def _bad(self, records: np.ndarray, bounds: np.ndarray) -> np.ndarray | None:
        """A bad record has no tokens, so most rows need no look at the lists of them."""
        if not self._has_bad_records or (lengths := np.diff(bounds)).all():
            return None
        bad, empty = np.zeros(len(records), bool), np.flatnonzero(lengths == 0)
        for file, where, within in self.parts.split(records[empty]):
            bad[empty[where]] = self.shards[file].is_bad(within)
        return bad

    def _not_a_token(self, ids: np.ndarray, records: np.ndarray, bounds: np.ndarray) -> DataError:
        at = int(np.argmax((ids < 0) | (ids >= 2**31)))
        location = self.locate(int(records[bounds.searchsorted(at, side="right") - 1]))
        return DataError(
            f"{location}: it holds {ids[at]}, but token ids lie in [0, 2**31). The file is damaged, "
            "or was written with too narrow a type. Write it again."
        )


def _list_and_number(column: str, shards: Sequence[TokenShard]) -> DataError:
    with_list = next(shard for shard in shards if column in shard.summary.layout.token_fields)
    with_number = next(shard for shard in shards if column in shard.summary.layout.record_fields)
    where = "others" if with_number is with_list else with_number.file.path
    return DataError(
        f"{with_list.file.path}: the kept column {quoted(column)} is a list in some records, and a number in "
        f"{where}. Make it one or the other."
    )
