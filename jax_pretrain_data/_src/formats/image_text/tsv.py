"""One TSV file's rows, read by byte range through an index of its lines.

The index is in the cache. It is copied from a `.lineidx` or `.lineidx.8b` beside the file if that passes spot
checks, and otherwise made by a scan. A `.linelist` beside the file names the rows to use.
"""

import array
import codecs
import hashlib
import io
import re
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from jax_pretrain_data._src.core.compiling import kernel
from jax_pretrain_data._src.core.errors import DataError, logger, quoted
from jax_pretrain_data._src.core.limits import LIMITS
from jax_pretrain_data._src.core.progress import progress
from jax_pretrain_data._src.core.ranges import find
from jax_pretrain_data._src.corpus.context import Context
from jax_pretrain_data._src.corpus.manifest import hash_files
from jax_pretrain_data._src.corpus.shards import Location
from jax_pretrain_data._src.derived import EntryWriter
from jax_pretrain_data._src.formats.lines import is_plain_utf8
from jax_pretrain_data._src.storage.decoding import open_text
from jax_pretrain_data._src.storage.file import File, digest
from jax_pretrain_data._src.storage.filesystem import FileSystem
from jax_pretrain_data._src.text.limits import MAX_RECORD_BYTES

SIDE_SUFFIXES = (".lineidx", ".lineidx.8b", ".linelist", ".chunks")
_BLANK_LINE = re.compile(rb"(?:\xef\xbb\xbf)?[ \t\r\n]*+")
_BLANK_BYTES, _LINE_ENDS = tuple(b" \t\r\n" + codecs.BOM_UTF8), tuple(b"\r\n")
_LONGEST_NUMBER = 64  # characters, with white space


class Tsv:
    """A *row* is a line that is not blank. The records are the rows that a `.linelist` names, or else all.

    Making one only looks for the side files. Call `open` before anything else.
    """

    def __init__(self, file: File, context: Context) -> None:
        self.file, self._context = file, context
        suffixes = (".lineidx.8b", ".lineidx") if file.size > LIMITS.tsv_always_scanned else ()
        self._indexes = list(filter(None, (side_file(context.files, file, suffix) for suffix in suffixes)))
        self.linelist = side_file(context.files, file, ".linelist")
        self.files = [file, *self._indexes, *filter(None, [self.linelist])]

    def open(self) -> None:
        hash_files([] if self._indexes else [self.file], self._context)  # Without an index it is read whole.
        key = [file.cache_key for file in (self.file, *self._indexes)]
        self._entry = self._context.cache.entry("lines", key, self._build, of=self.file.path)
        notes = self._entry.notes
        # The cache holds a plain copy of a file that is compressed or not UTF-8.
        self._bytes = self._entry if notes["copied"] else self.file
        self._row_count, self._index_name = notes["rows"], notes["index"]
        self.listed_rows = _listed_rows(self.linelist, self._row_count) if self.linelist else None

    @property
    def count(self) -> int:
        return self._row_count if self.listed_rows is None else len(self.listed_rows)

    @property
    def identity(self) -> str:
        listed = None if self.listed_rows is None else hashlib.blake2b(self.listed_rows.tobytes()).hexdigest()
        return digest(self.file.identity, listed)

    def locate(self, record: int) -> Location:
        row = record if self.listed_rows is None else int(self.listed_rows[record])
        line = row + 1 if self._index_name else int(self._entry.take("lines", np.array([row]))[0])
        return Location(self.file.path, row, line)

    def read(self, records: np.ndarray) -> Iterator[np.ndarray]:
        """The records' lines with any white space around them, as uint8 views of one buffer."""
        rows = records if self.listed_rows is None else self.listed_rows[records]
        firsts, ends = self._entry.take("bounds", np.append(rows, rows + 1)).reshape(2, -1)
        starts = np.maximum(firsts - 1, 0)  # The byte before shows that a line starts here.
        sizes = ends - starts
        return self._split(self._bytes.read_ranges(starts, sizes), rows.tolist(), sizes.tolist())

    def _split(self, joined: np.ndarray, rows: list[int], sizes: list[int]) -> Iterator[np.ndarray]:
        end = 0
        for row, size in zip(rows, sizes, strict=True):
            line, end = joined[end : end + size], end + size
            if self._index_name and not _is_one_line(
                line, is_first=row == 0, is_last=row == self._row_count - 1
            ):
                # Never masked: the rows after this one may be numbered wrongly.
                raise DataError(
                    f"{self.file.path} line {row + 1}: {self._index_name} does not give this line's place, "
                    "so it is stale. Delete it, and an index is built in the cache."
                )
            yield line

    def _build(self, writer: EntryWriter) -> dict[str, object]:
        for index in self._indexes:
            if (starts := _stored_offsets(index, self.file)) is not None:
                writer.append_paged("bounds", np.append(starts, self.file.size))
                return {"rows": len(starts), "index": index.name, "copied": False}
            logger.warning("%s does not match its TSV, so it is not used.", index.path)
        copied = not is_plain_utf8(self.file)
        with progress(f"Indexing {self.file.name}", self.file.size) as report:
            chunks = self._copied_chunks(writer, report) if copied else self._stored_chunks(report)
            return {"rows": self._index_lines(chunks, writer), "index": None, "copied": copied}

    def _stored_chunks(self, report: Callable[[int], None]) -> Iterator[bytes]:
        with self.file.open() as stream:
            while chunk := stream.read(LIMITS.tsv_chunk):
                report(stream.tell())
                yield chunk

    def _copied_chunks(self, writer: EntryWriter, report: Callable[[int], None]) -> Iterator[bytes]:
        with open_text(self.file) as text:
            while chunk := text.stream.read(LIMITS.tsv_chunk).encode(errors="surrogateescape"):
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
                if not _BLANK_LINE.fullmatch(line):
                    starts.append(offset)
                    numbers.append(number)
                offset += len(line)
            writer.append_paged("bounds", np.array(starts, np.int64))
            writer.append_paged("lines", np.array(numbers, np.int64))
            rows += len(starts)
        writer.append_paged("bounds", np.array([offset], np.int64))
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


