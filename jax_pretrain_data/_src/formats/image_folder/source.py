"""`format: image_folder`."""

import dataclasses
import os
import re
from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from jax_pretrain_data._src.core import checks
from jax_pretrain_data._src.core.errors import BadContent, ConfigError, DataError, quoted
from jax_pretrain_data._src.corpus.context import Context
from jax_pretrain_data._src.corpus.shards import DerivedShard, Shard
from jax_pretrain_data._src.formats.base import Format
from jax_pretrain_data._src.formats.image_folder import classes, listing
from jax_pretrain_data._src.formats.image_folder.metadata import Metadata, read_metadata
from jax_pretrain_data._src.formats.random_access import FolderShard
from jax_pretrain_data._src.packing.rows import Rows
from jax_pretrain_data._src.storage.decoding import open_text
from jax_pretrain_data._src.storage.file import File, digest
from jax_pretrain_data._src.storage.filesystem import FileSystem
from jax_pretrain_data._src.text.columns import Record

_LONGEST_CAPTION = 1 << 20


@dataclasses.dataclass(frozen=True, kw_only=True)
class ImageFolder(Format):
    """Image files in one folder for each class, or with captions in `.txt` files or a metadata file.

    A record has `image`, the file's bytes; `label`, if there are classes; and `text`, the caption or else
    the class's name. With a metadata file it has that file's columns. `path` is a folder or a list of them.

    Attributes:
        classes: The folders' names in the order of their labels, or `[]` for no labels. By default they are
            sorted.
    """

    classes: tuple[str | int, ...] | None = None

    def _validate(self) -> None:
        super()._validate()
        if self.classes:
            object.__setattr__(self, "classes", names := tuple(map(str, self.classes)))
            if len(set(names)) < len(names):
                twice = next(name for name in names if names.count(name) > 1)
                raise ConfigError(f"classes: it lists {quoted(twice)} twice. Give each class one label.")

    def shards(self, files: FileSystem) -> Sequence[Shard]:
        roots = [_root(path) for path in (self.path if isinstance(self.path, tuple) else [self.path])]
        if not roots or len(set(roots)) < len(roots):
            raise ConfigError("path: it must name at least one folder, and none twice.")
        names, parts = cast(tuple[str, ...] | None, self.classes), []
        for root in roots:
            parts += (own := listing.list_parts(files, root))
            listing.check_held_out(own, set(names or ()))
        listing.check_unread(files, parts)
        metadata = read_metadata(files, parts, self.columns)
        captioned = next((part.path(one[0]) for part in parts for one in part.images if len(one) > 1), None)
        if names is not None:
            chosen = classes.given_classes(names, parts)
        elif metadata.files:
            chosen = classes.Classes(())
        else:
            chosen = classes.found_classes(files, parts, has_captions=bool(captioned))
        if chosen.names and (loose := next((one for one in parts if one.images and not one.name), None)):
            checks.report(
                "unread_files",
                f"path: {loose.path(loose.images[0][0])} is in no class's folder, so it would be left out. "
                "Move it into one or away, or set `classes: []` for no labels.",
            )
        layout = _Layout(chosen, metadata, captioned)
        read = [part for part in parts if part.images and (part.name or not chosen.names)]
        return [_Images(files, part, layout) for part in read]

    def _shards(self, context: Context) -> Sequence[Shard]:
        shards = super()._shards(context)
        first = shards[0].original if isinstance(shards[0], DerivedShard) else shards[0]
        if isinstance(first, _Images):
            classes.compare_with_other_sources(first.layout.classes, context)
        return shards

    def _options_in_state(self, rows: Rows) -> dict[str, Any]:
        """`classes` that only spell out the sorted folders change no row, so a run may add them on resume."""
        options = super()._options_in_state(rows)
        if self.classes and rows.context.classes["label", rows.context.name].are_the_sorted_folders:
            del options["classes"]
        return options


