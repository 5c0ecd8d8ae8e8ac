import gzip
import itertools
import json
import os
import struct

import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest

import jax_pretrain_data as jpd
from jax_pretrain_data._src.cli.main import main
from jax_pretrain_data._src.formats.tokens import layout, suspects
from jax_pretrain_data.sources import Mds, Megatron, TfExample, Tokens
from tests import other_writers
from tests.formats.columns import epoch, token_lists
from tests.formats.foreign import as_they_read, copy_of, outcomes_of_damage, records
from tests.other_writers import END, FOLDER
from tests.support import assert_same_batch, causal_loader, segments, state_after, write_corpus

DOCUMENTS = other_writers.documents()
IDS = np.concatenate(DOCUMENTS)


def ids(source, **keys):
    return token_lists(source, length=1024, **keys)


def llm_c(tokens, magic=20240520, version=1, dtype="<u2"):
    return (
        struct.pack("<III", magic, version, len(tokens)).ljust(1024, b"\0")
        + np.array(tokens, dtype).tobytes()
    )


def lit_gpt(tokens, code=8):
    return b"LITPKDS" + struct.pack("<QBQ", 1, code, len(tokens)) + np.array(tokens, "<u2").tobytes()


def saved(folder, files):
    """An array is saved without a header, unless it comes in a list."""
    for name, content in files.items():
        with open(folder / name, "wb") as file:
            np.save(file, content[0]) if isinstance(content, list) else file.write(bytes(content))
    return folder


def u16(*tokens):
    return np.array(tokens, "<u2")


def test_we_read_what_the_libraries_do():
    for name, rows in as_they_read("numpy").items():
        assert ids(Tokens(path=FOLDER / "numpy" / name)) == rows
    assert ids(Tokens(path=FOLDER / "olmo", dtype="uint32")) == as_they_read("olmo")["documents"]
    for name, documents in as_they_read("datatrove").items():
        source = Tokens(path=FOLDER / "datatrove" / name)
        assert ids(source) == [one["input_ids"] for one in records(source)] == documents


@pytest.mark.parametrize("method", ["concat", "best_fit"])
def test_every_token_format_gives_megatrons_batches(tmp_path, method):
    saved(
        tmp_path,
        {"nano.bin": IDS.astype("<u2"), "c.bin": llm_c(IDS), "l.bin": llm_c(IDS, 20240801, 7, "<u4")},
    )
    saved(tmp_path, {"lit.bin": lit_gpt(IDS)})
    sources = [
        Tokens(path=tmp_path / "nano.bin", dtype="uint16", ends_with=END),
        *(Tokens(path=tmp_path / name, ends_with=END) for name in ("c.bin", "l.bin", "lit.bin")),
        *(Tokens(path=FOLDER / "numpy" / name, ends_with=END) for name in ("flat.npy", "version_2.npy")),
        Tokens(path=FOLDER / "olmo", dtype="uint32"),
        Tokens(path=FOLDER / "datatrove/narrow"),
        *(Mds(path=FOLDER / "mds" / name) for name in ("arrays", "merged", "untyped", "zstd")),
        Mds(path=FOLDER / "mds/bytes", dtype="int64"),
        TfExample(path=FOLDER / "tf_example/ids.tfrecord"),
        TfExample(path=copy_of("tf_example", tmp_path) / "ids.array_record"),
    ]

    def batches(source):
        packing = {"overlong": "split"} if method == "best_fit" else {}
        return map(causal_loader(source, 32, method, packing=packing, batch_size=16).batch, range(4))

    expected = list(batches(Megatron(path=write_corpus(tmp_path / "megatron", DOCUMENTS))))
    for source in sources:
        for actual, wanted in zip(batches(source), expected, strict=True):
            assert_same_batch(actual, wanted)


