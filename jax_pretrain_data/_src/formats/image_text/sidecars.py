"""The files beside a TSV: `.lineidx` and `.lineidx.8b` say where lines start, `.linelist` which to use."""

import array
import codecs
import re

import numpy as np

from jax_pretrain_data._src.core.errors import DataError, quoted
from jax_pretrain_data._src.storage.decoding import open_text
from jax_pretrain_data._src.storage.file import File
from jax_pretrain_data._src.storage.filesystem import FileSystem
from jax_pretrain_data._src.text.limits import MAX_RECORD_BYTES

SUFFIXES = (".lineidx", ".lineidx.8b", ".linelist", ".chunks")

_SAMPLED_LINES = 32
_BLANK = b" \t\r\n" + codecs.BOM_UTF8
_LONGEST_NUMBER = 64  # characters, with white space


def sidecar(files: FileSystem, tsv: File, suffix: str) -> File | None:
    stem = re.sub(r"(\.tsv)?(\.[^./]*)?$", "", tsv.path, count=1, flags=re.IGNORECASE)
    return files.as_listed().file(stem + suffix)


def read_numbers(file: File) -> np.ndarray:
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


def listed_rows(linelist: File, count: int) -> np.ndarray | None:
    """The rows that a `.linelist` keeps, in stored order, repeats included. An empty list keeps all."""
    rows = np.sort(read_numbers(linelist))
    if len(rows) and rows[-1] >= count:
        raise DataError(
            f"{linelist.path}: it lists row {rows[-1]}, but its TSV has {count:,} rows, which count from 0. "
            "Write the list again, or delete it."
        )
    return rows if len(rows) else None


def stored_offsets(index: File, tsv: File) -> np.ndarray | None:
    """Where each line starts according to `index`, or None if a few spot checks show it to be stale."""
    if index.name.endswith(".8b"):
        starts = (
            np.frombuffer(index.read(0, index.size), "<i8") if index.size % 8 == 0 else np.zeros(0, np.int64)
        )
    else:
        try:
            starts = read_numbers(index)
        except DataError:
            return None
    if not len(starts) or starts[0] != 0 or starts.min() < 0 or starts.max() >= tsv.size:
        return None
    sizes = np.diff(starts, append=tsv.size)
    if sizes.min() <= 0 or sizes.max() > MAX_RECORD_BYTES:
        return None
    spread = np.arange(_SAMPLED_LINES) * (len(starts) - 1) // (_SAMPLED_LINES - 1)
    sample = np.unique([*spread, sizes.argmin()])  # The shortest line may be blank, and so no row.
    earlier = (sample > 0).astype(np.int64)
    sizes = sizes[sample] + earlier
    pieces = np.split(tsv.read_ranges(starts[sample] - earlier, sizes), sizes.cumsum()[:-1])
    for row, piece in zip(sample.tolist(), map(np.ndarray.tobytes, pieces), strict=True):
        if b"\0" in piece or not is_one_line(piece, is_first=row == 0, is_last=row == len(starts) - 1):
            return None
    return starts


def is_one_line(piece: bytes, *, is_first: bool, is_last: bool) -> bool:
    """Whether `piece` is one whole row. Unless that is the first, it starts with the byte before the row."""
    if not (is_first or piece.startswith((b"\n", b"\r"))) or not (is_last or piece.endswith((b"\n", b"\r"))):
        return False
    start, end = int(not is_first), len(piece)
    while end > start and piece[end - 1] in _BLANK:  # `rstrip` would copy the line.
        end -= 1
    return end > start and piece.find(b"\n", start, end) < 0 and piece.find(b"\r", start, end) < 0
