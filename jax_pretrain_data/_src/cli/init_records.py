"""For `init`: what a source's records hold, and the keys that read them, from the first few of some files."""

import collections
import contextlib
import dataclasses
import itertools
import json
import os
import re
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np

from jax_pretrain_data._src import formats
from jax_pretrain_data._src.cli.init_files import Found, head_of, spread
from jax_pretrain_data._src.core.errors import BadContent, ConfigError, DataError
from jax_pretrain_data._src.core.named_classes import classes
from jax_pretrain_data._src.corpus.shards import Location, Shard
from jax_pretrain_data._src.corpus.tokens.ranges import TokenRangeShard
from jax_pretrain_data._src.formats.bert_hdf5.layouts import inspect_file
from jax_pretrain_data._src.formats.image_folder import IMAGE_START
from jax_pretrain_data._src.storage.file import File
from jax_pretrain_data._src.storage.file_kinds import format_by_name
from jax_pretrain_data._src.storage.filesystem import FileSystem
from jax_pretrain_data._src.text import columns
from jax_pretrain_data._src.text.columns import Content, Record
from jax_pretrain_data._src.text.tokenizers.encoder import Encoder

Kind = Literal[
    "text", "token ids", "conversations", "conversations with images", "preference pairs",
    "images", "images with captions", "masked sentences", "numbers",
]  # fmt: skip

_FILES, _RECORDS = 8, 32  # to look at, in a source and in each file
_SMALL_FILE = 1 << 16
_ID_TYPES = ("uint16", "uint32", "int64")
# The ids that divide documents for GPT-2, OLMo 2, Llama 3 and Qwen, each with its vocabulary's size.
_SEPARATORS = {50256: 50257, 100257: 100352, 128001: 128256, 128000: 128256, 151643: 151936}
_LLAMA_START = 128000


@dataclasses.dataclass
class Source:
    """A source's keys, with what they assume."""

    keys: dict[str, Any]
    kind: Kind = "token ids"
    notes: dict[str, str] = dataclasses.field(default_factory=dict)  # by key
    records: list[Record | BadContent] = dataclasses.field(default_factory=list)  # as they are stored
    locations: list[Location] = dataclasses.field(default_factory=list)  # of each record

    def assume(self, key: str, value: Any, note: str) -> None:
        self.keys[key], self.notes[key] = value, note


def look_at(files: FileSystem, found: Found, encoder: Encoder) -> Source:
    source = Source({"format": found.format, "path": found.path[0] if len(found.path) == 1 else found.path})
    examples = [file for path in spread(found.examples, _FILES) if (file := files.file(path))]
    if found.format == "bert_hdf5":
        source.kind = "masked sentences"
        if not inspect_file(examples[0]).width:
            source.assume(
                "packing", {"method": "none", "length": 512}, "Assumed. The files record no length."
            )
        return source
    if found.format == "image_text_tsv":
        _read_captions(source, files, found)
        return source
    if found.format == "text":
        _divide_text(source, examples)
    shards = _open(source, files, found)
    if found.format == "tokens":
        _find_separator(source, shards[0], encoder)
    elif found.format != "megatron":
        _read_records(source, files, found, shards)
    return source


def _open(source: Source, files: FileSystem, found: Found) -> list[Shard]:
    """Some shards. Opening them shows what the format objects to, and which further keys it needs."""
    keys = dict(source.keys)
    if not found.is_complete and not any("/metadata." in path for path in found.seen):
        # Listing them all would take long.
        is_in_folder = found.format in ("image_folder", "mds")
        some = spread(found.examples, 2 if is_in_folder else _FILES)
        keys["path"] = [os.path.dirname(some[0])] if is_in_folder else some
        keys |= {"classes": []} if found.format == "image_folder" else {}
    kind = classes(formats)[keys.pop("format")]

    def shards_with(**more: Any) -> list[Shard]:
        shards = kind(**keys | more).shards(files)  # type: ignore[attr-defined]
        shards = spread([shard for shard in shards if shard.bytes_to_read] or shards, _FILES)
        for shard in shards if "dtype" in more else shards[:1]:  # Ids are checked as they are first read.
            if found.format in ("tokens", "mds"):
                next(iter(shard.token_ranges() if isinstance(shard, TokenRangeShard) else shard.scan()), None)
        return shards

    try:
        return shards_with()
    except ConfigError as error:
        if error.args[-1].startswith("classes: ["):
            labels = json.loads(error.args[-1].partition(" ")[2])
            source.assume(
                "classes", labels, "Assumed: the folders, in the order of their labels; [] for none."
            )
            return shards_with(classes=labels)
        for dtype in _ID_TYPES if error.args[0].startswith("dtype: ") else ():
            with contextlib.suppress(ConfigError, DataError):
                shards = shards_with(dtype=dtype)
                source.assume("dtype", dtype, "Assumed, since it fits the ids. The files do not record it.")
                return shards
        raise


