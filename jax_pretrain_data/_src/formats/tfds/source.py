"""`format: tfds`."""

import dataclasses
import functools
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from jax_pretrain_data._src.core.errors import BadContent, ConfigError, DataError
from jax_pretrain_data._src.core.options import LOCATION
from jax_pretrain_data._src.corpus.context import Context
from jax_pretrain_data._src.corpus.shards import NumberedRecords, Scanned, Shard
from jax_pretrain_data._src.formats.base import Format
from jax_pretrain_data._src.formats.tf_example import tfrecord
from jax_pretrain_data._src.formats.tf_example.array_record import ArrayRecordFile
from jax_pretrain_data._src.formats.tfds.index import TfRecordIndex
from jax_pretrain_data._src.formats.tfds.prepared import Prepared, TakenRecords
from jax_pretrain_data._src.storage.file import File
from jax_pretrain_data._src.storage.filesystem import FileSystem
from jax_pretrain_data._src.text.columns import Record


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tfds(Format):
    """A data set that TensorFlow Datasets has prepared, as ArrayRecord, Parquet or TFRecord.

    Attributes:
        path: The prepared folder. With `data_dir`, a name such as `c4/en` or `c4/en:3.1.0`.
        data_dir: The folder that holds data sets by name.
        split: A split, slice or sum in TFDS's syntax, such as `train[:90%]`.
    """

    data_dir: str | os.PathLike[str] | None = dataclasses.field(default=None, metadata=LOCATION)
    split: str = "train"

    def _validate(self) -> None:
        super()._validate()
        if isinstance(self.path, tuple):
            raise ConfigError("path: got a list, but a tfds source is one data set. Make a source of each.")

    def shards(self, files: FileSystem) -> Sequence[Shard]:
        from jax_pretrain_data._src.formats.arrow.shard import ArrowShard, table_cache

        folder = str(self.path)
        if self.data_dir is not None:
            folder = os.path.join(self.data_dir, folder.replace(":", "/"))
        prepared = Prepared(files, os.path.expanduser(folder))
        parquet = functools.partial(ArrowShard, cache=table_cache(self.shuffle_window))
        return [_TfdsShard(taken, prepared, parquet) for taken in prepared.shards(self.split)]


class _TfdsShard(Shard):
    def __init__(self, taken: TakenRecords, prepared: Prepared, parquet: Callable[[File], Any]) -> None:
        super().__init__(taken.file)
        self._taken, self.prepared, self.parquet, self.first = taken, prepared, parquet, taken.records.start
        self.settings = ["tfds", prepared.features.identity, self.first, taken.records.stop, taken.stored]

    def _scan_examples(self) -> Iterator[bytes | BadContent]:
        if self.prepared.file_format == "parquet":
            yield from (_serialised(scanned.record) for scanned in self.parquet(self.file).scan())
        elif self.prepared.file_format == "tfrecord":
            with self.file.open() as stream:
                yield from tfrecord.scan(self.file, stream)
        else:
            yield from ArrayRecordFile(self.file).scan()

    def scan(self) -> Iterator[Scanned]:
        count = 0
        # A slice stops early. A whole shard is read to its end, to see that nothing more is there.
        stop = self._taken.records.stop if self._taken.records.stop < self._taken.stored else None
        for count, example in enumerate(itertools.islice(self._scan_examples(), stop), 1):
            if count - 1 in self._taken.records:
                size = len(example) if isinstance(example, bytes) else 0
                yield Scanned(
                    self.prepared.decode(example), size, self.file.size * count // self._taken.stored
                )
        if count != stop:
            self._check_count(count)

    def by_number(self, context: Context) -> NumberedRecords:
        examples: NumberedRecords | TfRecordIndex | ArrayRecordFile
        if self.prepared.file_format == "parquet":
            examples = self.parquet(self.file).by_number(dataclasses.replace(context, shows_all_columns=True))
        elif self.prepared.file_format == "tfrecord":
            examples = TfRecordIndex(self.file, context)
        else:
            examples = ArrayRecordFile(self.file)
        self._check_count(len(examples))
        return _Examples(examples, self._taken.records, self.prepared)

    def _check_count(self, count: int) -> None:
        if count != self._taken.stored:
            raise DataError(
                f"{self.file.path}: it holds {count:,} records, but dataset_info.json lists "
                f"{self._taken.stored:,}, so it is cut off or from another version. Copy or prepare it again."
            )


class _Examples(NumberedRecords):
    def __init__(
        self, examples: NumberedRecords | TfRecordIndex | ArrayRecordFile, taken: range, prepared: Prepared
    ) -> None:
        self._examples, self._taken, self._prepared = examples, taken, prepared
        if isinstance(examples, NumberedRecords) and examples.blocks is not None:
            self.blocks = np.clip(examples.blocks - taken.start, 0, len(taken))
            self.decoded_bytes = examples.decoded_bytes * len(taken) // max(1, len(examples))
            self.must_decode = examples.must_decode

    def __len__(self) -> int:
        return len(self._taken)

    def will_read(self, records: np.ndarray) -> None:
        if isinstance(self._examples, NumberedRecords):
            self._examples.will_read(records + self._taken.start)

    def read(self, records: np.ndarray) -> Sequence[Record | BadContent]:
        stored = self._examples.read(records + self._taken.start)
        return [self._prepared.decode(_serialised(example)) for example in stored]


def _serialised(stored: Any) -> bytes | BadContent:
    """In Parquet, an example is the first column of its row."""
    return next(iter(stored.values())) if isinstance(stored, dict) else stored
