import bz2

import pytest

import jax_pretrain_data as jpd
from tests.formats.columns import documents

pytestmark = pytest.mark.xdist_group("emulators")


def test_leftovers_in_a_bucket(s3):
    for name in ("a.txt.bz2", "_temporary/0/a.txt", "_SUCCESS"):
        s3.put(f"out/{name}", bz2.compress(b"data"))
    for path in (s3.url, f"{s3.url}/out/", f"{s3.url}/out/**"):
        assert documents(jpd.sources.Text(path=path), storage=s3.storage()) == ["data"]


@pytest.mark.parametrize("name", ["b.jsonlines", "a.jsonl.gz", "b.jsonl.part", "val/b.jsonl"])
def test_a_bucket_is_refused_as_a_disk_is(s3, name):
    for key in ("a.jsonl", name):
        s3.put(f"out/{key}", b'{"text": "one"}')
    with pytest.raises(jpd.ConfigError, match=name):
        documents(jpd.sources.Json(path=f"{s3.url}/out"), storage=s3.storage())


def test_a_delta_table_in_a_bucket(s3):
    s3.put("table/_delta_log/00000000000000000000.json", b"{}")
    s3.put("table/day=1/a.parquet", b"PAR1")
    for path in (s3.url, f"{s3.url}/table/day=1"):
        with pytest.raises(jpd.ConfigError, match="table is a Delta table"):
            documents(jpd.sources.Arrow(path=path), storage=s3.storage())
