"""The schema of an export: `source.json`, which describes one exported source and names its files by path.

`prepare --export` writes it, `format: prepared` reads it, and `docs/reference/export.md` has the format.
"""

import json
from typing import Any, NamedTuple

from jax_pretrain_data._src.core.errors import DataError
from jax_pretrain_data._src.storage.file import File, digest

NAME, VERSION = "source.json", 2
CONFIG_HEADER = f"# An export of jax_pretrain_data, in format {VERSION}.\n"
# The keys of a shard that say how its tokens are stored. `TokenLayout` has a field of each name.
FORM_KEYS = (
    "dtype",
    "columns",
    "has_labels",
    "has_own_targets",
    "record_fields",
    "float_fields",
    "bool_fields",
    "array_fields",
    "holds_documents",
    "has_dropped_records",
)
# A shard leaves out the keys that have these values, since every start reads the description.
SHARD_DEFAULTS: dict[str, Any] = (
    dict.fromkeys(("has_own_targets", "has_dropped_records"), False)
    | dict.fromkeys(("record_fields", "float_fields", "bool_fields", "array_fields", "withheld"), ())
    | dict.fromkeys(("bad_records", "largest_id"), 0)
    | dict.fromkeys(("cells", "hashes"))
)


class Description(NamedTuple):
    shards: list[dict[str, Any]]
    sizes: dict[str, int]  # of each file that the shards name, by its path in the folder
    indexes: dict[str, int]  # the same for the indexes and plans, which can be built again
    compared: list[str]  # the stored columns that `where` can compare
    renamed: dict[str, str] | None  # the original's `columns` key, whose names `where` may use
    tokenizer: str | None  # its identity, unless the tokens were stored ones
    end_tokens: list[int] | None
    options: dict[str, Any]  # the original's, as a state holds them, but for the keys that stay in the config
    content_hash: str | None = None  # likewise
    working_directory: str | None = None  # where the original's relative paths started
    made_from: str | None = None  # a hash of the original's listing, by which a second export knows its own
    vocab_size: int | None = None  # the run's, if the original's `preprocess` may have named further ids
    version: int = VERSION

    def to_bytes(self) -> bytes:
        contents = self._asdict()
        version = contents.pop("version")
        return json.dumps({"version": version, "checksum": digest(contents), **contents}, indent=0).encode()


def named_paths(shards: list[dict[str, Any]]) -> list[str]:
    """The paths of the files that hold the shards' tokens, cells and hashes."""
    return [shard[key] for shard in shards for key in ("tokens", "cells", "hashes") if shard.get(key)]


def read_contents(file: File) -> tuple[int, dict[str, Any]]:
    """The version of a description, and its other keys."""
    try:
        contents = json.loads(file.read(0, file.size))
        version, checksum = contents.pop("version"), contents.pop("checksum")
    except (ValueError, RecursionError, LookupError, TypeError, AttributeError):
        version, checksum, contents = VERSION, None, {}
    if version not in (1, VERSION):
        raise DataError(f"{file.path}: it is of a later format of exports than {VERSION}. Upgrade.")
    if checksum != digest(contents):
        raise DataError(f"{file.path}: it is damaged or was edited. Copy the export again.")
    return version, contents


def path_in_source(file: File) -> str:
    """How a description names a file: by its name and the two folders above it."""
    return "/".join(file.path.split("/")[-3:])
