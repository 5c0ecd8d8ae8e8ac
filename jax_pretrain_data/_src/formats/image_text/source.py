"""`format: image_text_tsv`: pairs of TSV files, one with images in base64 and one with their texts.

A shard is one such pair. A record is read from both files (`tsv.py`), the two keys must agree, and the text's
JSON becomes a list of texts and a label (`captions.py`).
"""

import codecs
import collections
import dataclasses
import functools
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import numpy as np

from jax_pretrain_data._src.core import checks
from jax_pretrain_data._src.core.errors import (
    BadContent,
    ConfigError,
    DataError,
    import_extra,
    prefixed,
    quoted,
)
from jax_pretrain_data._src.core.options import LOCATION, Paths, Size
from jax_pretrain_data._src.core.ranges import find
from jax_pretrain_data._src.corpus.content_hash import UNREADABLE, ContentRule, hash_of_texts
from jax_pretrain_data._src.corpus.context import Context
from jax_pretrain_data._src.corpus.listing import Listing
from jax_pretrain_data._src.corpus.shard_records import ShardRecords, list_records
from jax_pretrain_data._src.corpus.shards import Location
from jax_pretrain_data._src.formats.image_text.captions import TEMPLATES, Captions, read_templates
from jax_pretrain_data._src.formats.image_text.tsv import SIDE_SUFFIXES, Tsv
from jax_pretrain_data._src.formats.random_access import NumberedShard
from jax_pretrain_data._src.sources.source import FileSource
from jax_pretrain_data._src.storage.file import File
from jax_pretrain_data._src.storage.filesystem import FileSystem
from jax_pretrain_data._src.storage.paths import find_files, has_text_suffix
from jax_pretrain_data._src.text.columns import Record

_HASHED_AT_ONCE = 64
_USUAL_KEY_BYTES = 256
_pybase64 = functools.cache(functools.partial(import_extra, "pybase64", "image"))
_SIDE_WORD = re.compile(
    r"(?<![a-z])(?:(?P<image>images?|imgs?)|(?P<text>texts?|captions?))(?![a-z])", re.IGNORECASE
)
# A row's bytes run up to the next row, so they include blank lines and the byte-order marks of joined files.
_AFTER_BASE64 = b'" \r\n' + codecs.BOM_UTF8
_QUOTED = re.compile(r'"((?:[^"]++|"")*+)"')  # as a spreadsheet saves a cell


