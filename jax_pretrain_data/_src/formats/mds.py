"""`format: mds`: the shards of Mosaic's MDSWriter, and the `index.json` that lists them.

A shard holds a count, its records' offsets, its columns as JSON, and then the records. A record holds the
sizes of the values whose size varies, and then all its values. Plain shards are read in place, as ranges of
tokens if ids are their only column. Compressed ones are read only in order. A hash in the index is verified
by the first pass over its shard.
"""

import contextlib
import dataclasses
import functools
import hashlib
import io
import itertools
import json
import math
import os
import re
import struct
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from jax_pretrain_data._src.formats import ext
from jax_pretrain_data._src.formats.tokens import suspects
from jax_pretrain_data._src.formats.tokens.layout import IdType

_Decoder = Callable[[bytes], Any]  # raises `ValueError`, `LookupError` or `struct.error` for damage


class _Column(NamedTuple):
    name: str
    encoding: str
    size: int | None  # None if it varies


class _Listed(NamedTuple):
    """A shard's file, and what the index says of it."""

    file: ext.File
    codec: str | None
    plain_size: int
    record_count: int
    columns: tuple[_Column, ...]
    hashes: dict[str, str]  # of the file, by algorithm


class _Schema(NamedTuple):
    """How to read the shards that have the same columns."""

    decoders: dict[str, _Decoder]  # by the column's name in a record
    settings: list[Any]
    untyped_ids: str | None  # the column of ids, if only the key `dtype` states their type
    dtype: np.dtype | None  # the type of the ids, if they are the only column


@dataclasses.dataclass(frozen=True, kw_only=True)
class Mds(ext.Format):
    """Mosaic's MDS shards, compressed or not. `path` is the folder with their `index.json`.

    Attributes:
        dtype: The type of token ids stored as `bytes`, such as `uint16`.
    """

    dtype: IdType | None = None

    def shards(self, files: ext.FileSystem) -> Sequence[ext.Shard]:
        schemas: dict[tuple[_Column, ...], _Schema] = {}
        shards = []
        for listed in _find_shards(files, self.path):
            schema = schemas[listed.columns] = schemas.get(listed.columns) or self._schema(listed)
            kind = _Shard if listed.codec else _IdShard if schema.dtype else _PlainShard
            shards.append(kind(listed, schema))
        return shards

    def _schema(self, listed: _Listed) -> _Schema:
        stored_names = self.columns or {}
        our_names = {theirs: ours for ours, theirs in reversed(stored_names.items())}
        has_ids = "input_ids" in {*stored_names, *(column.name for column in listed.columns)}
        decoders, untyped_ids, dtype = {}, None, None
        for column in listed.columns:
            name, is_bytes = column.name, column.encoding == "bytes"
            may_be_ids = is_bytes or column.encoding.startswith("ndarray")
            if name == "tokens" and may_be_ids and not has_ids and name not in our_names:
                name = "input_ids"  # LLM Foundry calls its ids `tokens`.
            decoders[name] = self._decoder(column, our_names.get(name, name), listed.file)
            if our_names.get(name, name) == "input_ids":
                untyped_ids, dtype = name if is_bytes else None, self._type_of_ids(column)
        if self.dtype and not dtype:
            raise ext.ConfigError(
                f"dtype: {listed.file.path} has no ids of this type, only "
                f"{ext.quoted([column[:2] for column in listed.columns])}. Remove it, or name their column "
                "with `columns: {input_ids: its_name}`."
            )
        settings = ["mds", listed.columns, self.columns, self.dtype]
        return _Schema(decoders, settings, untyped_ids, dtype if len(decoders) == 1 else None)

    def _type_of_ids(self, column: _Column) -> np.dtype | None:
        """The type of the ids in `column`, if its encoding or the key `dtype` fixes that."""
        if column.encoding == "bytes":
            return _NUMBERS[self.dtype] if self.dtype and column.size is None else None
        found = _TYPED_ARRAY.fullmatch(column.encoding)
        if not found or "int" not in found[1] or "," in column.encoding or self.dtype not in (None, found[1]):
            return None
        dtype = _NUMBERS[found[1]]
        fixed_size = int(found[2]) * dtype.itemsize if found[2] else None
        return dtype if column.size == fixed_size else None

    def _decoder(self, column: _Column, our_name: str, file: ext.File) -> _Decoder:
        if our_name.startswith("unused"):
            return bytes
        if column.encoding == "bytes" and self.dtype and our_name in ("input_ids", "labels"):
            return functools.partial(_ids, dtype=_NUMBERS[self.dtype])
        if column.encoding == "bytes" and our_name == "input_ids":
            raise ext.ConfigError(
                f"dtype: {file.path} stores its ids as bytes, and not their type, so this key is required. "
                "LLM Foundry wrote int64."
            )
        if found := _TYPED_ARRAY.fullmatch(column.encoding):
            shape = tuple(map(int, found[2].split(","))) if found[2] else None
            return functools.partial(_array, dtype=_NUMBERS[found[1]], shape=shape)
        if column.encoding in _DECODERS:
            return _DECODERS[column.encoding]
        problem = f"has the unknown encoding {ext.quoted(column.encoding)}"
        if column.encoding == "pkl":
            problem = "is pickled, and loading that could run code"
        raise ext.DataError(
            f"{file.path}: its column {ext.quoted(column.name)} {problem}. Write it as json or ndarray, or "
            f"set it aside with `columns: {{unused: {column.name[:80]}}}`."
        )


