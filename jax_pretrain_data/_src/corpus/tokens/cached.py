"""Tokenises files of records once, each into a cache entry of its own, so an interrupted run carries on."""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jax_pretrain_data._src.core.errors import DataError
from jax_pretrain_data._src.core.spec import IMAGE_COUNT
from jax_pretrain_data._src.corpus.bad_records import BadRecords
from jax_pretrain_data._src.corpus.context import Context
from jax_pretrain_data._src.corpus.listing import ForEachShard
from jax_pretrain_data._src.corpus.manifest import hash_files, read_whole
from jax_pretrain_data._src.corpus.records import Location
from jax_pretrain_data._src.corpus.shards import DerivedShard, Shard
from jax_pretrain_data._src.corpus.tokens.bad_lists import BadList
from jax_pretrain_data._src.corpus.tokens.parts import JoinedParts, write_part
from jax_pretrain_data._src.corpus.tokens.shards import Facts, Form, TokenShard, lengths_in
from jax_pretrain_data._src.corpus.tokens.writer import TokenWriter, Width, table_of
from jax_pretrain_data._src.derived import BuildId, Entry, EntryWriter, Part, sealed_size
from jax_pretrain_data._src.storage.file import File
from jax_pretrain_data._src.text.columns import Columns, unused_in

# Raise it whenever a record comes to give other tokens, or they are stored in another way.
_VERSION = 3
# Parts are stored until they are joined, so files are divided only as far as it takes to keep workers busy.
_SMALLEST_PART, _PARTS_A_WORKER = 16 << 20, 4
_JOINING_SPEED_UP = 16  # over tokenising the file


