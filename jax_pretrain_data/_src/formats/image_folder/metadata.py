"""Hugging Face's metadata files, in which each row names an image and gives its other columns."""

import os
import posixpath
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from jax_pretrain_data._src.core import checks
from jax_pretrain_data._src.core.errors import BadContent, ConfigError, DataError, quoted
from jax_pretrain_data._src.corpus.records import Location
from jax_pretrain_data._src.corpus.shards import Scanned, Shard
from jax_pretrain_data._src.formats.arrow.source import Arrow
from jax_pretrain_data._src.formats.csv.source import Csv
from jax_pretrain_data._src.formats.image_folder.listing import Part, names_outside
from jax_pretrain_data._src.formats.json import Json
from jax_pretrain_data._src.storage.file import File
from jax_pretrain_data._src.storage.file_kinds import refuse_pointer
from jax_pretrain_data._src.storage.filesystem import FileSystem
from jax_pretrain_data._src.storage.splits import split_named
from jax_pretrain_data._src.text.columns import Record

_FORMATS = {"metadata.csv": Csv, "metadata.jsonl": Json, "metadata.parquet": Arrow}
_IMAGE_COLUMNS = ("file_name", "image_file_name")
_MEANT_FOR_IMAGES = re.compile(r"(?i)^(text|captions?)$|file_name")


class Metadata(NamedTuple):
    """Both are by the path of an image."""

    files: dict[str, File]
    rows: dict[str, list[dict[str, Any]]]


def read_metadata(files: FileSystem, parts: list[Part], columns: dict[str, str] | None) -> Metadata:
    """`columns` is the source's key, which tells a CSV's text from its numbers."""
    paths = [part.path(name) for part in parts for name in part.others if os.path.basename(name) in _FORMATS]
    roots = tuple(os.path.join(part.root, "") for part in parts if not part.name)
    paths = paths or _beside_splits(files, roots)
    if not paths:
        return Metadata({}, {})
    images = {part.path(image[0]) for part in parts for image in part.images}

    def read(path: str) -> tuple[File, list[tuple[str, dict[str, Any]]]]:
        (shard,) = _FORMATS[os.path.basename(path)](path=path, columns=columns).shards(files)
        refuse_pointer(shard.file)
        return shard.file, list(_rows(shard, os.path.dirname(path), images, roots))

    metadata = Metadata({}, {})
    for file, rows in files.map(read, paths):
        for image, row in rows:
            if (first := metadata.files.setdefault(image, file)) is not file:
                raise ConfigError(
                    f"path: both {first.path} and {file.path} describe {image}. Keep one of them."
                )
            metadata.rows.setdefault(image, []).append(row)
    return metadata


def _beside_splits(files: FileSystem, roots: tuple[str, ...]) -> list[str]:
    """A metadata file beside `train` and `test` may describe both."""
    splits = [os.path.split(root.rstrip("/")) for root in roots]
    parents = dict.fromkeys(parent for parent, name in splits if split_named(name))
    return [
        os.path.join(parent, name)
        for parent in parents
        for name in sorted(_FORMATS.keys() & names_outside(files, parent)[0])
    ]


def _rows(
    shard: Shard, folder: str, images: set[str], roots: tuple[str, ...]
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each row's image and other columns. A table that names no image is another program's, and has none."""
    column, is_inside = None, os.path.join(folder, "").startswith(roots)
    for where, record in _located(shard):
        column = column or next((name for name in _IMAGE_COLUMNS if name in record), None)
        if column is None:
            if is_inside and any(map(_MEANT_FOR_IMAGES.search, record)):
                checks.report(
                    "ignored_columns",
                    f"path: {where} has no column 'file_name' to name its image, so its columns "
                    f"{quoted(list(record))} would be left out. Rename the one that holds the paths.",
                )
            return
        name = record.get(column)
        if not isinstance(name, str):
            raise DataError(f"{where}: {column!r} is {quoted(name)}, but must be the path of an image.")
        image = os.path.join(folder, posixpath.normpath(name.replace("\\", "/")))
        if image in images:
            yield image, {key: value for key, value in record.items() if key != column}
        elif is_inside or image.startswith(roots):
            checks.report(
                "missing_side_files",
                f"path: {where} names {quoted(name)}, but there is no such image in {folder}. Put it "
                "there, or remove the row.",
            )


def _located(shard: Shard) -> Iterator[tuple[Location, Record]]:
    for number, item in enumerate(shard.scan()):
        record, line = (item.record, item.line) if isinstance(item, Scanned) else (item, None)
        if isinstance(record, BadContent):  # Never masked: nobody can tell which image it was for.
            raise DataError(f"{shard.locate(number, line)}: {record}")
        yield shard.locate(number, line), record
