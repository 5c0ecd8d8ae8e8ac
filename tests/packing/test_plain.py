import grain
import numpy as np
import pytest

import jax_pretrain_data as jpd


def batch(records, **keys):
    return jpd.Loader(sources={"toy": records}, batch_size=len(records), shuffle=False, **keys).batch(0)


def test_numbers_are_stacked_in_32_bits_and_other_columns_left_out():
    rows = batch([{"x": [1, 2], "y": 0.5, "name": "a"}, {"x": [3, 4], "y": 2, "late": "b", "null": None}])
    assert rows.keys() == {"x", "y", "row_mask", "source_ids"}
    assert rows["x"].tolist() == [[1, 2], [3, 4]] and rows["y"].tolist() == [0.5, 2]
    assert (rows["x"].dtype, rows["y"].dtype) == (np.int32, np.float32)


@pytest.mark.parametrize("first", [{"x": 1}, {"x": 1, "label": None}])
@pytest.mark.parametrize("bad_records", ["raise", "mask"])
def test_a_field_that_the_first_record_lacks_is_refused(first, bad_records):
    records = [first, {"x": 2, "label": 5}]
    with pytest.raises(
        jpd.ConfigError, match=r"(?s)record 1 has the column 'label', but toy record 0.*\[missing_col"
    ):
        batch(records, bad_records=bad_records)
    assert batch(records, allow=["missing_columns"]).keys() == {"x", "row_mask", "source_ids"}


def test_so_is_a_column_that_a_transform_would_see():
    class Length(grain.transforms.Map):
        def map(self, row):
            return {"length": len(row.get("title", ""))}

    with pytest.raises(jpd.ConfigError, match="record 1 has the column 'title'"):
        batch([{"x": 1}, {"x": 2, "title": "a"}], transforms=[Length()])


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"z": 1}, "lacks the column 'x'"),
        ({"x": [1]}, r"has shape \(1,\)"),
        ({"x": None}, "'x' is null"),
        ({"x": 0.5}, "does not fit the int32"),
        ({"x": 2**40}, "would wrap"),
    ],
)
def test_a_record_that_does_not_fit_is_named_or_masked(record, message):
    records = [{"x": 7}, record, {"x": 9}]
    with pytest.raises(jpd.DataError, match=f"^toy record 1: .*{message}"):
        batch(records)
    masked = batch(records, bad_records="mask")
    assert masked["x"].tolist() == [7, 0, 9] and masked["row_mask"].tolist() == [True, False, True]


def test_shapes_come_from_the_first_good_record():
    assert batch([None, {"x": [1, 2]}], bad_records="mask")["x"].tolist() == [[0, 0], [1, 2]]
    with pytest.raises(jpd.DataError, match="Every record of source 'toy' is bad"):
        batch([None, None], bad_records="mask")