def _divide_text(source: Source, examples: list[File]) -> None:
    if len(examples) == _FILES and all(file.size < _SMALL_FILE for file in examples):
        document, why = "file", "there are many small files"
    elif all(len(re.split(r"\n\s*\n", head_of(file).strip())) > 2 for file in examples):
        document, why = "block", "blank lines divide the text"
    else:
        document, why = "line", "blank lines do not divide it throughout"
    source.assume("document", document, f"Assumed, since {why}. A document is a line, a block or a file.")


def _find_separator(source: Source, shard: Any, encoder: Encoder) -> None:
    offsets, lengths = next(iter(shard.token_ranges()), np.zeros((2, 0)))
    if len(lengths) != 1:  # A side file or the rows of an array bound the documents.
        return
    dtype = shard.dtype()
    ids = np.frombuffer(
        shard.file.read(int(offsets[0]), min(int(lengths[0]), 1 << 20) * dtype.itemsize), dtype
    )
    known = {encoder.eos_id: encoder.vocab_size} | _SEPARATORS
    likely = (token for token, size in known.items() if ids.max() < size and token in ids)
    if (separator := next(likely, None)) is None:
        source.notes["path"] = (
            "Each file is one document. If an id ends each document, set `ends_with` to it."
        )
    else:
        key = "starts_with" if separator in (ids[0], _LLAMA_START) else "ends_with"
        source.assume(key, separator, "Assumed, since this id usually divides documents.")


def _read_captions(source: Source, files: FileSystem, found: Found) -> None:
    source.kind, counts = "images with captions", dict[str, int]()
    path = found.path if found.is_complete else found.examples
    for _, texts in spread(formats.ImageTextTsv(path=tuple(path))._files(files), _FILES):
        for line in head_of(texts, 1 << 20).splitlines()[:-1] or [head_of(texts)]:
            cell = line.partition("\t")[2].strip()
            if cell and not cell.startswith(("{", '"{')):
                source.assume("text_format", "plain", "Assumed, since the captions are not JSON.")
                return
            with contextlib.suppress(ValueError, LookupError, TypeError):
                row = json.loads(cell)
                counts[row["source"]] = max(counts.get(row["source"], 0), row["class_id"] + 1)
    if counts:
        source.assume("class_sets", counts, "Assumed from the first rows: each set's number of classes.")


def _read_records(source: Source, files: FileSystem, found: Found, shards: list[Shard]) -> None:
    """Takes the reading that most records of each file call for, which must be the same for all files."""
    by_file: dict[str, tuple[Shard, Source]] = {}
    for shard in shards:
        records = list(itertools.islice(shard.scan_records(), _RECORDS))
        source.records += records
        source.locations += map(shard.locate, range(len(records)))
        readings = [_reading(record) for record in records if not isinstance(record, BadContent)]
        if readings:
            usual = collections.Counter(repr(one.keys) for one in readings).most_common(1)[0][0]
            alike = [one for one in readings if repr(one.keys) == usual]
            by_file.setdefault(usual, (shard, max(alike, key=lambda one: "images" in one.kind)))
    if not by_file:
        problem = f"no record is usable: {source.records[0]}" if source.records else "it holds no record."
        raise DataError(f"{shards[0].file.path}: {problem}")
    if len(by_file) > 1:
        raise ConfigError(
            "its files need different keys, but a source has one set. Give each kind that you want as a PATH "
            "of its own:",
            *(f"  {shard.file.path}: {one.kind}, with {_names(one)}" for shard, one in by_file.values()),
        )
    ((shard, reading),) = by_file.values()
    source.kind, source.keys, source.notes = (
        reading.kind,
        source.keys | reading.keys,
        source.notes | reading.notes,
    )
    about_images = (format_by_name(path) == "text" or "/metadata." in path for path in found.seen)
    if found.format == "image_folder" and not any(about_images):  # Its `text` only names the class.
        source.kind = "images"
    if "images" in source.kind:
        _find_image_root(source, files, shard.file, reading.records[0])


