"""A file behaves the same wherever it is stored."""

import dataclasses
import io
import os
import pickle
from pathlib import Path

import numpy as np
import pytest

import jax_pretrain_data as jpd
from jax_pretrain_data._src.storage.paths import find_files, has_suffix
from tests.storage.support import filesystem, noise, read_ranges

pytestmark = pytest.mark.xdist_group("emulators")

DATA = noise(200_000)


@dataclasses.dataclass
class Folder:
    url: str

    def storage(self):
        return {}

    def put(self, key, data):
        path = Path(self.url, key)
        path.parent.mkdir(parents=True, exist_ok=True)
        before = path.stat().st_mtime_ns if path.exists() else 0
        path.write_bytes(data)
        os.utime(path, ns=(0, before + 10**9))
        return str(path)

    def delete(self, key):
        Path(self.url, key).unlink()


@pytest.fixture(params=["disk", "s3", "az"])
def place(request, tmp_path):
    if request.param == "disk":
        return Folder(str(tmp_path))
    return request.getfixturevalue(request.param)


@pytest.fixture
def files(place):
    return filesystem(place.storage())


def test_ranges_may_overlap_repeat_and_be_empty(place, files):
    file = files.file(place.put("a b/%41 é#+.bin", DATA))
    ranges = [(150_000, 50_000), (5, 10), (0, 0), (7, 100), (5, 10), (90_000, 1), (200_000, 0)]
    assert read_ranges(file, *ranges) == b"".join(DATA[start : start + size] for start, size in ranges)
    assert read_ranges(file) == b""
    assert Path(file.local_path()).read_bytes() == DATA
    assert pickle.loads(pickle.dumps(file)).read(3, 4) == DATA[3:7]
    assert len(pickle.dumps(file)) < 2000
    for offset, size in [(199_999, 2), (-1, 1), (0, -1), (2**70, 1)]:
        with pytest.raises(jpd.DataError, match="points outside its 200,000 bytes"):
            file.read(offset, size)


def test_stream_acts_like_a_file(place, files):
    rng, expected = np.random.default_rng(0), io.BytesIO(DATA)
    with files.file(place.put("a", DATA)).open() as stream:
        for _ in range(15):
            offset, size = int(rng.integers(210_000)), int(rng.choice([1, 100, 70_000]))
            assert stream.seek(offset) == expected.seek(offset)
            for _ in range(2):
                assert (stream.read(size), stream.tell()) == (expected.read(size), expected.tell())
        stream.seek(-70_000, io.SEEK_END)
        assert stream.read() == DATA[-70_000:]


def test_identity_is_the_same_for_every_copy(place, files):
    place.put("copy", DATA)
    (listed,) = files.under(place.url)
    assert listed.identity == "adceaff50bacffb8dbe4ad1d11bbd678"  # Saved states depend on it.
    assert listed.cache_key == files.file(listed.path).cache_key
    edited = files.file(place.put("copy", DATA[:10_000] + b"edit" + DATA[10_004:]))
    assert edited.identity == listed.identity  # The edit lies between the samples.
    assert edited.cache_key != listed.cache_key


@pytest.mark.parametrize("replacement", [noise(200_000, seed=1), b"shorter"], ids=["same size", "shorter"])
def test_a_changed_file_is_a_data_error(place, files, replacement):
    file = files.file(place.put("a", DATA))
    stream = file.open()
    assert file.read(0, 4) == stream.read(4) == DATA[:4]
    place.put("a", replacement)
    for read in (lambda: file.read(100_000, 10), stream.read, file.local_path):
        with pytest.raises(jpd.DataError, match=f"{file.path}: the file changed"):
            read()


def test_a_deleted_file_is_named(place, files):
    file = files.file(place.put("a", DATA))
    place.delete("a")
    with pytest.raises(jpd.DataError, match=f"{file.path}: the file was deleted"):
        file.read(0, 1)
    assert files.file(file.path) is None


def test_folders_globs_and_lists(place, files):
    names = [
        "10.bin",
        "2.bin",
        "README.md",
        ".hidden.bin",
        "x/1.bin",
        "x/y/0.bin",
        ".git/3.bin",
        "z[1]/4.bin",
    ]
    for name in names:
        place.put(f"data/{name}", b"bytes")
    place.put("data_too/5.bin", b"bytes")
    place.put("data/x/some.list", b"# a comment\n../2.bin\r\n./y\n")

    def found(path):
        matches = find_files(files, f"{place.url}/{path}", has_suffix(".bin"))
        return [os.path.normpath(file.path).partition("/data/")[2] for file in matches]

    assert found("data") == found("data/") == ["2.bin", "10.bin", "x/1.bin", "x/y/0.bin", "z[1]/4.bin"]
    assert found("data/**/*.bin") == found("data/**/**/*.bin") == found("data")
    assert found("data/*.bin") == ["2.bin", "10.bin"]
    assert found("data/*/?.bin") == ["x/1.bin", "z[1]/4.bin"]
    assert found("data/[xz]/y/0.bin") == ["x/y/0.bin"]
    assert found("data/z[1]") == ["z[1]/4.bin"]
    assert found("data/.h*") == [".hidden.bin"]
    assert found("data/x/some.list") == ["2.bin", "x/y/0.bin"]
    with pytest.raises(jpd.ConfigError, match="matches no file"):
        found("dat")


def test_a_write_appears_whole_or_not_at_all(place, files):
    path = f"{place.url}/new/file"
    with pytest.raises(ZeroDivisionError), files._write(path) as out:
        out.write(b"half")
        raise ZeroDivisionError
    assert files.under(place.url) == []
    for content, overwrite, kept in [(b"1", False, b"1"), (b"2", False, b"1"), (b"3", True, b"3")]:
        with files._write(path, overwrite=overwrite) as out:
            out.write(content)
        assert files.file(path).read(0, 1) == kept
    with files._write(path):
        pass
    assert files.file(path).open().read() == b""
