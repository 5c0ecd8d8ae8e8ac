import bz2

import pytest

import jax_pretrain_data as jpd
from jax_pretrain_data._src.cli.main import main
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


@pytest.mark.parametrize("folder", ["", "/out/"])
def test_init_finds_the_training_files(s3, folder, monkeypatch, tmp_path, capsys):
    for key in ("endpoint", "access_key_id", "secret_access_key"):
        monkeypatch.setenv(f"AWS_{key.upper()}", s3.storage()[key])
    for name in ("val-0", *(f"train-{number}" for number in range(5))):
        s3.put(f"out/{name}.jsonl", f'{{"body": "{name}"}}'.encode())
    assert main(["init", s3.url + folder]) == 0
    (tmp_path / "run.yaml").write_text(capsys.readouterr().out)
    assert f"{s3.url}/out/train*.jsonl" in (tmp_path / "run.yaml").read_text()
    assert jpd.Loader.from_config(tmp_path / "run.yaml").batch(0)["loss_weights"].any()


def test_init_takes_a_repository_on_the_hub(hub, capsys):
    hub.push({"README.md": b"Notes", "data/train.txt": b"one", "data/test.txt": b"two"})
    assert main(["init", hub.url]) == 0
    assert f'path: "{hub.url}/data/train.txt"' in capsys.readouterr().out
