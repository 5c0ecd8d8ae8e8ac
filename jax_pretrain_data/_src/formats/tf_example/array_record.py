"""ArrayRecord files, of which only so many are open at once."""

import contextlib
import functools
import os
import re
import resource
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jax_pretrain_data._src.formats import ext

MAGIC = b"\x83\xaf\x70\xd1\x0d\x88\x4a\x3f"
# Opening a file reads its whole index, so as many stay open as the process can spare.
_MOST_OPEN = min(4096, max(1, resource.getrlimit(resource.RLIMIT_NOFILE)[0] % 2**31 // 4))


_downloads: set[str] = set()


@functools.lru_cache(maxsize=_MOST_OPEN)
def _open(path: str, version: tuple[Any, ...], is_download: bool) -> tuple[Any, threading.Lock]:
    """A reader closes when its last user drops it."""
    from array_record.python.array_record_module import ArrayRecordReader

    if is_download:
        # A reader would keep the disk space of a copy that has been evicted.
        if evicted := {copy for copy in list(_downloads) if not os.path.exists(copy)}:
            _downloads.difference_update(evicted)
            _open.cache_clear()
        _downloads.add(path)
    reader = ArrayRecordReader(
        path, "readahead_buffer_size:0,max_parallelism:0", file_reader_buffer_size=1 << 15
    )
    if not reader.ok():
        reader.close()  # raises the reason
    return reader, threading.Lock()


os.register_at_fork(after_in_child=_open.cache_clear)


class ArrayRecordFile:
    def __init__(self, file: ext.File) -> None:
        self._file = file

    @contextlib.contextmanager
    def _reader(self) -> Iterator[Any]:
        file = self._file
        try:
            reader, lock = _open(
                file.local_path(), (file.version, file.touched, file.inode), "://" in file.path
            )
            with lock:
                yield reader
            file.local_path()  # It raises if the file changed during the read.
        except RuntimeError as error:
            _open.cache_clear()  # A reader that has failed once keeps failing.
            raise ext.DataError(
                f"{self._file.path}: it is cut off or damaged, or cannot be read ({str(error)[:200]!r}). "
                "Copy or prepare it again."
            ) from None

    def __len__(self) -> int:
        with self._reader() as reader:
            return reader.num_records()

    def read(self, records: np.ndarray) -> Sequence[bytes]:
        with self._reader() as reader:
            values = reader.read(records.tolist())
        self._file.traffic.bytes_read += sum(map(len, values))
        return values

    def has_groups(self) -> bool:
        """Whether records are compressed several at a time, so that reading one decodes them all."""
        with self._reader() as reader:
            return not re.search(r"\bgroup_size:1\b", reader.writer_options_string() or "")

    def scan(self) -> Iterator[bytes]:
        for number in range(len(self)):
            with self._reader() as reader:
                reader.seek(number)  # Unlike a read by number, this keeps the group that it has decoded.
                value = reader.read()
            self._file.traffic.bytes_read += len(value)
            yield value
