"""A bucket gives the files that a disk does, from few requests."""

import contextlib
import os
import random
import re

import hypothesis
import pytest
from hypothesis import strategies as st

import jax_pretrain_data as jpd
from benchmarks.slow_store import slow_store
from jax_pretrain_data._src.derived import open_cache
from jax_pretrain_data._src.formats.arrow.source import find_tables
from jax_pretrain_data._src.formats.image_text.tsv import side_file
from jax_pretrain_data._src.formats.megatron.corpus import find_corpora
from jax_pretrain_data._src.storage.paths import find_files, has_suffix, natural_order
from tests.storage.support import filesystem

pytestmark = pytest.mark.xdist_group("emulators")

NESTED = [f"data/{year}/{month}/{part}.bin" for year in range(5) for month in range(12) for part in range(3)]


class Bucket:
    """A folder, which is also a bucket of a server that counts requests."""

    def __init__(self, folder, store):
        self.folder, self.url, self._store = folder, f"s3://{folder.name}", store
        self.files, self._counted = filesystem(store.storage), (0, 0)
        self.requests()

    def put(self, keys, content=b"bytes"):
        for key in keys:
            (self.folder / key).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / key).write_bytes(content)

    def requests(self):
        """Pages of listings, and other requests, since the last call."""
        before, self._counted = self._counted, (self._store.counts.listings, self._store.counts.others)
        return self._counted[0] - before[0], self._counted[1] - before[1]

    def found(self, *entries, **keys):
        """The keys that `entries` stand for, which are the same on the disk."""
        results = []
        for root in (str(self.folder), self.url):
            paths, results = tuple(f"{root}/{entry}" for entry in entries), [*results, None]
            with contextlib.suppress(jpd.ConfigError):
                found = find_files(self.files, paths, has_suffix(".bin"), **keys)
                results[-1] = [file.path.removeprefix(f"{root}/") for file in found]
        assert results[0] == results[1], entries
        return results[0]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("buckets")
    with slow_store(folder, 0) as store:
        yield folder, store


@pytest.fixture
def counted(server):
    folder, store = server
    return Bucket(folder / f"bucket{len(os.listdir(folder))}", store)


@pytest.mark.parametrize(
    ("path", "requests"),
    [("data", (1, 3)), ("data/**/*.bin", (1, 0)), ("data/*/*/?", (1, 0)), ("data/[0-4]/*/*.bin", (1, 0))],
)
def test_many_folders_are_one_listing(counted, path, requests):
    counted.put(NESTED)
    assert counted.found(path, implied_suffixes=(".idx", ".bin")) == NESTED
    assert counted.requests() == requests


def test_many_entries_are_one_listing(counted):
    counted.put(NESTED)
    prefixes = [key.removesuffix(".bin") for key in reversed(NESTED)]
    assert counted.found(*prefixes, implied_suffixes=(".idx", ".bin")) == NESTED[::-1]
    assert counted.found(*(f"data/{year}" for year in range(5))) == NESTED
    assert counted.requests() == (2, 0)
    assert counted.found(*NESTED, "data/0/0/missing.bin") is None


def test_large_neighbours_are_not_listed_to_their_end(counted):
    counted.put(["data/en-0/a.bin", "data/en-1/a.bin", "data/a.bin", "data/b.bin"])
    (counted.folder / "data/.cache").mkdir()
    for number in range(12_000):
        os.link(counted.folder / "data/a.bin", counted.folder / f"data/.cache/{number}")
    for entries in (["data"], ["data/en-*/*.bin"], ["data/a.bin", "data/b.bin", "data/en-0/a.bin"]):
        assert counted.found(*entries)
        assert counted.requests()[0] <= 6


@pytest.mark.parametrize("seed", range(6))
def test_random_trees_and_paths(counted, limits, seed):
    limits(keys_per_page=2)  # so that some listings are given up
    rng, folders, names = random.Random(seed), ["a", "a-1", "b", ".h"], ["0.bin", "a.bin", ".1.bin", "c.md"]

    def path(folders, names):
        return "/".join([*rng.choices(folders, k=rng.randrange(4)), rng.choice(names)])

    keys = sorted({path(folders, names) for _ in range(60)})
    counted.put(keys[::2]), counted.put(keys[1::2], b"")
    wild = [*folders, "*", "**", "a*", "[ab]", ".*"]
    assert sum(bool(counted.found(path(wild, [*wild, *names, "*.bin", ""]))) for _ in range(40)) >= 10
    for _ in range(10):
        assert counted.found(*rng.sample(keys, rng.randrange(1, 12)))


