"""The documents of a Python source."""

import contextlib
import functools
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jax_pretrain_data._src.counting import running_total
from jax_pretrain_data._src.data.context import Context
from jax_pretrain_data._src.data.documents import Documents, DocumentSpec, Tokens
from jax_pretrain_data._src.data.length_index import LengthIndex, Pieces
from jax_pretrain_data._src.data.page_tables import index_lengths
from jax_pretrain_data._src.data.python.origins import PythonOrigins
from jax_pretrain_data._src.data.python.records import PythonRecords
from jax_pretrain_data._src.data.records import Location
from jax_pretrain_data._src.errors import BadContent, DataError
from jax_pretrain_data._src.kernels.ranges import copy_ranges
from jax_pretrain_data._src.progress import progress
from jax_pretrain_data._src.spec import IMAGE_COUNT, IMAGE_MARKS
from jax_pretrain_data._src.storage import buffers
from jax_pretrain_data._src.storage.file import digest
from jax_pretrain_data._src.text.columns import Record, candidates, unused_in
from jax_pretrain_data._src.text.encoded import Encoded
from jax_pretrain_data._src.text.encoding.records import all_tokenised, encode_records
from jax_pretrain_data._src.text.id_columns import UNLABELLED
from jax_pretrain_data._src.text.images import find_images, images_of
from jax_pretrain_data._src.text.stored_ids import check_labels, lengths_of_records

_SAMPLED_RECORDS = 64
_CHUNK = 1024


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
