"""The `attributes` key: files that give a source's records further columns, as Dolma's taggers write them.

Each shard is paired with one file of each set of attributes, record for record. Their values are cached apart
from the tokens, so a new attribute file tokenises nothing: as cells for `where`, and as arrays for
`keep_columns`.
"""

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, cast

import numpy as np

from jax_pretrain_data._src.core.errors import BadContent, ConfigError, DataError, quoted
from jax_pretrain_data._src.corpus.cells import (
    CachedColumns,
    NoColumns,
    cells_of_records,
    first_names,
    rows_of,
)
from jax_pretrain_data._src.corpus.context import Context
from jax_pretrain_data._src.corpus.listing import ForEachShard
from jax_pretrain_data._src.corpus.manifest import hash_files, open_manifest
from jax_pretrain_data._src.corpus.shard_list import Unread
from jax_pretrain_data._src.corpus.shards import DerivedShard, Shard
from jax_pretrain_data._src.corpus.tokens.shards import TokenShard, table_of
from jax_pretrain_data._src.derived import Artifact, Entry, EntryWriter
from jax_pretrain_data._src.storage.file import digest
from jax_pretrain_data._src.text.keep_columns import kept_values, widest

_NESTED = "attributes."  # Dolma puts a record's attributes in an object of this name, beside its `id`.
_END = object()


class Attributes:
    """The attribute files of one source. Making this gives each of `shards` its own.

    Args:
        sets: For each set of attributes, its files in the order of `shards`.
        keep_columns: The source's key. Those of its names that the first attribute records have are `kept`.
    """

    def __init__(
        self, shards: Sequence[Shard], sets: list[list[Shard]], keep_columns: Sequence[str], context: Context
    ) -> None:
        self._shards, self._context = shards, context
        self._files = [paired.file for paired in itertools.chain(*sets)]
        for files in sets:
            _check_pairing(shards, files)
        for shard, *paired in zip(shards, *sets, strict=True):
            shard.attributes = ShardAttributes(self, shard, paired, context)
        names = (shard.attributes.names() for shard in shards if keep_columns)
        known: dict[str, None] = next(filter(None, names), {})
        self.kept = [name for name in keep_columns if name in known]
        # Once they are open:
        self.types: dict[str, np.dtype] = {}  # of the kept columns
        self.content_hash = ""

    def narrow(self, shards: Sequence[Shard], unread: Unread) -> None:
        """Keeps to the shards that are read. Files beyond `records` still count, as they do in an export."""
        self._shards = shards
        if unread.is_share:
            self._files = [paired.file for shard in shards for paired in shard.attributes.paired]

    def artifacts(self) -> list[Artifact]:
        def build(number: int) -> Entry | None:
            (own := self._shards[number].attributes).key()  # It hashes the files.
            return own.kept if self.kept else None

        return [ForEachShard("attributes", self._shards, build, self._context)]

    def open(self, context: Context) -> None:
        """Reads a manifest of the files, so that a start opens none of them, or else builds it."""

        def build(writer: EntryWriter) -> dict[str, Any]:
            notes = context.files.map(
                lambda shard: shard.attributes.kept.notes, self._shards if self.kept else []
            )
            return {"types": {name: widest(np.dtype(own[name]) for own in notes).name for name in self.kept}}

        # A change to a data file can put a pair out of step, which building the kept columns notices.
        settings = [self.kept, [shard.cache_key for shard in self._shards] if self.kept else None]
        notes = open_manifest("attributes", settings, self._files, build, context, self._files).notes
        self.types = {name: np.dtype(type_name) for name, type_name in notes["types"].items()}
        self.content_hash = notes["content"]


