"""`format: arrow`."""

import dataclasses
from collections.abc import Sequence

from jax_pretrain_data._src.corpus.shards import Shard
from jax_pretrain_data._src.formats.arrow.folders import find_tables
from jax_pretrain_data._src.formats.base import Format
from jax_pretrain_data._src.storage.filesystem import FileSystem


@dataclasses.dataclass(frozen=True, kw_only=True)
class Arrow(Format):
    """Parquet or Arrow files, or a folder written by Hugging Face's `save_to_disk`."""

    def shards(self, files: FileSystem) -> Sequence[Shard]:
        from jax_pretrain_data._src.formats.arrow.shard import shards_of

        return shards_of(find_tables(files, self.path), self.shuffle_window)
