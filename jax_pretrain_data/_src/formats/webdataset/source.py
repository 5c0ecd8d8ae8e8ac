"""`format: webdataset`."""

import dataclasses
import itertools
import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from jax_pretrain_data._src.formats import ext
from jax_pretrain_data._src.formats.webdataset.columns import key_and_column, record_of
from jax_pretrain_data._src.formats.webdataset.members import (
    Member,
    is_header,
    members_of_file,
    members_of_range,
)

_SHARD = re.compile(r"(?i)\.tar$")
_COMPRESSED = re.compile(r"(?i)\.(tgz|tbz2|txz|tzst|tar\.(gz|gzip|zst|zstd|xz|bz2|lz4))$")
_COMPANION = re.compile(r"\.tar\.idx$|^[0-9]+(\.parquet|_stats\.json)$")  # Energon's and img2dataset's
_NUMBER_RANGE = re.compile(r"\{([0-9]{1,7})\.\.([0-9]{1,7})\}")
_LONG_RANGE = 10_000
_MOST_MEMBERS = 100_000  # of one record


@dataclasses.dataclass(frozen=True, kw_only=True)
class Webdataset(ext.Format):
    """Tar shards. Images are the column `image`, `.txt` is `text`, `.cls` is `label` and `.json` is `json`.

    `path` may hold a range of numbers, as in `train-{0000..0127}.tar`.
    """

    def shards(self, files: ext.FileSystem) -> Sequence[ext.Shard]:
        paths = self.path if isinstance(self.path, tuple) else [self.path]
        expanded = tuple(one for path in paths for one in _expanded(files, os.fspath(path)))
        found = ext.find_files(files, expanded, _is_shard)
        found = [
            file for file in found if not _COMPANION.search(file.name)
        ] or found  # A glob may match those.
        set_aside = sorted(
            theirs for ours, theirs in (self.columns or {}).items() if ours.startswith("unused")
        )
        return [(_Streamed if _COMPRESSED.search(file.name) else _InPlace)(file, set_aside) for file in found]


def _is_shard(file: ext.File) -> bool:
    return bool(_SHARD.search(file.name) or _COMPRESSED.search(file.name))


def _expanded(files: ext.FileSystem, path: str) -> list[str]:
    """The paths that a range of numbers, such as `{08..10}`, stands for."""
    if not (found := _NUMBER_RANGE.search(path)) or int(found[1]) > int(found[2]):
        return [path]
    before, after, width = path[: found.start()], path[found.end() :], len(found[1])
    numbers = range(int(found[1]), int(found[2]) + 1)

    def paths(some: range) -> list[str]:
        return [f"{before}{number:0{width}}{after}" for number in some]

    if len(numbers) > _LONG_RANGE:  # A mistyped bound is refused before millions of paths are made.
        ext.find_files(files, tuple(paths(numbers[:: -(len(numbers) // 2 + 1)])), _is_shard)
    return paths(numbers)


class _Keyed(NamedTuple):
    key: str
    column: str
    member: Member


class _Streamed(ext.Shard):
    def __init__(self, file: ext.File, set_aside: list[str]) -> None:
        super().__init__(file)
        self._set_aside, self.settings = set_aside, ["webdataset", set_aside]

    def scan(self) -> Iterator[dict[str, Any] | ext.BadContent]:
        is_checked = False
        with ext.open_decompressed(self.file) as stream:
            for members in self._grouped(members_of_file(self.file, stream)):
                record = record_of([(one.name, one.read()) for one in members], self._set_aside)
                # Its lack of text would be the error, long before its other members are found apart.
                if not is_checked and isinstance(record, dict) and len(record) == 2 and "text" not in record:
                    self._check_every_header()
                    is_checked = True
                yield record

    def _check_every_header(self) -> None:
        with ext.open_decompressed(self.file) as stream:
            for members in self._grouped(members_of_file(self.file, stream)):
                list(members)

    def _grouped(self, members: Iterable[Member]) -> Iterator[Iterator[Member]]:
        """The members of each record."""
        keyed = (_Keyed(*parts, member) for member in members if (parts := key_and_column(member.name)))
        earlier: dict[str, str] = {}
        for key, group in itertools.groupby(keyed, lambda one: one.key):
            yield self._checked(key, group, earlier)

    def _checked(self, key: str, group: Iterable[_Keyed], earlier: dict[str, str]) -> Iterator[Member]:
        """`earlier` has the columns that each key first came with, joined by slashes."""
        size, columns = 0, []
        for count, (_, column, member) in enumerate(group, 1):
            columns.append(column)
            if (size := size + member.size) > ext.MAX_RECORD_BYTES or count > _MOST_MEMBERS:
                raise ext.DataError(
                    f"{self.file.path}: the record {ext.quoted(key)} is over the limit of "
                    f"{ext.MAX_RECORD_BYTES >> 20} MiB or {_MOST_MEMBERS:,} members. Split it."
                )
            yield member
        # A key may come again for another record, but that has some of the same columns.
        if set(columns).isdisjoint(earlier.setdefault(key, sys.intern("/".join(columns))).split("/")):
            raise ext.DataError(
                f"{self.file.path}: the members of the record {ext.quoted(key)} are not neighbours, so each "
                "would be a record. Write the archive sorted by name, as `tar --sort=name` does."
            )


class _InPlace(_Streamed, ext.RangeShard):
    def ranges(self) -> Iterator[tuple[int, int]]:
        with self.file.open() as stream:
            if not is_header(stream.peek(512)[:512]):  # type: ignore[attr-defined]
                return
            for group in self._grouped(members_of_file(self.file, stream)):
                members = list(group)
                yield members[0].start, members[-1].end - members[0].start

    def by_number(self, context: Any) -> Any:
        """A file without ranges may be compressed despite its name, so it is scanned into the cache."""
        return super().by_number(context) or None

    def parse(self, data: bytes) -> dict[str, Any] | ext.BadContent:
        return record_of(members_of_range(data), self._set_aside)
