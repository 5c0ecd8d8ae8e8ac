import random
import threading

import numpy as np
import pytest
import simplejpeg
from PIL import Image

import jax_pretrain_data as jpd
from jax_pretrain_data._src.core import cores
from jax_pretrain_data._src.image import libjpeg
from jax_pretrain_data._src.transforms.image import batches
from tests.image_support import encoded, mutated, picture


def varied_files():
    files = []
    for number in range(24):
        (exif := Image.Exif())[0x0112] = 1 + number % 8
        image = picture(20 + 13 * number, 300 - 12 * number, seed=number)
        mode, format = [("RGB", "JPEG"), ("L", "JPEG"), ("RGB", "JPEG"), ("CMYK", "JPEG"), ("P", "PNG")][
            number % 5
        ]
        files.append(encoded(image.convert(mode), format, exif=exif, progressive=number % 3 == 0))
    return files


FILES = varied_files()


@pytest.fixture(autouse=True)
def small_shares(monkeypatch):
    monkeypatch.setattr(cores, "_SMALLEST_SHARE", 4)


def loader(files, *later, decode=None, **keys):
    return jpd.Loader(
        sources={"photos": [{"image": file} for file in files]},
        transforms=[{"kind": "decode_image", "size": [20, 14], **(decode or {})}, *later],
        batch_size=len(files),
        shuffle=False,
        **keys,
    )


def noise_files():
    """Noise shows a pixel that took its colour from the wrong neighbour."""
    rng = np.random.default_rng(0)
    return [
        simplejpeg.encode_jpeg(rng.integers(0, 256, (*size, 3), np.uint8), colorsubsampling=subsampling)
        for size in ((7, 3), (33, 17), (131, 77), (250, 333))
        for subsampling in ("444", "422", "420", "440", "411", "Gray")
    ]


def with_and_without_the_kernel(monkeypatch, made, steps):
    assert libjpeg.is_available()
    with_it = [made.batch(step) for step in range(steps)]
    monkeypatch.setattr(libjpeg, "is_available", lambda: False)
    for step, batch in enumerate(with_it):
        np.testing.assert_equal(batch, made.batch(step))
    return with_it


@pytest.mark.parametrize(
    "decode",
    [
        *({"crop": crop} for crop in ("center", "stretch", "pad")),
        *(
            {"size": size, "scale": [0.001, 1], "ratio": [0.1, 10], "vertical_flip": 0.5}
            for size in (3, 12, 60)
        ),
    ],
)
def test_the_kernel_gives_the_pixels_of_jpegs_that_are_opened_alone(monkeypatch, decode):
    with_and_without_the_kernel(monkeypatch, loader(FILES + noise_files(), decode=decode), steps=4)


@pytest.mark.filterwarnings("ignore")
def test_the_kernel_masks_the_same_damaged_files(monkeypatch):
    rng, files = random.Random(0), noise_files()[6:18]
    damaged = [mutated(rng.choice(files), rng) for _ in range(400)]
    made = loader(damaged, decode={"max_pixels": 100_000}, bad_records="mask")
    (batch,) = with_and_without_the_kernel(monkeypatch, made, steps=1)
    assert 40 < batch["row_mask"].sum() < 360


def test_python_opens_no_ordinary_jpeg(monkeypatch):
    opened, open_picture = [], batches.open_picture
    monkeypatch.setattr(
        batches, "open_picture", lambda *given: opened.append(given[0]) or open_picture(*given)
    )
    loader(FILES + noise_files(), threads=0).batch(0)
    assert opened == [file for number, file in enumerate(FILES) if number % 5 >= 3]  # CMYK and PNG


def test_threads_change_no_pixel_and_no_mask():
    files = [file[:-150] if number in (6, 9) else file for number, file in enumerate(FILES)]
    augment = {"kind": "augment_image", "policy": "rand-m9-p1"}
    first, second = (loader(files, augment, bad_records="mask", threads=count).batch(0) for count in (0, 5))
    assert np.flatnonzero(~second["row_mask"]).tolist() == [6, 9]
    assert (first["images"] == second["images"]).all() and not second["images"][[6, 9]].any()


@pytest.mark.parametrize("threads", [0, 5])
def test_the_first_bad_image_is_the_one_that_is_named(threads):
    with pytest.raises(jpd.DataError, match="record 4: "):
        loader([*FILES[:4], *[b"no image"] * 20], threads=threads).batch(0)


@pytest.mark.parametrize(("threads", "expected"), [(None, 6), (3, 3), (0, 1)])
def test_one_batch_is_decoded_on_every_core_at_once(monkeypatch, threads, expected):
    together, cut, seen = threading.Barrier(expected, timeout=60), batches._cut_jpegs, set()

    def cut_together(*arguments):
        seen.add(threading.current_thread())
        together.wait()
        return cut(*arguments)

    monkeypatch.setattr(cores, "usable_cores", lambda: 6)
    monkeypatch.setattr(batches, "_cut_jpegs", cut_together)
    loader(noise_files(), threads=threads).batch(0)
    assert len(seen) == expected and (threading.current_thread() in seen) == (threads == 0)
