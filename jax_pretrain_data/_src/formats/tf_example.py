"""`format: tf_example`: `tf.train.Example`s in TFRecord and ArrayRecord files, read without TensorFlow.

Both kinds of file only hold strings of bytes. So their shards take a function that makes a record of those,
and `format: tfds` uses them too.
"""

import contextlib
import dataclasses
import functools
import io
import os
import re
import resource
import struct
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, BinaryIO

import numpy as np

from jax_pretrain_data._src.formats import ext

_NAME = re.compile(r"(?i)(\.(tfrecords?|tfrec|array_?record)|-[0-9]+-of-[0-9]+)(\.(gz|gzip|zlib|zz?))?$")
_ARRAY_RECORD_MAGIC = b"\x83\xaf\x70\xd1\x0d\x88\x4a\x3f"

_Record = dict[str, Any] | ext.BadContent


@dataclasses.dataclass(frozen=True, kw_only=True)
class TfExample(ext.Format):
    """ArrayRecord or TFRecord files of `tf.train.Example`s. Integers under `text` are token ids."""

    def shards(self, files: ext.FileSystem) -> Sequence[ext.Shard]:
        found = ext.find_files(files, self.path, lambda file: bool(_NAME.search(file.name)))
        ids_column = (self.columns or {}).get("input_ids")
        settings = ["tf_example", ids_column]
        parse = functools.partial(parse_example, ids_column=ids_column)
        return [_Examples(file, parse, settings) for file in found]


class _Examples(ext.Shard):
    """A file of either kind. Names are no sure guide, so its first bytes decide, once it is read."""

    def __init__(self, file: ext.File, parse: Callable[[bytes], _Record], settings: list[Any]) -> None:
        super().__init__(file)
        self._parse, self.settings = parse, settings

    def scan(self) -> Iterator[_Record]:
        return self._by_kind().scan()

    def by_number(self, context: Any) -> Any:
        shard = self._by_kind()
        return None if isinstance(shard, ArrayRecords) and shard.has_groups() else shard.by_number(context)

    def _by_kind(self) -> "ArrayRecords | TfRecords":
        if not self.file.size and "array" in self.file.name.rpartition(".")[2].lower():
            raise ext.DataError(
                f"{self.file.path}: it is empty, as no whole ArrayRecord file is. Copy it again."
            )
        kind = ArrayRecords if _head(self.file).startswith(_ARRAY_RECORD_MAGIC) else TfRecords
        return kind(self.file, self._parse)


# TFRecord: each record is its length, a checksum of that, its data, and a checksum of those

_HEADER = struct.Struct("<QI")
_CHECKSUM_BYTES = 4


class TfRecords(ext.RangeShard):
    """A TFRecord file, which may be compressed. A range is a record's data with its checksum."""

    def __init__(self, file: ext.File, parse: Callable[[bytes], _Record]) -> None:
        super().__init__(file)
        self._parse, self.settings = parse, ["tfrecord"]

    def scan(self) -> Iterator[_Record]:
        with self._open() as stream:
            if not _is_header(head := stream.peek(512)):
                ext.refuse_other_kind(self.file, "tf_example", head=head)
            yield from (self.parse(data) for _, _, data in self._walk(stream, read=True))

    def by_number(self, context: Any) -> Any:
        return super().by_number(context) if _is_header(_head(self.file)) else None

    def ranges(self) -> Iterator[tuple[int, int]]:
        with self.file.open() as stream:
            # In a bucket, a request for each length would be far slower than a stream.
            yield from ((start, size) for start, size, _ in self._walk(stream, read="://" in self.file.path))

    def parse(self, data: bytes) -> _Record:
        content, checksum = data[:-_CHECKSUM_BYTES], int.from_bytes(data[-_CHECKSUM_BYTES:], "little")
        if _checksum(content) == checksum:
            return self._parse(content)
        return ext.BadContent("it does not match its checksum, so it is damaged. Copy or prepare it again.")

    @contextlib.contextmanager
    def _open(self) -> Iterator[Any]:
        """The file's content, decompressed."""
        head = _head(self.file)
        if _is_header(head):  # The length of a record can look like a codec's signature.
            with self.file.open() as stream:
                yield stream
        elif len(head) > 1 and head[0] & 0x8F == 8 and int.from_bytes(head[:2]) % 31 == 0:  # zlib
            import pyarrow

            with self.file.open() as stored:
                try:
                    yield io.BufferedReader(pyarrow.CompressedInputStream(stored, "gzip"))  # It takes zlib.
                except OSError as error:
                    # Arrow reports bad data with the type of a failed read, but without an error number.
                    if error.errno or type(error) is not OSError:
                        raise
                    raise _damaged(self.file, error) from None
        else:
            with ext.open_decompressed(self.file) as stream:
                yield stream

    def _walk(self, stream: BinaryIO, *, read: bool) -> Iterator[tuple[int, int, bytes]]:
        """Each range's offset, its size and, if `read`, its bytes."""

        def broken(reason: str) -> ext.DataError:
            # Never masked: without a record's length, nobody can tell where the next one starts.
            return ext.DataError(f"{self.locate(number)}: {reason}. Copy or prepare the file again.")

        end = number = 0
        while header := stream.read(_HEADER.size):
            if len(header) < _HEADER.size:
                raise broken("the file is cut off")
            if not _is_header(header):
                raise broken("its length fails its checksum, so the file is damaged, or not plain TFRecord")
            if (length := _HEADER.unpack(header)[0]) > ext.MAX_RECORD_BYTES:
                raise broken(f"the record is larger than the limit of {ext.MAX_RECORD_BYTES >> 20} MiB")
            start, size = end + _HEADER.size, length + _CHECKSUM_BYTES
            end, data = start + size, stream.read(size) if read else b""
            is_whole = len(data) == size if read else stream.seek(end) <= self.file.size
            if not is_whole:
                raise broken("the file is cut off")
            yield start, size, data
            number += 1


