import os
import random
import struct
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import jax_pretrain_data as jpd
from tests.support import DATA, causal_loader, joined, segments, write_corpus

Megatron = jpd.sources.Megatron
DOCUMENTS = [[1, 2, 3], [], [4], [5, 6]]


def documents(path, **keys):
    return [record["input_ids"].tolist() for record in Megatron(path=path, **keys)]


def patch(path, offset, layout, value):
    data = bytearray(Path(path).read_bytes())
    struct.pack_into(layout, data, offset, value)
    Path(path).write_bytes(data)


def append(path, data):
    Path(path).write_bytes(Path(path).read_bytes() + data)


def cut(path, size):
    Path(path).write_bytes(Path(path).read_bytes()[:size])


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def files():
    return sorted(path.name for path in Path().iterdir())


@pytest.mark.parametrize(
    ("code", "dtype"), [(1, "u1"), (2, "i1"), (3, "<i2"), (4, "<i4"), (5, "<i8"), (8, "<u2")]
)
def test_every_integer_type(code, dtype):
    largest, size = min(np.iinfo(dtype).max, 2**31 - 1), np.dtype(dtype).itemsize
    header = struct.pack("<9sQBQQ", b"MMIDIDX", 1, code, 2, 3)
    Path("c.idx").write_bytes(header + struct.pack("<2i2q3q", 2, 1, 0, 2 * size, 0, 1, 2))
    np.array([7, largest, 8], dtype).tofile("c.bin")
    assert documents("c") == [[7, largest], [8]]
    assert segments(causal_loader(Megatron(path="c"), 4, shuffle=False).batch(0))[:2] == [[7, largest], [8]]


def test_modes_are_ignored():
    append(write_corpus("c", DOCUMENTS) + ".idx", bytes([0, 1, 0, 2]))
    assert documents("c") == DOCUMENTS


def test_the_records_of_a_sentence_split_corpus_are_its_sequences():
    sequences = documents(DATA / "megatron/d")
    assert sum(sequences, []) == np.fromfile(DATA / "megatron/d.bin", "<u2").tolist()  # noqa: RUF017
    assert 0 < sum(sequence[-1] == 0 for sequence in sequences) < len(sequences)


@pytest.mark.parametrize("path", ["shards", "shards/part*", "shards/*.bin", "shards/*.idx", "shards/**/*"])
def test_folders_and_globs_go_in_natural_order_across_types(path):
    Path("shards/part2/cache").mkdir(parents=True)
    Path("shards/part2/cache/document_index.npy").touch()  # where Megatron keeps its own indices
    write_corpus("shards/part10", [[70_000]], "<i4")
    write_corpus("shards/part2", [[1, 2], [3]])
    write_corpus("shards/part3", [])
    assert documents(path) == [[1, 2], [3], [70_000]]
    rows = joined(causal_loader(Megatron(path=path), 4, shuffle=False, epochs=1))
    assert rows["input_ids"][0].tolist() == [1, 2, 3, 70_000]


def test_a_list_keeps_its_order_and_either_file_names_a_corpus():
    for number in range(3):
        write_corpus(f"c.{number}", [[number]])
    assert documents(["c.2", "c.0.bin", Path("c.1.idx")]) == [[2], [0], [1]]


@pytest.mark.parametrize("path", [".", "c*"])
def test_a_shard_without_its_index_is_not_passed_over(path):
    write_corpus("c1", DOCUMENTS)
    Path(write_corpus("c2", DOCUMENTS) + ".idx").unlink()
    with pytest.raises(jpd.DataError, match="c2.idx is missing"):
        documents(path)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda: cut("c.bin", 10), "c.bin: it has 10 bytes, but its index describes 12"),
        (lambda: append("c.bin", b"xx"), "c.bin: it has 14 bytes"),
        (Path("c.bin").unlink, "c.bin is missing"),
        (Path("c.idx").unlink, "c.idx is missing"),
        (lambda: cut("c.idx", 0), "c.idx: it does not begin with a Megatron index header"),
        (lambda: cut("c.idx", 100), "c.idx: it has 100 bytes, but its header calls for 122"),
        (lambda: append("c.idx", b"x"), "c.idx: it has 123 bytes"),
        (lambda: patch("c.idx", 0, "8s", b"TNTIDX"), "retired 'lazy' format"),
        (lambda: patch("c.idx", 9, "<Q", 2), "its version is 2"),
        (lambda: patch("c.idx", 17, "B", 7), "type code is 7"),
        (lambda: patch("c.idx", 17, "B", 4), "sequence 1 has a wrong length or offset"),
        (lambda: patch("c.idx", 18, "<Q", 2**62), "its header calls for"),
        (lambda: patch("c.idx", 34 + 12, "<i", -2), "sequence 3 has a wrong length"),
        (lambda: patch("c.idx", 50 + 16, "<q", 2**40), "sequence 2 has a wrong length or offset"),
        (lambda: patch("c.idx", 114, "<q", 3), "its last document does not end at its last sequence"),
    ],
)
def test_damage_is_explained(damage, message):
    write_corpus("c", DOCUMENTS)
    damage()
    with pytest.raises(jpd.DataError, match=message):
        documents("c")


