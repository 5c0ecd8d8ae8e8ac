"""Writes a Megatron corpus from a stream of documents, in bounded memory."""

import os
import tempfile
from collections.abc import Iterable, Iterator
from typing import IO

import numpy as np
import numpy.typing as npt

from jax_pretrain_data._src.core.errors import ConfigError, DataError, already_exists, quoted
from jax_pretrain_data._src.formats.megatron.corpus import DTYPES, HEADER, MAGIC, prefix_of
from jax_pretrain_data._src.storage.filesystem import FileSystem

_NARROW, _WIDE = 8, 4  # the type codes of uint16 and int32
_CHUNK = 1 << 20  # values


def write_corpus(files: FileSystem, path: str, documents: Iterable[npt.ArrayLike], overwrite: bool) -> None:
    prefix = prefix_of(path)
    if not os.path.basename(prefix) or "\0" in prefix:
        raise ConfigError(f"prefix: {quoted(path)} lacks a name for the files. Add one, as in data/web.")
    _check_free(files, prefix, overwrite)
    scratch = None if "://" in prefix else os.path.dirname(os.path.abspath(prefix))
    # The index is published last, since readers find a corpus by it.
    with (
        files._write(prefix + ".idx") as index,
        files._write(prefix + ".bin") as tokens,
        tempfile.TemporaryFile(dir=scratch) as lengths,
        tempfile.TemporaryFile(dir=scratch) as narrow,
    ):
        code = _write_tokens(_joined(documents, prefix), tokens, lengths, narrow)
        _write_index(lengths, code, index)
        tokens.flush()
        index.flush()
        _check_free(files, prefix, overwrite)
        if files.file(prefix + ".idx"):
            with files._write(prefix + ".idx"):  # Emptied, the old index can never describe the new tokens.
                pass


def _check_free(files: FileSystem, prefix: str, overwrite: bool) -> None:
    if not overwrite and (file := files.file(prefix + ".idx") or files.file(prefix + ".bin")):
        raise already_exists(file.path)


def _joined(documents: Iterable[npt.ArrayLike], prefix: str) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Runs of checked documents: their ids joined, and their lengths."""
    run: list[np.ndarray] = []
    first = size = total = 0
    for document in documents:
        run.append(_ids(document, f"{prefix}: document {first + len(run)}"))
        size += len(run[-1]) + 16  # An array costs memory even if it is empty.
        total += len(run[-1])
        if size >= _CHUNK:
            yield _join(run, prefix, first)
            run, first, size = [], first + len(run), 0
    if not total:
        raise DataError(f"{prefix}: the documents hold no tokens, and Megatron cannot open an empty corpus.")
    if run:
        yield _join(run, prefix, first)


def _ids(document: npt.ArrayLike, name: str) -> np.ndarray:
    try:
        ids = np.asarray(document)
    except ValueError:  # ragged
        ids = np.asarray(None)
    if ids.ndim != 1 or len(ids) >= 2**31 or (len(ids) and ids.dtype.kind not in "iu"):
        raise DataError(
            f"{name} is {quoted(document)}, but a document is a flat array of under 2**31 integer ids. "
            "Tokenise it first."
        )
    return ids.astype(np.int64)  # a copy, since the caller may reuse its array


def _join(run: list[np.ndarray], prefix: str, first: int) -> tuple[np.ndarray, np.ndarray]:
    ids, lengths = np.concatenate(run), np.array([len(ids) for ids in run], "<i4")
    if len(ids) and (ids.min() < 0 or ids.max() >= 2**31):
        at = np.argmax((ids < 0) | (ids >= 2**31))
        raise DataError(
            f"{prefix}: document {first + lengths.cumsum().searchsorted(at, side='right')} holds {ids[at]}, "
            "but token ids lie in [0, 2**31). Pass the ids, not labels."
        )
    return ids, lengths


def _write_tokens(
    runs: Iterable[tuple[np.ndarray, np.ndarray]], out: IO[bytes], lengths: IO[bytes], narrow: IO[bytes]
) -> int:
    """Returns the type code. Ids wait in `narrow` for as long as it is open whether they all fit it."""
    code = _NARROW
    for ids, run_lengths in runs:
        if code == _NARROW and ids.max(initial=0) >= 2**16:
            code = _WIDE
            for chunk in _read_back(narrow, DTYPES[_NARROW]):
                out.write(chunk.astype(DTYPES[_WIDE]).tobytes())
            narrow.truncate(0)
        (narrow if code == _NARROW else out).write(ids.astype(DTYPES[code]).tobytes())
        lengths.write(run_lengths.tobytes())
    for chunk in _read_back(narrow, DTYPES[_NARROW]):
        out.write(chunk.tobytes())
    return code


def _write_index(lengths: IO[bytes], code: int, out: IO[bytes]) -> None:
    count, itemsize = lengths.tell() // 4, np.dtype(DTYPES[code]).itemsize
    out.write(HEADER.pack(MAGIC, 1, code, count, count + 1))
    for chunk in _read_back(lengths, "<i4"):
        out.write(chunk.tobytes())
    tokens = 0
    for chunk in _read_back(lengths, "<i4"):
        ends = tokens + chunk.cumsum(dtype=np.int64)
        out.write(((ends - chunk) * itemsize).astype("<i8").tobytes())
        tokens = ends[-1]
    for first in range(0, count + 1, _CHUNK):
        out.write(np.arange(first, min(first + _CHUNK, count + 1), dtype="<i8").tobytes())


def _read_back(spool: IO[bytes], dtype: str) -> Iterator[np.ndarray]:
    spool.seek(0)
    while data := spool.read(_CHUNK * np.dtype(dtype).itemsize):
        yield np.frombuffer(data, dtype)