def test_what_lies_beside_the_files_costs_no_request(counted):
    counted.put(f"tables/{number}/{name}" for number in range(30) for name in ("a.parquet", "b.lineidx"))
    found = find_tables(counted.files, f"{counted.url}/tables")
    assert len(found) == 30 and all(side_file(counted.files, file, ".linelist") is None for file in found)
    assert counted.files.as_listed().file(f"{counted.url}/tables/7//b.lineidx").size == 5
    assert counted.requests() == (1, 1)


@pytest.mark.parametrize(
    "entries", [["data/*/*.idx"], [f"data/{n}/a" for n in range(30)]], ids=["glob", "list"]
)
def test_a_corpus_finds_its_partner_in_the_listing(counted, entries):
    counted.put(f"data/{number}/a.{suffix}" for number in range(30) for suffix in ("bin", "idx"))
    assert len(find_corpora(counted.files, tuple(f"{counted.url}/{entry}" for entry in entries))) == 30
    assert counted.requests() == (1, 0)


def test_only_what_lies_beside_is_answered_from_an_earlier_listing(s3):
    files, first = filesystem(s3.storage()), s3.put("data/a.bin", b"a")
    find_files(files, f"{s3.url}/data", has_suffix(".bin"))
    later = s3.put("data/b.bin", b"b")
    assert files.as_listed().file(later) is None and files.file(later)
    assert [file.path for file in find_files(files, f"{s3.url}/data", has_suffix(".bin"))] == [first, later]
    assert files.as_listed().file(later)


def test_markers_of_folders_are_told_from_empty_files(s3):
    for key, content in {
        "a.bin": b"",
        "b.bin/": b"",
        "c.bin": b"c",
        "c.bin/": b"",
        "d.bin/": b"mark",
    }.items():
        s3.put(f"data/{key}", content)
    s3.put("data/d.bin/e.bin", b"e")
    for path in ("data", "data/**/*.bin"):
        found = find_files(filesystem(s3.storage()), f"{s3.url}/{path}", has_suffix(".bin"))
        assert [(file.name, file.size) for file in found] == [("a.bin", 0), ("c.bin", 1), ("e.bin", 1)]


def test_an_odd_key_in_a_folder_that_is_not_searched_does_no_harm(s3):
    s3.put("data/.trash//a.bin", b"a")
    url = s3.put("data/x/a.bin", b"a")
    assert [file.path for file in filesystem(s3.storage()).under(f"{s3.url}/data")] == [url]


@hypothesis.given(st.lists(st.text("0019a-/.é", max_size=8)))
def test_natural_order_compares_text_and_numbers_in_turn(paths):
    def plainly(path):
        return [int(part) if i % 2 else part for i, part in enumerate(re.split("([0-9]+)", path))], path

    assert sorted(paths, key=natural_order) == sorted(paths, key=plainly)


def test_what_takes_reads_to_learn_is_kept_in_the_cache(counted):
    for number in range(5):
        counted.put([f"text/{number}/a.txt", f"saved/{number}/a.arrow", f"saved/{number}/data-0-of-1.arrow"])
        counted.put([f"text/{number}/empty.txt"], b"")
        counted.put([f"saved/{number}/state.json"], b'{"_data_files": [{"filename": "a.arrow"}]}')
    open_cache(counted.files)
    for is_first in (True, False):
        texts = find_files(counted.files, f"{counted.url}/text", has_suffix(".txt", ".gz"))
        assert [file.name for file in texts] == ["a.txt", "empty.txt"] * 5
        assert [file.name for file in find_tables(counted.files, f"{counted.url}/saved")] == ["a.arrow"] * 5
        assert is_first != (counted.requests() == (2, 2))
