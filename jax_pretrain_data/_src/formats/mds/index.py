"""Finds a data set's shards through its `index.json`."""

import json
import os
import re
from typing import Any, NamedTuple

from jax_pretrain_data._src.formats import ext

INDEX = "index.json"
SHARD_NAME = re.compile(r".*\.mds(\.(zstd|gz|bz2|br|snappy))?")
_CODECS = {"zstd": "zstd", "gz": "gzip", "bz2": "bz2", "br": "brotli", "snappy": "snappy"}  # Arrow's names


class Column(NamedTuple):
    name: str
    encoding: str
    size: int | None  # None if it varies


class Listed(NamedTuple):
    """A shard, and what the index says of it."""

    file: ext.File
    codec: str | None
    plain_size: int
    record_count: int
    columns: tuple[Column, ...]
    hashes: dict[str, str]  # of the file, by algorithm


def find_shards(files: ext.FileSystem, paths: Any) -> list[Listed]:
    found = ext.find_files(
        files, paths, lambda file: file.name == INDEX or bool(SHARD_NAME.fullmatch(file.name))
    )
    known = {os.path.normpath(file.path): file for file in found}
    indexes = [file for file in found if file.name == INDEX]
    if not indexes:
        ext.refuse_other_kind(found[0], "mds")
        raise ext.ConfigError(
            f"path: {found[0].path} comes without an {INDEX}. Name the folder that holds that."
        )
    # Parallel writers leave an index in each subfolder, and merging those adds one above them.
    by_index = files.map(lambda index: _read_index(index, files, known), indexes)
    shards: dict[str, Listed] = {}
    for listed in sorted(by_index, key=len, reverse=True) if _overlap(by_index) else by_index:
        for shard in listed:
            shards.setdefault(_plain_path(shard.file), shard)
    for file in found:
        if SHARD_NAME.fullmatch(file.name) and _plain_path(file) not in shards:
            raise ext.DataError(
                f"{file.path}: no {INDEX} lists this shard, so its writer has not finished, or it is left "
                f"from another. Remove it, or name the {INDEX} itself in `path`."
            )
    if not shards:
        raise ext.DataError(f"{indexes[0].path}: it lists no shard. Write the data set again.")
    return list(shards.values())


def _plain_path(file: ext.File) -> str:
    return re.sub(r"(?<=\.mds)\.\w+$", "", os.path.normpath(file.path))


def _overlap(by_index: list[list[Listed]]) -> bool:
    paths = [shard.file.path for listed in by_index for shard in listed]
    return len(set(paths)) < len(paths)


def _read_index(index: ext.File, files: ext.FileSystem, known: dict[str, ext.File]) -> list[Listed]:
    def find(stored: dict[str, Any] | None) -> ext.File | None:
        if stored is None:
            return None
        name = stored["basename"]
        if os.path.isabs(name) or ".." in name.split("/") or "://" in name:
            raise ext.DataError(
                f"{index.path}: it names {ext.quoted(name)}, which is outside its folder. Move the shard "
                "there, and correct the name."
            )
        path = os.path.join(os.path.dirname(index.path), name)
        file = known.get(os.path.normpath(path)) or files.file(path)
        if file and file.size != stored["bytes"]:
            ext.refuse_other_kind(file, "mds", head=None if file.name.endswith(".mds") else b"")
            raise ext.DataError(
                f"{file.path}: it has {file.size:,} bytes, but {index.path} says "
                f"{ext.quoted(stored['bytes'])}, so it is cut off or from another version. Copy or write it "
                "again."
            )
        return file

    def listed(shard: dict[str, Any]) -> Listed:
        if (shard["format"], shard["version"]) != ("mds", 2):
            raise ext.DataError(
                f"{index.path}: it lists a shard of the format {ext.quoted(shard['format'])}, version "
                f"{ext.quoted(shard['version'])}, but only mds 2 is read. For Mosaic's JSON and CSV shards, "
                "name them with a glob, and set `format: json` or `format: csv`."
            )
        plain, columns = shard["raw_data"], columns_of(shard)
        if not all(type(count) is int and 0 <= count < 2**32 for count in (plain["bytes"], shard["samples"])):
            raise ValueError("a count is out of range")
        if file := find(plain):
            return Listed(file, None, file.size, shard["samples"], columns, dict(plain.get("hashes") or {}))
        if file := find(shard["zip_data"]):
            codec = _CODECS[shard["compression"].partition(":")[0]]
            hashes = dict(shard["zip_data"].get("hashes") or {})
            return Listed(file, codec, plain["bytes"], shard["samples"], columns, hashes)
        name = ext.quoted((shard["zip_data"] or plain)["basename"])
        raise ext.DataError(f"{index.path}: its shard {name} is missing. Copy or write the data set again.")

    try:
        with ext.open_text(index) as text:
            shards = json.load(text.stream)["shards"]
        found = files.map(listed, shards)
        ext.check_splits([shard.file.path for shard in found])
        return found
    except (ext.DataError, ext.ConfigError):
        raise
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise ext.DataError(
            f"{index.path}: it is not what Mosaic's MDSWriter writes ({ext.quoted(error)}). Copy or write it "
            "again."
        ) from None


def columns_of(described: dict[str, Any]) -> tuple[Column, ...]:
    """From a shard's entry in the index, or from the copy in the shard itself."""
    lists = (described[f"column_{what}"] for what in ("names", "encodings", "sizes"))
    columns = tuple(Column(*column) for column in zip(*lists, strict=True))
    for name, encoding, size in columns:
        if not (isinstance(name, str) and isinstance(encoding, str) and (size is None or type(size) is int)):
            raise ValueError(f"the column {ext.quoted(name)} has no valid name, encoding or size")
    return columns
