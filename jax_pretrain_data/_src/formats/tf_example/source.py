"""`format: tf_example`."""

import dataclasses
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jax_pretrain_data._src.formats import ext
from jax_pretrain_data._src.formats.tf_example import tfrecord
from jax_pretrain_data._src.formats.tf_example.array_record import MAGIC, ArrayRecordFile
from jax_pretrain_data._src.formats.tf_example.example import record_of

_NAME = re.compile(r"(?i)(\.(tfrecords?|tfrec|array_?record)|-[0-9]+-of-[0-9]+)(\.(gz|gzip|zlib|zz?))?$")

_Record = dict[str, Any] | ext.BadContent


@dataclasses.dataclass(frozen=True, kw_only=True)
class TfExample(ext.Format):
    """ArrayRecord or TFRecord files of `tf.train.Example`s. Integers under `text` are token ids."""

    def shards(self, files: ext.FileSystem) -> Sequence[ext.Shard]:
        found = ext.find_files(files, self.path, lambda file: bool(_NAME.search(file.name)))
        ids_column = (self.columns or {}).get("input_ids")
        settings = ["tf_example", ids_column]
        return [_Examples(file, ids_column, settings) for file in found]


class _Examples(ext.Shard):
    """Names are no sure guide, so the first bytes tell the container, once it is read."""

    def __init__(self, file: ext.File, ids_column: str | None, settings: list[Any]) -> None:
        super().__init__(file)
        self._ids_column, self.settings = ids_column, settings

    def scan(self) -> Iterator[_Record]:
        head = self._head()
        if head.startswith(MAGIC):
            yield from map(self.record, ArrayRecordFile(self.file).scan())
            return
        with tfrecord.open_plain(self.file, head) as stream:
            first = stream.peek(512)  # type: ignore[attr-defined]
            if not tfrecord.is_header(first[: tfrecord.HEADER.size]):
                ext.refuse_other_kind(self.file, "tf_example", head=first)
            yield from map(self.record, tfrecord.scan(self.file, stream))

    def by_number(self, context: Any) -> Any:
        head = self._head()
        if head.startswith(MAGIC):
            return None if ArrayRecordFile(self.file).has_groups() else _ArrayRecords(self).by_number(context)
        return _TfRecords(self).by_number(context) if tfrecord.is_header(head) else None

    def record(self, example: bytes | ext.BadContent) -> _Record:
        return example if isinstance(example, ext.BadContent) else record_of(example, self._ids_column)

    def _head(self) -> bytes:
        if not self.file.size and "array" in self.file.name.rpartition(".")[2].lower():
            raise ext.DataError(
                f"{self.file.path}: it is empty, as no whole ArrayRecord file is. Copy it again."
            )
        return self.file.read(0, min(self.file.size, tfrecord.HEADER.size))


class _TfRecords(ext.RangeShard):
    def __init__(self, examples: _Examples) -> None:
        super().__init__(examples.file)
        self._examples, self.settings = examples, ["tfrecord"]

    def ranges(self) -> Iterator[tuple[int, int]]:
        return tfrecord.ranges(self.file)

    def parse(self, data: bytes) -> _Record:
        return self._examples.record(tfrecord.verified(data))


class _ArrayRecords(ext.NumberedShard):
    def __init__(self, examples: _Examples) -> None:
        super().__init__(examples.file)
        self._examples, self._stored = examples, ArrayRecordFile(examples.file)

    def count(self) -> int:
        return len(self._stored)

    def read(self, numbers: np.ndarray) -> Sequence[_Record]:
        return [self._examples.record(example) for example in self._stored.read(numbers)]
