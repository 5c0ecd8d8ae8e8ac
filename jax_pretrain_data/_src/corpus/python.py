"""A Python object with `__len__` and `__getitem__` as a source: its records, their origins, its documents."""

import contextlib
import functools
import hashlib
import json
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from jax_pretrain_data._src.core.counting import Parts, running_total
from jax_pretrain_data._src.core.errors import BadContent, DataError
from jax_pretrain_data._src.core.progress import progress
from jax_pretrain_data._src.core.ranges import copy_ranges
from jax_pretrain_data._src.core.spec import IMAGE_COUNT, IMAGE_MARKS
from jax_pretrain_data._src.corpus.cached_columns import CachedColumns
from jax_pretrain_data._src.corpus.cells import Scan, cells_of_batches, cells_of_records
from jax_pretrain_data._src.corpus.content_hash import ContentRule, hash_with_numbers
from jax_pretrain_data._src.corpus.context import Context
from jax_pretrain_data._src.corpus.documents import Documents, DocumentSpec, Tokens
from jax_pretrain_data._src.corpus.length_index import LengthIndex, Pieces
from jax_pretrain_data._src.corpus.page_tables import index_lengths
from jax_pretrain_data._src.corpus.records import Location, Records
from jax_pretrain_data._src.corpus.selecting.conditions import Condition
from jax_pretrain_data._src.corpus.selecting.holdout import are_given
from jax_pretrain_data._src.corpus.shard_origins import ColumnOrigins
from jax_pretrain_data._src.derived import Entry, EntryWriter
from jax_pretrain_data._src.storage import buffers
from jax_pretrain_data._src.storage.file import digest
from jax_pretrain_data._src.text.arrow_cells import as_written
from jax_pretrain_data._src.text.columns import Record, as_record, candidates, holds_only_ids, unused_in
from jax_pretrain_data._src.text.encoded import Encoded
from jax_pretrain_data._src.text.encoding.records import all_tokenised, encode_records
from jax_pretrain_data._src.text.id_columns import UNLABELLED
from jax_pretrain_data._src.text.images import find_images, images_of
from jax_pretrain_data._src.text.reading import Reading
from jax_pretrain_data._src.text.stored_ids import check_labels, ids_of_table, lengths_of_records

_SAMPLED_RECORDS, _SAMPLED_IN_MEMORY = 64, 4096
_READ_AT_ONCE, _ROWS_A_BATCH = 64, 8192
_CHUNK = 1024


