"""One TSV file's rows, read by byte range through an index of its lines."""

import hashlib
import io
import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, Self

import numpy as np

from jax_pretrain_data._src.core.errors import DataError, logger
from jax_pretrain_data._src.core.progress import progress
from jax_pretrain_data._src.corpus.context import Context
from jax_pretrain_data._src.corpus.manifest import hash_files
from jax_pretrain_data._src.corpus.records import Location
from jax_pretrain_data._src.derived import EntryWriter
from jax_pretrain_data._src.formats.image_text import sidecars
from jax_pretrain_data._src.formats.lines import is_plain_utf8
from jax_pretrain_data._src.storage.decoding import open_text
from jax_pretrain_data._src.storage.file import File, digest
from jax_pretrain_data._src.storage.filesystem import FileSystem
from jax_pretrain_data._src.text.limits import MAX_RECORD_BYTES

_ALWAYS_SCANNED = 8 << 20  # bytes, below which scanning a file is about as quick as checking its index
_CHUNK = 4 << 20
_BLANK = re.compile(rb"(?:\xef\xbb\xbf)?[ \t\r\n]*+")


class TsvFiles(NamedTuple):
    tsv: File
    indexes: list[File]
    linelist: File | None

    @classmethod
    def around(cls, tsv: File, files: FileSystem) -> Self:
        suffixes = (".lineidx.8b", ".lineidx") if tsv.size > _ALWAYS_SCANNED else ()
        indexes = filter(None, (sidecars.sidecar(files, tsv, suffix) for suffix in suffixes))
        return cls(tsv, list(indexes), sidecars.sidecar(files, tsv, ".linelist"))

    @property
    def all(self) -> list[File]:
        return [self.tsv, *self.indexes, *filter(None, [self.linelist])]


class Tsv:
    """A row is a line that is not blank. With a `.linelist`, only the rows that it lists can be seen."""

    def __init__(self, stored: TsvFiles, context: Context) -> None:
        file, self._indexes, linelist = stored
        self.file = file
        hash_files([] if self._indexes else [file], context)  # Without an index it is read whole.
        key = [one.cache_key for one in (file, *self._indexes)]
        self._entry = context.cache.entry("lines", key, self._build, of=file.path)
        notes = self._entry.notes
        # The cache holds a plain copy of a file that is compressed or not UTF-8.
        self._bytes = self._entry if notes["copied"] else file
        self._count, self._index = notes["rows"], notes["index"]
        self._listed = sidecars.listed_rows(linelist, self._count) if linelist else None

    def __len__(self) -> int:
        return self._count if self._listed is None else len(self._listed)

    @property
    def identity(self) -> str:
        listed = None if self._listed is None else hashlib.blake2b(self._listed.tobytes()).hexdigest()
        return digest(self.file.identity, listed)

    @property
    def listed(self) -> np.ndarray | None:
        return self._listed

    def locate(self, visible: int) -> Location:
        row = visible if self._listed is None else int(self._listed[visible])
        return Location(
            self.file.path,
            row,
            row + 1 if self._index else int(self._entry.take("lines", np.array([row]))[0]),
        )

    def read(self, visible: np.ndarray) -> Iterator[bytes]:
        """The rows' lines with any white space around them, fetched at once but copied one at a time."""
        rows = visible if self._listed is None else self._listed[visible]
        firsts, ends = self._entry.take("bounds", np.append(rows, rows + 1)).reshape(2, -1)
        starts = np.maximum(firsts - 1, 0)  # The byte before shows that a line starts here.
        sizes = ends - starts
        return self._split(self._bytes.read_ranges(starts, sizes), rows.tolist(), sizes.tolist())

    def _split(self, joined: np.ndarray, rows: list[int], sizes: list[int]) -> Iterator[bytes]:
        end = 0
        for row, size in zip(rows, sizes, strict=True):
            line, end = joined[end : end + size].tobytes(), end + size
            if self._index and not sidecars.is_one_line(
                line, is_first=row == 0, is_last=row == self._count - 1
            ):
                # Never masked: the rows after this one may be numbered wrongly.
                raise DataError(
                    f"{self.file.path} line {row + 1}: {self._index} does not give this line's place, so "
                    "it is stale. Delete it, and an index is built in the cache."
                )
            yield line

    def _build(self, writer: EntryWriter) -> dict[str, object]:
        for index in self._indexes:
            if (starts := sidecars.stored_offsets(index, self.file)) is not None:
                writer.append_to_table("bounds", np.append(starts, self.file.size))
                return {"rows": len(starts), "index": index.name, "copied": False}
            logger.warning("%s does not match its TSV, so it is not used.", index.path)
        copied = not is_plain_utf8(self.file)
        with progress(f"Indexing {self.file.name}", self.file.size) as report:
            chunks = self._copied_chunks(writer, report) if copied else self._stored_chunks(report)
            return {"rows": self._index_lines(chunks, writer), "index": None, "copied": copied}

    def _stored_chunks(self, report: Callable[[int], None]) -> Iterator[bytes]:
        with self.file.open() as stream:
            while chunk := stream.read(_CHUNK):
                report(stream.tell())
                yield chunk

    def _copied_chunks(self, writer: EntryWriter, report: Callable[[int], None]) -> Iterator[bytes]:
        with open_text(self.file) as text:
            while chunk := text.stream.read(_CHUNK).encode(errors="surrogateescape"):
                report(text.stored_bytes_read())
                writer.write(chunk)
                yield chunk

    def _index_lines(self, chunks: Iterable[bytes], writer: EntryWriter) -> int:
        """Stores where each row starts and its line number, and returns the number of rows."""
        rows = offset = number = 0
        for lines in self._lines_of(chunks):
            starts, numbers = [], []
            for line in lines:
                number += 1
                if not _BLANK.fullmatch(line):
                    starts.append(offset)
                    numbers.append(number)
                offset += len(line)
            writer.append_to_table("bounds", np.array(starts, np.int64))
            writer.append_to_table("lines", np.array(numbers, np.int64))
            rows += len(starts)
        writer.append_to_table("bounds", np.array([offset], np.int64))
        return rows

    def _lines_of(self, chunks: Iterable[bytes]) -> Iterator[list[bytes]]:
        """Whole lines with their ends, a chunk's worth at a time."""
        rest = bytearray()
        for chunk in chunks:
            if len(rest) > MAX_RECORD_BYTES:
                raise DataError(
                    f"{self.file.path}: a line is longer than the limit of {MAX_RECORD_BYTES >> 20} MiB. "
                    "Check the file's format and line ends."
                )
            rest += chunk
            if b"\n" in chunk or b"\r" in chunk:
                text = bytes(rest)
                # `readlines` is much faster, but knows only one kind of line end.
                *lines, last = (
                    text.splitlines(keepends=True) if b"\r" in text else io.BytesIO(text).readlines()
                )
                rest = bytearray(last)
                yield lines
        yield bytes(rest).splitlines(keepends=True) or [b""]
