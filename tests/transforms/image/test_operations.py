"""Each operation against Pillow's."""

import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageFilter, ImageOps

from jax_pretrain_data._src.image import resample
from jax_pretrain_data._src.image.boxes import Box
from jax_pretrain_data._src.transforms.image.operations import prepared
from tests.image_support import picture, psnr

IMAGE, FILL = picture(45, 62), (124, 116, 104)
FILTERS = {
    resample.NEAREST: Image.Resampling.NEAREST,
    resample.BILINEAR: Image.Resampling.BILINEAR,
    resample.BICUBIC: Image.Resampling.BICUBIC,
}
FACTORS = (0.0, 0.1, 0.7, 1.0, 1.9)


def ours(name, amount, image=IMAGE, interpolation=resample.BICUBIC):
    array = np.array(image)
    prepared(array, name, amount, interpolation, FILL)()
    return array.astype(int)


@pytest.mark.parametrize("image", [IMAGE, Image.new("RGB", (20, 30), (7, 0, 255)), picture(2, 1)])
@pytest.mark.parametrize(
    ("name", "amounts", "pillow", "tolerance"),
    [
        ("identity", [0], lambda image, _: image, 0),
        ("invert", [0], lambda image, _: ImageOps.invert(image), 0),
        ("autocontrast", [0], lambda image, _: ImageOps.autocontrast(image), 0),
        ("equalize", [0], lambda image, _: ImageOps.equalize(image), 0),
        ("posterize", [1, 4, 8], ImageOps.posterize, 0),
        ("posterize", [0, -1], lambda image, _: Image.new("RGB", image.size), 0),
        ("solarize", [0, 100, 127.5, 256], ImageOps.solarize, 0),
        ("solarize_add", [0, 99, 128], lambda image, n: image.point(lambda x: x + n * (x < 128)), 0),
        ("brightness", FACTORS, lambda image, f: ImageEnhance.Brightness(image).enhance(f), 1),
        ("contrast", FACTORS, lambda image, f: ImageEnhance.Contrast(image).enhance(f), 1),
        ("saturation", FACTORS, lambda image, f: ImageEnhance.Color(image).enhance(f), 1),
        ("sharpness", FACTORS, lambda image, f: ImageEnhance.Sharpness(image).enhance(f), 1),
        ("desaturate", [0.5, 1], lambda image, f: ImageEnhance.Color(image).enhance(1 - f), 1),
    ],
)
def test_colour_operations(image, name, amounts, pillow, tolerance):
    for amount in amounts:
        assert abs(ours(name, amount, image) - np.array(pillow(image, amount))).max() <= tolerance


@pytest.mark.parametrize("steps", [0, 20, -64, 127])
def test_hue(steps):
    hue, *rest = IMAGE.convert("HSV").split()
    turned = Image.merge("HSV", [hue.point(lambda x: (x + steps) % 255), *rest]).convert("RGB")
    assert psnr(ours("hue", steps / 255), turned) > 42  # Pillow rounds the hue to a byte.


@pytest.mark.parametrize("radius", [0.1, 0.9, 2.0])
def test_blur(radius):
    assert psnr(ours("blur", radius), IMAGE.filter(ImageFilter.GaussianBlur(radius))) > 43


@pytest.mark.parametrize("interpolation", FILTERS)
@pytest.mark.parametrize(
    ("name", "amount", "matrix"),
    [
        ("shear_x", 0.273, (1, 0.273, 0, 0, 1, 0)),
        ("shear_y", -0.987, (1, 0, 0, -0.987, 1, 0)),
        ("shift_x", -7, (1, 0, -7, 0, 1, 0)),
        ("shift_y", 300, (1, 0, 0, 0, 1, 300)),
        ("slide_x", 0.405, (1, 0, 0.405 * 62, 0, 1, 0)),
        ("slide_y", -0.21, (1, 0, 0, 0, 1, -0.21 * 45)),
        ("rotate", 27, None),
        ("rotate", -133, None),
    ],
)
def test_geometric_operations(interpolation, name, amount, matrix):
    options = {"resample": FILTERS[interpolation], "fillcolor": FILL}
    if matrix:
        expected = IMAGE.transform(IMAGE.size, Image.Transform.AFFINE, matrix, **options)
    else:
        expected = IMAGE.rotate(amount, **options)
    differences = abs(ours(name, amount, interpolation=interpolation) - np.array(expected))
    assert (differences > 1).mean() <= (0.002 if interpolation == resample.NEAREST else 0)  # ties


@pytest.mark.parametrize("interpolation", FILTERS)
@pytest.mark.parametrize("size", [(1, 1), (7, 33), (16, 32), (45, 62), (101, 130)])
def test_resizing(interpolation, size):
    out = np.empty((*size, 3), np.uint8)
    resample.resize(resample.padded(np.array(IMAGE)), Box(3, 5, 44, 62), interpolation, out)
    assert psnr(out, IMAGE.crop((5, 3, 62, 44)).resize(size[::-1], FILTERS[interpolation])) > 48


@pytest.mark.parametrize("side", [3, 40, 64, 200])
def test_resizing_hard_edges_neither_wraps_around_nor_aliases(side):
    dots = (
        np.random.default_rng(0).integers(2, size=(32, 32, 3), dtype=np.uint8).repeat(2, 0).repeat(2, 1) * 255
    )
    out = np.empty((side, side, 3), np.uint8)
    resample.resize(resample.padded(dots), Box(0, 0, 64, 64), resample.BICUBIC, out)
    # Pillow clips between its passes as we do, but makes them in the other order.
    expected = Image.fromarray(dots.swapaxes(0, 1)).resize((side, side), Image.Resampling.BICUBIC)
    assert abs(out.astype(int) - np.array(expected).swapaxes(0, 1)).max() <= 5