class PythonOrigins(ColumnOrigins):
    """A Python source as one file, which has the source's name.

    Nothing says when a Python object has changed, so its cached columns are known by their values.

    Args:
        read_stored: Reads records in the form in which they are hashed.
        is_in_memory: Whether it is quick to look at all of them. Otherwise a sample stands for them.
        dataset: The source, if it is a Hugging Face dataset, whose columns are Arrow's.
    """

    def __init__(
        self,
        records: Records,
        read_stored: Callable[[np.ndarray], Sequence[Any]],
        *,
        is_in_memory: bool,
        dataset: Any,
    ) -> None:
        super().__init__([records.locate(0).file], Parts([len(records)]))
        self._records, self._is_in_memory, self._dataset = records, is_in_memory, dataset
        self._read_stored = read_stored
        self._hashes_key: str | None = None
        self._content_keys: dict[tuple[str, ...], str] = {}

    def identity(self, shard: int) -> Any:
        return None  # Only its index decides a record's sample, under any name.

    def sample_hash(self) -> str:
        """A hash of records from all over the source, which stands for it in states."""
        count = _SAMPLED_IN_MEMORY if self._is_in_memory else _SAMPLED_RECORDS
        return digest(self._records.record_hashes(self._spread(count)).tolist())

    def _spread(self, count: int) -> np.ndarray:
        return np.unique(np.linspace(0, len(self._records) - 1, count).astype(np.int64))

    def records(self, shard: int) -> Iterable[Any]:
        for start in range(0, len(self._records), _READ_AT_ONCE):
            yield from self._read_stored(np.arange(start, min(start + _READ_AT_ONCE, len(self._records))))

    def _scan(self, names: Sequence[str]) -> Scan:
        if self._dataset is None:
            return cells_of_records(self.records(0), names)
        used = [one for one in self._dataset.column_names if any(name.startswith(one) for name in names)]
        tables = self._dataset.with_format("arrow", columns=used or None).iter(_ROWS_A_BATCH)
        return cells_of_batches((batch for table in tables for batch in table.to_batches()), names)

    def _witnesses(self) -> Iterable[Any]:
        """The records by which the cache knows the source."""
        return self.records(0) if self._is_in_memory else self._records.read(self._spread(_SAMPLED_RECORDS))

    def hashes_key(self, rule: ContentRule) -> str:
        if self._dataset is not None:
            return self._dataset._fingerprint
        if self._hashes_key is None:
            self._hashes_key = hashlib.blake2b(rule.hashes(self._witnesses()).tobytes()).hexdigest()
        return self._hashes_key

    def content_hashes(self, shard: int, rule: ContentRule, context: Context) -> Entry:
        def build(writer: EntryWriter) -> None:
            writer.append_to_table("hashes", rule.hashes(self.records(0)))

        key = [self._records.identity, self.hashes_key(rule), rule]
        return context.cache.entry("content-hashes", key, build, of=f"source {context.name!r}")

    def content_key(self, names: Sequence[str]) -> str:
        if self._dataset is not None:
            return self._dataset._fingerprint
        if tuple(names) not in self._content_keys:
            content, chunks = hashlib.blake2b(), cells_of_records(self._witnesses(), names)
            for codes, values in (cells for chunk in chunks for cells in chunk):
                content.update(codes.tobytes())
                content.update(json.dumps(values).encode() if isinstance(values, list) else values.tobytes())
            self._content_keys[tuple(names)] = content.hexdigest()
        return self._content_keys[tuple(names)]

    def columns(self, shard: int, names: Sequence[str], context: Context) -> CachedColumns:
        key = [self._records.identity, self.content_key(names)]
        return CachedColumns.of(self._scan, names, key, f"source {context.name!r}", context)

    def check_of(
        self, where: Sequence[tuple[str, Condition]], rule: ContentRule, context: Context
    ) -> Callable[[np.ndarray], None] | None:
        """If only a sample vouches for the cached selection, each record is judged again when it is read."""

        def refuse_unless(passes: np.ndarray, numbers: Sequence[int], key: str) -> None:
            if not passes.all():
                raise DataError(
                    f"{self._records.locate(numbers[int(passes.argmin())])}: it fails {key}, but passed when "
                    "the source was selected. If the data has changed, run once with `cache: rebuild`."
                )

        def check(records: np.ndarray) -> None:
            read, numbers = self._records.read(records), records.tolist()
            if context.holdout:
                refuse_unless(are_given(rule.hashes(read), context), numbers, "holdout")
            for columns in cells_of_records(read, [name for name, _ in where]) if where else ():
                for (_, condition), cells in zip(where, columns, strict=True):
                    refuse_unless(condition.holds(cells, self._records, numbers), numbers, condition.key)
                numbers = numbers[len(columns[0].codes) :]

        is_known = self._is_in_memory or self._dataset is not None
        return check if (where or context.holdout) and not is_known else None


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


