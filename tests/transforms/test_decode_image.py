import base64
import hashlib
import io
import json
import random
import struct

import numpy as np
import pytest
import simplejpeg
from PIL import Image, ImageOps

import jax_pretrain_data as jpd
from jax_pretrain_data._src.core.errors import BadContent
from jax_pretrain_data._src.image import jpeg
from jax_pretrain_data.transforms import DecodeImage
from tests.image_support import apply, decode, encoded, mutated, picture, psnr, write_lines
from tests.support import joined

IMAGE = picture()
JPEG = encoded(IMAGE, quality=90)


def by_pillow(data):
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGBA")
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")


def central(image, side):
    """What torchvision's Resize and CenterCrop give."""
    short = int(side / 0.875)
    width, height = (short * length // min(image.size) for length in image.size)
    left, top = round((width - side) / 2), round((height - side) / 2)
    return image.resize((width, height), Image.Resampling.BICUBIC).crop((left, top, left + side, top + side))


def test_real_photos_are_within_34_db_of_pillow(real_data, tmp_path):
    shard = real_data / "tsv" / "train.tsv"
    rows = [line.split("\t") for line in shard.read_text().splitlines()]
    captions = write_lines(tmp_path / "a.tsv", [f"{key}\t{json.dumps({'captions': key})}" for key, _ in rows])
    source = jpd.sources.ImageTextTsv(path=shard, text_path=captions)
    photos = [source[i]["image"] for i in range(len(source))]
    assert photos == [base64.b64decode(cell) for _, cell in rows]
    photos += [path.read_bytes() for path in sorted((real_data / "images").iterdir())]
    assert len(photos) == 12
    for data in photos:
        whole = by_pillow(data)
        for side in (64, 224):
            assert psnr(decode(data, size=side), whole.resize((side, side), Image.Resampling.BICUBIC)) >= 34
            assert psnr(decode(data, size=side, crop="center"), central(whole, side)) >= 34


@pytest.mark.parametrize(
    ("mode", "format", "options"),
    [
        ("RGB", "JPEG", {}),
        ("RGB", "JPEG", {"progressive": True}),
        ("RGB", "JPEG", {"subsampling": 0, "restart_marker_rows": 1}),
        ("RGB", "JPEG", {"keep_rgb": True}),
        ("L", "JPEG", {}),
        ("CMYK", "JPEG", {}),
        ("RGBA", "PNG", {}),
        ("LA", "PNG", {}),
        ("1", "PNG", {}),
        ("P", "GIF", {"transparency": 3}),
        ("P", "PNG", {"transparency": bytes(range(256))}),
        ("RGB", "WEBP", {}),
        ("RGBA", "WEBP", {}),
        ("RGBA", "AVIF", {}),
        ("RGBA", "JPEG2000", {}),
        ("LA", "JPEG2000", {}),
        ("RGBA", "TIFF", {}),
        ("LA", "TIFF", {}),
        ("RGB", "BMP", {}),
        ("RGB", "TIFF", {}),
    ],
)
def test_formats(mode, format, options):
    image = IMAGE.convert(mode)
    if "A" in mode:
        image.putalpha(picture(seed=1).convert("L"))
    data = encoded(image, format, **options)
    assert psnr(decode(data, size=(48, 64)), by_pillow(data)) > 50
    assert psnr(decode(data, size=(9, 11)), by_pillow(data).resize((11, 9))) > 36


def test_arrays_and_pillow_images_are_laid_on_white_too():
    drawing = np.array([[[0, 0, 0, alpha] for alpha in (0, 153, 255)]], np.uint8)
    for form in (
        drawing,
        drawing.tolist(),
        Image.fromarray(drawing),
        Image.fromarray(drawing).convert("RGBa"),
    ):
        assert decode(form, size=(1, 3))[0, :, 0].tolist() == [255, 102, 0]


def test_the_images_of_conversations_are_neither_cropped_nor_mirrored():
    turns = [
        {"role": "user", "content": "<image>What is on the left?"},
        {"role": "assistant", "content": "Sky"},
    ]

    def images(**keys):
        return jpd.Loader(
            sources={"a": 8 * [{"messages": turns, "images": [JPEG]}]},
            tokenizer={
                "path": "bytes",
                "chat_template": "{% for m in messages %}{{ m.content + eos_token }}{% endfor %}",
            },
            image_tokens={"token": "<mask>", "count": 1},
            packing={"method": "none", "length": 32, "max_images": 1},
            transforms=[{"kind": "next_token"}, DecodeImage(size=8, **keys)],
            batch_size=8,
        ).batch(0)["images"]

    assert (images() == decode(JPEG, size=8, crop="stretch")).all()
    assert (images() != images(crop="random")).any()


def test_sixteen_bit_grey_is_scaled_not_clipped():
    data = encoded(Image.fromarray(np.array([[0, 256, 32768, 65535]], np.uint16)), "PNG")
    assert decode(data, size=(1, 4))[0, :, 1].tolist() == [0, 1, 128, 255]


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_crop_is_taken_from_the_upright_image(format, orientation):
    (exif := Image.Exif())[0x0112] = orientation
    data = encoded(picture(96, 128), format, exif=exif)
    options = {"size": (30, 40), "crop": "random", "scale": (0.1, 0.3), "vertical_flip": 0.5}
    for seed in range(3):
        assert psnr(decode(data, seed, **options), decode(np.array(by_pillow(data)), seed, **options)) > 42


def test_orientation_can_be_ignored():
    (exif := Image.Exif())[0x0112] = 6
    data = encoded(IMAGE, quality=90, exif=exif)
    assert (decode(data, size=20, exif_orientation=False) == decode(JPEG, size=20)).all()


@pytest.mark.parametrize(("shrink", "reduction"), [(1, 1), (2.5, 1), (3, 2), (6, 4), (12, 8)])
@pytest.mark.parametrize("subsampling", ["444", "422", "420", "440", "411"])
def test_stopping_below_the_crop_changes_no_pixel(shrink, reduction, subsampling):
    data = simplejpeg.encode_jpeg(np.array(picture(131, 77)), colorsubsampling=subsampling)
    header = jpeg.read_header(data)
    whole = jpeg.decode(data, header, shrink, 131).pixels
    assert whole.shape == (-(-131 // reduction), -(-77 // reduction), 4)
    for rows in range(8 * reduction, 110):
        part, needed = jpeg.decode(data, header, shrink, rows).pixels, -(-rows // reduction)
        assert len(part) < len(whole) and (part[:needed] == whole[:needed]).all()
        with pytest.raises(BadContent, match="cut off"):
            jpeg.decode(data[:-30], header, shrink, rows)


def test_every_form_of_an_image_gives_the_same_pixels(tmp_path):
    data, array = encoded(IMAGE, "PNG"), np.array(IMAGE)
    (tmp_path / "a.png").write_bytes(data)
    forms = [data, bytearray(data), np.frombuffer(data, np.uint8), IMAGE, Image.open(io.BytesIO(data))]
    forms += [{"bytes": data, "path": "gone.png"}, {"bytes": None, "path": tmp_path / "a.png"}]
    forms += [array, array.tolist(), np.asfortranarray(array), np.array(IMAGE.convert("RGBA"))]
    for form in forms:
        assert (decode(form, size=(48, 64)) == array).all()
    assert (decode(array[..., 0], size=(48, 64)) == array[..., :1]).all()


def test_flips():
    array = np.array(IMAGE)
    assert (decode(array, size=(48, 64), horizontal_flip=1) == array[:, ::-1]).all()
    assert (decode(array, size=(48, 64), vertical_flip=1) == array[::-1]).all()
    whole = {"size": (48, 64), "crop": "random", "scale": (1, 1), "ratio": (4 / 3, 4 / 3)}
    assert 35 < sum((decode(array, seed, **whole) == array[:, ::-1]).all() for seed in range(100)) < 65


@pytest.mark.parametrize("crop", ["random", "center", "stretch"])
def test_any_shape_of_image_keeps_its_colour(crop):
    rng = random.Random(0)
    for seed in range(60):
        height, width, *size = (rng.choice([1, 2, 3, 17, 64, 333]) for _ in range(4))
        data = encoded(Image.new("L", (width, height), 200))
        assert (decode(data, seed, size=size, crop=crop, interpolation="random") == 200).all()


@pytest.mark.parametrize(
    ("shape", "size", "rows", "columns"),
    [
        ((48, 96), (32, 32), slice(8, 24), slice(0, 32)),
        ((90, 30), (30, 45), slice(0, 30), slice(17, 27)),
        ((5, 5), (20, 20), slice(0, 20), slice(0, 20)),
        ((1, 500), (8, 8), slice(3, 4), slice(0, 8)),
    ],
)
def test_pad_keeps_the_whole_image_in_its_shape_between_black_bars(shape, size, rows, columns):
    image, expected = picture(*shape), np.zeros((*size, 3), np.uint8)
    expected[rows, columns] = decode(image, size=expected[rows, columns].shape[:2])
    (exif := Image.Exif())[0x0112] = 6
    turned = encoded(image.transpose(Image.Transpose.ROTATE_90), "PNG", exif=exif)
    for seed in range(4):
        assert (decode(image, seed, size=size, crop="pad") == expected).all()
    assert psnr(decode(turned, size=size, crop="pad"), expected) > 45


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (JPEG[:-200], "cut off"),
        (JPEG[:-200] + b"\xff\xd9", "cut off"),
        (JPEG[:2] + b"\xff\0\0\4\xff\xd9" + JPEG[2:], "cannot be decoded|damaged"),
        (JPEG[:100], "cannot be decoded|damaged"),
        (encoded(IMAGE, progressive=True)[:-100], "cut off"),
        (encoded(IMAGE.convert("CMYK"))[:-100], "cut off"),
        (encoded(IMAGE, "PNG")[:-500], "cannot be decoded"),
        (encoded(IMAGE.convert("F"), "TIFF"), "32-bit"),
        (b"<html>Not found", "starts with b'<html>Not found'"),
        (b"", "no known format"),
        (None, "must be the bytes of an image file"),
        ("cat.jpg", "cat.jpg: a record names this image file, but it is missing"),
        ({"url": "x"}, "`bytes` or a `path`"),
        ({"path": "no/such.jpg"}, "missing"),
        (np.zeros((3, 8, 8), np.uint8), r"uint8\[3, 8, 8\]"),
        (np.zeros((8, 8, 3), np.float32), "integers from 0 to 255"),
        (np.full((8, 8), 256), "integers from 0 to 255"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_images(value, message):
    with pytest.raises(jpd.DataError, match=message):
        decode(value, size=8)


def test_harmless_oddities_are_no_errors():
    tables = JPEG.index(b"\xff\xdb")
    odd = [JPEG + b"trailer", JPEG[:-2] + b"\1" * 40 + JPEG[-2:]]
    odd += [JPEG[:tables] + padding + JPEG[tables:] for padding in (b"\xff\xff", b"\0\0\0")]
    for data in odd:
        assert psnr(decode(data, size=(48, 64)), by_pillow(JPEG)) > 50


def test_a_huge_image_is_refused_from_its_header():
    huge = bytearray(JPEG)
    struct.pack_into(">HH", huge, JPEG.index(b"\xff\xc0") + 5, 60000, 50000)
    with pytest.raises(jpd.DataError, match="50,000 x 60,000 pixels.*80,000,000.*max_pixels"):
        decode(huge, size=8)
    with pytest.raises(jpd.DataError, match="64 x 48 pixels"):
        decode(encoded(IMAGE, "PNG")[:100], size=8, max_pixels=3000)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("format", ["JPEG", "PNG", "GIF", "WEBP"])
@pytest.mark.usefixtures("memory_cap")
def test_damaged_files_decode_or_are_data_errors(format):
    (exif := Image.Exif())[0x0112] = 6
    data, rng = encoded(picture(40, 12), format, exif=exif), random.Random(0)
    transform, refused = DecodeImage(size=8, max_pixels=100_000), 0
    for seed in range(1500 if format == "JPEG" else 200):
        try:
            assert apply(transform, seed, image=mutated(data, rng))["images"].shape == (8, 8, 3)
        except jpd.DataError:
            refused += 1
    assert refused > 50


def test_crops_depend_on_seed_epoch_and_record_only():
    def images(**keys):
        keys = {"epochs": 2, "shuffle": False, "batch_size": 4, "transforms": [DecodeImage(size=8)], **keys}
        return joined(jpd.Loader(sources={"pairs": [{"image": JPEG}] * 4}, **keys))["images"]

    first = images(threads=0)
    assert (first == images(threads=3, batch_size=2)).all()
    assert len({one.tobytes() for one in [*first, *images(seed=1)]}) == 16


def test_what_a_seed_gives_is_pinned():
    ramps = np.stack(np.meshgrid(np.arange(200), np.arange(150), [0]), axis=-1)[:, :, 0]
    transforms = [DecodeImage(size=2, interpolation="nearest", vertical_flip=0.5)]
    batch = jpd.Loader(sources={"pairs": [{"image": ramps}]}, transforms=transforms, batch_size=3).batch(0)
    corners = batch["images"][:, [0, 1], [0, 1], :2].reshape(3, 4)  # (x, y) of two opposite quarters
    assert corners.tolist() == [[71, 43, 131, 99], [180, 18, 152, 50], [44, 25, 86, 59]]


def test_config_errors():
    with pytest.raises(jpd.ConfigError, match="^scale: .* empty range"):
        DecodeImage(size=8, scale=(0.9, 0.1))
    with pytest.raises(jpd.ConfigError, match="needs the field 'image', but rows have photo"):
        apply(DecodeImage(size=8), photo=JPEG)


def test_resizing_gives_the_pixels_of_release_1():
    rng, digest = np.random.RandomState(0), hashlib.sha256()  # NumPy keeps this generator's stream fixed.
    for seed in range(150):
        height, width, *size = rng.choice([1, 2, 7, 31, 32, 33, 64, 65, 100, 333], 4).tolist()
        image = (
            rng.randint(2, size=(height, width, 3)) * 255
            if seed % 2
            else rng.randint(256, size=(height, width))
        )
        options = {"crop": rng.choice(["random", "center", "stretch"]), "size": size, "vertical_flip": 0.5}
        options["interpolation"] = rng.choice(["bicubic", "bilinear", "nearest"])
        keys = {"transforms": [DecodeImage(**options)], "batch_size": 2, "seed": seed, "threads": 0}
        digest.update(jpd.Loader(sources={"a": [{"image": image}]}, **keys).batch(0)["images"].tobytes())
    assert digest.hexdigest()[:16] == "7db4d749201f72de"
