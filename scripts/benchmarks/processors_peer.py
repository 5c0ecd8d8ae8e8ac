"""transformers' image processors. This module runs in the `processors` venv."""

import functools
import itertools
import multiprocessing
from pathlib import Path
from typing import Any

import transformers
from PIL import Image

from benchmarks.timing import repeated


def rate(seconds: float, workers: int, **keys: Any) -> float:
    _processor(keys["name"])  # The workers inherit it.
    with multiprocessing.get_context("fork").Pool(workers) as pool:
        return sum(pool.map(functools.partial(_rate_of_worker, **keys), [seconds] * workers, chunksize=1))


@functools.cache
def _processor(name: str) -> Any:
    return getattr(transformers, name)(do_rescale=False, do_normalize=False)


def _rate_of_worker(seconds: float, name: str, folder: str, batch_size: int, draft: list[int]) -> float:
    paths = itertools.cycle(sorted(Path(folder).glob("*.jpg")))

    def one_batch() -> int:
        images = list(map(Image.open, itertools.islice(paths, batch_size)))
        for image in images:
            image.draft("RGB", tuple(draft))
        return len(_processor(name)(images, return_tensors="np")["pixel_values"])

    one_batch()
    return repeated(one_batch, seconds)