class PythonDocuments(Documents):
    """Tokenises records as they are read. Only their lengths are cached, and each read checks them."""

    def __init__(self, records: PythonRecords, context: Context) -> None:
        self._records, self._context = records, context
        self._index: LengthIndex | None = None
        self._measuring = threading.Lock()
        # What the first good record holds stands for the source.
        number, first = self._first_good_record()
        self._first_has_labels = first.labels is not None
        self._first_bare_ids = None if first.first_bare is None else number
        has_images = self._may_have_images(number)
        token_fields = [IMAGE_MARKS] if has_images else first.per_token
        record_fields = [IMAGE_COUNT] if has_images else first.per_record
        has_masks = first.labels is not None and context.objective != "causal"
        self.spec = DocumentSpec(
            has_labels=True,
            # By chance, all the masks of one record may have left their tokens as they were.
            has_own_targets=has_masks and self._sample.has_own_targets,
            token_fields=dict.fromkeys(token_fields, np.dtype(np.int32)),
            record_fields=dict.fromkeys(record_fields, np.dtype(np.int32)),
            end_tokens=context.encoder.end_tokens if context.encoder and first.are_documents else None,
            lengths_are_costly=True,
        )

    def _first_good_record(self) -> tuple[int, Encoded]:
        for number in range(len(self)):
            records = np.array([number])
            encoded = self._records.read_ids(records) or encode_records(
                self._records.read(records), self._context.encoder, None, self._context.reading
            )
            if not encoded.bad:
                break
            are_all_bad = not self._context.bad_records.mask and self._starts_all_bad()
            self._context.bad_records.report(self.locate(number), encoded.bad[0], are_all_bad=are_all_bad)
        self._report_findings(records, encoded)
        return number, encoded

    def _starts_all_bad(self) -> bool:
        read = self._records.read(np.arange(min(len(self), _SAMPLED_RECORDS)))
        return len(encode_records(read, self._context.encoder, None, self._context.reading).bad) == len(read)

    def _report_findings(self, records: np.ndarray, encoded: Encoded) -> None:
        for check, (place, problem) in encoded.findings.items():
            self._context.checks.report(check, f"{self.locate(int(records[place]))}: {problem}")

    def _may_have_images(self, number: int) -> bool:
        """Any conversation may, whether or not the first has some."""
        if self._context.reading.image_tokens:
            (record,) = self._records.read(np.array([number]))
            with contextlib.suppress(BadContent):
                if not isinstance(record, BadContent):
                    return bool(find_images(record, candidates(None), self._context.reading))
        return False

    def attached(self, name: str, records: np.ndarray) -> list[Any]:
        return [images_of(record, None, self._context.reading) for record in self._records.read(records)]

    def __len__(self) -> int:
        return len(self._records)

    def locate(self, record: int) -> Location:
        return self._records.locate(record)

    @property
    def identity(self) -> str:
        return self._records.identity

    @property
    def content_hash(self) -> str:
        return self._records.content_hash

    def record_hashes(self, records: np.ndarray) -> np.ndarray:
        return self._records.record_hashes(records)

    @property
    def origins(self) -> PythonOrigins:
        return self._records.origins

    def unused_columns(self) -> list[str]:
        records = (self._records.read(np.array([number]))[0] for number in range(len(self)))
        return unused_in(records, None, self._context.reading)

    def _encode(self, records: np.ndarray) -> Encoded:
        encoded = self._records.read_ids(records) or self._encode_read(records, self._records.read(records))
        checks = self._context.checks

        def locate(place: int) -> Location:
            return self.locate(int(records[place]))

        if self._context.objective == "causal":
            check_labels(encoded.ids, encoded.labels, encoded.lengths.cumsum(), locate, checks)
        if encoded.first_bare is not None and (self._first_has_labels or encoded.labels is not None):
            checks.report("missing_columns", f"{locate(encoded.first_bare)}: {UNLABELLED}")
        elif self._first_bare_ids is not None and encoded.labels is not None:
            checks.report("missing_columns", f"{self.locate(self._first_bare_ids)}: {UNLABELLED}")
        return encoded

    def _encode_read(self, records: np.ndarray, read: Sequence[Record | BadContent]) -> Encoded:
        encoded = encode_records(read, self._context.encoder, None, self._context.reading)
        for place, problem in encoded.bad.items():
            self._context.bad_records.report(self.locate(int(records[place])), problem)
        self._report_findings(records, encoded)
        return encoded

    def _lengths(self, records: np.ndarray) -> np.ndarray:
        if encoded := self._records.read_ids(records):
            return encoded.lengths
        read = self._records.read(records)
        if tokenised := all_tokenised(read, None, self._context.reading):
            with contextlib.suppress(BadContent):
                return lengths_of_records(tokenised)
        return self._encode_read(records, read).lengths

    @functools.cached_property
    def _sample(self) -> Encoded:
        evenly_spread = np.arange(_SAMPLED_RECORDS) * (len(self) - 1) // (_SAMPLED_RECORDS - 1)
        return self._encode(np.unique(evenly_spread))

    @functools.cached_property
    def cache_key(self) -> str:
        sample = self._sample
        contents = [sample.lengths.tolist(), sample.ids.tolist()]
        if keys := self._context.reading.keys_set:
            contents.append(keys)
        encoder = self._context.encoder
        return digest(self.identity, encoder and encoder.identity, contents, self._context.bad_records.mask)

    @property
    def lengths(self) -> LengthIndex:
        def lengths() -> Iterator[np.ndarray]:
            with progress(f"Measuring source {self._context.name}", len(self)) as report:
                for start in range(0, len(self), _CHUNK):
                    yield self._lengths(np.arange(start, min(start + _CHUNK, len(self))))
                    report(start + _CHUNK)

        with self._measuring:
            if self._index is None:
                index = index_lengths(self._context, self.cache_key, len(self), lengths)
                if self._context.bad_records.mask:
                    self._revisit_empty_records(index)
                self._index = index
        return self._index

    def _revisit_empty_records(self, index: LengthIndex) -> None:
        """No row reads a masked record, so only this reports it in later runs, or sees its repair."""
        start = 0
        for lengths in index.scan(range(len(self))):
            empty, start = start + np.flatnonzero(lengths == 0), start + len(lengths)
            for first in range(0, len(empty), _CHUNK):
                records = empty[first : first + _CHUNK]
                self._check_lengths(records, self._encode(records).lengths, index)

    def read(self, pieces: Pieces) -> Tokens:
        records, starts, stops = pieces.records, pieces.starts, pieces.starts + pieces.counts
        # A record that comes in several pieces is read once.
        distinct, inverse = (
            np.unique(records, return_inverse=True) if starts.any() else (records, slice(None))
        )
        encoded = self._encode(distinct)
        bad = np.zeros(len(distinct), bool)
        bad[list(encoded.bad)] = True
        if self._index is not None:
            self._check_lengths(distinct[~bad], encoded.lengths[~bad], self._index)
        bounds, lengths = running_total(encoded.lengths), encoded.lengths[inverse]
        per_token = {name: encoded.token_field(name) for name in self.spec.token_fields}
        per_record = {name: encoded.record_field(name)[inverse] for name in self.spec.record_fields}
        if unexpected := {*encoded.per_token, *encoded.per_record} - {*per_token, *per_record}:
            raise DataError(
                f"Some records of source {self._context.name!r} have {min(unexpected)!r}, but its first has "
                "none, so rows have no such field. Give it to every record."
            )
        if not starts.any() and (stops >= lengths).all():
            return Tokens(encoded.ids, bounds, encoded.labels, bad, per_token, per_record)
        firsts = bounds[:-1][inverse] + starts
        counts = np.maximum(np.minimum(stops, lengths) - starts, 0)

        def cut(values: np.ndarray) -> np.ndarray:
            out = buffers.empty((int(counts.sum()),), np.int32)
            copy_ranges(values, firsts, counts, out)
            return out

        labels = None if encoded.labels is None else cut(encoded.labels)
        per_token = {name: cut(values) for name, values in per_token.items()}
        return Tokens(cut(encoded.ids), running_total(counts), labels, bad[inverse], per_token, per_record)

    def _check_lengths(self, records: np.ndarray, lengths: np.ndarray, index: LengthIndex) -> None:
        _, indexed = index.find(records)
        if (differs := lengths != indexed).any():
            raise DataError(
                f"{self.locate(int(records[differs][0]))}: it has {lengths[differs][0]} tokens, but had "
                f"{indexed[differs][0]} when the source was measured. A source must give the same record "
                "every time. If the data has changed, run once with `cache: rebuild`."
            )
