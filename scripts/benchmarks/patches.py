"""The `image` section's photos become uint8 patches and their coordinates, in batches of 32: by Gemma 4's
rule with 280 tokens, and by NaFlex's with 256 patches. Ours reads base64 from TSV shards with a thread for
each core. The peers are transformers' processors that use Pillow; those that use torchvision are not
measured. They read plain JPEG files with `draft()`, neither rescale nor normalise, and run in processes that
hand their batches to nobody, which is faster than a `DataLoader` can be.

For the rows, 4,000 conversations have up to four images of 24 sizes each, and about 400 tokens of text.
Rows have 4,096 tokens, and either 16 slots, so that tokens run out first, or 8, so that both limits count.
"""

import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

import jax_pretrain_data as jpd
from benchmarks.corpora import written
from benchmarks.image import write_photos
from benchmarks.tasks import Figure, Rate, Size, Task
from benchmarks.timing import CORES

BATCH, CONVERSATIONS, SIZES, LENGTH = 32, 4000, 24, 4096
WORKER_COUNTS = [{"workers": count} for count in (CORES, 2 * CORES)]
# For each rule: the task, its processor, and the width and height that it gives these photos.
_RULES = {
    "gemma4": ("Gemma 4's patches of JPEG photos", "Gemma4ImageProcessorPil", [912, 672]),
    "naflex": ("NaFlex's patches of JPEG photos", "Siglip2ImageProcessorPil", [288, 224]),
}
_TEMPLATE = "{% for m in messages %}{{ m.content + eos_token }}{% endfor %}"


def tasks(data: Path, size: Size) -> list[Task]:
    folder = written(data / "photos", write_photos)

    def task(rule: str) -> Task:
        title, name, draft = _RULES[rule]
        config = {
            "sources": {"pairs": {"format": "image_text_tsv", "path": folder}},
            "transforms": [{"kind": "patch_image", "rule": rule}],
            "batch_size": BATCH,
            "threads": CORES,
        }
        arguments = {"name": name, "folder": folder, "batch_size": BATCH, "draft": draft}
        peer = Rate("processors_peer.rate", arguments, name, "processors", WORKER_COUNTS, target=2)
        return Task(
            title, "images/s", Rate("loaders.steady_rate", {"config": config, "per_batch": BATCH}), [peer]
        )

    return list(map(task, _RULES))


def figures(data: Path, size: Size) -> Iterator[Figure]:
    random, count = np.random.default_rng(0), max(200, size.of(CONVERSATIONS))
    images = random.choice([0, 1, 1, 1, 1, 2, 2, 3, 4], count).tolist()
    folder = written(data / f"conversations-{count}", lambda folder: _write(folder, images))
    for slots in (16, 8):
        loader = jpd.Loader(
            sources={"chats": {"format": "json", "path": f"{folder}/chats.jsonl"}},
            tokenizer={"path": "bytes", "chat_template": _TEMPLATE},
            image_tokens={"token": "<mask>", "count": 280, "native": "gemma4"},
            packing={"method": "best_fit", "length": LENGTH, "max_images": slots},
            batch_size=1,
            epochs=1,
        )
        spans = [span for step in range(len(loader)) for span in loader.trace(step)[0]]
        fewest = _first_fit_decreasing(
            [(span.stop - span.start, images[span.record]) for span in spans], slots
        )
        name = f"Rows at native resolution, over first-fit-decreasing's, with {slots} slots"
        yield Figure(name, len(loader) / fewest, "x", at_most=1.02)


def _first_fit_decreasing(records: list[tuple[int, int]], slots: int) -> int:
    """How many rows these records need, each given as its tokens and images."""
    room = np.tile([LENGTH, slots], (len(records), 1))
    for record in sorted(records, reverse=True):
        room[(room >= record).all(axis=1).argmax()] -= record
    return int((room[:, 0] < LENGTH).sum())


def _write(folder: Path, images: list[int]) -> None:
    random = np.random.default_rng(1)
    for number, size in enumerate(random.integers(100, 1600, (SIZES, 2)).tolist()):
        Image.new("L", size).save(folder / f"{number}.jpg")
    with open(folder / "chats.jsonl", "w") as file:
        for count in images:
            answer = "a" * min(2500, 1 + int(random.lognormal(5.6, 0.9)))
            messages = [
                {"role": "user", "content": "What is this?"},
                {"role": "assistant", "content": answer},
            ]
            paths = [f"{number}.jpg" for number in random.integers(SIZES, size=count)]
            print(json.dumps({"messages": messages, "images": paths}), file=file)
