"""A Python object with `__len__` and `__getitem__` as a source.

Its records are read from the object whenever a row needs them. With `packing` they are tokenised then too,
and only their lengths are cached.
"""

import contextlib
import functools
import hashlib
import itertools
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
from jax_pretrain_data._src.core.spec import IMAGE_COUNT, IMAGE_MARKS, IMAGE_SIZES
from jax_pretrain_data._src.corpus.cells import cells_of_records
from jax_pretrain_data._src.corpus.content_hash import ContentRule, hash_with_numbers
from jax_pretrain_data._src.corpus.context import Context
from jax_pretrain_data._src.corpus.documents import RECORDS, Documents, DocumentSpec, Tokens
from jax_pretrain_data._src.corpus.encoding import encode
from jax_pretrain_data._src.corpus.length_index import LengthIndex, Pieces, index_lengths
from jax_pretrain_data._src.corpus.records import Records
from jax_pretrain_data._src.corpus.selecting.conditions import Condition
from jax_pretrain_data._src.corpus.selecting.filters import are_given
from jax_pretrain_data._src.corpus.shard_list import ShardList
from jax_pretrain_data._src.corpus.shards import Batches, Location, Select, Shard
from jax_pretrain_data._src.storage import buffers
from jax_pretrain_data._src.storage.file import MemoryFile, digest
from jax_pretrain_data._src.text.columns import Record, as_record, candidates, holds_only_ids, unused_in
from jax_pretrain_data._src.text.encoded import Encoded
from jax_pretrain_data._src.text.images import find_images, images_of
from jax_pretrain_data._src.text.options import ContentOptions
from jax_pretrain_data._src.text.records import all_tokenised
from jax_pretrain_data._src.text.stored_ids import UNLABELLED, check_labels, ids_of_table, lengths_of_records
from jax_pretrain_data._src.text.values import as_written

_SAMPLED, _SAMPLED_IN_MEMORY = 64, 4096  # how many records stand for a source
_READ_AT_ONCE, _ROWS_A_BATCH = 64, 8192
_CHUNK = 1024


class _ObjectShard(Shard):
    """A Python source as one shard, whose file has the source's name.

    Nothing says when an object has changed, so what is cached of it is stored under the values of its
    records: all of them if it is a list or a tuple, and otherwise a sample.
    """

    identity = None  # Only its index decides a record's `sample`, under any name.
    cache_key = ""
    files = ()

    def __init__(self, source: Any, name: str) -> None:
        super().__init__(MemoryFile(name, np.zeros(0, np.uint8)))
        self._source, self.count = source, len(source)
        self.settings = [name, self.count]
        self.is_in_memory = type(source) in (list, tuple)
        self.is_known_by_a_sample = not self.is_in_memory
        self._keys: dict[str, str] = {}

    def read(self, records: np.ndarray) -> Sequence[Record | BadContent]:
        return [as_record(self._source[record]) for record in records.tolist()]

    def read_stored(self, records: np.ndarray) -> Sequence[Record | BadContent]:
        """The records in the form in which they are hashed."""
        return self.read(records)

    def read_ids(self, records: np.ndarray) -> Encoded | None:
        """The records' tokens, if they can be had in bulk."""
        return None

    def scan(self) -> Iterator[Record | BadContent]:
        for start in range(0, self.count, _READ_AT_ONCE):
            yield from self.read_stored(np.arange(start, min(start + _READ_AT_ONCE, self.count)))

    def spread(self, count: int) -> np.ndarray:
        """The numbers of up to `count` records from all over the source."""
        return np.unique(np.linspace(0, self.count - 1, count).astype(np.int64))

    def columns_key(self, names: Sequence[str]) -> str:
        def contents(records: Iterable[Any]) -> Iterator[bytes]:
            for codes, values in itertools.chain.from_iterable(cells_of_records(records, names)):
                yield codes.tobytes()
                yield json.dumps(values).encode() if isinstance(values, list) else values.tobytes()

        return self._key(digest("columns", list(names)), contents)

    def hashes_key(self, rule: ContentRule) -> str:
        return self._key(digest("hashes", rule), lambda records: [rule.hashes(records).tobytes()])

    def _key(self, name: str, contents: Callable[[Iterable[Any]], Iterable[bytes]]) -> str:
        """A hash of the `contents` of the records that stand for the source. It is made once for a name."""
        if name not in self._keys:
            hasher = hashlib.blake2b()
            for content in contents(self.scan() if self.is_in_memory else self.read(self.spread(_SAMPLED))):
                hasher.update(content)
            self._keys[name] = hasher.hexdigest()
        return self._keys[name]


