import gzip
import io
import pickle
import tarfile

import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest

import jax_pretrain_data as jpd
from jax_pretrain_data._src.formats import ext
from jax_pretrain_data.sources import Webdataset
from tests.formats.columns import documents
from tests.formats.foreign import as_they_read, outcomes_of_damage, records
from tests.other_writers import FOLDER
from tests.storage.test_compression import CODECS

OUR_NAMES = {"__key__": "key", "jpg": "image", "txt": "text", "cls": "label"}


def archive(members, format=tarfile.USTAR_FORMAT):
    """A member is a name and its content, or a header."""
    with tarfile.open(fileobj=(stored := io.BytesIO()), mode="w", format=format) as tar:
        for member in members:
            if isinstance(member, tarfile.TarInfo):
                tar.addfile(member)
            else:
                tar.addfile(header(member[0], size=len(member[1]), mtime=1.5), io.BytesIO(member[1]))
    return stored.getvalue()


def header(name, **fields):
    info = tarfile.TarInfo(name)
    for field, value in fields.items():
        setattr(info, field, value)
    return info


def saved(folder, content, name="a.tar", **keys):
    (folder / name).write_bytes(content if isinstance(content, bytes) else archive(content))
    return Webdataset(path=folder / name, **keys)


def npy(array):
    np.save(stored := io.BytesIO(), array)
    return stored.getvalue()


def test_we_read_what_the_library_does():
    expected = as_they_read("webdataset")["records"]
    expected = [{OUR_NAMES.get(name, name): value for name, value in one.items()} for one in expected]
    source = Webdataset(path=FOLDER / "webdataset", allow="duplicate_files")
    assert records(source) == expected
    assert documents(source, length=256) == [one["text"] for one in expected]


def test_where_reaches_the_keys_of_json():
    widths = [one["json"]["width"] for one in as_they_read("webdataset")["records"]]
    source = Webdataset(path=FOLDER / "webdataset", where={"json.width": {"min": 50}})
    assert [one["json"]["width"] for one in source] == [width for width in widths if width >= 50] != widths