# The index

_INDEX = "index.json"
_SHARD_NAME = re.compile(r".*\.mds(\.(zstd|gz|bz2|br|snappy))?")
_CODECS = {"zstd": "zstd", "gz": "gzip", "bz2": "bz2", "br": "brotli", "snappy": "snappy"}  # Arrow's names


def _find_shards(files: ext.FileSystem, paths: Any) -> list[_Listed]:
    found = ext.find_files(files, paths, lambda file: file.name == _INDEX or _is_shard(file))
    if not (indexes := [file for file in found if file.name == _INDEX]):
        ext.refuse_other_kind(found[0], "mds")
        raise ext.ConfigError(
            f"path: {found[0].path} comes without an {_INDEX}. Name the folder that holds that."
        )
    known = {os.path.normpath(file.path): file for file in found}
    by_index = files.map(lambda index: _read_index(index, files, known), indexes)
    # Parallel writers leave an index in each subfolder. Merging adds one above them, which gives the order.
    listed_paths = [shard.file.path for shard in itertools.chain(*by_index)]
    if len(set(listed_paths)) < len(listed_paths):
        by_index.sort(key=len, reverse=True)
    shards: dict[str, _Listed] = {}
    for shard in itertools.chain(*by_index):
        shards.setdefault(_without_codec(shard.file), shard)
    for file in found:
        if _is_shard(file) and _without_codec(file) not in shards:
            raise ext.DataError(
                f"{file.path}: no {_INDEX} lists this shard, so its writer has not finished, or it is left "
                f"from another. Remove it, or name the {_INDEX} itself in `path`."
            )
    if not shards:
        raise ext.DataError(f"{indexes[0].path}: it lists no shard. Write the data set again.")
    return list(shards.values())


def _is_shard(file: ext.File) -> bool:
    return bool(_SHARD_NAME.fullmatch(file.name))


def _without_codec(file: ext.File) -> str:
    return re.sub(r"(?<=\.mds)\.\w+$", "", os.path.normpath(file.path))


