"""`format: megatron`: reads and writes a corpus of bare tokens in `<prefix>.bin`, with `<prefix>.idx`.

After its header, the index holds each sequence's length (int32), each sequence's byte offset (int64),
the sequence numbers that bound documents (int64), and in multimodal corpora one byte a sequence.
"""

import dataclasses
import os
import shutil
import struct
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import IO, NamedTuple

import numpy as np
import numpy.typing as npt

from jax_pretrain_data._src.core.errors import ConfigError, DataError, already_exists, quoted
from jax_pretrain_data._src.core.limits import LIMITS
from jax_pretrain_data._src.core.options import Paths
from jax_pretrain_data._src.corpus.shards import Shard
from jax_pretrain_data._src.corpus.tokens.shards import ShardSummary, TokenLayout, TokenShard
from jax_pretrain_data._src.formats.base import Format
from jax_pretrain_data._src.storage.file import File, digest
from jax_pretrain_data._src.storage.file_kinds import format_by_name, refuse_other_kind
from jax_pretrain_data._src.storage.filesystem import FileSystem
from jax_pretrain_data._src.storage.paths import find_files, has_suffix
from jax_pretrain_data._src.storage.settings import Storage

SUFFIXES = (".idx", ".bin")
_MAGIC = b"MMIDIDX\0\0"
_HEADER = struct.Struct("<9sQBQQ")  # magic, version, type code, sequences, document bounds
_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}  # by type code
_UINT16, _INT32 = 8, 4


@dataclasses.dataclass(frozen=True, kw_only=True)
class Megatron(Format):
    """Megatron's `.bin` and `.idx` files, read in place. `path` may also be their prefix."""

    def shards(self, files: FileSystem) -> Sequence[Shard]:
        return find_corpora(files, self.path)

    @staticmethod
    def write(
        prefix: str | os.PathLike[str],
        documents: Iterable[npt.ArrayLike],
        *,
        overwrite: bool = False,
        storage: Storage | None = None,
    ) -> None:
        """Writes `<prefix>.bin` and `<prefix>.idx`, in bounded memory.

        Tokens are stored as uint16 if they all fit, else as int32. Nothing appears at `prefix` until both
        files are complete, and a reader never finds tokens with another corpus's index.

        Args:
            documents: Arrays of token ids. Nothing is added, so each should end in its end token.
            overwrite: Whether an existing corpus may be replaced.
            storage: Credentials and endpoint, for a prefix in an object store.

        Raises:
            FileExistsError: If there is a corpus at `prefix`, unless `overwrite` is set.
        """
        _write_corpus(FileSystem(storage), os.fspath(prefix), documents, overwrite)


def prefix_of(path: str) -> str:
    """A corpus may also be named by either of its two files.

    >>> prefix_of("data/web.bin"), prefix_of("data/web.v2")
    ('data/web', 'data/web.v2')
    """
    return os.path.expanduser(path[:-4] if path.endswith(SUFFIXES) else path)


def find_corpora(files: FileSystem, paths: Paths) -> list["Corpus"]:
    """The corpora named by prefix, by either of their two files, or by folder or glob."""
    found = find_files(files, paths, has_suffix(*SUFFIXES), implied_suffixes=SUFFIXES)
    known = {file.path: file for file in found}
    for file in found:
        if not file.path.endswith(SUFFIXES):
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
    """One pair of files. A record is a Megatron sequence: a document, or a sentence if those were split."""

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

    def describe(self) -> ShardSummary:
        return ShardSummary(
            TokenLayout(self._header().dtype.str), self._header().record_count, lengths_at=_HEADER.size
        )

    def lengths_file(self) -> File:
        return self._index

    def _header(self) -> _Header:
        self._parsed = self._parsed or self._read_header()
        return self._parsed

    def _read_header(self) -> _Header:
        index = self._index
        header = index.read(0, min(index.size, _HEADER.size))
        if header.startswith(b"TNTIDX"):
            raise self._invalid("it is in the retired 'lazy' format")
        if len(header) < _HEADER.size or not header.startswith(_MAGIC):
            refuse_other_kind(index, "megatron")
            raise self._invalid("it does not begin with a Megatron index header")
        _, version, code, record_count, bounds = _HEADER.unpack(header)
        if version != 1:
            raise self._invalid(f"its version is {version}, not 1")
        if code not in _DTYPES:
            raise self._invalid(f"its type code is {code}, which is not an integer type")
        end = _HEADER.size + 12 * record_count + 8 * bounds
        if index.size not in (end, end + record_count):
            raise self._invalid(f"it has {index.size:,} bytes, but its header calls for {end:,}")
        if not bounds:
            raise self._invalid("it has no document bounds")
        return _Header(np.dtype(_DTYPES[code]), record_count, bounds - 1, end)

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
        for start in range(0, record_count, LIMITS.megatron_index_chunk):
            count = min(LIMITS.megatron_index_chunk, record_count - start)
            lengths = self._read(_HEADER.size + 4 * start, count, "<i4")
            pointers = self._read(_HEADER.size + 4 * record_count + 8 * start, count, "<i8")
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


