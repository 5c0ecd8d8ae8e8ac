"""`format: tokens`: files that hold little but token ids, and are read in place.

A *side file* lies beside such a file and says where its documents end, what type its ids have, or which of
them are trained. This module pairs the files up, and `layout.py` reads their headers and document bounds.
"""

import dataclasses
import functools
import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Any, NamedTuple

import numpy as np
import pydantic

from jax_pretrain_data._src.formats import ext
from jax_pretrain_data._src.formats.tokens.layout import (
    IdType,
    Layout,
    check_mask,
    ends_by_separator,
    ends_in_side_file,
    ends_of_rows,
    looks_like_mask,
    read_layout,
)

_Id = Annotated[int, pydantic.Field(ge=0, lt=2**31)]
_Path = str | os.PathLike[str]

_TOKENS = (".npy", ".bin", ".ds")
_SIDE_FILES = (".csv.gz", ".index", ".metadata", ".loss", ".idx")
_MASK_NAME = re.compile(r"labels?_mask")
_OLMO_MASKS = {"token_ids": "labels_mask", "input_ids": "label_mask"}  # by the word in their tokens' name
# The arrays that tokenising scripts save beside the ids.
_OTHER_ARRAY = re.compile(
    r"(?<![a-z])(masks?|labels?|targets?|weights|positions|offsets?|lengths?|(seq|doc)_?lens|idx|index"
    r"|indices|(position|segment|document|doc|sequence|type)_ids)(?![a-z])"
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tokens(ext.Format):
    """OLMo's and NumPy's `.npy`, nanoGPT's, llm.c's and LitGPT's `.bin`, and datatrove's `.ds` files.

    Attributes:
        dtype: The type of the ids, such as `uint16`. Required if the files record none.
        ends_with: The id that ends each document, where no side file bounds them.
        starts_with: Or the id that starts each. With neither, a file is one record.
        mask_path: Files with a byte per token, 1 if trained; by default those beside the tokens.
    """

    dtype: IdType | None = None
    ends_with: _Id | None = None
    starts_with: _Id | None = None
    mask_path: _Path | tuple[_Path, ...] | None = dataclasses.field(default=None, metadata=ext.LOCATION)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.ends_with is not None and self.starts_with is not None:
            raise ext.ConfigError(
                "starts_with: it bounds documents as `ends_with` does. Keep one of the two."
            )

    def shards(self, files: ext.FileSystem) -> Sequence[ext.Shard]:
        settings = ["tokens", self.dtype, self.ends_with, self.starts_with]
        has_separator = self.ends_with is not None or self.starts_with is not None
        found = _find_token_files(files, self.path, self.mask_path, has_separator=has_separator)
        return [_TokenFile(group, self, settings) for group in found]


class _TokenFile(ext.TokenRangeShard):
    def __init__(self, found: "_Files", keys: Tokens, settings: list[Any]) -> None:
        super().__init__(found.tokens)
        self._found, self._keys, self.settings, self.mask = found, keys, settings, found.mask
        self._layout = functools.cache(lambda: read_layout(found.tokens, found.metadata, keys.dtype))
        self.is_read_whole = not found.bounds and (keys.ends_with is not None or keys.starts_with is not None)

    @property
    def files(self) -> Sequence[ext.File]:
        return [file for file in self._found if file]

    def dtype(self) -> np.dtype:
        return self._layout().dtype

    def token_ranges(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        layout, last = self._layout(), 0
        if self.mask:
            check_mask(self.mask, self.file, layout.count)
        for ends in filter(len, self._ends(layout)):
            lengths, last = np.diff(ends, prepend=last), ends[-1]
            yield layout.offset + (ends - lengths) * layout.dtype.itemsize, lengths

    def _ends(self, layout: Layout) -> Iterator[np.ndarray]:
        if self._found.bounds:
            return ends_in_side_file(self._found.bounds, self.file, layout)
        for key in ("ends_with", "starts_with"):
            if (separator := getattr(self._keys, key)) is not None:
                return ends_by_separator(self.file, layout, key, separator)
        return ends_of_rows(layout)


class _Files(NamedTuple):
    """A file of tokens and its side files."""

    tokens: ext.File
    bounds: ext.File | None  # Dolma's table, or datatrove's index
    metadata: ext.File | None
    mask: ext.File | None


def _find_token_files(
    files: ext.FileSystem, paths: Any, mask_paths: Any, *, has_separator: bool
) -> list[_Files]:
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
        grouped = [group._replace(mask=mask) for group, mask in zip(grouped, masks, strict=True)]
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


def _with_side_files(tokens: ext.File, find: Callable[[str], ext.File | None]) -> _Files:
    sides = {role: find(path) for role, path in _side_paths(tokens.path).items()}
    if index := sides.get("megatron"):
        raise ext.DataError(
            f"{tokens.path}: with {index.name} beside it, this is a Megatron corpus. Set `format: megatron`."
        )
    return _Files(tokens, sides.get("bounds"), sides.get("metadata"), sides.get("mask"))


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


def _check_side_files(grouped: Sequence[_Files], role: str) -> None:
    """Without its side file, a shard of an incomplete copy would be trained whole, or as one document."""
    if not (example := next(filter(None, (getattr(group, role) for group in grouped)), None)):
        return
    for group in grouped:
        if (
            group.tokens.size
            and not getattr(group, role)
            and (path := _side_paths(group.tokens.path).get(role))
        ):
            ext.report(
                "missing_side_files",
                f"path: {path} is missing, but other shards have theirs, such as {example.path}. Copy it, "
                "or give the files without one a source of their own.",
            )
            return


def _refuse_leftovers(found: Sequence[ext.File], grouped: Sequence[_Files]) -> None:
    """A mask that pairs with nothing would go unused, and a lone side file shows that tokens are missing."""
    used = {os.path.abspath(file.path) for group in grouped for file in group if file}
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
