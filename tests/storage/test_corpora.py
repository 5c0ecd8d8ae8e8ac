"""Other systems' corpora in a bucket: the same batches as from a disk, once workers have prepared them."""

import pytest

import jax_pretrain_data as jpd
from jax_pretrain_data._src.loader.config import make_settings
from jax_pretrain_data._src.prepare.run import prepare
from tests.formats.foreign import copy_of
from tests.prepare.test_tasks import Here
from tests.storage.test_formats import assert_interchangeable

pytestmark = pytest.mark.xdist_group("emulators")

PACKED = {"packing": {"method": "concat", "length": 8}, "tokenizer": {"path": "bytes"}, "vocab_size": 2**17}


corpora = pytest.mark.parametrize(
    ("folder", "source", "keys", "artifact"),
    [
        ("olmo", {"format": "tokens", "dtype": "uint32"}, PACKED, "token ranges"),
        ("datatrove", {"format": "tokens", "allow": ["missing_side_files"]}, PACKED, "token ranges"),
        ("mds/merged", {"format": "mds"}, PACKED, "token ranges"),
        ("mds/zstd", {"format": "mds"}, PACKED, "tokens"),
        ("mds/fixed", {"format": "mds"}, {}, "records"),
        ("webdataset", {"format": "webdataset"}, {}, "records"),
        ("tf_example", {"format": "tf_example"}, {}, "records"),
    ],
)


@corpora
def test_on_the_hub(hub, tmp_path, folder, source, keys, artifact):
    local = copy_of(folder, tmp_path)
    for other in local.glob("ids.*"):
        other.unlink()
    on_disk, on_hub = (
        jpd.Loader(sources={"a": source | {"path": path}}, batch_size=2, **keys)
        for path in (local, hub.upload(local))
    )
    assert_interchangeable(on_disk, on_hub)


@corpora
def test_prepared_in_a_bucket(s3, proxy, tmp_path, folder, source, keys, artifact):
    local = copy_of(folder, tmp_path)
    for other in local.glob("ids.*"):
        other.unlink()

    def config(path, **more):
        selected = source | {"path": path, "records": [1, 99], "shuffle_window": 4}
        return {"sources": {"a": selected}, "batch_size": 2, **keys, **more}

    remote = config(s3.upload(local), storage=s3.storage(proxy.port), cache_dir=str(tmp_path / "cache"))
    prepare(make_settings(remote), runner := Here())
    assert artifact in {task.artifact for task in runner.tasks}

    proxy.requests.clear()
    in_bucket, on_disk = jpd.Loader(**remote, cache="require"), jpd.Loader(**config(local))
    read = {one.split()[1] for one in proxy.requests if one.startswith("GET") and "list-type" not in one}
    # Without packing, one record is read for its columns.
    assert len({path for path in read if not path.endswith("index.json")}) <= (not keys)

    def places(loader):
        return [(span.file.rpartition("/")[2], span.record) for row in loader.trace(0) for span in row]

    assert places(in_bucket) == places(on_disk)
    assert_interchangeable(on_disk, in_bucket)
