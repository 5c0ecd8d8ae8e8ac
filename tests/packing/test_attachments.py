"""The packers and the loader know attachments only by their interface."""

import dataclasses
import pathlib
import re

import numpy as np
import pytest

import jax_pretrain_data as jpd
from jax_pretrain_data._src.core.spec import Field
from jax_pretrain_data._src.packing.attachments import Attachment
from tests.support import numbered_documents, write_corpus

# JSON, text and Python are left out, since those words also have other meanings.
FORMATS_AND_ATTACHMENTS = re.compile(
    r"image|megatron|(?<![a-z])(bert|retro|arrow|mds|csv|tsv)(?![a-z])|parquet|hdf5|lmdb|webdataset|tfds|"
    r"tf_?(example|record)|array_?record",
    re.IGNORECASE,
)


@pytest.mark.parametrize("folder", ["packing", "loader"])
def test_no_format_and_no_kind_of_attachment_is_named_in(folder):
    paths = list((pathlib.Path(jpd.__file__).parent / "_src" / folder).rglob("*.py"))
    lines = [f"{path.name}: {line}" for path in paths for line in path.read_text().splitlines()]
    assert paths and not list(filter(FORMATS_AND_ATTACHMENTS.search, lines))


@dataclasses.dataclass(frozen=True)
class SegmentCount(Attachment):
    name = "segment counts"
    fields = {"segment_count": Field(np.int32)}  # noqa: RUF012

    def is_in(self, documents):
        return True

    def write(self, rows, out):
        out["segment_count"][rows.slots] = np.diff(rows.segments.bounds)


class CountingPacking(jpd.Packing):
    def _attachments(self, documents, context):
        return (SegmentCount(),)


@pytest.mark.parametrize("method", ["concat", "best_fit", "none"])
def test_another_kind_of_attachment_needs_no_change_to_the_packers(tmp_path, method):
    documents = numbered_documents([3, 5, 2, 8, 1, 4, 6, 3, 7, 2])
    packing = CountingPacking(length=8, method=method)
    sources = {
        name: jpd.sources.Megatron(path=write_corpus(tmp_path / name, documents), packing=packing)
        for name in ("a", "b")
    }
    sources["python"] = packing.rows(documents)
    batch = jpd.Loader(sources=sources, batch_size=12, transforms=[jpd.transforms.NextToken()]).batch(0)
    assert set(batch["source_ids"].tolist()) == {0, 1, 2}
    assert batch["segment_count"].tolist() == batch["segment_ids"].max(axis=1).tolist()
