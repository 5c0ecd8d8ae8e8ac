"""A TFRecord file's records by number. A `RangeShard` would not find the entries that release 1 cached."""

from collections.abc import Sequence

import numpy as np

from jax_pretrain_data._src.core.errors import BadContent
from jax_pretrain_data._src.corpus.context import Context
from jax_pretrain_data._src.corpus.shards import split_bytes
from jax_pretrain_data._src.derived import EntryWriter
from jax_pretrain_data._src.formats.tf_example.tfrecord import HEADER, ranges, verified
from jax_pretrain_data._src.storage.file import File


class TfRecordIndex:
    def __init__(self, file: File, context: Context) -> None:
        def build(writer: EntryWriter) -> None:
            writer.append_to_table(
                "ends", np.fromiter((start + size for start, size in ranges(file)), np.int64)
            )

        self._file = file
        self._entry = context.cache.entry("frames", file.cache_key, build, of=file.path)

    def __len__(self) -> int:
        return self._entry.count("ends")

    def read(self, records: np.ndarray) -> Sequence[bytes | BadContent]:
        before, ends = self._entry.take("ends", np.append(np.maximum(records - 1, 0), records)).reshape(2, -1)
        starts = np.where(records > 0, before, 0) + HEADER.size
        sizes = ends - starts
        return [verified(body) for body in split_bytes(self._file.read_ranges(starts, sizes), sizes)]