def _read_index(index: ext.File, files: ext.FileSystem, known: dict[str, ext.File]) -> list[_Listed]:
    """The shards that `index` lists. `known` has files that were found already, by their paths."""

    def find(name: str, size: int) -> ext.File | None:
        if os.path.isabs(name) or ".." in name.split("/") or "://" in name:
            raise ext.DataError(
                f"{index.path}: it names {ext.quoted(name)}, which is outside its folder. Move the shard "
                "there, and correct the name."
            )
        path = os.path.join(os.path.dirname(index.path), name)
        file = known.get(os.path.normpath(path)) or files.file(path)
        if file and file.size != size:
            ext.refuse_other_kind(file, "mds", head=None if file.name.endswith(".mds") else b"")
            raise ext.DataError(
                f"{file.path}: it has {file.size:,} bytes, but {index.path} says {ext.quoted(size)}, so it "
                "is cut off or from another version. Copy or write it again."
            )
        return file

    def listed(shard: dict[str, Any]) -> _Listed:
        if (shard["format"], shard["version"]) != ("mds", 2):
            raise ext.DataError(
                f"{index.path}: it lists a shard of the format {ext.quoted(shard['format'])}, version "
                f"{ext.quoted(shard['version'])}, but only mds 2 is read. For Mosaic's JSON and CSV shards, "
                "name them with a glob, and set `format: json` or `format: csv`."
            )
        plain, count, columns = shard["raw_data"], shard["samples"], _columns(shard)
        if not all(type(number) is int and 0 <= number < 2**32 for number in (plain["bytes"], count)):
            raise ValueError("a count is out of range")
        for copy in filter(None, (plain, shard.get("zip_data"))):
            if file := find(copy["basename"], copy["bytes"]):
                codec = None if copy is plain else _CODECS[shard["compression"].partition(":")[0]]
                return _Listed(file, codec, plain["bytes"], count, columns, dict(copy.get("hashes") or {}))
        name = ext.quoted(copy["basename"])
        raise ext.DataError(f"{index.path}: its shard {name} is missing. Copy or write the data set again.")

    try:
        with ext.open_text(index) as text:
            shards = files.map(listed, json.load(text.stream)["shards"])
    except (ext.DataError, ext.ConfigError):
        raise
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise ext.DataError(
            f"{index.path}: it is not what Mosaic's MDSWriter writes ({ext.quoted(error)}). Copy or write it "
            "again."
        ) from None
    ext.check_splits([shard.file.path for shard in shards])
    return shards


def _columns(shard: dict[str, Any]) -> tuple[_Column, ...]:
    """The columns in a shard's description, which the index and the shard itself both hold."""
    lists = (shard[f"column_{what}"] for what in ("names", "encodings", "sizes"))
    columns = tuple(_Column(*column) for column in zip(*lists, strict=True))
    for name, encoding, size in columns:
        if not (isinstance(name, str) and isinstance(encoding, str) and (size is None or type(size) is int)):
            raise ValueError(f"the column {ext.quoted(name)} has no valid name, encoding or size")
    if len({column.name for column in columns}) < len(columns):
        raise ValueError("two columns have one name")
    return columns


# The shards

_SNAPPYS_BEST_RATIO = 22
_RECORDS_AT_ONCE = 1 << 14
_READ_BYTES = 1 << 20


