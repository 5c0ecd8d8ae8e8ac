"""`format: tokens`."""

import dataclasses
import os
from collections.abc import Iterator, Sequence
from typing import Annotated, Any

import numpy as np
import pydantic

from jax_pretrain_data._src.formats import ext
from jax_pretrain_data._src.formats.tokens import bounds
from jax_pretrain_data._src.formats.tokens.files import TokenFiles, find_token_files
from jax_pretrain_data._src.formats.tokens.layout import IdType, Layout, check_mask, read_layout

_Id = Annotated[int, pydantic.Field(ge=0, lt=2**31)]
_Path = str | os.PathLike[str]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tokens(ext.Format):
    """OLMo's and NumPy's `.npy`, nanoGPT's, llm.c's and LitGPT's `.bin`, and datatrove's `.ds` files.

    Attributes:
        dtype: The type of the ids, where no file records it.
        ends_with: The id that ends each document, where no side file bounds them.
        starts_with: Likewise, the id that starts each. With neither, a file is one record.
        mask_path: Files with a byte for each token, 1 where it is trained, in the order of `path`'s.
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
        found = find_token_files(files, self.path, self.mask_path, has_separator=has_separator)
        return [_TokenFile(one, self, settings) for one in found]


class _TokenFile(ext.TokenRangeShard):
    def __init__(self, found: TokenFiles, keys: Tokens, settings: list[Any]) -> None:
        super().__init__(found.tokens)
        self._found, self._keys, self.settings, self.mask = found, keys, settings, found.mask
        self._known_layout: Layout | None = None
        self.is_read_whole = not found.bounds and (keys.ends_with is not None or keys.starts_with is not None)

    @property
    def files(self) -> Sequence[ext.File]:
        return [file for file in self._found if file]

    def _layout(self) -> Layout:
        self._known_layout = self._known_layout or read_layout(
            self.file, self._found.metadata, self._keys.dtype
        )
        return self._known_layout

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
            return bounds.ends_in_side_file(self._found.bounds, self.file, layout)
        for key in ("ends_with", "starts_with"):
            if (separator := getattr(self._keys, key)) is not None:
                return bounds.ends_by_separator(self.file, layout, key, separator)
        return bounds.ends_of_rows(layout)
