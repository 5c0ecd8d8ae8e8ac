"""Downloads to a disk that is far smaller than `download_gigabytes`."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

import jax_pretrain_data as jpd
from jax_pretrain_data._src.storage.remote import network_file
from tests.storage.support import filesystem, noise

pytestmark = pytest.mark.usefixtures("only_loopback")

MEBIBYTE = 1 << 20
DATA = noise(MEBIBYTE)


@pytest.fixture
def disk(cache_dir):
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=5300k", "tmpfs", cache_dir], check=True)
    yield cache_dir
    subprocess.run(["umount", "--lazy", cache_dir], check=True)


def kept(disk):
    return "".join(sorted(path.name[-1] for path in (disk / "downloads").glob("[!.]*")))


def test_old_copies_make_way_and_leave_a_tenth_free(s3, disk):
    files = filesystem(s3.storage())
    for age, name in enumerate("abcdefg"):
        copy = Path(files.file(s3.put(name, DATA)).local_path())
        assert copy.read_bytes() == DATA and shutil.disk_usage(disk).free >= 530 * 1024
        os.utime(network_file._note(copy), (age, age))
    assert kept(disk) == "defg"
    (disk / "checkpoint").write_bytes(DATA)
    files.file(s3.put("h", DATA)).local_path()
    assert kept(disk) == "fgh"


def test_fresh_copies_are_waited_for_rather_than_the_disk_filled(s3, disk, limits):
    limits(seconds_to_open_download=1)
    files = filesystem(s3.storage())
    for file in [files.file(s3.put(name, DATA * 3)) for name in "ab"]:
        assert Path(file.local_path()).read_bytes() == DATA * 3
    assert kept(disk) == "b"


def test_what_cannot_fit_is_refused_before_it_is_fetched(s3, disk):
    file = filesystem(s3.storage()).file(s3.put("a", DATA * 6))
    with pytest.raises(jpd.ConfigError, match="cache_dir: cannot write a copy of s3://.*No space left"):
        file.local_path()
    assert file.traffic.bytes_read == 0 and kept(disk) == ""