def side_file(files: FileSystem, tsv: File, suffix: str) -> File | None:
    stem = re.sub(r"(\.tsv)?(\.[^./]*)?$", "", tsv.path, count=1, flags=re.IGNORECASE)
    return files.as_listed().file(stem + suffix)


def _read_numbers(file: File) -> np.ndarray:
    """int64: the number on each line that is not blank."""
    numbers = array.array("q")
    with open_text(file) as text:
        for line, raw in enumerate(iter(lambda: text.stream.readline(_LONGEST_NUMBER), ""), 1):
            digits = raw.strip()
            if digits.isascii() and digits.isdigit() and len(digits) < 19 and len(raw) < _LONGEST_NUMBER:
                numbers.append(int(digits))
            elif digits:
                raise DataError(
                    f"{file.path} line {line}: got {quoted(digits)}, but each line must hold one whole "
                    "number, from 0. Repair the file."
                )
    return np.array(numbers, np.int64)


def _listed_rows(linelist: File, count: int) -> np.ndarray | None:
    """The rows that a `.linelist` keeps, in stored order, repeats included. An empty list keeps all."""
    rows = np.sort(_read_numbers(linelist))
    if len(rows) and rows[-1] >= count:
        raise DataError(
            f"{linelist.path}: it lists row {rows[-1]}, but its TSV has {count:,} rows, which count from 0. "
            "Write the list again, or delete it."
        )
    return rows if len(rows) else None


def _stored_offsets(index: File, tsv: File) -> np.ndarray | None:
    """Where each line starts according to `index`, or None if a few spot checks show it to be stale."""
    if index.name.endswith(".8b"):
        starts = (
            np.frombuffer(index.read(0, index.size), "<i8") if index.size % 8 == 0 else np.zeros(0, np.int64)
        )
    else:
        try:
            starts = _read_numbers(index)
        except DataError:
            return None
    if not len(starts) or starts[0] != 0 or starts.min() < 0 or starts.max() >= tsv.size:
        return None
    sizes = np.diff(starts, append=tsv.size)
    if sizes.min() <= 0 or sizes.max() > MAX_RECORD_BYTES:
        return None
    spread = np.arange(LIMITS.tsv_checked_lines) * (len(starts) - 1) // (LIMITS.tsv_checked_lines - 1)
    sample = np.unique([*spread, sizes.argmin()])  # The shortest line may be blank, and so no row.
    earlier = (sample > 0).astype(np.int64)
    sizes = sizes[sample] + earlier
    lines = np.split(tsv.read_ranges(starts[sample] - earlier, sizes), sizes.cumsum()[:-1])
    for row, line in zip(sample.tolist(), lines, strict=True):
        if not line.all() or not _is_one_line(line, is_first=row == 0, is_last=row == len(starts) - 1):
            return None
    return starts


@kernel
def _is_one_line(line: np.ndarray, is_first: bool, is_last: bool) -> bool:
    """Whether `line` is one whole row. Unless that is the first, it starts with the byte before the row."""
    if not len(line) or not (is_first or line[0] in _LINE_ENDS) or not (is_last or line[-1] in _LINE_ENDS):
        return False
    start, end = int(not is_first), len(line)
    while end > start and line[end - 1] in _BLANK_BYTES:
        end -= 1
    return end > start and max([find(line[:end], byte, start) for byte in _LINE_ENDS]) < 0
