"""One LMDB file's records, in the order of the numbers that its keys stand for."""

import array
from collections.abc import Iterator

import numpy as np

from jax_pretrain_data._src.core.errors import DataError, quoted
from jax_pretrain_data._src.corpus.context import Context
from jax_pretrain_data._src.corpus.shards import CHUNK_BYTES, CHUNK_RECORDS, NumberedRecords, Scanned, Shard
from jax_pretrain_data._src.derived import EntryWriter
from jax_pretrain_data._src.formats.lmdb.tree import Tree
from jax_pretrain_data._src.formats.lmdb.values import decode, decode_with_size
from jax_pretrain_data._src.formats.random_access import CachedRanges, read_each
from jax_pretrain_data._src.storage.file import File
from jax_pretrain_data._src.text.limits import MAX_RECORD_BYTES, TOO_LARGE

# What writers store beside the records.
_METADATA_KEYS = frozenset(b"__len__ __keys__ len length keys num-samples num_samples meta metadata".split())


class LmdbShard(Shard):
    settings = ["LmdbReader"]  # noqa: RUF012  # Cache keys hold this word.

    def scan(self) -> Iterator[Scanned]:
        ranges, done = _value_ranges(self.file), 0
        while done < len(ranges):
            totals = ranges[done : done + CHUNK_RECORDS, 1].cumsum()
            count = max(1, int(totals.searchsorted(CHUNK_BYTES)))
            for value in read_each(self.file, ranges[done : done + count]):
                done += 1
                yield Scanned(*decode_with_size(value), self.file.size * done // len(ranges))

    def by_number(self, context: Context) -> NumberedRecords:
        def build(writer: EntryWriter) -> None:
            writer.append_to_table("ranges", _value_ranges(self.file).reshape(-1))

        entry = context.cache.entry("values", self.file.cache_key, build, of=self.file.path)
        return CachedRanges(self.file, entry, decode)


def _value_ranges(file: File) -> np.ndarray:
    """Each record's offset and size."""
    ranges, decimal, binary, widths = array.array("q"), array.array("Q"), array.array("Q"), set()
    odd = None  # the first key that is not a decimal number
    for key, offset, size in Tree(file).entries():
        if key in _METADATA_KEYS:
            continue
        if size > MAX_RECORD_BYTES:
            raise DataError(f"{file.path} key {quoted(key)}: {TOO_LARGE}. Split it.")
        ranges.extend((offset, size))
        widths.add(len(key))
        binary.append(int.from_bytes(key[:8], "big"))
        if key.isdigit() and len(key.lstrip(b"0")) < 20:
            decimal.append(int(key[-19:]))
        elif odd is None:
            odd = key
    numbers = np.array(decimal if odd is None else binary, np.uint64)
    if odd is not None:
        if widths != {len(odd)} or not 1 <= len(odd) <= 8:
            raise DataError(
                f"{file.path}: it has the key {quoted(odd)}, but keys must all be decimal numbers, or all be "
                "binary numbers of one width. Write the records again with `Lmdb.write`."
            )
        # The right byte order is the one that gives the smaller numbers.
        numbers = min(numbers, numbers.byteswap() >> np.uint64(64 - 8 * len(odd)), key=np.max)
    return np.array(ranges, np.int64).reshape(-1, 2)[numbers.argsort(kind="stable")]
