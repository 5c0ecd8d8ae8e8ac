"""Records what transformers' image processors make of some sizes, and of the real photos.

Run it in the benchmarks' `processors` venv: `python tests/transforms/processors.py $JPD_REAL_DATA`. Each line
of the result has a rule and its `max_patches`, an image's size or file name, how many patches it got, and a
checksum of all their coordinates. Gemma 4's lines end in the number of placeholders.
"""

import json
import random
import sys
import zlib
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

VECTORS = Path(__file__).parents[1] / "data/objectives/patches.jsonl"
_EDGES = [
    (480, 640),
    (1080, 1920),
    (224, 224),
    (20, 30),
    (10, 5000),
    (5000, 10),
    (1, 1),
    (1, 300),
    (672, 960),
]


def checksum(positions):
    return zlib.crc32(np.ascontiguousarray(positions, "<i4"))


def _processed(image, rule, max_patches):
    import transformers

    if rule == "gemma4":
        processor = transformers.Gemma4ImageProcessorPil(max_soft_tokens=max_patches // 9)
        out = processor(image, return_tensors="np")
        positions, more = out["image_position_ids"][0], [int(out["num_soft_tokens_per_image"][0])]
    else:
        out = transformers.Siglip2ImageProcessorPil(max_num_patches=max_patches)(image, return_tensors="np")
        y, x = np.divmod(np.arange(max_patches), out["spatial_shapes"][0][1])
        positions, more = np.where(out["pixel_attention_mask"][0][:, None], np.stack([x, y], axis=1), -1), []
    return [int((positions[:, 0] >= 0).sum()), checksum(positions), *more]


def main(real):
    rng, lines = random.Random(0), []
    sizes = _EDGES + [tuple(round(2 ** rng.uniform(3, 11)) for _ in "hw") for _ in range(200)]
    for number, given in enumerate([*sizes, *sorted(path.name for path in (real / "images").iterdir())]):
        if isinstance(given, str):
            image = ImageOps.exif_transpose(Image.open(real / "images" / given)).convert("RGB")
        else:
            image = Image.new("RGB", given[::-1])
        turn = 0 if given in _EDGES or isinstance(given, str) else number
        budgets = {
            "gemma4": 9 * (280, 70, 140, 560, 1120)[turn % 5],
            "naflex": (256, 64, 729, 1024)[turn % 4],
        }
        lines += [[rule, most, given, *_processed(image, rule, most)] for rule, most in budgets.items()]
    VECTORS.write_text("".join(json.dumps(line) + "\n" for line in lines))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
