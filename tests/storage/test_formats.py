"""Each format gives the same batches from a bucket as from a disk, and a state moves between the two."""

import functools
import importlib
import itertools
import json

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import yaml

import jax_pretrain_data as jpd
from tests.formats.toy_tfds import FORMATS
from tests.storage.proxy import Proxy
from tests.storage.support import gpt_loader, write_shards
from tests.support import ROOT, assert_same_batch, causal_loader, host_rows, numbered_documents

pytestmark = pytest.mark.xdist_group("emulators")

RECORDS = [{"input_ids": ids} for ids in numbered_documents([3, 9, 1, 20, 7] * 20)]


def assert_interchangeable(local, remote):
    on_disk, in_bucket = iter(local), iter(remote)
    assert_same_batch(remote.batch(0), next(on_disk))
    in_bucket.set_state(json.loads(json.dumps(on_disk.get_state())))
    for actual, expected in itertools.islice(zip(in_bucket, on_disk, strict=True), 3):
        assert_same_batch(actual, expected)
    assert in_bucket.get_state() == on_disk.get_state()
    in_bucket.close()


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    @functools.cache
    def write(name):
        folder, module = tmp_path_factory.mktemp(name), importlib.import_module(f"samples.{name}")
        with pytest.MonkeyPatch.context() as patch:
            if name == "images":
                patch.setattr(module, "SHARDS", {"train": (2, 40)})
            elif name == "text":
                patch.setattr(module, "topics", dict(itertools.islice(module.topics.items(), 10)))
            module.write(folder)
        return folder

    return write


@pytest.mark.parametrize(
    ("recipe", "name", "store"),
    [
        *(
            (recipe, name, store)
            for recipe, name in [("gpt", "text"), ("bert_mlperf", "bert"), ("image_text", "images")]
            for store in ("s3", "az", "hub")
        ),
        ("megatron_blend", "megatron", "s3"),
        ("retro", "retro", "s3"),
        ("retro", "retro", "hub"),
    ],
)
def test_recipes(recipe, name, store, sample, request):
    def loader(folder, **keys):
        config = yaml.safe_load(
            (ROOT / f"configs/{recipe}.yaml").read_text().replace(f"data/sample/{name}", folder)
        )
        keys |= {"tokenizer": {"path": "bytes"}} if recipe == "gpt" else {}
        return jpd.Loader.from_config(config | keys | {"batch_size": 8, "threads": 1, "prefetch": 1})

    bucket = request.getfixturevalue(store)
    remote = loader(bucket.upload(sample(name)), storage=bucket.storage())
    assert_interchangeable(loader(str(sample(name))), remote)


def test_megatron_documents(bucket, tmp_path):
    url = bucket.upload(write_shards(tmp_path, shards=3))
    assert_interchangeable(gpt_loader(tmp_path), gpt_loader(url, storage=bucket.storage()))


@pytest.fixture(params=["s3", "hub"])
def store(request):
    return request.getfixturevalue(request.param)


@pytest.mark.parametrize("packed", [True, False], ids=["packed", "records"])
@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet", "a.lmdb"])
def test_record_files(store, tmp_path, name, packed):
    records = RECORDS if packed else [{"number": number} for number in range(100)]
    if name == "a.jsonl":
        source = jpd.sources.Json
        (tmp_path / name).write_text("\n".join(map(json.dumps, records)))
    elif name == "a.parquet":
        source = jpd.sources.Arrow
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / name, row_group_size=30)
    else:
        source = jpd.sources.Lmdb
        source.write(tmp_path / name, records)

    def loader(path, **keys):
        if packed:
            return causal_loader(source(path=path), 16, **keys)
        return jpd.Loader(sources={"data": source(path=path)}, batch_size=4, **keys)

    assert_interchangeable(loader(tmp_path), loader(store.upload(tmp_path), storage=store.storage()))


@pytest.mark.parametrize("name", FORMATS)
def test_tfds(store, prepared, name):
    def loader(data_dir, **keys):
        return causal_loader(jpd.sources.Tfds(path="toy", data_dir=data_dir), 4, **keys)

    folder = prepared[0] / name
    assert_interchangeable(loader(folder), loader(store.upload(folder), storage=store.storage()))


def test_one_build_in_a_bucket_serves_every_host(bucket, cache_dir):
    path = bucket.put("a.jsonl", "\n".join(map(json.dumps, RECORDS)).encode())

    def loader(port=None, **keys):
        keys |= {"storage": bucket.storage(port), "cache_dir": f"{bucket.url}/cache"}
        return causal_loader(jpd.sources.Json(path=path), 32, "best_fit", **keys)

    with pytest.raises(jpd.ConfigError, match="cache: it is 'require'"):
        loader(cache="require")
    builder = loader()
    with Proxy(bucket.port) as proxy:
        assert_interchangeable(builder, loader(proxy.port, cache="require"))
    assert {request.split()[0] for request in proxy.requests} == {"HEAD", "GET"}
    assert list(cache_dir.iterdir()) == []


def test_a_cache_in_a_bucket_that_refuses_writes_is_explained(az):
    path = az.put("a.jsonl", json.dumps(RECORDS[0]).encode())
    az.token_file.write_text(az.token("rl"))
    with pytest.raises(jpd.ConfigError, match=f"cache_dir: cannot write .* to {az.url}/cache .*403"):
        causal_loader(jpd.sources.Json(path=path), 4, storage=az.storage(), cache_dir=f"{az.url}/cache")


def test_a_host_fetches_only_its_rows(s3, proxy, tmp_path):
    url = s3.upload(write_shards(tmp_path, documents=2000))
    loader = gpt_loader(url, length=2048, batch_size=32, storage=s3.storage(proxy.port))
    proxy.body_bytes.clear()
    host_rows(loader, 0, np.arange(8, 16))
    assert 8 * 4096 <= sum(proxy.body_bytes) <= 1.5 * 8 * 4096
