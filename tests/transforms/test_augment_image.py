import collections

import numpy as np
import pytest

import jax_pretrain_data as jpd
from jax_pretrain_data._src.transforms.augment_image import ColorJitter, RandAugment, TrivialAugmentWide
from jax_pretrain_data.transforms import AugmentImage
from tests.image_support import apply, picture

IMAGE = np.array(picture(20, 24))


def plans(policy, count=6000):
    policy = RandAugment.parse(policy) if isinstance(policy, str) else policy
    return [policy.steps(draws) for draws in np.random.default_rng(0).random((count, policy.draws)).tolist()]


def amounts(policy):
    seen = collections.defaultdict(list)
    for plan in plans(policy):
        for name, amount in plan:
            seen[name].append(round(amount, 6))
    return seen


@pytest.mark.parametrize(
    ("policy", "bits", "threshold", "factors"),
    [("rand-m9", 3, 230, {1.72}), ("rand-inc0-m9", 3, 230, {1.72}), ("rand-m9-inc1", 1, 26, {0.19, 1.81})],
)
def test_rand_augment_has_timms_operations_and_amounts(policy, bits, threshold, factors):
    seen = amounts(policy)
    assert {name: set(values) for name, values in seen.items()} == {
        **{name: {0} for name in ("autocontrast", "equalize", "invert")},
        **dict.fromkeys(("saturation", "contrast", "brightness", "sharpness"), factors),
        **{name: {-0.27, 0.27} for name in ("shear_x", "shear_y")},
        **{name: {-0.405, 0.405} for name in ("slide_x", "slide_y")},
        "rotate": {-27, 27},
        "posterize": {bits},
        "solarize": {threshold},
        "solarize_add": {99},
    }
    assert all(330 < len(values) < 470 for values in seen.values())  # 2 tries x 0.5 / 15 operations


def test_magnitude_noise_is_normal_or_uniform_and_clipped():
    def magnitudes(policy):
        return np.abs(amounts(f"{policy}-p1")["rotate"]) / 3

    noisy = magnitudes("rand-m5-mstd0.5")
    assert (noisy.mean(), noisy.std()) == pytest.approx((5, 0.5), abs=0.06)
    for spelling in ("mstd101", "mstdinf"):
        assert np.quantile(magnitudes(f"rand-m8-{spelling}"), [0, 0.5, 1]) == pytest.approx(
            [0, 4, 8], abs=0.4
        )
    assert set(magnitudes("rand-m15")) == {10} and set(magnitudes("rand-m15-mmax12")) == {12}


def test_weighted_sets_draw_without_replacement():
    drawn = plans("rand-p1-n3-tweights")
    assert all(len({name for name, _ in plan}) == 3 for plan in drawn)
    assert np.mean([plan[0][0] == "rotate" for plan in drawn]) == pytest.approx(3 / 10.1, abs=0.02)
    assert len(amounts("rand-t3aw")) == 14 and amounts("rand-t3a").keys() == {
        "solarize",
        "desaturate",
        "blur",
    }


def test_trivial_augment_wide_has_torchvisions_ranges():
    ranges = {name: (min(values), max(values)) for name, values in amounts(TrivialAugmentWide()).items()}
    assert ranges == {
        **dict.fromkeys(("identity", "autocontrast", "equalize"), (0, 0)),
        **dict.fromkeys(("saturation", "contrast", "brightness", "sharpness"), (0.01, 1.99)),
        **dict.fromkeys(("shear_x", "shear_y"), (-0.99, 0.99)),
        **dict.fromkeys(("shift_x", "shift_y"), (-32, 32)),
        "rotate": (-135, 135),
        "posterize": (2, 8),
        "solarize": (0, 255),
    }


def test_colour_jitter_has_every_order_and_its_ranges():
    jitter = ColorJitter((0.4, 0, 1.5, 0.1))
    assert len({tuple(name for name, _ in plan) for plan in plans(jitter)}) == 6
    ranges = {name: (round(min(one), 2), round(max(one), 2)) for name, one in amounts(jitter).items()}
    assert ranges == {"brightness": (0.6, 1.4), "saturation": (0, 2.5), "hue": (-0.1, 0.1)}


def test_what_draws_give_is_pinned():
    draws = [0.15, 0.2, 0.5, 0.1, 0.75, 0.4, 0.5, 0.9]
    assert RandAugment.parse("rand-m10-inc1").steps(draws) == [("rotate", -30), ("slide_x", 0.45)]
    assert TrivialAugmentWide().steps([0.15, 0.99, 0.7]) == [("rotate", 135)]
    assert ColorJitter((1, 1, 1)).steps(draws) == [("contrast", 0.4), ("saturation", 1), ("brightness", 0.3)]


@pytest.mark.parametrize(
    "options",
    [
        {"policy": "rand-m9-mstd0.5-inc1-p1", "interpolation": "random"},
        {"policy": "rand-m30-mmax30-mstd101-n14-t3aw"},
        {"policy": "trivial_augment_wide"},
        {"color_jitter": 0.4},
        {"color_jitter": (0, 0, 0, 0.5)},
    ],
)
def test_rows_differ_but_repeat_and_the_callers_row_is_left_alone(options):
    transform, before = AugmentImage(**options), IMAGE.copy()
    results = [apply(transform, seed % 60, images=IMAGE)["images"].tobytes() for seed in range(120)]
    assert results[:60] == results[60:] and len(set(results)) > 35 and (before == IMAGE).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "^policy: .* does nothing"),
        ({"policy": "augmix-m5"}, "^policy: got 'augmix-m5'"),
        ({"policy": "rand-m9-w0"}, "^policy: 'w0' is no part"),
        ({"policy": "rand-"}, "^policy: '' is no part"),
        ({"policy": "rand-p2"}, "p takes one number up to 1"),
        ({"policy": "rand-n1.5"}, "whole number"),
        ({"policy": "rand-m1-m2"}, "m takes one number"),
        ({"policy": "rand-n20-tweights"}, "more than the set's 15"),
        ({"color_jitter": (0.1, 0.1)}, "^color_jitter: "),
        ({"color_jitter": (0, 0, 0, 0.6)}, "hue of at most 0.5"),
    ],
)
def test_config_errors(options, message):
    with pytest.raises(jpd.ConfigError, match=message):
        AugmentImage(**options)


@pytest.mark.parametrize("images", [IMAGE.astype(np.float32), IMAGE[..., :1], IMAGE[..., 0], b"bytes"])
def test_only_decoded_images_are_taken(images):
    with pytest.raises(jpd.ConfigError, match="Put decode_image before it"):
        apply(AugmentImage(color_jitter=0.1), images=images)
