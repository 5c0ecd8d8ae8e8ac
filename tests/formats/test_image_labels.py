"""What contradicts the labels that an image folder's names suggest."""

import pytest

import jax_pretrain_data as jpd
from tests.formats.test_image_folder import labels, suggested, write, write_metadata


@pytest.mark.parametrize("name", ["seg_{}", "ILSVRC2012_img_{}", "{}-flowers"])
def test_splits_are_known_by_how_their_names_differ(tmp_path, name):
    train, test = (tmp_path / name.format(split) for split in ("train", "test"))
    write(train, "a/1.png", "b/1.png", "c/1.png")
    write(test, "a/1.png", "c/1.png")
    with pytest.raises(jpd.ConfigError, match="held_out_files"):
        labels(tmp_path)
    with pytest.raises(jpd.ConfigError, match="lacks the class 'b'") as refusal:
        labels(test)
    assert (labels(train), labels(test, **suggested(refusal))) == ([0, 1, 2], [0, 2])


def test_a_class_that_training_lacks_moves_no_label(tmp_path):
    write(tmp_path, "train/a/1.png", "train/c/1.png", *(f"val/{name}/1.png" for name in "abc"))
    with pytest.raises(jpd.ConfigError, match="train lacks the class 'b'"):
        labels(tmp_path / "val")


@pytest.mark.parametrize(
    ("folders", "expected"),
    [("images masks", [None] * 2), ("part-0 part-1", [None] * 2), ("0 1 10 2 other", [0, 1, 3, 2, 4])],
)
def test_names_that_mean_something_else_need_classes(tmp_path, folders, expected):
    write(tmp_path, *(f"{name}/1.png" for name in folders.split()))
    with pytest.raises(jpd.ConfigError, match="the folders do not tell the labels") as refusal:
        labels(tmp_path)
    assert labels(tmp_path, **suggested(refusal)) == expected


def test_metadata_may_lie_beside_the_splits(tmp_path):
    rows = {"train/a/1.png": 7, "train/b/1.png": 3, "test/a/1.png": 5}
    write(tmp_path, *rows)
    write_metadata(tmp_path / "metadata.csv", *({"file_name": name, "label": rows[name]} for name in rows))
    assert labels(tmp_path / "train") == [7, 3]
