"""Real photos, in equal numbers of 500 x 375, 640 x 480, 800 x 600 and 1024 x 768 at JPEG quality 90, get a
random resized crop to 224 (bicubic, antialiased) and a flip, in uint8 batches of 64, as when the accelerator
normalises. Ours reads base64 from TSV shards with a thread for each core, and tokenises a caption too. The
peers read plain JPEG files and no text, under a torch `DataLoader`. Pillow chooses its crop first, and with
`draft()` decodes at the smallest scale that still covers 224 pixels. The limit is libjpeg-turbo decoding
whole files to grey at an eighth of the size, which leaves little but entropy decoding.
"""

import base64
import concurrent.futures
import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import simplejpeg
from PIL import Image, ImageOps

from benchmarks.corpora import real_data, written
from benchmarks.tasks import Figure, Rate, Size, Task
from benchmarks.timing import CORES, repeated

BATCH, SIDE, ROWS = 64, 224, 1024
POLICY = "rand-m9-mstd0.5-inc1"

# Decoding is bound by the processor, so fewer workers than cores only lose.
WORKER_COUNTS = [{"workers": count} for count in (CORES, CORES + 1, 2 * CORES)]


def tasks(data: Path, size: Size) -> list[Task]:
    folder = written(data / "photos", write_photos)

    def ours(*augmentations: dict[str, Any]) -> Rate:
        config = {
            "sources": {"pairs": {"format": "image_text_tsv", "path": folder}},
            "tokenizer": {"path": "bytes"},
            "transforms": [
                {"kind": "decode_image", "size": SIDE},
                {"kind": "tokenize_text", "length": 77},
                *augmentations,
            ],
            "batch_size": BATCH,
            "threads": CORES,
        }
        arguments = {"config": config, "per_batch": BATCH}
        return Rate("loaders.steady_rate", arguments, gives="crops and captions' ids")

    def peer(function: str, name: str, target: float | None = None, **more: Any) -> Rate:
        arguments = {"folder": folder, "batch_size": BATCH, "side": SIDE, **more}
        return Rate(f"image_peers.{function}", arguments, name, "torchvision", WORKER_COUNTS, target, "crops")

    return [
        Task(
            "Random crops of JPEG photos",
            "images/s",
            ours(),
            peers=[
                peer("pillow_rate", "Pillow with draft()"),
                peer("torchvision_rate", "torchvision v2", target=1.5),
            ],
            references=[
                Rate("image.entropy_decoding_rate", {"folder": folder}, "Limit: entropy decoding alone")
            ],
            headline=True,
        ),
        Task(
            "Random crops of JPEG photos, with RandAugment",
            "images/s",
            ours({"kind": "augment_image", "policy": POLICY}),
            peers=[
                peer("pillow_rate", "Pillow with draft(), then timm's RandAugment", policy=POLICY),
                peer("timm_rate", "timm's create_transform", target=2, policy=POLICY),
            ],
        ),
    ]


def figures(data: Path, size: Size) -> Iterator[Figure]:
    return iter(())


def write_photos(folder: Path) -> None:
    lines = real_data("tsv/train.tsv").read_bytes().splitlines()
    coco = [Image.open(io.BytesIO(base64.b64decode(line.split(b"\t")[1]))) for line in lines]
    large = Image.open(real_data("images/Landscape_1.jpg"))
    part = large.crop((500, 300, 1700, 1200))
    photos = [(coco[1], 500), (coco[2], 500), (coco[0], 640), (large, 640)]
    photos += [(photo, width) for width in (800, 1024) for photo in (large, part)]
    for number, (photo, width) in enumerate(photos):
        ImageOps.fit(photo, (width, width * 3 // 4)).save(folder / f"{number}.jpg", quality=90)
    encoded = [base64.b64encode(path.read_bytes()).decode() for path in sorted(folder.glob("*.jpg"))]
    (folder / "image.tsv").write_text("".join(f"{i}\t{encoded[i % len(encoded)]}\n" for i in range(ROWS)))
    (folder / "text.tsv").write_text(
        "".join(f'{i}\t{{"captions": "photo number {i}"}}\n' for i in range(ROWS))
    )


def entropy_decoding_rate(seconds: float, folder: str) -> float:
    files = [path.read_bytes() for path in Path(folder).glob("*.jpg")]

    def decode_all() -> int:
        for file in files:
            simplejpeg.decode_jpeg(file, colorspace="GRAY", min_height=1, min_width=1)
        return len(files)

    with concurrent.futures.ThreadPoolExecutor(CORES) as pool:
        return sum(pool.map(lambda _: repeated(decode_all, seconds), range(CORES)))
