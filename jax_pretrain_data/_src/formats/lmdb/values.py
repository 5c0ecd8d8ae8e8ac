"""A stored value as a record. Its first bytes tell its encoding."""

import io
from typing import Any

from jax_pretrain_data._src.core.errors import BadContent, quoted
from jax_pretrain_data._src.formats.lmdb.msgpacks import is_msgpack, unpack
from jax_pretrain_data._src.formats.lmdb.pickles import unpickle
from jax_pretrain_data._src.storage.decoding import CannotDecompress, decompressed
from jax_pretrain_data._src.text.columns import Record, as_record
from jax_pretrain_data._src.text.limits import (
    MAX_RECORD_BYTES,
    TOO_DEEP,
    TOO_LARGE,
    check_nesting,
    parse_json,
)

# Most values are not compressed, and would take several times as long through `decompressed`.
_COMPRESSED_STARTS = (b"\x1f\x8b", b"\x28\xb5", b"\xfd7", b"BZ", b"\x04\x22")
_PIECE = 1 << 16


def decode(value: bytes) -> Record | BadContent:
    return decode_with_size(value)[0]


def decode_with_size(value: bytes) -> tuple[Record | BadContent, int]:
    """The record, and how many bytes it was parsed from."""
    try:
        if value.startswith(_COMPRESSED_STARTS):
            value = _decompress(value)
        if len(value) > MAX_RECORD_BYTES:
            raise BadContent(f"{TOO_LARGE}. Split it.")
        parsed = _parse(value)
        check_nesting(parsed, most_items=16 * len(value) + 100_000)
    except BadContent as problem:
        return problem.with_traceback(None), 0
    if isinstance(parsed, dict) and not all(isinstance(name, str) for name in parsed):
        return BadContent(f"its columns are {quoted(list(parsed))}, but their names must be strings."), 0
    return as_record(parsed), len(value)


def _decompress(value: bytes) -> bytes:
    """It stops just past the limit on a record."""
    stream, plain = decompressed(io.BytesIO(value)), io.BytesIO()
    try:
        while plain.tell() <= MAX_RECORD_BYTES and (piece := stream.read(_PIECE)):
            plain.write(piece)
    except CannotDecompress as error:
        raise BadContent(
            f"its compressed data is cut off or damaged ({error}). Write the record again."
        ) from None
    return plain.getvalue()


def _parse(value: bytes) -> Any:
    if value.startswith((b"\x80", b"(", b"}")) and len(value) > 1:  # alone, 0x80 is an empty msgpack map
        return unpickle(value)
    try:
        return unpack(value) if is_msgpack(value) else parse_json(value)
    except RecursionError:
        raise BadContent(f"{TOO_DEEP}. Flatten it.") from None
    except ValueError:
        raise BadContent(
            f"its value, {quoted(value[:40])}, is not valid JSON, msgpack or pickle. Write the record again."
        ) from None
