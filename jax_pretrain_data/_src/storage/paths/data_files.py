"""Which of the files in a folder, or of those that a glob matches, are the data.

Every file that may be data is read, or reported as `unread_files`.
"""

import dataclasses
import functools
import os
import re
from collections.abc import Callable, Sequence

from jax_pretrain_data._src.core import checks
from jax_pretrain_data._src.core.errors import ConfigError, quoted
from jax_pretrain_data._src.storage import leftovers
from jax_pretrain_data._src.storage.contents import compression
from jax_pretrain_data._src.storage.contents.signatures import TEXT_FORMATS, format_by_name, main_format
from jax_pretrain_data._src.storage.disk.files import BrokenLink
from jax_pretrain_data._src.storage.file import File

_NAMED = 3
_TELL_THE_FORMAT = 32  # files, by their names


@dataclasses.dataclass(frozen=True)
class PathItem:
    """A folder or glob in `path`."""

    text: str
    root: str  # the folder, or that before the glob's first wildcard
    pattern: str = ""  # the rest of a glob

    def below(self, file: File) -> str:
        """The part of the file's path that the user did not choose, with a slash in front."""
        rest = file.path[len(self._folder) :]
        if file.path.startswith(self._folder) and rest[:1] == "/" and "/." not in rest and "//" not in rest:
            return rest
        root_parts = os.path.normpath(self.root).rstrip("/").split("/")
        depth = 0 if root_parts == ["."] else len(root_parts)
        return "/" + "/".join(os.path.normpath(file.path).split("/")[depth:])

    @functools.cached_property
    def _folder(self) -> str:
        return self.root.rstrip("/")

    def report_unread(self, files: Sequence[File], why: str) -> None:
        """`why` ends the sentence, and then gives the fix."""
        if files:
            names = ", ".join(repr(self.below(file)[1:]) for file in files[:_NAMED])
            more = f" and {len(files) - _NAMED:,} more" if len(files) > _NAMED else ""
            checks.report("unread_files", f"path: in {self.text}, {names}{more} would be left out, {why}")


def data_among(
    item: PathItem,
    listed: Sequence[File],
    is_data: Callable[[File], bool],
    find: Callable[[str], File | None],
) -> list[File]:
    """The files of a folder that pass `is_data`, or the matches of a glob, but for leftovers."""
    taken: list[File] = []
    others: list[File] = []
    unfinished: list[File] = []
    for file in listed:
        if leftovers.is_never_data(path := item.below(file), item.pattern):
            continue
        if mark := leftovers.unfinished_mark(path, item.pattern):
            unfinished += [] if _was_finished_later(file, mark, find) else [file]
        else:
            (taken if not file.is_broken_link and (item.pattern or is_data(file)) else others).append(file)
    format = main_format([format_by_name(file.name) for file in taken[:_TELL_THE_FORMAT]])
    if any(".jsonl" in file.name for file in taken[:_TELL_THE_FORMAT]) and format == "json":
        taken = [file for file in taken if not leftovers.is_description(file.name)]
    for link in (file for file in others if isinstance(file, BrokenLink)):
        if item.pattern or leftovers.may_be_data(link.name, format) or is_data(link):
            checks.report("unread_files", f"path: {link.problem}")
    if not taken:  # An error follows.
        return []
    unread = [file for file in others if file.size and leftovers.may_be_data(file.name, format)]
    if (
        unread and format not in TEXT_FORMATS
    ):  # Companions, such as img2dataset's tables, have a shard's name.
        stems = {os.path.splitext(_unpacked(file.path))[0] for file in taken}
        unread = [file for file in unread if os.path.splitext(file.path)[0] not in stems]
    item.report_unread(
        unread,
        "as not of this format by name, but may be data. Rename or move such files, or select those to read "
        "with a glob, which takes any extension.",
    )
    item.report_unread(
        [
            file
            for file in unfinished
            if format_by_name(file.name) == format or leftovers.may_be_data(file.name, format)
        ],
        "as unfinished by name. Let the download or the job finish, or remove what it has left.",
    )
    item.report_unread(unfetched_by_dvc(listed), "since DVC has yet to fetch the data. Run `dvc pull`.")
    return taken


def _was_finished_later(file: File, mark: re.Match[str], find: Callable[[str], File | None]) -> bool:
    before, after = file.path[: mark.start() - len(mark.string)], mark.string[mark.end() :]
    if mark[0].startswith("/"):  # Spark's failed attempts stay beside a job that has succeeded.
        return bool(find(os.path.join(before, "_SUCCESS")))
    # aria2 writes under the final name.
    return mark[0] != ".aria2" and bool((finished := find(before + after)) and finished.size)


def unfetched_by_dvc(files: Sequence[File]) -> list[File]:
    """The `.dvc` files without the file or folder that they are named after."""
    pointers = [file for file in files if file.name.endswith(".dvc")]
    present = set()
    for file in files if pointers else ():
        path = file.path
        while path not in present:
            present.add(path)
            path = os.path.dirname(path)
    return [file for file in pointers if file.path.removesuffix(".dvc") not in present]


def refuse_hub_revisions(item: PathItem, files: Sequence[File]) -> None:
    first_seen: dict[str, str] = {}
    for file in files:
        found = "/snapshots/" in file.path and re.match(r"(.*)/snapshots/[0-9a-f]{40}(?=/)", file.path)
        if found and (first := first_seen.setdefault(found[1], found[0])) != found[0]:
            raise ConfigError(
                f"path: {item.text} holds several revisions of one repository, so records would repeat. "
                f"Name one, such as {first} or {found[0]}."
            )


def _unpacked(path: str) -> str:
    stem, suffix = os.path.splitext(path)
    return stem if suffix.lower() in compression.SUFFIXES else f"{stem}.tar" if suffix == ".tgz" else path


def without_compressed_twins(item: PathItem, files: Sequence[File]) -> list[File]:
    """Of `a.jsonl` and `a.jsonl.gz`, either may be cut off or out of date, so the user has to choose."""
    ranks = {suffix: rank for rank, suffix in enumerate((*compression.SUFFIXES, ".tgz"), 1)}
    quickest: dict[str, File] = {}
    for file in sorted(files, key=lambda file: ranks.get(file.path[file.path.rfind(".") :].lower(), 0)):
        quickest.setdefault(_unpacked(file.path), file)
    kept = set(quickest.values())
    # Mosaic unpacks its shards in place, and its index says how large they must be.
    if twins := [file for file in files if file not in kept and format_by_name(file.name) != "mds"]:
        item.report_unread(
            twins,
            f"as a compressed copy, but {quoted(quickest[_unpacked(twins[0].path)].name)} may be cut off or "
            "out of date. Keep one file of each pair, or select one kind with a glob.",
        )
    return [file for file in files if file in kept]