@dataclasses.dataclass
class _Layout:
    """What the whole source shows of each of its images."""

    classes: classes.Classes
    metadata: Metadata
    captioned: str | None  # any image that has a caption

    def __post_init__(self) -> None:
        self.labels = {name: label for label, name in enumerate(self.classes.names)}

    def lack(self, image: str, *, has_caption: bool) -> str | None:
        """What this image lacks that others have."""
        if self.metadata.files and image not in self.metadata.rows:
            return f"has no row in a metadata file, though {next(iter(self.metadata.rows))} has. Add one."
        if self.captioned and not has_caption and not self.metadata.files:
            return f"has no caption in a .txt beside it, though {self.captioned} has. Add one."
        return None


class _Images(FolderShard):
    """An image is one record for each of its rows of metadata."""

    def __init__(self, files: FileSystem, part: listing.Part, layout: _Layout) -> None:
        self.name_in_source, self.layout = part.name, layout
        records, self._rows = part.images, list[Record]()
        if layout.metadata.files or layout.captioned:
            for image, *caption in part.images:
                if lack := layout.lack(part.path(image), has_caption=bool(caption)):
                    checks.report("missing_side_files", f"path: {part.path(image)} {lack}")
                    break
        if layout.metadata.files:
            rows = [layout.metadata.rows.get(part.path(one[0]), [{}]) for one in part.images]
            records = [one for one, own in zip(part.images, rows, strict=True) for _ in own]
            self._rows = [row for own in rows for row in own]
        super().__init__(files, part.folder, records)
        paths = (part.path(one[0]) for one in records) if self._rows else ()
        self._metadata_files = list(dict.fromkeys(filter(None, map(layout.metadata.files.get, paths))))

    @property
    def files(self) -> Sequence[File]:
        return *super().files, *self._metadata_files

    @property
    def identity(self) -> Any:
        return [super().identity, self.name_in_source]

    @property
    def cache_key(self) -> str:
        layout, metadata = self.layout, [file.cache_key for file in self._metadata_files]
        others = [layout.labels.get(self.name_in_source), bool(layout.captioned), bool(layout.metadata.files)]
        return digest(super().cache_key, self.name_in_source, metadata, others)

    def read(self, numbers: np.ndarray) -> Sequence[Record | BadContent]:
        records = super().read(numbers)
        if not self._rows:
            return records
        return [
            record if isinstance(record, BadContent) else self._with_row(record, self._rows[number])
            for record, number in zip(records, numbers.tolist(), strict=True)
        ]

    @staticmethod
    def _with_row(record: Record, row: Record) -> Record:
        """The row's text comes before a `.txt`, and a label that `classes` asked for before the row's."""
        return {**record, **row} | {name: record[name] for name in ("image", "label") if name in record}

    def parse(self, files: Sequence[File]) -> dict[str, Any] | BadContent:
        image, *captions = files
        if lack := self.layout.lack(image.path, has_caption=bool(captions)):
            return BadContent(f"it {lack}")
        record: dict[str, Any] = {"image": image.read(0, image.size)}
        if self.layout.labels:
            record["label"] = np.int32(self.layout.labels[self.name_in_source])
            if (
                not self.layout.metadata.files
            ):  # Its captions may have another name, and must not be passed over.
                record["text"] = self.name_in_source
        if captions:
            record["text"] = _caption(captions[0])
        return record


def _caption(file: File) -> str:
    with open_text(file) as text:
        caption = text.stream.read(_LONGEST_CAPTION + 1)
    if len(caption) > _LONGEST_CAPTION:
        raise DataError(f"its caption has over {_LONGEST_CAPTION:,} characters. Shorten it.")
    if re.search("[\udc80-\udcff]", caption):
        raise DataError(f"{file.path}: this is not valid UTF-8. Save it as UTF-8.")
    return caption.strip()


def _root(path: str | os.PathLike[str]) -> str:
    text = os.path.expanduser(path)
    if not text:
        raise ConfigError("path: it is empty. Name a folder.")
    return text.rstrip("/") if "://" in text else os.path.abspath(text)
