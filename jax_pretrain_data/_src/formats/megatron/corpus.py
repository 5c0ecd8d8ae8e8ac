"""A Megatron corpus: bare tokens in `<prefix>.bin`, described by `<prefix>.idx`.

After its header, the index holds each sequence's length (int32), each sequence's byte offset (int64),
the sequence numbers that bound documents (int64), and in multimodal corpora one byte a sequence.
"""

import os
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jax_pretrain_data._src.core.errors import ConfigError, DataError
from jax_pretrain_data._src.core.options import Paths
from jax_pretrain_data._src.corpus.tokens.shards import Facts, Form, TokenShard
from jax_pretrain_data._src.storage.contents.signatures import format_by_name, refuse_other_kind
from jax_pretrain_data._src.storage.file import File, digest
from jax_pretrain_data._src.storage.filesystem import FileSystem
from jax_pretrain_data._src.storage.paths import find_files, has_suffix

MAGIC = b"MMIDIDX\0\0"
HEADER = struct.Struct("<9sQBQQ")  # magic, version, type code, sequences, document bounds
DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_SUFFIXES = (".idx", ".bin")
_CHUNK = 1 << 18


def prefix_of(path: str) -> str:
    """A corpus may also be named by either of its two files.

    >>> prefix_of("data/web.bin"), prefix_of("data/web.v2")
    ('data/web', 'data/web.v2')
    """
    return os.path.expanduser(path[:-4] if path.endswith(_SUFFIXES) else path)


def find_corpora(files: FileSystem, paths: Paths) -> list["Corpus"]:
    """The corpora named by prefix, by either of their two files, or by folder or glob."""
    found = find_files(files, paths, has_suffix(*_SUFFIXES), implied_suffixes=_SUFFIXES)
    known = {file.path: file for file in found}
    for file in found:
        if not file.path.endswith(_SUFFIXES):
            other = format_by_name(file.name)
            raise ConfigError(
                f"path: {file.path} is not a Megatron corpus. Name the prefix of a .bin and .idx"
                + (f", or set `format: {other}`." if other else ".")
            )
    prefixes = dict.fromkeys(file.path[:-4] for file in found)
    beside = files.as_listed()
    return files.map(lambda prefix: open_corpus(lambda p: known.get(p) or beside.file(p), prefix), prefixes)


def open_corpus(find: Callable[[str], File | None], prefix: str) -> "Corpus":
    index, tokens = find(prefix + ".idx"), find(prefix + ".bin")
    if not index or not tokens:
        raise DataError(
            f"{prefix}{'.bin' if index else '.idx'} is missing, but a Megatron corpus needs both its .bin "
            "and its .idx. Copy or write the pair again."
            + ("" if index else " For a file of flat tokens, set `format: tokens`.")
        )
    return Corpus(index, tokens)


class _Header(NamedTuple):
    dtype: np.dtype
    record_count: int
    document_count: int
    end: int  # of the index proper


class Corpus(TokenShard):
    """Its records are Megatron's sequences, which are its documents unless it was split into sentences."""

    settings = ["megatron"]  # noqa: RUF012

    def __init__(self, index: File, tokens: File) -> None:
        super().__init__(tokens)
        self._index = index
        self._parsed: _Header | None = None

    @property
    def files(self) -> Sequence[File]:
        return self._index, self.file

    @property
    def document_count(self) -> int:
        return self._header().document_count

    def look_ahead(self) -> None:
        self._header()

    def describe(self) -> Facts:
        return Facts(Form(self._header().dtype.str), self._header().record_count, lengths_at=HEADER.size)

    def lengths_file(self) -> File:
        return self._index

    def _header(self) -> _Header:
        if self._parsed is None:
            self._parsed = self._read_header()
        return self._parsed

    def _read_header(self) -> _Header:
        index = self._index
        header = index.read(0, min(index.size, HEADER.size))
        if header.startswith(b"TNTIDX"):
            raise self._invalid("it is in the retired 'lazy' format")
        if len(header) < HEADER.size or not header.startswith(MAGIC):
            refuse_other_kind(index, "megatron")
            raise self._invalid("it does not begin with a Megatron index header")
        _, version, code, record_count, bounds = HEADER.unpack(header)
        if version != 1:
            raise self._invalid(f"its version is {version}, not 1")
        if code not in DTYPES:
            raise self._invalid(f"its type code is {code}, which is not an integer type")
        end = HEADER.size + 12 * record_count + 8 * bounds
        if index.size not in (end, end + record_count):
            raise self._invalid(f"it has {index.size:,} bytes, but its header calls for {end:,}")
        if not bounds:
            raise self._invalid("it has no document bounds")
        return _Header(np.dtype(DTYPES[code]), record_count, bounds - 1, end)

    @property
    def identity(self) -> str:
        return digest(self._index.identity, self.file.identity)

    @property
    def cache_key(self) -> str:
        return digest(self._index.cache_key, self.file.size)

    def lengths(self) -> Iterator[np.ndarray]:
        dtype, record_count, _, end = self._header()
        if self._read(end - 8, 1, "<i8")[0] != record_count:
            raise self._invalid("its last document does not end at its last sequence")
        size = 0
        for start in range(0, record_count, _CHUNK):
            count = min(_CHUNK, record_count - start)
            lengths = self._read(HEADER.size + 4 * start, count, "<i4")
            pointers = self._read(HEADER.size + 4 * record_count + 8 * start, count, "<i8")
            sizes = lengths.astype(np.int64) * dtype.itemsize
            ends = size + sizes.cumsum()
            if (wrong := (lengths < 0) | (pointers != ends - sizes)).any():
                raise self._invalid(f"sequence {start + wrong.argmax()} has a wrong length or offset")
            size = int(ends[-1])
            yield lengths
        if size != self.file.size:
            raise DataError(
                f"{self.file.path}: it has {self.file.size:,} bytes, but its index describes {size:,}. "
                "It is cut off or belongs to another index. Copy or write the pair again."
            )

    def _read(self, offset: int, count: int, dtype: str) -> np.ndarray:
        return np.frombuffer(self._index.read(offset, count * np.dtype(dtype).itemsize), dtype)

    def _invalid(self, reason: str) -> DataError:
        return DataError(f"{self._index.path}: {reason}. Copy it again, or preprocess the corpus again.")
