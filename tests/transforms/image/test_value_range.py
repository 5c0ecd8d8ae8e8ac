"""`value_range` sees the values that a file stores, whatever their type."""

import io
import random
import sys

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

import jax_pretrain_data as jpd
from jax_pretrain_data.transforms import DecodeImage
from tests.image_support import apply, decode, encoded, mutated, picture

LEVELS = np.array(picture(18, 20))
LEVELS[0, :2] = [[0] * 3, [255] * 3]
# For each type, the value of level 0 and the step between levels. No byte of a value is spare.
SCALES = {"i1": (-128, 1), "u2": (1000, 7), "i2": (-1024, 11), "u4": (2**31 - 500_000, 70_001)}
SCALES |= {"i4": (-(2**30), 70_001), "f2": (-8, 1 / 16), "f4": (-0.5, 1 / 64), "f8": (1e9, 1 / 1024)}


def scaled(dtype, channels):
    """Values, the range that turns them back into `LEVELS`, and the image that should come of that."""
    low, step = SCALES[dtype]
    levels = LEVELS[..., :channels]
    values = (low + levels.astype(float) * step).astype(dtype).squeeze()
    return values, (low, low + 255 * step), np.broadcast_to(levels, LEVELS.shape)


def assert_read(image, value_range, expected):
    for given in (value_range, "auto"):
        np.testing.assert_array_equal(decode(image, size=expected.shape[:2], value_range=given), expected)


def tiff(values, **options):
    options = {"photometric": "rgb" if values.ndim == 3 else "minisblack", **options}
    tifffile.imwrite(stored := io.BytesIO(), values, **options)
    return stored.getvalue()


@pytest.mark.parametrize("dtype", SCALES)
@pytest.mark.parametrize("channels", [1, 3])
def test_arrays_and_tiffs_of_every_type(dtype, channels):
    values, value_range, expected = scaled(dtype, channels)
    assert_read(values, value_range, expected)
    assert_read(values.astype(values.dtype.newbyteorder()), value_range, expected)
    for order in "<>":
        for options in ({}, {"compression": "lzw", "predictor": True}, {"tile": (16, 16)}):
            assert_read(tiff(values, byteorder=order, **options), value_range, expected)
    assert_read(tiff(values, bigtiff=True), value_range, expected)
    if channels == 3:
        assert_read(tiff(np.moveaxis(values, 2, 0), planarconfig="separate"), value_range, expected)