class _HuggingFaceShard(_ObjectShard):
    """A Hugging Face dataset, whose columns are Arrow's, and whose fingerprint says when it has changed."""

    def __init__(self, source: Any, name: str, reading: ContentOptions) -> None:
        super().__init__(source, name)
        self.is_known_by_a_sample = False
        names = source.column_names if source.format["output_all_columns"] else source.format["columns"]
        self._as_arrow = source.with_format("arrow", columns=names)
        names = self._as_arrow.format["columns"]
        self._has_only_ids = "input_ids" in names and holds_only_ids(names, None, reading)

    def read(self, records: np.ndarray) -> Sequence[Record | BadContent]:
        return [as_record(self._as_written(self._source[record])) for record in records.tolist()]

    def read_stored(self, records: np.ndarray) -> Sequence[Record | BadContent]:
        """What a dataset gives depends on its format, which rounds floats, and on the image decoder."""
        from datasets.features.features import require_decoding
        from datasets.table import embed_table_storage

        table = self._as_arrow[records.tolist()]
        if any(require_decoding(self._source.features[name]) for name in table.column_names):
            table = embed_table_storage(table)  # An image's path would change when the data moves.
        return [self._as_written(item, parse_json=True) for item in table.to_pylist()]

    def _as_written(self, item: Any, *, parse_json: bool = False) -> Any:
        if not isinstance(item, dict):
            return item
        field = self._source.data.schema.field
        return {
            name: as_written(cell, field(name).type, parse_json=parse_json) for name, cell in item.items()
        }

    def read_ids(self, records: np.ndarray) -> Encoded | None:
        if not self._has_only_ids or not len(records):
            return None
        is_run = bool((np.diff(records) == 1).all())
        rows = slice(int(records[0]), int(records[-1]) + 1) if is_run else records.tolist()
        return ids_of_table(self._as_arrow[rows])

    def scan_batches(self, select: Select) -> Batches:
        selected = self._source.with_format("arrow", columns=select(self._source.column_names) or None)
        return ((batch, 0) for table in selected.iter(_ROWS_A_BATCH) for batch in table.to_batches())

    def _key(self, name: str, contents: Any) -> str:
        return self._source._fingerprint


