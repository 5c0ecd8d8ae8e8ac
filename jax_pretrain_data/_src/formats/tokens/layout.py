"""Where the ids lie in a token file, and of what type they are."""

import re
import struct
from typing import Literal, NamedTuple

import numpy as np

from jax_pretrain_data._src.formats import ext
from jax_pretrain_data._src.formats.tokens import npy, suspects

IdType = Literal["uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64"]

_LLM_C_HEADER = 1024
_LLM_C_TYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}  # by magic number and version
_LLM_C_EVALUATION = 20240522
_LIT_GPT_MAGIC, _LIT_GPT_HEADER = b"LITPKDS", struct.Struct("<7xQBQ")  # version, type code, count
_LIT_GPT_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_SAMPLES = 4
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


def numpy_header(file: ext.File, head: bytes) -> npy.Header:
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
    dtype, shape, _, offset = numpy_header(file, head)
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
        header = numpy_header(mask, head)
        stored = mask.size - header.size if header.dtype.itemsize == 1 else -1
    if stored != count:
        raise ext.DataError(
            f"{mask.path}: it does not hold one byte for each of the {count:,} tokens of {tokens.path}. "
            "Check `dtype` and how the files pair, or else copy both again."
        )
