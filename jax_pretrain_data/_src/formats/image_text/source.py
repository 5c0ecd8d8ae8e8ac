"""`format: image_text_tsv`."""

import dataclasses
import functools
import os
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import numpy as np

from jax_pretrain_data._src.core import checks
from jax_pretrain_data._src.core.errors import BadContent, ConfigError, DataError, prefixed, quoted
from jax_pretrain_data._src.core.options import LOCATION, Paths, Size
from jax_pretrain_data._src.corpus.content_hash import UNREADABLE, ContentRule, hash_of_texts
from jax_pretrain_data._src.corpus.context import Context
from jax_pretrain_data._src.corpus.listing import Listing
from jax_pretrain_data._src.corpus.shard_records import ShardRecords, list_records
from jax_pretrain_data._src.corpus.shards import Location, NumberedRecords, Shard
from jax_pretrain_data._src.formats.image_text import sidecars
from jax_pretrain_data._src.formats.image_text.captions import TEMPLATES, Captions, read_templates
from jax_pretrain_data._src.formats.image_text.cells import image_cells, text_cells
from jax_pretrain_data._src.formats.image_text.pairing import pair_by_name
from jax_pretrain_data._src.formats.image_text.tsv import Tsv, TsvFiles
from jax_pretrain_data._src.sources.source import FileSource
from jax_pretrain_data._src.storage.file import File
from jax_pretrain_data._src.storage.filesystem import FileSystem
from jax_pretrain_data._src.storage.paths import find_files, has_text_suffix
from jax_pretrain_data._src.text.columns import Record

_HASHED_AT_ONCE = 64


@dataclasses.dataclass(frozen=True, kw_only=True)
class ImageTextTsv(FileSource):
    """Pairs of TSV files, in which row i of one holds a key and an image, and of the other that key and text.

    A record has `image`, the bytes of an image file; `text`, a list of all the texts that fit it; and
    `class_ids`, which is 0 unless it has a class.

    Attributes:
        text_path: The text files, in the order of the image files in `path`. Without it, `path` holds both
            kinds, and they are paired by name.
        text_format: `json` for captions, tags or a class, or `plain` for one caption.
        class_sets: Each classification set's name and number of classes. Labels run from 1, in this order.
        prompts: Whether class names and tags are put into templates, or a file of templates of your own.
        prepend_queries: Whether a row's `queries` go before its text.
    """

    text_path: Paths | None = dataclasses.field(default=None, metadata=LOCATION)
    text_format: Literal["json", "plain"] = "json"
    class_sets: dict[str, Size] | None = None
    prompts: bool | str | os.PathLike[str] = dataclasses.field(default=True, metadata=LOCATION)
    prepend_queries: bool = False

    def _validate(self) -> None:
        super()._validate()
        if (classes := sum((self.class_sets or {}).values())) >= 2**31:
            raise ConfigError(f"class_sets: {classes:,} classes do not fit int32 labels. List fewer.")

    def _fingerprint(self) -> dict[str, Any]:
        ordered = {"class_sets": list(self.class_sets.items())} if self.class_sets else {}
        return super()._fingerprint() | ordered  # The order decides the labels.

    def _listing(self, context: Context) -> Listing:
        captions = Captions(self.class_sets or {}, self._templates(context.files), self.prepend_queries)
        used = captions if self.text_format == "json" else None
        keys = [
            self.text_format,
            list((self.class_sets or {}).items()),
            self.prepend_queries,
            captions.templates,
        ]
        shards = context.files.map(lambda pair: _Pair(*pair, used, keys, context), self._files(context.files))
        _check_linelists(shards)
        self._check_class_sets(context)
        templates = [used and used.templates]
        opener = functools.partial(ShardRecords, shards, None, also_identified_by=templates, settings=keys)
        return list_records(shards, opener, context)

    def _check_class_sets(self, context: Context) -> None:
        """All sources of a run write the one field `class_ids`."""
        ours = context.classes["class_ids", context.name] = list((self.class_sets or {}).items())
        for (field, source), theirs in list(context.classes.items()):
            if field == "class_ids" and ours[: len(theirs)] != theirs[: len(ours)]:
                context.checks.report(
                    "colliding_labels",
                    f"class_sets: those of source {context.name!r} are not those of {source!r}, so one label "
                    f"would stand for two classes. Give both {dict(theirs + ours)}.",
                )

    def _files(self, files: FileSystem) -> list[tuple[File, File]]:
        found = _find(files, self.path)
        if self.text_path is None:
            return pair_by_name(found)
        with prefixed("text_"):
            texts = _find(files, self.text_path)
        if len(texts) != len(found):
            raise ConfigError(
                f"text_path: it names {len(texts)} files, but `path` names {len(found)}. "
                "Give one text file for each image file, in the same order."
            )
        return list(zip(found, texts, strict=True))

    def _templates(self, files: FileSystem) -> Sequence[str]:
        if isinstance(self.prompts, bool):
            return TEMPLATES if self.prompts else ()
        if not (file := files.file(os.path.expanduser(self.prompts))):
            raise ConfigError(
                f"prompts: there is no file {quoted(self.prompts)}. Give a file, true or false."
            )
        return read_templates(file)


