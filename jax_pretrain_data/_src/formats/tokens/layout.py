"""The layout of a token file: the type of its ids, where they start, and where its documents end.

A header or a side file gives the type, or else the user does and `suspects.py` checks it. The functions
`ends_*` give the documents' ends as ascending counts of tokens, a chunk at a time.
"""

import csv
import itertools
import re
import struct
from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np

from jax_pretrain_data._src.formats import ext, npy
from jax_pretrain_data._src.formats.tokens import suspects

IdType = Literal["uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64"]

_LLM_C_HEADER = 1024
_LLM_C_TYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}  # by magic number and version
_LLM_C_EVALUATION = 20240522
_LIT_GPT_MAGIC, _LIT_GPT_HEADER = b"LITPKDS", struct.Struct("<7xQBQ")  # version, type code, count
_LIT_GPT_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_SAMPLES = 4
_CHUNK = 1 << 20  # tokens, or bytes of a side file
_LINES_AT_ONCE, _LONGEST_LINE = 1 << 14, 1 << 17
_TEXT = re.compile(rb"[\t\r\n -~]{64,}")


class Layout(NamedTuple):
    dtype: np.dtype
    offset: int
    count: int  # type: ignore[assignment]
    row: int | None = None  # the tokens in each row of a table


def read_layout(file: ext.File, metadata: ext.File | None, stated: IdType | None) -> Layout:
    """From the file's header, from datatrove's `metadata`, or else from the `stated` type."""
    head = file.read(0, min(file.size, npy.LONGEST_HEADER))
    if head.startswith(npy.MAGIC) or b"{'descr': " in head[:32]:  # Damage must not make ids of a header.
        layout = _of_numpy(file, head)
    elif int.from_bytes(head[:4], "little") in (_LLM_C_EVALUATION, *(magic for magic, _ in _LLM_C_TYPES)):
        layout = _of_llm_c(file, head)
    elif head.startswith(_LIT_GPT_MAGIC):
        layout = _of_lit_gpt(file, head)
    else:
        ext.refuse_other_kind(file, "tokens", head=head)
        layout = (metadata and _of_datatrove(file, metadata)) or _without_header(file, head, stated)
    if stated and np.dtype(stated).itemsize != layout.dtype.itemsize:
        raise ext.ConfigError(
            f"dtype: it is {stated}, but {file.path} says that it holds {layout.dtype.name}. Remove it."
        )
    return layout


def _numpy_header(file: ext.File, head: bytes) -> npy.Header:
    try:
        header = npy.read_header(head, file.size)
    except ext.BadContent as problem:
        raise ext.DataError(f"{file.path}: {problem}") from None
    is_transposed = header.is_by_column and len(header.shape) == 2 and min(header.shape) > 1
    if len(header.shape) not in (1, 2) or is_transposed:
        order = " in Fortran's order" if header.is_by_column else ""
        raise ext.DataError(
            f"{file.path}: its array has the shape {header.shape}{order}, but must be one list, or a table "
            "in C's order. Save `numpy.ascontiguousarray` of such an array."
        )
    return header


def _of_numpy(file: ext.File, head: bytes) -> Layout:
    dtype, shape, _, offset = _numpy_header(file, head)
    if dtype.kind == "b":
        raise looks_like_mask(file)
    if dtype.kind not in "iu" or dtype.byteorder == ">":
        raise ext.DataError(
            f"{file.path}: it holds {ext.quoted(dtype.str)}, but token ids are little-endian integers. Save "
            "it again with `astype('<i4')`."
        )
    return Layout(
        dtype, offset, (file.size - offset) // dtype.itemsize, shape[1] if len(shape) == 2 else None
    )


def _of_llm_c(file: ext.File, head: bytes) -> Layout:
    magic, version, count = struct.unpack_from("<III", head.ljust(12, b"\0"))
    if magic == _LLM_C_EVALUATION:
        raise ext.DataError(
            f"{file.path}: it holds llm.c's multiple-choice questions, not a corpus. Leave it out."
        )
    if (magic, version) not in _LLM_C_TYPES:
        raise ext.DataError(
            f"{file.path}: its llm.c header has the unknown version {version}. Write it again."
        )
    dtype = np.dtype(_LLM_C_TYPES[magic, version])
    _check_size(file, _LLM_C_HEADER + count * dtype.itemsize, "its header")
    return Layout(dtype, _LLM_C_HEADER, count)