def test_images_are_read_in_place(tmp_path):
    loader = jpd.Loader(
        sources={"a": Webdataset(path=FOLDER / "webdataset/b.tar")},
        transforms=[{"kind": "decode_image", "size": 4}],
        batch_size=4,
        cache_dir=tmp_path,
    )
    assert loader.batch(0)["label"].tolist() == [3] * 4
    assert sorted(span.record for (span,) in loader.trace(0)) == [0, 1, 2, 3]
    assert not any(b"JFIF" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


@pytest.mark.parametrize("name", ["a.tar", "a.tgz"])
def test_what_makes_a_record(tmp_path, name):
    (tmp_path / "secret").write_text("secret")
    content = archive(
        [
            ("__meta__/a.txt", b"no"),
            header("d", type=tarfile.DIRTYPE),
            ("d/a.left.PNG", b"1"),
            ("d/._a.txt", b"macOS"),
            ("README", b"no"),
            header("d/a.jpg", type=tarfile.SYMTYPE, linkname=str(tmp_path / "secret")),
            ("d/a.txt", b"\xef\xbb\xbfa"),
            ("../b.jpg", b"2"),
            ("../b.png", b"3"),
            ("d/a.txt", b"again"),
        ]
    )
    source = saved(tmp_path, gzip.compress(content) if name == "a.tgz" else content, name)
    assert [source[number] for number in range(len(source))] == [
        {"key": "d/a", "left.png": b"1", "text": "a"},
        {"key": "../b", "jpg": b"2", "png": b"3"},
        {"key": "d/a", "text": "again"},
    ]


@hypothesis.given(
    st.lists(st.text("aé/", max_size=130), min_size=1, max_size=4),
    st.sampled_from([tarfile.GNU_FORMAT, tarfile.PAX_FORMAT]),
    st.sampled_from([0, 1, 511, 512, 513]),
)
def test_names_and_sizes_of_any_length(tmp_path_factory, names, format, size):
    expected = [
        {"key": f"k{name}{number}", "text": "t" * size, "x": b"y"} for number, name in enumerate(names)
    ]
    members = [
        (f"{one['key']}.{kind}", data)
        for one in expected
        for kind, data in [("txt", b"t" * size), ("x", b"y")]
    ]
    assert list(saved(tmp_path_factory.mktemp("tar"), archive(members, format))) == expected


def test_a_range_of_numbers_and_img2datasets_companions(tmp_path):
    for number in range(8, 12):
        saved(tmp_path, [("a.txt", b"%d" % number)], f"{number:05}.tar")
        for companion in (".parquet", "_stats.json", ".tar.idx"):
            (tmp_path / f"{number:05}{companion}").write_text(f"{number}{companion}")
    assert documents(Webdataset(path=tmp_path)) == ["8", "9", "10", "11"]
    assert documents(Webdataset(path=tmp_path / "{00009..00010}.tar")) == ["9", "10"]
    assert documents(Webdataset(path=tmp_path / "*")) == ["8", "9", "10", "11"]
    with pytest.raises(jpd.ConfigError, match="00012.tar' matches no file"):
        len(Webdataset(path=tmp_path / "{00009..00012}.tar"))


def test_a_mistyped_range_is_refused_before_it_is_spelt_out(tmp_path, monkeypatch):
    saved(tmp_path, [], "0000000.tar")
    counts, find_files = [], ext.find_files
    monkeypatch.setattr(ext, "find_files", lambda *call: counts.append(len(call[1])) or find_files(*call))
    with pytest.raises(jpd.ConfigError, match="9999999.tar' matches no file"):
        len(Webdataset(path=tmp_path / "{0000000..9999999}.tar"))
    assert counts == [2]


@pytest.mark.parametrize("read", [len, documents])
@pytest.mark.parametrize("name", ["a.tar", "a.tgz"])
@pytest.mark.parametrize("kinds", [("png", "txt"), ("txt", "json"), ("json", "txt")], ids=str)
def test_members_that_lie_apart_are_refused(tmp_path, limits, read, name, kinds):
    limits(chunk_records=2)
    content = archive([(f"{key}.{kind}", b"1") for kind in kinds for key in "abcde"])
    with pytest.raises(jpd.DataError, match="members of the record 'a' are not neighbours.*--sort=name"):
        read(saved(tmp_path, gzip.compress(content) if name == "a.tgz" else content, name))


@pytest.mark.parametrize(
    ("name", "codec"),
    [
        ("a.tar", ""),
        ("a.tar", "gz"),
        ("a.tgz", "gz"),
        ("a.tar.bz2", "bz2"),
        ("a.tbz2", "bz2"),
        ("a.txz", "xz"),
    ],
)
def test_compression_is_undone_at_both_levels(tmp_path, name, codec):
    members = {"a.txt.gz": b"one", "a.json.gz": b'{"n": 1}', "a.cls.gz": b"3", "a.nii.gz": b"scan"}
    content = archive([(member, gzip.compress(data)) for member, data in members.items()])
    saved(tmp_path, CODECS[codec](content) if codec else content, name)
    source = Webdataset(path=tmp_path)
    assert list(source) == [{"key": "a", "text": "one", "json": {"n": 1}, "label": 3, "nii": b"scan"}]
    assert documents(source) == ["one"]


class Explosive:
    def __reduce__(self):
        return pytest.fail, ("a pickle ran",)


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ([("a.txt", b"1"), ("a.TXT", b"2")], "two members named 'a.TXT'"),
        ([("a.txt", b"\xff")], "'a.txt': it is not a valid .txt file"),
        ([("a.txt.gz", gzip.compress(b"one")[:-3])], "'a.txt.gz': it is not whole gzip data"),
        ([("a.x.gz", gzip.compress(bytes(1 << 20)) * 257)], "unpacked, the record is over 256 MiB"),
        ([("a.pyd.gz", gzip.compress(pickle.dumps(Explosive())))], "it is a pickle"),
        ([("a.cls", b"cat")], "not a valid .cls file"),
        ([("a.json", b"{")], "'a.json': it is not valid JSON"),
        ([("a.json", b"[" * 200 + b"]" * 200)], "nested deeper"),
        ([("a.pyd", pickle.dumps(Explosive()))], "it is a pickle.*unused: pyd"),
        ([("a.npy", npy(np.array([Explosive()])))], "array of Python objects"),
        ([("a.npy", npy(np.zeros(3))[:-1])], "cut off or damaged"),
    ],
)
def test_a_bad_record(tmp_path, members, message):
    source = saved(tmp_path, [("0.txt", b"good"), *members])
    assert source[0]["text"] == "good"
    with pytest.raises(jpd.DataError, match=f"a.tar record 1: .*{message}"):
        source[1]