class _Shard(ext.Shard):
    """Any shard, read in order. A compressed one can be read in no other way."""

    def __init__(self, listed: _Listed, schema: _Schema) -> None:
        super().__init__(listed.file)
        self._listed, self._schema, self.settings = listed, schema, schema.settings
        self.is_read_whole = bool(listed.hashes)  # to verify it

    def scan(self) -> Iterator[dict[str, Any] | ext.BadContent]:
        self._check_dtype()
        return self._read_in_order()

    def parse(self, data: bytes) -> dict[str, Any] | ext.BadContent:
        record, name, columns = {}, None, self._listed.columns
        try:
            varying = struct.unpack_from(f"<{sum(column.size is None for column in columns)}I", data)
            left = iter(varying)
            sizes = [next(left) if column.size is None else column.size for column in columns]
            values = _split(data, 4 * len(varying), sizes)
            for (name, decode), value in zip(self._schema.decoders.items(), values, strict=True):
                record[name] = decode(value)
        except ext.BadContent as problem:
            return ext.BadContent(f"its column {ext.quoted(name)}: {problem}")
        except (ValueError, LookupError, struct.error) as error:
            subject = "it" if name is None else f"its column {ext.quoted(name)}"
            return ext.BadContent(f"{subject} is damaged ({error!s:.200}). Copy or write the shard again.")
        return record

    def _read_in_order(self) -> Generator[dict[str, Any] | ext.BadContent, None, None]:
        with self._open() as stream:
            for size in np.diff(self._read_offsets(stream)).tolist():
                yield self.parse(self._take(stream, size))
            if stream.read(1):
                raise self._damaged(f"it unpacks to more than {_INDEX} says")

    def _check_dtype(self) -> None:
        """Judges the key `dtype` by the first ids."""
        if not (column := self._schema.untyped_ids):
            return
        sample, dtype = b"", None
        with contextlib.closing(self._read_in_order()) as records:
            for record in itertools.islice(records, _RECORDS_AT_ONCE):
                if not isinstance(record, ext.BadContent):
                    sample += record[column][: suspects.SAMPLE_BYTES].tobytes()
                    dtype = record[column].dtype
                if len(sample) >= suspects.SAMPLE_BYTES:
                    break
        if dtype:
            suspects.check_dtype(sample, dtype, self.file.path)

    @contextlib.contextmanager
    def _open(self) -> Iterator[BinaryIO]:
        """The shard's content, decompressed."""
        import pyarrow

        codec, size = self._listed.codec, self._listed.plain_size
        with _open_verified(self.file, self._listed.hashes) as stored:
            try:
                if codec != "snappy":
                    yield pyarrow.CompressedInputStream(stored, codec) if codec else stored
                elif size > _SNAPPYS_BEST_RATIO * self.file.size:
                    raise self._damaged(f"it cannot unpack to as much as {_INDEX} says")
                else:  # Snappy cannot be streamed.
                    yield io.BytesIO(pyarrow.decompress(stored.read(), size, codec, asbytes=True))
            except (OSError, pyarrow.ArrowInvalid) as error:
                # Arrow reports bad data with the type of a failed read, but without an error number.
                if isinstance(error, OSError) and (error.errno or type(error) is not OSError):
                    raise
                raise self._damaged(str(error)[:200]) from None

    def _read_offsets(self, stream: BinaryIO) -> np.ndarray:
        """Where each record starts, and where the last ends. It leaves `stream` at the first record."""
        listed, count = self._listed, int.from_bytes(self._take(stream, 4), "little")
        if count != listed.record_count or 4 * count + 8 > listed.plain_size:
            ext.refuse_other_kind(self.file, "mds", head=b"" if listed.codec else None)
            raise self._damaged(f"it counts {count:,} records, but {_INDEX} lists {listed.record_count:,}")
        offsets = np.frombuffer(self._take(stream, 4 * count + 4), "<u4").astype(np.int64)
        sizes = np.diff(offsets, prepend=4 * count + 8)
        if sizes.min() < 0 or offsets[-1] != listed.plain_size:
            raise self._damaged("its offsets are out of order, or do not end where it does")
        if sizes.max() > ext.MAX_RECORD_BYTES:
            raise ext.DataError(
                f"{self.file.path}: a record is over the limit of {ext.MAX_RECORD_BYTES >> 20} MiB. Split it."
            )
        description = self._take(stream, int(sizes[0]))
        with contextlib.suppress(ext.BadContent, ValueError, LookupError, TypeError):
            if _columns(ext.load_json(description)) == listed.columns:
                return offsets
        raise self._damaged(f"its columns are not those that {_INDEX} lists")

    def _take(self, stream: BinaryIO, size: int) -> bytes:
        if len(data := stream.read(size)) < size:
            raise self._damaged("it ends early")
        return data

    def _damaged(self, reason: str) -> ext.DataError:
        return ext.DataError(
            f"{self.file.path}: the shard is cut off or damaged ({reason}). Copy or write it again."
        )


class _PlainShard(_Shard, ext.RangeShard):
    def ranges(self) -> Iterator[tuple[int, int]]:
        return ((start, end - start) for start, end in itertools.pairwise(self._offsets().tolist()))

    def _offsets(self) -> np.ndarray:
        self._check_dtype()
        with _open_verified(self.file, self._listed.hashes) as stream:
            return self._read_offsets(stream)


