"""What h5py says of a source's shards. It is cached, so that a run opens a shard only to read its rows."""

import functools
import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from jax_pretrain_data._src.core import checks
from jax_pretrain_data._src.core.counting import Parts, running_total
from jax_pretrain_data._src.core.errors import DataError
from jax_pretrain_data._src.core.progress import progress
from jax_pretrain_data._src.corpus.context import Context
from jax_pretrain_data._src.corpus.manifest import open_manifest, refuse_copies
from jax_pretrain_data._src.corpus.records import Location
from jax_pretrain_data._src.derived import EntryWriter
from jax_pretrain_data._src.formats.bert_hdf5.datasets import Dataset
from jax_pretrain_data._src.formats.bert_hdf5.layouts import NEXT_SENTENCE, Hdf5Shard, inspect_shard
from jax_pretrain_data._src.storage.file import File, digest


class ShardIndex:
    """The blocks of all shards, numbered from 0."""

    def __init__(self, files: Sequence[File], context: Context) -> None:
        self.files = files
        open_manifest("files", None, files, lambda writer: None, context)
        self.cache_key = digest([file.cache_key for file in files])
        build = functools.partial(_build, files)
        self._entry = context.cache.entry("bert_blocks", self.cache_key, build, of=f"source {context.name!r}")
        self.width: int | None = self._entry.notes["width"]
        self.block_sizes = self._entry.array("block_sizes")  # in records
        self.blocks = Parts(self.block_sizes)  # of the records
        self._shards = Parts(self._entry.array("shard_blocks"))  # of the blocks
        self._descriptions = running_total(self._entry.array("description_sizes"))  # bounds in the stream
        # A description lists every chunk, so only those in use are kept.
        self._shard = functools.lru_cache(maxsize=32)(
            functools.partial(_read_shard, self._entry.read_ranges, self._descriptions)
        )

    def stored_rows(self, block: int) -> tuple[File, Hdf5Shard, int, int]:
        """The file that a block is in, and the rows at which it starts and stops there."""
        number, within = self._shards.find(block)
        shard = self._shard(number)
        start, stop = shard.row_bounds[within : within + 2].tolist()
        return self.files[number], shard, start, stop

    def record_counts(self) -> np.ndarray:
        """Of each file."""
        return np.diff(self.blocks.bounds[self._shards.bounds])

    def locate(self, record: int) -> Location:
        number, _ = self._shards.find(self.blocks.find(record)[0])
        return Location(
            self.files[number].path, record - int(self.blocks.bounds[self._shards.bounds[number]])
        )


def _build(files: Sequence[File], writer: EntryWriter) -> dict[str, Any]:
    first, contents = inspect_shard(files[0]), []
    with progress(f"Indexing {len(files):,} HDF5 shards", len(files)) as report:
        for number, file in enumerate(files):
            shard = inspect_shard(file) if number else first
            if shard.form != first.form:
                raise DataError(
                    f"{file.path}: it has {shard.form}, but {files[0].path} has {first.form}. "
                    "The shards of a source must agree: make a source of each kind."
                )
            if (NEXT_SENTENCE in shard.datasets) != (NEXT_SENTENCE in first.datasets):
                checks.report(
                    "missing_columns",
                    f"path: only one of {files[0].path} and {file.path} has {NEXT_SENTENCE!r}, so the "
                    "other's would not be trained. Make a source of each kind.",
                )
            description, sizes = json.dumps(shard).encode(), shard.block_records(file)
            writer.write(description)
            writer.append("description_sizes", np.array([len(description)]))
            writer.append("shard_blocks", np.array([len(sizes)]))
            writer.append("block_sizes", sizes)
            contents.append((file.path, file.identity if sizes.sum() else None))
            report(number + 1)
    refuse_copies(contents)
    return {"width": first.width}


def _read_shard(read_ranges: Any, bounds: np.ndarray, number: int) -> Hdf5Shard:
    start, stop = bounds[number : number + 1], bounds[number + 1 : number + 2]
    layout, datasets = json.loads(read_ranges(start, stop - start).tobytes())
    return Hdf5Shard(layout, {key: Dataset(*values) for key, values in datasets.items()})
