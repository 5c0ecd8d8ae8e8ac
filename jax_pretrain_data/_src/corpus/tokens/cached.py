"""The token cache: each file of records is tokenised once, into an entry of its own.

So an interrupted run carries on, and workers share the files. An entry's stream holds the tokens, in the
narrowest width that fits them all, and its arrays hold each record's length, line and further fields, and the
bad records. If a file is too large for one worker and can be divided, its parts are tokenised apart, and then
joined into the entry that one pass would give.

Ids that lie ready in a local file, as uncompressed Arrow's do, pass the same checks but are not copied. The
stream then says where each record lies (`TokenLayout.in_file`).
"""

import contextlib
import dataclasses
import enum
import functools
import io
import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import deflate
import numpy as np

from jax_pretrain_data._src.core.compiling import kernel
from jax_pretrain_data._src.core.counting import running_total
from jax_pretrain_data._src.core.errors import BadContent, DataError
from jax_pretrain_data._src.core.limits import LIMITS
from jax_pretrain_data._src.core.progress import progress
from jax_pretrain_data._src.core.spec import IMAGE_COUNT
from jax_pretrain_data._src.corpus.bad_records import BadRecords
from jax_pretrain_data._src.corpus.context import Context
from jax_pretrain_data._src.corpus.encoding import encode
from jax_pretrain_data._src.corpus.listing import ForEachShard
from jax_pretrain_data._src.corpus.manifest import hash_files, read_whole
from jax_pretrain_data._src.corpus.shards import Chunk, DerivedShard, Location, Shard
from jax_pretrain_data._src.corpus.tokens.shards import (
    BadList,
    BadListWriter,
    EntryTokens,
    ShardSummary,
    TokenLayout,
    padded_size,
    table_of,
)
from jax_pretrain_data._src.derived import BuildId, Entry, EntryWriter, Part, StartAgain, sealed_size
from jax_pretrain_data._src.storage import buffers
from jax_pretrain_data._src.storage.file import File
from jax_pretrain_data._src.storage.overlap import one_ahead
from jax_pretrain_data._src.text.columns import Columns, unused_in
from jax_pretrain_data._src.text.encoded import Encoded
from jax_pretrain_data._src.text.keep_columns import other_shape, type_of, widest
from jax_pretrain_data._src.text.stored_ids import TOKEN_FIELDS, UNLABELLED

# Raise it whenever a record comes to give other tokens, or they are stored in another way.
_VERSION = 4
# Parts are stored until they are joined, so files are divided only as far as it takes to keep workers busy.
_PARTS_A_WORKER = 4
_JOINING_SPEED_UP = 16  # over tokenising the file
_ARRAY = "\0array"  # In a part's JSON, the key of an object that stands for the next array.


