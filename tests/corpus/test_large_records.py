"""A record of very many small values is refused before they take many times its size."""

import gzip
import json
import pickle

import hypothesis
import hypothesis.strategies as st
import msgpack
import pyarrow as pa
import pyarrow.parquet
import pytest

import jax_pretrain_data as jpd
from jax_pretrain_data._src.core.limits import LIMITS
from jax_pretrain_data._src.text import limits
from jax_pretrain_data._src.text.limits import Tally
from tests.formats.columns import documents
from tests.formats.test_lmdb import write as write_lmdb
from tests.image_support import write_pairs

TOO_MANY = "more than the limit of 32,000,000 values"


def repeated(start, piece, end):
    """60 MiB of `piece` in a small gzip. Parsed, that is more than `memory_cap` allows."""
    return gzip.compress(start) + gzip.compress(piece * ((1 << 20) // len(piece))) * 60 + gzip.compress(end)


@pytest.mark.usefixtures("memory_cap")
@pytest.mark.parametrize("start", [b'{"x": [', b'[{"x": [', b'{\n "x": ['])
def test_json(tmp_path, start):
    (tmp_path / "a.json.gz").write_bytes(repeated(start, b"[],", b"[]]}"))
    with pytest.raises(jpd.DataError, match=f"line 1: .*{TOO_MANY}"):
        documents(jpd.sources.Json(path=tmp_path / "a.json.gz"))


@pytest.mark.usefixtures("memory_cap")
@pytest.mark.parametrize(
    "parts",
    [(b'{"x": [', b"{},", b"{}]}"), (b"\xdd\x03\xc0\0\0", b"\x90", b""), (b"\x80\x04](", b"]", b"e.")],
    ids=["json", "msgpack", "pickle"],
)
def test_lmdb(tmp_path, parts):
    with pytest.raises(jpd.DataError, match=f"record 0: .*{TOO_MANY}"):
        write_lmdb(tmp_path / "a.lmdb", {b"0": repeated(*parts)})[0]


@pytest.mark.usefixtures("memory_cap")
@pytest.mark.parametrize(
    ("parts", "match"),
    [
        ((b'k0\t{"captions": [', b"[],", b"[]]}"), TOO_MANY),
        ((b'k0\t{"tags": "', b"a", b'"}'), "stands for 24 texts with 1,509,949,440 characters"),
    ],
)
def test_captions(tmp_path, parts, match):
    (write_pairs(tmp_path / "pairs", [""]) / "text.tsv").write_bytes(repeated(*parts))
    with pytest.raises(jpd.DataError, match=match):
        jpd.sources.ImageTextTsv(path=tmp_path / "pairs")[0]


@pytest.mark.parametrize("kind", ["jsonl", "json", "msgpack", "pickle", "parquet"])
def test_only_the_values_of_one_record_count(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(limits, "MAX_OBJECTS", 100)
    monkeypatch.setattr(LIMITS, "json_read", 16)
    good = [{"text": '[{"\\,\x90]' * 200, "x": [[0.5] * 9 for _ in range(80)]}] * 3

    def read(records):
        path = tmp_path / f"{len(records)}.{kind}"
        if kind in ("msgpack", "pickle"):
            dump = msgpack.packb if kind == "msgpack" else pickle.dumps
            source = write_lmdb(path, {b"%d" % i: dump(record) for i, record in enumerate(records)})
        elif kind == "parquet":
            pyarrow.parquet.write_table(pa.Table.from_pylist(records), path)
            source = jpd.sources.Arrow(path=path)
        else:
            path.write_text(json.dumps(records) if kind == "json" else "\n".join(map(json.dumps, records)))
            source = jpd.sources.Json(path=path)
        return list(source)

    assert read(good) == good
    with pytest.raises(jpd.DataError, match="more than the limit"):
        read([*good, {"text": "", "x": [[] for _ in range(120)]}])


TEXTS = st.text('\\"[{,a')
VALUES = st.recursive(TEXTS | st.integers(), lambda inner: st.lists(inner) | st.dictionaries(TEXTS, inner))


@hypothesis.given(VALUES, st.integers(1, 9))
def test_objects_are_counted_alike_in_any_pieces(value, size):
    def count(one):
        if isinstance(one, dict):
            return 1 + sum(1 + count(inner) for inner in one.values())
        return 1 + sum(map(count, one)) if isinstance(one, list) else int(isinstance(one, str))

    text, tally = json.dumps(value), Tally()
    for start in range(0, len(text), size):
        tally.add(text[start : start + size])
    assert tally.objects == count(value)
