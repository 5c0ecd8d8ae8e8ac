"""What an image run makes of a host's cores. The photos and crops are those of the `image` section.

The rate is for each CPU-second of the whole process, under default settings. Ours reads base64 from a TSV
shard, checks that each JPEG is whole, resizes bicubically with antialiasing, and tokenises a caption. OpenCV
crops as FFCV does, with `imdecode` and then `resize` by area into the batch, from files that are already in
memory, and on one thread.

The GIL's share is of all the process's CPU time, reading the records included, so its inverse bounds the
cores that one process can use. Linux's profiling timer interrupts the running thread, and a handler in
machine code asks CPython whether that thread holds the GIL. At 250 Hz a figure has 3,000 samples, so 3% has
a standard error of 0.3 points. The method is first checked on work that always holds the GIL, and on work
that never does. With `threads: 64`, a batch is cut into as many shares as on a large host. The image folder
has 1,000 classes.
"""

import contextlib
import functools
import json
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax_pretrain_data as jpd
from benchmarks import formats, image
from benchmarks.corpora import written
from benchmarks.harness import Worker
from benchmarks.tasks import Figure, Rate, Size, Task
from benchmarks.timing import repeated

CLASSES, SAMPLED_ROUNDS = 1000, 8

_CROP = {"kind": "decode_image", "size": image.SIDE}
_CAPTION = {"kind": "tokenize_text", "length": 77}
_AUGMENT = {"kind": "augment_image", "policy": image.POLICY}


def tasks(data: Path, size: Size) -> list[Task]:
    photos = written(data / "photos", image.write_photos)
    ours = {"config": _config("image_text_tsv", photos, _CROP, _CAPTION)}
    theirs = {"folder": photos, "batch_size": image.BATCH, "side": image.SIDE}
    return [
        Task(
            "Random crops of JPEG photos, for each CPU-second",
            "images/s",
            Rate("cores.cpu_rate", ours),
            peers=[Rate("opencv_peer.crop_rate", theirs, "OpenCV, as FFCV crops", "opencv", target=1.5)],
        )
    ]


def figures(data: Path, size: Size) -> Iterator[Figure]:
    photos = written(data / "photos", image.write_photos)
    files = sorted(photos.glob("*.jpg"))
    shards = written(data / "shards", lambda folder: formats.write_shards(folder, files, 64))
    classes = written(data / "classes", lambda folder: _write_classes(folder, files))
    crops = _config("image_text_tsv", photos, _CROP, _CAPTION)
    cases = {
        "random crops": (crops, 4),
        "with RandAugment": (_config("image_text_tsv", photos, _CROP, _CAPTION, _AUGMENT), 4),
        "with `threads: 64`": (crops | {"threads": 64, "prefetch": 4}, None),
        "from WebDataset shards": (_config("webdataset", shards, _CROP, _CAPTION), None),
        "from an image folder": (_config("image_folder", classes, _CROP), None),
    }
    with Worker() as worker:
        worker.call("gil.check")  # first, while no other thread is at work
        for name, (config, most) in cases.items():
            share = worker.call("cores.gil_share", seconds=SAMPLED_ROUNDS * size.seconds, config=config)
            yield Figure(f"CPU time that holds the GIL, {name}", 100 * share, "%", at_most=most)


def _config(format: str, path: Path, *transforms: dict[str, Any]) -> dict[str, Any]:
    return {
        "sources": {"photos": {"format": format, "path": path}},
        "tokenizer": {"path": "bytes"},
        "transforms": transforms,
        "batch_size": image.BATCH,
    }


def _write_classes(folder: Path, files: list[Path]) -> None:
    for label in range(CLASSES):
        (own := folder / f"n{label:08}").mkdir()
        os.link(files[label % len(files)], own / "photo.jpg")


def cpu_rate(seconds: float, config: dict[str, Any]) -> float:
    with _steady(config) as batches:
        return repeated(
            lambda: sum(len(next(batches)["images"]) for _ in range(8)), seconds, time.process_time
        )


def gil_share(seconds: float, config: dict[str, Any]) -> float:
    from benchmarks import gil  # It compiles its handler.

    with _steady(config) as batches:
        return gil.share_held(lambda: next(batches), seconds)


@contextlib.contextmanager
def _steady(config: dict[str, Any]) -> Iterator[Iterator[Any]]:
    """An iterator that has compiled its kernels, and opened its shards."""
    with contextlib.closing(iter(_opened(json.dumps(config)))) as batches:
        for _ in range(16):
            next(batches)
        yield batches


@functools.cache
def _opened(config: str) -> jpd.Loader:
    return jpd.Loader(**json.loads(config))
