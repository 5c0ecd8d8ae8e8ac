"""Which Parquet and Arrow files of a folder or glob hold its rows, by the rules of whatever wrote them."""

import collections
import glob
import json
import os
import re

from jax_pretrain_data._src.core.errors import ConfigError, DataError
from jax_pretrain_data._src.core.options import Paths
from jax_pretrain_data._src.storage import splits
from jax_pretrain_data._src.storage.file import File
from jax_pretrain_data._src.storage.filesystem import FileSystem
from jax_pretrain_data._src.storage.paths import PathItem, find_files, has_suffix

_is_table = has_suffix(".parquet", ".parq", ".pq", ".arrow", ".arrows", ".feather", ".ipc")

# Tables whose folder keeps the files of earlier versions. Only this log says which rows are current.
_LOGS = {"a Delta": "_delta_log/*", "a Hudi": ".hoodie/*", "an Iceberg": "metadata/[v0-9]*.metadata.json"}
_PART_OF_A_TABLE = re.compile(r".*=.*|[0-9-]+|data")  # a folder's name
# As in Spark and pyarrow. A partition is data whatever its column is called.
_PRIVATE = re.compile(r"/_[^/=]*(/|$)")
_MAPPED_COPY = re.compile(r"cache-[0-9a-f]+(_[0-9]+_of_[0-9]+)?\.arrow")  # what `Dataset.map` leaves
_SAVED_SHARD = re.compile(r"data-[0-9]+-of-[0-9]+\.arrow")  # A later `save_to_disk` deletes none.


def find_tables(files: FileSystem, paths: Paths) -> list[File]:
    def sift(item: PathItem, found: list[File]) -> list[File]:
        _refuse_versioned_tables(files, item, found)
        _check_dataset_dict(files, found)
        left_out = set(_mapped_copies(found))
        if not item.pattern:
            private = [file for file in found if _PRIVATE.search(item.below(file))]
            item.report_unread(
                private, "as Spark and pyarrow do with names that start with '_'. Rename or move such files."
            )
            unlisted = _unlisted(files, _without(found, {*private, *left_out}))
            item.report_unread(
                [file for file in unlisted if not _SAVED_SHARD.fullmatch(file.name)],
                "as not among the shards that state.json lists. Move such files, or select them with a glob.",
            )
            left_out.update(private, unlisted)
        return _without(found, left_out)

    return find_files(files, paths, _is_table, sift=sift)


def _without(found: list[File], left_out: set[File]) -> list[File]:
    return [file for file in found if file not in left_out]


def _check_dataset_dict(files: FileSystem, found: list[File]) -> None:
    """The folders of a saved `DatasetDict` are splits, whatever their names."""
    siblings = collections.defaultdict(list)
    for folder in _by_folder([file for file in found if file.name.endswith(".arrow")]):
        siblings[os.path.dirname(folder)].append(folder)
    for parent, folders in siblings.items():
        if len(folders) > 1 and files.as_listed().file(os.path.join(parent, "dataset_dict.json")):
            splits.report_two_splits(folders[0], folders[1])


def _refuse_versioned_tables(files: FileSystem, item: PathItem, found: list[File]) -> None:
    def check(folder: str) -> None:
        for kind, log in _LOGS.items():
            try:
                has_log = bool(files.as_listed().glob(os.path.join(glob.escape(folder), log)))
            except PermissionError:  # A grant may cover the data and nothing around it.
                continue
            if has_log:
                raise ConfigError(
                    f"path: {folder or '.'} is {kind} table, whose files also hold rows that were deleted. "
                    "Export its current rows as plain Parquet, or list the files to read in `path`."
                )

    files.map(check, _possible_tables(item, found))


def _possible_tables(item: PathItem, found: list[File]) -> list[str]:
    """The folders around the files, up to the one that was named, and on while that may be in a table."""
    folders = set()
    for folder, inside in _by_folder(found).items():
        steps_to_root = item.below(inside[0]).count("/") - 1
        while True:
            name = os.path.basename(folder)
            if "=" not in name:
                folders.add(folder)
            is_bucket = folder.endswith(f"://{name}")
            if is_bucket or not name or (steps_to_root <= 0 and not _PART_OF_A_TABLE.fullmatch(name)):
                break
            folder, steps_to_root = os.path.dirname(folder), steps_to_root - 1
    return sorted(folders)


def _unlisted(files: FileSystem, found: list[File]) -> list[File]:
    """The files in a `save_to_disk` folder that are not its shards."""
    listed = files.as_listed()
    folders = _by_folder(found)
    beside = files.map(lambda folder: listed.file(os.path.join(folder, "state.json")), folders)
    states = {folder: state for folder, state in zip(folders, beside, strict=True) if state}
    names = files._verdicts(
        "saved-shards", [[state] for state in states.values()], lambda one: _shard_names(*one)
    )
    shards = {
        os.path.join(folder, name): states[folder]
        for folder, its_names in zip(states, names, strict=True)
        for name in its_names
    }
    for (path, state), file in zip(shards.items(), files.map(listed.file, shards), strict=True):
        if not file:
            raise DataError(f"{path}: {state.path} lists this shard, but it is missing. Copy it again.")
    return [
        file for folder in states for file in folders[folder] if os.path.join(folder, file.name) not in shards
    ]


def _shard_names(state: File) -> list[str]:
    try:
        return [
            os.fspath(shard["filename"]) for shard in json.loads(state.read(0, state.size))["_data_files"]
        ]
    except (ValueError, LookupError, TypeError):
        raise DataError(
            f"{state.path}: it does not list the shards as `save_to_disk` does. Save the data set again, "
            "or name its files with a glob."
        ) from None


def _mapped_copies(found: list[File]) -> list[File]:
    """What `Dataset.map` has left beside the shards that it was made from."""
    copies = []
    for inside in _by_folder(found).values():
        mapped = [file for file in inside if _MAPPED_COPY.fullmatch(file.name)]
        copies += mapped if len(mapped) < len(inside) else []
    return copies


def _by_folder(found: list[File]) -> dict[str, list[File]]:
    groups = collections.defaultdict(list)
    for file in found:
        groups[file.path[: file.path.rfind("/") + 1]].append(file)
    return {os.path.dirname(folder): inside for folder, inside in groups.items()}
