import collections
import concurrent.futures
import gzip
import json
import os
import pickle
import shutil

import lmdb
import msgpack
import numpy as np
import pytest

import jax_pretrain_data as jpd
from jax_pretrain_data._src.core.errors import BadContent
from jax_pretrain_data._src.formats.lmdb import values
from jax_pretrain_data._src.formats.lmdb.source import Tree
from jax_pretrain_data._src.storage.filesystem import FileSystem
from tests.formats.columns import damaged_copies, spare_descriptors, token_lists

RECORDS = [{"input_ids": [i, i + 1]} for i in range(300)]
KEYS = {
    "decimal": lambda i: b"%d" % i,
    "padded": lambda i: b"%08d" % (i + 1),
    "big-endian with gaps": lambda i: (3 * i).to_bytes(4, "big"),
    "little-endian": lambda i: i.to_bytes(8, "little"),
}
ENCODINGS = {
    "json": lambda record: json.dumps(record).encode(),
    "msgpack": msgpack.packb,
    "pickle": pickle.dumps,
    "pickle 0": lambda record: pickle.dumps(record, 0),
    "gzip": lambda record: gzip.compress(pickle.dumps(record), mtime=0),
}
RICH = {
    "ids": np.arange(6, dtype=">i2").reshape(2, 3).T,
    "words": np.array(["a", "bc"]),
    "score": np.float32(0.5),
    "rest": collections.OrderedDict(a={1, 2}, b=(b"", b"\xff", None)),
}


def decode(value):
    return values.decode(value)[0]


def write(path, items, subdir=False):
    with (
        lmdb.open(str(path), subdir=subdir, sync=False) as environment,
        environment.begin(write=True) as writing,
    ):
        for key, value in items.items():
            writing.put(key, value)
    return jpd.sources.Lmdb(path=path)


@pytest.mark.parametrize("keys", KEYS)
def test_records_come_in_index_order(tmp_path, keys):
    items = {KEYS[keys](i): pickle.dumps(record) for i, record in enumerate(RECORDS)}
    source = write(tmp_path / "db", items | {b"__len__": b"300"}, subdir=keys == "padded")
    assert (len(source), source[299], source[10]) == (300, RECORDS[299], RECORDS[10])
    assert token_lists(source) == [record["input_ids"] for record in RECORDS]


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_the_encoding_of_a_value_is_recognised(tmp_path, encoding):
    assert write(tmp_path / "a.lmdb", {b"0": ENCODINGS[encoding](RECORDS[0])})[0] == RECORDS[0]


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_numpy_and_containers_are_unpickled(protocol):
    record = decode(pickle.dumps(RICH, protocol))
    np.testing.assert_equal(record, RICH)
    assert type(record["ids"]) is np.ndarray


def test_numpy_1_module_names_are_allowed():
    np.testing.assert_equal(decode(pickle.dumps(RICH, 3).replace(b"numpy._core", b"numpy.core")), RICH)


