import threading

import numpy as np
import pytest
from PIL import Image

import jax_pretrain_data as jpd
from jax_pretrain_data._src.core import cores
from jax_pretrain_data._src.transforms.image import resample
from tests.image_support import encoded, picture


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


def loader(files, *later, crop="random", **keys):
    return jpd.Loader(
        sources={"photos": [{"image": file} for file in files]},
        transforms=[{"kind": "decode_image", "size": [20, 14], "crop": crop}, *later],
        batch_size=len(files),
        shuffle=False,
        **keys,
    )


@pytest.mark.parametrize("crop", ["random", "center", "stretch", "pad"])
def test_jpegs_that_are_planned_together_get_the_pixels_of_those_that_are_opened_alone(crop):
    alone = [bytearray(file) for file in FILES]  # Only `bytes` are planned together.
    assert (loader(FILES, crop=crop).batch(0)["images"] == loader(alone, crop=crop).batch(0)["images"]).all()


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
    together, resize, seen = threading.Barrier(expected, timeout=60), resample.resize, set()

    def resize_together(*arguments):
        seen.add(threading.current_thread())
        together.wait()
        resize(*arguments)

    monkeypatch.setattr(cores, "usable_cores", lambda: 6)
    monkeypatch.setattr(resample, "resize", resize_together)
    loader(FILES, threads=threads).batch(0)
    assert len(seen) == expected and (threading.current_thread() in seen) == (threads == 0)