def _of_lit_gpt(file: ext.File, head: bytes) -> Layout:
    version, code, count = _LIT_GPT_HEADER.unpack_from(head.ljust(_LIT_GPT_HEADER.size, b"\0"))
    if version != 1 or code not in _LIT_GPT_TYPES:
        raise ext.DataError(
            f"{file.path}: its LitGPT header has version {version} and the type code {code}, but only "
            "integers of version 1 are read. Write it again."
        )
    dtype = np.dtype(_LIT_GPT_TYPES[code])
    _check_size(file, _LIT_GPT_HEADER.size + count * dtype.itemsize, "its header")
    return Layout(dtype, _LIT_GPT_HEADER.size, count)


def _of_datatrove(file: ext.File, metadata: ext.File) -> Layout | None:
    """Its lines are `<tokenizer>|<bytes a token>` and the count. Early versions wrote no width."""
    with ext.open_text(metadata) as text:
        first, count = text.stream.readline(4096).strip(), text.stream.readline(4096).strip()
    if "|" not in first:
        return None
    width = first.rpartition("|")[2]
    if width not in ("2", "4") or not (count.isascii() and count.isdigit()):
        raise ext.DataError(f"{metadata.path}: it is not what datatrove writes. Copy or write it again.")
    _check_size(file, int(count) * int(width), metadata.path)
    return Layout(np.dtype(f"<u{width}"), 0, int(count))


def _check_size(file: ext.File, size: int, witness: str) -> None:
    if file.size != size:
        raise ext.DataError(
            f"{file.path}: it has {file.size:,} bytes, but {witness} calls for {size:,}, so it is cut off or "
            "from another version. Copy or write it again."
        )


