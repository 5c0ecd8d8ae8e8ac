"""The folder of an export that is being written: where it may lie, and what may change in it."""

import fnmatch
import glob
import json
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from jax_pretrain_data._src.core.errors import ConfigError
from jax_pretrain_data._src.corpus.shards import Shard
from jax_pretrain_data._src.derived.export_schema import NAME, Description, path_in_source, read_contents
from jax_pretrain_data._src.loader.settings import Settings
from jax_pretrain_data._src.storage.file import digest
from jax_pretrain_data._src.storage.filesystem import FileSystem
from jax_pretrain_data._src.storage.locations import absolute, place_of
from jax_pretrain_data._src.storage.paths import expand_list
from jax_pretrain_data._src.storage.search import enters, split_pattern
from jax_pretrain_data._src.storage.writing import CLAIM, CONFIG, explaining_write_failures

TOKENIZER_FOLDER, EXCLUDE_FOLDER = "tokenizer", "exclude"
_TYPICAL_NAMES = (CLAIM, CONFIG, NAME, "tokenizer.model", "0-takedowns.jsonl", digest())


class ExportFolder:
    """`names` has the name of each source's folder in it."""

    def __init__(self, path: str, sources: Sequence[str], files: FileSystem) -> None:
        self.path, self.names, self.files = path, _folder_names(sources), files

    def of(self, source: str) -> str:
        return os.path.join(self.path, self.names[source])

    def claim(self, claim: Mapping[str, Any]) -> None:
        """Only the config that began an export may carry on with it."""
        if self.files.under(self.path) and not self.files.file(os.path.join(self.path, CLAIM)):
            raise ConfigError(f"--export: {self.path} already holds other files. Name an empty folder.")
        self.write(CLAIM, json.dumps(claim).encode())

    def is_finished(self) -> bool:
        return bool(self.files.file(os.path.join(self.path, CONFIG)))

    def description(self, source: str) -> Description | None:
        file = self.files.file(os.path.join(self.of(source), NAME))
        return Description(**read_contents(file)[1]) if file else None

    def write_draft(self, source: str, description: Description) -> str:
        """Returns its path, where workers can read it."""
        name = f"{self.names[source]}/draft-{digest(description)}"
        self.write(name, description.to_bytes())
        return os.path.join(self.path, name)

    def publish(self, source: str, description: Description) -> None:
        self.write(f"{self.names[source]}/{NAME}", description.to_bytes())

    def write(self, name: str, content: bytes) -> None:
        """A file that is there already stays, and must have this content."""
        path = os.path.join(self.path, name)
        if not self.files.file(path):
            explaining = explaining_write_failures(name, self.path, is_export=True)
            with explaining, self.files._write(path, overwrite=False) as out:
                out.write(content)
        file = self.files.file(path)
        if not file or file.read(0, file.size) != content:
            raise belongs_to_another(path)

    def delete_undescribed(self) -> None:
        """Leaves in each published source's folder only what its description names.

        The rest is work in progress, or is left of an attempt with other data. It may hold excluded records.
        """
        for source in self.names:
            if description := self.description(source):
                folder, kept = self.of(source), description.sizes | description.indexes
                found = self.files.under(folder) + self.files.glob(f"{glob.escape(folder)}/**/.*.partial")
                unwanted = [
                    file.path for file in found if file.name != NAME and path_in_source(file) not in kept
                ]
                self.files.map(self.files._delete, unwanted)


def belongs_to_another(path: str) -> ConfigError:
    return ConfigError(
        f"--export: {path} belongs to an export of another config or other data, and is never replaced. "
        "Name an empty folder."
    )


def _folder_names(sources: Sequence[str]) -> dict[str, str]:
    """Names that any file system and tool can hold.

    >>> _folder_names(["web/edu", "Web_edu", "tokenizer"])
    {'web/edu': 'web_edu', 'Web_edu': 'Web_edu-2', 'tokenizer': 'tokenizer-2'}
    """
    names, taken = {}, {TOKENIZER_FOLDER, EXCLUDE_FOLDER}
    for source in sources:
        name = stem = re.sub(r"[^A-Za-z0-9_-]", "_", source)[:100] or "_"
        number = 1
        while name.lower() in taken:
            number += 1
            name = f"{stem}-{number}"
        names[source] = name
        taken.add(name.lower())
    return names


def refuse_inside(folder: str, settings: Settings, shards: Mapping[str, Sequence[Shard]]) -> None:
    """Refuses a folder in which a source's `path` would find the files of an export."""
    for name, source in settings.own_sources.items():
        files = FileSystem(source.storage or settings.storage)
        listed = [path for paths in place_of(source).values() for path in paths]
        paths = [absolute(line) for path in listed for line in expand_list(files, path)]
        spellings = _spellings(folder, [*paths, *(absolute(shard.file.path) for shard in shards[name])])
        if any(_reaches(path, spelling) for path in paths for spelling in spellings):
            raise ConfigError(
                f"--export: {folder} lies in the folder of source {name!r}, which would take its files for "
                "data. Name another folder."
            )


def _spellings(folder: str, paths: Sequence[str]) -> set[str]:
    """The paths that lead to `folder` through the links that `paths` go through."""
    if "://" in folder:
        return {folder}
    parents: set[str] = set()
    for path in paths:
        while path not in parents and "://" not in path:
            parents.add(path)
            path = os.path.dirname(path)
    real = os.path.realpath(folder)
    within = {parent: os.path.relpath(real, os.path.realpath(parent)) for parent in parents}
    inside = [os.path.join(parent, rest) for parent, rest in within.items() if rest.split("/")[0] != ".."]
    return {folder, *map(os.path.normpath, inside)}


def _reaches(path: str, folder: str) -> bool:
    """Whether `path`, as a folder or as a glob, finds files of an export in `folder`.

    >>> _reaches("/a", "/a/out"), _reaches("/a/**/*.json", "/a/out"), _reaches("/a/*/*.json", "/a/out")
    (True, True, True)
    >>> _reaches("/a", "/ab"), _reaches("/a/*.json", "/a/out"), _reaches("/a/**/*.parquet", "/a/out")
    (False, False, False)
    """
    root, parts = split_pattern(path)
    if f"{folder}/".startswith(f"{path.rstrip('/')}/"):
        return True
    if not (parts and folder.startswith(root)):
        return False
    names = folder.removeprefix(root).split("/")
    return enters(parts, names) and bool(fnmatch.filter(_TYPICAL_NAMES, parts[-1]))