def test_offsets_are_checked_across_chunks(limits):
    limits(megatron_index_chunk=2)
    assert documents(write_corpus("c", DOCUMENTS)) == DOCUMENTS
    patch("c.idx", 50 + 16, "<q", 0)
    with pytest.raises(jpd.DataError, match="sequence 2"):
        documents("c")


@pytest.mark.parametrize(("dtype", "token"), [("<i2", -5), ("<i8", 2**31)])
def test_a_stored_value_that_is_no_token(dtype, token):
    with pytest.raises(jpd.DataError, match=f"c.bin record 1: it holds {token}"):
        documents(write_corpus("c", [[1], [2, token]], dtype))


def test_another_kind_of_file():
    Path("notes.txt").write_text("hello")
    with pytest.raises(jpd.ConfigError, match="notes.txt is not a Megatron corpus"):
        documents("notes.txt")


@pytest.mark.usefixtures("memory_cap")
def test_a_fuzzed_index_is_refused_or_harmless():
    stored, rng, refused = documents(write_corpus("c", DOCUMENTS * 3)), random.Random(0), 0
    original = Path("c.idx").read_bytes()
    extremes = [struct.pack("<q", value) for value in (0, -1, 2**31 - 1, 2**31, 2**61, 2**63 - 1, -(2**63))]
    for _ in range(600):
        data = bytearray(original)
        for _ in range(rng.randint(1, 3)):
            at = rng.choice([17, 18, 26, rng.randrange(len(original)), rng.randrange(len(original))])
            new = rng.choice([rng.randbytes(1), rng.choice(extremes), rng.choice(extremes)[:4]])
            data[at : rng.choice([at, at + 8, None, *[at + len(new)] * 9])] = new
        Path("c.idx").write_bytes(data)
        try:
            assert documents("c") == stored
        except jpd.DataError:
            refused += 1
    assert 400 < refused < 600


@pytest.mark.parametrize("name", ["a", "b", "c"])
def test_write_gives_the_bytes_that_megatron_wrote(name):
    Megatron.write(name, documents(DATA / "megatron" / name))
    assert files() == [f"{name}.bin", f"{name}.idx"]
    for file in files():
        assert Path(file).read_bytes() == (DATA / "megatron" / file).read_bytes()


@pytest.mark.parametrize(("last", "size"), [(65_535, 2), (65_536, 4), (2**31 - 1, 4)])
def test_write_widens_the_type_however_late_an_id_needs_it(last, size, limits):
    limits(megatron_index_chunk=5)
    written = [*DOCUMENTS * 4, [last], *DOCUMENTS]
    Megatron.write(Path("new/folder/c"), iter(written))
    assert documents("new/folder/c") == written
    assert Path("new/folder/c.bin").stat().st_size == 31 * size


def test_write_copies_from_an_array_that_is_reused():
    array = np.zeros(2, np.int64)
    Megatron.write("c.bin", (np.add(array, 1, out=array) for _ in range(3)))
    assert documents("c") == [[1, 1], [2, 2], [3, 3]]


def test_write_holds_little_in_memory(limits):
    limits(megatron_index_chunk=1 << 14)
    tracemalloc.start()
    Megatron.write("c", (np.full(4000, number) for number in range(2000)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < Path("c.bin").stat().st_size / 8


def test_write_replaces_a_corpus_only_when_told_to():
    Megatron.write("c", DOCUMENTS)
    with pytest.raises(FileExistsError, match="c.idx"):
        Megatron.write("c", [[9]])
    assert documents("c") == DOCUMENTS
    Megatron.write("c", (ids[::-1] for ids in documents("c")), overwrite=True)
    assert documents("c") == [[3, 2, 1], [], [4], [6, 5]]


def test_write_spares_a_corpus_that_appeared_meanwhile():
    def slow():
        yield [9]
        write_corpus("c", DOCUMENTS)

    with pytest.raises(FileExistsError, match="overwrite=True"):
        Megatron.write("c", slow())
    assert documents("c") == DOCUMENTS


@pytest.mark.parametrize(
    ("written", "message"),
    [
        ([[1], [], [2, -100]], "document 2 holds -100"),
        ([[1], [2**31]], "document 1 holds 2147483648"),
        ([[1], [1.5]], r"document 1 is \[1.5\]"),
        (["text"], "document 0 is 'text'"),
        ([1, 2], "document 0 is 1"),
        ([[[1], [2, 3]]], "document 0 is"),
        ([[], []], "hold no tokens"),
    ],
)
def test_a_failed_write_leaves_the_old_corpus_and_nothing_else(written, message):
    Megatron.write("c", DOCUMENTS)
    with pytest.raises(jpd.DataError, match=message):
        Megatron.write("c", written, overwrite=True)
    assert files() == ["c.bin", "c.idx"]
    assert documents("c") == DOCUMENTS


def test_a_crash_between_the_two_files_leaves_no_pair_that_opens(monkeypatch):
    Megatron.write("c", [[1, 2], [3]])
    replace = os.replace

    def crash_after_the_tokens(source, target):
        replace(source, target)
        if str(target).endswith(".bin"):
            raise KeyboardInterrupt

    monkeypatch.setattr(os, "replace", crash_after_the_tokens)
    with pytest.raises(KeyboardInterrupt):
        Megatron.write("c", [[4], [5, 6]], overwrite=True)  # The old index would fit these tokens.
    with pytest.raises(jpd.DataError, match="c.idx"):
        documents("c")
