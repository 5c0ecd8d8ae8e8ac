"""Reads a batch's ranges: in compiled code if all their files are local, or else file by file."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jax_pretrain_data._src.counting import groups, running_total
from jax_pretrain_data._src.kernels.addresses import addresses_in, join_at
from jax_pretrain_data._src.storage import buffers
from jax_pretrain_data._src.storage.file import File
from jax_pretrain_data._src.storage.filesystem import FileSystem
from jax_pretrain_data._src.storage.gather import native_reads
from jax_pretrain_data._src.storage.gather.chunks import Chunks
from jax_pretrain_data._src.storage.gather.native_reads import FAILED, FOREIGN, NATIVE, STATE, UNOPENED
from jax_pretrain_data._src.storage.overlap import THREADS, call_helpers, map_overlapping
from jax_pretrain_data._src.storage.watchdog import watched


class Gathered(NamedTuple):
    addresses: np.ndarray  # of each range that is not empty
    memory: Any  # They hold for as long as this and the `Gather` live.


class Gather:
    """Reads files that are numbered from 0, and opens each when it is first needed.

    Attributes:
        chunks: If it is set, objects in buckets are read through it.
    """

    def __init__(self, count: int, open_file: Callable[[int], File], files: FileSystem) -> None:
        self._open_file, self._file_system = open_file, files
        self._table = np.zeros((count, native_reads.FILE_COLUMNS), np.int64)
        self._files: dict[int, File] = {}
        self._pointed_to: dict[Any, Any] = {}  # Nothing leaves it, since another thread may still read.
        self.chunks: Chunks | None = None

    def read(self, files: np.ndarray, offsets: np.ndarray, sizes: np.ndarray) -> Gathered:
        order = files.argsort(kind="stable")  # so that each file is opened and checked once
        state, spans, span_of, buffered, wanted = native_reads.plan_spans(
            self._table, order, files, offsets, sizes
        )
        if state == UNOPENED:
            needed = np.unique(files[sizes != 0])
            map_overlapping(self._open, needed[self._table[needed, STATE] == UNOPENED].tolist())
            return self.read(files, offsets, sizes)
        if state == NATIVE:
            buffer = buffers.empty((buffered,), np.uint8)
            if not buffered or self._read_natively(spans, buffer):
                self._file_system.traffic.add(wanted)
                return Gathered(native_reads.addresses_of(spans, span_of, offsets, buffer), buffer)
            # Python retries, or names the cause. It may also accept a new stamp, which the table then needs.
            gathered = self.read_file_by_file(files, offsets, sizes)
            for number in np.unique(files[sizes != 0]).tolist():
                self._enter(number, self._files[number])
            return gathered
        return self.read_file_by_file(files, offsets, sizes)

    def read_joined(self, files: np.ndarray, offsets: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        gathered = self.read(files, offsets, sizes)
        out = buffers.empty((int(sizes.sum()),), np.uint8)
        join_at(gathered.addresses, sizes, out)
        return out

    def read_file_by_file(self, files: np.ndarray, offsets: np.ndarray, sizes: np.ndarray) -> Gathered:
        addresses = np.zeros(len(files), np.int64)

        def read_file(group: tuple[int, np.ndarray]) -> np.ndarray | None:
            number, places = group
            if not (own_sizes := sizes[places]).any():
                return None
            file = self._open(number) if self._table[number, STATE] == UNOPENED else self._files[number]
            if self.chunks and self._table[number, STATE] == FOREIGN:
                joined = self.chunks.read_ranges(file, offsets[places], own_sizes)
            else:
                joined = file.read_ranges(offsets[places], own_sizes)
            addresses[places] = addresses_in(joined, running_total(own_sizes)[:-1])
            return joined

        return Gathered(addresses, map_overlapping(read_file, groups(files)))

    def read_in_bulk(self, files: np.ndarray, offsets: np.ndarray, sizes: np.ndarray) -> Gathered:
        """For a pass over the files, whose ranges follow each other and are read as one."""
        starts_run = np.append(True, (files[1:] != files[:-1]) | (offsets[1:] != (offsets + sizes)[:-1]))
        firsts, run_of = np.flatnonzero(starts_run), starts_run.cumsum() - 1
        runs = self.read_file_by_file(files[firsts], offsets[firsts], np.add.reduceat(sizes, firsts))
        return Gathered((runs.addresses - offsets[firsts])[run_of] + offsets, runs.memory)

    def forget(self, files: np.ndarray) -> None:
        """Has the next read open these again. Opening can fail as reading can, so it is left to that."""
        self._table[files, STATE] = UNOPENED

    def _open(self, number: int) -> File:
        file = self._open_file(number)
        self._enter(number, file)
        return file

    def _enter(self, number: int, file: File) -> None:
        row = [FOREIGN] + [0] * (native_reads.FILE_COLUMNS - 1)
        if native_reads.IS_AVAILABLE and (native := file._native()):
            held = native.memory if native.path is None else np.frombuffer(native.path + b"\0", np.uint8)
            address = self._pointed_to.setdefault(native.path or id(held), held).ctypes.data
            row = [NATIVE, *((0, address) if native.path is None else (address, 0)), *native.stamp]
        self._files[number], self._table[number] = file, row

    def _read_natively(self, spans: np.ndarray, buffer: np.ndarray) -> bool:
        def read_share(share: np.ndarray) -> bool:
            call_helpers()
            return native_reads.read_spans(share, buffer, False) != FAILED

        with watched(self._files[native_reads.first_file(spans)].path, self._file_system.options.timeout / 2):
            done = native_reads.read_spans(spans, buffer, True)
            if done in (FAILED, len(spans)):
                return done != FAILED
            call_helpers()
            shares = np.array_split(spans[done:], min(THREADS, len(spans) - done))
            return all(map_overlapping(read_share, shares))