class ShardAttributes:
    """The attribute files that are paired with one shard."""

    def __init__(self, source: Attributes, shard: Shard, paired: list[Shard], context: Context) -> None:
        self.source, self._shard, self.paired, self._context = source, shard, paired, context

    def of_share(self, share: Shard) -> "ShardAttributes":
        return ShardAttributes(self.source, share, self.paired, self._context)

    def key(self) -> str:
        """What decides their values."""
        hash_files([paired.file for paired in self.paired], self._context)
        return digest([paired.cache_key for paired in self.paired])

    def names(self) -> dict[str, None]:
        """The columns of their first records."""
        names = [name for paired in self.paired for name in first_names(paired.scan_records())]
        return dict.fromkeys([*(name.removeprefix(_NESTED) for name in names), *names])

    def columns(self, names: Sequence[str]) -> CachedColumns:
        """`Shard.cached_columns`, with the attributes among the shard's own columns."""
        shard, cache = self._shard, self._context.cache
        key = [shard.cache_key, shard.settings, shard.columns_key(names), self.key()]

        def scan(listed: Sequence[str]) -> Any:
            return cells_of_records(self._records(listed), listed)

        return CachedColumns.of(scan, names, key, shard.file.path, cache)

    @functools.cached_property
    def kept(self) -> Entry:
        """The entry with a paged array for each kept column. Its notes give their types."""
        shard, names = self._shard, self.source.kept

        def chunks(name: str) -> Iterator[np.ndarray]:
            columns = self.columns(names)
            first = 0
            yield np.zeros(0, bool)
            for cells in columns.read(name, range(len(columns))):
                yield self._kept_values(name, first, list(rows_of([[cells]])))
                first += len(cells.codes)

        def build(writer: EntryWriter) -> dict[str, str]:
            types = {name: widest(values.dtype for values in chunks(name)) for name in names}
            for name, dtype in types.items():
                for values in chunks(name):
                    writer.append_paged(table_of(name), values.astype(dtype))
            return {name: dtype.name for name, dtype in types.items()}

        key = [shard.cache_key, shard.settings, self.key(), names]
        return self._context.cache.entry("attributes", key, build, of=shard.file.path)

    def values(self, name: str, records: np.ndarray) -> np.ndarray:
        """The values of a kept column for these records of the shard."""
        return self.kept.take(table_of(name), records)

    def _kept_values(self, name: str, first: int, rows: list[tuple[Any, ...] | None]) -> np.ndarray:
        """Cells hold whole numbers as floats, and these are made whole again. A bad record needs no value."""
        values = [False if row is None else _plain(row[0]) for row in rows]
        try:
            if not all(isinstance(value, int | float) for value in values):
                raise BadContent(
                    f"its {quoted(name)} is no single number, but keep_columns names it. Fill it in."
                )
            return kept_values(name, values)
        except BadContent as problem:
            for place in range(len(rows) if len(rows) > 1 else 0):  # One of these calls names the record.
                self._kept_values(name, first + place, rows[place : place + 1])
            files = " or ".join(paired.file.path for paired in self.paired)
            raise DataError(f"{files} record {self._shard.locate(first).record}: {problem}") from None

    def _records(self, names: Sequence[str]) -> Iterator[dict[str, Any] | BadContent]:
        """These columns of each record, from whichever file has them. The files must be in step."""
        asked = ["id", *names, *(_NESTED + name for name in names)]
        scans = [rows_of(paired.scan_cells(asked)) for paired in self.paired]
        numbers: Iterable[int] = itertools.count()
        if self._shard.is_partial:
            self._check_counts()
            numbers = cast(np.ndarray, self._shard.numbers_in_file).tolist()
            scans = [_rows_at(numbers, scan) for scan in scans]
        in_step = itertools.zip_longest(self._own_rows(["id", *names]), *scans, fillvalue=_END)
        for number, (own, *rows) in zip(numbers, in_step, strict=False):
            found = {} if own is None or own is _END else dict(zip(["id", *names], own, strict=True))
            for paired, row in zip(self.paired, rows, strict=True):
                if (own is _END) != (row is _END):
                    raise self._ends_early(paired, number, is_shorter=row is _END)
                if row is None:
                    raise DataError(
                        f"{paired.locate(number)}: it cannot be read. Write the attributes again."
                    )
                for name, value in zip(["id", *names, *names], () if row is _END else row, strict=False):
                    self._merge(found, name, value, paired, number)
            yield BadContent() if own is None else found

    def _check_counts(self) -> None:
        """A share does not reach its file's end, so without ids only a count shows that a record is lost."""
        whole = cast(DerivedShard, self._shard).original
        has_ids = "id" in first_names(whole.scan_records())
        count = functools.cache(whole.count_records)
        for paired in self.paired:
            if has_ids and "id" in first_names(paired.scan_records()):
                continue
            if (own := paired.count_records()) != count():
                raise self._ends_early(paired, min(own, count()), is_shorter=own < count())

    def _merge(self, found: dict[str, Any], name: str, value: Any, paired: Shard, number: int) -> None:
        if (
            isinstance(value, tuple) and len(value) > 1
        ):  # a list with one span or none: see `cells._comparable`
            value = value[1]
        if found.get(name) is None:
            found[name] = list(value) if isinstance(value, tuple) else value
        elif value is not None and _spelling(value) != _spelling(found[name]):
            values = f"{quoted(_plain(value))} and {quoted(_plain(found[name]))}"
            if name == "id":
                raise self._out_of_step(paired, number, f"their ids are {values}")
            raise ConfigError(
                f"attributes: {paired.locate(number)} and another file of that record both have "
                f"{quoted(name)}, as {values}. Rename one, or write {_NESTED}{name} if it is nested so."
            )

    def _own_rows(self, names: list[str]) -> Iterator[tuple[Any, ...] | None]:
        shard = self._shard
        try:
            columns = shard.own_columns(sorted(set(names)), self._context.cache)
            everything = range(len(columns))
        except NoColumns:
            records = range(shard.describe().record_count) if isinstance(shard, TokenShard) else shard.scan()
            return ((None,) * len(names) for _ in records)
        return rows_of(zip(*(columns.read(name, everything) for name in names), strict=True))

    def _ends_early(self, paired: Shard, record: int, *, is_shorter: bool) -> DataError:
        return self._out_of_step(paired, record, f"the {'first' if is_shorter else 'second'} ends there")

    def _out_of_step(self, paired: Shard, record: int, how: str) -> DataError:
        return DataError(
            f"{paired.file.path} and {self._shard.file.path} disagree at record {record}: {how}. An "
            "attribute file needs a record for each of its data file's, in the same order. Write it again."
        )