class _IdShard(_PlainShard, ext.TokenRangeShard):
    """A plain shard whose one column holds token ids, as `bytes` or as arrays of one type."""

    has_gaps = True

    def __init__(self, listed: _Listed, schema: _Schema) -> None:
        super().__init__(listed, schema)
        (self.column,) = schema.decoders

    def dtype(self) -> np.dtype:
        return np.dtype(self._schema.dtype)

    def token_ranges(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        offsets, dtype = self._offsets(), self.dtype()
        for first in range(0, len(offsets) - 1, _RECORDS_AT_ONCE):
            bounds = offsets[first : first + _RECORDS_AT_ONCE + 1]
            starts, sizes = bounds[:-1], np.diff(bounds)
            header_sizes, lengths, is_sound = self._read_headers(starts, sizes)
            if not (is_sound := is_sound & (header_sizes + lengths * dtype.itemsize == sizes)).all():
                raise ext.DataError(
                    f"{self.locate(first + int(is_sound.argmin()))}: it is not one list of {dtype.name} ids. "
                    "Check `dtype` if it is set, or else copy or write the shard again."
                )
            yield starts + header_sizes, lengths

    def _read_headers(self, starts: np.ndarray, sizes: np.ndarray) -> tuple[Any, np.ndarray, Any]:
        """For each record: the bytes before its ids, their count, and whether its header is sound."""
        (column,), width = self._listed.columns, self.dtype().itemsize
        if column.size is not None:
            return 0, np.full_like(sizes, column.size // width), True
        # The size of the value; and for an array, its rank with the width of its length, and that length.
        header = np.dtype([("size", "<u4"), ("shape", "u1"), ("length", "<u4")])
        taken = np.minimum(sizes, header.itemsize)
        padded = np.zeros((len(sizes), header.itemsize), np.uint8)
        padded[np.arange(header.itemsize) < taken[:, None]] = self.file.read_ranges(starts, taken)
        headers = padded.view(header)[:, 0]
        is_sound = headers["size"] == sizes - 4
        if column.encoding == "bytes":
            return 4, (sizes - 4) // width, is_sound
        length_bytes = 1 << headers["shape"].astype(np.int64) % 4
        lengths = headers["length"] & ((1 << 8 * np.minimum(length_bytes, 4)) - 1)
        return 5 + length_bytes, lengths, is_sound & (headers["shape"] // 4 == 1)


@contextlib.contextmanager
def _open_verified(file: ext.File, hashes: dict[str, str]) -> Iterator[BinaryIO]:
    """The stored bytes, in order. Leaving it reads the rest, and raises a `DataError` if a hash differs."""
    with file.open() as stored:
        if not hashes:
            yield stored
            return
        name = min(hashes, key=lambda name: name not in hashlib.algorithms_guaranteed)
        hashing = _HashingStream(stored, _new_hash(name, file))
        yield io.BufferedReader(hashing, _READ_BYTES)
        while hashing.read(_READ_BYTES):
            pass
    if hashing.hash.hexdigest() != hashes[name]:
        raise ext.DataError(
            f"{file.path}: its {name} hash is not the one that {_INDEX} lists, so it is damaged or from "
            "another version. Copy or write it again."
        )


def _new_hash(name: str, file: ext.File) -> Any:
    if name in hashlib.algorithms_guaranteed and not name.startswith("shake"):
        return hashlib.new(name, usedforsecurity=False)
    import xxhash

    if name not in xxhash.algorithms_available:
        raise ext.DataError(
            f"{file.path}: {_INDEX} lists its hash by the unknown algorithm {ext.quoted(name)}. Copy or "
            "write the index again."
        )
    return getattr(xxhash, name)()


class _HashingStream(io.RawIOBase):
    def __init__(self, stream: Any, hash: Any) -> None:
        self._stream, self.hash = stream, hash

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count = self._stream.readinto(buffer)
        self.hash.update(memoryview(buffer)[:count])
        return count


# The encodings of values

# An array's type byte is its width in bits, plus 1 if it is signed, or 2 if it is floating.
_ARRAY_TYPES = {
    bits + code: np.dtype(f"<{kind}{bits // 8}")
    for bits in (8, 16, 32, 64)
    for code, kind in enumerate("uif")
    if (kind, bits) != ("f", 8)
}
_NUMBERS = {dtype.name: dtype for dtype in _ARRAY_TYPES.values()}
_TYPED_ARRAY = re.compile(rf"ndarray:({'|'.join(_NUMBERS)})(?::([0-9]{{1,10}}(?:,[0-9]{{1,10}})*))?")
# The type and the channels of Pillow's modes.
_MODES = {
    **{mode: ("u1", len(mode)) for mode in ("L", "LA", "RGB", "RGBA", "CMYK")},
    "I;16": ("<u2", 1),
    "I": ("<i4", 1),
    "F": ("<f4", 1),
}
_MOST_ITEMS = 4_000_000


def _array(data: bytes, dtype: np.dtype | None = None, shape: tuple[int, ...] | None = None) -> np.ndarray:
    r"""An array. Its type and then its shape come before its values, unless the encoding fixes them.

    >>> _array(b"\x10\x04\x02\x07\x00\x08\x00")
    array([7, 8], dtype=uint16)
    """
    at = 0
    if dtype is None:
        dtype, at = _ARRAY_TYPES[data[0]], 1
    if shape is None:
        rank, width = divmod(data[at], 4)
        shape = struct.unpack_from(f"<{rank}{'BHIQ'[width]}", data, at + 1)
        at += 1 + (rank << width)
    if len(data) - at != math.prod(shape) * dtype.itemsize:
        raise ValueError("its size does not fit its shape")
    return np.frombuffer(data, dtype, offset=at).reshape(shape).copy()


def _number(data: bytes, dtype: np.dtype) -> Any:
    return _array(data, dtype, ())[()]


def _ids(data: bytes, dtype: np.dtype) -> np.ndarray:
    if len(data) % dtype.itemsize:
        raise ext.BadContent(f"its {len(data):,} bytes are not whole {dtype.name} ids. Check `dtype`.")
    return np.frombuffer(data, dtype).copy()


def _pixels(data: bytes) -> np.ndarray:
    width, height, mode_size = struct.unpack_from("<III", data)
    if (mode := data[12 : 12 + mode_size].decode()) not in _MODES:
        raise ext.BadContent(f"it holds pixels of the mode {ext.quoted(mode)}. Store them as RGB.")
    dtype, channels = _MODES[mode]
    pixels = _array(data[12 + mode_size :], np.dtype(dtype), (height, width, channels))
    if mode == "CMYK":
        light = 255 - pixels.astype(np.uint16)
        return ((light[..., :3] * light[..., 3:] + 127) // 255).astype(np.uint8)
    return pixels[..., 0] if channels == 1 else pixels


def _items(data: bytes, decode: _Decoder, skipped: int = 4) -> list[Any]:
    (count,) = struct.unpack_from("<I", data, skipped)
    if count > _MOST_ITEMS:
        raise ValueError(f"it claims {count:,} items")
    sizes = struct.unpack_from(f"<{count}I", data, skipped + 4)
    return [decode(item) for item in _split(data, skipped + 4 + 4 * count, sizes)]


def _split(data: bytes, at: int, sizes: Sequence[int]) -> list[bytes]:
    if at + sum(sizes) != len(data) or min(sizes, default=0) < 0:
        raise ValueError("its parts do not add up to its size")
    return [data[at : (at := at + size)] for size in sizes]


_DECODERS: dict[str, _Decoder] = {
    **dict.fromkeys(("bytes", "jpeg", "png"), bytes),
    **dict.fromkeys(("str_float", "str_decimal"), float),
    **dict.fromkeys(("list[jpeg]", "list[png]"), functools.partial(_items, decode=bytes)),
    **dict.fromkeys(("jpeg_array", "jpegarray"), functools.partial(_items, decode=bytes, skipped=0)),
    **{name: functools.partial(_number, dtype=dtype) for name, dtype in _NUMBERS.items()},
    "str": bytes.decode,
    "json": ext.load_json,
    "int": lambda data: struct.unpack("<q", data)[0],
    "str_int": int,
    "ndarray": _array,
    "pil": _pixels,
    "list[pil]": functools.partial(_items, decode=_pixels),
}