def _without_header(file: ext.File, head: bytes, stated: IdType | None) -> Layout:
    sample = _sample(file)
    if max(sample, default=0) == 1 and b"\1" * 8 in sample:
        raise looks_like_mask(file)
    if stated is None:
        raise ext.ConfigError(
            f"dtype: nothing records the type of the ids in {file.path}, so this key is required. Writers "
            "take uint16 for a vocabulary of up to 65,536, such as GPT-2's, and uint32 for a larger one."
        )
    dtype = np.dtype(stated)
    if dtype.itemsize > 1 and _TEXT.fullmatch(sample):
        raise ext.DataError(f"{file.path}: this is text, not token ids. Leave it out, or set `format: text`.")
    if file.size % dtype.itemsize:
        raise ext.DataError(
            f"{file.path}: its {file.size:,} bytes are not whole {stated} ids. Check `dtype`, or else copy "
            "the file again."
        )
    suspects.check_content(file, head, sample, dtype)
    suspects.check_dtype(sample, dtype, file.path)
    return Layout(dtype, 0, file.size // dtype.itemsize)


def _sample(file: ext.File) -> bytes:
    """Some bytes from across the file, in runs that start and end where an id of any type would."""
    if file.size <= suspects.SAMPLE_BYTES:
        return file.read(0, file.size)
    size = suspects.SAMPLE_BYTES // _SAMPLES
    offsets = np.arange(_SAMPLES) * (file.size - size) // (_SAMPLES - 1) // 8 * 8
    return file.read_ranges(offsets, np.full(_SAMPLES, size)).tobytes()


def looks_like_mask(file: ext.File) -> ext.DataError:
    return ext.DataError(
        f"{file.path}: this is a label mask, not token ids. Name it in `mask_path`, or narrow `path` to "
        "leave it out."
    )


def check_mask(mask: ext.File, tokens: ext.File, count: int) -> None:
    head, stored = mask.read(0, min(mask.size, npy.LONGEST_HEADER)), mask.size
    if head.startswith(npy.MAGIC):
        header = _numpy_header(mask, head)
        stored = mask.size - header.size if header.dtype.itemsize == 1 else -1
    if stored != count:
        raise ext.DataError(
            f"{mask.path}: it does not hold one byte for each of the {count:,} tokens of {tokens.path}. "
            "Check `dtype` and how the files pair, or else copy both again."
        )


def ends_in_side_file(side: ext.File, tokens: ext.File, layout: Layout) -> Iterator[np.ndarray]:
    last = 0
    for ends in _ends_of_datatrove(side) if side.name.endswith(".index") else _ends_of_dolma(side):
        if np.diff(ends, prepend=last).min() < 0 or ends.min() < 0:
            raise _damaged(side, "its documents are out of order")
        if (last := int(ends[-1])) <= layout.count:
            yield ends
    # Dolma leaves a file that got no document at the size that it reserved.
    is_unused = last == 0 and not any(tokens.read(layout.offset, min(_CHUNK, tokens.size - layout.offset)))
    if side.name.endswith(".csv.gz") and _ends_in_unfinished_document(tokens, layout, last):
        yield np.array([layout.count])
    elif last != layout.count and not is_unused:
        raise ext.DataError(
            f"{side.path}: its documents end at token {last:,}, but {tokens.path} holds {layout.count:,} "
            f"{layout.dtype.name} ids. Check `dtype`, or else copy both files again. Without this file, "
            "`ends_with` can bound the documents."
        )


def _ends_in_unfinished_document(tokens: ext.File, layout: Layout, last: int) -> bool:
    """OLMo-core lists no tokens after the last end token. A wrong `dtype` would give a multiple of `last`."""
    if not (last and 0 < layout.count - last <= _CHUNK and layout.count % last):
        return False
    start = layout.offset + (last - 1) * layout.dtype.itemsize
    ids = np.frombuffer(tokens.read(start, tokens.size - start), layout.dtype)
    return ids[0] not in ids[1:]


def _ends_of_datatrove(index: ext.File) -> Iterator[np.ndarray]:
    if index.size % 8:
        raise _damaged(index, "it does not hold whole 8-byte numbers")
    for offset in range(0, index.size, _CHUNK):
        yield np.frombuffer(index.read(offset, min(_CHUNK, index.size - offset)), "<i8")


def _ends_of_dolma(side: ext.File) -> Iterator[np.ndarray]:
    """Reads Dolma's CSV, in which each row starts with a document's start and end."""
    with ext.open_text(side) as text:
        rows, last = csv.reader(iter(lambda: text.stream.readline(_LONGEST_LINE), "")), 0
        spans = ((int(row[0]), int(row[1])) for row in rows if row)
        while True:
            try:
                starts, ends = (
                    np.array(list(itertools.islice(spans, _LINES_AT_ONCE)), np.int64).reshape(-1, 2).T
                )
            except ext.DataError:
                raise
            except (ValueError, IndexError, OverflowError, csv.Error):
                raise _damaged(
                    side, f"line {rows.line_num} does not start with two counts of tokens"
                ) from None
            if not len(ends):
                return
            if (starts != np.append(last, ends[:-1])).any():
                raise _damaged(side, "a document does not start where the one before it ends")
            last = ends[-1]
            yield ends


def _damaged(side: ext.File, reason: str) -> ext.DataError:
    return ext.DataError(f"{side.path}: it is cut off or damaged ({reason}). Copy or write it again.")


def ends_of_rows(layout: Layout) -> Iterator[np.ndarray]:
    """A flat file is one row."""
    row = layout.row or layout.count
    for first in range(row, layout.count + 1, row * _CHUNK) if layout.count else ():
        yield np.arange(first, min(first + row * _CHUNK, layout.count + 1), row)


def ends_by_separator(file: ext.File, layout: Layout, key: str, separator: int) -> Iterator[np.ndarray]:
    """`key` is `ends_with` or `starts_with`. Tokens before the first or after the last are a record too."""
    row, width, is_found = layout.row or layout.count, layout.dtype.itemsize, False
    with file.open() as stream:
        stream.seek(layout.offset)
        for first in range(0, layout.count, _CHUNK):
            ids = np.frombuffer(stream.read(width * min(_CHUNK, layout.count - first)), layout.dtype)
            found = np.flatnonzero(ids == separator) + first
            is_found |= bool(len(found))
            if key == "starts_with":  # A separator that starts a row ends nothing.
                found = found[found % row > 0] - 1
            row_ends = np.arange(first // row * row + row, first + len(ids) + 1, row)
            yield np.union1d(found + 1, row_ends)
    if layout.count and not is_found:
        raise ext.ConfigError(
            f"{key}: the id {separator} is nowhere among the {layout.count:,} {layout.dtype.name} ids of "
            f"{file.path}. Check it and `dtype`, or remove it to take each file as one record."
        )
