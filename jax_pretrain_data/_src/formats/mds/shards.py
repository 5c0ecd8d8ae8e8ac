"""One shard: a count, the records' offsets, the column settings as JSON, and the records."""

import contextlib
import io
import itertools
from collections.abc import Generator, Iterator, Sequence
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from jax_pretrain_data._src.formats import ext
from jax_pretrain_data._src.formats.mds.encodings import Decoder, record_of
from jax_pretrain_data._src.formats.mds.hashes import open_verified
from jax_pretrain_data._src.formats.mds.index import INDEX, Column, Listed, columns_of
from jax_pretrain_data._src.formats.tokens import suspects

_SNAPPYS_BEST_RATIO = 22
_RECORDS_AT_ONCE = 1 << 14


class Schema(NamedTuple):
    """How the shards with the same columns are read."""

    columns: Sequence[Column]  # as records name them
    decoders: Sequence[Decoder]
    settings: list[Any]
    untyped_ids: str | None  # the column of ids whose type only `dtype` states


class Streamed(ext.Shard):
    """Any shard, read in order. A compressed one can be read in no other way."""

    def __init__(self, listed: Listed, schema: Schema) -> None:
        super().__init__(listed.file)
        self.listed, self.schema, self.settings = listed, schema, schema.settings
        self.is_read_whole = bool(listed.hashes)  # to verify it

    def scan(self) -> Iterator[dict[str, Any] | ext.BadContent]:
        self._check_dtype()
        return self._records_in_order()

    def _records_in_order(self) -> Generator[dict[str, Any] | ext.BadContent, None, None]:
        with self._open() as stream:
            for size in np.diff(self._offsets(stream)).tolist():
                yield self.parse(self._take(stream, size))
            if stream.read(1):
                raise self._damaged(f"it unpacks to more than {INDEX} says")

    def parse(self, data: bytes) -> dict[str, Any] | ext.BadContent:
        return record_of(data, self.schema.columns, self.schema.decoders)

    def _check_dtype(self) -> None:
        if not (column := self.schema.untyped_ids):
            return
        sample, size = [], 0
        with contextlib.closing(self._records_in_order()) as records:
            for record in itertools.islice(records, _RECORDS_AT_ONCE):
                if not isinstance(record, ext.BadContent):
                    sample.append(record[column][: suspects.SAMPLE_BYTES])
                    if (size := size + sample[-1].nbytes) >= suspects.SAMPLE_BYTES:
                        break
        if sample:
            suspects.check_dtype(np.concatenate(sample).tobytes(), sample[0].dtype, self.file.path)

    @contextlib.contextmanager
    def _open(self) -> Iterator[BinaryIO]:
        import pyarrow

        with open_verified(self.listed) as stored:
            try:
                if self.listed.codec is None:
                    yield stored
                elif self.listed.codec != "snappy":
                    yield pyarrow.CompressedInputStream(stored, self.listed.codec)
                elif self.listed.plain_size > _SNAPPYS_BEST_RATIO * self.file.size:
                    raise self._damaged(f"it cannot unpack to as much as {INDEX} says")
                else:  # It cannot be read in pieces.
                    plain = pyarrow.decompress(stored.read(), self.listed.plain_size, "snappy", asbytes=True)
                    yield io.BytesIO(plain)
            except (OSError, pyarrow.ArrowInvalid) as error:
                # Arrow reports bad data with the type of a failed read, but without an error number.
                if isinstance(error, OSError) and (error.errno or type(error) is not OSError):
                    raise
                raise self._damaged(str(error)[:200]) from None

    def _offsets(self, stream: BinaryIO) -> np.ndarray:
        """The bounds of the records. It leaves `stream` at the first."""
        count, size = int.from_bytes(self._take(stream, 4), "little"), self.listed.plain_size
        if count != self.listed.record_count or 4 * count + 8 > size:
            ext.refuse_other_kind(self.file, "mds", head=b"" if self.listed.codec else None)
            raise self._damaged(
                f"it counts {count:,} records, but {INDEX} lists {self.listed.record_count:,}"
            )
        offsets = np.frombuffer(self._take(stream, 4 * count + 4), "<u4").astype(np.int64)
        sizes = np.diff(offsets, prepend=4 * count + 8)
        if sizes.min() < 0 or offsets[-1] != size:
            raise self._damaged("its offsets are out of order, or do not end where it does")
        if sizes.max() > ext.MAX_RECORD_BYTES:
            raise ext.DataError(
                f"{self.file.path}: a record is over the limit of {ext.MAX_RECORD_BYTES >> 20} MiB. Split it."
            )
        described = self._take(stream, int(sizes[0]))
        with contextlib.suppress(ext.BadContent, ValueError, LookupError, TypeError):
            if columns_of(ext.load_json(described)) == self.listed.columns:
                return offsets
        raise self._damaged(f"its columns are not those that {INDEX} lists")

    def _take(self, stream: BinaryIO, size: int) -> bytes:
        if len(data := stream.read(size)) < size:
            raise self._damaged("it ends early")
        return data

    def _damaged(self, reason: str) -> ext.DataError:
        return ext.DataError(
            f"{self.file.path}: the shard is cut off or damaged ({reason}). Copy or write it again."
        )


class InPlace(Streamed, ext.RangeShard):
    def ranges(self) -> Iterator[tuple[int, int]]:
        return ((start, end - start) for start, end in itertools.pairwise(self._bounds().tolist()))

    def _bounds(self) -> np.ndarray:
        self._check_dtype()
        with open_verified(self.listed) as stream:
            return self._offsets(stream)


class OnlyIds(InPlace, ext.TokenRangeShard):
    """A shard whose one column holds token ids, as `bytes` or as arrays of one type."""

    has_gaps = True

    def __init__(self, listed: Listed, schema: Schema, dtype: np.dtype) -> None:
        super().__init__(listed, schema)
        self._dtype, self.column = dtype, schema.columns[0].name

    def dtype(self) -> np.dtype:
        return self._dtype

    def token_ranges(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        bounds = self._bounds()
        for first in range(0, len(bounds) - 1, _RECORDS_AT_ONCE):
            some = bounds[first : first + _RECORDS_AT_ONCE + 1]
            starts, sizes = some[:-1], np.diff(some)
            skipped, lengths, is_sound = self._headers(starts, sizes)
            if not (is_sound := is_sound & (skipped + lengths * self._dtype.itemsize == sizes)).all():
                raise ext.DataError(
                    f"{self.locate(first + int(is_sound.argmin()))}: it is not one list of "
                    f"{self._dtype.name} ids. Check `dtype` if it is set, or else copy or write the shard "
                    "again."
                )
            yield starts + skipped, lengths

    def _headers(self, starts: np.ndarray, sizes: np.ndarray) -> tuple[Any, np.ndarray, Any]:
        """Of each record: the bytes before its ids, their count, and whether its header is sound."""
        (column,), width = self.listed.columns, self._dtype.itemsize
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
