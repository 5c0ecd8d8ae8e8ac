import numpy as np
import pytest

from jax_pretrain_data._src.core.random import make_key
from jax_pretrain_data._src.image.boxes import RANDOM_BOX_DRAWS, center_box, random_box
from jax_pretrain_data._src.transforms.base import draws

SCALE, RATIO = (0.08, 1.0), (3 / 4, 4 / 3)


def numbers(count):
    return draws(np.arange(count, dtype=np.uint64), make_key("test"), RANDOM_BOX_DRAWS)


def test_random_boxes_are_pinned():
    boxes = [tuple(random_box(375, 500, SCALE, RATIO, one)) for one in numbers(4)]
    assert boxes == [(33, 90, 230, 308), (60, 61, 364, 457), (106, 52, 360, 315), (82, 73, 373, 445)]


def test_random_boxes_follow_the_ranges_and_reach_every_edge():
    top, left, bottom, right = np.array(
        [random_box(300, 300, (0.1, 0.5), (0.5, 2), one) for one in numbers(4000)]
    ).T
    assert (top.min(), left.min(), bottom.max(), right.max()) == (0, 0, 300, 300)
    shares, ratios = (bottom - top) * (right - left) / 300**2, (right - left) / (bottom - top)
    quartiles = [0, 0.25, 0.5, 0.75, 1]
    assert np.quantile(shares, quartiles) == pytest.approx([0.1, 0.2, 0.3, 0.4, 0.5], abs=0.015)
    assert np.quantile(np.log2(ratios), quartiles) == pytest.approx([-1, -0.5, 0, 0.5, 1], abs=0.06)


@pytest.mark.parametrize(
    ("height", "width", "expected"),
    [(30, 3000, (0, 1480, 30, 1520)), (3000, 30, (1480, 0, 1520, 30)), (1, 1, (0, 0, 1, 1))],
)
def test_where_no_try_fits_the_box_is_the_largest_central_one(height, width, expected):
    assert random_box(height, width, (0.5, 1), RATIO, numbers(1)[0]) == expected


def test_a_central_box_has_the_shape_of_the_result():
    assert center_box(100, 100, (10, 20), 1) == (25, 0, 75, 100)
    assert center_box(100, 400, (10, 20), 0.5) == (25, 150, 75, 250)