class CachedTokens(DerivedShard, EntryTokens):
    """One file's tokens. A bad record has none, so masking it moves no other."""

    def __init__(self, shard: Shard, columns: Columns, context: Context, settings: list[Any]) -> None:
        super().__init__(shard, settings)
        self._columns, self._context, self.is_read_whole = columns, context, True
        self._entry: Entry | None = None

    @property
    def entry(self) -> Entry:
        if self._entry is None:
            self._entry = self._entry_of(self.summary.build)
        return self._entry

    def _entry_of(self, expected: BuildId | None) -> Entry:
        key = [self.original.cache_key, *(self.settings or ())]
        build = _TokenWriter(self.original, self._columns, self._context).build
        return self._context.cache.entry("tokens", key, build, of=self.file.path, expected=expected)

    def look_ahead(self) -> None:
        hash_files(read_whole([self], self._context), self._context)
        self._entry = self._entry or self._entry_of(None)
        self._entry.find()

    @property
    def content_key(self) -> Any:
        """A hash of the tokens, so that a copy is found under another compression too."""
        if not self.entry.stream_size or self.has_a_file_a_record:
            return None
        has_images = IMAGE_COUNT in self.summary.layout.record_fields  # The tokens do not tell images apart.
        if has_images:
            return super().content_key
        return [self.entry.notes["checksums"], self.entry.content_hash(without=["stream", "lines"])]

    def tokens_file(self) -> File:
        if self.summary.layout.in_file:
            return self.entry.stream_file(8 * len(self.summary.layout.in_file) * self.summary.record_count)
        return super().tokens_file()

    def divide(self, size: int) -> Sequence[Shard]:
        """A file whose tokens only have to be copied from another cache has no parts."""
        return () if self._entry and self._entry.is_in_seed() else self.original.divide(size)

    def part_entries(self, size: int) -> list[Entry]:
        def entry(number: int, part: Shard) -> Entry:
            build = functools.partial(self._write_part, part)
            key = [self.entry.key, size, number]
            return self._context.cache.entry("token-parts", key, build, of=self.file.path)

        return [entry(number, part) for number, part in enumerate(self.original.divide(size))]

    def _write_part(self, part: Shard, writer: EntryWriter) -> dict[str, Any]:
        """A part's lines count from its own start, since those before it are not known yet."""
        # So a bad record is refused only once the parts are joined.
        masking = dataclasses.replace(self._context, bad_records=BadRecords(mask=True))
        tokens = 0
        writer.append("sizes", np.zeros(0, np.int64))
        for chunk, encoded in _TokenWriter(part, self._columns, masking).encoded_chunks():
            stored = _to_bytes(encoded._asdict() | {"lines": np.array(chunk.lines or (), np.int64)})
            writer.write(stored)
            writer.append("sizes", np.array([len(stored)]))
            tokens += len(encoded.ids)
        return {"lines": part.line_count, "tokens": tokens}

    def _read_parts(self, parts: Sequence[Entry]) -> Iterator[Chunk]:
        lines_before = 0
        for number, entry in enumerate(parts):
            for start, stop in itertools.pairwise(running_total(entry.array("sizes")).tolist()):
                fields = _from_bytes(entry.read_ranges(np.array([start]), np.array([stop - start])).tobytes())
                lines = (fields.pop("lines") + lines_before).tolist()
                fields["bad"] = {int(place): BadContent(problem) for place, problem in fields["bad"].items()}
                yield Chunk(Encoded(**fields), self.file.size * number // len(parts), lines)
            lines_before += entry.notes["lines"]

    def join(self, size: int) -> None:
        """Builds the file's entry from its parts, or in one pass if one of them failed, and deletes them."""
        tokens = _TokenWriter(self.original, self._columns, self._context)

        def build(writer: EntryWriter) -> dict[str, Any]:
            parts = self.part_entries(size)  # Opened within the build, so that it stores what checks found.
            are_built = all(self._context.files.map(lambda part: part.find(), parts))
            return tokens.build(writer, self._read_parts(parts) if are_built else None)

        self.entry.ensure(build)
        for part in self.part_entries(size):
            part.delete()

    def describe(self) -> ShardSummary:
        """Tokenises the file unless that is done."""
        notes = self.entry.notes
        width = _Width(notes["layout"])
        further = (*(["labels"] if width is _Width.WIDE else []), *notes.get("token_fields", ()))
        layout = TokenLayout(
            "<u2" if width is _Width.NARROW else "<i4",
            ("input_ids", *further),
            has_labels=notes["labels"] or width is _Width.WIDE,
            has_own_targets=notes.get("own_targets", False),
            record_fields=tuple(notes.get("record_fields", ())),
            holds_documents=notes["documents"],
            has_dropped_records=bool(notes.get("dropped")),
            float_fields=tuple(notes.get("float_fields", ())),
            bool_fields=tuple(notes.get("bool_fields", ())),
            array_fields=tuple(map(tuple, notes.get("array_fields", ()))),
            in_file=tuple(map(tuple, notes["in_file"])),
        )
        # The lengths are the entry's first array.
        return ShardSummary(
            layout,
            notes["records"],
            sealed_size(self.entry.stream_size),
            BadList(self.entry).count,
            largest_id=notes["largest_id"],
            build=self.entry.build_id,
        )

    def unused_columns(self) -> list[str]:
        records = filter(None, self.original.scan_records())  # `preprocess` drops a record as None.
        return unused_in(records, self._columns, self._context.reading)

    @property
    def cache_key(self) -> str:
        return self.entry.key


class _Width(enum.IntEnum):
    """How tokens are stored. Each holds whatever those before it can. Further fields follow each token."""

    NARROW = 0  # uint16
    FOLDED = 1  # int32, with the sign set where a token is not trained
    WIDE = 2  # two int32 values: the id and its label


def _with_checksums_of(encoded: Encoded, before: list[int]) -> list[int]:
    """Carries on the CRCs of lengths, ids and labels. States hold them, so they can never change."""
    columns = encoded.lengths, encoded.ids, encoded.ids if encoded.labels is None else encoded.labels
    return [
        deflate.crc32(np.ascontiguousarray(values, "<i4").data, crc)
        for values, crc in zip(columns, before, strict=True)
    ]


def tokenising(context: Context, size: int) -> contextlib.AbstractContextManager[Callable[..., None]]:
    """The progress through `size` bytes of a source. That of one file counts towards that of all."""
    verb = "Tokenising" if context.encoder and size else "Reading"
    return progress(f"{verb} source {context.name!r}", size)


class _TokenWriter:
    """Tokenises a shard. It starts again whenever a record needs more room than those before it got."""

    def __init__(self, shard: Shard, columns: Columns, context: Context) -> None:
        self._shard, self._columns, self._context = shard, columns, context
        self._width = _Width.NARROW
        self._token_fields: list[str] = []
        self._record_fields: list[str] = []
        self._types: dict[str, np.dtype] = {}
        self._in_file: list[tuple[str, str]] = []
        # From a bucket, a request for each column would be slower. An export must outlast the data.
        self._must_copy = "://" in shard.file.path or context.cache.seed is not None

    def build(self, writer: EntryWriter, chunks: Iterator[Chunk] | None = None) -> dict[str, Any]:
        """`chunks` stands for the shard's own, if its parts have been tokenised already."""
        notes: dict[str, Any] = {
            "records": 0,
            "tokens": 0,
            "dropped": 0,
            "labels": False,
            "documents": True,
            "own_targets": False,
            "largest_id": 0,
        }
        bad, first_bare = BadListWriter(writer), None
        crc, adler = 0, 1  # of the tokens as they are or would be stored. One alone has too few bits.
        writer.append("lengths", np.zeros(0, np.int32))
        writer.append_paged("lines", np.zeros(0, np.int64))
        with tokenising(self._context, self._shard.bytes_to_read) as report:
            for chunk, encoded in self.encoded_chunks(chunks):
                if first_bare is None and encoded.first_bare is not None:
                    first_bare = self._locate(chunk, notes["records"], encoded.first_bare)
                self._check_shapes(encoded, chunk, notes["records"])
                stored = np.ascontiguousarray(self._stored(encoded, is_first=not notes["records"]))
                crc, adler = deflate.crc32(stored.data, crc), deflate.adler32(stored.data, adler)
                if self._shard.is_partial:
                    notes["of_share"] = _with_checksums_of(encoded, notes.get("of_share", [0, 0, 0]))
                offsets = self._offsets(encoded, is_first=not notes["records"])
                writer.write(stored if offsets is None else offsets)
                writer.append("lengths", encoded.lengths.astype(np.int32))
                for name in self._record_fields:
                    values = encoded.record_field(name).astype(self._types[name])
                    writer.append_paged(table_of(name), values)
                if chunk.lines and chunk.lines[0]:
                    writer.append_paged("lines", np.array(chunk.lines, np.int64))
                for place, problem in encoded.bad.items():
                    bad.add(notes["records"] + place, str(problem))
                for check, (place, finding) in encoded.findings.items():
                    location = self._locate(chunk, notes["records"], place)
                    self._context.checks.report(check, f"{location}: {finding}")
                notes["records"] += len(encoded.lengths)
                notes["tokens"] += len(encoded.ids)
                if not isinstance(chunk.records, Encoded):
                    notes["dropped"] += chunk.records.count(None)
                notes["labels"] |= encoded.labels is not None
                notes["documents"] &= encoded.are_documents
                notes["own_targets"] |= self._width is _Width.WIDE and encoded.has_own_targets
                for ids in (encoded.ids, encoded.labels):
                    if ids is not None:
                        notes["largest_id"] = max(notes["largest_id"], int(ids.max(initial=0)))
                report(chunk.progress)
        bad.flush()
        if notes["labels"] and first_bare:
            self._context.checks.report("missing_columns", f"{first_bare}: {UNLABELLED}")
        fields: dict[str, Any] = {"token_fields": self._token_fields, "record_fields": self._record_fields}
        if self._arrays:
            fields["array_fields"] = [[name, own.base.name, *own.shape] for name, own in self._arrays.items()]
        for key, dtype in (("float_fields", np.float32), ("bool_fields", bool)):
            if names := [name for name, own in self._types.items() if own == dtype]:
                fields[key] = sorted(names)
        notes |= {"checksums": [crc, adler], "in_file": self._in_file}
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
        kept = [record for record in records if record is not None]
        encoded = encode(kept, self._context, self._columns, self._shard.file)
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

    @property
    def _arrays(self) -> dict[str, np.dtype]:
        """The types of the fields with several values for each token."""
        return {name: dtype for name, dtype in sorted(self._types.items()) if dtype.shape}

    def _check_shapes(self, encoded: Encoded, chunk: Chunk, records_before: int) -> None:
        for name, values in (*encoded.per_token.items(), *encoded.per_record.items()):
            if len(values) and values.shape[1:] != (usual := self._types.get(name, type_of(values))).shape:
                location = self._locate(chunk, records_before, int((encoded.lengths > 0).argmax()))
                raise DataError(f"{location}: {other_shape(name, type_of(values), usual)}")

    def _offsets(self, encoded: Encoded, *, is_first: bool) -> np.ndarray | None:
        """Where each record's columns lie in the file, or None if its tokens are copied."""
        found = {} if self._must_copy or encoded.per_token else encoded.in_file or {}
        columns = sorted((name, dtype) for name, (dtype, _) in found.items())
        columns.sort(key=lambda column: -np.dtype(column[1]).itemsize)
        if is_first:
            self._in_file = columns
        if not self._in_file:
            return None
        if columns != self._in_file:
            self._must_copy = True
            raise StartAgain
        firsts = running_total(encoded.lengths)[:-1]
        return np.stack(
            [found[name][1] + firsts * np.dtype(dtype).itemsize for name, dtype in columns], axis=1
        )

    def _stored(self, encoded: Encoded, *, is_first: bool) -> np.ndarray:
        ids, labels, folded = encoded.ids, encoded.labels, encoded.ids
        if labels is None:
            needed = _Width.NARROW if ids.max(initial=0) < 2**16 else _Width.FOLDED
        else:
            folded = buffers.empty(ids.shape, np.int32)
            needed = _Width.FOLDED if _fold_labels(ids, labels, folded) else _Width.WIDE
        if self._widen(needed, encoded) and not is_first:
            raise StartAgain
        if self._width is _Width.NARROW:
            return folded.astype(np.uint16)
        columns = [ids, ids if labels is None else labels] if self._width is _Width.WIDE else [folded]
        for name in self._token_fields:
            values = encoded.token_field(name).astype(self._types[name], copy=False)
            columns.append(values.view(np.int32) if values.dtype == np.float32 else values)
        table = np.stack(columns, axis=1, dtype=np.int32) if len(columns) > 1 else folded
        if not self._arrays or not len(ids):
            return table
        parts = [table.reshape(len(ids), -1).view(np.uint8)]
        for name, dtype in self._arrays.items():
            parts.append(np.ascontiguousarray(encoded.per_token[name], dtype.base).view(np.uint8))
            parts.append(np.zeros((len(ids), padded_size(dtype) - dtype.itemsize), np.uint8))
        return np.concatenate(parts, axis=1)

    def _widen(self, needed: _Width, encoded: Encoded) -> bool:
        """Makes room for what these records hold, and says whether that changed anything."""
        before = (self._width, self._token_fields, self._record_fields, dict(self._types))
        per_token = encoded.per_token if len(encoded.ids) else {}  # No values, so no type or shape.
        self._token_fields = sorted(
            {*self._token_fields, *(name for name in per_token if per_token[name].ndim == 1)}
        )
        self._record_fields = sorted({*self._record_fields, *encoded.per_record})
        for name, values in (*per_token.items(), *encoded.per_record.items()):
            self._types[name] = widest([type_of(values), self._types.get(name, type_of(values))])
        for name in (*self._token_fields, *self._arrays):
            needed = max(needed, _Width.WIDE if name in TOKEN_FIELDS else _Width.FOLDED)
        self._width = max(self._width, needed)
        return before != (self._width, self._token_fields, self._record_fields, self._types)


@kernel
def _fold_labels(ids: np.ndarray, labels: np.ndarray, out: np.ndarray) -> bool:
    """Writes `~id` for each token with a negative label. False if another label is not its token."""
    fits = True
    for i in range(len(out)):
        fits &= (labels[i] < 0) | (labels[i] == ids[i])
        out[i] = ~ids[i] if labels[i] < 0 else ids[i]
    return fits


def token_caches(shards: Sequence[Shard], columns: Columns, context: Context) -> list[CachedTokens]:
    """The token cache of each shard. Nothing is read or tokenised yet."""
    tokenizer = context.encoder and context.encoder.identity
    further = [context.reading.keys_set] if context.reading.keys_set else []
    settings = {
        id(shard.settings): [_VERSION, shard.settings, columns, tokenizer, *further] for shard in shards
    }
    return [CachedTokens(shard, columns, context, settings[id(shard.settings)]) for shard in shards]


class _Divided(NamedTuple):
    """Stands for a shard's number in a part of `TokensArtifact`, if its file is divided."""

    shard: int
    size: int  # of each of the file's parts
    part: int | None  # None to join them


class TokensArtifact(ForEachShard):
    """Each shard's tokens. Workers divide large files among them."""

    def __init__(self, shards: Sequence[CachedTokens], context: Context) -> None:
        def entry(number: int) -> Entry:
            shards[number].look_ahead()
            return shards[number].entry

        super().__init__("tokens", shards, entry, context)
        self._tokens = shards

    def missing(self, among: Iterable[Part] | None = None) -> list[Part]:
        parts = super().missing(among)
        if self._context.encoder and parts:
            self._context.encoder.expect(sum(part.size for part in parts))
        return parts

    def rounds(self, parts: Sequence[Part], workers: int) -> list[Sequence[Part]]:
        share = sum(part.size for part in parts) // (_PARTS_A_WORKER * workers)
        # A power of two, so that a run which is started again finds the parts of the last.
        size = max(LIMITS.smallest_token_part, 1 << share.bit_length())
        with self._in_scopes():
            counts = self._context.files.map(
                lambda part: len(self._tokens[part.argument].divide(size)), parts
            )
        reading, joining = [], []
        for whole, count in zip(parts, counts, strict=True):
            if not count:
                reading.append(whole)
                continue
            shard, total, key = whole
            reading += [Part(_Divided(shard, size, part), total // count, key) for part in range(count)]
            joining.append(Part(_Divided(shard, size, None), total // _JOINING_SPEED_UP, key))
        return [reading, joining]

    def _build(self, parts: Sequence[Part]) -> int:
        tokens = done = 0
        with tokenising(self._context, sum(part.size for part in parts)) as report:
            for part in parts:  # One at a time, since each takes every core.
                tokens += self._tokenise(part)
                report(done := done + part.size)
        return tokens

    def _tokenise(self, part: Part) -> int:
        divided = part.argument if isinstance(part.argument, _Divided) else None
        number = divided.shard if divided else part.argument
        entry = self._checked_entry(part._replace(argument=number))
        if not entry or entry.is_open:  # An earlier attempt has done it.
            return 0
        shard = self._tokens[number]
        if not divided:
            return entry.notes["tokens"]
        if divided.part is None:
            shard.join(divided.size)
            return 0
        # A part cannot say at which line of the file an error is. The pass that replaces it will.
        with contextlib.suppress(DataError):
            return shard.part_entries(divided.size)[divided.part].notes["tokens"]
        return 0


def _to_bytes(fields: Mapping[str, Any]) -> bytes:
    """A line of JSON, and then its arrays in NumPy's format."""
    arrays = io.BytesIO()

    def replace(value: Any) -> Any:
        if isinstance(value, np.ndarray):
            np.save(arrays, value, allow_pickle=False)
            return {_ARRAY: True}
        return str(value) if isinstance(value, BadContent) else dict(value)

    return json.dumps(fields, default=replace).encode() + b"\n" + arrays.getvalue()


def _from_bytes(stored: bytes) -> dict[str, Any]:
    stream = io.BytesIO(stored)
    return json.loads(
        stream.readline(), object_hook=lambda value: np.load(stream) if _ARRAY in value else value
    )