@dataclasses.dataclass(frozen=True, kw_only=True)
class ImageTextTsv(FileSource):
    """Paired TSV files of base64 images and their texts. Records have `image`, `text` and `class_ids`.

    Attributes:
        text_path: The text files, in the order of `path`'s. By default `path` holds both kinds, paired by
            name.
        text_format: `json` for captions, tags or a class, or `plain` for one caption.
        class_sets: Each classification set's name and number of classes. Labels run from 1, in this order.
        prompts: Whether class names and tags go into built-in templates; or a file with one template per
            line.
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
        settings = [
            self.text_format,
            list(captions.class_sets.items()),
            self.prepend_queries,
            captions.templates,
        ]
        shards = context.files.map(
            lambda pair: _Pair(*pair, used, settings, context), self._files(context.files)
        )
        _check_linelists(shards)
        self._check_class_sets(context)
        opener = functools.partial(ShardRecords, shards, None, also_identified_by=[used and used.templates])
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
            return _pair_by_name(found)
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
    return [file for file in found if not file.name.endswith(SIDE_SUFFIXES)]  # A glob may match those.


def _pair_by_name(found: Sequence[File]) -> list[tuple[File, File]]:
    """Each image file with its text file, in the order of the image files.

    Partners' paths differ only where one has a word for images and the other a word for text.
    """
    alike = collections.defaultdict(list)
    for file in found:
        alike[_SIDE_WORD.sub("\0", os.path.normpath(file.path))].append(file)
    texts = {}
    for group in alike.values():
        if len(group) == 1:
            raise _unpaired(f"{group[0].path} has no partner")
        sides = [
            [word.lastgroup for word in _SIDE_WORD.finditer(os.path.normpath(file.path))] for file in group
        ]
        first_is = {ours for ours, theirs in zip(sides[0], sides[1], strict=True) if ours != theirs}
        if len(group) > 2 or len(first_is) != 1:
            raise _unpaired(f"{', '.join(file.path for file in group)} are not one image and one text file")
        images, text = group if first_is == {"image"} else group[::-1]
        texts[images.path] = text
    return [(file, texts[file.path]) for file in found if file.path in texts]


def _unpaired(problem: str) -> ConfigError:
    return ConfigError(
        f"path: {problem}. Partners' paths differ only in the word 'image' or 'text', like image-0.tsv and "
        "text-0.tsv. Add or rename files, or give the image files in `path` and the others in `text_path`."
    )


def _check_linelists(pairs: Sequence["_Pair"]) -> None:
    """A TSV that has lost its list would give the rows that the list leaves out."""
    listed = next((linelist for pair in pairs for linelist in pair.linelists), None)
    if listed and (lacking := next((pair.file for pair in pairs if not pair.linelists), None)):
        checks.report(
            "missing_side_files",
            f"path: {lacking.path} has no .linelist, though there is {listed.path}. Copy its own, or "
            "write an empty one to keep all its rows.",
        )


class _Pair(NumberedShard):
    """An image file and its text file, which are opened on first use. A record's location is its image's."""

    def __init__(
        self, images: File, texts: File, captions: Captions | None, settings: list[Any], context: Context
    ) -> None:
        super().__init__(images)
        self._captions, self.settings, self._context = captions, settings, context
        self._tsvs, self._is_open = (Tsv(images, context), Tsv(texts, context)), False
        self.linelists = [tsv.linelist for tsv in self._tsvs if tsv.linelist]

    def _open(self) -> tuple[Tsv, Tsv]:
        images, texts = self._tsvs
        if not self._is_open:
            images.open()
            texts.open()
            if images.count != texts.count:
                raise DataError(
                    f"{images.file.path} has {images.count:,} rows, but {texts.file.path} has "
                    f"{texts.count:,}. Partners hold the same keys in the same order, one a line and with no "
                    "header. If one has a .linelist, the other needs its own."
                )
            self._is_open = True
        return images, texts

    @property
    def files(self) -> Sequence[File]:
        return [file for tsv in self._tsvs for file in tsv.files]

    @property
    def identity(self) -> Any:
        return [tsv.identity for tsv in self._open()]

    @property
    def numbers_in_file(self) -> np.ndarray | None:
        return self._open()[0].listed_rows

    def locate(self, record: int, line: int | None = None) -> Location:
        return self._open()[0].locate(record)

    def count(self) -> int:
        return self._open()[0].count

    def read(self, numbers: np.ndarray) -> Sequence[Record | BadContent]:
        images, texts = self._context.files.map(lambda tsv: tsv.read(numbers), self._open())
        return list(map(self._record, images, texts, numbers.tolist()))

    def scan_hashes(self, rule: ContentRule) -> Iterator[int]:
        """The image alone counts, since keys such as `prompts` change the texts."""
        images, _ = self._open()
        for start in range(0, images.count, _HASHED_AT_ONCE):
            for line in images.read(np.arange(start, min(start + _HASHED_AT_ONCE, images.count))):
                try:
                    yield hash_of_texts([_image_cells(line)[1]])
                except BadContent:
                    yield UNREADABLE

    def _record(self, image_line: np.ndarray, text_line: np.ndarray, record: int) -> Record | BadContent:
        try:
            key, image = _image_cells(image_line)
        except BadContent as problem:
            return problem
        try:
            text_key, cell = _text_cells(text_line.tobytes(), is_json=self._captions is not None)
            if text_key != key:
                theirs, ours = (quoted(name.decode(errors="replace")) for name in (text_key, key))
                raise BadContent(
                    f"the key is {theirs}, but the image's is {ours}. Put both files in one order."
                )
            texts, label = self._captions.read(cell) if self._captions else ([cell], 0)
        except BadContent as problem:
            return BadContent(f"in its text, {self._tsvs[1].locate(record)}, {problem}")
        return {"image": image, "text": texts, "class_ids": np.int32(label)}


def _key(line: bytes, content: str) -> tuple[bytes, int]:
    """The first cell as it is written, and where the second starts."""
    tab = line.find(b"\t")
    if tab < 0:
        raise BadContent(
            f"the line {quoted(line[:60].strip())} has no tab. Write a key, a tab and {content}."
        )
    return line[:tab].strip().removeprefix(codecs.BOM_UTF8).strip(), tab + 1


def _image_cells(stored: np.ndarray) -> tuple[bytes, bytes]:
    """The key and the image file. Further columns are ignored. Copying the line would hold the GIL."""
    line, head = stored.data, stored[:_USUAL_KEY_BYTES].tobytes()
    key, start = _key(head if b"\t" in head else bytes(line), "the image in base64")
    end = len(line) if (tab := find(stored, ord("\t"), start)) < 0 else tab
    while start < end and line[end - 1] in _AFTER_BASE64:
        end -= 1
    while start < end and line[start] in b' "':
        start += 1
    try:
        image = _pybase64().b64decode(line[start:end], validate=True)
    except ValueError as error:
        raise BadContent(
            f"the second column, which starts {quoted(bytes(line[start:end][:20]))}, is not valid "
            f"base64 ({error}). It must hold an image file, and the TSV no header."
        ) from None
    return key.strip(b'"'), image


def _text_cells(line: bytes, *, is_json: bool) -> tuple[bytes, str]:
    """The key and the text.

    >>> _text_cells(b'7\\t"a ""big"" cat"\\r\\n', is_json=False), _text_cells(b'7\\t"Cats"\\n', is_json=False)
    ((b'7', 'a "big" cat'), (b'7', '"Cats"'))
    """
    key, start = _key(line, "the text")
    try:
        text, _, further = str(memoryview(line)[start:], "utf-8").rstrip(" \t\r\n\ufeff").partition("\t")
    except UnicodeDecodeError:
        raise BadContent("the line is not valid UTF-8. Save the file as UTF-8.") from None
    if further and not is_json:
        raise BadContent("the line has more than two columns. Replace the tabs in its caption with spaces.")
    text = text.strip()
    # Quotes around a whole caption may be its own, unless something else shows that the writer adds them.
    if (inner := _QUOTED.fullmatch(text)) and (is_json or '""' in inner[1] or key.startswith(b'"')):
        text = inner[1].replace('""', '"').strip()
    return key.strip(b'"'), text