def test_a_mixture_of_them_gives_megatrons_batches_too(tmp_path):
    corpus = Megatron(path=write_corpus(tmp_path / "megatron", DOCUMENTS))
    flat, mds = Tokens(path=FOLDER / "numpy/flat.npy", ends_with=END), Mds(path=FOLDER / "mds/merged")
    mixed, same = (
        causal_loader(dict(zip("abcde", sources, strict=True)), 32, batch_size=32)
        for sources in ([flat, mds, corpus, mds, flat], [corpus] * 5)
    )
    assert_same_batch(mixed.batch(3), same.batch(3))


def test_selections_of_tokens_that_are_read_in_place():
    keys = {"lengths": {"min": 30}, "records": [1, 20]}
    expected = [one for one in DOCUMENTS[1:20] if len(one) >= 30]
    assert ids(Mds(path=FOLDER / "mds/arrays", **keys)) == expected
    assert ids(Tokens(path=FOLDER / "olmo", dtype="uint32", **keys)) == expected
    with pytest.raises(jpd.ConfigError, match="where.*no columns"):
        ids(Tokens(path=FOLDER / "olmo", dtype="uint32", where={"score": 1}))


@hypothesis.given(
    st.lists(st.integers(2, 4), min_size=1, max_size=24).filter(lambda tokens: 2 in tokens),
    st.sampled_from(["ends_with", "starts_with"]),
    st.sampled_from([1, 3, 100]),
    st.booleans(),
)
def test_separators_bound_documents_and_no_token_is_lost(tmp_path_factory, tokens, key, chunk, two_rows):
    rows = [tokens, tokens[::-1]] if two_rows else [tokens]
    expected = []
    for row in rows:
        cuts = {0, len(row), *(at + (key == "ends_with") for at, token in enumerate(row) if token == 2)}
        expected += [row[start:stop] for start, stop in itertools.pairwise(sorted(cuts))]
    folder = saved(
        tmp_path_factory.mktemp("tokens"), {"a.npy": [np.array(rows if two_rows else tokens, "u2")]}
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(layout, "_CHUNK", chunk)
        assert [one["input_ids"] for one in records(Tokens(path=folder, **{key: 2}))] == expected


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int16", "uint32", "int64", "uint64"])
def test_every_type(tmp_path, dtype):
    saved(tmp_path, {"a.bin": np.array([5, 127, 6], dtype), "b.npy": [np.array([7], dtype)]})
    assert ids(Tokens(path=tmp_path, dtype=dtype)) == [[5, 127, 6], [7]]


def test_files_of_different_types_share_a_source(tmp_path):
    saved(tmp_path, {"a.npy": [np.array([5], "u8")], "b.npy": [np.array([70_000], "i4")], "c.npy": [u16(6)]})
    assert ids(Tokens(path=tmp_path)) == [[5], [70_000], [6]]


@pytest.mark.usefixtures("memory_cap")
def test_nine_billion_tokens_without_separators(tmp_path):
    count, marked = 9_000_000_000, np.arange(100, 164, dtype="<u2")
    with open(tmp_path / "train.bin", "wb") as file:  # All but its end is a hole.
        file.seek(2 * (count - len(marked)))
        file.write(marked.tobytes())
    source = Tokens(path=tmp_path, dtype="uint16")
    assert causal_loader(source, 1024, batch_size=64).batch(10**5)["input_ids"].shape == (64, 1024)
    loader = causal_loader(source, 32, batch_size=1, shuffle=False, epochs=1)
    assert len(loader) == count // 32
    assert loader.batch(len(loader) - 1)["input_ids"].tolist() == [marked[32:].tolist()]


def test_dolmas_side_file_bounds_documents_even_without_their_end_token(tmp_path):
    table = b'0,3,"a,\n""b",x.gz,1\r\n3,5,b,x.gz,2\r\n'
    saved(tmp_path, {"a.npy": u16(5, 6, 7, 8, END), "a.csv.gz": gzip.compress(table)})
    saved(tmp_path, {"unused.npy": np.zeros(99, "u2"), "unused.csv.gz": gzip.compress(b"")})
    saved(tmp_path, {"z.npy": u16(5, END, 9), "z.csv.gz": gzip.compress(b"0,2\n")})
    for path in (tmp_path, tmp_path / "*", tmp_path / "*.npy"):
        assert ids(Tokens(path=path, dtype="uint16", ends_with=END)) == [[5, 6, 7], [8, END], [5, END], [9]]


def trained(source, **keys):
    batch = epoch(source, **keys)
    return segments(batch | {"trained": np.where(batch["loss_weights"] > 0, batch["targets"], 0)}, "trained")


@pytest.mark.parametrize("pattern", ["", "*.npy", "token_ids*"])
def test_olmos_masks_are_found_and_never_taken_for_tokens(tmp_path, pattern):
    for part in range(2):
        saved(
            tmp_path,
            {f"token_ids_part_{part}.npy": u16(part, 6, 7, END), f"labels_mask_part_{part}.npy": b"\0\0\1\1"},
        )
    assert trained(Tokens(path=tmp_path / pattern, dtype="uint16")) == [[0, 7, END, 0]] * 2


def test_mask_path_and_a_change_of_mask(tmp_path):
    saved(tmp_path, {"a.npy": [u16(5, 6, END, 7, END)], "m.npy": [np.array([0, 0, 1, 1, 1], bool)]})
    source = Tokens(path=tmp_path, ends_with=END, mask_path=tmp_path / "m.npy")
    assert trained(source) == [[0, END, 0], [END, 0]]
    state = state_after(causal_loader(source, 2), 1)
    saved(tmp_path, {"m.npy": b"\1\1\0\0\0"})
    assert trained(source) == [[6, 0, 0], [0, 0]]
    with pytest.raises(jpd.ConfigError, match="its data is not what the saved run read"):
        iter(causal_loader(source, 2)).set_state(state)


def test_datatroves_loss_file_beside_files_without_one():
    wide, narrow = (as_they_read("datatrove")[name] for name in ("wide", "narrow"))
    source = Tokens(path=[FOLDER / "datatrove/narrow", FOLDER / "datatrove/wide"], allow="missing_side_files")
    expected = [[*one[1:], 0] for one in narrow] + [
        [one[1] * (len(one) < 3), *one[2:], 0] if one[1:] else [0] for one in wide
    ]
    assert trained(source, length=512) == expected


def test_preprocess_sees_ids_and_masks(tmp_path):
    class Same(jpd.ext.RecordTransform):
        def apply(self, record, rng):
            return record

    saved(tmp_path, {"a.ds": u16(5, 6, END, 7, END), "a.ds.loss": b"\0\0\1\1\1"})
    source = Tokens(path=tmp_path, dtype="uint16", ends_with=END, preprocess=[Same()])
    assert trained(source) == [[0, END, 0], [END, 0]]
    saved(tmp_path, {"a.ds.loss": b"\1\1\0\0\0"})
    assert trained(source) == [[6, 0, 0], [0, 0]]


@pytest.mark.parametrize(
    "source", [Tokens(path=FOLDER / "olmo", dtype="uint32"), Mds(path=FOLDER / "mds/arrays")]
)
def test_cached_lengths_and_offsets_are_built_again_if_damaged(tmp_path, limits, source):
    limits(lengths_in_memory=0)
    assert ids(source, cache_dir=tmp_path) == DOCUMENTS
    entries = list(tmp_path.glob("*/token-ranges/*"))
    assert entries
    for entry in entries:
        entry.write_bytes(b"\x07" + entry.read_bytes()[1:])
    assert ids(source, cache_dir=tmp_path) == DOCUMENTS


U16 = {"dtype": "uint16"}
WIDE = np.arange(1000, 3000, dtype="<u4")


def index(*ends):
    return np.array(ends, "<u8")


@pytest.mark.usefixtures("memory_cap")
@pytest.mark.parametrize(
    ("files", "keys", "message"),
    [
        ({"a.bin": b"12\0"}, U16, "a.bin: its 3 bytes are not whole uint16 ids"),
        ({"a.bin": llm_c([5, 6])[:-1]}, {}, "a.bin: it has 1,027 bytes, but its header calls for 1,028"),
        ({"a.bin": llm_c([5], 20240522)}, U16, "a.bin: .*not a corpus"),
        ({"a.bin": llm_c([5], version=2)}, {}, "a.bin: .*unknown version 2"),
        ({"a.bin": b"Some text. " * 20}, U16, "a.bin: this is text"),
        ({"a.bin": gzip.compress(u16(5, 6))}, U16, "a.bin: this is compressed with gzip"),
        ({"a.npy": [np.array([5, 2**31], "u4")]}, {}, "a.npy record 0: it holds 2147483648"),
        ({"a.bin": lit_gpt([5, 6])[:-2]}, {}, "a.bin: it has 26 bytes, but its header calls for 28"),
        ({"a.bin": lit_gpt([5, 6], code=6)}, {}, "a.bin: its LitGPT header has .* type code 6"),
        ({"a.ds": u16(5), "b.ds.loss": b"\1"}, U16, "b.ds.loss: the tokens that it describes are missing"),
        ({"a.npy": [np.array([[5], [6, 7]], object)]}, {}, "a.npy: it is an array of Python objects"),
        ({"a.npy": [np.ones(3)]}, {}, "a.npy: it holds '<f8'"),
        ({"a.npy": [np.ones(3, ">u2")]}, {}, "a.npy: it holds '>u2'"),
        ({"a.npy": [np.ones((2, 3), int).T]}, {}, "a.npy: .*Fortran's order"),
        ({"a.npy": [np.ones((2, 2, 2), int)]}, {}, "a.npy: .*must be one list"),
        ({"a.npy": b"\x93NUMPY\2\0\xff\xff\xff\xff"}, {}, "a.npy: its NumPy header is cut off"),
        ({"a.npy": b"\0" + (FOLDER / "numpy/flat.npy").read_bytes()[1:]}, U16, "a.npy: its NumPy header"),
        ({"a.npy": [np.ones(3, bool)]}, {}, "a.npy: this is a label mask"),
        ({"a.npy": b"\0\0" + b"\1" * 98}, U16, "a.npy: this is a label mask"),
        ({"a.npy": u16(5), "labels_mask_0.npy": b"\0\1"}, U16, "labels_mask_0.npy: this is a label mask"),
        (
            {"a.npy": u16(5, 6), "a.csv.gz": gzip.compress(b"0,3\n")},
            U16,
            "a.csv.gz: its documents end at token 3",
        ),
        ({"a.npy": u16(5, 0), "a.csv.gz": gzip.compress(b"0,1\n")}, U16, "a.csv.gz: .*Check `dtype`"),
        (
            {"a.npy": u16(5, 1, 6, 7, 1), "a.csv.gz": gzip.compress(b"0,2\n")},
            U16,
            "a.csv.gz: .*end at token 2",
        ),
        ({"a.npy": u16(5, 6), "a.csv.gz": gzip.compress(b"")}, U16, "a.csv.gz: .*end at token 0"),
        ({"a.npy": u16(5, 6), "a.csv.gz": gzip.compress(b"1,2\n")}, U16, "a.csv.gz: .*does not start where"),
        ({"a.npy": u16(5, 6), "a.csv.gz": gzip.compress(b"start,end\n")}, U16, "a.csv.gz: .*line 1 does not"),
        (
            {"a.npy": u16(5, 6), "b.csv.gz": gzip.compress(b"0,2\n")},
            U16,
            "b.csv.gz: the tokens that it describes",
        ),
        ({"a.ds": u16(5, 6), "a.ds.index": index(1)}, U16, "a.ds.index: its documents end at token 1"),
        ({"a.ds": u16(5, 6), "a.ds.index": index(2, 1, 2)}, U16, "a.ds.index: .*out of order"),
        ({"a.ds": u16(5, 6), "a.ds.index": index(2**64 - 1, 2)}, U16, "a.ds.index: .*out of order"),
        ({"a.ds": u16(5, 6), "a.ds.index": b"\2"}, U16, "a.ds.index: .*whole 8-byte numbers"),
        ({"a.ds": u16(5, 6), "a.ds.metadata": b"gpt2|2\n3\n3 T"}, {}, "a.ds: .*a.ds.metadata calls for 6"),
        ({"a.ds": u16(5, 6), "a.ds.loss": b"\1"}, U16, "a.ds.loss: it does not hold one byte for each"),
        ({"a.ds": u16(5, 6), "a.ds.loss": b"\1\2"}, U16, "a.ds.loss: it holds 2"),
    ],
)
def test_bad_files(tmp_path, files, keys, message):
    with pytest.raises(jpd.DataError, match=message):
        ids(Tokens(path=saved(tmp_path, files), **keys))


@pytest.mark.parametrize(
    ("files", "keys", "message"),
    [
        ({"a.npy": u16(5, 6)}, {}, "dtype: nothing records the type of the ids in .*a.npy"),
        ({"a.ds": u16(5, 6), "a.ds.index": index(2)}, {}, "dtype: nothing records"),
        ({"a.npy": WIDE}, U16, "dtype: .*parts of wider ones. Try uint32"),
        ({"a.npy": [WIDE]}, U16, "dtype: it is uint16, but .*a.npy says that it holds uint32"),
        ({"a.npy": u16(5, 6)}, U16 | {"ends_with": 100257}, "ends_with: the id 100257 is nowhere"),
        ({"a.npy": u16(5)}, {"ends_with": 1, "starts_with": 2}, "starts_with: .*Keep one"),
        ({"a.npy": u16(5)}, U16 | {"mask_path": "nothing"}, "mask_path: 'nothing' matches no file"),
        (
            {"a.npy": u16(5), "b.npy": u16(6), "m": b"\1"},
            U16 | {"mask_path": "m"},
            "mask_path: it stands for 1 files",
        ),
        ({"a.npy": u16(5)}, U16 | {"columns": {"text": "a"}}, "columns: these files hold only token ids"),
    ],
)
def test_wrong_keys(tmp_path, monkeypatch, files, keys, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(jpd.ConfigError, match=message):
        ids(Tokens(path=saved(tmp_path, files), **keys))


def corpus(vocabulary, count, seed, is_even=False):
    """Ids that are all equally likely, or as in text, where small ones are frequent."""
    shares = np.ones(vocabulary) if is_even else 1 / np.arange(3, vocabulary + 3)
    return np.random.default_rng(seed).choice(vocabulary, count, p=shares / shares.sum())


@pytest.mark.parametrize("vocabulary", [2, 5, 65, 259, 1000, 32_000, 50_257, 65_536, 128_256, 262_144])
def test_a_wrong_dtype_is_refused_and_the_right_one_never(vocabulary):
    types = [np.dtype(f"<u{width}") for width in (1, 2, 4, 8)]
    for stored, seed in itertools.product(types, range(6)):
        if vocabulary > 256**stored.itemsize:
            continue
        sample = corpus(vocabulary, 2048, seed, is_even=seed % 2).astype(stored).tobytes()
        for size in (8, 40, 200, 1000, len(sample)):
            suspects.check_dtype(sample[: size * stored.itemsize], stored, "a.bin")
        for stated in set(types) - {stored}:
            if stated.itemsize == 1 and vocabulary == 65_536:
                continue  # Any bytes are such ids.
            with pytest.raises(jpd.ConfigError, match=f"dtype: as {stated.name}, a.bin"):
                suspects.check_dtype(sample, stated, "a.bin")


def test_a_suspect_dtype_is_refused_from_a_warm_cache_too_unless_it_is_allowed(tmp_path):
    keys = {"path": saved(tmp_path, {"a.bin": u16(100, 200, 300, 400)}), "dtype": "uint32"}
    assert ids(Tokens(**keys, allow="suspect_ids")) == [[100 + (200 << 16), 300 + (400 << 16)]]
    with pytest.raises(jpd.ConfigError, match=r"Try uint16.*\nallow: \[suspect_ids\]"):
        ids(Tokens(**keys))


def test_inspect_keeps_to_what_is_allowed_when_it_reads_a_file_again(tmp_path):
    source = {"format": "tokens", "path": str(saved(tmp_path, {"a.bin": WIDE}) / "a.bin"), **U16}
    fill = {"kind": "fill_in_middle", "rate": 0, "prefix": 1, "suffix": 2, "middle": 3}
    keys = {"sources": {"a": source | {"preprocess": [fill], "allow": "suspect_ids"}}, "batch_size": 1}
    (tmp_path / "run.yaml").write_text(json.dumps(keys | {"packing": {"method": "concat", "length": 8}}))
    for _ in range(2):
        assert main(["inspect", f"--config={tmp_path / 'run.yaml'}"]) == 0


def test_a_header_settles_the_type_however_odd_the_ids_are(tmp_path):
    odd = [7, 0] * 50
    assert ids(Tokens(path=saved(tmp_path, {"a.npy": [u16(*odd)]}), dtype="uint16")) == [odd]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"attention_mask.npy": [u16(1, 1)]}, "by its name, .*attention_mask.npy"),
        ({"labels_part_0.npy": u16(6, 7)}, "by its name, .*labels_part_0.npy"),
        ({"doc_lens.npy": [u16(2)]}, "by its name, .*doc_lens.npy"),
        ({"b.npy": u16(*[0] * 20, *[1] * 40)}, "b.npy: it holds only runs of 0 and 1"),
        ({"b.bin": b"PACKED\1\0" + bytes(u16(5, 6))}, "b.bin: it starts with a header"),
        ({"b.bin": struct.pack("<IIIHH", 1, 12, 16, 5, 6)}, "b.bin: .*as LitData's chunks do"),
    ],
)
def test_what_is_not_ids_is_refused(tmp_path, files, message):
    with pytest.raises(jpd.ConfigError, match=message):
        ids(Tokens(path=saved(tmp_path, {"token_ids.npy": u16(5, 6)} | files), **U16))