def _write_corpus(files: FileSystem, path: str, documents: Iterable[npt.ArrayLike], overwrite: bool) -> None:
    prefix = prefix_of(path)
    if not os.path.basename(prefix) or "\0" in prefix:
        raise ConfigError(f"prefix: {quoted(path)} lacks a name for the files. Add one, as in data/web.")

    def check_free() -> None:
        if not overwrite and (file := files.file(prefix + ".idx") or files.file(prefix + ".bin")):
            raise already_exists(file.path)

    check_free()
    scratch = None if "://" in prefix else os.path.dirname(os.path.abspath(prefix))
    # The index is published last, since readers find a corpus by it.
    with (
        files._write(prefix + ".idx") as index,
        files._write(prefix + ".bin") as tokens,
        tempfile.TemporaryFile(dir=scratch) as lengths,
        tempfile.TemporaryFile(dir=scratch) as narrow,  # holds the ids for as long as all fit uint16
    ):
        code, total = _UINT16, 0
        for number, document in enumerate(documents):
            ids, largest = _checked_ids(document, f"{prefix}: document {number}")
            if code == _UINT16 and largest >= 2**16:
                code = _INT32
                tokens.writelines(chunk.astype("<i4").data for chunk in _read_back(narrow, "<u2"))
                narrow.truncate(0)
            (narrow if code == _UINT16 else tokens).write(ids.astype(_DTYPES[code]).data)
            lengths.write(len(ids).to_bytes(4, "little"))
            total += len(ids)
        if not total:
            raise DataError(
                f"{prefix}: the documents hold no tokens, and Megatron cannot open an empty corpus."
            )
        narrow.seek(0)
        shutil.copyfileobj(narrow, tokens)
        _write_index(lengths, code, index)
        tokens.flush()
        index.flush()
        check_free()
        if files.file(prefix + ".idx"):
            with files._write(prefix + ".idx"):  # Emptied, the old index can never describe the new tokens.
                pass


def _checked_ids(document: npt.ArrayLike, name: str) -> tuple[np.ndarray, int]:
    """A document's ids, and the largest of them."""
    try:
        ids = np.asarray(document)
    except ValueError:  # ragged
        ids = np.asarray(None)
    if ids.ndim != 1 or len(ids) >= 2**31 or (len(ids) and ids.dtype.kind not in "iu"):
        raise DataError(
            f"{name} is {quoted(document)}, but a document is a flat array of under 2**31 integer ids. "
            "Tokenise it first."
        )
    least, largest = (int(ids.min()), int(ids.max())) if len(ids) else (0, 0)
    if least < 0 or largest >= 2**31:
        raise DataError(
            f"{name} holds {least if least < 0 else largest}, but token ids lie in [0, 2**31). "
            "Pass the ids, not labels."
        )
    return ids, largest


def _write_index(lengths: IO[bytes], code: int, out: IO[bytes]) -> None:
    count, itemsize = lengths.tell() // 4, np.dtype(_DTYPES[code]).itemsize
    out.write(_HEADER.pack(_MAGIC, 1, code, count, count + 1))
    for chunk in _read_back(lengths, "<i4"):
        out.write(chunk.tobytes())
    tokens = 0
    for chunk in _read_back(lengths, "<i4"):
        ends = tokens + chunk.cumsum(dtype=np.int64)
        out.write(((ends - chunk) * itemsize).astype("<i8").tobytes())
        tokens = ends[-1]
    for first in range(0, count + 1, LIMITS.megatron_index_chunk):
        out.write(
            np.arange(first, min(first + LIMITS.megatron_index_chunk, count + 1), dtype="<i8").tobytes()
        )


def _read_back(spool: IO[bytes], dtype: str) -> Iterator[np.ndarray]:
    spool.seek(0)
    while data := spool.read(LIMITS.megatron_index_chunk * np.dtype(dtype).itemsize):
        yield np.frombuffer(data, dtype)
