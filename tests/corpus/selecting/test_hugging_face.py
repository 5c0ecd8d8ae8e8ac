"""Choosing among the records of a Hugging Face dataset."""

import numpy as np
import pyarrow
import pytest

import jax_pretrain_data as jpd
from tests.corpus.selecting.support import kept, one_epoch, scored, write
from tests.image_support import write_grey
from tests.support import assert_same_batch, joined, state_after

datasets = pytest.importorskip("datasets")


def python(source, **keys):
    return {"format": "python", "source": source, **keys}


def test_columns_are_compared_in_their_own_types():
    table = pyarrow.table({"input_ids": [[1]] * 3, "x": np.array([0.6, 0.7, 0.8], np.float32)})
    source = datasets.Dataset(table).select([2, 0, 1])
    assert kept(python(source, where={"x": {"min": 0.7}})) == [0, 2]


@pytest.mark.parametrize("form", [None, "numpy"])
def test_it_gives_the_rows_of_a_list_and_resumes_only_in_the_same_order(form):
    keys = {"where": {"meta.lang": ["en", "fr"]}, "holdout": 0.2, "exclude": [{"file": "a", "record": 3}]}
    records = scored(80)
    dataset = datasets.Dataset.from_list(records[::-1]).select(range(79, -1, -1)).with_format(form)
    actual, expected = (one_epoch(python(source, **keys), "best_fit") for source in (dataset, records))
    assert_same_batch(joined(actual), joined(expected))
    assert_same_batch(joined(actual.validation()), joined(expected.validation()))
    state = state_after(one_epoch(datasets.Dataset.from_list(records)), 1)
    iter(one_epoch(dataset)).set_state(state)
    with pytest.raises(jpd.ConfigError, match="sources.a"):
        iter(one_epoch(dataset.shuffle(seed=0))).set_state(state)


def test_no_format_moves_a_record_across_the_holdout():
    records = [{"x": [number / 7, 1.0]} for number in range(80)]  # NumPy's format rounds them to 32 bits.
    dataset = datasets.Dataset.from_list(records).with_format("numpy")
    assert kept(python(dataset, holdout=0.3), method=None) == kept(python(records, holdout=0.3), method=None)


def test_an_image_is_held_out_by_its_files_bytes_as_in_parquet(tmp_path):
    def trained(source):
        return kept(source | {"holdout": 0.3}, method=None, transforms=[{"kind": "decode_image", "size": 2}])

    paths = [tmp_path / f"{level}.png" for level in range(40)]
    for level, path in enumerate(paths):
        write_grey(path, level)
    embedded = [{"image": {"bytes": path.read_bytes(), "path": None}} for path in paths]
    expected = trained(write(tmp_path / "parquet", "arrow", [embedded]))
    assert 20 < len(expected) < 36
    for records in (embedded, [{"image": str(path)} for path in paths]):
        dataset = datasets.Dataset.from_list(records).cast_column("image", datasets.Image())
        assert trained(python(dataset)) == expected