def _rows_at(numbers: Iterable[int], rows: Iterator[Any]) -> Iterator[Any]:
    """The rows with these ascending numbers, as far as there are any."""
    for before, number in itertools.pairwise([-1, *numbers]):
        yield from itertools.islice(rows, number - before - 1, number - before)


def _plain(value: Any) -> Any:
    value = value.item() if isinstance(value, np.generic) else value
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _spelling(value: Any) -> str:
    """One tool writes the id 7 where another writes "7"."""
    return str(_plain(value))


def _check_pairing(shards: Sequence[Shard], files: Sequence[Shard]) -> None:
    if any(shard.first or shard.has_a_file_a_record for shard in shards):
        raise ConfigError(
            "attributes: they pair with whole files of records, which this source lacks. Remove it."
        )
    ours, theirs = ([shard.file.name.partition(".")[0] for shard in side] for side in (shards, files))
    # Names decide nothing, but show where the two lists part, and that like names are in another order.
    first = next((n for n, pair in enumerate(itertools.zip_longest(ours, theirs)) if len(set(pair)) > 1), 0)
    if len(ours) != len(theirs) or (ours != theirs and sorted(ours) == sorted(theirs)):
        data, paired = (side[first].file.path if first < len(side) else "nothing" for side in (shards, files))
        raise ConfigError(
            f"attributes: its {len(files):,} files must pair with the source's {len(shards):,} in order, but "
            f"{data} meets {paired}. Give one attribute file for each, in the same order."
        )