def test_a_pickle_can_be_set_aside(tmp_path):
    members = [("a.txt", b"a"), ("a.pyd", pickle.dumps(Explosive()))]
    assert documents(saved(tmp_path, members, columns={"unused": "pyd"})) == ["a"]


SOUND = archive([("a.txt", b"1"), ("b.txt", b"2"), ("c.txt", b"3")])


@pytest.mark.usefixtures("memory_cap")
@pytest.mark.parametrize("read", [len, documents])
@pytest.mark.parametrize(
    ("content", "message"),
    [
        *((SOUND[:size], "cut off") for size in (0, 100, 512, 513, 1024, 3072)),
        (SOUND[:1024] + b"x" + SOUND[1025:], "from its member 'a.txt' on .a header is damaged"),
        (SOUND[:1024] + bytes(512) + SOUND[1536:], "more follows its end"),
        (SOUND + SOUND, "joined with `cat`"),
        (header("x", type=tarfile.XHDTYPE, size=2**32).tobuf(tarfile.GNU_FORMAT), "a header claims"),
        (header("a.txt", size=2**40).tobuf(tarfile.GNU_FORMAT), "over the limit of 256 MiB"),
        (header("README", size=2**70).tobuf(tarfile.GNU_FORMAT), "cut off"),
        (SOUND[:1024] + header("a", size=-1024).tobuf(tarfile.GNU_FORMAT), "negative"),
        (header("x", type=tarfile.XHDTYPE).tobuf(tarfile.GNU_FORMAT) * 2000, "damaged"),
    ],
)
def test_a_damaged_shard(tmp_path, read, content, message):
    with pytest.raises(jpd.DataError, match=f"a.tar: .*{message}"):
        read(saved(tmp_path, content))


@pytest.mark.usefixtures("memory_cap")
@pytest.mark.parametrize("name", ["a.tar", "a.tar.gz"])
def test_fuzz(tmp_path, name):
    members = [
        (f"{key}.{kind}", data) for key in ("a", "é") for kind, data in [("json", b"[1]"), ("npy", npy([1]))]
    ]
    content = archive(members, tarfile.PAX_FORMAT).rstrip(b"\0").ljust(8704, b"\0")
    assert len(saved(tmp_path, gzip.compress(content) if name.endswith("gz") else content, name)) == 2
    outcomes = outcomes_of_damage(tmp_path / name, lambda: records(Webdataset(path=tmp_path)))
    assert all(len(outcome) >= 2 for outcome in outcomes)


@pytest.mark.usefixtures("memory_cap")
def test_fuzz_of_headers_that_pass_their_checksum(tmp_path):
    sound = archive(
        [(f"{key}.{kind}", b"1") for key in ("a", "é") for kind in ("x", "y")], tarfile.PAX_FORMAT
    )
    headers = [at for at in range(0, len(sound), 512) if sound[at + 257 : at + 262] == b"ustar"]
    random, refused = np.random.default_rng(0), 0
    for _ in range(150):
        copy, at = bytearray(sound), random.choice(headers)
        # The name, the size, the type, the prefix, or what an extended header says.
        copy[at + random.choice([0, 124, 132, 134, 156, 345, 512, 515])] = random.choice(
            list(b"\0\x80\xff/-0157LKSgx")
        )
        copy[at + 148 : at + 156] = b" " * 8
        copy[at + 148 : at + 155] = b"%06o\0" % sum(copy[at : at + 512])
        outcomes = []
        for name, content in [("a.tar", copy), ("a.tgz", gzip.compress(copy))]:
            try:
                outcomes.append(records(saved(tmp_path, bytes(content), name)))
            except jpd.DataError:
                outcomes.append(None)
        assert outcomes[0] == outcomes[1]  # by range, and as a stream
        refused += outcomes[0] is None
    assert 0 < refused < 150
