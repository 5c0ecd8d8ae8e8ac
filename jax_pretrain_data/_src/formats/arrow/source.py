"""`format: arrow`, and which Parquet and Arrow files of a folder hold its rows.

Spark, Delta and Hugging Face all leave files beside the data that look like data: private copies, deleted
rows, the shards of an earlier save. Each is left out or refused here, by the rules of whatever wrote it.
"""

import collections
import dataclasses
import functools
import glob
import json
import os
import re
from collections.abc import Iterable, Sequence

from jax_pretrain_data._src.core.limits import LIMITS
from jax_pretrain_data._src.core.options import Paths
from jax_pretrain_data._src.formats import ext
from jax_pretrain_data._src.storage.paths import PathItem, find_files, has_suffix
from jax_pretrain_data._src.storage.splits import report_two_splits

_is_table = has_suffix(".parquet", ".parq", ".pq", ".arrow", ".arrows", ".feather", ".ipc")

# Tables whose folder keeps the files of earlier versions. Only this log says which rows are current.
_LOGS = {"a Delta": "_delta_log/*", "a Hudi": ".hoodie/*", "an Iceberg": "metadata/[v0-9]*.metadata.json"}
_FOLDER_IN_A_TABLE = re.compile(r".*=.*|[0-9-]+|data")
# As in Spark and pyarrow. A partition is data whatever its column is called.
_PRIVATE = re.compile(r"/_[^/=]*(/|$)")
_MAPPED_COPY = re.compile(r"cache-[0-9a-f]+(_[0-9]+_of_[0-9]+)?\.arrow")  # what `Dataset.map` leaves
_SAVED_SHARD = re.compile(r"data-[0-9]+-of-[0-9]+\.arrow")  # A later `save_to_disk` deletes none.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Arrow(ext.Format):
    """Parquet or Arrow files, or a folder written by Hugging Face's `save_to_disk`."""

    def shards(self, files: ext.FileSystem) -> Sequence[ext.Shard]:
        from jax_pretrain_data._src.formats.arrow.shard import ArrowShard, block_cache

        found, cache = find_tables(files, self.path), block_cache(self.shuffle_window)
        is_large = sum(file.size for file in found) > LIMITS.window_bytes
        return [ArrowShard(file, cache, is_large=is_large) for file in found]


def find_tables(files: ext.FileSystem, paths: Paths) -> list[ext.File]:
    return find_files(files, paths, _is_table, sift=functools.partial(_with_rows, files))


def _with_rows(files: ext.FileSystem, item: PathItem, found: list[ext.File]) -> list[ext.File]:
    """The files that hold current rows, among those that were found for one item of `path`."""
    _refuse_versioned_tables(files, item, found)
    _check_dataset_dict(files, found)
    left_out = set()
    for inside in _by_folder(found).values():
        mapped = [file for file in inside if _MAPPED_COPY.fullmatch(file.name)]
        if len(mapped) < len(inside):  # Alone in a folder, they are the data.
            left_out.update(mapped)
    if not item.pattern:
        private = [file for file in found if _PRIVATE.search(item.below(file))]
        item.report_unread(
            private, "as Spark and pyarrow do with names that start with '_'. Rename or move such files."
        )
        left_out.update(private)
        unlisted = _unlisted(files, [file for file in found if file not in left_out])
        item.report_unread(
            [file for file in unlisted if not _SAVED_SHARD.fullmatch(file.name)],
            "as not among the shards that state.json lists. Move such files, or select them with a glob.",
        )
        left_out.update(unlisted)
    return [file for file in found if file not in left_out]


def _refuse_versioned_tables(files: ext.FileSystem, item: PathItem, found: list[ext.File]) -> None:
    """Looks for a log around the files: up to the folder that was named, and on while in a likely table."""
    folders = set()
    for folder, inside in _by_folder(found).items():
        steps_to_root = item.below(inside[0]).count("/") - 1
        while True:
            name = os.path.basename(folder)
            if "=" not in name:
                folders.add(folder)
            is_bucket = folder.endswith(f"://{name}")
            if is_bucket or not name or (steps_to_root <= 0 and not _FOLDER_IN_A_TABLE.fullmatch(name)):
                break
            folder, steps_to_root = os.path.dirname(folder), steps_to_root - 1

    def check(folder: str) -> None:
        for kind, log in _LOGS.items():
            try:
                has_log = bool(files.as_listed().glob(os.path.join(glob.escape(folder), log)))
            except PermissionError:  # A grant may cover the data and nothing around it.
                continue
            if has_log:
                raise ext.ConfigError(
                    f"path: {folder or '.'} is {kind} table, whose files also hold rows that were deleted. "
                    "Export its current rows as plain Parquet, or list the files to read in `path`."
                )

    files.map(check, sorted(folders))


def _check_dataset_dict(files: ext.FileSystem, found: list[ext.File]) -> None:
    """The folders of a saved `DatasetDict` are splits, whatever their names."""
    siblings = collections.defaultdict(list)
    for folder in _by_folder(file for file in found if file.name.endswith(".arrow")):
        siblings[os.path.dirname(folder)].append(folder)
    for parent, folders in siblings.items():
        if len(folders) > 1 and files.as_listed().file(os.path.join(parent, "dataset_dict.json")):
            report_two_splits(folders[0], folders[1])


def _unlisted(files: ext.FileSystem, found: list[ext.File]) -> list[ext.File]:
    """The files in a `save_to_disk` folder that its `state.json` does not list as shards."""
    listed, folders = files.as_listed(), _by_folder(found)
    beside = files.map(lambda folder: listed.file(os.path.join(folder, "state.json")), folders)
    states = {folder: state for folder, state in zip(folders, beside, strict=True) if state}
    names = files._verdicts("saved-shards", [[state] for state in states.values()], _shard_names)
    shards = {
        os.path.join(folder, name): states[folder]
        for folder, its_names in zip(states, names, strict=True)
        for name in its_names
    }
    for (path, state), file in zip(shards.items(), files.map(listed.file, shards), strict=True):
        if not file:
            raise ext.DataError(f"{path}: {state.path} lists this shard, but it is missing. Copy it again.")
    return [
        file for folder in states for file in folders[folder] if os.path.join(folder, file.name) not in shards
    ]


def _shard_names(group: Sequence[ext.File]) -> list[str]:
    (state,) = group
    try:
        shards = json.loads(state.read(0, state.size))["_data_files"]
        return [os.fspath(shard["filename"]) for shard in shards]
    except (ValueError, LookupError, TypeError):
        raise ext.DataError(
            f"{state.path}: it does not list the shards as `save_to_disk` does. Save the data set again, "
            "or name its files with a glob."
        ) from None


def _by_folder(found: Iterable[ext.File]) -> dict[str, list[ext.File]]:
    groups = collections.defaultdict(list)
    for file in found:
        groups[file.path[: file.path.rfind("/") + 1]].append(file)  # quicker than a `dirname` for each
    return {os.path.dirname(folder): inside for folder, inside in groups.items()}
