import errno
import os

import numpy as np
import pytest

import jax_pretrain_data as jpd
from jax_pretrain_data._src.derived import Cache, EntryReader
from tests.storage.support import filesystem, noise, read_ranges

pytestmark = pytest.mark.xdist_group("emulators")

STREAM = noise(3000)


class Builder:
    def __init__(self, count=10):
        self.calls, self.count = 0, count

    def __call__(self, writer):
        self.calls += 1
        writer.write(STREAM)
        writer.add("grid", np.arange(6, dtype=np.int16).reshape(2, 3))
        for chunk in np.array_split(np.arange(self.count), 2):
            writer.append("counted", chunk)
        return {"note": 1}


def entry_in(folder, build, mode="auto", storage=None):
    return Cache(filesystem(storage or {}), str(folder), mode).entry("things", "key", build, of="a test")


def assert_sound(entry):
    assert entry.notes == {"note": 1}
    assert entry.array("grid").tolist() == [[0, 1, 2], [3, 4, 5]]
    assert entry.array("counted").tolist() == list(range(10))
    assert read_ranges(entry, (500, 2500), (0, 510)) == STREAM[500:] + STREAM[:510]


def only_file(folder):
    (path,) = (path for path in folder.rglob("*") if path.is_file())
    return path


def test_modes(tmp_path):
    build = Builder()
    with pytest.raises(jpd.ConfigError, match="cache: it is 'require'.*the things of a test.*prepare"):
        assert_sound(entry_in(tmp_path, build, "require"))
    for mode, calls in [("auto", 1), ("auto", 1), ("require", 1), ("rebuild", 2)]:
        assert_sound(entry_in(tmp_path, build, mode))
        assert build.calls == calls


def test_damage_anywhere_is_repaired(tmp_path, caplog):
    build, rng = Builder(), np.random.default_rng(0)
    assert_sound(entry_in(tmp_path, build))
    path = only_file(tmp_path)
    sound = path.read_bytes()
    for trial in range(150):
        at = int(rng.integers(len(sound))) if trial % 2 else len(sound) - 1 - int(rng.integers(500))
        flipped = sound[:at] + bytes([sound[at] ^ 1 << int(rng.integers(8))]) + sound[at + 1 :]
        swapped_pages = sound[512:1024] + sound[:512] + sound[1024:]
        path.write_bytes(
            [flipped, sound[:at], sound[:at].ljust(len(sound), b"\0"), swapped_pages][trial // 2 % 4]
        )
        assert_sound(entry_in(tmp_path, build))
    assert build.calls > 140 and "is damaged" in caplog.text  # Only padding between arrays goes unnoticed.


def test_an_entry_in_use_may_be_deleted_damaged_or_replaced(tmp_path):
    assert_sound(entry := entry_in(tmp_path, build := Builder()))
    only_file(tmp_path).unlink()
    assert_sound(entry)
    os.truncate(only_file(tmp_path), 100)
    assert_sound(entry)
    assert_sound(entry_in(tmp_path, Builder(), "rebuild"))
    assert_sound(entry)
    assert build.calls == 3


@pytest.mark.parametrize("where", ["disk", "s3"])
def test_replacements_in_a_row_are_not_mistaken_for_damage(where, request, tmp_path, monkeypatch, caplog):
    bucket = request.getfixturevalue("s3") if where == "s3" else None
    folder, storage = (bucket.url, bucket.storage()) if bucket else (tmp_path, {})
    assert_sound(entry_in(folder, Builder(), storage=storage))
    files, rivals, array = filesystem(storage), [1, 2, 3], EntryReader.array
    (stored,) = files.under(str(folder))
    content = stored.read(0, stored.size)

    def replaced_first(reader, name):
        if rivals:
            with files._write(stored.path) as out:  # Padding differs, so that the ETag does.
                out.write(content[:3100] + bytes([rivals.pop()]) + content[3101:])
            if not bucket:
                os.utime(stored.path, (0, len(rivals)))
        return array(reader, name)

    monkeypatch.setattr(EntryReader, "array", replaced_first)
    assert_sound(entry_in(folder, None, "require", storage))
    assert not rivals and "damaged" not in caplog.text


def test_the_loser_of_a_race_leaves_the_winners_file(tmp_path):
    def overtaken(writer):
        assert_sound(entry_in(tmp_path, Builder()))
        inodes.append(only_file_named(loser.key).stat().st_ino)
        return Builder()(writer)

    def only_file_named(name):
        return next(tmp_path.rglob(name))

    inodes, loser = [], entry_in(tmp_path, overtaken)
    assert_sound(loser)
    assert inodes == [only_file(tmp_path).stat().st_ino]


def test_a_build_that_comes_out_differently_stops_the_run(tmp_path):
    assert_sound(entry := entry_in(tmp_path, build := Builder()))
    only_file(tmp_path).unlink()
    build.count = 11
    with pytest.raises(jpd.DataError, match="came out differently"):
        read_ranges(entry, (0, 1))


def test_unreadable_data_is_not_blamed_on_the_cache(tmp_path):
    def build(writer):
        raise OSError(errno.EACCES, "Permission denied", "/data/a.jsonl")

    with pytest.raises(PermissionError, match="a.jsonl"):
        assert_sound(entry_in(tmp_path, build))