def test_a_pickle_that_would_run_code_is_refused_by_name(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    source = write(tmp_path / "a.lmdb", {b"0": pickle.dumps(RECORDS[0]), b"1": pickle.dumps(MakesFolder())})
    with pytest.raises(jpd.DataError, match="a.lmdb record 1: its pickle refers to 'posix.mkdir'"):
        token_lists(source)
    assert not (tmp_path / "made").exists()
    assert token_lists(source, bad_records="mask") == [[0, 1]]


def test_values_beyond_the_limits_are_refused(monkeypatch):
    monkeypatch.setattr(values, "MAX_RECORD_BYTES", 1 << 16)
    cycle, doubling = [], []
    cycle.append(cycle)
    for _ in range(60):
        doubling = [doubling, doubling]
    for value, message in [
        (pickle.dumps({"a": np.array([None])}), "NumPy array of type 'O8'"),
        (pickle.dumps({"a": cycle}), "deeper than the limit"),
        (pickle.dumps({"a": doubling}), "repeats the same lists"),
        (b"\x80\x03}r\xff\xff\xff\x7f.", "cut off or damaged"),
        (b"[" * 5000, "deeper than the limit"),
        (gzip.compress(bytes(1 << 20)), "larger than the limit"),
        (b"\xff\xd8\xff", "not valid JSON, msgpack or pickle"),
    ]:
        assert message in str(decode(value))


@pytest.mark.usefixtures("memory_cap")
def test_damaged_values_are_only_ever_bad_content():
    stored = [encode(RECORDS[299]) for encode in ENCODINGS.values()] + [
        pickle.dumps(RICH, i) for i in (2, 4, 5)
    ]
    kinds = collections.Counter(type(decode(copy)) for value in stored for copy in damaged_copies(value, 300))
    assert kinds.keys() == {dict, BadContent}


def test_bad_files_name_the_cause(tmp_path):
    with pytest.raises(jpd.DataError, match="it has the key b'image-1'"):
        len(write(tmp_path / "words.lmdb", {b"0": b"{}", b"image-1": b"{}"}))
    jpd.sources.Lmdb.write(tmp_path / "a.lmdb", RECORDS)
    data = (tmp_path / "a.lmdb").read_bytes()
    for content in (b"", b"text" * 5000, data[:100], data[:8192], data[:-4096], data[:-1]):
        (tmp_path / "cut.lmdb").write_bytes(content)
        with pytest.raises(jpd.DataError, match="cut.lmdb: it is cut off or damaged"):
            token_lists(jpd.sources.Lmdb(path=tmp_path / "cut.lmdb"))


@pytest.mark.parametrize("version", [0, 1])
def test_a_deep_tree_with_large_and_rewritten_values_reads_as_the_library_reads_it(tmp_path, version):
    path, random = str(tmp_path / "a.lmdb"), np.random.default_rng(0)
    pytest.importorskip("lmdb", "3", reason="older ones cannot choose the version of their files")
    with lmdb.open(path, 1 << 26, subdir=False, sync=False, lib_version=version) as environment:
        for _ in range(3 + version):  # so that either meta page is the newer
            with environment.begin(write=True) as writing:
                for number, size in random.integers((2000, 3000), size=(600, 2)).tolist():
                    writing.put(
                        b"%0*d" % (200 + number % 2, number),
                        json.dumps({"text": "x" * size, "n": number}).encode(),
                    )
                    writing.delete(b"%0200d" % (number + 2))
        with environment.begin() as reading:
            expected = sorted((json.loads(value) for _, value in reading.cursor()), key=lambda one: one["n"])
        assert environment.stat()["depth"] >= 3
        assert list(jpd.sources.Lmdb(path=path)) == expected


def test_named_databases_are_refused(tmp_path):
    with lmdb.open(str(tmp_path), max_dbs=1) as environment:
        environment.open_db(b"train")
    with pytest.raises(jpd.DataError, match="the key b'train' is a named database"):
        len(jpd.sources.Lmdb(path=tmp_path))


@pytest.mark.usefixtures("memory_cap")
def test_no_damage_to_the_tree_crashes_or_loses_a_record(tmp_path):
    path, random = tmp_path / "a.lmdb", np.random.default_rng(0)
    jpd.sources.Lmdb.write(path, [*RECORDS[:99], {"text": "x" * 5000}])
    data, refused = path.read_bytes(), 0
    for _ in range(400):
        copy = bytearray(data)
        # Mostly in a page's header and node offsets. The meta pages come first.
        copy[4096 * random.integers(len(data) // 4096) + random.integers(random.choice([24, 140, 4096]))] ^= (
            0x55
        )
        path.write_bytes(copy)
        try:
            assert len(list(Tree(FileSystem().file(str(path))).items())) in (100, 0)  # 0 before the commit
        except jpd.DataError:
            refused += 1
    assert refused > 50


def test_threads_and_sources_share_a_file_under_any_name(tmp_path):
    jpd.sources.Lmdb.write(tmp_path / "a.lmdb", RECORDS)
    (tmp_path / "link").symlink_to(tmp_path / "a.lmdb")
    sources = [jpd.sources.Lmdb(path=tmp_path / name) for name in ("a.lmdb", "link")]
    sources.append(pickle.loads(pickle.dumps(sources[0])))
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda i: sources[i % 3][i], range(300))) == RECORDS


def test_many_files_need_few_descriptors(tmp_path):
    jpd.sources.Lmdb.write(tmp_path / "0.lmdb", RECORDS[:1])
    for number in range(1, 100):
        shutil.copy(tmp_path / "0.lmdb", tmp_path / f"{number}.lmdb")
    with spare_descriptors(30):
        assert list(jpd.sources.Lmdb(path=tmp_path, allow="duplicate_files")) == RECORDS[:1] * 100


def test_write_is_atomic_and_replaces_only_on_request(tmp_path):
    path = tmp_path / "a.lmdb"
    large = [{"input_ids": np.full(1 << 20, i, np.int32)} for i in range(4)]  # more than LMDB's first map
    jpd.sources.Lmdb.write(path, iter(large))
    with pytest.raises(FileExistsError, match="overwrite=True"):
        jpd.sources.Lmdb.write(path, RECORDS)
    with pytest.raises(jpd.DataError, match="record 1 could not be read back: .*'pathlib"):
        jpd.sources.Lmdb.write(path, [RECORDS[0], {"file": path}], overwrite=True)
    assert os.listdir(tmp_path) == ["a.lmdb"]
    np.testing.assert_equal(list(jpd.sources.Lmdb(path=path)), large)
    jpd.sources.Lmdb.write(path, RECORDS[:2], overwrite=True)
    assert list(jpd.sources.Lmdb(path=path)) == RECORDS[:2]


def test_write_keeps_a_file_that_appears_meanwhile(tmp_path):
    def records():
        (tmp_path / "a.lmdb").write_text("theirs")
        yield RECORDS[0]

    with pytest.raises(FileExistsError):
        jpd.sources.Lmdb.write(tmp_path / "a.lmdb", records())
    assert (tmp_path / "a.lmdb").read_text() == "theirs"