def _checksum(data: bytes) -> int:
    """CRC-32C, rotated and offset as TFRecord asks."""
    import google_crc32c

    crc = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def _is_header(head: bytes) -> bool:
    return len(head) >= _HEADER.size and _checksum(head[:8]) == _HEADER.unpack_from(head)[1]


def _head(file: ext.File) -> bytes:
    return file.read(0, min(file.size, _HEADER.size))


def _damaged(file: ext.File, error: Exception) -> ext.DataError:
    return ext.DataError(
        f"{file.path}: it is cut off or damaged, or cannot be read ({error!s:.200}). Copy or write it again."
    )


# ArrayRecord, which its own library reads

# Opening a file reads its whole index, so as many stay open as the process can spare.
_MOST_OPEN = min(4096, max(1, resource.getrlimit(resource.RLIMIT_NOFILE)[0] % 2**31 // 4))
_downloads: set[str] = set()  # the local copies of remote files that have been opened


class ArrayRecords(ext.NumberedShard):
    def __init__(self, file: ext.File, parse: Callable[[bytes], _Record]) -> None:
        super().__init__(file)
        self._parse = parse

    def count(self) -> int:
        with self._reader() as reader:
            return reader.num_records()

    def read(self, numbers: np.ndarray) -> Sequence[_Record]:
        with self._reader() as reader:
            values = reader.read(numbers.tolist())
        self.file.traffic.bytes_read += sum(map(len, values))
        return list(map(self._parse, values))

    def scan(self) -> Iterator[_Record]:
        for number in range(self.count()):
            with self._reader() as reader:
                reader.seek(number)  # Unlike a read by number, this keeps the group that it has decoded.
                value = reader.read()
            self.file.traffic.bytes_read += len(value)
            yield self._parse(value)

    def has_groups(self) -> bool:
        """Whether records are compressed several at a time, so that reading one decodes them all."""
        with self._reader() as reader:
            return not re.search(r"\bgroup_size:1\b", reader.writer_options_string() or "")

    @contextlib.contextmanager
    def _reader(self) -> Iterator[Any]:
        file, version = self.file, (self.file.version, self.file.touched, self.file.inode)
        try:
            reader, lock = _open_reader(file.local_path(), version, is_download="://" in file.path)
            with lock:
                yield reader
            file.local_path()  # It raises if the file changed during the read.
        except RuntimeError as error:
            _open_reader.cache_clear()  # A reader that has failed once keeps failing.
            raise _damaged(file, error) from None


@functools.lru_cache(maxsize=_MOST_OPEN)
def _open_reader(path: str, version: tuple[Any, ...], *, is_download: bool) -> tuple[Any, threading.Lock]:
    """A shared reader of one version of a file, and its lock. It closes when its last user drops it."""
    from array_record.python.array_record_module import ArrayRecordReader

    if is_download:
        # A reader would keep the disk space of a copy that has been evicted.
        if evicted := {copy for copy in list(_downloads) if not os.path.exists(copy)}:
            _downloads.difference_update(evicted)
            _open_reader.cache_clear()
        _downloads.add(path)
    reader = ArrayRecordReader(
        path, "readahead_buffer_size:0,max_parallelism:0", file_reader_buffer_size=1 << 15
    )
    if not reader.ok():
        reader.close()  # raises the reason
    return reader, threading.Lock()


os.register_at_fork(after_in_child=_open_reader.cache_clear)


# tf.train.Example, a protocol buffer

# Each message's fields in order, as (name, type, whether it repeats). A feature's list is declared as bytes,
# which is the same on the wire, so that its length can be checked before it takes any memory.
_MESSAGES = {
    "Example": [("features", "Features", False), ("feature_lists", "bytes", False)],
    "Features": [("entries", "Entry", True)],
    "Entry": [("name", "string", False), ("feature", "Feature", False)],
    "Feature": [("Bytes", "bytes", False), ("Floats", "bytes", False), ("Integers", "bytes", False)],
    "Bytes": [("values", "bytes", True)],
    "Floats": [("values", "float", True)],
    "Integers": [("values", "int64", True)],
}
_MOST_NUMBERS, _MOST_STRINGS = 32_000_000, 4_000_000


@functools.cache
def _message_classes() -> dict[str, Any]:
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    kinds = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="example.proto")
    for message_name, fields in _MESSAGES.items():
        message = file.message_type.add(name=message_name)
        for number, (name, kind, repeats) in enumerate(fields, 1):
            field = message.field.add(name=name, number=number)
            field.label = kinds.LABEL_REPEATED if repeats else kinds.LABEL_OPTIONAL
            if kind in _MESSAGES:
                field.type, field.type_name = kinds.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = getattr(kinds, f"TYPE_{kind.upper()}")
    return message_factory.GetMessages([file], descriptor_pool.DescriptorPool())


def parse_example(example: bytes, ids_column: str | None = None) -> _Record:
    r"""The record of an example. A list of one value becomes that value, unless it is a lone token's.

    Args:
        ids_column: The user's name for the ids. Without one, integers under `text`, where MaxText keeps
            them, become `input_ids`.

    >>> parse_example(b"\n\x11\n\x0f\n\x04text\x12\x07\x1a\x05\n\x03\x01\xac\x02")
    {'input_ids': array([  1, 300])}
    """
    from google.protobuf.message import DecodeError

    lists: dict[str, Any]
    try:
        parsed = _message_classes()["Example"].FromString(example)
        lists = {entry.name: _values(entry.feature) for entry in parsed.features.entries}
    except DecodeError:
        lists = {}
    except ext.BadContent as problem:
        return problem.with_traceback(None)
    if not lists or parsed.feature_lists or not all(isinstance(name, str) for name in lists):
        return ext.BadContent(
            f"it is {ext.quoted(example[:40])}, which is not a tf.train.Example with features. Write it "
            "again, or read other kinds of record with a format of your own."
        )
    if not ids_column and isinstance(lists.get("text"), np.ndarray) and "input_ids" not in lists:
        lists["input_ids"] = lists.pop("text")
    is_one_token = len(lists.get(ids_column or "input_ids", ())) == 1
    for name, values in lists.items():
        if len(values) == 1 and not (is_one_token and isinstance(values, np.ndarray)):
            lists[name] = values[0]
    return lists


def _values(feature: Any) -> np.ndarray | list[bytes]:
    for field, stored in feature.ListFields():
        if field.name == "Integers" and len(stored) > _MOST_NUMBERS:
            _check_count(int((np.frombuffer(stored, np.uint8) < 0x80).sum()), _MOST_NUMBERS)
        values = _message_classes()[field.name].FromString(stored).values
        if field.name == "Bytes":
            _check_count(len(values), _MOST_STRINGS)
            return list(values)
        return np.array(values, np.int64 if field.name == "Integers" else np.float32)
    return []


def _check_count(count: int, limit: int) -> None:
    if count > limit:
        raise ext.BadContent(f"one of its lists holds more than the limit of {limit:,} values. Split it.")