class CachedTokens(DerivedShard, TokenShard):
    """One file's tokens. A bad record has none, so masking it moves no other."""

    is_read_whole = True

    def __init__(self, shard: Shard, columns: Columns, context: Context, settings: list[Any]) -> None:
        super().__init__(shard)
        self._columns, self._context, self.settings = columns, context, settings
        self._entry: Entry | None = None

    @property
    def entry(self) -> Entry:
        if self._entry is None:
            self._entry = self._entry_of(self.facts.build)
        return self._entry

    def _entry_of(self, expected: BuildId | None) -> Entry:
        key = [self._shard.cache_key, *(self.settings or ())]
        build = self._writer(self._shard, self._context).build
        return self._context.cache.entry("tokens", key, build, of=self.file.path, expected=expected)

    def look_ahead(self) -> None:
        hash_files(read_whole([self], self._context), self._context)
        self._entry = self._entry or self._entry_of(None)
        self._entry.find()

    @property
    def content_key(self) -> Any:
        """By its tokens, so that a copy is found under another compression too."""
        if not self.entry.stream_size or self._shard._has_a_file_a_record:
            return None
        has_images = IMAGE_COUNT in self.facts.form.record_fields  # The tokens do not tell images apart.
        return super().content_key if has_images else self.entry.content_hash(without=["lines"])

    @property
    def is_unbuilt(self) -> bool:
        return not self.entry.is_open

    def divided(self, size: int) -> Sequence[Shard]:
        """None of a file whose tokens only have to be copied from another cache."""
        return () if self._entry and self._entry.is_in_seed() else self._shard._divided(size)

    def part_entries(self, size: int) -> list[Entry]:
        # A bad record is refused once the parts are joined, since only then is its line known.
        masking = dataclasses.replace(self._context, bad_records=BadRecords(mask=True))

        def entry(number: int, part: Shard) -> Entry:
            def build(writer: EntryWriter) -> dict[str, Any]:
                return write_part(part, self._writer(part, masking).encoded_chunks(), writer)

            return self._context.cache.entry(
                "token-parts", [self.entry.key, size, number], build, of=self.file.path
            )

        return [entry(number, part) for number, part in enumerate(self._shard._divided(size))]

    def join(self, parts: Sequence[Entry]) -> None:
        """Builds the file's entry from its parts, or in one pass if one of them failed, and deletes them."""
        are_built = all(self._context.files.map(lambda part: part.find(), parts))
        joined = self._writer(JoinedParts(self._shard, parts), self._context)
        self.entry.ensure(joined.build if are_built else None)
        for part in parts:
            part.delete()

    def _writer(self, shard: Shard, context: Context) -> TokenWriter:
        return TokenWriter(shard, self._columns, context)

    def describe(self) -> Facts:
        """Tokenises the file unless that is done."""
        notes = self.entry.notes
        width = Width(notes["layout"])
        further = (*(["labels"] if width is Width.WIDE else []), *notes.get("token_fields", ()))
        form = Form(
            "<u2" if width is Width.NARROW else "<i4",
            ("input_ids", *further),
            has_labels=notes["labels"] or width is Width.WIDE,
            has_own_targets=notes.get("own_targets", False),
            record_fields=tuple(notes.get("record_fields", ())),
            holds_documents=notes["documents"],
            has_dropped_records=bool(notes.get("dropped")),
            float_fields=tuple(notes.get("float_fields", ())),
            bool_fields=tuple(notes.get("bool_fields", ())),
        )
        # The lengths are the entry's first array.
        return Facts(
            form,
            notes["records"],
            sealed_size(self.entry.stream_size),
            BadList(self.entry).count,
            largest_id=notes["largest_id"],
            build=self.entry.build_id,
        )

    def tokens_file(self) -> File:
        size = self.facts.lengths_at + 4 * self.facts.record_count
        return self.entry.presumed_file(size)

    def lengths_file(self) -> File:
        return self.tokens_file()

    def repair_lengths(self) -> None:
        self.entry.array("lengths")

    def lengths(self) -> Iterator[np.ndarray]:
        return lengths_in(self.entry)

    def record_field(self, name: str, records: np.ndarray) -> np.ndarray:
        if name in self.facts.form.record_fields:
            return self.entry.take(table_of(name), records)
        return super().record_field(name, records)

    def unused_columns(self) -> list[str]:
        records = filter(None, self._shard._records())  # `preprocess` drops a record as None.
        return unused_in(records, self._columns, self._context.reading)

    def is_bad(self, records: np.ndarray) -> np.ndarray:
        return BadList(self.entry).holds(records) if self.facts.bad_count else super().is_bad(records)

    def bad_records(self) -> Iterator[tuple[Location, str]]:
        for record, problem in BadList(self.entry) if self.facts.bad_count else ():
            yield self.locate(record), problem

    @property
    def cache_key(self) -> str:
        return self.entry.key

    def locate(self, record: int, line: int | None = None) -> Location:
        if self.entry.count("lines"):
            return self._shard.locate(record, int(self.entry.take("lines", np.array([record]))[0]))
        return self._shard.locate(record, None)


def token_caches(shards: Sequence[Shard], columns: Columns, context: Context) -> list[CachedTokens]:
    """Nothing is read or tokenised yet."""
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
        size = max(_SMALLEST_PART, 1 << share.bit_length())
        with self._in_scopes():
            counts = self._context.files.map(
                lambda part: len(self._tokens[part.argument].divided(size)), parts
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
        return sum(map(self._tokenise, parts))  # One at a time, since each takes every core.

    def _tokenise(self, part: Part) -> int:
        divided = part.argument if isinstance(part.argument, _Divided) else None
        number = divided.shard if divided else part.argument
        entry = self._checked_entry(part._replace(argument=number))
        if not entry or entry.is_open:  # An earlier attempt has done it.
            return 0
        shard = self._tokens[number]
        if not divided:
            return entry.stream_size // shard.describe().form.width
        entries = shard.part_entries(divided.size)
        if divided.part is None:
            shard.join(entries)
            return 0
        # A part cannot say at which line of the file an error is. The pass that replaces it will.
        with contextlib.suppress(DataError):
            return entries[divided.part].notes["tokens"]
        return 0
