"""Finding the records of a remote file streams it."""

import grain
import pytest

import jax_pretrain_data as jpd
from tests.formats.test_webdataset import archive
from tests.formats.toy_tfds import frame

pytestmark = pytest.mark.xdist_group("emulators")

COUNT, RECORD = 60, bytes(100_000)


class Size(grain.transforms.Map):
    def map(self, record):
        return {"size": len(record["x"])}


def in_field(content):
    """`content` as a protocol buffer's first field, for a length of three bytes."""
    size = len(content)
    return bytes([10, size & 127 | 128, size >> 7 & 127 | 128, size >> 14]) + content


@pytest.mark.parametrize("format", ["webdataset", "tf_example"])
def test_large_records_cost_no_request_each(s3, proxy, format):
    if format == "webdataset":
        path = s3.put("data/a.tar", archive([(f"{number}.x", RECORD) for number in range(COUNT)]))
    else:
        entry = b"\n\1x\x12" + in_field(in_field(in_field(RECORD)))[1:]
        path = s3.put("data/a.tfrecord", frame(in_field(in_field(entry))) * COUNT)
    sources = {"a": {"format": format, "path": path}}
    loader = jpd.Loader(
        sources=sources, transforms=[Size()], storage=s3.storage(proxy.port), batch_size=1, epochs=1
    )
    assert len(loader) == COUNT
    assert len(proxy.requests) < COUNT // 2