def _names(reading: Source) -> str:
    return f"the columns {', '.join(map(str, list(reading.records[0])[:8]))}"  # type: ignore[arg-type]


def _reading(record: Record) -> Source:
    """How to read one record."""
    reading, usual = Source({}, records=[record]), columns.likeliest_columns(record)
    renames: dict[str, str] = {}
    images = [name for name, value in record.items() if _first_image(name, value) is not None]
    image = min(images, key=lambda name: name not in columns.IMAGE_COLUMNS, default=None)
    rest = {name: value for name, value in record.items() if name not in images}
    if any(isinstance(record.get(name), str | list | Mapping) for name in columns.REJECTED):
        reading.kind, reading.keys["pairs"] = "preference pairs", True
        if "instruction" in usual and record.keys().isdisjoint(("prompt", "instruction", "messages")):
            renames = {"prompt": usual["instruction"]}
    else:
        if not (content := _content(rest)):
            captions = [name for name in rest if image and "caption" in str(name).lower()]
            renames = {"text": captions[0]} if captions else columns.suggested_columns(rest, list(Content))
            renames = renames if rest.keys() >= set(renames.values()) else {}
            content = _content(renames)
        if content is Content.IDS:
            image = None
        elif content in (Content.TEXT, None):
            kinds: tuple[Kind, Kind] = ("text", "images with captions") if content else ("numbers", "images")
            reading.kind = kinds[bool(image)]
        else:
            reading.kind = "conversations with images" if image else "conversations"
            for name in ("label", "kto_tag"):
                if isinstance(record.get(name), bool | np.bool_):
                    reading.keys["keep_columns"] = [name]
                    reading.assume(
                        "where", {name: True}, "Assumed: only the good answers. Remove it for KTO."
                    )
        if image and image not in columns.IMAGE_COLUMNS:
            renames["image"] = image
    if renames := {ours: theirs for ours, theirs in renames.items() if ours != theirs}:
        reading.assume("columns", renames, f"Assumed, from {_names(reading)}.")
    return reading


def _content(names: Mapping[str, Any]) -> Content | None:
    return next((kind for kind in Content if all(names.get(name) is not None for name in kind.needed)), None)


def _first_image(name: Any, value: Any) -> Any:
    """The first image in a cell, or its path. An address on the web is none."""
    value = value[0] if isinstance(value, list) and value else value
    value = (value.get("bytes") or value.get("path")) if isinstance(value, Mapping) else value
    if isinstance(value, bytes) and IMAGE_START.match(value):
        return value
    if columns.meanings((name,)).get(name) != "image":
        return None
    if isinstance(value, str):
        return value if format_by_name(value) == "image_folder" and not value.startswith("http") else None
    return value if isinstance(value, bytes) or np.ndim(value) > 1 else None


def _find_image_root(source: Source, files: FileSystem, file: File, record: Any) -> None:
    """Looks in and beside the file's folder for images that a record names but are not in that folder."""
    name = next((path for cell in record.items() if isinstance(path := _first_image(*cell), str)), None)
    folder = os.path.dirname(file.path)
    if name is None or files.file(os.path.join(folder, name)):
        return
    inner = [os.path.join(folder, inner) for inner in spread(sorted(files.names(folder or ".")[1]), _RECORDS)]
    for root in (*inner, os.path.dirname(folder)):
        if files.file(os.path.join(root, name)):
            source.assume("image_root", root or ".", f"Assumed, since {name} lies there.")
            return
    raise DataError(f"{file.path}: it names the image {name}, which is not there. Put it beside that file.")
