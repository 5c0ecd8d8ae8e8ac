"""Decides which folders are classes, and their labels. Names are labels only if nothing contradicts them."""

import json
import os
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from jax_pretrain_data._src.core.errors import ConfigError, quoted, suggest
from jax_pretrain_data._src.corpus.context import Context
from jax_pretrain_data._src.formats.image_folder.listing import Part, names_outside
from jax_pretrain_data._src.storage.filesystem import FileSystem
from jax_pretrain_data._src.storage.splits import mentions_a_split, splits_among

_NUMBERED = re.compile(r"([^0-9]*)([0-9]+).*")
_STORAGE = re.compile(r"(?i)images|imgs|(part|shard|batch|chunk|fold)[ _-]?[0-9]+")


class Classes(NamedTuple):
    names: Sequence[str]  # in the order of their labels; none if the images have no labels
    are_given: bool = False
    are_the_sorted_folders: bool = False


def given_classes(names: Sequence[str], parts: list[Part]) -> Classes:
    known = set(names)
    for part in parts if names else ():
        if part.name and part.images and part.name not in known:
            raise ConfigError(
                f"classes: it lacks the folder {quoted(part.name)} of {part.root}. Add it, or move the "
                f"folder away. {suggest(part.name, names)}"
            )
    return Classes(names, True, list(names) == sorted({part.name for part in parts if part.name}))


def found_classes(files: FileSystem, parts: list[Part], *, has_captions: bool) -> Classes:
    """The sorted folders, or no classes where the folders only store the images."""
    folders = [part for part in parts if part.name]
    names = sorted({part.name for part in folders})
    filled = sorted({part.name for part in folders if part.images})
    tops = [part for part in parts if not part.name]
    is_img2dataset = any(f"{name}_stats.json" in top.others for top in tops for name in filled[:1])
    if not filled or is_img2dataset or (has_captions and any(top.images for top in tops)):
        return Classes(())
    if contradiction := _other_meaning(names, filled):
        if has_captions:
            return Classes(())
        raise contradiction
    others = {other: split for top in tops for other, split in _other_splits(files, top.root).items()}
    others_have_more = _compare_with_other_splits(files, others, names)
    if len(filled) == 1 and not others_have_more:
        inner = sorted({folder.partition("/")[0] for part in folders for folder in part.image_folders})
        if len(inner) > 1 and not has_captions:
            only = next(part.folder for part in folders if part.images)
            raise ConfigError(
                f"path: its one folder, {only}, would be the only class. If the folders in it are the "
                "classes, name it in `path`. For images without labels, set:",
                "classes: []",
            )
        return Classes(())
    # A bucket has no empty folders, so a copy there would have other labels.
    if empty := next((part for part in folders if not part.images), None):
        raise _contradicted(f"{empty.folder} holds no image, but would count as a class", filled)
    return Classes(names)


def _other_meaning(names: list[str], filled: list[str]) -> ConfigError | None:
    """The refusal of sorted names that are splits, storage, or numbers that disagree with their places."""
    if len(splits := list(splits_among(names))) > 1:
        return _contradicted(f"the folders {quoted(splits)} are splits by name", names)
    if len(filled) > 1 and (storage := next(filter(_STORAGE.fullmatch, filled), None)):
        return _contradicted(f"the folder {quoted(storage)} is no class by name", [])
    found = [match for name in names if (match := _NUMBERED.fullmatch(name))]
    numbered = [match[0] for match in found]
    others = sorted(set(names).difference(numbered))  # One may be a class for the rest.
    if len(found) < 2 or len(others) > 1 or len({match[1] for match in found}) > 1:
        return None
    by_number = [match[0] for match in sorted(found, key=lambda match: int(match[2]))]
    are_bare = all(map(str.isdecimal, numbered))  # `7` suggests that very label, `class_7` only an order.
    for place, name in enumerate(numbered):
        if int(name) != place if are_bare else name != by_number[place]:
            problem = f"the numbered folder {quoted(name)} would get label {names.index(name)}"
            return _contradicted(problem, by_number + others)
    return None


def _compare_with_other_splits(files: FileSystem, splits: dict[str, str], names: list[str]) -> bool:
    """Refuses labels that would mean other classes in these splits. Says whether any has more classes."""
    has_more = False
    for other, split in splits.items():
        theirs = sorted(names_outside(files, other)[1])
        together = sorted({*names, *theirs})
        if set(theirs).isdisjoint(names):  # Few-shot and retrieval sets test on other classes.
            continue
        if together[: len(names)] != names:
            lacking = min(set(theirs).difference(names))
            raise _contradicted(f"the source lacks the class {quoted(lacking)} of {other}", together)
        if split == "train" and together[: len(theirs)] != theirs:
            further = min(set(names).difference(theirs))
            raise _contradicted(f"{other} lacks the class {quoted(further)}", together)
        has_more |= len(together) > len(names)
    return has_more


def _other_splits(files: FileSystem, root: str) -> dict[str, str]:
    """Each with its split: `data/train` for `data/val`, and `data/train/images` for `data/val/images`."""
    for folder in (root, os.path.dirname(root)):
        parent, name = os.path.split(folder)
        if mentions_a_split(name):
            splits = splits_among(sorted(names_outside(files, parent)[1]))
            if splits.pop(name, None):
                return {os.path.join(parent, one) + root[len(folder) :]: splits[one] for one in splits}
    return {}


def compare_with_other_sources(classes: Classes, context: Context) -> None:
    """All sources of a run write the one field `label`."""
    context.classes["label", context.name] = classes
    for (field, source), theirs in list(context.classes.items()):
        if field == "label" and not (classes.are_given and theirs.are_given):
            for label, (ours, other) in enumerate(zip(classes.names, theirs.names, strict=False)):
                if ours != other:
                    raise _contradicted(
                        f"label {label} is {quoted(ours)} here, but {quoted(other)} in source {source!r}",
                        dict.fromkeys([*theirs.names, *classes.names]),
                    )


def _contradicted(problem: str, suggested: Iterable[str]) -> ConfigError:
    return ConfigError(
        f"classes: {problem}, so the folders do not tell the labels. List the classes in the order of their "
        "labels, alike for every split and source, or give [] for no labels. For example:",
        f"classes: {json.dumps(list(suggested), ensure_ascii=False)}",
    )
