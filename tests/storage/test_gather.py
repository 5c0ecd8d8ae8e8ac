"""Many ranges of many files in one read, and the tables of addresses that kernels take."""

import dataclasses
import gc
import weakref

import numpy as np
import pytest

import jax_pretrain_data as jpd
from jax_pretrain_data import ext
from jax_pretrain_data._src.core.addresses import addresses_of
from jax_pretrain_data._src.storage import native_reads
from jax_pretrain_data._src.storage.file import MemoryFile
from jax_pretrain_data._src.storage.gather import Gather
from tests.corpus.support import loader
from tests.storage.support import filesystem

SIZE = 300


@pytest.fixture(params=["compiled", "python"])
def stored(request, tmp_path, monkeypatch):
    """A gather of two files on disk and one in memory, and their contents."""
    if request.param == "python":
        monkeypatch.setattr(native_reads, "IS_AVAILABLE", False)
    contents, file_system = np.random.default_rng(0).integers(0, 256, (3, SIZE), np.uint8), filesystem({})
    for number, content in enumerate(contents):
        content.tofile(tmp_path / f"{number}.bin")
    files = [file_system.file(str(tmp_path / f"{number}.bin")) for number in range(3)]
    files[1] = MemoryFile.copy_of(files[1])
    return Gather(len(files), files.__getitem__, file_system), contents


def test_ranges_may_overlap_touch_or_be_empty(stored):
    (gather, contents), rng = stored, np.random.default_rng(1)
    for count in range(60):
        files, offsets = rng.integers(3, size=count), 10 * rng.integers(SIZE // 10, size=count)
        sizes = np.minimum(rng.choice([0, 7, 10, 20, 150], count), SIZE - offsets)
        expected = [
            contents[file, at : at + size] for file, at, size in zip(files, offsets, sizes, strict=True)
        ]
        assert gather.read_joined(files, offsets, sizes).tobytes() == b"".join(expected)


def test_consecutive_ranges_of_a_file_are_read_once(stored):
    ranges = [(0, 100, 11), (2, 0, 5), (0, 110, 11), (0, 121, 4)]
    buffer, starts = stored[0].read(*np.array(ranges).T.copy())
    assert (len(buffer), starts.tolist()) == (30, [0, 25, 10, 21])


@pytest.mark.parametrize("file", [0, 1])
@pytest.mark.parametrize(("offset", "size"), [(-1, 2), (SIZE - 1, 2), (5, -1), (0, 2**62), (2**63 - 1, 2)])
def test_a_range_outside_its_file_is_refused_by_name(stored, file, offset, size):
    with pytest.raises(jpd.DataError, match=f"{file}.bin: its index points outside"):
        stored[0].read(*np.array([(2, 0, 5), (file, offset, size)]).T.copy())


def test_addresses_keep_their_arrays_alive_and_no_longer():
    arrays = [np.arange(3), np.arange(5)]
    alive, last = weakref.ref(arrays[1]), addresses_of(arrays)[1:]
    del arrays
    gc.collect()
    assert last.tolist() == [alive().ctypes.data]
    del last
    assert alive() is None


class Overlapping(ext.TokenRangeShard):
    """Two records of two-byte ids, of which the second starts in the middle of an id of the first."""

    has_gaps = True

    def dtype(self):
        return np.dtype("<u2")

    def token_ranges(self):
        return [([0, 3], [3, 2])]


@dataclasses.dataclass(frozen=True, kw_only=True)
class OverlappingSource(ext.Format):
    def shards(self, files):
        return [Overlapping(files.file(str(self.path)))]


def test_records_that_overlap_at_an_odd_byte_keep_their_own_ids(tmp_path):
    (tmp_path / "ids").write_bytes(bytes([1, 0, 2, 0, 3, 0, 4]))
    sources = {"a": OverlappingSource(path=str(tmp_path / "ids"))}
    batch = loader(sources, packing={"length": 5}, batch_size=1, shuffle=False).batch(0)
    assert batch["input_ids"].tolist() == [[1, 2, 3, 3 << 8, 4 << 8]]