def _find(files: FileSystem, paths: Paths) -> list[File]:
    found = find_files(files, paths, has_text_suffix(".tsv"))
    return [file for file in found if not file.name.endswith(sidecars.SUFFIXES)]  # A glob may match those.


def _check_linelists(pairs: Sequence["_Pair"]) -> None:
    """A TSV that has lost its list would give the rows that the list leaves out."""
    listed = next((linelist for pair in pairs for linelist in pair.linelists), None)
    if listed and (lacking := next((pair.file for pair in pairs if not pair.linelists), None)):
        checks.report(
            "missing_side_files",
            f"path: {lacking.path} has no .linelist, though there is {listed.path}. Copy its own, or "
            "write an empty one to keep all its rows.",
        )


class _Pair(Shard, NumberedRecords):
    """A record's location is its image's."""

    def __init__(
        self, images: File, texts: File, captions: Captions | None, decided_by: Any, context: Context
    ) -> None:
        """`decided_by` holds JSON values for all that decides the records, besides the files."""
        super().__init__(images)
        self._captions, self._decided_by, self._files = captions, decided_by, context.files
        self._context = context
        self._stored = [TsvFiles.around(tsv, context.files) for tsv in (images, texts)]
        self.linelists = [stored.linelist for stored in self._stored if stored.linelist]

    @property
    def files(self) -> Sequence[File]:
        return [file for stored in self._stored for file in stored.all]

    @functools.cached_property
    def _images(self) -> Tsv:
        return Tsv(self._stored[0], self._context)

    @functools.cached_property
    def _texts(self) -> Tsv:
        return Tsv(self._stored[1], self._context)

    def by_number(self, context: Context) -> NumberedRecords:
        images, texts = self._images, self._texts
        if len(images) != len(texts):
            raise DataError(
                f"{images.file.path} has {len(images):,} rows, but {texts.file.path} has {len(texts):,}. "
                "Partners hold the same keys in the same order, one a line and with no header. "
                "If one has a .linelist, the other needs its own."
            )
        return self

    def __len__(self) -> int:
        return len(self._images)

    @property
    def identity(self) -> Any:
        return [self._images.identity, self._texts.identity]

    def scan(self) -> Iterator[Record | BadContent]:
        for record in range(len(self)):
            yield from self.read(np.array([record]))

    def scan_hashes(self, rule: ContentRule) -> Iterator[int]:
        """The image alone counts, since keys such as `prompts` change the texts."""
        for start in range(0, len(self), _HASHED_AT_ONCE):
            for line in self._images.read(np.arange(start, min(start + _HASHED_AT_ONCE, len(self)))):
                try:
                    yield hash_of_texts([image_cells(line)[1]])
                except BadContent:
                    yield UNREADABLE

    @property
    def numbers_in_file(self) -> np.ndarray | None:
        return self._images.listed

    def columns_key(self, names: Sequence[str]) -> Any:
        return self._decided_by

    def locate(self, record: int, line: int | None = None) -> Location:
        return self._images.locate(record)

    def read(self, records: np.ndarray) -> Sequence[Record | BadContent]:
        images, texts = self._files.map(lambda tsv: tsv.read(records), (self._images, self._texts))
        return list(map(self._record, images, texts, records.tolist()))

    def _record(self, image_line: bytes, text_line: bytes, record: int) -> Record | BadContent:
        try:
            key, image = image_cells(image_line)
        except BadContent as problem:
            return problem
        try:
            text_key, cell = text_cells(text_line, is_json=self._captions is not None)
            if text_key != key:
                theirs, ours = (quoted(one.decode(errors="replace")) for one in (text_key, key))
                raise BadContent(
                    f"the key is {theirs}, but the image's is {ours}. Put both files in one order."
                )
            texts, label = self._captions.read(cell) if self._captions else ([cell], 0)
        except BadContent as problem:
            return BadContent(f"in its text, {self._texts.locate(record)}, {problem}")
        return {"image": image, "text": texts, "class_ids": np.int32(label)}