def test_a_word_that_every_name_has_says_nothing(tmp_path):
    saved(tmp_path, {"drug_labels_0.bin": u16(5, 6), "drug_labels_1.bin": u16(7)})
    assert ids(Tokens(path=tmp_path, **U16)) == [[5, 6], [7]]


@pytest.mark.parametrize(
    "lost", ["1.ds.loss", "0.ds.index", "1.ds.metadata", "labels_mask_1.npy", "token_ids_0.csv.gz"]
)
def test_a_side_file_that_one_shard_lacks(tmp_path, lost):
    for n in range(2):
        tokens, mask = u16(5 + n, END), b"\0\1"
        datatrove = {".ds": tokens, ".ds.loss": mask, ".ds.index": index(2), ".ds.metadata": b"gpt2|2\n2\n"}
        olmo = {f"token_ids_{n}.npy": tokens, f"labels_mask_{n}.npy": mask}
        olmo[f"token_ids_{n}.csv.gz"] = gzip.compress(b"0,2\n")
        saved(tmp_path, {f"{n}{end}": one for end, one in datatrove.items()} if ".ds" in lost else olmo)
    (tmp_path / lost).unlink()
    with pytest.raises(jpd.ConfigError, match=f"{lost} is missing"):
        ids(Tokens(path=tmp_path, **U16))
    assert ids(Tokens(path=tmp_path, **U16, allow="missing_side_files")) == [[5, END], [6, END]]


@pytest.mark.usefixtures("memory_cap")
@pytest.mark.parametrize(
    "file",
    [
        "olmo/part-0-00000.csv.gz",
        "datatrove/narrow/00000_unshuffled.ds.index",
        "datatrove/narrow/00000_unshuffled.ds.metadata",
        "numpy/flat.npy",
    ],
)
def test_fuzz(tmp_path, file):
    path = copy_of(os.path.dirname(file), tmp_path) / os.path.basename(file)
    if is_numpy := path.suffix == ".npy":
        np.save(path, u16(5, 6))  # so that most damage is to the header

    def read():
        source = Tokens(path=path if is_numpy else path.parent, dtype="uint32" if "olmo" in file else None)
        return sum(len(one["input_ids"]) for one in records(source))

    assert set(outcomes_of_damage(path, read)) <= {read()}