@pytest.mark.parametrize("channels", [1, 3])
def test_deep_files_of_other_formats(channels):
    values, value_range, expected = scaled("u2", channels)
    with_alpha = np.dstack([values, np.full(values.shape[:2], 65535, np.uint16)])
    files = [imagecodecs.png_encode(values), imagecodecs.png_encode(with_alpha)]
    files += [tiff(with_alpha, extrasamples=[2], photometric="rgb" if channels == 3 else "minisblack")]
    files += [imagecodecs.jpeg2k_encode(values, level=0, bitspersample=bits) for bits in (12, 16)]
    files += [tiff(values, bitspersample=12)]
    for maximum in (4095, 65535):
        header = b" 20 18 %d\n" % maximum
        files.append(b"P%d" % (5 + channels // 2) + header + values.astype(">u2").tobytes())
        files.append(b"P%d" % (2 + channels // 2) + header + " ".join(map(str, values.flat)).encode())
    for data in files:
        assert_read(data, value_range, expected)
    signed, signed_range, _ = scaled("i2", channels)
    assert_read(imagecodecs.jpeg2k_encode(signed, level=0), signed_range, expected)


def test_pillow_images_and_float_maps():
    for dtype in ("u2", "i4", "f4"):
        values, value_range, expected = scaled(dtype, 1)
        assert_read(Image.fromarray(values), value_range, expected)
    assert_read(encoded(Image.fromarray(values), "PPM"), value_range, expected)
    assert_read(Image.open(io.BytesIO(tiff(values, compression="lzw"))), value_range, expected)


@pytest.mark.parametrize(
    "data",
    [
        tiff(scaled("u2", 3)[0]),
        tiff(scaled("i1", 1)[0]),
        tiff(scaled("u4", 1)[0]),
        tiff(scaled("f4", 1)[0], byteorder=">", compression="lzw"),
        b"P2 1 1 1000 250\n",
    ],
)
def test_a_pillow_image_that_has_lost_its_values_is_refused(data):
    with pytest.raises(jpd.DataError, match="Give the file's bytes"):
        decode(Image.open(io.BytesIO(data)), size=4, value_range=(0, 1000))


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF", "GIF", "PPM", "JPEG2000"])
def test_eight_bits_have_a_range_too(format):
    data = encoded(picture(), format)
    plain = decode(data, size=(48, 64)).astype(int)
    assert (decode(data, size=(48, 64), value_range=(100, 151)) == np.clip((plain - 100) * 5, 0, 255)).all()


def test_values_are_clipped_and_rounded_before_they_are_resized():
    values = np.array([[-5000, 0, 1.9, 2.1, 1020, 30000, np.nan, np.inf, -np.inf]])
    assert decode(values, size=(1, 9), value_range=(0, 1020))[0, :, 0].tolist() == [
        0,
        0,
        0,
        1,
        255,
        255,
        0,
        255,
        0,
    ]
    metal = np.array([[0, 30000]], np.int16)
    assert decode(metal, size=1, value_range=(0, 1000), interpolation="bilinear")[0, 0, 0] == 128


def test_auto_takes_the_finite_range_of_the_whole_image():
    values = np.array([[10, 20, np.nan, np.inf, 15]], np.float32)
    assert decode(values, size=(1, 5), value_range="auto")[0, :, 0].tolist() == [0, 255, 0, 255, 128]
    assert not decode(np.full((4, 4), 900), size=4, value_range="auto").any()
    values, value_range, _ = scaled("i2", 1)
    for seed in range(5):
        options = {"size": 6, "crop": "random", "scale": (0.1, 0.2)}
        auto, given = (decode(values, seed, value_range=one, **options) for one in ("auto", value_range))
        assert (auto == given).all()


def test_white_is_zero():
    values, value_range, expected = scaled("u2", 1)
    data = tiff(values, photometric="miniswhite")
    assert_read(data, value_range, 255 - expected)
    assert_read(Image.open(io.BytesIO(data)), value_range, 255 - expected)
    assert_read(tiff(LEVELS[..., 0], photometric="miniswhite"), (0, 255), 255 - expected)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_deep_images_are_turned_upright(orientation):
    values, value_range, levels = scaled("u2", 1)
    (exif := Image.Exif())[0x0112] = orientation
    shallow = Image.open(io.BytesIO(encoded(Image.fromarray(levels), "PNG", exif=exif)))
    expected = np.array(ImageOps.exif_transpose(shallow))
    for format in ("PNG", "TIFF"):
        assert_read(encoded(Image.fromarray(values), format, exif=exif), value_range, expected)


DEEP = scaled("u2", 1)[0]


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (tiff(DEEP)[:-20], "got 700 bytes, expected 720"),
        (imagecodecs.png_encode(DEEP)[:-100], "cannot be decoded"),
        (imagecodecs.jpeg2k_encode(DEEP, level=0)[:-100], "cannot be decoded"),
        (b"P5 20 18 4095\n" + bytes(700), "cannot be decoded"),
        (tiff(np.zeros((4, 4, 6), "u2"), photometric="minisblack", planarconfig="contig"), "6 bands"),
        (tiff(np.zeros((4, 4, 4), "u2"), photometric="separated"), "neither grey nor RGB"),
        (tiff(np.zeros((4, 4), "c8")), "real numbers"),
        (tiff(np.zeros((400, 400), "f4"), compression="zlib"), "400 x 400 pixels"),
        (np.zeros((3, 8, 8), "f4"), r"float32\[3, 8, 8\]"),
        (np.full((4, 4), np.nan), "no finite range"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_images(value, message):
    with pytest.raises(jpd.DataError, match=message):
        decode(value, size=4, value_range="auto", max_pixels=10_000)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.usefixtures("memory_cap")
@pytest.mark.parametrize(
    "data",
    [
        tiff(DEEP[:4, :4]),
        tiff(scaled("f4", 3)[0][:3, :3], compression="lzw", predictor=True),
        tiff(DEEP[:4, :4], compression="zlib", tile=(16, 16)),
        imagecodecs.png_encode(DEEP[:4, :4]),
        imagecodecs.jpeg2k_encode(DEEP[:4, :4], level=0),
        b"P2 2 2 4095 1 2 3 4000\n",
    ],
)
def test_damaged_files_decode_or_are_data_errors(data):
    transform, rng, refused = DecodeImage(size=4, max_pixels=100_000, value_range="auto"), random.Random(0), 0
    for seed in range(200):
        try:
            assert apply(transform, seed, image=mutated(data, rng))["images"].shape == (4, 4, 3)
        except jpd.DataError:
            refused += 1
    assert refused > 50


@pytest.mark.parametrize("value", [(5, 5), (9, 1), (0, 1, 2), (0, np.inf), "minmax", 255])
def test_a_bad_range(value):
    with pytest.raises(jpd.ConfigError, match="^value_range"):
        DecodeImage(size=4, value_range=value)


def test_a_missing_decoder_is_never_masked(monkeypatch):
    data = tiff(DEEP)
    monkeypatch.setitem(sys.modules, "imagecodecs", None)
    with pytest.raises(ModuleNotFoundError, match=r"pip install '.\[image\]'"):
        decode(data, size=4, value_range="auto")


def test_deep_images_are_laid_on_white():
    def drawing(opaque, dtype):
        return np.array([[[0, 0, 0, share * opaque] for share in (0, 0.6, 1)]]).round(1).astype(dtype)

    deep, twelve = drawing(65535, "u2"), drawing(4095, "u2")
    forms = [
        deep,
        twelve,
        drawing(1, "f4"),
        imagecodecs.png_encode(deep),
        imagecodecs.png_encode(deep[..., 2:].copy()),
    ]
    forms += [tiff(deep, extrasamples=[kind]) for kind in (1, 2)]
    forms += [imagecodecs.jpeg2k_encode(twelve, level=0, bitspersample=12)]
    for form in forms:
        assert decode(form, size=(1, 3), value_range=(0, 4095))[0, :, 0].tolist() == [255, 102, 0]
    assert not decode(
        tiff(deep, extrasamples=[0]), size=(1, 3), value_range=(0, 4095)
    ).any()  # It is no alpha.


def run_on(sources, value_range=None, **keys):
    sources = {name: [{"image": image} for image in images] for name, images in sources.items()}
    transforms = [DecodeImage(size=4, value_range=value_range)]
    return list(jpd.Loader(sources=sources, transforms=transforms, batch_size=2, epochs=1, threads=0, **keys))


def test_a_source_of_twelve_bits_in_sixteen_is_refused():
    colour = scaled("u2", 3)[0]
    dark = [imagecodecs.png_encode(DEEP), imagecodecs.png_encode(colour), tiff(colour), Image.fromarray(DEEP)]
    dark += [tiff(DEEP, photometric="miniswhite"), imagecodecs.jpeg2k_encode(colour, level=0), tiff(DEEP * 5)]
    dark += [b"P6 20 18 65535\n" + colour.astype(">u2").tobytes()]
    bright = imagecodecs.png_encode(DEEP * 20)
    for image in dark:
        with pytest.raises(jpd.ConfigError, match=r"(?s)^scans record .*value_range.*\[dark_images"):
            run_on({"photos": 4 * [bright], "scans": [image, image, bright]}, bad_records="mask")
    assert run_on({"scans": dark}, "auto") and run_on({"scans": dark}, allow=["dark_images"])


def test_one_dark_image_ends_no_run():
    dark, bright = imagecodecs.png_encode(DEEP), imagecodecs.png_encode(DEEP * 20)
    shallow = encoded(Image.new("L", (4, 4), 3), "PNG")
    assert len(run_on({"deep": [dark, bright, bright], "web": [*40 * [shallow], dark]}, shuffle=False)) == 22