class PythonRecords(Records):
    def __init__(self, source: Any, name: str, reading: ContentOptions) -> None:
        # A subclass or a transform may give other records than those that are stored.
        is_dataset = type(source) is getattr(sys.modules.get("datasets"), "Dataset", None)
        is_plain = is_dataset and source.format["type"] != "custom"
        self.shard = _HuggingFaceShard(source, name, reading) if is_plain else _ObjectShard(source, name)

    def __len__(self) -> int:
        return self.shard.count

    @functools.cached_property
    def shard_list(self) -> ShardList:
        return ShardList([self.shard], Parts([len(self)]))

    @property
    def identity(self) -> str:
        return digest(self.shard.file.path, len(self))

    @functools.cached_property
    def content_hash(self) -> str:
        records = self.shard.spread(_SAMPLED_IN_MEMORY if self.shard.is_in_memory else _SAMPLED)
        return digest(self.record_hashes(records).tolist())

    @property
    def cache_key(self) -> str:
        return self.identity

    def read(self, records: np.ndarray) -> Sequence[Record | BadContent]:
        return self.shard.read(records)

    def record_hashes(self, records: np.ndarray) -> np.ndarray:
        return np.fromiter(map(hash_with_numbers, self.shard.read_stored(records)), np.uint64)

    def check_of(
        self, where: Sequence[tuple[str, Condition]], rule: ContentRule, context: Context
    ) -> Callable[[np.ndarray], None] | None:
        """If only a sample vouches for the cached selection, each record is judged again when it is read."""

        def refuse_unless(passes: np.ndarray, numbers: Sequence[int], key: str) -> None:
            if not passes.all():
                raise DataError(
                    f"{self.locate(numbers[int(passes.argmin())])}: it fails {key}, but passed when "
                    "the source was selected. If the data has changed, run once with `cache: rebuild`."
                )

        def check(records: np.ndarray) -> None:
            read, numbers = self.read(records), records.tolist()
            if context.holdout:
                refuse_unless(are_given(rule.hashes(read), context), numbers, "holdout")
            for columns in cells_of_records(read, [name for name, _ in where]) if where else ():
                for (_, condition), cells in zip(where, columns, strict=True):
                    refuse_unless(condition.holds(cells, self, numbers), numbers, condition.key)
                numbers = numbers[len(columns[0].codes) :]

        return check if (where or context.holdout) and self.shard.is_known_by_a_sample else None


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
        of_images = [IMAGE_MARKS, IMAGE_SIZES] if context.reading.needs_image_sizes else [IMAGE_MARKS]
        token_fields = of_images if has_images else first.per_token
        record_fields = [IMAGE_COUNT] if has_images else first.per_record
        has_masks = first.labels is not None and context.objective != "causal"
        self.spec = DocumentSpec(
            has_labels=True,
            # By chance, all the masks of one record may have left their tokens as they were.
            has_own_targets=has_masks and self._sample.has_own_targets,
            token_fields=dict.fromkeys(token_fields, np.dtype(np.int32)),
            record_fields=dict.fromkeys(record_fields, np.dtype(np.int32)),
            end_tokens=context.encoder.end_tokens if context.encoder and first.are_documents else None,
            has_records=True,
            lengths_are_costly=True,
        )

    def _first_good_record(self) -> tuple[int, Encoded]:
        for number in range(len(self)):
            records = np.array([number])
            encoded = self._records.shard.read_ids(records) or encode(
                self._records.read(records), self._context
            )
            if not encoded.bad:
                break
            are_all_bad = not self._context.bad_records.mask and self._starts_all_bad()
            self._context.bad_records.report(self.locate(number), encoded.bad[0], are_all_bad=are_all_bad)
        self._report_findings(records, encoded)
        return number, encoded

    def _starts_all_bad(self) -> bool:
        read = self._records.read(np.arange(min(len(self), _SAMPLED)))
        return len(encode(read, self._context).bad) == len(read)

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
        read = self._records.read(records)
        return [
            record if name == RECORDS else images_of(record, None, self._context.reading) for record in read
        ]

    def __len__(self) -> int:
        return len(self._records)

    @property
    def identity(self) -> str:
        return self._records.identity

    @property
    def content_hash(self) -> str:
        return self._records.content_hash

    def record_hashes(self, records: np.ndarray) -> np.ndarray:
        return self._records.record_hashes(records)

    @property
    def shard_list(self) -> ShardList:
        return self._records.shard_list

    def unused_columns(self) -> list[str]:
        records = (self._records.read(np.array([number]))[0] for number in range(len(self)))
        return unused_in(records, None, self._context.reading)

    def _encode(self, records: np.ndarray) -> Encoded:
        encoded = self._records.shard.read_ids(records) or self._encode_read(
            records, self._records.read(records)
        )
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
        encoded = encode(read, self._context)
        for place, problem in encoded.bad.items():
            self._context.bad_records.report(self.locate(int(records[place])), problem)
        self._report_findings(records, encoded)
        return encoded

    def _lengths(self, records: np.ndarray) -> np.ndarray:
        if encoded := self._records.shard.read_ids(records):
            return encoded.lengths
        read = self._records.read(records)
        if tokenised := all_tokenised(read, None, self._context.reading):
            with contextlib.suppress(BadContent):
                return lengths_of_records(tokenised)
        return self._encode_read(records, read).lengths

    @functools.cached_property
    def _sample(self) -> Encoded:
        evenly_spread = np.arange(_SAMPLED) * (len(self) - 1) // (_SAMPLED - 1)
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
