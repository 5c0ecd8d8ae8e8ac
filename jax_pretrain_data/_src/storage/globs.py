"""Globs that mean the same on a disk and in a bucket."""

import fnmatch
import functools
import os
import re
from collections.abc import Callable, Sequence
from typing import Protocol

from jax_pretrain_data._src.storage.file import File, Listing
from jax_pretrain_data._src.storage.overlap import map_overlapping

_WILDCARD = re.compile(r"[*?\[]")

_Search = tuple[str, tuple[str, ...]]  # a folder, and the parts of the pattern that are left


class Tree(Protocol):
    """What a glob is matched against. `file` and `children` are those of a `Volume`."""

    def file(self, path: str) -> File | None: ...

    def children(self, folder: str, wanted: Callable[[str], bool]) -> Listing: ...

    def expect_walk(self, folder: str, parts: Sequence[str]) -> None:
        """Says that the folders below `folder` are about to be searched for `parts`."""


def has_wildcard(path: str) -> bool:
    return bool(_WILDCARD.search(path))


def split_pattern(pattern: str) -> tuple[str, list[str]]:
    """The folder before the first wildcard, and the parts of the path from there on.

    >>> split_pattern("s3://bucket/web/2024-*/*.bin")
    ('s3://bucket/web/', ['2024-*', '*.bin'])
    """
    wildcard = _WILDCARD.search(pattern)
    start = pattern.rfind("/", 0, wildcard.start() if wildcard else None) + 1
    return pattern[:start], [part for part in pattern[start:].split("/") if part]


def walk(tree: Tree, folder: str, parts: list[str]) -> list[File]:
    """The files below `folder` that match, each once. `**` stands for any number of folders."""
    found: dict[str, File] = {}
    searches = [(folder, tuple(parts))] if parts else []
    while searches:  # level by level, since folders can be nested deeper than Python's calls
        steps = map_overlapping(lambda search: _step(tree, *search), searches)
        found |= {file.path: file for files, _ in steps for file in files}
        searches = list(dict.fromkeys(search for _, further in steps for search in further))
    return list(found.values())


def enters(parts: Sequence[str], names: Sequence[str]) -> bool:
    """Whether a walk for `parts` looks into the folder that `names` lead to.

    >>> enters(["2024-*", "*.bin"], ["2024-01"]), enters(["2024-*", "*.bin"], ["2024-01", "logs"])
    (True, False)
    >>> enters(["**", "*.bin"], ["a", "b"]), enters(["**", "*.bin"], ["a", ".git"])
    (True, False)
    """
    if not (parts and names):
        return bool(parts)
    is_match = _matcher(parts[0])(names[0])
    if parts[0] == "**":
        return (is_match and enters(parts, names[1:])) or enters(parts[1:], names)
    return is_match and enters(parts[1:], names[1:])


def _step(tree: Tree, folder: str, parts: tuple[str, ...]) -> tuple[list[File], list[_Search]]:
    """The files that match directly in `folder`, and the searches that the first part leads to."""
    part, rest = parts[0], parts[1:]
    if not has_wildcard(part):
        path = os.path.join(folder, part)
        if rest:
            return [], [(path, rest)]
        return [file] if (file := tree.file(path)) else [], []
    if rest or part == "**":
        tree.expect_walk(folder, parts)
    files, folders = tree.children(folder, _matcher(part))
    if part == "**":
        searches = [(inner, parts) for inner in folders] + ([(folder, rest)] if rest else [])
    else:
        searches = [(inner, rest) for inner in folders if rest]
    # A broken link may stand for a folder that would have been searched.
    return [file for file in files if not rest or (file.is_broken_link and "." not in file.name)], searches


@functools.lru_cache(256)
def _matcher(part: str) -> Callable[[str], bool]:
    """Only a part that starts with a dot matches a hidden name."""
    match = re.compile(("" if part.startswith(".") else r"(?!\.)") + fnmatch.translate(part)).match
    return lambda name: match(name) is not None
