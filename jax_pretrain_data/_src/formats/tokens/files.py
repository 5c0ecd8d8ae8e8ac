"""Finds the token files of a source, and the files that go with each."""

import os
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jax_pretrain_data._src.formats import ext
from jax_pretrain_data._src.formats.tokens.layout import looks_like_mask

_TOKENS = (".npy", ".bin", ".ds")
_SIDE_FILES = (".csv.gz", ".index", ".metadata", ".loss", ".idx")
_MASK_NAME = re.compile(r"labels?_mask")
_OLMO_MASKS = {"token_ids": "labels_mask", "input_ids": "label_mask"}  # by the word in their tokens' name
# The arrays that tokenising scripts save beside the ids.
_OTHER_ARRAY = re.compile(
    r"(?<![a-z])(masks?|labels?|targets?|weights|positions|offsets?|lengths?|(seq|doc)_?lens|idx|index"
    r"|indices|(position|segment|document|doc|sequence|type)_ids)(?![a-z])"
)


class TokenFiles(NamedTuple):
    tokens: ext.File
    bounds: ext.File | None  # Dolma's table, or datatrove's index
    metadata: ext.File | None
    mask: ext.File | None


def find_token_files(
    files: ext.FileSystem, paths: Any, mask_paths: Any, *, has_separator: bool
) -> list[TokenFiles]:
    """`has_separator` says that a key bounds the documents of files that no side file bounds."""
    masks = [] if mask_paths is None else _find_masks(files, mask_paths)
    named_masks = {os.path.abspath(mask.path) for mask in masks}

    def is_data(file: ext.File) -> bool:
        return file.name.lower().endswith(_TOKENS + _SIDE_FILES) or os.path.abspath(file.path) in named_masks

    found = ext.find_files(files, paths, is_data)
    others = [file for file in found if os.path.abspath(file.path) not in named_masks]
    tokens = [
        file
        for file in others
        if not (file.name.lower().endswith(_SIDE_FILES) or _MASK_NAME.search(file.name))
    ]
    if not tokens:
        if not others or _MASK_NAME.search(others[0].name):
            raise looks_like_mask(found[0])
        ext.refuse_other_kind(others[0], "tokens")
        raise ext.ConfigError(f"path: {others[0].path} only describes a file of tokens. Name that one.")
    listed = files.as_listed()
    grouped = files.map(lambda file: _with_side_files(file, listed.file), tokens)
    if mask_paths is not None:
        if len(masks) != len(tokens):
            raise ext.ConfigError(
                f"mask_path: it stands for {len(masks):,} files, but `path` for {len(tokens):,}. Give one "
                "mask for each file of tokens, in the same order."
            )
        grouped = [one._replace(mask=mask) for one, mask in zip(grouped, masks, strict=True)]
    _refuse_leftovers(others, grouped)
    _check_names(tokens)
    for role in ("mask", "metadata", *(() if has_separator else ("bounds",))):
        _check_side_files(grouped, role)
    return grouped


def _find_masks(files: ext.FileSystem, paths: Any) -> list[ext.File]:
    try:
        return ext.find_files(files, paths, lambda file: file.name.lower().endswith((*_TOKENS, ".loss")))
    except ext.ConfigError as error:
        raise ext.ConfigError(re.sub("^path:", "mask_path:", str(error))) from None


def _side_paths(path: str) -> dict[str, str]:
    """Where the writers would have put what goes with the tokens at `path`."""
    stem, suffix = os.path.splitext(path)
    if suffix == ".ds":
        return {"bounds": f"{path}.index", "metadata": f"{path}.metadata", "mask": f"{path}.loss"}
    if suffix == ".bin":
        return {"megatron": f"{stem}.idx"}
    folder, name = os.path.split(path)
    sides = {"bounds": f"{stem}.csv.gz"}
    for word, mask_word in _OLMO_MASKS.items():
        if word in name:
            sides["mask"] = os.path.join(folder, name.replace(word, mask_word))
    return sides


def _with_side_files(tokens: ext.File, find: Callable[[str], ext.File | None]) -> TokenFiles:
    sides = {role: find(path) for role, path in _side_paths(tokens.path).items()}
    if index := sides.get("megatron"):
        raise ext.DataError(
            f"{tokens.path}: with {index.name} beside it, this is a Megatron corpus. Set `format: megatron`."
        )
    return TokenFiles(tokens, sides.get("bounds"), sides.get("metadata"), sides.get("mask"))


def _check_names(tokens: Sequence[ext.File]) -> None:
    """A word such as `labels` says what a file holds only if some of the others lack it."""
    words = {file: {found[0] for found in _OTHER_ARRAY.finditer(file.name.lower())} for file in tokens}
    shared = set.intersection(*words.values())
    if file := next((file for file in tokens if words[file] - shared), None):
        ext.report(
            "suspect_ids",
            f"path: by its name, {file.path} holds something else than token ids, but it would be trained as "
            "if it did. Narrow `path` to the ids. A mask of what is trained goes in `mask_path`.",
        )


def _check_side_files(grouped: Sequence[TokenFiles], role: str) -> None:
    """Without its side file, a shard of an incomplete copy would be trained whole, or as one document."""
    if not (example := next(filter(None, (getattr(one, role) for one in grouped)), None)):
        return
    for one in grouped:
        if one.tokens.size and not getattr(one, role) and (path := _side_paths(one.tokens.path).get(role)):
            ext.report(
                "missing_side_files",
                f"path: {path} is missing, but other shards have theirs, such as {example.path}. Copy it, "
                "or give the files without one a source of their own.",
            )
            return


def _refuse_leftovers(found: Sequence[ext.File], grouped: Sequence[TokenFiles]) -> None:
    """A mask that pairs with nothing would go unused, and a lone side file shows that tokens are missing."""
    used = {os.path.abspath(file.path) for one in grouped for file in one if file}
    for file in found:
        if os.path.abspath(file.path) in used or file.name.endswith(".metadata"):
            continue  # datatrove also sums up a whole folder in such a file.
        if file.name.endswith(".loss") and os.path.abspath(file.path.removesuffix(".loss")) in used:
            continue  # `mask_path` replaces it.
        if _MASK_NAME.search(file.name):
            raise looks_like_mask(file)
        raise ext.DataError(
            f"{file.path}: the tokens that it describes are missing. Copy them again, or narrow `path` to "
            "leave it out."
        )
