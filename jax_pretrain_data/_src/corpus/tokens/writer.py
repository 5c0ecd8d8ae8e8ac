"""Writes one file's entry of the token cache.

Its stream holds the tokens, in the narrowest `Width` that fits them all. Its arrays hold each record's
length, line and further fields, and the bad records.
"""

import enum
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jax_pretrain_data._src.core.progress import progress
from jax_pretrain_data._src.corpus.context import Context
from jax_pretrain_data._src.corpus.shards import Chunk, Location, Shard
from jax_pretrain_data._src.corpus.tokens.labels import fold_labels
from jax_pretrain_data._src.corpus.tokens.shards import BadListWriter, table_of
from jax_pretrain_data._src.derived import EntryWriter, StartAgain
from jax_pretrain_data._src.storage import buffers
from jax_pretrain_data._src.storage.overlap import one_ahead
from jax_pretrain_data._src.text.columns import Columns
from jax_pretrain_data._src.text.encoded import Encoded
from jax_pretrain_data._src.text.keep_columns import widest
from jax_pretrain_data._src.text.records import encode_records
from jax_pretrain_data._src.text.stored_ids import TOKEN_FIELDS, UNLABELLED


class Width(enum.IntEnum):
    """How tokens are stored. Each holds whatever those before it can. Further fields follow each token."""

    NARROW = 0  # uint16
    FOLDED = 1  # int32, with the sign set where a token is not trained
    WIDE = 2  # two int32 values: the id and its label


class TokenWriter:
    """Tokenises a shard. It starts again whenever a record needs more room than those before it got."""

    def __init__(self, shard: Shard, columns: Columns, context: Context) -> None:
        self._shard, self._columns, self._context = shard, columns, context
        self._width = Width.NARROW
        self._token_fields: list[str] = []
        self._record_fields: list[str] = []
        self._types: dict[str, np.dtype] = {}

    def build(self, writer: EntryWriter, chunks: Iterator[Chunk] | None = None) -> dict[str, Any]:
        """`chunks` stands for the shard's own, if its parts have been tokenised already."""
        notes: dict[str, Any] = {
            "records": 0,
            "dropped": 0,
            "labels": False,
            "documents": True,
            "own_targets": False,
            "largest_id": 0,
        }
        bad, first_bare = BadListWriter(writer), None
        writer.append("lengths", np.zeros(0, np.int32))
        writer.append_to_table("lines", np.zeros(0, np.int64))
        with progress(f"Tokenising {self._shard.file.path}", self._shard.file.size) as report:
            for chunk, encoded in self.encoded_chunks(chunks):
                if first_bare is None and encoded.first_bare is not None:
                    first_bare = self._locate(chunk, notes["records"], encoded.first_bare)
                writer.write(self._stored(encoded, is_first=not notes["records"]))
                writer.append("lengths", encoded.lengths.astype(np.int32))
                for name in self._record_fields:
                    values = encoded.record_field(name).astype(self._types[name])
                    writer.append_to_table(table_of(name), values)
                if chunk.lines and chunk.lines[0]:
                    writer.append_to_table("lines", np.array(chunk.lines, np.int64))
                for place, problem in encoded.bad.items():
                    bad.add(notes["records"] + place, str(problem))
                for check, (place, finding) in encoded.findings.items():
                    location = self._locate(chunk, notes["records"], place)
                    self._context.checks.report(check, f"{location}: {finding}")
                notes["records"] += len(encoded.lengths)
                if not isinstance(chunk.records, Encoded):
                    notes["dropped"] += chunk.records.count(None)
                notes["labels"] |= encoded.labels is not None
                notes["documents"] &= encoded.are_documents
                notes["own_targets"] |= self._width is Width.WIDE and encoded.has_own_targets
                for ids in (encoded.ids, encoded.labels):
                    if ids is not None:
                        notes["largest_id"] = max(notes["largest_id"], int(ids.max(initial=0)))
                report(chunk.progress)
        bad.flush()
        if notes["labels"] and first_bare:
            self._context.checks.report("missing_columns", f"{first_bare}: {UNLABELLED}")
        fields = {"token_fields": self._token_fields, "record_fields": self._record_fields}
        for key, dtype in (("float_fields", np.float32), ("bool_fields", bool)):
            if names := [name for name, own in self._types.items() if own == dtype]:
                fields[key] = sorted(names)
        return notes | fields | {"layout": int(self._width), "bad": bad.count}

    def encoded_chunks(self, chunks: Iterator[Chunk] | None = None) -> Iterator[tuple[Chunk, Encoded]]:
        records = 0
        for chunk in one_ahead(
            chunks or self._shard.chunks_to_tokenise(self._columns, self._context.reading)
        ):
            yield chunk, (encoded := self._encode(chunk, records))
            records += len(encoded.lengths)

    def _encode(self, chunk: Chunk, records_before: int) -> Encoded:
        if isinstance(chunk.records, Encoded):
            return chunk.records
        records: Sequence[Any] = chunk.records
        kept, context = [record for record in records if record is not None], self._context
        encoded = encode_records(kept, context.encoder, self._columns, context.reading)
        if len(kept) < len(records):
            places = [place for place, record in enumerate(records) if record is not None]
            encoded = encoded.spread(places, len(records))
        for i, problem in encoded.bad.items():
            location = self._locate(chunk, records_before, i)
            are_all_bad = not records_before and len(encoded.bad) == len(kept)
            self._context.bad_records.refuse_unless_masked(location, problem, are_all_bad=are_all_bad)
        return encoded

    def _locate(self, chunk: Chunk, records_before: int, place: int) -> Location:
        return self._shard.locate(records_before + place, chunk.lines[place] if chunk.lines else None)

    def _stored(self, encoded: Encoded, *, is_first: bool) -> np.ndarray:
        ids, labels, folded = encoded.ids, encoded.labels, encoded.ids
        if labels is None:
            needed = Width.NARROW if ids.max(initial=0) < 2**16 else Width.FOLDED
        else:
            folded = buffers.empty(ids.shape, np.int32)
            needed = Width.FOLDED if fold_labels(ids, labels, folded) else Width.WIDE
        if self._widen(needed, encoded) and not is_first:
            raise StartAgain
        if self._width is Width.NARROW:
            return folded.astype(np.uint16)
        columns = [ids, ids if labels is None else labels] if self._width is Width.WIDE else [folded]
        for name in self._token_fields:
            values = encoded.token_field(name).astype(self._types[name], copy=False)
            columns.append(values.view(np.int32) if values.dtype == np.float32 else values)
        return np.stack(columns, axis=1, dtype=np.int32) if len(columns) > 1 else folded

    def _widen(self, needed: Width, encoded: Encoded) -> bool:
        """Makes room for what these records hold, and says whether that changed anything."""
        before = (self._width, self._token_fields, self._record_fields, dict(self._types))
        self._token_fields = sorted({*self._token_fields, *encoded.per_token})
        self._record_fields = sorted({*self._record_fields, *encoded.per_record})
        for name, values in (*encoded.per_token.items(), *encoded.per_record.items()):
            self._types[name] = widest([values.dtype, self._types.get(name, values.dtype)])
        for name in self._token_fields:
            needed = max(needed, Width.WIDE if name in TOKEN_FIELDS else Width.FOLDED)
        self._width = max(self._width, needed)
        return before != (self._width, self._token_fields, self._record_fields, self._types)
